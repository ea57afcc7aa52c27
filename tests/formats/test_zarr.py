"""Zarr stores, against what zarr-python and tensorstore wrote and read."""

import json
import os
import pickle
import shutil
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
from support import PUBLIC_DATA, flip_bits, joined, needs_public_data, overwrite
from support.cases import slow, sweep
from support.storage import assert_same_batches
from support.stored import assert_reads_as
from zarr import codecs

from batchloom import ArrayDataset, DataError, Loader
from batchloom.reading.engine import open_container
from batchloom.storage.locations import located

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore::FutureWarning")

VALUES = np.random.default_rng(0).integers(1, 999, (23, 5, 6)).astype("i2")
CHUNKS = (4, 3, 4)
SHARDS = (12, 6, 4)


def written(path, values=VALUES, zarr_format=3, **options):
    """A group with the array `x`."""
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    options = {"chunks": CHUNKS[: values.ndim], "dtype": values.dtype} | options
    group.create_array("x", shape=values.shape, **options)[...] = values
    return path


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_all(source, **options):
    return joined(Loader(ArrayDataset(source, ["x"], **options), shuffle=False), "x")


def zipped(folder, method, prefix=""):
    path = folder.with_suffix(".zip")
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in folder.rglob("*"):
            archive.write(file, prefix + file.relative_to(folder).as_posix())
    return path


def public_arrays():
    cases = []
    for store in sorted((PUBLIC_DATA / "zarr").glob("v?/*.zarr*")):
        folder = store.with_name("data.zarr")
        for number, file in enumerate(sorted([*folder.rglob(".zarray"), *folder.rglob("zarr.json")])):
            name = file.parent.relative_to(folder).as_posix()
            if "shape" in json.loads(file.read_text()) and "json2" not in name:
                case = slow if store != folder or number % 4 else pytest.param
                cases.append(case(store, name, id=f"{store.parent.name}/{store.name}/{name}"))
    return cases


@needs_public_data
@pytest.mark.parametrize(("store", "name"), public_arrays())
def test_a_public_array_equals_what_zarr_reads(store, name):
    if store.suffix == ".zip":
        with zipfile.ZipFile(store) as archive:
            if not any(f"/{name}/" in f"/{member}" for member in archive.namelist()):
                pytest.skip("the zip is older than this array")
    expected = zarr.open_array(store.with_name("data.zarr") / name, mode="r")[...]
    assert_reads_as(store, name, expected.astype(object) if expected.dtype.kind == "T" else expected)


def sharded(inner=(), **options):
    inner = [*inner, codecs.BytesCodec(), codecs.ZstdCodec()]
    serializer = codecs.ShardingCodec(chunk_shape=options.pop("chunk_shape", CHUNKS), codecs=inner, **options)
    return {"chunks": SHARDS, "serializer": serializer, "compressors": None}


