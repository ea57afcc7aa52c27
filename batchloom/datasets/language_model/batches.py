"""From rows of whole examples to what a model takes.

Two examples, `a b c` and `d e`, packed with seq_len=5, in the format "hf":

    input_ids        a    b  c    d   e    0
    labels        -100    b  c  -100  e  -100
    position_ids     0    1  2    0   1    0
    document_ids     0    0  0    1   1   -1
"""

from typing import Any

import numpy as np

from batchloom.datasets.collation import Samples
from batchloom.datasets.language_model.examples import Contents
from batchloom.ranges import Ints, edges_of, spread

IGNORED_LABEL = -100  # what torch's cross entropy, and so Hugging Face's models, pass over
PADDING_ID = 0  # any id will do, as it is neither attended to nor learnt
_PADDING_DOCUMENT = -1


def padded_samples(tokens: np.ndarray, weights: np.ndarray, real: np.ndarray, batch_format: str) -> Samples:
    """`weights` are 0 wherever `real` is false."""
    if batch_format == "hf":
        return _unshifted(tokens, weights) | {"attention_mask": real.astype(np.int64)}
    if tokens.shape[1] == 1:  # a lone token has no target, and a batch needs a column
        tokens, weights, real = (np.pad(each, ((0, 0), (0, 1))) for each in (tokens, weights, real))
    has_target = real[:, 1:]
    made = _shifted(tokens, weights)
    made["inputs"][~has_target] = PADDING_ID
    return made | {"attention_mask": has_target.astype(np.int64)}


def packed_samples(tokens: np.ndarray, weights: np.ndarray, contents: Contents, batch_format: str) -> Samples:
    positions, documents = _numbered(contents, tokens.shape[1])
    weights = np.where(positions == 0, weights.dtype.type(0), weights)
    if batch_format == "hf":
        return _unshifted(tokens, weights) | {"position_ids": positions, "document_ids": documents}
    return _shifted(tokens, weights) | {"position_ids": positions[:, :-1], "document_ids": documents[:, :-1]}


def _unshifted(tokens: np.ndarray, weights: np.ndarray) -> Samples:
    ids = tokens.astype(np.int64)
    return {"input_ids": ids, "labels": np.where(weights, ids, IGNORED_LABEL)}


def _shifted(tokens: np.ndarray, weights: np.ndarray) -> Samples:
    return {
        "inputs": tokens[:, :-1].astype(np.int64),
        "targets": tokens[:, 1:].astype(np.int64),
        "mask": weights[:, 1:].copy(),
    }


def _numbered(contents: Contents, width: int) -> tuple[Ints, Ints]:
    """Each token's place in its example, and its example's in the row. A row's padding counts like one more."""
    row_ends = edges_of(contents.counts)[1:]
    lengths = np.insert(contents.lengths, row_ends, width - contents.totals)
    numbers = np.insert(spread(np.zeros_like(row_ends), contents.counts), row_ends, _PADDING_DOCUMENT)
    positions = np.arange(len(row_ends) * width) - edges_of(lengths)[:-1].repeat(lengths)
    return positions.reshape(-1, width), numbers.repeat(lengths).reshape(-1, width)


def finished(batch: dict[str, Any], trim: bool, cu_seqlens: bool) -> dict[str, Any]:
    """What depends on all the samples of a batch. Its values may be arrays or tensors."""
    if trim:
        batch = _trimmed(batch)
    return batch | _sequence_boundaries(batch) if cu_seqlens else batch


def _trimmed(batch: dict[str, Any]) -> dict[str, Any]:
    """Without the padding that only other batches' examples needed. Keys of other shapes are a transform's."""
    if "attention_mask" not in batch:
        return batch
    attended = np.asarray(batch["attention_mask"])
    columns = np.flatnonzero(attended.any(0))
    width = columns[-1] + 1 if len(columns) else 1
    if width == attended.shape[1]:
        return batch
    return {
        key: np.asarray(values)[:, :width].copy() if getattr(values, "shape", ())[:2] == attended.shape else values
        for key, values in batch.items()
    }


def _sequence_boundaries(batch: dict[str, Any]) -> dict[str, Any]:
    """Under the names that transformers gives them. Padding is a sequence too, so that they cover the batch."""
    ids = batch.get("input_ids", batch.get("inputs"))
    if ids is None:
        raise ValueError("cu_seqlens=True needs `input_ids` or `inputs`. Keep that key in `sample_transform`.")
    begins = np.zeros(ids.shape, bool)
    if "position_ids" in batch:
        begins |= np.asarray(batch["position_ids"]) == 0
    if "attention_mask" in batch:
        begins[:, 1:] |= np.diff(np.asarray(batch["attention_mask"]), axis=1) != 0
    begins[:, 0] = True
    edges = np.append(np.flatnonzero(begins), begins.size).astype(np.int32)
    longest = int(np.diff(edges).max())
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.copy(), "max_length_q": longest, "max_length_k": longest}
