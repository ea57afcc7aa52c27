"""HDF5 files: h5py reads the metadata, and each array gets the fastest reader that is sure to be right."""

import math
import operator
import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5s, h5t

from batchloom.errors import DataError
from batchloom.formats.array import Array, field_error
from batchloom.formats.container import Container
from batchloom.formats.contiguous import ContiguousArray
from batchloom.formats.hdf5.chunk_index import NotIndexable, index_chunks
from batchloom.formats.hdf5.chunked import ChunkedArray
from batchloom.formats.hdf5.filters import Filter, filters_of, obstacle
from batchloom.formats.hdf5.library import (
    H5PY_FAULTS,
    H5pyArray,
    encode_path,
    filter_available,
    home_of,
    make_room_for_names,
    open_hdf5,
)
from batchloom.formats.hdf5.variable import REFERENCE, VariableArray, has_plain_values
from batchloom.io.files import File, Unreadable
from batchloom.io.retries import retried
from batchloom.io.store import Store, open_file_limit
from batchloom.sizes import MIB

_MAX_VIRTUAL_DEPTH = 8


class HDF5Container(Container):
    format = "HDF5"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._h5 = open_hdf5(file.path)
        self._user_block = self._h5.userblock_size
        self._name_bytes = 0
        self._last: tuple[str | None, Any] = (None, None)
        self._paths: dict[int, str] | None = None  # of all objects, by address

    def close(self) -> None:
        self._last = (None, None)
        self._h5.close()
        super().close()

    def children(self, group: str) -> list[str]:
        found = self._object(group)
        try:
            names = self._patiently(lambda: list(self._object(group))) if isinstance(found, h5g.GroupID) else []
        except H5PY_FAULTS as error:
            raise self._damaged(group, error) from error
        if (size := sum(map(len, names)) + 8 * len(names)) > max(self._name_bytes, MIB):
            make_room_for_names(self._h5, size)
            self._name_bytes = size
        return [name.decode("utf-8", "surrogateescape") for name in names]

    def kind(self, path: str) -> str | None:
        found = self._object(path)
        return "array" if isinstance(found, h5d.DatasetID) else "group" if isinstance(found, h5g.GroupID) else None

    def attributes(self, path: str) -> Any:
        found = self._object(path)
        return {} if found is None else h5py.AttributeManager(h5py.HLObject(found))

    def dangles(self, path: str) -> bool:
        return self._object(path) is None and self._link(path) is not None

    def referenced(self, path: str) -> list[str | None]:
        """For each element of an array of object references, the path of its target. None if it has none."""
        dataset = self._object(path)
        if home_of(dataset) != self.file.path:
            cause = f"its references point into {home_of(dataset)}, which it links to. Name that file as the source"
            raise field_error(self.file.path, path, cause)
        addresses = np.zeros(dataset.shape, np.uint64)
        try:
            if addresses.size:
                dataset.read(h5s.ALL, h5s.ALL, addresses, h5t.STD_REF_OBJ)
            if self._paths is None:
                self._paths = self._paths_by_address()
        except H5PY_FAULTS as error:
            raise self._damaged(path, error) from error
        return list(map(self._paths.get, addresses.ravel().tolist()))

    def _paths_by_address(self) -> dict[int, str]:
        """In one walk. HDF5 would search the whole file for the name of each."""
        paths: dict[int, str] = {}

        def note(name: bytes, link: h5l.LinkInfo) -> None:
            if link.type == h5l.TYPE_HARD:
                paths.setdefault(link.u, name.decode("utf-8", "surrogateescape"))

        self._h5.id.links.visit(note, info=True)
        return paths

    def dimensions(self, path: str) -> list[str | None]:
        """For each axis of an array, the path of its dimension scale, if it has one."""
        try:
            dataset = h5py.Dataset(self._object(path))
            return [axis[0].name.lstrip("/") if len(axis) else None for axis in dataset.dims]
        except H5PY_FAULTS as error:
            raise self._damaged(path, error) from error

    def small_values(self, path: str) -> np.ndarray:
        """All values of an array, through the file that is open anyway."""
        try:
            return h5py.Dataset(self._object(path))[...]
        except H5PY_FAULTS as error:
            raise self._damaged(path, error) from error

    def _identity(self, group: str) -> Hashable:
        return self._object(group)  # equal for every path to one group

    def _object(self, path: str) -> Any:
        if path != self._last[0]:  # callers ask for an object's kind and then for the object
            try:
                self._last = (path, self._patiently(lambda: h5o.open(self._h5.id, encode_path(path))))
            except H5PY_FAULTS as error:
                self._last = (path, None)
                if isinstance(self._link(path), h5py.HardLink) and "datatype" not in str(error):
                    raise self._damaged(path, error) from error
        return self._last[1]

    def _patiently(self, action: Callable[[], Any]) -> Any:
        """After a transient error the file is opened again, so `action` must look its objects up itself."""
        return retried(action, self.file.path, recover=self._reopen)

    def _reopen(self) -> None:
        self._last = (None, None)
        self._h5.close()
        self.file.check()
        self._h5 = open_hdf5(self.file.path)

    def _link(self, path: str) -> object:
        try:
            return self._h5.get(path, getlink=True)
        except H5PY_FAULTS:
            return None

    def _damaged(self, path: str, error: Exception) -> DataError:
        return field_error(self.file.path, path, f"its metadata is damaged ({error}). Restore the file")

    def _absence(self, path: str) -> str:
        parts = path.strip("/").split("/")
        for prefix in ("/".join(parts[:depth]) for depth in range(1, len(parts) + 1)):
            link = self._link(prefix) if self.kind(prefix) is None else None
            if isinstance(link, h5py.ExternalLink):
                return f"it links to {link.path!r} in {link.filename!r}, which is missing. Restore that file"
            if isinstance(link, h5py.SoftLink):
                return f"it links to {link.path!r}, which is missing. Name an array that exists"
        return super()._absence(path)

    def _array(self, path: str) -> Array:
        return self._patiently(lambda: self._described(path))

    def _described(self, path: str) -> Array:
        dataset = self._object(path)
        try:
            if dataset.shape is None:
                raise Unreadable("it is an empty dataspace, with no rows. Leave it out of `fields`")
            if (home := home_of(dataset)) == self.file.path:
                array = _describe(self.file, path, dataset, self._user_block, self.store)
            else:
                user_block = h5py.h5i.get_file_id(dataset).get_create_plist().get_userblock()
                array = _describe(File.at(home), path, dataset, user_block, self.store)
        except H5PY_FAULTS as error:
            raise Unreadable(f"h5py cannot describe it ({error}). Leave it out of `fields`") from error
        if isinstance(array, H5pyArray):
            array.entry, array.name_bytes = self.file, self._name_bytes
        return array


