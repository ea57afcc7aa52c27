"""Which ids the tokens of some files have, and checking those of a batch.

A `shift` is what is subtracted from each stored id to get the id in a batch: 1 for one-based files, and else 0.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.datasets.language_model.corpus import Corpus
from batchloom.datasets.language_model.vocabulary import IGNORED_LABEL, widest_vocabulary
from batchloom.errors import DataError
from batchloom.progress_bars import LateBar
from batchloom.ranges import ints
from batchloom.reading.direct import scan
from batchloom.reading.field import Field
from batchloom.storage.store import Store

_MAX_VOCAB_SIZE = 2**63 - 1  # batches hold ids as int64


class TokenIdSpace:
    """The ids that some corpora share: how many there are, where they start, and what text they stand for.

    It answers from the files' metadata where it can. Otherwise it scans the tokens when first asked, with those of the
    other splits in the same files, and remembers the result.
    """

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self.vocabulary = widest_vocabulary(corpus.vocabulary for corpus in corpora)
        shards = [shard for corpus in corpora for shard in corpus.shards]
        distinct_arrays = {array.key: array for shard in shards for array in shard.all_splits}
        self._arrays = list(distinct_arrays.values())
        self._paths_by_eos = {shard.eos: shard.path for shard in shards if shard.eos is not None}

        # None until a scan has found them.
        self._has_zero: bool | None = None
        self._largest_id: int | None = None

    def stored_eos(self) -> int:
        """The stored id that `batchloom tokenize` ended documents with. All files must agree on it."""
        if not self._paths_by_eos:
            raise DataError(
                f"{self._arrays[0].file.path}: eos_token_id='auto' needs the id that `batchloom tokenize` stores with "
                "documents and examples, and it has none. Give the number."
            )
        (eos, path), *others = self._paths_by_eos.items()
        if others:
            other_eos, other_path = others[0]
            raise DataError(
                f"{path}: its documents end in the id {eos}, but those of {other_path} in "
                f"{other_eos}, so eos_token_id='auto' cannot choose. Give the number."
            )
        return eos

    def one_based(self) -> bool:
        """Whether the stored ids start at 1: the vocabulary says so, or without one no token is 0."""
        if self.vocabulary is not None and self.vocabulary.first_id is not None:
            return self.vocabulary.first_id == 1
        if self._has_zero is None:
            self._scan(stop_at_zero=True)
        return not self._has_zero

    def size(self, shift: int) -> int:
        """One more than the largest id in a batch."""
        if self.vocabulary is not None:
            return self.vocabulary.size_after(shift)
        if self._largest_id is None:
            self._scan(stop_at_zero=False)
        assert self._largest_id is not None
        return self._largest_id + 1 - shift

    def decode(self, ids: Any, shift: int) -> str:
        """The text of one row of a batch's ids or labels, which may be a tensor, an array or a list."""
        if self.vocabulary is None or self.vocabulary.first_id is None:
            raise ValueError(f"{self._arrays[0].file.path} has no vocabulary. Decode with the tokenizer that wrote it.")
        values = ints(ids.tolist() if hasattr(ids, "tolist") else ids)
        if values.ndim > 1:
            raise ValueError(f"`decode` takes one row of ids, not the shape {values.shape}.")
        stored_ids = values[values != IGNORED_LABEL] + shift
        return self.vocabulary.decode(stored_ids.tolist())

    def _scan(self, stop_at_zero: bool) -> None:
        """Find `_has_zero` and, unless the scan stops early, `_largest_id`."""
        largest_id = 0
        has_zero = False
        for ids in self._read_all():
            largest_id = max(largest_id, int(ids.max()))
            has_zero = has_zero or not ids.all()
            if has_zero and stop_at_zero:
                self._has_zero = True
                return
        self._has_zero = has_zero
        self._largest_id = largest_id

    def _read_all(self) -> Iterator[np.ndarray]:
        """All stored ids, in pieces that are not empty."""
        total = sum(array.shape[0] for array in self._arrays)
        bar = LateBar(total=total, desc="Scanning the ids", unit="token", unit_scale=True)
        with bar, Store() as store:
            for array in self._arrays:
                for _, piece in scan(Field([array]), store):
                    ids = np.concatenate(list(piece)) if piece.dtype.hasobject else piece
                    if len(ids):
                        yield ids
                    bar.update(len(piece))


@dataclass(frozen=True)
class IdValidator:
    """Finds stored ids that a model would have no embedding for."""

    shift: int
    vocab_size: int | None  # None if only a scan could tell

    def find_invalid(self, tokens: np.ndarray) -> tuple[int, int] | None:
        """The row and the column of an invalid id, if any. A bound that the dtype cannot pass costs no work."""
        may_be_too_low = self.shift or tokens.dtype.kind == "i"
        if may_be_too_low and int(tokens.min()) < self.shift:
            return divmod(int(tokens.argmin()), tokens.shape[1])

        may_be_too_high = self.vocab_size or tokens.dtype == np.uint64
        vocab_size = self.vocab_size if self.vocab_size else _MAX_VOCAB_SIZE
        if may_be_too_high and int(tokens.max()) >= vocab_size + self.shift:
            return divmod(int(tokens.argmax()), tokens.shape[1])
        return None

    def explain(self, stored_id: int) -> str:
        """The end of a message about a token with this invalid id."""
        if stored_id < 0:
            cause = "and ids cannot be negative. Check `dtype` and `field`"
        elif stored_id < self.shift:
            cause = "but one-based ids start at 1. Set one_based=False"
        else:
            cause = f"outside vocab_size={self.vocab_size}. Check `vocab_size`, `one_based` and `dtype`"
        return f"has the id {stored_id}, {cause}"
