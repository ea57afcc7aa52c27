"""Many files, groups, columns and listed values: the same rows as h5py gives, at a cost that follows their number."""

import gc
import os
import signal
import sys
import tracemalloc
import warnings

import h5py
import numpy as np
import pytest

from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader, NPZDataset
from batchloom.datasets.arrays import scanning
from batchloom.formats.array import Array
from batchloom.formats.chunks import ChunkIndex, ChunkStorage
from batchloom.reading.direct import read_request
from batchloom.reading.field import Field
from batchloom.storage import forked
from batchloom.storage.files import File
from batchloom.storage.store import Store

pytestmark = pytest.mark.usefixtures("in_tmp_path")

LAYOUTS = {
    "plain": {},
    "big_endian": {"dtype": ">f4"},
    "chunks": {"chunks": (4, 2)},
    "gzip": {"chunks": (4, 3), "compression": "gzip", "shuffle": True},
    "lzf_that_some_chunks_skip": {"chunks": (4, 3), "compression": "lzf"},
    "growing": {"chunks": (4, 3), "maxshape": (None, 3), "fletcher32": True},
    "deep_tree": {"chunks": (1, 1), "compression": "gzip"},
}


@pytest.fixture
def forking(monkeypatch):
    monkeypatch.setattr(scanning, "_WORTH_FORKING_SECONDS", 0)
    monkeypatch.setattr(scanning, "_BLOCK_SECONDS", 0.003)


def all_rows(dataset, key="x"):
    with Loader(dataset, batch_size=16, shuffle=False) as loader:
        return np.concatenate([np.asarray(batch[key]) for batch in loader])


def write_shards(count, libver=None, **layout):
    random = np.random.default_rng(0)
    expected = []
    for number in range(count):
        values = random.random((random.choice([0, 10, 10, 10, 25]), 3), "f4") * (number % 3)
        with h5py.File(f"{number}.h5", "w", libver=libver) as file:
            file["before"] = np.zeros(number)  # so that the offsets differ
            file.create_dataset("x", data=values, **(layout if len(values) else {}))
        expected.append(values)
    return np.concatenate(expected)


@pytest.mark.parametrize("libver", [None, "latest"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_of_one_structure(layout, libver, forking):
    expected = write_shards(30, libver, **LAYOUTS[layout])
    dataset = HDF5Dataset("*.h5", {"x": "x", "part": {"path": "x", "select": "1:"}})
    np.testing.assert_array_equal(all_rows(dataset), expected)
    np.testing.assert_array_equal(all_rows(dataset, "part"), expected[:, 1:])


def test_groups_that_differ_only_in_what_is_not_their_header():
    with h5py.File("other.h5", "w") as file:
        file["x"] = np.full(8, 77, "i2")
    with h5py.File("a.h5", "w") as file:
        for number in range(12):
            group = file.create_group(f"g{number}")
            group.create_dataset("x", (8,), "i2", chunks=(4,), fillvalue=-1)[: 4 if number == 5 else 8] = number
            group["name"] = np.array([f"{number}-{row}" for row in range(8)], h5py.string_dtype())
        file["g7/x"].attrs["scale_factor"] = 0.5
        del file["g9/x"]
        file["g9/x"] = h5py.ExternalLink("other.h5", "x")
        expected = np.concatenate([file[f"g{number}/x"][:] * (0.5 if number == 7 else 1) for number in range(12)])
    dataset = HDF5Dataset("a.h5", {"x": "g*/x", "name": "g*/name"})
    np.testing.assert_array_equal(all_rows(dataset), expected)
    assert all_rows(dataset, "name").tolist() == [f"{number}-{row}" for number in range(12) for row in range(8)]
    assert dataset.locate(83)[1:] == ("g10", 3)


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"track_order": True}], ids=str)
def test_attributes_count_wherever_they_are_stored(options):
    with h5py.File("a.h5", "w", **options) as file:
        for number in range(1, 20):
            array = file.create_dataset(f"x{number}", data=np.ones(1, "i2"), track_order=options.get("track_order"))
            array.attrs.update({f"other {other}": other for other in range(number)}, scale_factor=number, y=-number)
            if number == 5:
                array.attrs["größe"] = 1
    dataset = HDF5Dataset("a.h5", {"x": "x*", "y": "x*@y"})
    assert all_rows(dataset).tolist() == (-all_rows(dataset, "y")).tolist() == list(range(1, 20))


