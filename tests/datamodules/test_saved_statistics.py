"""Normalize's numbers in checkpoints and files, its inverse, and data for predictions without targets."""

import os

import numpy as np
import pytest
import torch
from support import write_h5
from support.trainers import BatchRecorder, quiet_trainer

from batchloom import DataError, HDF5DataModule, Loader, NPZDataModule, NPZDataset
from batchloom.transforms import Normalize, Scale

RNG = np.random.default_rng(0)
X = RNG.normal([5, -30, 0], [1, 10, 1e-3], (64, 3)).astype("f4")
Y = RNG.normal(1000, 50, 64).astype("f4")
NEW = RNG.normal(size=(5, 3)).astype("f4")
EXPECTED = (NEW - X.mean(0)) / X.std(0)


@pytest.fixture(autouse=True)
def files(in_tmp_path):
    np.savez("train.npz", x=X, y=Y)
    np.savez("new.npz", x=NEW)


def module(kind=NPZDataModule, **options):
    return kind(**{"train": "train.npz", "predict": "new.npz", "transform": Normalize(["x", "y"])} | options)


def save(data):
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(BatchRecorder(), data)
    trainer.save_checkpoint("a.ckpt")


def predicted(data, ckpt_path="a.ckpt"):
    (batch,) = quiet_trainer().predict(BatchRecorder(), data, ckpt_path=ckpt_path)
    return batch


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("change", [os.remove, lambda path: np.savez(path, x=X * 9, y=Y)], ids=["gone", "rewritten"])
def test_a_checkpoint_needs_no_training_data(change):
    save(module())
    change("train.npz")
    for data in (module(), module(HDF5DataModule, train=None)):
        assert_close(predicted(data)["x"], EXPECTED)
        assert_close(data.transform.inverse(torch.ones(1), "y"), Y.mean() + Y.std())
    assert_close(predicted(NPZDataModule.load_from_checkpoint("a.ckpt"), None)["x"], EXPECTED)


def test_an_eval_transform_with_numbers_of_its_own():
    save(module(eval_transform=[Scale("x", 2), Normalize("x")]))
    os.remove("train.npz")
    assert_close(predicted(module(eval_transform=[Scale("x", 2), Normalize("x")]))["x"], EXPECTED)


def test_other_transforms_are_measured_with_a_warning():
    save(module())
    with pytest.warns(UserWarning, match="checkpoint"):
        assert_close(predicted(module(transform=[Scale("x", 3), Normalize("x")]))["x"], EXPECTED)


def test_a_resume_keeps_the_numbers_and_a_new_fit_measures_again():
    save(module())
    np.savez("train.npz", x=X, y=Y + 500)
    data = module()
    for ckpt_path, mean in (("a.ckpt", 500 / Y.std()), (None, 0)):
        model = BatchRecorder()
        quiet_trainer(max_epochs=2).fit(model, data, ckpt_path=ckpt_path)
        assert_close(torch.cat([batch["y"] for batch in model.batches]).mean(), mean)


def test_only_data_for_predictions_may_lack_a_field():
    x, y = predicted(module(as_tuple=["x", "y"]), None)
    assert_close(x, EXPECTED)
    assert y is None
    with pytest.raises(ValueError, match="needs 'y'"):
        list(module(test="new.npz").test_dataloader())


def test_min_std_and_inverse():
    step = Normalize("x", min_std=0.5)
    (batch,) = Loader(NPZDataset("train.npz"), batch_size=64, shuffle=False, transform=step)
    assert_close(batch["x"], (X - X.mean(0)) / np.maximum(X.std(0), 0.5))
    assert_close(step.inverse(batch["x"], "x"), X)
    images = torch.rand(2, 4, 5, 3)
    assert_close(
        Normalize("x", [1, 2, 3], [4, 0, 6], axis=-1, min_std=5).inverse(images), images.numpy() * [5, 5, 6] + [1, 2, 3]
    )
    for field, tensor, words in (("z", batch["x"], "field='z'"), ("x", images, "3 channels")):
        with pytest.raises(ValueError, match=words):
            step.inverse(tensor, field)
    with pytest.raises(ValueError, match="measured nothing"):
        Normalize("x").inverse(images)


def test_numbers_from_files():
    np.savez("stats.npz", mean=X.mean(0).reshape(1, 3, 1, 1), std=X.std(0))
    np.save("std.npy", X.std(0))
    for std in ("stats.npz", "std.npy"):
        (batch,) = Loader(NPZDataset("new.npz"), training=False, transform=Normalize("x", "stats.npz", std))
        assert_close(batch["x"], EXPECTED)
    with pytest.raises(DataError, match=r"new\.npz.*'mean'"):
        list(Loader(NPZDataset("new.npz"), transform=Normalize("x", "new.npz", 1)))


@pytest.mark.parametrize("target", ["y", "table.y", "x@y", "labels@y", "labels/*"])
def test_named_fields_that_data_for_predictions_lacks_are_left_out(target):
    write_h5("new.h5", x=NEW, table=np.zeros(5, [("other", "f4")]))
    fields = {"y": target, "x": "x"}
    (batch,) = HDF5DataModule(predict="new.h5", fields=fields).predict_dataloader()
    np.testing.assert_equal({key: value.numpy() for key, value in batch.items()}, {"x": NEW})
    for data in (HDF5DataModule(test="new.h5", fields=fields), HDF5DataModule(predict="new.h5", fields={"y": target})):
        with pytest.raises(DataError, match=r"new\.h5"):
            data.setup()
