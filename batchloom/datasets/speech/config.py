"""Reading DeepFilterNet's `dataset.cfg`, which says which files each split draws from, and how often."""

import functools
import json
import math
import os
from dataclasses import dataclass
from typing import Any

from batchloom.errors import DataError, listed
from batchloom.formats.detection import format_of
from batchloom.sizes import MIB
from batchloom.storage.list_files import decode_text

SPLITS = ("train", "valid", "test")

_MAX_CONFIG_BYTES = 64 * MIB  # a larger file is refused without being read
_MAX_FACTOR = 1e9
_MAX_HERTZ = 2**31 - 1
_QUOTED_CHARACTERS = 20  # on each side of a syntax error
_ENTRY_ITEMS = 4  # of which only the first is required
_ENTRY_SYNTAX = '[filename, sampling_factor, fallback_sr, fallback_max_freq], such as ["speech.hdf5", 1]'


@dataclass(frozen=True)
class ConfigEntry:
    """One file of a split. The fallbacks stand in for attributes that the file lacks."""

    location: str  # where the config names it, for messages
    path: str
    factor: float  # how many times each of its recordings counts
    fallback_sr: int | None
    fallback_max_freq: int | None


def read_config(path: str, data_dir: str, split: str) -> list[ConfigEntry]:
    """The entries of one split. Their files exist, and those with a factor of 0 are left out."""
    config = _read_json(path)
    if not isinstance(config, dict) or not all(name in config for name in SPLITS):
        content = f"the keys {listed(config)}" if isinstance(config, dict) else f"a {type(config).__name__}"
        raise DataError(f"{path}: it must be an object with the keys {listed(SPLITS)}, but it has {content}.")
    if not isinstance(config[split], list):
        raise DataError(f"{path}: {split!r} must be a list of entries, each {_ENTRY_SYNTAX}.")

    entries = []
    for number, value in enumerate(config[split], start=1):
        entry = _parse_entry(f"{path}, entry {number} of {split!r}", value, data_dir)
        if entry.factor:
            entries.append(entry)

    for entry in entries:
        if not os.path.isfile(entry.path):
            raise DataError(f"{entry.location}: there is no file {entry.path!r}. Check the name and `data_dir`.")
    return entries


def parse_hertz(location: str, name: str, value: Any) -> int | None:
    """A frequency from a config or an attribute. None and 0 both mean that it is not given, and return None."""
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 <= value <= _MAX_HERTZ or value != math.floor(value):
        raise DataError(f"{location}: {name} is {value!r:.100}. Give a whole number of Hz, such as 48000, unquoted.")
    return int(value) if value else None


def _read_json(path: str) -> Any:
    if os.path.isdir(path):
        raise DataError(f"{path}: it is a directory. `config` is the JSON file that lists the data files.")
    if data_format := format_of(path):
        raise DataError(f"{path}: it is {data_format} data. `config` is the JSON file that lists the data files.")
    if os.path.getsize(path) > _MAX_CONFIG_BYTES:
        raise DataError(f"{path}: it is too large to be a dataset.cfg. Check the path.")

    try:
        with open(path, "rb") as stream:
            text = decode_text(stream.read()).lstrip("\ufeff").rstrip("\x1a\0")  # some editors mark both ends twice
        if not text.strip():
            raise DataError(f"{path}: it is empty. List the files of {listed(SPLITS)} in it, as JSON.")
        return json.loads(text, object_pairs_hook=functools.partial(_dict_without_repeats, path))
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - _QUOTED_CHARACTERS) : error.pos + _QUOTED_CHARACTERS]
        raise DataError(
            f"{path}, line {error.lineno}, column {error.colno}: it is not JSON ({error.msg}, near {near!r}). "
            'JSON needs straight "double quotes" and plain spaces, and allows no comments, trailing commas '
            "or single backslashes."
        ) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: it is not JSON text ({error}). Save it as UTF-8.") from None


def _dict_without_repeats(path: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a key that comes twice, where `json` would keep only its last value."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise DataError(f"{path}: the key {key!r} comes twice. Put its entries in one list.")
        values[key] = value
    return values


def _parse_entry(location: str, value: Any, data_dir: str) -> ConfigEntry:
    items: Any = [value] if isinstance(value, str) else value
    has_valid_length = isinstance(items, list) and 1 <= len(items) <= _ENTRY_ITEMS
    if not has_valid_length or not isinstance(items[0], str) or not items[0]:
        raise DataError(f"{location}: {value!r:.200} is not an entry. Write {_ENTRY_SYNTAX}.")

    omitted = [None] * (_ENTRY_ITEMS - len(items))
    name, factor, sr, max_freq = items + omitted
    if factor is None:
        factor = 1
    if type(factor) not in (int, float) or not 0 <= factor <= _MAX_FACTOR:
        raise DataError(
            f"{location}: the sampling factor {factor!r} is not valid. Give a number from 0 to 1e9, unquoted."
        )

    return ConfigEntry(
        location=location,
        path=_data_path(name, data_dir),
        factor=factor,
        fallback_sr=parse_hertz(location, "fallback_sr", sr),
        fallback_max_freq=parse_hertz(location, "fallback_max_freq", max_freq),
    )


def _data_path(name: str, data_dir: str) -> str:
    """The path of a file that the config names. Backslashes count as separators if only that finds the file."""
    as_written = os.path.join(data_dir, os.path.expanduser(name))
    with_slashes = os.path.join(data_dir, os.path.expanduser(name.replace("\\", "/")))
    if not os.path.isfile(as_written) and os.path.isfile(with_slashes):
        return with_slashes
    return as_written
