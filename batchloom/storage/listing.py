"""`Listing`: the files of a local or remote folder, as columns."""

import os
from dataclasses import dataclass

import numpy as np

from batchloom.errors import DataError
from batchloom.ranges import Ints, ints
from batchloom.storage.files import File, is_network_device
from batchloom.storage.locations import join, list_folder
from batchloom.storage.urls import ObjectInfo, Url


@dataclass(frozen=True, eq=False)
class Listing:
    """What a folder holds, in no order. Names are relative to it, with `/` between their parts."""

    folder: str
    names: list[str]  # of the files
    sizes: Ints  # -1 where the listing does not say, as on a web server's index page
    versions: np.ndarray  # a row for each file, which changes when the file does
    folders: list[str]  # the names of the subfolders

    def path(self, index: int) -> str:
        return join(self.folder, self.names[index])

    def file(self, index: int) -> File:
        """The file as it was listed. It makes a request only where the size is unknown."""
        path = self.path(index)
        size = int(self.sizes[index])
        if size < 0:
            return File.at(path)
        if isinstance(path, Url):
            path.info = ObjectInfo(size, self.versions[index].decode())
            return File.at(path)
        mtime_ns, ctime_ns, inode, device = self.versions[index].tolist()
        return File(path, size, mtime_ns, inode % 2**64, is_network_device(device), device, ctime_ns)


def list_files(folder: str, recursive: bool = False) -> Listing:
    """List a folder, or with `recursive` all below it. Links are followed."""
    names, sizes, versions, folders = [], [], [], []
    pending = [""]
    for prefix in pending:
        if isinstance(folder, Url):
            for child in list_folder(folder.child(prefix)):
                if child.is_known_folder:
                    folders.append(prefix + child.name)
                    pending += [f"{folders[-1]}/"] * recursive
                else:
                    names.append(prefix + child.name)
                    sizes.append(child.info.size if child.info else -1)
                    versions.append(child.info.version.encode() if child.info else b"")
            continue
        try:
            for entry in os.scandir(os.path.join(folder, prefix)):
                if entry.is_dir():
                    folders.append(prefix + entry.name)
                    pending += [f"{folders[-1]}/"] * recursive
                else:
                    stat = entry.stat()
                    names.append(prefix + entry.name)
                    sizes.append(stat.st_size)
                    versions.append((stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino, stat.st_dev))
        except OSError as error:
            raise DataError(f"{error.filename}: cannot be opened: {error.strerror}. Check the folder.") from None
    return Listing(folder, names, ints(sizes), np.array(versions), folders)
