"""The kernel on random work and on damaged chunks, with the libraries' C functions and without."""

import os
import struct
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from support import overwrite, write_h5
from support.cases import slow
from support.kernel_fuzzing import FUZZERS
from support.kernel_fuzzing import run as run_fuzzer
from support.libraries import without_c_functions
from support.stored import assert_reads_as

from batchloom import DataError, HDF5Dataset, Loader
from batchloom.kernel import libraries
from batchloom.kernel.gather import locate
from batchloom.kernel.load import load
from batchloom.kernel.tables import LoadError
from batchloom.storage.files import File
from batchloom.storage.handle import Handle

VALUES = np.arange(40 * 30, dtype="i4").reshape(40, 30) % 7


@pytest.mark.parametrize("fuzz", FUZZERS, ids=lambda fuzz: fuzz.__name__)
def test_random_work(fuzz):
    assert {run_fuzzer(fuzz, seed) for seed in range(100)} in ({None}, {"read", "refused"})


def test_every_c_function_is_found():
    assert [number for number in libraries.FUNCTIONS if libraries.find(number) is None] == [libraries.BLOSC2]


def test_a_function_that_is_not_exported_is_not_found():
    assert libraries.exported("numcodecs.zstd", "no_such_function") is None
    assert libraries.exported("no_such_module", "ZSTD_decompressDCtx") is None


@pytest.mark.parametrize(
    ("hidden", "words"),
    [
        (libraries.ZSTD, ""),
        (libraries.ZLIB, ", with zlib through Python"),
        (libraries.READ, ", with reads through Python"),
    ],
)
def test_stats_and_inspect_say_what_goes_through_python(tmp_path, run, hidden, words):
    path = write_h5(tmp_path / "a.h5", {"compression": "gzip"}, x=VALUES)
    with without_c_functions(hidden):
        assert_reads_as(path, "x", VALUES)
        assert Loader(HDF5Dataset(path)).stats()["engine"] == f"native{words}"
        report = run("inspect", path).out
    assert f"threads: gzip chunks{words}" in report
    assert ("through Python" in report) == bool(words)


def read_bytes(handle, size):
    load(np.array([[0, 0, size, 0, 0, 1, 0, 0, 0, 0, size]]), [handle], [np.empty(size, np.uint8)])


def test_a_failed_pread_gives_its_cause(tmp_path, engine):
    (tmp_path / "a").write_bytes(bytes(100))
    handle = Handle(File.at(str(tmp_path / "a")))
    os.truncate(tmp_path / "a", 60)
    with pytest.raises(LoadError) as error:
        read_bytes(handle, 100)
    assert isinstance(error.value.cause, EOFError)
    folder = os.open(tmp_path, os.O_RDONLY)
    os.dup2(folder, handle.fileno())
    os.close(folder)
    with pytest.raises(LoadError) as error:
        read_bytes(handle, 100)
    assert isinstance(error.value.cause, IsADirectoryError)


def test_an_interrupt_in_a_python_call_reaches_the_caller(tmp_path, monkeypatch, through_python):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    (tmp_path / "a").write_bytes(bytes(100))
    monkeypatch.setattr(Handle, "read_into", interrupted)
    with pytest.raises(KeyboardInterrupt):
        read_bytes(Handle(File.at(str(tmp_path / "a"))), 100)


def test_a_run_is_located_across_spans_that_are_neighbours_in_memory():
    values = np.arange(30)
    spans = np.array([[0, 10, 0, 0], [10, 15, 0, 10], [15, 20, 0, 25]])
    found = locate(spans, [values], np.array([8, 13, 16]), None, None, 4, values.itemsize)
    assert found.tolist() == [values[8:].ctypes.data, 0, values[26:].ctypes.data]


