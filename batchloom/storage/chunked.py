"""Chunked HDF5 arrays, read with pread and decoded outside h5py's lock."""

import math
import time
from itertools import pairwise

import numpy as np

from batchloom.ranges import Ints, grouped
from batchloom.sizes import KIB, MIB
from batchloom.storage.array import Array, Box
from batchloom.storage.chunk_index import ChunkIndex, NotIndexable
from batchloom.storage.files import Bytes, File, OpenFiles, Unreadable
from batchloom.storage.filters import Buffer, Pipeline

_PIECE_BYTES = 1 * MIB  # decoded at a time, so that the steps after the codec find it in the CPU's cache
_TINY_CHUNK_BYTES = 4 * KIB
_GAP_BYTES = 16 * KIB  # reading through a gap this long costs no more than another call


class ChunkedArray(Array):
    def __init__(
        self,
        file: File,
        name: str,
        shape: tuple[int, ...],
        stored: np.dtype,
        chunks: tuple[int, ...],
        index: ChunkIndex,
        pipeline: Pipeline,
        fill: object,
    ) -> None:
        super().__init__(file, name, shape, stored, chunks)
        self.tile, self.tile_bytes = self.chunks, math.prod(self.chunks) * self.stored.itemsize
        self.index, self.pipeline, self.fill = index, pipeline, fill
        self.encoded = bool(pipeline.filters)
        self.method = f"threads: {', '.join(step.name for step in pipeline.filters) or 'uncompressed'} chunks"
        if self.encoded:
            self._refuse_raw_edges()
        elif ((index.sizes != 0) & (index.sizes != self.tile_bytes)).any():
            raise Unreadable("its uncompressed chunks have the wrong size: the file is damaged")
        elif self.tile[1:] == self.shape[1:] and index.sizes.all():
            self.chunks = (1, *self.tile[1:])  # a row is a run of bytes inside its chunk

    def _refuse_raw_edges(self) -> None:
        """A writer may leave edge chunks unfiltered, and neither their mask nor h5py says so."""
        for axis in range(self.index.sizes.ndim):
            if self.shape[axis] % self.tile[axis] and (self.index.sizes.take(-1, axis) == self.tile_bytes).any():
                raise NotIndexable("its edge chunks may be stored without their filters")

    def _read(self, box: Box, files: OpenFiles, out: np.ndarray) -> None:
        first = [side.start // tile for side, tile in zip(box, self.tile, strict=True)]
        counts = [-(-side.stop // tile) - at for side, tile, at in zip(box, self.tile, first, strict=True)]
        if self.chunks != self.tile and counts[0] == 1:
            return self._read_rows_of_chunk(first[0], box, files, out)
        total = math.prod(counts) * self.tile_bytes
        axis = next((axis for axis, count in enumerate(counts) if count > 1), None)
        if total <= _PIECE_BYTES or axis is None:
            return self._read_piece(first, counts, box, files, out)
        tile, side = self.tile[axis], box[axis]
        step = max(1, _PIECE_BYTES * counts[axis] // total) * tile
        for start, stop in pairwise([side.start, *range(first[axis] * tile + step, side.stop, step), side.stop]):
            part = (slice(None),) * axis + (slice(start - side.start, stop - side.start),)
            self._read((*box[:axis], slice(start, stop), *box[axis + 1 :]), files, out[part])

    def _read_rows_of_chunk(self, chunk: int, box: Box, files: OpenFiles, out: np.ndarray) -> None:
        row_bytes = self.tile_bytes // self.tile[0]
        offset = int(self.index.offsets.flat[chunk]) + box[0].start % self.tile[0] * row_bytes
        rows = files.read(self.file, offset, len(out) * row_bytes).view(self.stored)
        out[...] = rows.reshape(-1, *self.shape[1:])[(slice(None), *box[1:])]

    def _read_piece(self, first: list[int], counts: list[int], box: Box, files: OpenFiles, out: np.ndarray) -> None:
        cells = tuple(slice(at, at + count) for at, count in zip(first, counts, strict=True))
        covered = tuple(count * tile for count, tile in zip(counts, self.tile, strict=True))
        stacked = math.prod(counts[1:]) == 1  # then chunks laid end to end are the array's own order
        in_place = stacked and out.shape == covered and out.dtype == self.stored and out.flags.c_contiguous
        tiles = out if in_place else np.empty(covered, self.stored)
        self._decode(cells[: self.index.sizes.ndim], files, tiles.reshape(-1).view(np.uint8))
        if in_place:
            return
        if not stacked:
            tiles = _untile(tiles, counts, self.tile)
        # Edge chunks are stored at full size, so trim them too.
        origin = [at * tile for at, tile in zip(first, self.tile, strict=True)]
        out[...] = tiles[tuple(slice(s.start - at, s.stop - at) for s, at in zip(box, origin, strict=True))]

    def _decode(self, cells: Box, files: OpenFiles, out: Bytes) -> None:
        offsets, sizes = self.index.offsets[cells].ravel(), self.index.sizes[cells].ravel()
        out = out.reshape(len(sizes), self.tile_bytes)
        if self.index.skipped is None and sizes.all():
            return self._decode_alike(offsets, sizes, 0, files, out)
        skipped = 0 if self.index.skipped is None else self.index.skipped[cells].ravel().astype(np.int64)
        kinds = np.where(sizes == 0, -1, skipped)
        for alike in grouped(kinds):
            part = np.empty((len(alike), self.tile_bytes), np.uint8)
            if kinds[alike[0]] < 0:
                part.view(self.stored)[...] = self.fill
            else:
                self._decode_alike(offsets[alike], sizes[alike], int(kinds[alike[0]]), files, part)
            out[alike] = part

    def _decode_alike(self, offsets: Ints, sizes: Ints, skipped: int, files: OpenFiles, out: Bytes) -> None:
        chunks = self._fetch(offsets, sizes, files)
        started = time.perf_counter()
        try:
            self.pipeline.decode(chunks, skipped, out)
        except Unreadable as error:
            corner = np.argwhere(self.index.offsets == offsets[0])[0] * self.tile[: self.index.sizes.ndim]
            raise Unreadable(
                f"a chunk at or after row {corner[0]} is damaged ({error}). Restore the file from a good copy"
            ) from error
        files.count(bytes_decoded=out.size, decode_seconds=time.perf_counter() - started)

    def _fetch(self, offsets: Ints, sizes: Ints, files: OpenFiles) -> list[Buffer]:
        """The stored bytes of each chunk, with one read for each run of neighbours in the file."""
        if len(offsets) == 1:
            return [files.read(self.file, int(offsets[0]), int(sizes[0])).data]
        ends = offsets + sizes
        gaps = offsets[1:] - ends[:-1]
        breaks = np.flatnonzero((gaps < 0) | (gaps > np.minimum(_GAP_BYTES, 8 * sizes[1:]))) + 1
        chunks: list[Buffer] = []
        for first, last in pairwise([0, *breaks.tolist(), len(offsets)]):
            base = int(offsets[first])
            data: Buffer = files.read(self.file, base, int(ends[last - 1]) - base).data
            if self.tile_bytes < _TINY_CHUNK_BYTES:  # a copy is cheaper than a view that the collector tracks
                data = bytes(data)
            spans = map(slice, (offsets[first:last] - base).tolist(), (ends[first:last] - base).tolist())
            chunks.extend(map(data.__getitem__, spans))
        return chunks


def _untile(tiles: np.ndarray, counts: list[int], tile: tuple[int, ...]) -> np.ndarray:
    """Put chunks that lie end to end in their places in the grid."""
    last = max(axis for axis, count in enumerate(counts) if count > 1)
    # From the last tiled axis on, a chunk's bytes stay together: move them as one element.
    run = math.prod(tile[last:]) * tiles.itemsize
    element = np.dtype(f"u{run}" if run in (1, 2, 4, 8) else f"V{run}")
    runs = tiles.reshape(-1).view(np.uint8).view(element).reshape(*counts[: last + 1], *tile[:last])
    order = [at for axis in range(last) for at in (axis, last + 1 + axis)] + [last]
    placed = np.ascontiguousarray(runs.transpose(order))
    return placed.reshape(-1).view(np.uint8).view(tiles.dtype).reshape(tiles.shape)
