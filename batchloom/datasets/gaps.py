"""What in a field's samples is not data."""

from typing import NamedTuple

from batchloom.reading.field import Field


class Gaps(NamedTuple):
    step_axis: int | None = None  # of a sample
    mask: str | None = None  # the batch key that is true for its real steps, if any can be padding
    fill_values: tuple[int | float, ...] = ()
    window_first: bool = False  # whether `window` puts the steps where the channels were
    steps_first: bool = False  # whether `steps` does
    stack_axis: int | None = None  # of a sample


def fill_values_of(*fields: Field) -> tuple[int | float, ...]:
    """Those that reach a batch as they are stored."""
    return tuple({value for field in fields for array in field.arrays for value in array.meaning.fill_values})
