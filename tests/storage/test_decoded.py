"""`cache_decoded`."""

import errno
import multiprocessing
import os
import pickle
import shutil
import signal
import types

import h5py
import numpy as np
import pytest
import scipy.sparse
from support import flip_bits, write_h5
from support.cases import slow
from support.memory import allocating_less_than
from support.processes import TIMEOUT_SECONDS
from support.storage import assert_every_row_once, assert_same_batches, noisy_h5

from batchloom import DataError, HDF5Dataset, LanguageModelDataset, Loader, NPZDataset
from batchloom.reading import decoded_file, decoding
from batchloom.storage import locks
from batchloom.storage.handle import Handle

CONTEXT = multiprocessing.get_context("spawn")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache, kind="rows"):
    return sorted(cache.glob(f"*/*/*.{kind}"))


def decoded_bytes(loader, x):
    before = loader.stats()["bytes_decoded"]
    assert_every_row_once(loader, x)
    return loader.stats()["bytes_decoded"] - before


def opened(path, cache, **options):
    return HDF5Dataset(path, cache_dir=cache, cache_decoded=True, **options)


X = np.random.default_rng(0).integers(0, 9, (3000, 5, 40)).astype(">i4")
WRITERS = {
    "npz": lambda path: np.savez_compressed(path, x=X),
    "npz in Fortran order": lambda path: np.savez_compressed(path, x=np.asfortranarray(X)),
    "one chunk": lambda path: write_h5(path, {"chunks": X.shape, "compression": "gzip"}, x=X),
    "shuffled tiles": lambda path: write_h5(path, {"chunks": (2000, 3, 40), "compression": 1, "shuffle": True}, x=X),
    "small tiles": lambda path: write_h5(path, {"chunks": (7, 2, 11), "compression": 1}, x=X),
    "columns": lambda path: write_h5(path, {"chunks": (3000, 1, 3), "compression": 1}, x=X),
    "lzf": lambda path: write_h5(path, {"chunks": X.shape, "compression": "lzf"}, x=X),
    "read by h5py": lambda path: write_h5(path, {"chunks": X.shape, "scaleoffset": 0}, x=X),
    "rows read by h5py": lambda path: write_h5(path, {"chunks": (7, 5, 40), "scaleoffset": 0}, x=X),
}


@pytest.mark.parametrize("step_bytes", [50_000, 2**22])
@pytest.mark.parametrize("layout", WRITERS)
def test_decoded_rows_read_and_shuffle_as_plain_ones_do(tmp_path, cache, monkeypatch, layout, step_bytes):
    for module in (decoding, decoded_file):
        monkeypatch.setattr(module, "STEP_BYTES", step_bytes)
        monkeypatch.setattr(module, "STREAMED_BYTES", 2 * step_bytes)
    path = tmp_path / "encoded.npz"
    WRITERS[layout](path)
    plain = HDF5Dataset(write_h5(tmp_path / "plain.h5", x=X))
    dataset = NPZDataset(path, cache_dir=cache, cache_decoded=True)
    for shuffle in ("auto", "global"):
        shutil.rmtree(cache)
        options = {"memory_limit": "512KiB", "shuffle": shuffle, "batch_size": 128}
        assert_same_batches(Loader(dataset, **options), Loader(plain, **options))
    assert dataset.locate(5).file == str(path)


@pytest.mark.parametrize("maps", ["0", "1"])
@pytest.mark.parametrize("chunks", [(1, 1, 7, 300), (1, 4, 16, 64), (3, 2, 50, 300)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"row_axis": 2},
        {"window": 3},
        {"patch": (2, 9, 20)},
        {"fields": {"x": {"path": "x", "select": ":, 3:40:7"}}},
    ],
    ids=["rows", "inner_rows", "windows", "patches", "selection"],
)
def test_every_way_to_read_fills_what_it_needs(tmp_path, cache, monkeypatch, options, chunks, maps):
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", maps)
    x = np.random.default_rng(0).integers(1, 99, (14, 6, 50, 300), "i2")
    for folder, filters in {"plain": {}, "encoded": {"chunks": chunks, "compression": 1}}.items():
        (tmp_path / folder).mkdir()
        write_h5(tmp_path / folder / "a.h5", filters, x=x[:7])
        write_h5(tmp_path / folder / "b.h5", filters, x=x[7:])
    plain = HDF5Dataset(tmp_path / "plain", **options)
    dataset = opened(tmp_path / "encoded", cache, **options)
    for index in (len(plain) - 1, 1, 2):
        np.testing.assert_array_equal(dataset[index]["x"], plain[index]["x"])
    shutil.rmtree(cache)
    assert_same_batches(Loader(pickle.loads(pickle.dumps(dataset)), batch_size=2), Loader(plain, batch_size=2))


