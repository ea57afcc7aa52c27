"""The compiled kernel against its twin, the choice between them, and damaged chunks on both."""

import struct
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from support import overwrite, write_h5
from support.cases import slow
from support.kernel_fuzzing import FUZZERS
from support.stored import assert_reads_as

from batchloom import DataError, HDF5Dataset, Loader
from batchloom.kernel import choice, native
from batchloom.kernel.tables import DecodeStep

VALUES = np.arange(40 * 30, dtype="i4").reshape(40, 30) % 7
needs_kernel = pytest.mark.skipif(not choice.BUILT.exists(), reason="the kernel is not built")


@needs_kernel
@pytest.mark.parametrize("fuzz", FUZZERS, ids=lambda fuzz: fuzz.__name__)
def test_both_kernels_on_random_work(fuzz):
    kernel = native.NativeKernel(choice.BUILT)
    outcomes = {fuzz(np.random.default_rng(seed), kernel) for seed in range(150)}
    assert outcomes in ({None}, {"read", "refused"})


def test_stats_name_the_engine(tmp_path, engine):
    assert Loader(HDF5Dataset(write_h5(tmp_path / "a.h5", x=VALUES))).stats()["engine"] == engine


@needs_kernel
def test_the_kernel_finds_every_codec():
    assert all(map(native.NativeKernel(choice.BUILT)._decodes, DecodeStep))


@needs_kernel
@pytest.mark.parametrize("found", ["nothing", "another function"])
def test_a_library_without_its_functions_is_left_to_python(tmp_path, monkeypatch, found):
    real = native.exported

    def exported(module, name):
        if name != "libdeflate_zlib_decompress":
            return real(module, name)
        return None if found == "nothing" else real(module, "libdeflate_gzip_decompress")

    monkeypatch.setattr(native, "exported", exported)
    kernel = native.NativeKernel(choice.BUILT)
    monkeypatch.setattr(choice, "_built_kernel", lambda: kernel)
    assert_reads_as(write_h5(tmp_path / "a.h5", {"compression": "gzip"}, x=VALUES), "x", VALUES)
    assert not kernel._decodes(DecodeStep.ZLIB)


@needs_kernel
def test_a_kernel_from_other_sources_is_not_used(monkeypatch):
    monkeypatch.setattr(native, "INTERFACE_VERSION", 0)
    with pytest.warns(UserWarning, match="built from other sources.*Install batchloom again"):
        assert choice._built_kernel.__wrapped__() is None


CODECS = {
    "gzip": {"compression": "gzip"},
    "gzip and shuffle": {"compression": "gzip", "shuffle": True},
    "lzf": {"compression": "lzf"},
    "fletcher32": {"fletcher32": True},
    "shuffle": {"shuffle": True},
    "zstd": dict(hdf5plugin.Zstd()),
    "lz4": dict(hdf5plugin.LZ4()),
    "blosc": dict(hdf5plugin.Blosc()),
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
