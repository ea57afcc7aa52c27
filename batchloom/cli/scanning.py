"""Reading every value of an array, to find the rows that are damaged, not finite or outside a vocabulary."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from batchloom.cli.survey import Fault
from batchloom.cli.text import counted
from batchloom.errors import DataError
from batchloom.formats.array import Array, Box
from batchloom.formats.dtypes import element_of
from batchloom.io.store import Store
from batchloom.reading import engine
from batchloom.sizes import MIB

_PIECE_BYTES = 8 * MIB
_OBJECTS_IN_A_PIECE = 4096  # their size is unknown until they are read
_MOST_HALVINGS = 256  # for each piece: if all of it is damaged, narrowing down finds nothing
_RANGES_SHOWN = 8


class _Finding(NamedTuple):
    first: int
    last: int
    damage: str | None  # None for values that are not finite, or ids outside the vocabulary


class Scanner(contextlib.AbstractContextManager["Scanner"]):
    """Calls `advance` with the bytes of each piece that it has read."""

    def __init__(self, row_axis: int | None, allow_nan: bool, advance: Callable[[int], object]) -> None:
        self._row_axis, self._allow_nan, self._advance = row_axis or 0, allow_nan, advance
        self._threads = min(8, os.cpu_count() or 1)
        self._store, self._pool = Store(), ThreadPoolExecutor(self._threads, "batchloom-check")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._store.close()

    def faults_in(self, array: Array, ids: range | None = None) -> list[Fault]:
        """`ids` are the values allowed, in an array of tokens."""
        findings: list[_Finding] = []
        pieces = _pieces(array)
        while some := list(itertools.islice(pieces, 4 * self._threads)):
            for box, found in zip(some, self._pool.map(partial(self._scan, array, ids), some), strict=True):
                findings += found
                self._advance(math.prod(side.stop - side.start for side in box) * array.stored.itemsize)
        faults = []
        if damaged := [finding for finding in findings if finding.damage]:
            faults.append(_fault(array, damaged, "cannot be read", f" The first error: {damaged[0].damage}"))
        else:
            try:
                array.verify(self._store)
            except DataError as error:  # one checksum covers all rows
                faults.append(Fault(array.file.path, array.name, str(error)))
        invalid = [finding for finding in findings if not finding.damage]
        if invalid and ids is None:
            faults.append(_fault(array, invalid, "with NaN or infinity"))
        elif invalid and ids is not None:
            remedy = " Check `vocab_size`, `one_based` and `dtype`."
            faults.append(_fault(array, invalid, f"with an id outside vocab_size={len(ids)}", remedy))
        return faults

    def _scan(self, array: Array, ids: range | None, piece: Box) -> list[_Finding]:
        """A piece that fails is halved, down to its chunks, so that only the rows at fault are blamed."""
        axis = self._row_axis % len(piece) if -len(piece) <= self._row_axis < len(piece) else 0
        findings, pending, halvings = [], [piece], 0
        while pending:
            box = pending.pop()
            rows = box[axis] if box else slice(0, 1)
            try:
                values = engine.read(array, box, self._store)
            except DataError as error:
                chunk = array.chunks[axis] if box else 1
                middle = rows.start + -(-(rows.stop - rows.start) // chunk) // 2 * chunk
                if middle > rows.start and (halvings := halvings + 1) <= _MOST_HALVINGS:
                    halves = slice(middle, rows.stop), slice(rows.start, middle)
                    pending += [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
                else:
                    cause = str(error).removeprefix(str(array.error("")).rstrip("."))
                    findings.append(_Finding(rows.start, rows.stop - 1, cause))
                continue
            if ids is not None or not self._allow_nan:
                by_row = np.moveaxis(np.atleast_1d(values), axis, 0)
                bad = _not_finite(by_row) if ids is None else _outside(by_row, ids)
                edges = rows.start + np.flatnonzero(np.diff(bad, prepend=False, append=False))
                findings += [_Finding(first, stop - 1, None) for first, stop in edges.reshape(-1, 2).tolist()]
        return findings


def _pieces(array: Array) -> Iterator[Box]:
    """Boxes of whole chunks that tile the array, grown from its last axis so that they are few reads."""
    if not array.nbytes:
        return
    sides = [min(chunk, length) for chunk, length in zip(array.chunks, array.shape, strict=True)]
    room = _OBJECTS_IN_A_PIECE if array.dtype.hasobject else _PIECE_BYTES // array.stored.itemsize
    for axis in reversed(range(len(sides))):
        sides[axis] = min(array.shape[axis], sides[axis] * max(1, room // math.prod(sides)))
    counts = [-(-length // side) for length, side in zip(array.shape, sides, strict=True)]
    for number in range(math.prod(counts)):
        corner = map(int, np.unravel_index(number, counts)) if counts else ()
        yield tuple(
            slice(at * side, min(length, (at + 1) * side))
            for at, side, length in zip(corner, sides, array.shape, strict=True)
        )


def _not_finite(values: np.ndarray) -> np.ndarray:
    """For each row, whether it holds NaN or infinity."""
    if values.dtype.names:
        return np.logical_or.reduce([_not_finite(values[name]) for name in values.dtype.names])
    if values.dtype.kind in "fc":
        finite = np.isfinite(values)
    elif (element := element_of(values.dtype)) is not None and element.kind in "fc":
        finite = np.array([np.isfinite(row).all() for row in values.flat])
    else:
        return np.zeros(len(values), bool)
    return ~finite.reshape(len(values), -1).all(1)


def _outside(values: np.ndarray, ids: range) -> np.ndarray:
    """For each row, whether it holds another id."""
    if values.dtype.hasobject:
        return np.array([len(row) and _outside(row, ids).any() for row in values], bool)
    outside = (values < ids.start) | (values >= ids.stop)
    return np.asarray(outside.reshape(len(values), -1).any(1))


def _fault(array: Array, findings: list[_Finding], what: str, detail: str = "") -> Fault:
    rows: list[tuple[int, int]] = []
    for first, last in sorted(finding[:2] for finding in findings):
        if rows and first <= rows[-1][1] + 1:
            first, last = rows[-1][0], max(last, rows.pop()[1])
        rows.append((first, last))
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in rows[:_RANGES_SHOWN])
    count = counted(sum(last - first + 1 for first, last in rows), "row")
    message = array.error(f"{count} {what}: {shown}{' and more' * (len(rows) > _RANGES_SHOWN)}")
    return Fault(array.file.path, array.name, f"{message}{detail}", rows)
