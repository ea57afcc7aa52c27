"""A field: stored arrays laid end to end and seen as one run of rows."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from batchloom.ranges import Ints, edges_of, grouped, ints, range_of
from batchloom.sizes import KIB, LARGE_SAMPLE, format_bytes
from batchloom.storage import dtypes
from batchloom.storage.array import MAX_BLOCK_BYTES, Array, Box
from batchloom.storage.contiguous import ContiguousArray
from batchloom.storage.files import Bytes, OpenFiles, Unreadable, maps_allowed

MAX_ROWS = 2**48
MAX_TRAJECTORIES = 2**26  # each takes a few numbers in memory
_READ_NOT_MAPPED_BYTES = 32 * KIB  # from here on, a read for each sample costs less than mapping its pages
_OBJECT_BYTES = 112  # what Python and NumPy spend on each variable-length value


def window_rows(starts: Ints, length: int, valid: Ints | None = None) -> Ints:
    """The rows of each window. Past its `valid` rows, a window repeats the last of them."""
    steps = np.arange(length)
    return starts[:, None] + (steps if valid is None else np.minimum(steps, valid[:, None] - 1))


def gather(store: np.ndarray, starts: Ints, length: int | None = None, valid: Ints | None = None) -> np.ndarray:
    """A copy of the rows at `starts`, or of the windows of `length` rows from there."""
    if length is not None:
        if valid is None and not store.dtype.hasobject:
            shape = (len(store) - length + 1, length, *store.shape[1:])
            return np.lib.stride_tricks.as_strided(store, shape, store.strides[:1] + store.strides)[starts]
        starts = window_rows(starts, length, valid)
    # `take` is the fastest, but first copies all of a strided or unaligned array.
    return store.take(starts, 0) if store.flags.c_contiguous and store.flags.aligned else store[starts]


class Column:
    """`axes` are the axes of each array that number its rows: none, one, or trajectory and step.

    Rows that differ in shape between arrays are held as objects, if `ragged` allows them. With
    `always_ragged` they are held so even where they agree.
    """

    def __init__(
        self, arrays: Sequence[Array], axes: tuple[int, ...] = (0,), ragged: bool = False, always_ragged: bool = False
    ) -> None:
        self.axes = axes
        for array in arrays:
            if any(axis >= len(array.shape) for axis in axes):
                raise array.error(
                    f"its shape {array.shape} has no axis {max(axes)} to take rows from. "
                    "Leave it out of `fields`, or change `row_axis`"
                )
        self.counts = ints([math.prod(array.shape[axis] for axis in axes) for array in arrays])
        if self.counts.sum(dtype=float) > MAX_ROWS:
            raise arrays[int(self.counts.argmax())].error(f"it claims more than the {MAX_ROWS} rows supported")
        if len(axes) == 2 and (count := sum(array.shape[axes[0]] for array in arrays)) > MAX_TRAJECTORIES:
            raise arrays[0].error(f"it claims {count} trajectories, and at most {MAX_TRAJECTORIES} are supported")
        # An array with no rows has no say in shape or type.
        self.arrays = [array for array, count in zip(arrays, self.counts, strict=True) if count] or [arrays[0]]
        self.edges = edges_of(self.counts[self.counts > 0] if self.counts.any() else [0])
        self.rows = int(self.edges[-1])
        self.value_dtype = self._common_dtype()
        shapes = {self._row_shape(array): array for array in reversed(self.arrays)}
        self.row_shape = self._row_shape(self.arrays[0])
        self.ragged = len(shapes) > 1 or (always_ragged and bool(self.row_shape) and self.value_dtype.kind in "biufc")
        if self.ragged:
            self._check_ragged(shapes, ragged)
        self.dtype = np.dtype(object) if self.ragged else self.value_dtype
        self.cell_shape = () if self.ragged else self.row_shape
        self.row_bytes = max(map(math.prod, shapes)) * self._value_bytes() + self.ragged * _OBJECT_BYTES
        self.nbytes = self.rows * self.row_bytes
        if self.ragged:
            self.nbytes = sum(array.nbytes for array in self.arrays) + self.rows * _OBJECT_BYTES
        self.encoded = any(array.encoded for array in self.arrays)
        self.mappable = not self.ragged and all(array.mappable for array in self.arrays)
        self._verbatim = self._verbatim_arrays()
        self._measure_chunks()

    def __len__(self) -> int:
        return self.rows

    def empty(self, count: int, length: int | None = None) -> np.ndarray:
        """Room for `count` rows, or windows of `length` rows."""
        shape = (count,) if length is None else (count, length)
        return np.empty((*shape, *self.cell_shape), self.dtype)

    def read(self, start: int, stop: int, files: OpenFiles, out: np.ndarray | None = None) -> np.ndarray:
        """Rows `start` to `stop`, in `out` if given. Safe from any thread."""
        out = self.empty(stop - start) if out is None else out
        part, at = int(self.edges.searchsorted(start, "right")) - 1, start
        while at < stop:
            first, end = int(self.edges[part]), min(stop, int(self.edges[part + 1]))
            self._read_part(self.arrays[part], at - first, end - first, files, out[at - start : end - start])
            part, at = part + 1, end
        return out

    def fetch(self, starts: Ints, length: int | None, valid: Ints | None, files: OpenFiles) -> np.ndarray:
        """As `gather`, straight from the files, decoding only the chunks that hold these rows."""
        if self._verbatim and valid is None and (length or 1) * self.row_bytes >= _READ_NOT_MAPPED_BYTES:
            out = self.empty(len(starts), length)
            self.read_runs(starts, files, list(out.reshape(len(out), math.prod(out.shape[1:])).view(np.uint8)))
            return out
        mapped = self.mappable and maps_allowed()
        if mapped and len(self.arrays) == 1:
            return self._from_map(self.arrays[0], starts, length, valid, files)
        if mapped and length is None and self.axes == (0,):
            return self._rows_from_maps(starts, files)
        out = self.empty(len(starts), length)
        parts = range_of(self.edges, starts)
        firsts = self.edges[parts]
        stops = starts + (valid if valid is not None else length or 1)
        for chosen in grouped(parts if mapped else starts - (starts - firsts) % self._chunk_rows[parts]):
            one, some = chosen[0], None if valid is None else valid[chosen]
            if mapped:
                array = self.arrays[parts[one]]
                out[chosen] = self._from_map(array, starts[chosen] - firsts[one], length, some, files)
            elif len(chosen) == 1 and some is None:
                self.read(int(starts[one]), int(stops[one]), files, out[one] if length else out[one : one + 1])
            else:
                start = int(starts[chosen].min())
                rows = self.read(start, int(stops[chosen].max()), files)
                out[chosen] = gather(rows, starts[chosen] - start, length, some)
        return out

    def reads_as_runs(self, starts: Ints, stops: Ints) -> bool:
        """Whether each of these ranges of rows is one run of bytes in one file."""
        return bool(self._verbatim) and bool((stops <= self.edges[range_of(self.edges, starts) + 1]).all())

    def read_runs(self, starts: Ints, files: OpenFiles, targets: Sequence[Bytes]) -> None:
        """Fill each target with the bytes from its row on. Only where `reads_as_runs`."""
        parts = range_of(self.edges, starts)
        for chosen in grouped(parts):
            part = parts[chosen[0]]
            self._verbatim[part].read_runs(starts[chosen] - self.edges[part], files, [targets[at] for at in chosen])

    def _rows_from_maps(self, starts: Ints, files: OpenFiles) -> np.ndarray:
        """The common case, kept lean: with many files, each gives only a row or two of a batch."""
        order = starts.argsort()
        ordered = starts[order]
        bounds = ordered.searchsorted(self.edges)
        parts = (bounds[1:] > bounds[:-1]).nonzero()[0].tolist()
        if len(parts) == 1:
            return self._from_map(self.arrays[parts[0]], starts - self.edges[parts[0]], None, None, files)
        out = self.empty(len(starts))
        for part in parts:
            view, first, end = self.arrays[part].view(files), bounds[part], bounds[part + 1]
            if end - first == 1:
                out[order[first]] = view[ordered[first] - self.edges[part]]
            else:
                out[order[first:end]] = gather(view, ordered[first:end] - self.edges[part])
        files.count(bytes_read=out.nbytes)
        return out

    def _from_map(
        self, array: Array, starts: Ints, length: int | None, valid: Ints | None, files: OpenFiles
    ) -> np.ndarray:
        view = array.view(files)
        if self.axes != (0,):
            view = np.moveaxis(view, self.axes, range(len(self.axes))) if self.axes else view[None]
        if len(self.axes) < 2:
            values = gather(view, starts, length, valid)
        else:
            values = view[np.divmod(starts if length is None else window_rows(starts, length, valid), view.shape[1])]
        files.count(bytes_read=values.nbytes)
        return values.astype(self.dtype, order="C", copy=False)

    def _read_part(self, array: Array, start: int, stop: int, files: OpenFiles, out: np.ndarray) -> None:
        shape = self._row_shape(array)
        rows = np.empty((stop - start, *shape), self.value_dtype) if self.ragged else out
        if self.axes == (0,):
            array.read((slice(start, stop), *array.whole[1:]), files, rows)
        else:
            at = 0
            for sides in self._boxes(array, start, stop):
                box = list(array.whole)
                for axis, side in zip(self.axes, sides, strict=True):
                    box[axis] = side
                lengths = [side.stop - side.start for side in sides]
                target = rows[at : (at := at + math.prod(lengths))].reshape((*lengths, *shape))
                array.read(tuple(box), files, np.moveaxis(target, range(len(sides)), self.axes))
        if self.ragged:
            for row in range(len(rows)):
                out[row] = rows[row]
        elif self._element is not None and dtypes.element_of(array.dtype) != self._element:
            for at_row, value in np.ndenumerate(out):
                out[at_row] = value.astype(self._element, copy=False)

    def _boxes(self, array: Array, start: int, stop: int) -> Iterator[Box]:
        """Rows as slices of `axes`: the end of one trajectory, whole ones, the start of another."""
        if len(self.axes) < 2:
            yield (slice(start, stop),) * len(self.axes)
            return
        steps = array.shape[self.axes[1]]
        while start < stop:
            trajectory, step = divmod(start, steps)
            whole = 0 if step else (stop - start) // steps
            count = min(steps - step, stop - start)
            yield slice(trajectory, trajectory + max(1, whole)), slice(step, step + count)
            start += max(1, whole) * count

    def _verbatim_arrays(self) -> list[ContiguousArray]:
        """All the arrays if each row is one run of bytes in its file, just as a batch holds it; else none."""
        plain = [a for a in self.arrays if isinstance(a, ContiguousArray) and not a.fortran and a.stored == self.dtype]
        return plain if self.axes == (0,) and len(plain) == len(self.arrays) else []

    def _row_shape(self, array: Array) -> tuple[int, ...]:
        return tuple(length for axis, length in enumerate(array.shape) if axis not in self.axes)

    def _common_dtype(self) -> np.dtype:
        first = self.arrays[0]
        shared, seen = first.dtype, set()
        for array in self.arrays:
            if (key := (array.dtype, str(array.dtype.metadata))) in seen:
                continue
            seen.add(key)
            try:
                dtypes.check_deliverable(array.dtype)
            except Unreadable as error:
                raise array.error(error) from None
            if (promoted := dtypes.common(shared, array.dtype)) is None:
                raise array.error(
                    f"it has type {array.dtype} but {first.file.path} has {first.dtype}, and no type holds "
                    "both without loss. Store them alike"
                )
            shared = promoted
        self._element = dtypes.element_of(shared)
        return shared

    def _check_ragged(self, shapes: dict[tuple[int, ...], Array], allowed: bool) -> None:
        first = self.arrays[0]
        for shape, array in shapes.items():
            paddable = len(shape) == len(self.row_shape) and self.value_dtype.kind in "biufc"
            if shape != self.row_shape and not (allowed and paddable):
                remedy = "Set `ragged` to 'pad' or 'list'" if paddable else "Read them as separate sources"
                raise array.error(
                    f"its rows have the shape {shape}, but those of {first.name!r} in {first.file.path} "
                    f"have {self.row_shape}. {remedy}"
                )

    def _value_bytes(self) -> int:
        """For variable-length values, an estimate from a few of them."""
        if not self.value_dtype.hasobject or not self.rows:
            return self.value_dtype.itemsize
        probed, fractions = [], np.linspace(0, 1, 32, endpoint=False)
        with OpenFiles() as files:
            for row in np.unique((fractions * self.rows).astype(np.int64)).tolist():
                part = int(range_of(self.edges, row))
                array = self.arrays[part]
                # Only the first few values of a row, whose claimed size nothing has checked yet.
                box = [slice(0, min(1, length)) for length in array.shape]
                box[-1:] = [slice(0, min(64, length)) for length in array.shape[-1:]]
                row -= int(self.edges[part])
                for axis, side in zip(self.axes, next(self._boxes(array, row, row + 1)), strict=True):
                    box[axis] = side
                probed.append(array.read(tuple(box), files).ravel())
        content = sum(map(dtypes.content_bytes, probed)) // max(1, sum(map(len, probed)))
        return self.value_dtype.itemsize + _OBJECT_BYTES + content

    def _measure_chunks(self) -> None:
        """Set `segments` and `grain`: in segment i, each `grain[i]` rows decode together."""
        segments, grains, chunk_rows = [], [], []
        self.least_bytes, self.coarsest = 0, self.arrays[0]  # the most that one row forces us to decode
        for array in self.arrays:
            lengths = [array.shape[axis] for axis in self.axes]
            sides = [max(1, min(array.chunks[axis], array.shape[axis])) for axis in self.axes]
            rows, grain = [math.prod(lengths)], sides[-1] if sides else 1
            chunk_rows.append(grain)
            if len(sides) == 2 and sides[0] > 1:
                grain = sides[0] * lengths[1]
            elif len(sides) == 2 and lengths[1] % grain:
                rows = [lengths[1]] * lengths[0]  # chunks start afresh with each trajectory
            segments += rows
            grains += [max(1, grain)] * len(rows)
            least = max(math.prod(sides) * self.row_bytes, math.prod(array.chunks) * array.stored.itemsize)
            if least > self.least_bytes:
                self.least_bytes, self.coarsest = least, array
        if self.least_bytes > MAX_BLOCK_BYTES:
            raise self.coarsest.error(
                f"one row takes decoding {format_bytes(self.least_bytes)}, and at most "
                f"{format_bytes(MAX_BLOCK_BYTES)} is supported. Check `row_axis`"
            )
        self.segments, self.grain, self._chunk_rows = edges_of(segments), ints(grains), ints(chunk_rows)

    def singly(self, span: int = 1) -> bool:
        """Whether a sample of `span` rows can be read without decoding much of its neighbours."""
        spare = (int(self.grain.max()) - 1) * self.row_bytes
        return spare == 0 or 4 * spare <= span * self.row_bytes >= LARGE_SAMPLE
