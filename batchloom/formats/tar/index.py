"""Where the members of a shard's samples lie. A tar has no table of contents, so that takes a walk over its headers."""

import io
import math
import re
import tarfile
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import BinaryIO, NamedTuple

import numpy as np

from batchloom.formats.members import MAX_MEMBER_BYTES, is_system_folder
from batchloom.formats.npy import NPYHeader, read_header
from batchloom.formats.saved_scans import scanned_once
from batchloom.formats.texts import Texts, narrowed
from batchloom.lru import LRUCache
from batchloom.ranges import ints
from batchloom.sizes import KIB, MIB
from batchloom.storage.files import File, Unreadable
from batchloom.storage.parallel import IN_FLIGHT
from batchloom.storage.store import Store

_READ_AHEAD_BYTES = 4 * MIB  # across a network, fetching the members too is faster than a request for each header
_MOST_SUFFIXES = 256
_NUMBER = re.compile(rb"(?:\xef\xbb\xbf)?\s*([-+]?\d{1,18})\s*")
_MOST_NUMBER_BYTES = 64
_USUAL_NPY_HEADER_BYTES = 128
_METADATA = re.compile(r"__[^/]*__(/.*)?|(.*/)?((?i:thumbs\.db|desktop\.ini)|(README|LICENSE)\.(md|txt))")
_TRUNCATED = "the shard is truncated"

_recent: LRUCache["ShardIndex"] = LRUCache(2 * IN_FLIGHT)  # threads open shards ahead of the scan that needs them


class MemberColumn(NamedTuple):
    """The sound members with one suffix. Each has an entry in the four arrays."""

    rows: np.ndarray
    offsets: np.ndarray  # past the header, for an NPY file
    sizes: np.ndarray
    numbers: np.ndarray  # the value of a `cls`, or for an NPY file the number of its header
    faults: dict[int, str]  # what is wrong with each of the others, by its row


class ShardIndex(NamedTuple):
    keys: Texts  # of the samples
    columns: dict[str, MemberColumn]  # by suffix, in lower case
    headers: list[NPYHeader]
    truncation: tuple[int, str] | None  # the row of the last member that was found, and why the rest is lost


def index_of(file: File) -> ShardIndex:
    """It is saved for other ranks and later runs, even after a quick walk, since shards come in hundreds."""
    scan = partial(scanned_once, partial(_walk, file), [file.path], "tar", even_if_quick=True)
    return _recent.get_or_create((file, file.ctime_ns), scan)


def kind_of(suffix: str) -> str:
    """The part of a suffix that says what a member holds: `json` for `meta.json`."""
    return suffix.rpartition(".")[2]


def _walk(file: File) -> ShardIndex:
    file = File.at(file.path)  # which a saved scan notes
    try:
        with Store() as store, store.stream(file) as stream:
            if file.distant:
                stream = io.BufferedReader(stream, _READ_AHEAD_BYTES)  # type: ignore[type-var]
            index = _Indexer(stream, file.size).run()
    except OSError as error:
        raise Unreadable(error) from error
    file.check()
    return index


