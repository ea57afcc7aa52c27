"""The objects of a store by their keys: files under a folder or URL, or the members of a zip."""

import posixpath
import struct
import zipfile
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import deflate
import numpy as np

from batchloom.formats.container import Folder
from batchloom.formats.npz import ZIP_FAULTS
from batchloom.kernel.tables import Bytes
from batchloom.ranges import ints
from batchloom.storage.files import File, Unreadable
from batchloom.storage.listing import list_files
from batchloom.storage.store import Store

MARKERS = ("zarr.json", ".zgroup", ".zarray", ".zmetadata")

_LOCAL_HEADER = struct.Struct("<26xHH")  # it precedes each member, and ends with the sizes of its name and extra field
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED = 1  # among a member's flags
_MOST_DEFLATE_RATIO = 1032


class Stored(NamedTuple):
    """An object, which is `size` bytes from `offset` in `source`."""

    data: Bytes  # the part that was asked for
    source: File | Bytes
    offset: int
    size: int


class DamagedObject(Unreadable):
    def __init__(self, key: str, cause: str) -> None:
        super().__init__(f"{key!r} is damaged ({cause}). Restore the file from a good copy")
        self.key = key
        self.cause = cause


class FolderKeys:
    def __init__(self, folder: Folder) -> None:
        self.file = folder

    def get(self, keys: Sequence[str], store: Store, last: int | None = None) -> list[Stored | None]:
        """The objects, whole or with their `last` bytes. None for one that is not found."""
        objects = store.read_objects(list(map(self.file.child, keys)), last)
        return [None if found is None else Stored(found.data, found.file, 0, found.file.size) for found in objects]

    def names_in(self, path: str) -> list[str]:
        return list_files(self.file.child(path)).folders

    def identity(self, path: str) -> Hashable:
        """The same whether a source names an array's own folder or that of a group above it."""
        return Folder.of(self.file.child(path)).identity, ""


class _Member(NamedTuple):
    start: int  # of its local header
    stop: int  # where the next member starts
    stored_size: int
    size: int
    method: int
    crc: int


class ZipKeys:
    """The store may lie in a folder of the archive. Of two members with one name, the last counts."""

    def __init__(self, file: File, store: Store) -> None:
        self.file = file
        infos, end = _directory_of(file, store)
        root = _root_among([info.filename for info in infos])
        starts = sorted(info.header_offset for info in infos)
        stops = dict(zip(starts, [*starts[1:], end], strict=True))
        self._members = {
            info.filename.removeprefix(root or ""): _Member(
                info.header_offset, stops[info.header_offset], info.compress_size, info.file_size,
                info.compress_type, info.CRC,
            )
            for info in infos
            if info.filename.startswith(root or "")
        }  # fmt: skip
        self._children: dict[str, set[str]] = {}
        for key in self._members:
            folder, name = posixpath.split(key)
            if name in MARKERS and folder:
                self._children.setdefault(posixpath.dirname(folder), set()).add(posixpath.basename(folder))
        if any(info.compress_type not in _METHODS or info.flag_bits & _ENCRYPTED for info in infos):
            raise Unreadable("its members are encrypted, or compressed with something else than deflate. Unpack it")

    def get(self, keys: Sequence[str], store: Store, last: int | None = None) -> list[Stored | None]:
        """As `FolderKeys.get`. A deflated member has to be read whole, and is then its own source."""
        members = {key: self._members[key] for key in keys if key in self._members}
        if not members:
            return [None] * len(keys)
        store.watch(self.file)
        in_part = [last is not None and member.method == zipfile.ZIP_STORED for member in members.values()]
        starts = ints([member.start for member in members.values()])
        sizes = np.where(in_part, _LOCAL_HEADER.size, ints([member.stop for member in members.values()]) - starts)
        buffer, offsets = store.read_ranges([self.file], np.zeros_like(starts), starts, sizes)

        found = {}
        for (key, member), is_part, offset, size in zip(members.items(), in_part, offsets, sizes, strict=True):
            if size < _LOCAL_HEADER.size:
                raise DamagedObject(key, "it overlaps another member")
            header_size = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(buffer.data, offset))
            start = member.start + header_size
            if start + member.stored_size > member.stop:
                raise DamagedObject(key, "it overlaps another member")
            if is_part:
                length = min(last or 0, member.stored_size)
                tail = store.read(self.file, start + member.stored_size - length, length)
                found[key] = Stored(tail, self.file, start, member.stored_size)
            else:
                data = _unpacked(key, member, buffer[offset + header_size :][: member.stored_size])
                found[key] = Stored(data if last is None else data[-last:], data, 0, len(data))
        return list(map(found.get, keys))

    def names_in(self, path: str) -> list[str]:
        return list(self._children.get(path, ()))

    def identity(self, path: str) -> Hashable:
        return self.file.identity, path


Keys = FolderKeys | ZipKeys


def is_zipped_store(path: str) -> bool:
    try:
        with Store() as store:
            infos, _ = _directory_of(File.at(path), store)
    except Unreadable:
        return ".zarr" in posixpath.basename(path).lower()  # so that the error is about a store
    return _root_among([info.filename for info in infos]) is not None


def _directory_of(file: File, store: Store) -> tuple[list[zipfile.ZipInfo], int]:
    """The members, and where the last of them ends."""
    try:
        with store.stream(file) as stream, zipfile.ZipFile(stream) as archive:
            for info in archive.infolist():  # some tools on Windows write its own separator
                info.filename = info.filename.replace("\\", "/")
            return archive.infolist(), archive.start_dir
    except ZIP_FAULTS as error:
        raise Unreadable(f"it is a truncated or damaged ZIP archive ({error}). Copy it again") from error


def _root_among(names: list[str]) -> str | None:
    """What the keys of a store start with in its archive. None if there is no store."""
    folders = [folder for folder, name in map(posixpath.split, names) if name in MARKERS]
    if not folders:
        return None
    root = "/".join(posixpath.commonprefix([folder.split("/") for folder in folders]))
    return root and f"{root}/"


def _unpacked(key: str, member: _Member, data: Bytes) -> Bytes:
    if member.method == zipfile.ZIP_DEFLATED and member.size:
        try:
            most_bytes = min(member.size, _MOST_DEFLATE_RATIO * len(data))
            data = np.frombuffer(deflate.deflate_decompress(data.data, most_bytes), np.uint8)
        except deflate.DeflateError:
            raise DamagedObject(key, "the compressed stream is broken") from None
    data = data[: member.size]
    if deflate.crc32(data.data) != member.crc:
        raise DamagedObject(key, "its CRC does not match")
    return data
