"""Opening each file of a source once, to make its catalog, unless that has been saved."""

import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Collection, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, cast

from batchloom.config_values import with_split_name
from batchloom.datasets.arrays.catalog import Axes, Catalog, CatalogBuilder, FoundFields
from batchloom.datasets.arrays.field_finder import FieldFinder, LastMatches, default_paths
from batchloom.datasets.arrays.field_specs import FieldSpec, parse_specs, paths_of
from batchloom.datasets.arrays.joining import FileAligner, NotedTimes, paired_by_name
from batchloom.datasets.sources import Source
from batchloom.errors import check_choice, listed
from batchloom.formats.ahead import prefetch_metadata
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.conventions.predictions import is_description
from batchloom.formats.saved_scans import scanned_once
from batchloom.progress_bars import with_progress
from batchloom.ranges import ints
from batchloom.reading.decoded import DECODED_COPIES, note_pixel_cache, open_for_reading
from batchloom.storage.files import File, SeenFiles, note_files, noting_files
from batchloom.storage.forked import forked_map, process_count
from batchloom.storage.parallel import WaitWatch
from batchloom.storage.settings import current_settings

Specs = dict[str, FieldSpec]  # by batch key

_FIRST_FILES = 8  # they show how long the others take, and what those must agree with
_WORTH_FORKING_SECONDS = 0.5
_BLOCK_SECONDS = 0.02  # the work that a child hands over at a time


def catalog_of(
    source: Source,
    axes: Axes,
    split: str,
    decode: bool | None = None,
    align: bool = True,
    labels: Mapping[str, Any] | None = None,
) -> Catalog:
    """The catalog of the source's `fields`. `labels` are those of another catalog, to which the files are aligned."""
    check_choice("decode", decode, (None, True, False))
    check_choice("align", align, (True, False))
    if align:
        for leaf in source.leaves():
            leaf.join = paired_by_name(leaf.join) if leaf.join else leaf.join
    catalog = Catalog(source, axes, split, decode, align, dict(labels or {}))
    _CatalogScan(catalog, only=()).run()
    note_pixel_cache(catalog.arrays(name) for name, column in catalog.fields.items() if not column.is_attribute)
    _warn_of_repeated_files(source)
    return catalog


def catalog_of_fields(catalog: Catalog, source: Source, names: Sequence[str]) -> Catalog:
    """A catalog of a few fields without their steps, for `source`, which is that of `catalog` or a node in it.

    Each name is a batch key, or else the path of an array or attribute, which need not be among the `fields`.
    """
    axes = Axes(catalog.axes.row)
    is_known = all(name in catalog.specs for name in names) and len(catalog.rows_of(source)) == catalog.rows
    if is_known:  # then no file is opened again
        specs = {name: catalog.specs[name].without_steps() for name in names}
        return replace(catalog, axes=axes, specs=specs)

    scanned = Catalog(source, axes, catalog.split, catalog.decode, catalog.align, dict(catalog.labels))
    _CatalogScan(scanned, only=names).run()
    return scanned


class _ScanItem(NamedTuple):
    """One file of a leaf, or with `file` None all the files that the leaf joins."""

    leaf: Source
    file: str | None


class _Scanned(NamedTuple):
    """What one `_ScanItem` holds."""

    specs: Specs
    found: FoundFields


class _ScannedBlock(NamedTuple):
    """All that a forked process has learnt from some files."""

    items: list[_Scanned]
    times: NotedTimes
    seen: SeenFiles


