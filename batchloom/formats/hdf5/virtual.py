"""HDF5 arrays whose data lies in other files: virtual arrays, and those with external storage.

A virtual array maps parts of other arrays, its sources, into one. h5py reads both kinds. Every source is checked
first, since HDF5 reads one that it cannot open as fill values.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from h5py import h5d, h5p, h5s

from batchloom.formats.array import Array, BorrowedRows
from batchloom.formats.hdf5.filters import check_installed, filters_of
from batchloom.formats.hdf5.h5py_array import H5pyArray
from batchloom.storage.files import File, Unreadable, note_unknown_files
from batchloom.storage.handle import open_file_limit

if TYPE_CHECKING:
    from batchloom.formats.hdf5.container import HDF5Container

_OpenSource = Callable[[File], "HDF5Container"]

_MAX_DEPTH = 8  # virtual arrays that nest deeper are taken for a loop
_DESCRIPTORS_PER_SOURCE = 2  # HDF5 keeps each source open, and the rest of the process needs descriptors too


@dataclass
class _VirtualSources:
    """What reading a virtual array involves."""

    files: set[File] = field(default_factory=set)
    filter_ids: set[int] = field(default_factory=set)
    rows: list[BorrowedRows] = field(default_factory=list)
    chunks: tuple[int, ...] | None = None  # those of the first source that has as many axes as the virtual array


def describe_virtual_array(file: File, name: str, dataset: h5d.DatasetID, open_source: _OpenSource) -> H5pyArray:
    sources = _check_sources(file, dataset, open_source, depth=0)
    array = H5pyArray(
        file,
        name,
        dataset,
        reason="virtual storage",
        chunks=sources.chunks,
        filters=tuple(sources.filter_ids),
        sources=tuple(sources.files),
    )
    array.borrowed_rows = tuple(sources.rows)
    return array


def _check_sources(file: File, dataset: h5d.DatasetID, open_source: _OpenSource, depth: int) -> _VirtualSources:
    if depth > _MAX_DEPTH:
        raise Unreadable("its virtual sources refer to each other in a loop")

    creation = dataset.get_create_plist()
    sources = _VirtualSources()
    for (file_name, array_path), mappings in _mappings_by_source(creation).items():
        if "%b" in file_name + array_path:  # numbered sources: the array ends where they do
            note_unknown_files()
            continue
        path = _source_path(file, file_name)
        array_path = _unescaped(array_path)
        try:
            with open_source(File.at(path)) as container:
                if container.kind(array_path) != "array":
                    raise Unreadable("it is missing. Restore it")
                source = container.h5_object(array_path)
                for mapping in mappings:
                    _check_mapping_fits(creation, mapping, source.shape)

                sources.files.add(container.file)
                if source.get_create_plist().get_layout() == h5d.VIRTUAL:
                    nested = _check_sources(container.file, source, open_source, depth + 1)
                    sources.files |= nested.files
                    sources.filter_ids |= nested.filter_ids
                else:
                    stored = _add_stored_source(sources, container, array_path, axes=len(dataset.shape))
                    sources.rows += filter(None, (_rows_of(creation, mapping, stored) for mapping in mappings))
        except Unreadable as error:
            raise Unreadable(f"its data is kept in {array_path!r} of {path}, but {error}") from error

    _check_open_file_limit(len(sources.files))
    return sources


def _mappings_by_source(creation: h5p.PropDCID) -> dict[tuple[str, str], list[int]]:
    """The numbers of a virtual array's mappings, by the name of the file and the path of the array that they read."""
    mappings: dict[tuple[str, str], list[int]] = {}
    for number in range(creation.get_virtual_count()):
        source = (creation.get_virtual_filename(number), creation.get_virtual_dsetname(number))
        mappings.setdefault(source, []).append(number)
    return mappings


def _source_path(file: File, file_name: str) -> str:
    if file_name == ".":
        return file.path
    return _find_source_file(file, _unescaped(file_name), "HDF5_VDS_PREFIX")


def _unescaped(name: str) -> str:
    return name.replace("%%", "%")


def _rows_of(creation: h5p.PropDCID, mapping: int, source: Array) -> BorrowedRows | None:
    """The rows that a mapping takes, if it lays a run of them along the first axis."""
    runs = []
    for space, shape in (
        (creation.get_virtual_vspace(mapping), ()),
        (creation.get_virtual_srcspace(mapping), source.shape),
    ):
        if space.get_select_type() == h5s.SEL_ALL:
            runs.append(range(*(shape or space.shape)[:1] or (0,)))
        elif space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
            start, stride, count, block = (numbers[0] for numbers in space.get_regular_hyperslab())
            if h5s.UNLIMITED in (count, block) or (count > 1 and stride != block):
                return None
            runs.append(range(start, start + count * block))
    if len(runs) < 2 or len(runs[0]) != len(runs[1]):
        return None
    return BorrowedRows(runs[0].start, len(runs[0]), runs[1].start, source.file, source.location)


