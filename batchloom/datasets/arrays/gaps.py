"""What in a field's samples is not data, so that `Normalize` can leave it out of its statistics."""

from typing import NamedTuple

from batchloom.datasets.arrays.sample_field import SampleField


class Gaps(NamedTuple):
    """The padding and the fill values of one key, and the axes of a sample that are not its channels."""

    step_axis: int | None = None  # the axis of the steps in a sample
    mask: str | None = None  # the batch key that is true for the real steps, if any can be padding
    fill_values: tuple[int | float, ...] = ()  # stored values that mean "missing", and reach the batch as they are
    has_own_steps: bool = False  # whether the steps are the field's `steps`, and not the dataset's `window`
    stack_axis: int | None = None  # the axis of a sample along which several paths are stacked
    cut_axes: tuple[int, ...] = ()  # the axes of a sample that patches cut
    shape: tuple[int, ...] | None = None  # of a sample, if that is known


def gaps_of(field: SampleField) -> Gaps:
    gaps = Gaps(
        fill_values=_fill_values_of(field), stack_axis=field.stack_axis, cut_axes=field.cut_axes, shape=field.shape
    )
    steps = field.steps
    if steps is None:
        return gaps

    mask = field.mask_key
    if mask is None and steps.pad:
        mask = "window_mask"
    return gaps._replace(step_axis=steps.axis, mask=mask, has_own_steps=field.spec.steps is not None)


def _fill_values_of(field: SampleField) -> tuple[int | float, ...]:
    fill_values: set[int | float] = set()
    for stored in field.stack.by_request.values():
        for array in stored.arrays:
            fill_values.update(array.meaning.fill_values)
    return tuple(fill_values)
