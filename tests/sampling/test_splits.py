"""Fractions held out of `train`, and `balance`."""

from collections import Counter
from itertools import combinations, islice

import h5py
import numpy as np
import pytest
from support import joined, numbered_h5, values_of, write_h5
from support.cases import seeds

from batchloom import DataError, DataModule, HDF5DataModule, Loader, NPZDataModule

pytestmark = pytest.mark.filterwarnings("ignore:.*shorter than window", "ignore:The shuffle is poor")

FILE = 10**6
GROUP = 10**3
SPLITS = ("train", "val", "test")


def write_random_episodes(rng, folder, trajectories):
    """Each step holds its file, its group or trajectory, and its own number. Returns them all."""
    steps = []
    for number in range(rng.integers(5, 8)):
        lengths = rng.integers(25, 120, rng.integers(1, 5))
        with h5py.File(folder / f"{number}.h5", "w") as file:
            if trajectories:
                file["t"] = values = number * FILE + GROUP * np.arange(len(lengths))[:, None] + np.arange(lengths[0])
                steps += values.ravel().tolist()
                continue
            for group, length in enumerate([*lengths, *rng.choice([0, 2], rng.integers(2))]):
                file[f"{group}/t"] = values = number * FILE + group * GROUP + np.arange(length)
                steps += values.tolist()
    return steps


def steps_by_split(data):
    return {split: joined(getattr(data, f"{split}_dataloader")(), "t") for split in SPLITS}


