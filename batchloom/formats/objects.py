"""Other libraries' arrays, which are read by slicing them: a source's `arrays`."""

import contextlib
import mmap
import os
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import h5py
import numpy as np

from batchloom.errors import DataError
from batchloom.formats.array import Array, BorrowedRows, Box
from batchloom.formats.container import Container, Folder
from batchloom.formats.dtypes import assign_by_name, element_of
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.npz import groups_of
from batchloom.storage.files import File, Unreadable
from batchloom.storage.store import Store

_THREAD_SAFE = ("dask", "h5py", "numpy", "tensorstore", "xarray", "zarr")
_PROBED_VALUES = 16

_lock = threading.Lock()  # one for all other objects, as several may share a file or a library's state
_MEMORY = Folder("memory", size=0, mtime_ns=0, inode=0)


class Given:
    """A user's array. It is pickled as `portable` has it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Given, (portable(self.value),)


class _PickledAsCall:
    """It is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def portable(value: Any) -> Any:
    """What to pickle for an array that cannot be pickled itself, or only as a copy of its file."""
    if isinstance(value, h5py.Dataset | h5py.Group) and _is_in_plain_file(value):
        return _PickledAsCall(_in_hdf5, value.file.filename, value.name)
    if _library_of(value) == "blosc2" and hasattr(value, "to_cframe"):
        blosc2 = sys.modules["blosc2"]
        path = _blosc2_file(value)
        return _PickledAsCall(blosc2.open, path, "r") if path else _PickledAsCall(blosc2.from_cframe, value.to_cframe())
    if isinstance(value, np.ndarray) and (mapped := _mapped_from(value)):
        return _PickledAsCall(_in_map, *mapped, value.shape, value.dtype, value.strides)
    return value


def _library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_in_plain_file(value: Any) -> bool:
    return bool(value) and value.file.driver == "sec2" and value.file.mode == "r" and value.name is not None


def _blosc2_file(value: Any) -> str | None:
    """Other kinds of file may hold several arrays."""
    path = str(getattr(value, "urlpath", None))
    return path if path.endswith(".b2nd") else None


def _zarr_location(value: Any) -> str | None:
    """The same for each opening of an array in a folder, in a zip or behind a URL."""
    if _library_of(value) != "zarr" or _library_of(getattr(value, "store", None)) != "zarr":
        return None
    root = getattr(value.store, "root", None) or getattr(value.store, "path", None)
    return os.path.realpath(os.path.join(root, value.path)) if root else None


def _unwrapped(value: Any) -> Any:
    """The NumPy array inside an object that only wraps one, or else the object."""
    library = _library_of(value)
    if library == "torch" and hasattr(value, "numpy"):
        with contextlib.suppress(TypeError):  # that is reported if it is among the fields
            return value.numpy(force=True)
    if library == "pandas" and isinstance(getattr(value, "dtype", None), np.dtype):
        return value.to_numpy()
    held = getattr(getattr(value, "variable", value), "_data", None) if library == "xarray" else None
    return held if isinstance(held, np.ndarray) else value  # xarray has no public way to tell without loading


def _in_hdf5(path: str, name: str) -> Any:
    return h5py.File(path, "r")[name]


def _mapped_from(values: np.ndarray) -> tuple[str, int] | None:
    """The file and the offset of the first value, for any view of a `numpy.memmap` that shows its file as it is."""
    whole: Any = values
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)) or whole.mode == "c":
        return None
    offset = whole.offset + values.ctypes.data - whole.ctypes.data
    return (str(whole.filename), offset) if whole.filename and os.path.exists(whole.filename) else None


