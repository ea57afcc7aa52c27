"""`Texts`, a column of names without an object for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from batchloom.ranges import Ints, edges_of

_ERRORS = "surrogatepass"  # names that are not UTF-8 in their file have lone surrogates


@dataclass(frozen=True, eq=False)
class Texts:
    """Text i is the bytes of `data` from `edges[i]` to `edges[i + 1]`."""

    data: bytes
    edges: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        encoded = [text.encode("utf-8", _ERRORS) for text in texts]
        return cls(b"".join(encoded), narrowed(edges_of(list(map(len, encoded)))))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, number: int) -> str:
        return self.data[self.edges[number] : self.edges[number + 1]].decode("utf-8", _ERRORS)

    def __iter__(self) -> Iterator[str]:
        return (self.data[start:stop].decode("utf-8", _ERRORS) for start, stop in pairwise(self.edges.tolist()))

    def take(self, numbers: Ints) -> "Texts":
        """Those with these numbers, which ascend."""
        lengths = np.diff(self.edges)
        is_taken = np.zeros(len(self), bool)
        is_taken[numbers] = True
        data = np.frombuffer(self.data, np.uint8)[is_taken.repeat(lengths)]
        return Texts(data.tobytes(), narrowed(edges_of(lengths[numbers])))

    def shared_with(self, other: "Texts") -> "Texts":
        """`other` if it has the same texts, so that they are held once. Otherwise these."""
        return other if self.data == other.data and np.array_equal(self.edges, other.edges) else self


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """Numbers from -1 on, in the smallest type that holds them. They are for looking up, not for arithmetic."""
    return numbers.astype(np.min_scalar_type(-1 - int(numbers.max(initial=0))))
