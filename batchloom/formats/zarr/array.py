"""`ZarrArray`: how an array of a store is read."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.chunks import ChunkCount, ChunkStorage, DamagedChunk, strides_of
from batchloom.formats.dtypes import assign_by_name
from batchloom.formats.zarr import codecs
from batchloom.formats.zarr.chunks import ZarrChunks, bytes_at
from batchloom.formats.zarr.keys import Keys
from batchloom.formats.zarr.metadata import ChunkLayout
from batchloom.kernel.tables import Bytes
from batchloom.ranges import ints
from batchloom.sampling.frozen import plain_chunks
from batchloom.storage.files import File, Unreadable
from batchloom.storage.store import Store


class ZarrArray(Array):
    """The array at `path` in a store. The kernel decodes its chunks, unless they hold objects or have rare codecs."""

    def __init__(self, keys: Keys, path: str, name: str, layout: ChunkLayout, metadata: File) -> None:
        super().__init__(keys.file, name, layout.shape, layout.stored, layout.chunk)
        self.address = path
        self.chunk_shape = layout.chunk
        self.shard_shape = None if layout.sharding is None else layout.sharding.shape
        self.compression = "+".join(codec.name for codec in layout.codecs)
        self._layout = layout
        self._identity = keys.identity(path)

        steps = codecs.kernel_steps(layout.codecs, layout.stored) if layout.shape else None
        self._chunks = ZarrChunks(keys, path, layout, metadata, steps)
        if steps is None:
            codecs.check_installed(layout.codecs)
            self.method = f"numcodecs: {self.compression or 'uncompressed'} chunks"
            return

        self.method = f"threads: {self.compression or 'uncompressed'} chunks"
        strides = strides_of(self._stored_shape, self.stored.itemsize)
        self.storage = ChunkStorage(
            tile=layout.chunk,
            strides=tuple(stride for _, stride in sorted(zip(layout.order, strides, strict=True))),
            origin=(0,) * len(layout.shape),
            record_bytes=self.stored.itemsize,
            size=layout.chunk_bytes,  # any but 0, until a chunk is found
            index=self._chunks,
            filters=steps,
            decoded_bytes=layout.chunk_bytes if steps else 0,
            fill=layout.fill.tobytes(),
        )
        if not steps and not self._chunks.are_read_whole and layout.order == tuple(sorted(layout.order)):
            self.encoded = False
            self.chunks = plain_chunks(layout.chunk, layout.shape, all_written=True)

    @property
    def identity(self) -> Hashable:
        return self._identity

    @property
    def sources(self) -> list[File]:
        """The files of its metadata and of all chunks, by which a decoded copy tells that it is outdated."""
        files = list(self._chunks.all_files())
        if any(file.remote and not file.version for file in files):
            raise Unreadable("the store gives no versions, so a decoded copy might be outdated. Unset `cache_decoded`")
        return files

    def count_chunks(self, store: Store, most: int | None = None) -> ChunkCount:
        with self.naming_errors():
            try:
                return self._chunks.count(store, most)
            except DamagedChunk as damage:
                raise self._damage_of(damage.number, damage.cause) from None

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        chunk = self._layout.chunk
        along_axes = [range(side.start // n, (side.stop - 1) // n + 1) for side, n in zip(box, chunk, strict=True)]
        grid = self._chunks.grid
        cells = {int(np.ravel_multi_index(cell, grid)) if cell else 0: cell for cell in itertools.product(*along_axes)}
        numbers = ints(list(cells))
        try:
            for found in self._chunks.find(numbers, store):
                for number, source, offset, size in np.column_stack([numbers[found.chosen], *found[2:]]).tolist():
                    values = np.broadcast_to(self._layout.fill, chunk)
                    if size:
                        values = self._decoded(number, bytes_at(found.sources[source], offset, size, store))
                        store.count(bytes_decoded=values.nbytes)
                    _copy_overlap(out, box, values, [index * n for index, n in zip(cells[number], chunk, strict=True)])
        except DamagedChunk as damage:
            raise self._damage_of(damage.number, damage.cause) from None
        if self.compression.startswith("json2") and not all(isinstance(value, str) for value in out.flat):
            raise Unreadable("it holds JSON values that are no text. Store numbers or strings")

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return tuple(self._layout.chunk[axis] for axis in self._layout.order)

    def _decoded(self, number: int, data: Bytes) -> np.ndarray:
        layout = self._layout
        try:
            values = codecs.decoded(data, layout.codecs, layout.stored, math.prod(layout.chunk))
        except ImportError:
            raise
        except Exception as error:  # each codec has errors of its own
            raise DamagedChunk(number, f"{error!s:.200}") from error
        return values.reshape(self._stored_shape).transpose(np.argsort(layout.order))

    def _damage_of(self, number: int, cause: object) -> Exception:
        rows = range(1)
        if self.shape:
            start = number // math.prod(self._chunks.grid[1:]) * self.chunk_shape[0]
            rows = range(start, min(self.shape[0], start + self.chunk_shape[0]))
        return self.damage(f"{self._chunks.name(number)}: {cause}", rows)


def _copy_overlap(out: np.ndarray, box: Box, values: np.ndarray, corner: list[int]) -> None:
    """`out` has the elements in `box`, and `values` those from `corner` on."""
    in_out: list[Any] = []
    in_values: list[Any] = []
    for side, first, length in zip(box, corner, values.shape, strict=True):
        start, stop = max(side.start, first), min(side.stop, first + length)
        in_out.append(slice(start - side.start, stop - side.start))
        in_values.append(slice(start - first, stop - first))
    assign_by_name(out[(*in_out, ...)], values[(*in_values, ...)])
