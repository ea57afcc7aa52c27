"""A source's `where`: conditions on rows. They are parsed, never evaluated as code."""

import contextlib
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from batchloom.errors import listed
from batchloom.released import old_defaults

_ORDERINGS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_EQUALITY_AS_MEMBERSHIP = {"==": "in", "!=": "not in"}
_BOOLEANS = {"true": 1, "false": 0}

# Every repetition is possessive, so that the time to refuse a text grows only with its length.
_QUOTED = r"""(?:"[^"]*+"|'[^']*+')"""
_WORD = r"""[^\s"',\[\]()<>=!&|]++"""
_VALUE = rf"(?:{_QUOTED}|{_WORD}(?:\s++{_WORD})*+)"  # unquoted, it may hold spaces, but no quotes, commas or operators
_CONDITION = re.compile(
    rf"""\s*+(?P<name>(?!\(|\))[^\s<>=!]++(?:\s++[^\s<>=!]++)*?)
    (?: \s*+(?P<comparison><=|>=|==|!=|<|>)\s*+(?P<value>{_VALUE})
      | \s++(?P<membership>not\s++in|in)\s*+\[(?P<values>\s*+{_VALUE}\s*+(?:,\s*+{_VALUE}\s*+)*+,?\s*+)\]
      | \s++is\s++finite
    )\s*+""",
    re.VERBOSE,
)
_LISTED_VALUE = re.compile(_VALUE)
_LEAST_NANOSECONDS = 10**13  # a smaller number would be within hours of 1970, so it is meant in the stored units
_MISSING_TIME = np.iinfo(np.int64).min
_DATE = re.compile(
    r"(?P<year>\d{4})[-/](?P<month>\d\d?)(?:[-/](?P<day>\d\d?)(?:[T ](?P<hour>\d\d?)(?P<rest>[:Z+-].*)?)?)?", re.ASCII
)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d)?")  # as a number, it would be early in 1970
_CONNECTIVE = re.compile(r"\s(and|or)\s")


class UnfitCondition(Exception):
    """A condition does not suit the values of its field. The message says why."""


