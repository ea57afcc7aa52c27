"""The file in `cache_dir` that holds an array's decoded bytes. Whoever first needs a piece of it writes that piece.

    | piece 0 | (hole) | piece 2 | ... | a stamp for each piece | birth | revision |

A stamp holds its piece's CRC, and is written after the piece. All writers of a piece write the same bytes, so locks
only save work. A writer that is through *signs* the file, by giving it a round time. Any other time, while no writer
holds a lock, shows a kill or a stranger's write. Whoever sees that draws a new revision, and all check their CRCs anew.
The birth is drawn when the file is made or has been cut. Birth and revision together are the *token*.
"""

import contextlib
import io
import mmap
import os
import sys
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
from batchloom.sizes import MIB
from batchloom.storage import locks
from batchloom.storage.disk_cache import DiskCache, digest
from batchloom.storage.files import Unreadable
from batchloom.storage.handle import Handle, MadeFile, maps_allowed
from batchloom.storage.retries import Count, count_nothing
from batchloom.storage.store import Store

_STAMP = np.dtype([("crc", "<u4"), ("seal", "<u4")])  # the seal ties the CRC to its entry and piece
_SEALED_BIT = 1 << 31  # so that a hole is no stamp
_DRAW_BYTES = 8
_SIGNATURE_NS = 256 * 10**9  # a round time is a multiple, which is rare even where files have only seconds
_HUGE_PAGE_BYTES = 2 * MIB
_MADV_POPULATE_READ = 22  # which Python has no name for
_POLL_SECONDS = 0.005  # less than a step takes to decode


class _Known:
    """What one process knows of one file. Its threads share it.

    A piece that was written since the process first looked is taken on its stamp. An older one must match its CRC.
    """

    def __init__(self, token: bytes, stamped: np.ndarray) -> None:
        self._pid = os.getpid()
        self.token = token
        self.unchecked = stamped
        self.ready = np.zeros(len(stamped), bool)
        self.is_complete = False
        self.checking = threading.Lock()  # for large pieces, which all threads would check at once

    def is_of(self, token: bytes | None) -> bool:
        return self.token == token and self._pid == os.getpid()  # a fork may have caught the lock held


class DecodedEntry:
    """Where an array's decoded copy lies, and how it is laid out."""

    def __init__(self, array: Array, cache: DiskCache) -> None:
        self.array = array
        self.cache = cache
        self.pieces = Pieces(array)
        self.size = array.nbytes + self.pieces.count * _STAMP.itemsize + 2 * _DRAW_BYTES
        self.sources = _digest_of_sources(array)
        self.path = cache.path_of(array.file, digest(array.location, self.sources, self.pieces.most_bytes), "rows")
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


def _digest_of_sources(array: Array) -> str:
    """Of the other files that hold its values, as a virtual array or a Zarr array has."""
    return digest(sorted((repr(file), file.ctime_ns) for file in getattr(array, "sources", ())))


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodedFile(MadeFile):
    """A decoded copy. Its `path` is the source's, which users know, and it changes when the source does."""

    entry_path: str
    entry: DecodedEntry = field(compare=False, repr=False)

    @property
    def is_partial(self) -> bool:
        return self.entry.known is None or not self.entry.known.is_complete

    def handle(self) -> Handle:
        if not self.entry.array.file.distant:
            self.check()
        with self.entry.naming_failures():
            return _DecodedHandle(self)

    def open(self) -> io.FileIO:
        return io.FileIO(self.entry.cache.open(self.entry_path), "r+")

    def check(self, descriptor: int | None = None, count: Count = count_nothing) -> None:
        if descriptor is None:
            array = self.entry.array
            array.file.check(count=count)
            if not array.file.distant and _digest_of_sources(array) != self.entry.sources:
                raise Unreadable(f"the chunks of {array.name!r} were changed. Leave stores alone during a run")
        elif os.stat(descriptor).st_size != self.entry.size:
            raise Unreadable(f"its decoded copy {self.entry_path} was cut short. Start again, which decodes it anew")


