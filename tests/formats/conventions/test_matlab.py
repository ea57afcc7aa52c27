"""MATLAB's cells, structs and empty arrays, and other references."""

import h5py
import numpy as np
import pytest
from support.conventions import everything
from support.matlab import matlab_file, write_array, write_cells

from batchloom import DataError, HDF5Dataset, Loader

pytestmark = pytest.mark.filterwarnings("error:.*(decode|netCDF dimension)")
TRIALS = [np.arange(3.0 * length).reshape(3, length) + length for length in (400, 2, 700)]


@pytest.mark.parametrize(("shape", "row_axis"), [((4, 1), 0), ((1, 4), 1)])
def test_cells_are_the_arrays_that_they_point_to(tmp_path, shape, row_axis):
    with matlab_file(tmp_path / "a.mat") as file:
        write_cells(file, "trials", [*TRIALS, np.zeros((0, 0))], shape)
        write_cells(file, "subjects/name", ["Åsa", "", "😀", "x"], shape)
        write_cells(file, "subjects/age", [np.full((1, 1), age, "u1") for age in (4, 5, 6, 7)], shape)
    fields = ["trials", "subjects/name", "subjects/age"]
    [batch] = Loader(HDF5Dataset(tmp_path / "a.mat", fields, row_axis=row_axis, ragged="list"), shuffle=False)
    for got, expected in zip(batch["trials"], [*TRIALS, np.zeros((0, 0))], strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    assert batch["subjects/name"] == ["Åsa", "", "😀", "x"]
    assert batch["subjects/age"].flatten().tolist() == [4, 5, 6, 7]
    [padded] = Loader(HDF5Dataset(tmp_path / "a.mat", ["trials"], row_axis=row_axis), shuffle=False)
    assert padded["trials_shapes"].tolist() == [[3, 400], [3, 2], [3, 700], [0, 0]]


def test_select_patches_and_conditions_reach_into_cells(tmp_path):
    path = tmp_path / "a.mat"
    with matlab_file(path) as file:
        write_cells(file, "x", TRIALS, (1, 3))
        write_cells(file, "name", ["a", "b", "a"], (1, 3))
    chosen = {"path": path, "where": "name == a"}
    got = everything(HDF5Dataset(path, {"x": {"path": "x", "select": "1, :2"}}, row_axis=1))
    np.testing.assert_array_equal(got["x"], [trial[1, :2] for trial in TRIALS])
    patches = everything(HDF5Dataset(chosen, ["x"], row_axis=1, patch=[100]))["x"]
    np.testing.assert_array_equal(patches, np.split(np.hstack(TRIALS[::2]), 11, 1))
    [window, _] = HDF5Dataset(path, ["name"], row_axis=1, window=2, window_axis=1)
    assert window["name"] == ["a", "b"]


def test_rows_of_several_cells(tmp_path):
    with matlab_file(tmp_path / "a.mat") as file:
        write_cells(file, "pairs", [*TRIALS, TRIALS[0].astype("f4")], (2, 2))
    [batch] = Loader(HDF5Dataset(tmp_path / "a.mat", ragged="list"), shuffle=False)
    np.testing.assert_array_equal(batch["pairs"][1][0], TRIALS[2])
    np.testing.assert_array_equal(batch["pairs"][1][1], TRIALS[0], strict=True)


def test_a_field_of_the_struct_in_each_cell(tmp_path):
    with matlab_file(tmp_path / "a.mat") as file:
        write_cells(file, "runs", [{"signal": trial} for trial in TRIALS], (3, 1))
    for path in ("runs/signal", "runs.signal"):
        np.testing.assert_array_equal(HDF5Dataset(tmp_path / "a.mat", {"x": path})[2]["x"], TRIALS[2])
    with pytest.raises(DataError, match=r"element 0 is a struct or group of 'signal'.*'runs/name'"):
        HDF5Dataset(tmp_path / "a.mat", ["runs"])


def test_empty_arrays_are_empty_and_plain_text_is_as_stored(tmp_path):
    with matlab_file(tmp_path / "a.mat") as file:
        write_array(file, "none", np.zeros((3, 0), "f4"))
        write_array(file, "word", "abc")
    got = everything(HDF5Dataset(tmp_path / "a.mat"))
    assert got["none"].shape == (3, 0)
    assert got["none"].dtype == np.float32
    assert got["word"].ravel().tolist() == [97, 98, 99]


def test_bad_references_are_named_at_set_up(tmp_path):
    with matlab_file(tmp_path / "a.mat") as file:
        handle = file.create_dataset("label", data=np.uint32([[0xDD000000, 2, 1, 1, 1, 1]]))
        handle.attrs.update(MATLAB_class=np.bytes_("string"), MATLAB_object_decode=3)
        file.create_dataset("objects", data=[handle.ref], dtype=h5py.ref_dtype)
        file.create_dataset("unset", (2,), h5py.ref_dtype)
        write_cells(file, "mixed", ["a", TRIALS[0]], (2, 1))
        loop = file.create_dataset("loop", (1,), h5py.ref_dtype)
        loop[0] = loop.ref
        deleted = write_cells(file, "deleted", TRIALS, (3, 1))
        del file[file[deleted[1, 0]].name]
    causes = {
        "label": "MATLAB object of class 'string'",
        "objects": "element 0 is a handle",
        "unset": "element 0 is a dangling reference",
        "deleted": "element 1 is a dangling reference",
        "mixed": "element 1 is an array, but others are text",
        "loop": "itself an array of references",
    }
    for field, cause in causes.items():
        with pytest.raises(DataError, match=rf"a\.mat: field '{field}'.*{cause}"):
            HDF5Dataset(tmp_path / "a.mat", [field])
