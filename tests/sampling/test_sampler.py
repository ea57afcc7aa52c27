"""The sampler, its permutation and its random draws, which need no file."""

import numpy as np
import pytest

from batchloom.kernel.order import permute
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import key_of
from batchloom.sampling.layout import Chunking, Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.sampler import Sampler


def sampler_of(rows, chunk, row_bytes, limit, **options):
    field = Chunking(np.array([0, rows]), np.array([chunk]), row_bytes, rows * row_bytes, chunk == 1)
    options = {"training": True, "shuffle": "auto", "block_size": None, "step_size": 256} | options
    return Sampler(Layout(Runs([0], [rows]), (field,)), limit=limit, **options)


def test_released_blocks_and_draws_never_change():
    sampler = sampler_of(10**6, 64, 784, 2**26)
    first_rows = sampler.order(sampler.shuffle, 0, 0)(np.arange(6))
    assert first_rows.tolist() == [256860, 816065, 141869, 632617, 98255, 148071]
    assert Draws(0, 0, np.arange(4), training=True).integers(100).tolist() == [74, 87, 76, 99]


@pytest.mark.parametrize(
    ("chunk", "row_bytes", "limit", "kind"),
    [(64, 784, 2**30, "global"), (1, 2**16, 2**20, "global"), (1, 784, 2**20, "blocks"), (4, 2**16, 2**24, "blocks")],
    ids=["fits", "large_single_rows", "small_rows", "large_rows_in_shared_chunks"],
)
def test_auto_shuffle(chunk, row_bytes, limit, kind):
    assert sampler_of(60_000, chunk, row_bytes, limit).shuffle.kind == kind


def test_a_block_shuffle_mixes_sorted_labels():
    sampler = sampler_of(60_000, 64, 784, 60_000 * 784 // 10)
    labels = sampler.order(sampler.shuffle, 0, 0)(np.arange(256 * 200)).reshape(200, 256) // 6000
    shares = np.stack([np.bincount(batch, minlength=10) for batch in labels]) / 256
    assert sampler.shuffle.lanes == 24
    assert -(shares * np.log2(shares + 1e-9)).sum(1).mean() > 3.2  # of 3.32 at most


def test_ten_billion_rows_need_only_a_table_of_blocks():
    sampler = sampler_of(10**10, 1000, 100, 2**30)
    rows = sampler.order(sampler.shuffle, 0, 0)(np.arange(10**10 - 50_000, 10**10))
    assert len(sampler.blocks_for(sampler.shuffle).starts) <= 2**20
    assert len(set(rows)) == 50_000
    assert 0 <= rows.min() < 10**9 < 9 * 10**9 < rows.max() < 10**10


@pytest.mark.parametrize("size", [1, 2, 3, 15, 16, 17, 1000, 4097])
def test_permute_is_a_bijection(size):
    assert sorted(permute(np.arange(size), size, key_of(size))) == list(range(size))


def test_draws_have_their_distributions():
    draws = Draws(1, 2, np.arange(50_000), training=True)
    uniform = draws.uniform(2, 4)
    normal = draws.normal(1, 3)
    assert (uniform.mean(), uniform.std(), normal.mean(), normal.std()) == pytest.approx((3, 3**-0.5, 1, 3), abs=0.04)
    assert np.bincount(draws.integers(2, 5)) / 50_000 == pytest.approx([0, 0, 1 / 3, 1 / 3, 1 / 3], abs=0.01)
    assert abs(np.corrcoef(draws.child("a").uniform(), draws.child("b").uniform())[0, 1]) < 0.02
