"""PredictionWriter, and the indices that Lightning's own writers get."""

import os
import re
from pathlib import Path

import h5py
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from support import write_h5
from support.processes import run_python
from support.trainers import quiet_trainer

from batchloom import DataError, HDF5DataModule, HDF5Dataset, LanguageModelDataModule, Loader, PredictionWriter
from batchloom.transforms import Permute

X = np.random.default_rng(0).random((23, 3), "f4")


class Predicts(pl.LightningModule):
    def __init__(self, function=lambda batch: batch["x"] * 2):
        super().__init__()
        self.function = function

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.function(batch)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": row} for row in X)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_h5("in.h5", x=X, y=np.arange(len(X)))


def read(path="out.h5"):
    found = {}
    with h5py.File(path) as file:
        assert file.attrs["batchloom_format"] == 1
        file.visititems(lambda name, item: found.update({name: item[...]} if isinstance(item, h5py.Dataset) else {}))
    return {name: values for name, values in found.items() if "source/" not in name}


def written(model, data, **options):
    quiet_trainer(callbacks=[PredictionWriter("out.h5")], **options).predict(model, data)
    assert not [name for name in os.listdir() if name.endswith(".part")]
    return read()


@pytest.mark.parametrize(
    "data",
    [
        lambda path: HDF5DataModule(predict=path, batch_size=4),
        lambda path: HDF5DataModule(predict=path, batch_size=4, sample_transform=dict, num_threads=0),
        lambda path: Loader(HDF5Dataset(path), batch_size=4),
        lambda path: Loader(Stream(), batch_size=4, training=False),
        lambda path: torch.utils.data.DataLoader(HDF5Dataset(path), 4, shuffle=True),
        lambda path: torch.utils.data.DataLoader(Stream(), 4),
    ],
    ids=["module", "per_sample", "shuffled", "stream", "torch_shuffled", "torch_stream"],
)
def test_rows_are_in_the_order_of_the_source(path, data):
    np.testing.assert_equal(written(Predicts(), data(path)), {"prediction": X * 2})


def test_continuous_lanes_are_put_back_in_order(path):
    np.save("tokens.npy", np.arange(161))
    data = LanguageModelDataModule(predict="tokens.npy", seq_len=8, batch_size=4, continuous=True)
    found = written(Predicts(lambda batch: batch["inputs"]), data)
    np.testing.assert_equal(found["prediction"], np.arange(160).reshape(20, 8))


def test_dicts_text_padding_and_several_loaders(path):
    def outputs(batch):
        y = batch["y"]
        wide = y[:, None].expand(-1, 1 + int(y[0]) // 16)
        return {
            "half": batch["x"].bfloat16(),
            "name": [f"é{n}" for n in y.tolist()],
            "more": {"odd": y % 2 > 0},
            "wide": wide,
        }

    found = written(
        Predicts(outputs), HDF5DataModule(predict={"a": path, "b": {"path": path, "rows": "3:5"}}, batch_size=16)
    )
    np.testing.assert_equal(found["a/half"], torch.from_numpy(X).bfloat16().float().numpy())
    assert [name.decode() for name in found["b/name"]] == ["é3", "é4"]
    assert found["b/more/odd"].tolist() == [True, False]
    assert found["a/wide"][15:17].tolist() == [[15, 0], [16, 16]]
    assert found["a/wide_shapes"][15:17].tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        pytest.param(lambda batch: batch["x"].sum(), {}, "samples on the first axis", id="no_sample_axis"),
        pytest.param(lambda batch: (batch["x"], batch["y"]), {}, "a tuple", id="a_tuple"),
        pytest.param(lambda batch: {str(batch["y"][0]): batch["x"]}, {}, "same keys", id="keys_change"),
        pytest.param(
            lambda batch: batch["x"].double() if batch["y"][0] else batch["x"], {}, "one type", id="type_changes"
        ),
        pytest.param(lambda batch: batch["x"] if batch["y"][0] < 8 else int("bug"), {}, "bug", id="the_model_raises"),
        pytest.param(
            lambda batch: batch["x"], {"limit_predict_batches": 2}, "limit_predict_batches", id="limited_batches"
        ),
    ],
)
def test_a_failure_leaves_nothing(path, function, options, words):
    with pytest.raises(ValueError, match=words):
        written(Predicts(function), HDF5DataModule(predict=path, batch_size=4), **options)
    assert os.listdir() == ["in.h5"]


