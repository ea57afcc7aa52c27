"""`cache_dir`."""

import errno
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import flip_bits
from support.processes import run_python
from support.storage import SECRET, assert_every_row_once, noisy_h5

from batchloom import HDF5Dataset, Loader
from batchloom.formats import saved_scans
from batchloom.storage import cached


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_scans, "_LONG_SECONDS", 1000)  # so that the entries do not depend on the machine's speed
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
    assert len(entries(cache, "pages")) == 1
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

    def write_half(stream, writes):
        offset, data = writes[0]
        os.pwrite(stream.fileno(), data[: len(data) // 2], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left on device"):
        patch.setattr(cached, "_write", write_half)
        assert_every_row_once(Loader(HDF5Dataset(f"{server.url}/a.h5", cache_dir=cache)), x)
    assert_every_row_once(Loader(HDF5Dataset(f"{server.url}/a.h5", cache_dir=cache)), x)


KILLED = """
import os, signal, sys
from batchloom import HDF5Dataset, Loader
from batchloom.storage import cached

def write_half(stream, writes, write=cached._write):
    offset, data = writes[0]
    if len(data) > 100_000:
        write(stream, [(offset, data[: len(data) // 2])])
        os.kill(os.getpid(), signal.SIGKILL)
    write(stream, writes)

cached._write = write_half
list(Loader(HDF5Dataset(sys.argv[1], cache_dir=sys.argv[2])))
"""


def test_a_kill_in_the_middle_of_a_write(server, served, cache):
    x = noisy_h5(served / "a.h5")
    url = f"{server.url}/a.h5"
    run_python("-c", KILLED, url, cache, status=-signal.SIGKILL)
    assert_every_row_once(Loader(HDF5Dataset(url, cache_dir=cache, cache_decoded=True)), x)
