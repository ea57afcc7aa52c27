"""What a file says that its stored numbers stand for."""

from dataclasses import dataclass
from typing import NamedTuple

Name = str | int | float  # of a category; pandas allows numbers


class TimeAxis(NamedTuple):
    """CF's `hours since 1900-01-01`, in nanoseconds."""

    unit: int
    epoch: int  # from 1970; it may lie beyond int64


@dataclass(frozen=True)
class Packing:
    """The CF conventions: a value is `stored * scale + offset`, unless `stored` is among `missing`."""

    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[int | float, ...] = ()
    unsigned: bool = False  # signed integers hold unsigned bits
    time: TimeAxis | None = None


@dataclass(frozen=True)
class Meaning:
    """It holds for each element alike, and so for every view of an array."""

    packing: Packing | None = None  # to be undone
    names: tuple[tuple[int, Name], ...] | None = None  # each code with its name, in order of code
    fill_values: tuple[int | float, ...] = ()  # stored values that mark gaps, and reach the batch as they are
    unapplied: tuple[str, ...] = ()  # the attributes that `decode=True` would apply
    time_unit: str = ""  # the type that a datetime64 or timedelta64 was stored as
