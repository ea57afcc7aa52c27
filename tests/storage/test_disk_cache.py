"""`cache_dir` and `cache_decoded`."""

import errno
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from support import flip_bits, write_h5
from support.cases import slow
from support.memory import allocating_less_than
from support.processes import run_python
from support.storage import SECRET, assert_every_row_once, assert_same_batches, noisy_h5

from batchloom import DataError, HDF5Dataset, LanguageModelDataset, Loader, NPZDataset
from batchloom.formats.hdf5 import chunk_index
from batchloom.reading import decoded
from batchloom.storage import pages


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache, kind="*"):
    return sorted(cache.glob(f"*/*/*.{kind}"))


def size_on_disk(cache):
    return sum(min(path.stat().st_size, 512 * path.stat().st_blocks) for path in entries(cache))


def test_a_second_run_fetches_next_to_nothing_whatever_its_seed_and_signature(server, served, cache):
    x = noisy_h5(served / "a.h5", rows=12000)
    for seed in range(2):
        server.reset_counts()
        dataset = HDF5Dataset(f"{server.url}/a.h5?X-Amz-Signature={SECRET}{seed}", cache_dir=cache)
        loader = Loader(dataset, seed=seed, memory_limit="1MiB")
        assert_every_row_once(loader, x)
    assert (server.requests, server.bytes_sent) == (1, 1)
    assert loader.stats()["cache_hits"] > 0
    assert loader.stats()["bytes_fetched"] == 0
    assert not [path for path in entries(cache) if SECRET.encode() in bytes(path) + path.read_bytes()]


def test_urls_that_differ_in_their_query_share_no_entry(server, served, cache):
    noisy_h5(served / "a.h5")
    for number in range(2):
        HDF5Dataset(f"{server.url}/a.h5?id={number}", cache_dir=cache)
    assert len({path.parent for path in entries(cache)}) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks on ranges")
def test_ranks_that_share_chunks_fetch_them_once(server, served, cache):
    noisy_h5(served / "a.h5", rows=8000)
    server.delay = 0.02
    together = threading.Barrier(3)

    def rows_of(rank):
        loader = Loader(HDF5Dataset(f"{server.url}/a.h5", cache_dir=cache), rank=rank, world_size=3)
        together.wait(60)
        return {row for batch in loader for row in batch["y"].tolist()}

    with ThreadPoolExecutor(3) as pool:
        assert len(set().union(*pool.map(rows_of, range(3)))) >= 7998
    assert server.bytes_sent < 1.02 * (served / "a.h5").stat().st_size


def test_entries_are_dropped_when_the_source_changes(server, served, cache):
    for first in range(2):
        x = noisy_h5(served / "a.h5", first=first)
        np.testing.assert_array_equal([row["x"] for row in HDF5Dataset(f"{server.url}/a.h5", cache_dir=cache)], x)
        assert len(entries(cache)) == 1


def test_a_store_without_versions_is_not_cached(server, served, cache):
    x = noisy_h5(served / "a.h5")
    server.gives_versions = False
    with pytest.warns(UserWarning, match="no ETag"):
        assert_every_row_once(Loader(HDF5Dataset(f"{server.url}/a.h5", cache_dir=cache)), x)
    assert not entries(cache)


