"""Finding the samples in which a mask leaves nothing to learn. Alone in a batch, they would make its loss NaN."""

import numpy as np

from batchloom.datasets.language_model.corpus import read_in_pieces
from batchloom.datasets.language_model.shards import TokenShard
from batchloom.ranges import Ints, ints
from batchloom.storage.store import Store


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
        for piece_start, piece in read_in_pieces(shard.mask, store):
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
        for start, piece in read_in_pieces(shard.mask, store):
            learnt = np.append(last_learnt, start + np.flatnonzero(piece))
            longest = max(longest, int(np.diff(learnt, append=start + len(piece)).max()) - 1)
            last_learnt = learnt[-1]
    return longest
