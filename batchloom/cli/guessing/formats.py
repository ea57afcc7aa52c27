"""Recognising the formats that are built on HDF5 and NPZ. Each function yields nothing for other files."""

import math
import posixpath
import re
import warnings
from collections.abc import Iterable, Iterator

from batchloom.cli.guessing.guess import Choice, Guess, is_id, is_internal, is_label
from batchloom.cli.guessing.lengths import Fields, along_either_end, by_lengths, is_about_edges
from batchloom.cli.survey import why_no_tensor
from batchloom.datasets.conventions import netcdf, sparse
from batchloom.datasets.conventions.metadata import Attributes
from batchloom.datasets.conventions.opening import open_array
from batchloom.errors import DataError
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.dtypes import is_text
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.references import ReferenceArray
from batchloom.formats.sparse import SparseMatrix

_MOST_PROBED = 64  # top-level names, to tell whether MATLAB wrote a file
_MOST_NESTING = 8  # of structs; links can form loops
_SAMPLE_DIMENSION = re.compile(r"(?i)(^|_)(time|t|date|samples?|obs|records?|examples?|index|batch)(_|$)")


def _opened(container: Container, paths: Iterable[str]) -> dict[str, Array]:
    """Those that can be fields, as a dataset would see them."""
    arrays = {}
    for path in paths:
        try:
            with warnings.catch_warnings(action="ignore"):
                array = open_array(container, path)
        except DataError:
            continue
        if array.shape and array.nbytes and not why_no_tensor(array):
            arrays[path] = array
    return arrays


def _size(array: Array) -> int:
    if isinstance(array, ReferenceArray):
        return sum(math.prod(target.shape) for target in array.targets.flat)
    return math.prod(array.shape)


def _columns(container: Container, table: str) -> list[str]:
    """The paths of the columns of a compound array, or of a group of arrays."""
    if container.kind(table) == "array":
        return [f"{table}.{name}" for name in container.array(table).dtype.names or ()]
    return [f"{table}/{name}" for name in container.children(table) if not name.startswith("_")]


def _choices(arrays: dict[str, Array]) -> list[Choice]:
    return [Choice(path, _size(array), 0, array) for path, array in arrays.items()]


def anndata(container: Container, fields: Fields) -> Iterator[Guess]:
    stated = Attributes(container, "").text("encoding-type") == "anndata"
    sparse_x = "encoding-type" in Attributes(container, "X")
    if not (stated or sparse_x or (container.kind("obs") and container.kind("var"))):
        return
    index = f"obs/{Attributes(container, 'obs').text('_index')}"
    columns = _choices(_opened(container, [path for path in _columns(container, "obs") if path != index]))
    others = [*_columns(container, "layers"), "raw/X", *_columns(container, "obsm")]
    reason = "It is an AnnData file: a sample is a cell, with its row of {!r} and its columns of 'obs'."
    doubt = ""
    for path in ("X", *others):
        for matrix in _opened(container, [path]).values():
            if not isinstance(matrix, SparseMatrix) or matrix.axis == 0:
                yield Guess([Choice(path, _size(matrix) + 1), *columns], reason.format(path), doubt)
                return
            doubt = doubt or f"the sparse {path!r} is CSC, which cannot be read by cell. Store it with `tocsr()`"
    if columns:
        yield Guess(columns, "It is an AnnData file with no matrix to read by cell.", doubt)


def loom(container: Container, fields: Fields) -> Iterator[Guess]:
    if container.kind("matrix") == "array" and container.kind("col_attrs") == "group":
        matrix = Choice("matrix", _size(container.array("matrix")), row_axis=1)
        columns = _choices(_opened(container, _columns(container, "col_attrs")))
        yield Guess([matrix, *columns], "It is a loom file: a sample is a cell, which is a column of 'matrix'.")


