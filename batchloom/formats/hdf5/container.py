"""The `Container` of an HDF5 file, on a disk or behind a URL, on top of h5py's low-level API."""

import contextlib
import os
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5g, h5l, h5o, h5p, h5r, h5s, h5t

from batchloom.errors import DataError
from batchloom.formats.array import Array, field_error
from batchloom.formats.container import Container
from batchloom.formats.hdf5.chunk_index import UserBlock
from batchloom.formats.hdf5.describe import describe_array
from batchloom.formats.hdf5.h5py_array import H5pyArray
from batchloom.formats.hdf5.library import (
    H5PY_FAULTS,
    decode_path,
    encode_path,
    file_path_of,
    gc_guard,
    make_room_for_names,
    open_hdf5,
    user_block_of,
)
from batchloom.formats.hdf5.twins import Header, Twins, read_header
from batchloom.formats.hdf5.variable import VariableArray
from batchloom.formats.hdf5.virtual import describe_virtual_array
from batchloom.sizes import MIB
from batchloom.storage.files import File, Unreadable, note_unknown_files
from batchloom.storage.retries import retry

_LISTS_OF_REFERENCES = h5t.py_create(h5py.vlen_dtype(h5py.ref_dtype))
_NAME_OVERHEAD_BYTES = 8  # what HDF5 may add to each name in a group: a terminator, and padding
_SMALL_GROUP_BYTES = 1 * MIB  # the names of such a group fit HDF5's metadata cache as it is

_MOST_HEADERS = 64  # that an open file keeps
_MOST_HEADER_BYTES = 1 * MIB
_HEADER_FAULTS = (Unreadable, struct.error, *H5PY_FAULTS)

_REMEDY = "which is not followed from a URL. Name the files that hold the data, or copy all to a disk"
_EXTERNAL_LINK = f"it is an external link, {_REMEDY}"


