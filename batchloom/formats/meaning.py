"""What a file says that its stored numbers stand for."""

from dataclasses import dataclass
from typing import NamedTuple

Name = str | int | float  # the name of a category, for which pandas allows numbers too


class TimeAxis(NamedTuple):
    """The units of a time in the CF conventions, such as `hours since 1900-01-01`."""

    unit: int  # in nanoseconds
    epoch: int  # in nanoseconds from 1970, which may not fit int64


@dataclass(frozen=True)
class Packing:
    """How the CF conventions pack values: each is `stored * scale + offset`, unless `stored` is among `missing`."""

    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[int | float, ...] = ()
    unsigned: bool = False  # whether the stored signed integers are to be read as unsigned
    time: TimeAxis | None = None
    stated: bool = True  # False if it only stands for netCDF's default fill value


@dataclass(frozen=True)
class Meaning:
    """What the numbers of one array stand for. It applies to each element alike, so views share their array's."""

    packing: Packing | None = None  # to be undone after reading
    names: tuple[tuple[int, Name], ...] | None = None  # of categories: each code with its name, in order of code
    fill_values: tuple[int | float, ...] = ()  # stored values that mark gaps, and reach the batch as they are
    time_unit: str = ""  # the type that a datetime64 or timedelta64 was stored as
