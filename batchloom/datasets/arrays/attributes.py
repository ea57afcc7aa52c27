"""Fields that are attributes: one value for each file or group, repeated for its rows."""

from collections.abc import Sequence

import numpy as np

from batchloom.datasets.arrays.field_finder import FoundField
from batchloom.formats.array import field_error
from batchloom.formats.dtypes import common


def stack_attributes(found: Sequence[FoundField], ragged: bool, always_ragged: bool = False) -> np.ndarray:
    """The values along a new first axis; as objects, if they differ in shape."""
    values = [np.asarray(item.value) for item in found]
    dtype, seen = values[0].dtype, {values[0].dtype}
    uneven = always_ragged and values[0].ndim > 0 and dtype.kind in "biufc"
    for item, value in zip(found, values, strict=True):
        shared = dtype if value.dtype in seen else None
        seen.add(value.dtype)
        if shared is None and not (dtype.hasobject or value.dtype.hasobject):
            shared = _holding_exactly(dtype, value.dtype, values)
        paddable = ragged and value.ndim == values[0].ndim and value.dtype.kind in "biufc"
        if shared is None or (value.shape != values[0].shape and not paddable):
            raise field_error(
                item.file,
                item.name,
                f"it is {_described(value)}, but {found[0].name!r} in {found[0].file} is "
                f"{_described(values[0])}. Store them alike, or for shapes set `ragged`",
            )
        dtype, uneven = shared, uneven or value.shape != values[0].shape
    if not uneven:
        return np.stack(values, dtype=dtype, casting="unsafe")
    stacked = np.empty(len(values), object)
    for at, value in enumerate(values):
        stacked[at] = value.astype(dtype)
    return stacked


def _holding_exactly(left: np.dtype, right: np.dtype, values: Sequence[np.ndarray]) -> np.dtype | None:
    """Writers store 1 as an integer and 1.5 as a float. With the values at hand, we can see that none is lost."""
    if (shared := common(left, right)) is not None or left.names or right.names:
        return shared
    small = all(np.abs(value).max(initial=0) <= 2**53 for value in values if value.dtype.kind in "iu")
    return np.promote_types(left, right) if small else None


def _described(value: np.ndarray) -> str:
    return f"{'text' if value.dtype.hasobject else value.dtype} of shape {value.shape}"
