"""MATLAB v7.3's empty arrays, objects, cells and struct arrays, and HDF5's object references in general."""

import re

import h5py
import numpy as np

from batchloom.errors import DataError, listed
from batchloom.formats import dtypes
from batchloom.formats.array import MAX_AXES, Array, field_error
from batchloom.formats.composed import InMemoryArray, ReferenceArray
from batchloom.formats.container import Container
from batchloom.formats.conventions.metadata import Attributes, first_with_values, values_of
from batchloom.formats.dtypes import as_text
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.views import as_numbers
from batchloom.progress_bars import with_progress

MAX_REFERENCES = 2**24  # each takes a description in memory
_MAX_NESTING = 8  # of cells that each hold one cell; the limit also ends a loop of references
_MAX_HELD_BYTES = 1024  # about what a description takes, so the values of a smaller array are kept in its place
_MAX_EMPTY_LENGTH = 2**31  # an axis of an empty array that claims this length or more is not believed
_MAX_SIZE_BYTES = 8 * MAX_AXES  # MATLAB stores a size as one uint64 for each axis

# NumPy's type for each MATLAB class but `double`, which is the default.
_DTYPE_BY_CLASS = {
    "single": "float32",
    "logical": "uint8",
    "char": "uint16",
    **{name: name for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")},
}


def is_object(attributes: Attributes) -> bool:
    """Whether the array is only a handle into MATLAB's private storage, as for a `string`, `table` or `datetime`."""
    return "MATLAB_object_decode" in attributes or attributes.text("MATLAB_class") == "function_handle"


def describe_object(attributes: Attributes) -> str:
    """What an error says of an object, with the remedy."""
    return (
        f"a handle to a MATLAB object of class {attributes.text('MATLAB_class')!r}, whose values only MATLAB can "
        "read. Convert it there, with `double`, `char` or `cellstr`, and save it again"
    )


def empty_array(container: Container, array: Array, attributes: Attributes) -> Array | None:
    """The empty array that this one stands for, if it is marked so. MATLAB stores its size in place of its values."""
    if "MATLAB_empty" not in attributes or not np.any(attributes.get("MATLAB_empty")):
        return None

    shape = [0, 0]
    if array.dtype.kind in "iu" and array.nbytes <= _MAX_SIZE_BYTES:
        size = values_of(array, container).ravel().tolist()
        if size and min(size) == 0 and max(size) < _MAX_EMPTY_LENGTH:
            shape = size[::-1]  # HDF5 shows MATLAB's axes in reverse

    dtype = _DTYPE_BY_CLASS.get(attributes.text("MATLAB_class"), "float64")
    return InMemoryArray(array.file, array.name, np.zeros(shape, dtype))


def holds_references(array: Array) -> bool:
    """Whether it is a whole stored array of object references, as a cell array is."""
    return array.base is array and h5py.check_ref_dtype(array.stored) is h5py.Reference


def find_in_structs(container: Container, path: str) -> Array | None:
    """For a path like `cells/name` or `cells.name`, that field of the struct in each cell. None for other paths."""
    if not isinstance(container, HDF5Container):
        return None
    for separator in re.finditer(r"(?<=.)[/.]", path):
        outer = path[: separator.start()]
        if container.kind(outer) != "array":
            continue
        references = container.array(outer)
        if not holds_references(references):
            return None
        struct_field = path[separator.end() :].replace(".", "/")
        return follow_references(container, references, struct_field)
    return None


def follow_references(container: Container, references: Array, struct_field: str = "") -> Array:
    """The arrays or texts that an array of references points to, or this field of the structs that it points to."""
    assert isinstance(container, HDF5Container)
    if references.nbytes > MAX_REFERENCES * references.stored.itemsize:
        raise references.error(f"its shape {references.shape} is more than the {MAX_REFERENCES} references supported")

    paths = container.referenced(references.name)
    reader = _CellReader(container, references, struct_field)
    contents = [reader.content_of(number, path) for number, path in enumerate(with_progress(paths, "cell"))]
    references.name = reader.name

    if any(isinstance(content, str) for content in contents):
        element = h5py.string_dtype()
        targets = reader.as_texts(contents)
    else:
        arrays = [content for content in contents if isinstance(content, Array)]
        element = reader.common_dtype(arrays)
        targets = _with_conforming_empties(arrays, element)

    target_grid = np.fromiter(targets, object, len(targets)).reshape(references.shape)
    return ReferenceArray(references, target_grid, element)


class _CellReader:
    """Opens the targets of one array of references. Errors name that array, as the targets' own names mean nothing."""

    def __init__(self, container: HDF5Container, references: Array, struct_field: str) -> None:
        self._container = container
        self._struct_field = struct_field
        self.name = f"{references.name}/{struct_field}" if struct_field else references.name

    def content_of(self, number: int, path: str | None) -> Array | str:
        """The array or text in cell `number`, which points to `path`. A cell that holds just one cell is unwrapped."""
        if path is not None and self._struct_field:
            path = f"{path}/{self._struct_field}"
            if self._container.kind(path) is None:
                cause = f"no struct with the field {self._struct_field!r}. Name one that all of them have"
                raise self._error(number, cause)

        for _ in range(_MAX_NESTING):
            if path is None:
                raise self._error(number, "a dangling reference: it points to nothing. Write the file again")
            attributes = Attributes(self._container, path)
            array = self._open(number, path, attributes)
            if not holds_references(array):
                return self._text_or_array(array, attributes)
            if not _has_one_element(array):
                break
            [path] = self._container.referenced(path)
        raise self._error(number, "itself an array of references. Save the cells without nesting them")

    def as_texts(self, contents: list[Array | str]) -> list[Array]:
        """Each text as an array of one string. An empty array counts as an empty text."""
        texts: list[Array] = []
        for number, content in enumerate(contents):
            if isinstance(content, Array) and content.nbytes:
                raise self._error(number, "an array, but others are text. Keep one kind in a cell array")
            text = content if isinstance(content, str) else ""
            values = np.array(text, h5py.string_dtype())
            texts.append(InMemoryArray(self._container.file, f"{self.name}[{number}]", values))
        return texts

    def common_dtype(self, arrays: list[Array]) -> np.dtype:
        """The type that holds all the arrays. Raises unless those that are not empty can share a batch."""
        if not arrays:
            return np.dtype(np.float64)
        first = first_with_values(arrays)
        dtype = first.dtype
        for number, array in enumerate(arrays):
            if not array.nbytes:
                continue
            promoted = dtypes.common(dtype, array.dtype)
            if promoted is None or promoted.hasobject or len(array.shape) != len(first.shape):
                raise self._error(
                    number,
                    f"{dtypes.describe(array.dtype)} of shape {array.shape}, which cannot share a batch with "
                    f"{dtypes.describe(first.dtype)} of shape {first.shape}. Give all as many axes",
                )
            dtype = promoted
        return dtype

    def _open(self, number: int, path: str, attributes: Attributes) -> Array:
        if is_object(attributes):
            raise self._error(number, describe_object(attributes))
        if "MATLAB_sparse" in attributes:
            raise self._error(number, "a sparse matrix. Save it with `full`, or outside the cell array")
        if self._container.kind(path) != "array":
            names = listed(self._container.children(path))
            raise self._error(number, f"a struct or group of {names}. Name one, as in '{self.name}/name'")

        array = self._container.array(path)
        empty = empty_array(self._container, array, attributes)
        return as_numbers(array) if empty is None else empty

    def _text_or_array(self, array: Array, attributes: Attributes) -> Array | str:
        if attributes.text("MATLAB_class") == "char":
            return _text_of(values_of(array, self._container))
        if dtypes.is_text(array.dtype) and _has_one_element(array):
            return as_text(values_of(array, self._container).item())

        needs_h5py = array.storage is None and array.base is array
        if needs_h5py and 0 < array.nbytes <= _MAX_HELD_BYTES:
            return InMemoryArray(array.file, array.name, self._container.small_values(array.name))
        return array

    def _error(self, number: int, cause: str) -> DataError:
        return field_error(self._container.file.path, self.name, f"its element {number} is {cause}")


def _has_one_element(array: Array) -> bool:
    return all(length == 1 for length in array.shape)


def _with_conforming_empties(arrays: list[Array], dtype: np.dtype) -> list[Array]:
    """The arrays, with the empty ones given the others' type and number of axes. MATLAB's `[]` is a 0-by-0 double."""
    if not arrays:
        return []
    axis_count = max(1, len(first_with_values(arrays).shape))
    conforming = []
    for array in arrays:
        if not array.nbytes:
            shape = array.shape if len(array.shape) == axis_count else (0,) * axis_count
            array = InMemoryArray(array.file, array.name, np.zeros(shape, dtype))
        conforming.append(array)
    return conforming


def _text_of(characters: np.ndarray) -> str:
    """The text of a `char` array, which holds UTF-16 or UTF-32. The rows of a matrix become lines."""
    if not characters.size:
        return ""
    unit_bytes = 4 if characters.itemsize == 4 else 2
    encoding = f"utf-{8 * unit_bytes}-le"

    line_length = len(characters) if characters.ndim else 1
    lines = characters.reshape(line_length, -1).T.astype(f"<u{unit_bytes}")
    return "\n".join(line.tobytes().decode(encoding, "replace") for line in lines)