LAYOUTS = {
    "zstd": {},
    "gzip_and_crc32c": {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
    "crc32c_inside_blosc": {"compressors": [codecs.Crc32cCodec(), codecs.BloscCodec(shuffle="bitshuffle")]},
    "two_compressors": {"compressors": [codecs.GzipCodec(), codecs.ZstdCodec(), codecs.Crc32cCodec()]},
    "plain": {"compressors": None},
    "big_endian": {"serializer": codecs.BytesCodec(endian="big")},
    "transposed": {"filters": [codecs.TransposeCodec(order=(1, 2, 0))]},
    "dotted_keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "v2_keys": {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "shards": {"shards": SHARDS},
    "plain_shards": {"shards": SHARDS, "compressors": None},
    "index_first": sharded(index_location="start"),
    "index_unchecked": sharded(index_codecs=[codecs.BytesCodec()]),
    "transposed_in_shards": sharded([codecs.TransposeCodec(order=(2, 0, 1))]),
    "v2_lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "v2_fortran": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Blosc()},
    "v2_shuffle": {"zarr_format": 2, "filters": [numcodecs.Shuffle(2)], "compressors": numcodecs.Zlib()},
    "v2_other_shuffle": {"zarr_format": 2, "filters": [numcodecs.Shuffle(4)], "compressors": numcodecs.GZip()},
    "v2_delta_fortran": {"zarr_format": 2, "order": "F", "filters": [numcodecs.Delta("i2")]},
    "v2_lzma": {"zarr_format": 2, "compressors": numcodecs.LZMA()},
}
QUICK = ["gzip_and_crc32c", "plain_shards", "index_first", "transposed_in_shards", "v2_lz4", "v2_delta_fortran"]


@pytest.mark.parametrize("layout", sweep(LAYOUTS, QUICK))
def test_a_layout_with_absent_chunks(tmp_path, layout, engine):
    values = VALUES.copy()
    values[4:8] = values[12:, :, 4:] = 7
    store = written(tmp_path / "store", values, fill_value=7, **LAYOUTS[layout])
    assert_reads_as(store, "x", values)
    with open_container(str(store)) as container:
        count = container.array("x").count_chunks(container.store)
    assert (count.total, count.looked_at, count.absent) == (24, 24, 10)


@pytest.mark.parametrize("layout", sweep(["zstd", "plain", "shards", "plain_shards", "v2_lzma"], ["shards"]))
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip(tmp_path, layout, method):
    assert_reads_as(zipped(written(tmp_path / "store", **LAYOUTS[layout]), method, "a/b.zarr/"), "x", VALUES)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_with_backslashes(tmp_path):
    folder = written(tmp_path / "store") / "x"
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        for file in filter(os.path.isfile, folder.rglob("*")):
            archive.write(file, "\\".join(file.relative_to(folder).parts))
    np.testing.assert_array_equal(read_all(tmp_path / "x.zip"), VALUES)


def test_the_last_of_a_repeated_member_counts(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "store.zip", mode="w") as store:
        array = zarr.create_array(store, name="x", data=VALUES, chunks=CHUNKS)
        array[:4, :3, :4] = 5
    expected = VALUES.copy()
    expected[:4, :3, :4] = 5
    np.testing.assert_array_equal(read_all(tmp_path / "store.zip"), expected)


@pytest.mark.parametrize("compressors", [None, slow(numcodecs.Zlib(1))])
def test_large_chunks_are_read_in_parts(tmp_path, compressors):
    values = np.arange(5 * 2**20, dtype="i4").reshape(-1, 1024)
    store = written(tmp_path / "store", values, 2, chunks=(3000, 1024), compressors=compressors)
    assert_reads_as(store, "x", values, memory_limit="20MiB")


@pytest.mark.parametrize("compressors", [None, "auto"])
def test_chunks_that_the_kernel_reads_from_their_files(tmp_path, compressors, engine):
    values = np.arange(2**18, dtype="i4").reshape(-1, 64) * (np.arange(2**12) >= 2**10)[:, None].astype("i4")
    assert_reads_as(written(tmp_path, values, chunks=(2**10, 64), compressors=compressors), "x", values)
    os.truncate(tmp_path / "x/c/2/0", 100)
    with pytest.raises(DataError, match="chunk 'x/c/2/0'"):
        read_all(tmp_path)


TYPES = {
    "float16": (np.float16, np.inf),
    "float32": (np.float32, np.nan),
    "complex": (np.complex64, complex(1, -np.inf)),
    "uint64": (np.uint64, 2**64 - 1),
    "bool": (bool, True),
    "utf32": ("U3", "é"),
    "bytes": ("S3", b"ab"),
    "string": (str, "né"),
    "time": ("M8[s]", np.datetime64("NaT", "s")),
    "table": ([("a", "i2"), ("b", "f8")], (3, 0.5)),
}


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("name", sweep(TYPES, ["float32", "string"]))
def test_a_type_and_its_fill_value(tmp_path, zarr_format, name):
    dtype, fill = TYPES[name]
    fill = np.array(fill, dtype)[()] if name == "table" else fill
    array = zarr.create_array(tmp_path, shape=(7,), chunks=(3,), dtype=dtype, fill_value=fill, zarr_format=zarr_format)
    array[:3] = np.arange(3).astype(dtype)
    expected = array[...].astype({"string": object, "time": np.int64}.get(name, dtype))
    assert_reads_as(tmp_path, "any name", expected)


def test_json_is_read_if_it_is_text(tmp_path):
    """As zarr 2 wrote it, with a null for each element past the edge."""
    metadata = {"zarr_format": 2, "shape": [3], "chunks": [2], "dtype": "|O", "order": "C", "fill_value": 0}
    (tmp_path / ".zarray").write_text(json.dumps(metadata | {"filters": [{"id": "json2"}], "compressor": None}))
    for key, values in {"0": ["a", "é"], "1": ["c", None]}.items():
        (tmp_path / key).write_bytes(numcodecs.JSON().encode(np.array(values, object)))
    assert_reads_as(tmp_path, "x", np.array(["a", "é", "c"], object))
    edit(tmp_path / ".zarray", shape=[4])
    with pytest.raises(DataError, match="no text"):
        ArrayDataset(tmp_path)[3]


def test_a_fill_value_given_as_bits(tmp_path):
    zarr.create_array(tmp_path / "x", shape=(2,), dtype="f4")
    edit(tmp_path / "x/zarr.json", fill_value="0x3fc00000")
    assert read_all(tmp_path / "x").tolist() == [1.5, 1.5]


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["zarr", "zarr3", "transposed shards"])
def test_tensorstore_as_the_writer(tmp_path, driver):
    tensorstore = pytest.importorskip("tensorstore")
    spec = {"driver": "zarr" if driver == "zarr" else "zarr3", "kvstore": f"file://{tmp_path}"}
    options = {"chunk_layout": tensorstore.ChunkLayout(chunk_shape=CHUNKS)}
    if driver == "transposed shards":
        transpose = {"name": "transpose", "configuration": {"order": [1, 2, 0]}}
        shards = {
            "name": "sharding_indexed",
            "configuration": {"chunk_shape": [3, 2, 4], "codecs": [transpose, "zstd"]},
        }
        grid = {"name": "regular", "configuration": {"chunk_shape": SHARDS}}
        spec["metadata"], options = {"chunk_grid": grid, "codecs": [transpose, shards]}, {}
    array = tensorstore.open(spec, create=True, dtype=VALUES.dtype, shape=VALUES.shape, **options).result()
    array.write(VALUES).result()
    assert_reads_as(tmp_path, "x", VALUES)


