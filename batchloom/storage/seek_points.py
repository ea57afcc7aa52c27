"""Reading any part of a long deflated stream, from copies of its decoder that were kept along the way.

The first read of a stream scans all of it, so no byte is used before its checksum has been compared. The scan leaves
evenly spaced *points*. Each read leaves a *cursor* where it stops, from which the next read of that stretch goes on.
"""

import contextlib
import math
import threading
import time
import zlib
from bisect import bisect_right, insort
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import deflate

from batchloom.kernel.tables import BAD_CRC, BAD_STREAM, DAMAGE, Bytes
from batchloom.sampling.streams import DECODER_BYTES
from batchloom.sizes import KIB, MIB
from batchloom.storage.files import File
from batchloom.storage.inflating import DamagedStream, Decoder, ReadBytes, StoredBytes, Stream, check_fletcher32
from batchloom.storage.protocol import Count

GAP_BYTES = 32 * KIB  # decoding so much costs less than changing to another decoder

_CURSORS_SHARE = 16  # without a `SeekPlan`, cursors may take one part in so many of a decode's scratch memory
_USUAL_PIECE_BYTES = 1 * MIB


class SeekPlan(NamedTuple):
    """What a cache is going to read in parts, and the memory that it has set aside for that."""

    # By the key of each stored array, how far a read may begin before the end of the last, as windows do.
    overlaps: Mapping[Hashable, int]
    spacing: int  # in decoded bytes, from one point to the next
    cursors: int
    piece_bytes: int  # that a thread decodes at a time
    nbytes: int = 0  # of all its decoders


class Wanted(NamedTuple):
    """Ranges of a stream's decoded bytes. Both their starts and their stops ascend, and they may overlap."""

    stream: Stream
    starts: list[int]
    stops: list[int]
    key: Hashable  # of its stored array
    take: Callable[[int, bytes], None]  # is given the number and the bytes of each range


@dataclass(eq=False)
class _Places:
    """What is known of one stream."""

    positions: list[int] = field(default_factory=list)  # of the decoders, in order
    decoders: dict[int, Decoder] = field(default_factory=dict)
    promised: dict[int, list[int]] = field(default_factory=dict)  # by thread, the cursors that it has yet to leave
    scanner: int | None = None  # the thread that is scanning it
    is_sound: bool = False
    damage: str | None = None

    def add(self, decoder: Decoder) -> None:
        insort(self.positions, decoder.position)
        self.decoders[decoder.position] = decoder

    def remove(self, position: int) -> None:
        self.positions.remove(position)
        del self.decoders[position]


class _CloseRanges(NamedTuple):
    """Ranges that lie so close together that one decoder goes through them."""

    ranges: range
    cursor: int  # the position to leave one at


