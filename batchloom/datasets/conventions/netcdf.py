"""netCDF-4: dimensions without variables, and the CF conventions' packing, gaps and times."""

import datetime
import re
from fractions import Fraction

import numpy as np

from batchloom.datasets.conventions.metadata import Attributes
from batchloom.formats.array import Array
from batchloom.formats.meaning import Meaning, Packing, TimeAxis

# A variable that shares a dimension's name without being its coordinate is stored under this prefix.
SHADOWED_PREFIX = "_nc4_non_coord_"
_PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable"
_GAP_ATTRIBUTES = ("_FillValue", "missing_value")

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_UNITS = {
    **dict.fromkeys(("nanosecond", "nsec", "ns"), 1),
    **dict.fromkeys(("microsecond", "microsec", "usec", "us"), 10**3),
    **dict.fromkeys(("millisecond", "millisec", "msec", "ms"), 10**6),
    **dict.fromkeys(("second", "sec", "s"), _SECOND),
    **dict.fromkeys(("minute", "min"), 60 * _SECOND),
    **dict.fromkeys(("hour", "hr", "h"), 3600 * _SECOND),
    **dict.fromkeys(("day", "d"), _DAY),
    "week": 7 * _DAY,
}
_TIME_UNITS = re.compile(r"\s*(?P<unit>[a-z]+)\s+since\s+(?P<date>\d.*?)\s*", re.IGNORECASE)
_DATE = re.compile(
    r"(?P<year>\d{1,4})(-(?P<month>\d\d?)(-(?P<day>\d\d?))?)?"
    r"([T\s]+(?P<hour>\d\d?)(:(?P<minute>\d\d?)(:(?P<second>\d\d?(\.\d*)?))?)?)?"
    r"\s*(Z|UTC|GMT)?\s*((?P<sign>[-+]?)(?P<zone_hours>\d\d?)(:?(?P<zone_minutes>\d\d))?)?"
)
_MIXED_CALENDARS = ("", "standard", "gregorian")  # Julian until the reform
_REFORM = (1582, 10, 15)
_FIRST_OF_1970 = datetime.date(1970, 1, 1).toordinal()


def is_placeholder(attributes: Attributes) -> bool:
    return attributes.text("NAME").startswith(_PLACEHOLDER)


def cf_meaning(array: Array, attributes: Attributes, decode: bool | None) -> Meaning:
    """For an array of integers or floats."""
    gaps = {name: _gaps(array, attributes.get(name)) for name in _GAP_ATTRIBUTES if name in attributes}
    missing = tuple(dict.fromkeys(value for values in gaps.values() for value in values))
    unsigned = array.dtype.kind == "i" and attributes.text("_Unsigned").lower() == "true"
    found = [name for name in ("scale_factor", "add_offset") if name in attributes]
    found += [name for name, values in gaps.items() if values]
    if unsigned:
        found.append("_Unsigned")
    if not decode:
        return Meaning(fill_values=missing, unapplied=tuple(found) if decode is None else ())
    time = _time_axis(array, attributes)
    if not found and time is None:
        return Meaning()
    scale = _number(array, attributes, "scale_factor", 1.0)
    offset = _number(array, attributes, "add_offset", 0.0)
    return Meaning(Packing(scale, offset, missing, unsigned, time))


def _numbers(value: object) -> list[int | float]:
    """Some writers give numbers as text."""
    values = np.ravel(np.asarray(value))
    try:
        return list(values.tolist() if values.dtype.kind in "iuf" else values.astype(np.float64).tolist())
    except (TypeError, ValueError):
        return []


def _number(array: Array, attributes: Attributes, name: str, default: float) -> float:
    if name not in attributes:
        return default
    numbers = _numbers(attributes.get(name))
    if len(numbers) != 1 or not np.isfinite(numbers[0]):
        raise array.error(
            f"its {name} is {attributes.get(name)!r:.100}, not one finite number. Correct it, or set decode=False"
        )
    return float(numbers[0])


def _gaps(array: Array, value: object) -> list[int | float]:
    """The stored values that an attribute marks as missing. NaN is no such mark, as it says so itself."""
    numbers = [number for number in _numbers(value) if not np.isnan(number)]
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return list(np.array(numbers, np.float64).astype(array.dtype).tolist())
    limits = np.iinfo(array.dtype)
    return [int(number) for number in numbers if limits.min <= number <= limits.max and number == int(number)]


def _time_axis(array: Array, attributes: Attributes) -> TimeAxis | None:
    units = _TIME_UNITS.fullmatch(attributes.text("units"))
    if units is None:
        return None
    remedy = "Leave it out of `fields`, or set decode=False"
    calendar = attributes.text("calendar").lower()
    if calendar not in (*_MIXED_CALENDARS, "proleptic_gregorian"):
        raise array.error(f"its calendar {calendar!r} has no fixed relation to the time since 1970. {remedy}")
    name = units["unit"].lower()
    unit = _UNITS.get(name) or _UNITS.get(name.removesuffix("s"))
    if unit is None:
        raise array.error(f"it counts time in {name!r}, which have no fixed length. {remedy}")
    try:
        return TimeAxis(unit, _epoch(units["date"], calendar in _MIXED_CALENDARS))
    except ValueError as error:
        raise array.error(f"its units {units.string!r:.100} name no date ({error}). {remedy}") from None


def _epoch(text: str, mixed_calendar: bool) -> int:
    date = _DATE.fullmatch(text)
    if date is None:
        raise ValueError("it is not year-month-day hour:minute:second")
    year = int(date["year"])
    month = int(date["month"] or 1)
    day = int(date["day"] or 1)
    days = datetime.date(year, month, day).toordinal() - _FIRST_OF_1970
    if mixed_calendar and (year, month, day) < _REFORM:
        days += _julian_lag(year, month)
    minutes = 60 * int(date["hour"] or 0) + int(date["minute"] or 0)
    zone = 60 * int(date["zone_hours"] or 0) + int(date["zone_minutes"] or 0)
    minutes += zone if date["sign"] == "-" else -zone
    return days * _DAY + round((60 * minutes + Fraction(date["second"] or 0)) * _SECOND)


def _julian_lag(year: int, month: int) -> int:
    """How many days a Julian date comes after the Gregorian one of the same name. They agreed in the third century."""
    centuries = (year if month > 2 else year - 1) // 100
    return centuries - centuries // 4 - 2