class _Indexer:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream = stream
        self._size = size
        self._keys: list[str] = []
        self._rows: dict[str, int] = {}  # the latest with each key
        self._last_row = 0
        self._run: list[str] = []  # the suffixes of the latest members, which are neighbours and of that row
        self._members: dict[str, dict[int, tuple[int, int, int] | str]] = {}  # by suffix and row; text is a fault
        self._places: dict[str, tuple[int, int]] = {}  # the offset and size of each file, for hard links to it
        self._headers: dict[NPYHeader, int] = {}

    def run(self) -> ShardIndex:
        truncation = None
        try:
            for member in self._headers_in_order():
                self._add(member)
        except _Lost as lost:
            if len(self._keys) < 2:
                raise Unreadable(f"{lost} in its first sample. Copy or write it again") from None
            truncation = self._last_row, str(lost)
        if not self._keys:
            raise Unreadable("it holds no samples, which are files with a suffix. Remove it, or write it again")
        columns = {suffix: _column_of(members) for suffix, members in self._members.items()}
        return ShardIndex(Texts.of(self._keys), columns, list(self._headers), truncation)

    def _headers_in_order(self) -> Iterator[tarfile.TarInfo]:
        """`tarfile` ends in silence at a cut or damaged header, and at the first of several archives in a file."""
        offset = 0
        while offset < self._size:
            self._stream.seek(offset)
            try:
                with tarfile.TarFile(fileobj=self._stream, encoding="utf-8") as archive:
                    for member in iter(archive.next, None):
                        archive.members.clear()  # type: ignore[attr-defined]  # or it keeps them all
                        if member.size < 0:
                            raise tarfile.ReadError
                        yield member
                    end = archive.offset
            except (tarfile.TarError, ValueError):
                end = offset
                if not self._stream.read(1):
                    raise _Lost(_TRUNCATED) from None
            offset = self._past_zeros(end)
            if offset - end < tarfile.BLOCKSIZE:
                raise _Lost(_TRUNCATED if end + tarfile.BLOCKSIZE > self._size else "a header of the shard is damaged")
            if offset < self._size and offset - end < 2 * tarfile.BLOCKSIZE:
                raise _Lost("a header of the shard is damaged")

    def _past_zeros(self, offset: int) -> int:
        self._stream.seek(offset)
        while piece := self._stream.read(64 * KIB):
            rest = piece.lstrip(b"\0")
            offset += len(piece) - len(rest)
            if rest:
                break
        return offset

    def _add(self, member: tarfile.TarInfo) -> None:
        if member.isreg() and not member.issparse():
            self._places[member.name] = member.offset_data, member.size
        folder, slash, name = member.name.rpartition("/")
        stem, _, suffix = name.partition(".")
        is_clutter = _METADATA.fullmatch(member.name.removeprefix("./")) or any(
            map(is_system_folder, folder.split("/"))
        )
        if member.isdir() or not stem or not suffix or is_clutter:
            return

        suffix = suffix.lower()
        members = self._members.setdefault(suffix, {})
        if len(self._members) > _MOST_SUFFIXES:
            raise Unreadable(
                f"its members have over {_MOST_SUFFIXES} suffixes, such as {suffix!r}. A sample's name ends at the "
                "first dot, so write it again without dots in those"
            )
        self._go_to_sample(folder + slash + stem, suffix)
        try:
            members[self._last_row] = self._described(member, kind_of(suffix))
        except Unreadable as error:
            members[self._last_row] = f"has an unreadable member {name!r}: {error}"

    def _go_to_sample(self, key: str, suffix: str) -> None:
        """Members join the latest sample with their key, unless it has one of their suffixes already."""
        plain_key = key.removeprefix("./")
        row = self._rows.get(plain_key)
        if row != self._last_row or suffix in self._run:
            self._run = []
        if row is None or row in self._members[suffix]:
            for members in map(self._members.__getitem__, self._run):  # neighbours stay together, as in WebDataset
                members[len(self._keys)] = members.pop(self._last_row)
            row = self._rows[plain_key] = len(self._keys)
            self._keys.append(key)
        self._last_row = row
        self._run.append(suffix)

    def _described(self, member: tarfile.TarInfo, kind: str) -> tuple[int, int, int]:
        """Its entry in a `MemberColumn`."""
        place = self._places.get(member.linkname if member.islnk() else member.name)
        if place is None:
            raise Unreadable("it is a link or a sparse file. Write the shard with `tar -h`, and without `--sparse`")
        offset, size = place
        if size > MAX_MEMBER_BYTES:
            raise Unreadable("it has 4 GiB or more. Store it in smaller pieces")

        def first_bytes(count: int) -> bytes:
            self._stream.seek(offset)
            return self._stream.read(min(count, size))

        if kind == "cls":
            text = first_bytes(_MOST_NUMBER_BYTES)
            if not (number := _NUMBER.fullmatch(text)):
                raise Unreadable(f"{text!r} is no whole number. Give text the suffix `txt`")
            return offset, size, int(number[1])
        if kind == "npy":
            header = _npy_header(first_bytes(_USUAL_NPY_HEADER_BYTES)) or read_header(first_bytes)
            if (
                size != header.size + math.prod(header.shape) * header.dtype.itemsize
                or min(header.shape, default=0) < 0
            ):
                raise Unreadable(f"its size does not fit the shape {header.shape}. Write it again")
            return offset + header.size, size - header.size, self._headers.setdefault(header, len(self._headers))
        return offset, size, 0


class _Lost(Exception):
    """The rest of a shard cannot be found."""


@lru_cache(maxsize=1024)
def _npy_header(start: bytes) -> NPYHeader | None:
    """Parsing takes longer than all else about a member. None unless these bytes hold a whole, sound header."""
    try:
        return read_header(lambda count: start[:count])
    except Unreadable:
        return None


def _column_of(members: dict[int, tuple[int, int, int] | str]) -> MemberColumn:
    faults = {row: member for row, member in members.items() if isinstance(member, str)}
    sound = [(row, *member) for row, member in members.items() if not isinstance(member, str)]
    rows, offsets, sizes, numbers = ints(sound).reshape(-1, 4).T
    return MemberColumn(narrowed(rows), narrowed(offsets), narrowed(sizes), numbers.copy(), faults)
