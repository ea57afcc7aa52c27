"""Which rows of a catalog its sources choose, by `rows` and by `where`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from batchloom.datasets.arrays.catalog import Catalog
from batchloom.datasets.arrays.lookup import FieldLookup
from batchloom.datasets.arrays.selection import parse_slice, reaches_outside
from batchloom.datasets.conditions import parse_where
from batchloom.datasets.sources import Source
from batchloom.errors import DataError
from batchloom.sampling.runs import Runs


def chosen_rows(catalog: Catalog, lookup: FieldLookup | None = None) -> Runs:
    """The rows that are left after every `rows` and `where`, in file order. Raises if there are none.

    Only `where` needs the `lookup`.
    """
    chosen = _chosen_in(catalog.source, catalog, lookup).merged()
    if not len(chosen):
        raise DataError(f"{catalog.source}: there are no rows to read. Check the files, `rows` and `groups`.")
    return chosen


def _chosen_in(source: Source, catalog: Catalog, lookup: FieldLookup | None) -> Runs:
    """A node's `rows` counts among the rows that its children choose, and its `where` comes after that."""
    if source.children:
        chosen = Runs.joined([_chosen_in(child, catalog, lookup) for child in source.children])
    else:
        rows = catalog.rows_of(source)
        chosen = Runs([rows.start], [len(rows)])

    if source.rows is not None:
        chosen = chosen.select(_parse_rows(source.rows, len(chosen), source))
    return chosen if lookup is None else _apply_where(chosen, source, lookup)


def _apply_where(chosen: Runs, source: Source, lookup: FieldLookup) -> Runs:
    conditions = parse_where(source.where)
    if not (conditions and len(chosen)):
        return chosen

    tested_fields = lookup.values(source, [condition.name for condition in conditions])
    first_row = lookup.catalog.rows_of(source).start
    rows = chosen.values()
    for condition, values in zip(conditions, tested_fields, strict=True):
        holds = values.mask(condition)
        rows = rows[holds[rows - first_row]]
        if not len(rows):
            raise values.error(f"where={condition.text!r} leaves no row of its source. Loosen the conditions")
    return Runs.of(rows)


def _parse_rows(rows: Any, total: int, source: Source) -> Runs:
    """Those of `total` rows that a slice, its text, indices or a mask names, in ascending order."""
    if isinstance(rows, str):
        try:
            rows = parse_slice(rows)
        except ValueError:
            raise ValueError(f"rows={rows!r} is not a slice like '0:5000'.") from None
    if isinstance(rows, slice):
        return _rows_of_slice(rows, total, source)

    if not isinstance(rows, Sequence) and not hasattr(rows, "__array__"):
        # YAML reads an unquoted 10:50 as a number in base 60.
        raise ValueError(f"rows={rows!r} must be a slice, a quoted '0:5000', indices or a boolean mask.")
    array = np.asarray(rows)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise ValueError(f"`rows` must be flat integers or booleans, not {array.dtype} of shape {array.shape}.")
    if array.dtype.kind == "b":
        return _rows_of_mask(array, total, source)
    return _rows_of_indices(array.astype(np.int64), total, source)


def _rows_of_slice(rows: slice, total: int, source: Source) -> Runs:
    bounds = (rows.start, rows.stop, rows.step)
    if rows.step == 0 or not all(isinstance(bound, Integral | None) for bound in bounds):
        raise ValueError(f"rows={rows!r} needs whole numbers, and a step that is not 0.")
    if reaches_outside(rows, total):
        start = 0 if rows.start is None else rows.start
        stop = "" if rows.stop is None else rows.stop
        raise DataError(f"{source}: `rows` {start}:{stop} is out of range for its {total} rows. Shorten it.")

    chosen = range(total)[rows]
    if chosen.step < 0:
        chosen = chosen[::-1]
    step = min(chosen.step, max(1, total))  # a larger one chooses the same single row, and might not fit int64
    return Runs([chosen.start], [len(chosen)], steps=[step])


def _rows_of_mask(mask: np.ndarray, total: int, source: Source) -> Runs:
    if len(mask) != total:
        raise DataError(f"{source}: the mask in `rows` has {len(mask)} entries for {total} rows. Match them.")
    return Runs.of(np.flatnonzero(mask))


def _rows_of_indices(indices: np.ndarray, total: int, source: Source) -> Runs:
    outside = indices[(indices < -total) | (indices >= total)]
    if outside.size:
        raise DataError(f"{source}: `rows` has {outside[0]}, out of range for its {total} rows. Remove it.")

    rows = np.sort(np.where(indices < 0, indices + total, indices))
    repeated = rows[1:][np.diff(rows) == 0]
    if repeated.size:
        raise ValueError(f"`rows` names row {repeated[0]} twice. To repeat rows, give the source a `weight`.")
    return Runs.of(rows)
