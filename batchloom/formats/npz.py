"""NPZ archives. Stored members are plain bytes, the kernel inflates deflated ones, and `zipfile` reads the rest."""

import math
import struct
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import deflate
import numpy as np

from batchloom.formats.array import Array, Box, ContiguousArray
from batchloom.formats.chunks import in_one_piece
from batchloom.formats.container import Container
from batchloom.formats.lookalikes import lookalike
from batchloom.formats.npy import NPYHeader, read_header
from batchloom.kernel.tables import DecodeStep
from batchloom.sizes import MIB
from batchloom.storage.files import File, Unreadable
from batchloom.storage.store import Store

try:
    from lzma import LZMAError
except ImportError:  # Python can be built without it, and `zipfile` then refuses such a member
    LZMAError = RuntimeError  # type: ignore[assignment, misc]

# What `zipfile` and its codecs raise for a damaged archive.
ZIP_FAULTS = (
    zipfile.BadZipFile, zlib.error, LZMAError, struct.error,
    OSError, EOFError, ValueError, RuntimeError, OverflowError,
)  # fmt: skip

_LOCAL_HEADER = struct.Struct("<26xHH")  # it precedes each member, and ends with the sizes of its name and extra field
_MAX_COMPRESSION_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}  # deflate cannot do better
_PIECE_BYTES = 4 * MIB  # how much of a member is in memory at a time while it is streamed


