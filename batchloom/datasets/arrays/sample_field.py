"""One batch key that is read from arrays: what it requests for some samples, and how that becomes its values."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from batchloom.datasets.arrays.field_specs import FieldSpec
from batchloom.datasets.arrays.selection import Selection, resolve
from batchloom.datasets.arrays.timeline import Reach, Timeline
from batchloom.datasets.collation import Samples
from batchloom.formats import dtypes
from batchloom.formats.array import Array
from batchloom.formats.references import targets_as_rows
from batchloom.formats.sparse import has_sparse_rows
from batchloom.io.store import Store
from batchloom.ranges import Ints, distinct, edges_of, ints, range_of
from batchloom.reading.conversion import sorted_names
from batchloom.reading.direct import read_range
from batchloom.reading.field import Field, Request
from batchloom.reading.volumes import VolumeField
from batchloom.sampling.blocks import SteppedChunking
from batchloom.sampling.layout import Chunking
from batchloom.sampling.runs import Runs


@dataclass(frozen=True, eq=False)
class SamplePositions:
    """Where some samples lie."""

    timeline: Timeline
    steps: Ints
    origins: Ints | None = None  # of their patches

    @cached_property
    def rows(self) -> Ints:
        return self.timeline.row_of(self.steps)

    @cached_property
    def bounds(self) -> tuple[Ints, Ints]:
        return self.timeline.bounds(self.steps)

    def real(self, offsets: Ints) -> np.ndarray:
        """For each sample, which of these steps lie in its episode."""
        firsts, stops = self.bounds
        return (offsets >= (firsts - self.steps)[:, None]) & (offsets < (stops - self.steps)[:, None])


class SampleField:
    """`stack` has the arrays of each path, and `axes` are those of them that number rows or steps.

    Its `open` makes the stored fields that it reads: one for each path and each piece of its selection.
    """

    def __init__(self, key: str, spec: FieldSpec, stack: Sequence[Sequence[Array]], axes: tuple[int, ...]) -> None:
        self.key = key
        self.spec = spec
        self.named_array = _first_with_values(stack[0])
        self.named_axes = axes
        # Where each row is a reference, it is the arrays behind them that are selected from and cut.
        targets = [targets_as_rows(arrays, axes) or [] for arrays in stack]
        self._follows_references = all(targets)
        if self._follows_references:
            stack = targets
            axes = ()
        self.axes = axes
        self.first_array = _first_with_values(stack[0])
        self.has_steps = False  # whether it has a value for each step, and not for each trajectory or file
        self.static_edges: Ints | None = None  # the rows that each of a static field's arrays covers
        self.offsets: Ints | None = None
        self.step_axis: int | None = None  # in a sample
        self.pad: str | float | None = None  # of steps outside the episode
        self.fields: list[list[Field]] = []
        self._patch_axes: list[int] = []  # among those of a stored row
        self._selection: Selection | None = None
        self._views = [self._selected(arrays) for arrays in stack]  # by path, piece and array

    def _row_axes(self, array: Array) -> list[int]:
        return [axis for axis in range(len(array.shape)) if axis not in self.axes]

    def _selected(self, arrays: Sequence[Array]) -> list[list[Array]]:
        if self.spec.select is None:
            return [list(arrays)]
        whole = has_sparse_rows(arrays, self.axes)
        by_shape: dict[Hashable, Selection] = {}
        views: list[list[Array] | None] = []
        for array in arrays:
            axes = self._row_axes(array)
            if not array.nbytes:
                views.append(None)
                continue
            shape = tuple(array.shape[axis] for axis in axes)
            selection = by_shape.get(shape) or by_shape.setdefault(shape, resolve(self.spec.select, array, axes, whole))
            self._selection = self._selection or selection
            if not _same_index(selection, self._selection):
                raise array.error(
                    f"`select` chooses other places of it than of {self.first_array.name!r} in "
                    f"{self.first_array.file.path}. Store them alike, or count from the front"
                )
            views.append(selection.views(array, axes))
        pieces = range(len(self._selection.pieces) if self._selection else 1)
        return [
            [array if own is None else own[piece] for array, own in zip(arrays, views, strict=True)] for piece in pieces
        ]

    def take_steps(self, window: int | None, window_pad: str | None, window_at: int) -> None:
        """Make it a field with a value for each step. Without `steps` of its own it has the window, if there is one."""
        steps = self.spec.steps
        self.has_steps = True
        if steps is not None:
            self.offsets = ints(steps).reshape(-1)
            self.step_axis = 0 if isinstance(steps, tuple) else None
            self.pad = self.spec.pad
        elif window:
            self.offsets = np.arange(window)
            as_stored = self.spec.select is None and self.spec.stack_axis is None and not self._follows_references
            self.step_axis = window_at if as_stored else 0
            self.pad = window_pad if self.spec.pad is None else self.spec.pad

    @property
    def reach(self) -> Reach:
        return Reach() if self.offsets is None else Reach(int(self.offsets.min()), int(self.offsets.max()))

    @property
    def mask_key(self) -> str | None:
        return f"{self.key}_mask" if self.offsets is not None and self.spec.pad is not None else None

    def array_at(self, moment: SamplePositions, sample: int) -> Array:
        return self._views[0][0][self._array_numbers(moment)[sample]]

    def _array_numbers(self, moment: SamplePositions) -> Ints:
        if self.static_edges is not None:
            return range_of(self.static_edges, moment.rows)
        counts = [math.prod(array.shape[axis] for axis in self.axes) for array in self._views[0][0]]
        return range_of(edges_of(counts), moment.steps if self.has_steps else moment.rows)

    def last_axes(self, count: int, moment: SamplePositions) -> Ints | None:
        """For each sample, the last lengths of a step. None if it has too few axes, or holds no numbers."""
        axes = self._axes_to_cut(count)
        if axes is None or self.first_array.dtype.kind not in "biufc":
            return None
        stored_axes = [self._row_axes(self.first_array)[axis] for axis in axes]
        lengths = []
        for array in self._views[0][0]:
            if array.nbytes and len(array.shape) != len(self.first_array.shape):
                raise array.error(f"it has other axes than in {self.first_array.file.path}. Store them alike")
            lengths.append([array.shape[axis] if array.nbytes else 0 for axis in stored_axes])
        return ints(lengths)[self._array_numbers(moment)]

    def _axes_to_cut(self, count: int) -> list[int] | None:
        """The last axes of a stored row that are left after `select`."""
        axes = list(range(len(self._row_axes(self.first_array))))
        if self._selection is not None:
            after = [item for item in self._selection.after if item is not None]
            axes = [axis for axis in axes if not isinstance(after[axis], int)]
        return axes[-count:] if len(axes) >= count else None

    def cut_into(self, count: int) -> None:
        """Make it a field that patches cut over its last `count` axes."""
        self._patch_axes = self._axes_to_cut(count) or []
        selection = self._selection
        if selection is None:
            return
        after = [item for item in selection.after if item is not None]
        in_pieces = len(selection.pieces) > 1 and 0 in self._patch_axes
        if in_pieces or selection.places is not None or any(after[axis] != slice(None) for axis in self._patch_axes):
            raise self.first_array.error(
                "patches cannot cut axes that `select` reverses or takes a list of. Use numbers and slices there"
            )

    def open(self, patch: Sequence[int], ragged: bool, always_ragged: bool, opened: dict[Hashable, Field]) -> None:
        """`opened` has the stored fields so far, since those that several keys use are held once."""
        ragged = ragged or self._follows_references or (isinstance(self.spec.pad, int | float) and self.offsets is None)
        for pieces in self._views:
            fields = []
            for arrays in pieces:
                if self._patch_axes:
                    field: Field = VolumeField(arrays, self.axes, dict(zip(self._patch_axes, patch, strict=True)))
                else:
                    field = Field(arrays, self.axes, ragged, always_ragged)
                recoded = len(self._views) > 1 and field.categories is not None  # see `_share_categories`
                fields.append(field if recoded else opened.setdefault((field.key, field.value_dtype), field))
            self.fields.append(fields)
        self.main = self.fields[0][0]
        self._share_categories()
        self.dtype = self._stacked_dtype()
        self._check_stack()
        self._check_pad()
        self._views = []

    @property
    def is_cut(self) -> bool:
        return bool(self._patch_axes)

    @cached_property
    def stored_fields(self) -> dict[str, Field]:
        """By the names of their requests."""
        fields = [field for pieces in self.fields for field in pieces]
        return {f"{self.key}\0{number}" if number else self.key: field for number, field in enumerate(fields)}

    def _share_categories(self) -> None:
        """Arrays that are stacked come under one key, so their codes must mean the same."""
        fields = self.stored_fields.values()
        namings = [field.categories for field in fields]
        if None not in namings and any(naming != namings[0] for naming in namings):
            union = sorted_names({name for naming in namings for name in naming or ()})
            for field in fields:
                field.continue_categories(union)

    def _stacked_dtype(self) -> np.dtype:
        dtype = self.main.value_dtype
        for field, *_ in self.fields[1:]:
            shared = dtypes.common(dtype, field.value_dtype)
            if shared is None:
                raise field.arrays[0].error(
                    f"it has type {field.value_dtype}, and no type holds that and the {dtype} of {self.key!r} "
                    "without loss, so they cannot be stacked. Give it a key of its own"
                )
            dtype = shared
        return dtype

    def _check_stack(self) -> None:
        for field, *_ in self.fields[1:]:
            if not _same_shapes(field, self.main):
                raise field.arrays[0].error(
                    f"its steps have the shape {field.row_shape}, but those of {self.main.arrays[0].name!r} have "
                    f"{self.main.row_shape}, so they cannot be stacked. Give it a key of its own"
                )
        axes = len(self._unstacked_shape())
        if self.spec.stack_axis is not None and not -axes - 1 <= self.spec.stack_axis <= axes:
            raise self.first_array.error(
                f"stack_axis={self.spec.stack_axis} is out of range for its steps of {axes} axes. "
                f"Give one from {-axes - 1} to {axes}"
            )

    def _check_pad(self) -> None:
        pad = self.spec.pad
        if pad == "edge" and self.offsets is None:
            raise self.first_array.error("pad='edge' repeats a step. Give it `steps`, or pad with a number")
        if not isinstance(pad, int | float):
            return
        element = dtypes.element_of(self.dtype)
        dtype = self.dtype if element is None else element
        if not _holds(dtype, pad):
            raise self.first_array.error(f"its type {dtypes.describe(dtype)} cannot hold pad={pad}. Change `pad`")

    def _unstacked_shape(self) -> tuple[int, ...]:
        blanks = [np.empty((0, *field.row_shape), bool) for field in self.fields[0]]
        if self._selection is not None and self._selection.places is not None:
            return self._selection.shape
        return (blanks[0] if self._selection is None else self._selection.apply(blanks, 1)).shape[1:]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a sample. Where they differ, of the first."""
        shape = list(self._unstacked_shape())
        if self.spec.stack_axis is not None:
            shape.insert(self.spec.stack_axis % (len(shape) + 1), len(self.fields))
        if self.step_axis is not None and self.offsets is not None:
            shape.insert(self.step_axis, len(self.offsets))
        return tuple(shape)

    @property
    def sample_bytes(self) -> int:
        steps = 1 if self.offsets is None else len(self.offsets)
        return steps * sum(field.row_bytes for field in self.stored_fields.values())

    def request(self, moment: SamplePositions) -> dict[str, Request]:
        starts, length, valid = self._rows(moment)
        corners = None
        if self._patch_axes:
            assert moment.origins is not None
            corners = np.zeros((len(moment.steps), len(self.main.row_shape)), np.int64)
            corners[:, self._patch_axes] = moment.origins
            corners = corners.repeat(math.prod(starts.shape[1:]), 0)
        return {name: Request(field, starts, length, valid, corners) for name, field in self.stored_fields.items()}

    def _rows(self, moment: SamplePositions) -> tuple[Ints, int | None, Ints | None]:
        offsets = self.offsets
        if self.static_edges is not None:
            return range_of(self.static_edges, moment.rows), None, None
        if offsets is None:
            return moment.steps if self.has_steps else moment.rows, None, None
        if self._is_run and self.pad is None:
            return moment.steps + offsets[0], len(offsets), None
        if self._is_run and offsets[0] == 0:
            return moment.steps, len(offsets), np.minimum(len(offsets), moment.bounds[1] - moment.steps)
        rows = moment.steps[:, None] + offsets
        if self.pad is not None:
            firsts, stops = moment.bounds
            np.clip(rows, firsts[:, None], stops[:, None] - 1, out=rows)
        return rows, None, None

    @cached_property
    def _is_run(self) -> bool:
        return self.offsets is not None and not self._patch_axes and bool((np.diff(self.offsets) == 1).all())

    def assemble(self, values: Mapping[str, np.ndarray], moment: SamplePositions) -> Samples:
        """Its values, and its mask if it has one."""
        made = self._joined([values[name] for name in self.stored_fields], 1 if self.offsets is None else 2)
        if self.offsets is None:
            return {self.key: made}
        masks = {}
        if self.mask_key is not None:
            real = moment.real(self.offsets)
            masks[self.mask_key] = real if self.step_axis is not None else real[:, 0]
            if self.pad != "edge":
                made[~real] = _each(self._padding_like, made[~real]) if made.dtype == object else self.pad
        return {self.key: self._with_step_axis(made), **masks}

    def first_step(self, moment: SamplePositions, store: Store) -> np.ndarray:
        """The values of each sample's first step. The samples are in order, so all rows between them are read."""
        starts = self._rows(moment)[0]
        rows = starts.reshape(len(starts), -1)[:, 0]
        first = int(rows.min())
        fields = self.stored_fields.values()
        read = [read_range(field, first, int(rows.max()) + 1, store)[rows - first] for field in fields]
        return self._joined(read, 1)

    def _joined(self, read: Sequence[np.ndarray], leading: int) -> np.ndarray:
        """Selected and stacked."""
        if self.spec.select is None and self.spec.stack_axis is None:
            return read[0]
        if self.main.ragged:
            return _each(lambda *pieces: self._combined(pieces, 0), *read)
        return self._combined(read, leading)

    def _combined(self, read: Sequence[np.ndarray], leading: int) -> np.ndarray:
        count = len(self.fields[0])
        paths = [list(read[start : start + count]) for start in range(0, len(read), count)]
        selected = [
            pieces[0] if self._selection is None else self._selection.apply(pieces, leading) for pieces in paths
        ]
        if self.spec.stack_axis is None:
            return selected[0]
        axis = leading + self.spec.stack_axis % (selected[0].ndim - leading + 1)
        return np.stack(selected, axis, dtype=self.dtype)

    def _padding_like(self, step: np.ndarray) -> np.ndarray:
        """A variable-length row that is padding has no values."""
        return np.full_like(step, self.pad) if self.main.ragged else step[:0]

    def _with_step_axis(self, values: np.ndarray) -> np.ndarray:
        """Steps come first as they are read. A window's go where the file has them."""
        if self.step_axis is None:
            return values[:, 0]
        if self.main.ragged:  # one object for each sample; its steps share a shape
            return np.fromiter((np.stack(list(steps), self.step_axis) for steps in values), object, len(values))
        return np.moveaxis(values, 1, 1 + self.step_axis)


