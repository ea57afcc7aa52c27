"""A source's `arrays`, and nnU-Net's files. `test_conformance.py` compares the values of each kind of object."""

import pickle
import threading
import time

import h5py
import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from support import joined, write_h5
from support.presets import datamodule, samples_of

from batchloom import ArrayDataModule, ArrayDataset, DataError, Loader

X = np.arange(4000 * 256, dtype="f4").reshape(4000, 256)


class Chunked:
    """It counts the rows of the chunks that slices touch, and notices two threads at once."""

    shape, dtype, chunks = X.shape, X.dtype, (10, 256)

    def __init__(self):
        self.rows_decoded = 0
        self.busy = threading.Lock()

    def __getitem__(self, box):
        assert self.busy.acquire(blocking=False)
        time.sleep(0)
        self.rows_decoded += -(-box[0].stop // 10) * 10 - box[0].start // 10 * 10
        self.busy.release()
        return X[box]


def test_chunks_shape_the_shuffle_and_the_cache():
    array = Chunked()
    dataset = ArrayDataset({"arrays": {"x": array}})
    found = joined(Loader(dataset, batch_size=50, memory_limit="1MiB", block_size=10, num_threads=4), "x")
    assert array.rows_decoded < 1.2 * len(X)
    assert not np.array_equal(found, X)
    np.testing.assert_array_equal(found[found[:, 0].argsort()], X)


def test_an_array_in_memory_is_not_copied_into_the_cache():
    x = X.copy()
    loader = Loader(ArrayDataset({"arrays": {"x": x}}), batch_size=1000)
    list(loader)
    x[:] = 1
    assert (joined(loader, "x") == 1).all()


@pytest.mark.parametrize("kind", ["numpy", "torch", "memmap", "h5py", "pandas"])
def test_splits_that_share_rows_are_refused(tmp_path, kind):
    np.save(tmp_path / "x.npy", X)
    write_h5(tmp_path / "x.h5", x=X)
    frame = pytest.importorskip("pandas").DataFrame(X[:, :2]) if kind == "pandas" else None

    def rows(start, stop):
        if kind == "h5py":
            return {"arrays": {"x": h5py.File(tmp_path / "x.h5")["x"]}, "rows": slice(start, stop)}
        if kind == "pandas":
            return {"arrays": frame[start:stop]}
        whole = {"numpy": X, "torch": torch.from_numpy(X), "memmap": np.load(tmp_path / "x.npy", mmap_mode="r")}
        return {"arrays": {"x": whole[kind][start:stop]}}

    ArrayDataModule(rows(0, 3000), rows(3000, 4000)).setup()
    with pytest.raises(DataError, match="rows that are in both"):
        ArrayDataModule(rows(0, 3000), rows(2999, 4000)).setup()


def _check_splits(train, apart, overlapping):
    for val in apart:
        ArrayDataModule(train, val).setup()
    for val in overlapping:
        with pytest.raises(DataError, match="rows that are in both"):
            ArrayDataModule(train, val).setup()


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [False, True])
def test_slices_of_xarray_that_share_rows_are_refused(tmp_path, lazy):
    xarray = pytest.importorskip("xarray")
    data = xarray.Dataset({"x": (("time", "place"), X[:20])}, {"time": np.arange(20).astype("M8[D]")})
    if lazy:
        data.to_zarr(tmp_path / "a.zarr", consolidated=False)
        data = xarray.open_zarr(tmp_path / "a.zarr", chunks=None, consolidated=False)

    def part(*times, place=slice(8)):
        return {"arrays": data.isel(time=slice(*times), place=place)}

    apart = [part(10, 20), part(10, place=slice(8, 16)), part(20) | {"rows": slice(10, 20)}]
    _check_splits(part(10), apart, [part(9, 20), part(0, 20, 3), part(None, None, -1)])


