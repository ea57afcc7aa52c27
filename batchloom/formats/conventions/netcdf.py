"""The CF conventions for packed values, missing values and times, and netCDF-4's dimensions that have no variable."""

import re
from fractions import Fraction

import cftime
import numpy as np

from batchloom.formats.array import Array, Meaning, Packing, TimeAxis
from batchloom.formats.container import Container
from batchloom.formats.conventions.metadata import Attributes
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.views import UnsignedView
from batchloom.released import old_defaults

# A variable that shares a dimension's name without being its coordinate is stored under this prefix.
SHADOWED_PREFIX = "_nc4_non_coord_"

_PLACEHOLDER_NAME = "This is a netCDF dimension but not a netCDF variable"
_PACKING_ATTRIBUTES = ("scale_factor", "add_offset")
_MISSING_ATTRIBUTES = ("_FillValue", "missing_value")
_NETCDF_ATTRIBUTES = ("_Netcdf4Coordinates", "_Netcdf4Dimid", "DIMENSION_LIST")  # a variable has one or another
_DEFAULT_FILLS = {
    **{f"i{size}": 1 - 2 ** (8 * size - 1) for size in (1, 2, 4)},
    **{f"u{size}": 2 ** (8 * size) - 1 for size in (1, 2, 4)},
    "i8": 2 - 2**63,
    "u8": 2**64 - 2,
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}
_NOT_A_TIME = -(2**63)  # xarray stores NumPy's NaT as it is, and names no fill value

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
# cftime's own parser silently drops an hour without minutes, and all below a microsecond.
_DATE = re.compile(
    r"(?P<year>\d{1,4})(-(?P<month>\d\d?)(-(?P<day>\d\d?))?)?"
    r"([T\s]+(?P<hour>\d\d?)(:(?P<minute>\d\d?)(:(?P<second>\d\d?(\.\d*)?))?)?)?"
    r"\s*(Z|UTC|GMT)?\s*((?P<sign>[-+]?)(?P<zone_hours>\d\d?)(:?(?P<zone_minutes>\d\d))?)?"
)

_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_JULIAN_DAY_OF_1970 = cftime.datetime(1970, 1, 1).toordinal()
_REMEDY = "Leave it out of `fields`, or set decode=False"


def is_placeholder(attributes: Attributes) -> bool:
    """Whether the array only stands for a dimension, so that its values are filler."""
    return attributes.text("NAME").startswith(_PLACEHOLDER_NAME)


def with_cf_meaning(container: Container, array: Array, attributes: Attributes, decode: bool | None) -> Array:
    """An array of integers or floats, with what the CF attributes say of it as its `meaning`.

    With `decode`, which None stands for, that undoes the packing. Otherwise it only names the fill values.
    """
    stated = [_missing_values(array, attributes.get(name)) for name in _MISSING_ATTRIBUTES if name in attributes]
    missing = tuple(dict.fromkeys(value for values in stated for value in values))
    array.meaning = Meaning(fill_values=missing)
    if decode is False or (decode is None and old_defaults()):
        return array

    is_packed = any(name in attributes for name in _PACKING_ATTRIBUTES)
    unsigned = array.dtype.kind == "i" and attributes.text("_Unsigned").lower() == "true"
    time = time_axis_of(array, attributes)
    if time is not None and array.dtype == np.int64:
        missing += (_NOT_A_TIME,)
    default_fill: tuple[int | float, ...] = ()
    if not old_defaults():
        if array.dtype.kind != "f" and not is_packed and time is None:  # as floats, large ids would be rounded
            return _unsigned_integers(array) if unsigned else array
        default_fill = _default_fill(container, array, attributes)

    is_stated = is_packed or unsigned or time is not None or bool(missing)
    if is_stated or default_fill:
        scale = one_number(array, attributes, "scale_factor", default=1.0)
        offset = one_number(array, attributes, "add_offset", default=0.0)
        array.meaning = Meaning(Packing(scale, offset, (*missing, *default_fill), unsigned, time, is_stated))
    return array


def _unsigned_integers(array: Array) -> Array:
    view = UnsignedView(array)
    fill_values = np.array(array.meaning.fill_values, array.dtype).astype(view.dtype)
    view.meaning = Meaning(fill_values=tuple(fill_values.tolist()))
    return view