def sparse_matrices(container: Container, fields: Fields) -> Iterator[Guess]:
    """The largest matrix, and the arrays that have a row for each of its rows."""
    if sparse.is_scipy_file(container):
        matrix = open_array(container, "/")
        assert isinstance(matrix, SparseMatrix)
        lines = "column" if matrix.axis else "row"
        yield Guess([Choice("x", 1, matrix.axis)], f"It is SciPy's sparse matrix: a sample is a dense {lines}.")
        return
    names = [name[: -len("/indptr")] for name in fields if re.search(r"^[^*]+[/_.]indptr$", name)]
    matrices = {path: array for path, array in _opened(container, names).items() if isinstance(array, SparseMatrix)}
    if not matrices:
        return
    path = max(matrices, key=lambda path: (not is_about_edges(path), _size(matrices[path])))
    matrix = matrices[path]
    parts = {name + mark + part for name in matrices for mark in "/_." for part in (*sparse.PARTS, "shape", "format")}
    others = _opened(container, [name for name in fields if name not in parts and not is_about_edges(name)])
    lined_up = {name: array for name, array in others.items() if array.shape[0] == matrix.shape[matrix.axis]}
    reason = f"{path!r} is a sparse matrix: a sample is one dense line of it."
    if container.kind(f"{path}/barcodes"):
        reason = f"It is a 10x file: a sample is a cell, with its counts from the sparse {path!r}."
    elif any(map(is_about_edges, matrices)):
        reason = f"It is a graph: a sample is a node, with its row of the sparse {path!r}."
    yield Guess([Choice(path, _size(matrix) + 1, matrix.axis), *_choices(lined_up)], reason)


def netcdf4(container: Container, fields: Fields) -> Iterator[Guess]:
    if not isinstance(container, HDF5Container) or not _is_netcdf(container):
        return
    paths = [name for name in fields if "*" not in name] + [a.name for n in fields if "*" in n for a in fields[n]]
    attributes = {path: Attributes(container, path) for path in paths}
    auxiliary = set()
    for path, own in attributes.items():
        names = " ".join(own.text(name) for name in ("bounds", "coordinates", "grid_mapping")).split()
        auxiliary |= {posixpath.join(posixpath.dirname(path), name) for name in names}
    scales = {path for path, own in attributes.items() if own.text("CLASS") == "DIMENSION_SCALE"}
    variables = _opened(container, [path for path in attributes if path not in scales | auxiliary])
    if not variables:
        return
    dimensions = {path: container.dimensions(path) for path in variables}
    main = max(variables, key=lambda path: _size(variables[path]))
    named = [name for name in dimensions[main] if name and _SAMPLE_DIMENSION.search(posixpath.basename(name))]
    dimension = [*named, *dimensions[main]][0]
    along = {path: names.index(dimension) for path, names in dimensions.items() if dimension in names}
    choices = [
        Choice(_variable_name(container, path), _size(variables[path]), axis, variables[path])
        for path, axis in along.items()
    ]
    yield Guess(
        choices,
        f"It is a netCDF-4 file: a sample is one place along the dimension {dimension!r}.",
        "" if named else f"that is merely the first dimension of {main!r}. For another, set row_axis",
    )


def _is_netcdf(container: Container) -> bool:
    if "_NCProperties" in Attributes(container, ""):
        return True
    top_level = (Attributes(container, name) for name in container.children("") if container.kind(name) == "array")
    return any("_Netcdf4Dimid" in own or "DIMENSION_LIST" in own or netcdf.is_placeholder(own) for own in top_level)


def _variable_name(container: Container, path: str) -> str:
    group, name = posixpath.split(path)
    own = posixpath.join(group, name.removeprefix(netcdf.SHADOWED_PREFIX))
    return own if netcdf.is_placeholder(Attributes(container, own)) else path


