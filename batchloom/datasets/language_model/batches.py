"""From rows of tokens to the keys that a model takes.

The format "shifted" has `inputs` and `targets`, which lie one token apart. The format "hf" has `input_ids` and `labels`
side by side, as Hugging Face's models shift them themselves.

Two examples, `a b c` and `d e`, packed with seq_len=5, in the format "hf"::

    input_ids        a    b  c    d   e    0
    labels        -100    b  c  -100  e  -100
    position_ids     0    1  2    0   1    0
    document_ids     0    0  0    1   1   -1
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from batchloom.datasets.collation import Samples
from batchloom.datasets.language_model.examples import SampleContents
from batchloom.datasets.language_model.options import TokenOptions
from batchloom.datasets.language_model.vocabulary import IGNORED_LABEL
from batchloom.kernel.values import applied, convert
from batchloom.ranges import Ints, edges_of, spread

_PADDING_DOCUMENT = -1


def widened(tokens: np.ndarray) -> Ints:
    """Rows of ids as a new int64 array."""
    return applied(convert(tokens.dtype.name, "int64"), tokens, np.int64)


def window_samples(tokens: np.ndarray, mask: np.ndarray | None, options: TokenOptions, eos: int | None) -> Samples:
    """The samples for a row of tokens each. Keys of ids may be views of `tokens`, for the caller to cast to int64."""
    if options.batch_format == "hf":
        inputs = tokens
        samples = {"input_ids": tokens, "labels": tokens}
        if mask is not None:
            samples["labels"] = widened(tokens)
            samples["labels"][mask == 0] = IGNORED_LABEL
    else:
        seq_len = options.seq_len
        inputs = tokens[:, -seq_len - 1 : -1]
        samples = {"inputs": inputs, "targets": tokens[:, -seq_len:]}
        if mask is not None:
            samples["mask"] = mask[:, -seq_len:].copy()
        if options.preinputs:
            samples["preinputs"] = tokens[:, :seq_len]

    if eos is not None:
        samples["position_ids"] = _positions_in_documents(inputs, eos)
    return samples


def _positions_in_documents(tokens: np.ndarray, eos: int) -> Ints:
    """Count from 0 at the start of each row, and again after each `eos`. All steps reuse one array."""
    columns = np.arange(tokens.shape[1])
    follows_eos = tokens[:, :-1] == eos
    document_starts = np.zeros(tokens.shape, np.int64)
    np.multiply(follows_eos, columns[1:], out=document_starts[:, 1:])  # its own column where one starts, else 0
    np.maximum.accumulate(document_starts, axis=1, out=document_starts)
    return np.subtract(columns, document_starts, out=document_starts)


def padded_samples(tokens: np.ndarray, weights: np.ndarray, is_real: np.ndarray, options: TokenOptions) -> Samples:
    """The samples for one padded example each. `weights` weigh the loss, and are 0 wherever `is_real` is false."""
    if options.batch_format == "hf":
        return _in_hf_format(tokens, weights) | {"attention_mask": is_real.astype(np.int64)}

    if tokens.shape[1] == 1:  # a lone token has no target, and a batch needs a column
        one_more_column = ((0, 0), (0, 1))
        tokens = np.pad(tokens, one_more_column, constant_values=options.pad_token_id)
        weights = np.pad(weights, one_more_column)
        is_real = np.pad(is_real, one_more_column)

    has_target = is_real[:, 1:]
    samples = _in_shifted_format(tokens, weights)
    samples["inputs"][~has_target] = options.pad_token_id
    return samples | {"attention_mask": has_target.astype(np.int64)}


def packed_samples(tokens: np.ndarray, weights: np.ndarray, contents: SampleContents, batch_format: str) -> Samples:
    """The samples for a pack of examples each."""
    position_ids, document_ids = _position_and_document_ids(contents, width=tokens.shape[1])
    # An example's first token is not to be predicted from the example before it.
    weights = np.where(position_ids == 0, weights.dtype.type(0), weights)
    if batch_format == "hf":
        return _in_hf_format(tokens, weights) | {"position_ids": position_ids, "document_ids": document_ids}
    ids_of_inputs = {"position_ids": position_ids[:, :-1], "document_ids": document_ids[:, :-1]}
    return _in_shifted_format(tokens, weights) | ids_of_inputs


def _in_hf_format(tokens: np.ndarray, weights: np.ndarray) -> Samples:
    ids = widened(tokens)
    return {"input_ids": ids, "labels": np.where(weights, ids, IGNORED_LABEL)}


def _in_shifted_format(tokens: np.ndarray, weights: np.ndarray) -> Samples:
    return {
        "inputs": widened(tokens[:, :-1]),
        "targets": widened(tokens[:, 1:]),
        "mask": weights[:, 1:].copy(),
    }


def _position_and_document_ids(contents: SampleContents, width: int) -> tuple[Ints, Ints]:
    """For each token, its position in its example and its example's number in the row."""
    row_count = len(contents.counts)
    numbers_in_row = spread(np.zeros(row_count, np.int64), contents.counts)

    # The padding of each row counts as one more example, so that the examples cover the batch.
    row_ends = edges_of(contents.counts)[1:]
    lengths = np.insert(contents.lengths, row_ends, width - contents.token_counts)
    numbers_in_row = np.insert(numbers_in_row, row_ends, _PADDING_DOCUMENT)

    example_starts = edges_of(lengths)[:-1]
    position_ids = np.arange(row_count * width) - example_starts.repeat(lengths)
    document_ids = numbers_in_row.repeat(lengths)
    return position_ids.reshape(-1, width), document_ids.reshape(-1, width)


