"""Under any layout an epoch reads and decodes about once, within the limit, or says how to make it so."""

import errno
import gc
import os
import re
import weakref

import h5py
import hdf5plugin
import numpy as np
import pytest
from support import joined, reader_threads, warnings_about, write_h5
from support.cases import slow
from support.memory import allocating_less_than

from batchloom import DataError, HDF5DataModule, HDF5Dataset, LanguageModelDataModule, Loader, NPZDataset
from batchloom.reading.cache import Cache

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is poor", "error:Each epoch decodes")

X = np.random.default_rng(0).integers(4, size=(16_000, 64), dtype="i4")  # 4 MB
LIMIT = 2**20
GZIP = {"compression": "gzip", "compression_opts": 1}


def epoch(loader, key="x", chosen=X):
    """Checks the values of one pass, and returns its work as multiples of the data."""
    before = loader.stats()
    for batch in loader:
        np.testing.assert_array_equal(batch[key], chosen[batch["index"]])
    return [(loader.stats()[name] - before[name]) / X.nbytes for name in ("bytes_read", "bytes_decoded")]


def loader_of(dataset, **options):
    return Loader(dataset, **{"batch_size": 200, "memory_limit": LIMIT, "return_index": True} | options)


def saved(path, values):
    np.save(path / "a.npy", values)
    return path / "a.npy"


PLAIN_LAYOUTS = {
    "rows": lambda path: HDF5Dataset(write_h5(path / "a.h5", x=X)),
    "transposed": lambda path: HDF5Dataset(write_h5(path / "a.h5", x=X.T), row_axis=1),
    "Fortran order": lambda path: NPZDataset(saved(path, np.asfortranarray(X)), ["x"]),
    "column-wise chunks": lambda path: HDF5Dataset(write_h5(path / "a.h5", {"chunks": (16_000, 1)}, x=X)),
    "transposed tiles": lambda path: HDF5Dataset(write_h5(path / "a.h5", {"chunks": (9, 3000)}, x=X.T), row_axis=1),
}


@pytest.mark.parametrize("layout", PLAIN_LAYOUTS)
@pytest.mark.parametrize("shuffle", ["auto", slow("global"), slow(False)])
@pytest.mark.parametrize("no_maps", ["0", "1"])
def test_plain_data_is_read_once(tmp_path, monkeypatch, layout, shuffle, no_maps):
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", no_maps)
    loader = loader_of(PLAIN_LAYOUTS[layout](tmp_path), shuffle=shuffle, max_batches=None if shuffle != "global" else 8)
    assert epoch(loader)[0] < 1.4 * len(loader) * 200 / len(X)


