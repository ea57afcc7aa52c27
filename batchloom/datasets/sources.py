"""A source (paths, lists, and mappings with options) as a tree with its files, and how often each part is drawn."""

import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

from batchloom.config_values import launch_folder, plain, with_split_name
from batchloom.datasets.conditions import parse_where
from batchloom.errors import DataError, check_choice, listed
from batchloom.formats.detection import find_files, is_array_file
from batchloom.formats.objects import NamedArrays
from batchloom.ranges import Ints, edges_of, ints
from batchloom.sampling.layout import Layout
from batchloom.storage.parallel import parallel_map_if_slow
from batchloom.storage.urls import Url

_TABLE_OF_SPLIT = re.compile(r"(train|val|valid|validation|test)([-_].*)?\.(parquet|arrow)\b")
_DATA_KEYS = ("path", "join", "arrays")  # a mapping has one of them
SOURCE_KEYS = (
    "path",
    "join",
    "arrays",
    "weight",
    "share",
    "fields",
    "rows",
    "groups",
    "where",
    "concatenate",
    "episodes",
    "table",
)


@dataclass
class Source:
    """A node in the tree of a source. A leaf has `files` or `join`, and any other node has `children`."""

    files: list[str] = field(default_factory=list)
    join: dict[str, list[str]] = field(default_factory=dict)  # for each field, the files that hold it
    children: list["Source"] = field(default_factory=list)

    # Inherited by the nodes below.
    fields: Any = None
    groups: Any = None
    table: Any = None
    weight: float = 1.0  # its own, times that of the nodes above
    weight_id: int | None = None  # the same for all nodes that have their weight from one mapping

    # For this node as a whole.
    share: float | None = None  # as written; `mixture_of` works out what part of an epoch that is
    rows: Any = None
    where: Any = None
    concatenate: bool = False
    episodes: Any = None

    def leaves(self) -> Iterator["Source"]:
        """The leaves under this node, in the order of their rows."""
        if not self.children:
            yield self
        for child in self.children:
            yield from child.leaves()

    def concatenating(self) -> Iterator["Source"]:
        """The outermost nodes that have `concatenate`. The files of each are one episode."""
        if self.concatenate:
            yield self
        else:
            for child in self.children:
                yield from child.concatenating()

    def __str__(self) -> str:
        """How messages name the source."""
        leaf = next(self.leaves())
        files = leaf.files if leaf.files else next(iter(leaf.join.values()))
        if len(files) > 1 or len(self.children) > 1:
            return f"{files[0]} and the files after it"
        return str(files[0])


def is_source_mapping(value: object) -> bool:
    """Whether this is the mapping of one source, as opposed to a mapping from names to several."""
    return isinstance(value, Mapping) and any(key in value for key in _DATA_KEYS)


def with_arrays_as(change: Callable[[Any], Any], source: Any) -> Any:
    """A source as the user wrote it, or several by name, with something else for each object in its `arrays`."""

    def changed(value: Any, in_arrays: bool) -> Any:
        if type(value) is dict:
            return {key: changed(item, in_arrays or key == "arrays") for key, item in value.items()}
        if in_arrays:
            return value if value is None else change(value)
        return [changed(item, False) for item in value] if type(value) is list else value

    return changed(plain(source), False)


def parse_source(
    source: Any,
    split: str,
    fields: Any = None,
    keys: Collection[str] = SOURCE_KEYS,
    is_data: Callable[[str], bool] = is_array_file,
) -> Source:
    """Check a source as the user wrote it, and find its files.

    Args:
        source: A path, folder, glob, list file, list of sources, or mapping with `path`, `join` or `arrays`.
        split: What `{split}` stands for in paths.
        fields: The `fields` of those sources that have none of their own.
        keys: The keys that its mappings may have.
        is_data: Tells by its path whether a file holds data.
    """
    parser = _SourceParser(split, keys, is_data)
    root = parser.parse(plain(source), parent=Source(fields=plain(fields)))
    if not any(leaf.weight for leaf in root.leaves()):
        raise ValueError("Every source has weight 0. Give at least one a positive `weight`.")
    return root


