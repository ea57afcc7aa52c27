"""`bucket`: batches of samples that are alike in length."""

from itertools import islice

import h5py
import numpy as np
import pytest
from support import joined, numbered_h5, values_of
from support.memory import allocating_less_than

from batchloom import HDF5DataModule, HDF5Dataset, LanguageModelDataset, Loader

LENGTHS = np.random.default_rng(0).integers(1, 60, 203)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("buckets") / "a.h5"
    with h5py.File(path, "w") as file:
        rows = file.create_dataset("x", LENGTHS.shape, h5py.vlen_dtype("f4"))
        for at, length in enumerate(LENGTHS):
            rows[at] = file[f"clips/{at}"] = np.ones(length, "f4")
    return path


@pytest.mark.parametrize("options", [{"fields": ["x"]}, {"fields": {"x": "clips/*"}, "row_axis": None}], ids=str)
def test_each_few_batches_are_sorted_and_cut_again(path, options):
    dataset = HDF5Dataset(path, ragged="pad", **options)
    plain, bucketed = (
        values_of(Loader(dataset, batch_size=8, bucket=n, return_index=True), "index") for n in (None, 7)
    )
    assert bucketed[-1] == plain[-1]
    assert len(bucketed) == len(plain) == 26
    for start in range(0, 25, 7):
        pool = slice(start, min(25, start + 7))
        expected = np.reshape(sorted(np.ravel(plain[pool]), key=LENGTHS.__getitem__), (-1, 8)).tolist()
        assert sorted(bucketed[pool]) == sorted(expected)
        assert bucketed[pool] != expected


def test_a_fraction_is_sorted_by_its_own_lengths(path):
    data = HDF5DataModule(path, val=0.2, fields=["x"], ragged="pad", batch_size=8, bucket=100, return_index=True)
    *whole, _ = data.train_dataloader()
    assert max(np.ptp(batch["x_lengths"].numpy()) for batch in whole) < 8
    assert (np.diff(joined(list(data.val_dataloader()), "index")) > 0).all()


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 8), (2, 4), (3, 5)])
def test_a_resume_finishes_the_epoch_in_its_order(path, ranks, batch_size):
    dataset = HDF5Dataset(path, ["x"], ragged="pad")
    expected = joined(list(Loader(dataset, batch_size=8, bucket=7, return_index=True)), "index")
    broken = Loader(dataset, batch_size=8, bucket=7)
    list(islice(broken, 3))
    for rank in range(ranks):
        resumed = Loader(dataset, batch_size=batch_size, bucket=7, rank=rank, world_size=ranks, return_index=True)
        resumed.load_state_dict(broken.state_dict())
        assert joined(list(resumed), "index").tolist() == expected[24 + rank :: ranks].tolist()
    for other in (None, 6):
        with pytest.raises(ValueError, match="`bucket` has changed"):
            Loader(dataset, batch_size=8, bucket=other).load_state_dict(broken.state_dict())


def test_samples_of_one_length_are_refused(tmp_path):
    with pytest.raises(ValueError, match="bucket=4 sorts samples by a length"):
        Loader(HDF5Dataset(numbered_h5(tmp_path / "a.h5", 9)), bucket=4)


def test_many_ranks_sort_a_large_bucket_in_little_memory(tmp_path):
    lengths = np.random.default_rng(0).integers(2, 12, 2**19)
    tokens = np.ones(lengths.sum(), "u1")
    tokens[lengths.cumsum() - 1] = 0
    np.save(tmp_path / "a.npy", tokens)
    dataset = LanguageModelDataset(tmp_path / "a.npy", 20, examples="pad", eos_token_id=0)
    options = {"shuffle": "global", "return_index": True, "memory_limit": "8MiB", "num_threads": 0}
    [everything] = values_of(Loader(dataset, batch_size=len(lengths), **options), "index")
    steps = np.reshape(sorted(everything, key=lengths.__getitem__), (32, -1))

    loader = Loader(dataset, batch_size=16, bucket=32, rank=3, world_size=1024, **options)
    with allocating_less_than(8 * 2**20):
        batches = values_of(loader, "index")
    assert sorted(batches) == sorted(steps[:, 3::1024].tolist())
