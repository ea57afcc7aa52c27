"""A field's `select`: an index into one step, turned into views of its arrays so that little else is read."""

import ast
import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.views import SlicedArray

Index = tuple[Any, ...]  # of numbers, slices, lists of numbers, None and `...`

_FEW_PIECES = 16  # each piece of a list is a gather of its own, so a longer list takes its whole range instead
_MOST_PIECES = 256  # unless that would decode chunks which the list does not touch


def parse_select(select: Any) -> Index:
    try:
        if isinstance(select, str):
            subscript = ast.parse(f"step[{select}]", mode="eval").body
            if not (isinstance(subscript, ast.Subscript) and isinstance(subscript.value, ast.Name)):
                raise ValueError
            items = subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]
            index = tuple(map(_literal, items))
        else:
            index = (select.tolist() if isinstance(select, np.ndarray) else select,)
        if not all(map(_is_valid, index)) or sum(item is Ellipsis for item in index) > 1:
            raise ValueError
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            f"select={select!r:.100} is not valid. Give an index into one step, like '5' or ':, ::4', "
            "or a list of places on its first axis."
        ) from None
    return index


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Slice):
        return slice(*(bound and ast.literal_eval(bound) for bound in (node.lower, node.upper, node.step)))
    return ast.literal_eval(node)


def _is_number(item: object) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool)


def _is_valid(item: Any) -> bool:
    if isinstance(item, slice):
        bounds = item.start, item.stop, item.step
        return item.step != 0 and all(bound is None or _is_number(bound) for bound in bounds)
    if isinstance(item, list):
        return bool(item) and all(map(_is_number, item))
    return item is None or item is Ellipsis or _is_number(item)


@dataclass(frozen=True, eq=False)
class Selection:
    """An index for steps of one shape: pieces to read, which are joined along their first axis and then indexed."""

    pieces: list[tuple[range, ...]]
    after: Index  # has one item for each axis of a piece, and any None
    shape: tuple[int, ...]  # of the result
    places: np.ndarray | None = None  # with lists, where each element of the result lies in the joined pieces

    def views(self, array: Array, axes: list[int]) -> list[Array]:
        """The pieces of an array, of which `axes` are those of a step."""
        views = []
        for piece in self.pieces:
            view = array
            for axis, chosen in zip(axes, piece, strict=True):
                if len(chosen) < array.shape[axis]:
                    view = SlicedArray(view, axis, chosen.start, chosen[-1] + 1, chosen.step if len(chosen) > 1 else 1)
            views.append(view)
        return views

    def apply(self, pieces: list[np.ndarray], leading: int) -> np.ndarray:
        """The result for values that have `leading` axes before those of a step."""
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, leading)
        if self.places is None:
            return values[(*[slice(None)] * leading, *self.after, ...)]
        return values.reshape(*values.shape[:leading], -1).take(self.places, leading)


def resolve(index: Index, array: Array, axes: list[int], whole: bool = False) -> Selection:
    """`axes` are those of the array's steps. With `whole`, all of a step is read."""
    shape = tuple(array.shape[axis] for axis in axes)
    try:
        result = np.broadcast_to(False, shape)[index].shape
    except IndexError as error:
        raise array.error(f"`select` does not fit its steps of shape {shape}: {error}. Change `select`") from None
    items = _spelt_out(index, len(shape))
    on_axes = [item for item in items if item is not None]
    for item, length in zip(on_axes, shape, strict=True):
        bounds = (item.start, item.stop) if isinstance(item, slice) else ()
        if any(bound is not None and not -length <= bound <= length for bound in bounds):
            raise array.error(f"`select` reaches out of range for its steps of shape {shape}. Change `select`")
    if not math.prod(result):
        raise array.error(f"`select` leaves nothing of its steps of shape {shape}. Change `select`")
    narrowed = [
        (range(length), item) if whole else _narrowed(item, length) for item, length in zip(on_axes, shape, strict=True)
    ]
    piece = tuple(chosen for chosen, _ in narrowed)
    remaining = iter(rest for _, rest in narrowed)
    after = tuple(None if item is None else next(remaining) for item in items)
    lists = [at for at, item in enumerate(items) if isinstance(item, list)]
    if not lists:
        return Selection([piece], after, result)
    if lists == [0] and not whole:
        runs = _runs_of([place % shape[0] for place in items[0]])
        chunked = array.encoded and array.chunks[axes[0]] < len(piece[0])
        if len(runs) <= (_MOST_PIECES if chunked else _FEW_PIECES):
            return Selection([(run, *piece[1:]) for run in runs], (slice(None), *after[1:]), result)
    lengths = list(map(len, piece))
    return Selection([piece], after, result, np.arange(math.prod(lengths)).reshape(lengths)[after])


def _spelt_out(index: Index, axes: int) -> list[Any]:
    """With a slice for each axis that `...` or the end of the index stands for."""
    items = list(index) if any(item is Ellipsis for item in index) else [*index, ...]
    named = sum(item is not None and item is not Ellipsis for item in items)
    at = items.index(...)
    return [*items[:at], *[slice(None)] * (axes - named), *items[at + 1 :]]


def _narrowed(item: Any, length: int) -> tuple[range, Any]:
    """The ascending range that holds what an item chooses, and the item that chooses the same from that range."""
    if isinstance(item, slice):
        chosen = range(length)[item]
        return (chosen, slice(None)) if chosen.step > 0 else (chosen[::-1], slice(None, None, -1))
    if isinstance(item, list):
        places = [place % length for place in item]
        first = min(places)
        return range(first, max(places) + 1), [place - first for place in places]
    return range(item % length, item % length + 1), 0


def _runs_of(places: list[int]) -> list[range]:
    """The places in as few ascending ranges as a single pass finds."""
    runs: list[range] = []
    for place in places:
        last = runs[-1] if runs else None
        if last is not None and place > last[-1] and (len(last) == 1 or place == last[-1] + last.step):
            runs[-1] = range(last.start, place + 1, place - last[-1])
        else:
            runs.append(range(place, place + 1))
    return runs
