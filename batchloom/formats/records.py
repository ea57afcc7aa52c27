"""Descriptions of arrays as JSON and plain bytes, and back.

Only data is stored. Loading calls nothing that a record names: it makes empty objects of a few known kinds, and sets
their attributes.
"""

import contextlib
import dataclasses
import enum
import io
import json
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from batchloom.formats.array import Array
from batchloom.storage.files import File

_HEAD = struct.Struct("<QI")  # the number of pieces, and the CRC of all that follows
_PLAIN = frozenset({type(None), bool, int, float, str})
_PACKAGES = ("batchloom.formats.", "batchloom.reading.decoded", "batchloom.datasets.", "batchloom.kernel.tables")
_CONSTANTS = {"...": Ellipsis, "str": str, "bytes": bytes, "reference": h5py.Reference}  # h5py's types name the last


class Unrecordable(Exception):
    """A value is more than plain data."""


class StandIns(NamedTuple):
    """For files that stand in for a stored array, as a decoded copy does. The array is recorded in their place."""

    array_of: Callable[[File], Array | None] = lambda file: None
    file_for: Callable[[Array], File] = lambda array: array.file


NO_STAND_INS = StandIns()


def pieces_of(value: Any, files: Sequence[File] = (), stand_ins: StandIns = NO_STAND_INS) -> list[memoryview]:
    """A record in pieces. Each `File` and `Url` in the value must be among `files`, and is stored as its number."""
    writer = _Writer(files, stand_ins)
    text = json.dumps(writer.encoded(value), separators=(",", ":"))
    return [memoryview(text.encode()), *writer.pieces]


def write_pieces(stream: BinaryIO, pieces: Sequence[memoryview]) -> None:
    sizes = np.array([piece.nbytes for piece in pieces], "<u8").data
    stream.write(_HEAD.pack(len(pieces), _crc_of([sizes, *pieces])))
    stream.writelines([sizes, *pieces])


def read_pieces(stream: io.BufferedReader, most_bytes: int) -> list[bytearray]:
    """What `write_pieces` wrote. Raises `ValueError` if it is damaged."""
    count, crc = _HEAD.unpack(stream.read(_HEAD.size).ljust(_HEAD.size, b"\xff"))
    size_bytes = stream.read(min(8 * count, most_bytes))
    sizes = np.frombuffer(size_bytes, "<u8").tolist()
    if len(sizes) != count or not count or sum(sizes) > most_bytes:
        raise ValueError("the record is cut short")
    pieces = list(map(bytearray, sizes))
    if list(map(stream.readinto, pieces)) != sizes or _crc_of([size_bytes, *pieces]) != crc:
        raise ValueError("the record's checksum does not match")
    return pieces


def value_of(pieces: Sequence[bytearray], files: Sequence[File] = (), stand_ins: StandIns = NO_STAND_INS) -> Any:
    """The value that `pieces_of` was given. Its NumPy arrays are views of the pieces."""
    with contextlib.closing(_Reader(pieces[1:], files, stand_ins)) as reader:
        return json.loads(pieces[0], object_hook=reader.decoded)


def _crc_of(pieces: Sequence[Any]) -> int:
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return crc


def _is_recordable(kind: Any) -> bool:
    if kind is zipfile.ZipInfo:
        return True
    if not (isinstance(kind, type) and kind.__module__.startswith(_PACKAGES)):
        return False
    return issubclass(kind, Array | tuple | enum.IntEnum) or dataclasses.is_dataclass(kind)


