"""`dataset.cfg`: which files each split draws from, and how often."""

import json
import math
import os
from dataclasses import dataclass
from typing import Any

from batchloom.errors import DataError, listed
from batchloom.formats.detection import format_of
from batchloom.formats.paths import decode_text
from batchloom.sizes import MIB

SPLITS = ("train", "valid", "test")
_MAX_BYTES = 64 * MIB
_MAX_FACTOR = 1e9
_ENTRY = '[filename, sampling_factor, fallback_sr, fallback_max_freq], such as ["speech.hdf5", 1]'


@dataclass(frozen=True)
class Entry:
    place: str  # where the config names it, for messages
    path: str
    factor: float
    fallback_sr: int | None
    fallback_max_freq: int | None


def read_config(path: str, data_dir: str, split: str) -> list[Entry]:
    """The entries of one split. Their files exist, and those with a factor of 0 are left out."""
    config = _parse(path)
    if not isinstance(config, dict) or not all(name in config for name in SPLITS):
        found = f"the keys {listed(config)}" if isinstance(config, dict) else f"a {type(config).__name__}"
        raise DataError(f"{path}: it must be an object with the keys {listed(SPLITS)}, but it has {found}.")
    if not isinstance(config[split], list):
        raise DataError(f"{path}: {split!r} must be a list of entries, each {_ENTRY}.")
    entries = [
        _entry(f"{path}, entry {number} of {split!r}", given, data_dir) for number, given in enumerate(config[split], 1)
    ]
    entries = [entry for entry in entries if entry.factor]
    for entry in entries:
        if not os.path.isfile(entry.path):
            raise DataError(f"{entry.place}: there is no file {entry.path!r}. Check the name and `data_dir`.")
    return entries


def _parse(path: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if key in seen:
                raise DataError(f"{path}: the key {key!r} comes twice. Put its entries in one list.")
            seen[key] = value
        return seen

    if found := format_of(path):
        raise DataError(f"{path}: it is {found} data. `config` is the JSON file that lists the data files.")
    if os.path.getsize(path) > _MAX_BYTES:
        raise DataError(f"{path}: it is too large to be a dataset.cfg. Check the path.")
    try:
        with open(path, "rb") as stream:
            text = decode_text(stream.read()).lstrip("\ufeff").rstrip("\x1a\0")  # DOS ends a file so
        if not text.strip():
            raise DataError(f"{path}: it is empty. List the files of {listed(SPLITS)} in it, as JSON.")
        return json.loads(text.replace("\r\n", "\n").replace("\r", "\n"), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        raise DataError(
            f"{path}, line {error.lineno}, column {error.colno}: it is not JSON ({error.msg}, near {near!r}). "
            'JSON needs straight "double quotes" and plain spaces, and allows no comments, trailing commas '
            "or single backslashes."
        ) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: it is not JSON text ({error}). Save it as UTF-8.") from None


def _entry(place: str, given: Any, data_dir: str) -> Entry:
    items = [given] if isinstance(given, str) else given
    if not (isinstance(items, list) and 1 <= len(items) <= 4 and isinstance(items[0], str) and items[0]):
        raise DataError(f"{place}: {given!r:.200} is not an entry. Write {_ENTRY}.")
    name, factor, sr, max_freq = items + [None] * (4 - len(items))
    factor = 1 if factor is None else factor
    if type(factor) not in (int, float) or not 0 <= factor <= _MAX_FACTOR:
        raise DataError(f"{place}: the sampling factor {factor!r} is not valid. Give a number from 0 to 1e9, unquoted.")
    spellings = [os.path.join(data_dir, os.path.expanduser(each)) for each in (name, name.replace("\\", "/"))]
    path = next(filter(os.path.isfile, spellings), spellings[0])
    return Entry(place, path, factor, hertz(place, "fallback_sr", sr), hertz(place, "fallback_max_freq", max_freq))


def hertz(place: str, name: str, value: Any) -> int | None:
    """A frequency from a config or an attribute. None and 0 both mean that it is not given."""
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 <= value < 2**31 or value != math.floor(value):
        raise DataError(f"{place}: {name} is {value!r:.100}. Give a whole number of Hz, such as 48000, unquoted.")
    return int(value) or None
