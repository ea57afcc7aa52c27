"""Sparse matrices from AnnData, SciPy, 10x and MATLAB, read as dense rows."""

import pickle

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse
from support.anndata_files import sparse_counts, write_h5ad
from support.conventions import answer, everything

import batchloom
from batchloom import DataError, HDF5Dataset, Loader, NPZDataset
from batchloom.formats.views import SlicedArray
from batchloom.reading.field import Field, Request

pytestmark = pytest.mark.filterwarnings("error:.*(decode|netCDF dimension)")


@pytest.mark.parametrize("options", [{}, {"memory_limit": "1MiB"}, {"shuffle": False}], ids=str)
def test_anndata_rows_are_dense(tmp_path, options):
    paths = [write_h5ad(tmp_path / f"{n}.h5ad", sparse_counts(n, 1500, 400)) for n in range(2)]
    expected = np.concatenate([anndata.read_h5ad(path).X.toarray() for path in paths])
    np.testing.assert_array_equal(everything(HDF5Dataset(paths, ["X"]), **options)["X"], expected, strict=True)


def test_sparse_rows_are_cached_sparse(tmp_path):
    matrix = scipy.sparse.eye(64, 200_000, dtype="f4", format="csr")
    loader = Loader(HDF5Dataset(write_h5ad(tmp_path / "a.h5ad", matrix), ["X"]), memory_limit="1MiB", batch_size=1)
    assert sum(float(batch["X"].sum()) for batch in loader) == 64
    field = batchloom.open_field(tmp_path / "a.h5ad", "X")
    assert field.shape == matrix.shape
    assert field.held_bytes < 64 * 1024


def test_any_request_and_view_of_a_matrix(tmp_path):
    paths = [write_h5ad(tmp_path / f"{n}.h5ad", sparse_counts(n)) for n in range(2)]
    expected = np.concatenate([sparse_counts(n).toarray() for n in range(2)])
    field = pickle.loads(pickle.dumps(batchloom.open_field(paths, "X")))
    rows = np.array([[599, 3], [3, 300]])
    np.testing.assert_array_equal(answer(field.rows(rows)), expected[rows])
    runs = Request(field, np.array([298, 2]), 3, np.array([3, 1]))
    np.testing.assert_array_equal(answer(runs), expected[[[298, 299, 300], [2, 2, 2]]])
    view = Field([SlicedArray(array, 1, 7, 19) for array in field.arrays])
    np.testing.assert_array_equal(answer(view.rows(rows)), expected[rows, 7:19])
    whole = batchloom.open_field(paths, "X", row_axis=None)
    np.testing.assert_array_equal(answer(whole.rows([1]))[0], expected[300:])


def test_select_and_patches_of_a_matrix(tmp_path):
    path = write_h5ad(tmp_path / "a.h5ad", sparse_counts(0))
    genes = everything(HDF5Dataset(path, {"x": {"path": "X", "select": [30, 1, 2]}}))["x"]
    np.testing.assert_array_equal(genes, sparse_counts(0).toarray()[:, [30, 1, 2]])
    np.testing.assert_array_equal(
        everything(HDF5Dataset(path, ["X"], patch=[10]))["X"], sparse_counts(0).toarray().reshape(-1, 10)
    )


def test_sparse_and_dense_files_mix(tmp_path):
    paths = [
        write_h5ad(tmp_path / "1.h5ad", sparse_counts(1)),
        write_h5ad(tmp_path / "2.h5ad", sparse_counts(2).toarray()),
    ]
    expected = scipy.sparse.vstack([sparse_counts(1), sparse_counts(2)]).toarray()
    np.testing.assert_array_equal(everything(HDF5Dataset(paths, ["X"]))["X"], expected)


@pytest.mark.parametrize("compressed", [True, False])
def test_scipy_npz(tmp_path, compressed):
    scipy.sparse.save_npz(tmp_path / "csr.npz", sparse_counts(0), compressed)
    scipy.sparse.save_npz(tmp_path / "csc.npz", sparse_counts(0).tocsc(), compressed)
    expected = sparse_counts(0).toarray()
    np.testing.assert_array_equal(everything(NPZDataset(tmp_path / "csr.npz"))["data"], expected)
    np.testing.assert_array_equal(everything(NPZDataset(tmp_path / "csc.npz", ["x"], row_axis=1))["x"], expected.T)
    with pytest.raises(DataError, match=r"csc\.npz: field 'x'.*CSC.*row_axis=1"):
        NPZDataset(tmp_path / "csc.npz", ["x"])


def test_unsorted_and_repeated_entries_add_up_as_in_scipy(tmp_path):
    matrix = scipy.sparse.csr_matrix(([1, 2, 4, 8, 16], [2, 0, 2, 1, 0], [0, 3, 3, 5]), (3, 3))
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    np.testing.assert_array_equal(everything(NPZDataset(tmp_path / "a.npz"))["data"], matrix.toarray())


def test_10x_and_matlab_matrices(tmp_path):
    genes_by_cells = sparse_counts(0).T.tocsc()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for part, in_matlab in (("data", "data"), ("indices", "ir"), ("indptr", "jc")):
            file[f"matrix/{part}"] = file[f"m/{in_matlab}"] = getattr(genes_by_cells, part)
        file["matrix/shape"] = genes_by_cells.shape
        file["matrix/barcodes"] = np.arange(300).astype("S")
        file["m"].attrs["MATLAB_sparse"] = np.uint64(40)
    got = everything(HDF5Dataset(tmp_path / "a.h5", ["matrix", "m", "matrix/barcodes"]))
    np.testing.assert_array_equal(got["matrix"], sparse_counts(0).toarray())
    np.testing.assert_array_equal(got["m"], sparse_counts(0).toarray())


@pytest.mark.parametrize(
    ("part", "place", "value", "cause"),
    [
        pytest.param("indptr", 5, 10**6, "does not rise", id="falling_index"),
        pytest.param("indptr", -1, 10**6, "counts 1000000 values", id="index_past_the_values"),
        pytest.param("indices", 0, 40, "row 0 names the place 40", id="column_past_the_end"),
        pytest.param("indices", 0, -1, "row 0 names the place -1", id="negative_column"),
    ],
)
def test_broken_sparse_index(tmp_path, part, place, value, cause):
    with h5py.File(write_h5ad(tmp_path / "a.h5ad", sparse_counts(0)), "r+") as file:
        file["X"][part][place] = value
    with pytest.raises(DataError, match=rf"a\.h5ad: field 'X': its sparse index is broken.*{cause}.*again"):
        everything(HDF5Dataset(tmp_path / "a.h5ad", ["X"]))