class HDF5Container(Container):
    """A local HDF5 file. Beyond a `Container`, it offers what the MATLAB and netCDF conventions need."""

    format = "HDF5"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._h5 = open_hdf5(file.path)
        creation = self._h5.id.get_create_plist()
        self._user_block = UserBlock(creation.get_userblock())
        self._has_plain_addresses = not self._user_block.size and creation.get_sizes() == (8, 8)
        self._name_bytes = 0  # the size of the names in the largest group listed so far, unless all were small
        # Callers ask for an object's kind and then for the object, so the last one is remembered.
        self._last_path: str | None = None
        self._last_object: Any = None
        self._memo: dict[Hashable, Any] = {}
        self._twins: Twins | None = None
        self._headers: dict[str, Header | None] = {}  # by path
        self._addresses: dict[str, int] = {}  # of the objects in the group that was listed last, by path

    def share(self, memo: dict[Hashable, Any]) -> None:
        self._memo = memo
        self._make_room_for_names(memo.get(self.file, 0))  # a scan lists a large group only once
        has_descriptor = not self.file.remote and hasattr(os, "pread") and "HDF5_DRIVER" not in os.environ
        if has_descriptor and self._has_plain_addresses:
            self._twins = memo.setdefault(Twins, Twins())

    def close(self) -> None:
        self._close_h5()
        super().close()

    def children(self, group: str) -> list[str]:
        if self.kind(group) != "group":
            return []
        try:
            names = self._with_retries(lambda: self._list(group))
        except H5PY_FAULTS as error:
            raise self._damaged(group, error) from error

        self._make_room_for_names(sum(map(len, names)) + _NAME_OVERHEAD_BYTES * len(names))
        return names

    def _make_room_for_names(self, name_bytes: int) -> None:
        if name_bytes > max(self._name_bytes, _SMALL_GROUP_BYTES):
            make_room_for_names(self._h5, name_bytes)
            self._name_bytes = self._memo[self.file] = name_bytes

    def _list(self, group: str) -> list[str]:
        h5_group = self.h5_object(group)
        names = []
        addresses = {}
        prefix = f"{group}/" if group else ""

        def on_link(name: bytes, link: h5l.LinkInfo) -> None:
            names.append(decode_path(name))
            if link.type == h5l.TYPE_HARD:
                addresses[prefix + names[-1]] = link.u

        # This is the order in which h5py lists a group.
        tracks_order = h5_group.get_create_plist().get_link_creation_order() & h5p.CRT_ORDER_TRACKED
        h5_group.links.iterate(on_link, info=True, idx_type=h5.INDEX_CRT_ORDER if tracks_order else h5.INDEX_NAME)
        self._addresses = addresses if not group or file_path_of(h5_group) == self.file.path else {}
        return names

    def kind(self, path: str) -> str | None:
        if self._known_header(path):
            return "array"
        h5_object = self.h5_object(path)
        if isinstance(h5_object, h5d.DatasetID):
            return "array"
        if isinstance(h5_object, h5g.GroupID):
            return "group"
        return None

    def attributes(self, path: str) -> Any:
        header = self._known_header(path)
        if header is None or header.attribute_names is None:
            return self._h5py_attributes(path)
        if not header.attribute_names:
            return {}
        return _NamedAttributes(header.attribute_names, partial(self._h5py_attributes, path))

    def _h5py_attributes(self, path: str) -> Any:
        h5_object = self.h5_object(path)
        if h5_object is None:
            return {}
        return h5py.AttributeManager(h5py.HLObject(h5_object))

    def dangles(self, path: str) -> bool:
        return self.kind(path) is None and self.h5_object(path) is None and self._link(path) is not None

    def referenced(self, path: str) -> list[str | None]:
        """For each element of an array of object references, the path of its target, or None if it has none."""
        dataset = self.h5_object(path)
        holder = file_path_of(dataset)
        if holder != self.file.path:
            cause = f"its references point into {holder}, which it links to. Name that file as the source"
            raise field_error(self.file.path, path, cause)

        addresses = np.zeros(dataset.shape, np.uint64)
        try:
            if addresses.size:
                dataset.read(h5s.ALL, h5s.ALL, addresses, h5t.STD_REF_OBJ)
            return list(map(self._paths_by_address.get, addresses.ravel().tolist()))
        except H5PY_FAULTS as error:
            raise self._damaged(path, error) from error

    def dimensions(self, path: str) -> list[str | None]:
        """For each axis of an array, the path of its dimension scale, or None if it has none."""
        dataset = self.h5_object(path)
        try:
            if not h5a.exists(dataset, b"DIMENSION_LIST") or file_path_of(dataset) != self.file.path:
                return [None] * dataset.rank
            scales = np.empty(dataset.rank, h5py.vlen_dtype(h5py.ref_dtype))
            attribute = h5a.open(dataset, b"DIMENSION_LIST")
            if attribute.shape != scales.shape:
                return [None] * dataset.rank
            attribute.read(scales, _LISTS_OF_REFERENCES)
            return [self._path_of(references[0]) if len(references) else None for references in scales]
        except H5PY_FAULTS as error:
            raise self._damaged(path, error) from error

    def _path_of(self, reference: h5py.Reference) -> str | None:
        target = h5r.dereference(reference, self._h5.id)
        return None if target is None else self._paths_by_address.get(_address_of(target))

    def small_values(self, path: str) -> np.ndarray:
        """All values of a small array, read by h5py from the file that is open anyway."""
        dataset = self.h5_object(path)
        try:
            dtype = dataset.dtype
            if dtype.kind not in "iuf" or not dataset.shape:
                return h5py.Dataset(dataset)[...]
            values = np.zeros(dataset.shape, dtype)  # several times faster than the above
            dataset.read(h5s.ALL, h5s.ALL, values)
            return values
        except H5PY_FAULTS as error:
            raise self._damaged(path, error) from error

    def fill_value(self, path: str) -> Any:
        """What HDF5 gives for an element of an array that was never written."""
        return h5py.Dataset(self.h5_object(path)).fillvalue

    def h5_object(self, path: str) -> Any:
        """h5py's low-level identifier of the object at `path`, or None if there is none."""
        if path != self._last_path:
            self._last_object = self._open_object(path)
            self._last_path = path
        return self._last_object

    def _open_object(self, path: str) -> Any:
        try:
            h5_object = self._with_retries(lambda: h5o.open(self._h5.id, encode_path(path)))
        except H5PY_FAULTS as error:
            # A hard link proves that there is an object, so failing to open it is damage, unless its type is at fault.
            link = self._link(path)
            if isinstance(link, h5py.HardLink) and "datatype" not in str(error):
                raise self._damaged(path, error) from error
            if link is not None:  # its target may turn up
                note_unknown_files()
            elif "/" in path:  # it may turn up in a file that a group on the way links to
                self._open_object(path.rpartition("/")[0])
            return None
        if path and file_path_of(h5_object) != self.file.path:
            self._note_link(path, h5_object)
        return h5_object

    def _note_link(self, path: str, h5_object: Any) -> None:
        """Note the file that a path has led to. That is all that matters if one link names it, beside this file."""
        holder = File.at(file_path_of(h5_object))
        names = path.strip("/").split("/")
        links = (self._link("/".join(names[:depth])) for depth in range(1, len(names) + 1))
        link = next((link for link in links if not isinstance(link, h5py.HardLink)), None)
        named = os.path.join(os.path.dirname(self.file.path), getattr(link, "filename", ""))
        if os.path.abspath(named) != holder.path or os.environ.get("HDF5_EXT_PREFIX"):
            note_unknown_files()

    # Twins

    def _known_header(self, path: str) -> Header | None:
        """The header of the array at `path`, if it has a twin."""
        if not self._twins:
            return None
        header = self._header(path)
        return header if header and self._twins.knows(header) else None

    def _header(self, path: str) -> Header | None:
        if path not in self._headers:
            if len(self._headers) >= _MOST_HEADERS:
                self._headers.clear()
            try:
                address = self._checked_address(path) if path else None
                self._headers[path] = None if address is None else read_header(self._read, address)
            except _HEADER_FAULTS:  # h5py says what is wrong, or tries again
                self._headers[path] = None
        return self._headers[path]

    def _checked_address(self, path: str) -> int | None:
        """That of an object in this very file. HDF5 has verified the checksum of its header, if that has one."""
        address = self._addresses.get(path)
        if address is not None and self._read(address, 1) == b"\1":  # the first version has none
            return address
        info = h5g.get_objinfo(self._h5.id, encode_path(path))
        low, high = info.objno
        return low + (high << 32) if info.type == h5g.DATASET and info.fileno == self._file_number else None

    @cached_property
    def _file_number(self) -> Any:
        return h5g.get_objinfo(self._h5.id).fileno

    @cached_property
    def _descriptor(self) -> int:
        return self._h5.id.get_vfd_handle()

    def _read(self, offset: int, size: int) -> bytes:
        """Through HDF5's own descriptor, so these are the bytes that it sees."""
        data = os.pread(self._descriptor, size, offset) if size <= _MOST_HEADER_BYTES else b""
        if len(data) != size:
            raise Unreadable("its header is too large, or cut off")
        return data

    def _array(self, path: str) -> Array:
        twins = self._twins
        header = None if twins is None else self._header(path)
        if twins is None or header is None:
            return self._described_by_h5py(path)

        array = None
        with contextlib.suppress(*_HEADER_FAULTS):
            array = twins.describe(header, self.file, path, self._read) if twins.knows(header) else None
        if array is None:
            array = self._described_by_h5py(path)
            with contextlib.suppress(*_HEADER_FAULTS):
                twins.learn(header, array, self._read)
        return array

    def _described_by_h5py(self, path: str) -> Array:
        array = self._with_retries(lambda: self._describe(path))
        array.address = _address_of(self.h5_object(path))
        if isinstance(array, VariableArray):
            array.references.address = array.address, "references"
        if isinstance(array, H5pyArray):
            array.root_file = self.file
            array.name_bytes = self._name_bytes
        return array

    def _describe(self, path: str) -> Array:
        dataset = self.h5_object(path)
        try:
            if dataset.shape is None:
                raise Unreadable("it is an empty dataspace, with no rows. Leave it out of `fields`")

            file = self.file
            user_block = self._user_block
            holder = file_path_of(dataset)
            if holder != file.path:  # an external link has led to another file
                file = File.at(holder)
                user_block = UserBlock(user_block_of(dataset))

            creation = dataset.get_create_plist()
            if creation.get_layout() == h5d.VIRTUAL:
                return describe_virtual_array(file, path, dataset, open_source=HDF5Container)
            return describe_array(file, path, dataset, creation, user_block, self.store)
        except H5PY_FAULTS as error:
            raise Unreadable(f"h5py cannot describe it ({error}). Leave it out of `fields`") from error

    def _group_identity(self, group: str) -> Hashable:
        return self.h5_object(group)

    def _why_no_array(self, path: str) -> str:
        for link in self._broken_links_along(path):
            if isinstance(link, h5py.ExternalLink):
                return f"it links to {link.path!r} in {link.filename!r}, which is missing. Restore that file"
            if isinstance(link, h5py.SoftLink):
                return f"it links to {link.path!r}, which is missing. Name an array that exists"
        return super()._why_no_array(path)

    def _broken_links_along(self, path: str) -> Iterator[object]:
        """The `_link` of each leading part of `path` at which there is no object."""
        parts = path.strip("/").split("/")
        for depth in range(1, len(parts) + 1):
            prefix = "/".join(parts[:depth])
            if self.kind(prefix) is None:
                yield self._link(prefix)

    def _link(self, path: str) -> object:
        """h5py's `HardLink`, `SoftLink` or `ExternalLink` at `path`, or None."""
        try:
            return self._h5.get(path, getlink=True)
        except H5PY_FAULTS:
            return None

    @cached_property
    def _paths_by_address(self) -> dict[int, str]:
        """A path for each object, by its address, in one walk. HDF5 would search the whole file for each."""
        paths: dict[int, str] = {}

        def on_link(name: bytes, link: h5l.LinkInfo) -> None:
            if link.type == h5l.TYPE_HARD:
                paths.setdefault(link.u, decode_path(name))  # for a hard link, `u` is the address

        self._h5.id.links.visit(on_link, info=True)
        return paths

    def _with_retries(self, action: Callable[[], Any]) -> Any:
        """After a transient error the file is opened again, so `action` must look its objects up itself."""
        return retry(action, self.file.path, recover=self._reopen)

    def _reopen(self) -> None:
        self._close_h5()
        self.file.check()
        self._h5 = open_hdf5(self.file.path)

    def _close_h5(self) -> None:
        self._last_path = None
        self._last_object = None
        for name in ("_file_number", "_descriptor"):
            vars(self).pop(name, None)
        self._h5.close()

    def _damaged(self, path: str, error: Exception) -> DataError:
        return field_error(self.file.path, path, f"its metadata is damaged ({error}). Restore the file")


