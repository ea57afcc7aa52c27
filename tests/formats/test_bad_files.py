"""Files that are not what they seem, claim too much, or change during a run."""

import os
import pickle
import shutil
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
from support import numbered_h5, numbered_x, write_h5
from support.conventions import answer
from support.memory import allocating_less_than

from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader, open_field

ROWS = np.arange(4000)


def write_netcdf3(path):
    with scipy.io.netcdf_file(path, "w") as file:
        file.createDimension("n", 3)


def write_zip(path, member):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member, "")


LOOKALIKES = {
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "MATLAB file older than v7.3": lambda path: scipy.io.savemat(path, {"x": ROWS}, appendmat=False),
    "netCDF-3": write_netcdf3,
    "pickle": lambda path: path.write_bytes(pickle.dumps(ROWS)),
    "empty": lambda path: path.touch(),
    "gzip": lambda path: path.write_bytes(b"\x1f\x8b\x08" + bytes(40)),
    "torch.save": lambda path: write_zip(path, "model/data.pkl"),
    "ZIP archive": lambda path: write_zip(path, "notes.txt"),
    "TIFF.*arrays": lambda path: path.write_bytes(b"II*\0" + bytes(40)),
    "not an HDF5, NPZ": lambda path: path.write_bytes(b"\x89XYZ\r\n\x1a\n" + bytes(4000)),
}


@pytest.mark.parametrize("name", ["a.h5", "a.npz", "a"])
@pytest.mark.parametrize("what", LOOKALIKES)
def test_other_formats_are_named(tmp_path, name, what):
    LOOKALIKES[what](tmp_path / name)
    with pytest.raises(DataError, match=f"{name}: it is .*{what}"):
        HDF5Dataset(tmp_path / name)


@pytest.mark.parametrize("source", ["rows.csv", "*.csv", "."])
def test_a_text_table_is_named_however_it_is_reached(in_tmp_path, tmp_path, source):
    (tmp_path / "rows.csv").write_text("x,y\n1,2\n")
    with pytest.raises(DataError, match=r"rows\.csv:? (it )?is a table as text\. Save it as Parquet"):
        HDF5Dataset(source)


def test_a_clash_of_types_names_both_arrays(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["first/x"], file["second/x"] = "None", 1.0
    with pytest.raises(DataError, match=r"'second/x': it has type float64 but 'first/x' in .*a\.h5 has str"):
        HDF5Dataset(tmp_path / "a.h5", ["*/x"], row_axis=None)


def test_open_field_takes_the_ragged_that_it_advises(tmp_path):
    for rows in (2, 3):
        np.savez(tmp_path / f"{rows}.npz", x=np.ones((rows, 4)))
    with pytest.raises(DataError, match="Set `ragged`"):
        open_field(tmp_path, "x", row_axis=None)
    field = open_field(tmp_path, "x", row_axis=None, ragged="list")
    assert [row.shape for row in answer(field.rows([1, 0]))] == [(3, 4), (2, 4)]


def test_matlab_4_file(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"x": ROWS}, format="4")
    with pytest.raises(DataError, match=r"older than v7\.3"):
        HDF5Dataset(tmp_path / "a.mat")


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        pytest.param("gone.h5", None, r"gone\.h5: there is no such file", id="absent_file"),
        pytest.param("*.hdf5", None, r"\*\.hdf5: no file matches", id="glob_of_nothing"),
        pytest.param("empty", None, "empty: the folder holds no data files", id="empty_folder"),
        pytest.param("1.h5", ["z"], r"1\.h5: field 'z'.*'g/deep', 'x', 'y'", id="absent_field"),
        pytest.param("1.h5", ["g"], r"1\.h5: field 'g'.*group.*'g/deep'", id="a_group"),
        pytest.param(
            "1.h5", ["x", "g/deep"], r"1\.h5: field 'g/deep': it has 2 rows but 'x' has 5", id="row_counts_differ"
        ),
        pytest.param("[12].h5", ["x"], r"2\.h5: field 'x'.*\(4,\).*1\.h5.*\(3,\).*ragged", id="shapes_differ"),
        pytest.param(
            ["1.h5", "3.h5"], None, r"3\.h5: it has the fields 'x', but .*1\.h5 has 'x', 'y'", id="fields_differ"
        ),
        pytest.param("4.h5", None, r"4\.h5: there are no rows", id="no_rows"),
    ],
)
def test_setup_reports_what_metadata_shows(tmp_path, monkeypatch, source, fields, message):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    write_h5("1.h5", x=np.ones((5, 3)), y=np.ones(5), **{"g/deep": np.ones(2)})
    write_h5("2.h5", x=np.ones((5, 4)), y=np.ones(5))
    write_h5("3.h5", x=np.ones((5, 3)))
    write_h5("4.h5", x=np.ones((0, 3)))
    with pytest.raises(DataError, match=message):
        HDF5DataModule(train=source, fields=fields).setup("fit")


