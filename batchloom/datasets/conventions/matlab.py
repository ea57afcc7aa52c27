"""MATLAB v7.3's empty arrays, objects, cells and struct arrays, and HDF5's object references in general."""

import re

import h5py
import numpy as np

from batchloom.datasets.collation import as_text
from batchloom.datasets.conventions.metadata import Attributes, values_of
from batchloom.datasets.metadata_progress import with_progress
from batchloom.errors import DataError, listed
from batchloom.formats import dtypes
from batchloom.formats.array import MAX_AXES, Array, field_error
from batchloom.formats.composed import HeldArray
from batchloom.formats.container import Container
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.references import ReferenceArray
from batchloom.formats.views import as_numbers

MAX_REFERENCES = 2**24  # each takes a description in memory
_MOST_NESTING = 8
_HELD_BYTES = 1024  # about what a description takes
_INTEGER_CLASSES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = {"single": "float32", "logical": "uint8", "char": "uint16"} | {name: name for name in _INTEGER_CLASSES}


def is_object(attributes: Attributes) -> bool:
    """Such as a `string`, `table` or `datetime`. The array holds only a handle to MATLAB's private storage."""
    return "MATLAB_object_decode" in attributes or attributes.text("MATLAB_class") == "function_handle"


def object_cause(attributes: Attributes) -> str:
    return (
        f"a handle to a MATLAB object of class {attributes.text('MATLAB_class')!r}, whose values only MATLAB can "
        "read. Convert it there, with `double`, `char` or `cellstr`, and save it again"
    )


def empty_array(container: Container, array: Array, attributes: Attributes) -> Array | None:
    """What is stored for an empty array is its size."""
    if not np.any(attributes.get("MATLAB_empty")):
        return None
    is_size = array.dtype.kind in "iu" and array.nbytes <= 8 * MAX_AXES
    size = values_of(array, container).ravel().tolist() if is_size else []
    shape = size[::-1] if 0 in size and min(size) == 0 and max(size) < 2**31 else [0, 0]
    dtype = _TYPES.get(attributes.text("MATLAB_class"), "float64")
    return HeldArray(array.file, array.name, np.zeros(shape, dtype))


def holds_references(array: Array) -> bool:
    return array.base is array and h5py.check_ref_dtype(array.stored) is h5py.Reference


def find_in_structs(container: Container, path: str) -> Array | None:
    """`cells/name` or `cells.name` is that field of the struct in each cell."""
    if not isinstance(container, HDF5Container):
        return None
    for separator in re.finditer(r"(?<=.)[/.]", path):
        outer = path[: separator.start()]
        if container.kind(outer) == "array":
            references = container.array(outer)
            inner = path[separator.end() :].replace(".", "/")
            return follow(container, references, inner) if holds_references(references) else None
    return None


def follow(container: Container, references: Array, inner: str = "") -> Array:
    """The arrays or the texts that an array of references points to."""
    assert isinstance(container, HDF5Container)
    if references.nbytes > MAX_REFERENCES * references.stored.itemsize:
        raise references.error(f"its shape {references.shape} is more than the {MAX_REFERENCES} references supported")
    paths = container.referenced(references.name)
    cells = _Cells(container, references, inner)
    targets = [cells.target(number, path) for number, path in enumerate(with_progress(paths, "cell"))]
    references.name = cells.name
    if any(isinstance(target, str) for target in targets):
        arrays = cells.texts(targets)
        element = h5py.string_dtype()
    else:
        arrays = [target for target in targets if isinstance(target, Array)]
        element = cells.make_alike(arrays)
    return ReferenceArray(references, np.fromiter(arrays, object, len(arrays)).reshape(references.shape), element)


