"""Every way HDF5 stores an array, with the places where reading its bytes directly could go silently wrong."""

import ctypes
import os
import pickle
import resource
import zlib
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from support import flip_bits, write_h5
from support.processes import run_python
from support.stored import assert_reads_as

from batchloom import DataError, HDF5Dataset, Loader
from batchloom.formats.hdf5.library import make_room_for_names

pytestmark = pytest.mark.usefixtures("engine")

VALUES = np.arange(40 * 30, dtype="i4").reshape(40, 30) % 101


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def assert_like_h5py(path, field="x", method=None):
    with h5py.File(path) as file:
        expected = file[field][...]
    assert_reads_as(path, field, expected)
    if method:
        assert HDF5Dataset(path, [field])._fields()[0].arrays[0].method.startswith(method)
    return expected


def create(file, creation, values=VALUES, stored=None):
    stored = stored or h5t.py_create(values.dtype)
    dataset = h5py.Dataset(h5d.create(file.id, b"x", stored, h5s.create_simple(values.shape), creation))
    dataset[...] = values
    return dataset


def chunked(shape=(8, 30)):
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_chunk(shape)
    return creation


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({"compression": "gzip", "shuffle": True, "fletcher32": True}, "threads"),
        (hdf5plugin.Zstd(), "threads"),
        (hdf5plugin.LZ4(), "threads"),
        *[(hdf5plugin.Blosc(cname=name), "threads") for name in ("blosclz", "lz4", "lz4hc", "zlib", "zstd")],
        (hdf5plugin.Blosc(shuffle=hdf5plugin.Blosc.BITSHUFFLE), "threads"),
        (hdf5plugin.Blosc(cname="snappy"), "h5py"),
        (hdf5plugin.Blosc2(), "threads"),
        (hdf5plugin.Blosc2(filters=hdf5plugin.Blosc2.DELTA), "h5py"),
        (hdf5plugin.Bitshuffle(), "threads"),
        (hdf5plugin.BZip2(), "h5py"),
        ({"compression": "lzf"}, "threads"),
        ({"compression": "szip"}, "h5py"),
        ({"scaleoffset": 0, "compression": "gzip"}, "h5py"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_filters(path, options, method):
    write_h5(path, {"chunks": (7, 16), **options}, x=VALUES)
    assert (assert_like_h5py(path, method=method) == VALUES).all()


@pytest.mark.parametrize("options", [{}, {"chunks": (7, 30), "compression": "gzip"}], ids=["contiguous", "gzip"])
@pytest.mark.parametrize("added_later", [False, True])
def test_user_block(path, options, added_later):
    with h5py.File(path, "w", userblock_size=0 if added_later else 1024) as file:
        file.create_dataset("x", data=VALUES, **options)
    if added_later:
        path.write_bytes(b"header".ljust(512) + path.read_bytes())
    assert_reads_as(path, "x", VALUES)


@pytest.mark.parametrize("maxshape", [(40, None), (None, 30), (None, None), (90, 70)])
def test_chunk_indexes_of_the_latest_format(path, maxshape):
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("x", data=VALUES, chunks=(10, 8), maxshape=maxshape, compression="gzip")
    assert_reads_as(path, "x", VALUES)


def test_unwritten_contiguous_array_behind_a_user_block(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", (9, 3), "i4", fillvalue=7)
    assert_reads_as(path, "x", np.full((9, 3), 7, "i4"))


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=["plain", "gzip"])
@pytest.mark.parametrize(("fill_time", "gap"), [("ifset", 7), ("never", 0)])
@pytest.mark.parametrize("written", [16, 0])
@pytest.mark.skipif(h5py.version.version_tuple[:2] < (3, 12), reason="this h5py cannot write with `fill_time`")
def test_unwritten_chunks(path, options, fill_time, gap, written):
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", (40, 30), ">i4", chunks=(8, 30), fillvalue=7, fill_time=fill_time, **options)
        array[8 : 8 + written] = VALUES[:written]
    assert (assert_like_h5py(path)[30] == gap).all()


def test_compact_storage(path):
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_layout(h5d.COMPACT)
    with h5py.File(path, "w") as file:
        create(file, creation)
    assert_reads_as(path, "x", VALUES)


@pytest.fixture
def external(path):
    (path.parent / "1.raw").write_bytes(b"skip" + VALUES[:10].tobytes())
    (path.parent / "2.raw").write_bytes(VALUES[10:].tobytes())
    with h5py.File(path, "w") as file:
        file.create_dataset("x", VALUES.shape, "i4", external=[("1.raw", 4, 1200), ("2.raw", 0, h5py.h5f.UNLIMITED)])
    return path


def test_external_storage_is_found_beside_the_file(external):
    assert_reads_as(external, "x", VALUES)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        pytest.param(os.remove, "missing", id="deleted"),
        pytest.param(lambda p: os.truncate(p, 99), "truncated", id="truncated"),
    ],
)
def test_external_storage_without_its_bytes(external, harm, cause):
    opened = HDF5Dataset(external)
    harm(external.parent / "2.raw")
    with pytest.raises(DataError, match=rf"'x'.*2\.raw.*{cause}"):
        HDF5Dataset(external)
    with pytest.raises(DataError, match=r"'x'.*2\.raw"):
        opened[30]


