"""A source's `episodes`: the steps at which episodes end inside its arrays."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from batchloom.datasets.arrays.catalog import Axes, Catalog
from batchloom.datasets.arrays.lookup import FieldLookup
from batchloom.datasets.arrays.row_values import RowValues
from batchloom.datasets.arrays.scanning import catalog_of
from batchloom.datasets.arrays.steps import Timeline
from batchloom.datasets.sources import Source
from batchloom.errors import DataError
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.conventions.metadata import values_of
from batchloom.ranges import Ints, distinct, ints
from batchloom.reading.direct import read_range
from batchloom.reading.engine import open_container
from batchloom.reading.field import Field
from batchloom.sampling.runs import Runs
from batchloom.storage.store import Store

# What D4RL, Gymnasium, LeRobot and Diffusion Policy call such arrays.
_USUAL_NAMES = {
    "ends": ("episode_ends", "meta/episode_ends"),
    "id": ("episode_index", "episode_id"),
    "done": ("terminals", "timeouts", "terminations", "truncations", "terminated", "truncated", "dones", "done"),
}
_MOST_FILES_CHECKED = 64  # for such arrays, at every start


def episode_edges(lookup: FieldLookup, axes: Axes, timeline: Timeline) -> Ints | None:
    """The steps at which a source's `episodes` start or stop one, in order. None if no source has any."""
    edges = []
    for source in _nodes(lookup.catalog.source):
        if source.episodes is None or source.episodes is False:
            continue
        kind, paths = _parsed(source.episodes)
        if axes.row is None and axes.step is None:
            raise ValueError("`episodes` cuts arrays along their steps, but row_axis=None makes each one sample.")
        rows = lookup.catalog.rows_of(source)
        if not rows:
            continue
        if kind == "ends":
            edges += _stated_ends(lookup.catalog, source, paths[0], timeline)
        else:
            edges += [_marked_ends(kind, values, rows, timeline) for values in lookup.values(source, paths, axes)]
    return distinct(np.concatenate(edges)) if edges else None


def _nodes(source: Source) -> Iterator[Source]:
    yield source
    for child in source.children:
        yield from _nodes(child)


def _parsed(episodes: Any) -> tuple[str, list[str]]:
    if isinstance(episodes, Mapping):
        given = [(kind, value) for kind, value in episodes.items() if value is not None]
        for kind, value in given if len(given) == 1 else ():
            paths = value if isinstance(value, list) and kind != "ends" else [value]
            if kind in _USUAL_NAMES and paths and all(isinstance(path, str) and path for path in paths):
                return kind, paths
    raise ValueError(
        f"episodes={episodes!r:.200} is not valid. Give one of {{ends: meta/episode_ends}}, {{id: episode_index}} "
        "and {done: [terminals, timeouts]}, or false if there are none."
    )


# `id` and `done`.


def _marked_ends(kind: str, values: RowValues, rows: range, timeline: Timeline) -> Ints:
    ends = []
    count = 0
    previous = None
    for piece in values.pieces():
        if piece.size != len(piece) or (piece.dtype.kind not in "biuf" and kind == "done"):
            needed = "flag" if kind == "done" else "value"
            raise values.error(f"`episodes` needs one {needed} for each step. Name another array")
        if piece.dtype.kind == "f" and np.isnan(piece).any():
            raise values.error("it has NaN, so `episodes` cannot tell where one ends. Fill those steps in")
        ends.append(count + _ends_among(kind, piece.ravel(), previous))
        count += len(piece)
        previous = piece.ravel()[-1]

    first, stop = timeline.first_step(ints([rows.start, rows.stop])).tolist()
    if count == stop - first:
        return first + np.concatenate(ends)
    if count == len(rows):  # a value for each trajectory
        return timeline.first_step(rows.start + np.concatenate(ends))
    raise values.error(f"it has {count} steps, but the `fields` have {stop - first}. Name another in `episodes`")


def _ends_among(kind: str, values: np.ndarray, previous: Any = None) -> Ints:
    """`previous` is the value before these."""
    if kind == "done":
        return np.flatnonzero(values) + 1
    starts_anew = previous is not None and values[0] != previous
    return np.flatnonzero(np.append(starts_anew, values[1:] != values[:-1]))


# `ends`.


def _stated_ends(catalog: Catalog, source: Source, path: str, timeline: Timeline) -> list[Ints]:
    """Each file has its own, and so has each match of `*`."""
    column = catalog.finest()
    parts = catalog.parts_of(source)
    files = list(dict.fromkeys(map(column.file, parts)))
    holders = source.join.get(path, files)
    if len(holders) != len(files):
        raise DataError(f"{source}: join[{path!r}] has {len(holders)} files for {len(files)}. Give one each.")
    holder_of = dict(zip(files, holders, strict=True))

    scanned = Source(files=holders, fields=[path], groups=source.groups if "*" in path else None)
    (found,) = catalog_of(scanned, Axes(None), catalog.split, decode=False, align=False).fields.values()
    arrays = {(found.file(part), found.groups[part]): found.values[part] for part in range(len(found))}

    edges = []
    with Store() as store:
        for part in parts:
            array = arrays.get((holder_of[column.file(part)], column.groups[part]))
            if not isinstance(array, Array):
                raise column.error(part, f"it has no {path!r} of its own. Give `ends` the same `*` as the `fields`")
            first, stop = timeline.first_step(column.edges[part : part + 2]).tolist()
            edges.append(first + _checked_ends(array, stop - first, store))
    return edges