class _DecodedHandle(Handle):
    def __init__(self, file: DecodedFile) -> None:
        super().__init__(file)
        self._entry = file.entry
        self._pieces = file.entry.pieces
        self._stamps_offset = file.size
        self._token_offset = file.entry.size - 2 * _DRAW_BYTES
        self._last_known = file.entry.known  # after an eviction, the entry's may be of another file
        self._complete_at: tuple[int, int] | None = None  # the file's times when all of it was found there
        self._known()
        if self._is_signed():
            self._sign()  # marks it as used

    def lacks_bytes(self) -> bool:
        status = os.fstat(self.fileno())
        times = status.st_mtime_ns, status.st_ctime_ns
        if self._complete_at == times:
            return False
        with self._entry.naming_failures():
            known = self._known()
        self._complete_at = times if known.is_complete else None
        return not known.is_complete

    def provide(self, offsets: Ints | int, sizes: Ints | int, store: Store) -> None:
        if not self.lacks_bytes():
            return
        offsets = np.atleast_1d(offsets)
        firsts = self._pieces.at(offsets)
        lasts = self._pieces.at(offsets + sizes - 1)
        wanted = firsts if np.array_equal(firsts, lasts) else spread(firsts, lasts - firsts + 1)
        if self._last_known is None or not self._last_known.ready[wanted].all():
            with self._entry.naming_failures():
                self._get(distinct(wanted), store)

    def _get(self, wanted: Ints, store: Store) -> None:
        """Return once these pieces are there. Those that others are at are left to them, unless nothing happens."""
        last_change = 0
        deadline = 0.0
        while True:
            store.seek_points.report()
            known = self._known()
            self._check_pieces(known, wanted, store)
            self._take_stamps(known)
            missing = wanted[~known.ready[wanted]]
            if not len(missing):
                return
            changed = os.fstat(self.fileno()).st_ctime_ns
            if changed != last_change:
                last_change = changed
                deadline = time.monotonic() + locks.PATIENCE_SECONDS
            if not self._write_unclaimed(known, missing, time.monotonic() > deadline, store):
                time.sleep(_POLL_SECONDS)

    # What is there

    def _known(self) -> _Known:
        """What this process knows of the file as it is now."""
        known = self._last_known
        if known is not None and self._is_signed() and known.is_of(self._token()):
            return known
        with self._lock_descriptor() as descriptor, locks.locked(descriptor, self._pieces.count, self._entry.size):
            token = self._renewed_token(descriptor)
            fitting = [known for known in (self._last_known, self._entry.known) if known and known.is_of(token)]
            known = fitting[0] if fitting else _Known(token, self._is_stamped(0, self._pieces.count))
            self._last_known = known
            self._entry.known = known
        return known

    def _token(self) -> bytes | None:
        """None if the file is new or has been cut."""
        token = self._read(self._token_offset, 2 * _DRAW_BYTES).tobytes()
        return token if any(token[:_DRAW_BYTES]) and os.fstat(self.fileno()).st_size == self._entry.size else None

    def _renewed_token(self, lock_descriptor: int) -> bytes:
        """The file's own, unless something has happened to the file that no writer accounts for."""
        token = self._token()
        if token is None:
            os.ftruncate(self.fileno(), self._entry.size)
            self._entry.cache.reserve(self._entry.size - self.size)
        elif not locks.try_lock(lock_descriptor, 0, self._pieces.count) or self._is_signed():
            return token
        birth = os.urandom(_DRAW_BYTES) if token is None else token[:_DRAW_BYTES]
        token = birth + os.urandom(_DRAW_BYTES)
        self.write(self._token_offset, token)
        self._sign()
        return token

    def _is_signed(self) -> bool:
        return os.fstat(self.fileno()).st_mtime_ns % _SIGNATURE_NS == 0

    def _sign(self) -> None:
        now = time.time_ns()
        target = self.fileno() if os.utime in os.supports_fd else self._entry.path
        os.utime(target, ns=(now, now - now % _SIGNATURE_NS))

    def _stamps(self, first: int, stop: int) -> np.ndarray:
        return self._read(self._stamps_offset + first * _STAMP.itemsize, (stop - first) * _STAMP.itemsize).view(_STAMP)

    def _is_stamped(self, first: int, stop: int) -> np.ndarray:
        stamps = self._stamps(first, stop)
        return stamps["seal"] == self._entry.seals(np.arange(first, stop), stamps["crc"])

    def _take_stamps(self, known: _Known) -> None:
        """Note what others have written."""
        is_new = ~known.unchecked  # before the stamps are read, as another thread may void one meanwhile
        known.ready[is_new & self._is_stamped(0, self._pieces.count)] = True
        known.is_complete = bool(known.ready.all())

    def _check_pieces(self, known: _Known, wanted: Ints, store: Store) -> None:
        """Compare pieces with their CRCs, along with the rest of their steps. One that fails loses its stamp."""
        steps = wanted[known.unchecked[wanted]] // self._pieces.in_a_step
        if not len(steps):
            return
        numbers = np.flatnonzero(np.isin(np.arange(self._pieces.count) // self._pieces.in_a_step, steps))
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
                    self._sign()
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
        with self._lock_descriptor() as descriptor:
            free = (number for number in missing if despite_claims or locks.try_lock(descriptor, number, number + 1))
            claimed = ints(list(islice(free, self._pieces.in_a_step)))
            if not len(claimed):
                return False
            stamped = self._is_stamped(int(claimed[0]), int(claimed[-1]) + 1)  # by one who has just finished
            numbers = claimed[~stamped[claimed - claimed[0]]]
            if len(numbers):
                self._write_pieces(known, numbers, store)
                self._sign()
        return True

    def _write_pieces(self, known: _Known, numbers: Ints, store: Store) -> None:
        starts = self._pieces.start(numbers)
        self._entry.cache.reserve(int((self._pieces.start(numbers + 1) - starts).sum()))
        stamps = np.zeros(len(numbers), _STAMP)
        if self._pieces.are_large:
            stamps["crc"] = [self._write_large(number, store) for number in numbers.tolist()]
        else:
            decoded = self._pieces.decoded(numbers, store)
            self._ask_for_huge_pages(starts)
            stamps["crc"] = [self._write_run(*piece) for piece in zip(starts.tolist(), decoded, strict=True)]
        stamps["seal"] = self._entry.seals(numbers, stamps["crc"])
        if (self._token() or b"")[:_DRAW_BYTES] != known.token[:_DRAW_BYTES]:  # the file was cut meanwhile
            return
        for number, stamp in zip(numbers.tolist(), stamps, strict=True):
            self.write(self._stamps_offset + number * _STAMP.itemsize, stamp.tobytes())

    def _ask_for_huge_pages(self, offsets: Ints) -> None:
        """Linux caches a file in pages as large as its first writes. Small ones slow each later epoch by a quarter."""
        if sys.platform == "linux" and self.size > _HUGE_PAGE_BYTES and maps_allowed():
            with contextlib.suppress(OSError, ValueError), mmap.mmap(self.fileno(), 0, access=mmap.ACCESS_READ) as view:
                view.madvise(mmap.MADV_HUGEPAGE)
                view.madvise(mmap.MADV_RANDOM)
                for page in distinct(offsets // _HUGE_PAGE_BYTES).tolist():
                    view.madvise(_MADV_POPULATE_READ, page * _HUGE_PAGE_BYTES, 1)

    def _write_run(self, offset: int, data: bytes | memoryview, crc: int = 0) -> int:
        self.write(offset, data)
        return deflate.crc32(data, crc)

    def _write_large(self, number: int, store: Store) -> int:
        """It may take minutes, so it shows the loader and those who wait for the piece that it goes on."""

        def report() -> None:
            store.seek_points.report()
            self._sign()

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