def write_virtual(path, parts=2, options=None, whole=True):
    layout = h5py.VirtualLayout(VALUES.shape, "i4")
    rows = 40 // parts
    for n in range(parts):
        write_h5(path.parent / f"part{n}.h5", options, x=VALUES[rows * n : rows * (n + 1)])
        source = h5py.VirtualSource(f"part{n}.h5", "x", (rows, 30))
        layout[rows * n : rows * (n + 1)] = source if whole else source[:rows, :]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)


@pytest.mark.parametrize("whole", [True, False])
def test_virtual_storage(path, whole):
    write_virtual(path, options={"compression": "gzip", "chunks": (6, 30)}, whole=whole)
    assert_reads_as(path, "x", VALUES)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    "harm",
    [
        os.remove,
        lambda part: os.truncate(part, 900),
        lambda part: write_h5(part, renamed=VALUES[20:]),
        lambda part: write_h5(part, x=VALUES[25:]),
    ],
    ids=["deleted", "truncated", "array_renamed", "fewer_rows"],
)
def test_virtual_array_never_gives_fill_values_for_a_lost_source(path, harm, whole):
    write_virtual(path, whole=whole)
    opened = HDF5Dataset(path)
    harm(path.parent / "part1.h5")
    with pytest.raises(DataError, match=r"a\.h5.*'x'.*part1\.h5"):
        HDF5Dataset(path)
    with pytest.raises(DataError, match=r"part1\.h5"):
        opened[30]


def test_virtual_array_with_more_sources_than_can_be_open(path, monkeypatch):
    write_virtual(path, parts=40)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    with pytest.raises(DataError, match="ulimit -n 80"):
        HDF5Dataset(path)


def test_virtual_array_that_is_its_own_source(path):
    layout = h5py.VirtualLayout((4,), "i4")
    layout[:2] = h5py.VirtualSource(".", "x", (4,))[2:]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(DataError, match="loop"):
        HDF5Dataset(path)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"compression": "lzf"}], ids=["plain", "gzip", "lzf"])
@pytest.mark.parametrize("field", ["soft", "array", "group/x", "soft_to_group/x", "group/alias", "chain"])
def test_links(path, options, field):
    (path.parent / "sub").mkdir()
    with h5py.File(path.parent / "sub" / "target.h5", "w", userblock_size=512) as file:
        file.create_dataset("deep/inner/x", data=VALUES, **options)
        file["deep/inner/alias"] = h5py.SoftLink("/deep/inner/x")
        # Decoys at the paths that a confused reader would try.
        for decoy in ("array", "group/x", "group/alias", "soft_to_group/x", "chain", "soft", "x"):
            file[decoy] = -VALUES
    with h5py.File(path, "w") as file:
        file.create_dataset("own", data=VALUES, **options)
        file["deep/inner/x"] = -VALUES
        file["soft"] = h5py.SoftLink("/own")
        file["array"] = h5py.ExternalLink("sub/target.h5", "/deep/inner/x")
        file["group"] = h5py.ExternalLink("sub/target.h5", "/deep/inner")
        file["soft_to_group"] = h5py.SoftLink("/group")
        file["chain"] = h5py.SoftLink("/array")
    assert_reads_as(path, field, VALUES)


@pytest.mark.parametrize("link", [h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "/x")], ids=["soft", "external"])
@pytest.mark.parametrize("fields", [["link"], ["link/x"], None])
def test_dangling_link(path, link, fields):
    with h5py.File(path, "w") as file:
        file["link"] = link
        file["y"] = [1]
    with pytest.raises(DataError, match=r"links to .*gone.*missing"):
        HDF5Dataset(path, fields)