class _CatalogScan:
    """Fills an empty catalog from the files of its source: with all fields, or with `only` those of some names."""

    def __init__(self, catalog: Catalog, only: Sequence[str]) -> None:
        self._catalog = catalog
        self._builder = CatalogBuilder(catalog)
        self._only = only
        self._memo: dict[Hashable, Any] = {}  # see `Container.share`
        self._leaves = list(catalog.source.leaves())
        self._aligner = FileAligner(catalog)
        self._episodes = {id(leaf): id(node) for node in catalog.source.concatenating() for leaf in node.leaves()}

        # Leaves that inherit `groups` from one mapping hold the same object. They share a finder, since a name in
        # `groups` need be in only one of their files. Likewise their `fields` is parsed once.
        self._leaf_by_groups = {id(leaf.groups): leaf for leaf in self._leaves}
        last_matches = LastMatches()
        self._finders = {
            groups_id: FieldFinder(leaf.groups, catalog.split, catalog.decode, last_matches)
            for groups_id, leaf in self._leaf_by_groups.items()
        }
        distinct_fields = {id(leaf.fields): leaf.fields for leaf in self._leaves}
        self._specs = {fields_id: parse_specs(fields, catalog.split) for fields_id, fields in distinct_fields.items()}

    def run(self) -> None:
        paths = [file for leaf in self._leaves for files in (leaf.files, *leaf.join.values()) for file in files]
        catalog = self._catalog
        contents = scanned_once(self._scan, paths, self._options(), DECODED_COPIES)
        catalog.labels, catalog.specs, catalog.fields, catalog.rows, catalog.leaf_edges = contents

    def _options(self) -> list[Any]:
        """All but the paths that shapes the result."""
        catalog = self._catalog
        specs = {fields_id: number for number, fields_id in enumerate(self._specs)}
        groups = {groups_id: number for number, groups_id in enumerate(self._leaf_by_groups)}
        episodes = {node_id: number for number, node_id in enumerate(dict.fromkeys(self._episodes.values()))}
        leaves = []
        for leaf in self._leaves:
            episode = episodes[self._episodes[id(leaf)]] if id(leaf) in self._episodes else None
            joined = {key: len(files) for key, files in leaf.join.items()}
            leaves.append(repr([len(leaf.files), joined, specs[id(leaf.fields)], groups[id(leaf.groups)], episode]))
        inherited = [list(self._specs.values()), [leaf.groups for leaf in self._leaf_by_groups.values()]]
        return [
            leaves,
            inherited,
            list(self._only),
            catalog.axes,
            catalog.split,
            catalog.decode,
            catalog.align,
            catalog.labels,
        ]

    def _scan(self) -> list[Any]:
        # The files of all leaves go through one loop, so that a list of many paths has one progress bar.
        items = [item for leaf in self._leaves for item in _items_of(leaf)]
        leaf_stops: dict[int, int] = {}
        with contextlib.closing(self._scan_items(items)) as results:
            for (leaf, file), (specs, found) in zip(with_progress(items), results, strict=True):
                self._builder.add(specs, found)
                if file is None:
                    self._aligner.check_joined_rows()
                leaf_stops[id(leaf)] = self._catalog.rows
        self._builder.finish()
        _make_uneven_lists_variable(self._catalog)
        self._aligner.check_times()
        if not self._catalog.align:
            _forget_unshared_names(self._catalog)

        # A scan for a few fields may cover only a part of the source, and the full scan has checked `groups` already.
        if not self._only:
            for groups_id, leaf in self._leaf_by_groups.items():
                self._finders[groups_id].check_groups_were_found(leaf)
        catalog = self._catalog
        return [catalog.labels, catalog.specs, catalog.fields, catalog.rows, ints([0, *leaf_stops.values()])]

    def _scan_items(self, items: list[_ScanItem]) -> Generator[_Scanned, None, None]:
        """What each item holds, in order. Many are scanned by processes, since h5py's lock would stop threads."""
        if len(items) <= 2 * _FIRST_FILES or not self._may_fork(items):
            yield from self._scan_here(items)
            return

        yield self._scan_item(items[0])
        started = time.perf_counter()
        watch = WaitWatch()
        waits = 0
        for item in items[1:_FIRST_FILES]:
            yield self._scan_item(item)
            waits += watch.has_waited()
        item_seconds = (time.perf_counter() - started) / (_FIRST_FILES - 1)
        rest = items[_FIRST_FILES:]
        if 2 * waits > _FIRST_FILES or item_seconds * len(rest) < _WORTH_FORKING_SECONDS:  # threads hide waits better
            yield from self._scan_here(rest)
            return

        length = max(1, int(_BLOCK_SECONDS / item_seconds))
        blocks = [rest[start : start + length] for start in range(0, len(rest), length)]
        with contextlib.closing(forked_map(self._scan_block, blocks)) as results:
            for block, scanned in zip(blocks, results, strict=True):
                if scanned is None:  # so any error is raised here, and in the order of the files
                    yield from self._scan_here(block)
                    continue
                self._aligner.add_times(scanned.times)
                note_files(scanned.seen)
                yield from scanned.items

    def _may_fork(self, items: list[_ScanItem]) -> bool:
        """Not for URLs, arrays or network mounts, nor where a file affects the next."""
        if process_count() < 2 or current_settings().cache_decoded:
            return False
        if any(type(file) is not str or leaf.groups is not None for leaf, file in items):
            return False
        return not File.at(cast(str, items[0].file)).distant

    def _scan_block(self, items: list[_ScanItem]) -> _ScannedBlock:
        """In a forked process."""
        settled = self._aligner.settled
        self._aligner.take_times()  # the parent has those
        with noting_files() as seen:
            scanned = list(map(self._scan_item, items))
        if self._aligner.settled != settled:
            raise RuntimeError("other files must agree with one of these, so the parent has to see it")
        return _ScannedBlock(scanned, self._aligner.take_times(), seen)

    def _scan_here(self, items: list[_ScanItem]) -> Iterator[_Scanned]:
        first_specs = self._specs[id(self._leaves[0].fields)]
        paths = {} if first_specs is None else paths_of(first_specs)
        for _, item in zip(prefetch_metadata([item.file for item in items], paths.values()), items, strict=True):
            yield self._scan_item(item)

    def _scan_item(self, item: _ScanItem) -> _Scanned:
        return self._scan_joined(item.leaf) if item.file is None else self._scan_file(item.leaf, item.file)

    def _open(self, file: str) -> Container:
        container = open_for_reading(file)
        container.share(self._memo)
        return container

    def _scan_file(self, leaf: Source, file: str) -> _Scanned:
        finder = self._finders[id(leaf.groups)]
        specs = self._specs[id(leaf.fields)]
        with self._open(file) as container:
            if specs is None:
                specs = {key: FieldSpec((path,)) for key, path in default_paths(container).items()}
            specs = self._narrowed(specs)
            found = finder.find(container, paths_of(specs), _static_names(specs))
            self._align(container, leaf, specs, found)
        return _Scanned(specs, found)

    def _scan_joined(self, leaf: Source) -> _Scanned:
        """Each key has files of its own. A field that is not among the keys is looked for beside the main one."""
        finder = self._finders[id(leaf.groups)]
        user_specs = self._specs[id(leaf.fields)]
        all_specs = _specs_of_join(leaf, user_specs)
        specs = self._narrowed(all_specs)

        found: FoundFields = {}
        for key, spec in specs.items():
            is_joined = key in leaf.join
            files = leaf.join[key] if is_joined else leaf.join[_main_key(all_specs)]
            paths = paths_of({key: spec})
            for file in _in_turn(files, paths.values()):
                with self._open(file) as container:
                    if is_joined and user_specs is None:
                        paths = {key: _default_joined_path(container, key)}
                    found_in_file = finder.find(container, paths)
                    self._align(container, leaf, {key: spec}, found_in_file)
                    for name, parts in found_in_file.items():
                        found.setdefault(name, []).extend(parts)
        return _Scanned(specs, found)

    def _align(self, container: Container, leaf: Source, specs: Specs, found: FoundFields) -> None:
        if not self._catalog.align:
            return
        episode = self._episodes.get(id(leaf))
        for key, spec in specs.items():
            axes = self._catalog.axes.for_field(spec)
            for name in spec.catalog_names(key):
                self._aligner.align(container, name, found[name], axes, episode, joined=bool(leaf.join))

    def _narrowed(self, specs: Specs) -> Specs:
        """The fields to look for. A scan for a few also takes the main array, since that says what the rows are."""
        if not self._only:
            return specs
        main_key = _main_key(specs)
        main = specs[main_key]
        narrowed = {main_key: FieldSpec(main.paths[:1], row_axis=main.row_axis)}
        for name in self._only:
            spec = specs[name] if name in specs else self._spec_of_path(name, specs)
            narrowed[name] = spec.without_steps()
        return narrowed

    def _spec_of_path(self, name: str, specs: Specs) -> FieldSpec:
        """A field that is named by its path has its rows where the last key that reads that path has them."""
        path = with_split_name(name, self._catalog.split)
        for spec in reversed(specs.values()):
            if path in spec.paths:
                return FieldSpec((path,), static=spec.static, row_axis=spec.row_axis)
        return FieldSpec((path,))


