"""A long scan is saved, gives what a new one would, and is dropped when that might differ."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

from batchloom import DataError, HDF5DataModule, HDF5Dataset
from batchloom.datasets.arrays import scanning
from batchloom.formats import saved_scans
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


def test_a_change_is_noticed_even_with_the_old_time():
    write("a.h5", np.array([1, 2], "i4"))
    assert xs("a.h5") == [1, 2]
    before = os.stat("a.h5")
    while os.stat("a.h5").st_ctime_ns == before.st_ctime_ns:
        write("a.h5", np.array([3, 4], "f4"))
        os.utime("a.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert xs("a.h5") == [3, 4]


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
        layout = h5py.VirtualLayout((2,), "i8")
        layout[:] = h5py.VirtualSource("b.h5", "x", (2,))
        with h5py.File("a.h5", "w") as file:
            file.create_virtual_dataset("x", layout)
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
    layout = h5py.VirtualLayout((2,), "i8")
    layout[:] = h5py.VirtualSource("a.h5", "x", (2,))
    with h5py.File("b.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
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
