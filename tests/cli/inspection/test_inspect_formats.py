"""`inspect` recognises what a file is: its config is instantiated, and the batches are checked."""

import io
import re
from pathlib import Path

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hydra.utils import instantiate
from omegaconf import OmegaConf
from PIL import Image
from support import PUBLIC_DATA, joined, needs_public_data, write_h5
from support.commands import suggested_datamodule
from support.matlab import matlab_file, write_array, write_cells

from batchloom.cli.main import main

pytestmark = pytest.mark.filterwarnings("error:.*decode=True")

LABELS = np.arange(12) % 3


@pytest.fixture
def inspected(capsys, tmp_path, monkeypatch):
    """The first batch of the suggested config, and what `inspect` notes."""
    monkeypatch.chdir(tmp_path)

    def inspected(path):
        assert main(["inspect", str(path)]) == 0
        text = capsys.readouterr().out
        assert main(["inspect", str(path), "--yaml"]) == 0
        config, notes = capsys.readouterr()
        assert notes.splitlines()[0] in text
        assert "Not usable" not in text
        data = instantiate(OmegaConf.create(config), shuffle=False, batch_size=4096, return_index=True)
        batch = next(iter(data.train_dataloader()))
        del batch["index"]
        return batch, notes

    return inspected


def shapes(batch):
    return [(key, np.shape(value)) for key, value in batch.items()]


@pytest.mark.parametrize("form", ["csr", "dense", "csc"])
def test_anndata(inspected, form):
    matrix = scipy.sparse.random(12, 50, 0.5, "csr", "f4", random_state=0)
    obs = pd.DataFrame(
        {"cell_id": np.arange(12), "donor_id": pd.Categorical([*"ab"] * 6), "cell_type": pd.Categorical(LABELS)},
        index=np.arange(12).astype(str),
    )
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.AnnData(matrix.toarray() if form == "dense" else matrix.asformat(form), obs).write_h5ad("a.h5ad")
    batch, notes = inspected("a.h5ad")
    assert "AnnData" in notes
    assert batch["cell_type"].tolist() == LABELS.tolist()
    if form == "csc":
        assert "unsure" in notes
        assert "tocsr" in notes
        assert "X" not in batch
    else:
        assert list(batch) == ["X", "cell_type", "donor_id"]
        assert "unsure" not in notes
        np.testing.assert_array_equal(batch["X"], matrix.toarray())


def test_loom(inspected):
    columns = {"col_attrs/CellID": np.arange(12), "col_attrs/ClusterID": LABELS, "row_attrs/Gene": np.arange(40)}
    batch, notes = inspected(write_h5("a.loom", matrix=np.ones((40, 12)), **columns))
    assert "loom" in notes
    assert shapes(batch) == [("matrix", (12, 40)), ("ClusterID", (12,))]


def test_scipy_and_10x(inspected):
    matrix = scipy.sparse.random(50, 12, 0.5, "csc", random_state=0)
    scipy.sparse.save_npz("a.npz", matrix)
    np.testing.assert_array_equal(inspected("a.npz")[0]["x"], matrix.toarray().T)
    parts = {f"matrix/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
    batch, notes = inspected(write_h5("a.h5", **parts, **{"matrix/barcodes": np.arange(12).astype("S")}))
    assert "10x" in notes
    assert shapes(batch) == [("matrix", (12, 50))]


@pytest.mark.parametrize("dimension", ["time", "member"])
def test_netcdf(inspected, dimension):
    with netCDF4.Dataset("a.nc", "w") as file:
        for name, length in ((dimension, 12), ("lat", 12), ("ends", 2)):
            file.createDimension(name, length)
        file.createVariable(dimension, "f8", (dimension,)).bounds = "limits"
        file.createVariable("limits", "f8", (dimension, "ends"))[...] = 0
        file.createVariable("land", "u1", ("lat",))[...] = 1
        file.createVariable("storm", "u1", (dimension,))[...] = LABELS
        packed = file.createVariable("t2m", "i2", ("lat", "time") if dimension == "time" else (dimension, "lat"))
        packed.scale_factor = 0.5
        packed[...] = np.arange(12) + np.zeros((12, 1))
    batch, notes = inspected("a.nc")
    assert list(batch) == ["t2m", "storm"]
    assert repr(dimension) in notes
    assert batch["t2m"][3].tolist() == ([3] * 12 if dimension == "time" else list(range(12)))
    assert ("unsure" in notes) == (dimension != "time")
    assert main(["check", "a.nc"]) == 0


@pytest.mark.parametrize(
    ("stored", "labels", "expected"),
    [((12, 3, 20, 20), (1, 12), (12, 3, 20, 20)), ((30, 12), (1, 12), (12, 30)), ((12, 30), (12, 1), (12, 30))],
    ids=["samples last", "samples first", "labels in a row"],
)
def test_matlab_arrays(inspected, stored, labels, expected):
    with matlab_file("a.mat") as file:
        write_array(file, "X", np.ones(stored))
        write_array(file, "Y", LABELS.reshape(labels).astype("f8"))
        write_array(file, "note", "twelve chars")
    batch, notes = inspected("a.mat")
    assert "MATLAB" in notes
    assert shapes(batch) == [("X", expected), ("Y", (12, 1))]


def test_matlab_cells(inspected):
    with matlab_file("a.mat") as file:
        write_cells(file, "data/trial", [np.ones((5 + number, 2)) for number in range(12)], (12, 1))
        write_cells(file, "data/channels", ["Cz", "Pz"], (1, 2))
        write_array(file["data"], "label", LABELS[None].astype("f8"))
    batch, _ = inspected("a.mat")
    assert batch["trial_lengths"].tolist() == list(range(5, 17))
    assert batch["label"].ravel().tolist() == list(LABELS)


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_pandas(inspected, form):
    pytest.importorskip("tables")
    frame = pd.DataFrame({"a": np.arange(12.0), "b": np.ones(12), "label": LABELS})
    frame.to_hdf("a.h5", key="df", format=form)
    batch, notes = inspected("a.h5")
    assert "pandas" in notes
    np.testing.assert_array_equal(np.column_stack(list(batch.values())), frame.to_numpy())


@pytest.mark.parametrize("name", ["s{}".format, "abcdefghijkl".__getitem__], ids=["numbered", "named"])
@pytest.mark.parametrize("as_attribute", [False, True])
def test_one_group_a_sample(inspected, name, as_attribute):
    with h5py.File("a.h5", "w") as file:
        for number, label in enumerate(LABELS):
            group = file.create_group(name(number))
            group["data"] = np.zeros((3, 8, 8), "u1")
            (group.attrs if as_attribute else group)["target"] = label
    batch, _ = inspected("a.h5")
    assert batch["data"].shape == (12, 3, 8, 8)
    assert batch["target"].tolist() == LABELS.tolist()


def test_graph(inspected):
    np.savez("a.npz", features=np.ones((12, 2)), y=LABELS, edge_index=np.zeros((2, 900), int), edge_attr=np.ones(900))
    batch, notes = inspected("a.npz")
    assert "graph" in notes
    assert list(batch) == ["features", "y"]


def test_samples_on_the_last_axis(inspected):
    np.savez("a.npz", X=np.ones((8, 8, 3, 12)), y=LABELS[:, None])
    assert shapes(inspected("a.npz")[0]) == [("X", (12, 8, 8, 3)), ("y", (12, 1))]


def test_ids_are_no_labels_and_added_keys_stay_free(inspected):
    arrays = {"id": np.arange(12), "index": np.ones((12, 2)), "x": np.ones((12, 9)), "x_lengths": LABELS}
    batch, notes = inspected(write_h5("a.h5", **arrays, class_id=LABELS))
    assert list(batch) == ["x", "class_id", "x_lengths_stored", "index_stored"]
    assert "left out: 'id'" in notes


def test_a_table_is_split_to_leave_out_its_ids(inspected):
    table = np.zeros(12, [("event_id", "i8"), ("label", "i1"), ("hits", "f4", 5)])
    assert list(inspected(write_h5("a.h5", events=table))[0]) == ["hits", "label"]


@needs_public_data
@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("anndata/adata.h5ad", [("X", (30, 20)), ("cat_ordered", (30,))]),
        ("cora/cora.npz", [("attr", (2708, 1433)), ("labels", (2708,))]),
        ("netcdf4/issue672.nc", [("azi_angle_trip", (3264, 82, 1))]),
    ],
)
def test_public_files(inspected, file, expected):
    assert shapes(inspected(PUBLIC_DATA / "public" / file)[0])[:2] == expected


