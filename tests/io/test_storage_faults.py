"""Mounted storage that is slow or fails for a moment, and `max_damaged`."""

import errno
import io
import os
import threading

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from support import joined, write_h5
from support.storage import assert_every_row_once, assert_same_batches, noisy_h5

from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader, NPZDataset
from batchloom.io import files, store
from batchloom.io.mounts import is_network_device
from batchloom.transforms import DecodeImage, Normalize

pytestmark = [pytest.mark.usefixtures("short_pauses"), pytest.mark.filterwarnings("ignore:The shuffle is poor")]


@pytest.fixture
def network_mount(monkeypatch):
    monkeypatch.setattr(files, "is_network_device", lambda device: True)


def failing(function, number, every):
    """Fails at the first call, and at every so many after it."""
    calls = iter(range(10**9))

    def wrapper(*arguments, **options):
        if next(calls) % every == 0:
            raise OSError(number, os.strerror(number))
        return function(*arguments, **options)

    return wrapper


class Waits:
    """Makes a function slow until eight calls wait at once."""

    def __init__(self, function):
        self.function = function
        self.waiting = []
        self.most = 0
        self.enough = threading.Event()

    def __call__(self, *arguments, **options):
        self.waiting.append(None)
        self.most = max(self.most, len(self.waiting))
        if self.most >= 8:
            self.enough.set()
        self.enough.wait(0.1)
        self.waiting.pop()
        return self.function(*arguments, **options)


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("layout", ["chunks", "large rows", "heap", "network"])
def test_stale_handles_are_opened_again(tmp_path, monkeypatch, request, layout, number):
    """Such a handle fails for good, as on NFS."""
    monkeypatch.setenv("BATCHLOOM_NO_KERNEL", "1")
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
    assert loader.stats()["retries"] >= 2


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


