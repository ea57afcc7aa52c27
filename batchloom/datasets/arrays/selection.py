"""A field's `select`: a NumPy index into one step, turned into views of its arrays so that little else is read."""

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchloom.errors import is_integer
from batchloom.formats.array import Array
from batchloom.formats.views import SlicedArray

Index = tuple[Any, ...]  # of integers, slices, lists of integers, None and `...`

# A list on the first axis is read as pieces, each of which is a gather of its own. With more pieces than this, the
# whole range of the list is read instead. The limit is higher where that range has chunks which the list may not touch.
_MAX_PIECES = 16
_MAX_PIECES_ACROSS_CHUNKS = 256


def parse_slice(text: str) -> slice:
    """The slice for text like "0:100" or "::2". Raises ValueError for any other text."""
    bounds = [int(bound) if bound.strip() else None for bound in text.split(":")]
    if len(bounds) not in (2, 3):
        raise ValueError(f"{text!r} is not a slice")
    return slice(*bounds)


def parse_select(select: Any) -> Index:
    """The index for text like ":, ::4", or for an integer, slice or list on the first axis. Nothing is evaluated."""
    try:
        index = _parse_index(select)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        index = None
    if index is None or not _is_valid_index(index):
        raise ValueError(
            f"select={select!r:.100} is not valid. Give an index into one step, like '5' or ':, ::4', "
            "or a list of places on its first axis."
        )
    return index


def _parse_index(select: Any) -> Index | None:
    if isinstance(select, np.ndarray):
        return (select.tolist(),)
    if not isinstance(select, str):
        return (select,)

    expression = ast.parse(f"step[{select}]", mode="eval").body
    if not (isinstance(expression, ast.Subscript) and isinstance(expression.value, ast.Name)):
        return None  # the text closed the bracket itself, as in "0][1"
    nodes = expression.slice.elts if isinstance(expression.slice, ast.Tuple) else [expression.slice]
    return tuple(map(_literal, nodes))


def _literal(node: ast.expr | None) -> Any:
    if node is None:
        return None
    if isinstance(node, ast.Slice):
        return slice(_literal(node.lower), _literal(node.upper), _literal(node.step))
    return ast.literal_eval(node)


def _is_valid_index(index: Index) -> bool:
    ellipses = [item for item in index if item is Ellipsis]
    return len(ellipses) <= 1 and all(map(_is_valid_item, index))


def _is_valid_item(item: Any) -> bool:
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        return item.step != 0 and all(bound is None or is_integer(bound) for bound in bounds)
    if isinstance(item, list):
        return bool(item) and all(map(is_integer, item))
    return item is None or item is Ellipsis or is_integer(item)


@dataclass(frozen=True, eq=False)
class Selection:
    """How an index is carried out on steps of one shape.

    The `pieces` are read, joined along their first axis, and then indexed. For `select="[0, 1, 7], ::-1"`, the pieces
    are `0:2, :` and `7:8, :`, and the index that remains is `:, ::-1`.
    """

    pieces: list[tuple[range, ...]]  # each has an ascending range for every axis of a step
    remaining_index: Index  # an item for each axis of a piece, and a None for each new axis
    shape: tuple[int, ...]  # of the result
    flat_indices: np.ndarray | None = None  # if lists remain, the index of each result in the flattened piece

    @property
    def remaining_axes(self) -> list[int]:
        """The axes of a step that the result still has. An integer takes its axis away."""
        return [axis for axis, item in enumerate(self._items_by_axis) if not isinstance(item, int)]

    @property
    def _items_by_axis(self) -> list[Any]:
        return [item for item in self.remaining_index if item is not None]

    def leaves_as_read(self, axes: Sequence[int]) -> bool:
        """Whether these axes of a step reach the result just as they are read: not joined, reversed or gathered."""
        is_joined = len(self.pieces) > 1 and 0 in axes
        if is_joined or self.flat_indices is not None:
            return False
        items = self._items_by_axis
        return all(items[axis] == slice(None) for axis in axes)

    def applies_like(self, other: "Selection") -> bool:
        """Whether the other's `apply` does the same to the pieces of this one."""
        if len(self.pieces) != len(other.pieces) or self.remaining_index != other.remaining_index:
            return False
        if self.flat_indices is None:
            return True
        return other.flat_indices is not None and np.array_equal(self.flat_indices, other.flat_indices)

    def views(self, array: Array, axes: list[int]) -> list[Array]:
        """A view of the array for each piece. `axes` are those of its steps."""
        views = []
        for piece in self.pieces:
            view = array
            for axis, indices in zip(axes, piece, strict=True):
                if len(indices) < array.shape[axis]:
                    step = indices.step if len(indices) > 1 else 1
                    view = SlicedArray(view, axis, indices.start, indices[-1] + 1, step)
            views.append(view)
        return views

    def apply(self, pieces: Sequence[np.ndarray], leading_axes: int) -> np.ndarray:
        """The result, from the values of the pieces. `leading_axes` is the number of axes before a step's own."""
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, leading_axes)
        if self.flat_indices is None:
            leading = [slice(None)] * leading_axes
            return values[(*leading, *self.remaining_index, ...)]  # with `...`, even one value stays an array
        flattened = values.reshape(*values.shape[:leading_axes], -1)
        return flattened.take(self.flat_indices, leading_axes)