@pytest.mark.parametrize("harm", ["flipped", "cut", "emptied", "noise"])
def test_damaged_entries_are_fetched_again(server, served, cache, harm):
    x = noisy_h5(served / "a.h5", chunk=2)
    list(Loader(HDF5Dataset(f"{server.url}/a.h5", cache_dir=cache)))
    assert len(entries(cache, "index")) == len(entries(cache, "pages")) == 1
    for path in [*entries(cache), *cache.glob("*/usage")]:
        size = path.stat().st_size
        if harm == "flipped":
            flip_bits(path, size // 3)
        elif harm == "noise":
            path.write_bytes(np.random.default_rng(0).bytes(size))
        else:
            os.truncate(path, size // 2 if harm == "cut" else 0)
    for _ in range(2):
        server.reset_counts()
        assert_every_row_once(Loader(HDF5Dataset(f"{server.url}/a.h5", cache_dir=cache)), x)
    assert server.requests == 1


def test_the_least_recently_used_makes_way_and_other_files_stay(server, served, cache):
    for name in "abcd":
        noisy_h5(served / f"{name}.h5")
    limit = int(3.6 * (served / "a.h5").stat().st_size)

    def requests_for(name):
        server.reset_counts()
        list(Loader(HDF5Dataset(f"{server.url}/{name}.h5", cache_dir=cache, cache_limit=limit)))
        assert size_on_disk(cache) <= limit + 100
        return server.requests

    requests_for("b")
    others = [cache / "notes.txt", cache / "batchloom-1/mine.pages", entries(cache)[0].with_name("mine.pages")]
    for path in others:
        path.write_text("mine")
        os.utime(path, (0, 0))
    assert [requests_for(name) > 1 for name in "acadab"] == [True, True, False, True, False, True]
    assert all(path.read_text() == "mine" for path in others)


def test_a_full_disk_only_warns(server, served, cache, monkeypatch):
    x = noisy_h5(served / "a.h5")

    def write_half(self, data, offset):
        os.pwrite(self._descriptor, data[: len(data) // 2], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left on device"):
        patch.setattr(pages._Pages, "_write", write_half)
        assert_every_row_once(Loader(HDF5Dataset(f"{server.url}/a.h5", cache_dir=cache)), x)
    assert_every_row_once(Loader(HDF5Dataset(f"{server.url}/a.h5", cache_dir=cache)), x)


KILLED = """
import os, signal, sys
from batchloom import HDF5Dataset
from batchloom.storage.pages import _Pages
from batchloom.reading.decoded import DecodedEntry

def write_half(self, data, offset, write=_Pages._write):
    if len(data) > 100_000:
        write(self, data[: len(data) // 2], offset)
        os.kill(os.getpid(), signal.SIGKILL)
    write(self, data, offset)

if sys.argv[3] == "pages":
    _Pages._write = write_half
DecodedEntry._crc_of = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
HDF5Dataset(sys.argv[1], cache_dir=sys.argv[2], cache_decoded=True)
"""


@pytest.mark.parametrize("kind", ["pages", "rows"])
def test_a_kill_in_the_middle_of_a_write(server, served, cache, kind):
    x = noisy_h5(served / "a.h5")
    url = f"{server.url}/a.h5"
    run_python("-c", KILLED, url, cache, kind, status=-signal.SIGKILL)
    assert entries(cache, "part")
    assert not entries(cache, "rows")
    assert_every_row_once(Loader(HDF5Dataset(url, cache_dir=cache, cache_decoded=True)), x)
    assert not entries(cache, "part")


def test_the_index_of_a_local_file_is_kept(tmp_path, cache, monkeypatch):
    x = noisy_h5(tmp_path / "a.h5", chunk=2)
    HDF5Dataset(tmp_path / "a.h5", cache_dir=cache)
    with monkeypatch.context() as patch:
        patch.setattr(chunk_index, "_new_index", None)
        assert_every_row_once(Loader(HDF5Dataset(tmp_path / "a.h5", cache_dir=cache)), x)
    x = noisy_h5(tmp_path / "a.h5", chunk=3)
    assert_every_row_once(Loader(HDF5Dataset(tmp_path / "a.h5", cache_dir=cache)), x)
    assert len(entries(cache)) == 1


X = np.random.default_rng(0).integers(0, 9, (3000, 5, 40)).astype(">i4")
WRITERS = {
    "npz": lambda path: np.savez_compressed(path, x=X),
    "npz in Fortran order": lambda path: np.savez_compressed(path, x=np.asfortranarray(X)),
    "one chunk": lambda path: write_h5(path, {"chunks": X.shape, "compression": "gzip"}, x=X),
    "shuffled tiles": lambda path: write_h5(path, {"chunks": (2000, 3, 40), "compression": 1, "shuffle": True}, x=X),
    "lzf": lambda path: write_h5(path, {"chunks": X.shape, "compression": "lzf"}, x=X),
    "read by h5py": lambda path: write_h5(path, {"chunks": X.shape, "scaleoffset": 0}, x=X),
}


@pytest.mark.parametrize("layout", WRITERS)
def test_decoded_rows_read_and_shuffle_as_plain_ones_do(tmp_path, cache, monkeypatch, layout):
    monkeypatch.setattr(decoded, "_STREAMED_BYTES", 100_000)
    monkeypatch.setattr(decoded, "_PIECE_BYTES", 30_000)
    path = tmp_path / "encoded.npz"
    WRITERS[layout](path)
    plain = HDF5Dataset(write_h5(tmp_path / "plain.h5", x=X))
    with pytest.raises(DataError, match="cache_decoded=True"):
        list(Loader(NPZDataset(path), memory_limit="512KiB"))
    dataset = NPZDataset(path, cache_dir=cache, cache_decoded=True)
    for shuffle in ("auto", "global"):
        options = {"memory_limit": "512KiB", "shuffle": shuffle, "batch_size": 128}
        assert_same_batches(Loader(dataset, **options), Loader(plain, **options))
    assert dataset.locate(5).file == str(path)


@pytest.mark.parametrize("name", [slow("a.npz"), "a.h5"])
def test_decoding_is_a_stream(tmp_path, cache, name):
    x = np.zeros((1024, 2**17), "u1")
    x[:, -1] = np.arange(1024) % 251
    if name == "a.npz":
        np.savez_compressed(tmp_path / name, x=x)
    else:
        write_h5(tmp_path / name, {"chunks": x.shape, "compression": 1}, x=x)
    with allocating_less_than(x.nbytes / 3):
        dataset = NPZDataset(tmp_path / name, cache_dir=cache, cache_decoded=True)
    loader = Loader(dataset, memory_limit="8MiB", return_index=True, batch_size=8)
    assert all(batch["x"][:, -1].tolist() == (batch["index"] % 251).tolist() for batch in loader)
    assert loader.stats()["shuffle"] == "global"


def test_rows_are_decoded_once_and_again_only_if_the_entry_is_lost(tmp_path, cache, monkeypatch):
    x = noisy_h5(tmp_path / "a.h5")
    calls = []
    write = decoded._write_decoded
    monkeypatch.setattr(decoded, "_write_decoded", lambda *arguments: calls.append(write(*arguments)))

    def opened(rank=0):
        return HDF5Dataset(tmp_path / "a.h5", cache_dir=cache, cache_decoded=True)

    with ThreadPoolExecutor(3) as pool:
        dataset, *_ = pool.map(opened, range(3))
    assert len(calls) == 1
    entries(cache, "rows")[0].unlink()
    assert_every_row_once(Loader(dataset), x)
    flip_bits(entries(cache, "rows")[0], 1000)
    assert_every_row_once(Loader(opened()), x)
    assert len(calls) == 3
    noisy_h5(tmp_path / "a.h5", first=1)
    with pytest.raises(DataError, match=r"a\.h5.* after it was opened"):
        list(Loader(dataset))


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
        HDF5Dataset(path, cache_dir=cache, cache_limit="100KiB", cache_decoded=True)

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"No space left on device\). Make room"):
        patch.setattr(decoded, "_allocate", full)
        HDF5Dataset(path, cache_dir=cache, cache_decoded=True)
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((40, 0), b"garbage")
    with pytest.raises(DataError, match="row 40 to row 59 is damaged"):
        HDF5Dataset(path, cache_dir=cache, cache_decoded=True)
    assert not entries(cache)