def test_stores_and_files_make_one_source_that_pickles(tmp_path):
    written(tmp_path / "part_1.zarr", shards=SHARDS)
    written(tmp_path / "part_2.zarr", -VALUES, 2)
    np.savez(tmp_path / "more.npz", x=2 * VALUES)
    dataset = ArrayDataset([tmp_path / "part_*.zarr", tmp_path / "more.npz"], {"x": {"path": "x", "select": [4, 1]}})
    found = joined(Loader(pickle.loads(pickle.dumps(dataset)), shuffle=False), "x")
    np.testing.assert_array_equal(found, np.concatenate([VALUES, -VALUES, 2 * VALUES])[:, [4, 1]])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_arrays_in_a_store_without_a_group_are_its_fields(tmp_path, zarr_format):
    for name, values in {"x": VALUES, "y": -VALUES}.items():
        zarr.create_array(tmp_path / "store.zarr" / name, data=values, zarr_format=zarr_format)
    dataset = ArrayDataset(tmp_path / "store.zarr")
    assert len(dataset) == 23 and list(dataset[0]) == ["x", "y"]
    (tmp_path / "bare.zarr/x").mkdir(parents=True)
    with pytest.raises(DataError, match="with its hidden files"):
        ArrayDataset(tmp_path / "bare.zarr")


def test_opening_takes_no_step_for_each_chunk(tmp_path):
    array = zarr.create_array(tmp_path, shape=(10**6, 10**6, 4), chunks=(1, 1, 4), dtype="u1", fill_value=3)
    array[-1, -1] = 9
    with open_container(str(tmp_path)) as container:
        box = (slice(10**6 - 1, 10**6), slice(10**6 - 2, 10**6), slice(0, 1))
        assert container.read(container.array("x"), box, container.store).ravel().tolist() == [3, 9]
        assert container.array("x").count_chunks(container.store, most=50)[:3] == (10**12, 50, 50)


@pytest.mark.parametrize("memory_limit", ["48MiB", "1GiB"])
def test_the_first_batch_of_many_chunks_reads_few(server, served, memory_limit):
    zarr.create_array(served / "x", shape=(2**20, 64), chunks=(16, 64), dtype="u1", fill_value=3)
    with Loader(ArrayDataset(f"{server.url}/x"), batch_size=8, memory_limit=memory_limit, num_threads=0) as loader:
        assert next(iter(loader))["data"].unique().tolist() == [3]
    assert server.requests < 100


