"""Reading records: the objects of JSON Lines and of JSON arrays, and the rows of Parquet and Arrow."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Generator, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from batchloom.errors import DataError, listed
from batchloom.sizes import MIB
from batchloom.storage.locations import suffix_of
from batchloom.storage.store import peek
from batchloom.tokenizing.inputs import ProgressCallback, read_text

TABLE_SUFFIXES = {".parquet": "Parquet", ".pq": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}

_ARROW_FILE_MAGIC = b"ARROW1\0\0"
_TABLE_MAGICS = {b"PAR1\x15": "Parquet", _ARROW_FILE_MAGIC: "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_TABLE_BATCH_ROWS = 256  # turned into Python objects at a time
_PARQUET_BUFFER_BYTES = MIB  # without one, pyarrow reads a whole row group's column at once

_MAX_RECORD_CHARACTERS = 256 * MIB  # a record of JSON is held in memory whole
_LONGEST_JSON_WORD = 12  # a record that is cut inside a word, such as -Infinity or an escape, fails where that starts
_BLANK = re.compile(r"[ \t\n\x1a\ufeff]*")  # files that were joined keep their byte-order marks
_MESSAGE_KEYS = ("role", "content", "from", "value")


class Record(NamedTuple):
    """One object of JSON, or one row of a table."""

    location: str  # the file and the line or row, for messages
    values: dict[str, Any]

    def error(self, cause: str) -> DataError:
        return DataError(f"{self.location}: {cause}.")

    def value(self, key: str, flag: str) -> Any:
        """The value under `key`. `flag` is the option that named the key, for the error if there is none."""
        if key not in self.values:
            raise self.error(f"it has no {key!r}. Set {flag} to one of {listed(self.values)}")
        return self.values[key]

    def text(self, key: str, flag: str) -> str:
        """The string under `key`. Null counts as empty."""
        text = self.value(key, flag)
        if text is None:
            return ""
        if not isinstance(text, str):
            remedy = f"Check {flag}"
            if isinstance(text, list) and text and isinstance(text[0], dict):
                remedy = "For a chat, set --messages-key"
            elif isinstance(text, list) and text and isinstance(text[0], int):
                remedy = f"LanguageModelDataModule reads ids from Parquet or Arrow as they are, with field={key!r}"
            raise self.error(f"{key!r} holds {type(text).__name__}, not text. {remedy}")
        self.check_encodable(text)
        return text

    def check_encodable(self, text: str) -> None:
        """Refuse text from this record that UTF-8 cannot hold, as JSON's escapes can make."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(f"{text[error.start]!a} is half of a surrogate pair. Remove it") from None


def table_format(path: str) -> str | None:
    """Either "Parquet" or "Arrow", or None for a file that is no table."""
    # Look only into a regular file, since a pipe can be read only once.
    head = peek(path, 0, len(_ARROW_FILE_MAGIC)) if os.path.isfile(path) else b""
    by_magic = (name for magic, name in _TABLE_MAGICS.items() if head.startswith(magic))
    return next(by_magic, TABLE_SUFFIXES.get(suffix_of(path)))


def read_records(
    path: str, encoding: str, progress: ProgressCallback, keys: Collection[str] | None, optional: Collection[str] = ()
) -> Generator[Record, None, None]:
    """The records of a file. Of a table, only the columns in `keys` and `optional` are read, or with None all."""
    kind = table_format(path)
    if kind is None:
        return _JsonRecords(path, read_text(path, encoding, progress), {*(keys or ()), *_MESSAGE_KEYS}).records()
    return _table_records(path, kind, progress, keys, optional)


def first_record(paths: Iterable[str], encoding: str) -> Record | None:
    for path in paths:
        with contextlib.closing(read_records(path, encoding, lambda _: None, keys=None)) as records:
            for record in records:
                return record
    return None


