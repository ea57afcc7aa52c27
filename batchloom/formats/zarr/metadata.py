"""What an array's JSON document says, in the same terms for both versions."""

import base64
import math
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np

from batchloom.errors import listed
from batchloom.formats.zarr.codecs import Codec, checked_codec, object_type
from batchloom.storage.files import Unreadable

Document = dict[str, Any]

_REWRITE = "Write the array again without it"
_MOST_IN_A_SHARD = 2**22  # chunks, whose index is read and kept whole
_V3_KEYS = {
    "zarr_format", "node_type", "attributes", "consolidated_metadata", "shape", "data_type", "chunk_grid",
    "chunk_key_encoding", "fill_value", "codecs", "dimension_names", "storage_transformers",
}  # fmt: skip
_NUMBER_TYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_KIND_BY_SIZED_TYPE = {"fixed_length_utf32": "U", "null_terminated_bytes": "S", "raw_bytes": "V"}
_KIND_BY_TIME_TYPE = {"numpy.datetime64": "M8", "numpy.timedelta64": "m8"}
_BYTE_ORDERS: dict[str, Literal["<", ">"]] = {"little": "<", "big": ">"}


class Sharding(NamedTuple):
    """Chunks lie together in objects of this shape, each with an index of their offsets and sizes."""

    shape: tuple[int, ...]
    index_order: tuple[int, ...]  # the array's axis for each axis of the index
    index_type: str
    has_checksum: bool
    index_is_first: bool


class ChunkLayout(NamedTuple):
    """How an array is cut into chunks, and how those are encoded and named."""

    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    stored: np.dtype
    fill: np.ndarray  # with no axes
    order: tuple[int, ...]  # the array's axis for each axis of a stored chunk
    codecs: tuple[Codec, ...]  # in the order that the writer applied them
    key_start: tuple[str, ...]  # the parts of a key before the numbers
    separator: str
    sharding: Sharding | None = None

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.stored.itemsize


def layout_of(document: Document, is_by_netcdf: Callable[[], bool]) -> ChunkLayout:
    """Raises `Unreadable` for what is damaged, or not supported."""
    try:
        return _layout_v3(document) if document["zarr_format"] == 3 else _layout_v2(document, is_by_netcdf)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise Unreadable(f"its metadata is damaged ({error!r:.200}). Restore or write it again") from error


def check_extensions(document: Document) -> None:
    """In version 3, a reader must fail on a key that it does not know, unless that says otherwise."""
    for key, value in document.items():
        if key not in _V3_KEYS and not (isinstance(value, dict) and value.get("must_understand") is False):
            raise Unreadable(f"it has the extension {key!r:.100}, which is not supported. {_REWRITE}")


def _layout_v2(document: Document, is_by_netcdf: Callable[[], bool]) -> ChunkLayout:
    shape = _lengths(document["shape"], least=0)
    configs = [*(document.get("filters") or ()), *filter(None, [document.get("compressor")])]
    codecs = tuple(checked_codec(config["id"], config) for config in configs)
    stored = _with_object_type(_type_v2(document["dtype"]), codecs)
    for name, options in codecs:
        if name == "shuffle":
            options["elementsize"] = _shuffled_size(options, stored, is_by_netcdf)
    order = tuple(range(len(shape)))[:: {"C": 1, "F": -1}[document["order"]]]
    fill = _fill_of(document.get("fill_value"), stored)
    separator = _separator(document.get("dimension_separator") or ".")
    return ChunkLayout(shape, _chunk_of(document["chunks"], shape), stored, fill, order, codecs, (), separator)


def _shuffled_size(options: Document, stored: np.dtype, is_by_netcdf: Callable[[], bool]) -> int:
    """By a size of 0, netCDF's library means that of the type, and numcodecs means no shuffle."""
    size = int(options.get("elementsize", 4))
    if not size and not is_by_netcdf():
        raise Unreadable(
            "its shuffle has the elementsize 0, which writers mean differently. If netCDF's library wrote it, name "
            "the whole store as the source. Otherwise set it to 1 in .zarray"
        )
    return size or stored.itemsize


