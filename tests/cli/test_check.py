"""`batchloom check` finds every fault in the files, and nothing else."""

import os

import h5py
import numpy as np
import pytest
from support import (
    open_files,
    overwrite,
    reader_threads,
    write_h5,
)

from batchloom.cli.inspection import scanner

DAMAGE = b"\xff" * 8


def findings(run, *arguments):
    """The file name, field and rows of each fault that `check` reports."""
    result = run("check", *arguments, "--json")
    faults = result.json()["faults"]
    assert result.status == bool(faults)
    return [(fault["file"].rpartition("/")[2], fault["field"], fault["rows"]) for fault in faults]


@pytest.mark.parametrize("piece", [200, 2**20])
@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"compression": "lzf", "fletcher32": True}])
def test_check_finds_each_damaged_chunk_and_nan(run, tmp_path, monkeypatch, options, piece):
    monkeypatch.setattr(scanner, "_PIECE_BYTES", piece)
    x = np.random.default_rng(0).random((95, 6))
    write_h5("0.h5", options | {"chunks": (10, 4)}, x=x)
    x[[3, 39, 40], [0, 5, 1]] = np.nan, np.inf, np.nan
    with h5py.File(write_h5("1.h5", options | {"chunks": (10, 4)}, x=x)) as file:
        offsets = [file["x"].id.get_chunk_info_by_coord(corner).byte_offset for corner in ((20, 4), (90, 0))]
    assert findings(run, "0.h5") == findings(run, tmp_path, "--allow-nan") == []
    for offset in offsets:
        overwrite("1.h5", offset + 20, DAMAGE)
    damage = ("1.h5", "x", [[20, 29], [90, 94]])
    nans = ("1.h5", "x", [[3, 3], [39, 40]])
    assert findings(run, tmp_path) == [damage, nans]
    assert "15 rows cannot be read: 20-29, 90-94" in run("check", tmp_path).out
    assert not open_files(tmp_path)
    assert not reader_threads()


def test_check_finds_nans_in_tables_ragged_rows_and_along_other_axes(run):
    table = np.zeros(5, [("a", "i4"), ("b", "c8", (2,))])
    table["b"][1, 1] = np.nan
    with h5py.File(write_h5("a.h5", table=table, square=np.diag([0, 0, 0, np.nan], 1), scalar=np.nan), "a") as file:
        file.create_dataset("ragged", (5,), h5py.vlen_dtype("f4"))[4] = [1, np.nan]
    rows = {field: rows for _, field, rows in findings(run, "a.h5")}
    assert rows == {"ragged": [[4, 4]], "scalar": [[0, 0]], "square": [[3, 3]], "table": [[1, 1]]}
    assert findings(run, "a.h5", "--fields", "square", "row_axis=1") == [("a.h5", "square", [[4, 4]])]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_check_verifies_the_crc_of_npz_members(run, save):
    save("a.npz", x=np.random.default_rng(0).integers(99, size=40_000))
    overwrite("a.npz", 30_000, DAMAGE)
    assert [finding[:2] for finding in findings(run, "a.npz")] == [("a.npz", "x")]


def test_check_reports_every_file_that_disagrees(run, tmp_path):
    x = np.zeros((5, 3), "f4")
    y = np.arange(5)
    write_h5("0.h5", x=x[:, :2], y=y)
    write_h5("1.h5", x=x, y=y)
    write_h5("2.h5", x=x, y=y)
    write_h5("3.h5", x=x, y=y[:4])
    write_h5("4.h5", x=x)
    write_h5("5.h5", x=x, y=y.astype("f8"))
    write_h5("6.h5", x=x.astype("u1"), y=y)  # float32 holds these without loss
    os.truncate(write_h5("7.h5", x=x, y=y), 900)

    expected = [("0.h5", "x"), ("3.h5", None), ("4.h5", "y"), ("5.h5", "y"), ("7.h5", None)]
    for fields in ([], ["--fields", "x,y"]):
        assert sorted(finding[:2] for finding in findings(run, tmp_path, *fields)) == expected
    assert findings(run, "0.h5", "3.h5", "--fields", "x", "ragged=pad") == []


def test_check_pairs_groups_up_when_fields_are_named(run):
    write_h5("a.h5", **{"0/x": np.zeros(3), "0/y": np.zeros(4), "1/x": np.zeros(4), "1/y": np.zeros(3)})
    assert "'0/y': it has 4 rows but '0/x' has 3" in run("check", "a.h5", "--fields", "*/x,*/y").out
