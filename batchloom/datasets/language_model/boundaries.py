"""Finding where the examples of a corpus start and end, and the samples in which a mask leaves nothing to learn.

Alone in a batch, such a sample would make its loss NaN.
"""

import logging
from dataclasses import dataclass

import numpy as np

from batchloom.datasets.language_model.corpus import Corpus
from batchloom.datasets.language_model.shards import TokenShard
from batchloom.errors import DataError
from batchloom.formats.array import Array
from batchloom.formats.tokens import IndexedTokens
from batchloom.progress_bars import LateBar
from batchloom.ranges import Ints, distinct, edges_of, ints, range_of
from batchloom.reading import engine
from batchloom.reading.direct import row_lengths, scan
from batchloom.reading.field import Field
from batchloom.released import old_defaults
from batchloom.storage.store import Store

log = logging.getLogger("lightning.pytorch.batchloom")


@dataclass(frozen=True, eq=False)
class ExampleIndex:
    """Where each example of a corpus lies. It lists all that the files hold, the empty and the overlong too."""

    corpus: Corpus
    starts: Ints  # positions in `corpus.tokens`: of the first token, or of the variable-length row
    lengths: Ints  # in tokens
    shard_edges: Ints  # the first example of each shard, and then the number of examples

    def locate(self, example: int) -> tuple[TokenShard, int]:
        """The shard of an example, and its number there."""
        shard_index = int(range_of(self.shard_edges[:-1], example))
        return self.corpus.shards[shard_index], example - int(self.shard_edges[shard_index])

    def usable(self, seq_len: int, overlong: str, needs_labels: bool) -> Ints:
        """The numbers of the examples to serve. Any that are left out, or are going to be cut, are logged.

        One that has nothing to learn is left out if it is cut, or with `needs_labels`.
        """
        capacity = seq_len + 1
        is_empty = self.lengths == 0
        is_overlong = self.lengths > capacity
        too_long = f"longer than the {capacity} tokens of seq_len={seq_len}"

        if overlong == "error" and is_overlong.any():
            first = int(is_overlong.argmax())
            shard, number = self.locate(first)
            raise shard.tokens.error(
                f"example {number} has {self.lengths[first]} tokens. "
                f"In all, {is_overlong.sum():,} of {len(is_overlong):,} examples are {too_long}. "
                f"Set seq_len={self.lengths.max() - 1}, or `overlong` to 'truncate' or 'drop'",
                range(number, number + 1),
            )
        action = "drops" if overlong == "drop" else "cuts"
        self._log_examples(is_overlong, f"{too_long}, and overlong={overlong!r} {action} them")
        self._log_examples(is_empty, "empty, and are left out")

        is_left_out = is_empty | is_overlong if overlong == "drop" else is_empty
        if not old_defaults():
            is_unlearnt = self._lack_labels(~is_left_out & (is_overlong | needs_labels), capacity)
            self._log_examples(is_unlearnt, f"without a token to learn in their first {capacity}, and are left out")
            is_left_out = is_left_out | is_unlearnt
        usable = np.flatnonzero(~is_left_out)
        if not len(usable):
            remedy = "Raise `seq_len`" if is_overlong.any() else "Leave this split out, or write it again"
            raise DataError(
                f"{self.corpus.description}: it has no example of up to {capacity} tokens with one to learn. {remedy}."
            )
        return usable

    def _lack_labels(self, is_asked: np.ndarray, capacity: int) -> np.ndarray:
        """For the examples that are asked about, whether no token that fits is learnt. The very first never is."""
        lengths = np.minimum(self.lengths, capacity)
        has_label = lengths > 1
        for number, shard in enumerate(self.corpus.shards if self.corpus.mask is not None else ()):
            first, stop = self.shard_edges[number : number + 2]
            examples = first + np.flatnonzero(is_asked[first:stop])
            if shard.first_labels is not None:
                has_label[first:stop] = shard.first_labels < lengths[first:stop]
                continue
            if shard.offsets is not None:  # `batchloom tokenize` writes no whole example without a label
                examples = examples[self.lengths[examples] > capacity]
            starts = self.starts[examples] - self.corpus.edges[number]
            has_label[examples] = shard_has_labels(shard, starts, lengths[examples])
        return is_asked & ~has_label

    def _log_examples(self, is_affected: np.ndarray, condition: str) -> None:
        if is_affected.any():
            shard, number = self.locate(int(is_affected.argmax()))
            first = shard.tokens.error(f"the first is example {number}")  # only for its wording of file and field
            log.warning("%d of %d examples are %s. %s", is_affected.sum(), len(is_affected), condition, first)


