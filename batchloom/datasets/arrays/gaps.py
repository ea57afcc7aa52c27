"""What in a field's samples is not data, so that `Normalize` can leave it out of its statistics."""

from typing import NamedTuple

from batchloom.datasets.arrays.sample_field import SampleField


class Gaps(NamedTuple):
    """The padding and the fill values of one key, and the axes of a sample that are not its channels."""

    step_axis: int | None = None  # the axis of the steps in a sample
    mask: str | None = None  # the batch key that is true for the real steps, if any can be padding
    fill_values: tuple[int | float, ...] = ()  # stored values that mean "missing", and reach the batch as they are
    window_first: bool = False  # whether `window` puts the steps on the first axis, where the channels were
    steps_first: bool = False  # whether the field's own `steps` does
    stack_axis: int | None = None  # the axis of a sample along which several paths are stacked


def gaps_of(field: SampleField) -> Gaps:
    fill_values = _fill_values_of(field)
    stack_axis = _stack_axis_of(field)
    steps = field.steps
    if steps is None:
        return Gaps(fill_values=fill_values, stack_axis=stack_axis)

    mask = field.mask_key
    if mask is None and steps.pad:
        mask = "window_mask"

    has_own_steps = field.spec.steps is not None
    return Gaps(
        step_axis=steps.axis,
        mask=mask,
        fill_values=fill_values,
        window_first=steps.axis == 0 and not has_own_steps and stack_axis is None,
        steps_first=steps.axis == 0 and has_own_steps,
        stack_axis=stack_axis,
    )


def _fill_values_of(field: SampleField) -> tuple[int | float, ...]:
    fill_values: set[int | float] = set()
    for stored in field.stack.by_request.values():
        for array in stored.arrays:
            fill_values.update(array.meaning.fill_values)
    return tuple(fill_values)


def _stack_axis_of(field: SampleField) -> int | None:
    """The option counts the axes of one step, and may be negative. A stacked sample has its steps before those."""
    if field.spec.stack_axis is None:
        return None
    axis = field.spec.stack_axis % len(field.stack.step_shape)
    has_step_axis = field.steps is not None and field.steps.axis is not None
    return axis + 1 if has_step_axis else axis
