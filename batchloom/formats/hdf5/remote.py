"""HDF5 files behind a URL."""

import contextlib
from typing import Any

import h5py

from batchloom.formats.array import Array, field_error
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.hdf5.library import file_path_of
from batchloom.formats.hdf5.streamed import gc_guard
from batchloom.storage.files import File, Unreadable

_REMEDY = "which is not followed from a URL. Name the files that hold the data, or copy all to a disk"
_EXTERNAL_LINK = f"it is an external link, {_REMEDY}"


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
