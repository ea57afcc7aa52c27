"""Where the windows of a corpus start."""

import functools
import logging
import warnings
from collections.abc import Mapping

import numpy as np

from batchloom.datasets.language_model.corpus import Corpus
from batchloom.datasets.language_model.held_out import HeldOut, held_files
from batchloom.errors import DataError
from batchloom.ranges import Ints, ints, spread
from batchloom.sampling.frozen import permute
from batchloom.sampling.hashing import key_of
from batchloom.sampling.runs import Runs

log = logging.getLogger("lightning.pytorch.batchloom")

# Tokens after the last windows are worth a warning from this share on, unless they are only a tail or two.
_NOTABLE_LOSS = 0.01
_TAILS_TOLERATED = 2


class TokenWindows:
    """Windows of `length` tokens, `seq_len` apart, that stay within a file or packed row.

    A random offset moves them all by less than their file's `room`. `span` covers every such move, so that
    the same blocks serve each epoch.
    """

    def __init__(self, corpus: Corpus, seq_len: int, offset: int | str, preinputs: bool) -> None:
        self.corpus, self.seq_len = corpus, seq_len
        self.length = seq_len * (1 + preinputs) + 1
        first = 0 if isinstance(offset, str) else offset
        spare = corpus.widths - first - self.length
        self._check_lengths(spare, first + self.length)
        counts, self.room = spare // seq_len + 1, np.ones_like(spare)
        if offset == "random":
            counts = np.where(spare < 0, 0, np.maximum(1, (spare + 1) // seq_len))
            self.room = np.clip(spare + 1, 1, seq_len)
        rooms = self.room[spare >= 0]
        self._even = bool((rooms == rooms[0]).all())
        self._most_room = int(rooms.max())
        self.span = self.length + self._most_room - 1
        rows = np.where(counts > 0, np.diff(corpus.edges) // corpus.widths, 0)
        self._report_unreached(rows, spare - (counts - 1) * seq_len - (self.room - 1))
        firsts, widths = corpus.edges[:-1] + first, corpus.widths[rows > 0]
        if counts.max() == 1 and rows.max() > 1 and (widths == widths[0]).all():
            self.starts = Runs(firsts, rows, int(widths[0]))  # no table with an entry for each row
        else:
            self.starts = Runs(spread(firsts, rows, corpus.widths), np.repeat(counts, rows), seq_len)

    def _check_lengths(self, spare: Ints, needed: int) -> None:
        shards = self.corpus.shards
        short = [shard for shard, left in zip(shards, spare, strict=True) if left < 0]
        why = f"one window takes {needed} with seq_len={self.seq_len}"
        for shard in short:
            if shard.packed:
                most = self.seq_len + (shard.width - needed) // ((self.length - 1) // self.seq_len)
                remedy = f"Set seq_len={most} or less" if most > 0 else "Store longer rows"
                raise shard.tokens.error(f"its packed rows have {shard.width} tokens, and {why}. {remedy}")
        if len(short) == len(shards):
            longest = max(shards, key=lambda shard: shard.tokens.shape[0]).tokens
            among = ", the most of any file" * (len(shards) > 1)
            remedy = "Lower `seq_len`" if longest.shape[0] else "Leave this split out, or write it again"
            raise longest.error(f"it is too short: it has {longest.shape[0]} tokens{among}, and {why}. {remedy}")
        if short := [shard for shard in short if shard.tokens.shape[0]]:
            warnings.warn(
                f"{len(short)} of {len(shards)} files are too short and are left out, first "
                f"{short[0].tokens.file.path}: {why}.",
                stacklevel=2,
            )

    def _report_unreached(self, rows: Ints, tails: Ints) -> None:
        """`tails` are the tokens after the last window in each of a file's `rows`."""
        lost = rows * np.maximum(0, tails)
        if not lost.any():
            return
        total = int(self.corpus.edges[-1])
        shard = self.corpus.shards[int(lost.argmax())]
        message = (
            f"{self.corpus.place}: {lost.sum():,} of {total:,} tokens are in no window with seq_len={self.seq_len}"
        )
        if lost.sum() < _NOTABLE_LOSS * total or not (shard.packed or lost.sum() > _TAILS_TOLERATED * self.length):
            log.info("%s.", message)
        elif shard.packed:
            warnings.warn(
                f"{message}, because none crosses a row, and the rows of {shard.tokens.file.path} have {shard.width}. "
                f"Choose a seq_len that divides {shard.width - 1}, such as seq_len={shard.width - 1}.",
                stacklevel=2,
            )
        else:
            warnings.warn(f"{message}, because none crosses a file. Lower `seq_len`, or join the files.", stacklevel=2)

    def valid(self, starts: Ints) -> Ints | None:
        """How much of each span lies within its file, if any can reach past it."""
        return None if self._even else self.length + self.room[self.corpus.shard_of(starts)] - 1

    def moves(self, starts: Ints, seed: int, epoch: int) -> int | Ints:
        """How far this epoch's windows lie from `starts`."""
        move = _move(self._most_room, seed, epoch) if self._most_room > 1 else 0
        return move if self._even else move % self.room[self.corpus.shard_of(starts)]

    def hold_out(self, held_out: HeldOut) -> dict[str, Runs]:
        """The samples of each fraction and of "train". Which tokens are held out does not depend on `seq_len`."""
        fractions = held_out.fractions
        stretches = held_files(self.corpus.edges, held_out) if held_out.by_file else self._tails(fractions)
        parts = {}
        for split, (starts, stops) in stretches.items():
            firsts = self.starts.below(starts)
            ends = self.starts.below(np.maximum(stops - self.span + 1, self.corpus.row_starts(stops)))
            parts[split] = Runs(firsts, ends - firsts)
            if not len(parts[split]):
                remedy = "Change the fractions" if split == "train" else f"Raise {split}={fractions[split]}"
                raise DataError(
                    f"{self.corpus.place}: the {int((stops - starts).sum())} tokens of `{split}` are too short to "
                    f"hold one of the file's windows with seq_len={self.seq_len}. {remedy}, or lower `seq_len`."
                )
        return parts

    def _tails(self, fractions: Mapping[str, float]) -> dict[str, tuple[Ints, Ints]]:
        """train | val | test, in each source if they are weighted: else a small last one would be all held out."""
        corpus = self.corpus
        edges = corpus.edges[[0, -1]]
        if corpus.mixture.weighted:  # with weights, saved splits have a tail for each listed path
            edges = corpus.source_edges if corpus.mixture.by_share else corpus.leaf_edges
        packed, stops, parts = np.array([shard.packed for shard in corpus.shards]), edges[1:], {}
        for split in sorted(fractions):
            starts = np.maximum(edges[:-1], stops - ints(np.round(np.diff(edges) * fractions[split])))
            starts = np.where(packed[corpus.shard_of(starts)], corpus.row_starts(starts), starts)
            parts[split], stops = (starts, stops), starts
        return parts | {"train": (edges[:-1], stops)}


@functools.lru_cache(maxsize=64)
def _move(room: int, seed: int, epoch: int) -> int:
    """Every offset comes once before any comes again."""
    return int(permute(ints([epoch % room]), room, key_of(seed, "offset"))[0])
