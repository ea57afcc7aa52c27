"""Blosc2 and bitshuffle, as hdf5plugin, PyTables and the package blosc2 write them."""

import sys

import blosc2
import h5py
import hdf5plugin
import numpy as np
import pytest
import tables
from support import write_h5
from support.cases import seeds
from support.file_fuzzing import pick
from support.stored import assert_same

from batchloom import DataError, HDF5Dataset, Loader
from batchloom.kernel import libraries

DTYPES = ["u1", "?", "i2", ">i2", "f2", "f4", "i8", "c16", "S3", "S300", [("a", "u1"), ("b", "f8")]]
COMPRESSORS = ["blosclz", "lz4", "lz4hc", "zlib", "zstd"]


def assert_kernel_reads(path, expected):
    dataset = HDF5Dataset(path, ["x"])
    # By chance an edge chunk may compress to its own size, and then looks unfiltered.
    assert dataset._fields()[0].arrays[0].method.startswith(("threads", "h5py: its edge chunks"))
    loader = Loader(dataset, batch_size=len(expected), shuffle=False)
    [batch] = loader
    assert_same(batch["x"], expected)
    return loader.stats()["engine"]


def random_values(rng, dtype):
    """Stretches of zeros, of one byte, of noise and of far repeats, since Blosc2 stores each in another way."""
    dtype = np.dtype(dtype)
    axes = int(rng.integers(1, 5))
    longest = (pick(rng, [300, 50_000, 3_000_000]) / dtype.itemsize) ** (1 / axes)
    shape = rng.integers(1, longest + 2, axes)
    size = int(shape.prod()) * dtype.itemsize
    data = np.resize(rng.integers(pick(rng, [2, 9, 100]), size=pick(rng, [7, 9000, 40_000, size]), dtype="u1"), size)
    for start, stop in np.sort(rng.integers(size + 1, size=(rng.integers(4), 2))):
        data[start:stop] = pick(rng, [0, 0, 1, 77])
    if dtype.kind == "S":
        data = data % 26 + ord("a")
    return (data % 2 if dtype.kind == "b" else data).view(dtype).reshape(shape)


def random_chunks(rng, shape):
    return tuple(int(rng.integers(-(-length // 3), length + 1)) for length in shape)


@pytest.fixture(autouse=True)
def without_earlier_tests_fallbacks():
    libraries.called_in_python.clear()


@pytest.mark.parametrize("seed", seeds(300, quick=40))
def test_blosc2_from_hdf5plugin(tmp_path, engine, seed):
    rng = np.random.default_rng(seed)
    values = random_values(rng, pick(rng, DTYPES))
    codec = hdf5plugin.Blosc2(pick(rng, COMPRESSORS), pick(rng, [0, 1, 1, 5, 9]), pick(rng, [0, 1, 2]))
    options = {"chunks": random_chunks(rng, values.shape), "fletcher32": rng.random() < 0.2, **codec}
    used = assert_kernel_reads(write_h5(tmp_path / "a.h5", options, x=values), values)
    assert "Blosc2" not in used


@pytest.mark.parametrize("seed", seeds(200, quick=30))
def test_bitshuffle_from_hdf5plugin(tmp_path, engine, seed):
    rng = np.random.default_rng(seed)
    values = random_values(rng, pick(rng, DTYPES))
    compressor = pick(rng, ["none", "lz4", "zstd"])
    codec = hdf5plugin.Bitshuffle(pick(rng, [0, 0, 8, 264, 2**20]), compressor)
    # Without a checksum, an uncompressed edge chunk looks unfiltered, and is left to h5py.
    options = {"chunks": random_chunks(rng, values.shape), "fletcher32": compressor == "none", **codec}
    assert_kernel_reads(write_h5(tmp_path / "a.h5", options, x=values), values)


@pytest.mark.parametrize("seed", seeds(100, quick=15))
def test_blosc2_from_pytables(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = random_values(rng, pick(rng, ["u1", "i2", "f8", "S300", DTYPES[-1]]))
    by_bits = rng.random() < 0.4
    filters = tables.Filters(3, f"blosc2:{pick(rng, COMPRESSORS)}", shuffle=not by_bits, bitshuffle=by_bits)
    with tables.open_file(tmp_path / "a.h5", "w", filters=filters) as file:
        if values.dtype.names:
            values = values.ravel()
            file.create_table("/", "x", values, chunkshape=random_chunks(rng, values.shape))
        else:
            file.create_carray("/", "x", obj=values, chunkshape=random_chunks(rng, values.shape))
    if values.dtype.kind == "S":  # HDF5 converts the strings of PyTables, which end in a zero
        assert_same(HDF5Dataset(tmp_path / "a.h5", ["x"])[0]["x"], values[0, ...])
    else:
        assert "Blosc2" not in assert_kernel_reads(tmp_path / "a.h5", values)


VALUES = np.arange(60 * 70, dtype="f4").reshape(60, 70) % 13
UNUSUAL_FRAMES = {
    "two filters": {"cparams": {"filters": [blosc2.Filter.SHUFFLE, blosc2.Filter.BYTEDELTA], "filters_meta": [0, 4]}},
    "a plugin": {"blocks": (32, 32), "cparams": {"codec": blosc2.Codec.NDLZ, "codec_meta": 4, "typesize": 1}},
    "several chunks": {"chunks": (16, 70)},
}


def with_frame(path, values, **options):
    frame = blosc2.asarray(values, **{"chunks": values.shape, **options}).to_cframe()
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", values.shape, values.dtype, chunks=values.shape, **hdf5plugin.Blosc2())
        array.id.write_direct_chunk((0, 0), frame)
    return path


@pytest.mark.parametrize("blocks", [(60, 70), (7, 70), (16, 9), (1, 1)])
def test_any_blocks_of_a_frame_that_was_written_directly(tmp_path, monkeypatch, blocks):
    with_frame(tmp_path / "a.h5", VALUES, blocks=blocks)
    monkeypatch.setitem(sys.modules, "blosc2", None)
    assert_kernel_reads(tmp_path / "a.h5", VALUES)


@pytest.mark.parametrize("kind", UNUSUAL_FRAMES)
def test_an_unusual_frame_is_left_to_the_package(tmp_path, monkeypatch, through_python, kind):
    values = VALUES.astype("u1") if kind == "a plugin" else VALUES
    with_frame(tmp_path / "a.h5", values, **UNUSUAL_FRAMES[kind])
    assert "Blosc2" in assert_kernel_reads(tmp_path / "a.h5", values)
    monkeypatch.setitem(sys.modules, "blosc2", None)
    with pytest.raises(DataError, match=r"a\.h5: field 'x'.*pip install blosc2"):
        HDF5Dataset(tmp_path / "a.h5")[0]