# Bad input


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"codecs": ["bytes", "jpeg"]}, "codec 'jpeg'"),
        ({"codecs": ["bytes", {"name": "numcodecs.pickle"}]}, "'pickle', which can run code"),
        ({"shiny": {"a": 1}}, "extension 'shiny'"),
        ({"storage_transformers": [{"name": "moved"}]}, "transformer 'moved'"),
        ({"chunk_grid": {"name": "rectilinear"}}, "grid 'rectilinear'"),
        ({"chunk_key_encoding": {"name": "hashed"}}, "encoding 'hashed'"),
        ({"data_type": "int4"}, "type 'int4'"),
        ({"codecs": ["sharding_indexed", "gzip"]}, "encoded as a whole"),
        ({"codecs": ["numcodecs.bitround", "transpose", "bytes"]}, "transpose first"),
        ({"shape": [23, 5]}, "metadata is damaged"),
        ({"shape": [2**62, 5, 6]}, "claims the shape"),
        ({"fill_value": "many"}, "metadata is damaged"),
        ({"zarr_format": 4}, "not of Zarr 2 or 3"),
    ],
)
def test_metadata_that_cannot_be_read_is_refused(tmp_path, changes, words):
    store = written(tmp_path / "store")
    edit(store / "x/zarr.json", **changes)
    with pytest.raises(DataError, match=f"store: field 'x': .*{words}"):
        ArrayDataset(store)


def test_an_extension_that_need_not_be_understood_is_passed_over(tmp_path):
    edit(written(tmp_path) / "x/zarr.json", shiny={"must_understand": False})
    np.testing.assert_array_equal(read_all(tmp_path), VALUES)


@pytest.mark.parametrize(("used", "said"), [("/", None), (".", "/")])
def test_keys_with_another_separator_are_not_absent_chunks(tmp_path, used, said):
    written(tmp_path, zarr_format=2, chunk_key_encoding={"name": "v2", "separator": used})
    edit(tmp_path / "x/.zarray", dimension_separator=said)
    with pytest.raises(DataError, match=f"field 'x': .*Set .dimension_separator.: .{used}"):
        read_all(tmp_path)


def test_a_pickle_in_version_2_is_refused(tmp_path):
    edit(written(tmp_path, zarr_format=2) / "x/.zarray", dtype="|O", filters=[{"id": "pickle"}])
    with pytest.raises(DataError, match="field 'x': its codec is 'pickle'"):
        ArrayDataset(tmp_path)


@pytest.mark.parametrize("layout", sweep(["zstd", "plain", "v2_keys", "two_compressors"], ["zstd", "plain"]))
@pytest.mark.parametrize("damage", ["empty", "cut", "smaller"])
def test_a_damaged_chunk_is_named(tmp_path, layout, damage):
    key = "x/1/0/1" if layout == "v2_keys" else "x/c/1/0/1"
    chunk = written(tmp_path / "store", **LAYOUTS[layout]) / key
    smaller = written(tmp_path / "other", chunks=(4, 3, 2), **LAYOUTS[layout]) / key
    chunk.write_bytes({"empty": b"", "cut": chunk.read_bytes()[:-3], "smaller": smaller.read_bytes()}[damage])
    with pytest.raises(DataError, match=f"store: field 'x': the data from row 4 to row 7 is damaged .chunk '{key}'"):
        read_all(tmp_path / "store")


