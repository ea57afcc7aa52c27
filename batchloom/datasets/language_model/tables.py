"""Tokens in Parquet and Arrow, as Hugging Face's `datasets` stores them: a list of ids in each row.

The lists of a column are read as one run. The columns beside the ids say which tokens are learnt, and which are only
padding. Where there are any, opening reads them once, to check that they line up with the ids.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.language_model.null_rows import with_nulls_filled
from batchloom.datasets.language_model.vocabulary import IGNORED_LABEL, MASK_SUFFIX
from batchloom.errors import DamagedRows, DataError, listed
from batchloom.formats.array import Array, Box
from batchloom.formats.arrow.columns import FlatValues
from batchloom.formats.arrow.container import ArrowContainer
from batchloom.formats.arrow.groups import Undecodable
from batchloom.formats.composed import UnevenArray
from batchloom.ranges import Ints, edges_of
from batchloom.storage.parallel import parallel_map
from batchloom.storage.store import Store

_IDS = "input_ids"
_ATTENTION = "attention_mask"
_LABELS = "labels"
_MASKS = (_LABELS, "completion_mask", "assistant_masks")
_OTHER_MASKS = ("label_ids", "loss_mask", "assistant_mask", "response_mask")  # some are stored shifted
_THREADS = 4  # each holds a row group of every column that is checked


class TableTokens(NamedTuple):
    """The tokens of one table, without any padding."""

    tokens: Array
    lengths: Ints | None = None  # of each row, if the rows were read
    mask: Array | None = None
    first_labels: Ints | None = None  # in each row, the first token to learn after its very first. Else its length


def open_table(container: ArrowContainer, field: str | None, mask: bool | str | None, by_row: bool) -> TableTokens:
    """`by_row` asks for the `lengths`."""
    name = field or _IDS
    if container.kind(name) != "array":
        raise DataError(
            f"{container.file.path}: it has no column {name!r}. Set `field` to the one with the ids, or make ids of "
            f"text with `batchloom tokenize`. Its columns: {listed(container.children(''))}."
        )
    masks = _mask_names(container, name, mask)
    attention = _attention_name(container, name)
    read = partial(_table_of, container, name, masks, attention, keeps_weights=isinstance(mask, str))
    try:
        return read(container.flat, by_row)
    except DamagedRows as error:
        columns: dict[str, Any] = {each: container.lengths(each) for each in (name, *masks, attention) if each}
        try:
            groups = with_nulls_filled(columns[name].groups, [each.leaf for each in columns.values()], container.store)
        except Undecodable:
            raise error from None
        if not len(groups.null_rows):
            raise
        table = read(lambda each: groups.flat(columns[each].leaf, container.store), True)
        cause = f"row {groups.null_rows[0]} has a null in {' or '.join(map(repr, columns))}"
        table.tokens.truncation = f"{cause}. Fill or drop such rows ({len(groups.null_rows):,} in all)"
        return table


def _table_of(
    container: ArrowContainer,
    name: str,
    mask_names: list[str],
    attention_name: str | None,
    flat: Callable[[str], FlatValues],
    by_row: bool,
    keeps_weights: bool,
) -> TableTokens:
    ids = flat(name)
    if ids.dtype.kind not in "iu":
        raise ids.error(f"it holds {ids.dtype}, and tokens are integers. Check `field`, or store it as integers")
    masks = list(map(flat, mask_names))
    attention = flat(attention_name) if attention_name else None
    if attention is not None and _is_all_ones(attention, container.store):
        attention = None
    if not (masks or by_row) and attention is None:
        return TableTokens(ids)

    summarize = partial(_summary, ids=ids, masks=masks, attention=attention, store=container.store)
    summaries = list(parallel_map(summarize, range(len(ids.edges) - 1), _THREADS))
    lengths, first_labels = np.concatenate([np.zeros((2, 0), np.int32), *summaries], axis=1)
    edges = edges_of([summary[0].sum(dtype=np.int64) for summary in summaries])

    tokens = ids if attention is None else _Unpadded([ids], attention, edges, ids.dtype)
    if not masks:
        return TableTokens(tokens, lengths)
    dtype = masks[0].dtype if keeps_weights and not _is_labels(masks[0]) else np.dtype(bool)
    return TableTokens(tokens, lengths, _UnpaddedMask(masks, attention, edges, dtype), first_labels)


def _mask_names(container: ArrowContainer, ids_name: str, mask: bool | str | None) -> list[str]:
    if isinstance(mask, str) or mask is False:
        return [mask] if mask else []
    usual = [_beside(ids_name, name) for name in _MASKS] + [ids_name + MASK_SUFFIX] * bool(mask)
    names = [name for name in usual if name != ids_name and container.kind(name)]
    # A column `labels` may as well hold a class for each row.
    names = [name for name in names if not name.endswith(_LABELS) or _has_lists(container, name)]
    if mask and not names:
        raise DataError(f"{container.file.path}: it has none of {listed(usual)}. Set `mask` to False, or to a column.")

    for name in () if names else (*_OTHER_MASKS, *_MASKS, ids_name + MASK_SUFFIX):
        if name != ids_name and _has_lists(container, name):
            raise container.lengths(name).error(f"it may say what is learnt. Set mask={name!r}, or False to learn all")
    return names


def _beside(ids_name: str, name: str) -> str:
    """What a column is called for these ids: `chosen_labels` goes with `chosen_input_ids`."""
    return ids_name.replace(_IDS, name) if _IDS in ids_name else name


def _has_lists(container: ArrowContainer, name: str) -> bool:
    try:
        container.lengths(name)
    except DataError:
        return False
    return True


def _attention_name(container: ArrowContainer, ids_name: str) -> str | None:
    """The attention mask of these ids, unless the metadata says that it is all ones."""
    name = _beside(ids_name, _ATTENTION)
    is_of_other_ids = _IDS not in ids_name and container.kind(_IDS)
    if is_of_other_ids or not _has_lists(container, name):
        return None
    return None if (container.least(name) or 0) > 0 else name


def _is_all_ones(column: FlatValues, store: Store) -> bool:
    return all(column.group(group, store).values.all() for group in range(len(column.edges) - 1))


def _summary(group: int, ids: FlatValues, masks: list[FlatValues], attention: FlatValues | None, store: Store) -> Ints:
    """Check a row group, and return the `lengths` and the `first_labels` of its rows."""
    (starts,), tokens = ids.group(group, store)
    if not masks and attention is None:
        return np.diff([starts, starts]).astype(np.int32)
    first_row = int(ids.groups.edges[group])

    def beside_ids(column: FlatValues) -> np.ndarray:
        (own_starts,), values = column.group(group, store)
        if not np.array_equal(own_starts, starts):
            row = first_row + int((own_starts != starts).argmax()) - 1
            cause = f"row {row} is not as long as that of {ids.name!r}"
            raise column.error(f"{cause}. Store one value for each token, or check `field` and `mask`")
        return values

    is_real = None if attention is None else beside_ids(attention) != 0
    is_learnt = np.ones(len(tokens), bool) if is_real is None else is_real.copy()
    for column in masks:
        values = beside_ids(column)
        is_learnt &= _weights(column, values).astype(bool, copy=False)
        if _is_labels(column) and (is_other := is_learnt & (values != tokens)).any():
            row = first_row + int(starts.searchsorted(is_other.argmax(), "right")) - 1
            raise column.error(
                f"row {row} has labels that are neither its ids nor {IGNORED_LABEL}. Store them unshifted, or set "
                "mask=False to learn all ids"
            )

    if is_real is not None:
        starts = np.flatnonzero(is_real).searchsorted(starts)
        is_learnt = is_learnt[is_real]
    learnt = np.append(np.flatnonzero(is_learnt), len(is_learnt) + 1)
    first_labels = np.minimum(learnt[learnt.searchsorted(starts[:-1] + 1)], starts[1:])
    return np.array([np.diff(starts), first_labels - starts[:-1]], np.int32)


def _is_labels(column: Array) -> bool:
    return column.name.endswith((_LABELS, "label", "label_ids"))


def _weights(column: Array, values: np.ndarray) -> np.ndarray:
    return values != IGNORED_LABEL if _is_labels(column) else values


class _Unpadded(UnevenArray):
    """A value for each token that is no padding, made from those in some columns."""

    def __init__(self, columns: list[FlatValues], attention: FlatValues | None, edges: Ints, dtype: np.dtype) -> None:
        super().__init__(columns[0].file, " and ".join(column.name for column in columns), edges, (), dtype)
        self.method = columns[0].method
        self.address = columns[0].address  # so that these count as the stored tokens
        self.columns = columns
        self.attention = attention

    def read_chunk(self, chunk: int, box: Box, store: Store, out: np.ndarray) -> None:
        values = self._of([column.group(chunk, store).values for column in self.columns])
        if self.attention is not None:
            values = values[self.attention.group(chunk, store).values != 0]
        out[...] = values[box]

    def _of(self, columns: list[np.ndarray]) -> np.ndarray:
        return columns[0]


class _UnpaddedMask(_Unpadded):
    @property
    def location(self) -> Hashable:
        return self.name, self.dtype.str, self.attention and self.attention.name

    def _of(self, columns: list[np.ndarray]) -> np.ndarray:
        weights = list(map(_weights, self.columns, columns))
        return weights[0] if len(weights) == 1 else np.logical_and.reduce(weights)