def _checked_ends(array: Array, step_count: int, store: Store) -> Ints:
    meaning = "`ends` must list the row after each episode"
    long_axes = [length for length in array.shape if length != 1]
    if array.dtype.kind not in "iuf" or len(long_axes) > 1 or not 0 < np.prod(long_axes) <= step_count:
        raise array.error(f"it is {array.dtype} of shape {array.shape}, for {step_count} rows. {meaning}")

    ends = read_range(Field([array], axes=()), 0, 1, store).ravel()
    is_sound = (ends > np.append(0, ends[:-1])) & (ends == np.floor(ends))
    if not is_sound.all():
        entry = int(is_sound.argmin())
        before = ends[entry - 1] if entry else 0
        raise array.error(f"it does not rise by whole rows: entry {entry} is {ends[entry]}, after {before}. {meaning}")
    if ends[-1] != step_count:
        raise array.error(f"its last entry is {ends[-1]}, but the `fields` have {step_count} rows. {meaning}")
    return ints(ends)


# Where nothing is said.


def check_none_are_crossed(catalog: Catalog, episodes: Runs) -> None:
    """Refuse steps across the ends that a file marks in a usual way. Of many files, only some are looked at."""
    column = catalog.finest()
    lengths = np.diff(column.edges)
    for source in _nodes(catalog.source):
        if source.episodes is not None:
            lengths[catalog.parts_of(source)] = 0

    unmarked = set()  # a file without such arrays speaks for those that lie beside it and are named like it
    for parts in np.array_split(np.flatnonzero(lengths), _MOST_FILES_CHECKED):
        if not len(parts):
            continue
        part = int(parts[lengths[parts].argmax()])
        family = re.sub(r"\d+", "", column.file(part))
        if column.groups[part] or family in unmarked:  # groups are episodes already
            continue
        marks = list(_marks_beside(catalog, part))
        if not marks:
            unmarked.add(family)
        _refuse_crossed(column.file(part), marks, episodes)


def _marks_beside(catalog: Catalog, part: int) -> Iterator[tuple[str, str, Ints]]:
    """The kind, name and likely ends of each usual array in a part's file, or in a file that is joined to it."""
    column = catalog.finest()
    first, stop = column.edges[part : part + 2].tolist()
    with open_container(column.file(part)) as container:
        for kind, path in usual_arrays(container, posixpath.dirname(column.names[part].strip("/"))):
            yield kind, path, first + _likely_ends(container, kind, path, stop - first)

    for kind, names in _USUAL_NAMES.items():
        for key in filter(catalog.array_keys().__contains__, names):
            joined = catalog.fields.get(key, column)
            if np.array_equal(joined.edges, column.edges) and joined.file(part) != column.file(part):
                with open_container(joined.file(part)) as container:
                    yield kind, key, first + _likely_ends(container, kind, joined.names[part], stop - first)


def _refuse_crossed(file: str, found: list[tuple[str, str, Ints]], episodes: Runs) -> None:
    marks: dict[str, list[str]] = {}
    for kind, path, ends in found:
        if len(episodes.split_at(ends).firsts) > len(episodes.firsts):
            marks.setdefault(kind, []).append(path)

    for kind, paths in marks.items():
        named = f"[{', '.join(paths)}]" if kind == "done" else paths[0]
        raise DataError(
            f"{file}: {paths[0]!r} seems to mark where episodes end, and samples would run across them. "
            f"Give the source as {{path: ..., episodes: {{{kind}: {named}}}}}. If it has none, say `episodes: false`.",
            file=str(file),
            field=paths[0],
        )


def usual_arrays(container: Container, group: str) -> Iterator[tuple[str, str]]:
    """At the top, and beside the fields."""
    if container.has_one_array:  # its array answers to any name
        return
    for folder in dict.fromkeys(("", group)):
        for kind, names in _USUAL_NAMES.items():
            paths = (posixpath.join(folder, name) for name in names)
            yield from ((kind, path) for path in paths if container.kind(path) == "array")


def _likely_ends(container: Container, kind: str, path: str, row_count: int) -> Ints:
    with contextlib.suppress(DataError):  # nobody has asked for this array
        array = container.array(path)
        size = np.prod(array.shape)
        if array.dtype.kind in "biuf" and (size == row_count or (kind == "ends" and 0 < size < row_count)):
            values = values_of(array, container).ravel()
            if kind == "ends":
                return ints(values) if values[-1] == row_count else ints([])
            if kind == "done":  # a flag that stays set up to the end marks no further episode
                values = values[: np.flatnonzero(values == 0).max(initial=0)]
            return _ends_among(kind, values)
    return ints([])
