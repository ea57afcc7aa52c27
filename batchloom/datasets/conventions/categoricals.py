"""Codes with names: HDF5's enums, and AnnData's categoricals."""

import posixpath

import h5py

from batchloom.datasets.collation import as_text
from batchloom.datasets.conventions.metadata import Attributes, values_of
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.meaning import Meaning, Name

Names = tuple[tuple[int, Name], ...]


def find_categorical(container: Container, group: str, attributes: Attributes) -> Array | None:
    """AnnData from 0.8 on stores a group of `codes` and `categories`."""
    if attributes.text("encoding-type") != "categorical":
        return None
    codes = container.array(f"{group}/codes")
    if codes.dtype.kind not in "iu":
        raise codes.error(f"the codes of a categorical are {codes.dtype}, not integers. Write the file again")
    codes.meaning = Meaning(names=_listed_names(container, f"{group}/categories"))
    return codes


def names_of(container: Container, array: Array, path: str, attributes: Attributes) -> Names | None:
    """For an array of integers."""
    members = h5py.check_enum_dtype(array.stored)
    if members is not None:
        return tuple(sorted((int(code), as_text(name)) for name, code in members.items()))
    if "categories" in attributes:  # AnnData 0.7 refers to a list beside the column
        frame, column = posixpath.split(path)
        listing = posixpath.join(frame, "__categories", column)
        if container.kind(listing) == "array":
            return _listed_names(container, listing)
    return None


def _listed_names(container: Container, path: str) -> Names:
    if container.kind(path) == "group":  # pandas' nullable types, of which categories never use the mask
        path = f"{path}/values"
    names = values_of(container.array(path), container).ravel().tolist()
    return tuple(enumerate(name if isinstance(name, int | float) else as_text(name) for name in names))
