"""Reading the description of a source: paths, lists, and mappings with options."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from batchloom.config_values import launch_folder, plain
from batchloom.config_values import relative_to as relative_to
from batchloom.datasets.conditions import parse_where
from batchloom.errors import DataError, check_choice, listed
from batchloom.formats.paths import find_files, is_array_file
from batchloom.io.overlap import overlapped_if_slow
from batchloom.io.urls import Url
from batchloom.sampling.runs import Runs

SOURCE_KEYS = ("path", "join", "weight", "share", "fields", "rows", "groups", "where", "concatenate")


@dataclass
class Source:
    """One of `files`, `join` and `children` is set. `fields` and `groups` are inherited from above."""

    files: list[str] = field(default_factory=list)
    join: dict[str, list[str]] = field(default_factory=dict)
    children: list["Source"] = field(default_factory=list)
    weight: float = 1.0  # times that of the sources above it
    share: float | None = None  # its own. `mixture_of` works out what that comes to
    fields: Any = None
    groups: Any = None
    rows: Any = None
    where: Any = None
    concatenate: bool = False
    weighted_as: int | None = None  # the same for all that have their weight from one mapping

    def leaves(self) -> Iterator["Source"]:
        if not self.children:
            yield self
        for child in self.children:
            yield from child.leaves()

    def __str__(self) -> str:
        leaf = next(self.leaves())
        files = leaf.files or next(iter(leaf.join.values()))
        return files[0] + " and the files after it" * (len(files) > 1 or len(self.children) > 1)


def weighted_ends(leaves: Sequence[Source]) -> list[int]:
    """The places of the leaves with which a weighted source ends.

    A fractional weight is rounded, so it must count a list of paths as one. A whole one gives the same rows either
    way, and saved orders have each of its paths apart.
    """
    ends = []
    for place, leaf in enumerate(leaves):
        goes_on = place + 1 < len(leaves) and leaves[place + 1].weighted_as == leaf.weighted_as
        if leaf.weight.is_integer() or not goes_on:
            ends.append(place)
    return ends


def is_source_mapping(value: object) -> bool:
    """Whether a mapping is one source, not names of several."""
    return isinstance(value, Mapping) and ("path" in value or "join" in value)


def parse_source(
    source: Any,
    split: str,
    fields: Any = None,
    keys: Collection[str] = SOURCE_KEYS,
    is_data: Callable[[str], bool] = is_array_file,
) -> Source:
    """Find the files of a source. `keys` are those that its mappings may have."""
    folder = launch_folder()
    weighted: list[Source] = []

    def parse(value: Any, above: Source) -> Source:
        node = Source(weight=above.weight, fields=above.fields, groups=above.groups, weighted_as=above.weighted_as)
        if isinstance(value, str) and value:
            named = value if isinstance(value, Url) else value.replace("{split}", split)
            node.files = find_files(named, is_data, folder)
        elif isinstance(value, list) and value and all(isinstance(item, str) for item in value):
            node.children = overlapped_if_slow(lambda item: parse(item, node), value)
        elif isinstance(value, list) and value:
            node.children = [parse(item, node) for item in value]
        elif isinstance(value, Mapping):
            _check_mapping(value, keys)
            if value.get("weight") is not None:
                node.weight *= float(value["weight"])
                node.weighted_as = len(weighted)
                weighted.append(node)
            node.share = None if value.get("share") is None else float(value["share"])
            node.rows = value.get("rows")
            node.where = value.get("where")
            node.concatenate = value.get("concatenate") or False
            node.fields = node.fields if value.get("fields") is None else value["fields"]
            node.groups = node.groups if value.get("groups") is None else value["groups"]
            if value.get("path") is not None:
                node.children = [parse(value["path"], node)]
            else:
                node.join = {key: joined(key, part) for key, part in value["join"].items()}
        else:
            raise ValueError(
                f"{value!r} is not a source. Give a path, folder, glob, list file, list of sources, "
                "or a mapping with `path`."
            )
        return node

    def joined(key: str, part: Any) -> list[str]:
        paths = part if isinstance(part, list) else [part]
        if not all(isinstance(path, str) for path in paths):
            raise ValueError(f"join[{key!r}] must be paths. Put other keys beside `join`, and arrays in `fields`.")
        return [file for leaf in parse(part, Source()).leaves() for file in leaf.files]

    root = parse(plain(source), Source(fields=plain(fields)))
    if not any(leaf.weight for leaf in root.leaves()):
        raise ValueError("Every source has weight 0. Give at least one a positive `weight`.")
    return root


def _check_mapping(value: Mapping[str, Any], keys: Collection[str]) -> None:
    if unknown := [key for key in value if key not in keys]:
        raise ValueError(f"A source has the unknown key {listed(unknown)}. Its keys can be {listed(keys)}.")
    if (value.get("path") is None) == (value.get("join") is None):
        raise ValueError(f"A source needs either `path` or `join`, but has {listed(value)}.")
    if value.get("join") is not None and not (isinstance(value["join"], Mapping) and value["join"]):
        raise ValueError("`join` must map each field to its files, as in {'x': 'images.h5', 'y': 'labels.npy'}.")
    parse_where(value.get("where"))
    check_choice("concatenate", value.get("concatenate"), (None, False, True))
    for key in ("weight", "share"):
        amount = value.get(key)
        if amount is not None and not (isinstance(amount, Real) and 0 <= float(amount) < math.inf):
            raise ValueError(f"A source has {key}={amount!r}. Give a number that is 0 or more.")
    if value.get("weight") is not None and value.get("share") is not None:
        raise ValueError("A source has both `weight` and `share`. Use one of the two for all sources.")


def choose_rows(rows: Any, total: int, source: Source) -> Runs:
    """The rows that a source's `rows` names among its `total`, in file order."""
    if isinstance(rows, str):
        try:
            if ":" not in rows:
                raise ValueError
            rows = slice(*(int(part) if part.strip() else None for part in rows.split(":")))
        except (ValueError, TypeError):
            raise ValueError(f"rows={rows!r} is not a slice like '0:5000'.") from None
    if isinstance(rows, slice):
        if rows.step == 0 or not all(isinstance(n, Integral | None) for n in (rows.start, rows.stop, rows.step)):
            raise ValueError(f"rows={rows!r} needs whole numbers, and a step that is not 0.")
        if any(end is not None and not -total <= end <= total for end in (rows.start, rows.stop)):
            asked = f"{rows.start or 0}:{'' if rows.stop is None else rows.stop}"
            raise DataError(f"{source}: `rows` {asked} is out of range for its {total} rows. Shorten it.")
        chosen = range(total)[rows]
        ascending = chosen if chosen.step > 0 else chosen[::-1]
        return Runs([ascending.start], [len(ascending)], steps=[min(ascending.step, max(1, total))])
    if not isinstance(rows, Sequence) and not hasattr(rows, "__array__"):
        # YAML reads an unquoted 10:50 as a number in base 60.
        raise ValueError(f"rows={rows!r} must be a slice, a quoted '0:5000', indices or a boolean mask.")
    indices = np.asarray(rows)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "biu"):
        raise ValueError(f"`rows` must be flat integers or booleans, not {indices.dtype} of shape {indices.shape}.")
    if indices.dtype.kind == "b":
        if len(indices) != total:
            raise DataError(f"{source}: the mask in `rows` has {len(indices)} entries for {total} rows. Match them.")
        return Runs.of(np.flatnonzero(indices))
    indices = indices.astype(np.int64)
    if (outside := indices[(indices < -total) | (indices >= total)]).size:
        raise DataError(f"{source}: `rows` has {outside[0]}, out of range for its {total} rows. Remove it.")
    indices = np.sort(np.where(indices < 0, indices + total, indices))
    if (twice := indices[1:][np.diff(indices) == 0]).size:
        raise ValueError(f"`rows` names row {twice[0]} twice. To repeat rows, give the source a `weight`.")
    return Runs.of(indices)
