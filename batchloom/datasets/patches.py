"""Cutting volumes into patches on a grid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.errors import check_choice, check_integer
from batchloom.ranges import Ints, edges_of, ints, range_of
from batchloom.sampling import frozen
from batchloom.sampling.draws import Draws
from batchloom.sampling.runs import Runs

MAX_VOLUMES = 2**26  # each takes a few numbers in memory


@dataclass(frozen=True)
class PatchOptions:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    jitter: bool


def checked_patch(patch: Any, stride: Any, jitter: Any, stride_name: str = "patch_stride") -> PatchOptions | None:
    check_choice("patch_jitter", jitter, (False, True))
    if patch is None:
        if stride is not None or jitter:
            raise ValueError(f"`{stride_name}` and `patch_jitter` describe patches. Set `patch` too.")
        return None
    shape = _lengths("patch", patch, None)
    return PatchOptions(shape, shape if stride is None else _lengths(stride_name, stride, len(shape)), jitter)


def _lengths(name: str, given: Any, count: int | None) -> tuple[int, ...]:
    lengths = list(given) if isinstance(given, Sequence | np.ndarray) and not isinstance(given, str) else None
    if lengths is None and count is not None:
        lengths = [given] * count
    if not lengths or count not in (None, len(lengths)):
        raise ValueError(f"{name}={given!r} is not valid. Give a length for each axis of the patch, like [32, 64, 64].")
    for length in lengths:
        check_integer(name, length)
    return tuple(map(int, lengths))


class Patches:
    """Patches are numbered by volume, then in the grid's C order. The last on each axis ends at the volume's edge."""

    def __init__(self, volume_shapes: Ints, options: PatchOptions) -> None:
        self.options = options
        self.shape = options.shape
        self.volume_shapes = volume_shapes
        self._stride = ints(options.stride)
        self._last_origins = volume_shapes - self.shape
        self.grid_shapes = -(-self._last_origins // self._stride) + 1
        self.edges = edges_of(self.grid_shapes.prod(1))

    def __len__(self) -> int:
        return int(self.edges[-1])

    def locate(self, index: Ints) -> tuple[Ints, Ints]:
        """Each patch's volume, and its origin there before any jitter."""
        volumes = range_of(self.edges, index)
        numbers = ints(index) - self.edges[volumes]
        cells = np.empty((len(volumes), len(self.shape)), np.int64)
        for axis in reversed(range(len(self.shape))):
            numbers, cells[:, axis] = np.divmod(numbers, self.grid_shapes[volumes, axis])
        return volumes, np.minimum(cells * self._stride, self._last_origins[volumes])

    def place(self, index: Ints, rng: Draws) -> tuple[Ints, Ints]:
        """As `locate`, with this epoch's jitter."""
        volumes, origins = self.locate(index)
        if not (self.options.jitter and rng.training):
            return volumes, origins
        most = self._stride // 2
        moves = rng.child("patch").integers(-most, most + 1, (len(self.shape),))
        return volumes, np.clip(origins + moves, 0, self._last_origins[volumes])

    def of_volumes(self, volumes: Runs) -> Runs:
        firsts = self.edges[volumes.firsts]
        return Runs(firsts, self.edges[volumes.stops] - firsts)

    def origins_along(self, axis: int) -> Ints:
        """Of the only volume."""
        return np.minimum(np.arange(self.grid_shapes[0, axis]) * self._stride[axis], self._last_origins[0, axis])

    def slab(self, axis: int, first: int, stop: int) -> Runs:
        """The patches of the only volume whose place on one axis of the grid is from `first` to `stop`."""
        grid = self.grid_shapes[0].tolist()
        inner = math.prod(grid[axis + 1 :])
        starts = np.arange(math.prod(grid[:axis])) * grid[axis] * inner
        return Runs(starts + first * inner, np.full(len(starts), (stop - first) * inner))


def hold_out_slabs(training: Patches, evaluation: Patches, fractions: Mapping[str, float]) -> dict[str, Runs]:
    """Cut the only volume into train | val | test along one axis, so that no two of them share an element."""
    axis = frozen.slab_axis(training.grid_shapes[0].tolist())
    length = training.shape[axis]
    origins = evaluation.origins_along(axis)
    end = int(training.volume_shapes[0, axis])
    parts = {}
    for split in sorted(fractions):
        stop = int((origins + length <= end).sum())
        first = max(0, stop - frozen.held_count(fractions[split], len(origins)))
        parts[split] = evaluation.slab(axis, first, stop)
        end = int(origins[first])
    moved = training.options.stride[axis] // 2 if training.options.jitter else 0
    parts["train"] = training.slab(axis, 0, int((training.origins_along(axis) + length + moved <= end).sum()))
    if not all(map(len, parts.values())):
        asked = " and ".join(f"{split}={share}" for split, share in fractions.items())
        shape = tuple(training.volume_shapes[0].tolist())
        raise ValueError(
            f"{asked} leaves nothing to train on: the only volume, of shape {shape}, is too small for slabs that "
            "share no element. Use a smaller `patch`, smaller fractions or more volumes."
        )
    return parts
