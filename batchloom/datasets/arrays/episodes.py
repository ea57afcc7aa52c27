"""Finding the episodes of a dataset, and the steps in them at which there are samples."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.arrays.catalog import Axes, Catalog
from batchloom.datasets.arrays.episode_ends import check_none_are_crossed, episode_edges
from batchloom.datasets.arrays.field_draft import FieldDraft
from batchloom.datasets.arrays.field_specs import FieldSpec
from batchloom.datasets.arrays.lookup import FieldLookup
from batchloom.datasets.arrays.overhangs import Overhang, overhangs_of, trajectory_lengths
from batchloom.datasets.arrays.steps import FieldSteps, Reach, Timeline, WindowOptions, overall_reach
from batchloom.datasets.sources import Source
from batchloom.errors import DataError, listed
from batchloom.ranges import Ints, distinct
from batchloom.reading.field import check_trajectories
from batchloom.released import old_defaults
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


class Sampling(NamedTuple):
    """Which samples a dataset has."""

    timeline: Timeline
    steps: Runs  # that of each sample
    overhangs: dict[str, Overhang]
    episode_edges: Ints | None  # the steps between whole episodes, if a source has `episodes`


def find_samples(
    lookup: FieldLookup,
    axes: Axes,
    drafts: Sequence[FieldDraft],
    chosen_rows: Runs,
    window: WindowOptions,
    unit_edges: Ints | None,
    needs_all: bool,
) -> Sampling:
    """There is a sample at every `stride`-th step from which all fields without padding stay inside the episode.

    Episodes also end at the rows `unit_edges`. With `needs_all`, one that is too short for a sample is an error.
    """
    catalog = lookup.catalog
    per_step = [draft for draft in drafts if draft.per_step]
    if not per_step:
        array = drafts[0].first_array
        raise array.error(f"its shape {array.shape} has no axis {axes.step} for steps. Check `window_axis`")
    timeline = Timeline() if axes.step is None else Timeline(_steps_per_row(catalog, per_step))
    overhangs = overhangs_of(catalog, per_step, timeline.row_edges)
    marked = episode_edges(lookup, axes, timeline)
    if not window.takes_steps and marked is None:
        return Sampling(Timeline(), chosen_rows, overhangs, None)

    array_ends = _array_ends(catalog, axes, per_step, timeline)
    edges = None if marked is None else distinct(np.concatenate([marked, timeline.first_step(array_ends)]))
    if not window.takes_steps:
        return Sampling(Timeline(), chosen_rows, overhangs, edges)

    timeline.cut_episodes(chosen_rows, array_ends)
    for ends in (marked, None if unit_edges is None else timeline.first_step(unit_edges)):
        if ends is not None:
            timeline.end_episodes_at(ends)
    _check_overhangs(per_step, overhangs, timeline.concatenates, edges)
    takes_several = overall_reach(draft.steps.reach for draft in per_step if draft.steps).length > 1
    if takes_several and axes.step is None and not old_defaults():
        check_none_are_crossed(catalog, timeline.episodes)

    unpadded = {draft.key: draft.steps for draft in per_step if draft.steps is None or draft.steps.pad is None}
    reach = overall_reach(steps.reach for steps in unpadded.values() if steps is not None)
    episodes = timeline.episodes
    lengths = episodes.counts
    if overhangs:
        lengths = lengths + reach.last - _steps_kept_free(episodes.stops, unpadded, overhangs)
    _check_lengths(lengths, reach.length, catalog.source, window, list(unpadded), needs_all)

    sample_counts = (lengths - reach.length) // window.stride + 1
    return Sampling(timeline, Runs(episodes.firsts - reach.first, sample_counts, window.stride), overhangs, edges)


def _array_ends(catalog: Catalog, axes: Axes, per_step: Sequence[FieldDraft], timeline: Timeline) -> Ints:
    row_ranges = [catalog.rows_of(source) for source in catalog.source.concatenating()]
    concatenated = Runs([rows.start for rows in row_ranges], [len(rows) for rows in row_ranges])
    if len(concatenated) and axes.step is not None and axes.row is not None:
        raise ValueError(
            "concatenate=True makes one episode of a source's files, but here each row is an episode of its own. "
            "Set `window_axis` to `row_axis`, or `row_axis` to None."
        )
    return timeline.array_ends(np.concatenate([catalog.edges(draft.key) for draft in per_step]), concatenated)


def _steps_per_row(catalog: Catalog, drafts: Sequence[FieldDraft]) -> Ints:
    """The length of each trajectory, in the field where it is shortest."""
    check_trajectories(drafts[0].first_array, catalog.rows)
    lengths = (
        trajectory_lengths(catalog, draft, name) for draft in drafts for name in draft.spec.catalog_names(draft.key)
    )
    return functools.reduce(np.minimum, lengths)


def _check_overhangs(
    drafts: Sequence[FieldDraft], overhangs: Mapping[str, Overhang], concatenates: bool, episode_edges: Ints | None
) -> None:
    """Refuse arrays whose further steps may lie elsewhere than at their very end."""
    for draft in drafts:
        overhang = overhangs.get(draft.key)
        if overhang is None:
            continue
        has_several = episode_edges is not None and len(episode_edges) > len(distinct(overhang.edges))
        if concatenates or (has_several and overhang.extra > 1):
            raise draft.first_array.error(
                f"it has {overhang.extra} more steps than other fields, which goes only with an array for each "
                f"episode. Remove `{'concatenate' if concatenates else 'episodes'}`, or store them with equal lengths"
            )


def _steps_kept_free(stops: Ints, unpadded: Mapping[str, FieldSteps | None], overhangs: Mapping[str, Overhang]) -> Ints:
    """For each episode, how many of its last steps have no sample."""
    free = np.zeros_like(stops)
    for key, steps in unpadded.items():
        if steps is not None:
            free = np.maximum(free, steps.reach.last - (overhangs[key].past(stops) if key in overhangs else 0))
    return free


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
