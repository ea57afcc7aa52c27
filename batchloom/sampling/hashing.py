"""One hash and one bijection. Saved runs depend on every bit of them, so they never change."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from batchloom.ranges import Ints

Keys = NDArray[np.uint64]

# SplitMix64's increment and multipliers.
_G, _C1, _C2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MASK = 2**64 - 1
_U = np.uint64
_32 = _U(32)


def key_of(*parts: int | str) -> int:
    """The hash of some integers or names."""
    z = 0
    for part in parts:
        number = int(digest(part), 16) if isinstance(part, str) else int(part)
        z = ((z + _G) ^ number) & _MASK
        z = (z ^ z >> 30) * _C1 & _MASK
        z = (z ^ z >> 27) * _C2 & _MASK
        z ^= z >> 31
    return z


def keys_of(prefix: int | Keys, last: np.ndarray) -> Keys:
    """`key_of(*parts, value)` for each value in `last`, where `prefix` is `key_of(*parts)`."""
    z = (np.array(prefix, _U, ndmin=1) + _U(_G)) ^ last.astype(_U)
    z = (z ^ z >> _U(30)) * _U(_C1)
    z = (z ^ z >> _U(27)) * _U(_C2)
    return z ^ z >> _U(31)


def digest(*parts: object) -> str:
    """A short fingerprint of plain values and integer arrays, the same on every machine."""
    state = hashlib.blake2b(digest_size=8)
    for part in parts:
        data = part.astype("<i8").tobytes() if isinstance(part, np.ndarray) else ascii(part).encode()
        state.update(len(data).to_bytes(8, "little") + data)
    return state.hexdigest()


def permute(values: Ints, size: int | Ints, key: int | Keys) -> Ints:
    """Where each value goes in a random permutation of `range(size)`. Size and key may be one for each value.

    A Feistel network over a domain a little larger than `size`, repeated on results that fall outside.
    """
    sizes, keys = np.array(size, _U, ndmin=1), np.array(key, _U, ndmin=1)
    low_bits = np.maximum(2, np.frexp((sizes - _U(1)).astype(float))[1] // 2).astype(_U)
    high_size = np.maximum(_U(4), ((sizes - _U(1)) >> low_bits) + _U(1))
    out = _feistel(values.astype(_U), low_bits, high_size, keys)
    outside = np.flatnonzero(out >= sizes)
    while len(outside):
        bounds, *rest = (each[outside] if len(each) > 1 else each for each in (sizes, low_bits, high_size, keys))
        out[outside] = again = _feistel(out[outside], *rest)
        outside = outside[again >= bounds]
    return out.view(np.int64)


def _feistel(values: Keys, low_bits: Keys, high_size: Keys, keys: Keys) -> Keys:
    low_mask = (_U(1) << low_bits) - _U(1)
    high, low = values >> low_bits, values & low_mask
    for step in range(0, 8, 2):
        low ^= _round(high, keys, step) & low_mask
        high += _round(low, keys, step + 1) * high_size >> _32
        np.minimum(high, high - high_size, out=high)  # a remainder, as the difference wraps when too small
    return high << low_bits | low


def _round(half: Keys, keys: Keys, step: int) -> Keys:
    z = half + (keys + _U(step * _G & _MASK))
    z *= _U(_C1)
    z ^= z >> _32
    z *= _U(_C2)
    z >>= _32
    return z
