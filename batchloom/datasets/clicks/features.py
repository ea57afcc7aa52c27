"""Search masks and crossed ids: their options, and their arithmetic on whole batches."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchloom.config_values import plain
from batchloom.datasets.clicks.shards import FIELDS
from batchloom.datasets.collation import Samples
from batchloom.errors import listed

SEARCHED = {"cate": ("cate",), "all": FIELDS}  # the fields that each `search_mode` compares
_CROSSES = ("item_item", "item_cate", "cate_item", "cate_cate")


class Cross(NamedTuple):
    candidate: str
    history: str
    modulus: int


def _pairs(value: Any, first: type) -> list[Any]:
    """The parts of `"a:b,c:d"`, or of a list, each as `[a, b]` if it is that. A lone pair needs no list around it."""
    value = plain(value)
    if value is None or value == "":
        return []
    if isinstance(value, Mapping):
        return [list(pair) for pair in value.items()]
    parts = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
    if [type(part) for part in parts] == [first, int]:
        return [parts]

    def number_or_name(text: str) -> int | str:
        return int(text) if re.fullmatch(r"\s*[0-9]+\s*", text) else text.strip()

    return [list(map(number_or_name, part.split(":"))) if isinstance(part, str) else part for part in parts]


def _is_pair(part: Any, first: type) -> bool:
    return isinstance(part, list) and [type(item) for item in part] == [first, int]


def parse_ranges(value: Any) -> list[slice]:
    """The union of the ranges in `long_seq_split`, as slices that do not overlap."""
    pairs = _pairs(value, int)
    for number, pair in enumerate(pairs, 1):
        if not _is_pair(pair, int) or not 0 <= pair[0] < pair[1]:
            # YAML reads an unquoted 10:50 as a number in base 60.
            raise ValueError(
                f"long_seq_split={value!r} is not valid: part {number} is not a range of columns with "
                "0 <= start < stop. Give a quoted '0:400,500:900', or [[0, 400], [500, 900]]."
            )
    union: list[slice] = []
    for start, stop in sorted(pairs):
        if union and start <= union[-1].stop:
            last = union.pop()
            start, stop = last.start, max(stop, last.stop)
        union.append(slice(start, stop))
    return union


def parse_crosses(value: Any) -> dict[str, Cross]:
    crosses: dict[str, Cross] = {}
    for number, pair in enumerate(_pairs(value, str), 1):
        if not _is_pair(pair, str):
            fault = "is not a name and a modulus. Give 'item_cate:1000,cate_item:800', or a list of such parts"
        elif pair[0] not in _CROSSES:
            fault = f"has the unknown name {pair[0]!r}. Choose from {listed(_CROSSES)}"
        elif not 0 < pair[1] < 2**63:
            fault = "needs a modulus from 1 to 2**63 - 1"
        elif pair[0] in crosses:
            fault = f"repeats {pair[0]!r}, which is one key of the batch. Keep one"
        else:
            candidate, history = pair[0].split("_")
            crosses[pair[0]] = Cross(candidate, history, pair[1])
            continue
        raise ValueError(f"cross_feature={value!r} is not valid: part {number} {fault}.")
    return crosses


def search_mask(batch: Samples, fields: Sequence[str], ranges: Sequence[slice]) -> np.ndarray:
    """Which events are real and, inside the ranges, share one of these fields with the candidate."""
    mask = batch["history_item"] > 0
    for columns in ranges if fields else ():
        shared = np.zeros_like(mask[:, columns])
        for field in fields:
            shared |= batch[f"history_{field}"][:, columns] == batch[field][:, None]
        mask[:, columns] &= shared
    return mask


def product_modulo(left: np.ndarray, right: np.ndarray, modulus: int) -> np.ndarray:
    """`left * right % modulus` as Python's integers give it, for whole numbers of any dtype, in int64."""
    left, right, divisor = _residues(left, modulus), _residues(right, modulus), np.uint64(modulus)
    spare = 64 - modulus.bit_length()
    if spare >= 32:
        return _remainder(left * right, divisor).view(np.int64)
    # Long multiplication, in digits so short that a residue times a digit fits 64 bits.
    total, base = np.zeros(np.broadcast_shapes(left.shape, right.shape), np.uint64), np.uint64(2**spare)
    for shift in reversed(range(0, modulus.bit_length(), spare)):
        digits = (right >> np.uint64(shift)) % base
        total = _remainder(_remainder(total * base, divisor) + _remainder(left * digits, divisor), divisor)
    return total.view(np.int64)


def _residues(ids: np.ndarray, modulus: int) -> np.ndarray:
    if ids.dtype == np.uint64:
        return _remainder(ids, np.uint64(modulus))
    return _remainder(ids.astype(np.int64, copy=False), np.int64(modulus)).view(np.uint64)


def _remainder(values: np.ndarray, divisor: np.integer) -> np.ndarray:
    # NumPy vectorises `//` by a constant, but not `%`.
    multiples = values // divisor
    multiples *= divisor
    return np.subtract(values, multiples, out=multiples)
