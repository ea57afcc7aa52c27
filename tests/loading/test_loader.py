"""The Loader's threads, errors, memory and statistics."""

import gc
import os
import pickle
import signal

import h5py
import numpy as np
import pytest
import torch
from support import joined, numbered_h5, numbered_x, open_files, overwrite, reader_threads, values_of, write_h5
from support.cases import sweep

from batchloom import DataError, HDF5Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is poor", "ignore:This DataLoader will create")


@pytest.fixture
def dataset(tmp_path):
    return HDF5Dataset([numbered_h5(tmp_path / "a.h5", 300, chunk=10), numbered_h5(tmp_path / "b.h5", 203, 300)])


def test_batches_run_across_files_and_take_the_asked_form(dataset):
    batches = list(Loader(dataset, batch_size=200, shuffle=False, return_index=True, as_tuple=["index", "x"]))
    assert [len(index) for index, _ in batches] == [200, 200, 103]
    for index, x in batches:
        np.testing.assert_array_equal(x, numbered_x(index))
    with pytest.raises(ValueError, match=r"as_tuple names 'z'.*'x', 'y'"):
        list(Loader(dataset, as_tuple=["z"]))


@pytest.mark.parametrize("memory_limit", ["1GiB", 3000])
def test_a_batch_belongs_to_its_receiver(dataset, memory_limit):
    loader = Loader(dataset, batch_size=16, memory_limit=memory_limit, block_size=10, return_index=True)
    kept = list(loader)
    for batch in kept[::2]:
        for values in batch.values():
            values.fill_(-1)
    for batch in [*kept[1::2], *loader]:
        np.testing.assert_array_equal(batch["x"], numbered_x(batch["index"]))


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("memory_limit", ["1GiB", 5000])
def test_a_damaged_chunk_is_raised_at_its_batch(tmp_path, threads, memory_limit):
    path = numbered_h5(tmp_path / "a.h5", 400, chunk=10)
    with h5py.File(path) as file:
        chunk = file["x"].id.get_chunk_info_by_coord((250, 0))
    overwrite(path, chunk.byte_offset + 9, b"\xff" * 8)
    loader = Loader(HDF5Dataset(path), batch_size=20, shuffle=False, num_threads=threads, memory_limit=memory_limit)
    seen = []
    with pytest.raises(DataError, match=r"a\.h5: field 'x'.*row 2[45]0.*damaged"):
        seen.extend(row for batch in loader for row in batch["y"].tolist())
    assert seen == list(range(240))
    assert not reader_threads() + open_files(tmp_path)


