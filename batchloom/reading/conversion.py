"""From a field's stored numbers to what they stand for. It is done batch by batch, so caches hold what is stored."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import h5py
import numpy as np

from batchloom.formats import dtypes
from batchloom.formats.array import Array, Name, Packing, TimeAxis
from batchloom.formats.table import ArrayTable
from batchloom.kernel.program import Stage
from batchloom.kernel.values import applied, unpack
from batchloom.ranges import Ints, grouped, ints
from batchloom.released import old_defaults
from batchloom.sizes import KIB
from batchloom.storage.files import Unreadable

MISSING_CODE = -1
MISSING_TIME = np.iinfo(np.int64).min  # NumPy's NaT
_MOST_CODES = 2**16  # in a list of names with gaps; an enum of bit flags would make it enormous
_LONG_ROW_BYTES = 16 * KIB  # from here on, a call for each row costs less than copying rows together


@dataclass(frozen=True)
class _Unpacking:
    """From one file's packed numbers or CF times to their values."""

    stored: np.dtype
    packing: Packing

    @property
    def dtype(self) -> np.dtype:
        if self.packing.time is not None:
            return np.dtype(np.int64)
        return np.dtype(np.float64 if self.stored == np.float64 else np.float32)

    def __call__(self, values: np.ndarray, out: np.ndarray) -> None:
        values = np.ascontiguousarray(values, self.stored)
        if self.packing.time is not None:
            out[...] = self._times(values, self.packing.time)
        else:
            out[...] = applied(_stages_of([self], ints([0])), values[None], self.dtype)[0]

    def _times(self, counts: np.ndarray, time: TimeAxis) -> Ints:
        packing = self.packing
        missing = np.isin(counts, np.array(packing.missing, self.stored))
        if packing.unsigned:
            counts = counts.view(f"u{self.stored.itemsize}")
        if packing.scale != 1 or packing.offset:
            counts = counts.astype(np.float64) * packing.scale + packing.offset
        return _nanoseconds(counts, missing | np.isnan(counts), time)


def _stages_of(unpackings: Sequence[_Unpacking], choices: Ints) -> list[Stage]:
    """They all store one type, and hold no times. `choices` has the number of each sample's, or one for all."""
    first = unpackings[0]
    packings = [(step.packing.scale, step.packing.offset, step.packing.missing) for step in unpackings]
    return unpack(first.stored.name, first.packing.unsigned, first.dtype.name, packings, choices)


def _nanoseconds(counts: np.ndarray, missing: np.ndarray, time: TimeAxis) -> Ints:
    present = counts[~missing]
    roughly = present.astype(np.float64) * time.unit + float(time.epoch)
    if (np.abs(roughly) >= 2.0**63).any():
        raise Unreadable(
            "it holds a time outside the years 1678 to 2261, which int64 nanoseconds cannot hold. "
            "Leave it out of `fields`, or set decode=False"
        )
    whole = np.floor(present) if present.dtype.kind == "f" else present
    fractions = np.rint((present - whole).astype(np.float64) * time.unit)
    # The terms may each overflow where the epoch is far away. Their sum does not, so wrapping around gives it exactly.
    wrapped_epoch = np.array(time.epoch % 2**64, np.uint64).view(np.int64)
    times = np.full(len(counts), MISSING_TIME)
    times[~missing] = whole.astype(np.int64) * time.unit + wrapped_epoch + fractions.astype(np.int64)
    return times


class _Recoding:
    """From one file's codes to the field's. A code that has no name is missing."""

    def __init__(self, names: Sequence[tuple[int, Name]], codes: dict[Name, int], dtype: np.dtype) -> None:
        self.dtype = dtype
        self._stored = ints([code for code, _ in names] or [MISSING_CODE])
        self._codes = ints([codes[name] for _, name in names] or [MISSING_CODE])

    def __call__(self, values: np.ndarray, out: np.ndarray) -> None:
        nearest = self._stored[:-1].searchsorted(values)
        has_name = self._stored[nearest] == values
        out[...] = np.where(has_name, self._codes[nearest], MISSING_CODE)