def _make_uneven_lists_variable(catalog: Catalog) -> None:
    """The lists in one file may have one length by chance. They are an axis only if that holds in all files."""
    for name, column in catalog.fields.items():
        forms = [] if column.is_attribute else catalog.arrays(name).forms
        if len({(array.shape[1:], array.dtype.hasobject) for array in forms if array.nbytes}) < 2:
            continue
        variable = list(map(_as_variable, forms))
        if variable != forms:
            catalog.fields[name] = replace(column, values=catalog.arrays(name).with_forms(variable))


def _as_variable(array: Array) -> Array:
    stored: Any = DECODED_COPIES.array_of(array.file) or array
    if not hasattr(stored, "as_variable"):
        return array
    variable = stored.as_variable()
    variable.meaning = array.meaning
    return variable


def _forget_unshared_names(catalog: Catalog) -> None:
    """Where only some files name a field's codes, all come as stored."""
    for name, column in catalog.fields.items():
        arrays = [] if column.is_attribute else catalog.arrays(name).forms
        if any(array.meaning.names is None for array in arrays):
            for array in arrays:
                array.meaning = replace(array.meaning, names=None)


def _items_of(leaf: Source) -> list[_ScanItem]:
    if not leaf.files:
        return [_ScanItem(leaf, None)]
    return [_ScanItem(leaf, file) for file in leaf.files]


