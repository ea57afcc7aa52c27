"""Packing examples of any lengths into sequences of one."""

import numpy as np

from batchloom.sampling.packing import pack


def test_packing_is_tight_and_seeded():
    lengths = np.clip(np.random.default_rng(0).lognormal(np.log(75), 0.6, 60_000).astype(int), 1, 512)
    packs, other = (pack(lengths, 512, seed, np.array([777])) for seed in (0, 1))
    assert np.array_equal(np.sort(packs.members), np.arange(len(lengths)))
    assert np.add.reduceat(lengths[packs.members], packs.edges[:-1]).max() <= 512
    assert lengths.sum() > 0.99 * 512 * len(packs)
    assert 777 in packs.edges
    assert packs.members[:777].max() == 776
    assert len(other) == len(packs)
    assert not np.array_equal(other.members, packs.members)


def test_packing_stays_as_it_is():
    packs = pack(np.array([3, 5, 2, 3, 8, 1, 3, 5, 2, 4]), 8, 0, np.array([], int))
    members = [part.tolist() for part in np.split(packs.members, packs.edges[1:-1])]
    assert members == [[0, 5, 9], [1, 3], [2, 8], [4], [6, 7]]