class _AxisRead(NamedTuple):
    """An item of an index, split into the range to read and the item that picks the same from what was read."""

    indices: range
    remaining_item: Any


def resolve_selection(
    index: Index, array: Array, axes: list[int], read_whole: bool = False, clips: bool = False
) -> Selection:
    """Plan an index for an array whose steps have these `axes`.

    With `read_whole`, all of each step is read. With `clips`, a slice may reach past the end of an axis.
    """
    step_shape = tuple(array.shape[axis] for axis in axes)
    result_shape = _checked_result_shape(index, step_shape, array, clips)
    items = _expanded(index, len(step_shape))

    piece: list[range] = []
    remaining: list[Any] = []
    for item in items:
        if item is None:
            remaining.append(None)
            continue
        length = step_shape[len(piece)]
        read = _AxisRead(range(length), item) if read_whole else _narrowed(item, length)
        piece.append(read.indices)
        remaining.append(read.remaining_item)

    list_positions = [position for position, item in enumerate(items) if isinstance(item, list)]
    if not list_positions:
        return Selection([tuple(piece)], tuple(remaining), result_shape)

    if list_positions == [0] and not read_whole:
        runs = _as_runs([number % step_shape[0] for number in items[0]])
        spans_chunks = array.encoded and array.chunks[axes[0]] < len(piece[0])
        max_pieces = _MAX_PIECES_ACROSS_CHUNKS if spans_chunks else _MAX_PIECES
        if len(runs) <= max_pieces:
            pieces = [(run, *piece[1:]) for run in runs]
            return Selection(pieces, (slice(None), *remaining[1:]), result_shape)

    # NumPy may move the axes of lists to the very front, before the samples. So it indexes just one step of numbers.
    piece_shape = [len(indices) for indices in piece]
    element_numbers = np.arange(math.prod(piece_shape)).reshape(piece_shape)
    return Selection([tuple(piece)], tuple(remaining), result_shape, flat_indices=element_numbers[tuple(remaining)])


def _checked_result_shape(index: Index, step_shape: tuple[int, ...], array: Array, clips: bool) -> tuple[int, ...]:
    try:
        result_shape = np.broadcast_to(False, step_shape)[index].shape
    except IndexError as error:
        raise array.error(f"`select` does not fit its steps of shape {step_shape}: {error}. Change `select`") from None

    # NumPy would cut such a slice short without a word.
    items_by_axis = [item for item in _expanded(index, len(step_shape)) if item is not None]
    for item, length in zip(items_by_axis, step_shape, strict=True):
        if isinstance(item, slice) and reaches_outside(item, length) and not clips:
            raise array.error(
                f"`select` reaches out of range for its steps of shape {step_shape}. "
                "Change `select`, or set `ragged` if samples may be shorter"
            )

    if not math.prod(result_shape):
        raise array.error(f"`select` leaves nothing of its steps of shape {step_shape}. Change `select`")
    return result_shape


def reaches_outside(bounds: slice, length: int) -> bool:
    """Whether a slice starts or stops beyond either end of an axis of this length."""
    return any(bound is not None and not -length <= bound <= length for bound in (bounds.start, bounds.stop))


def _expanded(index: Index, axis_count: int) -> list[Any]:
    """The index with a `:` for each axis that `...` or the end of the index stands for."""
    items = list(index)
    if Ellipsis not in items:
        items.append(Ellipsis)
    position = items.index(Ellipsis)
    on_axes = [item for item in items if item is not None and item is not Ellipsis]
    items[position : position + 1] = [slice(None)] * (axis_count - len(on_axes))
    return items


def _narrowed(item: Any, length: int) -> _AxisRead:
    """The least ascending range that holds what an item takes of an axis of this length."""
    if isinstance(item, slice):
        indices = range(length)[item]
        if indices.step > 0:
            return _AxisRead(indices, slice(None))
        return _AxisRead(indices[::-1], slice(None, None, -1))

    if isinstance(item, list):
        numbers = [number % length for number in item]
        first = min(numbers)
        return _AxisRead(range(first, max(numbers) + 1), [number - first for number in numbers])

    number = item % length
    return _AxisRead(range(number, number + 1), 0)


def _as_runs(numbers: list[int]) -> list[range]:
    """The numbers in their order, as few evenly spaced ascending ranges as a single pass finds."""
    runs: list[range] = []
    for number in numbers:
        if runs and _continues(runs[-1], number):
            last = runs[-1]
            runs[-1] = range(last.start, number + 1, number - last[-1])
        else:
            runs.append(range(number, number + 1))
    return runs


def _continues(run: range, number: int) -> bool:
    if len(run) == 1:
        return number > run[0]
    return number == run[-1] + run.step
