"""Integer codes that stand for names: HDF5's enums, and AnnData's categoricals."""

import posixpath

import h5py

from batchloom.datasets.collation import as_text
from batchloom.datasets.conventions.metadata import Attributes, values_of
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.meaning import Meaning, Name
from batchloom.formats.views import TableColumn
from batchloom.old_defaults import old_defaults

CodeNames = tuple[tuple[int, Name], ...]  # each code with its name, in order of code


def find_categorical(container: Container, group: str, attributes: Attributes) -> Array | None:
    """The codes with their names, if this is the group of `codes` and `categories` that AnnData writes since 0.8."""
    if attributes.text("encoding-type") != "categorical":
        return None
    codes = container.array(f"{group}/codes")
    if codes.dtype.kind not in "iu":
        raise codes.error(f"the codes of a categorical are {codes.dtype}, not integers. Write the file again")
    codes.meaning = Meaning(names=_read_names(container, f"{group}/categories"))
    return codes


def names_of(container: Container, array: Array, path: str, attributes: Attributes) -> CodeNames | None:
    """What the integers in an array stand for, if it is an enum or a categorical of AnnData 0.7 or earlier."""
    code_by_name = h5py.check_enum_dtype(array.stored)
    if code_by_name is not None:
        return tuple(sorted((int(code), as_text(name)) for name, code in code_by_name.items()))

    if "categories" in attributes:  # a reference to a list of the same name, in a group beside the column
        frame, column = posixpath.split(path)
        names_path = posixpath.join(frame, "__categories", column)
        if container.kind(names_path) == "array":
            return _read_names(container, names_path)

    if isinstance(array, TableColumn) and array.outer.name.strip("/") in ("obs", "var") and not old_defaults():
        names_path = f"uns/{array.column}_categories"
        if container.kind(names_path) == "array":
            return _read_names(container, names_path)
    return None


def _read_names(container: Container, path: str) -> CodeNames:
    """From a list in which each name's index is its code."""
    if container.kind(path) == "group":  # one of pandas' nullable types, whose mask categories never use
        path = f"{path}/values"
    stored = values_of(container.array(path), container).ravel().tolist()
    names = [name if isinstance(name, int | float) else as_text(name) for name in stored]
    return tuple(enumerate(names))
