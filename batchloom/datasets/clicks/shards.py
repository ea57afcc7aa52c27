"""Finding the shards of a source, checking their layout, and reading part of a history."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchloom.config_values import launch_folder, plain, with_split_name
from batchloom.datasets.sources import parse_source
from batchloom.errors import DataError, listed
from batchloom.formats.ahead import map_files
from batchloom.formats.array import Array
from batchloom.formats.saved_scans import scanned_once
from batchloom.formats.views import SlicedArray
from batchloom.reading.engine import open_container
from batchloom.storage.locations import is_folder, located

FIELDS = ("item", "cate", "shop", "node", "product", "brand")  # the ids of a candidate, and of each event
HISTORIES = tuple(f"{kind}_{field}" for kind in ("history", "neg_history") for field in FIELDS)
ARRAYS = {key: f"{key}_array" for key in ("source", "target", *HISTORIES)}  # stored names, by the keys they are read as
SOURCE_COLUMNS = ("uid", *FIELDS)  # of `source_array`: the user, then the candidate
_TARGET_COLUMNS = 2  # a click and no click, one-hot

SHARD_ENDING = "_processed.npz"
_SHARD_NAME = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)_processed\.npz", re.DOTALL)


class _ShardName(NamedTuple):
    """The parts of a name like "train_7_processed.npz"."""

    prefix: str
    number: int


def parse_shard_range(value: Any) -> range | None:
    """The numbers of the shards to read, or None for all. The option includes both of its ends."""
    value = plain(value)
    if value is None:
        return None
    is_pair = isinstance(value, list) and [type(end) for end in value] == [int, int]
    if not is_pair or not 0 <= value[0] <= value[1]:
        raise ValueError(f"shard_range={value!r} is not valid. Give the first and the last number, like [0, 160].")
    first, last = value
    return range(first, last + 1)


def find_shards(source: Any, split: str, shard_range: range | None) -> Any:
    """The same source, with each path replaced by the list of its shards in `shard_range`. All of them are checked."""
    parse_source(source, split, keys=("path", "weight", "share", "rows"))  # only to refuse a malformed source
    return _with_shard_lists(plain(source), split, shard_range)


def _with_shard_lists(source: Any, split: str, shard_range: range | None) -> Any:
    if isinstance(source, Mapping):
        return {**source, "path": _with_shard_lists(source["path"], split, shard_range)}
    if isinstance(source, list) and not all(isinstance(item, str) for item in source):
        return [_with_shard_lists(item, split, shard_range) for item in source]

    paths = source if isinstance(source, list) else [source]
    files = [file for path in paths for file in _shards_at(path, split)]
    if shard_range is not None:
        files = _shards_in_range(files, shard_range, split)

    scanned_once(lambda: list(map_files(_check_layout, files)), files, ["the layout of clicks"])
    return files


def _shards_at(path: str, split: str) -> list[str]:
    files = parse_source(path, split).files
    location = located(with_split_name(path, split), launch_folder())
    return _shards_in_folder(location, files) if is_folder(location) else files


def _parse_names(files: list[str]) -> dict[str, _ShardName]:
    """The name of each file that is named like a numbered shard."""
    names = {}
    for file in files:
        if match := _SHARD_NAME.fullmatch(os.path.basename(file)):
            names[file] = _ShardName(match["prefix"], int(match["number"]))
    return names


def _shards_in_folder(folder: str, files: list[str]) -> list[str]:
    """A folder often holds vocabularies too, or the test shards, which must not end up in training."""
    shards = [file for file in files if file.endswith(SHARD_ENDING)]
    if not shards:
        return files
    prefixes = list(dict.fromkeys(name.prefix for name in _parse_names(shards).values()))
    if len(prefixes) > 1:
        example = f"{prefixes[0]}*{SHARD_ENDING}"
        raise DataError(
            f"{folder}: its shards start with different names: {listed(prefixes)}. "
            f"Choose with a glob, like {example!r}."
        )
    return shards


def _shards_in_range(files: list[str], shard_range: range, split: str) -> list[str]:
    """The files whose numbers are in the range. Every number of the range must be there."""
    names = _parse_names(files)
    for file in files:
        if file not in names:
            raise DataError(f"{file}: shard_range needs names like 'train_7_processed.npz'. Rename or drop it.")

    numbers = {name.number for name in names.values()}
    for number in shard_range:
        if number not in numbers:
            path = os.path.join(os.path.dirname(files[0]), f"{names[files[0]].prefix}{number}{SHARD_ENDING}")
            raise DataError(
                f"{path}: shard {number} of shard_range=[{shard_range[0]}, {shard_range[-1]}] is not among the shards "
                f"of `{split}`, which run from {min(numbers)} to {max(numbers)}. Restore it, or change `shard_range`: "
                "it includes both ends."
            )
    return [file for file in files if names[file].number in shard_range]


def _check_layout(file: str) -> None:
    """Refuse a shard unless it has all the arrays, in shapes that agree."""
    with open_container(file) as shard:
        missing = [name for name in ARRAYS.values() if shard.kind(name) != "array"]
        if missing:
            raise DataError(
                f"{file}: this shard lacks {listed(missing)}. It has {listed(shard.walk())}. "
                "Write it again with all the arrays, or leave it out."
            )
        arrays = {key: shard.array(name) for key, name in ARRAYS.items()}

    for array in arrays.values():
        if len(array.shape) != 2 or array.dtype.kind not in "biuf":
            raise array.error(f"it is {array.dtype} of shape {array.shape}, but must be numbers with two axes")

    rows = arrays["source"].shape[0]
    events = arrays["history_item"].shape[1]
    _check_shape(arrays["source"], (rows, len(SOURCE_COLUMNS)), "a user and six fields in each row")
    _check_shape(arrays["target"], (rows, _TARGET_COLUMNS), "two columns for each row of 'source_array'")
    for key in HISTORIES:
        _check_shape(arrays[key], (rows, events), "the rows of 'source_array' and the columns of 'history_item_array'")


def _check_shape(array: Array, shape: tuple[int, int], reason: str) -> None:
    if array.shape != shape:
        raise array.error(f"its shape is {array.shape}, but must be {shape}: {reason}. Write it again")


def trimmed(history: Array, seq_len: int) -> Array:
    """A view of the first `seq_len` columns of a history, or if that is negative of the last."""
    width = history.shape[1]
    count = min(abs(seq_len), width)
    start = 0 if seq_len > 0 else width - count
    return SlicedArray(history, 1, start, start + count)