def _describe(file: File, name: str, dataset: h5d.DatasetID, user_block: int, store: Store) -> Array:
    creation = dataset.get_create_plist()
    layout = creation.get_layout()
    if layout == h5d.VIRTUAL:
        behind = _virtual_sources(file, dataset)
        return H5pyArray(file, name, dataset, behind.chunks, "virtual storage", (*behind.filters,), (*behind.files,))
    if creation.get_external_count():
        folder, sources = _external_sources(file, dataset)
        return H5pyArray(file, name, dataset, None, "external storage", (), sources, os.fsencode(folder))
    chunks = creation.get_chunk() if layout == h5d.CHUNKED else None
    filters = filters_of(creation)
    dtype = dataset.dtype
    try:
        if not dtype.hasobject:
            # h5py's dtype can differ from what is stored: 12-bit integers, bfloat16, padded strings.
            stored = dataset.get_type()
            if stored.get_class() != h5t.OPAQUE and not stored.equal(h5t.py_create(dtype, logical=True)):
                raise NotIndexable("a type that HDF5 converts")
            return _located(file, name, dataset, dtype, user_block, store)
        if not has_plain_values(dataset):
            raise NotIndexable("variable-length data that HDF5 converts")
        references = _located(file, name, dataset, REFERENCE, user_block, store)
        return VariableArray(references, dtype, chunks, user_block)
    except NotIndexable as reason:
        _check_installed(filters)
        return H5pyArray(file, name, dataset, chunks, str(reason), tuple(each.id for each in filters))


def _located(file: File, name: str, dataset: h5d.DatasetID, stored: np.dtype, user_block: int, store: Store) -> Array:
    """The array with the places of its bytes, if they are sure."""
    creation = dataset.get_create_plist()
    layout = creation.get_layout()
    if layout == h5d.COMPACT:
        raise NotIndexable("compact storage")
    if layout == h5d.CONTIGUOUS:
        size = math.prod(dataset.shape) * stored.itemsize
        if not size or dataset.get_storage_size() != size:
            raise NotIndexable("unwritten data")
        return ContiguousArray(file, name, dataset.shape, stored, dataset.get_offset())
    filters = filters_of(creation)
    reason = obstacle(filters, stored.itemsize)
    if reason:
        raise NotIndexable(reason)
    chunks = creation.get_chunk()
    index = index_chunks(dataset, file, chunks, user_block, store)
    fill = b"" if index.sizes.all() else _fill_value(dataset)
    return ChunkedArray(file, name, dataset.shape, stored, chunks, index, filters, fill)


def _check_installed(filters: Iterable[Filter]) -> None:
    for step in filters:
        if not filter_available(step.id):
            raise Unreadable(
                f"it needs the HDF5 filter {step.name!r} (id {step.id}), which is not installed. "
                "`pip install hdf5plugin` brings the common ones; for others, set HDF5_PLUGIN_PATH"
            )


def _fill_value(dataset: h5d.DatasetID) -> bytes:
    creation = dataset.get_create_plist()
    undefined = creation.fill_value_defined() == h5d.FILL_VALUE_UNDEFINED
    if undefined or creation.get_fill_time() == h5d.FILL_TIME_NEVER or dataset.dtype.kind not in "biufc":
        raise NotIndexable("unwritten chunks without a plain fill value")
    return np.array(h5py.Dataset(dataset).fillvalue, dataset.dtype).tobytes()


