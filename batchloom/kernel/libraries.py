"""The functions that the kernel takes from libraries: in C where they are found, and otherwise in Python.

No dependency promises to export its C functions, and on Windows none does.
"""

import ctypes
import functools
import importlib
import os
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import deflate

from batchloom.kernel.tables import BAD_STREAM, NEEDS_BLOSC2, WRONG_SIZE, Bytes, DecodeStep

# Their numbers in a workspace.
READ, CLOCK, ZLIB, DEFLATE, GZIP, CRC32, ZSTD, LZ4, BLOSC, BLOSC2 = range(10)
FUNCTION_COUNT = 10


class Function(NamedTuple):
    """A C function, and how to do without it."""

    name: str  # for users
    module: str | None  # the extension module that brings it, or None for the system's library
    symbol: str | None
    decompress: Callable[[Bytes, Bytes], int] | None = None  # fills the second array, and gives the decoded size
    context: tuple[str, str] | None = None  # the symbols that make and free its working memory


def _inflate(inflate: Callable[[Any, int], Any], stored: Bytes, out: Bytes) -> int:
    return _copied(inflate(stored.data, len(out)), out)


def _copied(decoded: bytes, out: Bytes) -> int:
    out.data[: len(decoded)] = decoded
    return len(decoded)


def _zstd(stored: Bytes, out: Bytes) -> int:
    from numcodecs import zstd

    # With a larger buffer than the frame fills, the rest would pass for data.
    if _size_in_zstd_header(stored.data) not in (None, len(out)):
        return WRONG_SIZE
    zstd.decompress(stored, out)
    return len(out)


def _size_in_zstd_header(frame: memoryview) -> int | None:
    """The frame's content size, as RFC 8878 lays it out."""
    descriptor = frame[4]  # after the magic number
    single_segment = bool(descriptor & 0x20)
    size_flag = descriptor >> 6
    if not size_flag and not single_segment:
        return None
    width = 2**size_flag
    window_bytes = 0 if single_segment else 1
    dictionary_bytes = (0, 1, 2, 4)[descriptor & 3]
    start = 5 + window_bytes + dictionary_bytes
    size = int.from_bytes(frame[start : start + width], "little")
    return size + 256 if width == 2 else size


def _lz4(stored: Bytes, out: Bytes) -> int:
    from numcodecs import lz4

    lz4.decompress(struct.pack("<I", len(out)) + stored.data, out)
    return len(out)


def _blosc(stored: Bytes, out: Bytes) -> int:
    from numcodecs import blosc

    blosc.decompress(stored, out)
    return len(out)


def _blosc2(stored: Bytes, out: Bytes) -> int:
    try:
        import blosc2
    except ImportError:
        return NEEDS_BLOSC2

    frame = blosc2.schunk_from_cframe(stored.tobytes(), copy=True)
    if "b2nd" not in frame.meta:
        return _copied(frame.decompress_chunk(0), out) if frame.nbytes == len(out) else WRONG_SIZE
    array = blosc2.ndarray_from_cframe(stored.tobytes(), copy=True)
    return _copied(array[...].tobytes(), out) if array.size * array.dtype.itemsize == len(out) else WRONG_SIZE


_LIBDEFLATE = "deflate._deflate"
_INFLATER = "libdeflate_alloc_decompressor", "libdeflate_free_decompressor"
_zlib = functools.partial(_inflate, deflate.zlib_decompress)
_deflate = functools.partial(_inflate, deflate.deflate_decompress)
_gzip = functools.partial(_inflate, deflate.gzip_decompress)

FUNCTIONS = {
    READ: Function("reads", None, "pread"),
    CLOCK: Function("reads", None, "clock_gettime"),
    ZLIB: Function("zlib", _LIBDEFLATE, "libdeflate_zlib_decompress", _zlib, _INFLATER),
    DEFLATE: Function("zlib", _LIBDEFLATE, "libdeflate_deflate_decompress", _deflate, _INFLATER),
    GZIP: Function("zlib", _LIBDEFLATE, "libdeflate_gzip_decompress", _gzip, _INFLATER),
    CRC32: Function("zlib", _LIBDEFLATE, "libdeflate_crc32"),
    ZSTD: Function("zstd", "numcodecs.zstd", "ZSTD_decompressDCtx", _zstd, ("ZSTD_createDCtx", "ZSTD_freeDCtx")),
    LZ4: Function("lz4", "numcodecs.lz4", "LZ4_decompress_safe", _lz4),
    BLOSC: Function("Blosc", "numcodecs.blosc", "blosc_decompress_ctx", _blosc),
    BLOSC2: Function("Blosc2", "blosc2", None, _blosc2),  # for the frames that the kernel does not know
}
FOR_READING = (READ, CLOCK)
FOR_STEPS = {
    DecodeStep.ZLIB: (ZLIB,),
    DecodeStep.DEFLATE: (DEFLATE, CRC32),
    DecodeStep.GZIP: (GZIP,),
    DecodeStep.ZSTD: (ZSTD,),
    DecodeStep.LZ4: (LZ4,),
    DecodeStep.SIZED_LZ4: (LZ4,),
    DecodeStep.LZ4_BLOCK: (LZ4,),
    DecodeStep.BLOSC: (BLOSC,),
    DecodeStep.BLOSC2: (ZLIB, ZSTD, LZ4),
    DecodeStep.BITSHUFFLE_LZ4: (LZ4,),
    DecodeStep.BITSHUFFLE_ZSTD: (ZSTD,),
}

called_in_python: set[str] = set()  # the names of those that this process has had to do without


def exported(module: str | None, symbol: str) -> Any:
    """A C function of an extension module or of the system, or None."""
    if module is None and os.name != "posix":
        return None
    try:
        return getattr(ctypes.CDLL(module and importlib.import_module(module).__file__), symbol)
    except (ImportError, OSError, AttributeError):
        return None


@functools.cache
def find(number: int) -> tuple[Any, ...] | None:
    """A function in C, then those that make and free its context. None if any is missing."""
    function = FUNCTIONS[number]
    if function.symbol is None:
        return None
    found = tuple(exported(function.module, symbol) for symbol in (function.symbol, *(function.context or ())))
    return None if None in found else found


def decompress_in_python(number: int, stored: Bytes, out: Bytes) -> int:
    decompress = FUNCTIONS[number].decompress
    assert decompress is not None
    try:
        return decompress(stored, out)
    except (ImportError, MemoryError):
        raise
    except Exception:  # each library has errors of its own for a broken stream
        return BAD_STREAM


def missing_for(steps: Iterable[DecodeStep]) -> list[str]:
    """The names of what goes through Python when chunks with these steps are read."""
    numbers = [*FOR_READING, *(number for step in steps for number in FOR_STEPS.get(step, ()))]
    return sorted({FUNCTIONS[number].name for number in numbers if find(number) is None})


def through_python(names: Iterable[str]) -> str:
    return f"with {' and '.join(sorted(names))} through Python"


def engine_name() -> str:
    """What `Loader.stats` says of the kernel."""
    return f"native, {through_python(called_in_python.copy())}" if called_in_python else "native"