def test_sparse_rows_and_remote_files(server, served, cache):
    matrix = scipy.sparse.random(3000, 500, 0.05, "csr", "f4", np.random.default_rng(0))
    scipy.sparse.save_npz(served / "a.npz", matrix)
    dataset = NPZDataset(f"{server.url}/a.npz", cache_dir=cache, cache_decoded=True)
    for batch in Loader(dataset, return_index=True, batch_size=500):
        index = batch.pop("index")
        np.testing.assert_array_equal(*batch.values(), matrix[index.numpy()].toarray())


@pytest.mark.parametrize("name", [slow("a.npz"), "a.h5"])
def test_decoding_is_a_stream(tmp_path, cache, name):
    x = np.zeros((1024, 2**17), "u1")
    x[:, -1] = np.arange(1024) % 251
    if name == "a.npz":
        np.savez_compressed(tmp_path / name, x=x)
    else:
        write_h5(tmp_path / name, {"chunks": x.shape, "compression": 1}, x=x)
    noisy_h5(tmp_path / "warm.h5")
    list(Loader(opened(tmp_path / "warm.h5", cache)))
    with allocating_less_than(x.nbytes / 3):
        loader = Loader(opened(tmp_path / name, cache), memory_limit="8MiB", return_index=True, batch_size=8)
        assert all(batch["x"][:, -1].tolist() == (batch["index"] % 251).tolist() for batch in loader)
    assert loader.stats()["shuffle"] == "global"
    assert loader.stats()["bytes_decoded"] == x.nbytes


def test_the_first_batch_waits_only_for_its_own_chunks(tmp_path, cache):
    x = noisy_h5(tmp_path / "a.h5", rows=40_000, chunk=160)
    with Loader(opened(tmp_path / "a.h5", cache), batch_size=8, num_threads=0) as loader:
        assert not entries(cache)
        next(iter(loader))
        assert 0 < loader.stats()["bytes_decoded"] <= 8 * 160 * 256 < x.nbytes / 30


def cut(path, share):
    os.truncate(path, int(path.stat().st_size * share))


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "a flipped byte": lambda path: flip_bits(path, 100_000),
    "a flipped stamp": lambda path: flip_bits(path, path.stat().st_size - 32),
    "cut short": lambda path: cut(path, 0.5),
    "emptied": lambda path: cut(path, 0),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "noise": lambda path: path.write_bytes(os.urandom(path.stat().st_size)),
}


