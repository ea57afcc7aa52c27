"""Which stored types can be in a batch, and as what."""

import h5py
import numpy as np

from batchloom.errors import listed
from batchloom.io.files import Unreadable

_WIDEST = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}


def native(dtype: np.dtype) -> np.dtype:
    """The same values in this machine's byte order, records without gaps."""
    if dtype.subdtype:
        return np.dtype((native(dtype.base), dtype.shape))
    if dtype.names:
        return np.dtype([(name, native(dtype[name])) for name in dtype.names], align=True)
    return dtype if dtype.kind in "OV" else np.dtype(dtype.str).newbyteorder("=")


def numeric(dtype: np.dtype) -> np.dtype:
    """The same bytes as a type that torch has: times as int64, and opaque data as an axis of uint8."""
    if dtype.subdtype:
        element = numeric(dtype.base)
        return np.dtype((element.base, dtype.shape + element.shape))
    if dtype.names and dtype.fields:
        formats = [numeric(dtype[name]) for name in dtype.names]
        offsets = [dtype.fields[name][1] for name in dtype.names]
        return np.dtype(
            {"names": list(dtype.names), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
        )
    if dtype.kind in "mM":
        return np.dtype(np.int64).newbyteorder(dtype.byteorder)
    return np.dtype((np.uint8, (dtype.itemsize,))) if dtype.kind == "V" else dtype


def leaves(dtype: np.dtype) -> list[np.dtype]:
    """The type of each column, however deeply tables nest; or the type itself."""
    base = dtype.base
    return [leaf for name in base.names for leaf in leaves(base[name])] if base.names else [base]


def as_numeric(values: np.ndarray) -> np.ndarray:
    """The values as the `numeric` type."""
    if not values.dtype.names:
        kind = numeric(values.dtype)
        return np.ascontiguousarray(values).view(kind.base).reshape(values.shape + kind.shape)
    converted = np.empty(values.shape, native(numeric(values.dtype)))
    for name in values.dtype.names:
        converted[name] = as_numeric(values[name])
    return converted


def assign_by_name(out: np.ndarray, values: np.ndarray) -> None:
    """NumPy pairs columns by position, and HDF5 reorders those of an open table when it first reads it."""
    for name in out.dtype.names or ():
        assign_by_name(out[name], values[name])
    if not out.dtype.names:
        out[...] = values


def check_deliverable(dtype: np.dtype, column: str = "") -> None:
    """Raise unless every value can become a tensor or a string."""
    dtype = dtype.base
    if dtype.names:
        for name in dtype.names:
            check_deliverable(dtype[name], f"{column}.{name}" if column else name)
        return
    if dtype.kind in "SU" or dtype.itemsize <= _WIDEST.get(dtype.kind, -1):
        return
    element = h5py.check_vlen_dtype(dtype)
    if element in (str, bytes):
        return
    if element is not None and np.dtype(element).itemsize <= _WIDEST.get(np.dtype(element).kind, -1):
        return
    kind = f"variable-length {element}" if element is not None else str(dtype)
    kind = "HDF5 reference" if h5py.check_ref_dtype(dtype) else kind
    if column:
        raise Unreadable(
            f"column {column!r} has type {kind}, which torch cannot hold. Select the other columns, as 'table.column'"
        )
    raise Unreadable(f"it has type {kind}, which torch cannot hold. Leave it out of `fields`")


def element_of(dtype: np.dtype) -> np.dtype | None:
    """The type of the numbers in a variable-length row; None for any other type."""
    element = h5py.check_vlen_dtype(dtype)
    return None if element is None or element in (str, bytes) else native(np.dtype(element))


def cast_rows(values: np.ndarray, stored: np.dtype, wanted: np.dtype) -> None:
    """Give variable-length rows the type of number that `wanted` has, in place."""
    element = element_of(wanted)
    if element is not None and element_of(stored) != element:
        for place, row in np.ndenumerate(values):
            values[place] = row.astype(element)


def content_bytes(values: np.ndarray) -> int:
    """The size of the variable-length values in an array."""
    if values.dtype.names:
        return sum(content_bytes(values[name]) for name in values.dtype.names)
    if not values.dtype.hasobject:
        return 0
    sized = (value for value in values.flat if isinstance(value, np.ndarray | bytes | str))  # not references
    return sum(value.nbytes if isinstance(value, np.ndarray) else len(value) for value in sized)


def is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "SU" or h5py.check_vlen_dtype(dtype) in (str, bytes)


def common(left: np.dtype, right: np.dtype) -> np.dtype | None:
    """A type that holds both without loss, if there is one."""
    if left == right and not left.hasobject:
        return left
    if left.subdtype or right.subdtype:
        base = common(left.base, right.base) if left.shape == right.shape else None
        return None if base is None else np.dtype((base, left.shape))
    if left.names or right.names:
        if left.names != right.names:
            return None
        columns = [(name, common(left[name], right[name])) for name in left.names or ()]
        return None if any(dtype is None for _, dtype in columns) else np.dtype(columns, align=True)
    if is_text(left) and is_text(right):
        return np.promote_types(left, right) if left.kind == right.kind != "O" else h5py.string_dtype()
    if is_text(left) or is_text(right) or left.hasobject != right.hasobject:
        return None
    if left.hasobject:
        element = common(*(native(np.dtype(h5py.check_vlen_dtype(side))) for side in (left, right)))
        return None if element is None else h5py.vlen_dtype(element)
    promoted = np.promote_types(left, right)
    # NumPy calls int64 to float64 safe, though it rounds above 2**53.
    rounds = promoted.kind in "fc" and any(side.kind in "iu" and side.itemsize == 8 for side in (left, right))
    return None if rounds else promoted


def describe(dtype: np.dtype) -> str:
    if dtype.names:
        return f"table of {listed(dtype.names)}"
    if (element := element_of(dtype)) is not None:
        return f"variable-length {element}"
    return "str" if dtype.kind in "SUO" else dtype.name
