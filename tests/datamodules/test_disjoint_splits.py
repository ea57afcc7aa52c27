"""No stored step, and no unit of `split_by`, is in two splits."""

import itertools
import os
import random
import re

import h5py
import numpy as np
import pytest
from support import joined, numbered_h5, write_h5
from support.cases import seeds

from batchloom import DataError, DataModule, HDF5DataModule, HDF5Dataset, LanguageModelDataModule

pytestmark = pytest.mark.usefixtures("in_tmp_path")
SPLITS = ("train", "val", "test")
REFUSALS = "in both|nothing to train on|every episode|reaches into another|held out through|leaves no row"


def random_source(rng, files):
    names = rng.sample(files, rng.randint(1, len(files)))
    source = {"path": [rng.choice([name, name, f"link-{name}", f"outer-{name}"]) for name in names]}
    return source | rng.choice(
        [{}, {}, {"rows": "10:"}, {"rows": ":30"}, {"where": "kept == 1"}, {"concatenate": True}]
    )


def random_samples(rng):
    steps = {"path": "t", "steps": rng.choice([[-3, 0], 2, "-1:4", [-2]]), "pad": rng.choice([None, "edge"])}
    window = {"window": rng.randint(2, 6), "stride": rng.randint(1, 8), "window_pad": rng.choice([None, "edge"])}
    return rng.choice([{"fields": ["t"]}, {"fields": ["t"], **window}, {"fields": {"t": "t", "u": steps}, "stride": 2}])


@pytest.mark.filterwarnings("ignore:.*are left out")
@pytest.mark.parametrize("seed", seeds(30, quick=4))
def test_random_sources_and_splits(seed):
    rng = random.Random(seed)
    edges = np.cumsum([0, *(rng.randint(40, 120) for _ in range(6))])
    files = [f"{number}.h5" for number in range(6)]
    for name, (first, stop) in zip(files, itertools.pairwise(edges), strict=True):
        t = np.arange(first, stop)
        os.symlink(write_h5(name, t=t, patient=t // 17 % 15, kept=(t % 29 > 0).astype("u1")), f"link-{name}")
        with h5py.File(f"outer-{name}", "w") as file:
            file.update({key: h5py.ExternalLink(name, key) for key in ("t", "patient", "kept")})

    checked = 0
    for _ in range(20):
        split_by = rng.choice(["row", "file", {"field": "patient"}])
        own_files = rng.random() < 0.3
        train = [random_source(rng, files[: 5 if own_files else 6]) for _ in range(rng.randint(1, 3))]
        test = random_source(rng, files[4:]) if own_files else 0.15
        options = random_samples(rng) | {"split_by": split_by, "split_seed": rng.randrange(99), "batch_size": 4096}
        try:
            data = HDF5DataModule(train, 0.2, test, num_threads=0, **options)
            batches = {split: list(getattr(data, f"{split}_dataloader")()) for split in SPLITS}
        except (DataError, ValueError) as error:
            assert re.search(REFUSALS, str(error)), error
            continue
        if train == [test]:
            continue

        steps = [np.concatenate([joined(batches[split], key).ravel() for key in options["fields"]]) for split in SPLITS]
        units = steps
        if split_by == {"field": "patient"}:
            units = [t // 17 % 15 for t in steps]
        elif split_by == "file":
            units = [edges.searchsorted(t, "right") for t in steps[: 2 if own_files else 3]]
        for one, other in (*itertools.combinations(steps, 2), *itertools.combinations(units, 2)):
            assert not np.intersect1d(one, other).size, (train, test, options)
        checked += 1
    assert checked >= 5


def test_a_dataset_that_is_given_keeps_its_patients_apart():
    dataset = HDF5Dataset(write_h5("a.h5", patient=np.arange(200) // 20), window=8)
    data = DataModule(dataset, 0.2, split_by={"field": "patient"})
    train, val = (set(joined(loader, "patient").flat) for loader in (data.train_dataloader(), data.val_dataloader()))
    assert (len(train), len(val), train & val) == (8, 2, set())


def virtual_file():
    layout = h5py.VirtualLayout((20, 6), "f4")
    for number, name in enumerate("ab"):
        layout[10 * number : 10 * number + 10] = h5py.VirtualSource(f"{name}.h5", "x", (10, 6))
    with h5py.File("both.hdf5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return "both.hdf5"


@pytest.fixture
def files(in_tmp_path):
    numbered_h5("a.h5", 10)
    numbered_h5("b.h5", 10, 10)
    os.link("b.h5", "link.hdf5")
    virtual_file()


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    "splits",
    [
        {"train": "*.h5", "val": "b.h5"},
        {"train": "*.h5", "val": 0.1, "test": "b.h5"},
        {"train": "b.h5", "val": "link.hdf5"},
        {"train": "both.hdf5", "val": {"first": "a.h5"}},
        {"train": {"path": "a.h5", "rows": "::2"}, "val": {"path": "a.h5", "rows": "::3"}},
        {"train": "a.h5", "val": "b.h5", "test": {"path": "b.h5", "rows": ":1"}},
    ],
)
def test_shared_rows_are_refused_before_training(splits):
    with pytest.raises(DataError, match=r"\.h(df)?5: field 'x': it has rows that are in both"):
        HDF5DataModule(**splits, fields=["x"]).setup("fit")


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    "splits",
    [
        {"train": "a.h5", "val": "./a.h5"},
        {"train": "*.h5", "predict": "a.h5"},
        {"train": {"path": "a.h5", "rows": "::2"}, "val": {"path": "a.h5", "rows": "1::2"}},
        {"train": {"path": "both.hdf5", "rows": ":10"}, "val": "b.h5"},
        {name: {"path": "a.h5", "fields": {"x": {"path": "x", "select": at}}} for at, name in enumerate(SPLITS)},
    ],
)
def test_the_same_source_and_other_rows_are_allowed(splits):
    data = HDF5DataModule(**splits, fields=["x"])
    data.setup()
    assert all(len(getattr(data, f"{split}_dataloader")()) for split in splits)


def test_a_patient_in_two_sources_is_refused():
    write_h5("a.h5", patient=[1, 2, 3, 4])
    write_h5("b.h5", patient=[4, 5])
    with pytest.raises(DataError, match=r"4 are in both"):
        HDF5DataModule("a.h5", 0.3, "b.h5", split_by={"field": "patient"}).setup("fit")


@pytest.mark.parametrize("examples", [None, "pad"])
def test_tokens(examples):
    tokens = np.where(np.arange(900) % 5 == 4, 0, np.arange(900) + 1)
    options = {"seq_len": 4, "examples": examples, "eos_token_id": 0}
    write_h5("a.h5", train=tokens)
    write_h5("b.h5", tokens=tokens + 1000 * (tokens > 0))
    with pytest.raises(DataError, match="no array 'val', only the tokens of 'train'"):
        LanguageModelDataModule("a.h5", "a.h5", **options).setup("fit")
    with pytest.raises(DataError, match="in both"):
        LanguageModelDataModule("*.h5", "b.h5", **options).setup("fit")

    data = LanguageModelDataModule(["b.h5", "b.h5"], 0.2, 0.1, **options)
    ids = [set(joined(getattr(data, f"{split}_dataloader")(), "targets").flat) - {0} for split in SPLITS]
    assert all(one and one.isdisjoint(other) for one, other in itertools.permutations(ids, 2))
