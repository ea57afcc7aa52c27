"""What a newcomer types first: typos, slices, `repr`, and the line at set-up."""

import inspect
import io
import logging

import numpy as np
import pytest
import torch
from PIL import Image
from support import write_h5
from torch.utils.data import default_collate

from batchloom import DataModule, HDF5DataModule, HDF5Dataset, Loader
from batchloom.transforms import Cast, DecodeImage, RandomCrop, Resize


@pytest.fixture
def path(tmp_path):
    return write_h5(tmp_path / "a.h5", x=np.zeros((10, 3, 20, 30), "u1"), y=np.arange(10))


@pytest.mark.parametrize(
    ("cls", "option", "advice"),
    [
        (HDF5DataModule, "batchsize", "'batch_size'"),
        (HDF5DataModule, "transforms", "'transform'"),
        (HDF5DataModule, "pin_memory", "Remove it"),
        (HDF5DataModule, "colour", "memory_limit"),
        (Loader, "prefetch_factor", "`prefetch`"),
        (HDF5Dataset, "feilds", "'fields'"),
        (HDF5Dataset, "batch_size", "Loader"),
    ],
)
def test_an_unknown_option_gets_advice(cls, option, advice):
    with pytest.raises(TypeError, match=f"^{cls.__name__} has no option '{option}'.*{advice}"):
        cls("a.h5", **{option: 1})


@pytest.mark.parametrize(("cls", "first"), [(HDF5DataModule, "train"), (Loader, "dataset"), (HDF5Dataset, "source")])
def test_signatures_show_the_arguments(cls, first):
    assert next(iter(inspect.signature(cls).parameters)) == first


@pytest.mark.parametrize(
    "index",
    [np.s_[:5], np.s_[::-3], np.s_[4:4], [1, -2, 1], np.arange(10) > 6, torch.tensor([3]), torch.tensor(3)],
    ids=str,
)
def test_indices_are_numpys(path, index):
    expected = np.arange(10)[index.numpy() if torch.is_tensor(index) else index]
    rows = HDF5Dataset(path)[index]
    assert rows["y"].tolist() == expected.tolist()
    assert rows["x"].shape == (*expected.shape, 3, 20, 30)


@pytest.mark.parametrize("index", ["x", 1.5, (0, 1), [True, False]], ids=str)
def test_other_indices_are_refused(path, index):
    with pytest.raises(TypeError, match="no index of rows"):
        HDF5Dataset(path)[index]


def test_datasets_add_up_unless_that_loses_weights(path):
    dataset = HDF5Dataset(path)
    assert isinstance(dataset, torch.utils.data.Dataset)
    assert [sample["y"] for sample in dataset + dataset] == [*range(10), *range(10)]
    with pytest.raises(ValueError, match="weight"):
        dataset + HDF5Dataset({"path": path, "weight": 2})


def test_eval_collate_fn_replaces_collate_fn(path):
    data = HDF5DataModule(path, val=0.2, collate_fn=len)
    val = data.val_dataloader()
    assert list(val) == [2]
    data.eval_collate_fn = default_collate
    assert [len(batch["y"]) for batch in val] == [2]
    assert list(data.train_dataloader()) == [8]


def test_repr_opens_nothing_and_shows_no_secret(path):
    assert repr(HDF5DataModule("absent.h5", val=0.2)) == "HDF5DataModule(train='absent.h5'; val=0.2)"
    assert "secret" not in repr(HDF5DataModule("http://me:secret@127.0.0.1:1/a.h5"))
    assert repr(DataModule([1, 2])) == "DataModule(train=list)"
    data = HDF5DataModule(path)
    data.setup()
    assert "train has 10 samples of 'x' uint8" in repr(data)


def never_called(batch):
    raise AssertionError


@pytest.fixture
def line_of(monkeypatch):
    def line_of(data):
        lines = []
        log = logging.getLogger("lightning.pytorch.batchloom")
        monkeypatch.setattr(log, "info", lambda text, *values: lines.append(text % values))
        data.setup()
        return lines[-1]

    return line_of


def test_the_line_at_set_up_shows_what_the_model_gets(path, line_of):
    transform = [RandomCrop("x", 8), Cast("x", "float16")]
    data = HDF5DataModule(path, val=0.2, transform=transform, eval_transform=[Resize("x", [4, 6]), never_called])
    assert line_of(data).endswith(
        "in train the model gets 'x' float16 (3, 8, 8); in val the model gets 'x' uint8 (3, 4, 6) through never_called"
    )
    assert "model" not in line_of(HDF5DataModule(path))


def test_the_line_at_set_up_follows_decoding(tmp_path, line_of):
    Image.new("RGB", (24, 32)).save(file := io.BytesIO(), "PNG")
    path = write_h5(tmp_path / "a.h5", x=[np.frombuffer(file.getvalue(), "u1")] * 2)
    assert line_of(HDF5DataModule(path, transform=DecodeImage("x"))).endswith("'x' uint8 (3, ?, ?)")
    cropped = HDF5DataModule(path, transform=[DecodeImage("x", "L"), RandomCrop("x", 8)])
    assert line_of(cropped).endswith("'x' uint8 (1, 8, 8)")


@pytest.mark.parametrize(
    ("name", "advice"),
    [("batch", "'batch_size'"), ("workers", "'num_workers'"), ("val_split", "Set `val`"), ("columns", "`fields`")],
)
def test_a_name_from_another_library_gets_ours(name, advice):
    with pytest.raises(TypeError, match=advice):
        HDF5DataModule(**{name: 1})