def test_enums_of_one_width_keep_their_own_names():
    for number, names in enumerate([{"a": 0, "b": 1}, {"b": 0, "a": 1}, {"a": 0, "b": 1}]):
        with h5py.File(f"{number}.h5", "w") as file:
            file["x"] = np.array([0, 1], h5py.enum_dtype(names, "i1"))
    assert all_rows(HDF5Dataset("*.h5")).tolist() == [0, 1, 1, 0, 0, 1]


def test_the_first_bad_file_is_named(forking):
    write_shards(40)
    for number in (23, 31):
        os.truncate(f"{number}.h5", 900)
    with pytest.raises(DataError, match=r"23\.h5.*truncated"):
        HDF5Dataset("*.h5", ["x"])


@pytest.mark.skipif(sys.platform != "linux", reason="only there are scans forked")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGUSR1", "SIGSTOP"])
def test_a_signal_stops_a_child_without_the_handler_of_the_run(name, forking, monkeypatch):
    def open_or_signal(path, parent=os.getpid(), open_for_reading=scanning.open_for_reading):  # noqa: B008
        if os.getpid() != parent and path.endswith("21.h5"):
            os.kill(os.getpid(), getattr(signal, name))
        return open_for_reading(path)

    expected = write_shards(30)
    monkeypatch.setattr(scanning, "open_for_reading", open_or_signal)
    monkeypatch.setattr(forked, "_PATIENCE_SECONDS", 0.5)
    before = signal.signal(signal.SIGUSR1, lambda *_: os.mkdir("checkpoint"))
    try:
        np.testing.assert_array_equal(all_rows(HDF5Dataset("*.h5", ["x"])), expected)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not os.path.exists("checkpoint")


def test_a_forked_scan_loses_no_warning(forking, monkeypatch):
    def open_and_warn(path, open_for_reading=scanning.open_for_reading):
        if path.endswith("21.h5"):
            warnings.warn("of a format", stacklevel=1)
        return open_for_reading(path)

    write_shards(30)
    monkeypatch.setattr(scanning, "open_for_reading", open_and_warn)
    with pytest.warns(UserWarning, match="of a format"):
        HDF5Dataset("*.h5", ["x"])


def test_damage_names_its_own_file_and_group():
    with h5py.File("a.h5", "w") as file:
        for number in range(5):
            file.create_dataset(f"g{number}/x", data=np.arange(100), chunks=(50,), compression="gzip")
        offset = file["g3/x"].id.get_chunk_info(1).byte_offset
    with open("a.h5", "r+b") as stream:
        stream.seek(offset + 10)
        stream.write(b"damage")
    with pytest.raises(DataError, match=r"'g3/x'.*row 50 to row 99"):
        all_rows(HDF5Dataset("a.h5", {"x": "g*/x"}))


def test_coordinates_and_times_are_compared_among_all_files(forking):
    def write(number, first_time):
        with h5py.File(f"{number}.h5", "w") as file:
            order = slice(None, None, -1 if number % 7 == 6 else 1)
            file["x"] = np.tile([1.0, 2.0, 3.0], (2, 1))[:, order]
            if number < 12:  # the first coordinates come late
                file["x"][...] = [1, 2, 3]
                return
            file["time"], file["lat"] = [first_time, first_time + 1], np.array([10, 20, 30])[order]
            file["time"].attrs["units"] = "days since 2000-01-01"
            for axis, name in enumerate(["time", "lat"]):
                file[name].make_scale()
                file["x"].dims[axis].attach_scale(file[name])

    for number in range(40):
        write(number, 2 * number)
    source = {"path": "*.h5", "concatenate": True}
    assert (all_rows(HDF5Dataset(source, ["x"])) == [1, 2, 3]).all()
    write(39, 100)
    with pytest.raises(DataError, match=r"39\.h5.*leave a gap"):
        HDF5Dataset(source, ["x"])


