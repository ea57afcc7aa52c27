"""Samples that are whole examples, one each or packed: which they hold, what they request, and their tokens."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from batchloom.datasets.collation import Samples
from batchloom.datasets.language_model.boundaries import Examples
from batchloom.datasets.language_model.held_out import HeldOut, Stretches, held_files
from batchloom.datasets.provenance import stored_as
from batchloom.errors import DataError
from batchloom.formats.dtypes import element_of
from batchloom.ranges import Ints, distinct, edges_of, ints, range_of, spread
from batchloom.reading.field import Field, Request
from batchloom.sampling.frozen import held_count
from batchloom.sampling.layout import Chunking
from batchloom.sampling.packing import Packs, pack
from batchloom.sampling.runs import Runs

# A request is for runs of one length. A pack asks for short ones, or its longest example would set the cost of all.
_PIECE_TOKENS = 32


class Contents(NamedTuple):
    """What some samples hold."""

    examples: Ints  # end to end
    lengths: Ints  # of each, once it is cut to fit
    counts: Ints  # of the examples in each sample

    @property
    def totals(self) -> Ints:
        """The tokens in each sample."""
        return np.add.reduceat(self.lengths, edges_of(self.counts)[:-1])

    def example_at(self, sample: int, step: int) -> tuple[int, int]:
        """The example that a token of a sample belongs to, and its place there."""
        edges = edges_of(self.lengths)
        place = int(edges[edges_of(self.counts)[sample]]) + step
        at = int(range_of(edges, place))
        return int(self.examples[at]), place - int(edges[at])


class ExampleSamples:
    """Without `packed`, sample i is the i-th example that is served. `held_out` keeps its splits in separate packs."""

    def __init__(self, examples: Examples, seq_len: int, overlong: str, packed: bool, held_out: HeldOut) -> None:
        self.examples = examples
        self.corpus = examples.corpus
        self.capacity = seq_len + 1
        self._served = examples.usable(seq_len, overlong)
        self._stretches = self._divide(held_out) if held_out.fractions else {}
        if self._stretches:
            self._served = self._served[~self._held_out_copies()[self._served]]
        self.packs: Packs | None = None
        lengths = self._lengths(self._served)
        if packed:
            self.packs = pack(lengths, self.capacity, held_out.seed, ints(np.searchsorted(self._served, self._cuts())))
            self.width = self.capacity
            self.starts = self._spread_over_pools(self.packs)
        else:
            self.width = int(lengths.max())
            self.starts = Runs(examples.starts[self._served], np.ones(len(lengths), np.int64))
        # The stored rows in a typical sample.
        self.span = 1 if self.corpus.variable else int(lengths.sum()) // len(self.starts)

    def _lengths(self, examples: Ints) -> Ints:
        return np.minimum(self.examples.lengths[examples], self.capacity)

    def length_at(self, starts: Ints) -> Ints:
        """Of the examples that start at these stored rows."""
        return self._lengths(range_of(self.examples.starts, starts))

    def _source_edges(self) -> Ints:
        """Among all examples. Sources count only where they are drawn at different rates."""
        edges = self.examples.shard_edges
        return edges[self.corpus.source_shards] if self.corpus.mixture.weighted else edges[[0, -1]]

    def _cuts(self) -> Ints:
        return np.concatenate([self._source_edges(), *(np.concatenate(ends) for ends in self._stretches.values())])

    def _spread_over_pools(self, packs: Packs) -> Runs:
        """A pack has no one place in the files, so those of a pool count as lying evenly over it."""
        pool_edges = packs.edges[packs.pool_edges]
        firsts = self.examples.starts[self._served[pool_edges[:-1]]]
        lasts = self.examples.starts[self._served[pool_edges[1:] - 1]]
        counts = np.diff(packs.pool_edges)
        return Runs(firsts, counts, steps=(lasts + 1 - firsts) // counts)

    def chunking(self, field: Field) -> Chunking:
        """For an order, a pool is like a chunk: any of its packs may need any part of it."""
        stored = field.chunking(self.span)
        if self.packs is None:
            return stored
        firsts = self.starts.at(self.packs.pool_edges[:-1])
        edges = distinct(np.concatenate([[0], firsts, [len(field)]]))
        if stored.grain.max() > np.diff(edges).max():
            return stored
        return Chunking(edges, np.diff(edges), stored.row_bytes, stored.nbytes, singly=False)

    def _samples_before(self, examples: Ints) -> Ints:
        """How many samples come before each of these cuts."""
        served = ints(np.searchsorted(self._served, examples))
        return served if self.packs is None else ints(np.searchsorted(self.packs.edges, served))

    def source_counts(self) -> Ints:
        return np.diff(self._samples_before(self._source_edges()))

    def _divide(self, held_out: HeldOut) -> Mapping[str, Stretches]:
        """train | val | test, among all examples, so that `seq_len` and `overlong` move none to another split."""
        if held_out.by_file:
            return held_files(self.examples.shard_edges, held_out)
        edges = self._source_edges()
        stops = edges[1:]
        parts = {}
        for split in sorted(held_out.fractions):
            counts = [held_count(held_out.fractions[split], total) for total in np.diff(edges).tolist()]
            starts = np.maximum(edges[:-1], stops - ints(counts))
            parts[split] = starts, stops
            stops = starts
        return parts | {"train": (edges[:-1], stops)}

    def _held_out_copies(self) -> np.ndarray:
        """The examples of "train" that are held out through another source of the same file."""
        starts, stops = self._stretches["train"]
        held = np.ones(len(self.examples.lengths), bool)
        held[spread(starts, stops - starts)] = False
        places = defaultdict(list)
        for shard, ends in zip(self.corpus.shards, pairwise(self.examples.shard_edges), strict=True):
            places[stored_as(shard.tokens.file), shard.tokens.name].append(slice(*ends))
        held_anywhere = np.empty_like(held)
        for copies in places.values():
            in_any = np.logical_or.reduce([held[copy] for copy in copies])
            for copy in copies:
                held_anywhere[copy] = in_any
        return held_anywhere & ~held

    def splits(self) -> dict[str, Runs]:
        """The samples of each fraction and of "train"."""
        parts = {}
        for split, (starts, stops) in self._stretches.items():
            firsts = self._samples_before(starts)
            parts[split] = Runs(firsts, self._samples_before(stops) - firsts)
            if not len(parts[split]):
                raise DataError(
                    f"{self.corpus.place}: of its {len(self._served)} examples, none is left for `{split}`. "
                    "Change the fractions, or add examples."
                )
        return parts

    def contents(self, samples: Ints) -> Contents:
        if self.packs is None:
            served, counts = samples, np.ones(len(samples), np.int64)
        else:
            served, counts = self.packs.examples_of(samples)
        examples = self._served[served]
        return Contents(examples, self._lengths(examples), counts)

    def request(self, samples: Ints, fields: Mapping[str, Field]) -> dict[str, Request]:
        contents = self.contents(samples)
        starts = self.examples.starts[contents.examples]
        if self.corpus.variable:
            return {key: Request(field, starts) for key, field in fields.items()}
        if self.packs is None:
            length = int(contents.lengths.max())
            return {key: Request(field, starts, length, contents.lengths) for key, field in fields.items()}
        starts, sizes = self._pieces(contents)
        valid = np.maximum(1, sizes)
        return {key: Request(field, starts, _PIECE_TOKENS, valid) for key, field in fields.items()}

    def _pieces(self, contents: Contents) -> tuple[Ints, Ints]:
        """Their starts and sizes, in a row for each sample. Pieces of size 0 fill the rows."""
        starts = self.examples.starts[contents.examples]
        pieces = -(-contents.lengths // _PIECE_TOKENS)
        firsts = spread(starts, pieces, _PIECE_TOKENS)
        sample_firsts = edges_of(contents.counts)[:-1]
        used = _leading(np.add.reduceat(pieces, sample_firsts))
        piece_starts = starts[sample_firsts, None].repeat(used.shape[1], 1)
        piece_starts[used] = firsts
        sizes = np.zeros(used.shape, np.int64)
        sizes[used] = np.minimum(_PIECE_TOKENS, (starts + contents.lengths).repeat(pieces) - firsts)
        return piece_starts, sizes

    def rows(self, values: Samples, contents: Contents, fills: Mapping[str, int]) -> tuple[Samples, np.ndarray]:
        """A row of stored values for each sample, ending in its key's fill, and which places are not fill."""
        totals = contents.totals
        real = _leading(totals, None if self.packs is None else self.capacity)
        if self.corpus.variable:
            streams = {key: _joined(rows, contents.lengths) for key, rows in values.items()}
        elif self.packs is not None:
            in_pieces = _leading(self._pieces(contents)[1], _PIECE_TOKENS)
            streams = {key: pieces[in_pieces] for key, pieces in values.items()}
        else:
            return {key: np.where(real, runs, runs.dtype.type(fills[key])) for key, runs in values.items()}, real
        made = {}
        for key, stream in streams.items():
            made[key] = np.full(real.shape, fills[key], stream.dtype)
            made[key][real] = stream
        return made, real


def _leading(counts: Ints, width: int | None = None) -> np.ndarray:
    """Along a new last axis, true for the first `counts` places."""
    width = int(counts.max()) if width is None else width
    narrow = np.min_scalar_type(width)  # compares several times faster
    return np.arange(width, dtype=narrow) < counts[..., None].astype(narrow)


def _joined(rows: np.ndarray, lengths: Ints) -> np.ndarray:
    return np.concatenate([row[:length] for row, length in zip(rows, lengths.tolist(), strict=True)])


def value_dtype(field: Field) -> np.dtype:
    """Of a field's numbers, also where they are in variable-length rows."""
    element = element_of(field.dtype)
    return field.dtype if element is None else element
