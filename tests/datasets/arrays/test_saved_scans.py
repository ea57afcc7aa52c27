"""A long scan is saved, gives what a new one would, and is dropped when that might differ."""

import os
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

from batchloom import ClickHistoryDataset, DataError, HDF5DataModule, HDF5Dataset, LanguageModelDataset
from batchloom.datasets.arrays import scanning
from batchloom.datasets.clicks.shards import ARRAYS
from batchloom.formats import saved_scans
from batchloom.storage import files
from batchloom.storage.locks import try_lock

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(autouse=True)
def opened(monkeypatch, tmp_path):
    """Every scan counts as long. It gives the list of the files that scans have opened."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(saved_scans, "_LONG_SECONDS", 0)
    monkeypatch.setattr(saved_scans, "_FEW_FILES", 0)
    paths = []
    open_for_reading = scanning.open_for_reading
    monkeypatch.setattr(scanning, "open_for_reading", lambda path: paths.append(path) or open_for_reading(path))
    return paths


def write(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)


def write_virtual(path, sources, rows):
    layout = h5py.VirtualLayout((len(sources) * rows,), "i8")
    for number, source in enumerate(sources):
        layout[number * rows : (number + 1) * rows] = h5py.VirtualSource(source, "x", (rows,))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


def values_of(dataset):
    return [{key: np.asarray(value).tolist() for key, value in dataset[row].items()} for row in range(len(dataset))]


def xs(*arguments, **options):
    with HDF5Dataset(*arguments, **options) as dataset:
        return [sample["x"] for sample in values_of(dataset)]


def entries(folder="home"):
    return [path for path in Path(folder).rglob("*") if path.is_file() and path.name != "usage"]


def write_every_kind(number):
    table = np.zeros(
        4, np.dtype([("a", ">i2"), ("b", "f4", (2,)), ("c", h5py.enum_dtype({"p": 0, "q": 1}, "i1"))], align=True)
    )
    table["a"], table["c"] = number, [0, 1, 1, 0]
    matrix = scipy.sparse.csr_matrix(np.eye(4) * (number + 1))
    with h5py.File(f"{number}.h5", "w") as file:
        file.attrs["site"], file.attrs["weights"] = f"site {number}", np.ones(2) * number
        file.create_dataset("gzip", data=np.arange(4) + number, chunks=(2,), compression="gzip", shuffle=True)
        file.create_dataset("by_h5py", data=np.arange(4) + number, scaleoffset=0)
        file.create_dataset("unwritten", (4,), "f4", chunks=(2,), fillvalue=number)
        file["packed"] = np.arange(4, dtype="i2")
        file["packed"].attrs["scale_factor"] = number + 0.5
        file["time"] = np.arange(4)
        file["time"].attrs["units"] = f"days since 200{number}-01-01"
        file["text"] = np.array(["é" * (row + number) for row in range(4)], h5py.string_dtype())
        file.create_dataset("rows", (4,), h5py.vlen_dtype("i4"))[1] = [number, 2]
        file["table"] = table
        for name in ("data", "indices", "indptr"):
            file[f"sparse/{name}"] = getattr(matrix, name)
        file["sparse"].attrs.update({"encoding-type": "csr_matrix", "shape": (4, 4)})
        file["cells"] = np.array([file["gzip"].ref, file["time"].ref] * 2, h5py.ref_dtype)
    np.savez(f"{number}.npz", x=np.arange(4) + number, when=np.arange(4).astype("M8[s]"))
    np.savez_compressed(f"z{number}.npz", x=np.arange(4) + number, when=np.arange(4).astype("M8[s]"))


@pytest.mark.parametrize(
    "field",
    [
        *["gzip", "by_h5py", "unwritten", "packed", "time", "text", "rows", "table", "table.b", "table.c", "sparse"],
        *["cells", "@site", "@weights", {"path": "table.b", "select": "::-1"}, {"path": "gzip", "static": True}, None],
    ],
    ids=str,
)
def test_a_restart_opens_no_file_and_gives_the_same(field, opened):
    for number in range(3):
        write_every_kind(number)
    arguments = ("*.npz",) if field is None else ("*.h5", {"row": "gzip", "x": field})
    first = HDF5Dataset(*arguments)
    opened.clear()
    again = HDF5Dataset(*arguments)
    assert not opened
    assert repr(values_of(again)) == repr(values_of(first))
    assert (repr(again), again.identity, again.categories) == (repr(first), first.identity, first.categories)
    assert again.locate(5) == first.locate(5)


def test_decoded_copies_come_back(opened):
    for number in range(3):
        write_every_kind(number)
    arguments = "*.h5", {"x": "gzip", "y": {"path": "gzip", "static": True, "select": "1:"}}
    expected = values_of(HDF5Dataset(*arguments, cache_dir="cache"))
    for count in (6, 6):
        assert values_of(HDF5Dataset(*arguments, cache_dir="cache", cache_decoded=True)) == expected
        assert len(opened) == count
    assert list(Path("cache").rglob("*.rows"))


@pytest.mark.parametrize(
    "options", [{}, {"cache_dir": "cache"}, {"cache_dir": "cache", "cache_decoded": True}], ids=str
)
@pytest.mark.parametrize("source", ["a.h5", "virtual.h5"])
def test_a_change_is_noticed_even_with_the_old_size_and_time(source, options):
    def write_chunks(first, order):
        with h5py.File("a.h5", "w") as file:
            array = file.create_dataset("x", (600,), "i4", chunks=(1,), fletcher32=True)
            for row in order:
                array[row] = first + row
        os.truncate("a.h5", 2**17)
        os.utime("a.h5", ns=(0, 0))

    write_chunks(0, range(600))
    write_virtual("virtual.h5", ["a.h5"], rows=600)
    assert xs(source, **options) == list(range(600))
    before = os.stat("a.h5")
    while os.stat("a.h5").st_ctime_ns == before.st_ctime_ns:
        write_chunks(1, range(600)[::-1])
    assert xs(source, **options) == list(range(1, 601))


@pytest.mark.parametrize("clock", ["whole_seconds", "none"])
def test_a_change_is_noticed_where_times_are_coarse(clock, monkeypatch):
    def coarse(path, status, exact=files.file_of):
        time_ns = 0 if clock == "none" else status.ctime_ns // 10**9 * 10**9
        return replace(exact(path, status), ctime_ns=time_ns)

    monkeypatch.setattr(files, "file_of", coarse)
    for value, dtype in enumerate(["i4", "f4"] * 3, start=1):
        write("a.h5", [value], dtype=dtype)
        os.utime("a.h5", ns=(0, 0))
        assert xs("a.h5") == [value]


def test_an_array_turns_up_behind_a_linked_group():
    with h5py.File("a.h5", "w") as file:
        file["obs"] = np.array([(0,), (1,)], [("kind", "i1")])
        file["uns"] = h5py.ExternalLink("b.h5", "/")
    write("b.h5", [1])
    assert not HDF5Dataset("a.h5", {"x": "obs.kind"}).categories
    with h5py.File("b.h5", "r+") as file:
        file["kind_categories"] = ["p", "q"]
    assert HDF5Dataset("a.h5", {"x": "obs.kind"}).categories == {"x": ["p", "q"]}


def test_names_of_groups_that_join_to_the_same_bytes():
    with h5py.File("a.h5", "w") as file:
        for number in (1, 3, 12, 23):
            file[f"{number}/x"] = [number]
    assert xs({"path": "a.h5", "groups": [b"1", b"23"]}, {"x": "*/x"}) == [1, 23]
    assert xs({"path": "a.h5", "groups": [b"12", b"3"]}, {"x": "*/x"}) == [3, 12]


def test_a_writer_without_a_lock_is_refused_on_a_restart():
    write("a.h5", [1, 2])
    with h5py.File("a.h5", "r+", locking=False):
        pass
    xs("a.h5")
    with h5py.File("a.h5", "r+", locking=False), pytest.raises(DataError, match="open for writing"):
        HDF5Dataset("a.h5")


def test_too_few_descriptors_for_a_virtual_array_are_refused_on_a_restart():
    resource = pytest.importorskip("resource")
    names = [f"{number}.h5" for number in range(130)]
    for name in names:
        write(name, [1])
    write_virtual("virtual.h5", names, rows=1)
    HDF5Dataset("virtual.h5")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with pytest.raises(DataError, match="ulimit"):
            HDF5Dataset("virtual.h5")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def without_scans(monkeypatch):
    """From now on, whatever opens many files fails."""
    monkeypatch.setattr("batchloom.formats.ahead.map_until_slow", None)


@pytest.mark.parametrize("suffix", ["bin", "txt", "npy", "npz", "h5"])
@pytest.mark.parametrize("options", [{}, {"cache_dir": "cache", "cache_decoded": True}], ids=str)
def test_tokens_restart_without_a_scan(suffix, options, monkeypatch):
    tokens = np.arange(40, 76, dtype="u1")
    for number, part in enumerate(tokens.reshape(3, 3, 4)):
        part.tofile(f"{number}.bin")
        part.tofile(f"{number}.txt")
        np.save(f"{number}.npy", part)
        np.savez_compressed(f"{number}.npz", x=part)
        write(f"{number}.h5", part, compression="gzip")
    if suffix == "bin":
        options = options | {"dtype": "uint8"}
    first = LanguageModelDataset(f"*.{suffix}", seq_len=3, **options)
    without_scans(monkeypatch)
    again = LanguageModelDataset(f"*.{suffix}", seq_len=3, **options)
    assert values_of(again) == values_of(first)
    assert (again[0]["inputs"].tolist(), again.identity) == ([40, 41, 42], first.identity)


def test_files_beside_tokens_come_and_go():
    def opened(**options):
        return LanguageModelDataset("a.bin", seq_len=3, **options)

    np.arange(8, dtype="u2").tofile("a.bin")
    assert opened(dtype="uint8")[0]["inputs"].tolist() == [0, 0, 1]
    for size in (20, 300, 20):
        assert opened(dtype="uint16").vocab_size != size
        Path("a.json").write_text(f'{{"vocab_size": {size}}}')
        assert opened(dtype="uint16").vocab_size == size

    Path("a.idx").write_bytes(b"of no known kind")
    for _ in range(2):
        with pytest.warns(UserWarning, match="no known kind"):
            opened(dtype="uint16")
    Path("a.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQiq", 1, 8, 1, 8, 0))
    assert opened()[0]["inputs"].tolist() == [0, 1, 2]
    os.remove("a.idx")
    with pytest.raises(DataError, match="Set `dtype`"):
        opened()


def test_clicks_restart_without_a_scan(monkeypatch):
    widths = {"source_array": 7, "target_array": 2}
    for number in range(3):
        arrays = {name: np.full((2, widths.get(name, 4)), number + 1) for name in ARRAYS.values()}
        np.savez(f"train_{number}_processed.npz", **arrays)
    expected = values_of(ClickHistoryDataset("*.npz"))
    with monkeypatch.context() as patch:
        without_scans(patch)
        assert values_of(ClickHistoryDataset("*.npz")) == expected
    np.savez("train_1_processed.npz", **arrays | {"target_array": np.ones((2, 3))})
    with pytest.raises(DataError, match="two columns"):
        ClickHistoryDataset("*.npz")


def test_a_file_is_added_to_a_glob_and_removed():
    write("1.h5", [1])
    assert xs("*.h5") == [1]
    write("2.h5", [2])
    assert xs("*.h5") == [1, 2]
    os.remove("1.h5")
    assert xs("*.h5") == [2]


@pytest.mark.parametrize("way", ["link", "link_to_link", "virtual", "symlink"])
def test_a_change_behind_a_link_is_noticed(way, opened):
    def link(path, target):
        with h5py.File(path, "w") as file:
            file["x"] = h5py.ExternalLink(target, "x")

    write("b.h5", [1, 2])
    write("c.h5", [3, 4], dtype="i2")
    if way == "virtual":
        write_virtual("a.h5", ["b.h5"], rows=2)
    elif way == "symlink":
        os.symlink("b.h5", "a.h5")
    else:
        link("between.h5", "b.h5")
        link("a.h5", "b.h5" if way == "link" else "between.h5")
    assert xs("a.h5") == xs("a.h5") == [1, 2]
    assert len(opened) == (2 if way == "link_to_link" else 1)

    if way == "link_to_link":
        link("between.h5", "c.h5")
    else:
        os.replace("c.h5", "b.h5")
    assert xs("a.h5") == [3, 4]


def test_options_that_shape_the_scan():
    with h5py.File("a.h5", "w") as file:
        for name, value in [("g1/x", 1), ("g2/x", 2), ("train", 3), ("val", 4)]:
            file[name] = [[value, value]]
        file["g1/x"].attrs["scale_factor"] = file["g2/x"].attrs["scale_factor"] = 10
    assert xs("a.h5", {"x": "g*/x"}) == [[10, 10], [20, 20]]
    assert xs("a.h5", {"x": "g*/x"}, decode=False) == [[1, 1], [2, 2]]
    assert xs("a.h5", {"x": "g*/x"}, row_axis=1) == [[10], [10], [20], [20]]
    assert xs("a.h5", {"x": {"path": "g*/x", "select": 0}}) == [10, 20]
    assert [xs({"path": "a.h5", "groups": [name]}, {"x": "g*/x"}) for name in "12"] == [[[10, 10]], [[20, 20]]]
    assert [xs("a.h5", {"x": "{split}"}, split=split) for split in ("train", "val")] == [[[3, 3]], [[4, 4]]]


def test_checks_hold_on_a_restart():
    for name in "abc":
        write(f"{name}.h5", [1, 2])
    for _ in range(2):
        with pytest.raises(DataError, match="in both"):
            HDF5DataModule(train=["a.h5", "b.h5"], val=["b.h5", "c.h5"]).setup("fit")

    with h5py.File("b.h5", "r+"):
        os.utime("b.h5", ns=(0, 0))
    HDF5Dataset("b.h5")
    with open("b.h5") as held:
        pytest.importorskip("fcntl").flock(held, 2)  # as a writer does, before it has changed anything
        with pytest.raises(DataError, match="open for writing"):
            HDF5Dataset("b.h5")


def test_rows_of_a_virtual_array_are_known_on_a_restart():
    write("a.h5", [1, 2])
    write_virtual("b.h5", ["a.h5"], rows=2)
    for _ in range(2):
        with pytest.raises(DataError, match="in both"):
            HDF5DataModule(train="a.h5", val="b.h5").setup("fit")


def test_a_scan_of_a_url_holds_no_secret(server, served, opened):
    url = f"{server.url}/a.h5?signature=hush"
    write(served / "a.h5", [1, 2])
    assert xs(url) == xs(url) == [1, 2]
    assert len(opened) == 1
    assert not any(b"hush" in entry.read_bytes() for entry in entries())
    write(served / "a.h5", [3, 4, 5])
    assert xs(url) == [3, 4, 5]


def test_a_stopped_scan_does_not_hold_others_up(monkeypatch):
    monkeypatch.setattr(saved_scans, "_STALLED_SECONDS", 0.1)
    write("a.h5", [1])
    xs("a.h5")
    [entry] = entries()
    entry.unlink()
    with open(f"{entry}.lock", "w") as lock:
        try_lock(lock.fileno(), 0, 1)
        assert xs("a.h5") == [1]


def test_a_damaged_entry_is_replaced(opened):
    write("a.h5", np.arange(6), chunks=(2,))
    xs("a.h5")
    [entry] = entries()
    sound = entry.read_bytes()
    places = range(0, len(sound), len(sound) // 25)
    for damaged in [b"", sound[:-1], *(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in places)]:
        entry.write_bytes(damaged)
        opened.clear()
        assert xs("a.h5") == xs("a.h5") == list(range(6))
        assert len(opened) == 1


def test_where_entries_go(monkeypatch, opened):
    write("a.h5", [1])
    xs("a.h5", cache_dir="cache")
    assert (len(entries("cache")), len(entries())) == (1, 0)

    Path("blocked").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("blocked"))
    assert xs("a.h5") == [1]


def test_a_quick_scan_leaves_nothing(monkeypatch):
    monkeypatch.setattr(saved_scans, "_LONG_SECONDS", 1000)
    write("a.h5", [1])
    xs("a.h5")
    assert not entries()


def test_the_folder_is_bounded(monkeypatch):
    monkeypatch.setattr(saved_scans, "_USER_CACHE_BYTES", 10_000)
    for number in range(20):
        write(f"{number}.h5", [number])
        xs(f"{number}.h5")
    assert 0 < sum(path.stat().st_size for path in entries()) <= 10_000


RANK = """
import os, sys, time
from batchloom import HDF5Dataset
from batchloom.datasets.arrays import scanning

def slowly(path, open_for_reading=scanning.open_for_reading):
    os.write(1, b"opened\\n")
    time.sleep(0.05)
    return open_for_reading(path)

scanning.open_for_reading = slowly
for rank in range(3):
    if os.fork() == 0:
        os.write(1, f"{HDF5Dataset('*.h5')[19]['x']}\\n".encode())
        os._exit(0)
for rank in range(3):
    os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_ranks_scan_once_between_them():
    for number in range(20):
        write(f"{number}.h5", [number])
    result = subprocess.run([sys.executable, "-c", RANK], capture_output=True, text=True, check=True)
    assert sorted(result.stdout.split()) == ["19"] * 3 + ["opened"] * 20
