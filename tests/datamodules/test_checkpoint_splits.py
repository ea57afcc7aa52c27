"""A checkpoint knows its split, and the defaults that it was trained with."""

import json
import os

import h5py
import numpy as np
import pytest
from support import FIXTURES, joined, numbered_h5, old_runs, write_h5
from support.trainers import BatchRecorder, Recorder, quiet_trainer

from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader
from batchloom.transforms import Normalize

pytestmark = pytest.mark.usefixtures("in_tmp_path")
OLD_RUNS = FIXTURES / "old-runs"


def shards(**options):
    return HDF5DataModule(**{"train": "part*.h5", "val": 0.2, "test": 0.1} | options)


@pytest.fixture
def trained(in_tmp_path):
    for number in range(4):
        numbered_h5(f"part{number}.h5", 50, 50 * number)
    model, trainer = Recorder(), quiet_trainer(max_epochs=1)
    trainer.fit(model, shards())
    trainer.save_checkpoint("a.ckpt")
    return set(model.rows(0))


def scored(data):
    model = Recorder()
    quiet_trainer().test(model, data, "a.ckpt", verbose=False)
    return {row for *_, rows in model.validated for row in rows}


@pytest.mark.parametrize("options", [{}, {"val": None}, {"batch_size": 7, "seed": 3}])
def test_the_same_fraction_is_scored(trained, options):
    rows = scored(shards(**options))
    assert len(rows) == 20
    assert rows.isdisjoint(trained)


def test_the_files_may_move(trained):
    os.mkdir("moved")
    for number in range(4):
        os.rename(f"part{number}.h5", f"moved/shard{number}.h5")
    assert scored(shards(train="moved")).isdisjoint(trained)


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize("options", [{"test": 0.2}, {"split_seed": 1}, {"split_by": "file"}, {"train": "part[12].h5"}])
def test_another_split_is_refused(options):
    with pytest.raises(ValueError, match="may have rows that were trained on"):
        scored(shards(**options))
    with pytest.raises(ValueError, match="may have rows that were trained on"):
        HDF5DataModule.load_from_checkpoint("a.ckpt", **options).test_dataloader()
    assert scored(shards(**options, strict_resume=False))


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize("removes_one", [False, True])
def test_another_shard_in_the_glob_is_refused(removes_one):
    numbered_h5("part9.h5", 50, 900)
    if removes_one:
        os.remove("part0.h5")
    with pytest.raises(ValueError, match="may have rows that were trained on"):
        scored(shards())
    with pytest.raises(ValueError, match="Cannot resume"):
        quiet_trainer(max_epochs=2).fit(Recorder(), shards(), ckpt_path="a.ckpt")


@pytest.mark.usefixtures("trained")
def test_a_fraction_that_is_changed_after_the_fit_is_refused():
    data, model, trainer = shards(), Recorder(), quiet_trainer(max_epochs=1)
    trainer.fit(model, data)
    data.test = 0.3
    with pytest.raises(ValueError, match=r"training held out test=0\.1"):
        trainer.test(model, data)


def test_codes_come_from_the_checkpoint_or_are_refused():
    for name, codes in (("train.h5", {"ash": 0, "elm": 1, "oak": 2}), ("new.h5", {"oak": 0, "ash": 1})):
        write_h5(name, x=np.array(list(codes.values()), h5py.enum_dtype(codes, "i1")))
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(BatchRecorder(), HDF5DataModule("train.h5"))
    trainer.save_checkpoint("a.ckpt")
    os.remove("train.h5")

    batches = quiet_trainer().predict(BatchRecorder(), HDF5DataModule("train.h5", predict="new.h5"), ckpt_path="a.ckpt")
    assert joined(batches, "x").tolist() == [2, 0]
    with pytest.raises(DataError, match="codes that 'x' had in training"):
        HDF5DataModule("train.h5", predict="new.h5").predict_dataloader()


@pytest.mark.parametrize("name", old_runs.RUNS)
def test_a_run_from_before_a_default_changed_goes_on_as_it_began(name):
    expected = json.loads((OLD_RUNS / "sums.json").read_text())[name]
    rtol = 0.01 if name == "class-masks" else 1e-4  # resized pixels may differ by one level
    checkpoint = OLD_RUNS / f"{name}.ckpt"
    np.testing.assert_allclose(old_runs.resumed(name, checkpoint, save="later.ckpt"), expected["resumed"], rtol)
    for path in (checkpoint, "later.ckpt"):
        np.testing.assert_allclose(old_runs.validated(name, path), expected["validated"], rtol)


def test_a_loader_refuses_state_from_when_normalize_took_other_channels():
    dataset = HDF5Dataset(write_h5("a.h5", x=old_runs.noise(60, 2, 3, 3)), window=3)
    state = Loader(dataset, transform=Normalize("x", axis=0)).state_dict()
    with pytest.raises(ValueError, match="`Normalize` measured other channels"):
        Loader(dataset, transform=Normalize("x")).load_state_dict(state)