def test_a_loader_that_drops_samples_leaves_nothing(path):
    with pytest.raises(ValueError, match="each sample once"):
        written(Predicts(), Loader(HDF5Dataset(path), batch_size=4, drop_last=True))
    assert os.listdir() == ["in.h5"]


def test_no_file_is_replaced(path):
    def rival(batch):
        write_h5("out.h5", mine=np.ones(1))
        return batch["x"]

    with pytest.raises(FileExistsError, match="meanwhile") as caught:
        written(Predicts(rival), HDF5DataModule(predict=path))
    np.testing.assert_equal(read(str(caught.value).rpartition(" in ")[2][:-1])["prediction"], X)
    with pytest.raises(FileExistsError, match="never replace"):
        written(Predicts(lambda batch: 1 / 0), HDF5DataModule(predict=path))
    assert list(HDF5Dataset("out.h5")[0]) == ["mine"]


def test_lightnings_writer_gets_the_indices(path):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, batch_indices, *rest):
            assert batch_indices == prediction.tolist()

        def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
            self.indices = batch_indices

    writer = Writer("batch_and_epoch")
    data = HDF5DataModule(predict=path, batch_size=10)
    quiet_trainer(callbacks=[writer]).predict(Predicts(lambda batch: batch["y"]), data)
    assert writer.indices == [[list(range(10)), list(range(10, 20)), [20, 21, 22]]]


@pytest.mark.slow
def test_three_ranks_of_the_separate_package(path):
    script = """
import torch, pytorch_lightning as pl
from batchloom.pytorch_lightning import HDF5DataModule, PredictionWriter

class Model(pl.LightningModule):
    def predict_step(self, batch):
        return {"x": batch["x"] * 2, "rank": torch.full_like(batch["y"], self.global_rank)}

writer = PredictionWriter("out.h5")
trainer = pl.Trainer(accelerator="cpu", devices=3, strategy="ddp", barebones=True, callbacks=[writer])
trainer.predict(Model(), HDF5DataModule(predict="in.h5", batch_size=1), return_predictions=False)
"""
    with open("run.py", "w") as file:
        file.write(script)
    run_python("run.py")
    np.testing.assert_equal(read(), {"x": X * 2, "rank": np.repeat([0, 1, 2], [7, 8, 8])})
    assert sorted(os.listdir()) == ["in.h5", "out.h5", "run.py"]


def volumes_file(*shapes):
    rng = np.random.default_rng(0)
    volumes = [rng.random((2, *shape), "f4") for shape in shapes]
    with h5py.File("volumes.h5", "w") as file:
        for number, volume in enumerate(volumes):
            file.create_dataset(f"v{number}/x", data=volume, chunks=True)
    return volumes


def patched(**options):
    return HDF5DataModule(predict="volumes.h5", fields={"x": "*/x"}, row_axis=None, batch_size=5, **options)


@pytest.mark.parametrize("stride", [[4, 6, 5], [2, 3, 4], [1, 5, 2]])
def test_a_doubling_model_writes_twice_each_volume(path, stride):
    volumes = volumes_file((9, 13, 11), (4, 6, 5), (5, 20, 7))
    found = written(Predicts(), patched(patch=[4, 6, 5], eval_patch_stride=stride))
    assert list(found) == ["prediction/0", "prediction/1", "prediction/2"]
    for volume, doubled in zip(volumes, found.values(), strict=True):
        np.testing.assert_allclose(doubled, 2 * volume, rtol=1e-6)


def test_overlaps_are_weighted_means_and_classes_are_not_averaged(path):
    def outputs(batch):
        top, left = batch["patch_origin"].unbind(1)
        number = (100 * top + left)[:, None, None].expand(-1, 4, 4)
        return {"mean": number.double(), "class": number, "score": top}

    volumes_file((8, 7))
    found = written(Predicts(outputs), patched(patch=[4, 4], patch_stride=2))
    origins = [(top, left) for top in (0, 2, 4) for left in (0, 2, 3)]
    weights = np.zeros((len(origins), 8, 7))
    for weight, (top, left) in zip(weights, origins, strict=True):
        weight[top : top + 4, left : left + 4] = np.outer([1, 2, 2, 1], [1, 2, 2, 1])
    numbers = np.array(origins) @ [100, 1]
    np.testing.assert_allclose(found["mean/0"], np.tensordot(numbers, weights, 1) / weights.sum(0))
    chosen = np.searchsorted(numbers, found["class/0"])
    np.testing.assert_equal(np.take_along_axis(weights, chosen[None], 0)[0], weights.max(0))
    np.testing.assert_equal(found["patch_origin"], origins)
    np.testing.assert_equal([found["score"], found["patch_volume"]], [np.array(origins)[:, 0], np.zeros(9)])


