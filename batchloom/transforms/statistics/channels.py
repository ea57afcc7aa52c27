"""Working out which axis of a field has the channels by the time that it reaches a `Normalize`."""

from typing import Any

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.arrays.sample_field import Gaps
from batchloom.datasets.provenance import files_of
from batchloom.datasets.wrappers import without_subsets
from batchloom.storage.urls import Url, is_url
from batchloom.transforms import DecodeImage, Normalize, Permute, RandomFlip, Reshape
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.statistics.given import Origin
from batchloom.transforms.values import Centring, ChannelLayout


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
    return source_axes.index(axis % len(source_axes))


def set_channels(dataset: Any, transforms: list[Any]) -> None:
    """Tell each `Normalize` and `SubtractMean` how its fields lie. This changes it, so give a loader's own copies."""
    for index, transform in enumerate(transforms):
        if isinstance(transform, Centring):
            earlier = transforms[:index]
            layouts = {}
            for key in transform.fields:
                layout = _channels_of(dataset, key, earlier, transform._old_defaults)
                is_for_sample = transform.describes == "sample" or (transform._old_defaults and not transform.describes)
                origin = None if is_for_sample else _origin_of(gaps_of(dataset, key), key, earlier)
                layouts[key] = layout._replace(origin=origin, moved_axes=_moved_axes(key, earlier))
            transform._note_channels(layouts)
            if any(isinstance(value, str) and is_url(value) for value in vars(transform).values()):
                paths = (file.path for file in files_of(dataset))
                transform._data_urls.update((path.origin, path) for path in paths if isinstance(path, Url))


def _origin_of(gaps: Gaps, key: Key, earlier_transforms: list[Any]) -> Origin | None:
    """None if the dataset does not know it, or if the stored values are image files."""
    spec = gaps.spec
    own = [step for step in earlier_transforms if not isinstance(step, Transform) or key in step.fields]
    if spec is None or any(isinstance(step, DecodeImage) for step in own):
        return None
    permutes = tuple(step.dims for step in own if isinstance(step, Permute))
    keeps_axes = all(isinstance(step, Transform) and not isinstance(step, Reshape) for step in own)
    select = spec.select or ()
    return Origin(gaps.stored_shape, select, len(spec.paths), spec.stack_axis, gaps.step_axis, permutes, keeps_axes)


def _moved_axes(key: Key, earlier_transforms: list[Any]) -> tuple[int, ...]:
    """The axes along which values differ in place from one sample to the next."""
    axes: list[Any] = []
    for step in earlier_transforms:
        axes = [axis_after(step, key, axis) for axis in axes]
        if isinstance(step, Transform) and step.random and key in step.fields:
            axes += step.axes if isinstance(step, RandomFlip) else [-2, -1]
    return tuple(axes)


def measures_other_axes(dataset: Any, transforms: list[Any]) -> bool:
    """Whether a `Normalize` measures other channels than it did under the old defaults."""
    for index, transform in enumerate(transforms):
        if not isinstance(transform, Normalize) or transform.mean is not None or transform.axis is not None:
            continue
        for key in transform.fields:
            shape = gaps_of(dataset, key).shape or ()
            for earlier in transforms[:index]:
                if isinstance(earlier, Permute) and key in earlier.fields and len(earlier.dims) == len(shape):
                    shape = tuple(shape[dim] for dim in earlier.dims)
            layouts = (_channels_of(dataset, key, transforms[:index], old) for old in (True, transform._old_defaults))
            if len({layout.measured_axis(shape, ragged=False) for layout in layouts}) > 1:
                return True
    return False


def _channels_of(dataset: Any, key: Key, earlier_transforms: list[Any], old_defaults: bool) -> ChannelLayout:
    """Follow the axes of steps, patches and a stack through the transforms."""
    gaps = gaps_of(dataset, key)
    stack_axis = gaps.stack_axis
    step_axis = gaps.step_axis if gaps.has_own_steps or not old_defaults else None
    cut_axes: list[Any] = [] if old_defaults else list(gaps.cut_axes)
    for transform in earlier_transforms:
        if isinstance(transform, Reshape) and key in transform.fields:
            keeps_steps = step_axis == 0 and gaps.shape and transform.lengths[:-1][:1] == [gaps.shape[0]]
            if old_defaults or not keeps_steps:
                return ChannelLayout(may_be_last=not old_defaults)
            stack_axis = None
            cut_axes = []
        if isinstance(transform, DecodeImage) and key in transform.fields and stack_axis is not None:
            return ChannelLayout(leading_axes=(0, 1) if step_axis == 0 else (0,))  # the steps and the cameras
        stack_axis = axis_after(transform, key, stack_axis)
        step_axis = axis_after(transform, key, step_axis)
        cut_axes = [axis_after(transform, key, axis) for axis in cut_axes]

    leading_axes = () if step_axis is None or (old_defaults and step_axis) else (step_axis,)
    return ChannelLayout(leading_axes, tuple(cut_axes), stack_axis, may_be_last=not old_defaults)
