"""Blending patches into volumes in an HDF5 file, with one patch in memory at a time.

Where patches overlap, the result is their weighted mean. The grid of patches is a product of its axes, and a patch's
weight is a product of one weight for each axis. So the total weight at an element is also a product, of one total for
each axis. Each patch can therefore be added with its final share, and no volume of weights is kept:

    weights    1 2 2 1          shares    1 1 ⅔ ⅓
                   1 2 2 1                    ⅓ ⅔ 1 1
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from batchloom.ranges import Ints
from batchloom.results.sources import source_attributes
from batchloom.results.spool import OutputSpec
from batchloom.sizes import MIB
from batchloom.transforms import Permute
from batchloom.transforms.statistics.channels import axis_after, gaps_of

_PATCHES_PER_LOOKUP = 2**16  # bounds the memory that listing the patches of a dataset takes
_MAX_CHUNK_BYTES = MIB  # of an HDF5 chunk in the output, so that the writer's chunk cache holds several


class _BlendAxis:
    """Where a volume's patches start along one axis, and how much each counts at each element of that axis."""

    def __init__(self, origins: set[int], patch_length: int, volume_length: int) -> None:
        self._origins = np.array(sorted(origins))
        self._patch_length = patch_length
        self._volume_length = volume_length

        # Highest in the middle, where a model has seen most context, and nowhere 0.
        rising = np.arange(1.0, patch_length + 1)
        self._weights = np.minimum(rising, rising[::-1])

    def span(self, origin: int) -> slice:
        """The elements of the volume that the patch at `origin` covers."""
        return slice(origin, min(origin + self._patch_length, self._volume_length))

    def shares(self, origin: int) -> np.ndarray:
        """The share that the patch at `origin` has in each element of its `span`."""
        length = self._patch_length
        first, stop = np.searchsorted(self._origins, [origin - length + 1, origin + length])
        overlapping_origins = self._origins[first:stop]

        # The patches that overlap this one lie in a window of three lengths, with this one in the middle.
        window_start = origin - length
        total_weights = np.zeros(3 * length)
        for start in (overlapping_origins - window_start).tolist():
            total_weights[start : start + length] += self._weights

        shares = self._weights / total_weights[length : 2 * length]
        return shares[: self._volume_length - origin]

    def core(self, origin: int) -> slice:
        """The elements that lie nearer to the middle of the patch at `origin` than to that of any other."""
        index = int(np.searchsorted(self._origins, origin))
        span = self.span(origin)

        start = span.start
        if index > 0:
            start = max(start, self._midpoint_after(index - 1))

        stop = span.stop
        if index + 1 < len(self._origins):
            stop = min(stop, self._midpoint_after(index))
        return slice(start, stop)

    def _midpoint_after(self, index: int) -> int:
        """The element halfway between the middle of this patch and that of the next."""
        origin, next_origin = self._origins[index : index + 2].tolist()
        return (origin + next_origin + self._patch_length) // 2


class PatchGrids:
    """Where the patches of a dataset lie in each of its volumes."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.patch_shape: tuple[int, ...] = tuple(map(int, dataset.patches.shape))

        # For each volume and each of its axes, the distinct elements at which patches start.
        self._origins: dict[int, list[set[int]]] = {}
        for start in range(0, len(dataset), _PATCHES_PER_LOOKUP):
            stop = min(start + _PATCHES_PER_LOOKUP, len(dataset))
            self._add_origins(np.arange(start, stop))

    def _add_origins(self, samples: Ints) -> None:
        volumes, origins = self.locate(samples)
        for volume, origin in zip(volumes.tolist(), origins.tolist(), strict=True):
            if volume not in self._origins:
                self._origins[volume] = [set() for _ in self.patch_shape]
            for axis_origins, coordinate in zip(self._origins[volume], origin, strict=True):
                axis_origins.add(coordinate)

    def locate(self, samples: Ints) -> tuple[Ints, Ints]:
        """The number of each sample's volume, and the origin of its patch in that volume."""
        return self._dataset.patches.locate(self._dataset.index_of(samples))

    def source_of(self, sample: int) -> dict[str, Any]:
        return source_attributes(self._dataset, sample)

    def shape_of(self, volume: int) -> tuple[int, ...]:
        return tuple(self._dataset.patches.volume_shapes[volume].tolist())

    def axes_of(self, volume: int) -> list[_BlendAxis]:
        axes = zip(self._origins[volume], self.patch_shape, self.shape_of(volume), strict=True)
        return [_BlendAxis(origins, patch_length, volume_length) for origins, patch_length, volume_length in axes]


def has_patch_shape(spec: OutputSpec, patch_shape: tuple[int, ...]) -> bool:
    """Whether these predictions have a number for each element of a patch, so that they can be blended."""
    return not (spec.is_text or spec.shape_varies) and tuple(spec.shape[-len(patch_shape) :]) == patch_shape