def write_npy(path, x):
    with open(path, "wb") as stream:
        np.save(stream, x)


def saved_with(save):
    def write(path, x):
        with open(path, "wb") as stream:
            save(stream, x=x)

    return write


WRITERS = {
    "contiguous": lambda path, x: write_h5(path, x=x),
    "gzip": lambda path, x: write_h5(path, {"compression": "gzip", "chunks": (50, 64)}, x=x),
    "lzf": lambda path, x: write_h5(path, {"compression": "lzf", "chunks": (50, 64)}, x=x),
    "npy": write_npy,
    "stored": saved_with(np.savez),
    "deflated": saved_with(np.savez_compressed),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    WRITERS[request.param](tmp_path / "data", numbered_x(ROWS, 64))
    return tmp_path / "data"


def replace(path):
    shutil.copy(path, f"{path}.new")
    os.replace(f"{path}.new", path)


def overwrite(path):
    before = path.stat()
    with open(path, "r+b") as stream:
        stream.seek(before.st_size // 2)
        stream.write(bytes(999))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))  # clocks may be coarse


HARMS = {
    "truncated": lambda path: os.truncate(path, 3000),
    "deleted": os.remove,
    "replaced": replace,
    "changed": overwrite,
}


def test_truncated_file_is_refused_on_opening(path):
    os.truncate(path, path.stat().st_size - 200)
    with pytest.raises(DataError, match=r"data: .*truncated"):
        HDF5Dataset(path, ["x"])


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("reader", ["loader", "indexing"])
def test_change_between_epochs(path, harm, reader):
    dataset = HDF5Dataset(path, ["x"])
    loader = Loader(dataset, batch_size=500)

    def epoch():
        return list(loader) if reader == "loader" else dataset.__getitems__(range(len(dataset)))

    epoch()
    HARMS[harm](path)
    with pytest.raises(DataError, match=f"data: .*{harm}"):
        epoch()


@pytest.mark.parametrize("harm", HARMS)
def test_change_before_the_first_read(path, harm):
    dataset = HDF5Dataset(path, ["x"])
    HARMS[harm](path)
    with pytest.raises(DataError, match=f"data: .*{harm}"):
        dataset[0]


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("no_maps", ["0", "1"])
def test_change_in_mid_epoch_gives_right_rows_until_the_error(path, harm, no_maps, monkeypatch):
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", no_maps)
    dataset = HDF5Dataset(path, ["x"])
    limit = max(100_000, dataset._fields()[0].least_bytes)
    loader = Loader(dataset, batch_size=50, shuffle=False, num_threads=0, memory_limit=limit, return_index=True)
    with pytest.raises(DataError, match=f"data: .*{harm}"):
        for step, batch in enumerate(batch for _ in range(2) for batch in loader):
            assert (batch["x"].numpy() == numbered_x(batch["index"], 64)).all()
            if step == 3:
                HARMS[harm](path)


def test_no_map_is_made_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", "1")
    monkeypatch.delattr("mmap.mmap")
    rows = [batch["y"] for batch in Loader(HDF5Dataset(numbered_h5(tmp_path / "a.h5", 99)))]
    assert sorted(np.concatenate(rows)) == list(range(99))


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        pytest.param({"shape": (2**40, 2**30), "chunks": (1, 8)}, {}, "claims the shape", id="too_many_values"),
        pytest.param({"shape": (2**50,), "chunks": (8,)}, {}, "rows supported", id="too_many_rows"),
        pytest.param({"shape": (2, 2**40), "chunks": (1, 8)}, {}, "one row takes", id="huge_row"),
        pytest.param({"shape": (2, 2**33), "chunks": (1, 8)}, {}, "Set memory_limit=10.7GiB", id="row_above_the_limit"),
        pytest.param(
            {"shape": (2, 2**31), "chunks": (1, 8), "dtype": h5py.string_dtype()},
            {},
            "one row takes|memory_limit",
            id="huge_row_of_text",
        ),
        pytest.param(
            {"shape": (2**40, 9), "chunks": (1, 2)},
            {"window": 2, "window_axis": 1},
            "trajectories",
            id="too_many_trajectories",
        ),
    ],
)
def test_claimed_sizes_are_refused_before_anything_is_allocated(tmp_path, array, options, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", **{"dtype": "u1"} | array)
    with allocating_less_than(2**25), pytest.raises(DataError, match=rf"a\.h5: field 'x'.*({message})"):
        Loader(HDF5Dataset(tmp_path / "a.h5", **options))


def test_a_trillion_rows_need_no_table(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**12,), "u1", chunks=(4096,), fillvalue=3)[-1] = 9
    dataset = HDF5Dataset(tmp_path / "a.h5")
    batch = next(iter(Loader(dataset, batch_size=2, shuffle=False)))
    assert (batch["x"].tolist(), dataset[-1]["x"]) == ([3, 3], 9)
