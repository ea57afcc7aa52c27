"""The AnnData and MATLAB presets, against plain per-sample readers."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support.matlab import matlab_file, write_array, write_cells
from support.presets import datamodule, samples_of


def test_anndata(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "cells").mkdir()
    files = []
    for number, types in enumerate([["T cell", "B cell"], ["monocyte", "T cell"], ["NK cell"]]):
        donors = [f"donor {donor}" for donor in range(3 * number, 3 * number + 4)]  # one is in two files
        columns = {"cell_type": rng.choice(types, 60), "donor_id": np.resize(donors, 60)}
        obs = pd.DataFrame(columns, np.arange(60).astype(str), dtype="category")
        counts = scipy.sparse.random(60, 30, 0.2, "csr", "f4", random_state=number)
        path = tmp_path / "cells" / f"{number}.h5ad"
        with anndata.settings.override(allow_write_nullable_strings=True):
            anndata.AnnData(counts, obs).write_h5ad(path, compression="gzip")
        files.append(anndata.read_h5ad(path))

    data = datamodule("anndata", tmp_path)
    assert data.categories["y"] == ["B cell", "NK cell", "T cell", "monocyte"]
    seen = []
    donors_by_split = []
    for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader()):
        donors_by_split.append(set())
        for index, sample in samples_of(loader):
            file = files[index // 60]
            row = index % 60
            np.testing.assert_array_equal(sample["x"], file.X[row].toarray()[0], strict=True)
            assert data.categories["y"][sample["y"]] == file.obs["cell_type"].iloc[row]
            donors_by_split[-1].add(file.obs["donor_id"].iloc[row])
            seen.append(index)
    assert sorted(seen) == list(range(180))
    assert list(map(len, donors_by_split)) == [8, 1, 1]


@pytest.mark.parametrize("form", ["images", "row of cells", "column of cells"])
def test_matlab(tmp_path, form):
    rng = np.random.default_rng(0)
    with matlab_file(tmp_path / "train.mat") as file:
        write_array(file, "Y", rng.integers(1, 4, (1, 30)).astype("f8"))
        if form == "images":
            write_array(file, "X", rng.integers(256, size=(30, 3, 8, 9), dtype="u1"))
        else:
            trials = [rng.random((steps, 4)) for steps in rng.integers(50, 300, 30)]
            write_cells(file, "X", trials, (30, 1) if form == "row of cells" else (1, 30))

    overrides = ["datamodule.fields.x.row_axis=1"] if form == "column of cells" else []
    data = datamodule("matlab", tmp_path, *overrides)
    seen = []
    with h5py.File(tmp_path / "train.mat") as file:
        for index, sample in [*samples_of(data.train_dataloader()), *samples_of(data.val_dataloader())]:
            expected = file["X"][index] if form == "images" else file[file["X"][...].ravel()[index]][...]
            length = sample.get("x_lengths", len(expected))
            np.testing.assert_array_equal(sample["x"][:length], expected, strict=True)
            assert not sample["x"][length:].any()
            assert sample["y"] == file["Y"][0, index]
            seen.append(index)
    assert sorted(seen) == list(range(30))
