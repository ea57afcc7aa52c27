"""Blending patches into volumes in an HDF5 file, with one patch in memory at a time.

The grid is a product of its axes, and so is a patch's weight. The sum of the weights at an element is then the
product of one sum for each axis, and each patch can be added with its final share:

    weights    1 2 2 1          shares    1 1 ⅔ ⅓
                   1 2 2 1                    ⅓ ⅔ 1 1
"""

import functools
import math
from typing import Any

import h5py
import numpy as np

from batchloom.ranges import Ints
from batchloom.results.spool import Column
from batchloom.sizes import MIB

_LOCATED_AT_A_TIME = 2**16
_CHUNK_BYTES = MIB


class _Axis:
    """The places of a volume's patches along one axis."""

    def __init__(self, origins: set[int], patch: int, length: int) -> None:
        # Highest in the middle, where a model has seen most context, and nowhere 0.
        rising = np.arange(1.0, patch + 1)
        self._weights = np.minimum(rising, rising[::-1])
        self._origins = np.array(sorted(origins))
        self._patch = patch
        self._length = length

    def span(self, origin: int) -> slice:
        return slice(origin, min(origin + self._patch, self._length))

    def shares(self, origin: int) -> np.ndarray:
        """Of the patch at `origin`, in each element of its `span`."""
        first, stop = np.searchsorted(self._origins, [origin - self._patch + 1, origin + self._patch])
        totals = np.zeros(3 * self._patch)  # from one patch before `origin`
        for start in (self._origins[first:stop] - origin + self._patch).tolist():
            totals[start : start + self._patch] += self._weights
        shares = self._weights / totals[self._patch : 2 * self._patch]
        return shares[: self._length - origin]

    def core(self, origin: int) -> slice:
        """The elements that lie nearer to the middle of this patch than to that of any other."""
        place = int(np.searchsorted(self._origins, origin))
        span = self.span(origin)
        start = span.start
        stop = span.stop
        if place > 0:
            start = max(start, (int(self._origins[place - 1]) + origin + self._patch) // 2)
        if place + 1 < len(self._origins):
            stop = min(stop, (origin + int(self._origins[place + 1]) + self._patch) // 2)
        return slice(start, stop)


class PatchGrids:
    """Where the patches of a dataset lie in each of its volumes."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.patch: tuple[int, ...] = tuple(map(int, dataset.patches.shape))
        self._origins: dict[int, list[set[int]]] = {}
        for first in range(0, len(dataset), _LOCATED_AT_A_TIME):
            volumes, origins = self.locate(np.arange(first, min(len(dataset), first + _LOCATED_AT_A_TIME)))
            for volume, origin in zip(volumes.tolist(), origins.tolist(), strict=True):
                known = self._origins.setdefault(volume, [set() for _ in self.patch])
                for of_axis, start in zip(known, origin, strict=True):
                    of_axis.add(start)

    def locate(self, samples: Ints) -> tuple[Ints, Ints]:
        return self._dataset.patches.locate(self._dataset.index_of(samples))

    def shape_of(self, volume: int) -> tuple[int, ...]:
        return tuple(self._dataset.patches.volume_shapes[volume].tolist())

    def axes_of(self, volume: int) -> list[_Axis]:
        return list(map(_Axis, self._origins[volume], self.patch, self.shape_of(volume)))

    def fits(self, column: Column) -> bool:
        """Whether these predictions have a value for each element of a patch."""
        return column.dtype != "str" and not column.varies and tuple(column.shape[-len(self.patch) :]) == self.patch


class Volumes:
    """Floats are averaged where patches overlap. A mean of classes would be no class, so for integers and booleans
    the patch with the nearest middle wins."""

    def __init__(self, group: h5py.Group, key: str, column: Column, grids: PatchGrids) -> None:
        self._group = group.create_group(key)
        self._grids = grids
        self._leading = tuple(column.shape[: -len(grids.patch)])  # such as channels
        self._blends = np.dtype(column.dtype).kind in "fc"
        # Sums in float16 would lose more than rounding once does.
        self._dtype = np.promote_types(column.dtype, np.float32) if self._blends else np.dtype(column.dtype)
        self._open: tuple[int, h5py.Dataset, list[_Axis]] | None = None

    def write(self, samples: Ints, values: np.ndarray) -> None:
        volumes, origins = self._grids.locate(samples)
        for volume, origin, patch in zip(volumes.tolist(), origins.tolist(), values, strict=True):
            target, axes = self._volume(volume)
            choose = _Axis.span if self._blends else _Axis.core
            box = list(map(choose, axes, origin))
            inside = [slice(part.start - start, part.stop - start) for part, start in zip(box, origin, strict=True)]
            piece = patch[(..., *inside)]
            if self._blends:
                shares = functools.reduce(np.multiply.outer, map(_Axis.shares, axes, origin))
                piece = target[(..., *box)] + piece * shares
            target[(..., *box)] = piece.astype(self._dtype, copy=False)

    def _volume(self, volume: int) -> tuple[h5py.Dataset, list[_Axis]]:
        """Patches come volume by volume, so only one is open, with its cache of chunks."""
        if self._open is None or self._open[0] != volume:
            shape = (*self._leading, *self._grids.shape_of(volume))
            target = self._group.require_dataset(str(volume), shape, self._dtype, chunks=self._chunks(shape))
            self._open = volume, target, self._grids.axes_of(volume)
        return self._open[1:]

    def _chunks(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        chunks = list(map(min, (*self._leading, *self._grids.patch), shape))
        while math.prod(chunks) * self._dtype.itemsize > _CHUNK_BYTES:
            longest = chunks.index(max(chunks))
            chunks[longest] = -(-chunks[longest] // 2)
        return tuple(chunks)
