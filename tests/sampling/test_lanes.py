"""`lanes`: any number of ranks decodes the data about once, and a number or a saved state fixes the order."""

import json
import re
import warnings
from itertools import islice

import h5py
import numpy as np
import pytest
from support import FIXTURES, joined, numbered_h5, values_of
from support.memory import allocating_less_than
from support.released_orders import CASES

from batchloom import HDF5DataModule, HDF5Dataset, LanguageModelDataset, Loader, NPZDataset, StreamingDataset

ROWS = 2**16
BLOCK = 256  # rows, in four chunks
DATA_BYTES = ROWS * 256
LIMIT = 4 * 2**20  # 64 blocks, which makes 24 lanes on one rank


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lanes")
    numbered_h5(folder / "rows.h5", ROWS, width=64, chunk=64)
    tokens = np.ones(DATA_BYTES // 2, "u2")
    tokens[np.random.default_rng(0).integers(0, len(tokens), 2 * ROWS)] = 0
    with h5py.File(folder / "tokens.h5", "w") as file:
        file.create_dataset("tokens", data=tokens, chunks=(8192,), compression="lzf")
    return folder


def rows(folder, **options):
    return HDF5Dataset(folder / "rows.h5", **options)


def shared(folder):
    parts = (f":{ROWS // 4}", f"{ROWS // 4}:")
    return HDF5Dataset([{"path": folder / "rows.h5", "rows": part, "share": 1} for part in parts])


def examples(folder):
    return LanguageModelDataset(folder / "tokens.h5", 128, examples="pad", eos_token_id=0, overlong="truncate")


KINDS = {
    "rows": (rows, {}),
    "uneven steps": (rows, {"global_batch_size": 1009}),
    "windows": (lambda folder: rows(folder, window=4), {}),
    "shares": (shared, {}),
    "tokens": (lambda folder: LanguageModelDataset(folder / "tokens.h5", 128), {}),
    "buckets": (examples, {"bucket": 4, "global_batch_size": 4099}),
}


def loader_of(dataset, rank=0, ranks=1, **options):
    options = {"batch_size": 128, "memory_limit": LIMIT, "return_index": True} | options
    return Loader(dataset, rank=rank, world_size=ranks, **options)


def indices(loader):
    return joined(list(loader), "index")


def state_after(loader, steps):
    with loader:
        list(islice(loader, steps))
        return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ranks", [5, 7, 40, 61])
@pytest.mark.parametrize("kind", KINDS)
def test_any_ranks_decode_the_data_about_once(folder, kind, ranks):
    make, options = KINDS[kind]
    dataset = make(folder)
    decoded = []
    for rank in (0, ranks // 3, ranks - 1):
        loader = loader_of(dataset, rank, ranks, **options)
        list(loader)
        decoded.append(loader.stats()["bytes_decoded"])
    assert np.mean(decoded) * ranks < 1.5 * DATA_BYTES


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("limit", [LIMIT, 22 * 2**16])
@pytest.mark.parametrize("ranks", [5, 16, 31])
def test_each_row_comes_once_and_each_batch_mixes_eight_blocks(folder, ranks, limit):
    dataset = rows(folder, fields=["x"])
    epochs = [values_of(loader_of(dataset, rank, ranks, memory_limit=limit), "index") for rank in range(ranks)]
    batches = [np.array(batch) for epoch in epochs for batch in epoch]
    np.testing.assert_array_equal(np.sort(np.concatenate(batches)), np.arange(ROWS))
    assert min(len(set(batch // BLOCK)) for batch in batches if len(batch) == 128) >= 8


@pytest.mark.parametrize("source", [{"weight": 0.37}, {"weight": 2.2}, {"share": 1}], ids=str)
def test_lanes_change_only_the_order_of_a_weighted_epoch(tmp_path, source):
    dataset = HDF5Dataset({"path": numbered_h5(tmp_path / "a.h5", 1000, chunk=10), **source})
    usual, *others = (
        np.bincount(indices(loader_of(dataset, shuffle="blocks", block_size=30, lanes=lanes)), minlength=1000)
        for lanes in ("auto", 1, 5, 40, 4096)
    )
    for counts in others:
        np.testing.assert_array_equal(counts, usual)


@pytest.mark.parametrize("kind", ["rows", "buckets"])
def test_a_number_gives_one_order_and_auto_is_such_a_number(folder, kind):
    make, options = KINDS[kind]
    dataset = make(folder)
    options = options | {"global_batch_size": 251, "max_batches": 30}
    lanes = state_after(loader_of(dataset, 0, 5, **options), 1)["shuffle"]["lanes"]
    assert lanes == 40
    expected = indices(loader_of(dataset, lanes=lanes, **options))
    for ranks, asked in ((5, "auto"), (5, lanes), (2, lanes), (3, lanes)):
        np.testing.assert_array_equal(indices(loader_of(dataset, 1, ranks, lanes=asked, **options)), expected[1::ranks])


def test_ranks_that_divide_the_lanes_keep_the_order_of_one(folder):
    dataset = rows(folder)
    expected = indices(loader_of(dataset))
    for ranks in (2, 3, 8, 12, 24):
        np.testing.assert_array_equal(indices(loader_of(dataset, 1, ranks)), expected[1::ranks])


def test_a_braided_order_never_changes(folder):
    assert indices(loader_of(rows(folder), lanes=40, batch_size=6, max_batches=1)).tolist() == [
        41618,
        53485,
        62318,
        7640,
        52337,
        22208,
    ]


def test_buckets_on_own_lanes_sort_the_samples_of_each_rank(folder):
    dataset = examples(folder)
    options = {"global_batch_size": 83, "max_batches": 32, "lanes": 40}
    for rank in range(5):
        plain, bucketed = (list(loader_of(dataset, rank, 5, bucket=bucket, **options)) for bucket in (None, 16))
        assert sorted(joined(bucketed, "index")) == sorted(joined(plain, "index"))
        assert joined(bucketed, "index").tolist() != joined(plain, "index").tolist()
        padded = [sum(batch["inputs"].numel() for batch in batches) for batches in (plain, bucketed)]
        assert padded[1] < 0.6 * padded[0]


@pytest.mark.parametrize(("before", "after"), [(40, 7), (5, 8), (8, 5), (61, 1)])
def test_an_epoch_resumed_on_other_ranks_ends_in_its_own_order_within_the_limit(folder, before, after):
    dataset = rows(folder)
    options = {"global_batch_size": 1000, "max_batches": 6, "num_threads": 0}
    expected = np.empty(6000, int)
    for rank in range(before):
        expected[rank::before] = indices(loader_of(dataset, rank, before, **options))
    resumed = loader_of(dataset, 0, after, **options)
    resumed.load_state_dict(state_after(loader_of(dataset, 0, before, **options), 3))
    with allocating_less_than(LIMIT + 3 * 2**20):  # a thread's workspace and the tables are not counted
        rest = np.concatenate([batch["index"].numpy().copy() for batch in resumed])
    np.testing.assert_array_equal(rest, expected[3000 + -3000 % after :: after])

    fresh = loader_of(dataset, 0, after, **options)
    fresh.set_epoch(1)
    np.testing.assert_array_equal(indices(resumed), indices(fresh))


@pytest.mark.parametrize(("case", "version"), [("gzip, 24 lanes", 1), ("Blosc2", 2)])
def test_released_state_ends_its_epoch_in_the_released_order(tmp_path, case, version):
    state = json.loads((FIXTURES / "released-orders.json").read_text())[case]["state"]
    assert state["batchloom_format"] == version
    _, write, _, options = CASES[case]
    write(tmp_path)
    dataset = HDF5Dataset(tmp_path)
    options = options | {"global_batch_size": 300, "seed": 11}
    with warnings.catch_warnings(action="ignore"):
        alone = loader_of(dataset, **options)
    alone.set_epoch(state["epoch"])
    expected = indices(alone)[state["position"] + 2 :: 5]

    resumed = loader_of(dataset, 2, 5, **options)
    resumed.load_state_dict(state)
    first_batch = next(iter(resumed))["index"].numpy()
    migrated = resumed.state_dict()
    assert (migrated["batchloom_format"], migrated["shuffle"]) == (3, state["shuffle"])
    resumed.load_state_dict(migrated)
    np.testing.assert_array_equal(np.concatenate([first_batch, indices(resumed)]), expected)


def test_datamodules_and_streams_take_lanes(folder):
    options = {"lanes": 16, "memory_limit": LIMIT}
    expected = indices(loader_of(rows(folder), max_batches=2, **options)).tolist()
    module = HDF5DataModule(folder / "rows.h5", batch_size=128, max_batches=2, **options)
    assert joined(list(module.train_dataloader()), "y").tolist() == expected
    assert [int(sample["y"]) for sample in islice(StreamingDataset(rows(folder), **options), 256)] == expected
    assert expected != indices(loader_of(rows(folder), max_batches=2)).tolist()


@pytest.mark.parametrize("lanes", [0, 2.5, True, None, "many", 10**12])
def test_bad_lanes_are_refused(lanes):
    with pytest.raises(ValueError, match=r"lanes=.* is not valid"):
        Loader([1, 2], lanes=lanes)


@pytest.mark.parametrize("ranks", [1, 5, 40])
@pytest.mark.parametrize("kept", [1, 0.005])
def test_the_advice_on_a_poor_shuffle_is_a_larger_limit_that_works(folder, ranks, kept):
    mask = np.random.default_rng(0).random(ROWS) < kept
    dataset = HDF5Dataset({"path": folder / "rows.h5", "rows": mask}, ["x"])
    with pytest.warns(UserWarning, match="The shuffle is poor") as caught:
        loader_of(dataset, 0, ranks, memory_limit="600KiB")
    [advice] = re.findall(r"poor: .*?Set memory_limit=(\S+)", "".join(str(each.message) for each in caught))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The shuffle is poor")
        loader_of(dataset, 0, ranks, memory_limit=advice)


def test_a_rank_keeps_its_stretch_of_a_long_stream_from_epoch_to_epoch(tmp_path):
    values = np.arange(2**18, dtype="i4").repeat(128).reshape(-1, 128)
    np.savez_compressed(tmp_path / "a.npz", x=values)
    # Without threads, whose timing would add seeks of its own.
    loader = loader_of(NPZDataset(tmp_path / "a.npz"), 2, 5, memory_limit="32MiB", batch_size=1024, num_threads=0)
    first = indices(loader)
    for _ in range(3):
        decoded_before = loader.stats()["bytes_decoded"]
        assert not np.array_equal(indices(loader), first)
        assert 5 * (loader.stats()["bytes_decoded"] - decoded_before) < 1.5 * values.nbytes