def check_blendable(dataset: Any, transforms: list[Any]) -> None:
    """Refuse patches that leave gaps in their volumes, or whose predictions may lie the wrong way round."""
    options = dataset.patches.options
    has_gaps = (np.greater(options.stride, options.shape) & (dataset.patches.grid_shapes > 1)).any()
    if has_gaps:
        raise ValueError(
            f"Patches of {list(options.shape)} at a stride of {list(options.stride)} leave elements without a "
            "prediction. Set `eval_patch_stride`, or the dataset's `patch_stride`, to at most `patch`."
        )

    permuted_keys = {key for step in transforms if isinstance(step, Permute) for key in step.fields}
    for key in permuted_keys:
        axes: list[Any] = list(gaps_of(dataset, key).cut_axes)
        for step in transforms:
            axes = [axis_after(step, key, axis) for axis in axes]
        order = np.argsort(axes).tolist()
        # Where the shape changes with the order, the predictions show which they have.
        if order != sorted(order) and tuple(options.shape[axis] for axis in order) == options.shape:
            raise ValueError(
                f"Permute reorders the axes that patches cut in {key!r}, so it is not known which way round their "
                "predictions are. Leave it out of `eval_transform`, and permute there and back in predict_step."
            )


@dataclass(frozen=True)
class _OutputVolume:
    """One volume of the output that is being written."""

    number: int
    values: h5py.Dataset
    axes: list[_BlendAxis]


class VolumeWriter:
    """Writes one key of the predictions as a group, with a dataset for each volume.

    Floats are averaged where patches overlap. A mean of classes would be no class, so for integers and booleans each
    element comes from the patch whose middle is nearest.
    """

    def __init__(self, group: h5py.Group, key: str, spec: OutputSpec, grids: PatchGrids) -> None:
        self._group = group.create_group(key)
        self._grids = grids
        self._leading_shape = tuple(spec.shape[: -len(grids.patch_shape)])  # such as channels
        self._current_volume: _OutputVolume | None = None

        self._dtype = np.dtype(spec.dtype)
        self._averages = self._dtype.kind in "fc"
        if self._averages:
            # Summing in float16 would round after every patch.
            self._dtype = np.promote_types(self._dtype, np.float32)

    def write(self, samples: Ints, values: np.ndarray) -> None:
        """Add one batch of patches to their volumes."""
        numbers, origins = self._grids.locate(samples)
        for sample, number, origin, patch in zip(samples, numbers.tolist(), origins.tolist(), values, strict=True):
            volume = self._open_volume(number, sample)
            if self._averages:
                self._add_share(volume, origin, patch)
            else:
                self._copy_core(volume, origin, patch)

    def _add_share(self, volume: _OutputVolume, origin: list[int], patch: np.ndarray) -> None:
        box = [axis.span(start) for axis, start in zip(volume.axes, origin, strict=True)]
        shares_by_axis = [axis.shares(start) for axis, start in zip(volume.axes, origin, strict=True)]
        shares = functools.reduce(np.multiply.outer, shares_by_axis)

        total = volume.values[..., *box] + _part_in_box(patch, origin, box) * shares
        volume.values[..., *box] = total.astype(self._dtype, copy=False)

    def _copy_core(self, volume: _OutputVolume, origin: list[int], patch: np.ndarray) -> None:
        box = [axis.core(start) for axis, start in zip(volume.axes, origin, strict=True)]
        volume.values[..., *box] = _part_in_box(patch, origin, box)

    def _open_volume(self, number: int, sample: int) -> _OutputVolume:
        """Patches come volume by volume, so only one is kept open, with its cache of chunks."""
        if self._current_volume is None or self._current_volume.number != number:
            shape = (*self._leading_shape, *self._grids.shape_of(number))
            values = self._group.require_dataset(str(number), shape, self._dtype, chunks=self._chunk_shape(shape))
            if not values.attrs:
                values.attrs.update(self._grids.source_of(sample))
            self._current_volume = _OutputVolume(number, values, self._grids.axes_of(number))
        return self._current_volume

    def _chunk_shape(self, volume_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one patch's predictions, with its longest axis halved until a chunk is small enough."""
        prediction_shape = (*self._leading_shape, *self._grids.patch_shape)
        chunk_shape = [min(lengths) for lengths in zip(prediction_shape, volume_shape, strict=True)]
        while math.prod(chunk_shape) * self._dtype.itemsize > _MAX_CHUNK_BYTES:
            longest_axis = chunk_shape.index(max(chunk_shape))
            chunk_shape[longest_axis] = math.ceil(chunk_shape[longest_axis] / 2)
        return tuple(chunk_shape)


def _part_in_box(patch: np.ndarray, origin: list[int], box: list[slice]) -> np.ndarray:
    """The part of the patch at `origin` that lies in `box`. Both are in the volume's coordinates."""
    box_in_patch = [slice(side.start - start, side.stop - start) for side, start in zip(box, origin, strict=True)]
    index: tuple[Any, ...] = (..., *box_in_patch)
    return patch[index]
