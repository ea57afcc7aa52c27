"""Files are joined by what they say."""

import os

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import flip_bits, joined

from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader, NPZDataset

pytestmark = pytest.mark.usefixtures("in_tmp_path")
LAT = [10.1, 20.2, 30.3]
LON = [1, 2, 3]


def write_maps(name, lat=LAT, lon=LON, days=(0, 1), since="2020-01-01", transposed=False, dtype="f8"):
    """Each value is 100 times its latitude, plus its longitude."""
    with netCDF4.Dataset(name, "w") as file:
        for dimension, values in {"time": days, "lat": lat, "lon": lon}.items():
            file.createDimension(dimension, len(values))
            file.createVariable(dimension, dtype, (dimension,))[:] = values
        file["time"].units = f"days since {since}"
        values = np.add.outer(100 * np.round(lat), lon)
        dimensions = ("time", "lon", "lat") if transposed else ("time", "lat", "lon")
        file.createVariable("v", "f4", dimensions, zlib=True)[:] = [values.T if transposed else values] * len(days)
    return name


def read(dataset, key):
    return joined(Loader(dataset, shuffle=False), key)


@pytest.mark.parametrize("field", ["v", {"path": "v", "select": "1:, 0"}, {"path": "lat", "static": True}])
def test_coordinates_are_aligned(field):
    write_maps("1.nc")
    write_maps("2.nc", lat=LAT[::-1], lon=[2, 3, 1], dtype="f4")
    values = read(HDF5Dataset("*.nc", {"x": field, "t": "time"}), "x")
    np.testing.assert_allclose(values[2:], values[:2], rtol=1e-6)
    stored = read(HDF5Dataset("*.nc", {"x": field, "t": "time"}, align=False), "x")
    assert not np.allclose(stored[2:], stored[:2])


def test_patches_of_aligned_files():
    write_maps("1.nc")
    write_maps("2.nc", lat=LAT[::-1])
    first, second = np.split(read(HDF5Dataset("*.nc", ["v"], patch=[2, 2]), "v"), 2)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("options", "words"), [({"lat": [10.1, 20.2, 35]}, "along 'lat' it has 35"), ({"transposed": True}, "dimensions")]
)
def test_other_grids_are_refused(options, words):
    with pytest.raises(DataError, match=rf"2\.nc: field 'v'.*{words}.*align=False"):
        HDF5Dataset([write_maps("1.nc"), write_maps("2.nc", **options)], ["v"])


def test_other_splits_follow_training_but_may_lie_elsewhere():
    splits = write_maps("1.nc"), write_maps("2.nc", lat=LAT[::-1]), write_maps("3.nc", lat=[60, 50, 40])
    data = HDF5DataModule(*splits, fields=["v"])
    assert joined(data.val_dataloader(), "v")[0, :, 0].tolist() == [1001, 2001, 3001]
    assert joined(data.test_dataloader(), "v")[0, :, 0].tolist() == [4001, 5001, 6001]


def test_joined_fields_share_their_grid_and_times():
    fields = {"x": "v", "y": "v"}
    sample = HDF5Dataset({"join": {"x": write_maps("x.nc"), "y": write_maps("y.nc", lat=LAT[::-1])}}, fields)[0]
    np.testing.assert_array_equal(sample["x"], sample["y"])
    with pytest.raises(DataError, match="along 'time' their rows are not the same"):
        HDF5Dataset({"join": {"x": "x.nc", "y": write_maps("later.nc", days=(1, 2))}}, fields)


@pytest.mark.parametrize(("since", "words"), [("2020-01-03", None), ("2020-01-02", "before"), ("2020-01-04", "a gap")])
def test_concatenated_times_follow_on(since, words):
    source = {"path": [write_maps("1.nc"), write_maps("2.nc", since=since)], "concatenate": True}
    if words is None:
        assert len(HDF5Dataset(source, ["v"], window=2)) == 3
    else:
        with pytest.raises(DataError, match=rf"2\.nc.*its times.*{words}"):
            HDF5Dataset(source, ["v"], window=2)