class SeekPoints:
    """The decoders that a store keeps. Safe from any thread."""

    def __init__(self, scratch: int) -> None:
        self.plan = SeekPlan({}, 0, scratch // (_CURSORS_SHARE * DECODER_BYTES), _USUAL_PIECE_BYTES)
        self._changed = threading.Condition()  # guards all that is known of the streams
        self._places: dict[Stream, _Places] = {}
        self._cursors: dict[tuple[_Places, int], None] = {}  # the oldest first
        self._report: Callable[[], None] | None = None

    @contextlib.contextmanager
    def reporting_to(self, report: Callable[[], None]) -> Iterator[None]:
        """A scan may take many minutes. Meanwhile it often calls `report`, which may raise to end it."""
        self._report = report
        try:
            yield
        finally:
            self._report = None

    def read(self, wanted: Sequence[Wanted], read: ReadBytes, count: Count) -> None:
        """Hand over all ranges, or raise `DamagedStream`. Each stream may be named once.

        Threads that read neighbouring ranges take turns with one cursor. All go through the streams in the same order,
        and wait only for what comes earlier in it, so they cannot block each other for good.
        """
        thread = threading.get_ident()
        walks = []
        try:
            with self._changed:
                for each in sorted(wanted, key=lambda each: (each.stream.file.path, each.stream.offset)):
                    walk = _StreamWalk(self, self._places.setdefault(each.stream, _Places()), each, read, count)
                    walks.append(walk)
                    walk.places.promised[thread] = [stretch.cursor for stretch in walk.stretches]
            # Scans come first, so that threads share out those of many files.
            left = [walk for walk in walks if not self._scanned_by(walk, may_wait=False)]
            for walk in left:
                if not self._scanned_by(walk, may_wait=True):
                    walk.resume()
        finally:
            with self._changed:
                for walk in walks:
                    walk.places.promised.pop(thread, None)
                self._changed.notify_all()

    def _scanned_by(self, walk: "_StreamWalk", may_wait: bool) -> bool:
        """Scan a stream, and serve the walk on the way, unless another has done that or is at it."""
        places = walk.places
        thread = threading.get_ident()
        with self._changed:
            if may_wait:
                self._changed.wait_for(lambda: places.scanner in (None, thread))
            if places.damage:
                raise DamagedStream(walk.stream, places.damage)
            if places.is_sound or places.scanner not in (None, thread):
                return False
            places.scanner = thread
        try:
            walk.scan()
            places.is_sound = True
        except DamagedStream as damage:
            places.damage = damage.cause
            raise
        finally:
            with self._changed:
                places.scanner = None
                self._changed.notify_all()
        return True

    def nearest(self, places: _Places, start: int, stop: int, own: Decoder) -> Decoder:
        """The decoder that gets to `start` soonest, once other threads have left their cursors."""
        thread = threading.get_ident()

        def best() -> int:
            return max(own.position, _last_up_to(places.positions, start))

        def is_best_here() -> bool:
            promised = (cursors for other, cursors in places.promised.items() if other != thread)
            return all(_last_up_to(cursors, start) <= best() for cursors in promised)

        with self._changed:
            self._changed.wait_for(is_best_here)
            position = best()
            if position not in places.decoders:
                return own
            kept = places.decoders[position]
            has_served = 2 * (start - position) < stop - start  # otherwise it may be for a read in between
            if has_served and (places, position) in self._cursors:
                self._drop_cursor(places, position)
        return kept.copy()

    def keep(self, places: _Places, decoder: Decoder, is_point: bool) -> None:
        """Keep a copy of a decoder. A cursor stays until it is used, or newer ones need its room."""
        kept = decoder.copy()
        with self._changed:
            if kept.position in places.decoders:
                if is_point:
                    self._cursors.pop((places, kept.position), None)
                return
            places.add(kept)
            if not is_point:
                self._cursors[places, kept.position] = None
            if len(self._cursors) > self.plan.cursors:
                self._drop_cursor(*next(iter(self._cursors)))

    def _drop_cursor(self, places: _Places, position: int) -> None:
        del self._cursors[places, position]
        places.remove(position)

    def fulfil(self, places: _Places) -> None:
        """This thread is through with the first of the stretches that it has promised a cursor for."""
        with self._changed:
            del places.promised[threading.get_ident()][0]
            self._changed.notify_all()

    def report(self) -> None:
        report = self._report
        if report is not None:
            report()


def _last_up_to(positions: list[int], limit: int) -> int:
    """0 if there is none."""
    count = bisect_right(positions, limit)
    return positions[count - 1] if count else 0


def _stretches(wanted: Wanted, overlap: int) -> list[_CloseRanges]:
    starts, stops = wanted.starts, wanted.stops
    firsts = [number for number in range(1, len(starts)) if starts[number] > stops[number - 1] + GAP_BYTES]
    edges = pairwise([0, *firsts, len(starts)])
    # A cursor lies after the start of its stretch, or two threads could each wait for the other's.
    return [_CloseRanges(range(first, end), max(starts[first] + 1, stops[end - 1] - overlap)) for first, end in edges]


class _StreamWalk:
    """One thread's way through the ranges that it wants of one stream."""

    _decoder: Decoder
    _stored: StoredBytes

    def __init__(self, kept: SeekPoints, places: _Places, wanted: Wanted, read: ReadBytes, count: Count) -> None:
        self.stream = wanted.stream
        self.places = places
        self.stretches = _stretches(wanted, kept.plan.overlaps.get(wanted.key, 0))
        self._kept = kept
        self._wanted = wanted
        self._read = read
        self._count = count
        self._crc: int | None = None  # of all so far, in a scan of a ZIP member
        self._next_point: float = math.inf

    def scan(self) -> None:
        """Go through all of the stream, and check it."""
        stream = self.stream
        if stream.has_fletcher32:
            check_fletcher32(stream, self._read_and_report)
        if stream.crc is not None:
            self._crc = 0
        if self._wanted.key in self._kept.plan.overlaps:
            self._next_point = self._kept.plan.spacing
        with self._decoding():
            for stretch in self.stretches:
                self._serve(stretch, stream.decoded_size)
            self._skip_to(stream.decoded_size, stream.decoded_size)
            self._decoder.finish(self._stored)
        if self._crc != stream.crc:
            raise DamagedStream(stream, DAMAGE[BAD_CRC])

    def resume(self) -> None:
        """Go through only the stretches, each from the nearest decoder."""
        with self._decoding():
            for stretch in self.stretches:
                start = self._wanted.starts[stretch.ranges[0]]
                stop = self._wanted.stops[stretch.ranges[-1]]
                self._decoder = self._kept.nearest(self.places, start, stop, self._decoder)
                self._serve(stretch, stop)

    def _read_and_report(self, file: File, offset: int, size: int) -> Bytes:
        self._kept.report()
        return self._read(file, offset, size)

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        self._decoder = Decoder(self.stream)
        self._stored = StoredBytes(self.stream, self._read, self._kept.plan.piece_bytes)
        try:
            yield
        except zlib.error:
            raise DamagedStream(self.stream, DAMAGE[BAD_STREAM]) from None
        finally:
            del self._decoder, self._stored  # a read of many files has the memory of only one at a time

    def _serve(self, stretch: _CloseRanges, goal: int) -> None:
        data = b""  # the last bytes before the decoder
        has_left_cursor = False
        for number in stretch.ranges:
            start = self._wanted.starts[number]
            stop = self._wanted.stops[number]
            if not has_left_cursor and stretch.cursor <= stop:
                data = self._extended(data, min(start, stretch.cursor), stretch.cursor, goal)
                if stretch.cursor < self.stream.decoded_size:
                    self._kept.keep(self.places, self._decoder, is_point=False)
                self._kept.fulfil(self.places)
                has_left_cursor = True
            data = self._extended(data, start, stop, goal)
            self._wanted.take(number, data)

    def _extended(self, data: bytes, start: int, stop: int, goal: int) -> bytes:
        """The bytes from `start` to `stop`, with what `data` has of them."""
        self._skip_to(start, goal)
        known = self._decoder.position - start
        head = [data[-known:]] if known else []
        return b"".join([*head, *self._pieces_to(stop, goal)])

    def _skip_to(self, position: int, goal: int) -> None:
        for _ in self._pieces_to(position, goal):
            pass

    def _pieces_to(self, stop: int, goal: int) -> Iterator[bytes]:
        decoder = self._decoder
        while decoder.position < stop:
            self._kept.report()
            size = int(min(stop, self._next_point, decoder.position + self._kept.plan.piece_bytes)) - decoder.position
            started = time.thread_time()
            piece = decoder.decode(size, self._stored, goal)
            if self._crc is not None:
                self._crc = deflate.crc32(piece, self._crc)
            self._count(bytes_decoded=size, decode_seconds=time.thread_time() - started)
            if decoder.position == self._next_point < self.stream.decoded_size:
                self._kept.keep(self.places, decoder, is_point=True)
                self._next_point += self._kept.plan.spacing
            yield piece