def _layout_v3(document: Document) -> ChunkLayout:
    check_extensions(document)
    for transformer in document.get("storage_transformers") or ():
        raise Unreadable(f"its storage transformer {_named(transformer)[0]!r:.100} is not supported. {_REWRITE}")
    grid, grid_options = _named(document["chunk_grid"])
    if grid != "regular":
        raise Unreadable(f"its chunk grid {grid!r:.100} is not supported. Write it again with a regular one")
    encoding, key_options = _named(document["chunk_key_encoding"])
    if encoding not in ("default", "v2"):
        raise Unreadable(f"its chunk key encoding {encoding!r:.100} is not supported. {_REWRITE}")
    key_start = ("c",) if encoding == "default" else ()
    separator = _separator(key_options.get("separator", "/" if key_start else "."))

    shape = _lengths(document["shape"], least=0)
    chunk = _chunk_of(grid_options["chunk_shape"], shape)
    order, steps = _after_transposes(tuple(range(len(shape))), document["codecs"])
    sharding = None
    if [name for name, _ in steps] == ["sharding_indexed"]:
        options = steps[0][1]
        sharding = _sharding_of(chunk, order, options)
        inner = _lengths(options["chunk_shape"], least=1)
        chunk = tuple(length for _, length in sorted(zip(order, inner, strict=True)))
        if any(outer % length for outer, length in zip(sharding.shape, chunk, strict=True)):
            raise Unreadable(f"its chunks {chunk} do not divide its shards {sharding.shape}. Write it again")
        if math.prod(sharding.shape) > _MOST_IN_A_SHARD * math.prod(chunk):
            raise Unreadable(f"its shards have more than the {_MOST_IN_A_SHARD} chunks supported. Write smaller ones")
        order, steps = _after_transposes(order, options["codecs"])

    stored, codecs = _codecs_v3(_type_v3(document["data_type"]), steps)
    fill = _fill_of(document["fill_value"], stored)
    return ChunkLayout(shape, chunk, stored, fill, order, codecs, key_start, separator, sharding)


def _named(value: Any) -> tuple[str, Document]:
    """The name and the configuration of a codec, a type or the like. It may be only a name."""
    return (value, {}) if isinstance(value, str) else (value["name"], value.get("configuration") or {})


def _lengths(values: Any, least: int) -> tuple[int, ...]:
    if not isinstance(values, list) or not all(type(value) is int and value >= least for value in values):
        raise ValueError(f"{values} is no shape")
    return tuple(values)


