"""Sizes in bytes, as options give them and messages show them."""

import pytest

from batchloom.sizes import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("size", "expected"), [(5, 5), (1e3, 1000), ("1KiB", 1024), ("1.5 MB", 1_500_000), ("2g", 2**31), ("64", 64)]
)
def test_a_size_is_a_number_or_has_a_unit(size, expected):
    assert parse_bytes(size) == expected


@pytest.mark.parametrize("size", [1, 1025, 10**6, 7 * 10**12])
def test_a_formatted_size_is_rounded_up_a_little(size):
    assert size <= parse_bytes(format_bytes(size)) < 1.1 * size + 1
