"""Arrays that have more steps than the others of their episode, as with one more observation than actions.

The shortest arrays number the steps, and the rest of a longer one hangs over the end of its episode:

    actions       0 1 2   3 4
    observations  0 1 2 3 4 5 6
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchloom.datasets.arrays.catalog import Catalog
from batchloom.datasets.arrays.field_draft import FieldDraft
from batchloom.datasets.arrays.steps import SamplePositions
from batchloom.ranges import Ints, range_of
from batchloom.sampling.layout import Chunking


@dataclass(frozen=True, eq=False)
class Overhang:
    """Each array or trajectory of a field has `extra` steps more than those from one of the `edges` to the next."""

    edges: Ints
    extra: int

    def past(self, stops: Ints) -> Ints:
        """For each stop of an episode, the steps that the field has beyond it. There are none before a gap."""
        return self.extra * (self.edges[range_of(self.edges, stops)] == stops)

    def positions(self, positions: SamplePositions) -> SamplePositions:
        """The same samples, with steps as the field's own arrays number them."""
        shifts = self.extra * range_of(self.edges, positions.steps)
        own = positions.with_steps(positions.steps + shifts)
        if len(positions.timeline.episodes):
            starts, stops = positions.episode_bounds
            own.episode_bounds = starts + shifts, stops + shifts + self.past(stops)
        return own

    def chunking(self, own: Chunking) -> Chunking:
        """The field's chunks, as the shortest arrays number the steps."""
        parts = range_of(self.edges[:-1] + self.extra * np.arange(len(self.edges) - 1), own.edges)
        edges = np.minimum(own.edges - self.extra * parts, self.edges[parts + 1])
        has_steps = np.diff(edges) > 0
        return replace(own, edges=np.append(edges[:-1][has_steps], edges[-1]), grain=own.grain[has_steps], streams=None)


def overhangs_of(catalog: Catalog, drafts: Sequence[FieldDraft], row_edges: Ints | None) -> dict[str, Overhang]:
    """For the keys that have one. `row_edges` are the steps of trajectories, if rows are such.

    It must be the same in all episodes, and no more than the steps of the longer array reach past those of the shorter.
    """
    draft_by_name = {name: draft for draft in drafts for name in draft.spec.catalog_names(draft.key)}
    extras = {name: _extra_steps(catalog, draft, name, row_edges) for name, draft in draft_by_name.items()}
    if not any(extra.any() for extra in extras.values()):
        return {}

    for (name, draft), (other_name, other) in itertools.permutations(draft_by_name.items(), 2):
        if len(extras[name]) != len(extras[other_name]):  # joined files that are divided otherwise
            continue
        difference = extras[name] - extras[other_name]
        allowed = 0 if other is draft else max(0, _last_taken(draft, drafts) - _last_needed(other, drafts))
        faults = np.flatnonzero((difference > allowed) | (difference != difference[0]))
        if len(faults):
            raise _length_error(catalog, name, other_name, int(faults[0]), row_edges, extras)

    edges = {draft.key: catalog.edges(draft.key) if row_edges is None else row_edges for draft in drafts}
    return {key: Overhang(edges[key], int(extras[key][0])) for key in edges if extras[key].any()}


def trajectory_lengths(catalog: Catalog, draft: FieldDraft, name: str) -> Ints:
    step_axis = draft.catalog_axes[-1]
    length_by_array = catalog.arrays(name).column(lambda array: array.shape[step_axis])
    return length_by_array.repeat(np.diff(catalog.edges(name)))


def _extra_steps(catalog: Catalog, draft: FieldDraft, name: str, row_edges: Ints | None) -> Ints:
    if row_edges is None:
        return catalog.extra_rows(name)
    return trajectory_lengths(catalog, draft, name) - np.diff(row_edges)


def _last_taken(draft: FieldDraft, drafts: Sequence[FieldDraft]) -> int:
    """The highest offset that any field takes of the draft's arrays. A padded `window` says nothing of that."""
    steps = [(one.steps, one.spec.steps) for one in drafts if one.spec.paths == draft.spec.paths and one.steps]
    return max((own.reach.last for own, stated in steps if stated is not None or own.pad is None), default=0)


def _last_needed(draft: FieldDraft, drafts: Sequence[FieldDraft]) -> int:
    """The highest offset that any field takes of the draft's arrays without padding."""
    steps = [one.steps for one in drafts if one.spec.paths == draft.spec.paths]
    return max(0 if own is None or own.pad is not None else own.reach.last for own in steps)


def _length_error(
    catalog: Catalog, name: str, other: str, index: int, row_edges: Ints | None, extras: dict[str, Ints]
) -> Exception:
    """`index` is that of an array, or of a trajectory."""
    edges = catalog.edges(name) if row_edges is None else row_edges
    length, other_length = (edges[index + 1] - edges[index] + extras[one][index] for one in (name, other))
    part = index if row_edges is None else int(range_of(catalog.edges(name), index))
    return catalog.fields[name].error(
        part,
        f"it has {length} {'rows' if row_edges is None else 'steps along window_axis'} but {other!r} has "
        f"{other_length}. Set `fields` to arrays of equal length. One may be longer only by the further `steps` "
        "that are taken of it, and by the same number in every episode",
    )