@pytest.mark.parametrize("no_maps", ["0", "1"])
@pytest.mark.parametrize(
    "rows", [slice(None, None, 3), np.random.default_rng(0).random(len(X)) < 0.3], ids=["stepped", "masked"]
)
def test_of_plain_data_only_the_chosen_rows_are_read(tmp_path, monkeypatch, rows, no_maps):
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", no_maps)
    dataset = HDF5Dataset({"path": write_h5(tmp_path / "a.h5", x=X), "rows": rows})
    assert epoch(loader_of(dataset, memory_limit=LIMIT // 2), chosen=X[rows])[0] < 0.5


@pytest.mark.parametrize(
    "chunks", [slow((1, 64), id="a_row_each"), pytest.param((50, 64), id="whole_rows"), slow((50, 4), id="tiles")]
)
@pytest.mark.parametrize("shuffle", ["auto", False])
@pytest.mark.parametrize("threads", [0, 3])
def test_compressed_data_is_decoded_once_within_the_limit(tmp_path, engine, chunks, shuffle, threads):
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", {"chunks": chunks, **GZIP}, x=X))
    loader = loader_of(dataset, shuffle=shuffle, num_threads=threads)
    assert epoch(loader)[1] < 1.15
    assert max(cache.nbytes for cache in caches() if cache.access.limit == LIMIT) <= LIMIT


def caches():
    return [value for value in gc.get_objects() if type(value) is Cache]


def test_a_batch_that_needs_more_blocks_than_fit(tmp_path, engine):
    for number, part in enumerate(np.split(X, 8)):
        np.savez_compressed(tmp_path / f"{number}.npz", x=part)
    assert epoch(loader_of(NPZDataset(tmp_path), memory_limit=X.nbytes // 6, batch_size=700))[1] < 1.2


@pytest.mark.parametrize("chunks", [(50, 64), (500, 2)])
def test_a_held_out_fraction_that_fits_is_decoded_once_for_all_passes(tmp_path, chunks):
    path = write_h5(tmp_path / "a.h5", {"chunks": chunks, **GZIP}, x=X)
    loader = HDF5DataModule(path, val=0.1, memory_limit=LIMIT, return_index=True).val_dataloader()
    assert epoch(loader)[1] < 1.1
    assert epoch(loader)[1] == 0


@pytest.mark.parametrize("memory_limit", [LIMIT // 2, slow("1GiB")])
@pytest.mark.parametrize("storage", ["gzip", "through h5py", "deflated"])
def test_the_columns_of_a_table_share_its_decoding(tmp_path, storage, memory_limit):
    columns = [(f"c{number}", "i4") for number in range(64)]
    table = X.view(columns)[:, 0]
    if storage == "deflated":
        for number, part in enumerate(np.split(table, 32)):
            np.savez_compressed(tmp_path / f"{number}.npz", t=part)
    else:
        options = GZIP if storage == "gzip" else hdf5plugin.BZip2()
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("t", data=table, chunks=(64,), **options)
    dataset = HDF5Dataset(tmp_path, [f"t.c{number}" for number in range(30)])
    loader = loader_of(dataset, memory_limit=memory_limit)
    batches = list(loader)
    np.testing.assert_array_equal(joined(batches, "t.c29"), X[joined(batches, "index"), 29])
    assert loader.stats()["bytes_decoded"] < 1.3 * X.nbytes


def test_fields_of_one_array_share_its_decoding(tmp_path):
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", {"chunks": (50, 64), **GZIP}, x=X), {"x": "x", "y": "x"})
    assert epoch(loader_of(dataset), "y")[1] < 1.3


def remedies_in(message):
    advice = message.rpartition("Set ")[2]
    named = re.findall(r'(\w+)="?([\w.]+)"?', advice)
    return [{option: None if value == "None" else value} for option, value in named]


COSTLY = {
    "a global shuffle": ({}, {}, {"shuffle": "global"}, 2),
    "blocks that split chunks": ({}, {}, {"shuffle": "blocks", "block_size": 10}, 2),
    "a scattered subset": ({"rows": "::3"}, {}, {}, 1),
    "large windows": ({}, {"window": 300, "stride": 20}, {}, 2),
}


@pytest.mark.parametrize("case", COSTLY)
def test_the_advice_against_repeated_decoding_works(tmp_path, case):
    source, shape, options, count = COSTLY[case]
    path = write_h5(tmp_path / "a.h5", {"chunks": (50, 64), **GZIP}, x=X)
    dataset = HDF5Dataset({"path": path, **source}, **shape)
    options = {"batch_size": 8 if shape else 200, "memory_limit": LIMIT, **options}
    with pytest.warns(UserWarning, match=r"Each epoch decodes about \d+ times.*a\.h5: field 'x'") as caught:
        Loader(dataset, **options)
    [message] = warnings_about("Each epoch decodes", caught)
    remedies = remedies_in(message)
    assert len(remedies) == count
    for remedy in remedies:
        loader = Loader(dataset, **options | remedy)
        list(loader)
        first = loader.stats()["bytes_decoded"]
        list(loader)
        assert loader.stats()["bytes_decoded"] - first < 2.5 * X.nbytes * (1 / 3 if source else 1)


def test_members_that_cannot_fit_together_are_refused_with_a_limit_that_does(tmp_path):
    for number, part in enumerate(map(np.asfortranarray, np.split(X, 4))):  # with too many columns to be streamed
        np.savez_compressed(tmp_path / f"{number}.npz", x=part, y=part)
    dataset = NPZDataset(tmp_path)
    with pytest.raises(DataError, match=r"\.npz: field 'x'.*with the other fields") as refusal:
        loader_of(dataset)
    larger_limit, on_disk = remedies_in(str(refusal.value))
    assert epoch(loader_of(dataset, **larger_limit), "y")[1] < 2 * 1.3
    assert list(on_disk) == ["cache_decoded"]
    assert epoch(loader_of(NPZDataset(tmp_path, cache_dir=tmp_path / "cache", cache_decoded=True)), "y")[1] < 2 * 1.3


def test_a_failed_read_leaves_the_cache_whole(tmp_path, monkeypatch, through_python):
    np.savez_compressed(tmp_path / "a.npz", x=X)
    loader = loader_of(NPZDataset(tmp_path / "a.npz"), memory_limit="1GiB")
    real = os.preadv

    def fail_once(*arguments):
        monkeypatch.setattr(os, "preadv", real)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail_once)
    assert [epoch(loader)[1] for _ in range(2)] == [pytest.approx(1, abs=0.01), 0]


def test_a_timeout_does_not_wait_for_h5pys_lock(tmp_path, monkeypatch, stall):
    loader = Loader(HDF5Dataset(write_h5(tmp_path / "a.h5", {"scaleoffset": 0}, x=X[:9])), timeout=0.2, num_threads=1)
    read = h5py.Dataset.__getitem__

    def stalled_read(dataset, box):
        dataset.file.visit(lambda name: stall.block())  # a visit holds the lock
        return read(dataset, box)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", stalled_read)
    with pytest.raises(TimeoutError, match=r"field 'x' of .*a\.h5"):
        next(iter(loader))
    assert not stall.has_ended

    stall.release()
    for thread in reader_threads():
        thread.join()
    loader.timeout = None
    assert sum(len(batch["x"]) for batch in loader) == 9


@pytest.mark.parametrize("transform", [None, lambda batch: batch], ids=["plain", "transformed"])
def test_teardown_frees_the_cache_without_the_collector(tmp_path, transform):
    data = HDF5DataModule(write_h5(tmp_path / "a.h5", GZIP, x=X), memory_limit=12_345_678, transform=transform)
    gc.collect()
    gc.disable()
    try:
        loader = data.train_dataloader()
        list(loader)
        kept = [weakref.ref(cache) for cache in caches() if cache.access.limit == 12_345_678]
        data.teardown("fit")
        assert kept
        assert not any(cache() for cache in kept)
    finally:
        gc.enable()


def test_stepped_rows_need_no_table(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "u1", (6_000_000,))
    with allocating_less_than(6_000_000):
        NPZDataset({"path": tmp_path / "a.npy", "rows": "1::2"})


@pytest.mark.parametrize("libver", ["earliest", slow("latest")])
def test_an_index_of_chunks_is_built_in_little_more_than_its_size(tmp_path, libver):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((1, 2))
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_U8LE, h5py.h5s.create_simple((200_000, 2)), creation)
    with allocating_less_than(40 * 200_000):
        HDF5Dataset(tmp_path / "a.h5")


def test_variable_length_rows_with_a_long_tail_stay_within_the_limit(tmp_path):
    sizes = np.where(np.arange(640) % 20, 60_000, 10)  # the rows that are probed are the short ones
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (640,), h5py.vlen_dtype("u1"))[:] = [np.ones(size, "u1") for size in sizes]
    loader = Loader(HDF5Dataset(tmp_path / "a.h5", ragged="list"), memory_limit="16MiB", batch_size=4, num_threads=2)
    with allocating_less_than(1.25 * 16 * 2**20):
        sum(len(batch["x"]) for batch in loader)


@pytest.mark.parametrize(
    "options", [{}, {"val": 0.1}, {"offset": "random"}, {"eos_token_id": 3}, {"one_based": True}], ids=str
)
def test_prefetched_tokens_stay_within_the_limit(tmp_path, options):
    limit = 8 * LIMIT
    np.random.default_rng(0).integers(1, 100, 3_000_000, "u2").tofile(tmp_path / "a.bin")
    data = LanguageModelDataModule(
        train=tmp_path / "a.bin", dtype="uint16", seq_len=512, memory_limit=limit, num_threads=2, **options
    )
    loader = data.train_dataloader()
    with allocating_less_than(1.25 * limit):
        assert sum(len(batch["inputs"]) for batch in loader) == len(loader.dataset)


def test_reading_needs_no_pread(tmp_path, monkeypatch, through_python):
    monkeypatch.delattr(os, "preadv")
    assert epoch(loader_of(HDF5Dataset(write_h5(tmp_path / "a.h5", {"chunks": (50, 64), **GZIP}, x=X))))[1] < 1.15
