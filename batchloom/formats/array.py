"""`Array`, the description of one stored array: its shape and type, and how to get at its values."""

import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from batchloom.errors import DamagedRows, DataError
from batchloom.formats.chunks import ChunkCount, ChunkIndex, ChunkStorage, KeyedChunks, in_one_piece
from batchloom.formats.dtypes import leaves, native
from batchloom.formats.texts import Texts
from batchloom.sizes import GIB, format_bytes
from batchloom.storage.disk_cache import DiskCache
from batchloom.storage.files import File, Unreadable
from batchloom.storage.store import Store

Name = str | int | float  # the name of a category, for which pandas allows numbers too

Box = tuple[slice, ...]  # one slice for each axis, with its start and stop given and in range, and no step

# Bounds on what a header may claim, far above real data.
MAX_ARRAY_BYTES = 2**56
MAX_BLOCK_BYTES = 256 * GIB
MAX_AXES = 30  # NumPy 1 allows 32, and batches of windows add two


class TimeAxis(NamedTuple):
    """The units of a time in the CF conventions, such as `hours since 1900-01-01`."""

    unit: int  # in nanoseconds
    epoch: int  # in nanoseconds from 1970, which may not fit int64


@dataclass(frozen=True)
class Packing:
    """How the CF conventions pack values: each is `stored * scale + offset`, unless `stored` is among `missing`."""

    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[int | float, ...] = ()
    unsigned: bool = False  # whether the stored signed integers are to be read as unsigned
    time: TimeAxis | None = None
    stated: bool = True  # False if it only stands for netCDF's default fill value


@dataclass(frozen=True)
class Meaning:
    """What the numbers of one array stand for. It applies to each element alike, so views share their array's."""

    packing: Packing | None = None  # to be undone after reading
    names: tuple[tuple[int, Name], ...] | None = None  # of categories: each code with its name, in order of code
    fill_values: tuple[int | float, ...] = ()  # stored values that mark gaps, and reach the batch as they are
    time_unit: str = ""  # the type that a datetime64 or timedelta64 was stored as


def values_in(values: np.ndarray, box: Box) -> np.ndarray:
    """`values[box]`, but an array even where there are no axes."""
    return values[box] if box else values


class BorrowedRows(NamedTuple):
    """An array's `length` rows from `first` are those from `source_first` of the array with the identity `source`."""

    first: int
    length: int
    source_first: int
    source_file: File
    source_location: Hashable

    @property
    def source(self) -> Hashable:
        return self.source_file.identity, self.source_location  # not stored, as it differs from node to node


class Place(NamedTuple):
    """All that differs between stored arrays of one form."""

    file: File
    name: str
    address: int | None
    offset: int = 0  # of an array in one piece,
    size: int = 0  # and its stored size
    chunks: ChunkIndex | None = None  # of any other


