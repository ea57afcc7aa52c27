"""Working out which axis of a field has the channels by the time that it reaches a `Normalize`."""

import warnings
from typing import Any

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.arrays.gaps import Gaps
from batchloom.datasets.base import Dataset
from batchloom.loading.adapters import without_subsets
from batchloom.transforms import DecodeImage, Normalize, Permute, Reshape
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.values import ChannelLayout


def gaps_of(dataset: Any, key: Key) -> Gaps:
    """What the dataset knows of a field's axes, padding and fill values. Only an `ArrayDataset` knows anything."""
    whole = without_subsets(dataset)
    if isinstance(whole, ArrayDataset) and isinstance(key, str):
        return whole._gaps(key)
    return Gaps()


def axis_after(transform: Any, key: Key, axis: int | None) -> int | None:
    """Where an axis of a field's samples is after a transform."""
    if axis is None or not isinstance(transform, Permute):
        return axis
    if key not in transform.fields or axis >= len(transform.dims):
        return axis
    source_axes = [dim % len(transform.dims) for dim in transform.dims]
    return source_axes.index(axis)


def set_channels(dataset: Any, transforms: list[Any]) -> None:
    """Tell each `Normalize` where its fields have their channels. This changes it, so give a loader's own copies."""
    for index, transform in enumerate(transforms):
        if isinstance(transform, Normalize):
            channels = {key: _channels_of(dataset, key, transforms[:index]) for key in transform.fields}
            transform._note_channels(channels)


def _channels_of(dataset: Any, key: Key, earlier_transforms: list[Any]) -> ChannelLayout:
    """The channels are the arrays of a stack, if the field is one, or else the first axis that is not of time steps."""
    gaps = gaps_of(dataset, key)
    stack_axis = gaps.stack_axis
    step_axis = 0 if gaps.steps_first else None
    for transform in earlier_transforms:
        if isinstance(transform, Reshape) and key in transform.fields:
            return ChannelLayout()
        if isinstance(transform, DecodeImage) and key in transform.fields and stack_axis is not None:
            camera_axis = 1 if gaps.steps_first else 0
            return ChannelLayout(axis=camera_axis + 1)  # the colours
        stack_axis = axis_after(transform, key, stack_axis)
        step_axis = axis_after(transform, key, step_axis)

    if stack_axis is not None:
        return ChannelLayout(axis=stack_axis, stacked=True)
    return ChannelLayout(axis=1 if step_axis == 0 else 0)


def warn_of_steps_as_channels(dataset: Dataset, normalize: Normalize, earlier_transforms: list[Any]) -> None:
    """Warn if `normalize` would take the first axis of a `window`, which has its time steps, for the channels."""
    if normalize.axis is not None:
        return
    rearranged_keys: set[Key] = set()
    for transform in earlier_transforms:
        if not isinstance(transform, Transform):  # a user's function may have done anything to the axes
            return
        if isinstance(transform, Permute | Reshape):
            rearranged_keys.update(transform.fields)

    for key in normalize.fields:
        if key not in rearranged_keys and gaps_of(dataset, key).window_first:
            warnings.warn(
                f"{normalize} has no `axis`, and with `window` the first axis of {key!r} is its steps, not its "
                "channels. Set axis=1 to measure the channels of each step, or axis=-1 if they come last.",
                stacklevel=2,
            )
            return
