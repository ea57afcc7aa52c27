"""All that sampling knows of the data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from batchloom.errors import check_integer
from batchloom.ranges import Ints, edges_of
from batchloom.sampling.hashing import digest
from batchloom.sampling.runs import Runs
from batchloom.sampling.streams import Streams


@dataclass(frozen=True, eq=False)
class Chunking:
    """How one field is stored. Between `edges[i]` and `edges[i + 1]`, each `grain[i]` rows decode together."""

    edges: Ints
    grain: Ints
    row_bytes: int
    nbytes: int
    singly: bool  # whether a sample can be read without its neighbours
    streams: Streams | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Layout:
    """A dataset as the sampler sees it: where its samples lie, how its fields are chunked, and their weights."""

    samples: Runs  # the first stored row of each sample
    fields: tuple[Chunking, ...] = ()  # none where reading is not in blocks
    reach: int = 1  # the stored rows from a sample's first to its last
    sample_bytes: int = 0  # in a batch
    sources: tuple[tuple[int, float], ...] = ()  # samples and weight of each source, if any is weighted
    classes: Ints | None = None  # each sample's class, where classes are to be drawn equally often
    continuous: bool = False  # whether row j of each batch goes on where row j of the last one ended
    by_share: bool = False  # whether the weights in `sources` are shares of an epoch instead
    epoch_samples: int | None = None  # with shares; by default, all samples
    length_of: Callable[[Ints], Ints] | None = None  # of samples that batches pad, from their first stored rows

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def source_edges(self) -> Ints:
        """Where each source's samples start, then where the last one's stop. Without weights there is one source."""
        return edges_of([count for count, _ in self.sources] or [len(self)])

    @property
    def weights(self) -> list[float]:
        return [weight for _, weight in self.sources] or [1.0]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for layouts in which a position in an epoch means the same sample."""
        runs = self.samples
        parts = (*runs.for_digest(), runs.stride, self.reach, self.sources, self.classes, self.continuous)
        if self.by_share:
            return digest(*parts, "shares", self.epoch_samples or len(self))
        return digest(*parts)

    def with_epoch_samples(self, count: int | None) -> "Layout":
        check_integer("epoch_samples", count, optional=True)
        if count is None:
            return self
        if not self.by_share:
            raise ValueError(
                f"epoch_samples={count} is for sources with a `share`. Give each one, or shorten epochs with "
                "`max_batches`."
            )
        return replace(self, epoch_samples=int(count))

    def select(self, chosen: Runs) -> "Layout":
        """The layout of a subset of the samples."""
        counts = np.diff(chosen.below(self.source_edges)).tolist()
        sources = tuple(zip(counts, self.weights, strict=True)) if self.sources else ()
        classes = None if self.classes is None else self.classes[chosen.values()]
        return replace(self, samples=self.samples.select(chosen), sources=sources, classes=classes)
