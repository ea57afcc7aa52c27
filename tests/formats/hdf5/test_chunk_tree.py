"""Chunks listed from the B-tree, against those that h5py lists."""

import struct

import h5py
import numpy as np
import pytest
from support import PUBLIC_DATA, needs_public_data
from support.cases import seeds
from support.stored import assert_reads_as

from batchloom import DataError, HDF5Dataset
from batchloom.formats.hdf5 import chunk_index
from batchloom.formats.hdf5.chunk_tree import list_from_tree
from batchloom.storage.files import File
from batchloom.storage.store import Store

VALUES = np.arange(5000 * 6, dtype="i2").reshape(5000, 6)
ROWS = {"chunks": (1, 6), "compression": "gzip"}
NODE_HEAD, ENTRY = 24, 40  # bytes, with two axes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def from_h5py(dataset):
    found = []
    dataset.id.chunk_iter(lambda c: found.append([*c.chunk_offset, c.filter_mask, c.byte_offset, c.size]))
    return found


def from_tree(dataset):
    found = []
    with Store() as store:
        file = File.at(dataset.file.filename)
        sure = list_from_tree(dataset.id, file, store, lambda *columns: found.extend(np.column_stack(columns).tolist()))
    return found if sure else None


def assert_listed_alike(path):
    with h5py.File(path) as file:
        assert from_tree(file["x"]) == from_h5py(file["x"]) != []


@pytest.mark.parametrize("rows", [1, 64, 65, 5000])
@pytest.mark.parametrize("libver", ["earliest", ("v108", "v108")], ids=["header 1", "header 2"])
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("attributes", [0, 7, 40])
def test_trees_of_any_depth_under_any_header(path, rows, libver, tracked, attributes):
    with h5py.File(path, "w", libver=libver) as file:
        x = file.create_dataset("x", data=VALUES[:rows], **ROWS, track_order=tracked, track_times=tracked)
        for number in range(attributes):
            file[f"between {number}"] = number  # so that the header cannot grow in place
            x.attrs[f"attribute {number}"] = np.arange(30)
    assert_listed_alike(path)


@pytest.mark.parametrize("seed", seeds(12, quick=3))
def test_arrays_written_in_any_order_and_cut_short(path, seed):
    rng = np.random.default_rng(seed)
    shape = [(3000,), (70, 60), (20, 15, 12)][seed % 3]
    chunks = tuple(rng.integers(1, 3, len(shape)).tolist())
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", shape, "i4", chunks=chunks, maxshape=(None,) * len(shape), compression="gzip")
        for row in rng.integers(0, shape[0], shape[0]).tolist():
            x[row] = rng.integers(0, 2**30, shape[1:])
            file.flush()
        x.id.write_direct_chunk((0,) * len(shape), np.ones(chunks, "i4").tobytes(), filter_mask=1)
        x.resize(shape[0] * 2 // 3, 0)
    assert_listed_alike(path)
    with h5py.File(path) as file:
        expected = file["x"][...]
    assert_reads_as(path, "x", expected)


def test_many_chunks_are_not_listed_by_h5py(path, monkeypatch):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VALUES, **ROWS)
    monkeypatch.delattr(chunk_index, "_list_with_h5py")
    assert HDF5Dataset(path, ["x"])._fields()[0].arrays[0].method.startswith("threads")
    assert_reads_as(path, "x", VALUES)


def short_addresses(path):
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_sizes(4, 4)
    return h5py.File(h5py.h5f.create(bytes(path), fcpl=creation))


@pytest.mark.parametrize(
    "create",
    [lambda p: h5py.File(p, "w", libver="latest"), lambda p: h5py.File(p, "w", userblock_size=512), short_addresses],
    ids=["another index", "user block", "short addresses"],
)
def test_other_files_are_left_to_h5py(path, create):
    with create(path) as file:
        file.create_dataset("x", data=VALUES[:600], **ROWS)
    with h5py.File(path) as file:
        assert from_tree(file["x"]) is None
    assert_reads_as(path, "x", VALUES[:600])


def test_array_with_no_chunk_written(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (600, 6), "i2", **ROWS, fillvalue=7)
    assert_reads_as(path, "x", np.full((600, 6), 7, "i2"))


def damage_root(path, at, value):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VALUES[:600], **ROWS)
    data = bytearray(path.read_bytes())
    root = data.index(b"TREE\x01\x01")
    new = value(data, root)
    data[root + at : root + at + len(new)] = new
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("at", "value"),
    [
        (0, lambda data, root: b"EERT"),
        (5, lambda data, root: b"\x05"),
        (6, lambda data, root: struct.pack("<H", 65)),
        (NODE_HEAD + ENTRY - 8, lambda data, root: struct.pack("<q", root)),
        (NODE_HEAD + ENTRY - 8, lambda data, root: struct.pack("<q", len(data))),
        (NODE_HEAD + ENTRY - 8, lambda data, root: struct.pack("<q", -1)),
    ],
    ids=["signature", "level", "count", "loop", "past the end", "no address"],
)
def test_damaged_tree_gives_no_list(path, at, value):
    damage_root(path, at, value)
    with h5py.File(path) as file:
        assert from_tree(file["x"]) is None


def test_damaged_node_is_an_error(path):
    damage_root(path, 0, lambda data, root: b"EERT")
    with pytest.raises(DataError, match=r"a\.h5: field 'x'"):
        HDF5Dataset(path, ["x"])[0]


@needs_public_data
def test_files_of_other_writers():
    compared = set()
    for path in filter(h5py.is_hdf5, (PUBLIC_DATA / "public").rglob("*.*")):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            for item in map(file.__getitem__, names):
                if isinstance(item, h5py.Dataset) and item.chunks and from_tree(item):
                    assert from_tree(item) == from_h5py(item), (path, item.name)
                    compared.add(path.parent.name)
    assert len(compared) >= 4
