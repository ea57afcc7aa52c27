"""Hashes of integers and names. Saved runs depend on every bit of them, so they never change."""

import functools
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from batchloom.kernel.order import FIRST_MULTIPLIER, INCREMENT, SECOND_MULTIPLIER, mix
from batchloom.ranges import Ints, ints
from batchloom.sampling.frozen import MASK, Keys

_U = np.uint64


def key_of(*parts: int | str) -> int:
    """The hash of some integers or names: one step of SplitMix64 for each."""
    key = 0
    for part in parts:
        number = _number_of(part) if isinstance(part, str) else int(part)
        key = ((key + INCREMENT) ^ number) & MASK
        key = ((key ^ (key >> 30)) * FIRST_MULTIPLIER) & MASK
        key = ((key ^ (key >> 27)) * SECOND_MULTIPLIER) & MASK
        key ^= key >> 31
    return key


@functools.lru_cache(maxsize=256)
def _number_of(name: str) -> int:
    return int(digest(name), 16)


def keys_of(prefix: int | Keys, last: np.ndarray) -> Keys:
    """`key_of(*parts, value)` for each value in `last`, where `prefix` is `key_of(*parts)`."""
    keys = np.bitwise_xor(np.array(prefix, _U, ndmin=1) + _U(INCREMENT), ints(last).view(_U), order="C")
    mix(keys)
    return keys


class ArrayPieces(NamedTuple):
    """An array that is digested without ever being whole in memory."""

    length: int
    pieces: Iterable[Ints]


def digest(*parts: object) -> str:
    """A short fingerprint of plain values and integer arrays, the same on every machine."""
    state = hashlib.blake2b(digest_size=8)
    for part in parts:  # each behind its size in bytes, so that no two lists of parts run together
        if isinstance(part, np.ndarray):
            part = ArrayPieces(part.size, [part])
        if isinstance(part, ArrayPieces):
            state.update((8 * part.length).to_bytes(8, "little"))
            for piece in part.pieces:
                state.update(piece.astype("<i8").tobytes())
        else:
            text = ascii(part).encode()
            state.update(len(text).to_bytes(8, "little") + text)
    return state.hexdigest()