@pytest.mark.parametrize("seed", seeds(30, quick=6))
@pytest.mark.parametrize(("split_by", "unit"), [("row", 1), ("group", GROUP), ("file", FILE)])
def test_nothing_is_in_two_splits(tmp_path, seed, split_by, unit):
    rng = np.random.default_rng(seed)
    window = int(rng.integers(2, 9)) if seed % 3 else None
    trajectories = seed % 3 == 2
    options = {"fields": {"t": "t" if trajectories else "*/t"}, "split_by": split_by, "split_seed": seed}
    if window:
        stride = int(rng.choice([1, 1, 2, 3, 9]))
        pad = [None, "edge"][rng.integers(2)]
        options |= {"window": window, "stride": stride, "window_pad": pad, "window_axis": int(trajectories)}
    steps = write_random_episodes(rng, tmp_path, trajectories)
    options |= {"train": tmp_path, "val": rng.uniform(0.02, 0.25), "test": rng.uniform(0.02, 0.25), "batch_size": 256}
    samples = steps_by_split(HDF5DataModule(**options))
    for left, right in combinations(samples.values(), 2):
        assert not np.intersect1d(left // unit, right // unit).size
    if not window:
        assert sorted(np.concatenate(list(samples.values()))) == steps
    elif split_by != "row":
        everything = HDF5DataModule(**options | {"val": None, "test": None}).train_dataloader().dataset
        assert sum(map(len, samples.values())) == len(everything)
    again = steps_by_split(HDF5DataModule(**options, seed=seed + 1, memory_limit=20_000))
    assert all(sorted(again[split].flat) == sorted(samples[split].flat) for split in SPLITS)


def held_out(path, split="val", **options):
    return joined(getattr(HDF5DataModule(train=path, batch_size=4096, **options), f"{split}_dataloader")(), "y")


def test_a_fraction_is_exact_spread_out_and_in_few_runs(tmp_path):
    rows = held_out(numbered_h5(tmp_path / "a.h5", 400_000, width=1), val=0.1)
    assert len(rows) == 40_000
    assert np.count_nonzero(np.diff(rows) > 1) < 1000
    assert np.abs(np.bincount(rows // 40_000) - 4000).max() <= 40  # so every class of sorted data is in it


@pytest.mark.parametrize("stride", [1, 8])
def test_held_out_runs_are_several_windows_long(tmp_path, stride):
    path = numbered_h5(tmp_path / "a.h5", 8000)
    rows = np.unique(held_out(path, val=0.1, window=8, stride=stride))
    assert min(map(len, np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1))) >= 4 * 8
    training = held_out(path, "train", val=0.1, window=8, stride=stride)
    assert len(training) > 0.8 * 8000 / stride


def test_split_seed_moves_the_split_and_val_leaves_test_alone(tmp_path):
    path = numbered_h5(tmp_path / "a.h5", 1000)
    assert held_out(path, val=0.1).tolist() != held_out(path, val=0.1, split_seed=1).tolist()
    assert held_out(path, "test", test=0.1).tolist() == held_out(path, "test", test=0.1, val=0.3).tolist()


@pytest.mark.parametrize(
    ("rows", "split_by", "message"),
    [(1, "row", "nothing to train on"), (9, "file", "among 1 groups, files"), (9, "group", r"needs a `\*`")],
)
def test_splits_that_cannot_be_made(tmp_path, rows, split_by, message):
    with pytest.raises(ValueError, match=message):
        HDF5DataModule(train=numbered_h5(tmp_path / "a.h5", rows), val=0.5, split_by=split_by).setup()


CLASSES = np.repeat([0, 1, 2], [540, 50, 10])
LABELS = {
    "integers": CLASSES * 5 - 1,
    "float_column": CLASSES[:, None].astype("f4"),
    "one_hot": np.eye(3, dtype="u1")[CLASSES],
    "bytes": np.array([b"cat", b"dog", b"eel"])[CLASSES],
    "variable_length_text": np.array(["cat", "dog", "eel"], h5py.string_dtype())[CLASSES],
}


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("shuffle", ["global", "blocks"])
def test_balance_draws_classes_equally_and_their_samples_evenly(tmp_path, labels, shuffle):
    path = write_h5(tmp_path / "a.h5", row=np.arange(600), y=LABELS[labels])
    data = HDF5DataModule(train=path, val=path, balance="y", shuffle=shuffle, block_size=16)
    loader = data.train_dataloader()
    first = joined(loader, "row")
    second = joined(loader, "row")
    assert np.bincount(CLASSES[first]).tolist() == [200, 200, 200]
    times = np.bincount(first, minlength=600)
    assert [set(times[label == CLASSES].tolist()) for label in range(3)] == [{0, 1}, {4}, {20}]
    assert set(first) != set(second)
    assert joined(data.val_dataloader(), "row").tolist() == list(range(600))


def test_balance_with_ranks_resume_and_a_fraction(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", row=np.arange(600), y=CLASSES)
    data = NPZDataModule(train=tmp_path / "a.npz", val=0.1, balance="y")
    dataset = data.train_dataloader().dataset

    def loaders(world_size):
        return [Loader(dataset, global_batch_size=36, rank=rank, world_size=world_size) for rank in range(world_size)]

    def steps(ranks):
        batches = zip(*(values_of(loader, "row") for loader in ranks), strict=True)
        return [sorted(row for batch in step for row in batch) for step in batches]

    expected = steps(loaders(1))
    assert steps(loaders(3)) == expected
    assert Counter(CLASSES[np.concatenate(expected)].tolist()) == {0: 180, 1: 180, 2: 180}
    assert not np.intersect1d(expected, joined(data.val_dataloader(), "row")).size
    [stopped], resumed = loaders(1), loaders(2)
    list(islice(stopped, 4))
    for loader in resumed:
        loader.load_state_dict(stopped.state_dict())
    assert steps(resumed) == expected[4:]


def test_balance_by_an_attribute_over_windows(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n, (steps, label) in enumerate([(51, "walk"), (41, np.bytes_("walk")), (11, "fall")]):
            file.create_dataset(str(n), data=np.arange(steps)).attrs["label"] = label
    data = HDF5DataModule(train=tmp_path / "a.h5", fields={"x": "*", "y": "*@label"}, window=2, balance="y")
    assert Counter(label for batch in data.train_dataloader() for label in batch["y"]) == {"walk": 50, "fall": 50}


@pytest.mark.parametrize("key", ["absent", "x", "fractions", "nan"])
def test_balance_needs_a_class(tmp_path, key):
    path = write_h5(tmp_path / "a.h5", x=np.ones((2, 3)), fractions=[0.5, 1], nan=[0, np.nan])
    with pytest.raises(ValueError, match=f"balance='{key}'"):
        HDF5DataModule(train=path, balance=key).setup()


@pytest.mark.parametrize("field", ["subject", "1"])
def test_a_key_of_a_users_own_samples_is_kept_in_one_split(field):
    pairs = [(row, f"s{row % 4}") for row in range(20)]
    samples = pairs if field == "1" else [{0: row, "subject": subject} for row, subject in pairs]
    data = DataModule(samples, val=0.25, split_by={"field": field}, batch_size=5)
    (held,) = (batch[0] for batch in data.val_dataloader())
    assert len(set((held % 4).tolist())) == 1
    with pytest.raises(DataError, match="'s0' are in both"):
        DataModule(samples[:4], val=samples[4:5], split_by={"field": field}).setup("fit")
