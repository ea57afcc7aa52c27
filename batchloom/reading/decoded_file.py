"""The file in `cache_dir` that holds an array's decoded bytes. Whoever first needs a piece of it writes that piece.

    | piece 0 | (hole) | piece 2 | ... | a stamp for each piece | token |

A stamp holds its piece's CRC, and is written after the piece. All writers of a piece write the same bytes, so locks
only save work. The token is drawn when the file is made or has been cut, and voids what a process knew of it.
"""

import contextlib
import io
import mmap
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import deflate
import numpy as np

from batchloom.errors import DamagedRows, StorageUnavailable
from batchloom.formats.array import Array, field_error
from batchloom.formats.npz import CompressedMember
from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, distinct, ints, spread
from batchloom.reading.decoding import STEP_BYTES, STREAMED_BYTES, Pieces
from batchloom.storage import locks
from batchloom.storage.disk_cache import DiskCache, digest
from batchloom.storage.files import Unreadable
from batchloom.storage.handle import Handle, MadeFile, maps_allowed
from batchloom.storage.retries import Count, count_nothing
from batchloom.storage.store import Store

_STAMP = np.dtype([("crc", "<u4"), ("seal", "<u4")])  # the seal ties the CRC to its entry and piece
_SEALED_BIT = 1 << 31  # so that a hole is no stamp
_TOKEN_BYTES = 8
_POLL_SECONDS = 0.005  # less than a step takes to decode


class _Known:
    """What one process knows of one file. Its threads share it.

    A piece that was written since the process first looked is taken on its stamp. An older one must match its CRC.
    """

    def __init__(self, token: bytes, modified_ns: int, stamped: np.ndarray) -> None:
        self.pid = os.getpid()
        self.token = token
        self.modified_ns = modified_ns  # when it last looked
        self.unchecked = stamped
        self.ready = np.zeros(len(stamped), bool)
        self.is_complete = False
        self.checking = threading.Lock()  # for large pieces, which all threads would check at once


class DecodedEntry:
    """Where an array's decoded copy lies, and how it is laid out."""

    def __init__(self, array: Array, cache: DiskCache) -> None:
        self.array = array
        self.cache = cache
        self.pieces = Pieces(array)
        self.size = array.nbytes + self.pieces.count * _STAMP.itemsize + _TOKEN_BYTES
        sources = sorted(map(repr, getattr(array, "sources", ())))  # of a virtual array
        self.path = cache.path_of(array.file, digest(array.location, sources, self.pieces.most_bytes), "rows")
        self.known: _Known | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"known": None}

    def seals(self, numbers: Ints, crcs: np.ndarray) -> np.ndarray:
        return (crcs ^ numbers ^ self._salt) | _SEALED_BIT

    @cached_property
    def _salt(self) -> int:
        return deflate.crc32(os.path.basename(self.path).encode())

    @contextlib.contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Neither a failing disk nor a damaged source is the fault of one batch, so the read is not tried again."""
        try:
            yield
        except OSError as error:
            cause = (
                f"its decoded rows cannot be written to {self.cache.folder} ({error.strerror}). "
                "Make room there, choose another `cache_dir`, or unset `cache_decoded`"
            )
            raise field_error(self.array.file.path, self.array.name, cause, kind=StorageUnavailable) from None
        except DamagedRows as error:
            raise StorageUnavailable(str(error), file=error.file, field=error.field, rows=error.rows) from None


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodedFile(MadeFile):
    """A decoded copy. Its `path` is the source's, which users know, and it changes when the source does."""

    entry_path: str
    entry: DecodedEntry = field(compare=False, repr=False)

    @property
    def is_partial(self) -> bool:
        return self.entry.known is None or not self.entry.known.is_complete

    def handle(self) -> Handle:
        with self.entry.naming_failures():
            return _DecodedHandle(self)

    def open(self) -> io.FileIO:
        return io.FileIO(self.entry.cache.open(self.entry_path), "r+")

    def check(self, descriptor: int | None = None, count: Count = count_nothing) -> None:
        source = self.entry.array.file
        if descriptor is None or not source.distant:
            source.check(count=count)
        if descriptor is not None and os.stat(descriptor).st_size != self.entry.size:
            raise Unreadable(f"its decoded copy {self.entry_path} was cut short. Start again, which decodes it anew")