def stepped_chunkings(readers: Sequence[SampleField], stride: int) -> list[Chunking]:
    """What an order knows of each stored field, with the offsets that all keys together take of it."""
    offsets: dict[Field, list[Ints]] = {}
    for reader in readers:
        for field in reader.stored_fields.values():
            offsets.setdefault(field, []).append(ints([0]) if reader.offsets is None else reader.offsets)
    chunkings: list[Chunking] = []
    for field, own in offsets.items():
        steps = distinct(np.concatenate(own))
        shared = field.encoded and len(distinct(steps % stride)) < len(steps)
        longest_run = int(Runs.of(steps - steps[0]).counts.max())
        chunkings.append(SteppedChunking(**vars(field.chunking(longest_run)), offsets=steps, shared=shared))
    return chunkings


def _first_with_values(arrays: Sequence[Array]) -> Array:
    return next((array for array in arrays if array.nbytes), arrays[0])


def _each(function: Any, *objects: np.ndarray) -> np.ndarray:
    results = map(function, *(each.flat for each in objects))
    return np.fromiter(results, object, objects[0].size).reshape(objects[0].shape)


def _same_index(one: Selection, other: Selection) -> bool:
    same_places = one.places is None or np.array_equal(one.places, other.places)  # type: ignore[arg-type]
    return len(one.pieces) == len(other.pieces) and one.after == other.after and same_places


def _same_shapes(one: Field, other: Field) -> bool:
    if not (one.ragged or other.ragged or isinstance(one, VolumeField)):
        return one.row_shape == other.row_shape

    def shapes(field: Field) -> list[tuple[int, ...]]:
        return [Field.row_shape_of(field, array) for array in field.arrays]

    return one.ragged == other.ragged and np.array_equal(one.edges, other.edges) and shapes(one) == shapes(other)


def _holds(dtype: np.dtype, number: float) -> bool:
    if dtype.names:
        return all(_holds(dtype[name].base, number) for name in dtype.names)
    if dtype.kind in "fc":
        return not math.isfinite(number) or abs(number) <= float(np.finfo(dtype).max)
    if dtype.kind in "iu":
        return isinstance(number, int) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    return dtype.kind == "b" and number in (0, 1)
