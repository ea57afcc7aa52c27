"""URLs as sources: the same batches as from a disk, in few requests."""

import gc
import json
import multiprocessing
import pickle
import struct
from collections import Counter, defaultdict

import fsspec
import h5py
import numpy as np
import pytest
from support import reader_threads, write_h5
from support.cases import slow
from support.storage import SECRET, assert_same_batches, noisy_h5
from support.waiting import Rendezvous

from batchloom import HDF5Dataset, LanguageModelDataset, Loader, NPZDataset
from batchloom.cli.main import main
from batchloom.formats.detection import find_files
from batchloom.formats.hdf5.container import RemoteHDF5Container
from batchloom.storage.fetching import coalesce_ranges

X = np.random.default_rng(0).integers(0, 50, (600, 4, 24)).astype("i2")


def write_layouts(path):
    table = np.zeros(len(X), [("a", "f4"), ("b", "i8", 3)])
    table["a"] = X[:, 0, 0]
    table["b"] = X[:, 1, :3]
    with h5py.File(path, "w", userblock_size=1024) as file:
        file["plain"] = X
        file.create_dataset("tiles", data=X, chunks=(16, 2, 7), compression="gzip", shuffle=True)
        file.create_dataset("lzf", data=X, chunks=(1, 4, 24), compression="lzf")
        file.create_dataset("library", data=X, chunks=(50, 4, 24), scaleoffset=0)
        file.create_dataset("holes", (len(X), 3), "f4", chunks=(10, 3), fillvalue=7)[:35] = 1
        file.create_dataset("table", data=table, chunks=(64,), compression="gzip")
        file["text"] = [f"row {row}" * (row % 5) for row in range(len(X))]
        file.attrs["gain"] = 1.5


@pytest.mark.parametrize(
    "options", [{}, slow({"memory_limit": "96KiB"}), {"shuffle": False, "num_threads": 0}], ids=str
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_layout_gives_the_batches_of_the_disk(server, served, options):
    write_layouts(served / "a.h5")
    fields = ["plain", "tiles", "lzf", "library", "holes", "table.a", "table.b", "text", "@gain"]
    remote, local = (HDF5Dataset(f"{place}/a.h5", fields) for place in (server.url, served))
    assert_same_batches(Loader(remote, **options), Loader(local, **options))
    np.testing.assert_array_equal(remote[17]["tiles"], X[17])
    remote.close()
    assert not reader_threads()
    assert gc.isenabled()


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(np.savez, id="stored"),
        pytest.param(np.savez_compressed, id="deflated"),
        pytest.param(lambda path, x: np.save(path.with_suffix(""), x.T), id="npy"),
    ],
)
def test_numpy_files(server, served, save):
    for number in range(3):
        save(served / f"{number}.npz", x=np.asfortranarray(X + number))
    remote, local = (NPZDataset(place, ["x"], row_axis=1) for place in (server.url, served))
    assert_same_batches(Loader(remote, batch_size=5), Loader(local, batch_size=5))


def test_token_files_and_what_lies_beside_them(server, served):
    tokens = np.arange(5000, dtype="<u2") % 300
    tokens.tofile(served / "megatron.bin")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, 1, 2)
    (served / "megatron.idx").write_bytes(header + struct.pack("<iqqq", len(tokens), 0, 0, 1))
    tokens.tofile(served / "raw.bin")
    (served / "raw.json").write_text(json.dumps({"idx_to_token": [f"t{number}" for number in range(321)]}))
    (served / "book.txt").write_text("It was a dark and stormy night.\n" * 99)
    for name, options in {"megatron": {}, "megatron.idx": {}, "raw.bin": {"dtype": "u2"}, "book.txt": {}}.items():
        remote, local = (LanguageModelDataset(f"{place}/{name}", 16, **options) for place in (server.url, served))
        assert_same_batches(Loader(remote), Loader(local))
        assert remote.vocab_size == local.vocab_size


