"""One `memory_limit` holds for a split, whatever its loaders, sources, threads and chunks."""

import h5py
import numpy as np
import pytest
import scipy.sparse
import torch
from support import write_h5
from support.memory import allocating_less_than
from support.processes import run_python
from support.storage import noisy_h5

from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader
from batchloom.sizes import MIB


@pytest.fixture
def loaded_kernel(tmp_path):
    """So that Numba's own memory is not counted."""
    noisy_h5(tmp_path / "warm.h5")
    for limit in ("1GiB", "256KiB"):
        list(Loader(HDF5Dataset(tmp_path / "warm.h5"), memory_limit=limit, shuffle=False))
    list(Loader(HDF5Dataset(tmp_path / "warm.h5"), shuffle="blocks"))


def named_loaders(folder, count, rows, limit):
    for number in range(count):
        write_h5(
            folder / f"{number}.h5", {"chunks": (16, 4096), "compression": 1}, x=np.full((rows, 4096), number, "u1")
        )
    sources = {f"site{number}": folder / f"{number}.h5" for number in range(count)}
    return lambda: list(HDF5DataModule(val=sources, memory_limit=limit, num_threads=2).val_dataloader().values())


@pytest.mark.usefixtures("loaded_kernel")
@pytest.mark.parametrize("side_by_side", [False, True])
def test_the_named_loaders_of_a_split_share_its_limit(tmp_path, side_by_side):
    make = named_loaders(tmp_path, count=8, rows=1700, limit=8 * MIB)
    side_by_side_bytes = (8 + 16) * MIB  # the later passes share a second limit, and each of their threads has scratch
    with allocating_less_than(12 * MIB + side_by_side * side_by_side_bytes):
        loaders = make()
        for _ in range(2):
            if side_by_side:
                for batches in zip(*loaders, strict=True):
                    assert [batch["x"].max() for batch in batches] == list(range(8))
            else:
                for number, loader in enumerate(loaders):
                    assert all((batch["x"] == number).all() for batch in loader)


@pytest.mark.parametrize(("count", "most_decoded_again"), [(3, 0), (6, 4)])
def test_named_loaders_keep_what_fits_together(tmp_path, count, most_decoded_again):
    loaders = named_loaders(tmp_path, count, rows=512, limit=8 * MIB)()
    for loader in 2 * loaders:
        list(loader)
    assert sum(loader.stats()["bytes_decoded"] for loader in loaders) <= (count + most_decoded_again) * 2 * MIB


@pytest.mark.parametrize("limit", ["1GiB", "3MiB"])
@pytest.mark.parametrize("options", [{}, {"window": 3}], ids=["rows", "windows"])
def test_sources_of_one_file_share_its_decoding(tmp_path, limit, options):
    x = np.stack([noisy_h5(tmp_path / f"{number}.h5", rows=4000, first=4000 * number) for number in range(2)])
    parts = [{"rows": f"{first}:{first + 800}"} for first in range(0, 4000, 800)]
    if not options:
        parts = [{"rows": f"{first}::5"} for first in range(5)]
    sources = [{"path": tmp_path / f"{number}.h5", **part} for part in parts for number in range(2)]
    loader = Loader(HDF5Dataset(sources, **options), memory_limit=limit, batch_size=256)
    for _ in range(2):
        for batch in loader:
            np.testing.assert_array_equal(batch["x"], x.reshape(8000, -1)[batch["y"]])
    assert loader.stats()["bytes_decoded"] == x.nbytes


def test_sources_that_take_other_columns_of_one_table_keep_their_own_values(tmp_path):
    table = np.rec.fromarrays([np.arange(900), -np.arange(900)], names="a,b")
    path = write_h5(tmp_path / "a.h5", {"compression": "gzip"}, table=table)
    dataset = HDF5Dataset([{"path": path, "fields": {"x": f"table.{column}"}} for column in "aba"])
    values = torch.cat([batch["x"] for batch in Loader(dataset, shuffle=False)])
    np.testing.assert_array_equal(values, np.concatenate([table.a, table.b, table.a]))


@pytest.mark.usefixtures("loaded_kernel")
@pytest.mark.filterwarnings("ignore:The shuffle is poor")
def test_plain_chunks_that_are_columns_stay_near_the_limit(tmp_path):
    x = np.random.default_rng(0).random((20_000, 200), "f4")
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", {"chunks": (20_000, 1)}, x=x))
    loader = Loader(dataset, memory_limit=4 * MIB, num_threads=8, return_index=True)
    with loader, allocating_less_than(6 * MIB):
        for _, batch in zip(range(40), loader, strict=False):
            np.testing.assert_array_equal(batch["x"], x[batch["index"]])


GROWTH = """
import sys, time
from batchloom import Loader, NPZDataset

def resident():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon")) * 1024

dataset = NPZDataset(sys.argv[1])
next(iter(Loader(dataset, batch_size=1, prefetch=1)))
before = resident()
peak = 0
for batch in Loader(dataset, memory_limit="64MiB", num_threads=16):
    time.sleep(0.002)
    peak = max(peak, resident() - before)
print(peak)
"""


@pytest.mark.slow
def test_many_threads_make_sparse_rows_dense_within_the_limit(tmp_path):
    matrix = scipy.sparse.random(10_000, 30_000, 0.001, "csr", "f4", np.random.default_rng(0))
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix, compressed=False)
    assert int(run_python("-c", GROWTH, tmp_path / "a.npz").stdout) < 80 * MIB


def test_cache_decoded_is_advised_only_where_it_applies(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("text", data=["a" * 50] * 20_000, chunks=(20_000,), compression="lzf")
        file.create_dataset("x", data=np.ones((20_000, 100)), chunks=(20_000, 100), compression="lzf")
    with pytest.raises(DataError, match="cache_decoded=True"):
        Loader(HDF5Dataset(tmp_path / "a.h5", ["x"]), memory_limit="1MiB")
    dataset = HDF5Dataset(tmp_path / "a.h5", ["x"], cache_dir=tmp_path / "cache", cache_decoded=True)
    assert len(list(Loader(dataset, memory_limit="1MiB", shuffle=False))) == 625
    for fields in (["text"], ["text", "x"]):
        with pytest.raises(DataError, match=r"Set memory_limit=\S+ or more\.$"):
            Loader(HDF5Dataset(tmp_path / "a.h5", fields), memory_limit="1MiB")


def test_rows_are_found_one_by_one_after_all_have_been_loaded(tmp_path):
    x = noisy_h5(tmp_path / "a.h5")
    dataset = HDF5Dataset(tmp_path / "a.h5")
    for _ in range(2):
        dataset.__getitems__(range(len(x)))
    np.testing.assert_array_equal(dataset[1999]["x"], x[1999])
