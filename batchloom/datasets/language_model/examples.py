"""Samples that are whole examples, one each or packed: which examples they hold, and how those are read.

Examples are numbered in two ways. The index numbers all that the files hold. The served examples are those that are
not left out, and samples and packs count only these.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from batchloom.datasets.collation import Samples
from batchloom.datasets.language_model.boundaries import ExampleIndex
from batchloom.datasets.language_model.corpus import HeldOut, split_by_file
from batchloom.errors import DataError
from batchloom.ranges import Ints, Ranges, ceil_div, distinct, edges_of, ints, range_of, spread
from batchloom.reading.field import Field, Request
from batchloom.released import old_defaults
from batchloom.sampling.frozen import held_count
from batchloom.sampling.layout import Chunking
from batchloom.sampling.packing import Packs, pack
from batchloom.sampling.runs import Runs
from batchloom.sampling.streams import CoarserStreams

# A request is for runs of one length. A pack asks for short ones, or its longest example would set the cost of all.
_PIECE_TOKENS = 32
_PRECEDENCE = {"train": 0, "val": 1, "test": 2}


class SampleContents(NamedTuple):
    """The examples that some samples hold."""

    examples: Ints  # their numbers in the index, sample after sample
    lengths: Ints  # of each example, once it is cut to fit
    counts: Ints  # of the examples in each sample

    @property
    def first_examples(self) -> Ints:
        """Where each sample starts in `examples`."""
        return edges_of(self.counts)[:-1]

    @property
    def token_counts(self) -> Ints:
        """The number of real tokens in each sample."""
        return np.add.reduceat(self.lengths, self.first_examples)

    def example_at(self, sample: int, column: int) -> tuple[int, int]:
        """The example that a token of a sample belongs to, and the token's position in that example."""
        token_edges = edges_of(self.lengths)
        token = int(token_edges[self.first_examples[sample]]) + column
        index = int(range_of(token_edges, token))
        return int(self.examples[index]), token - int(token_edges[index])