def find_examples(corpus: Corpus, eos: int | None) -> ExampleIndex:
    """The index of a corpus, which is built once for each `eos`.

    `eos` is the stored id that ends an example. It serves only for files that mark their examples in no other way.
    """
    if eos not in corpus.example_indexes:
        corpus.example_indexes[eos] = _build_index(corpus, eos)
    return corpus.example_indexes[eos]


def _build_index(corpus: Corpus, eos: int | None) -> ExampleIndex:
    starts = []
    lengths = []
    bar = LateBar(total=int(corpus.edges[-1]), desc="Finding examples", unit="token", unit_scale=True)
    with bar, Store() as store:
        for shard, shard_start in zip(corpus.shards, corpus.edges[:-1].tolist(), strict=True):
            if shard.variable:
                starts.append(shard_start + np.arange(shard.tokens.shape[0]))
                lengths.append(_variable_row_lengths(shard, store))
            else:
                edges = _example_edges(shard, eos, store)
                starts.append(shard_start + edges[:-1])
                lengths.append(np.diff(edges))
            bar.update(shard.tokens.shape[0])

    shard_edges = edges_of([len(shard_lengths) for shard_lengths in lengths])
    return ExampleIndex(corpus, np.concatenate(starts), np.concatenate(lengths), shard_edges)


def _variable_row_lengths(shard: TokenShard, store: Store) -> Ints:
    lengths = row_lengths(shard.tokens, store)
    if shard.mask is not None:
        unequal = np.flatnonzero(row_lengths(shard.mask, store) != lengths)
        if len(unequal):
            cause = f"row {unequal[0]} is not as long as that of {shard.tokens.name!r}. Store one value for each token"
            raise shard.mask.error(cause)
    return lengths


def _example_edges(shard: TokenShard, eos: int | None, store: Store) -> Ints:
    """Where the examples of a run of tokens start, and the last one stops: by its index, rows, offsets or `eos`."""
    tokens = shard.tokens
    if isinstance(tokens, IndexedTokens):
        with tokens.naming_errors():
            return tokens.index.document_edges(tokens.shape[0], store)
    if shard.lengths is not None:
        return edges_of(shard.lengths)
    if shard.offsets is not None:
        return _read_offsets(shard.offsets, tokens.shape[0], store)

    if eos is None:
        eos = shard.eos
    if eos is None:
        raise tokens.error("nothing in it marks where examples end. Set `eos_token_id` to the token that ends each")
    return _scan_for_eos(shard, eos, store)


def _read_offsets(offsets: Array, token_count: int, store: Store) -> Ints:
    edges = ints(engine.read(offsets, offsets.whole, store))
    covers_tokens = edges.ndim == 1 and len(edges) > 0 and edges[0] == 0 and edges[-1] == token_count
    if not covers_tokens or (np.diff(edges) < 0).any():
        raise offsets.error(f"it does not rise from 0 to the {token_count} tokens. Tokenize the text again")
    return edges


def _scan_for_eos(shard: TokenShard, eos: int, store: Store) -> Ints:
    """An example ends after each `eos`, and at the end of a packed row or of the file."""
    row_edges = np.arange(0, shard.tokens.shape[0] + 1, max(1, shard.width))
    edges = [row_edges]
    for start, piece in scan(Field([shard.tokens]), store):
        edges.append(start + np.flatnonzero(piece == eos) + 1)
    return distinct(np.concatenate(edges))


def shard_has_labels(shard: TokenShard, starts: Ints, lengths: Ints) -> np.ndarray:
    """For each run of tokens, whether its mask is set anywhere after the first. Runs start and end in rising order.

    Where each row is an example, `starts` are the numbers of rows.
    """
    assert shard.mask is not None
    has_label = np.zeros(len(starts), bool)
    if not len(starts):
        return has_label

    stops = starts + (1 if shard.variable else lengths)
    with Store() as store:
        for piece_start, piece in scan(Field([shard.mask]), store):
            runs = slice(stops.searchsorted(piece_start, "right"), starts.searchsorted(piece_start + len(piece)))
            if shard.variable:
                rows = zip(piece[starts[runs] - piece_start], lengths[runs].tolist(), strict=True)
                has_label[runs] = [row[1:length].any() for row, length in rows]
            elif runs.start < runs.stop:
                learnt = ints(np.flatnonzero(piece)) + piece_start
                has_label[runs] |= learnt.searchsorted(stops[runs]) > learnt.searchsorted(starts[runs] + 1)
    return has_label


def longest_unlearnt_run(shard: TokenShard) -> int:
    """The most tokens in a row whose mask is 0."""
    assert shard.mask is not None
    longest = 0
    last_learnt = -1
    with Store() as store:
        for start, piece in scan(Field([shard.mask]), store):
            learnt = np.append(last_learnt, start + np.flatnonzero(piece))
            longest = max(longest, int(np.diff(learnt, append=start + len(piece)).max()) - 1)
            last_learnt = learnt[-1]
    return longest