CODECS = {
    "gzip": {"compression": "gzip"},
    "gzip and shuffle": {"compression": "gzip", "shuffle": True},
    "lzf": {"compression": "lzf"},
    "fletcher32": {"fletcher32": True},
    "shuffle": {"shuffle": True},
    "zstd": dict(hdf5plugin.Zstd()),
    "lz4": dict(hdf5plugin.LZ4()),
    "blosc": dict(hdf5plugin.Blosc()),
    "blosc2": dict(hdf5plugin.Blosc2()),
    **{f"bitshuffle and {name}": dict(hdf5plugin.Bitshuffle(cname=name)) for name in ("none", "lz4", "zstd")},
}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("harm", ["truncated", "too short", "too long"])
def test_a_damaged_chunk_names_file_field_and_rows(tmp_path, engine, codec, harm):
    rows = {"truncated": 10, "too short": 9, "too long": 11}[harm]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", data=VALUES, chunks=(10, 30), **CODECS[codec])
        other = file.create_dataset("other", data=VALUES, chunks=(rows, 30), **CODECS[codec])
        skipped, stored = other.id.read_direct_chunk((0, 0))
        array.id.write_direct_chunk((20, 0), stored[:-9] if harm == "truncated" else stored, skipped)
    seen = []
    with pytest.raises(DataError, match=r"a\.h5: field 'x': the data from row 20 to row 29 is damaged") as error:
        seen.extend(Loader(HDF5Dataset(tmp_path / "a.h5", ["x"]), batch_size=5, shuffle=False))
    assert (error.value.file, error.value.field, error.value.rows) == (str(tmp_path / "a.h5"), "x", range(20, 30))
    assert np.array_equal(np.concatenate([batch["x"] for batch in seen]), VALUES[:20])


def test_the_rows_of_damage_are_those_of_the_row_axis(tmp_path, engine):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", data=VALUES, chunks=(10, 8), compression="gzip")
        array.id.write_direct_chunk((10, 24), zlib.compress(b"short"))
    with pytest.raises(DataError) as error:
        list(Loader(HDF5Dataset(tmp_path / "a.h5", row_axis=1)))
    assert error.value.rows == range(24, 30)


def write_variable(path, **options):
    rows = np.fromiter((np.arange(row * 997 % 3000, dtype="i2") for row in range(60)), object)
    with h5py.File(path, "w", userblock_size=options.pop("userblock_size", 0)) as file:
        file.create_dataset("x", data=rows, dtype=h5py.vlen_dtype("i2"), **options)
        file.create_dataset("s", data=[f"é{row}" * row for row in range(60)], dtype=h5py.string_dtype(), **options)
    return rows


@pytest.mark.parametrize("memory_limit", [slow("1GiB"), 300_000])
@pytest.mark.parametrize(
    "options",
    [{}, {"userblock_size": 512}, {"chunks": (7,)}, {"compression": "lzf"}, {"compression": "gzip", "shuffle": True}],
    ids=["contiguous", "user block", "chunks", "lzf", "gzip and shuffle"],
)
@pytest.mark.filterwarnings("ignore:The shuffle is poor")
def test_lzf_and_variable_length_rows_are_read_without_h5py(tmp_path, monkeypatch, engine, options, memory_limit):
    rows = write_variable(tmp_path / "a.h5", **options)
    dataset = HDF5Dataset(tmp_path / "a.h5", ragged="list")
    monkeypatch.delattr(h5py, "File")
    loader = Loader(dataset, batch_size=4, memory_limit=memory_limit, return_index=True)
    for batch in [*loader, *loader]:
        for row, values, text in zip(batch["index"].tolist(), batch["x"], batch["s"], strict=True):
            assert np.array_equal(values, rows[row])
            assert text == f"é{row}" * row


@pytest.mark.parametrize(
    ("at", "new"),
    [(0, b"\xff\xff\xff\x7f"), (0, b"\1"), (4, struct.pack("<q", 2**40)), (4, struct.pack("<q", 8)), (12, b"\xee\xee")],
    ids=["huge length", "other length", "address past the end", "address of no heap", "no such object"],
)
def test_a_damaged_reference_to_a_variable_length_row(tmp_path, engine, at, new):
    write_variable(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        offset = file["x"].id.get_offset()
    overwrite(tmp_path / "a.h5", offset + 16 * 2 + at, new)  # a reference takes 16 bytes
    with pytest.raises(DataError, match=r"a\.h5: field 'x': the data from row 2 to row 2 is damaged"):
        list(Loader(HDF5Dataset(tmp_path / "a.h5", ["x"])))