def matlab(container: Container, fields: Fields) -> Iterator[Guess]:
    top_level = [name for name in container.children("") if not is_internal(name)]
    marked = any("MATLAB_class" in Attributes(container, name) for name in top_level[:_MOST_PROBED])
    if not marked and container.kind("#refs#") != "group":
        return
    arrays = _opened(container, [path for name in top_level for path in _matlab_variables(container, name)])
    if not arrays:
        return
    choices = along_either_end(arrays, {path: _size(array) for path, array in arrays.items()})
    main = max(choices, key=lambda choice: choice.size)
    references = [array for array in arrays.values() if isinstance(array, ReferenceArray)]
    uneven = any(len({target.shape for target in array.targets.flat}) > 1 for array in references)
    in_cells = isinstance(arrays.get(main.path), ReferenceArray)
    sample = "one cell" if in_cells else f"along MATLAB's {'first' if main.row_axis else 'last'} dimension"
    yield Guess(
        choices,
        f"It is a MATLAB v7.3 file, whose axes HDF5 shows reversed: a sample is {sample} of {main.path!r}.",
        "" if in_cells or len(choices) > 1 else "no other variable has that length. For another axis, set row_axis",
        {"ragged": "pad"} if uneven else {},
    )


def _matlab_variables(container: Container, path: str, depth: int = 0) -> Iterator[str]:
    """The variable, or its fields if it is a struct or a cell array of structs. Plain text is no sample."""
    attributes = Attributes(container, path)
    if container.kind(path) == "group" and "MATLAB_sparse" not in attributes:
        for name in container.children(path) if depth < _MOST_NESTING else ():
            yield from _matlab_variables(container, f"{path}/{name}", depth + 1)
    elif attributes.text("MATLAB_class") != "char":
        yield path
    if attributes.text("MATLAB_class") == "cell" and "MATLAB_empty" not in attributes:
        assert isinstance(container, HDF5Container)
        for first in filter(None, container.referenced(path)[:1]):
            yield from (f"{path}/{name}" for name in container.children(first))


def pandas(container: Container, fields: Fields) -> Iterator[Guess]:
    groups = dict.fromkeys(posixpath.dirname(arrays[0].name) for arrays in fields.values())
    frames = []
    for group in groups:
        if "pandas_type" in Attributes(container, group) and "/meta/" not in group:
            table = f"{group}/table"
            paths = _columns(container, table if container.kind(table) == "array" else group)
            values = [path for path in paths if not re.search(r"[./](index\w*|axis\d\w*|block\d+_items\w*)$", path)]
            arrays = _opened(container, values)
            # A column of Python objects is stored as a pickle.
            frames.append(_choices({p: a for p, a in arrays.items() if is_text(a.dtype) or not a.dtype.hasobject}))
    frames = sorted(filter(None, frames), key=lambda choices: sum(choice.size for choice in choices), reverse=True)
    for choices in frames:
        doubt = f"the file has {len(frames)} frames, of which this is the largest" if len(frames) > 1 else ""
        reason = "It is a pandas file: a sample is a row. Columns of one type come together, and the index is left out."
        yield Guess(choices, reason, doubt)


def pytables(container: Container, fields: Fields) -> Iterator[Guess]:
    if "PYTABLES_FORMAT_VERSION" not in Attributes(container, ""):
        return
    for guess in by_lengths(fields, 0):
        yield Guess(guess.choices, "It is a PyTables file: a sample is a row.", guess.doubt, guess.options)


def in_columns(container: Container, guess: Guess) -> Guess:
    """A table that has ids or labels among its columns as those columns, so that each gets its place."""
    choices = []
    for choice in guess.choices:
        columns = _columns(container, choice.path) if container.kind(choice.path) == "array" else []
        if any(is_id(path) or is_label(path) for path in columns) and choice.row_axis == 0:
            choices += _choices(_opened(container, columns))
        else:
            choices.append(choice)
    if choices == guess.choices or not choices:
        return guess
    split = Guess(choices, guess.reason, guess.doubt, guess.options)
    split.ids += guess.ids
    return split


RECOGNISERS = (anndata, loom, matlab, netcdf4, pandas, sparse_matrices)
