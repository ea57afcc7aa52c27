"""Stores that xarray and anndata wrote, against their own readers, and the presets for anemoi and OME-Zarr."""

import os
import subprocess
import sys

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
import zarr
from support import joined
from support.cases import slow
from support.presets import datamodule, samples_of
from support.zarr_stores import PlainAnemoi, PlainOME, write_anemoi, write_ome

from batchloom import ArrayDataset, DataError, Loader

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore:.*zarr v[23]")

CONTAINERS = [2, 3, "hdf5"]


def weather(first_day=1, latitudes=(10.0, 20.0, 30.0)):
    rng = np.random.default_rng(first_day)
    times = pd.date_range(f"2020-01-{first_day:02}", periods=6)
    packed, gappy = rng.uniform(260, 300, (2, 6, 3, 2))
    packed[1, 2] = gappy[2:4] = np.nan
    counts = rng.integers(0, 3, 6, "i4")
    variables = {
        "packed": (("time", "lat", "lon"), packed),
        "gappy": (("time", "lat", "lon"), gappy.astype("f4")),
        "zeros": ("time", np.zeros(6, "f4")),
        "counts": ("time", counts),
        "seen": ("time", times.where(np.arange(6) != 4)),
        "crs": ((), 4326),
    }
    data = xarray.Dataset(variables, {"time": times, "lat": list(latitudes), "area": ("lat", [1.0, 2.0, 3.0])})
    data["packed"].encoding = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767}
    data["gappy"].encoding = {"_FillValue": -999.0, "chunks": (2, 3, 2)}
    return data


def saved(data, path, container):
    if container == "hdf5":
        data.to_netcdf(path)
    else:
        data.to_zarr(path, zarr_format=container)
    return path


@pytest.mark.parametrize("container", CONTAINERS)
def test_values_are_decoded_as_xarray_does(tmp_path, container):
    path = saved(weather(), tmp_path / "weather", container)
    names = ["counts", "gappy", "packed", "seen", "zeros"]
    [batch] = Loader(ArrayDataset(path, names if container == "hdf5" else None), shuffle=False)
    assert list(batch) == names
    with xarray.open_dataset(path, engine="netcdf4" if container == "hdf5" else "zarr") as expected:
        assert batch.pop("seen").tolist() == expected["seen"].values.astype("M8[ns]").view("i8").tolist()
        for name, values in batch.items():
            np.testing.assert_allclose(values, expected[name], rtol=1e-6)


def test_a_plain_fill_value_is_no_missing_one(tmp_path):
    zarr.create_array(tmp_path, data=np.float32([0, 1]), zarr_format=2, attributes={"units": [[1], [2, 3]]})
    assert [sample["data"] for sample in ArrayDataset(tmp_path)] == [0, 1]


def test_zeros_are_no_gaps_in_anemoi_and_ome_stores(tmp_path):
    write_anemoi(tmp_path)
    assert ArrayDataset(tmp_path / "anemoi.zarr", ["longitudes"])[0]["longitudes"] == 0
    pyramid = {"multiscales": [{"datasets": [{"path": "scale0/image"}]}]}
    image = zarr.create_group(tmp_path / "image.zarr", zarr_format=2, attributes=pyramid)
    image.create_array("scale0/image", data=np.float32([[0, 1]]), attributes={"_ARRAY_DIMENSIONS": ["y", "x"]})
    assert ArrayDataset(tmp_path / "image.zarr")[0]["image"].tolist() == [0, 1]


@pytest.mark.parametrize("mode", ["nczarr", slow("zarr")])
def test_a_store_that_netcdf_wrote(tmp_path, mode):
    script = f"""
import netCDF4
with netCDF4.Dataset("{tmp_path.as_uri()}/store#mode={mode},file", "w") as store:
    store.createDimension("time", 10)
    store.createVariable("x", "f4", ["time"], compression="zlib", shuffle=True, chunksizes=[4])[:] = range(10)
    store.createVariable("scalar", "f4")[...] = 1
"""
    own_plugins = {name: value for name, value in os.environ.items() if name != "HDF5_PLUGIN_PATH"}
    subprocess.run([sys.executable, "-c", script], env=own_plugins, check=True)
    [batch] = Loader(ArrayDataset(tmp_path / "store"), shuffle=False)
    assert list(batch) == ["x"]
    assert batch["x"].tolist() == list(range(10))
    with pytest.raises(DataError, match="name the whole store"):
        ArrayDataset(tmp_path / "store/x")