def test_two_openings_of_a_zarr_array_are_one(tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.create_array(tmp_path / "a", data=X[:20])
    train, apart, overlapping = (
        {"arrays": {"x": zarr.open(tmp_path / "a", mode="r")}, "rows": rows}
        for rows in (slice(10), slice(10, 20), slice(9, 20))
    )
    _check_splits(train, [apart], [overlapping])


def test_a_resume_notices_arrays_that_have_changed_places():
    def loader(*arrays):
        return Loader(ArrayDataset([{"arrays": {"x": array.copy()}} for array in arrays]), batch_size=100)

    first = loader(X[:200], X[200:400])
    batches = iter(first)
    next(batches)
    resumed = loader(X[:200], X[200:400])
    resumed.load_state_dict(state := first.state_dict())
    np.testing.assert_array_equal(joined(resumed, "x"), joined(batches, "x"))
    with pytest.raises(ValueError, match="another order"):
        loader(X[200:400], X[:200]).load_state_dict(state)


def test_a_module_is_pickled_without_the_data_of_its_files(tmp_path):
    np.save(tmp_path / "x.npy", X)
    write_h5(tmp_path / "y.h5", y=X)
    arrays = {"x": np.load(tmp_path / "x.npy", mmap_mode="r")[1:, ::2], "y": h5py.File(tmp_path / "y.h5")["y"]}
    data = ArrayDataModule({"arrays": {"x": arrays["x"]}}, test={"arrays": {"y": arrays["y"]}})
    data.setup()
    pickled = pickle.dumps(data)
    assert len(pickled) < X.nbytes / 20
    copy = pickle.loads(pickled)
    np.testing.assert_array_equal(joined(copy.train_dataloader(), "x"), joined(data.train_dataloader(), "x"))
    np.testing.assert_array_equal(joined(copy.test_dataloader(), "y"), X)


def test_a_checkpoint_holds_no_data_and_asks_for_it():
    data = ArrayDataModule({"arrays": {"x": np.full(5, 1234.5)}})
    assert "1234" not in repr(dict(data.hparams))
    with pytest.raises(ValueError, match="Pass it again"):
        ArrayDataModule(**data.hparams)


def test_a_config_names_each_array_by_a_target(tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = {"_target_": "numpy.load", "file": str(tmp_path / "x.npy"), "mmap_mode": "r"}
    data = instantiate({"_target_": "batchloom.ArrayDataModule", "test": {"arrays": {"x": x}}, "batch_size": 1000})
    np.testing.assert_array_equal(joined(data.test_dataloader(), "x"), X)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (X, "An array goes into"),
        ({"x": X}, "Give them as {'arrays'"),
        ({"x": "x.npy"}, "give {'join'"),
        ({"arrays": {1: X, "1": X}}, "2 arrays that are named '1'"),
        ({"arrays": [X]}, "must map names to arrays"),
        ({"arrays": {"x": [1, 2]}}, r"arrays\[0\]: field 'x': it is a list"),
        ({"arrays": {"x": torch.ones(2, dtype=torch.bfloat16)}}, "bfloat16"),
        ({"arrays": {"x": np.array(["a", None, "b"], object)[::-1][[1, 0, 2]]}}, "differ in type"),
        ({"arrays": {"x": np.ma.array([1, 2], mask=[True, False])}}, "masked values"),
        ({"arrays": {"x": X, "y": X[:5]}}, "'y'.* 5 rows"),
    ],
)
def test_what_is_no_array(source, message):
    with pytest.raises((DataError, ValueError), match=message):
        list(Loader(ArrayDataset(source)))


def test_the_nnunet_preset(tmp_path):
    blosc2 = pytest.importorskip("blosc2")
    folder = tmp_path / "nnUNetPlans_3d_fullres"
    folder.mkdir()
    rng = np.random.default_rng(0)
    for case, shape in {"liver_1": (40, 70, 64), "liver_10": (33, 64, 80), "liver_2": (32, 64, 64)}.items():
        for suffix, values in {
            "": rng.random((2, *shape), "f4"),
            "_seg": rng.integers(-1, 3, (1, *shape), "i1"),
        }.items():
            blosc2.asarray(values, urlpath=str(folder / f"{case}{suffix}.b2nd"), chunks=(1, 16, 48, 48))
        (folder / f"{case}.pkl").write_bytes(pickle.dumps({}))

    data = datamodule("nnunet", tmp_path)
    cases = []
    for loader in (data.train_dataloader(), data.val_dataloader()):
        cases.append(set())
        for index, sample in samples_of(loader):
            path = loader.dataset.locate(index).file.replace("_seg", "")
            cases[-1].add(path)
            box = (
                slice(None),
                *(slice(start, start + side) for start, side in zip(sample["patch_origin"], (32, 64, 64), strict=True)),
            )
            np.testing.assert_array_equal(sample["image"], blosc2.open(path, mode="r")[box])
            np.testing.assert_array_equal(
                sample["label"], blosc2.open(path.replace(".b2nd", "_seg.b2nd"), mode="r")[box]
            )
    assert [len(own) for own in cases] == [2, 1] and cases[0].isdisjoint(cases[1])
