"""Every format passes `check_format`, on files that its own library wrote."""

import shutil
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
import torch
from support import write_h5

from batchloom.formats.array import ContiguousArray
from batchloom.formats.container import OneArrayContainer
from batchloom.formats.detection import FORMATS, FileFormat
from batchloom.testing import check_format

X = np.random.default_rng(0).random((23, 5, 6), "f4")
NUMBERS = {"x": X, "y": np.arange(23)}
TEXTS = {"name": [f"é{number}" for number in range(23)]}
RAGGED = {"ids": [np.arange(number % 5, dtype="i4") for number in range(23)]}
EVERYTHING = NUMBERS | TEXTS | RAGGED


def objects(rows):
    return np.fromiter(rows, object)


def hdf5(path):
    write_h5(path, {"chunks": True, "compression": "gzip"}, y=NUMBERS["y"])
    with h5py.File(path, "a") as file:
        file.create_dataset("x", data=X, chunks=(4, 2, 4), compression="gzip")
        file["name"] = TEXTS["name"]
        file.create_dataset("ids", data=objects(RAGGED["ids"]), dtype=h5py.vlen_dtype("i4"))
    return path, EVERYTHING


def npz(path, save=np.savez):
    with open(path, "wb") as stream:
        save(stream, **NUMBERS, **TEXTS)
    return path, NUMBERS | TEXTS


def compressed_npz(path):
    return npz(path, np.savez_compressed)


def npy(path):
    with open(path, "wb") as stream:
        np.save(stream, X)
    return path, {"x": X}


def zarr_folder(path, **options):
    group = pytest.importorskip("zarr").open_group(path, mode="w")
    group.create_array("x", data=X, chunks=(4, 2, 4), **options)
    group.create_array("y", data=NUMBERS["y"])
    group.create_array("name", shape=(23,), chunks=(5,), dtype=str)[:] = TEXTS["name"]
    return path, NUMBERS | TEXTS


def zarr_shards(path):
    return zarr_folder(path, shards=(8, 4, 8))


def zarr_zip(path):
    folder, expected = zarr_folder(path)
    return Path(shutil.make_archive(str(path), "zip", folder)), expected


def arrow_table():
    pyarrow = pytest.importorskip("pyarrow")
    x = pyarrow.array(X.tolist(), pyarrow.list_(pyarrow.list_(pyarrow.float32())))
    return pyarrow.table(EVERYTHING | {"x": x})


def in_uneven_groups(table, writer):
    with writer:
        for start, count in [(0, 3), (3, 11), (14, 9)]:
            writer.write_table(table.slice(start, count))


def parquet(path):
    table = arrow_table()
    in_uneven_groups(table, pytest.importorskip("pyarrow.parquet").ParquetWriter(path, table.schema))
    return path, EVERYTHING


def arrow_stream(path, kind="new_stream"):
    table = arrow_table()
    in_uneven_groups(table, getattr(pytest.importorskip("pyarrow.ipc"), kind)(str(path), table.schema))
    return path, EVERYTHING


def arrow_file(path):
    return arrow_stream(path, "new_file")


def blosc2_file(path):
    pytest.importorskip("blosc2").asarray(X, urlpath=str(path), chunks=(4, 2, 4))
    return path, {"x": X}


def numpy_arrays(path):
    return {"arrays": NUMBERS | {"name": objects(TEXTS["name"]), "ids": objects(RAGGED["ids"])}}, EVERYTHING


def numpy_views(path):
    npy(path)
    arrays = {"x": np.load(path, mmap_mode="r")[::-1, 1:], "y": NUMBERS["y"].astype(">i8")}
    return {"arrays": arrays}, NUMBERS | {"x": X[::-1, 1:]}


def torch_tensors(path):
    torch.save({key: torch.from_numpy(values) for key, values in NUMBERS.items()}, path)
    return {"arrays": torch.load(path, mmap=True, weights_only=True)}, NUMBERS


def h5py_datasets(path):
    hdf5(path)
    return {"arrays": h5py.File(path)}, EVERYTHING


def xarray_variables(path):
    xarray = pytest.importorskip("xarray")
    xarray.Dataset({"x": (("t", "a", "b"), X)}).to_netcdf(path, encoding={"x": {"chunksizes": (4, 2, 4)}})
    return {"arrays": xarray.open_dataset(path)}, {"x": X}


def blosc2_arrays(path):
    blosc2 = pytest.importorskip("blosc2")
    path, _ = blosc2_file(path.with_suffix(".b2nd"))
    return {"arrays": {"x": blosc2.open(str(path), mode="r"), "y": blosc2.asarray(NUMBERS["y"])}}, NUMBERS


def tiff_pages(path):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(path, X)
    return {"arrays": {"x": tifffile.memmap(path, mode="r")}}, {"x": X}


QUICK = [hdf5, zarr_shards, parquet, numpy_arrays]
SLOW = [zarr_folder, zarr_zip, npz, compressed_npz, npy, arrow_stream, arrow_file, blosc2_file]
SLOW += [numpy_views, torch_tensors, h5py_datasets, xarray_variables, blosc2_arrays, tiff_pages]


@pytest.mark.parametrize("write", [*QUICK, *(pytest.param(write, marks=pytest.mark.slow) for write in SLOW)])
def test_a_format_conforms(tmp_path, write):
    check_format(*write(tmp_path / "data"), urls=write is not blosc2_file)


class Trusting(OneArrayContainer):
    """Its rows are as many as the file has room for, so it cannot tell that some are missing."""

    format = "trusting"

    def _only_array(self):
        return ContiguousArray(self.file, "", (self.file.size - 4,), np.dtype("u1"), offset=4)


@pytest.mark.parametrize(("shift", "message"), [(0, "Cut to .* bytes, it was not refused"), (1, "other values")])
def test_a_faulty_format_does_not(tmp_path, shift, message):
    (tmp_path / "data").write_bytes(b"\0OWN" + bytes(range(200)))
    known = mock.patch.dict(FORMATS, trusting=FileFormat((b"\0OWN",), Trusting))
    with known, pytest.raises(AssertionError, match=message):
        check_format(tmp_path / "data", {"x": np.arange(200, dtype="u1") + shift})