class _DecodedHandle(Handle):
    def __init__(self, file: DecodedFile) -> None:
        super().__init__(file)
        self._entry = file.entry
        self._pieces = file.entry.pieces
        self._stamps_offset = file.size
        self._token_offset = file.entry.size - _TOKEN_BYTES
        modified_ns = self._known(is_opening=True).modified_ns
        with contextlib.suppress(OSError):
            os.utime(file.entry_path, ns=(time.time_ns(), modified_ns))  # marks it as used

    def lacks_bytes(self) -> bool:
        with self._entry.naming_failures():
            return not self._known().is_complete

    def provide(self, offsets: Ints | int, sizes: Ints | int, store: Store) -> None:
        if not self.lacks_bytes():
            return
        offsets = np.atleast_1d(offsets)
        firsts = self._pieces.at(offsets)
        lasts = self._pieces.at(offsets + sizes - 1)
        wanted = firsts if np.array_equal(firsts, lasts) else spread(firsts, lasts - firsts + 1)
        with self._entry.naming_failures():
            self._get(wanted, store)

    def _get(self, wanted: Ints, store: Store) -> None:
        """Return once these pieces are there. Those that others are at are left to them, unless nothing happens."""
        last_change = 0
        deadline = 0.0
        while True:
            known = self._known()
            if known.ready[wanted].all():
                return
            store.seek_points.report()
            wanted = distinct(wanted)
            self._take_stamps(known)
            self._check_pieces(known, wanted[known.unchecked[wanted]], store)
            if known.modified_ns != last_change:
                last_change = known.modified_ns
                deadline = time.monotonic() + locks.PATIENCE_SECONDS
            missing = wanted[~known.ready[wanted]]
            if len(missing) and not self._write_unclaimed(known, missing, time.monotonic() > deadline, store):
                time.sleep(_POLL_SECONDS)
            known.modified_ns = os.fstat(self.fileno()).st_mtime_ns
            known.is_complete = bool(known.ready.all())

    # What is there

    def _known(self, is_opening: bool = False) -> _Known:
        """It starts anew if the file is another, or was written to when this process had no cause to expect that."""
        known = self._entry.known
        status = os.fstat(self.fileno())
        token = self._token() if status.st_size == self._entry.size else None
        if known is not None and known.token == token and known.pid == os.getpid():
            expects_writes = not (known.is_complete or is_opening)
            if expects_writes or status.st_mtime_ns == known.modified_ns:
                known.modified_ns = status.st_mtime_ns
                return known
        token = token or self._start_file()
        modified_ns = os.fstat(self.fileno()).st_mtime_ns
        known = _Known(token, modified_ns, self._is_stamped(0, self._pieces.count))
        self._entry.known = known
        return known

    def _token(self) -> bytes | None:
        token = self._read(self._token_offset, _TOKEN_BYTES)
        return token.tobytes() if token.any() else None

    def _start_file(self) -> bytes:
        with self._lock_descriptor() as descriptor, locks.locked(descriptor, self._pieces.count, self._entry.size):
            os.ftruncate(self.fileno(), self._entry.size)
            token = self._token()
            if token is None:
                self._entry.cache.reserve(self._entry.size - self.size)
                token = os.urandom(_TOKEN_BYTES)
                self.write(self._token_offset, token)
        return token

    def _stamps(self, first: int, stop: int) -> np.ndarray:
        return self._read(self._stamps_offset + first * _STAMP.itemsize, (stop - first) * _STAMP.itemsize).view(_STAMP)

    def _is_stamped(self, first: int, stop: int) -> np.ndarray:
        stamps = self._stamps(first, stop)
        return stamps["seal"] == self._entry.seals(np.arange(first, stop), stamps["crc"])

    def _take_stamps(self, known: _Known) -> None:
        """Note what others have written."""
        is_new = ~known.unchecked  # before the stamps are read, as another thread may void one meanwhile
        known.ready[is_new & self._is_stamped(0, self._pieces.count)] = True

    def _check_pieces(self, known: _Known, numbers: Ints, store: Store) -> None:
        """Compare pieces with their CRCs. One that fails loses its stamp."""
        if not len(numbers):
            return
        first = int(numbers[0])
        crcs = self._stamps(first, int(numbers[-1]) + 1)["crc"]
        with self._entry.array.naming_errors():
            mapped = self.mapped() if maps_allowed() else None
        with known.checking if self._pieces.are_large else contextlib.nullcontext():
            for number in numbers.tolist():
                if not known.unchecked[number]:
                    continue
                if self._crc_of(number, mapped, store) == crcs[number - first]:
                    known.ready[number] = True
                else:
                    self.write(self._stamps_offset + number * _STAMP.itemsize, bytes(_STAMP.itemsize))
                known.unchecked[number] = False

    def _crc_of(self, number: int, mapped: Bytes | None, store: Store) -> int:
        crc = 0
        stop = self._pieces.start(number + 1)
        for start in range(self._pieces.start(number), stop, STEP_BYTES):
            size = min(STEP_BYTES, stop - start)
            data = self._read(start, size) if mapped is None else mapped[start : start + size]
            crc = deflate.crc32(data.data, crc)
            store.seek_points.report()
        return crc

    def _read(self, offset: int, size: int) -> Bytes:
        """What has been cut off reads as a hole does."""
        data = np.zeros(size, np.uint8)
        with contextlib.suppress(EOFError):
            self.read_into(offset, data)
        return data

    # Writing

    @contextlib.contextmanager
    def _lock_descriptor(self) -> Iterator[int]:
        """One of its own, so that its locks keep out this process's other threads too."""
        descriptor = self._entry.cache.open_for_locks(self._entry.path)
        try:
            yield descriptor
        finally:
            locks.unlock(descriptor)
            os.close(descriptor)

    def _write_unclaimed(self, known: _Known, missing: Ints, despite_claims: bool, store: Store) -> bool:
        """Write about a step's worth of the pieces that nobody else is at. False if there are none."""
        most = max(1, STEP_BYTES // self._pieces.most_bytes)
        with self._lock_descriptor() as descriptor:
            free = (number for number in missing if despite_claims or locks.try_lock(descriptor, number, number + 1))
            claimed = ints(list(islice(free, most)))
            if not len(claimed):
                return False
            stamped = self._is_stamped(int(claimed[0]), int(claimed[-1]) + 1)  # by one who has just finished
            numbers = claimed[~stamped[claimed - claimed[0]]]
            if len(numbers):
                self._write_pieces(known, numbers, store)
        return True

    def _write_pieces(self, known: _Known, numbers: Ints, store: Store) -> None:
        starts = self._pieces.start(numbers)
        self._entry.cache.reserve(int((self._pieces.start(numbers + 1) - starts).sum()))
        stamps = np.zeros(len(numbers), _STAMP)
        if self._pieces.are_large:
            stamps["crc"] = [self._write_large(number, store) for number in numbers.tolist()]
        else:
            decoded = self._pieces.decoded(numbers, store)
            stamps["crc"] = [self._write_run(*piece) for piece in zip(starts.tolist(), decoded, strict=True)]
        stamps["seal"] = self._entry.seals(numbers, stamps["crc"])
        if self._token() != known.token:  # the file was cut meanwhile
            return
        for number, stamp in zip(numbers.tolist(), stamps, strict=True):
            self.write(self._stamps_offset + number * _STAMP.itemsize, stamp.tobytes())
        known.ready[numbers] = True

    def _write_run(self, offset: int, data: bytes | memoryview, crc: int = 0) -> int:
        self.write(offset, data)
        return deflate.crc32(data, crc)

    def _write_large(self, number: int, store: Store) -> int:
        """It may take minutes, so it shows the loader and those who wait for the piece that it goes on."""

        def report() -> None:
            store.seek_points.report()
            with contextlib.suppress(OSError):
                os.utime(self._entry.path)

        with Store(STREAMED_BYTES) as own_store, own_store.seek_points.reporting_to(report):
            crc = 0
            start = self._pieces.start(number)
            if isinstance(self._entry.array, CompressedMember):
                for data in self._pieces.stream(own_store):
                    crc = self._write_run(start, data, crc)
                    start += len(data)
                    report()
            else:
                if hasattr(os, "posix_fallocate"):  # on a full disk, a write through a map would kill the process
                    os.posix_fallocate(self.fileno(), start, self._pieces.start(number + 1) - start)
                self._pieces.decode_into(number, self._map_of_pieces, own_store)
                crc = self._crc_of(number, None, own_store)
        store.count(**own_store.totals())
        return crc

    def _map_of_pieces(self) -> Bytes:
        """A new one for each use, so that the pages touched so far do not count as this process's memory."""
        with self._entry.array.naming_errors():
            self.check()
        return np.frombuffer(mmap.mmap(self.fileno(), self.size), np.uint8)
