"""Guesses for formats that say what a sample is. Each `guess_*` function yields nothing for other files."""

import math
import posixpath
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from batchloom.cli.inspection.array_names import is_about_edges, is_id, is_internal, is_label
from batchloom.cli.inspection.guessing.by_shapes import guess_from_row_counts, line_up_at_either_end
from batchloom.cli.inspection.guessing.fields_guess import FieldsGuess, GuessedField
from batchloom.cli.inspection.survey import ArraysByField, why_no_tensor
from batchloom.errors import DataError, listed
from batchloom.formats.array import Array
from batchloom.formats.composed import ReferenceArray
from batchloom.formats.container import Container
from batchloom.formats.conventions import netcdf, sparse, zarr
from batchloom.formats.conventions.labels import dimensions_of
from batchloom.formats.conventions.metadata import Attributes
from batchloom.formats.conventions.opening import open_array
from batchloom.formats.dtypes import common, is_text
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.sparse import SparseMatrix
from batchloom.formats.zarr.container import ZarrContainer

_MAX_NAMES_PROBED = 64  # top-level names, to tell whether MATLAB wrote a file
_MAX_STRUCT_DEPTH = 8  # links can form loops

_SAMPLES_BY_FORMAT = {
    "image folder": "an image of the folder",
    "tar": "the members of a WebDataset shard that share a name",
    "Parquet": "a row of the table",
    "Arrow": "a row of the table",
}

_SPARSE_INDPTR = re.compile(r"^([^*]+)[/_.]indptr$")  # the group is the path of the matrix
_SAMPLE_DIMENSION = re.compile(r"(?i)(^|_)(time|t|date|samples?|obs|records?|examples?|index|batch)(_|$)")
_PANDAS_INDEX = re.compile(r"[./](index\w*|axis\d\w*|block\d+_items\w*)$")  # the names of rows and of columns


# AnnData and loom


def guess_anndata(container: Container, fields: ArraysByField) -> Iterator[FieldsGuess]:
    if not _is_anndata(container):
        return

    index_path = f"obs/{Attributes(container, 'obs').text('_index')}"
    column_paths = [path for path in _column_paths(container, "obs") if path != index_path]
    columns = _as_fields(_open_usable(container, column_paths))

    doubt = ""
    for path in ("X", *_column_paths(container, "layers"), "raw/X", *_column_paths(container, "obsm")):
        matrix = _open_usable(container, [path]).get(path)
        if matrix is None:
            continue
        if isinstance(matrix, SparseMatrix) and matrix.axis != 0:
            if not doubt:
                doubt = f"the sparse {path!r} is CSC, which cannot be read by cell. Store it with `tocsr()`"
            continue

        reason = f"It is an AnnData file: a sample is a cell, with its row of {path!r} and its columns of 'obs'."
        yield FieldsGuess([_matrix_field(path, matrix, row_axis=0), *columns], reason, doubt)
        return

    if columns:
        yield FieldsGuess(columns, "It is an AnnData file with no matrix to read by cell.", doubt)


def _is_anndata(container: Container) -> bool:
    says_so = Attributes(container, "").text("encoding-type") == "anndata"
    has_encoded_x = "encoding-type" in Attributes(container, "X")
    return says_so or has_encoded_x or bool(container.kind("obs") and container.kind("var"))


def guess_loom(container: Container, fields: ArraysByField) -> Iterator[FieldsGuess]:
    if container.kind("matrix") == "array" and container.kind("col_attrs") == "group":
        matrix = GuessedField("matrix", _size(container.array("matrix")), row_axis=1)
        columns = _as_fields(_open_usable(container, _column_paths(container, "col_attrs")))
        yield FieldsGuess([matrix, *columns], "It is a loom file: a sample is a cell, which is a column of 'matrix'.")


# Sparse matrices


def guess_sparse(container: Container, fields: ArraysByField) -> Iterator[FieldsGuess]:
    """The largest sparse matrix, and the arrays that have a row for each of its rows."""
    if sparse.is_scipy_file(container):
        yield _guess_scipy(container)
        return

    matrices = _sparse_matrices(container, fields)
    if not matrices:
        return
    path = max(matrices, key=lambda path: (not is_about_edges(path), _size(matrices[path])))
    matrix = matrices[path]

    parts = _names_of_parts(matrices)
    other_names = [name for name in fields if name not in parts and not is_about_edges(name)]
    others = _open_usable(container, other_names)
    lined_up = {name: array for name, array in others.items() if array.shape[0] == matrix.shape[matrix.axis]}

    if container.kind(f"{path}/barcodes"):
        reason = f"It is a 10x file: a sample is a cell, with its counts from the sparse {path!r}."
    elif any(map(is_about_edges, matrices)):
        reason = f"It is a graph: a sample is a node, with its row of the sparse {path!r}."
    else:
        reason = f"{path!r} is a sparse matrix: a sample is one dense line of it."
    yield FieldsGuess([_matrix_field(path, matrix, matrix.axis), *_as_fields(lined_up)], reason)