class Conversion:
    """What is done to the values of each of a field's arrays, which are read as the type `stored`.

    With `known` categories, those keep their codes, and any further names follow them.
    """

    def __init__(self, table: ArrayTable, stored: np.dtype, known: Sequence[Name | None] | None = None) -> None:
        arrays = table.forms
        _check_alike(arrays)
        if stored.names and not old_defaults():
            _check_columns_alike(arrays)
        self._table = table
        self._arrays = arrays  # one for each form
        self.categories: list[Name | None] | None = None
        if not _all_have_names(arrays):
            steps: list[_Unpacking | _Recoding | None] = [*_unpackings_of(arrays)]
        else:
            steps = [*self._recodings(stored, known)]
        # Arrays that are converted alike share one step, so that their rows can be converted together.
        numbers = {step: number for number, step in enumerate(dict.fromkeys(steps))}
        self._steps = list(numbers)
        self._step_of = ints([numbers[step] for step in steps])[table.form_of]
        self.changes_values = any(self._steps)
        self.dtype = self._common_dtype(steps) if self.changes_values else stored

        unpackings = [step for step in self._steps if isinstance(step, _Unpacking) and step.packing.time is None]
        kinds = {(step.stored, step.packing.unsigned) for step in unpackings}
        self._unpackings = unpackings if len(unpackings) == len(self._steps) and len(kinds) == 1 else []

    def stages(self, first_parts: Ints, last_parts: Ints) -> list[Stage] | None:
        """The kernel's way to convert runs of rows that start and end in these arrays, if it has one."""
        if not self._unpackings:
            return None
        if len(self._unpackings) == 1:
            return _stages_of(self._unpackings, ints([0]))
        if (first_parts != last_parts).any():
            return None
        numbers, choices = np.unique(self._step_of[first_parts], return_inverse=True)
        return _stages_of([self._unpackings[number] for number in numbers.tolist()], choices)

    def _recodings(self, stored: np.dtype, known: Sequence[Name | None] | None) -> Sequence[_Recoding | None]:
        namings = dict.fromkeys(array.meaning.names or () for array in self._arrays)
        names = {name for naming in namings for _, name in naming}
        if len(namings) == 1:
            self.categories = _by_code(next(iter(namings)))
            if known is None or self.categories == list(known):
                return [None] * len(self._arrays)
        known = known or ()
        self.categories = [*known, *sorted_names(names.difference(known))]
        codes = {name: code for code, name in enumerate(self.categories) if name is not None}
        signed_code_type = np.min_scalar_type(-max(1, len(self.categories)))
        dtype = dtypes.common(stored, signed_code_type)
        if dtype is None:
            dtype = np.dtype(np.int64)
        recodings = {naming: _Recoding(naming, codes, dtype) for naming in namings}
        return [recodings[array.meaning.names or ()] for array in self._arrays]

    def _common_dtype(self, steps: Sequence[_Unpacking | _Recoding | None]) -> np.dtype:
        types = [array.dtype if step is None else step.dtype for array, step in zip(self._arrays, steps, strict=True)]
        shared = types[0]
        for array, dtype in zip(self._arrays, types, strict=True):
            promoted = dtypes.common(shared, dtype)
            if promoted is None:
                raise array.error(
                    f"it decodes to {dtype} but {self._arrays[0].name!r} in {self._arrays[0].file.path} to {types[0]}, "
                    "and no type holds both without loss. Store them alike, or set decode=False"
                )
            shared = promoted
        return shared

    def __call__(self, rows: np.ndarray, parts: Ints) -> np.ndarray:
        """New rows. Row i is from array number `parts[i]`; one that is an object is an array itself."""
        if rows.dtype.kind == "O":
            converted = (self._converted(row, part) for row, part in zip(rows, parts.tolist(), strict=True))
            return np.fromiter(converted, object, len(rows))
        out = np.empty(rows.shape, self.dtype)
        if not out.size:
            return out
        steps = self._step_of[parts]
        if (steps == steps[0]).all():
            self._convert(rows, parts, out)
        elif math.prod(rows.shape[1:]) * rows.itemsize >= _LONG_ROW_BYTES:
            for number in range(len(rows)):
                self._convert(rows[number], parts[number : number + 1], out[number])
        else:
            for same_step in grouped(steps):
                out[same_step] = self._converted(rows[same_step], parts[same_step[0]])
        return out

    def _converted(self, values: np.ndarray, part: int) -> np.ndarray:
        out = np.empty(values.shape, self.dtype)
        self._convert(values, ints([part]), out)
        return out

    def _convert(self, values: np.ndarray, parts: Ints, out: np.ndarray) -> None:
        """`out` is contiguous, and all of `parts` have one step."""
        step = self._steps[self._step_of[parts[0]]]
        if step is None:
            out[...] = values
            return
        with self._table[parts[0]].naming_errors():
            step(values.reshape(-1), out.reshape(-1))


