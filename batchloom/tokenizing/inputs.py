"""Reading the input: text in any encoding, with any line ends and gzip, and the records of JSON Lines and Parquet."""

import codecs
import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Collection, Generator, Iterator
from itertools import chain
from typing import Any, BinaryIO, NamedTuple, cast

from batchloom.errors import DataError, listed
from batchloom.formats.detection import GIT_LFS_MAGIC
from batchloom.formats.tokens import PARQUET_MAGIC
from batchloom.sizes import KIB, MIB, format_bytes
from batchloom.storage.locations import suffix_of
from batchloom.storage.store import peek

ProgressCallback = Callable[[int], object]  # called with how many more stored bytes were read

_MAX_LINE_CHARACTERS = 256 * MIB  # a line is one document of JSON Lines, and is held in memory whole
_PIECE_BYTES = 64 * KIB  # read and decoded at a time
_MAX_ZERO_SHARE = 1 / 8  # of the first piece. A stray zero is a character like any other, but many mean UTF-16
_GZIP_MAGIC = b"\x1f\x8b"
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # the codecs that read a byte-order mark

# Bytes that do not decode become this, which no text holds, so that an error can count the lines before them.
_UNDECODED = "\udfff"
_MARK_UNDECODED = "batchloom-mark"
codecs.register_error(_MARK_UNDECODED, lambda error: (_UNDECODED, cast(UnicodeDecodeError, error).end))

PARQUET_SUFFIXES = frozenset({".parquet", ".pq"})
_PARQUET_BATCH_ROWS = 256  # turned into Python objects at a time
_PARQUET_BUFFER_BYTES = 2**20  # without one, pyarrow reads a whole row group's column at once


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


def _read_lines(path: str, encoding: str, progress: ProgressCallback) -> Iterator[tuple[int, str]]:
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


class Record(NamedTuple):
    """One line of JSON Lines, or one row of Parquet."""

    location: str  # the file and the line or row, for messages
    values: dict[str, Any]

    def value(self, key: str, flag: str) -> Any:
        """The value under `key`. `flag` is the option that named the key, for the error if there is none."""
        if key not in self.values:
            raise DataError(f"{self.location}: it has no {key!r}. Set {flag} to one of {listed(self.values)}.")
        return self.values[key]

    def text(self, key: str, flag: str) -> str:
        """The string under `key`. Null counts as empty."""
        text = self.value(key, flag)
        if text is None:
            return ""
        if not isinstance(text, str):
            raise DataError(f"{self.location}: {key!r} holds {type(text).__name__}, not text. Check {flag}.")
        self.check_encodable(text)
        return text

    def check_encodable(self, text: str) -> None:
        """Refuse text from this record that UTF-8 cannot hold, as JSON's escapes can make."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"{self.location}: {text[error.start]!a} is half of a surrogate pair. Remove it.") from None


def is_parquet(path: str) -> bool:
    if suffix_of(path) in PARQUET_SUFFIXES:
        return True
    # Look only into a regular file, since a pipe can be read only once.
    return os.path.isfile(path) and peek(path, 0, len(PARQUET_MAGIC)) == PARQUET_MAGIC


def read_records(
    path: str, encoding: str, progress: ProgressCallback, keys: Collection[str], optional: Collection[str] = ()
) -> Iterator[Record]:
    """The records of a file of either kind. Of Parquet, only the columns in `keys` and `optional` are read."""
    if is_parquet(path):
        return _parquet_records(path, progress, keys, optional)
    return _json_records(path, encoding, progress, keys)


def _json_records(path: str, encoding: str, progress: ProgressCallback, keys: Collection[str]) -> Iterator[Record]:
    for number, line in _read_lines(path, encoding, progress):
        if not line.strip(" \t\x1a\ufeff"):
            continue
        location = f"{path}, line {number}"
        try:
            values = json.loads(line.lstrip("\ufeff"))  # files that were joined keep their byte-order marks
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise DataError(f"{location}: it is not JSON ({cause}). JSON Lines has one whole object a line.") from None
        if not isinstance(values, dict):
            example = json.dumps(dict.fromkeys(keys, "..."))
            raise DataError(f"{location}: it is no JSON object. Write each line as {example}.")
        yield Record(location, values)


def _parquet_records(
    path: str, progress: ProgressCallback, keys: Collection[str], optional: Collection[str]
) -> Iterator[Record]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise ImportError(f"{path}: reading Parquet needs `pip install pyarrow`.") from None

    size = os.path.getsize(path)
    row = 0
    reported_bytes = 0
    try:
        with open(path, "rb") as stream, ParquetFile(stream, buffer_size=_PARQUET_BUFFER_BYTES) as table:
            names = table.schema_arrow.names
            missing = [key for key in keys if key not in names]
            if missing:
                raise DataError(f"{path}: it has no column {listed(missing)}. Choose from {listed(names)}.")

            columns = [name for name in names if name in keys or name in optional]
            for batch in table.iter_batches(_PARQUET_BATCH_ROWS, columns=columns):
                for values in batch.to_pylist():
                    yield Record(f"{path}, row {row}", values)
                    row += 1
                estimated_bytes = size * row // max(1, table.metadata.num_rows)
                progress(estimated_bytes - reported_bytes)
                reported_bytes = estimated_bytes
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{path}: it cannot be read as Parquet from row {row} on ({error}). Restore it.") from None
