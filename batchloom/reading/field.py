"""A field: stored arrays laid end to end and seen as one run of rows. And requests for those rows."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from batchloom.errors import DamagedRows
from batchloom.formats import dtypes
from batchloom.formats.array import MAX_BLOCK_BYTES, Array, Name
from batchloom.formats.composed import UnevenArray, targets_as_rows, with_uneven_rows
from batchloom.formats.hdf5.variable import VariableArray
from batchloom.formats.sparse import SparseRows, has_sparse_rows
from batchloom.formats.table import ArrayTable
from batchloom.formats.views import FlattenedArray
from batchloom.ranges import Ints, Ranges, ceil_div, distinct, edges_of, ints, range_of, run_starts, spread
from batchloom.reading import engine
from batchloom.reading.conversion import Conversion
from batchloom.reading.plan import Planner
from batchloom.reading.streams import FieldStreams
from batchloom.sampling import frozen
from batchloom.sampling.layout import Chunking
from batchloom.sizes import format_bytes
from batchloom.storage.files import Unreadable
from batchloom.storage.store import Store

MAX_ROWS = 2**48  # a damaged header may claim any number, and sums of rows must not overflow
MAX_TRAJECTORIES = 2**26  # each takes a few numbers in memory


def check_trajectories(array: Array, count: int) -> None:
    if count > MAX_TRAJECTORIES:
        raise array.error(f"it claims {count} trajectories, and at most {MAX_TRAJECTORIES} are supported")


@dataclass(eq=False, slots=True)
class Request:
    """Rows of a field, or runs of `length` rows. Past its `valid` rows, a run repeats the last of them.

    The values have the shape of `starts`, then `length` if there is one, then that of a row.
    """

    field: "Field"
    starts: Ints
    length: int | None = None
    valid: Ints | None = None  # shaped like `starts`
    corners: Ints | None = None  # for a `VolumeField`, where each box starts in its row

    @property
    def run_length(self) -> int:
        """The rows in a run. A single row counts as a run of one."""
        return self.length or 1

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its values."""
        steps = () if self.length is None else (self.length,)
        return (*self.starts.shape, *steps, *(() if self.field.ragged else self.field.row_shape))

    @property
    def has_one_run_each(self) -> bool:
        """Whether each index of its first axis, which is usually a sample, is one run."""
        return self.starts.shape[:1] == (self.starts.size,)

    @property
    def is_one_row(self) -> bool:
        return self.starts.shape == (1,) and self.length is None and self.corners is None

    @property
    def stops(self) -> Ints:
        return self.starts + (self.run_length if self.valid is None else self.valid)

    def rows_by_sample(self, count: int) -> Ranges | None:
        """The rows that each of so many samples reaches over. None unless its first axis is that of the samples."""
        if not self.starts.size or self.starts.shape[:1] != (count,):
            return None
        return Ranges(self.starts.reshape(count, -1).min(axis=1), self.stops.reshape(count, -1).max(axis=1))

    def only(self, runs: np.ndarray) -> "Request":
        """For some of its runs, which are counted through all axes of `starts`."""
        valid = None if self.valid is None else self.valid.reshape(-1)[runs]
        corners = None if self.corners is None else self.corners[runs]
        return Request(self.field, self.starts.reshape(-1)[runs], self.length, valid, corners)


class FieldPart(NamedTuple):
    """What is read for one of a field's arrays, and the axes that number its rows."""

    array: Array
    axes: tuple[int, ...]


class FieldParts:
    """The part for each of a field's arrays. `forms` has one for each form of those."""

    def __init__(self, arrays: ArrayTable, forms: list[FieldPart]) -> None:
        self.forms = forms
        self.arrays = arrays.with_forms(part.array for part in forms)

    def __len__(self) -> int:
        return len(self.arrays)

    def __getitem__(self, number: int) -> FieldPart:
        return FieldPart(self.arrays[number], self.forms[self.arrays.form_of[number]].axes)

    def __iter__(self) -> Iterator[FieldPart]:
        return map(self.__getitem__, range(len(self)))

    def column(self, function: Callable[[Array, tuple[int, ...]], Any], dtype: Any = np.int64) -> np.ndarray:
        """As `ArrayTable.column`, for a function of a part's array and axes."""
        return np.array([function(*part) for part in self.forms], dtype).take(self.arrays.form_of, axis=0)