def make_tree(folder):
    for name in ("a/2.h5", "a/10.h5", "a/with space.h5", "a/deep/1.h5", "b/1.h5", "b/no_suffix", "b/.hidden.h5"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_h5(folder / name, y=np.arange(2) + len(name))
    (folder / "a/README.md").write_text("About the data")
    (folder / "b/list.txt").write_text("# shards\n1.h5\n../a/*0.h5  # the last\n'../a/with space.h5'\n")


@pytest.mark.parametrize("store", ["http", "s3", "memory"])
def test_folders_globs_and_lists_name_what_they_do_on_a_disk(server, served, request, store):
    make_tree(served)
    root = server.url
    options = None
    if store == "s3":
        bucket = request.getfixturevalue("bucket")
        root = bucket.upload(served, "tree")
        options = bucket.options
    elif store == "memory":
        root = f"memory://{served.parent.name}"
        fsspec.filesystem("memory").put(f"{served}/", root, recursive=True)
    for source in ("a", "b/", "*/1*.h5", "**/*.h5", "a/**", "[ab]", "b/list.txt"):
        remote = HDF5Dataset(f"{root}/{source}", storage_options=options)
        local = HDF5Dataset(f"{served}/{source}")
        names = [remote.locate(row).file.removeprefix(root).replace("%20", " ") for row in range(len(remote))]
        assert names == [local.locate(row).file.removeprefix(str(served)) for row in range(len(local))], source
        assert_same_batches(Loader(remote), Loader(local))


def test_a_listing_is_followed_past_its_first_page(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    for number in range(10):
        np.save(tmp_path / f"{number}.npy", [number])
    url = bucket.upload(tmp_path, "paged")
    assert bucket.fs.call_s3("list_objects_v2", Bucket="bucket", Prefix="paged/")["IsTruncated"]
    assert [row["x"] for row in NPZDataset(url, ["x"], storage_options=bucket.options)] == list(range(10))


def test_a_local_list_may_name_urls_and_a_file_url_is_local(server, served, tmp_path):
    write_h5(served / "a.h5", y=[1])
    (tmp_path / "list.txt").write_text(f"{server.url}/a.h5?sig=1  # remote\nserved/a.h5\nfile://{served}/a.h5\n")
    assert find_files(str(tmp_path / "list.txt")) == [f"{server.url}/a.h5", *[f"{served}/a.h5"] * 2]


def test_a_run_begun_on_a_disk_resumes_on_a_bucket(bucket, served):
    for number in range(3):
        noisy_h5(served / f"{number}.h5", rows=400, first=400 * number)
    options = {"memory_limit": "256KiB", "shuffle": "blocks"}
    local = Loader(HDF5Dataset(served), **options)
    batches = iter(local)
    for _ in range(9):
        next(batches)
    remote = Loader(HDF5Dataset(bucket.upload(served, "resumed"), storage_options=bucket.options), **options)
    remote.load_state_dict(local.state_dict())
    assert_same_batches(remote, batches)


def test_ranges_are_joined_across_small_gaps_only():
    files = np.array([0, 0, 0, 0, 1, 1])
    offsets = np.array([0, 10, 2000, 900_000, 5, 6])
    sizes = np.array([100, 20, 100, 50, 10, 2])
    joined = coalesce_ranges(files, offsets, sizes)
    assert np.column_stack(joined[:3]).tolist() == [[0, 0, 2100], [0, 900_000, 50], [1, 5, 10]]
    assert joined.buffer_offsets.tolist() == [0, 10, 2000, 2100, 2150, 2151]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_blocks_take_few_requests_and_many_are_in_flight(server, served):
    rng = np.random.default_rng(0)
    arrays = {name: rng.integers(0, 200, (7000, 1024), "u1") for name in "xz"}
    write_h5(served / "a.h5", {"chunks": (10, 1024), "compression": "gzip"}, **arrays)
    loader = Loader(HDF5Dataset(f"{server.url}/a.h5"), block_size=50, memory_limit="8MiB", num_threads=1)
    opening = server.requests
    in_flight = Rendezvous()
    server.before_reply = lambda path: in_flight.wait()

    assert sum(len(batch["x"]) for batch in loader) == 7000
    assert server.requests < 500
    assert server.bytes_sent < 1.5 * (served / "a.h5").stat().st_size
    assert in_flight.met
    assert loader.stats()["requests"] == server.requests - opening


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_block_of_large_samples_is_one_request(server, served, world_size):
    noisy_h5(served / "a.h5", rows=512, width=2**16, chunk=1, compression="lzf")
    options = {"shuffle": "blocks", "block_size": 8, "memory_limit": "16MiB", "rank": 0, "world_size": world_size}
    remote = Loader(HDF5Dataset(f"{server.url}/a.h5"), batch_size=8, **options)
    assert_same_batches(remote, Loader(HDF5Dataset(served / "a.h5"), batch_size=8, **options))
    assert remote.stats()["requests"] < 512 / world_size / 4
    assert remote.stats()["bytes_fetched"] < 1.25 * (served / "a.h5").stat().st_size / world_size


def test_a_rank_fetches_only_its_share(server, served):
    noisy_h5(served / "a.h5", rows=8000, width=512)
    dataset = HDF5Dataset(f"{server.url}/a.h5")
    loader = Loader(dataset, training=False, rank=1, world_size=4)
    assert sum(len(batch["x"]) for batch in loader) == 2000
    assert 0.24 < loader.stats()["bytes_fetched"] / (served / "a.h5").stat().st_size < 0.3


@pytest.mark.parametrize("suffix", ["h5", "npz"])
def test_opening_and_checking_overlap_across_files(server, served, suffix):
    for number in range(24):
        if suffix == "h5":
            noisy_h5(served / f"{number}.h5", rows=400, first=400 * number)
        else:
            np.savez(served / f"{number}.npz", x=X, y=X[:, 0, 0])

    # Each file's first request meets the first of other files, its second their second, and so on.
    requests_for = Counter()
    turns = defaultdict(Rendezvous)

    def wait_for_other_files(path):
        with server.lock:
            requests_for[path] += 1
            turn = turns[requests_for[path]]
        turn.wait()

    server.before_reply = wait_for_other_files
    loader = Loader(HDF5Dataset(f"{server.url}/*.{suffix}"), batch_size=512)
    assert {turn.met for turn in turns.values() if turn.calls >= 24} == {True}

    server.before_reply = lambda path: None
    list(loader)
    server.reset_counts()
    checks = Rendezvous()
    server.before_reply = lambda path: checks.wait()
    list(loader)  # all is in memory, so this only checks the files
    assert server.requests == 24
    assert checks.met


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("store", ["http", "s3"])
def test_a_dataset_survives_a_fork_and_a_pickle(server, served, request, store):
    x = noisy_h5(served / "a.h5")
    bucket = request.getfixturevalue("bucket") if store == "s3" else None
    root = bucket.upload(served, "forked") if bucket else server.url
    dataset = HDF5Dataset(f"{root}/a.h5", storage_options=bucket and bucket.options)
    assert (dataset[0]["x"] == x[0]).all()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(dataset[1500]["x"], x[1500])
    )
    child.start()
    child.join(60)
    child.kill()  # if it hangs
    assert child.exitcode == 0
    assert (pickle.loads(pickle.dumps(dataset))[1999]["x"] == x[1999]).all()
    dataset.close()


def test_the_chunk_indexes_of_several_files_are_fetched_together(server, served, monkeypatch):
    for number in range(3):
        noisy_h5(served / f"{number}.h5", rows=600, width=4096, chunk=1, first=600 * number)

    # Files are described one after another, so any request made meanwhile is a round trip for each file.
    requests_while_describing = []
    describe = RemoteHDF5Container._array

    def counted_describe(container, path):
        before = len(requests_for[container.file.path.name])
        array = describe(container, path)
        requests_while_describing.append(len(requests_for[container.file.path.name]) - before)
        return array

    requests_for = defaultdict(list)
    server.before_reply = lambda path: requests_for[str(path).rpartition("/")[2]].append(path)
    monkeypatch.setattr(RemoteHDF5Container, "_array", counted_describe)
    assert len(HDF5Dataset(f"{server.url}/*.h5")) == 1800
    assert len(requests_for["2.h5"]) > 600 // 64  # each leaf of the index holds up to 64 chunks
    assert set(requests_while_describing) == {0}


def test_inspect_and_check(server, served, capsys):
    noisy_h5(served / "a.h5")
    noisy_h5(served / "b.h5")
    server.password = SECRET
    assert main(["inspect", f"{server.url}/?sig={SECRET}"]) == 0
    login = f"storage_options={{headers:{{key:{SECRET}}}}}"
    assert main(["inspect", server.url, login, "--json"]) == 0
    assert main(["check", server.url, login]) == 0
    with h5py.File(served / "b.h5", "r+") as file:
        file["x"].id.write_direct_chunk((40, 0), b"garbage")
    assert main(["check", server.url, login]) == 1
    shown = capsys.readouterr().out
    assert "4,000 samples" in shown
    assert f"{server.url}/b.h5: field 'x': 20 rows cannot be read: 40-59" in shown
    assert SECRET not in shown
    assert main(["bench", server.url]) == 2
    assert "reads no URLs" in capsys.readouterr().err
