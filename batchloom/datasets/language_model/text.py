"""Reading text a piece at a time, as editors and other systems save them."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from batchloom.errors import DataError
from batchloom.sizes import KIB, MIB, format_bytes

Progress = Callable[[int], object]  # told how many more stored bytes were read

MAX_LINE = 256 * MIB  # characters in one document of JSON Lines
_PIECE_BYTES = 64 * KIB
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def check_encoding(encoding: str) -> None:
    try:
        "x".encode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding!r} is unknown. Try utf-8, utf-16-le, cp1252 or latin-1.") from None


def read_text(path: str, encoding: str, progress: Progress) -> Iterator[str]:
    """Pieces of the text, with `\\n` for every line end. A byte-order mark overrides `encoding`, and is dropped."""
    with contextlib.closing(_read_bytes(path, progress)) as blocks:  # type: ignore[type-var]
        data = next(blocks, b"")
        if data.startswith(b"version https://git-lfs"):
            raise DataError(f"{path}: it is a Git LFS pointer, not the text. Run `git lfs pull`.")
        mark, encoding = next((pair for pair in _MARKS if data.startswith(pair[0])), (b"", encoding))
        decoder, newlines = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, True)
        data, line, first = data[len(mark) :], 1, True
        while True:
            try:
                text = newlines.decode(decoder.decode(data, not data), not data)
            except UnicodeError as error:
                good = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
                line += newlines.decode(good.decode(encoding, "ignore"), True).count("\n")
                raise _not_text(path, line, f"it is not {encoding.upper()}") from None
            if first and 8 * text.count("\0") > len(text):  # a stray one is a character like any other
                raise _not_text(path, line, "it is full of zero bytes, as UTF-16 text is")
            line += text.count("\n")
            yield text
            if not data:
                return
            data, first = next(blocks, b""), False


def _not_text(path: str, line: int, cause: str) -> DataError:
    return DataError(f"{path}, line {line}: {cause}. Name its encoding, as in --encoding cp1252 or utf-16-le.")


def _read_bytes(path: str, progress: Progress) -> Iterator[bytes]:
    try:
        with open(path, "rb") as stored:
            packed, done = stored.peek(2).startswith(b"\x1f\x8b"), 0
            stream: BinaryIO | gzip.GzipFile = gzip.GzipFile(fileobj=stored) if packed else stored
            while data := stream.read(_PIECE_BYTES):
                now = stored.tell() if packed and stored.seekable() else done + len(data)
                progress(now - done)
                done = now
                yield data
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path}: it cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def read_lines(path: str, encoding: str, progress: Progress) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1."""
    begun, size, number = list[str](), 0, 1
    for piece in read_text(path, encoding, progress):
        *ends, rest = piece.split("\n")
        for end in ends:
            yield number, "".join([*begun, end])
            begun, size, number = [], 0, number + 1
        begun.append(rest)
        if (size := size + len(rest)) > MAX_LINE:
            raise DataError(f"{path}, line {number}: it is over {format_bytes(MAX_LINE)}. Put one document on a line.")
    yield number, "".join(begun)
