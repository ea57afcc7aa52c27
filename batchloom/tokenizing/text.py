"""Reading a text file a piece at a time, whatever its encoding, line ends and gzip compression."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import BinaryIO

from batchloom.errors import DataError
from batchloom.sizes import KIB, MIB, format_bytes

ProgressCallback = Callable[[int], object]  # called with how many more stored bytes were read

_MAX_LINE_CHARACTERS = 256 * MIB  # a line is one document of JSON Lines, and is held in memory whole
_PIECE_BYTES = 64 * KIB  # read and decoded at a time
_MAX_ZERO_SHARE = 1 / 8  # of the first piece. A stray zero is a character like any other, but many mean UTF-16
_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32 comes before UTF-16, since its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = (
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


def read_text(path: str, encoding: str, progress: ProgressCallback) -> Iterator[str]:
    """Pieces of the text, with `\\n` for every line end. A byte-order mark overrides `encoding`, and is dropped."""
    with contextlib.closing(_read_bytes(path, progress)) as blocks:
        data = next(blocks, b"")
        if data.startswith(b"version https://git-lfs"):
            raise DataError(f"{path}: it is a Git LFS pointer, not the text. Run `git lfs pull`.")
        data, encoding = _without_byte_order_mark(data, encoding)
        decoder = _TextDecoder(path, encoding)

        text = decoder.decode(data)
        if text.count("\0") > _MAX_ZERO_SHARE * len(text):
            raise _not_text(path, line=1, cause="it is full of zero bytes, as UTF-16 text is")
        yield text

        while data:
            data = next(blocks, b"")
            yield decoder.decode(data)


def read_lines(path: str, encoding: str, progress: ProgressCallback) -> Iterator[tuple[int, str]]:
    """Each line without its line end, and with its number, from 1."""
    number = 1
    unfinished: list[str] = []  # the parts of the current line that earlier pieces held
    unfinished_length = 0
    for piece in read_text(path, encoding, progress):
        *finished_parts, rest = piece.split("\n")
        for last_part in finished_parts:
            yield number, "".join([*unfinished, last_part])
            number += 1
            unfinished = []
            unfinished_length = 0

        unfinished.append(rest)
        unfinished_length += len(rest)
        if unfinished_length > _MAX_LINE_CHARACTERS:
            limit = format_bytes(_MAX_LINE_CHARACTERS)
            raise DataError(f"{path}, line {number}: it is over {limit}. Put one document on a line.")
    yield number, "".join(unfinished)


class _TextDecoder:
    """Decodes the consecutive blocks of one file. It counts lines, so that an error can say where it is."""

    def __init__(self, path: str, encoding: str) -> None:
        self._path = path
        self._encoding = encoding
        self._characters = codecs.getincrementaldecoder(encoding)()
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._line = 1

    def decode(self, data: bytes) -> str:
        """The text that this block completes. An empty block ends the file."""
        is_last = not data
        try:
            text = self._newlines.decode(self._characters.decode(data, is_last), is_last)
        except UnicodeError as error:
            raise _not_text(self._path, self._line_of(error), f"it is not {self._encoding.upper()}") from None
        self._line += text.count("\n")
        return text

    def _line_of(self, error: UnicodeError) -> int:
        valid_bytes = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        valid_text = self._newlines.decode(valid_bytes.decode(self._encoding, "ignore"), final=True)
        return self._line + valid_text.count("\n")


def _without_byte_order_mark(data: bytes, encoding: str) -> tuple[bytes, str]:
    """The data after its mark and the encoding that the mark names. Without a mark, both are as they were."""
    for mark, marked_encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.removeprefix(mark), marked_encoding
    return data, encoding


def _not_text(path: str, line: int, cause: str) -> DataError:
    return DataError(f"{path}, line {line}: {cause}. Name its encoding, as in --encoding cp1252 or utf-16-le.")


def _read_bytes(path: str, progress: ProgressCallback) -> Generator[bytes, None, None]:
    """The blocks of a file or a pipe, decompressed if it is gzip."""
    try:
        with open(path, "rb") as stored:
            is_gzip = stored.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
            stream: BinaryIO | gzip.GzipFile = gzip.GzipFile(fileobj=stored) if is_gzip else stored
            reported = 0
            while data := stream.read(_PIECE_BYTES):
                position = stored.tell() if is_gzip and stored.seekable() else reported + len(data)
                progress(position - reported)
                reported = position
                yield data
    except (OSError, EOFError, zlib.error) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise DataError(f"{path}: it cannot be read: {cause}.") from None
