"""NPZ archives. Each member is mapped, inflated or left to `zipfile`, as it was stored."""

import lzma
import math
import struct
import time
import zipfile
import zlib
from collections.abc import Iterator
from typing import Literal

import deflate
import numpy as np

from batchloom.sizes import GIB, MIB
from batchloom.storage.array import Array, Box, Container
from batchloom.storage.contiguous import ContiguousArray
from batchloom.storage.files import File, OpenFiles, Unreadable
from batchloom.storage.npy import Header, read_header

_ZIP_FAULTS = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, deflate.DeflateError, struct.error,
    OSError, EOFError, ValueError, RuntimeError, OverflowError,
)  # fmt: skip
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_DEFLATE_RATIO = 1032  # the format cannot do better
_PIECE_BYTES = 4 * MIB
_BAD_CRC = "its CRC does not match: it is damaged. Restore the file from a good copy"


class StoredMember(ContiguousArray):
    def __init__(self, file: File, name: str, header: Header, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(file, name, header.shape, header.dtype, start + header.size, header.fortran)
        self.start, self.crc = start, info.CRC

    def verify(self, files: OpenFiles) -> None:
        crc, end = 0, self.offset + self.nbytes
        try:
            for at in range(self.start, end, _PIECE_BYTES):
                crc = deflate.crc32(files.read(self.file, at, min(_PIECE_BYTES, end - at)).data, crc)
        except (Unreadable, OSError) as error:
            raise self.error(error) from error
        if crc != self.crc:
            raise self.error(_BAD_CRC)


class CompressedMember(Array):
    """One stream with one checksum, so any read decodes all of it."""

    def __init__(self, file: File, name: str, header: Header, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(file, name, header.shape, header.dtype, tuple(max(1, n) for n in header.shape))
        self.header, self.start, self.info = header, start, info
        self.deflated = info.compress_type == zipfile.ZIP_DEFLATED
        self.method = "threads: one deflated stream" if self.deflated else "zipfile: bzip2 or LZMA"

    def _read(self, box: Box, files: OpenFiles, out: np.ndarray) -> None:
        try:
            if self.deflated and self.info.file_size + self.info.compress_size <= min(files.scratch, 2 * GIB):
                out[...] = self._shaped(self._inflate(files))[box]
            elif not self.header.fortran and self.shape and out.shape[1:] == self.shape[1:]:
                self._stream_rows(box[0], files, out)
            else:
                out[...] = self._shaped(b"".join(self._stream(files, self.info.file_size)), 0)[box]
        except _ZIP_FAULTS as error:
            self.file.check()
            raise Unreadable(f"it is damaged ({error}). Restore the file from a good copy") from error
        files.count(bytes_decoded=self.nbytes)

    def _shaped(self, data: bytes | bytearray, offset: int | None = None) -> np.ndarray:
        order: Literal["F", "C"] = "F" if self.header.fortran else "C"
        return np.ndarray(self.shape, self.stored, data, self.header.size if offset is None else offset, None, order)

    def _inflate(self, files: OpenFiles) -> bytearray:
        stored = files.read(self.file, self.start, self.info.compress_size)
        started = time.perf_counter()
        data = deflate.deflate_decompress(stored.data, self.info.file_size)
        if len(data) != self.info.file_size or deflate.crc32(data) != self.info.CRC:
            raise Unreadable(_BAD_CRC)
        files.count(decode_seconds=time.perf_counter() - started)
        return data

    def _stream_rows(self, rows: slice, files: OpenFiles, out: np.ndarray) -> None:
        """Slower than libdeflate, but with no second copy of a member that takes much of the memory."""
        row_bytes = math.prod(self.shape[1:]) * self.stored.itemsize
        first = 0
        for piece in self._stream(files, max(1, _PIECE_BYTES // row_bytes) * row_bytes):
            values = np.frombuffer(piece, self.stored).reshape(-1, *self.shape[1:])
            start, stop = max(rows.start, first), min(rows.stop, first + len(values))
            if start < stop:
                out[start - rows.start : stop - rows.start] = values[start - first : stop - first]
            first += len(values)

    def _stream(self, files: OpenFiles, piece_bytes: int) -> Iterator[bytes]:
        started, left = time.perf_counter(), self.nbytes
        self.file.check()
        files.watch(self.file)
        with zipfile.ZipFile(self.file.path) as archive, archive.open(self.info) as member:
            member.read(self.header.size)
            while piece := member.read(piece_bytes):  # zipfile checks the CRC at the end
                left -= len(piece)
                yield piece
        self.file.check()
        if left:
            raise Unreadable("it ends early: it is damaged. Restore the file from a good copy")
        files.count(bytes_read=self.info.compress_size, decode_seconds=time.perf_counter() - started)


class NPZContainer(Container):
    format = "NPZ"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        try:
            self._zip = zipfile.ZipFile(file.path)
        except _ZIP_FAULTS as error:
            raise Unreadable(f"it is a truncated or damaged NPZ archive ({error}). Copy it again") from error
        # Of two members with one name the last counts, as in NumPy.
        members = (info for info in self._zip.infolist() if info.filename.endswith(".npy"))
        self._members = {info.filename.removesuffix(".npy"): info for info in members}
        if self._zip.namelist() and not self._members:
            self.close()
            raise Unreadable("it is a ZIP archive with no NPY arrays, so no NPZ file. Unpack or convert it")
        self._groups: dict[str, dict[str, None]] = {"": {}}
        for path in self._members:
            while path:
                path, _, child = path.rpartition("/")
                self._groups.setdefault(path, {})[child] = None

    def close(self) -> None:
        self._zip.close()

    def children(self, group: str) -> list[str]:
        return [child for child in self._groups.get(group, ()) if child]

    def kind(self, path: str) -> str | None:
        return "array" if path in self._members else "group" if path in self._groups else None

    def _array(self, path: str) -> Array:
        info = self._members[path]
        try:
            header = read_header(lambda size: self._first_bytes(info, size))
            with OpenFiles() as files:
                _, *lengths = _LOCAL_HEADER.unpack(files.read(self.file, info.header_offset, _LOCAL_HEADER.size).data)
        except (*_ZIP_FAULTS, MemoryError) as error:  # an LZMA stream names the size of its own dictionary
            raise Unreadable(f"it is damaged or encrypted ({error!r}). Restore the file") from error
        # The local header's extra field differs from the directory's, so only it gives the start.
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        stored = info.compress_type == zipfile.ZIP_STORED
        most = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MAX_DEFLATE_RATIO}.get(info.compress_type, math.inf)
        size = header.size + math.prod(header.shape) * header.dtype.itemsize
        if size != info.file_size or size > most * info.compress_size or start + info.compress_size > self.file.size:
            raise Unreadable(
                f"its shape {header.shape} does not match the size of its data: the file is truncated or damaged"
            )
        return (StoredMember if stored else CompressedMember)(self.file, path, header, start, info)

    def _first_bytes(self, info: zipfile.ZipInfo, size: int) -> bytes:
        with self._zip.open(info) as member:
            return member.read(size)
