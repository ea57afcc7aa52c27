"""Where the windows of a corpus start.

Ten tokens with seq_len=4 make two windows, which share a token. The last token is in none::

    tokens     0 1 2 3 4 5 6 7 8 9
    window 0   0 1 2 3 4
    window 1           4 5 6 7 8

No window crosses a file or a packed row. Here a "row" is either: a file that is not packed is one long row.
"""

import functools
import logging
import warnings
from collections.abc import Mapping

import numpy as np

from batchloom.datasets.language_model.boundaries import longest_unlearnt_run, shard_has_labels
from batchloom.datasets.language_model.corpus import Corpus, HeldOut, split_by_file
from batchloom.errors import DataError
from batchloom.kernel.order import permute
from batchloom.ranges import Ints, Ranges, ints, spread
from batchloom.sampling.hashing import key_of
from batchloom.sampling.runs import Runs

log = logging.getLogger("lightning.pytorch.batchloom")

# Tokens that are in no window get a warning from this share of all tokens on, and otherwise a line in the log.
_NOTABLE_LOSS = 0.01
# Files that are not packed may always lose this many windows' worth, since even one small file loses its tail.
_TOLERATED_WINDOWS = 2
_CACHED_EPOCHS = 64  # every job of an epoch asks for the same offset


class TokenWindows:
    """The windows of a corpus, `seq_len` tokens apart.

    With offset="random", each epoch moves all windows of a file by one random offset. A sample then reads a run that
    covers every offset, so that the same blocks serve each epoch.

    Attributes:
        length: The tokens in a window.
        starts: The position of each window in the corpus, before any random offset.
        offset_counts: For each shard, how many offsets its windows can take. It is 1 where they do not move.
        reach: The tokens that are read for a window.
    """

    def __init__(self, corpus: Corpus, seq_len: int, offset: int | str, preinputs: bool) -> None:
        self.corpus = corpus
        self.seq_len = seq_len
        self._seq_lens_per_window = 2 if preinputs else 1
        self.length = seq_len * self._seq_lens_per_window + 1

        fixed_offset = 0 if isinstance(offset, str) else offset
        spare = corpus.widths - fixed_offset - self.length  # in a row of each shard, after its first window
        self._check_lengths(spare, needed=fixed_offset + self.length)

        if offset == "random":
            # Each window must fit under every offset. A short row keeps one window, and has fewer offsets.
            windows_per_row = np.where(spare < 0, 0, np.maximum(1, (spare + 1) // seq_len))
            self.offset_counts = np.clip(spare + 1, 1, seq_len)
        else:
            windows_per_row = spare // seq_len + 1
            self.offset_counts = np.ones_like(spare)

        offset_counts_in_use = self.offset_counts[spare >= 0]
        self._max_offset_count = int(offset_counts_in_use.max())
        self._same_offset_counts = bool((offset_counts_in_use == self._max_offset_count).all())
        self.reach = self.length + self._max_offset_count - 1

        row_counts = np.where(windows_per_row > 0, np.diff(corpus.edges) // corpus.widths, 0)
        unreached_per_row = spare - (windows_per_row - 1) * seq_len - (self.offset_counts - 1)
        self._report_unreached(row_counts * np.maximum(0, unreached_per_row))
        self.starts = self._window_starts(corpus.edges[:-1] + fixed_offset, row_counts, windows_per_row)

    def _window_starts(self, first_starts: Ints, row_counts: Ints, windows_per_row: Ints) -> Runs:
        """Each argument has a value for each shard."""
        widths = self.corpus.widths[row_counts > 0]
        has_one_width = (widths == widths[0]).all()
        if windows_per_row.max() == 1 and row_counts.max() > 1 and has_one_width:
            # One run for each shard will do, which saves a table with an entry for each row.
            return Runs(first_starts, row_counts, int(widths[0]))
        row_starts = spread(first_starts, row_counts, self.corpus.widths)
        return Runs(row_starts, np.repeat(windows_per_row, row_counts), self.seq_len)

    def _check_lengths(self, spare: Ints, needed: int) -> None:
        """A file too short for a window gets a warning. It is an error if its rows are packed, or all files are so."""
        shards = self.corpus.shards
        short = [shard for shard, spare_tokens in zip(shards, spare, strict=True) if spare_tokens < 0]
        reason = f"one window takes {needed} with seq_len={self.seq_len}"

        for shard in short:
            if shard.packed:
                longest_seq_len = self.seq_len + (shard.width - needed) // self._seq_lens_per_window
                remedy = f"Set seq_len={longest_seq_len} or less" if longest_seq_len > 0 else "Store longer rows"
                raise shard.tokens.error(f"its packed rows have {shard.width} tokens, and {reason}. {remedy}")

        if len(short) == len(shards):
            longest = max(shards, key=lambda shard: shard.tokens.shape[0]).tokens
            count = longest.shape[0]
            comparison = ", the most of any file" if len(shards) > 1 else ""
            remedy = "Lower `seq_len`" if count else "Leave this split out, or write it again"
            raise longest.error(f"it is too short: it has {count} tokens{comparison}, and {reason}. {remedy}")

        left_out = [shard for shard in short if shard.tokens.shape[0]]
        if left_out:
            warnings.warn(
                f"{len(left_out)} of {len(shards)} files are too short and are left out, first "
                f"{left_out[0].path}: {reason}.",
                stacklevel=2,
            )

    def _report_unreached(self, unreached_per_shard: Ints) -> None:
        """Say how many tokens come after the last window of their row."""
        unreached = int(unreached_per_shard.sum())
        if not unreached:
            return
        total = int(self.corpus.edges[-1])
        worst = self.corpus.shards[int(unreached_per_shard.argmax())]
        message = (
            f"{self.corpus.description}: {unreached:,} of {total:,} tokens are in no window with seq_len={self.seq_len}"
        )

        is_notable = unreached >= _NOTABLE_LOSS * total
        if is_notable and worst.packed:
            warnings.warn(
                f"{message}, because none crosses a row, and the rows of {worst.path} have {worst.width}. "
                f"Choose a seq_len that divides {worst.width - 1}, such as seq_len={worst.width - 1}.",
                stacklevel=2,
            )
        elif is_notable and unreached > _TOLERATED_WINDOWS * self.length:
            warnings.warn(f"{message}, because none crosses a file. Lower `seq_len`, or join the files.", stacklevel=2)
        else:
            log.info("%s.", message)

    def leave_out_unlearnt(self, may_leave_out: bool) -> None:
        """Leave out the windows whose mask is 0 throughout. Where windows move or follow on, refuse them instead."""
        corpus = self.corpus
        remedy = "Raise `seq_len`, or set `examples` to 'pad' or 'pack', or mask=False"
        if self._max_offset_count > 1 or not may_leave_out:
            for shard in corpus.shards:
                if longest_unlearnt_run(shard) >= self.seq_len:
                    raise shard.tokens.error(f"its mask leaves nothing to learn in some windows. {remedy}")
            return

        starts = self.starts.values()
        has_label = np.empty(len(starts), bool)
        for number, shard in enumerate(corpus.shards):
            own = slice(*starts.searchsorted(corpus.edges[number : number + 2]))
            own_starts = starts[own] - corpus.edges[number]
            has_label[own] = shard_has_labels(shard, own_starts, np.full(len(own_starts), self.length))
        if not has_label.any():
            raise DataError(f"{corpus.description}: its mask leaves nothing to learn in any window. {remedy}.")
        if not has_label.all():
            log.warning("%d of %d windows have no token to learn, and are left out.", (~has_label).sum(), len(starts))
            self.starts = self.starts.select(Runs.of(np.flatnonzero(has_label)))

    def valid_lengths(self, starts: Ints) -> Ints | None:
        """How much of the reach from each of these starts lies within its file. None if all of it always does."""
        if self._same_offset_counts:
            return None
        return self.length + self.offset_counts[self.corpus.shard_of(starts)] - 1

    def random_offsets(self, starts: Ints, seed: int, epoch: int) -> int | Ints:
        """How far this epoch's windows lie from these starts: one number for all, or one for each."""
        if self._max_offset_count == 1:
            return 0
        offset = _offset_of_epoch(self._max_offset_count, seed, epoch)
        if self._same_offset_counts:
            return offset
        return offset % self.offset_counts[self.corpus.shard_of(starts)]

    def cut(self, runs: np.ndarray, offsets: int | Ints) -> np.ndarray:
        """The window within each row of `runs`."""
        if isinstance(offsets, int):
            return runs[:, offsets : offsets + self.length]
        return np.take_along_axis(runs, offsets[:, None] + np.arange(self.length), axis=1)

    def hold_out(self, held_out: HeldOut) -> dict[str, Runs]:
        """The samples of each fraction and of "train". Which tokens are held out does not depend on `seq_len`."""
        if held_out.by_file:
            ranges_by_split = split_by_file(self.corpus.edges, held_out)
        else:
            ranges_by_split = self._split_tails(held_out.fractions)

        samples_by_split = {}
        for split, ranges in ranges_by_split.items():
            samples = self._windows_within(ranges)
            if not len(samples):
                remedy = "Change the fractions" if split == "train" else f"Raise {split}={held_out.fractions[split]}"
                raise DataError(
                    f"{self.corpus.description}: the {ranges.total} tokens of `{split}` are too short to "
                    f"hold one of the file's windows with seq_len={self.seq_len}. {remedy}, or lower `seq_len`."
                )
            samples_by_split[split] = samples
        return samples_by_split

    def _windows_within(self, ranges: Ranges) -> Runs:
        """The numbers of the windows that stay inside these ranges of tokens under every offset."""
        # A window in an earlier row than the stop is inside, even if the whole reach from its start would not be.
        start_limits = np.maximum(ranges.stops - self.reach + 1, self.corpus.row_starts(ranges.stops))
        firsts = self.starts.below(ranges.starts)
        return Runs(firsts, self.starts.below(start_limits) - firsts)

    def _split_tails(self, fractions: Mapping[str, float]) -> dict[str, Ranges]:
        """Divide the tokens as train | val | test. A split starts at the start of a packed row."""
        corpus = self.corpus
        edges = self._edges_to_split()
        is_packed = np.array([shard.packed for shard in corpus.shards])

        ranges_by_split = {}
        stops = edges[1:]
        for split in sorted(fractions):  # from the end: "test", then "val"
            token_counts = ints(np.round(np.diff(edges) * fractions[split]))
            starts = np.maximum(edges[:-1], stops - token_counts)
            starts = np.where(is_packed[corpus.shard_of(starts)], corpus.row_starts(starts), starts)
            ranges_by_split[split] = Ranges(starts, stops)
            stops = starts
        ranges_by_split["train"] = Ranges(edges[:-1], stops)
        return ranges_by_split

    def _edges_to_split(self) -> Ints:
        """The parts that each give a tail. Weighted sources do, or else a small last one would be all held out."""
        mixture = self.corpus.mixture
        if not mixture.weighted:
            return self.corpus.edges[[0, -1]]
        if mixture.by_share:
            return self.corpus.source_edges
        return self.corpus.leaf_edges  # saved runs with weights have a tail for each listed path


@functools.lru_cache(maxsize=_CACHED_EPOCHS)
def _offset_of_epoch(offset_count: int, seed: int, epoch: int) -> int:
    """A random offset below `offset_count`. Over the epochs, every offset comes once before any comes again."""
    shuffled = permute(ints([epoch % offset_count]), offset_count, key_of(seed, "offset"))
    return int(shuffled[0])
