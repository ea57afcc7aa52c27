"""Amounts of memory: reading them and printing them."""

import math
import re
from numbers import Real

KIB = 2**10
MIB = 2**20
GIB = 2**30

_PREFIXES = "kmgt"
_SIZE = re.compile(r"\s*(?P<number>\d+\.?\d*(?:e\d+)?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?(?P<unit>b?)\s*")


def parse_bytes(amount: object) -> int:
    """Bytes in `1024`, `"512MiB"` or `"2 GB"`. A bare prefix, as in `"4G"`, is binary."""
    if isinstance(amount, Real) and not isinstance(amount, bool) and 1 <= float(amount) < math.inf:
        return int(float(amount))
    size = _bytes_in(str(amount))
    if not size:
        raise ValueError(f"memory_limit={amount!r} is not a size. Give a number of bytes or a string like '2GiB'.")
    return size


def _bytes_in(text: str) -> int | None:
    match = _SIZE.fullmatch(text.lower())
    if match is None:
        return None
    is_decimal = match["unit"] and not match["binary"]
    base = 1000 if is_decimal else 1024
    power = _PREFIXES.index(match["prefix"]) + 1 if match["prefix"] else 0
    return int(float(match["number"]) * base**power)


def format_bytes(size: float) -> str:
    """A size that `parse_bytes` reads back as no less, so that a limit we suggest is enough."""
    power = 0
    while power < len(_PREFIXES) and size >= 1024 ** (power + 1):
        power += 1
    if power == 0:
        return f"{int(size)}B"
    tenths = math.ceil(10 * size / 1024**power)
    prefix = _PREFIXES[power - 1].upper()
    return f"{tenths / 10:g}{prefix}iB"
