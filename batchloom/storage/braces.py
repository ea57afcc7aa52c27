"""Brace patterns, with which WebDataset's users name their shards: `shard-{000..009}.tar` or `{a,b}.tar`."""

import itertools
import math
import re
from collections.abc import Sequence

from batchloom.errors import DataError
from batchloom.storage.locations import located
from batchloom.storage.urls import Url, is_url, split_query

_MOST_NAMES = 2**20
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")


def expand_braces(text: str) -> list[str]:
    """The names that a pattern stands for, in the order typed. Text without such braces stands for itself.

    >>> expand_braces("{a,b}-{09..10}.tar")
    ['a-09.tar', 'a-10.tar', 'b-09.tar', 'b-10.tar']
    """
    if is_url(text):
        text = located(text)  # so that no error shows its secrets
    path, query = split_query(text.address) if isinstance(text, Url) else (text, "")
    parts = _BRACES.split(path)
    if len(parts) == 1:
        return [text]
    choices = [_choices(part, text) if number % 2 else [part] for number, part in enumerate(parts)]
    _check_count(math.prod(map(len, choices)), text)
    names = ["".join(chosen) + query for chosen in itertools.product(*choices)]
    return [Url(name, text.settings) for name in names] if isinstance(text, Url) else names


def _choices(inside: str, text: str) -> Sequence[str]:
    if "," in inside:
        return inside.split(",")
    ends = inside.split("..")
    first, last = map(int, ends)
    _check_count(abs(last - first) + 1, text)
    width = max(map(len, ends)) if any(len(end) > 1 and end.startswith("0") for end in ends) else 0
    step = 1 if first <= last else -1
    return [str(number).zfill(width) for number in range(first, last + step, step)]


def _check_count(count: int, text: str) -> None:
    if count > _MOST_NAMES:
        raise DataError(f"{text}: its braces name {count:,} files, and at most {_MOST_NAMES:,} are supported.")