class Array:
    """Describes a stored array. It reads nothing by itself: `reading.engine.read` gives its values.

    An array holds no open file, so that it pickles and survives a fork. Many threads use it at once.

    A subclass calls this constructor, sets `method`, and offers its values in one of three ways:

    - It sets `storage`, which says where the bytes lie and how they are encoded, and the kernel reads them. This is
      the fast way. `ContiguousArray` does it for plain bytes, and `ChunkedArray` for compressed chunks.
    - It implements `read_with_library`, for an encoding that the kernel does not know.
    - It derives from `ComposedArray`, if its values are put together from other arrays.

    The constructor raises `Unreadable` for a shape or type that no sound file has. A subclass does the same for
    whatever else it takes from the file, such as an offset past the end.

    Args:
        file: The file that holds the bytes.
        name: The array's path in its container. Errors show it.
        shape: The length of each axis, as Python integers.
        stored: The type of an element in the file, with its byte order. If that is itself an array, its axes are added
            to `shape` and `chunks`.
        chunks: The shape of the least that can be read at a time, with no length under 1. The order of a shuffle
            depends on it, so it must never change for a given file: saved runs would not resume.

    Attributes:
        dtype: The type of the values that a read gives: `stored` in this machine's byte order.
        method: How the array is read and why, in the words that `inspect` shows.
        compression: The names of its codecs, such as "shuffle+zstd".
        encoded: Whether reading takes more than copying bytes. The cache then tries to decode each chunk only once.
        storage: Where the bytes lie. None if only a library knows how to read them.
        meaning: What the file says that the stored numbers stand for.
        address: Where its description lies in the file, in a format whose links give an array several names.
        has_scales: Whether it has HDF5's dimension scales, as netCDF's variables do, or is one.
        borrowed_rows: The rows that are those of other arrays, as in a virtual array.
        row_names: What errors call each row, if the file names them.
        truncation: Why rows after the last are lost, if they are. Only `max_damaged` lets a run start then.
        pixel_cache: Where `cache_decoded` keeps the pixels of any images in it.
    """

    method: str
    compression = ""
    encoded = True
    storage: ChunkStorage | None = None
    meaning = Meaning()
    address: Hashable = None
    has_scales = False
    borrowed_rows: tuple[BorrowedRows, ...] = ()
    row_names: Texts | None = None
    truncation = ""
    pixel_cache: DiskCache | None = None

    def __init__(
        self, file: File, name: str, shape: tuple[int, ...], stored: np.dtype, chunks: tuple[int, ...]
    ) -> None:
        self.file = file
        self.name = name
        self.shape = shape + stored.shape
        self.chunks = chunks + stored.shape
        self.stored = stored.base
        self.dtype = native(self.stored)
        self._check_plausible()
        self._stored_text = _text_of(self.stored)

    def _check_plausible(self) -> None:
        if len(self.shape) > MAX_AXES:
            raise Unreadable(f"it has {len(self.shape)} axes, and at most {MAX_AXES} are supported")
        if not self.stored.itemsize:
            raise Unreadable(f"its type {self.stored} takes no bytes: the file is damaged")

        nonzero_lengths = filter(None, self.shape)  # an empty axis must not hide a huge one
        claimed_bytes = math.prod(nonzero_lengths) * self.stored.itemsize
        if min(self.shape, default=0) < 0 or claimed_bytes > MAX_ARRAY_BYTES:
            raise Unreadable(f"its header claims the shape {self.shape}: the file is damaged")

        chunk_bytes = math.prod(self.chunks) * self.stored.itemsize
        if chunk_bytes > MAX_BLOCK_BYTES:
            raise Unreadable(
                f"it is compressed in one piece of {format_bytes(chunk_bytes)}, and at most "
                f"{format_bytes(MAX_BLOCK_BYTES)} is supported. Store it in smaller pieces"
            )

    @property
    def nbytes(self) -> int:
        """The size of all values once they are decoded."""
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def whole(self) -> Box:
        """The box that covers the array."""
        return tuple(slice(0, length) for length in self.shape)

    @property
    def key(self) -> Hashable:
        """Equal for descriptions of the same values, so that fields which share an array share its cache."""
        return self.file.path, self.location

    @property
    def identity(self) -> Hashable:
        """Equal for a stored array and its views, whatever names and links lead to it."""
        return self.file.identity, self.location

    @property
    def location(self) -> Hashable:
        """What tells a stored array from the others in the file that holds it."""
        if self.storage is not None and self.storage.index is None:  # not its name: an NPY file answers to any
            return self.storage.offset, self.shape
        return self.name if self.address is None else self.address

    def run_of(self, box: Box) -> int | None:
        """The offset of a box in the file, if the box is one run of plain bytes in C order. Otherwise None."""
        storage = self.storage
        if storage is None or storage.index is not None or storage.filters:
            return None

        offset = storage.offset + storage.start
        run_bytes = self.stored.itemsize
        for axis, side in reversed(list(enumerate(box))):
            length = side.stop - side.start
            stride = storage.strides[axis] * storage.step_along(axis)
            if length > 1 and stride != run_bytes:
                return None
            run_bytes *= length
            offset += storage.origin[axis] * storage.strides[axis] + side.start * stride
        return offset

    # For an `ArrayTable`

    @property
    def form(self) -> Hashable:
        """Equal for arrays that differ only in their `place`, so that they can share a description. None if unsure."""
        return None

    @property
    def place(self) -> Place:
        """Only for an array that has a `form`."""
        storage = self.storage
        assert storage is not None and not isinstance(storage.index, KeyedChunks)
        address = self.address if isinstance(self.address, int) else None
        return Place(self.file, self.name, address, storage.offset, storage.size, storage.index)

    def at(self, place: Place) -> Self:
        """The array of the same `form` that has this place."""
        array = object.__new__(type(self))
        array.__dict__.update(self.__dict__)
        array.file = place.file
        array.name = place.name
        array.address = place.address
        if self.storage is not None:
            array.storage = self.storage.at(place.offset, place.chunks)
        return array

    def _form_with(self, *own: Hashable) -> Hashable:
        """A form, from what all arrays have and what a subclass adds."""
        kind: object = type(self)
        return kind, self.shape, self.chunks, self._stored_text, self.meaning, self.has_scales, own

    # For formats to override

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        """Fill `out` with the values in `box`. It has the box's shape, but may be strided or of a wider type.

        It must be safe from any thread, and read through `store`. It raises `self.damage(...)` for bytes that do not
        decode, and reports its work for `stats()` with `store.count(bytes_decoded=...)`.
        """
        raise NotImplementedError

    def verify(self, store: Store) -> None:
        """Raise `DataError` if a checksum that ordinary reads skip does not match."""

    def count_chunks(self, store: Store, most: int | None = None) -> ChunkCount | None:
        """In a format whose chunks may be absent without a trace, look at all of their files, or at `most` of them."""
        return None

    # For views to override

    @property
    def base(self) -> "Array":
        """The stored array that this is a view of, or itself."""
        return self

    def base_box(self, box: Box) -> Box:
        """The box of `base` that holds this box."""
        return box

    def pick(self, base_values: np.ndarray, box: Box) -> np.ndarray:
        """The values in `box`, from those in `base_box(box)`."""
        return base_values

    # Errors

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turn an `Unreadable` or `OSError` inside the block into a `DataError` that names this array."""
        try:
            yield
        except (Unreadable, OSError) as error:
            raise self.error(error) from error

    def error(self, cause: object, rows: range | None = None) -> DataError:
        """An error to raise, which names this array and its file."""
        return field_error(self.file.path, self.name, cause, rows)

    def damage(self, cause: object, rows: range) -> DataError:
        """An error to raise for rows whose bytes are wrong. `max_damaged` lets a run go on past these."""
        where = f"the data from row {rows[0]} to row {rows[-1]}"
        problem = f"{where} is damaged ({cause}). Restore the file from a good copy"
        return field_error(self.file.path, self.name, problem, rows, DamagedRows)


def _text_of(stored: np.dtype) -> str:
    """Types that differ only in h5py's metadata, such as the names of an enum, would compare equal."""
    return f"{stored if stored.names else stored.str} {[leaf.metadata for leaf in leaves(stored)]}"


