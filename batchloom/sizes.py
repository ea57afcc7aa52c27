"""Amounts of memory: reading them and printing them."""

import math
import re
from numbers import Real

KIB, MIB, GIB = 2**10, 2**20, 2**30

_PREFIXES = "kmgt"


def parse_bytes(amount: object) -> int:
    """Bytes in `1024`, `"512MiB"` or `"2 GB"`. A bare prefix, as in `"4G"`, is binary."""
    if isinstance(amount, Real) and not isinstance(amount, bool) and 1 <= float(amount) < math.inf:
        return int(float(amount))
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?(b?)\s*", str(amount).lower())
    if match:
        number, prefix, binary, unit = match.groups()
        base = 1000 if unit and not binary else 1024
        if size := int(float(number) * base ** (_PREFIXES.index(prefix) + 1 if prefix else 0)):
            return size
    raise ValueError(f"memory_limit={amount!r} is not a size. Give a number of bytes or a string like '2GiB'.")


def format_bytes(size: float) -> str:
    """A size that `parse_bytes` reads back as no less, so that a limit we suggest is enough."""
    power = min(len(_PREFIXES), max(0, int(size).bit_length() - 1) // 10)
    if power == 0:
        return f"{int(size)}B"
    return f"{math.ceil(10 * size / 1024**power) / 10:g}{_PREFIXES[power - 1].upper()}iB"