def _unpackings_of(arrays: Sequence[Array]) -> list[_Unpacking | None]:
    """Where some arrays decode to floats, the fill values of any plain integers among them become NaN too."""
    any_is_packed = any(array.meaning.packing is not None for array in arrays)
    unpackings = []
    for array in arrays:
        packing = array.meaning.packing
        if packing is None and any_is_packed and array.meaning.fill_values:
            packing = Packing(missing=array.meaning.fill_values)
        unpackings.append(None if packing is None else _Unpacking(array.dtype, packing))
    return unpackings


def _by_code(names: Sequence[tuple[int, Name]]) -> list[Name | None] | None:
    """The names as a list that codes index, with None for a code that has no name."""
    by_code = dict(names)
    count = max(by_code, default=-1) + 1
    if count > max(len(by_code), _MOST_CODES) or min(by_code, default=0) < MISSING_CODE:
        return None
    return [by_code.get(code) for code in range(count)]


def sorted_names(names: Iterable[Name | None]) -> list[Name]:
    """Numbers come before texts."""
    return sorted((name for name in names if name is not None), key=lambda name: (isinstance(name, str), name))


def _all_have_names(arrays: Sequence[Array]) -> bool:
    named = [array for array in arrays if array.meaning.names is not None]
    if named and len(named) < len(arrays) and not old_defaults():
        plain = next(array for array in arrays if array.meaning.names is None)
        raise plain.error(
            f"it has no names for its values, but in {named[0].file.path} it is an enum or categorical, so one number "
            "may mean two things. Store them alike, or set align=False to read the numbers as stored"
        )
    return len(named) == len(arrays)


def _check_alike(arrays: Sequence[Array]) -> None:
    first = _kind_of(arrays[0])
    for array in arrays:
        if _kind_of(array) != first:
            raise array.error(
                f"it holds {_kind_of(array)} but {arrays[0].name!r} in {arrays[0].file.path} holds {first}, so "
                "their numbers do not mean the same. Store them alike, or read them as separate datasets"
            )


def _check_columns_alike(tables: Sequence[Array]) -> None:
    """Only a column that is a field of its own is recoded."""

    def enums(table: Array) -> list[dict[str, int] | None]:
        return [h5py.check_enum_dtype(leaf) for leaf in dtypes.leaves(table.stored)]

    first = enums(tables[0])
    unlike = next((table for table in tables if enums(table) != first), None)
    if unlike is not None:
        raise unlike.error(
            f"it has an enum column whose codes mean other names than in {tables[0].file.path}. "
            "Name that column in `fields`, as 'table.column', to give each name one code"
        )


def _kind_of(array: Array) -> str:
    meaning = array.meaning
    if meaning.packing is not None and meaning.packing.time is not None:
        return "CF times"
    return meaning.time_unit or "plain values"