def test_a_transforms_error_is_raised_at_its_batch(dataset):
    def failing(batch):
        return batch | {"ratio": 1 // (100 - int(batch["y"][0]))}

    batches = iter(Loader(dataset, batch_size=20, shuffle=False, num_threads=4, transform=failing))
    assert [int(next(batches)["y"][0]) for _ in range(5)] == [0, 20, 40, 60, 80]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@pytest.mark.parametrize("ending", ["break", "close", "dropped", "ctrl_c", "last_batch_without_asking_again"])
def test_no_thread_or_file_is_left(dataset, tmp_path, ending):
    loader = Loader(dataset, batch_size=8, num_threads=3, prefetch=4)
    if ending == "break":
        for _ in loader:
            assert reader_threads()
            assert open_files(tmp_path)
            break
    elif ending == "ctrl_c":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        with pytest.raises(KeyboardInterrupt):
            for _ in loader:
                signal.raise_signal(signal.SIGINT)
    else:
        batches = iter(loader)
        for _ in range(1 if ending in ("close", "dropped") else len(loader)):
            next(batches)
        if ending == "close":
            loader.close()
        elif ending == "dropped":
            del loader, batches
    assert not reader_threads() + open_files(tmp_path)


def test_a_pass_that_was_broken_off_starts_again(dataset):
    loader = Loader(dataset, memory_limit=4000, block_size=10, prefetch=4)
    first = next(iter(loader))["y"].tolist()
    again = values_of(loader)
    assert again[0] == first
    assert again == values_of(Loader(dataset, memory_limit=4000, block_size=10))


def test_two_passes_at_once_do_not_disturb_each_other(dataset):
    loader = Loader(dataset, batch_size=8, memory_limit=4000, block_size=10, num_threads=2)
    for one, other in zip(loader, loader, strict=True):
        assert torch.equal(one["y"], other["y"])
        np.testing.assert_array_equal(other["x"], numbered_x(one["y"]))


def test_timeout_says_what_it_waited_for(dataset, stall):
    def stalled(batch):
        stall.block()
        return batch

    loader = Loader(dataset, timeout=0.2, num_threads=1, transform=stalled)
    with pytest.raises(TimeoutError, match=r"0.2 s while waiting for batch 0 of epoch 0"):
        next(iter(loader))

    stall.release()
    for thread in reader_threads():
        thread.join()


def test_prefetch_bounds_the_batches_made_ahead(dataset):
    transformed = []

    def note(batch):
        transformed.append(batch)
        return batch

    loader = Loader(dataset, batch_size=4, num_threads=4, prefetch=3, transform=note)
    ahead = [len(transformed) - taken for taken, _ in enumerate(loader, 1)]
    assert max(ahead) <= 3


def stored_bytes(path, *fields):
    with h5py.File(path) as file:
        return sum(file[field].id.get_storage_size() for field in fields)


def test_data_that_fits_is_read_once(tmp_path):
    path = numbered_h5(tmp_path / "a.h5", 5000, width=64, chunk=50)
    loader = Loader(HDF5Dataset(path, ["x"]))
    for _ in range(3):
        list(loader)
    stats = loader.stats()
    assert (stats["samples"], stats["shuffle"], stats["backend"]) == (15_000, "global", "torch")
    assert stats["bytes_decoded"] == 5000 * 64 * 4
    assert stats["bytes_read"] == pytest.approx(stored_bytes(path, "x"), rel=0.1)
    assert min(stats["wait_seconds"], stats["read_seconds"], stats["decode_seconds"], stats["gather_seconds"]) > 0


@pytest.mark.parametrize("world_size", sweep([1, 2, 4, 8], quick=[4]))
def test_a_block_shuffle_decodes_each_chunk_about_once_over_all_ranks(tmp_path, world_size):
    values = np.zeros((120_000, 128), "u1")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(64, 128), compression="gzip")
        file.create_dataset("b", data=values, chunks=(48, 32), compression="gzip")
    dataset = HDF5Dataset(tmp_path / "a.h5")
    decoded = 0
    for rank in range(world_size):
        loader = Loader(dataset, global_batch_size=250, memory_limit="4MiB", rank=rank, world_size=world_size)
        list(loader)
        decoded += loader.stats()["bytes_decoded"]
    assert loader.stats()["shuffle"] == "blocks"
    assert 1 <= decoded / (2 * values.nbytes) < 1.15


def test_a_block_larger_than_the_limit_is_refused_with_one_that_does(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"chunks": (1000, 100), "compression": "gzip"}, x=np.ones((3000, 100)))
    with pytest.raises(DataError, match=r"a\.h5: field 'x'.*more than memory_limit") as refusal:
        Loader(HDF5Dataset(path), memory_limit=100_000)
    loader = Loader(HDF5Dataset(path), memory_limit=str(refusal.value).split("memory_limit=")[1].split()[0])
    assert joined(loader, "x").sum() == 300_000


def test_many_epochs_leave_nothing_behind(dataset, tmp_path):
    loader = Loader(dataset, memory_limit=4000, block_size=10)

    def objects_after(epochs):
        for _ in range(epochs):
            list(loader)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(epochs=10)
    descriptors = len(os.listdir("/proc/self/fd"))
    assert objects_after(epochs=20) - before < 20  # less than one object an epoch
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert not reader_threads() + open_files(tmp_path)


def test_a_loader_pickles_at_its_place(dataset):
    loader = Loader(dataset)
    list(loader)
    assert values_of(pickle.loads(pickle.dumps(loader))) == values_of(loader)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0}, {"batch_size": 2.5}, {"shuffle": "yes"}, {"memory_limit": "lots"}, {"num_threads": -1},
        {"timeout": 0}, {"as_tuple": "x"}, {"overfit": True}, {"drop_last": "no"}, {"backend": "jax"},
        {"rank": 2, "world_size": 2}, {"global_batch_size": 1, "rank": 0, "world_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)  # fmt: skip
def test_a_bad_option_is_named(dataset, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Loader(dataset, **options)
