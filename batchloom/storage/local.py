"""The `Storage` of disks and network mounts."""

import functools
import glob
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from stat import S_ISDIR, S_ISREG
from typing import Any

from batchloom.errors import DataError
from batchloom.ranges import ceil_div
from batchloom.storage.failures import ObjectNotFound, Unreadable
from batchloom.storage.parallel import IN_FLIGHT, parallel_map, parallel_map_if_slow
from batchloom.storage.protocol import FOLDER, UNKNOWN_FILE, Count, Entry, Found, Kind, Range, Stat, count_nothing
from batchloom.storage.retries import is_transient, retry

_NETWORK_TYPES = ("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "beegfs", "wekafs", "panfs", "afs", "9p", "fuse.")
_DEVICE_COLUMN = 2  # in a line of mountinfo, as `major:minor`


class LocalStorage:
    """It keeps no file open. A `Store` has handles for the files that are read again and again."""

    def stat(self, path: str, count: Count = count_nothing) -> Stat:
        try:
            return stat_from(stat_of(path, count))
        except FileNotFoundError as error:
            raise cannot_open(path, error, ObjectNotFound) from None
        except OSError as error:
            raise cannot_open(path, error) from None

    def is_file(self, path: str, count: Count = count_nothing) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def kind_of(self, path: str) -> Kind:
        try:
            mode = os.stat(path).st_mode
        except OSError:
            return "file"
        return "file" if S_ISREG(mode) else "folder" if S_ISDIR(mode) else "other"

    def check(self, file: Any, count: Count, descriptor: int | None = None) -> None:
        try:
            # A stale descriptor stays stale, so that case is not retried: its owner has to open the file again.
            now = stat_of(file.path, count) if descriptor is None else os.stat(descriptor)
        except FileNotFoundError:
            change = "deleted"
        else:
            if (now.st_size, now.st_mtime_ns, now.st_ino) == (file.size, file.mtime_ns, file.inode):
                return
            change = "truncated" if now.st_size < file.size else "changed or replaced"
        raise Unreadable(f"the file was {change} after it was opened. Leave files alone during a run")

    def children(self, folder: str) -> list[str]:
        prefix = os.path.join(folder, "")
        try:
            return [prefix + name for name in retry(partial(os.listdir, folder), folder)]
        except OSError as error:
            raise cannot_open(folder, error) from None

    def glob(self, pattern: str) -> list[str]:
        # The folders at the start that exist are meant literally, even with brackets in their names.
        root = pattern
        rest = ""
        while not os.path.isdir(root):
            root, name = os.path.split(root)
            rest = os.path.join(name, rest) if rest else name

        matches = glob.glob(rest, root_dir=root, recursive=True)
        if not matches:  # where brackets match nothing as a set of characters, they may be part of the names
            matches = glob.glob(rest.replace("[", "[[]"), root_dir=root, recursive=True)
        return [os.path.join(root, match) for match in set(matches)]

    def entries(self, folder: str, recursive: bool) -> Iterator[Entry]:
        pending = [("", [os.path.realpath(folder)])]  # with the real paths of the folders that lead to each
        for prefix, parents in pending:
            path = os.path.join(folder, prefix)
            try:
                children = retry(partial(_entries_in, path), path)
            except OSError as error:
                raise cannot_open(path, error) from None
            for name, stat in children:
                yield prefix + name, stat
                if recursive and stat.is_folder and (real := os.path.realpath(path + name)) not in parents:
                    pending.append((f"{prefix}{name}/", [*parents, real]))

    def read_ranges(self, ranges: Sequence[Range], count: Count) -> None:
        def read(parts: list[Range]) -> None:
            file = parts[0].file
            try:
                retry(partial(self._fill, parts, count), file.path, count)
            except OSError as error:
                raise cannot_open(file.path, error) from None

        by_file = [list(parts) for _, parts in groupby(ranges, lambda part: part.file)]
        if len(ranges) > 1 and any(parts[0].file.distant for parts in by_file):
            step = ceil_div(len(ranges), IN_FLIGHT)
            shares = [parts[first : first + step] for parts in by_file for first in range(0, len(parts), step)]
            list(parallel_map(read, shares))
        else:
            parallel_map_if_slow(read, by_file)

    def read_objects(self, paths: Sequence[str], last: int | None, count: Count) -> list[Found]:
        def read(path: str) -> Found:
            try:
                return retry(partial(_read_end, path, last), path, count)
            except OSError as error:
                if isinstance(error, FileNotFoundError | NotADirectoryError) and _is_absent(path):
                    return None
                raise cannot_open(path, error) from None

        return parallel_map_if_slow(read, paths)

    def _fill(self, parts: list[Range], count: Count) -> None:
        file = parts[0].file
        with open(file.path, "rb") as stream:
            for _, start, out in parts:
                stream.seek(start)
                if stream.readinto(out) != len(out):
                    raise Unreadable(f"the file ends before byte {start + len(out)}: it is truncated")
            self.check(file, count, stream.fileno())


LOCAL = LocalStorage()


def _entries_in(folder: str) -> list[Entry]:
    with os.scandir(folder) as entries:
        return [(entry.name, _listed_stat(entry)) for entry in entries]


def _listed_stat(entry: os.DirEntry[str]) -> Stat:
    try:
        # Windows lists files without their inode numbers.
        return FOLDER if entry.is_dir() else stat_from(os.stat(entry) if os.name == "nt" else entry.stat())
    except OSError:  # such as a broken link, which is reported if it is read
        return UNKNOWN_FILE


def _is_absent(path: str) -> bool:
    """Of a path that is not found. A broken link on the way stands for data that should be there."""
    while path and not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.path.exists(path or ".")


def _read_end(path: str, last: int | None) -> Found:
    """With four calls of the system, each of which hands over the GIL."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        stat = stat_from(os.fstat(descriptor))
        size = stat.size if last is None else min(last, stat.size)
        if size < stat.size:
            os.lseek(descriptor, stat.size - size, os.SEEK_SET)
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
    finally:
        os.close(descriptor)
    if len(data) < size:
        raise DataError(f"{path}: the file was truncated while it was read. Leave files alone during a run.", file=path)
    return data, stat


def stat_from(status: os.stat_result) -> Stat:
    distant = is_network_device(status.st_dev)
    times_and_numbers = status.st_mtime_ns, status.st_ino, distant, status.st_dev, status.st_ctime_ns
    return Stat(status.st_size, *times_and_numbers, "", S_ISDIR(status.st_mode))


def cannot_open(path: str, error: OSError, error_type: type[DataError] = DataError) -> DataError:
    return error_type(f"{path}: cannot be opened: {error.strerror}. Check the path.", file=path)


def stat_of(path: str, count: Count = count_nothing) -> os.stat_result:
    """`os.stat` with retries."""
    try:
        return os.stat(path)
    except OSError as error:
        if not is_transient(error):
            raise
    count(retries=1)
    return retry(lambda: os.stat(path), path, count)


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
