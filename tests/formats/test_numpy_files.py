"""NPZ archives and NPY files, as NumPy and other writers store them."""

import io
import os
import re
import struct
import zipfile

import numpy as np
import pytest
from numpy.lib import format as npy_format
from support import flip_bits, joined
from support.stored import assert_reads_as

from batchloom import DataError, Loader, NPZDataset
from batchloom.reading.direct import read_range
from batchloom.storage.store import Store

VALUES = np.random.default_rng(0).integers(99, size=(300, 40), dtype="i4")


def npy_bytes(values, version=None):
    stream = io.BytesIO()
    npy_format.write_array(stream, values, version)
    return stream.getvalue()


def npy_with_header(text, body=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(text) + 1) + text.encode() + b"\n" + body


class Unseekable(io.RawIOBase):
    def __init__(self, stream):
        self.write = stream.write


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("streamed", [False, True])
def test_members_by_any_method(tmp_path, method, order, streamed):
    with (
        open(tmp_path / "a.npz", "wb") as stream,
        zipfile.ZipFile(Unseekable(stream) if streamed else stream, "w", method) as archive,
    ):
        archive.writestr("notes.txt", "no array")
        with archive.open("a.npy", "w", force_zip64=True) as member:  # its data starts at an odd byte
            member.write(npy_bytes(VALUES.copy(order)))
    assert_reads_as(tmp_path / "a.npz", "a", VALUES)
    assert list(NPZDataset(tmp_path / "a.npz")[0]) == ["a"]


@pytest.mark.parametrize("order", "CF")
def test_member_too_large_to_inflate_in_one_call(tmp_path, order):
    np.savez_compressed(tmp_path / "a.npz", x=VALUES.copy(order))
    with Store(scratch=100) as files:
        assert (read_range(NPZDataset(tmp_path / "a.npz")._fields()[0], 7, 200, files) == VALUES[7:200]).all()


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_the_last_of_two_members_with_one_name_counts(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", npy_bytes(-VALUES))
        archive.writestr("x.npy", npy_bytes(VALUES))
    assert_reads_as(tmp_path / "a.npz", "x", np.load(tmp_path / "a.npz")["x"])


def test_member_past_4_gib(tmp_path):
    with open(tmp_path / "a.npz", "wb") as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("first.npy", npy_bytes(-VALUES))
        archive.start_dir = stream.seek(2**32 + 1)  # a hole, which takes no disk
        archive.writestr("x.npy", npy_bytes(VALUES))
        archive.writestr("y.npy", npy_bytes(VALUES), zipfile.ZIP_DEFLATED)
    assert_reads_as(tmp_path / "a.npz", "x", VALUES)
    assert_reads_as(tmp_path / "a.npz", "y", VALUES)
    (tmp_path / "a.npz").unlink()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_header_versions(tmp_path, version):
    table = np.array([(1, 2.5), (3, 4.5)], [("größe" if version < (3, 0) else "温度", "i2"), ("b", "f4")])
    (tmp_path / "a.npy").write_bytes(npy_bytes(table, version))
    assert_reads_as(tmp_path / "a.npy", "any name", table)


def test_header_from_python_2(tmp_path):
    header = "{'descr': '<i4', 'fortran_order': False, 'shape': (300L, 40L), }"
    (tmp_path / "a.npy").write_bytes(npy_with_header(header, VALUES.tobytes()))
    assert_reads_as(tmp_path / "a.npy", "x", VALUES)


@pytest.mark.parametrize("dtype", [object, [("a", "i4"), ("b", object)]], ids=["plain", "in_a_record"])
def test_object_arrays_are_refused_and_their_neighbours_usable(tmp_path, dtype):
    np.savez(tmp_path / "a.npz", x=VALUES, objects=np.zeros(300, dtype))
    with pytest.raises(DataError, match=r"a\.npz: field 'objects'.*pickle"):
        NPZDataset(tmp_path / "a.npz")
    assert_reads_as(tmp_path / "a.npz", "x", VALUES)


@pytest.mark.parametrize("scratch", [100, 2**20], ids=["streamed", "in_one_call"])
def test_crc_is_checked_after_inflating(tmp_path, scratch):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        archive.writestr("x.npy", npy_bytes(VALUES))
    flip_bits(tmp_path / "a.npz", 30_000, mask=1)
    with Store(scratch) as files, pytest.raises(DataError, match=r"a\.npz: field 'x'.*CRC"):
        read_range(NPZDataset(tmp_path / "a.npz")._fields()[0], 0, 1, files)


def test_crc_of_a_mapped_member_is_checked_on_request(tmp_path):
    np.savez(tmp_path / "a.npz", x=VALUES)
    with Store() as files:
        NPZDataset(tmp_path / "a.npz")._fields()[0].arrays[0].verify(files)
    flip_bits(tmp_path / "a.npz", 30_000, mask=1)
    with Store() as files, pytest.raises(DataError, match="CRC"):
        NPZDataset(tmp_path / "a.npz")._fields()[0].arrays[0].verify(files)


def test_member_larger_than_the_limit_is_refused_with_a_limit_that_does(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=VALUES)
    with pytest.raises(DataError, match=r"a\.npz: field 'x'.*memory_limit") as error:
        Loader(NPZDataset(tmp_path / "a.npz"), memory_limit=10_000)
    assert_reads_as(tmp_path / "a.npz", "x", VALUES, memory_limit=re.search(r"memory_limit=(\S+)", str(error.value))[1])


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("descr", "shape"),
    [
        pytest.param("'<f8'", (2**40, 2**40), id="too_many_values"),
        pytest.param("'<f8'", (10**12,), id="too_many_rows"),
        pytest.param("'<f8'", (-1,), id="negative_length"),
        pytest.param("'<f8'", (-2, -1), id="two_negative_lengths"),
        pytest.param("'<f8'", (1,) * 70, id="too_many_axes"),
        pytest.param("'<f8'", (2**70, 0), id="huge_but_empty"),
        pytest.param("'S0'", (2**40,), id="empty_strings"),
        pytest.param("'S2000000000'", (1,), id="huge_string"),
        pytest.param("('<f8', (99999, 9999))", (1,), id="huge_element"),
        pytest.param("__import__('os')", (1,), id="code"),
    ],
)
def test_header_that_claims_what_is_not_there(tmp_path, descr, shape, zipped):
    body = b"" if descr == "'S0'" else bytes(8)
    data = npy_with_header(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}", body)
    if zipped:
        path = tmp_path / "a.npz"
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("data.npy", data)
    else:
        path = tmp_path / "a.npy"
        path.write_bytes(data)

    with pytest.raises(DataError, match=r"a\.np.: field 'data'"):
        NPZDataset(path)


