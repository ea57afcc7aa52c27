"""The stored fields behind one batch key, and how their rows are selected from and stacked into its values."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from batchloom.datasets.arrays.field_draft import FieldDraft
from batchloom.formats import dtypes
from batchloom.formats.array import Array
from batchloom.reading.conversion import sorted_names
from batchloom.reading.field import Field
from batchloom.reading.volumes import VolumeField
from batchloom.sizes import KIB

_STACKED_AT_A_TIME = 384 * KIB  # which stay in the CPU's cache

OpenedFields = dict[Hashable, Field]  # the stored fields of a dataset, so that keys which read the same rows share one


class FieldStack:
    """A stored `Field` for each path of one key and each piece of its `select`. A plain key has just one."""

    def __init__(self, draft: FieldDraft, may_be_ragged: bool, always_ragged: bool, opened: OpenedFields) -> None:
        self._selection = draft.selection
        self._stack_axis = draft.spec.stack_axis
        self.is_plain = draft.spec.select is None and draft.spec.stack_axis is None

        self._fields_by_path: list[list[Field]] = []
        for pieces in draft.views:
            fields = [_open_field(draft, arrays, may_be_ragged, always_ragged, opened) for arrays in pieces]
            self._fields_by_path.append(fields)
        self.main = self._fields_by_path[0][0]  # it speaks for all on shape, raggedness and categories

        all_fields = [field for fields in self._fields_by_path for field in fields]
        self.by_request = {_request_name(draft.key, number): field for number, field in enumerate(all_fields)}

        self._share_categories()
        self.dtype = self._common_dtype(draft.key)
        self._check_shapes(draft.first_array)

    @property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of one step, selected and stacked. Where steps differ, that of the first."""
        shape = list(self._selected_shape())
        if self._stack_axis is not None:
            shape.insert(self._stack_axis % (len(shape) + 1), len(self._fields_by_path))
        return tuple(shape)

    def combine(self, rows_by_field: Sequence[np.ndarray], leading_axes: int) -> np.ndarray:
        """Select from and stack what was read of each of `by_request`. So many axes come before those of a step."""
        if self.is_plain:
            return rows_by_field[0]
        if self.main.ragged:
            return map_objects(lambda *step: self._combine_numbers(step, leading_axes=0), *rows_by_field)
        return self._combine_numbers(rows_by_field, leading_axes)

    def continue_categories(self, names: Sequence[Any]) -> None:
        """Give each of these categories its index in the list as its code."""
        for field in self.by_request.values():
            field.continue_categories(names)

    def _combine_numbers(self, rows_by_field: Sequence[np.ndarray], leading_axes: int) -> np.ndarray:
        piece_count = len(self._fields_by_path[0])
        selected = []
        for start in range(0, len(rows_by_field), piece_count):
            pieces = rows_by_field[start : start + piece_count]
            selected.append(pieces[0] if self._selection is None else self._selection.apply(pieces, leading_axes))
        if self._stack_axis is None:
            return selected[0]

        stacked_step_axes = selected[0].ndim - leading_axes + 1
        axis = leading_axes + self._stack_axis % stacked_step_axes
        return _stacked(selected, axis, self.dtype)

    def _selected_shape(self) -> tuple[int, ...]:
        """The shape of one step of one path, after `select`."""
        if self._selection is None:
            return self.main.row_shape
        if self._selection.flat_indices is not None:
            return self._selection.shape
        # Patches make the pieces smaller than the selection knows, so it is tried on pieces with no rows.
        no_rows = [np.empty((0, *field.row_shape), bool) for field in self._fields_by_path[0]]
        return self._selection.apply(no_rows, leading_axes=1).shape[1:]

    def _other_paths(self) -> list[Field]:
        """The first piece of each path but the first."""
        return [fields[0] for fields in self._fields_by_path[1:]]

    def _share_categories(self) -> None:
        """Arrays that are stacked come under one key, so their codes must mean the same."""
        name_lists = []
        for field in self.by_request.values():
            if field.categories is None:
                return
            name_lists.append(field.categories)
        if any(names != name_lists[0] for names in name_lists):
            all_names = {name for names in name_lists for name in names}
            self.continue_categories(sorted_names(all_names))

    def _common_dtype(self, key: str) -> np.dtype:
        dtype = self.main.value_dtype
        for field in self._other_paths():
            promoted = dtypes.common(dtype, field.value_dtype)
            if promoted is None:
                raise field.arrays[0].error(
                    f"it has type {field.value_dtype}, and no type holds that and the {dtype} of {key!r} "
                    "without loss, so they cannot be stacked. Give it a key of its own"
                )
            dtype = promoted
        return dtype

    def _check_shapes(self, first_array: Array) -> None:
        for field in self._other_paths():
            if not _have_same_shapes(field, self.main):
                raise field.arrays[0].error(
                    f"its steps have the shape {field.row_shape}, but those of {self.main.arrays[0].name!r} have "
                    f"{self.main.row_shape}, so they cannot be stacked. Give it a key of its own"
                )

        axis_count = len(self._selected_shape())
        lowest = -axis_count - 1
        if self._stack_axis is not None and not lowest <= self._stack_axis <= axis_count:
            raise first_array.error(
                f"stack_axis={self._stack_axis} is out of range for its steps of {axis_count} axes. "
                f"Give one from {lowest} to {axis_count}"
            )


