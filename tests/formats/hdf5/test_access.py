"""HDF5 files that are open elsewhere, or may not be written to."""

import multiprocessing

import h5py
import numpy as np
import pytest
from support import write_h5
from support.stored import assert_reads_as

from batchloom import DataError, HDF5Dataset

VALUES = np.arange(40 * 30, dtype="i4").reshape(40, 30) % 101


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


@pytest.mark.parametrize("flags", [{}, {"swmr": True}, {"locking": False}, {"locking": True}])
def test_file_that_this_process_is_reading(path, flags):
    write_h5(path, {"compression": "lzf"}, x=VALUES)
    with h5py.File(path, **flags) as file:
        theirs = file["x"]
        assert_reads_as(path, "x", VALUES)
        assert (theirs[...] == VALUES).all()


def test_file_that_this_process_is_writing(path):
    with h5py.File(path, "w") as file:
        file["x"] = VALUES
        file.flush()
        with pytest.raises(DataError, match="open for writing"):
            HDF5Dataset(path)
        file["still_open"] = 1


def hold_open(path, mode, pipe):
    with h5py.File(path, mode.removesuffix(" swmr"), libver="latest") as file:
        if mode.endswith("swmr"):
            file.swmr_mode = True
        pipe.send("open")
        pipe.recv()


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("mode", ["r", "r+", "r+ swmr"])
def test_file_that_another_process_has_open(path, mode):
    with h5py.File(path, "w", libver="latest") as file:
        file["x"] = VALUES
    ours, theirs = multiprocessing.Pipe()
    other = multiprocessing.get_context("fork").Process(target=hold_open, args=(path, mode, theirs))
    other.start()
    try:
        assert ours.poll(60)
        if mode == "r":
            assert_reads_as(path, "x", VALUES)
        else:
            with pytest.raises(DataError, match="open for writing"):
                HDF5Dataset(path)
    finally:
        ours.send("done")
        other.join()


def test_read_only_folder_is_left_as_it_was(path):
    write_h5(path, {"compression": "lzf"}, x=VALUES)
    path.chmod(0o444)
    path.parent.chmod(0o555)
    before = path.stat().st_mtime_ns, path.parent.stat().st_mtime_ns
    try:
        assert_reads_as(path.parent, "x", VALUES)
    finally:
        path.parent.chmod(0o755)
    assert (path.stat().st_mtime_ns, path.parent.stat().st_mtime_ns) == before
