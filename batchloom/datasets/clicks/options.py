"""Checking and parsing the options of click histories. Several take SIM's own syntax, such as "0:400,500:900"."""

import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from batchloom.config_values import plain
from batchloom.datasets.clicks.shards import FIELDS
from batchloom.errors import check_choice, check_integer, listed

SEARCHED_FIELDS = {"cate": ("cate",), "all": FIELDS}  # those that each `search_mode` compares
_CROSS_NAMES = ("item_item", "item_cate", "cate_item", "cate_cate")  # <candidate's field>_<history's field>
_MAX_MODULUS = 2**63 - 1  # so that a crossed id fits int64


class CrossFeature(NamedTuple):
    """The product of one id of the candidate with one id of each event in its history, modulo a size."""

    candidate_field: str
    history_field: str
    modulus: int


def check_click_options(
    seq_len: object, long_seq_split: object, search_mode: object, cross_feature: object, legacy_keys: object
) -> None:
    """Raise `ValueError` for an option that is wrong whatever the shards hold."""
    check_integer("seq_len", seq_len, least=None)
    if search_mode != "":  # which means no search, as None does
        check_choice("search_mode", search_mode, (None, *SEARCHED_FIELDS))
    check_choice("legacy_keys", legacy_keys, (False, True))
    parse_search_ranges(long_seq_split)
    parse_crosses(cross_feature)


def parse_search_ranges(long_seq_split: Any) -> list[slice]:
    """The union of the ranges of columns, as sorted slices that do not overlap."""
    pairs = _split_into_pairs(long_seq_split, first_type=int)
    for number, pair in enumerate(pairs, start=1):
        if not _is_pair(pair, first_type=int) or not 0 <= pair[0] < pair[1]:
            # The message says "quoted" because YAML reads an unquoted 10:50 as a number in base 60.
            raise ValueError(
                f"long_seq_split={long_seq_split!r} is not valid: part {number} is not a range of columns with "
                "0 <= start < stop. Give a quoted '0:400,500:900', or [[0, 400], [500, 900]]."
            )

    union: list[slice] = []
    for start, stop in sorted(pairs):
        if union and start <= union[-1].stop:
            union[-1] = slice(union[-1].start, max(stop, union[-1].stop))
        else:
            union.append(slice(start, stop))
    return union


def parse_crosses(cross_feature: Any) -> dict[str, CrossFeature]:
    """The crossed features, by their keys in a batch."""
    crosses: dict[str, CrossFeature] = {}
    for number, pair in enumerate(_split_into_pairs(cross_feature, first_type=str), start=1):
        if problem := _problem_with_cross(pair, earlier_names=crosses):
            raise ValueError(f"cross_feature={cross_feature!r} is not valid: part {number} {problem}.")
        name, modulus = pair
        candidate_field, history_field = name.split("_")
        crosses[name] = CrossFeature(candidate_field, history_field, modulus)
    return crosses


def _problem_with_cross(pair: Any, earlier_names: Container[str]) -> str | None:
    if not _is_pair(pair, first_type=str):
        return "is not a name and a modulus. Give 'item_cate:1000,cate_item:800', or a list of such parts"
    name, modulus = pair
    if name not in _CROSS_NAMES:
        return f"has the unknown name {name!r}. Choose from {listed(_CROSS_NAMES)}"
    if not 0 < modulus <= _MAX_MODULUS:
        return "needs a modulus from 1 to 2**63 - 1"
    if name in earlier_names:
        return f"repeats {name!r}, which is one key of the batch. Keep one"
    return None


def _split_into_pairs(value: Any, first_type: type) -> list[Any]:
    """Turn "a:1,b:2", ["a:1", "b:2"] or {"a": 1, "b": 2} into [["a", 1], ["b", 2]]. A lone pair needs no outer list.

    A part that is no pair is passed on, for the caller to refuse.
    """
    value = plain(value)
    if value is None or value == "":
        return []
    if isinstance(value, Mapping):
        return [list(pair) for pair in value.items()]
    if _is_pair(value, first_type):
        return [value]

    if isinstance(value, str):
        parts = value.split(",")
    elif isinstance(value, list):
        parts = value
    else:
        parts = [value]
    return [_split_at_colons(part) if isinstance(part, str) else part for part in parts]


def _split_at_colons(text: str) -> list[int | str]:
    words = [word.strip() for word in text.split(":")]
    return [int(word) if re.fullmatch("[0-9]+", word) else word for word in words]


def _is_pair(value: Any, first_type: type) -> bool:
    """Whether it is a list of one value of `first_type` and one integer."""
    return isinstance(value, list) and [type(item) for item in value] == [first_type, int]