class _SourceParser:
    """The recursion of `parse_source`, with what stays the same throughout."""

    def __init__(self, split: str, keys: Collection[str], is_data: Callable[[str], bool]) -> None:
        self._split = split
        self._keys = keys
        self._is_data = is_data
        self._folder = launch_folder()
        self._weight_ids = itertools.count()
        self._array_ids = itertools.count()

    def parse(self, value: Any, parent: Source) -> Source:
        node = Source(fields=parent.fields, groups=parent.groups, weight=parent.weight, weight_id=parent.weight_id)
        node.table = parent.table
        if isinstance(value, str) and value:
            node.files = self._find_files(value, node.table)
        elif isinstance(value, list) and value:
            node.children = self._parse_list(value, node)
        elif isinstance(value, Mapping):
            self._parse_mapping(value, node)
        else:
            raise ValueError(
                f"{value!r:.100} is not a source. Give a path, folder, glob, list file, list of sources, "
                "or a mapping with `path`. An array goes into {'arrays': {'x': array}}."
            )
        return node

    def _find_files(self, path: str, table: Any) -> list[str]:
        if not isinstance(path, Url):
            path = with_split_name(path, self._split)
        table_path = str(table.get("path")) if isinstance(table, Mapping) else ""
        files = find_files(path, self._is_data, self._folder, ranked=True, table=table_path)
        _check_one_split(files)
        return files

    def _parse_list(self, items: list[Any], parent: Source) -> list[Source]:
        if all(isinstance(item, str) for item in items):
            return parallel_map_if_slow(lambda path: self.parse(path, parent), items)
        return [self.parse(item, parent) for item in items]

    def _parse_mapping(self, mapping: Mapping[str, Any], node: Source) -> None:
        """Fill in `node`. A key whose value is None counts as left out."""
        _check_mapping(mapping, self._keys)
        options = {key: value for key, value in mapping.items() if value is not None}

        if "weight" in options:
            node.weight *= float(options["weight"])
            node.weight_id = next(self._weight_ids)
        if "share" in options:
            node.share = float(options["share"])
        node.fields = options.get("fields", node.fields)
        node.groups = options.get("groups", node.groups)
        node.table = options.get("table", node.table)
        node.episodes = options.get("episodes")
        node.rows = options.get("rows")
        node.where = options.get("where")
        node.concatenate = bool(options.get("concatenate"))

        if "path" in options:
            node.children = [self.parse(options["path"], node)]
        elif "arrays" in options:
            node.files = [NamedArrays.of(f"arrays[{next(self._array_ids)}]", options["arrays"])]
        else:
            node.join = {key: self._joined_files(key, paths) for key, paths in options["join"].items()}

    def _joined_files(self, key: str, value: Any) -> list[str]:
        paths = value if isinstance(value, list) else [value]
        if not all(isinstance(path, str) for path in paths):
            raise ValueError(f"join[{key!r}] must be paths. Put other keys beside `join`, and arrays in `fields`.")
        source = self.parse(value, parent=Source())
        return [file for leaf in source.leaves() for file in leaf.files]


def _check_one_split(files: list[str]) -> None:
    """A folder from the Hub has the tables of all its splits side by side."""
    by_split = {match[1]: file for file in reversed(files) if (match := _TABLE_OF_SPLIT.match(os.path.basename(file)))}
    if "train" in by_split and len(by_split) > 1:
        train = by_split.pop("train")
        other = by_split.popitem()[1]
        raise DataError(
            f"{other}: its name says that it is held out, but one source has it with {os.path.basename(train)}. "
            "Give each split a glob, such as train*. To read both, list two globs.",
            file=other,
        )


