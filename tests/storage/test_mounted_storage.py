"""Mounted storage that is slow, or fails for a moment."""

import errno
import os

import h5py
import numpy as np
import pytest
from support import joined, write_h5
from support.storage import assert_every_row_once, assert_same_batches, noisy_h5
from support.waiting import Rendezvous

from batchloom import DataError, HDF5Dataset, Loader, NPZDataset
from batchloom.storage import files, local, store
from batchloom.storage.local import is_network_device

pytestmark = [pytest.mark.usefixtures("short_pauses"), pytest.mark.filterwarnings("ignore:The shuffle is poor")]


@pytest.fixture
def network_mount(monkeypatch):
    monkeypatch.setattr(local, "is_network_device", lambda device: True)


def failing(function, number, every):
    """Fails at the first call, and at every so many after it."""
    calls = iter(range(10**9))

    def wrapper(*arguments, **options):
        if next(calls) % every == 0:
            raise OSError(number, os.strerror(number))
        return function(*arguments, **options)

    return wrapper


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("layout", ["chunks", "large rows", "heap", "network"])
def test_stale_handles_are_opened_again(tmp_path, monkeypatch, request, layout, number, through_python):
    """Such a handle fails for good, as on NFS."""
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", "1")
    if layout == "network":
        request.getfixturevalue("network_mount")
    path = tmp_path / "a.h5"
    if layout == "heap":
        write_h5(path, text=[f"row {row}" for row in range(500)])
    elif layout == "large rows":
        noisy_h5(path, rows=64, width=70000, chunk=1, compression=None)
    else:
        noisy_h5(path, chunk=2)
    expected = list(Loader(HDF5Dataset(path), memory_limit="400KiB"))
    read = store.Handle.read_into
    handles = []

    def read_unless_stale(handle, offset, out):
        in_heap = layout == "heap" and path.read_bytes()[offset : offset + 4] == b"GCOL"
        if handle not in handles:
            handles.append(handle)
        if handles.index(handle) < 2 and (in_heap or layout != "heap"):
            raise OSError(number, os.strerror(number))
        read(handle, offset, out)

    monkeypatch.setattr(store.Handle, "read_into", read_unless_stale)
    loader = Loader(HDF5Dataset(path), memory_limit="400KiB")
    handles.clear()
    assert_same_batches(loader, expected)
    assert loader.stats()["retries"] >= 1  # two threads may each open one, of which only one is kept


def test_opening_checking_and_library_reads_are_retried(tmp_path, monkeypatch):
    x = noisy_h5(tmp_path / "a.h5", compression=None, scaleoffset=0)
    monkeypatch.setattr(h5py, "File", failing(h5py.File, errno.ESTALE, every=3))
    monkeypatch.setattr(h5py.h5o, "open", failing(h5py.h5o.open, errno.EIO, every=50))
    monkeypatch.setattr(h5py.Dataset, "__getitem__", failing(h5py.Dataset.__getitem__, errno.EIO, every=50))
    dataset = HDF5Dataset(tmp_path / "a.h5")
    loader = Loader(dataset, num_threads=0)
    stat = os.stat
    flaky = failing(stat, errno.ESTALE, every=20)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path, **options: (flaky if "a.h5" in str(path) else stat)(path, **options))
        assert_every_row_once(loader, x)
    assert loader.stats()["retries"] >= 2


def test_an_error_that_stays_names_its_place(tmp_path, monkeypatch, through_python):
    noisy_h5(tmp_path / "a.h5")
    dataset = HDF5Dataset(tmp_path / "a.h5", ["x"])
    monkeypatch.setattr(os, "preadv", failing(None, errno.EIO, every=1))
    with pytest.raises(DataError, match=r"Input/output error.* 10 attempts") as caught:
        list(Loader(dataset, max_damaged=5000))
    assert (caught.value.file, caught.value.field, caught.value.rows) == (str(tmp_path / "a.h5"), "x", range(20))


def test_small_files_are_opened_read_and_checked_side_by_side(tmp_path, monkeypatch, through_python):
    for number in range(200):
        np.savez(tmp_path / f"{number}.npz", x=np.full(100, number))
    with monkeypatch.context() as patch:
        opening = Rendezvous()
        patch.setattr(files.File, "at", opening.before(files.File.at))
        loader = Loader(NPZDataset(tmp_path, row_axis=None), num_threads=16)
    reading = Rendezvous()
    monkeypatch.setattr(os, "preadv", reading.before(os.preadv))
    assert sorted(joined(list(loader), "x")[:, 0]) == list(range(200))
    checking = Rendezvous()
    monkeypatch.setattr(local, "stat_of", checking.before(local.stat_of))
    list(loader)
    assert opening.met
    assert reading.met
    assert checking.met


def test_a_network_mount_gets_many_reads_from_one_thread_and_no_map(
    tmp_path, monkeypatch, network_mount, through_python
):
    x = noisy_h5(tmp_path / "a.h5", rows=256, width=70000, chunk=1, compression=None)
    reading = Rendezvous()
    monkeypatch.setattr(os, "preadv", reading.before(os.preadv))
    monkeypatch.setattr(store.Handle, "mapped", None)
    assert_every_row_once(Loader(HDF5Dataset(tmp_path / "a.h5"), num_threads=1, memory_limit="8MiB"), x)
    assert reading.met


def test_network_mounts_are_told_by_their_type(tmp_path):
    kinds = {"ext4": False, "nfs4": True, "lustre": True, "fuse.s3fs": True, "fuse.fuse-overlayfs": False}
    lines = [f"36 25 0:{at} / /mnt/{at} rw shared:1 - {kind} host:/export rw\n" for at, kind in enumerate(kinds)]
    (tmp_path / "mountinfo").write_text("".join(lines))
    found = [is_network_device(os.makedev(0, at), str(tmp_path / "mountinfo")) for at in range(len(kinds))]
    assert found == list(kinds.values())
