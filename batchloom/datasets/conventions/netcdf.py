"""netCDF-4's dimensions that have no variable, and the CF conventions for packed and missing values."""

import numpy as np

from batchloom.datasets.conventions.metadata import Attributes
from batchloom.datasets.conventions.netcdf_times import time_axis_of
from batchloom.formats.array import Array
from batchloom.formats.meaning import Meaning, Packing

# A variable that shares a dimension's name without being its coordinate is stored under this prefix.
SHADOWED_PREFIX = "_nc4_non_coord_"

_PLACEHOLDER_NAME = "This is a netCDF dimension but not a netCDF variable"
_PACKING_ATTRIBUTES = ("scale_factor", "add_offset")
_MISSING_ATTRIBUTES = ("_FillValue", "missing_value")


def is_placeholder(attributes: Attributes) -> bool:
    """Whether the array only stands for a dimension, so that its values are filler."""
    return attributes.text("NAME").startswith(_PLACEHOLDER_NAME)


def cf_meaning(array: Array, attributes: Attributes, decode: bool | None) -> Meaning:
    """What the CF attributes say of an array of integers or floats.

    With `decode` the result undoes the packing. Otherwise it has the fill values, and if `decode` is None also the
    attributes that were passed over, for a warning.
    """
    applicable = [name for name in _PACKING_ATTRIBUTES if name in attributes]

    missing_values: list[int | float] = []
    for name in _MISSING_ATTRIBUTES:
        values = _missing_values(array, attributes.get(name)) if name in attributes else []
        if values:
            applicable.append(name)
            missing_values += values
    missing = tuple(dict.fromkeys(missing_values))

    unsigned = array.dtype.kind == "i" and attributes.text("_Unsigned").lower() == "true"
    if unsigned:
        applicable.append("_Unsigned")

    if decode is None:
        return Meaning(fill_values=missing, unapplied=tuple(applicable))
    if not decode:
        return Meaning(fill_values=missing)

    time = time_axis_of(array, attributes)
    if not applicable and time is None:
        return Meaning()
    packing = Packing(
        scale=_one_number(array, attributes, "scale_factor", default=1.0),
        offset=_one_number(array, attributes, "add_offset", default=0.0),
        missing=missing,
        unsigned=unsigned,
        time=time,
    )
    return Meaning(packing)


def _numbers(value: object) -> list[int | float]:
    """The numbers in an attribute, which some writers give as text. Empty if it holds anything else."""
    values = np.ravel(np.asarray(value))
    if values.dtype.kind in "iuf":
        return list(values.tolist())
    try:
        return list(values.astype(np.float64).tolist())
    except (TypeError, ValueError):
        return []


def _one_number(array: Array, attributes: Attributes, name: str, default: float) -> float:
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