def _guess_scipy(container: Container) -> FieldsGuess:
    matrix = open_array(container, "/")
    assert isinstance(matrix, SparseMatrix)
    line = "row" if matrix.axis == 0 else "column"
    field = GuessedField("x", size=1, row_axis=matrix.axis)
    return FieldsGuess([field], f"It is SciPy's sparse matrix: a sample is a dense {line}.")


def _sparse_matrices(container: Container, fields: ArraysByField) -> dict[str, SparseMatrix]:
    paths = [match[1] for match in map(_SPARSE_INDPTR.search, fields) if match]
    arrays = _open_usable(container, paths)
    return {path: array for path, array in arrays.items() if isinstance(array, SparseMatrix)}


def _names_of_parts(matrix_paths: Iterable[str]) -> set[str]:
    """The names that the arrays inside these sparse matrices can have."""
    suffixes = [separator + part for separator in "/_." for part in (*sparse.PARTS, "shape", "format")]
    return {path + suffix for path in matrix_paths for suffix in suffixes}


# Formats of rows


def guess_rows(container: Container, fields: ArraysByField) -> Iterator[FieldsGuess]:
    """All columns. A table of single values is first offered with the numbers that are no label as one input."""
    sample = _SAMPLES_BY_FORMAT.get(container.format)
    if sample is None:
        return
    # Hugging Face's `image.bytes` also answers to `image`.
    paths = [short if container.kind(short := name.removesuffix(".bytes")) else name for name in container.children("")]
    columns = _as_fields(_open_usable(container, paths))
    if not columns:
        return
    guess = FieldsGuess(columns, f"A sample is {sample}.")
    if all(field.has_one_value for field in guess.fields):
        if any(is_label(field.path) for field in guess.fields):
            yield from _with_stacked_input(guess, columns)
        elif len(guess.fields) > 2:
            guess.reason += " No column is named like a label. For a model, choose them as in 'fields={x:[a,b],y:c}'."
    yield guess


def _with_stacked_input(guess: FieldsGuess, columns: list[GuessedField]) -> Iterator[FieldsGuess]:
    """The most columns that one type holds are stacked. None holds both int64 and floats."""
    inputs = [field for field in columns if field.path not in guess.id_paths and not is_label(field.path)]
    types = {field.path: field.array.dtype for field in inputs if field.array and field.array.dtype.kind in "biuf"}
    stacks = [[path for path in types if common(types[path], np.dtype(wide)) is not None] for wide in ("f8", "i8")]
    stack = max(stacks, key=len)
    if len(stack) < 2:
        stack = [guess.fields[0].path]

    reason = guess.reason
    if len(stack) > 1:
        reason += f" {len(stack)} columns are stacked as the input 'x'."
    if apart := [field.path for field in inputs if field.path not in stack]:
        reason += f" These are keys of their own, and no part of the input: {listed(apart)}."
        reason += " To stack int64 with floats, store it as int32 or float." if types.keys() & apart else ""

    others = {key: field for key, field in zip(guess.keys, guess.fields, strict=True) if field.path not in stack}
    if len(stack) > 1 and "x" not in others:
        paths: dict[str, Any] = {"x": [field.config_path for field in inputs if field.path in stack]}
        paths |= {key: field.config_path for key, field in others.items()}
        stacked = FieldsGuess(guess.fields, reason, options={"fields": paths})
        stacked.id_paths = guess.id_paths
        yield stacked
    elif len(stack) == 1:
        guess.reason = reason


# OME-Zarr


def guess_ome(container: Container, fields: ArraysByField) -> Iterator[FieldsGuess]:
    if not isinstance(container, ZarrContainer) or not zarr.finest_level(container, ""):
        return
    masks = [f"labels/{name}" for name in container.children("labels")]
    masks = [mask for mask in masks if zarr.finest_level(container, mask)]
    paths = dict(zip(("image", "label"), ["/", *masks], strict=False))
    guessed = [GuessedField(path, size=1, row_axis=None) for path in paths.values()]
    reason = "It is OME-Zarr: a sample is an image at its finest level. To cut it into boxes, set `patch`."
    yield FieldsGuess(guessed, reason, options={"fields": paths, "ragged": "pad"})


# netCDF-4, and Zarr as xarray writes it


