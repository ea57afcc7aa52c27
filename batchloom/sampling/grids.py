"""Blocks of samples that lie on grids, as patches do. Neighbours in space are far apart in C order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchloom.ranges import Ints, c_strides, ceil_div, edges_of, ints, range_of, spread
from batchloom.sampling import frozen
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs


class BlockNumbering(NamedTuple):
    """The samples numbered anew, so that those of block i have the places from `edges[i]` to `edges[i + 1]`."""

    edges: Ints
    samples_at: Callable[[Ints], Ints]
    block_bytes: int
    data_bytes: int


@dataclass(frozen=True, eq=False)
class SampleGrids:
    """Grid i has the samples from `edges[i]`, in the C order of `shapes[i]`. Its first axis counts volumes."""

    edges: Ints
    shapes: Ints
    axes: tuple[frozen.GridAxis, ...]
    most_bytes: int  # of all volumes, decoded
    element_bytes: int  # of all that the patches cut, at one place in a volume

    def regroup(self, samples: Runs, limit: int, block_size: int | None) -> BlockNumbering:
        """Cut the grids into boxes of neighbouring samples, which are the blocks."""
        pieces = samples.split_at(self.edges)
        shapes = self._shapes_of(pieces)
        # Many volumes have one shape, and the search for a block's sides is done once for each shape.
        unique_shapes, shape_numbers = np.unique(shapes, axis=0, return_inverse=True)
        shape_numbers = shape_numbers.reshape(-1)

        shape_bytes = ints([self._bytes_of(shape) for shape in unique_shapes.tolist()])
        data_bytes = min(self.most_bytes, int(shape_bytes[shape_numbers].sum()))
        most_elements = frozen.grid_block_bytes(limit, data_bytes) // self.element_bytes
        sides = [frozen.grid_block(shape, self.axes, most_elements, block_size) for shape in unique_shapes.tolist()]
        block_bytes = max(map(self._bytes_of, sides))

        edges, samples_at = _tiled(pieces.edges[:-1], shapes, ints(sides)[shape_numbers])
        return BlockNumbering(edges, samples_at, block_bytes, data_bytes)

    def _bytes_of(self, shape: list[int]) -> int:
        return self.element_bytes * math.prod(map(frozen.decoded_length, self.axes, shape))

    def _shapes_of(self, pieces: Runs) -> Ints:
        """Each run of samples as a grid of its own: whole volumes, a slab of one, or at worst a line."""
        grid = range_of(self.edges, pieces.firsts)
        offsets = pieces.firsts - self.edges[grid]
        whole = self.shapes[grid]
        shapes = np.ones_like(whole)
        shapes[:, -1] = pieces.counts
        for axis in reversed(range(whole.shape[1] - 1)):
            inner = whole[:, axis + 1 :].prod(1)
            slab = (offsets % inner == 0) & (pieces.counts % inner == 0)
            shapes[slab, axis] = (pieces.counts // inner)[slab]
            shapes[slab, axis + 1 :] = whole[slab, axis + 1 :]
        return shapes


@dataclass(frozen=True, eq=False, kw_only=True)
class GridLayout(Layout):
    """The layout of samples that are points on `grids`, not rows."""

    grids: SampleGrids


def _tiled(firsts: Ints, shapes: Ints, sides: Ints) -> tuple[Ints, Callable[[Ints], Ints]]:
    """Cut grids into boxes with these sides. Gives the boxes' edges among the places, and the sample at each place."""
    counts = ceil_div(shapes, sides)
    totals = counts.prod(1)
    grid = np.arange(len(shapes)).repeat(totals)
    numbers_in_grid = spread(np.zeros_like(totals), totals)
    corners = _unravelled(numbers_in_grid, counts[grid]) * sides[grid]
    extents = np.minimum(sides[grid], shapes[grid] - corners)
    edges = edges_of(extents.prod(1))
    strides = c_strides(shapes)

    def samples_at(places: Ints) -> Ints:
        block = range_of(edges, places)
        cells = corners[block] + _unravelled(places - edges[block], extents[block])
        return firsts[grid[block]] + (cells * strides[grid[block]]).sum(1)

    return edges, samples_at


def _unravelled(numbers: Ints, shapes: Ints) -> Ints:
    """`np.unravel_index`, with a shape for each number."""
    cells = np.empty_like(shapes)
    for axis in reversed(range(shapes.shape[1])):
        numbers, cells[:, axis] = np.divmod(numbers, shapes[:, axis])
    return cells