def _stacked(arrays: list[np.ndarray], axis: int, dtype: np.dtype) -> np.ndarray:
    """`np.stack`. On the last axis, each array touches all of the result, so that is made in pieces."""
    first = arrays[0]
    if not first.size or not 0 < axis == first.ndim:
        return np.stack(arrays, axis, dtype=dtype)
    out = np.empty((*first.shape, len(arrays)), dtype)
    step = max(1, _STACKED_AT_A_TIME // out[0].nbytes)
    for start in range(0, len(out), step):
        for number, array in enumerate(arrays):
            out[start : start + step, ..., number] = array[start : start + step]
    return out


def map_objects(function: Callable[..., Any], *object_arrays: np.ndarray) -> np.ndarray:
    """`map` over the elements of object arrays that have one shape. The result is another of that shape."""
    first = object_arrays[0]
    results = map(function, *(array.flat for array in object_arrays))
    return np.fromiter(results, object, first.size).reshape(first.shape)


def _open_field(
    draft: FieldDraft, arrays: Sequence[Array], may_be_ragged: bool, always_ragged: bool, opened: OpenedFields
) -> Field:
    if draft.patch_lengths:
        field: Field = VolumeField(arrays, draft.axes, draft.patch_lengths)
    else:
        pads_rows = draft.spec.pad_number is not None and draft.steps is None
        ragged = may_be_ragged or draft.follows_references or pads_rows
        field = Field(arrays, draft.axes, ragged, always_ragged)

    # Stacked categories may get new codes, which another key that reads the same array must not see.
    is_stacked = len(draft.views) > 1
    if is_stacked and field.categories is not None:
        return field
    return opened.setdefault((field.key, field.value_dtype), field)


def _request_name(key: str, number: int) -> str:
    """The first field has the key itself. The names of the others hold a NUL, so that they are no user's key."""
    return key if number == 0 else f"{key}\0{number}"


def _have_same_shapes(one: Field, other: Field) -> bool:
    shapes_vary = one.ragged or other.ragged or isinstance(one, VolumeField)
    if not shapes_vary:
        return one.row_shape == other.row_shape
    if one.ragged != other.ragged or not np.array_equal(one.edges, other.edges):
        return False
    return _stored_row_shapes(one) == _stored_row_shapes(other)


def _stored_row_shapes(field: Field) -> list[tuple[int, ...]]:
    """The shape of a whole row in each array. A `VolumeField`'s own method would give that of a patch."""
    return [Field.row_shape_of(field, array) for array in field.arrays]