@pytest.mark.parametrize(
    ("layout", "damage", "words"),
    [
        ("shards", lambda path: flip_bits(path, path.stat().st_size - 9), "index is broken: its checksum"),
        ("shards", lambda path: os.truncate(path, 20), "index is broken: the shard has only 20"),
        ("shards", lambda path: os.truncate(path, 0), "it is empty"),
        ("shards", lambda path: flip_bits(path, 0), "stream is broken"),
        ("index_unchecked", lambda path: flip_bits(path, path.stat().st_size - 5), "index is broken"),
        ("index_unchecked", lambda path: overwrite(path, path.stat().st_size - 16, bytes(16)), "index is broken"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, layout, damage, words):
    damage(written(tmp_path / "store", **LAYOUTS[layout]) / "x/c/1/0/0")
    with pytest.raises(DataError, match=f"store: field 'x': .*of the shard 'x/c/1/0/0': .*{words}"):
        read_all(tmp_path / "store")


def test_a_zip_member_is_checked_against_its_crc(tmp_path):
    path = zipped(written(tmp_path / "store", compressors=None), zipfile.ZIP_STORED)
    flip_bits(path, path.read_bytes().index(VALUES[:4, :3, :4].tobytes()))
    with pytest.raises(DataError, match="chunk 'x/c/0/0/0': its CRC"):
        read_all(path)


# Changes


@pytest.mark.parametrize("layout", ["zstd", "shards"])
@pytest.mark.parametrize("rows", [slice(0, 4), slice(12, 23)], ids=["rewritten", "appeared"])
def test_a_change_is_noticed_though_the_rows_are_in_memory(tmp_path, layout, rows):
    values = VALUES * (np.arange(23) < 12)[:, None, None]
    loader = Loader(ArrayDataset(written(tmp_path, values, **LAYOUTS[layout])))
    list(loader)
    zarr.open_array(tmp_path / "x")[rows] = 1
    with pytest.raises(DataError, match="alone during a run"):
        list(loader)


@pytest.mark.parametrize("row", [4000, 4001])
def test_passes_take_turns_to_check_many_chunks(tmp_path, row):
    array = zarr.create_array(tmp_path, shape=(5000,), chunks=(1,), dtype="u1")
    loader = Loader(ArrayDataset(tmp_path), batch_size=5000)
    list(loader)
    array[row] = 1
    with pytest.raises(DataError, match="alone during a run"):
        [list(loader) for _ in range(2)]


def test_a_change_is_noticed_though_the_rows_are_in_a_decoded_copy(tmp_path):
    loader = Loader(ArrayDataset(written(tmp_path / "store"), cache_dir=tmp_path / "cache", cache_decoded=True))
    list(loader)
    zarr.open_array(tmp_path / "store/x")[0] = 1
    with pytest.raises(DataError, match="alone during a run"):
        list(Loader(loader.dataset))


def test_a_broken_link_to_a_folder_of_chunks_is_not_the_fill_value(tmp_path):
    shutil.rmtree(written(tmp_path) / "x/c/1")
    (tmp_path / "x/c/1").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match="x/c/1/0/0: cannot be opened"):
        read_all(tmp_path)


def test_an_array_that_has_gone_is_not_its_fill_value(tmp_path):
    dataset = ArrayDataset(written(tmp_path))
    shutil.rmtree(tmp_path / "x")
    with pytest.raises(DataError, match="deleted"):
        dataset[22]


@pytest.mark.parametrize("layout", sweep(["zstd", "shards"], ["zstd"]))
@pytest.mark.parametrize(("is_remote", "cache_decoded"), [(False, True), slow(True, True), (True, False)])
def test_no_cache_on_disk_serves_a_changed_chunk(tmp_path, server, served, layout, is_remote, cache_decoded):
    store = written(served / "store", **LAYOUTS[layout])
    source = f"{server.url}/store" if is_remote else store
    options = {"cache_dir": tmp_path / "cache", "cache_decoded": cache_decoded}
    np.testing.assert_array_equal(read_all(source, **options), VALUES)
    array = zarr.open_array(store / "x")
    array[:4] = VALUES[3::-1]
    array[8:12] = 0
    np.testing.assert_array_equal(read_all(source, **options), array[...])


# URLs


@pytest.mark.parametrize("layout", sweep(["shards", "index_first", "v2_lz4", "v2_lzma"], ["shards", "v2_lz4"]))
def test_a_server_that_lists_nothing_gives_the_batches_of_the_folder(server, served, layout):
    store = written(served / "store.zarr", VALUES * (np.arange(23) < 12)[:, None, None], **LAYOUTS[layout])
    zarr.consolidate_metadata(store)
    zarr.open_array(store / "x").append(VALUES[:3])  # which the consolidated metadata does not know
    server.lists = False
    loaders = [Loader(ArrayDataset(source), batch_size=5, seed=1) for source in (store, f"{server.url}/store.zarr")]
    assert len(loaders[1].dataset) == 26
    assert_same_batches(*loaders)


def test_a_server_without_ranges_serves_whole_chunks(server, served):
    zarr.consolidate_metadata(written(served / "store"))
    server.serves_ranges = False
    np.testing.assert_array_equal(read_all(f"{server.url}/store"), VALUES)
    with open_container(located(f"{server.url}/store")) as container:
        assert container.array("x").count_chunks(container.store).absent == 0


@pytest.mark.parametrize("status", [403, 500])
def test_only_not_found_is_an_absent_chunk(server, served, status):
    written(served / "store")
    dataset = ArrayDataset(f"{server.url}/store", ["x"])
    server.fault = lambda number: status
    with pytest.raises(DataError, match=str(status)):
        dataset[22]


@pytest.mark.slow
def test_a_bucket_and_a_remote_zip(tmp_path, bucket):
    zipped(written(tmp_path / "store.zarr", shards=SHARDS), zipfile.ZIP_STORED)
    url = bucket.upload(tmp_path, "zarr")
    for name in ("store.zarr", "store.zip"):
        dataset = ArrayDataset(f"{url}/{name}", storage_options=bucket.options)
        np.testing.assert_array_equal(joined(Loader(dataset, shuffle=False), "x"), VALUES)
