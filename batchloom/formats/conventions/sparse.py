"""Finding sparse matrices: AnnData's, 10x's and MATLAB's groups, SciPy's NPZ, and NPZ members with one prefix."""

from typing import NamedTuple

import numpy as np

from batchloom.errors import DataError
from batchloom.formats.array import Array, field_error
from batchloom.formats.composed import InMemoryArray
from batchloom.formats.container import Container
from batchloom.formats.conventions.metadata import Attributes, values_of
from batchloom.formats.dtypes import as_text
from batchloom.formats.sparse import SparseMatrix
from batchloom.ranges import ints

PARTS = ("data", "indices", "indptr")

# The axis of the matrix that `indptr` runs along.
_CSR_AXIS = 0
_CSC_AXIS = 1


class _SparseParts(NamedTuple):
    """The three arrays of a compressed sparse matrix, under SciPy's names."""

    data: Array
    indices: Array
    indptr: Array


class _SparseHeader(NamedTuple):
    """What a file states about a sparse matrix. It has not been checked."""

    shape: object
    axis: int


def is_scipy_file(container: Container) -> bool:
    """Whether `scipy.sparse.save_npz` wrote it."""
    return container.format == "NPZ" and all(container.kind(name) == "array" for name in (*PARTS, "shape", "format"))


def find_matrix(container: Container, path: str) -> SparseMatrix | None:
    """The sparse matrix that `path` names, if it names one. Its row pointers are read and checked."""
    attributes = Attributes(container, path)
    if "MATLAB_sparse" in attributes:
        return _matlab_matrix(container, path, attributes)

    prefix = _prefix_of_parts(container, path)
    if prefix is None:
        return None
    parts = _SparseParts(*(container.array(prefix + part) for part in PARTS))
    header = _read_header(container, path, prefix, attributes)
    return _checked_matrix(container, path, header, parts)


def _prefix_of_parts(container: Container, path: str) -> str | None:
    """What the names of a matrix's parts start with: `X/`, `X_` or `X.` for the path `X`. None if it has no parts."""
    kind = container.kind(path)
    if kind == "array":
        return None

    name = path.strip("/")
    prefixes = [f"{name}/".lstrip("/")] if kind == "group" else [f"{name}_", f"{name}."]
    for prefix in prefixes:
        if all(container.kind(prefix + part) == "array" for part in PARTS):
            return prefix
    return "" if is_scipy_file(container) else None  # like an NPY file, SciPy's answers to any name


def _read_header(container: Container, path: str, prefix: str, attributes: Attributes) -> _SparseHeader:
    """AnnData states shape and format in attributes, and the others in arrays beside the parts."""
    stated_shapes = [
        attributes.get("shape"),
        attributes.get("h5sparse_shape"),
        _read_if_any(container, prefix + "shape"),
    ]
    shape = next((shape for shape in stated_shapes if shape is not None), None)
    format_name = _format_name(container, prefix, attributes)

    is_10x = not format_name and container.kind(prefix + "barcodes") == "array"
    if is_10x and shape is not None:
        return _SparseHeader(np.ravel(shape)[::-1], _CSR_AXIS)  # genes by cells in CSC are cells by genes in CSR

    if format_name.startswith("csc"):
        return _SparseHeader(shape, _CSC_AXIS)
    if format_name.startswith("csr") or not format_name:
        return _SparseHeader(shape, _CSR_AXIS)
    cause = f"it is a sparse matrix in the format {format_name!r:.50}. Convert it with `tocsr()`"
    raise field_error(container.file.path, path, cause)


def _format_name(container: Container, prefix: str, attributes: Attributes) -> str:
    """Such as "csr" or "csc_matrix". Empty if the file does not say."""
    for attribute in ("encoding-type", "h5sparse_format"):
        name = attributes.text(attribute)
        if name:
            return name
    stored = _read_if_any(container, prefix + "format")
    return "" if stored is None else "".join(map(as_text, stored.tolist()))


def _read_if_any(container: Container, path: str) -> np.ndarray | None:
    if container.kind(path) != "array":
        return None
    return values_of(container.array(path), container).ravel()


def _matlab_matrix(container: Container, path: str, attributes: Attributes) -> SparseMatrix:
    """MATLAB stores CSC. Its columns are rows here, as HDF5 shows every MATLAB array transposed."""
    indptr = container.array(f"{path}/jc")
    if container.kind(f"{path}/data") is None:  # a matrix of zeros has only its pointers
        data: Array = InMemoryArray(container.file, f"{path}/data", np.zeros(0))
        indices: Array = InMemoryArray(container.file, f"{path}/ir", np.zeros(0, np.int64))
    else:
        data = container.array(f"{path}/data")
        indices = container.array(f"{path}/ir")

    pointer_count = indptr.shape[0] if indptr.shape else 0
    stated_columns = np.ravel(attributes.get("MATLAB_sparse")).tolist()
    header = _SparseHeader([pointer_count - 1, *stated_columns], _CSR_AXIS)
    return _checked_matrix(container, path, header, _SparseParts(data, indices, indptr))


def _checked_matrix(container: Container, path: str, header: _SparseHeader, parts: _SparseParts) -> SparseMatrix:
    def broken(cause: str) -> DataError:
        return field_error(container.file.path, path, f"its sparse index is broken: {cause}. Write the matrix again")

    data, indices, indptr = parts
    lengths = np.ravel(np.asarray(header.shape))
    if lengths.shape != (2,) or lengths.dtype.kind not in "iu" or lengths.min() < 0:
        raise broken(f"its `shape` is {header.shape!r:.100}, not two lengths")
    shape = (int(lengths[0]), int(lengths[1]))

    for array, kinds in ((indptr, "iu"), (indices, "iu"), (data, "biufc")):
        if len(array.shape) != 1 or array.dtype.kind not in kinds:
            raise broken(f"{array.name!r} is {array.dtype} of shape {array.shape}")

    pointer_count = shape[header.axis] + 1
    if indptr.shape[0] != pointer_count:
        raise broken(f"{indptr.name!r} has {indptr.shape[0]} entries, and the shape {shape} needs {pointer_count}")
    if indices.shape != data.shape:
        raise broken(f"{indices.name!r} has {indices.shape[0]} entries but {data.name!r} has {data.shape[0]}")

    pointers = ints(values_of(indptr, container))
    if pointers[0] != 0 or (pointers[1:] < pointers[:-1]).any():
        raise broken(f"{indptr.name!r} does not rise from 0")
    if pointers[-1] > data.shape[0]:
        raise broken(f"{indptr.name!r} counts {pointers[-1]} values but {data.name!r} has {data.shape[0]}")
    return SparseMatrix(path, shape, header.axis, pointers, indices, data)