def test_loops_of_links_do_not_hang_the_listing(path):
    with h5py.File(path, "w") as file:
        file["z"] = [1]
        for name in "abcdef":
            file[f"group/{name}"] = h5py.SoftLink("/group")
    with pytest.raises(DataError, match=r"exist: 'z'\.$"):
        HDF5Dataset(path, ["absent"])


def test_each_chunks_filter_mask_is_obeyed(path):
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", VALUES.shape, "i4", chunks=(10, 30), shuffle=True, compression="gzip")
        for mask in range(4):
            data = VALUES[10 * mask : 10 * mask + 10].reshape(-1, 1).view("u1")
            data = (data if mask & 1 else data.T).tobytes()
            array.id.write_direct_chunk((10 * mask, 0), data if mask & 2 else zlib.compress(data), mask)
    assert (assert_like_h5py(path, method="threads") == VALUES).all()


@pytest.mark.parametrize("order", ["fsd", "fds", "dsf", "sfd", "ds", "dd", "ss"])
def test_filters_in_any_order(path, order):
    creation = chunked((8, 15))
    for step in order:
        {"f": creation.set_fletcher32, "s": creation.set_shuffle, "d": creation.set_deflate}[step]()
    with h5py.File(path, "w") as file:
        create(file, creation, VALUES.astype("f8"))
    assert_reads_as(path, "x", VALUES.astype("f8"))


def test_a_shuffle_of_chunks_that_compression_has_enlarged(path):
    values = np.random.default_rng(0).integers(2**63, size=(2, 100_000))
    creation = chunked((1, 100_000))
    creation.set_deflate(0)
    creation.set_shuffle()
    with h5py.File(path, "w") as file:
        create(file, creation, values)
    assert_reads_as(path, "x", values)


@pytest.mark.parametrize("step", ["set_shuffle", "set_deflate", "set_fletcher32"])
def test_edge_chunks_stored_without_their_filters(path, step):
    library = h5py.h5p.__file__  # a look-up goes on to the HDF5 that it links, whichever others are loaded
    creation = chunked((16, 30))
    getattr(creation, step)()
    assert ctypes.CDLL(library).H5Pset_chunk_opts(ctypes.c_int64(creation.id), 2) >= 0
    with h5py.File(path, "w", libver="latest") as file:
        create(file, creation)
    assert (assert_like_h5py(path, method="h5py") == VALUES).all()


@pytest.mark.parametrize("value", [0, 255])
@pytest.mark.parametrize("width", [1, 361, 4096])
def test_fletcher32_of_extreme_and_odd_chunks(path, value, width):
    values = np.full((9, width), value, "u1")
    write_h5(path, {"chunks": (3, width), "fletcher32": True}, x=values)
    assert_like_h5py(path, method="threads")


@pytest.mark.parametrize(
    ("options", "at"),
    [({"fletcher32": True}, 9), ({"compression": "gzip"}, 20), ({"compression": "gzip"}, -1)]
    + [({"compression": name, "fletcher32": True}, -1) for name in ("gzip", "lzf")],
)
def test_damaged_chunk(path, options, at):
    write_h5(path, {"chunks": (10, 30), **options}, x=VALUES)
    with h5py.File(path) as file:
        info = file["x"].id.get_chunk_info(2)
    flip_bits(path, info.byte_offset + at % info.size, mask=4)
    with pytest.raises(DataError, match=r"a\.h5: field 'x'.*damaged"):
        list(Loader(HDF5Dataset(path)))


def test_chunk_that_decodes_short(path):
    write_h5(path, {"chunks": (10, 30), "compression": "gzip"}, x=VALUES)
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((10, 0), zlib.compress(VALUES[:9].tobytes()))
    with pytest.raises(DataError, match="damaged"):
        HDF5Dataset(path)[10]


def test_shuffle_of_an_absurd_width(path):
    write_h5(path, {"chunks": (10, 30), "shuffle": True}, x=VALUES)
    data = path.read_bytes()
    assert data.count(b"shuffle\0\4\0\0\0") == 1
    path.write_bytes(data.replace(b"shuffle\0\4\0\0\0", b"shuffle\0\4\0\0\x7f"))
    assert_like_h5py(path, method="h5py")


