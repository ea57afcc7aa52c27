"""The classifier fits itself to whatever form the data has."""

import h5py
import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from support import PUBLIC_DATA, needs_public_data, write_h5
from support.trainers import quiet_trainer

from batchloom import DataError, DataModule, HDF5DataModule
from batchloom.models.classifier import Classifier

CLASS = np.repeat([0, 1, 2], 43)  # sorted, and one more than four batches


def inputs(shape, dtype="f4", scale=20):
    noise = np.random.default_rng(0).random((len(CLASS), *shape))
    return ((noise + 3 * CLASS.reshape(-1, *[1] * len(shape))) * scale).astype(dtype)


def accuracy_after_training(data):
    seed_everything(0, verbose=False)
    model = Classifier.for_data(data, width=4, lr=0.01)
    trainer = quiet_trainer(max_epochs=8, check_val_every_n_epoch=8, num_sanity_val_steps=2)
    trainer.fit(model, datamodule=data)
    return model, float(trainer.callback_metrics["val/accuracy"])


@pytest.mark.parametrize(
    ("x", "axes", "y", "classes"),
    [
        pytest.param(inputs((8, 8), "u1"), "HW", CLASS.astype("u1"), [0, 1, 2], id="grey-integers"),
        pytest.param(inputs((3, 20, 9), "u2", 5000), "CHW", CLASS + 1.0, [1, 2, 3], id="chw-floats_from_one"),
        pytest.param(inputs((9, 20, 3), "f8"), "HWC", CLASS[:, None].astype("f4"), [0, 1, 2], id="hwc-column"),
        pytest.param(inputs((5,), scale=1e6), None, np.eye(3)[CLASS], [0, 1, 2], id="large_vector-one_hot"),
        pytest.param(inputs((), scale=1e-5), None, np.array([-1, 7, 10**9])[CLASS], [-1, 7, 10**9], id="scalar-ids"),
        pytest.param(inputs((2, 6), "f2"), None, np.array([b"c", b"a", b"b"])[CLASS], list("abc"), id="table-text"),
        pytest.param(inputs((2, 3, 4, 4)), None, CLASS > 0, [0, 1], id="volume-bool"),
    ],
)
def test_it_learns_each_form(tmp_path, x, axes, y, classes):
    path = write_h5(tmp_path / "a.h5", x=x, y=y)
    model, accuracy = accuracy_after_training(HDF5DataModule(train=path, val=path))
    assert (model.axes, model.classes, accuracy) == (axes, classes, 1)


def test_it_takes_a_torch_dataset_of_pairs():
    pairs = torch.utils.data.TensorDataset(torch.from_numpy(inputs((4,))), torch.from_numpy(CLASS))
    assert accuracy_after_training(DataModule(train=pairs, val=pairs))[1] == 1


@pytest.mark.parametrize(("x", "y"), [("data", "label"), ("pixels", "labels"), ("x", "digit"), ("z", "y")])
def test_other_names_serve_as_input_and_label(tmp_path, x, y):
    path = write_h5(tmp_path / "a.h5", **{x: inputs((5,)), y: CLASS})
    model = Classifier.for_data(HDF5DataModule(train=path, return_index=True))
    assert (model.input_key, model.label_key) == (x, y)
    assert Classifier.for_data(HDF5DataModule(train=path, as_tuple=[x, y])).classes == [0, 1, 2]


@pytest.mark.parametrize("transform", [None, lambda batch: batch], ids=["labels_alone", "whole_batches"])
def test_classes_that_come_last_or_only_in_a_test_are_found(tmp_path, transform):
    y = np.zeros(40_000, "i2")
    y[-1] = 1
    train = write_h5(tmp_path / "a.h5", x=np.ones((len(y), 2)), y=y)
    test = write_h5(tmp_path / "b.h5", x=np.ones((1, 2)), y=[4])
    options = {"shuffle": False, "max_batches": 1, "batch_size": 999, "drop_last": True, "transform": transform}
    assert Classifier.for_data(HDF5DataModule(train=train, test=test, **options)).classes == [0, 1, 4]


def test_classes_are_those_of_the_chosen_rows_after_the_transforms(tmp_path):
    path = write_h5(tmp_path / "a.h5", x=inputs((5,)), y=CLASS)
    assert Classifier.for_data(HDF5DataModule(train={"path": path, "rows": "50:129"})).classes == [1, 2]
    doubled = HDF5DataModule(train=path, transform=lambda batch: batch | {"y": batch["y"] * 2})
    assert Classifier.for_data(doubled).classes == [0, 2, 4]


def test_a_label_may_be_an_attribute(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, label in (("a", 4), ("b", 2)):
            file.create_dataset(f"data/{name}", data=np.ones((3, 5))).attrs["label"] = label
    data = HDF5DataModule(train=tmp_path / "a.h5", fields={"x": "data/*", "y": "data/*@label"})
    assert Classifier.for_data(data).classes == [2, 4]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"y": CLASS + 0.5}, "0.5, which is no whole number"),
        ({"y": np.where(CLASS, CLASS, np.nan)}, "nan, which is no whole number"),
        ({"y": np.ones((len(CLASS), 3))}, "not one-hot"),
        ({"y": CLASS * 0}, "is always 0"),
        ({}, "needs an input and a label"),
        ({"x": np.array([b"a"] * len(CLASS)), "y": CLASS}, "not an array of real numbers"),
        ({"x": inputs((5,)) * np.inf, "y": CLASS}, "NaN or infinity"),
    ],
    ids=["regression", "nan_label", "multi_label", "one_class", "one_field", "text_input", "infinite_input"],
)
def test_data_that_is_no_classification_task_is_refused(tmp_path, arrays, words):
    path = write_h5(tmp_path / "a.h5", **{"x": inputs((5,))} | arrays)
    with pytest.raises(DataError, match=words):
        Classifier.for_data(HDF5DataModule(train=path))


def test_a_split_of_another_shape_is_refused_before_training(tmp_path):
    train, test = (write_h5(tmp_path / f"{side}.h5", x=inputs((side, side)), y=CLASS) for side in (8, 9))
    with pytest.raises(DataError, match=r"\(9, 9\).*\(8, 8\)"):
        Classifier.for_data(HDF5DataModule(train=train, test=test))


@needs_public_data
def test_caffes_sample_file():
    data = HDF5DataModule(train=PUBLIC_DATA / "caffe" / "sample_data.h5")
    model = Classifier.for_data(data)
    assert (model.input_key, model.label_key, model.classes) == ("data", "label", list(range(1, 11)))


def test_a_missing_category_is_no_class(tmp_path):
    codes = np.where(np.arange(len(CLASS)) % 4, CLASS, -1).astype("i1")
    codes[:40] = -1  # a whole batch of validation
    path = tmp_path / "a.h5ad"
    with h5py.File(path, "w") as file:
        file["x"] = inputs((5,))
        file["y/codes"] = codes
        file["y/categories"] = ["a", "b", "c"]
        file["y"].attrs["encoding-type"] = "categorical"
    model, accuracy = accuracy_after_training(HDF5DataModule(train=path, val=path, fields=["x", "y"]))
    assert model.classes == [0, 1, 2]
    assert accuracy > 0.9
