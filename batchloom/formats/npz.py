"""NPZ archives. Each member is mapped, inflated or left to `zipfile`, as it was stored."""

import lzma
import math
import struct
import time
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace

import deflate
import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.container import Container
from batchloom.formats.contiguous import ContiguousArray
from batchloom.formats.npy import NPYHeader, read_header
from batchloom.formats.storage import in_one_piece
from batchloom.io.files import File, Unreadable
from batchloom.io.store import Store
from batchloom.kernel.tables import DecodeStep
from batchloom.sizes import MIB

ZIP_FAULTS = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error,
    OSError, EOFError, ValueError, RuntimeError, OverflowError,
)  # fmt: skip
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_DEFLATE_RATIO = 1032  # the format cannot do better
_PIECE_BYTES = 4 * MIB
_BAD_CRC = "its CRC does not match: it is damaged. Restore the file from a good copy"


class StoredMember(ContiguousArray):
    def __init__(self, file: File, name: str, header: NPYHeader, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(file, name, header.shape, header.dtype, start + header.size, header.fortran)
        self.start, self.crc = start, info.CRC

    def verify(self, store: Store) -> None:
        crc, end = 0, self.offset + self.nbytes
        with self.blamed():
            for at in range(self.start, end, _PIECE_BYTES):
                crc = deflate.crc32(store.read(self.file, at, min(_PIECE_BYTES, end - at)).data, crc)
        if crc != self.crc:
            raise self.error(_BAD_CRC)


class CompressedMember(Array):
    """One stream with one checksum, so any read decodes all of it."""

    def __init__(self, file: File, name: str, header: NPYHeader, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(file, name, header.shape, header.dtype, tuple(max(1, n) for n in header.shape))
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
                checksum=info.CRC,
            )

    @property
    def scratch_bytes(self) -> int:
        return self.info.file_size + self.info.compress_size

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        """Slower than libdeflate, but with no second copy of a member that takes much of the memory."""
        try:
            if not self.shape:
                self._stream_box((1,), (slice(0, 1),), store, out[None])
            elif self.header.fortran:
                self._stream_box(self.shape[::-1], box[::-1], store, out.T)
            else:
                self._stream_box(self.shape, box, store, out)
        except ZIP_FAULTS as error:
            self.file.check()
            raise self.damage(error, range(self.shape[0] if self.shape else 1)) from error
        store.count(bytes_decoded=self.nbytes)

    def _stream_box(self, shape: tuple[int, ...], box: Box, store: Store, out: np.ndarray) -> None:
        row_bytes = math.prod(shape[1:]) * self.stored.itemsize
        rows = box[0]
        first = 0
        for piece in self.stream(store, max(1, _PIECE_BYTES // row_bytes) * row_bytes):
            values = np.frombuffer(piece, self.stored).reshape(-1, *shape[1:])
            start = max(rows.start, first)
            stop = min(rows.stop, first + len(values))
            if start < stop:
                out[start - rows.start : stop - rows.start] = values[(slice(start - first, stop - first), *box[1:])]
            first += len(values)

    def stream(self, store: Store, piece_bytes: int) -> Iterator[bytes]:
        """The decoded bytes, as they are stored. It may raise any of `ZIP_FAULTS`."""
        started, left = time.perf_counter(), self.nbytes
        with store.stream(self.file) as stream, zipfile.ZipFile(stream) as archive, archive.open(self.info) as member:
            member.read(self.header.size)
            while piece := member.read(piece_bytes):  # zipfile checks the CRC at the end
                left -= len(piece)
                yield piece
        if not self.file.remote:  # there, each reply was checked
            self.file.check()
        if left:
            raise Unreadable("it ends early: it is damaged. Restore the file from a good copy")
        store.count(bytes_read=self.info.compress_size, decode_seconds=time.perf_counter() - started)


class NPZContainer(Container):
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
        self._stream.close()
        super().close()

    def children(self, group: str) -> list[str]:
        return [child for child in self._groups.get(group, ()) if child]

    def kind(self, path: str) -> str | None:
        return "array" if path in self._members else "group" if path in self._groups else None

    def _array(self, path: str) -> Array:
        info = self._members[path]
        try:
            header = read_header(lambda size: self._first_bytes(info, size))
            _, *lengths = _LOCAL_HEADER.unpack(self.store.read(self.file, info.header_offset, _LOCAL_HEADER.size).data)
        except (*ZIP_FAULTS, MemoryError) as error:  # an LZMA stream names the size of its own dictionary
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
