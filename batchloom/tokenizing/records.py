"""Reading the records of JSON Lines and Parquet files, one at a time."""

import json
import os
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from batchloom.errors import DataError, listed
from batchloom.formats.tokens import PARQUET_MAGIC, suffix_of
from batchloom.storage.store import peek
from batchloom.tokenizing.text import ProgressCallback, read_lines

PARQUET_SUFFIXES = frozenset({".parquet", ".pq"})
_PARQUET_BATCH_ROWS = 256  # turned into Python objects at a time
_PARQUET_BUFFER_BYTES = 2**20  # without one, pyarrow reads a whole row group's column at once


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
    for number, line in read_lines(path, encoding, progress):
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