def _beside_or_here(file: File, name: str, prefix_variable: str) -> str:
    home = os.path.dirname(file.path)
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", home).split(os.pathsep)
    tail = os.path.basename(name) if os.path.isabs(name) and not os.path.exists(name) else name
    for folder in (*filter(None, prefixes), home, os.getcwd(), os.path.dirname(os.path.realpath(file.path))):
        if os.path.isfile(path := os.path.join(folder, tail)):
            return path
    raise Unreadable(f"its data is kept in {name!r}, which is missing. Put that file beside this one")


@dataclass
class _Behind:
    """What lies behind a virtual array."""

    files: set[File] = field(default_factory=set)
    filters: set[int] = field(default_factory=set)
    chunks: tuple[int, ...] | None = None


def _virtual_sources(file: File, dataset: h5d.DatasetID, depth: int = 0) -> _Behind:
    """Check every source, since HDF5 reads one that it cannot open as fill values."""
    if depth > _MAX_VIRTUAL_DEPTH:
        raise Unreadable("its virtual sources refer to each other in a loop")
    creation, behind = dataset.get_create_plist(), _Behind()
    mappings: dict[tuple[str, str], list[int]] = {}
    for at in range(creation.get_virtual_count()):
        mappings.setdefault((creation.get_virtual_filename(at), creation.get_virtual_dsetname(at)), []).append(at)
    for (name, inner), uses in mappings.items():
        if "%b" in name + inner:  # numbered sources: the array ends where they do
            continue
        path = file.path if name == "." else _beside_or_here(file, name.replace("%%", "%"), "HDF5_VDS_PREFIX")
        inner = inner.replace("%%", "%")
        try:
            with HDF5Container(File.at(path)) as container:
                if container.kind(inner) != "array":
                    raise Unreadable("it is missing. Restore it")
                source = container._object(inner)
                for at in uses:
                    _check_mapping_fits(creation, at, source.shape)
                _note_source(behind, container, inner, len(dataset.shape), depth)
        except Unreadable as error:
            raise Unreadable(f"its data is kept in {inner!r} of {path}, but {error}") from error
    allowed = open_file_limit()
    if allowed is not None and allowed < 2 * len(behind.files):
        raise Unreadable(
            f"HDF5 keeps its {len(behind.files)} source files open, and this process may open only {allowed}. "
            f"Run `ulimit -n {2 * len(behind.files)}`, or name those files as the source"
        )
    return behind


def _check_mapping_fits(creation: Any, at: int, shape: tuple[int, ...]) -> None:
    target = creation.get_virtual_vspace(at)
    if _is_unlimited(target):
        return  # the array follows its source's size
    selection = creation.get_virtual_srcspace(at)
    if selection.get_select_type() == h5s.SEL_ALL:
        fits = math.prod(shape) == target.get_select_npoints()
    else:
        last = (selection.get_select_bounds() or ((), ()))[1]
        fits = not last or (len(last) == len(shape) and all(map(operator.lt, last, shape)))
    if not fits:
        raise Unreadable(f"its shape {shape} is not what the virtual array maps. Make the virtual array again")


def _is_unlimited(selection: h5s.SpaceID) -> bool:
    if selection.get_select_type() != h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        return False
    _, _, counts, blocks = selection.get_regular_hyperslab()
    return h5s.UNLIMITED in (*counts, *blocks)


def _note_source(behind: _Behind, container: HDF5Container, path: str, axes: int, depth: int) -> None:
    source = container._object(path)
    creation = source.get_create_plist()
    behind.files.add(container.file)
    if creation.get_layout() == h5d.VIRTUAL:
        deeper = _virtual_sources(container.file, source, depth + 1)
        behind.files |= deeper.files
        behind.filters |= deeper.filters
        return
    array = container._array(path)
    behind.files.update((array.file, *getattr(array, "sources", ())))
    filters = filters_of(creation)
    _check_installed(filters)
    behind.filters.update(step.id for step in filters)
    if behind.chunks is None and len(source.shape) == axes:
        behind.chunks = array.chunks[:axes]


def _external_sources(file: File, dataset: h5d.DatasetID) -> tuple[str, tuple[File, ...]]:
    """The folder that raw files' names start from, and the files. HDF5 pads a short one with zeros."""
    creation, folder, files = dataset.get_create_plist(), "", []
    left = dataset.get_space().get_simple_extent_npoints() * dataset.get_type().get_size()
    for at in range(creation.get_external_count()):
        if left <= 0:
            break
        raw_name, offset, size = creation.get_external(at)
        name = os.fsdecode(raw_name)
        source = File.at(path := _beside_or_here(file, name, "HDF5_EXTFILE_PREFIX"))
        if not path.endswith(name):
            raise Unreadable(f"its data is kept in {name!r}, which is missing. Restore that file")
        if source.size < offset + min(size, left):
            raise Unreadable(f"its data is kept in {source.path}, which is truncated. Restore that file")
        folder = folder or path.removesuffix(name)
        files.append(source)
        left -= size
    return folder, tuple(files)