def test_the_input_comes_before_larger_labels_and_a_volume_is_offered(inspected):
    masks = dict.fromkeys(["big_label", "label"], np.zeros((4, 8, 8), "i8"))
    batch, notes = inspected(write_h5("a.h5", raw=np.zeros((4, 8, 8), "u1"), **masks))
    assert list(batch) == ["raw", "label", "big_label"]
    assert re.search(r"unsure.*\nOther likely choices:\n  1 sample of 'raw' uint8 \(4, 8, 8\).*row_axis: null", notes)


def test_a_field_that_is_text_in_some_groups_is_left_out(run):
    groups = {f"m{n}/pos": np.zeros((3 + n, 3)) for n in range(6)} | {f"m{n}/energy": float(n) for n in range(6)}
    write_h5("a.h5", **groups, **{f"m{n}/stress": np.eye(3) if n % 2 else "None" for n in range(6)})
    assert "left out: 'm*/stress'" in run("inspect", "a.h5").out
    assert sorted(joined(suggested_datamodule(run, "a.h5").train_dataloader(), "energy")) == list(range(6))


@pytest.mark.parametrize("name", ["{key}_{split}_{shard}.npy", "{split}/{key}{shard}.npy"])
def test_files_of_fields_are_joined_and_those_of_splits_kept_apart(run, name):
    for split, first in {"train": 0, "valid": 100}.items():
        for shard in range(2):
            rows = first + np.arange(4) + 4 * shard
            for key, values in {"X": np.outer(rows, np.ones(3)), "y": rows}.items():
                path = Path("data", name.format(key=key, split=split, shard=shard))
                path.parent.mkdir(parents=True, exist_ok=True)
                np.save(path, values)
    data = suggested_datamodule(run, "data", "shuffle=false")
    for loader, first in ((data.train_dataloader(), 0), (data.val_dataloader(), 100)):
        assert joined(loader, "X")[:, 0].tolist() == joined(loader, "y").tolist() == list(range(first, first + 8))

    assert run("check", "data").status == 0
    np.save(path, rows[1:])
    assert "differ in rows" in run("check", "data").out


@pytest.mark.parametrize(("growth", "side"), [(0, 20), (4, 224)])
def test_encoded_images_are_decoded(inspected, growth, side):
    with h5py.File("a.h5", "w") as file:
        rows = file.create_dataset("x", (4,), h5py.vlen_dtype("u1"))
        for row in range(4):
            Image.new("RGB", (20, 20 + row * growth), "red").save(encoded := io.BytesIO(), "PNG")
            rows[row] = np.frombuffer(encoded.getvalue(), "u1")
        file["y"] = np.arange(4)
    batch, _ = inspected("a.h5")
    assert shapes(batch) == [("x", (4, 3, side, side)), ("y", (4,))]
    assert batch["x"][0, :, 0, 0].tolist() == [255, 0, 0]
