"""`Normalize` without a mean measures the training split, and nothing else."""

import pickle

import numpy as np
import pytest
import torch
from support import joined, write_h5

from batchloom import HDF5DataModule, HDF5Dataset, Loader
from batchloom.transforms import CenterCrop, Normalize, Permute, RandomCrop, Scale

RNG = np.random.default_rng(0)
TRAIN = RNG.integers(0, [50, 100, 250], (150, 6, 6, 3)).astype("u1")
TEST = RNG.integers(100, 256, (9, 6, 6, 3)).astype("u1")


@pytest.fixture
def files(tmp_path):
    return {"train": write_h5(tmp_path / "train.h5", x=TRAIN), "test": write_h5(tmp_path / "test.h5", x=TEST)}


def standardized(x, by, axes=(0, 1, 2)):
    return (x - by.mean(axes)) / by.std(axes)


def test_a_test_only_run_measures_the_training_split_after_the_earlier_transforms(files):
    normalize = Normalize("x")
    chain = [Permute("x", [2, 0, 1]), Scale("x", 1 / 255), RandomCrop("x", 4), normalize]
    data = HDF5DataModule(**files, transform=chain)
    data.setup("test")
    expected = standardized(TEST[:, 1:5, 1:5], TRAIN[:, 1:5, 1:5]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(joined(data.test_dataloader(), "x"), expected, atol=1e-5)
    np.testing.assert_allclose(normalize.statistics["x"][0], TRAIN[:, 1:5, 1:5].mean((0, 1, 2)) / 255, rtol=1e-6)
    copy = pickle.loads(pickle.dumps(data))
    np.testing.assert_allclose(joined(copy.test_dataloader(), "x"), expected, atol=1e-5)


@pytest.mark.parametrize("scale", [[], [Scale("x", 2)]], ids=["same_units", "other_units"])
def test_eval_transform_uses_the_training_statistics(files, scale):
    turn = Permute("x", [2, 0, 1])
    chains = {"transform": [turn, CenterCrop("x", 2), Normalize("x")], "eval_transform": [turn, *scale, Normalize("x")]}
    got = joined(HDF5DataModule(**files, **chains).test_dataloader(), "x").transpose(0, 2, 3, 1)
    np.testing.assert_allclose(got, standardized(TEST, TRAIN if scale else TRAIN[:, 2:4, 2:4]), atol=1e-5)


def test_held_out_rows_are_not_measured_and_one_pass_serves_all_splits(files):
    counted = []

    def count(batch):
        counted.append(len(batch["x"]))
        return batch

    data = HDF5DataModule(files["train"], 0.4, transform=[count, Normalize("x", axis=-1)], return_index=True)
    data.setup("fit")
    assert sum(counted) == 90
    trained = joined(data.train_dataloader(), "index")
    batches = list(data.val_dataloader())
    expected = standardized(TRAIN[joined(batches, "index")], TRAIN[trained])
    np.testing.assert_allclose(joined(batches, "x"), expected, atol=1e-5)


def test_the_same_on_every_rank_seed_and_batch_size(files):
    found = []
    for options in ({}, {"rank": 1, "world_size": 3, "seed": 5, "batch_size": 7, "num_threads": 0}):
        step = Normalize("x")
        Loader(HDF5Dataset(files["train"]), transform=[RandomCrop("x", 2), step], **options)
        found.append(step.statistics)
    assert found[0] == found[1]
    assert len(found[0]["x"][0]) == 6


def test_features_that_are_constant_huge_or_missing(tmp_path):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.full(200, 0.1), 1.7e9 + rng.normal(size=200), rng.normal(size=200)])
    x[::3, 2] = np.nan
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=x, grey=TRAIN[:50].reshape(200, 3, 9)))
    got = list(Loader(dataset, transform=Normalize(["x", "grey"]), shuffle=False))
    expected = (x - np.nanmean(x, 0)) / [1, *np.nanstd(x, 0)[1:]]
    np.testing.assert_allclose(joined(got, "x"), expected, atol=1e-5)
    np.testing.assert_allclose(joined(got, "grey").ravel(), standardized(*[TRAIN[:50].ravel()] * 2, 0), atol=1e-5)


def test_max_samples_are_spread_over_the_data(tmp_path):
    step = Normalize("x", max_samples=10)
    Loader(HDF5Dataset(write_h5(tmp_path / "a.h5", x=np.arange(100))), transform=step)
    assert step.statistics["x"][0] == [45]


def test_loaders_without_a_datamodule(files):
    step = Normalize("x", axis=-1)
    test = HDF5Dataset(files["test"])
    with pytest.raises(ValueError, match="no training data to measure"):
        Loader(test, transform=step, training=False)
    Loader(HDF5Dataset(files["train"]), transform=step)
    loader = Loader(test, transform=step, training=False)
    Loader(test, transform=step)  # other data, which must not reach the loader made before
    np.testing.assert_allclose(joined(loader, "x"), standardized(TEST, TRAIN), atol=1e-5)


def test_users_datasets():
    samples = [{"x": image} for image in TRAIN]
    loader = Loader(samples, transform=Normalize("x", axis=-1), shuffle=False)
    np.testing.assert_allclose(joined(loader, "x"), standardized(TRAIN, TRAIN), atol=1e-5)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples)

    with pytest.raises(ValueError, match="cannot measure an iterable"):
        Loader(Stream(), transform=Normalize("x"))
