"""Which stored types can be in a batch, and as what.

A table is an array of a structured type, whose named parts are its columns. Variable-length rows and strings have
h5py's object types, which carry the type of their elements as metadata.
"""

import h5py
import numpy as np

from batchloom.errors import listed
from batchloom.storage.files import Unreadable

_MAX_TORCH_ITEMSIZE = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}  # by NumPy's kind


def native(dtype: np.dtype) -> np.dtype:
    """The type for the same values in this machine's byte order. A table's columns are laid out anew, and aligned."""
    if dtype.subdtype:
        return np.dtype((native(dtype.base), dtype.shape))
    if dtype.names:
        columns = [(name, native(dtype[name])) for name in dtype.names]
        return np.dtype(columns, align=True)
    if dtype.kind in "OV":
        return dtype
    return np.dtype(dtype.str).newbyteorder("=")


def numeric(dtype: np.dtype) -> np.dtype:
    """The type that views the same bytes as numbers: times as int64, and opaque data as an axis of uint8."""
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
    if dtype.kind == "V":
        return np.dtype((np.uint8, (dtype.itemsize,)))
    return dtype


def leaves(dtype: np.dtype) -> list[np.dtype]:
    """The type of each column, however deeply tables nest. For any other type, that type alone."""
    base = dtype.base
    if not base.names:
        return [base]
    return [leaf for name in base.names for leaf in leaves(base[name])]


def as_numeric(values: np.ndarray) -> np.ndarray:
    """The values as their `numeric` type."""
    dtype = numeric(values.dtype)
    if not values.dtype.names:
        return np.ascontiguousarray(values).view(dtype.base).reshape(values.shape + dtype.shape)

    converted = np.empty(values.shape, native(dtype))
    for name in values.dtype.names:
        converted[name] = as_numeric(values[name])
    return converted


def assign_by_name(out: np.ndarray, values: np.ndarray) -> None:
    """`out[...] = values`, but the columns of a table are paired by name.

    NumPy pairs them by position, and HDF5 reorders those of an open table when it first reads it.
    """
    if out.dtype.names:
        for name in out.dtype.names:
            assign_by_name(out[name], values[name])
    else:
        out[...] = values


def check_deliverable(dtype: np.dtype, column: str = "") -> None:
    """Raise `Unreadable` unless every value can become a tensor or a string."""
    dtype = dtype.base
    if dtype.names:
        for name in dtype.names:
            check_deliverable(dtype[name], f"{column}.{name}" if column else name)
        return

    if is_text(dtype) or _fits_torch(dtype):
        return
    element = h5py.check_vlen_dtype(dtype)
    if element is not None and _fits_torch(np.dtype(element)):
        return

    if h5py.check_ref_dtype(dtype):
        type_name = "HDF5 reference"
    elif element is not None:
        type_name = f"variable-length {element}"
    else:
        type_name = str(dtype)
    problem = f"has type {type_name}, which torch cannot hold"
    if column:
        raise Unreadable(f"column {column!r} {problem}. Select the other columns, as 'table.column'")
    raise Unreadable(f"it {problem}. Leave it out of `fields`")


def _fits_torch(dtype: np.dtype) -> bool:
    return dtype.kind in _MAX_TORCH_ITEMSIZE and dtype.itemsize <= _MAX_TORCH_ITEMSIZE[dtype.kind]


def is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "SU" or h5py.check_vlen_dtype(dtype) in (str, bytes)


def as_text(value: object) -> str:
    """Any value as `str`. Bytes that are not UTF-8 survive: `encode("utf-8", "surrogateescape")` gives them back."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return str(value)


def element_of(dtype: np.dtype) -> np.dtype | None:
    """The type of the numbers in a variable-length row. None for any other type."""
    element = h5py.check_vlen_dtype(dtype)
    if element is None or element in (str, bytes):
        return None
    return native(np.dtype(element))


def cast_rows(values: np.ndarray, stored: np.dtype, wanted: np.dtype) -> None:
    """Give variable-length rows the type of number that `wanted` has, in place."""
    element = element_of(wanted)
    if element is not None and element_of(stored) != element:
        for index, row in np.ndenumerate(values):
            values[index] = row.astype(element)


def content_bytes(values: np.ndarray) -> int:
    """The size of the variable-length values in an array, which its `nbytes` leaves out."""
    if values.dtype.names:
        return sum(content_bytes(values[name]) for name in values.dtype.names)
    if not values.dtype.hasobject:
        return 0

    total = 0
    for value in values.flat:
        if isinstance(value, np.ndarray):
            total += value.nbytes
        elif isinstance(value, bytes | str):  # the third kind of object, an HDF5 reference, has no size
            total += len(value)
    return total


def common(left: np.dtype, right: np.dtype) -> np.dtype | None:
    """A type that holds the values of both without loss, if there is one."""
    if left == right and not left.hasobject:  # object types are equal whatever their elements
        return left
    if left.subdtype or right.subdtype:
        return _common_subarray(left, right)
    if left.names or right.names:
        return _common_table(left, right)
    if is_text(left) or is_text(right):
        return _common_text(left, right)
    if left.hasobject or right.hasobject:
        return _common_variable_length(left, right)
    return _common_number(left, right)


def _common_subarray(left: np.dtype, right: np.dtype) -> np.dtype | None:
    if left.shape != right.shape:
        return None
    base = common(left.base, right.base)
    return None if base is None else np.dtype((base, left.shape))


def _common_table(left: np.dtype, right: np.dtype) -> np.dtype | None:
    if left.names is None or left.names != right.names:
        return None
    columns = []
    for name in left.names:
        dtype = common(left[name], right[name])
        if dtype is None:
            return None
        columns.append((name, dtype))
    return np.dtype(columns, align=True)


def _common_text(left: np.dtype, right: np.dtype) -> np.dtype | None:
    if not (is_text(left) and is_text(right)):
        return None
    if left.kind == right.kind and not left.hasobject:
        return np.promote_types(left, right)
    return h5py.string_dtype()


def _common_variable_length(left: np.dtype, right: np.dtype) -> np.dtype | None:
    if not (left.hasobject and right.hasobject):
        return None
    left_element = native(np.dtype(h5py.check_vlen_dtype(left)))
    right_element = native(np.dtype(h5py.check_vlen_dtype(right)))
    element = common(left_element, right_element)
    return None if element is None else h5py.vlen_dtype(element)


def _common_number(left: np.dtype, right: np.dtype) -> np.dtype | None:
    promoted = np.promote_types(left, right)
    has_64_bit_integers = any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in (left, right))
    if has_64_bit_integers and promoted.kind in "fc":  # NumPy calls that safe, though it rounds above 2**53
        return None
    return promoted


def describe(dtype: np.dtype) -> str:
    """The type in words, for messages and for `inspect`."""
    if dtype.names:
        return f"table of {listed(dtype.names)}"
    element = element_of(dtype)
    if element is not None:
        return f"variable-length {element}"
    return "str" if dtype.kind in "SUO" else dtype.name
