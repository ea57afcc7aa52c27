"""Where the examples of a corpus start and end."""

import logging
from dataclasses import dataclass

import numpy as np

from batchloom.datasets.language_model.corpus import Corpus, Shard, pieces_of
from batchloom.datasets.lengths import row_lengths
from batchloom.datasets.metadata_progress import LateBar
from batchloom.errors import DataError
from batchloom.formats.tokens import IndexedTokens
from batchloom.io.store import Store
from batchloom.ranges import Ints, distinct, edges_of, ints, range_of
from batchloom.reading import engine

log = logging.getLogger("lightning.pytorch.batchloom")


@dataclass(frozen=True, eq=False)
class Examples:
    """All that the files hold, the empty and the overlong too."""

    corpus: Corpus
    starts: Ints  # in `corpus.tokens`: a token, or a variable-length row
    lengths: Ints
    shard_edges: Ints  # among the examples

    def place_of(self, example: int) -> tuple[Shard, int]:
        """Its file, and its number there."""
        shard = int(range_of(self.shard_edges[:-1], example))
        return self.corpus.shards[shard], example - int(self.shard_edges[shard])

    def usable(self, seq_len: int, overlong: str) -> Ints:
        """The numbers of those to serve. Any that are left out, or are going to be cut, are logged."""
        capacity = seq_len + 1
        empty = self.lengths == 0
        too_long = self.lengths > capacity
        over = f"longer than the {capacity} tokens of seq_len={seq_len}"
        if overlong == "error" and too_long.any():
            first = int(too_long.argmax())
            shard, number = self.place_of(first)
            raise shard.tokens.error(
                f"example {number} has {self.lengths[first]} tokens. In all, {too_long.sum():,} of {len(too_long):,} "
                f"examples are {over}. Set seq_len={self.lengths.max() - 1}, or `overlong` to 'truncate' or 'drop'",
                range(number, number + 1),
            )
        self._report(too_long, f"{over}, and overlong={overlong!r} {'drops' if overlong == 'drop' else 'cuts'} them")
        self._report(empty, "empty, and are left out")
        kept = np.flatnonzero(~(empty | too_long) if overlong == "drop" else ~empty)
        if not len(kept):
            remedy = "Raise `seq_len`" if too_long.any() else "Leave this split out, or write it again"
            raise DataError(f"{self.corpus.place}: it has no example of 1 to {capacity} tokens. {remedy}.")
        return kept

    def _report(self, chosen: np.ndarray, what: str) -> None:
        if chosen.any():
            shard, number = self.place_of(int(chosen.argmax()))
            first = shard.tokens.error(f"the first is example {number}")
            log.warning("%d of %d examples are %s. %s", chosen.sum(), len(chosen), what, first)


def find_examples(corpus: Corpus, eos: int | None) -> Examples:
    """`eos` is as stored. It serves only for files that mark their examples in no other way."""
    if eos not in corpus.examples:
        starts = []
        lengths = []
        bar = LateBar(total=int(corpus.edges[-1]), desc="Finding examples", unit="token", unit_scale=True)
        with bar, Store() as store:
            for shard, offset in zip(corpus.shards, corpus.edges.tolist(), strict=False):
                if shard.variable:
                    lengths.append(_variable_lengths(shard, store))
                    starts.append(offset + np.arange(len(lengths[-1])))
                else:
                    edges = _edges(shard, eos, store)
                    lengths.append(np.diff(edges))
                    starts.append(offset + edges[:-1])
                bar.update(shard.tokens.shape[0])
        shard_edges = edges_of([len(each) for each in lengths])
        corpus.examples[eos] = Examples(corpus, np.concatenate(starts), np.concatenate(lengths), shard_edges)
    return corpus.examples[eos]


def _variable_lengths(shard: Shard, store: Store) -> Ints:
    lengths = row_lengths(shard.tokens, store)
    if shard.mask is not None:
        unequal = np.flatnonzero(row_lengths(shard.mask, store) != lengths)
        if len(unequal):
            cause = f"row {unequal[0]} is not as long as that of {shard.tokens.name!r}. Store one value for each token"
            raise shard.mask.error(cause)
    return lengths


def _edges(shard: Shard, eos: int | None, store: Store) -> Ints:
    tokens = shard.tokens
    total = tokens.shape[0]
    if isinstance(tokens, IndexedTokens):
        with tokens.blamed():
            return tokens.index.document_edges(total, store)
    if shard.offsets is not None:
        edges = ints(engine.read(shard.offsets, shard.offsets.whole, store))
        if edges.ndim != 1 or not len(edges) or edges[0] != 0 or edges[-1] != total or (np.diff(edges) < 0).any():
            raise shard.offsets.error(f"it does not rise from 0 to the {total} tokens. Tokenize the text again")
        return edges
    if eos is None:
        eos = shard.eos
    if eos is None:
        raise tokens.error("nothing in it marks where examples end. Set `eos_token_id` to the token that ends each")
    ends = [np.arange(0, total + 1, max(1, shard.width))]  # a packed row ends its last example too
    for start, piece in pieces_of(tokens, store):
        ends.append(start + 1 + np.flatnonzero(piece == eos))
    return distinct(np.concatenate(ends))
