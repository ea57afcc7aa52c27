"""One batch key that is read from arrays: what it requests for some samples, and how that becomes its values."""

import math
from collections.abc import Mapping

import numpy as np

from batchloom.datasets.arrays.field_draft import FieldDraft
from batchloom.datasets.arrays.field_stack import FieldStack, OpenedFields, map_objects
from batchloom.datasets.arrays.steps import FieldSteps, Reach, WantedRows
from batchloom.datasets.arrays.timeline import SamplePositions
from batchloom.datasets.collation import Samples
from batchloom.formats import dtypes
from batchloom.formats.array import Array
from batchloom.ranges import Ints, range_of
from batchloom.reading.direct import read_range
from batchloom.reading.field import Request
from batchloom.storage.store import Store


class SampleField:
    """Requests and assembles one key of a batch.

    Args:
        draft: What the key takes of which arrays.
        may_be_ragged: Whether its rows may differ in shape.
        always_ragged: Whether to treat its rows as ragged even where their shapes agree.
        opened: The stored fields of the dataset's other keys. Its own are added.
    """

    def __init__(self, draft: FieldDraft, may_be_ragged: bool, always_ragged: bool, opened: OpenedFields) -> None:
        self.key = draft.key
        self.spec = draft.spec
        self.per_step = draft.per_step
        self.steps = draft.steps
        self._static_edges = draft.static_edges
        self._patch_axes = list(draft.patch_lengths)
        self._channels_last = draft.channels_last

        self.stack = FieldStack(draft, may_be_ragged, always_ragged, opened)
        self.dtype = self.stack.dtype
        self.ragged = self.stack.main.ragged
        self._check_pad(draft.first_array)

        has_mask = self.steps is not None and self.spec.pad is not None
        self.mask_key = f"{self.key}_mask" if has_mask else None  # the key that says which steps are real
        # The usual key, whose short way is felt by `dataset[i]`.
        self._is_one_row = self.stack.is_plain and self.steps is None and self._static_edges is None and not self.is_cut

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

        is_real = positions.in_episode(steps.offsets)
        if steps.pad != "edge":  # the nearest real step, which "edge" asks for, is what was read
            self._fill_padding(by_step, ~is_real)
        mask = is_real[:, 0] if steps.axis is None else is_real
        return {self.key: self._move_step_axis(by_step, steps), self.mask_key: mask}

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
        if self.steps is not None:
            return self.steps.wanted_rows(positions, allow_runs=not self._patch_axes)
        return WantedRows(positions.steps if self.per_step else positions.rows)

    def _patch_corners(self, positions: SamplePositions, starts: Ints) -> Ints:
        """For each requested row, the index in it at which the patch starts."""
        assert positions.origins is not None
        corners = np.zeros((len(positions.steps), len(self.stack.main.row_shape)), np.int64)
        corners[:, self._patch_axes] = positions.origins
        rows_per_sample = math.prod(starts.shape[1:])
        return corners.repeat(rows_per_sample, axis=0)

    def _fill_padding(self, by_step: np.ndarray, is_padding: np.ndarray) -> None:
        if by_step.dtype == object:
            by_step[is_padding] = map_objects(self._padding_like, by_step[is_padding])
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
