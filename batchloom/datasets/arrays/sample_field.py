"""One batch key that is read from arrays: what it requests for some samples, and how that becomes its values."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.arrays.field_draft import FieldDraft
from batchloom.datasets.arrays.field_specs import FieldSpec
from batchloom.datasets.arrays.overhangs import Overhang
from batchloom.datasets.arrays.steps import FieldSteps, Reach, SamplePositions, WantedRows
from batchloom.datasets.collation import Samples
from batchloom.formats import dtypes
from batchloom.formats.array import Array
from batchloom.ranges import Ints, range_of
from batchloom.reading.conversion import sorted_names
from batchloom.reading.direct import read_range
from batchloom.reading.field import Field, Request
from batchloom.reading.volumes import VolumeField
from batchloom.sizes import KIB
from batchloom.storage.store import Store

_STACKED_AT_A_TIME = 384 * KIB  # which stay in the CPU's cache

OpenedFields = dict[Hashable, Field]  # the stored fields of a dataset, so that keys which read the same rows share one


class SampleField:
    """Requests and assembles one key of a batch.

    Args:
        draft: What the key takes of which arrays.
        may_be_ragged: Whether its rows may differ in shape.
        always_ragged: Whether to treat its rows as ragged even where their shapes agree.
        opened: The stored fields of the dataset's other keys. Its own are added.
        overhang: The steps that its arrays have beyond those of the others.
    """

    def __init__(
        self,
        draft: FieldDraft,
        may_be_ragged: bool,
        always_ragged: bool,
        opened: OpenedFields,
        overhang: Overhang | None = None,
    ) -> None:
        self.overhang = overhang
        self.key = draft.key
        self.spec = draft.spec
        self.per_step = draft.per_step or overhang is not None
        self.steps = draft.steps
        # Of one step of one path, before `select`.
        self.stored_shape = tuple(size for axis, size in enumerate(draft.first_array.shape) if axis not in draft.axes)
        self._static_edges = draft.static_edges
        self._patch_axes = list(draft.patch_lengths)
        self._channels_last = draft.channels_last

        self.stack = _FieldStack(draft, may_be_ragged, always_ragged, opened)
        self.dtype = self.stack.dtype
        self.ragged = self.stack.main.ragged
        self._check_pad(draft.first_array)

        has_mask = self.steps is not None and self.spec.pad is not None
        self.mask_key = f"{self.key}_mask" if has_mask else None  # the key that says which steps are real
        # The usual key, whose short way is felt by `dataset[i]`.
        is_rearranged = self.steps or self._static_edges is not None or self.is_cut or overhang
        self._is_one_row = self.stack.is_plain and not is_rearranged

    @property
    def is_cut(self) -> bool:
        """Whether patches cut it."""
        return bool(self._patch_axes)

    @property
    def cut_axes(self) -> tuple[int, ...]:
        """The axes of a sample that patches cut."""
        axes = list(range(len(self.shape)))
        for added_axis in (self.stack_axis, None if self.steps is None else self.steps.axis):
            if added_axis is not None:
                axes.remove(added_axis)
        stop = len(axes) - self._channels_last
        return tuple(axes[stop - len(self._patch_axes) : stop])

    @property
    def stack_axis(self) -> int | None:
        """The axis of a sample along which several paths are stacked. A stacked sample has its steps before that."""
        if self.spec.stack_axis is None:
            return None
        has_step_axis = self.steps is not None and self.steps.axis is not None
        return self.spec.stack_axis % len(self.stack.step_shape) + has_step_axis

    @property
    def passes_through(self) -> bool:
        """Whether `assemble` leaves the rows as they are read."""
        steps = self.steps
        keeps_steps = steps is None or (not steps.axis and (self.mask_key is None or steps.pad == "edge"))
        return self.stack.is_plain and keeps_steps

    @property
    def reach(self) -> Reach:
        return Reach() if self.steps is None else self.steps.reach

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a sample. Where samples differ, that of the first."""
        shape = list(self.stack.step_shape)
        if self.steps is not None and self.steps.axis is not None:
            shape.insert(self.steps.axis, len(self.steps.offsets))
        return tuple(shape)

    @property
    def sample_bytes(self) -> int:
        step_count = 1 if self.steps is None else len(self.steps.offsets)
        return step_count * sum(field.row_bytes for field in self.stack.by_request.values())

    def request(self, positions: SamplePositions) -> dict[str, Request]:
        """The same rows of each of its stored fields."""
        if self._is_one_row:
            return {self.key: Request(self.stack.main, positions.steps if self.per_step else positions.rows)}
        starts, length, valid = self._wanted_rows(positions)
        corners = self._patch_corners(positions, starts) if self._patch_axes else None
        return {name: Request(field, starts, length, valid, corners) for name, field in self.stack.by_request.items()}

    def assemble(self, values: Mapping[str, np.ndarray], positions: SamplePositions) -> Samples:
        """Its values for these samples, and its mask if it has one. `values` has what was read for `request`."""
        if self._is_one_row:
            return {self.key: values[self.key]}
        rows_by_field = [values[name] for name in self.stack.by_request]
        steps = self.steps
        if steps is None:
            return {self.key: self.stack.combine(rows_by_field, leading_axes=1)}

        by_step = self.stack.combine(rows_by_field, leading_axes=2)  # the sample, then the step
        if self.mask_key is None:
            return {self.key: self._move_step_axis(by_step, steps)}

        is_real = self._own(positions).in_episode(steps.offsets)
        if steps.pad != "edge":  # the nearest real step, which "edge" asks for, is what was read
            self._fill_padding(by_step, ~is_real)
        mask = is_real[:, 0] if steps.axis is None else is_real
        return {self.key: self._move_step_axis(by_step, steps), self.mask_key: mask}

    def padded_past(self, volume_shapes: Ints, patches: np.ndarray) -> np.ndarray:
        """Its patches with `pad` outside their volumes. A stored zero may have been decoded to anything."""
        patches = patches.copy()
        for axis, lengths in zip(self.cut_axes, volume_shapes.T, strict=True):
            is_outside = np.arange(patches.shape[1 + axis]) >= lengths[:, None]
            np.moveaxis(patches, 1 + axis, 1)[is_outside] = self.spec.pad_number or 0
        return patches

    def read_first_steps(self, positions: SamplePositions, store: Store) -> np.ndarray:
        """Read each sample's first step, without a cache. All rows between them are read too, so keep them close."""
        starts = self._wanted_rows(positions).starts
        rows = starts.reshape(len(starts), -1)[:, 0]
        first = int(rows.min())
        stop = int(rows.max()) + 1

        rows_by_field = []
        for field in self.stack.by_request.values():
            rows_by_field.append(read_range(field, first, stop, store)[rows - first])
        return self.stack.combine(rows_by_field, leading_axes=1)

    def _wanted_rows(self, positions: SamplePositions) -> WantedRows:
        if self._static_edges is not None:  # each of its arrays is one row
            return WantedRows(range_of(self._static_edges, positions.rows))
        positions = self._own(positions)
        if self.steps is not None:
            return self.steps.wanted_rows(positions, allow_runs=not self._patch_axes)
        return WantedRows(positions.steps if self.per_step else positions.rows)

    def _own(self, positions: SamplePositions) -> SamplePositions:
        return positions if self.overhang is None else self.overhang.positions(positions)

    def _patch_corners(self, positions: SamplePositions, starts: Ints) -> Ints:
        """For each requested row, the index in it at which the patch starts."""
        assert positions.origins is not None
        corners = np.zeros((len(positions.steps), len(self.stack.main.row_shape)), np.int64)
        corners[:, self._patch_axes] = positions.origins
        rows_per_sample = math.prod(starts.shape[1:])
        return corners.repeat(rows_per_sample, axis=0)

    def _fill_padding(self, by_step: np.ndarray, is_padding: np.ndarray) -> None:
        if by_step.dtype == object:
            by_step[is_padding] = _map_objects(self._padding_like, by_step[is_padding])
        else:
            by_step[is_padding] = self.spec.pad

    def _padding_like(self, step: np.ndarray) -> np.ndarray:
        if self.ragged:
            return np.full_like(step, self.spec.pad)
        return step[:0]  # a variable-length value that is padding has no elements

    def _move_step_axis(self, by_step: np.ndarray, steps: FieldSteps) -> np.ndarray:
        """Steps are read onto the first axis of a sample. Move them to their own axis, or drop it if they have none."""
        if steps.axis is None:
            return by_step.squeeze(1)
        if self.ragged:
            # The steps of one sample share a shape, so each sample becomes one array.
            samples = (np.stack(list(sample), steps.axis) for sample in by_step)
            return np.fromiter(samples, object, len(by_step))
        return np.moveaxis(by_step, 1, 1 + steps.axis) if steps.axis else by_step

    def _check_pad(self, array: Array) -> None:
        if self.spec.pad == "edge" and self.steps is None:
            raise array.error("pad='edge' repeats a step. Give it `steps`, or pad with a number")

        pad = self.spec.pad_number
        if pad is None:
            return
        element = dtypes.element_of(self.dtype)
        dtype = self.dtype if element is None else element
        if not _can_hold(dtype, pad):
            raise array.error(f"its type {dtypes.describe(dtype)} cannot hold pad={pad}. Change `pad`")