class _JsonRecords:
    """Takes objects from the text one at a time, whether they follow each other or are the items of an array."""

    def __init__(self, path: str, pieces: Iterator[str], unique_keys: Collection[str]) -> None:
        self._path = path
        self._unique_keys = unique_keys
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object)
        self._pieces = pieces
        self._text = ""
        self._position = 0
        self._line = 1  # of the position

    def records(self) -> Generator[Record, None, None]:
        item = None  # the number of the next one, inside an array
        while character := self._next_character():
            if item is None and character == "[":
                item = 0
                self._position += 1
            elif item is not None and character in ",]":
                item = item if character == "," else None
                self._position += 1
            elif item is None:
                yield self._record(f"{self._path}, line {self._line}")
            else:
                yield self._record(f"{self._path}, line {self._line}, item {item}")
                item += 1
        if item is not None:
            raise DataError(f"{self._path}, line {self._line}: its array has no end. Copy or write the file again.")

    def _next_character(self) -> str:
        """Move to the next character that is not blank. It is empty at the end of the file."""
        while True:
            blank = _BLANK.match(self._text, self._position)
            assert blank is not None
            self._move_to(blank.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _record(self, location: str) -> Record:
        while True:
            try:
                values, end = self._decoder.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= _LONGEST_JSON_WORD
                line = self._line + self._text.count("\n", self._position, error.pos)
                if len(self._text) - self._position > _MAX_RECORD_CHARACTERS:
                    raise DataError(f"{location}: it has over {_MAX_RECORD_CHARACTERS:,} characters. Cut it.") from None
                if not (may_be_cut and self._read_more()):
                    cause = f"{error.msg.removesuffix(' at').removesuffix(' starting')} on line {line}"
                    raise DataError(f"{location}: it is not JSON ({cause}). Repair or remove it.") from None
            except (ValueError, RecursionError) as error:
                raise DataError(f"{location}: it cannot be read as JSON ({error}). Repair or remove it.") from None

        if not isinstance(values, dict):
            raise DataError(f'{location}: it is no JSON object. Write each record as {{"key": ...}}.')
        self._move_to(end)
        return Record(location, values)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Where the braces between two messages are missing, only the second would be kept."""
        values = dict(pairs)
        if len(values) < len(pairs):
            for key, value in pairs:
                if key in self._unique_keys and value != values[key]:
                    raise ValueError(f"an object has {key!r} twice")
        return values

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least double the text that is left, so that a long record is parsed only a few times."""
        rest = self._text[self._position :]
        pieces = [rest]
        added = 0
        for piece in self._pieces:
            pieces.append(piece)
            added += len(piece)
            if added > len(rest):
                break
        self._text = "".join(pieces)
        self._position = 0
        return added > 0


def _table_records(
    path: str, kind: str, progress: ProgressCallback, keys: Collection[str] | None, optional: Collection[str]
) -> Generator[Record, None, None]:
    try:
        import pyarrow
    except ImportError:
        raise ImportError(f"{path}: reading {kind} needs `pip install pyarrow`.") from None

    row = 0
    reported = 0
    try:
        with open(path, "rb") as stream:
            for batch in _record_batches(stream, kind, keys, optional):
                batch.validate(full=True)  # Arrow's readers trust the offsets in a file
                kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
                for start in range(0, len(batch), _TABLE_BATCH_ROWS):
                    for values in batch.slice(start, _TABLE_BATCH_ROWS).to_pylist():
                        written = {key: _as_written(value, kinds[key]) for key, value in values.items()}
                        yield Record(f"{path}, row {row}", written)
                        row += 1
                position = max(reported, stream.tell())
                progress(position - reported)
                reported = position
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise DataError(f"{path}: it cannot be read as {kind} from row {row} on ({error}). Restore it.") from None
    progress(os.path.getsize(path) - reported)


def _record_batches(stream: BinaryIO, kind: str, keys: Collection[str] | None, optional: Collection[str]) -> Any:
    from pyarrow import ipc, parquet

    def chosen(names: list[str]) -> list[str]:
        missing = [key for key in keys or () if key not in names]
        if missing:
            raise DataError(f"{stream.name}: it has no column {listed(missing)}. Choose from {listed(names)}.")
        return [name for name in names if keys is None or name in keys or name in optional]

    if kind == "Parquet":
        table = parquet.ParquetFile(stream, buffer_size=_PARQUET_BUFFER_BYTES)
        return table.iter_batches(_TABLE_BATCH_ROWS, columns=chosen(table.schema_arrow.names))
    if peek(stream.name, 0, len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC:
        reader = ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = ipc.open_stream(stream)
    columns = chosen(reader.schema.names)
    return (batch.select(columns) for batch in batches)


def _as_written(value: Any, kind: Any) -> Any:
    """A value of this `pyarrow.DataType`, as it was before it was stored.

    Arrow gives each object the keys of all others, as nulls, or makes it a list of pairs. Where types are mixed,
    Hugging Face's `datasets` stores JSON text.
    """
    if value is not None and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        return {key: _as_written(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_written(item, kind.value_type) for item in value]
    return value
