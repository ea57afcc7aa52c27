"""A source's `table`: a CSV or Parquet file as people save it, and the row in it for a name."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from batchloom.config_values import launch_folder, with_split_name
from batchloom.errors import DataError, listed
from batchloom.sizes import GIB, format_bytes
from batchloom.storage.files import File, Unreadable
from batchloom.storage.list_files import decode_text
from batchloom.storage.locations import located
from batchloom.storage.store import Store

_MAX_BYTES = 1 * GIB  # it is held whole, as Python objects
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100
_AMBIGUOUS = -1

_SUFFIX = re.compile(r"(?<=[^/])\.[A-Za-z][A-Za-z0-9]{0,7}$")
_INTEGER = re.compile(r"[+-]?\d{1,18}", re.ASCII)
_DECIMAL = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)", re.ASCII | re.IGNORECASE)
_WITH_COMMA = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,.' \xa0\u202f]\d{3})+([,.]\d+)?", re.ASCII)
_ADORNED = re.compile(r"[(\u2212+-]?[$€£]?\d+([.,\uff0e]\d+)? ?[)%€-]?")  # as spreadsheets show numbers
_NO_NUMBER = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "."}
_BOOLEANS = {"true": True, "false": False}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class Cells(NamedTuple):
    """One column, with its type worked out."""

    values: np.ndarray  # numbers, booleans, or codes with -1 for an empty cell
    is_empty: np.ndarray  # where numbers or booleans lack a value
    categories: list[str] | None = None

    def at(self, rows: np.ndarray) -> np.ndarray:
        """These rows. Numbers become floats if one of them is missing."""
        if self.categories is None and self.is_empty[rows].any():
            return np.where(self.is_empty[rows], np.nan, self.values[rows])
        return self.values[rows]


class SideTable:
    """The columns of a table, one of which has a distinct name in each row."""

    def __init__(self, options: Any, split: str) -> None:
        is_valid = isinstance(options, Mapping) and options.keys() == {"path", "key"}
        if not (is_valid and all(isinstance(value, str) and value for value in options.values())):
            raise ValueError(
                "`table` must have the `path` of a CSV or Parquet file, and the `key`, which is its column of names: "
                "{path: labels.csv, key: slide_id}."
            )
        path = options["path"]
        self.path = located(with_split_name(path, split) if "{split}" in path else path, launch_folder())
        self.file = File.at(self.path)
        self.key = options["key"]

        content = self._content()
        self._is_text = not content.startswith(b"PAR1")
        self.columns, self._cells = self._read_text(content) if self._is_text else self._read_parquet(content)
        self.names = [_as_name(cell) for cell in self.cells(self.key)]
        self._row_by_name = self._index()
        self._depths = sorted({name.count("/") + 1 for name in self.names}, reverse=True)

    def error(self, cause: str, column: str | None = None) -> DataError:
        return DataError(f"{self.path}: {cause}.", file=str(self.path), field=column)

    # Columns.

    def has(self, column: str) -> bool:
        return bool(self._places_of(column))

    def cells(self, column: str) -> list[Any]:
        places = self._places_of(column)
        if len(places) != 1:
            problem = "several columns" if places else "no column"
            raise self.error(f"it has {problem} {column!r}. Its columns: {listed(self.columns)}", column)
        cells = self._cells[places[0]]
        return cells if self._is_text else cells.to_pylist()

    def typed(self, column: str) -> list[Any]:
        """Its cells as numbers, as booleans or as text. An empty one is None."""
        cells = self.cells(column)
        if self._is_text:
            typed = self._parsed(column, set(cells))
            return [typed.get(cell) for cell in cells]
        if any(isinstance(cell, list | dict | bytes) for cell in cells):
            raise self.error(f"its column {column!r} holds neither numbers nor text. Name another", column)
        return [cell if isinstance(cell, int | float | None) else _as_scalar(cell) for cell in cells]

    def _places_of(self, column: str) -> list[int]:
        exact = [place for place, name in enumerate(self.columns) if name == column]
        return exact or [place for place, name in enumerate(self.columns) if _heading(name) == _heading(column)]

    def _parsed(self, column: str, texts: set[str]) -> dict[str, Any]:
        """The value of each text that is not empty."""
        given = sorted(text for text in texts - {""} if text.lower() not in _NO_NUMBER)
        if given and all(text.lower() in _BOOLEANS for text in given):
            return {text: _BOOLEANS[text.lower()] for text in given}
        if all(map(_INTEGER.fullmatch, given)):
            return {text: int(text) for text in given}

        numbers = [text for text in given if _DECIMAL.fullmatch(text)]
        if len(numbers) == len(given) and not all(map(str.isdigit, numbers)):  # very long ones are names
            with_points = [text for text in numbers if "." in text]
            if self._separator == ";" and with_points and all(map(_THOUSANDS.fullmatch, with_points)):
                cause = f"its column {column!r} has {with_points[0]!r}, whose point may mark decimals or thousands"
                raise self.error(f"{cause}. Write thousands without it, or separate the columns by commas", column)
            return {text: float(text) for text in given}
        with_commas = [text for text in given if _WITH_COMMA.fullmatch(text)]
        has_only_commas = len(with_commas) + sum(map(bool, map(_INTEGER.fullmatch, numbers))) == len(given)
        if has_only_commas and not all(map(_THOUSANDS.fullmatch, with_commas)):
            return {text: float(text.replace(",", ".")) for text in given}

        self._check_text(column, given, set(numbers))
        return {text: _tidied(text) for text in texts if text}

    def _check_text(self, column: str, texts: list[str], numbers: set[str]) -> None:
        """Refuse what would pass for categories, but is hardly meant as such."""
        others = [text for text in texts if text not in numbers]
        are_amounts = len(numbers) > len(others) and any("." in text for text in numbers)
        forms = (_THOUSANDS, _WITH_COMMA, _ADORNED)
        are_formatted = all(any(form.fullmatch(text) for form in forms) for text in others)
        if others and (are_amounts or are_formatted):
            cause = f"its column {column!r} has {max(others, key=len)!r}, which is no plain number"
            raise self.error(f"{cause}. Write numbers like 1234.5, and leave unknown ones empty", column)

        spellings: dict[str, str] = {}
        for text in texts:
            if _UNDECODED_BYTE.search(text):
                raise self.error(f"its column {column!r} has {text!a}, which is not UTF-8. Save it as UTF-8", column)
            tidy = _tidied(text)
            other = spellings.setdefault(unicodedata.normalize("NFKC", tidy).casefold().rstrip("."), tidy)
            if other != tidy and len(tidy) > 2:  # Aa and AA are two genotypes
                raise self.error(f"its column {column!r} has both {other!r} and {text!r}. Spell them alike", column)

    # Rows.

    def row_of(self, file: str, inside: str = "") -> int | None:
        """The row for a file, or for a path inside it. It may be named by as many of its last names as is needed."""
        stem = _SUFFIX.sub("", file)
        paths = dict.fromkeys(f"{spelling}/{inside}".strip("/") for spelling in (file, stem, _SUFFIX.sub("", stem)))
        ends = [["/".join(path.split("/")[-depth:]) for path in paths] for depth in self._depths]
        for names in ends:
            for name in names:
                if name in self._row_by_name:
                    return self._row_by_name[name]
        for names in ends:
            for name in names[:2]:
                row = self._row_by_loose_name.get(_loosely(name), _AMBIGUOUS)
                if row != _AMBIGUOUS:
                    return row
        return None

    def _index(self) -> dict[str, int]:
        rows: dict[str, int] = {}
        for row, name in enumerate(self.names):
            if not name:
                place = f"the row after {self.names[row - 1]!r}" if row else "its first row"
                raise self.error(f"{place} has no {self.key!r}. Fill it in, or remove the row", self.key)
            if rows.setdefault(name, row) != row:
                raise self.error(f"it has several rows whose {self.key!r} is {name!r}. Keep one", self.key)
        return rows

    @cached_property
    def _row_by_loose_name(self) -> dict[str, int]:
        """A name may have another suffix or letter case than its file, and spreadsheets drop leading zeros."""
        rows: dict[str, int] = {}
        for row, name in enumerate(self.names):
            for spelling in {_loosely(name), _loosely(_SUFFIX.sub("", name))}:
                rows[spelling] = _AMBIGUOUS if spelling in rows else row
        return rows

    # The file.

    def _content(self) -> bytes:
        if self.file.size > _MAX_BYTES:
            raise self.error(f"a `table` may have {format_bytes(_MAX_BYTES)}. Keep only the columns that you need")
        try:
            with Store() as store, store.stream(self.file) as stream:
                return stream.read()
        except (OSError, Unreadable) as error:
            raise self.error(f"it cannot be read ({error}). Give `table` the path of one file") from error

    def _read_parquet(self, content: bytes) -> tuple[list[str], Sequence[Any]]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise self.error("reading Parquet needs pyarrow. Run: pip install 'batchloom[parquet]'") from None
        try:
            table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read(use_threads=False)
        except (pyarrow.ArrowException, OSError) as error:
            raise self.error(f"it is damaged ({error}). Restore the file") from error
        return table.column_names, table.columns

    def _read_text(self, content: bytes) -> tuple[list[str], Sequence[Any]]:
        try:
            text = decode_text(content)
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise self.error(
                "it has bytes that no text has, so it is neither CSV nor Parquet. Save it as one, uncompressed"
            )

        lines = io.StringIO(text).readlines()
        start, self._separator = self._find_header(lines)
        header, *rows = self._rows(lines, start, self._separator)
        return header, [[row[place] for row in rows] for place in range(len(header))]

    def _find_header(self, lines: list[str]) -> tuple[int, str]:
        """The number and the separator of the first of the widest lines that have the key. A title may come before."""
        found = []
        for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
            for separator in _SEPARATORS:
                headings = [_heading(cell) for cell in line.split(separator)]
                if _heading(self.key) in headings:
                    found.append((sum(map(bool, headings)), number, separator))
        if not found:
            first = next((line.strip() for line in lines if line.strip()), "")
            cause = f"it has no column {self.key!r}, which is its `key`. Its first line is {first[:200]!r}"
            raise self.error(cause, self.key)
        return max(found, key=lambda header: header[0])[1:]

    def _rows(self, lines: list[str], start: int, separator: str) -> Iterator[list[str]]:
        """The header, and then each row that has something, with as many cells."""
        space_after_quote = re.compile(rf'(?<=") +(?=[{separator}\n])')
        trimmed = (space_after_quote.sub("", line) for line in lines[start:])
        reader = csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True)
        header: list[str] = []
        try:
            for cells in reader:
                row = [cell.strip() for cell in cells]
                if not any(row) or row == header:  # tables that were joined repeat it
                    continue
                header = header or row
                if any(row[len(header) :]):
                    raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
                yield row + [""] * (len(header) - len(row))
        except csv.Error as error:
            line = start + reader.line_num
            raise self.error(f"line {line} is malformed: {error}. Quote cells that have {separator!r}") from None


def cells_of(tables: Sequence[SideTable], column: str) -> Cells:
    """A column of these tables, end to end. Categories are sorted, and come from all rows, so that splits agree."""
    typed = [table.typed(column) for table in tables]
    cells = [cell for own in typed for cell in own]
    is_empty = np.array([cell is None for cell in cells], bool)
    categories = sorted({cell for cell in cells if isinstance(cell, str)})
    if not categories:
        return Cells(np.array([False if cell is None else cell for cell in cells]), is_empty)

    for table, own in zip(tables, typed, strict=True):
        if not all(isinstance(cell, str | None) for cell in own):
            raise table.error(
                f"its column {column!r} has numbers, but another table has text. Write them alike", column
            )
    codes = {name: code for code, name in enumerate(categories)}
    return Cells(np.array([codes.get(cell, -1) for cell in cells], np.int64), is_empty, categories)


def _tidied(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _heading(text: str) -> str:
    return re.sub(r"[\s_-]+", " ", text.strip().strip('"').strip()).casefold()


def _as_scalar(cell: Any) -> float | str | None:
    """One of Parquet's decimals, dates or texts."""
    return float(cell) if hasattr(cell, "__float__") else str(cell) or None


def _as_name(cell: Any) -> str:
    return "" if cell is None else str(cell).replace("\\", "/").removeprefix("./").strip("/")


def _loosely(name: str) -> str:
    number = re.fullmatch(r"0*(\d+)(\.0)?", name)
    return number[1] if number else unicodedata.normalize("NFC", name).casefold()
