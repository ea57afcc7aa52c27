"""NumPy's times and opaque bytes, for which torch has no type."""

import h5py
import numpy as np
import pytest
from support.conventions import everything

from batchloom import DataError, HDF5Dataset, Loader, NPZDataset

pytestmark = pytest.mark.filterwarnings("error:.*(decode|netCDF dimension)")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_times_and_opaque_bytes_in_npz(tmp_path, save):
    when = np.array(["2020-01-01", "NaT", "1969-12-31"], ">M8[D]")
    raw = np.arange(24, dtype="u1").reshape(3, 2, 4)
    table = np.zeros(3, [("n", "u1"), ("wait", "m8[ms]"), ("tag", "V4")])
    table["wait"] = [5, -6, 7]
    table["tag"] = raw[:, 0].copy().view("V4")[:, 0]
    save(tmp_path / "a.npz", when=when, raw=np.asfortranarray(raw.view("V4")[..., 0]), table=table)
    fields = ["when", "raw", "table", "table.wait", "table.tag"]
    [batch] = Loader(NPZDataset(tmp_path / "a.npz", fields), shuffle=False)
    assert batch["when"].tolist() == when.astype("i8").tolist()
    assert batch["raw"].tolist() == raw.tolist()
    assert batch["table"]["wait"].tolist() == batch["table.wait"].tolist() == [5, -6, 7]
    assert batch["table"]["tag"].tolist() == batch["table.tag"].tolist() == raw[:, 0].tolist()


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip", "shuffle": True}, {"maxshape": (None,)}], ids=str)
def test_times_and_opaque_bytes_in_hdf5(tmp_path, storage):
    when = np.arange(5).astype("M8[s]")
    raw = np.arange(15, dtype="u1").reshape(5, 3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("when", data=when.astype(h5py.opaque_dtype(when.dtype)), **storage)
        file.create_dataset("raw", data=raw.view("V3")[:, 0], **storage)
        file.attrs["key"] = np.void(b"\1\0")
    got = everything(HDF5Dataset(tmp_path / "a.h5", ["when", "raw", "@key"]))
    assert got["when"].tolist() == list(range(5))
    assert got["raw"].tolist() == raw.tolist()
    assert got["@key"].tolist() == [[1, 0]] * 5


def test_times_in_different_units_do_not_mix(tmp_path):
    for unit in ("s", "ms"):
        np.save(tmp_path / f"{unit}.npy", np.zeros(2, f"M8[{unit}]"))
    with pytest.raises(DataError, match=r"datetime64\[s\].*datetime64\[ms\]"):
        NPZDataset(tmp_path)