def _chunk_of(values: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Only an empty array may have empty chunks."""
    chunk = _lengths(values, least=1 if all(shape) else 0)
    if len(chunk) != len(shape):
        raise ValueError(f"chunks of {chunk} in an array of {shape}")
    return tuple(max(1, length) for length in chunk)


def _separator(text: str) -> str:
    if text not in (".", "/"):
        raise ValueError(f"{text!r} is no separator")
    return text


def _after_transposes(order: tuple[int, ...], codecs: list[Any]) -> tuple[tuple[int, ...], list[tuple[str, Document]]]:
    """The order of the axes after the transposes that come first, and the other codecs."""
    steps = list(map(_named, codecs))
    while steps[0][0] == "transpose":
        axes = steps.pop(0)[1]["order"]
        if axes in ("C", "F"):  # as drafts of the specification had it
            axes = range(len(order))[:: 1 if axes == "C" else -1]
        if sorted(axes) != sorted(order):
            raise ValueError(f"{axes} is no order of its axes")
        order = tuple(order[axis] for axis in axes)
    return order, steps


def _sharding_of(shape: tuple[int, ...], order: tuple[int, ...], options: Document) -> Sharding:
    steps = list(map(_named, options["index_codecs"]))
    names = [name for name, _ in steps]
    if names not in (["bytes"], ["bytes", "crc32c"]):
        raise Unreadable(f"its shards' index has the codecs {listed(names)}, which is not supported. Write it again")
    index_type = _BYTE_ORDERS[steps[0][1].get("endian", "little")] + "i8"
    is_first = {"start": True, "end": False}[options.get("index_location", "end")]
    return Sharding(shape, order, index_type, "crc32c" in names, is_first)


def _codecs_v3(stored: np.dtype, steps: list[tuple[str, Document]]) -> tuple[np.dtype, tuple[Codec, ...]]:
    """The type with its byte order, and the codecs as version 2 would list them."""
    codecs: list[Codec] = []
    for name, options in steps:
        if name == "sharding_indexed":
            raise Unreadable("its shards are nested, or encoded as a whole. Write it again with `shards=`")
        if name == "transpose":
            raise Unreadable("it is transposed behind another codec. Write it again with the transpose first")
        if name == "bytes":
            byte_order = _BYTE_ORDERS[options.get("endian") or "little"]
            if codecs and byte_order == ">":
                raise Unreadable("it is big-endian behind a filter, which is not supported. Write it little-endian")
            stored = stored.newbyteorder(byte_order)
        else:
            codecs.append(checked_codec(name.removeprefix("numcodecs."), options))
    return _with_object_type(stored, tuple(codecs)), tuple(codecs)


def _type_v2(description: Any) -> np.dtype:
    if description == "bfloat16":
        return np.dtype("V2")
    if isinstance(description, str):
        return np.dtype(description)
    return np.dtype([(name, _type_v2(part), *map(tuple, shape)) for name, part, *shape in description])


def _type_v3(description: Any) -> np.dtype:
    name, options = _named(description)
    if _NUMBER_TYPE.fullmatch(name):
        return np.dtype(name)
    if name in ("string", "bytes", "variable_length_bytes"):
        return np.dtype(object)
    if name == "bfloat16":
        return np.dtype("V2")
    if re.fullmatch(r"r\d+", name) and int(name[1:]) % 8 == 0:
        return np.dtype(f"V{int(name[1:]) // 8}")
    if name in _KIND_BY_SIZED_TYPE:
        kind = _KIND_BY_SIZED_TYPE[name]
        return np.dtype(f"{kind}{options['length_bytes'] // np.dtype(kind + '1').itemsize}")
    if name in _KIND_BY_TIME_TYPE:
        unit = "" if options["unit"] == "generic" else f"[{options['scale_factor']}{options['unit']}]"
        return np.dtype(_KIND_BY_TIME_TYPE[name] + unit)
    if name in ("structured", "struct"):
        pairs = [(part["name"], part["data_type"]) if isinstance(part, dict) else part for part in options["fields"]]
        return np.dtype([(column, _type_v3(part)) for column, part in pairs])
    raise Unreadable(f"its data type {name!r:.100} is not supported. Write it again with one that NumPy has")


def _with_object_type(stored: np.dtype, codecs: tuple[Codec, ...]) -> np.dtype:
    """The first codec says what objects are."""
    element = object_type(codecs[0]) if codecs else None
    if stored.kind == "O" and element is not None:
        return h5py.vlen_dtype(element)
    if stored.hasobject or any(object_type(codec) is not None for codec in codecs):
        raise ValueError(f"its type {stored} does not go with its codecs")
    return stored


def _fill_of(value: Any, stored: np.dtype) -> np.ndarray:
    fill = np.zeros((), stored)
    element = h5py.check_vlen_dtype(stored)
    if element is str:
        fill[()] = "" if value is None else str(value)
    elif element is not None:
        data = base64.b64decode(value) if isinstance(value, str) else b""
        fill[()] = np.frombuffer(data, element)
    elif value is None or (value == 0 and type(value) is int):
        pass
    elif stored.kind == "c":
        fill.real, fill.imag = (_fill_of(part, fill.real.dtype) for part in value)
    elif stored.kind == "f" and isinstance(value, str) and value.startswith("0x"):
        fill[()] = np.frombuffer(int(value, 16).to_bytes(stored.itemsize, "little"), stored.newbyteorder("<"))[0]
    elif stored.kind in "SV":
        fill = _fill_of_bytes(value, stored)
    else:
        fill[()] = value  # NumPy parses "NaN", "Infinity" and "NaT"
    return fill


def _fill_of_bytes(value: Any, stored: np.dtype) -> np.ndarray:
    if isinstance(value, dict):
        return np.array(tuple(_fill_of(value[name], stored[name]) for name in stored.names or ()), stored)
    if stored.str == "|V2" and (isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity")):
        data = np.array(value, "<f4").tobytes()[2:]  # bfloat16 is the upper half of float32
    else:
        data = bytes(value) if isinstance(value, list) else base64.b64decode(value, validate=True)
    return np.frombuffer(data.ljust(stored.itemsize, b"\0"), stored).reshape(())