def field_error(
    path: str, name: str, cause: object, rows: range | None = None, kind: type[DataError] = DataError
) -> DataError:
    """An error to raise, of the form "<path>: field '<name>': <cause>.". With an empty name it is about the file."""
    where = f"{path}: field {name!r}" if name else path
    message = f"{where}: {str(cause).rstrip('.')}."
    return kind(message, file=str(path), field=name or None, rows=rows)


class ContiguousArray(Array):
    """An uncompressed array whose elements lie one after another. It needs no subclass and no code to read it.

    It raises `Unreadable` if the array would reach past the end of the file.

    Args:
        file: The file that holds the bytes.
        name: The array's path in its container.
        shape: The length of each axis, as Python integers.
        stored: The type of an element, with the file's byte order, such as `np.dtype(">i4")`.
        offset: Where the first element lies, in bytes from the start of the file. It need not be aligned.
        fortran: Whether the first axis varies fastest, and not the last.
    """

    method = "mapped: stored uncompressed in one run"
    encoded = False

    def __init__(
        self,
        file: File,
        name: str,
        shape: tuple[int, ...],
        stored: np.dtype,
        offset: int,
        fortran: bool = False,
    ) -> None:
        full_shape = shape + stored.shape
        super().__init__(file, name, full_shape, stored.base, chunks=(1,) * len(full_shape))
        self.fortran = fortran
        self.storage = in_one_piece(self.shape, self.stored.itemsize, offset, fortran)
        if offset + self.nbytes > file.size:
            raise Unreadable(
                f"the shape {self.shape} needs {offset + self.nbytes} bytes but the file has {file.size}: "
                "it is truncated. Copy or write it again"
            )

    @property
    def offset(self) -> int:
        return self.place.offset

    @property
    def form(self) -> Hashable:
        return self._form_with(self.fortran) if type(self) is ContiguousArray else None  # a subclass may know more
