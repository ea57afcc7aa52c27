"""Search masks and crossed ids, computed on whole batches."""

from collections.abc import Sequence

import numpy as np

from batchloom.datasets.collation import Samples

_WORD_BITS = 64


def search_mask(batch: Samples, fields: Sequence[str], ranges: Sequence[slice]) -> np.ndarray:
    """Which events are real and, inside these ranges of columns, share one of these fields with the candidate.

    Without fields nothing is searched, and only padding is masked.
    """
    mask = batch["history_item"] > 0
    if not fields:
        return mask
    for columns in ranges:
        shares_a_field = np.zeros_like(mask[:, columns])
        for field in fields:
            shares_a_field |= batch[f"history_{field}"][:, columns] == batch[field][:, None]
        mask[:, columns] &= shares_a_field
    return mask


def product_modulo(left: np.ndarray, right: np.ndarray, modulus: int) -> np.ndarray:
    """`left * right % modulus` as int64, for whole numbers of any dtype. It is exact, as with Python's integers."""
    left = _residues(left, modulus)
    right = _residues(right, modulus)
    if 2 * modulus.bit_length() <= _WORD_BITS:  # the product of two residues cannot overflow
        return _remainder(left * right, np.uint64(modulus)).view(np.int64)
    return _long_product_modulo(left, right, modulus).view(np.int64)


def _long_product_modulo(left: np.ndarray, right: np.ndarray, modulus: int) -> np.ndarray:
    """Long multiplication of residues, in digits so short that a residue times a digit fits 64 bits."""
    digit_bits = _WORD_BITS - modulus.bit_length()
    base = np.uint64(2**digit_bits)
    divisor = np.uint64(modulus)

    total = np.zeros(np.broadcast_shapes(left.shape, right.shape), np.uint64)
    for shift in reversed(range(0, modulus.bit_length(), digit_bits)):
        digits = (right >> np.uint64(shift)) % base
        shifted_total = _remainder(total * base, divisor)
        partial_product = _remainder(left * digits, divisor)
        total = _remainder(shifted_total + partial_product, divisor)
    return total


def _residues(ids: np.ndarray, modulus: int) -> np.ndarray:
    """`ids % modulus` as uint64. Negative ids get positive residues."""
    if ids.dtype == np.uint64:
        return _remainder(ids, np.uint64(modulus))
    return _remainder(ids.astype(np.int64, copy=False), np.int64(modulus)).view(np.uint64)


def _remainder(values: np.ndarray, divisor: np.integer) -> np.ndarray:
    """`values % divisor`, by way of `//`, because NumPy vectorises only that for a constant divisor."""
    multiples = values // divisor
    multiples *= divisor
    return np.subtract(values, multiples, out=multiples)