class _Cells:
    """The targets of one array of references. Errors name that array, as the targets' own names mean nothing."""

    def __init__(self, container: HDF5Container, references: Array, inner: str) -> None:
        self.container = container
        self.inner = inner
        self.name = f"{references.name}/{inner}" if inner else references.name

    def _error(self, number: int, cause: str) -> DataError:
        return field_error(self.container.file.path, self.name, f"its element {number} is {cause}")

    def target(self, number: int, path: str | None) -> Array | str:
        if path is not None and self.inner:
            path = f"{path}/{self.inner}"
            if self.container.kind(path) is None:
                raise self._error(number, f"no struct with the field {self.inner!r}. Name one that all of them have")
        for _ in range(_MOST_NESTING):
            if path is None:
                raise self._error(number, "a dangling reference: it points to nothing. Write the file again")
            attributes = Attributes(self.container, path)
            array = self._array(number, path, attributes)
            if not holds_references(array):
                return self._value(array, attributes)
            if any(length != 1 for length in array.shape):
                break
            [path] = self.container.referenced(path)
        raise self._error(number, "itself an array of references. Save the cells without nesting them")

    def _array(self, number: int, path: str, attributes: Attributes) -> Array:
        if is_object(attributes):
            raise self._error(number, object_cause(attributes))
        if "MATLAB_sparse" in attributes:
            raise self._error(number, "a sparse matrix. Save it with `full`, or outside the cell array")
        if self.container.kind(path) != "array":
            names = listed(self.container.children(path))
            raise self._error(number, f"a struct or group of {names}. Name one, as in '{self.name}/name'")
        array = self.container.array(path)
        return empty_array(self.container, array, attributes) or as_numbers(array)

    def _value(self, array: Array, attributes: Attributes) -> Array | str:
        if attributes.text("MATLAB_class") == "char":
            return _text_of(values_of(array, self.container))
        if dtypes.is_text(array.dtype) and all(length == 1 for length in array.shape):
            return as_text(values_of(array, self.container).item())
        if array.storage is None and 0 < array.nbytes <= _HELD_BYTES and array.base is array:
            return HeldArray(array.file, array.name, self.container.small_values(array.name))
        return array

    def texts(self, targets: list[Array | str]) -> list[Array]:
        texts: list[Array] = []
        for number, target in enumerate(targets):
            if isinstance(target, Array) and target.nbytes:
                raise self._error(number, "an array, but others are text. Keep one kind in a cell array")
            text = np.array(target if isinstance(target, str) else "", h5py.string_dtype())
            texts.append(HeldArray(self.container.file, f"{self.name}[{number}]", text))
        return texts

    def make_alike(self, targets: list[Array]) -> np.dtype:
        """The type that holds all. Empty arrays get it, and the others' number of axes: `[]` is 0 by 0 and double."""
        filled = [target for target in targets if target.nbytes] or targets
        element = filled[0].dtype if filled else np.dtype(np.float64)
        for number, target in enumerate(targets):
            if not target.nbytes:
                continue
            shared = dtypes.common(element, target.dtype)
            if shared is None or shared.hasobject or len(target.shape) != len(filled[0].shape):
                raise self._error(
                    number,
                    f"{dtypes.describe(target.dtype)} of shape {target.shape}, which cannot share a batch with "
                    f"{dtypes.describe(filled[0].dtype)} of shape {filled[0].shape}. Give all as many axes",
                )
            element = shared
        axes = max(1, len(filled[0].shape)) if filled else 1
        for number, target in enumerate(targets):
            if not target.nbytes:
                shape = target.shape if len(target.shape) == axes else (0,) * axes
                targets[number] = HeldArray(target.file, target.name, np.zeros(shape, element))
        return element


def _text_of(characters: np.ndarray) -> str:
    """The rows of a matrix of characters become lines."""
    if not characters.size:
        return ""
    width = 4 if characters.itemsize == 4 else 2
    rows = characters.reshape(len(characters) if characters.ndim else 1, -1).T.astype(f"<u{width}")
    return "\n".join(row.tobytes().decode(f"utf-{8 * width}-le", "replace") for row in rows)