def test_names_of_a_huge_group_are_not_read_again_for_each_member(path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    with h5py.File(path, "w") as file:
        make_room_for_names(file, 2**26)
        for n in range(40):  # as many bytes as the names of a million traces
            file.create_dataset(f"data/{n}" + "a" * 10**6, data=[n], scaleoffset=0)
    before = bytes_read()
    with HDF5Dataset(path, {"x": "data/*"}) as dataset:
        assert [sample["x"] for sample in dataset] == list(range(40))
    assert bytes_read() - before < 5 * path.stat().st_size


def twelve_bits():
    stored = h5t.STD_I16LE.copy()
    stored.set_precision(12)
    stored.set_offset(4)
    return stored


def bfloat16():
    stored = h5t.IEEE_F32LE.copy()
    stored.set_fields(15, 7, 8, 0, 7)
    stored.set_precision(16)
    stored.set_size(2)
    return stored


@pytest.mark.parametrize("creation", [lambda: None, chunked], ids=["contiguous", "chunked"])
@pytest.mark.parametrize("stored", [twelve_bits, bfloat16])
def test_types_that_hdf5_converts(path, stored, creation):
    with h5py.File(path, "w") as file:
        create(file, creation(), stored=stored())
    assert (assert_like_h5py(path, method="h5py") == VALUES).all()


@pytest.mark.parametrize(("padding", "raw"), [(h5t.STR_SPACEPAD, b"ab    "), (h5t.STR_NULLTERM, b"ab\0xyz")])
def test_string_padding_is_stripped(path, padding, raw):
    stored = h5t.C_S1.copy()
    stored.set_size(6)
    stored.set_strpad(padding)
    with h5py.File(path, "w") as file:
        h5d.create(file.id, b"x", stored, h5s.create_simple((2,))).write(h5s.ALL, h5s.ALL, np.array([raw] * 2), stored)
    assert HDF5Dataset(path)[1] == {"x": "ab"}


def test_unknown_filter_says_what_to_install(path):
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", (4,), "u1", chunks=(4,), compression=399, allow_unknown_filter=True)
        array.id.write_direct_chunk((0,), b"1234")
    with pytest.raises(DataError, match=r"'x'.*id 399.*pip install hdf5plugin"):
        HDF5Dataset(path)


def test_plugins_load_in_a_fresh_process_and_only_where_needed(tmp_path):
    write_virtual(tmp_path / "virtual.h5", options=hdf5plugin.BZip2())
    (tmp_path / "pickled").write_bytes(pickle.dumps(HDF5Dataset(tmp_path / "virtual.h5")))
    write_h5(tmp_path / "zstd.h5", hdf5plugin.Zstd(), x=VALUES)
    script = """
import pickle, sys
from batchloom import DataError, HDF5Dataset
sys.modules["hdf5plugin"] = None
print(HDF5Dataset("zstd.h5")[1]["x"][0])
try:
    HDF5Dataset("part0.h5")
except DataError as error:
    print("bzip2" in str(error), "pip install hdf5plugin" in str(error))
del sys.modules["hdf5plugin"]
print(pickle.load(open("pickled", "rb"))[2]["x"][0])
"""
    done = run_python("-c", script, cwd=tmp_path)
    assert done.stdout.split() == ["30", "True", "True", "60"], done.stderr


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=["contiguous", "gzip"])
def test_offsets_past_4_gib(path, options):
    early = h5p.create(h5p.DATASET_CREATE)
    early.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    early.set_fill_time(h5d.FILL_TIME_NEVER)  # so the file is sparse
    with h5py.File(path, "w") as file:
        h5d.create(file.id, b"gap", h5t.STD_U8LE, h5s.create_simple((2**32 + 5,)), early)
        file.create_dataset("x", data=VALUES, **options)
    assert path.stat().st_size > 2**32
    assert_reads_as(path, "x", VALUES)
    path.unlink()


def test_a_virtual_array_that_may_grow_needs_its_whole_source(tmp_path):
    layout = h5py.VirtualLayout((8,), "i8", maxshape=(None,))
    layout[:] = h5py.VirtualSource("part.h5", "x", (8,))[:8]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    write_h5(tmp_path / "part.h5", x=np.arange(8))
    with HDF5Dataset(tmp_path / "a.h5") as dataset:
        assert dataset[7]["x"] == 7
    write_h5(tmp_path / "part.h5", x=np.arange(4))
    with pytest.raises(DataError, match=r"part\.h5.*shape \(4,\)"):
        HDF5Dataset(tmp_path / "a.h5")
