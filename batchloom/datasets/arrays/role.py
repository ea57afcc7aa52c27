"""What a DataModule asks of the dataset of one split, beyond the options that users give."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from batchloom.datasets.arrays.catalog import Catalog
from batchloom.datasets.arrays.field_specs import FieldSpec
from batchloom.datasets.arrays.steps import Reach


@dataclass(frozen=True)
class SplitRole:
    """The part that a dataset plays in a DataModule.

    Attributes:
        unit_field: The field of `split_by`. An episode ends where its value changes.
        labels: The coordinates and genes of the training split, to which the files are aligned.
        predicts: Whether the samples are for predictions, which must cover every input.
    """

    unit_field: str | None = None
    labels: Mapping[str, Any] = field(default_factory=dict)
    predicts: bool = False


def pad_later_targets(catalog: Catalog, window: int | None) -> None:
    """Let the fields that lie later than the inputs reach past the end, so that the latest steps get a forecast."""
    specs = {key: catalog.specs[key] for key in catalog.array_keys() if not catalog.specs[key].static}
    reaches = {key: _reach_of(spec, window) for key, spec in specs.items()}
    earliest = min(specs, key=lambda key: (reaches[key].first, -reaches[key].last))

    def is_target(key: str) -> bool:
        is_later = reaches[key].first > reaches[earliest].first and reaches[key].last > reaches[earliest].last
        return is_later and (reaches[key].first > 0 or specs[key].paths == specs[earliest].paths)

    targets = list(filter(is_target, specs))
    if not targets:
        return

    # A sample's own step lies inside its episode, so it must be no later than the last input.
    shift = max(0, -max(reaches[key].last for key in specs if key not in targets))
    for key, spec in specs.items():
        if shift:
            spec = replace(spec, steps=_shifted_steps(spec, window, shift))
        if key in targets and spec.pad is None:
            spec = replace(spec, pad=math.nan if _holds_floats(catalog, key) else "edge")
        catalog.specs[key] = spec


def _reach_of(spec: FieldSpec, window: int | None) -> Reach:
    if spec.steps is None:
        return Reach(0, (window or 1) - 1)
    offsets = spec.steps if isinstance(spec.steps, tuple) else (spec.steps,)
    return Reach(min(offsets), max(offsets))


def _shifted_steps(spec: FieldSpec, window: int | None, shift: int) -> int | tuple[int, ...]:
    steps = spec.steps
    if steps is None:
        steps = 0 if window is None else tuple(range(window))
    return tuple(step + shift for step in steps) if isinstance(steps, tuple) else steps + shift


def _holds_floats(catalog: Catalog, key: str) -> bool:
    array = catalog.arrays(key)[0]
    packing = array.meaning.packing
    return array.dtype.kind in "fc" if packing is None else packing.time is None
