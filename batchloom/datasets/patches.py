"""The grid of patches over volumes, in integers alone. `arrays/patching.py` fits it to a dataset's fields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.errors import check_choice, check_integer
from batchloom.ranges import Ints, ceil_div, edges_of, ints, range_of, unravelled
from batchloom.sampling import frozen
from batchloom.sampling.draws import Draws
from batchloom.sampling.runs import Runs

MOST_COLOURS = 4  # a last axis that is no longer, after longer ones, is plainly the channels of an image


@dataclass(frozen=True)
class PatchOptions:
    """A dataset's `patch`, `patch_stride` and `patch_jitter`. They are part of its identity, in this order."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    jitter: bool

    def max_jitter(self, axis: int) -> int:
        """How far training may move a patch each way along an axis."""
        return self.stride[axis] // 2 if self.jitter else 0


def checked_patch(patch: Any, stride: Any, jitter: Any, stride_name: str = "patch_stride") -> PatchOptions | None:
    """The user's options, or None if there is no `patch`. Errors call the stride `stride_name`."""
    check_choice("patch_jitter", jitter, (False, True))
    if patch is None:
        if stride is not None or jitter:
            raise ValueError(f"`{stride_name}` and `patch_jitter` describe patches. Set `patch` too.")
        return None

    shape = _checked_lengths("patch", patch, axis_count=None)
    if stride is None:
        return PatchOptions(shape, stride=shape, jitter=jitter)
    return PatchOptions(shape, _checked_lengths(stride_name, stride, axis_count=len(shape)), jitter)


def _checked_lengths(name: str, value: Any, axis_count: int | None) -> tuple[int, ...]:
    """A length for each axis. Where the number of axes is known, one number may stand for all."""
    if isinstance(value, Sequence | np.ndarray) and not isinstance(value, str):
        lengths = list(value)
    elif axis_count is not None:
        lengths = [value] * axis_count
    else:
        lengths = []

    if not lengths or axis_count not in (None, len(lengths)):
        raise ValueError(f"{name}={value!r} is not valid. Give a length for each axis of the patch, like [32, 64, 64].")
    for length in lengths:
        check_integer(name, length)
    return tuple(map(int, lengths))


class Patches:
    """The patches of some volumes, numbered by volume and then in the C order of its grid.

    The last patch along each axis ends at the volume's edge. With a length of 10, and patch and stride of 4::

        0 1 2 3 4 5 6 7 8 9
        [-----] [-----]
                    [-----]
    """

    def __init__(self, volume_shapes: Ints, options: PatchOptions) -> None:
        self.options = options
        self.shape = options.shape
        self.volume_shapes = volume_shapes  # by volume and axis
        self._stride = ints(options.stride)
        self._last_origins = np.maximum(0, volume_shapes - self.shape)  # a smaller volume is padded
        self.grid_shapes = ceil_div(self._last_origins, self._stride) + 1
        self.edges = edges_of(self.grid_shapes.prod(axis=1))  # the first patch of each volume, then the count of all

    def __len__(self) -> int:
        return int(self.edges[-1])

    def locate(self, index: Ints) -> tuple[Ints, Ints]:
        """Each patch's volume, and its origin there before any jitter."""
        volumes = range_of(self.edges, index)
        cells = unravelled(ints(index) - self.edges[volumes], self.grid_shapes[volumes])
        origins = np.minimum(cells * self._stride, self._last_origins[volumes])
        return volumes, origins

    def locate_jittered(self, index: Ints, rng: Draws) -> tuple[Ints, Ints]:
        """As `locate`, with this epoch's jitter. A moved patch stays inside its volume."""
        volumes, origins = self.locate(index)
        if not (self.options.jitter and rng.training):
            return volumes, origins
        max_jitter = self._stride // 2
        moves = rng.child("patch").integers(-max_jitter, max_jitter + 1, (len(self.shape),))
        return volumes, np.clip(origins + moves, 0, self._last_origins[volumes])

    def of_volumes(self, volumes: Runs) -> Runs:
        """All the patches of these volumes."""
        firsts = self.edges[volumes.firsts]
        return Runs(firsts, self.edges[volumes.stops] - firsts)

    def origins_along(self, axis: int) -> Ints:
        """Where patches start along one axis of the first volume."""
        cells = np.arange(self.grid_shapes[0, axis])
        return np.minimum(cells * self._stride[axis], self._last_origins[0, axis])

    def section(self, axis: int, first: int, stop: int) -> Runs:
        """The patches of the first volume whose index along one axis of the grid is from `first` up to `stop`."""
        grid = self.grid_shapes[0].tolist()
        outer = math.prod(grid[:axis])
        inner = math.prod(grid[axis + 1 :])
        starts = (np.arange(outer) * grid[axis] + first) * inner
        return Runs(starts, np.full(outer, (stop - first) * inner))


def hold_out_sections(training: Patches, evaluation: Patches, fractions: Mapping[str, float]) -> dict[str, Runs]:
    """Cut the only volume into train | val | test along one axis, so that no two of them share an element."""
    axis = frozen.section_axis(training.grid_shapes[0].tolist())
    patch_length = training.shape[axis]
    origins = evaluation.origins_along(axis)

    # Sections are taken from the far end, so `test` goes before `val`. All that lies before `free_end` is still free.
    parts = {}
    free_end = int(training.volume_shapes[0, axis])
    for split in sorted(fractions):
        stop = int(np.count_nonzero(origins + patch_length <= free_end))
        first = max(0, stop - frozen.held_count(fractions[split], len(origins)))
        parts[split] = evaluation.section(axis, first, stop)
        free_end = int(origins[first])

    training_ends = training.origins_along(axis) + patch_length + training.options.max_jitter(axis)
    parts["train"] = training.section(axis, 0, int(np.count_nonzero(training_ends <= free_end)))

    if not all(map(len, parts.values())):
        asked = " and ".join(f"{split}={fraction}" for split, fraction in fractions.items())
        shape = tuple(training.volume_shapes[0].tolist())
        raise ValueError(
            f"{asked} leaves nothing to train on: the only volume, of shape {shape}, is too small for sections that "
            "share no element. Use a smaller `patch`, smaller fractions or more volumes."
        )
    return parts