def _can_hold(dtype: np.dtype, number: float) -> bool:
    if dtype.names:
        return all(_can_hold(dtype[name].base, number) for name in dtype.names)
    if dtype.kind in "fc":
        return not math.isfinite(number) or abs(number) <= float(np.finfo(dtype).max)
    if dtype.kind in "iu":
        return isinstance(number, int) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    return dtype.kind == "b" and number in (0, 1)


class _FieldStack:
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
        """Select from and stack what was read of each of `by_request`. `leading_axes` come before a step's own."""
        if self.is_plain:
            return rows_by_field[0]
        if self.main.ragged:
            return _map_objects(lambda *step: self._combine_numbers(step, leading_axes=0), *rows_by_field)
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


def _map_objects(function: Callable[..., Any], *object_arrays: np.ndarray) -> np.ndarray:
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
    numbers: dict[tuple[int, ...], int] = {}

    def numbered_shapes(field: Field) -> Ints:
        """Of a whole row in each array. A `VolumeField`'s own method would give that of a patch."""
        return field.arrays.column(lambda array: numbers.setdefault(Field.row_shape_of(field, array), len(numbers)))

    return np.array_equal(numbered_shapes(one), numbered_shapes(other))


class Gaps(NamedTuple):
    """The padding and the fill values of one key, and the axes of a sample that are not its channels."""

    step_axis: int | None = None  # the axis of the steps in a sample
    mask: str | None = None  # the batch key that is true for the real steps, if any can be padding
    fill_values: tuple[int | float, ...] = ()  # stored values that mean "missing", and reach the batch as they are
    has_own_steps: bool = False  # whether the steps are the field's `steps`, and not the dataset's `window`
    stack_axis: int | None = None  # the axis of a sample along which several paths are stacked
    cut_axes: tuple[int, ...] = ()  # the axes of a sample that patches cut
    shape: tuple[int, ...] | None = None  # of a sample, if that is known
    spec: FieldSpec | None = None
    stored_shape: tuple[int, ...] = ()  # of one step of one path, before `select`


def gaps_of(field: SampleField) -> Gaps:
    gaps = Gaps(
        fill_values=_fill_values_of(field),
        stack_axis=field.stack_axis,
        cut_axes=field.cut_axes,
        shape=field.shape,
        spec=field.spec,
        stored_shape=field.stored_shape,
    )
    steps = field.steps
    if steps is None:
        return gaps

    mask = field.mask_key
    if mask is None and steps.pad:
        mask = "window_mask"
    return gaps._replace(step_axis=steps.axis, mask=mask, has_own_steps=field.spec.steps is not None)


def _fill_values_of(field: SampleField) -> tuple[int | float, ...]:
    fill_values: set[int | float] = set()
    for stored in field.stack.by_request.values():
        for array in stored.arrays.forms:
            fill_values.update(array.meaning.fill_values)
    return tuple(fill_values)