class StoredMember(ContiguousArray):
    """An uncompressed member, as `np.savez` writes. `start` is the offset of its NPY header in the archive."""

    def __init__(self, file: File, name: str, header: NPYHeader, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(file, name, header.shape, header.dtype, offset=start + header.size, fortran=header.fortran)
        self._start = start
        self._crc = info.CRC
        self._is_verified = False

    def verify(self, store: Store) -> None:
        if self._is_verified:
            return
        crc = 0
        stop = self.offset + self.nbytes
        with self.naming_errors():
            for offset in range(self._start, stop, _PIECE_BYTES):
                piece = store.read(self.file, offset, min(_PIECE_BYTES, stop - offset))
                crc = deflate.crc32(piece.data, crc)
        if crc != self._crc:
            raise self.error("its CRC does not match: it is damaged. Restore the file from a good copy")
        self._is_verified = True


class CompressedMember(Array):
    """A compressed member, as `np.savez_compressed` writes. It is one stream, and so one chunk."""

    def __init__(self, file: File, name: str, header: NPYHeader, start: int, info: zipfile.ZipInfo) -> None:
        one_chunk = tuple(max(1, length) for length in header.shape)
        super().__init__(file, name, header.shape, header.dtype, chunks=one_chunk)
        self.header = header
        self.info = info
        self.method = "zipfile: bzip2 or LZMA"
        if info.compress_type == zipfile.ZIP_DEFLATED:
            self.method = "threads: one deflated stream"
            self.storage = replace(
                in_one_piece(self.shape, self.stored.itemsize, start, header.fortran),
                size=info.compress_size,
                filters=(DecodeStep.DEFLATE,),
                decoded_bytes=info.file_size,
                start=header.size,
                parameter=info.CRC,
            )

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        """For bzip2 and LZMA, whose decoders cannot be copied. So any read decodes all of the member."""
        try:
            if not self.shape:
                self._stream_box((1,), (slice(0, 1),), store, out[None])
            elif self.header.fortran:
                self._stream_box(self.shape[::-1], box[::-1], store, out.T)
            else:
                self._stream_box(self.shape, box, store, out)
        except ZIP_FAULTS as error:
            self.file.check()  # a changed file is the better explanation
            row_count = self.shape[0] if self.shape else 1
            raise self.damage(error, range(row_count)) from error
        store.count(bytes_decoded=self.nbytes)

    def _stream_box(self, shape: tuple[int, ...], box: Box, store: Store, out: np.ndarray) -> None:
        """Decode the whole member as a C-ordered array of `shape`, and copy what lies in `box`."""
        row_shape = shape[1:]
        row_bytes = math.prod(row_shape) * self.stored.itemsize
        rows_per_piece = max(1, _PIECE_BYTES // row_bytes)
        wanted_rows = box[0]

        first_row = 0
        for piece in self.stream(store, rows_per_piece * row_bytes):
            values = np.frombuffer(piece, self.stored).reshape(-1, *row_shape)
            start = max(wanted_rows.start, first_row)
            stop = min(wanted_rows.stop, first_row + len(values))
            if start < stop:
                box_in_piece = (slice(start - first_row, stop - first_row), *box[1:])
                out[start - wanted_rows.start : stop - wanted_rows.start] = values[box_in_piece]
            first_row += len(values)

    def stream(self, store: Store, piece_bytes: int) -> Iterator[bytes]:
        """The decoded bytes after the header, a piece at a time. It may raise any of `ZIP_FAULTS`."""
        started = time.perf_counter()
        remaining_bytes = self.nbytes
        with store.stream(self.file) as stream, zipfile.ZipFile(stream) as archive, archive.open(self.info) as member:
            member.read(self.header.size)
            while piece := member.read(piece_bytes):  # zipfile checks the CRC at the end
                remaining_bytes -= len(piece)
                yield piece

        self.file.confirm_reads()
        if remaining_bytes:
            raise Unreadable("it ends early: it is damaged. Restore the file from a good copy")
        store.count(bytes_read=self.info.compress_size, decode_seconds=time.perf_counter() - started)


class NPZContainer(Container):
    """A ZIP archive of NPY files. Its folders are groups, and members of other kinds are ignored."""

    format = "NPZ"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._stream = self.store.stream(file)
        try:
            self._zip = zipfile.ZipFile(self._stream)
        except ZIP_FAULTS as error:
            self._stream.close()
            raise Unreadable(f"it is a truncated or damaged NPZ archive ({error}). Copy it again") from error

        # Of two members with one name the last counts, as in NumPy.
        npy_infos = (info for info in self._zip.infolist() if info.filename.endswith(".npy"))
        self._members = {info.filename.removesuffix(".npy"): info for info in npy_infos}
        if self._zip.namelist() and not self._members:
            self.close()
            raise Unreadable(f"it is {lookalike(file.path)}")
        self._groups = groups_of(self._members)

    def close(self) -> None:
        self._zip.close()
        self._stream.close()
        super().close()

    def children(self, group: str) -> list[str]:
        return [child for child in self._groups.get(group, ()) if child]

    def kind(self, path: str) -> str | None:
        if path in self._members:
            return "array"
        if path in self._groups:
            return "group"
        return None

    def _array(self, path: str) -> Array:
        info = self._members[path]
        try:
            header = read_header(lambda size: self._first_bytes(info, size))
            start = self._start_of(info)
        except (*ZIP_FAULTS, MemoryError) as error:  # an LZMA stream names the size of its own dictionary
            raise Unreadable(f"it is damaged or encrypted ({error!r}). Restore the file") from error

        decoded_bytes = header.size + math.prod(header.shape) * header.dtype.itemsize
        max_decoded_bytes = _MAX_COMPRESSION_RATIO.get(info.compress_type, math.inf) * info.compress_size
        is_cut_off = start + info.compress_size > self.file.size
        if decoded_bytes != info.file_size or decoded_bytes > max_decoded_bytes or is_cut_off:
            raise Unreadable(
                f"its shape {header.shape} does not match the size of its data: the file is truncated or damaged"
            )

        if info.compress_type == zipfile.ZIP_STORED:
            return StoredMember(self.file, path, header, start, info)
        return CompressedMember(self.file, path, header, start, info)

    def _start_of(self, info: zipfile.ZipInfo) -> int:
        """Where a member's bytes begin. Only its local header tells: the directory has another extra field."""
        local_header = self.store.read(self.file, info.header_offset, _LOCAL_HEADER.size)
        name_bytes, extra_bytes = _LOCAL_HEADER.unpack(local_header.data)
        return info.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes

    def _first_bytes(self, info: zipfile.ZipInfo, size: int) -> bytes:
        with self._zip.open(info) as member:
            return member.read(size)


def groups_of(member_paths: Iterable[str]) -> dict[str, dict[str, None]]:
    """For the path of each group, the names in it. They are the keys of a dict, which keeps the archive's order."""
    groups: dict[str, dict[str, None]] = {"": {}}
    for path in member_paths:
        while path:
            path, _, name = path.rpartition("/")
            groups.setdefault(path, {})[name] = None
    return groups
