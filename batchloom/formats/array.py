"""The description of a stored array."""

import contextlib
import math
from collections.abc import Hashable, Iterator

import numpy as np

from batchloom.errors import DamagedRows, DataError
from batchloom.formats.dtypes import native
from batchloom.formats.meaning import Meaning
from batchloom.formats.storage import ChunkStorage
from batchloom.io.files import File, Unreadable
from batchloom.io.store import Store
from batchloom.sizes import GIB, format_bytes

Box = tuple[slice, ...]  # one slice for each axis, with start and stop given and in range

# Bounds on what a header may claim, far above real data.
MAX_ARRAY_BYTES = 2**56
MAX_BLOCK_BYTES = 256 * GIB
MAX_AXES = 30  # NumPy 1 allows 32, and batches of windows add two


def within(values: np.ndarray, box: Box) -> np.ndarray:
    """The values in a box, as an array even if it has no axes."""
    return values[box] if box else values


class Array:
    """It holds no open file, so it pickles and survives a fork. `reading.engine.read` gives its values."""

    method: str  # how it is read and why, in words for people
    encoded = True  # whether reading takes more than copying bytes
    storage: ChunkStorage | None = None  # None where only a library knows how to read it
    meaning = Meaning()  # what the file says that the stored numbers stand for

    def __init__(
        self, file: File, name: str, shape: tuple[int, ...], stored: np.dtype, chunks: tuple[int, ...]
    ) -> None:
        self.file, self.name = file, name
        self.shape = shape + stored.shape  # an element that is itself an array adds axes
        self.chunks = chunks + stored.shape  # the least that can be read at a time; orders depend on it
        self.stored = stored.base
        self.dtype = native(self.stored)
        if len(self.shape) > MAX_AXES:
            raise Unreadable(f"it has {len(self.shape)} axes, and at most {MAX_AXES} are supported")
        if not self.stored.itemsize:
            raise Unreadable(f"its type {self.stored} takes no bytes: the file is damaged")
        claimed = math.prod(filter(None, self.shape)) * self.stored.itemsize
        if min(self.shape, default=0) < 0 or claimed > MAX_ARRAY_BYTES:
            raise Unreadable(f"its header claims the shape {self.shape}: the file is damaged")
        if (size := math.prod(self.chunks) * self.stored.itemsize) > MAX_BLOCK_BYTES:
            raise Unreadable(
                f"it is compressed in one piece of {format_bytes(size)}, and at most "
                f"{format_bytes(MAX_BLOCK_BYTES)} is supported. Store it in smaller pieces"
            )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def whole(self) -> Box:
        return tuple(slice(0, length) for length in self.shape)

    @property
    def base(self) -> "Array":
        """The stored array that this is a part of, or itself."""
        return self

    @property
    def key(self) -> Hashable:
        """Equal for descriptions of the same values."""
        if self.storage is not None and self.storage.index is None:  # an NPY file answers to any name
            return self.file.path, self.storage.offset, self.shape
        return self.file.path, self.name

    def base_box(self, box: Box) -> Box:
        """The box of `base` that holds this box."""
        return box

    def pick(self, base_values: np.ndarray, box: Box) -> np.ndarray:
        """The values in `box`, from those in `base_box(box)`."""
        return base_values

    def run_of(self, box: Box) -> int | None:
        """The offset of a box in the file, if it is one run of plain bytes in C order."""
        storage = self.storage
        if storage is None or storage.index is not None or storage.filters:
            return None
        offset = storage.offset + storage.start
        run = self.stored.itemsize
        for axis, side in reversed(list(enumerate(box))):
            stride = storage.strides[axis] * storage.step_along(axis)
            if side.stop - side.start > 1 and stride != run:
                return None
            run *= side.stop - side.start
            offset += storage.origin[axis] * storage.strides[axis] + side.start * stride
        return offset

    @property
    def scratch_bytes(self) -> int:
        """What a read plan needs beside its output, if `read_with_library` can do with less. Otherwise 0."""
        return 0

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        """Fill `out`, which may be strided or of a wider type. Safe from any thread."""
        raise NotImplementedError

    def verify(self, store: Store) -> None:
        """Check any checksum that plain reads pass over."""

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this array in any failure to read."""
        try:
            yield
        except (Unreadable, OSError) as error:
            raise self.error(error) from error

    def error(self, cause: object, rows: range | None = None) -> DataError:
        return field_error(self.file.path, self.name, cause, rows)

    def damage(self, cause: object, rows: range) -> DataError:
        place = f"the data from row {rows[0]} to row {rows[-1]}"
        error = self.error(f"{place} is damaged ({cause}). Restore the file from a good copy", rows)
        return DamagedRows(*error.args, file=error.file, field=error.field, rows=rows)


def field_error(path: str, name: str, cause: object, rows: range | None = None) -> DataError:
    place = f"{path}: field {name!r}" if name else path
    return DataError(f"{place}: {str(cause).rstrip('.')}.", file=str(path), field=name or None, rows=rows)