def guess_netcdf(container: Container, fields: ArraysByField) -> Iterator[FieldsGuess]:
    """The variables along one dimension of the largest: one named like time or samples, or else its first."""
    is_zarr = isinstance(container, ZarrContainer)
    if not is_zarr and not (isinstance(container, HDF5Container) and _is_netcdf(container)):
        return
    variables = _open_usable(container, _netcdf_data_paths(container, fields))
    if not variables:
        return

    dimensions = {path: _dimension_names(container, array) for path, array in variables.items()}
    largest = max(variables, key=lambda path: _size(variables[path]))
    if is_zarr and not any(dimensions[largest]):
        return
    likely = [name for name in dimensions[largest] if name and _SAMPLE_DIMENSION.search(name)]
    dimension = likely[0] if likely else dimensions[largest][0]
    doubt = "" if likely else f"that is merely the first dimension of {largest!r}. For another, set row_axis"

    guessed = []
    for path, variable in variables.items():
        if dimension in dimensions[path]:
            row_axis = dimensions[path].index(dimension)
            guessed.append(GuessedField(_netcdf_name(container, path), _size(variable), row_axis, variable))

    kind = "a Zarr store with named axes" if is_zarr else "a netCDF-4 file"
    yield FieldsGuess(guessed, f"It is {kind}: a sample is one place along the dimension {dimension!r}.", doubt)


def _dimension_names(container: Container, array: Array) -> list[str | None]:
    names = [None if dimension is None else dimension[0] for dimension in dimensions_of(container, array.name)]
    return names or [None] * len(array.shape)


def _is_netcdf(container: Container) -> bool:
    if "_NCProperties" in Attributes(container, ""):
        return True
    for name in container.children(""):
        if container.kind(name) == "array":
            attributes = Attributes(container, name)
            if "_Netcdf4Dimid" in attributes or "DIMENSION_LIST" in attributes or netcdf.is_placeholder(attributes):
                return True
    return False


def _netcdf_data_paths(container: Container, fields: ArraysByField) -> list[str]:
    """The paths of the variables that hold data, rather than coordinates, bounds or a grid mapping."""
    paths = [name for name in fields if "*" not in name]
    for name, arrays in fields.items():
        if "*" in name:
            paths += [array.name for array in arrays]
    paths = list(dict.fromkeys(paths))

    auxiliary = set(Attributes(container, "").text("coordinates").split())
    for path in paths:
        attributes = Attributes(container, path)
        coordinates = [dimension[1] for dimension in dimensions_of(container, path) if dimension]
        if attributes.text("CLASS") == "DIMENSION_SCALE" or path in coordinates:
            auxiliary.add(path)
        group = posixpath.dirname(path)
        for attribute in ("bounds", "coordinates", "grid_mapping"):
            auxiliary.update(posixpath.join(group, name) for name in attributes.text(attribute).split())
    return [path for path in paths if path not in auxiliary]


def _netcdf_name(container: Container, path: str) -> str:
    """The path as netCDF shows it. A variable that shares its name with a dimension is stored under a prefix."""
    group, name = posixpath.split(path)
    unprefixed = posixpath.join(group, name.removeprefix(netcdf.SHADOWED_PREFIX))
    return unprefixed if netcdf.is_placeholder(Attributes(container, unprefixed)) else path


# MATLAB


def guess_matlab(container: Container, fields: ArraysByField) -> Iterator[FieldsGuess]:
    top_level = [name for name in container.children("") if not is_internal(name)]
    has_matlab_class = any("MATLAB_class" in Attributes(container, name) for name in top_level[:_MAX_NAMES_PROBED])
    if not has_matlab_class and container.kind("#refs#") != "group":
        return
    paths = [path for name in top_level for path in _matlab_variables(container, name)]
    arrays = _open_usable(container, paths)
    if not arrays:
        return

    sizes = {path: _size(array) for path, array in arrays.items()}
    guessed = line_up_at_either_end(arrays, sizes)
    largest = max(guessed, key=lambda field: field.size)

    doubt = ""
    if isinstance(arrays.get(largest.path), ReferenceArray):
        sample = "one cell"
    else:
        sample = "along MATLAB's first dimension" if largest.row_axis else "along MATLAB's last dimension"
        if len(guessed) == 1:
            doubt = "no other variable has that length. For another axis, set row_axis"

    reason = f"It is a MATLAB v7.3 file, whose axes HDF5 shows reversed: a sample is {sample} of {largest.path!r}."
    is_ragged = any(map(_has_uneven_cells, arrays.values()))
    yield FieldsGuess(guessed, reason, doubt, options={"ragged": "pad"} if is_ragged else {})


