"""The promises about order, through the Loader on real files."""

from collections import Counter

import numpy as np
import pytest
from support import joined, numbered_h5, numbered_x, values_of, warnings_about
from support.cases import seeds

from batchloom import HDF5Dataset, Loader, StreamingDataset

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is poor")

SHUFFLES = {
    "global": {"shuffle": "global"},
    "blocks": {"shuffle": "blocks", "block_size": 8, "memory_limit": 6000},
    "none": {"shuffle": False},
}
every_shuffle = pytest.mark.parametrize("shuffle", SHUFFLES.values(), ids=SHUFFLES)


def numbered(folder, *counts, chunk=4):
    """Files of `counts` rows, which are numbered on from one file to the next."""
    firsts = np.cumsum([0, *counts])
    return [numbered_h5(folder / f"{n}.h5", rows, firsts[n], chunk=chunk) for n, rows in enumerate(counts)]


def with_draw(batch, rng):
    return batch | {"draw": rng.uniform()}


def by_rank(dataset, world_size, **options):
    return [list(Loader(dataset, rank=rank, world_size=world_size, **options)) for rank in range(world_size)]


@pytest.mark.parametrize("seed", seeds(40, quick=9))
def test_steps_and_draws_are_the_same_on_any_threads_and_ranks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 90, rng.integers(1, 4))
    dataset = HDF5Dataset(numbered(tmp_path, *counts, chunk=int(rng.integers(1, 9))))
    total = counts.sum()
    options = {"global_batch_size": int(rng.integers(5, 24)), "seed": seed, "transform": with_draw}
    options |= list(SHUFFLES.values())[seed % 3] | {"lanes": int(rng.choice([3, 8, 16]))}
    alone = list(Loader(dataset, num_threads=0, **options))
    assert sorted(joined(alone, "y")) == list(range(total))
    for world_size in range(1, 6):
        ranks = by_rank(dataset, world_size, num_threads=(seed + world_size) % 5, **options)
        assert {len(batches) for batches in ranks} == {len(alone)}
        for expected, *parts in zip(alone, *ranks, strict=True):
            pairs = list(zip(joined(parts, "y"), joined(parts, "draw"), strict=True))
            assert set(pairs) == set(zip(expected["y"].numpy(), expected["draw"].numpy(), strict=True))
            assert len(pairs) == max(len(expected["y"]), world_size)
            assert all(len(part["y"]) for part in parts)
            np.testing.assert_array_equal(joined(parts, "x"), numbered_x(joined(parts, "y")))


@pytest.mark.parametrize("seed", seeds(20, quick=5))
def test_evaluation_gives_each_rank_one_range_and_equal_steps(tmp_path, seed):
    rng = np.random.default_rng(seed)
    total = int(rng.integers(5, 80))
    size = int(rng.integers(1, 12))
    dataset = HDF5Dataset({"path": numbered(tmp_path, total), "weight": 2.5})
    for world_size in range(1, 6):
        ranks = by_rank(dataset, world_size, eval_batch_size=size, training=False, drop_last=True, max_batches=1)
        assert [row for batches in ranks for row in joined(batches, "y")] == list(range(total))
        assert all(0 < len(batch["y"]) <= size for batches in ranks for batch in batches)
        assert size == 1 or len({len(batches) for batches in ranks}) == 1


def test_fewer_rows_than_ranks_fail_on_every_rank(tmp_path):
    for rank in range(3):
        with pytest.raises(ValueError, match="2 samples to evaluate on 3 ranks"):
            Loader(HDF5Dataset(numbered(tmp_path, 2)), training=False, rank=rank, world_size=3)


@pytest.mark.parametrize("kind", ["global", "blocks"])
def test_seed_and_epoch_are_hashed_not_added(tmp_path, kind):
    dataset = HDF5Dataset(numbered(tmp_path, 100))
    orders = set()
    for seed in range(3):
        loader = Loader(dataset, seed=seed, **SHUFFLES[kind])
        orders |= {tuple(joined(loader, "y")) for _ in range(3)}
    assert len(orders) == 9


def test_set_epoch_chooses_the_epoch_that_passes_would_reach(tmp_path):
    dataset = HDF5Dataset(numbered(tmp_path, 50))
    counting = Loader(dataset)
    chosen = Loader(dataset)
    epochs = [values_of(counting) for _ in range(3)]
    chosen.set_epoch(2)
    assert values_of(chosen) == values_of(chosen) == epochs[2]


