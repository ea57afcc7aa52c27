"""Telling network file systems from local ones."""

import functools
import os

_NETWORK_TYPES = ("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "beegfs", "wekafs", "panfs", "afs", "9p", "fuse.")
_DEVICE_COLUMN = 2  # in a line of mountinfo, as `major:minor`


@functools.cache
def is_network_device(device: int, table: str = "/proc/self/mountinfo") -> bool:
    """Whether a file's `st_dev` belongs to a network file system. False where the system does not say."""
    try:
        with open(table, encoding="utf-8", errors="replace") as lines:
            mounts = [line.split() for line in lines]
    except OSError:
        return False

    device_number = f"{os.major(device)}:{os.minor(device)}"
    for columns in mounts:
        if columns[_DEVICE_COLUMN] == device_number:
            file_system_type = columns[columns.index("-") + 1]  # a dash ends the optional columns
            if _is_network_type(file_system_type):
                return True
    return False


def _is_network_type(file_system_type: str) -> bool:
    if "overlay" in file_system_type:  # such as fuse.fuse-overlayfs, which is local
        return False
    return file_system_type == "fuse" or file_system_type.startswith(_NETWORK_TYPES)