def _in_map(path: str, offset: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


def _sliced(value: Any, box: Box) -> np.ndarray:
    with contextlib.nullcontext() if _library_of(value) in _THREAD_SAFE else _lock:
        part = value[box[0] if len(box) == 1 else box]
        if np.ma.is_masked(part):  # as netCDF4 gives them
            if part.dtype.kind != "f":
                raise ValueError("it has masked values, and only floats can hold those")
            part = part.filled(np.nan)
        return np.asarray(part.toarray() if hasattr(part, "toarray") else part)


def _chunks_of(value: Any) -> tuple[int, ...] | None:
    chunks = getattr(value, "chunks", None)
    if chunks is None and _library_of(value) == "xarray":  # without dask, it only remembers those of its file
        stored = value.encoding.get("preferred_chunks")
        chunks = stored and [stored.get(name, 1) for name in value.dims]
    if not isinstance(chunks, tuple | list) or len(chunks) != len(value.shape):
        return None
    return tuple(int(np.max(side, initial=1)) for side in chunks)  # dask lists every chunk's length


def _type_of(probed: np.ndarray) -> np.dtype:
    """An array of objects may hold texts, or arrays of their own lengths."""
    if probed.dtype.kind not in "OT" or probed.dtype.metadata:
        return probed.dtype
    first = probed.flat[0] if probed.size else ""
    if isinstance(first, np.ndarray) and first.ndim:
        return h5py.vlen_dtype(first.dtype)
    if isinstance(first, str):
        return h5py.string_dtype()
    raise Unreadable(f"it holds objects of type {type(first).__name__}. Give numbers, texts or NumPy arrays")


class ObjectArray(Array):
    """Anything with `shape`, `dtype` and slicing. A few values show its type, and give it a name where no file does.

    Attributes:
        coordinates: For the axes that have them, xarray's labels. They hint at the rows that two slices share.
    """

    def __init__(self, name: str, value: Any, path: str | None = None) -> None:
        self.coordinates: dict[int, np.ndarray] = {}
        if _library_of(value) == "xarray" and hasattr(value, "indexes"):
            labelled = [axis for axis, dimension in enumerate(value.dims) if dimension in value.indexes]
            self.coordinates = {axis: value[value.dims[axis]].to_numpy() for axis in labelled}
            value = value.variable  # its coordinates would be sliced too
        shape = tuple(map(int, value.shape))
        sides = [*[1] * (len(shape) - 1), _PROBED_VALUES]
        box = tuple(slice(size // 2, min(size, size // 2 + side)) for size, side in zip(shape, sides, strict=False))
        try:
            probed = _sliced(value, box)
        except Exception as error:
            raise Unreadable(f"slicing its {type(value).__name__} fails ({error!r}). Give another kind") from error
        if probed.shape != tuple(side.stop - side.start for side in box):
            raise Unreadable(f"its {type(value).__name__} is not sliced as NumPy's arrays are. Give another kind")

        # A checkpoint knows files by their names, and so notices sources that have changed places.
        checksum = zlib.crc32(repr([shape, probed.tolist()]).encode())
        file: File = Folder(f"<array {checksum:08x}>", size=0, mtime_ns=0, inode=0)
        with contextlib.suppress(DataError):  # the file may be gone already
            file = file if path is None else File.at(path)
        chunks = _chunks_of(value)
        super().__init__(file, name, shape, _type_of(probed), chunks or (1,) * len(shape))
        self.given = Given(value)
        self._id = id(value)  # kept, so that a copy has the same `key`
        self.encoded = chunks is not None
        self.method = f"sliced: a {type(value).__name__} of {_library_of(value)}"

    @property
    def location(self) -> Hashable:
        return (_zarr_location(self.given.value) or id(self.given.value)) if isinstance(self.file, Folder) else 0

    @property
    def key(self) -> Hashable:
        return self.file.path, self._id

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        try:
            values = _sliced(self.given.value, box)
        except Exception as error:
            raise self.error(f"slicing it fails ({error!r})") from error
        is_alike = values.shape == out.shape and (out.dtype.hasobject or np.can_cast(values.dtype, out.dtype))
        if not (is_alike and self._has_one_kind(values)):
            raise self.error("its values differ in type, or its shape has changed. Make them alike")
        assign_by_name(out, values)
        store.count(bytes_decoded=values.nbytes if self.encoded else 0)

    def _has_one_kind(self, values: np.ndarray) -> bool:
        if self.dtype.kind != "O":
            return True
        element = element_of(self.dtype)
        if element is None:
            return all(isinstance(value, str | bytes) for value in values.flat)
        return all(isinstance(value, np.ndarray) and value.dtype == element for value in values.flat)


class MemoryArray(ObjectArray):
    """A NumPy array, whose rows are gathered where they lie. It is known by where that is, in memory or in a file."""

    def __init__(self, name: str, values: np.ndarray) -> None:
        mapped = _mapped_from(values)
        super().__init__(name, values, mapped[0] if mapped else None)

    @property
    def values(self) -> np.ndarray:
        return self.given.value

    @property
    def _start(self) -> tuple[File, int]:
        mapped = None if isinstance(self.file, Folder) else _mapped_from(self.values)
        return (self.file, mapped[1]) if mapped else (_MEMORY, self.values.ctypes.data)

    @property
    def location(self) -> Hashable:
        place = self._start[1], self.shape  # as that of an array in an NPY file
        return place if self.values.flags.c_contiguous else (*place, self.values.strides)

    @property
    def borrowed_rows(self) -> tuple[BorrowedRows, ...]:  # type: ignore[override]
        """Slices of one array share rows where they reach the same addresses in the same stride."""
        stride = self.values.strides[0] if self.shape else 0
        if stride <= 0:
            return ()
        file, start = self._start
        first, phase = divmod(start, stride)
        return (BorrowedRows(0, self.shape[0], first, file, f"every {stride} bytes from {phase}"),)


class NamedArrays(str):
    """The `arrays` of a source. It stands where a file's path does, and as text it is their name in messages."""

    arrays: dict[str, Given]  # by path

    @classmethod
    def of(cls, name: str, arrays: Any) -> Self:
        named = cls(name)
        named.arrays = dict(_members(arrays, "")) if _is_group(arrays) else {}
        if not named.arrays:
            raise ValueError("`arrays` must map names to arrays, as in {'arrays': {'x': images, 'y': labels}}.")
        return named


def _is_group(value: Any) -> bool:
    """Such as a dict, an h5py or Zarr group, an xarray Dataset or a DataFrame."""
    return hasattr(value, "keys") and not hasattr(type(value), "dtype")


def _members(group: Any, prefix: str) -> Iterator[tuple[str, Given]]:
    names = list(group.keys())  # not all groups iterate over their names
    for text, count in Counter(map(str, names)).most_common(1):
        if count > 1:
            raise ValueError(f"`arrays` has {count} arrays that are named {prefix + text!r}. Rename them.")
    for name in names:
        value = _unwrapped(group[name])
        if _is_group(value):
            yield from _members(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", Given(value)


class ObjectContainer(Container):
    """A source's `arrays`. They come as slicing gives them: no convention and no `cache_decoded` applies."""

    format = "arrays"

    def __init__(self, arrays: NamedArrays) -> None:
        super().__init__(Folder(arrays, size=0, mtime_ns=0, inode=0))
        self._arrays = arrays.arrays
        self._groups = groups_of(self._arrays)

    def children(self, group: str) -> list[str]:
        return list(self._groups.get(group, ()))

    def kind(self, path: str) -> str | None:
        if path in self._arrays:
            return "array"
        return "group" if path in self._groups else None

    def _described(self, path: str) -> Array:
        return self._array(path)  # no decoded copy stands in, as nothing would show that it is outdated

    def _array(self, path: str) -> Array:
        value = self._arrays[path].value
        library = _library_of(value)
        if not (hasattr(value, "shape") and hasattr(value, "dtype")):
            raise Unreadable(f"it is a {type(value).__name__}, with no `shape` and `dtype`. Use `numpy.asarray` on it")
        if isinstance(value, h5py.Dataset) and _is_in_plain_file(value):
            # h5py would let only one thread read at a time. But a file cannot always be opened twice.
            with contextlib.suppress(DataError, Unreadable), HDF5Container(File.at(value.file.filename)) as container:
                return container.array(value.name.lstrip("/"))
        if library == "tifffile":
            raise Unreadable("tifffile's own objects cannot be sliced. Give `zarr.open(series.aszarr(), mode='r')`")
        if library == "torch":
            raise Unreadable(f"NumPy cannot hold this tensor of {value.dtype}. Make it dense, or use `float()` on it")
        if isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
            return MemoryArray(path, np.asarray(value))
        return ObjectArray(path, value, _blosc2_file(value) if library == "blosc2" else None)