class Field:
    """Rows of one or more stored arrays. It holds no open file and no values.

    `axes` are the axes of each array that number its rows: none, one, or trajectory and step. Rows that differ in
    shape between arrays are objects, if `ragged` allows them. With `always_ragged` they are so even where they agree.

    Requests get the values that the arrays' `meaning` gives them, and dense rows of sparse matrices. Caches
    keep rows in a form that is closer to the stored one, which the attributes named `held_...` describe.
    """

    _may_hold_sparse = True

    def __init__(
        self, arrays: Sequence[Array], axes: tuple[int, ...] = (0,), ragged: bool = False, always_ragged: bool = False
    ) -> None:
        self.axes = axes
        table = ArrayTable.of(arrays)
        counts = self._count_rows(table)
        targets = targets_as_rows(table, axes)
        if targets is not None:
            table = ArrayTable.of(targets)
            self.axes = ()
            counts = np.ones(len(targets), np.int64)
            ragged = True
        # An array with no rows has no say in shape or type.
        if counts.any():
            self.arrays = table.only(np.array([self._row_count(form) > 0 for form in table.forms]))
            self.edges = edges_of(counts[counts > 0])
        else:
            self.arrays = ArrayTable.of([table[0]])
            self.edges = edges_of([0])
        forms = self.arrays.forms

        self.read_dtype = self._common_dtype()  # before any conversion
        self.conversion = Conversion(self.arrays, self.read_dtype)
        self.sparse = has_sparse_rows(forms, self.axes) and self._may_hold_sparse  # whether its rows are held so

        shapes = {self.row_shape_of(array): array for array in reversed(forms)}  # each with its first array
        self.row_shape = self.row_shape_of(self.arrays[0])
        rows_are_arrays = bool(self.row_shape) and self._holds_numbers
        self.ragged = len(shapes) > 1 or (always_ragged and rows_are_arrays)
        if self.ragged:
            self._check_ragged(shapes, ragged)
            self.sparse = False

        self.encoded = any(array.encoded for array in forms)
        self._measure_rows(max(map(math.prod, shapes)))
        self._measure_chunks()
        self._choose_parts()

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def value_dtype(self) -> np.dtype:
        """The type of the numbers that requests get."""
        return self.conversion.dtype

    @property
    def _holds_numbers(self) -> bool:
        return self.value_dtype.kind in "biufc"

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(object) if self.ragged else self.value_dtype

    @property
    def needs_unpacking(self) -> bool:
        """Whether its rows are held in another form than requests get."""
        return self.conversion.changes_values or self.held_dtype != self.dtype

    @property
    def is_held_as_given(self) -> bool:
        """Whether a cached row is the numbers that a request gets, apart from their byte order."""
        return self.held_dtype.kind in "biufc" and not self.conversion.changes_values

    @property
    def categories(self) -> list[Name | None] | None:
        """The name of each code, if the values are codes. None stands for a code that is not used."""
        return self.conversion.categories

    def continue_categories(self, known: Sequence[Name | None]) -> None:
        """Give these names their place in the list as their code, as another dataset does. Call it before reading."""
        self.conversion = Conversion(self.arrays, self.read_dtype, known)

    def rows(self, rows: ArrayLike) -> Request:
        """Ask for these rows, in any order and with any repeats. The values have their shape, then a row's."""
        wanted = np.asarray(rows)
        if wanted.size and wanted.dtype.kind not in "iu":
            raise TypeError(f"{self}: rows are whole numbers, not {wanted.dtype}.")
        if wanted.size and not 0 <= wanted.min() <= wanted.max() < len(self):
            outside = wanted[(wanted < 0) | (wanted >= len(self))]
            raise IndexError(f"{self}: row {outside[0]} is out of range for {len(self)} rows. Check `request`.")
        return Request(self, wanted.astype(np.int64))  # a copy, as it is read later

    def __repr__(self) -> str:
        return f"{self.arrays[0].file.path}: field {self.arrays[0].name!r}"

    def empty(self, *shape: int) -> np.ndarray:
        """Room for rows as they are held: as stored, where all arrays store them alike."""
        return np.empty((*shape, *self.held_shape), self.held_dtype)

    def chunking(self, reach: int = 1) -> Chunking:
        """What an order knows of this field, if a sample reaches over so many rows."""
        singly = frozen.reads_singly(int(self.grain.max()), self._counted_row_bytes, reach)
        return Chunking(self.segments, self.grain, self._counted_row_bytes, self.nbytes, singly, streams=self.streams)

    def band_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """The first and the end of the rows that decode together with each row."""
        segment = range_of(self.segments[:-1], rows)
        grain = self.grain[segment]
        firsts = rows - (rows - self.segments[segment]) % grain
        stops = np.minimum(firsts + grain, self.segments[segment + 1])
        return firsts, stops

    def row_shape_of(self, array: Array) -> tuple[int, ...]:
        return tuple(length for axis, length in enumerate(array.shape) if axis not in self.axes)

    @cached_property
    def key(self) -> Hashable:
        """Equal for fields with the same values."""
        return self.ragged, self.arrays.places_key, tuple((part.array.key, part.axes) for part in self.parts.forms)

    @cached_property
    def base_key(self) -> Hashable:
        """Equal for fields whose rows lie in the same chunks, as the columns of a table do."""
        forms = self.parts.forms
        rows_inside_records = any(axis >= len(part.array.base.shape) for part in forms for axis in part.axes)
        if rows_inside_records:
            return self.key
        return self.arrays.places_key, tuple((part.array.base.key, part.axes) for part in forms)

    @cached_property
    def leading_axes(self) -> int:
        """How many axes of the planner's boxes number rows: two if any part has trajectories, else one."""
        return max(1, *(len(part.axes) for part in self.parts.forms))

    @cached_property
    def planner(self) -> Planner:
        """For boxes whose axes are the leading ones, and then those of a row."""
        box_axes = []
        for array, row_axes in self.parts.forms:
            absent_axes = [None] * (self.leading_axes - len(row_axes))
            inner_axes = [axis for axis in range(len(array.shape)) if axis not in row_axes]
            box_axes.append([*absent_axes, *row_axes, *inner_axes])
        return Planner(self.parts.arrays, box_axes)

    @cached_property
    def plannable(self) -> np.ndarray:
        """For each part, whether a plan can read it with no change of type."""
        dtype = self.read_dtype if self.ragged else self.held_dtype
        return self.parts.column(lambda array, _: array.storage is not None and array.stored == dtype, bool)

    @cached_property
    def streams(self) -> FieldStreams:
        return FieldStreams(self)

    @cached_property
    def steps(self) -> Ints:
        """For each part, the rows in a trajectory; all its rows, if it has none."""
        return self.parts.column(lambda array, axes: array.shape[axes[-1]] if axes else 1)

    def _row_count(self, array: Array) -> int:
        return math.prod(array.shape[axis] for axis in self.axes)

    def _count_rows(self, arrays: ArrayTable) -> Ints:
        axes = self.axes
        for array in arrays.forms:
            if any(axis >= len(array.shape) for axis in axes):
                raise array.error(
                    f"its shape {array.shape} has no axis {max(axes)} to take rows from. "
                    "Leave it out of `fields`, or change `row_axis`"
                )
        counts = arrays.column(self._row_count)
        if counts.sum(dtype=float) > MAX_ROWS:
            raise arrays[int(counts.argmax())].error(f"it claims more than the {MAX_ROWS} rows supported")
        if len(axes) == 2:
            check_trajectories(arrays[0], arrays.total(lambda array: array.shape[axes[0]]))
        return counts

    def _common_dtype(self) -> np.dtype:
        first = self.arrays[0]
        shared = first.dtype
        # Types that differ only in h5py's metadata compare equal, so that is part of the key.
        first_of_each_type: dict[tuple[np.dtype, str], Array] = {}
        for array in self.arrays.forms:
            first_of_each_type.setdefault((array.dtype, str(array.dtype.metadata)), array)
        for array in first_of_each_type.values():
            try:
                dtypes.check_deliverable(array.dtype)
            except Unreadable as error:
                raise array.error(error) from None
            promoted = dtypes.common(shared, array.dtype)
            if promoted is None:
                raise array.error(
                    f"it has type {dtypes.describe(array.dtype)} but {first.name!r} in {first.file.path} has "
                    f"{dtypes.describe(first.dtype)}, and no type holds both without loss. "
                    "Store them alike, or give files that are different fields in `join`"
                )
            shared = promoted
        return shared

    def _check_ragged(self, shapes: dict[tuple[int, ...], Array], allowed: bool) -> None:
        first = self.arrays[0]
        for shape, array in shapes.items():
            paddable = len(shape) == len(self.row_shape) and self._holds_numbers
            if shape != self.row_shape and not (allowed and paddable):
                remedy = "Set `ragged` to 'pad' or 'list'" if paddable else "Read them apart, or `join` them"
                raise array.error(
                    f"its rows have the shape {shape}, but those of {first.name!r} in {first.file.path} "
                    f"have {self.row_shape}. {remedy}"
                )

    def _measure_rows(self, most_values: int) -> None:
        """Set `row_bytes` and `nbytes`, as orders count them."""
        self.row_bytes = most_values * self._value_bytes()
        self.nbytes = len(self) * self.row_bytes
        if self.ragged:
            self.row_bytes += frozen.OBJECT_BYTES
            self.nbytes = self.arrays.total(lambda array: array.nbytes) + len(self) * frozen.OBJECT_BYTES
        self._counted_row_bytes = self.row_bytes  # in a cache, where `row_bytes` is in a batch
        if self.sparse:
            self.nbytes = sum(SparseRows(array, *self.axes).held_bytes for array in self.arrays)
            self._counted_row_bytes = ceil_div(self.nbytes, max(1, len(self)))

    def _value_bytes(self) -> int:
        """What one value takes in memory. For variable-length values, a few rows are read to estimate it."""
        if not self.read_dtype.hasobject or not len(self):
            return self.read_dtype.itemsize
        bases = [array.base for array in self.arrays.forms if isinstance(array.base, UnevenArray)]
        if len(bases) == len(self.arrays):  # each probed row would cost a whole chunk
            content = sum(base.content_bytes for base in bases)
            return frozen.object_bytes(self.value_dtype.itemsize, content, sum(math.prod(base.shape) for base in bases))
        probed = []
        with Store() as store:
            for row in frozen.probed_rows(len(self)):
                number = int(range_of(self.edges, row))
                array = self.arrays[number]
                box = frozen.probed_box(array.shape, self.axes, row - int(self.edges[number]))
                with contextlib.suppress(DamagedRows):  # that is for the batch to report, or `max_damaged` to cover
                    probed.append(engine.read(array, box, store).ravel())
        content = sum(map(dtypes.content_bytes, probed))
        return frozen.object_bytes(self.value_dtype.itemsize, content, sum(map(len, probed)))

    def _measure_chunks(self) -> None:
        """Set `segments` and `grain`: in segment i, each `grain[i]` rows decode together."""
        segments: list[int] = []
        segment_counts = []
        grains: list[int] = []
        self.least_bytes = 0  # the most that one row forces us to decode
        self.coarsest = self.arrays[0]  # the array where that is so
        for array in self.arrays.forms:
            lengths = [array.shape[axis] for axis in self.axes]
            sides = [max(1, min(array.chunks[axis], array.shape[axis])) for axis in self.axes]
            rows, grain = frozen.segments_of(lengths, sides)
            own_grains = [grain] * len(rows)
            if uneven := with_uneven_rows(array, self.axes):
                rows, own_grains = _uneven_segments(uneven.edges)
            segments += rows
            segment_counts.append(len(rows))
            grains += own_grains
            least = max(math.prod(sides) * self.row_bytes, math.prod(array.chunks) * array.stored.itemsize)
            if self.sparse:
                least = math.prod(sides) * self._counted_row_bytes
            if least > self.least_bytes:
                self.least_bytes = least
                self.coarsest = array
        if self.least_bytes > MAX_BLOCK_BYTES:
            raise self.coarsest.error(
                f"one row takes decoding {format_bytes(self.least_bytes)}, and at most "
                f"{format_bytes(MAX_BLOCK_BYTES)} is supported. Check `row_axis`"
            )
        form_of = self.arrays.form_of
        if len(segments) == len(segment_counts):  # each array is one segment
            self.segments = self.edges
            self.grain = ints(grains)[form_of]
            return
        counts = ints(segment_counts)[form_of]
        numbers = spread(edges_of(segment_counts)[form_of], counts)
        self.segments = edges_of(ints(segments)[numbers])
        self.grain = ints(grains)[numbers]

    def _choose_parts(self) -> None:
        """Set what is read and held. Of variable-length values in a heap, that is only their references."""
        forms = self.arrays.forms
        self.in_heap = all(isinstance(array, VariableArray) for array in forms) and not self.ragged
        self.parts = FieldParts(self.arrays, list(map(self._part_of, forms)))
        self._choose_held_form()

    def _part_of(self, array: Array) -> FieldPart:
        if self.in_heap and isinstance(array, VariableArray):
            return FieldPart(array.references, self.axes)
        if self.sparse:
            return FieldPart(SparseRows(array, *self.axes), (0,))
        if isinstance(array, FlattenedArray) and array.storage is None:
            return FieldPart(array.outer, (0, 1))
        return FieldPart(array, self.axes)

    def _choose_held_form(self) -> None:
        stored = self.parts[0].array.stored
        alike = not stored.hasobject and all(part.array.stored == stored for part in self.parts.forms)
        self.held_dtype = stored if alike else self.read_dtype
        self.held_shape = self.row_shape
        if self.ragged or self.sparse:
            self.held_dtype = np.dtype(object)
            self.held_shape = ()

        self.held_row_bytes = self._counted_row_bytes
        self.held_bytes = self.nbytes
        if not self.held_dtype.hasobject:
            self.held_row_bytes = math.prod(self.held_shape) * self.held_dtype.itemsize
            self.held_bytes = len(self) * self.held_row_bytes


def _uneven_segments(chunk_edges: Ints) -> tuple[list[int], list[int]]:
    """The rows and the grain of each run of chunks that have one length."""
    edges = distinct(chunk_edges)
    if len(edges) == 1:
        return [0], [1]
    lengths = np.diff(edges)
    firsts = run_starts(lengths)
    return np.diff(edges[firsts], append=edges[-1]).tolist(), lengths[firsts].tolist()


def distinct_fields(fields: Iterable[Field]) -> list[Field]:
    """One of each set of fields that have the same values."""
    return list({field.key: field for field in fields}.values())