class _NamedAttributes(Mapping[str, Any]):
    """Attributes whose names are known. h5py is needed only for a value, and most are never asked for."""

    def __init__(self, names: list[str], opener: Callable[[], Any]) -> None:
        self._names = names
        self._opener = opener

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        return self._opener()[name]


def _address_of(h5_object: Any) -> int:
    return int(h5g.get_objinfo(h5_object).objno[0])  # `h5o.get_info` would also walk the index of its chunks


class RemoteHDF5Container(HDF5Container):
    """An HDF5 file that h5py reads through a stream. Garbage collection is paused while it is open: see `gc_guard`.

    It refuses whatever refers to other files. HDF5 would look for those in this file's stream, and might find data.
    """

    def __init__(self, file: File) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(gc_guard.paused())
            super().__init__(file)
            self._gc_pause = stack.pop_all()  # the file has opened, so the pause lasts until `close`

    def close(self) -> None:
        with self._gc_pause:
            super().close()

    def dangles(self, path: str) -> bool:
        h5_object = super().h5_object(path)
        if h5_object is not None:
            return self._is_in_other_file(h5_object)
        return super().dangles(path) or self._has_external_link_along(path)

    def h5_object(self, path: str) -> Any:
        h5_object = super().h5_object(path)
        if h5_object is not None and self._is_in_other_file(h5_object):
            raise field_error(self.file.path, path, _EXTERNAL_LINK)
        return h5_object

    def _note_link(self, path: str, h5_object: Any) -> None:
        """No link is followed."""

    def _why_no_array(self, path: str) -> str:
        if self._has_external_link_along(path):
            return _EXTERNAL_LINK
        return super()._why_no_array(path)

    # HDF5 follows an external link into this file's own stream. There it finds either a namesake of the target, which
    # it takes for an object of another file, or nothing.

    def _is_in_other_file(self, h5_object: Any) -> bool:
        return file_path_of(h5_object) != self.file.path

    def _has_external_link_along(self, path: str) -> bool:
        return any(isinstance(link, h5py.ExternalLink) for link in self._broken_links_along(path))

    def _array(self, path: str) -> Array:
        creation = self.h5_object(path).get_create_plist()
        if creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count():
            raise Unreadable(f"it has virtual or external storage, {_REMEDY}")
        return super()._array(path)