def sample_text(sample: Mapping[str, Any], decode: Callable[[Ints], str]) -> str:
    """The text of a sample without its padding. Unless all of it is learnt, what is learnt stands between « and »."""
    ids, is_learnt = _real_tokens({key: np.asarray(value) for key, value in sample.items()})
    text = decode(ids)
    if is_learnt[1:].all():
        return text

    # The text of a token may depend on those before it, so each run is measured from the start.
    changes = np.flatnonzero(np.diff(is_learnt, prepend=False, append=False))
    cuts = [0, *(len(decode(ids[:change])) for change in changes), len(text)]
    runs = [text[start:stop] for start, stop in pairwise(cuts)]
    return "".join(f"«{run}»" if number % 2 else run for number, run in enumerate(runs))


def _real_tokens(sample: Samples) -> tuple[Ints, np.ndarray]:
    """The ids of one sample of either format, without padding, and which of them are learnt."""
    if "input_ids" in sample:
        ids = sample["input_ids"]
        is_learnt = sample["labels"] != IGNORED_LABEL
    else:
        ids = np.append(sample["inputs"][:1], sample["targets"])
        is_learnt = np.append(False, sample.get("mask", np.ones(len(ids) - 1)) != 0)

    count = len(ids)
    if "attention_mask" in sample:
        count -= int((sample["attention_mask"] == 0).sum())
    elif "document_ids" in sample and _PADDING_DOCUMENT in sample["document_ids"]:
        count = int((sample["document_ids"] != _PADDING_DOCUMENT).sum())
    elif "document_ids" in sample and "inputs" in sample and not is_learnt[-1]:
        count -= 1  # nothing says whether the last target is padding
    return ids[:count], is_learnt[:count]


def finish_batch(batch: dict[str, Any], trim: bool, cu_seqlens: bool) -> dict[str, Any]:
    """Do what depends on all the samples of one batch."""
    if trim:
        batch = _without_shared_padding(batch)
    if cu_seqlens:
        batch = batch | _sequence_boundaries(batch)
    return batch


def _without_shared_padding(batch: dict[str, Any]) -> dict[str, Any]:
    """Drop the last columns if they are padding in every row. Only examples of other batches needed those."""
    if "attention_mask" not in batch:
        return batch
    attention_mask = np.asarray(batch["attention_mask"])
    used_columns = np.flatnonzero(attention_mask.any(axis=0))
    width = used_columns[-1] + 1 if len(used_columns) else 1
    if width == attention_mask.shape[1]:
        return batch

    trimmed = dict(batch)
    for key, values in batch.items():
        # A key of another shape was added by a transform, and is left alone.
        if getattr(values, "shape", ())[:2] == attention_mask.shape:
            trimmed[key] = np.asarray(values)[:, :width].copy()
    return trimmed


def _sequence_boundaries(batch: dict[str, Any]) -> dict[str, Any]:
    """Where sequences start in the flattened batch, under the names that transformers uses.

    Padding is a sequence too, so that the sequences cover the batch.
    """
    ids = batch.get("input_ids", batch.get("inputs"))
    if ids is None:
        raise ValueError("cu_seqlens=True needs `input_ids` or `inputs`. Keep that key in `sample_transform`.")

    starts_sequence = np.zeros(ids.shape, bool)
    starts_sequence[:, 0] = True
    if "position_ids" in batch:
        starts_sequence |= np.asarray(batch["position_ids"]) == 0
    if "attention_mask" in batch:
        starts_sequence[:, 1:] |= np.diff(np.asarray(batch["attention_mask"]), axis=1) != 0

    edges = np.append(np.flatnonzero(starts_sequence), starts_sequence.size).astype(np.int32)
    longest = int(np.diff(edges).max())
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.copy(), "max_length_q": longest, "max_length_k": longest}
