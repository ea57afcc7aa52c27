"""Telling network file systems from local ones."""

import functools
import os

_NETWORK_TYPES = ("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "beegfs", "wekafs", "panfs", "afs", "9p", "fuse.")


@functools.cache
def is_network_device(device: int, table: str = "/proc/self/mountinfo") -> bool:
    """By a file's `st_dev`. False where the system does not say."""
    try:
        with open(table, encoding="utf-8", errors="replace") as lines:
            mounts = [line.split() for line in lines]
    except OSError:
        return False
    number = f"{os.major(device)}:{os.minor(device)}"
    kinds = [mount[mount.index("-") + 1] for mount in mounts if mount[2] == number]
    return any(kind == "fuse" or (kind.startswith(_NETWORK_TYPES) and "overlay" not in kind) for kind in kinds)