def _matlab_variables(container: Container, path: str, depth: int = 0) -> Iterator[str]:
    """The variable, or its fields if it is a struct or a cell array of structs. Plain text is no sample."""
    attributes = Attributes(container, path)
    matlab_class = attributes.text("MATLAB_class")

    is_struct = container.kind(path) == "group" and "MATLAB_sparse" not in attributes
    if is_struct:
        if depth < _MAX_STRUCT_DEPTH:
            for name in container.children(path):
                yield from _matlab_variables(container, f"{path}/{name}", depth + 1)
    elif matlab_class != "char":
        yield path

    if matlab_class == "cell" and "MATLAB_empty" not in attributes:
        assert isinstance(container, HDF5Container)
        cells = container.referenced(path)
        if cells and cells[0]:  # the first cell is taken to show the fields of all
            yield from (f"{path}/{name}" for name in container.children(cells[0]))


def _has_uneven_cells(array: Array) -> bool:
    if not isinstance(array, ReferenceArray):
        return False
    return len({target.shape for target in array.targets.flat}) > 1


# pandas and PyTables


def guess_pandas(container: Container, fields: ArraysByField) -> Iterator[FieldsGuess]:
    """One guess for each data frame, the largest first."""
    groups = dict.fromkeys(posixpath.dirname(arrays[0].name) for arrays in fields.values())
    frames = []
    for group in groups:
        if "pandas_type" in Attributes(container, group) and "/meta/" not in group:
            columns = _pandas_columns(container, group)
            if columns:
                frames.append(columns)
    frames.sort(key=lambda columns: sum(column.size for column in columns), reverse=True)

    reason = "It is a pandas file: a sample is a row. Columns of one type come together, and the index is left out."
    doubt = f"the file has {len(frames)} frames, of which this is the largest" if len(frames) > 1 else ""
    for columns in frames:
        yield FieldsGuess(columns, reason, doubt)


def _pandas_columns(container: Container, group: str) -> list[GuessedField]:
    table = f"{group}/table"
    is_table_format = container.kind(table) == "array"
    paths = _column_paths(container, table if is_table_format else group)
    arrays = _open_usable(container, [path for path in paths if not _PANDAS_INDEX.search(path)])

    # A column of Python objects is stored as a pickle.
    without_pickles = {
        path: array for path, array in arrays.items() if is_text(array.dtype) or not array.dtype.hasobject
    }
    return _as_fields(without_pickles)


def guess_pytables(container: Container, fields: ArraysByField) -> Iterator[FieldsGuess]:
    if "PYTABLES_FORMAT_VERSION" not in Attributes(container, ""):
        return
    for guess in guess_from_row_counts(fields, row_axis=0):
        yield FieldsGuess(guess.fields, "It is a PyTables file: a sample is a row.", guess.doubt, guess.options)


def split_tables(container: Container, guess: FieldsGuess) -> FieldsGuess:
    """Replace each table that has ids or labels by its columns, so that the ids are left out and labels are found."""
    fields = []
    for field in guess.fields:
        column_paths = _column_paths(container, field.path) if container.kind(field.path) == "array" else []
        if field.row_axis == 0 and any(is_id(path) or is_label(path) for path in column_paths):
            fields += _as_fields(_open_usable(container, column_paths))
        else:
            fields.append(field)
    if not fields or fields == guess.fields:
        return guess

    by_columns = FieldsGuess(fields, guess.reason, guess.doubt, guess.options)
    by_columns.id_paths += guess.id_paths
    return by_columns


# In the order in which they are tried. PyTables says little about the samples, so `ranking` tries it later.
FORMAT_GUESSERS = (
    guess_rows,
    guess_anndata,
    guess_loom,
    guess_matlab,
    guess_ome,
    guess_netcdf,
    guess_pandas,
    guess_sparse,
)


# Shared by the formats


def _open_usable(container: Container, paths: Iterable[str]) -> dict[str, Array]:
    """Open these arrays as a dataset would see them, and leave out those that cannot be fields."""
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


def _column_paths(container: Container, table: str) -> list[str]:
    """The paths of the columns of a compound array, or of a group of arrays."""
    if container.kind(table) == "array":
        names = container.array(table).dtype.names or ()
        return [f"{table}.{name}" for name in names]
    return [f"{table}/{name}" for name in container.children(table) if not name.startswith("_")]


def _size(array: Array) -> int:
    """The number of values in the array, or in the arrays that it refers to."""
    if isinstance(array, ReferenceArray):
        return sum(math.prod(target.shape) for target in array.targets.flat)
    return math.prod(array.shape)


def _as_fields(arrays: dict[str, Array]) -> list[GuessedField]:
    return [GuessedField(path, _size(array), row_axis=0, array=array) for path, array in arrays.items()]


def _matrix_field(path: str, matrix: Array, row_axis: int) -> GuessedField:
    """The field of a format's main matrix. It counts one value more, so that it wins a tie with a column."""
    return GuessedField(path, _size(matrix) + 1, row_axis)
