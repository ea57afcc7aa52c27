"""HDF5 files behind a URL."""

import contextlib
from typing import Any

from h5py import h5d

from batchloom.formats.array import Array, field_error
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.hdf5.library import home_of
from batchloom.formats.hdf5.streamed import collector
from batchloom.io.files import File, Unreadable

_REMEDY = "which is not followed from a URL. Name the files that hold the data, or copy all to a disk"


class RemoteHDF5Container(HDF5Container):
    """It refuses what refers to other files. HDF5 would look for those in this one's stream, and might find data."""

    def __init__(self, file: File) -> None:
        with contextlib.ExitStack() as undone:
            undone.enter_context(collector.paused())
            super().__init__(file)
            self._pause = undone.pop_all()

    def close(self) -> None:
        with self._pause:
            super().close()

    def _object(self, path: str) -> Any:
        found = super()._object(path)
        if found is not None and home_of(found) != self.file.path:
            raise field_error(self.file.path, path, f"it is an external link, {_REMEDY}")
        return found

    def _absence(self, path: str) -> str:
        absence = super()._absence(path)
        return f"it is an external link, {_REMEDY}" if absence.endswith("Restore that file") else absence

    def _array(self, path: str) -> Array:
        creation = self._object(path).get_create_plist()
        if creation.get_layout() == h5d.VIRTUAL or creation.get_external_count():
            raise Unreadable(f"it has virtual or external storage, {_REMEDY}")
        return super()._array(path)