class ExampleSamples:
    """The samples of a corpus of examples. Each is one served example, or if `packed` as many as fit.

    No pack mixes the splits of `held_out`, or sources that are drawn at different rates.

    Attributes:
        capacity: The most tokens that a sample may hold.
        packs: Which served examples each sample holds, or None without packing.
        width: The tokens in the longest sample, with its padding.
        starts: The position in the corpus that stands for each sample in an order.
        reach: The positions that a typical sample reads.
    """

    def __init__(
        self, index: ExampleIndex, *, seq_len: int, overlong: str, packed: bool, needs_labels: bool, held_out: HeldOut
    ) -> None:
        self.index = index
        self.corpus = index.corpus
        self.capacity = seq_len + 1

        self._served = index.usable(seq_len, overlong, needs_labels)
        self._ranges_by_split: Mapping[str, Ranges] = {}
        if held_out.fractions:
            self._ranges_by_split = self._divide(held_out)
            is_copy = self._copies_of_held_out()
            self._served = self._served[~is_copy[self._served]]

        lengths = self._cut_lengths(self._served)
        self.packs: Packs | None = None
        if packed:
            self.packs = pack(lengths, self.capacity, held_out.seed, self._served_before(self._pack_boundaries()))
            self.width = self.capacity
            self.starts = self._pack_starts(self.packs)
        else:
            self.width = int(lengths.max())
            self.starts = Runs(index.starts[self._served], np.ones(len(lengths), np.int64))
        self.reach = 1 if self.corpus.variable else int(lengths.sum()) // len(self.starts)

    def _cut_lengths(self, examples: Ints) -> Ints:
        return np.minimum(self.index.lengths[examples], self.capacity)

    def _served_before(self, examples: Ints) -> Ints:
        """How many served examples come before each of these examples of the index."""
        return ints(np.searchsorted(self._served, examples))

    def _samples_before(self, examples: Ints) -> Ints:
        """How many samples come before each of these examples of the index. No pack may reach across one."""
        served = self._served_before(examples)
        if self.packs is None:
            return served
        return ints(np.searchsorted(self.packs.edges, served))

    def _source_edges(self) -> Ints:
        """Where the sources start in the index. They count as one unless they are drawn at different rates."""
        edges = self.index.shard_edges
        return edges[self.corpus.source_shards] if self.corpus.mixture.weighted else edges[[0, -1]]

    def _pack_boundaries(self) -> Ints:
        """The examples of the index at which a source or a split starts or stops."""
        boundaries = [self._source_edges()]
        for ranges in self._ranges_by_split.values():
            boundaries += [ranges.starts, ranges.stops]
        return np.concatenate(boundaries)

    def _pack_starts(self, packs: Packs) -> Runs:
        """A pack has no one position in the files, so those of a pool count as lying evenly over the pool."""
        served_edges = packs.edges[packs.pool_edges]
        first_positions = self.index.starts[self._served[served_edges[:-1]]]
        last_positions = self.index.starts[self._served[served_edges[1:] - 1]]
        pack_counts = np.diff(packs.pool_edges)
        return Runs(first_positions, pack_counts, steps=(last_positions + 1 - first_positions) // pack_counts)

    def length_at(self, starts: Ints) -> Ints:
        """The lengths of the examples that start at these positions, once they are cut to fit."""
        return self._cut_lengths(range_of(self.index.starts, starts))

    def source_counts(self) -> Ints:
        """The number of samples of each source."""
        return np.diff(self._samples_before(self._source_edges()))

    def chunking(self, field: Field) -> Chunking:
        """The chunks that an order should keep together. A pool counts as one, as each pack may need any part of it."""
        stored = field.chunking(self.reach)
        if self.packs is None:
            return stored
        pool_starts = self.starts.at(self.packs.pool_edges[:-1])
        edges = distinct(np.concatenate([[0], pool_starts, [len(field)]]))
        pool_lengths = np.diff(edges)
        if stored.grain.max() > pool_lengths.max():
            return replace(stored, streams=CoarserStreams(field.streams, edges, pool_lengths))
        return Chunking(edges, pool_lengths, stored.row_bytes, stored.nbytes, singly=False)

    def splits(self) -> dict[str, Runs]:
        """The samples of each fraction that is held out, and of "train"."""
        samples_by_split = {}
        for split, ranges in self._ranges_by_split.items():
            firsts = self._samples_before(ranges.starts)
            samples = Runs(firsts, self._samples_before(ranges.stops) - firsts)
            if not len(samples):
                raise DataError(
                    f"{self.corpus.description}: of its {len(self._served)} examples, none is left for `{split}`. "
                    "Change the fractions, or add examples."
                )
            samples_by_split[split] = samples
        return samples_by_split

    def _divide(self, held_out: HeldOut) -> dict[str, Ranges]:
        """Divide the index as train | val | test. All examples count, so `seq_len` and `overlong` move none."""
        if held_out.by_file:
            return split_by_file(self.index.shard_edges, held_out)

        edges = self._source_edges()
        ranges_by_split = {}
        stops = edges[1:]
        for split in sorted(held_out.fractions):  # from the end: "test", then "val"
            counts = [held_count(held_out.fractions[split], total) for total in np.diff(edges).tolist()]
            starts = np.maximum(edges[:-1], stops - ints(counts))
            ranges_by_split[split] = Ranges(starts, stops)
            stops = starts
        ranges_by_split["train"] = Ranges(edges[:-1], stops)
        return ranges_by_split

    def _copies_of_held_out(self) -> np.ndarray:
        """For each example, whether another source of the same file holds it out: for `test`, or else for `val`."""
        precedence = np.zeros(len(self.index.lengths), np.int8)
        for split, (starts, stops) in self._ranges_by_split.items():
            precedence[spread(starts, stops - starts)] = _PRECEDENCE[split]
        if old_defaults():
            precedence = precedence.clip(max=1)

        copies_by_array = defaultdict(list)
        for shard, (start, stop) in zip(self.corpus.shards, pairwise(self.index.shard_edges), strict=True):
            copies_by_array[shard.tokens.identity].append(slice(start, stop))

        is_copy = np.empty(len(precedence), bool)
        for copies in copies_by_array.values():
            highest = np.maximum.reduce([precedence[copy] for copy in copies])
            for copy in copies:
                is_copy[copy] = precedence[copy] < highest
        return is_copy

    def contents(self, samples: Ints) -> SampleContents:
        if self.packs is None:
            served = samples
            counts = np.ones(len(samples), np.int64)
        else:
            served, counts = self.packs.examples_of(samples)
        examples = self._served[served]
        return SampleContents(examples, self._cut_lengths(examples), counts)

    def request(self, samples: Ints, fields: Mapping[str, Field]) -> dict[str, Request]:
        """What these samples read of each field: variable-length rows, one run each, or the pieces of packs."""
        contents = self.contents(samples)
        starts = self.index.starts[contents.examples]
        if self.corpus.variable:
            return {key: Request(field, starts) for key, field in fields.items()}
        if self.packs is None:
            longest = int(contents.lengths.max())
            return {key: Request(field, starts, longest, contents.lengths) for key, field in fields.items()}

        piece_starts, piece_sizes = self._pieces(contents)
        valid = np.maximum(1, piece_sizes)
        return {key: Request(field, piece_starts, _PIECE_TOKENS, valid) for key, field in fields.items()}

    def _pieces(self, contents: SampleContents) -> tuple[Ints, Ints]:
        """Cut the examples of packs into pieces of at most `_PIECE_TOKENS`.

        Returns their starts and their sizes, with a row for each sample. Short rows are filled with pieces of size 0,
        which start where the sample does.
        """
        example_starts = self.index.starts[contents.examples]
        example_stops = example_starts + contents.lengths
        pieces_per_example = ceil_div(contents.lengths, _PIECE_TOKENS)
        flat_starts = spread(example_starts, pieces_per_example, _PIECE_TOKENS)
        flat_sizes = np.minimum(_PIECE_TOKENS, example_stops.repeat(pieces_per_example) - flat_starts)

        first_examples = contents.first_examples
        pieces_per_sample = np.add.reduceat(pieces_per_example, first_examples)
        is_used = _prefix_mask(pieces_per_sample)

        starts = example_starts[first_examples, None].repeat(is_used.shape[1], axis=1)
        starts[is_used] = flat_starts
        sizes = np.zeros(is_used.shape, np.int64)
        sizes[is_used] = flat_sizes
        return starts, sizes

    def padded_rows(
        self, values: Samples, contents: SampleContents, padding: Mapping[str, int]
    ) -> tuple[Samples, np.ndarray]:
        """Turn what `request` read into a row for each sample, which ends in its key's `padding`.

        Also returns a mask of the columns that hold real tokens.
        """
        is_real = _prefix_mask(contents.token_counts, width=None if self.packs is None else self.capacity)
        if self.corpus.variable:
            real_values = {key: _concatenated(rows, contents.lengths) for key, rows in values.items()}
        elif self.packs is not None:
            _, piece_sizes = self._pieces(contents)
            is_in_piece = _prefix_mask(piece_sizes, width=_PIECE_TOKENS)
            real_values = {key: pieces[is_in_piece] for key, pieces in values.items()}
        else:  # each sample is a row already
            rows = {key: np.where(is_real, runs, _fitting(padding[key], runs.dtype)) for key, runs in values.items()}
            return rows, is_real

        rows = {}
        for key, flat_values in real_values.items():
            rows[key] = np.full(is_real.shape, _fitting(padding[key], flat_values.dtype))
            rows[key][is_real] = flat_values
        return rows, is_real


def _fitting(padding: int, dtype: np.dtype) -> np.ndarray:
    """The padding in this type, or in int64 if it does not fit."""
    fits = dtype.kind not in "iu" or padding <= np.iinfo(dtype).max
    return np.array([padding], dtype if fits else np.int64)


def _prefix_mask(counts: Ints, width: int | None = None) -> np.ndarray:
    """A mask with a new last axis, on which the first `counts` values are true. By default it is just wide enough."""
    if width is None:
        width = int(counts.max())
    narrow_dtype = np.min_scalar_type(width)  # compares several times faster
    return np.arange(width, dtype=narrow_dtype) < counts[..., None].astype(narrow_dtype)


def _concatenated(rows: np.ndarray, lengths: Ints) -> np.ndarray:
    """Variable-length rows end to end, each cut to its length."""
    return np.concatenate([row[:length] for row, length in zip(rows, lengths.tolist(), strict=True)])
