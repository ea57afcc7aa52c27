"""Which codecs are read, and how: by the kernel, or else by numcodecs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchloom.kernel.load import load
from batchloom.kernel.tables import (
    CHECKSUM_BYTES,
    COMPRESSORS,
    MAX_STEPS,
    Bytes,
    DecodeStep,
    LoadError,
    PlanColumn,
    plan_width,
)
from batchloom.storage.files import Unreadable

Steps = tuple[DecodeStep, ...]

_STEPS = {
    "blosc": DecodeStep.BLOSC, "zstd": DecodeStep.ZSTD, "zlib": DecodeStep.ZLIB, "gzip": DecodeStep.GZIP,
    "lz4": DecodeStep.SIZED_LZ4, "shuffle": DecodeStep.SHUFFLE, "crc32c": DecodeStep.CRC32C,
    "fletcher32": DecodeStep.FLETCHER32,
}  # fmt: skip
_TEXT_CODECS = ("vlen-utf8", "json2", "categorize")
_ONLY_ROUNDING = "bitround"  # there is nothing to undo
# A store can name any codec that is installed, and some run code.
_ALLOWED = {
    *_STEPS, *_TEXT_CODECS, _ONLY_ROUNDING, "vlen-bytes", "vlen-array", "bz2", "lzma", "delta", "fixedscaleoffset",
    "quantize", "packbits", "astype", "crc32", "adler32", "jenkins_lookup3", "pcodec", "zfpy",
}  # fmt: skip
# Their streams say all that a decoder needs, and writers differ in how they spell the options.
_SELF_DESCRIBING = ("blosc", "zstd", "zlib", "gzip", "lz4", "bz2")
_BLOSC_STORED_SIZE = slice(12, 16)  # in its header


class Codec(NamedTuple):
    """Under numcodecs' name, with the options that matter for decoding."""

    name: str
    options: dict[str, Any]


def checked_codec(name: str, options: dict[str, Any]) -> Codec:
    if name == "pickle":
        raise Unreadable("its codec is 'pickle', which can run code and is never loaded. Store numbers or strings")
    if name not in _ALLOWED:
        raise Unreadable(f"its codec {name!r:.100} is not supported. Write it again with zstd or blosc")
    if name == "blosc" and options.get("cname") == "snappy":
        raise Unreadable("its codec is blosc with snappy, which is not supported. Write it again with lz4 or zstd")
    kept = {} if name in _SELF_DESCRIBING else {key: value for key, value in options.items() if key != "id"}
    return Codec(name, kept)


def object_type(codec: Codec) -> Any:
    """What a codec of objects gives: `str`, or the type of the numbers in each. None for any other codec."""
    if codec.name in _TEXT_CODECS:
        return str if np.dtype(codec.options.get("dtype", object)).kind == "O" else None
    if codec.name in ("vlen-bytes", "vlen-array"):
        return np.dtype(codec.options.get("dtype", np.uint8))
    return None


def kernel_steps(codecs: Sequence[Codec], stored: np.dtype) -> Steps | None:
    """None if the kernel cannot undo them all."""
    steps: list[DecodeStep] = []
    for name, options in codecs:
        if name == _ONLY_ROUNDING:
            continue
        step = _STEPS.get(name)
        if step is None or options.get("location", "end") != "end":
            return None
        if step == DecodeStep.SHUFFLE and (steps or options.get("elementsize", 4) != stored.itemsize):
            return None
        steps.append(step)
    is_too_much = len(steps) > MAX_STEPS or sum(step in COMPRESSORS for step in steps) > 1
    return None if is_too_much else tuple(steps)


def decoder_of(codec: Codec) -> Any:
    """Raises `Unreadable` if numcodecs lacks it, or refuses its options."""
    import numcodecs

    if codec.name not in numcodecs.registry.codec_registry:
        raise Unreadable(f"its codec {codec.name!r} needs a package. Run `pip install numcodecs[{codec.name}]`")
    try:
        return numcodecs.get_codec({**codec.options, "id": codec.name})
    except (TypeError, ValueError) as error:
        raise Unreadable(f"its codec {codec.name!r} has wrong options ({error!s:.200}). Write it again") from error


def check_installed(codecs: Sequence[Codec]) -> None:
    for codec in codecs:
        if not _is_own(codec):
            decoder_of(codec)


def decoded(data: Any, codecs: Sequence[Codec], stored: np.dtype, count: int) -> np.ndarray:
    """The `count` elements of a chunk, by numcodecs. Damage may raise nearly anything."""
    from numcodecs.compat import ensure_contiguous_ndarray

    for codec in reversed(codecs):
        data = ensure_contiguous_ndarray(data).view(np.uint8)
        # These two trust their headers.
        if codec.name == "blosc" and int.from_bytes(data[_BLOSC_STORED_SIZE], "little") != len(data):
            raise ValueError("its size is not the one in its header")
        if codec.name.startswith("vlen-") and int.from_bytes(data[:4], "little") != count:
            raise ValueError("it has another number of values than a chunk's")
        if not _is_own(codec):
            data = decoder_of(codec).decode(data)
        elif codec.name == "crc32c":
            data = without_crc32c(data)

    values = _as_objects(data, codecs[0]) if stored.hasobject else ensure_contiguous_ndarray(data).view(stored)
    if values.size != count:
        raise ValueError("it decodes to another size than a chunk's")
    return values


def _is_own(codec: Codec) -> bool:
    """numcodecs needs a further package for CRC-32C, and gives rounded floats back only if it is handed floats."""
    return codec.name == _ONLY_ROUNDING or (codec.name == "crc32c" and codec.options.get("location", "end") == "end")


def _as_objects(values: np.ndarray, codec: Codec) -> np.ndarray:
    if codec.name == "vlen-bytes":
        return np.fromiter((np.frombuffer(value, np.uint8) for value in values), object, len(values))
    return values


def without_crc32c(data: Bytes) -> Bytes:
    """The bytes before the checksum. Raises `ValueError` if that does not match."""
    out = np.empty(max(0, len(data) - CHECKSUM_BYTES), np.uint8)
    entry = np.zeros(plan_width(0), np.int64)
    entry[[PlanColumn.SIZE, PlanColumn.CODEC, PlanColumn.ELEMENT_SIZE]] = len(data), DecodeStep.CRC32C, 1
    entry[[PlanColumn.DECODED_SIZE, PlanColumn.RUN]] = len(out)
    try:
        load(entry[None], [data], [out])
    except LoadError:
        raise ValueError("its checksum does not match") from None
    return out