def test_stores_and_netcdf_files_are_aligned_with_each_other(tmp_path):
    parts = [weather(1), weather(7, (30.0, 20.0, 10.0)), weather(13, (20.0, 10.0, 30.0))]
    paths = [saved(part, tmp_path / str(kind), kind) for part, kind in zip(parts, CONTAINERS, strict=True)]
    found = joined(Loader(ArrayDataset({"path": paths, "concatenate": True}, ["gappy"]), shuffle=False), "gappy")
    np.testing.assert_array_equal(found, np.concatenate([part["gappy"].sortby("lat") for part in parts]))
    with pytest.raises(DataError, match="time"):
        ArrayDataset({"path": paths[1::-1], "concatenate": True}, ["gappy"])


def test_dimensions_in_another_order_are_refused(tmp_path):
    paths = [tmp_path / "a.zarr", tmp_path / "b.zarr"]
    for path, dimensions in zip(paths, [("time", "y", "x"), ("time", "x", "y")], strict=True):
        saved(xarray.Dataset({"v": (dimensions, np.ones((2, 3, 3)))}), path, 3)
    with pytest.raises(DataError, match=r"b.zarr: field 'v': .*dimensions"):
        ArrayDataset(tmp_path)


@pytest.mark.parametrize("container", [slow(2), 3, slow("hdf5")])
def test_anndata(tmp_path, container):
    counts = scipy.sparse.random(5, 4, 0.5, "csr", "f4", random_state=0)
    columns = {
        "kind": pd.Categorical(["T", "B", None, "T", "B"]),
        "age": pd.array([1, 2, 3, 4, 2**60], "Int64"),
        "dose": pd.array([1, None, 3, 4, 5], "Int32"),
        "sick": pd.array([True, None, False, True, True], "boolean"),
    }
    cells = anndata.AnnData(counts, pd.DataFrame(columns, index=list("abcdé")), pd.DataFrame(index=list("wxyz")))
    paths = [tmp_path / "first", tmp_path / "second"]
    with anndata.settings.override(zarr_write_format=3 if container == 3 else 2):
        for path, data in zip(paths, [cells, cells[:, ::-1].copy()], strict=True):
            data.write_h5ad(path) if container == "hdf5" else data.write_zarr(path)

    dataset = ArrayDataset(paths, {"x": "X", "name": "obs/_index"} | {name: f"obs/{name}" for name in columns})
    [batch] = Loader(dataset, shuffle=False)
    np.testing.assert_array_equal(batch["x"], np.tile(counts.toarray(), (2, 1)))
    assert batch["name"] == list("abcdé") * 2
    assert dataset.categories == {"kind": ["B", "T"]} and batch["kind"].tolist() == [1, 0, -1, 1, 0] * 2
    assert batch["age"].tolist() == [1, 2, 3, 4, 2**60] * 2
    np.testing.assert_array_equal(batch["dose"][:5], [1, np.nan, 3, 4, 5])
    np.testing.assert_array_equal(batch["sick"][:5], [1, np.nan, 0, 1, 1])


def test_the_anemoi_preset(tmp_path):
    write_anemoi(tmp_path)
    plain = PlainAnemoi(tmp_path / "anemoi.zarr")
    data = datamodule("anemoi", tmp_path, "datamodule.val=null")
    data.setup("fit")
    samples = dict(samples_of(data.train_dataloader()))
    assert sorted(samples) == list(range(len(plain))) == list(range(21))
    for index, sample in samples.items():
        for key, values in plain[index].items():
            np.testing.assert_array_equal(sample[key], values, strict=True)


def test_the_ome_zarr_preset(tmp_path):
    write_ome(tmp_path)
    data = datamodule("ome_zarr", tmp_path, "datamodule.val=0.34")
    data.setup("fit")
    files = []
    for loader in (data.train_dataloader(), data.val_dataloader()):
        samples = dict(samples_of(loader))
        corners = [(loader.dataset.locate(index).file, one["patch_origin"]) for index, one in samples.items()]
        files.append(set(dict(corners)))
        plain = PlainOME(corners)
        for number, sample in enumerate(samples.values()):
            for key, values in plain[number].items():
                np.testing.assert_array_equal(sample[key], values, strict=True)
    assert len(files[0]) == 2 and len(files[0] | files[1]) == 3


def test_the_default_field_of_an_ome_image_is_its_finest_level(tmp_path):
    write_ome(tmp_path, images=2, shape=(1, 1, 2, 4, 4))
    sample = ArrayDataset(tmp_path / "ome", row_axis=None)[1]
    assert list(sample) == ["image"]
    np.testing.assert_array_equal(sample["image"], zarr.open_array(tmp_path / "ome/1.ome.zarr/s0"))
