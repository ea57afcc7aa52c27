"""Finding C functions in the extension modules of our dependencies.

None of them promises to export these. So each is looked up at run time and tried on a known stream before use.
"""

import ctypes
import functools
import importlib
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from batchloom.kernel.tables import DecodeStep

KNOWN_TEXT = b"abc" * 40
KNOWN_CRC = zlib.crc32(KNOWN_TEXT)
_KNOWN_LZF = b"\x02abc\xe0\x6c\x02"  # three literal bytes, then a match of the other 117


class Library(NamedTuple):
    """A codec's C functions, in the Python extension module that brings them."""

    module: str
    functions: dict[str, str]  # the kernel's name for each, and the library's
    known_streams: Callable[[Any], dict[DecodeStep, bytes]]  # `KNOWN_TEXT`, compressed with the module


def _deflated(module: Any) -> dict[DecodeStep, bytes]:
    without_header = zlib.compress(KNOWN_TEXT, wbits=-zlib.MAX_WBITS)
    return {DecodeStep.ZLIB: zlib.compress(KNOWN_TEXT), DecodeStep.DEFLATE: without_header}


def _as_hdf5_lz4(module: Any) -> dict[DecodeStep, bytes]:
    block = module.compress(KNOWN_TEXT)[4:]  # numcodecs puts the size in front
    sizes = struct.pack(">QII", len(KNOWN_TEXT), len(KNOWN_TEXT), len(block))  # in all, of a block, and as stored
    return {DecodeStep.LZ4: sizes + block}


_LIBDEFLATE = Library(
    "deflate._deflate",
    {
        "new_inflater": "libdeflate_alloc_decompressor",
        "free_inflater": "libdeflate_free_decompressor",
        "inflate_zlib": "libdeflate_zlib_decompress",
        "inflate_raw": "libdeflate_deflate_decompress",
        "crc32": "libdeflate_crc32",
    },
    _deflated,
)
LIBRARIES = {
    DecodeStep.ZLIB: _LIBDEFLATE,
    DecodeStep.DEFLATE: _LIBDEFLATE,
    DecodeStep.ZSTD: Library(
        "numcodecs.zstd",
        {"new_zstd": "ZSTD_createDCtx", "free_zstd": "ZSTD_freeDCtx", "decompress_zstd": "ZSTD_decompressDCtx"},
        lambda module: {DecodeStep.ZSTD: module.compress(KNOWN_TEXT)},
    ),
    DecodeStep.LZ4: Library("numcodecs.lz4", {"decompress_lz4": "LZ4_decompress_safe"}, _as_hdf5_lz4),
    DecodeStep.BLOSC: Library(
        "numcodecs.blosc",
        {"decompress_blosc": "blosc_decompress_ctx"},
        lambda module: {DecodeStep.BLOSC: module.compress(KNOWN_TEXT, b"lz4", 5)},
    ),
}


def exported(module: str, name: str) -> Any:
    """A C function of an extension module, or None."""
    try:
        return getattr(ctypes.CDLL(importlib.import_module(module).__file__), name)
    except (ImportError, OSError, AttributeError):
        return None


@functools.cache
def lzf_of_h5py() -> Callable[[bytes, int, int, int], int] | None:
    """The decoder behind h5py's own lzf filter. Called directly, it needs neither h5py's lock nor the GIL."""
    decompress = exported("h5py.h5z", "lzf_decompress")
    if decompress is None:
        return None
    decompress.argtypes = [ctypes.c_char_p, ctypes.c_uint, ctypes.c_void_p, ctypes.c_uint]
    decompress.restype = ctypes.c_uint
    out = ctypes.create_string_buffer(len(KNOWN_TEXT))
    decompress(_KNOWN_LZF, len(_KNOWN_LZF), out, len(out))
    return decompress if out.raw == KNOWN_TEXT else None