def _default_fill(container: Container, array: Array, attributes: Attributes) -> tuple[int | float, ...]:
    """What netCDF writes in the gaps of a variable that has no `_FillValue`."""
    fill = _DEFAULT_FILLS.get(array.dtype.str[1:])
    if fill is None or "_FillValue" in attributes or not isinstance(container, HDF5Container):
        return ()
    if not any(name in attributes for name in _NETCDF_ATTRIBUTES):
        return ()
    # Bytes have few values to spare, so theirs counts only if the file was filled with it.
    if array.dtype.itemsize == 1 and container.fill_value(array.name) != fill:
        return ()
    return (np.array(fill, array.dtype).item(),)


def _numbers(value: object) -> list[int | float]:
    """The numbers in an attribute, which some writers give as text. Empty if it holds anything else."""
    try:
        values = np.ravel(np.asarray(value))
        return list((values if values.dtype.kind in "iuf" else values.astype(np.float64)).tolist())
    except (TypeError, ValueError):
        return []


def one_number(array: Array, attributes: Attributes, name: str, default: float) -> float:
    if name not in attributes:
        return default
    value = attributes.get(name)
    numbers = _numbers(value)
    if len(numbers) != 1 or not np.isfinite(numbers[0]):
        raise array.error(f"its {name} is {value!r:.100}, not one finite number. Correct it, or set decode=False")
    return float(numbers[0])


def _missing_values(array: Array, attribute: object) -> list[int | float]:
    """The stored values that an attribute marks as missing. NaN is left out, since it needs no decoding."""
    numbers = [number for number in _numbers(attribute) if not np.isnan(number)]
    if array.dtype.kind == "f":
        # The attribute may have a wider type than the array, so it is rounded as the values were.
        with np.errstate(over="ignore"):
            return list(np.array(numbers, np.float64).astype(array.dtype).tolist())

    limits = np.iinfo(array.dtype)
    in_range = [number for number in numbers if limits.min <= number <= limits.max]
    return [int(number) for number in in_range if number == int(number)]


def is_time(attributes: Attributes) -> bool:
    return _TIME_UNITS.fullmatch(attributes.text("units")) is not None


def time_axis_of(array: Array, attributes: Attributes) -> TimeAxis | None:
    """The unit and the epoch of an array of times. None if its `units` are not those of a time."""
    units = _TIME_UNITS.fullmatch(attributes.text("units"))
    if units is None:
        return None

    calendar = attributes.text("calendar").lower() or "standard"
    if calendar not in _REAL_CALENDARS:
        raise array.error(f"its calendar {calendar!r} has no fixed relation to the time since 1970. {_REMEDY}")

    name = units["unit"].lower()
    singular = name if name in _NANOSECONDS_BY_UNIT else name.removesuffix("s")
    if singular not in _NANOSECONDS_BY_UNIT:
        raise array.error(f"it counts time in {name!r}, which have no fixed length. {_REMEDY}")

    try:
        epoch = _nanoseconds_since_1970(units["date"], calendar)
    except ValueError as error:
        raise array.error(f"its units {units.string!r:.100} name no date ({error}). {_REMEDY}") from None
    return TimeAxis(_NANOSECONDS_BY_UNIT[singular], epoch)


def _nanoseconds_since_1970(text: str, calendar: str) -> int:
    match = _DATE.fullmatch(text)
    if match is None:
        raise ValueError("it is not year-month-day hour:minute:second")
    date_parts = match.groupdict(default="1")
    time_parts = match.groupdict(default="0")

    year, month, day = (int(date_parts[name]) for name in ("year", "month", "day"))
    if year == 0:
        raise ValueError("there is no year 0")
    days = cftime.datetime(year, month, day, calendar=calendar).toordinal() - _JULIAN_DAY_OF_1970

    time_of_day = int(time_parts["hour"]) * _HOUR + int(time_parts["minute"]) * _MINUTE
    time_of_day += round(Fraction(time_parts["second"]) * _SECOND)

    zone_offset = int(time_parts["zone_hours"]) * _HOUR + int(time_parts["zone_minutes"]) * _MINUTE
    if match["sign"] == "-":
        zone_offset = -zone_offset
    return days * _DAY + time_of_day - zone_offset