def _in_turn(files: list[str], paths: Collection[str]) -> Iterator[str]:
    """The files one by one, with a progress bar, while the metadata of remote ones is fetched ahead."""
    for _, file in zip(prefetch_metadata(files, paths), with_progress(files), strict=True):
        yield file


def _main_key(specs: Specs) -> str:
    """The key that best says what the rows are: an array with rows of its own, and of those the one with most `*`."""

    def rank(key: str) -> tuple[bool, int]:
        path = specs[key].paths[0]
        has_rows = not specs[key].static and "@" not in path
        return has_rows, path.count("*")

    return max(specs, key=rank)


def _static_names(specs: Mapping[str, FieldSpec]) -> list[str]:
    static_specs = {key: spec for key, spec in specs.items() if spec.static}
    return list(paths_of(static_specs))


def _specs_of_join(leaf: Source, user_specs: Specs | None) -> Specs:
    if user_specs is None:
        return {key: FieldSpec((key,)) for key in leaf.join}
    missing = [key for key in user_specs if key not in leaf.join]
    if missing:
        raise ValueError(f"`fields` has {listed(missing)}, but `join` gives files only for {listed(leaf.join)}.")
    return user_specs


def _default_joined_path(container: Container, key: str) -> str:
    """Without `fields`, a joined key reads the array of its own name, or else the file's only array."""
    if container.kind(key):
        return key
    first_two = list(islice((path for path in container.walk() if not is_description(container, path)), 2))
    return first_two[0] if len(first_two) == 1 else key


def _warn_of_repeated_files(source: Source) -> None:
    for leaf in source.leaves():
        for file, count in Counter(leaf.files).most_common(1):
            if count > 1:
                warnings.warn(
                    f"{file} is listed {count} times, so its rows repeat. "
                    "To draw rows more often, give their source a `weight`.",
                    stacklevel=4,
                )