def test_an_error_that_stays_names_its_place(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHLOOM_NO_KERNEL", "1")
    noisy_h5(tmp_path / "a.h5")
    dataset = HDF5Dataset(tmp_path / "a.h5", ["x"])
    monkeypatch.setattr(os, "preadv", failing(None, errno.EIO, every=1))
    with pytest.raises(DataError, match=r"Input/output error.* 10 attempts") as caught:
        list(Loader(dataset, max_damaged=5000))
    assert (caught.value.file, caught.value.field, caught.value.rows) == (str(tmp_path / "a.h5"), "x", range(20))


def test_small_files_are_opened_read_and_checked_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHLOOM_NO_KERNEL", "1")
    for number in range(200):
        np.savez(tmp_path / f"{number}.npz", x=np.full(100, number))
    with monkeypatch.context() as patch:
        patch.setattr(files.File, "at", opening := Waits(files.File.at))
        loader = Loader(NPZDataset(tmp_path, row_axis=None), num_threads=16)
    monkeypatch.setattr(os, "preadv", reading := Waits(os.preadv))
    assert sorted(joined(list(loader), "x")[:, 0]) == list(range(200))
    monkeypatch.setattr(files, "stat_of", checking := Waits(files.stat_of))
    list(loader)
    assert min(opening.most, reading.most, checking.most) >= 8


def test_a_network_mount_gets_many_reads_from_one_thread_and_no_map(tmp_path, monkeypatch, network_mount):
    monkeypatch.setenv("BATCHLOOM_NO_KERNEL", "1")
    x = noisy_h5(tmp_path / "a.h5", rows=256, width=70000, chunk=1, compression=None)
    monkeypatch.setattr(os, "preadv", reading := Waits(os.preadv))
    monkeypatch.setattr(store.Handle, "mapped", None)
    assert_every_row_once(Loader(HDF5Dataset(tmp_path / "a.h5"), num_threads=1, memory_limit="8MiB"), x)
    assert reading.most >= 8


def test_network_mounts_are_told_by_their_type(tmp_path):
    kinds = {"ext4": False, "nfs4": True, "lustre": True, "fuse.s3fs": True, "fuse.fuse-overlayfs": False}
    lines = [f"36 25 0:{at} / /mnt/{at} rw shared:1 - {kind} host:/export rw\n" for at, kind in enumerate(kinds)]
    (tmp_path / "mountinfo").write_text("".join(lines))
    found = [is_network_device(os.makedev(0, at), str(tmp_path / "mountinfo")) for at in range(len(kinds))]
    assert found == list(kinds.values())


DAMAGED = [40, 41, 42, 43, 1200, 1201, 1202, 1203]


@pytest.fixture
def damaged(served):
    x = noisy_h5(served / "a.h5", chunk=4)
    with h5py.File(served / "a.h5", "r+") as file:
        for row in DAMAGED[::4]:
            file["x"].id.write_direct_chunk((row, 0), b"garbage")
    return served / "a.h5", x


@pytest.mark.parametrize("options", [{}, {"memory_limit": "256KiB"}, {"memory_limit": "256KiB", "shuffle": False}])
def test_exactly_the_damaged_samples_are_replaced(damaged, served, server, caplog, options):
    path, x = damaged
    noisy_h5(served / "sound.h5", chunk=4)
    sound = joined(list(Loader(HDF5Dataset(served / "sound.h5"), **options)), "y")
    options = options | {"max_damaged": 8, "return_index": True}
    loader = Loader(HDF5Dataset(path), **options)
    batches = list(loader)
    y = joined(batches, "y")
    replaced = joined(batches, "replaced")
    assert replaced.dtype == bool and replaced.tolist() == np.isin(sound, DAMAGED).tolist()
    assert (y[~replaced] == sound[~replaced]).all() and not np.isin(y, DAMAGED).any()
    assert (joined(batches, "x") == x[y]).all() and (joined(batches, "index") == y).all()
    assert loader.stats()["replaced"] == len(caplog.messages) == 8
    assert f"Sample 41 is replaced by sample {y[sound == 41][0]}. {path}: field 'x'" in caplog.text
    assert_same_batches(Loader(HDF5Dataset(f"{server.url}/a.h5"), num_threads=0, **options), batches)
    assert sum(batch["replaced"].sum() for batch in loader) == 8  # each epoch has its own allowance


def test_replacements_are_the_same_on_any_ranks_and_after_a_resume(damaged):
    dataset = HDF5Dataset(damaged[0])
    options = {"global_batch_size": 40, "max_damaged": 8}
    whole = list(Loader(dataset, **options))
    ranks = [list(Loader(dataset, rank=rank, world_size=2, **options)) for rank in range(2)]
    for batch, *parts in zip(whole, *ranks, strict=True):
        assert sorted(batch["y"].tolist()) == sorted(joined(parts, "y"))
    strict = Loader(dataset, global_batch_size=40)
    taken = []
    with pytest.raises(DataError, match="is damaged"):
        taken.extend(strict)
    resumed = Loader(dataset, **options)
    resumed.load_state_dict(strict.state_dict())
    assert_same_batches(resumed, whole[len(taken) :])


def test_one_too_many_raises_and_so_does_evaluation(damaged):
    module = HDF5DataModule(damaged[0], val=damaged[0], max_damaged=7, shuffle=False)
    with pytest.raises(DataError, match="more than max_damaged=7") as caught:
        list(module.train_dataloader())
    assert (caught.value.file, caught.value.field, caught.value.rows) == (str(damaged[0]), "x", range(1200, 1204))
    assert "replaced" not in next(iter(module.val_dataloader()))
    with pytest.raises(DataError, match="row 40 to row 43 is damaged"):
        list(module.val_dataloader())


@pytest.mark.parametrize("stage", [{"sample_transform": dict}, {"transform": Normalize(field="x")}])
def test_the_mark_comes_through_transforms(damaged, stage):
    loader = Loader(HDF5Dataset(damaged[0]), max_damaged=8, batch_size=250, as_tuple=["y", "replaced"], **stage)
    assert sum(int(replaced.sum()) for _, replaced in loader) == 8


def test_an_image_that_does_not_decode_is_a_damaged_sample(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        images = file.create_dataset("x", (20,), h5py.vlen_dtype("u1"))
        for row in range(20):
            Image.new("L", (4, 4), row).save(stream := io.BytesIO(), "PNG")
            images[row] = np.frombuffer(stream.getvalue()[: 20 if row == 7 else None], "u1")
    (batch,) = Loader(HDF5Dataset(tmp_path / "a.h5"), transform=DecodeImage("x", "L"), max_damaged=1, shuffle=False)
    assert batch["replaced"].tolist() == [row == 7 for row in range(20)]
    assert torch.equal(batch["x"][:7, 0, 0, 0], torch.arange(7, dtype=torch.uint8))
