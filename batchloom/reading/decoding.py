"""Decoding an array into the bytes of a plain copy, a few chunks at a time."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.chunks import strides_of
from batchloom.formats.npz import ZIP_FAULTS, CompressedMember
from batchloom.kernel.tables import Bytes
from batchloom.ranges import IntOrInts, Ints, ceil_div, edges_of, ints
from batchloom.reading import engine
from batchloom.reading.plan import Boxes, Planner
from batchloom.sizes import KIB, MIB
from batchloom.storage.inflating import LAYERS
from batchloom.storage.parallel import parallel_map
from batchloom.storage.store import Store

STEP_BYTES = 4 * MIB  # in memory at a time, on each thread
STREAMED_BYTES = 32 * MIB  # a smaller chunk is decoded in memory, which is faster

_LEAST_PIECE_BYTES = 32 * KIB  # each costs a lock, a write and a checksum
_PIECES = 2**14  # the aim, so that their table is quick to read
_MOST_THREADS = 8  # with a step each, which bounds the memory


class Pieces:
    """An array's plain bytes, cut into runs that are each made of whole chunks.

    A piece has one index along the axes before some axis, a few chunks along that one, and all of the later ones.

    Attributes:
        in_a_step: How many pieces are decoded together at most.
        are_large: Whether a piece takes several steps.
        fortran: Whether the first axis is innermost. A stream is copied in the order that it comes in.
    """

    def __init__(self, array: Array) -> None:
        self._array = array
        self._chunks = tuple(map(min, array.chunks, array.shape))
        self._strides = strides = strides_of(array.shape, array.stored.itemsize)
        wanted_bytes = min(STEP_BYTES, max(_LEAST_PIECE_BYTES, array.nbytes // _PIECES))
        axis = 0
        while self._chunks[axis] == 1 and strides[axis] > wanted_bytes and axis + 1 < len(strides):
            axis += 1
        chunk_count = max(1, wanted_bytes // (self._chunks[axis] * strides[axis]))
        self._axis = axis
        self._side = min(array.shape[axis], chunk_count * self._chunks[axis])
        self._in_a_line = ceil_div(array.shape[axis], self._side)  # of the pieces along that axis
        self._line_bytes = array.shape[axis] * strides[axis]

        self.most_bytes = self._side * strides[axis]
        self.in_a_step = max(1, STEP_BYTES // self.most_bytes)
        self.count = math.prod(array.shape[:axis]) * self._in_a_line
        self.fortran = isinstance(array, CompressedMember) and array.header.fortran
        self.are_large = self.most_bytes > STEP_BYTES or self.fortran

    def at(self, offsets: IntOrInts) -> IntOrInts:
        """The piece that holds each of these bytes."""
        return offsets // self._line_bytes * self._in_a_line + offsets % self._line_bytes // self.most_bytes

    def start(self, numbers: IntOrInts) -> IntOrInts:
        """The first byte of each piece, which is where the one before it stops."""
        return numbers // self._in_a_line * self._line_bytes + numbers % self._in_a_line * self.most_bytes

    def decoded(self, numbers: Ints, store: Store) -> list[memoryview]:
        """The bytes of some pieces that are not large."""
        edges = edges_of(self.start(numbers + 1) - self.start(numbers))
        out = np.empty(edges[-1], np.uint8)
        self._fill(*self._boxes(numbers), edges[:-1], out, store)
        return [out.data[start:stop] for start, stop in itertools.pairwise(edges.tolist())]

    def stream(self, store: Store) -> Iterator[bytes]:
        """The bytes of an NPZ member, which is a single piece."""
        member = self._array
        assert isinstance(member, CompressedMember)
        with member.naming_errors():
            try:
                yield from member.stream(store, STEP_BYTES)
            except ZIP_FAULTS as error:
                member.file.check()  # a changed file is the better explanation
                raise member.damage(error, range(member.shape[0])) from error
        store.count(bytes_decoded=member.nbytes)

    def decode_into(self, number: int, mapped: Callable[[], Bytes], store: Store) -> None:
        """Write a large piece into a map of the whole copy, which is asked for anew at each step.

        Codecs use their output as scratch space, and another writer's bytes may be in use there. So only finished bytes
        go into the map.
        """
        array = self._array
        is_huge = math.prod(self._chunks) * array.stored.itemsize > STREAMED_BYTES
        is_streamed = is_huge and (array.storage is None or array.storage.codec() in LAYERS)

        def write(box: Box) -> None:
            corners = ints([[side.start for side in box]])
            extents = ints([[side.stop for side in box]]) - corners
            if is_streamed:
                self._fill(corners, extents, corners @ self._strides, mapped(), store)
            else:
                values = engine.read(array, box, store, np.empty(extents[0], array.stored))
                np.ndarray(array.shape, array.stored, mapped())[box] = values

        # Where there are many pieces, the loader's threads share those out.
        threads = 1 if is_huge else ceil_div(min(_MOST_THREADS, os.cpu_count() or 1), self.count)
        steps = self._steps(number)
        for _ in map(write, steps) if threads == 1 else parallel_map(write, steps, threads):
            store.seek_points.report()

    def _boxes(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The corners and the extents of some pieces."""
        shape = ints(self._array.shape)
        corners = self.start(numbers)[:, None] // self._strides % shape
        sides = [*[1] * self._axis, self._side, *shape[self._axis + 1 :]]
        return corners, np.minimum(sides, shape - corners)

    def _steps(self, number: int) -> Iterator[Box]:
        """Boxes of whole chunks that tile a piece."""
        corner, extents = (table[0].tolist() for table in self._boxes(ints([number])))
        sides = list(self._chunks)
        for axis in reversed(range(len(sides))):
            times = max(1, STEP_BYTES // (math.prod(sides) * self._array.stored.itemsize))
            sides[axis] = min(extents[axis], sides[axis] * times)
        along_axes = [
            [slice(start, min(first + length, start + side)) for start in range(first, first + length, side)]
            for first, length, side in zip(corner, extents, sides, strict=True)
        ]
        return itertools.product(*along_axes)

    def _fill(self, corners: Ints, extents: Ints, starts: Ints, out: Bytes, store: Store) -> None:
        """Decode boxes into the bytes from `starts`, with the strides of the whole array."""
        array = self._array
        if array.storage is not None:
            boxes = Boxes(np.zeros_like(starts), corners, extents, starts, ints(self._strides))
            for plan in self._planner.plans(boxes, 0, may_map=False):
                engine.load(plan, [out], store)
            return
        for corner, shape, start in zip(corners.tolist(), extents.tolist(), starts.tolist(), strict=True):
            box = tuple(slice(first, first + length) for first, length in zip(corner, shape, strict=True))
            engine.read(array, box, store, np.ndarray(shape, array.stored, out, start, self._strides))

    @cached_property
    def _planner(self) -> Planner:
        return Planner([self._array], [range(len(self._array.shape))])