def _add_stored_source(sources: _VirtualSources, container: "HDF5Container", path: str, axes: int) -> Array:
    array = container._array(path)  # not `array`, whose error would name the source and not the virtual array
    sources.files.add(array.file)
    if isinstance(array, H5pyArray):
        sources.files.update(array.sources)

    dataset = container.h5_object(path)
    filters = filters_of(dataset.get_create_plist())
    check_installed(filters)
    sources.filter_ids.update(hdf5_filter.id for hdf5_filter in filters)

    if sources.chunks is None and len(dataset.shape) == axes:
        sources.chunks = array.chunks[:axes]
    return array


def _check_mapping_fits(creation: h5p.PropDCID, mapping: int, source_shape: tuple[int, ...]) -> None:
    target = creation.get_virtual_vspace(mapping)
    if _is_unlimited(target):
        return  # the array follows its source's size

    selection = creation.get_virtual_srcspace(mapping)
    if selection.get_select_type() == h5s.SEL_ALL:
        fits = math.prod(source_shape) == target.get_select_npoints()
    else:
        fits = _lies_inside(selection, source_shape)
    if not fits:
        raise Unreadable(f"its shape {source_shape} is not what the virtual array maps. Make the virtual array again")


def _lies_inside(selection: h5s.SpaceID, shape: tuple[int, ...]) -> bool:
    bounds = selection.get_select_bounds()
    last_element = () if bounds is None else bounds[1]
    if not last_element:  # the selection is empty, or a scalar
        return True
    if len(last_element) != len(shape):
        return False
    return all(index < length for index, length in zip(last_element, shape, strict=True))


def _is_unlimited(selection: h5s.SpaceID) -> bool:
    if selection.get_select_type() != h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        return False
    _, _, counts, blocks = selection.get_regular_hyperslab()
    return h5s.UNLIMITED in (*counts, *blocks)


def _check_open_file_limit(file_count: int) -> None:
    limit = open_file_limit()
    needed = _DESCRIPTORS_PER_SOURCE * file_count
    if limit is not None and limit < needed:
        raise Unreadable(
            f"HDF5 keeps its {file_count} source files open, and this process may open only {limit}. "
            f"Run `ulimit -n {needed}`, or name those files as the source"
        )


def describe_external_array(file: File, name: str, dataset: h5d.DatasetID) -> H5pyArray:
    """Check each raw file first, since HDF5 would pad a short one with zeros."""
    creation = dataset.get_create_plist()
    remaining_bytes = dataset.get_space().get_simple_extent_npoints() * dataset.get_type().get_size()
    sources = []
    folder = ""  # where the names of the raw files start
    for number in range(creation.get_external_count()):
        if remaining_bytes <= 0:
            break
        encoded_name, offset, size = creation.get_external(number)
        source_name = os.fsdecode(encoded_name)
        path = _find_source_file(file, source_name, "HDF5_EXTFILE_PREFIX")
        source = File.at(path)
        if not path.endswith(source_name):
            raise Unreadable(f"its data is kept in {source_name!r}, which is missing. Restore that file")
        if source.size < offset + min(size, remaining_bytes):
            raise Unreadable(f"its data is kept in {source.path}, which is truncated. Restore that file")

        if not folder:
            folder = path.removesuffix(source_name)
        sources.append(source)
        remaining_bytes -= size

    return H5pyArray(
        file, name, dataset, reason="external storage", sources=tuple(sources), external_folder=os.fsencode(folder)
    )


def _find_source_file(file: File, name: str, prefix_variable: str) -> str:
    """The path of a file that `file` refers to by `name`. An environment variable may list folders to try first."""
    own_folder = os.path.dirname(file.path)
    real_folder = os.path.dirname(os.path.realpath(file.path))
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", own_folder).split(os.pathsep)
    folders = [*filter(None, prefixes), own_folder, os.getcwd(), real_folder]

    has_moved = os.path.isabs(name) and not os.path.exists(name)
    if has_moved:
        note_unknown_files()
    name_in_folder = os.path.basename(name) if has_moved else name
    for folder in folders:
        path = os.path.join(folder, name_in_folder)
        if os.path.isfile(path):
            return path
        note_unknown_files()
    raise Unreadable(f"its data is kept in {name!r}, which is missing. Put that file beside this one")
