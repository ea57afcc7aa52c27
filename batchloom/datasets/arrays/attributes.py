"""Fields that are attributes: one value for each file or group, repeated for its rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchloom.datasets.arrays.catalog import Catalog, Column
from batchloom.datasets.collation import is_numeric, is_ragged
from batchloom.formats.dtypes import common
from batchloom.ranges import Ints, ints, range_of
from batchloom.reading.conversion import MISSING_CODE

_MAX_EXACT_INTEGER = 2**53  # float64 holds every integer up to this


class AttributeField:
    """One batch key that is an attribute. Its values are held in memory, so it requests nothing."""

    def __init__(self, catalog: Catalog, key: str, may_be_ragged: bool, always_ragged: bool = False) -> None:
        self._row_edges = catalog.edges(key)
        self._values = _stack(catalog.fields[key], may_be_ragged, always_ragged)
        self.categories: list[Any] | None = catalog.fields[key].categories

        self.ragged = is_ragged(self._values)
        first = self._values[0] if self.ragged else self._values[0, ...]
        self.dtype: np.dtype = first.dtype
        self.shape: tuple[int, ...] = first.shape

    def at(self, rows: Ints) -> np.ndarray:
        """The value for each of these rows."""
        return self._values[range_of(self._row_edges, rows)]

    def named_codes(self) -> list[tuple[int, Any]]:
        """The codes that it has, with their categories. A new label in a table may shift them."""
        names = dict(enumerate(self.categories or ()))
        return [(code, names.get(code)) for code in np.unique(self._values).tolist()]

    def continue_categories(self, known: Sequence[Any]) -> None:
        """Give each of these categories its index in the list as its code. Any others follow them."""
        assert self.categories is not None
        known_names = set(known)
        categories = [*known, *(name for name in self.categories if name not in known_names)]
        codes = {name: code for code, name in enumerate(categories)}
        self._values = ints([*(codes[name] for name in self.categories), MISSING_CODE])[self._values]
        self.categories = categories


def _stack(attributes: Column, may_be_ragged: bool, always_ragged: bool) -> np.ndarray:
    """The values along a new first axis. They are objects if they are ragged."""
    if isinstance(attributes.values, np.ndarray) and (not always_ragged or attributes.values.ndim == 1):
        return attributes.values
    values = [np.asarray(value) for value in attributes.values]
    dtype = _checked_dtype(attributes, values, may_be_ragged)

    first = values[0]
    shapes_differ = any(value.shape != first.shape for value in values)
    forced_ragged = always_ragged and first.ndim > 0 and is_numeric(first)
    if not (shapes_differ or forced_ragged):
        return np.stack(values, dtype=dtype, casting="unsafe")

    stacked = np.empty(len(values), object)
    for index, value in enumerate(values):
        stacked[index] = value.astype(dtype)
    return stacked


def _checked_dtype(attributes: Column, values: Sequence[np.ndarray], may_be_ragged: bool) -> np.dtype:
    """The type that holds all the values. Raises at the first that cannot share a batch with those before it."""
    first = values[0]
    dtype = first.dtype
    seen_dtypes = {dtype}
    for part, value in enumerate(values):
        promoted = dtype if value.dtype in seen_dtypes else _promote(dtype, value.dtype, values)
        seen_dtypes.add(value.dtype)

        can_be_padded = may_be_ragged and value.ndim == first.ndim and is_numeric(value)
        shape_fits = value.shape == first.shape or can_be_padded
        if promoted is None or not shape_fits:
            raise attributes.error(
                part,
                f"it is {_describe(value)}, but {attributes.names[0]!r} in {attributes.file(0)} is "
                f"{_describe(first)}. Store them alike, or for shapes set `ragged`",
            )
        dtype = promoted
    return dtype


def _promote(left: np.dtype, right: np.dtype, values: Sequence[np.ndarray]) -> np.dtype | None:
    """A type that holds `values` of both types exactly, if there is one."""
    if left.hasobject or right.hasobject:
        return None
    promoted = common(left, right)
    if promoted is not None or left.names or right.names:
        return promoted

    # Writers store 1 as an integer and 1.5 as a float. With the values at hand, we can see that none is lost.
    integers = [value for value in values if value.dtype.kind in "iu"]
    if all(np.abs(value).max(initial=0) <= _MAX_EXACT_INTEGER for value in integers):
        return np.promote_types(left, right)
    return None


def _describe(value: np.ndarray) -> str:
    type_name = "text" if value.dtype.hasobject else value.dtype
    return f"{type_name} of shape {value.shape}"
