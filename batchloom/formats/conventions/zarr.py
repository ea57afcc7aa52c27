"""How Zarr stores say what netCDF files say in other ways, as xarray writes them. And OME-Zarr and anemoi."""

import base64
import contextlib
import posixpath
import struct
from typing import Any

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.zarr.container import ZarrContainer

_DIMENSIONS = "_ARRAY_DIMENSIONS"  # xarray's attribute in version 2
_SCALAR = "_scalar_"  # the one dimension that netCDF's library gives a scalar


def cf_attributes(container: ZarrContainer, path: str) -> dict[str, Any]:
    """The attributes, with `_FillValue` as netCDF has it. Only xarray takes Zarr's own fill value for a missing one."""
    attributes = container.attributes(path)
    fill = attributes.get("_FillValue")
    document = container.document(path)
    if document.get("zarr_format") == 2:
        if _DIMENSIONS in attributes and _pyramid_above(container, path) is None and not _is_anemoi(container):
            fill = document.get("fill_value") if fill is None else fill
    elif isinstance(fill, str):
        with contextlib.suppress(ValueError, struct.error):
            [fill] = struct.unpack("<d", base64.b64decode(fill, validate=True))
    return attributes if fill is None else attributes | {"_FillValue": fill}


def dimension_names(container: ZarrContainer, path: str) -> list[str | None]:
    """The name of each axis of an array. Empty if the store names none."""
    document = container.document(path)
    names = document.get("dimension_names") or container.attributes(path).get(_DIMENSIONS)
    if names is None:
        axes = (_pyramid_above(container, path) or {}).get("axes")
        names = [axis.get("name") if isinstance(axis, dict) else axis for axis in _as_list(axes)]
    if len(_as_list(names)) != len(_as_list(document.get("shape"))):
        return []
    return [name if isinstance(name, str) and name else None for name in _as_list(names)]


def coordinate_path(container: ZarrContainer, path: str, dimension: str) -> str | None:
    """The array that labels a dimension of the one at `path`. A group inherits those of the groups above it."""
    while path and not container.has_one_array:
        path = posixpath.dirname(path)
        candidate = posixpath.join(path, dimension)
        if container.kind(candidate) == "array":
            return candidate if dimension_names(container, candidate) == [dimension] else None
    return None


def data_variables(container: ZarrContainer, names: list[str]) -> list[str]:
    """These top-level arrays without xarray's coordinates and scalars, unless that leaves none."""
    names = [name for name in names if container.attributes(name).get("encoding-type") != "null"]  # AnnData's None
    dimensions = {name: dimension_names(container, name) for name in names}
    if not any(dimensions.values()):
        return names
    listings = (container.attributes(name).get("coordinates") for name in ["", *names])
    coordinates = {name for listing in listings if isinstance(listing, str) for name in listing.split()}
    coordinates |= {name for name in names if dimensions[name] == [name]}
    coordinates |= {name for name in names if dimensions[name] == [_SCALAR]}
    bounds = (container.attributes(name).get("bounds") for name in coordinates.intersection(names))
    coordinates |= {name for name in bounds if isinstance(name, str)}
    return [name for name in names if name not in coordinates and container.document(name).get("shape")] or names


def finest_level(container: ZarrContainer, group: str) -> str | None:
    """The path of the array with the full resolution, if the group is an OME-Zarr image or label."""
    levels = _as_list((_pyramid(container, group) or {}).get("datasets"))
    name = levels[0].get("path") if levels and isinstance(levels[0], dict) else None
    path = posixpath.join(group.strip("/"), name) if isinstance(name, str) else None
    return path if path and container.kind(path) == "array" else None


def missing_dates(container: ZarrContainer, dates: Array) -> np.ndarray:
    """For each of an anemoi store's dates, whether its attribute `missing_dates` lists it."""
    if dates.dtype.kind != "M":
        raise dates.error(f"it holds {dates.dtype}, and an anemoi store has datetime64. Leave out `is_missing`")
    listing = container.attributes("").get("missing_dates") or []
    try:
        missing = np.array(list(map(str.strip, listing)), "datetime64[s]")  # numbers would pass for seconds
    except (TypeError, ValueError) as error:
        raise dates.error(f"the attribute 'missing_dates' is no list of dates ({error}). Correct it") from None
    return np.isin(container.read(dates, dates.whole, container.store), missing)


def _pyramid(container: ZarrContainer, group: str) -> dict[str, Any] | None:
    if container.has_one_array:
        return None
    attributes = container.attributes(group)
    ome = attributes.get("ome")  # since version 0.5
    pyramids = _as_list((ome if isinstance(ome, dict) else attributes).get("multiscales"))
    return pyramids[0] if pyramids and isinstance(pyramids[0], dict) else None


def _pyramid_above(container: ZarrContainer, path: str) -> dict[str, Any] | None:
    """Some writers put each level in a group of its own."""
    group = posixpath.dirname(path.strip("/"))
    return _pyramid(container, group) or _pyramid(container, posixpath.dirname(group))


def _is_anemoi(container: ZarrContainer) -> bool:
    """It names dimensions as xarray does, but its fill value of 0 is a longitude or a mean like any other."""
    return "frequency" in container.attributes("") and container.kind("dates") == container.kind("data") == "array"


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