def test_no_object_is_kept_for_each_group():
    def objects_of(count):
        with h5py.File(f"{count}.h5", "w") as file:
            for number in range(count):
                file[f"g{number}/x"] = np.full(3, number)
                file[f"g{number}"].attrs["y"] = number
        gc.collect()
        before = sys.getallocatedblocks()
        dataset = HDF5Dataset(f"{count}.h5", {"x": "g*/x", "y": "g*@y"}, row_axis=None)
        gc.collect()
        blocks = sys.getallocatedblocks() - before
        assert dataset[count - 1]["y"] == dataset[count - 1]["x"][0] == count - 1
        return blocks

    objects_of(5)
    assert objects_of(1000) < 1000


def test_the_chunks_of_an_array_may_lie_in_many_files():
    class Scattered(Array):
        method = "a file for each chunk"

        def __init__(self, files):
            super().__init__(files[0], "x", (12,), np.dtype("i8"), (4,))
            index = ChunkIndex(np.zeros(3, int), np.full(3, 32), None, files, file_of=np.array([2, 0, 1]))
            self.storage = ChunkStorage((4,), (8,), (0,), 8, index=index)

    for number in range(6):
        np.arange(4 * number, 4 * number + 4).tofile(str(number))
    arrays = [Scattered([File.at(str(number)) for number in numbers]) for numbers in ([1, 2, 0], [4, 5, 3])]
    with Store() as store:
        for field in (Field(arrays[:1]), Field(arrays)):
            rows = np.random.default_rng(0).permutation(len(field))
            np.testing.assert_array_equal(read_request(field.rows(rows), store), rows)


@pytest.mark.parametrize("suffix", ["h5", "npz", "npy"])
def test_calls_are_linear_in_the_columns_of_a_table(suffix):
    def calls_to_open(count):
        table = np.zeros(10, [(f"c{number}", "f4") for number in range(count)])
        np.savez("t.npz", t=table)
        np.save("t.npy", table)
        with h5py.File("t.h5", "w") as file:
            file["t"] = table
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            HDF5Dataset(f"t.{suffix}", {"x": [f"t.c{number}" for number in range(count)]})
        finally:
            sys.setprofile(None)
        return len(calls)

    calls_to_open(2)
    assert calls_to_open(160) < 5 * calls_to_open(40)


@pytest.mark.parametrize("window", [None, 3])
def test_many_sources_of_one_file_keep_splits_apart(window):
    np.savez("a.npz", x=np.arange(1000))

    def sources(start, stop):
        return [{"path": "a.npz", "rows": f"{first + start}:{first + stop}"} for first in range(0, 900, 50)]

    HDF5DataModule(train=sources(0, 40), val=sources(40, 50), window=window).setup("fit")
    with pytest.raises(DataError, match="in both"):
        HDF5DataModule(train=sources(0, 40), val=sources(39, 50), window=window).setup("fit")

    data = HDF5DataModule(train=sources(0, 70), val=0.2, window=window, batch_size=1)
    loaders = data.train_dataloader(), data.val_dataloader()
    train, val = ({row for batch in loader for row in batch["x"].ravel().tolist()} for loader in loaders)
    assert train
    assert val
    assert train.isdisjoint(val)


@pytest.mark.parametrize("dtype", ["i8", "u1", "f4", "?", "U3"])
def test_many_listed_values(dtype):
    ids = (np.arange(50_000) % 251).astype(dtype)
    np.savez("a.npz", id=ids)
    listed = [-1, 2**70, 0.5, *range(1, 900, 3)]
    tracemalloc.start()
    dataset = NPZDataset({"path": "a.npz", "where": f"id in {listed}"})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    wanted = set(map(str, listed) if dtype == "U3" else listed)
    assert len(dataset) == sum(value in wanted for value in ids.tolist())
    assert peak < len(ids) * len(listed)
