"""Finding the shards of a source, checking their layout, and reading part of a history."""

import os
import re
from collections.abc import Mapping
from typing import Any

from batchloom.config_values import launch_folder, plain
from batchloom.datasets.metadata_progress import with_progress
from batchloom.datasets.sources import parse_source
from batchloom.errors import DataError, listed
from batchloom.formats.ahead import side_by_side
from batchloom.formats.array import Array
from batchloom.formats.detection import open_container
from batchloom.formats.views import SlicedArray
from batchloom.io.locations import is_folder, located

FIELDS = ("item", "cate", "shop", "node", "product", "brand")
HISTORIES = tuple(f"{kind}_{field}" for kind in ("history", "neg_history") for field in FIELDS)
ARRAYS = {key: f"{key}_array" for key in ("source", "target", *HISTORIES)}  # by the keys that they are read under

SHARD_ENDING = "_processed.npz"
_SHARD_NAME = re.compile(r"(.*?)(\d+)_processed\.npz", re.DOTALL)


def parse_shard_range(value: Any) -> range | None:
    if (value := plain(value)) is None:
        return None
    if not (isinstance(value, list) and [type(end) for end in value] == [int, int] and 0 <= value[0] <= value[1]):
        raise ValueError(f"shard_range={value!r} is not valid. Give the first and the last number, like [0, 160].")
    return range(value[0], value[1] + 1)


def find_shards(source: Any, split: str, wanted: range | None) -> Any:
    """The source with each of its paths replaced by the shards there that are wanted, all of them checked."""
    parse_source(source, split, keys=("path", "weight", "share", "rows"))

    def files_of(value: Any) -> list[str]:
        if isinstance(value, list):
            return [file for item in value for file in files_of(item)]
        files = parse_source(value, split).files
        path = located(value.replace("{split}", split), launch_folder())
        return _shards_in_folder(path, files) if is_folder(path) else files

    def replaced(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {**value, "path": replaced(value["path"])}
        if isinstance(value, list) and not all(isinstance(item, str) for item in value):
            return [replaced(item) for item in value]
        files = files_of(value) if wanted is None else _in_range(files_of(value), wanted, split)
        for _ in zip(side_by_side(_check_layout, files), with_progress(files), strict=True):
            pass
        return files

    return replaced(plain(source))


def _named(files: list[str]) -> dict[str, re.Match[str]]:
    return {file: match for file in files if (match := _SHARD_NAME.fullmatch(os.path.basename(file)))}


def _shards_in_folder(folder: str, files: list[str]) -> list[str]:
    """A folder often holds vocabularies too, or the test shards, which must not end up in training."""
    shards = [file for file in files if file.endswith(SHARD_ENDING)]
    if len(series := dict.fromkeys(match[1] for match in _named(shards).values())) > 1:
        raise DataError(
            f"{folder}: its shards start with different names: {listed(series)}. "
            f"Choose with a glob, like {str(next(iter(series))) + '*' + SHARD_ENDING!r}."
        )
    return shards or files


def _in_range(files: list[str], wanted: range, split: str) -> list[str]:
    named = _named(files)
    if unnumbered := [file for file in files if file not in named]:
        raise DataError(f"{unnumbered[0]}: shard_range needs names like 'train_7_processed.npz'. Rename or drop it.")
    numbers = {int(match[2]) for match in named.values()}
    if (missing := next((number for number in wanted if number not in numbers), None)) is not None:
        path = os.path.join(os.path.dirname(files[0]), f"{named[files[0]][1]}{missing}_processed.npz")
        raise DataError(
            f"{path}: shard {missing} of shard_range=[{wanted[0]}, {wanted[-1]}] is not among the shards of "
            f"`{split}`, which run from {min(numbers)} to {max(numbers)}. Restore it, or change `shard_range`: "
            "it includes both ends."
        )
    return [file for file in files if int(named[file][2]) in wanted]


def _check_layout(file: str) -> None:
    with open_container(file) as shard:
        if missing := [name for name in ARRAYS.values() if shard.kind(name) != "array"]:
            raise DataError(
                f"{file}: this shard lacks {listed(missing)}. It has {listed(shard.walk())}. "
                "Write it again with all the arrays, or leave it out."
            )
        arrays = {key: shard.array(name) for key, name in ARRAYS.items()}
    for array in arrays.values():
        if len(array.shape) != 2 or array.dtype.kind not in "biuf":
            raise array.error(f"it is {array.dtype} of shape {array.shape}, but must be numbers with two axes")
    rows, events = arrays["source"].shape[0], arrays["history_item"].shape[1]
    for key, array in arrays.items():
        width, reason = {
            "source": (1 + len(FIELDS), "a user and six fields in each row"),
            "target": (2, "two columns for each row of 'source_array'"),
        }.get(key, (events, "the rows of 'source_array' and the columns of 'history_item_array'"))
        if array.shape != (rows, width):
            raise array.error(f"its shape is {array.shape}, but must be {(rows, width)}: {reason}. Write it again")


def trimmed(history: Array, seq_len: int) -> Array:
    """The first `seq_len` columns of a history, or if it is negative the last."""
    width = history.shape[1]
    kept = min(abs(seq_len), width)
    first = 0 if seq_len > 0 else width - kept
    return SlicedArray(history, 1, first, first + kept)
