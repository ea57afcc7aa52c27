"""Reading text in any encoding, with any line ends, and compressed or not."""

import codecs
import contextlib
import importlib
import io
import json
import os
import re
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from typing import Any, BinaryIO, cast

from batchloom.errors import DataError
from batchloom.formats.detection import format_of
from batchloom.formats.lookalikes import GIT_LFS_MAGIC, lookalike
from batchloom.sizes import KIB

ProgressCallback = Callable[[int], object]  # called with how many more stored bytes were read

COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")

_PIECE_BYTES = 64 * KIB  # read and decoded at a time
_MAX_ZERO_SHARE = 1 / 8  # of the first piece. A stray zero is a character like any other, but many mean UTF-16
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # the codecs that read a byte-order mark

# Bytes that do not decode become this, which no text holds, so that an error can count the lines before them.
_UNDECODED = "\udfff"
_MARK_UNDECODED = "batchloom-mark"
codecs.register_error(_MARK_UNDECODED, lambda error: (_UNDECODED, cast(UnicodeDecodeError, error).end))

# By the library that reads each. The second kind of Zstandard frame is one to skip, which pzstd starts with.
_COMPRESSION_MAGICS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "bz2": re.compile(rb"BZh\d1AY&SY"),
    "lzma": re.compile(rb"\xfd7zXZ\0"),
    "pyarrow": re.compile(rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18"),
}


def check_encoding(encoding: str) -> None:
    try:
        "x".encode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding!r} is unknown. Try utf-8, utf-16-le, cp1252 or latin-1.") from None


def read_text(path: str, encoding: str, progress: ProgressCallback) -> Iterator[str]:
    """Pieces of the text, with `\\n` for every line end. A byte-order mark overrides `encoding`, and is dropped."""
    with contextlib.closing(_read_bytes(path, progress)) as blocks:
        head = next(blocks, b"")
        if head.startswith(GIT_LFS_MAGIC):
            raise DataError(f"{path}: it is a Git LFS pointer, not the text. Run `git lfs pull`.")
        if json.detect_encoding(head) in _MARKED_ENCODINGS:
            encoding = json.detect_encoding(head)
        characters = codecs.getincrementaldecoder(encoding)(_MARK_UNDECODED)
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)

        line = 1
        for data in chain([head], blocks, [b""]):
            try:
                text, undecoded, _ = decoder.decode(data, final=not data).partition(_UNDECODED)
            except UnicodeError:  # as when the codec wants a byte-order mark
                text, undecoded = "", _UNDECODED
            line += text.count("\n")
            if undecoded:
                raise _not_text(path, line, f"it is not {encoding.upper().removesuffix('-SIG')}")
            if data is head and text.count("\0") > _MAX_ZERO_SHARE * len(text):
                raise _not_text(path, line=1, cause="it is full of zero bytes, as UTF-16 text is")
            yield text


def _not_text(path: str, line: int, cause: str) -> DataError:
    if os.path.isfile(path) and not path.lower().endswith(COMPRESSED_SUFFIXES):  # a pipe can be read only once
        if name := format_of(path):
            return DataError(f"{path}: it starts as {name} does, and is no text. Name text, JSON, Parquet or Arrow.")
        if description := lookalike(path):
            return DataError(f"{path}: it is no text, but {description.partition('. ')[0]}. Leave it out.")
    return DataError(f"{path}, line {line}: {cause}. Name its encoding, as in --encoding cp1252 or utf-16-le.")


def _read_bytes(path: str, progress: ProgressCallback) -> Generator[bytes, None, None]:
    """The blocks of a file or a pipe, decompressed."""
    try:
        with open(path, "rb") as stored:
            stream = _decompressed(stored, head=stored.peek())
            reported = 0
            while data := stream.read(_PIECE_BYTES):
                position = stored.tell() if stored.seekable() else reported + len(data)
                progress(position - reported)
                reported = position
                yield data
    except ImportError as error:
        raise ImportError(f"{path}: unpacking it needs {error.name}. Install that, or unpack the file.") from None
    except Exception as error:  # each decompressor has errors of its own
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise DataError(f"{path}: it cannot be read: {cause}.") from None


def _decompressed(stored: BinaryIO, head: bytes) -> Any:
    for name, magic in _COMPRESSION_MAGICS.items():
        if magic.match(head):
            library = importlib.import_module(name)
            return library.CompressedInputStream(stored, "zstd") if name == "pyarrow" else library.open(stored)
    return stored


def without_compression_suffix(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in COMPRESSED_SUFFIXES else path