def test_several_arrays_saved_to_one_npy_file(tmp_path):
    (tmp_path / "a.npy").write_bytes(2 * npy_bytes(VALUES))
    with pytest.raises(DataError, match="several arrays"):
        NPZDataset(tmp_path / "a.npy")


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, lambda rows: rows.astype(">i4")])
def test_large_uncompressed_samples(tmp_path, stored, window):
    parts = np.split(np.arange(15 * 9000, dtype="i4").reshape(15, 90, 100), [4, 9])
    np.save(tmp_path / "0.npy", parts[0])
    np.savez(tmp_path / "1.npz", other=np.arange(3), x=stored(parts[1]))
    np.save(tmp_path / "2.npy", parts[2])
    expected = np.concatenate(parts)
    if window:
        expected = np.stack([part[at : at + window] for part in parts for at in range(len(part) - window + 1)])
    batches = list(Loader(NPZDataset(tmp_path, ["x"], window=window), batch_size=4, return_index=True))
    index = joined(batches, "index")
    assert sorted(index) == list(range(len(expected)))
    assert np.array_equal(joined(batches, "x"), expected[index])


def test_large_samples_of_a_file_that_shrinks(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.ones((8, 9000), "i4"))
    batches = iter(Loader(NPZDataset(path, ["x"]), batch_size=1, shuffle=False, num_threads=0, prefetch=1))
    next(batches)
    os.truncate(path, 40_000)
    with pytest.raises(DataError, match=r"a\.npy: field 'x'.*truncated"):
        list(batches)