@dataclass(frozen=True)
class Condition:
    """One test of one field, such as `pt > 20000`."""

    text: str  # as the user wrote it
    name: str  # the field's key or path
    test: str  # "<", "<=", ">", ">=", "in", "not in" or "is finite"
    operands: tuple[str, ...] = ()
    on_times: bool = False  # then the least int64 is a missing time, which is no time's equal, earlier or later

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Whether it holds for each row. The values are numbers or `str`."""
        values = values.reshape(len(values), -1)
        if self.on_times and self.test != "not in":
            return replace(self, on_times=False).holds(values) & (values != _MISSING_TIME).all(axis=1)
        if self.test == "is finite":
            if values.dtype.kind not in "biufc":
                raise UnfitCondition("it holds no numbers")
            return np.isfinite(values).all(axis=1)

        column = _only_column(values)
        is_numeric = column.dtype.kind in "biuf"
        operands: Sequence[Any] = list(map(_parse_number, self.operands)) if is_numeric else self.operands
        if self.test in _ORDERINGS:
            if not is_numeric:
                column, operands = _as_dates(column), [_parse_date(operands[0])]
            compare = _ORDERINGS[self.test]
            return compare(column, operands[0])

        is_member = _is_among(column, operands)
        if not (is_numeric or old_defaults()) and all(map(_is_whole_date, operands)):
            with contextlib.suppress(UnfitCondition):  # text that is dates may spell them otherwise
                is_member = np.isin(_as_dates(column), np.array(list(map(_parse_date, operands))))
        return is_member if self.test == "in" else ~is_member

    def holds_for_codes(self, codes: np.ndarray, names: Sequence[Any]) -> np.ndarray:
        """As `holds`, for categories. They are compared by name, and a missing one equals nothing."""
        codes = codes.reshape(len(codes), -1)
        if self.test == "is finite":
            return codes.min(axis=1) >= 0
        column = _only_column(codes).astype(np.int64)

        # Test each name once. The table has one more entry at its end, for all codes that have no name.
        holds_by_code = np.full(len(names) + 1, self.test == "not in")
        named_codes = np.array([code for code, name in enumerate(names) if name is not None], np.int64)
        holds_by_code[named_codes] = self.holds(np.array([names[code] for code in named_codes]))

        in_range = (column >= 0) & (column < len(names))
        return holds_by_code[np.where(in_range, column, -1)]

    def check_names(self, names: Sequence[Any]) -> None:
        """Refuse operands that are none of the categories. With `!=`, a misspelt one would leave nothing out."""
        if self.test in _ORDERINGS or not all(isinstance(name, str | None) for name in names):
            return
        known = set(names) - {None}
        unknown = [operand for operand in self.operands if operand not in known]
        if known and unknown and all(map(_is_whole_date, unknown)):
            texts = np.array(list(known))
            unknown = [date for date in unknown if not replace(self, test="in", operands=(date,)).holds(texts).any()]
        if unknown:
            raise UnfitCondition(f"it has no category {listed(unknown)}. Its categories: {listed(names)}")

    def for_times(self, dtype: np.dtype, is_decoded: bool) -> "Condition":
        """The same condition on the counts of a datetime64 type. `is_decoded` says that the file stores others."""
        for text in self.operands if not old_defaults() else ():
            is_year = re.fullmatch(r"[12]\d{3}", text) and np.datetime_data(dtype)[0] not in "YMWD"
            is_in_stored_units = is_decoded and _is_number(text) and 0 < abs(float(text)) < _LEAST_NANOSECONDS
            if is_year or is_in_stored_units or _COMPACT_DATE.fullmatch(text):
                as_stored = ", or set decode=False to compare stored numbers" if is_decoded else ""
                raise UnfitCondition(f"it holds times. Give a date like 2020-01-31{as_stored}")
        counts = tuple(text if _is_number(text) else _count_of(text, dtype) for text in self.operands)
        return replace(self, operands=counts, on_times=not old_defaults())


def parse_where(where: Any) -> list[Condition]:
    """The conditions that a row must all meet, from None, one string or a list of them."""
    if where is None:
        return []
    texts = where if isinstance(where, list) else [where]
    return [_parse_condition(text) for text in texts]


def _parse_condition(text: Any) -> Condition:
    match = _CONDITION.fullmatch(text) if isinstance(text, str) else None
    if match is None or _has_connective(text):
        raise ValueError(
            f"where={text!r:.200} is not valid. Give a condition like 'pt > 20000', 'tissue in [lung, liver]' or "
            "'energy is finite', or a list of them that must all hold. Quote text that has signs or commas."
        )

    if match["membership"]:
        test = " ".join(match["membership"].split())
        values = _LISTED_VALUE.findall(match["values"])
    elif match["comparison"]:
        test = _EQUALITY_AS_MEMBERSHIP.get(match["comparison"], match["comparison"])
        values = [match["value"]]
    else:
        test = "is finite"
        values = []
    return Condition(text, match["name"], test, operands=tuple(map(_unquoted, values)))


def _has_connective(text: str) -> bool:
    """Whether `and` or `or` stands outside quotes, where it would pass for part of a name or a value."""
    outside_quotes = re.sub(_QUOTED, "", text)
    return _CONNECTIVE.search(outside_quotes) is not None


def _unquoted(value: str) -> str:
    return value[1:-1] if value[0] in "'\"" else value


def _only_column(values: np.ndarray) -> np.ndarray:
    width = values.shape[1]
    if width != 1:
        raise UnfitCondition(f"each row has {width} values. Name a field with one, as `select` can make")
    return values[:, 0]


def _is_among(column: np.ndarray, operands: Sequence[Any]) -> np.ndarray:
    """Whether each value equals any operand. Numbers are compared in the column's own type."""
    if column.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.isin(column, np.array(operands, column.dtype))
    if column.dtype.kind not in "biu":
        return np.fromiter(map(set(operands).__contains__, column.tolist()), bool, len(column))

    integers = column.astype(np.uint8) if column.dtype.kind == "b" else column
    limits = np.iinfo(integers.dtype)
    possible = [int(number) for number in operands if limits.min <= number <= limits.max and number == int(number)]
    return np.isin(integers, np.array(possible, integers.dtype))


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _is_whole_date(text: str) -> bool:
    match = _DATE.fullmatch(text)
    return bool(match and match["day"])


def _parse_date(text: Any) -> np.datetime64:
    """From ISO 8601, also with `/` or without leading zeros. A time without an offset is taken as the data has it."""
    match = _DATE.fullmatch(text)
    with contextlib.suppress(ValueError, OverflowError):
        if match:
            day = f"{match['year']}-{int(match['month']):02}-{int(match['day'] or 1):02}"
            date = datetime.fromisoformat(f"{day}T{match['hour'] or 0:0>2}{match['rest'] or ''}")
            return np.datetime64(date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date, "us")
    raise UnfitCondition(f"{text!r} is no date like 2020-01-31 or 2020-01-31T06:00, with the year first")


def _as_dates(texts: np.ndarray) -> np.ndarray:
    """Text has an order only if it is dates. An empty one is missing."""
    names, numbers = np.unique(texts, return_inverse=True)
    try:
        return np.array([_parse_date(name) if name else "NaT" for name in names.tolist()], "datetime64[us]")[numbers]
    except UnfitCondition as problem:
        raise UnfitCondition(f"it holds text, which has no order, since {problem}. Use ==, !=, in or not in") from None


def _count_of(text: str, dtype: np.dtype) -> str:
    """A date in the unit of a datetime64 type. One that lies between two counts gets a half."""
    date = _parse_date(text)
    if np.datetime_data(dtype)[0] == "ns":  # in Python's integers, since it may lie outside the range of int64
        return str(1000 * int(date.astype(np.int64)))
    count = date.astype(dtype)
    return str(int(count.astype(np.int64)) + (0 if count == date else 0.5))


def _parse_number(text: str) -> float:
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    try:
        return int(text)  # before float, which would round a large id
    except ValueError:
        pass

    try:
        number = float(text)
    except ValueError:
        raise UnfitCondition(f"it holds numbers, and {text!r} is none") from None
    if math.isnan(number):
        raise UnfitCondition("nothing compares to NaN. Use 'is finite'")
    return number
