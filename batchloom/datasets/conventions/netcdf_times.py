"""The CF conventions' units of time, such as `hours since 1900-01-01`, in nanoseconds."""

import datetime
import re
from fractions import Fraction

from batchloom.datasets.conventions.metadata import Attributes
from batchloom.formats.array import Array
from batchloom.formats.meaning import TimeAxis

_SECOND = 10**9
_MINUTE = 60 * _SECOND
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_NANOSECONDS_BY_UNIT = {
    **dict.fromkeys(("nanosecond", "nsec", "ns"), 1),
    **dict.fromkeys(("microsecond", "microsec", "usec", "us"), 10**3),
    **dict.fromkeys(("millisecond", "millisec", "msec", "ms"), 10**6),
    **dict.fromkeys(("second", "sec", "s"), _SECOND),
    **dict.fromkeys(("minute", "min"), _MINUTE),
    **dict.fromkeys(("hour", "hr", "h"), _HOUR),
    **dict.fromkeys(("day", "d"), _DAY),
    "week": 7 * _DAY,
}

_TIME_UNITS = re.compile(r"\s*(?P<unit>[a-z]+)\s+since\s+(?P<date>\d.*?)\s*", re.IGNORECASE)
_DATE = re.compile(
    r"(?P<year>\d{1,4})(-(?P<month>\d\d?)(-(?P<day>\d\d?))?)?"
    r"([T\s]+(?P<hour>\d\d?)(:(?P<minute>\d\d?)(:(?P<second>\d\d?(\.\d*)?))?)?)?"
    r"\s*(Z|UTC|GMT)?\s*((?P<sign>[-+]?)(?P<zone_hours>\d\d?)(:?(?P<zone_minutes>\d\d))?)?"
)

_MIXED_CALENDARS = ("", "standard", "gregorian")  # Julian before the first Gregorian day
_FIRST_GREGORIAN_DAY = datetime.date(1582, 10, 15)
_UNIX_EPOCH = datetime.date(1970, 1, 1)
_REMEDY = "Leave it out of `fields`, or set decode=False"


def is_time(attributes: Attributes) -> bool:
    return _TIME_UNITS.fullmatch(attributes.text("units")) is not None


def time_axis_of(array: Array, attributes: Attributes) -> TimeAxis | None:
    """The unit and the epoch of an array of times. None if its `units` are not those of a time."""
    units = _TIME_UNITS.fullmatch(attributes.text("units"))
    if units is None:
        return None

    calendar = attributes.text("calendar").lower()
    if calendar not in (*_MIXED_CALENDARS, "proleptic_gregorian"):
        raise array.error(f"its calendar {calendar!r} has no fixed relation to the time since 1970. {_REMEDY}")

    name = units["unit"].lower()
    singular = name if name in _NANOSECONDS_BY_UNIT else name.removesuffix("s")
    if singular not in _NANOSECONDS_BY_UNIT:
        raise array.error(f"it counts time in {name!r}, which have no fixed length. {_REMEDY}")

    try:
        epoch = _nanoseconds_since_1970(units["date"], mixed_calendar=calendar in _MIXED_CALENDARS)
    except ValueError as error:
        raise array.error(f"its units {units.string!r:.100} name no date ({error}). {_REMEDY}") from None
    return TimeAxis(_NANOSECONDS_BY_UNIT[singular], epoch)


def _nanoseconds_since_1970(text: str, mixed_calendar: bool) -> int:
    match = _DATE.fullmatch(text)
    if match is None:
        raise ValueError("it is not year-month-day hour:minute:second")
    date_parts = match.groupdict(default="1")
    time_parts = match.groupdict(default="0")

    date = datetime.date(int(date_parts["year"]), int(date_parts["month"]), int(date_parts["day"]))
    days = (date - _UNIX_EPOCH).days
    if mixed_calendar and date < _FIRST_GREGORIAN_DAY:
        days += _julian_lag(date)

    time_of_day = int(time_parts["hour"]) * _HOUR + int(time_parts["minute"]) * _MINUTE
    time_of_day += round(Fraction(time_parts["second"]) * _SECOND)

    zone_offset = int(time_parts["zone_hours"]) * _HOUR + int(time_parts["zone_minutes"]) * _MINUTE
    if match["sign"] == "-":
        zone_offset = -zone_offset
    return days * _DAY + time_of_day - zone_offset


def _julian_lag(date: datetime.date) -> int:
    """How many days a Julian date comes after the Gregorian one of the same name."""
    # The Julian calendar has a leap day in three more century years out of four, at the end of February.
    year = date.year if date.month > 2 else date.year - 1
    centuries = year // 100
    extra_leap_days = centuries - centuries // 4
    return extra_leap_days - 2  # the calendars agreed in the third century, after two such days