@pytest.mark.parametrize("when", ["between runs", "between epochs", "within an epoch"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_rows_are_decoded_once_and_again_only_if_their_entry_is_damaged(tmp_path, cache, damage, when):
    x = noisy_h5(tmp_path / "a.h5")
    loader = Loader(opened(tmp_path / "a.h5", cache), num_threads=0, prefetch=1)
    assert [decoded_bytes(loader, x) for _ in range(2)] == [x.nbytes, 0]
    assert decoded_bytes(Loader(opened(tmp_path / "a.h5", cache)), x) == 0

    batches = iter(loader)
    begun = [next(batches)] if when == "within an epoch" else []
    [entry] = entries(cache)
    DAMAGE[damage](entry)
    if when == "between runs":
        for entry in entries(cache):
            os.utime(entry, (0, 0))  # as if the disk had done it
        batches = Loader(opened(tmp_path / "a.h5", cache))
    assert_every_row_once([*begun, *batches], x)


def test_damage_that_one_rank_notices_is_news_to_all(tmp_path, cache):
    x = noisy_h5(tmp_path / "a.h5", rows=40_000)
    first, second = (opened({"path": tmp_path / "a.h5", "rows": rows}, cache) for rows in ("0:30000", "39000:"))
    list(Loader(first))
    flip_bits(entries(cache)[0], 100_000)
    list(Loader(second))
    assert_every_row_once(Loader(first), x[:30_000])


def test_a_changed_source_is_an_error_for_its_run_and_replaces_its_copy(tmp_path, cache):
    noisy_h5(tmp_path / "a.h5")
    dataset = opened(tmp_path / "a.h5", cache)
    dataset[0]
    x = noisy_h5(tmp_path / "a.h5", first=1, rows=2001)
    with pytest.raises(DataError, match=r"a\.h5.* after it was opened"):
        list(Loader(dataset))
    for batch in Loader(opened(tmp_path / "a.h5", cache)):
        np.testing.assert_array_equal(batch["x"], x[batch["y"] - 1])
    assert len(entries(cache)) == 1


def test_runs_that_evict_each_others_copies_read_on(tmp_path, cache):
    for name in "ab":
        x = noisy_h5(tmp_path / f"{name}.h5", rows=8000)
    datasets = [opened(tmp_path / f"{name}.h5", cache, cache_limit=x.nbytes * 5 // 4) for name in "ab"]
    loaders = [Loader(dataset, shuffle=False, prefetch=1) for dataset in datasets]
    for _ in range(2):
        for batches in zip(*zip(*loaders, strict=True), strict=True):
            assert_every_row_once(batches, x)
        assert sum(512 * entry.stat().st_blocks for entry in entries(cache)) < x.nbytes * 5 // 4


def read_as_rank(path, cache, rank, barrier, results):
    x = h5py.File(path)["x"][:]
    for options in ({"shuffle": "global"}, {"shuffle": "blocks", "memory_limit": "2MiB"}):
        loader = Loader(opened(path, cache / options["shuffle"]), rank=rank, world_size=4, num_threads=2, **options)
        for _ in range(2):
            barrier.wait()
            assert all(np.array_equal(batch["x"], x[batch["y"]]) for batch in loader)
        results.put(loader.stats()["bytes_decoded"])


@pytest.mark.slow
def test_four_ranks_decode_each_chunk_once_between_them(tmp_path, cache):
    x = noisy_h5(tmp_path / "a.h5", rows=80_000)
    barrier = CONTEXT.Barrier(4, timeout=TIMEOUT_SECONDS)
    results = CONTEXT.SimpleQueue()
    arguments = [(tmp_path / "a.h5", cache, rank, barrier, results) for rank in range(4)]
    ranks = [CONTEXT.Process(target=read_as_rank, args=each, daemon=True) for each in arguments]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(TIMEOUT_SECONDS)
        assert rank.exitcode == 0
    assert sum(results.get() for _ in range(8)) == 2 * x.nbytes


def read_until_signalled(path, cache, number, reached):
    def write_half(self, offset, data, write=Handle.write):
        write(self, offset, data[: len(data) // 2] if len(data) > 1000 else data)
        if len(data) > 1000:
            reached.set()
            os.kill(os.getpid(), number)

    Handle.write = write_half
    list(Loader(opened(path, cache), num_threads=0))


@pytest.mark.parametrize("number", [signal.SIGKILL, slow(signal.SIGSTOP)])
def test_a_rank_that_dies_or_stops_in_mid_write_holds_nobody_up(tmp_path, cache, monkeypatch, number):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.1)
    x = noisy_h5(tmp_path / "a.h5")
    reached = CONTEXT.Event()
    rank = CONTEXT.Process(target=read_until_signalled, args=(tmp_path / "a.h5", cache, number, reached))
    rank.start()
    try:
        assert reached.wait(TIMEOUT_SECONDS)
        assert_every_row_once(Loader(opened(tmp_path / "a.h5", cache)), x)
    finally:
        rank.kill()
        rank.join()


def test_a_disk_that_fills_up_is_an_error_and_spoils_nothing(tmp_path, cache, monkeypatch):
    x = noisy_h5(tmp_path / "a.h5")
    loader = Loader(opened(tmp_path / "a.h5", cache))

    def write_half(descriptor, data, offset, write=os.pwrite):
        if len(data) < 1000:
            return write(descriptor, data, offset)
        write(descriptor, data[: len(data) // 2], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"'x'.*No space left on device\). Make room"):
        patch.setattr(os, "pwrite", write_half)
        list(loader)
    assert_every_row_once(Loader(opened(tmp_path / "a.h5", cache)), x)


def test_tables_and_tokens_are_decoded_too(tmp_path, cache):
    table = np.rec.fromarrays([np.arange(900), np.arange(900) / 2], names="a,b")
    path = write_h5(tmp_path / "a.h5", {"compression": "gzip"}, table=table, train=np.arange(900).reshape(9, 100))
    options = {"cache_dir": cache, "cache_decoded": True}
    fields = ["table.a", "table.b"]
    assert_same_batches(Loader(HDF5Dataset(path, fields, **options)), Loader(HDF5Dataset(path, fields)))
    assert_same_batches(Loader(LanguageModelDataset(path, 9, **options)), Loader(LanguageModelDataset(path, 9)))
    assert len(entries(cache, "rows")) == 2


def test_cache_decoded_is_part_of_the_saved_identity_and_cache_dir_is_not(tmp_path, cache):
    noisy_h5(tmp_path / "a.h5")
    state = Loader(HDF5Dataset(tmp_path / "a.h5")).state_dict()
    assert Loader(HDF5Dataset(tmp_path / "a.h5", cache_dir=cache)).state_dict() == state
    with pytest.raises(ValueError, match="cache_decoded"):
        Loader(HDF5Dataset(tmp_path / "a.h5", cache_dir=cache, cache_decoded=True)).load_state_dict(state)


def test_what_cannot_be_decoded_to_the_cache_is_an_error(tmp_path, cache, monkeypatch):
    path = tmp_path / "a.h5"
    noisy_h5(path)
    with pytest.raises(ValueError, match="Set `cache_dir` too"):
        HDF5Dataset(path, cache_decoded=True)
    with pytest.raises(ValueError, match="cache_limit='much' is not a size"):
        HDF5Dataset(path, cache_dir=cache, cache_limit="much")
    with pytest.raises(DataError, match=r"field 'x': the decoded rows take .* Raise `cache_limit`"):
        opened(path, cache, cache_limit="100KiB")
    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"has room for .* Make room"):
        patch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=1000))
        opened(path, cache, cache_limit="1GiB")
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((40, 0), b"garbage")
    with pytest.raises(DataError, match="row 40 to row 59 is damaged"):
        list(Loader(opened(path, cache), max_damaged=1000))