def _check_mapping(mapping: Mapping[str, Any], keys: Collection[str]) -> None:
    unknown = [key for key in mapping if key not in keys]
    if unknown and "arrays" in keys and all(hasattr(mapping[key], "shape") for key in unknown):
        raise ValueError(f"A source has the arrays {listed(unknown)} as keys. Give them as {{'arrays': {{...}}}}.")
    if unknown:
        may_be_fields = "join" in keys and not is_source_mapping(mapping)
        advice = " For a file for each field, give {'join': {'x': 'x.npy', 'y': 'y.npy'}}." if may_be_fields else ""
        raise ValueError(f"A source has the unknown key {listed(unknown)}. Its keys can be {listed(keys)}.{advice}")

    if sum(mapping.get(key) is not None for key in _DATA_KEYS) != 1:
        raise ValueError(f"A source needs either `path` or `join` or `arrays`, but has {listed(mapping)}.")
    if mapping.get("join") is not None and not (isinstance(mapping["join"], Mapping) and mapping["join"]):
        raise ValueError("`join` must map each field to its files, as in {'x': 'images.h5', 'y': 'labels.npy'}.")

    parse_where(mapping.get("where"))  # so that a malformed one is refused before its files are opened
    check_choice("concatenate", mapping.get("concatenate"), (None, False, True))

    _check_amount("weight", mapping.get("weight"))
    _check_amount("share", mapping.get("share"))
    if mapping.get("weight") is not None and mapping.get("share") is not None:
        raise ValueError("A source has both `weight` and `share`. Use one of the two for all sources.")


def _check_amount(key: str, amount: object) -> None:
    if amount is None:
        return
    if not (isinstance(amount, Real) and 0 <= float(amount) < math.inf):
        raise ValueError(f"A source has {key}={amount!r}. Give a number that is 0 or more.")


@dataclass(frozen=True, eq=False)
class SourceMixture:
    """A source divided into parts, each with a weight or each with a share."""

    leaf_edges: Ints  # part i has the source's leaves from `leaf_edges[i]` up to `leaf_edges[i + 1]`
    amounts: list[float]  # the weight or the share of each part
    by_share: bool

    @property
    def weighted(self) -> bool:
        """Whether an epoch may differ from one pass over every sample."""
        return self.by_share or any(amount != 1 for amount in self.amounts)

    def applied_to(self, layout: Layout, counts: Ints, epoch_samples: int | None = None) -> Layout:
        """The layout with this mixture. `counts` has the number of samples in each part."""
        if self.weighted:
            sources = tuple(zip(counts.tolist(), self.amounts, strict=True))
            layout = replace(layout, sources=sources, by_share=self.by_share)
        return layout.with_epoch_samples(epoch_samples)


class _SharedPart(NamedTuple):
    """A source that is drawn from as one, and its share of the whole."""

    source: Source
    share: float


def mixture_of(source: Source) -> SourceMixture:
    """Work out the parts from the `weight` or `share` at every level of the source."""
    leaves = list(source.leaves())
    if not _has_shares(source):
        return _mixture_by_weight(leaves)

    for leaf in leaves:
        if leaf.weight != 1:
            raise ValueError(f"{leaf}: it has a `weight`, but sources here have a `share`. Use one of the two for all.")
    parts = _shared_parts(source)
    leaf_counts = [len(list(part.source.leaves())) for part in parts]
    return SourceMixture(edges_of(leaf_counts), [part.share for part in parts], by_share=True)


def _mixture_by_weight(leaves: Sequence[Source]) -> SourceMixture:
    """Each leaf is a part, except that leaves with one fractional weight are one part together.

    A fractional weight is rounded, so it must count a list of paths as one. A whole one gives the same rows either
    way, and saved orders have each of its paths apart.
    """
    leaf_edges = [0]
    weights = []
    for stop, leaf in enumerate(leaves, start=1):
        next_has_same_weight = stop < len(leaves) and leaves[stop].weight_id == leaf.weight_id
        if leaf.weight.is_integer() or not next_has_same_weight:
            leaf_edges.append(stop)
            weights.append(leaf.weight)
    return SourceMixture(ints(leaf_edges), weights, by_share=False)


def _has_shares(source: Source) -> bool:
    return source.share is not None or any(map(_has_shares, source.children))


def _shared_parts(source: Source) -> list[_SharedPart]:
    """All the files under a share are one part, unless shares further down divide it."""
    if not any(map(_has_shares, source.children)):
        if source.share is None:
            raise ValueError(f"{source}: it has no `share`, but other sources have. Give one to all sources or none.")
        return [_SharedPart(source, source.share)]

    parts = [part for child in source.children for part in _shared_parts(child)]
    total = sum(part.share for part in parts)
    if total == 0 and source.share != 0:
        raise ValueError(f"{source}: every source here has share 0. Give at least one a positive `share`.")
    if source.share is None or total == 0:
        return parts

    scale = source.share / total
    return [_SharedPart(part.source, part.share * scale) for part in parts]
