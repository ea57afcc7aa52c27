"""Finding the episodes of a dataset, and the steps in them at which there are samples."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from batchloom.datasets.arrays.catalog import Axes, Catalog
from batchloom.datasets.arrays.field_draft import FieldDraft
from batchloom.datasets.arrays.field_specs import FieldSpec
from batchloom.datasets.arrays.steps import Reach, Timeline, WindowOptions, overall_reach
from batchloom.datasets.sources import Source
from batchloom.errors import DataError, listed
from batchloom.ranges import Ints, range_of
from batchloom.reading.field import check_trajectories
from batchloom.sampling.runs import Runs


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


def find_samples(
    catalog: Catalog,
    axes: Axes,
    drafts: Sequence[FieldDraft],
    chosen_rows: Runs,
    window: WindowOptions,
    unit_edges: Ints | None,
    needs_all: bool,
) -> tuple[Timeline, Runs]:
    """The dataset's timeline, and the step of each sample on it.

    There is a sample at every `stride`-th step from which all fields without padding stay inside the episode.
    Episodes also end at the rows `unit_edges`. With `needs_all`, one that is too short for a sample is an error.
    """
    if not window.takes_steps:
        return Timeline(), chosen_rows

    per_step = [draft for draft in drafts if draft.per_step]
    if not per_step:
        array = drafts[0].first_array
        raise array.error(f"its shape {array.shape} has no axis {axes.step} for steps. Check `window_axis`")
    timeline = _timeline_of(catalog, axes, per_step, chosen_rows)
    if unit_edges is not None:
        timeline.end_episodes_at(unit_edges)

    unpadded = [draft for draft in per_step if draft.steps is None or draft.steps.pad is None]
    reach = overall_reach(draft.steps.reach for draft in unpadded if draft.steps is not None)
    episodes = timeline.episodes
    _check_lengths(episodes.counts, reach.length, catalog.source, window, [draft.key for draft in unpadded], needs_all)

    sample_counts = (episodes.counts - reach.length) // window.stride + 1
    return timeline, Runs(episodes.firsts - reach.first, sample_counts, window.stride)


def _timeline_of(catalog: Catalog, axes: Axes, per_step: Sequence[FieldDraft], chosen_rows: Runs) -> Timeline:
    timeline = Timeline() if axes.step is None else Timeline(_steps_per_row(catalog, per_step))

    row_ranges = [catalog.rows_of(source) for source in catalog.source.concatenating()]
    concatenated = Runs([rows.start for rows in row_ranges], [len(rows) for rows in row_ranges])
    if len(concatenated) and axes.step is not None and axes.row is not None:
        raise ValueError(
            "concatenate=True makes one episode of a source's files, but here each row is an episode of its own. "
            "Set `window_axis` to `row_axis`, or `row_axis` to None."
        )

    array_edges = np.concatenate([catalog.edges(draft.key) for draft in per_step])
    timeline.cut_episodes(chosen_rows, array_edges, concatenated)
    return timeline


def _steps_per_row(catalog: Catalog, drafts: Sequence[FieldDraft]) -> Ints:
    """The length of each trajectory, on which all these fields must agree."""
    first = drafts[0]
    check_trajectories(first.first_array, catalog.rows)
    expected = _trajectory_lengths(catalog, first, first.key)

    for draft in drafts:
        for name in draft.spec.catalog_names(draft.key):
            lengths = _trajectory_lengths(catalog, draft, name)
            differing = np.flatnonzero(lengths != expected)
            if len(differing):
                row = differing[0]
                raise catalog.fields[name].error(
                    int(range_of(catalog.edges(name), row)),
                    f"it has {lengths[row]} steps along window_axis but {first.key!r} has "
                    f"{expected[row]}. Set `fields` to arrays with equal numbers of steps",
                )
    return expected


def _trajectory_lengths(catalog: Catalog, draft: FieldDraft, name: str) -> Ints:
    step_axis = draft.catalog_axes[-1]
    length_by_array = catalog.arrays(name).column(lambda array: array.shape[step_axis])
    return length_by_array.repeat(np.diff(catalog.edges(name)))


def _check_lengths(
    lengths: Ints, reach: int, source: Source, window: WindowOptions, keys: list[str], needs_all: bool
) -> None:
    """Warn of episodes that are shorter than `reach`, or raise if all are. `keys` are the fields without padding."""
    short_count = int(np.count_nonzero(lengths < reach))
    if window.has_steps:
        needed = f"the {reach} steps that the `steps` of {listed(keys)} reach over"
        too_long = f"{needed} are more than"
        shorten = "Shorten them"
        padding = "`pad` in those fields"
    else:
        needed = f"window={window.length}"
        too_long = f"{needed} is longer than"
        shorten = "Shorten it"
        padding = "window_pad='edge'"

    if short_count == len(lengths):
        raise DataError(
            f"{source}: {too_long} every episode; the longest has {lengths.max(initial=0)} steps. "
            f"{shorten}, check `window_axis`, or set {padding}."
        )
    too_short = f"{source}: {short_count} of {len(lengths)} episodes are shorter than {needed}"
    if short_count and needs_all:
        raise DataError(f"{too_short}, and would get no prediction. Set {padding}, or leave them out of `predict`.")
    if short_count:
        warnings.warn(f"{too_short} and are left out. {padding} keeps them.", stacklevel=4)