@pytest.mark.parametrize(
    "outputs", [{"a": X[:2], "a/b": X[:2]}, {"": X[:2]}, {"id": ["a\0b", "c"]}, {"id": ["\ud800"] * 2}]
)
def test_what_cannot_be_written_shows_at_the_first_batch(path, outputs):
    batches = []
    with pytest.raises(ValueError, match="cannot write"):
        written(Predicts(lambda batch: batches.append(batch) or outputs), HDF5DataModule(predict=path, batch_size=2))
    assert len(batches) == 1


@pytest.mark.usefixtures("path")
def test_text_in_another_encoding_and_shapes_of_ones_own():
    files = [write_h5(f"{count}.h5", x=np.ones((count, 2)), id=b"caf\xe9") for count in (3, 5, 2)]
    data = HDF5DataModule(predict=files, row_axis=None, ragged="pad", batch_size=2)
    found = written(Predicts(lambda batch: {key: batch[key] for key in ("x", "x_shapes", "id")}), data)
    assert found["x_shapes"][:, 0].tolist() == [3, 5, 2]
    assert found["id"].tolist() == [b"caf\xe9"] * 3


FULL_DISK = """
import resource, signal, batchloom, lightning.pytorch as pl
class Model(pl.LightningModule):
    def predict_step(self, batch):
        return batch["x"]
    def on_predict_epoch_end(self):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
data = batchloom.HDF5DataModule(predict="large.h5", patch=PATCH, batch_size=400)
try:
    pl.Trainer(callbacks=[batchloom.PredictionWriter("out.h5")], logger=False).predict(Model(), data)
except OSError as error:
    open("error.txt", "w").write(str(error))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("patch", [None, [32, 32]])
def test_a_full_disk_keeps_the_parts(patch):
    x = np.random.default_rng(0).random((400, 32, 32), "f4")
    write_h5("large.h5", x=x)
    run_python("-c", FULL_DISK.replace("PATCH", str(patch)))
    [part] = Path().glob(".out.h5.*.part/*.spool")
    assert re.search(rf"out\.h5 cannot be written.*{part.parent.name}", Path("error.txt").read_text())
    with part.open("rb") as file:
        assert np.load(file).tolist() == list(range(400))
        np.testing.assert_array_equal(np.load(file), x)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(("past", "later"), [([-1, 0], 3), ([-2, -1], 0), ("0:2", "1:3")])
def test_the_latest_steps_get_a_forecast(past, later):
    fields = {"x": {"path": "t", "steps": past}, "y": {"path": "t", "steps": later}}
    found = written(Predicts(dict), HDF5DataModule(predict=write_h5("t.h5", t=np.arange(9.0)), fields=fields))
    assert found["x"].tolist() == [[t, t + 1] for t in range(8)]
    assert np.array_equal(np.isnan(found["y"]), ~found["y_mask"])
    assert not found["y_mask"][-1].all()


def test_no_episode_goes_without_a_prediction(path):
    with pytest.raises(DataError, match="would get no prediction"):
        HDF5DataModule(predict=[path, write_h5("short.h5", x=X[:2], y=[0, 1])], window=3).predict_dataloader()


@pytest.mark.usefixtures("path")
def test_patches_cover_their_volume_the_right_way_round():
    image = np.random.default_rng(0).random((12, 12, 3), "f4")
    options = {"predict": write_h5("image.h5", x=image), "row_axis": None, "patch": [4, 4], "patch_stride": 8}
    model = Predicts(lambda batch: batch["x"])
    with pytest.raises(ValueError, match="Permute reorders the axes"):
        written(model, HDF5DataModule(**options, transform=Permute("x", [2, 1, 0])))
    with pytest.raises(ValueError, match="leave elements without a prediction"):
        written(model, HDF5DataModule(**options, eval_patch_stride=8, transform=Permute("x", [2, 0, 1])))
    found = written(model, HDF5DataModule(**options, transform=Permute("x", [2, 0, 1])))
    np.testing.assert_allclose(found["prediction/0"], image.transpose(2, 0, 1), rtol=1e-6)


def test_the_file_says_where_each_row_came_from_and_names_the_classes(path):
    write_h5("a.h5", **{"one/x": X[:3], "zwölf/x": X[3:5]})
    write_h5("b.h5", **{"one/x": X[5:9]})
    model = Predicts()
    model.classes = ["cat", "Bär", "dog"]
    source = {"path": ["a.h5", "b.h5"], "rows": [1, 4, 7]}
    written(model, HDF5DataModule(predict=source, fields={"x": "*/x"}, batch_size=2))
    with h5py.File("out.h5") as file:
        assert list(file["source/file"].asstr()) == [os.path.abspath(name) for name in ("a.h5", "a.h5", "b.h5")]
        assert list(file["source/group"].asstr()) == ["one", "zwölf", "one"]
        assert list(file["source/row"]) == [1, 1, 2]
        assert list(file["classes"].asstr()) == model.classes


@pytest.mark.parametrize("names", [np.array(["b", "a"]), torch.tensor([7, 3]), list(np.array([7, 3]))])
def test_the_file_reads_as_a_source_of_its_predictions_alone(path, names):
    model = Predicts()
    model.class_names = names
    assert len(written(model, HDF5DataModule(predict=path))["classes"]) == 2
    np.testing.assert_equal(HDF5Dataset("out.h5")[3], {"prediction": X[3] * 2})
    np.testing.assert_equal(HDF5Dataset({"join": {"x": path, "score": "out.h5"}})[3], {"x": X[3], "score": X[3] * 2})


def test_keys_named_source_and_classes_are_kept(path):
    model = Predicts(lambda batch: {"source": batch["x"], "classes": batch["y"]})
    model.classes = ["cat", "dog"]
    written(model, HDF5DataModule(predict=path))
    np.testing.assert_equal(HDF5Dataset("out.h5")[3], {"classes": 3, "source": X[3]})


def test_a_small_volume_is_padded_after_it_is_decoded(path):
    with h5py.File("packed.h5", "w") as file:
        for name in "xy":
            file.create_dataset(name, data=np.ones((1, 3), "i2")).attrs.update(scale_factor=0.5, add_offset=100.0)
    fields = {"x": "x", "y": {"path": "y", "pad": -1}}
    (batch,) = HDF5DataModule(predict="packed.h5", fields=fields, row_axis=None, patch=[2, 4]).predict_dataloader()
    assert batch["x"].tolist() == [[[100.5, 100.5, 100.5, 0], [0, 0, 0, 0]]]
    assert batch["y"].tolist() == [[[100.5, 100.5, 100.5, -1], [-1, -1, -1, -1]]]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_small_volumes_are_padded_and_come_back_in_their_own_shape(path, compression):
    volumes = [X[:2], X[:9].T, X[:4], X[:1, :1]]
    with h5py.File("volumes.h5", "w") as file:
        for number, volume in enumerate(volumes):
            file.create_dataset(f"v{number}/x", data=volume, compression=compression)
    options = {"fields": {"x": {"path": "*/x", "pad": -1}}, "row_axis": None, "patch": [4, 2]}
    data = HDF5DataModule(predict="volumes.h5", **options)
    first = next(iter(data.predict_dataloader()))["x"][0]
    np.testing.assert_array_equal(first, np.pad(X[:2, :2], [(0, 2), (0, 0)], constant_values=-1))

    written(Predicts(), data)
    with h5py.File("out.h5") as file:
        for number, volume in enumerate(volumes):
            stored = file[f"prediction/{number}"]
            np.testing.assert_allclose(stored[:], 2 * volume, rtol=1e-6)
            source = {"file": os.path.abspath("volumes.h5"), "group": f"v{number}", "row": 0}
            assert dict(stored.attrs) == {f"source/{key}": value for key, value in source.items()}


def test_a_list_of_tensors_keeps_the_shape_of_each(path):
    model = Predicts(lambda batch: [torch.ones(y % 5, 2) for y in batch["y"]])
    found = written(model, HDF5DataModule(predict=path, batch_size=4))
    lengths = np.arange(len(X)) % 5
    assert found["prediction_shapes"].tolist() == [[length, 2] for length in lengths]
    np.testing.assert_array_equal(found["prediction"][..., 0], np.arange(4) < lengths[:, None])