@pytest.mark.parametrize("matrix", [np.float32, scipy.sparse.csr_matrix])
def test_genes_are_aligned_or_refused(matrix):
    for number, genes in enumerate(["ABC", "CAB", "ABD"]):
        counts = matrix([["ABCD".index(gene) for gene in genes]] * 2)
        anndata.AnnData(counts, var=pd.DataFrame(index=list(genes))).write_h5ad(f"{number}.h5ad")
    assert read(HDF5Dataset("[01].h5ad", {"x": "X"}), "x").tolist() == [[0, 1, 2]] * 4
    assert read(HDF5Dataset("[01].h5ad", {"x": {"path": "X", "select": "1:"}}), "x").tolist() == [[1, 2]] * 4
    assert joined(HDF5DataModule("0.h5ad", "1.h5ad", fields={"x": "X"}).val_dataloader(), "x").tolist()[0] == [0, 1, 2]
    with pytest.raises(DataError, match=r"2\.h5ad.*along 'genes' it has 'D'.*training data"):
        HDF5DataModule("0.h5ad", "2.h5ad", fields={"x": "X"}).val_dataloader()


def save_cases(pattern, cases):
    for value, case in cases.items():
        os.makedirs(os.path.dirname(pattern.format(case)), exist_ok=True)
        np.save(pattern.format(case), [value])
    return [pattern.format(case) for case in cases.values()]


@pytest.mark.parametrize("cases", [{1: "1", 2: "2", 3: "10"}, {1: "ann", 2: "bob", 3: "cy"}])
def test_joined_files_pair_by_their_names(cases):
    images = save_cases("images/case_{}_0000.npy", cases)
    masks = save_cases("masks/{0}/seg-{0}.npy", cases | {4: "77"})
    dataset = NPZDataset({"join": {"x": images, "y": masks[2::-1]}})
    assert read(dataset, "x").tolist() == read(dataset, "y").tolist()
    with pytest.raises(DataError, match=r"no partner for .*0000\.npy.*seg-77"):
        NPZDataset({"join": {"x": images, "y": masks[1:]}})
    assert len(NPZDataset({"join": {"x": images, "y": masks[1:]}}, align=False)) == 3


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"scaleoffset": 0}, {"dtype": h5py.string_dtype()}])
@pytest.mark.parametrize("cache_decoded", [False, True])
def test_links_of_one_name_to_two_arrays(storage, cache_decoded):
    as_value = str if "dtype" in storage else int
    for name, value in {"a": 1, "b": 2}.items():
        with h5py.File("store.h5", "a") as store, h5py.File(f"{name}.h5", "w") as file:
            store.create_dataset(name, data=[as_value(value)] * 4, chunks=(2,), **storage)
            file["z"] = h5py.ExternalLink("store.h5", name)
    options = {"cache_dir": "cache", "cache_decoded": cache_decoded}
    [batch] = Loader(HDF5Dataset({"join": {"u": "a.h5", "v": "b.h5"}}, {"u": "z", "v": "z"}, **options))
    assert (int(batch["u"][0]), int(batch["v"][0])) == (1, 2)


def test_an_npy_file_is_not_two_fields():
    np.save("images.npy", np.zeros(3))
    with pytest.raises(DataError, match=r"'images', 'labels'.*`join`"):
        NPZDataset("images.npy", {"x": "images", "y": "labels"})


def test_the_checksum_of_a_member_that_fits_is_checked():
    np.savez("a.npz", x=np.zeros((1000, 8), "f4"))
    flip_bits("a.npz", 10_000)
    for reading in (lambda: list(Loader(NPZDataset("a.npz"))), lambda: NPZDataset("a.npz")[0]):
        with pytest.raises(DataError, match=r"a\.npz: field 'x': its CRC"):
            reading()
