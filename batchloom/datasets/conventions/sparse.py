"""Finding sparse matrices: AnnData's, 10x's and MATLAB's groups, SciPy's NPZ, and NPZ members with one prefix."""

from typing import NamedTuple

import numpy as np

from batchloom.datasets.collation import as_text
from batchloom.datasets.conventions.metadata import Attributes, values_of
from batchloom.formats.array import Array, field_error
from batchloom.formats.composed import HeldArray
from batchloom.formats.container import Container
from batchloom.formats.sparse import SparseMatrix
from batchloom.ranges import Ints, ints

PARTS = ("data", "indices", "indptr")
_REMEDY = "Write the matrix again"


class _Form(NamedTuple):
    shape: object
    axis: int  # that `indptr` runs along


def is_scipy_file(container: Container) -> bool:
    """Whether `scipy.sparse.save_npz` wrote it."""
    return container.format == "NPZ" and all(container.kind(name) == "array" for name in (*PARTS, "shape", "format"))


def prefix_of_matrix(container: Container, path: str) -> str | None:
    """What the names of a matrix's parts start with, if `path` names one."""
    kind = container.kind(path)
    group = path.strip("/")
    if kind == "array":
        return None
    prefixes = [f"{group}/".lstrip("/")] if kind == "group" else [f"{group}_", f"{group}."]
    for prefix in prefixes:
        if all(container.kind(prefix + part) == "array" for part in PARTS):
            return prefix
    return "" if is_scipy_file(container) else None  # like an NPY file, it answers to any name


def find_matrix(container: Container, path: str) -> SparseMatrix | None:
    attributes = Attributes(container, path)
    if "MATLAB_sparse" in attributes:
        return _matlab_matrix(container, path, attributes)
    prefix = prefix_of_matrix(container, path)
    if prefix is None:
        return None
    data, indices, indptr = (container.array(prefix + part) for part in PARTS)
    return _checked(container, path, _form(container, path, prefix, attributes), indptr, indices, data)


def _form(container: Container, path: str, prefix: str, attributes: Attributes) -> _Form:
    def member(name: str) -> np.ndarray | None:
        present = container.kind(prefix + name) == "array"
        return values_of(container.array(prefix + name), container).ravel() if present else None

    shapes = attributes.get("shape"), attributes.get("h5sparse_shape"), member("shape")
    shape = next((shape for shape in shapes if shape is not None), None)
    layout = attributes.text("encoding-type") or attributes.text("h5sparse_format")
    stated = member("format")
    if not layout and stated is not None:
        layout = "".join(map(as_text, stated.tolist()))
    if not layout and shape is not None and container.kind(prefix + "barcodes") == "array":
        return _Form(np.ravel(shape)[::-1], 0)  # 10x's genes by cells in CSC are cells by genes in CSR
    if layout[:3] not in ("", "csr", "csc"):
        cause = f"it is a sparse matrix in the format {layout!r:.50}. Convert it with `tocsr()`"
        raise field_error(container.file.path, path, cause)
    return _Form(shape, 1 if layout.startswith("csc") else 0)


def _matlab_matrix(container: Container, path: str, attributes: Attributes) -> SparseMatrix:
    """Its columns are rows here, as HDF5 shows every MATLAB array transposed."""
    indptr = container.array(f"{path}/jc")
    if container.kind(f"{path}/data") is None:  # all zeros
        data: Array = HeldArray(container.file, f"{path}/data", np.zeros(0))
        indices: Array = HeldArray(container.file, f"{path}/ir", np.zeros(0, np.int64))
    else:
        data = container.array(f"{path}/data")
        indices = container.array(f"{path}/ir")
    shape = [sum(indptr.shape[:1]) - 1, *np.ravel(attributes.get("MATLAB_sparse")).tolist()]
    return _checked(container, path, _Form(shape, 0), indptr, indices, data)


def _checked(container: Container, path: str, form: _Form, indptr: Array, indices: Array, data: Array) -> SparseMatrix:
    def broken(cause: str) -> Exception:
        return field_error(container.file.path, path, f"its sparse index is broken: {cause}. {_REMEDY}")

    shape = np.ravel(np.asarray(form.shape))
    if shape.shape != (2,) or shape.dtype.kind not in "iu" or shape.min() < 0:
        raise broken(f"its `shape` is {form.shape!r:.100}, not two lengths")
    for array, kinds in ((indptr, "iu"), (indices, "iu"), (data, "biufc")):
        if len(array.shape) != 1 or array.dtype.kind not in kinds:
            raise broken(f"{array.name!r} is {array.dtype} of shape {array.shape}")
    rows, columns = shape.tolist()
    lines = columns if form.axis else rows
    if indptr.shape[0] != lines + 1:
        raise broken(f"{indptr.name!r} has {indptr.shape[0]} entries, and the shape {rows, columns} needs {lines + 1}")
    if indices.shape != data.shape:
        raise broken(f"{indices.name!r} has {indices.shape[0]} entries but {data.name!r} has {data.shape[0]}")
    edges: Ints = ints(values_of(indptr, container))
    if edges[0] != 0 or (edges[1:] < edges[:-1]).any():
        raise broken(f"{indptr.name!r} does not rise from 0")
    if edges[-1] > data.shape[0]:
        raise broken(f"{indptr.name!r} counts {edges[-1]} values but {data.name!r} has {data.shape[0]}")
    return SparseMatrix(path, (rows, columns), form.axis, edges, indices, data)