class _Writer:
    """Lists and plain values stand for themselves. Anything else is `{kind: content}`."""

    def __init__(self, files: Sequence[File], stand_ins: StandIns) -> None:
        self._stand_ins = stand_ins
        self.pieces: list[memoryview] = []
        self._files = files
        self._file_numbers = {file.path: number for number, file in enumerate(files)}
        self._shared: dict[int, tuple[int, Any]] = {}  # by `id`: its number, and the object, to keep that id taken

    def encoded(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is list:
            return self._each(value)
        if kind is tuple:
            return {"tuple": self._each(value)}
        if kind is dict:
            return {"dict": [self._each(list(value)), self._each(list(value.values()))]}
        if id(value) in self._shared:
            return {"same": self._shared[id(value)][0]}
        stored = self._stand_ins.array_of(value) if isinstance(value, File) else None
        if stored is None and isinstance(value, File | str):
            return self._file(value)
        if kind in (slice, range):
            return {kind.__name__: self._each([value.start, value.stop, value.step])}

        content = self._object(value) if stored is None else {"stand-in": self.encoded(stored)}
        self._shared[id(value)] = len(self._shared), value
        return content

    def _each(self, values: Sequence[Any]) -> Any:
        return values if _PLAIN.issuperset(map(type, values)) else list(map(self.encoded, values))

    def _file(self, value: File | str) -> Any:
        number = self._file_numbers.get(value if isinstance(value, str) else value.path)
        if number is None or (isinstance(value, File) and value != self._files[number]):
            raise Unrecordable
        return {"file" if isinstance(value, File) else "path": number}

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if kind is bytes:
            self.pieces.append(memoryview(value))
            return {"bytes": len(self.pieces) - 1}
        if kind is np.ndarray or isinstance(value, np.generic):
            return {"array" if kind is np.ndarray else "scalar": self._array(np.asarray(value))}
        if isinstance(value, np.dtype):
            return {"dtype": self._dtype(value)}
        for name, constant in _CONSTANTS.items():
            if value is constant:
                return {"constant": name}
        if not _is_recordable(kind):
            raise Unrecordable

        name = f"{kind.__module__}:{kind.__name__}"
        if isinstance(value, int | tuple):
            return {"object": [name, int(value) if isinstance(value, int) else self._each(list(value))]}
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
        else:
            names = [name for name in getattr(value, "__dict__", None) or kind.__slots__ if hasattr(value, name)]
        return {"object": [name, names, self._each([getattr(value, name) for name in names])]}

    def _array(self, values: np.ndarray) -> list[Any]:
        dtype = self.encoded(values.dtype)
        if values.dtype.kind == "O":
            return [dtype, values.shape, self._each(values.ravel().tolist())]
        if values.dtype.hasobject or not values.dtype.itemsize:
            raise Unrecordable
        self.pieces.append(values.ravel().view(np.uint8).data)
        return [dtype, values.shape, len(self.pieces) - 1]

    def _dtype(self, dtype: np.dtype) -> list[Any]:
        description: Any = dtype.str
        if dtype.subdtype:
            description = dtype.subdtype
        elif dtype.names and dtype.fields:
            formats, offsets = ([dtype.fields[name][part] for name in dtype.names] for part in (0, 1))
            description = {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
            description["aligned"] = dtype.isalignedstruct
            if len(dtype.fields) != len(dtype.names):  # it has titles
                raise Unrecordable
        return [self.encoded(description), self.encoded(dict(dtype.metadata or {}))]


class _Reader:
    def __init__(self, pieces: Sequence[bytearray], files: Sequence[File], stand_ins: StandIns) -> None:
        self._pieces = pieces
        self._shared: list[Any] = []  # JSON is read from the inside out, which is the order that numbered them
        self._kinds: dict[str, Any] = {}
        self._values: dict[str, Callable[[Any], Any]] = {
            "tuple": tuple,
            "dict": lambda content: dict(zip(*content, strict=True)),
            "same": self._shared.__getitem__,
            "file": files.__getitem__,
            "path": lambda number: files[number].path,
            "slice": lambda content: slice(*content),
            "range": lambda content: range(*content),
        }
        self._objects: dict[str, Callable[[Any], Any]] = {
            "bytes": lambda number: bytes(pieces[number]),
            "array": lambda content: self._array(*content),
            "scalar": lambda content: self._array(*content)[()],
            "dtype": lambda content: np.dtype(content[0], metadata=content[1]) if content[1] else np.dtype(content[0]),
            "stand-in": stand_ins.file_for,
            "constant": _CONSTANTS.__getitem__,
            "object": lambda content: self._object(*content),
        }

    def close(self) -> None:
        """Its tables refer back to it, which would keep the pieces until the next garbage collection."""
        vars(self).clear()

    def decoded(self, tagged: dict[str, Any]) -> Any:
        [(tag, content)] = tagged.items()
        if tag in self._values:
            return self._values[tag](content)
        self._shared.append(self._objects[tag](content))
        return self._shared[-1]

    def _array(self, dtype: np.dtype, shape: list[int], content: list[Any] | int) -> np.ndarray:
        if isinstance(content, int):
            return np.frombuffer(self._pieces[content], dtype).reshape(shape)
        return np.fromiter(content, dtype, len(content)).reshape(shape)

    def _object(self, name: str, content: Any, attributes: list[Any] | None = None) -> Any:
        kind = self._kinds.get(name) or self._kind(name)
        if attributes is None:
            return kind(content) if issubclass(kind, enum.IntEnum) else tuple.__new__(kind, content)
        value = object.__new__(kind)
        for attribute, held in zip(content, attributes, strict=True):
            object.__setattr__(value, attribute, held)
        return value

    def _kind(self, name: str) -> Any:
        module, _, class_name = name.partition(":")
        kind = vars(sys.modules[module])[class_name]  # nothing is imported for a record
        if not _is_recordable(kind):
            raise ValueError(f"a record may not hold a {name}")
        return self._kinds.setdefault(name, kind)