def test_the_default_seed_is_that_of_seed_everything(tmp_path):
    from lightning import seed_everything

    dataset = HDF5Dataset(numbered(tmp_path, 50))
    assert values_of(Loader(dataset)) == values_of(Loader(dataset, seed=0))
    seed_everything(11)
    assert values_of(Loader(dataset)) == values_of(Loader(dataset, seed=11)) != values_of(Loader(dataset, seed=0))


@every_shuffle
def test_weights_repeat_rows_and_a_fraction_moves_on(tmp_path, shuffle):
    files = numbered(tmp_path, 40, 50, 10, 7)
    sources = [{"path": files[0], "weight": 2.5}, {"path": files[1], "weight": 0.2}, files[2]]
    loader = Loader(HDF5Dataset([*sources, {"path": files[3], "weight": 0}]), **shuffle)
    rare = set()
    for _ in range(40):
        seen = Counter(joined(loader, "y").tolist())
        assert sorted(seen[row] for row in range(40)) == [2] * 20 + [3] * 20
        assert sorted(seen[row] for row in range(40, 90)) == [0] * 40 + [1] * 10
        assert [seen[row] for row in range(90, 107)] == [1] * 10 + [0] * 7
        rare |= seen.keys() & range(40, 90)
    assert len(rare) == 50


@pytest.mark.parametrize("kind", ["global", "blocks"])
def test_drop_last_drops_other_rows_each_epoch(tmp_path, kind):
    loader = Loader(HDF5Dataset(numbered(tmp_path, 43)), batch_size=10, drop_last=True, **SHUFFLES[kind])
    epochs = [values_of(loader) for _ in range(5)]
    assert len(loader) == 4
    assert all([len(batch) for batch in epoch] == [10] * 4 for epoch in epochs)
    assert len({frozenset(np.ravel(epoch)) for epoch in epochs}) == 5


def test_drop_last_with_less_than_one_batch_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"drop_last.*9 samples.*takes 10"):
        Loader(HDF5Dataset(numbered(tmp_path, 9)), batch_size=10, drop_last=True)


@every_shuffle
def test_overfit_repeats_batches_and_draws_while_max_batches_only_cuts(tmp_path, shuffle):
    dataset = HDF5Dataset(numbered(tmp_path, 100))
    options = {"batch_size": 8, "transform": with_draw, **shuffle}
    full, overfit, cut = (Loader(dataset, **options, **more) for more in ({}, {"overfit": 2}, {"max_batches": 2}))
    epochs = [list(full)[:2] for _ in range(2)]
    for key in ("y", "draw"):
        assert values_of(overfit, key) == values_of(overfit, key) == values_of(epochs[0], key)
    assert [values_of(cut), values_of(cut)] == [values_of(epoch) for epoch in epochs]
    assert values_of(epochs[0], "draw") != values_of(epochs[1], "draw")
    assert len(overfit) == len(cut) == 2


def test_evaluation_draws_are_the_same_every_time(tmp_path):
    loader = Loader(HDF5Dataset(numbered(tmp_path, 30)), training=False, transform=with_draw)
    first = joined(loader, "draw")
    loader.batch_size = 7
    np.testing.assert_array_equal(joined(loader, "draw"), first)
    assert len(set(first)) == 30


def test_released_orders_never_change(tmp_path):
    dataset = HDF5Dataset(numbered(tmp_path, 10))
    assert values_of(Loader(dataset, shuffle="global")) == [[3, 2, 8, 9, 0, 1, 4, 6, 5, 7]]
    assert values_of(Loader(dataset, shuffle="blocks", block_size=2)) == [[4, 3, 9, 8, 0, 1, 6, 7, 5, 2]]
    assert values_of(Loader(dataset, shuffle=False)) == [list(range(10))]


@pytest.mark.filterwarnings("error")
def test_a_poor_shuffle_warns_with_a_limit_that_is_enough(tmp_path):
    dataset = HDF5Dataset(numbered_h5(tmp_path / "a.h5", 40_000, width=64, chunk=256))
    with pytest.warns(UserWarning, match="The shuffle is poor") as caught:
        Loader(dataset, memory_limit="1MiB")
    [message] = warnings_about("The shuffle is poor", caught)
    Loader(dataset, memory_limit=message.split("Set memory_limit=")[1].split()[0])


@pytest.mark.filterwarnings("error")
def test_a_poorly_shuffled_stream_warns_once(tmp_path):
    dataset = HDF5Dataset(numbered_h5(tmp_path / "a.h5", 40_000, width=64, chunk=256))
    with pytest.warns(UserWarning, match="The shuffle is poor"):
        stream = StreamingDataset(dataset, memory_limit="1MiB")
    assert len(list(stream)) == 40_000
