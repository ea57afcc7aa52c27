"""The block cache with far less room than data, against NumPy."""

import numpy as np
import pytest

from batchloom import NPZDataset
from batchloom.storage.cache import Access, BlockCache, Need

X = np.arange(600 * 50, dtype="i4").reshape(600, 50)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("block_rows", [20, 35], ids=["within files", "across files"])
def test_rows_of_several_fields(tmp_path, save, block_rows):
    for number, part in enumerate(np.split(X, 10)):
        save(tmp_path / f"{number}.npz", x=part, minus=-part[:, ::2])
    x, minus = NPZDataset(tmp_path, ["x", "minus"]).columns
    starts = np.arange(0, len(X), block_rows)
    blocks = starts, np.minimum(starts + block_rows, len(X))
    cache = BlockCache([x, minus], Access(X.nbytes // 2, block_rows=block_rows, blocks=blocks, rows=len(X)))
    rng, rows = np.random.default_rng(0), np.empty(16, np.int64)
    with cache.opened():
        for first in range(0, 560, 7):
            rows[:] = first + rng.integers(40, size=len(rows))  # the same array, with other rows
            np.testing.assert_array_equal(cache.take(Need(x, rows)), X[rows])
            np.testing.assert_array_equal(cache.take(Need(minus, rows)), -X[rows, ::2])
    assert 0 < cache.nbytes <= X.nbytes // 2
