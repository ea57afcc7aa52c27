"""Compressed NPZ members and huge gzip chunks are read in parts: well mixed, within the limit, and about once."""

import itertools
import json
import pickle
import zipfile

import h5py
import numpy as np
import pytest
import scipy.sparse
import torch
from support import flip_bits, joined, write_h5
from support.cases import seeds, slow
from support.memory import allocating_less_than

from batchloom import DataError, HDF5Dataset, LanguageModelDataset, Loader, NPZDataModule, NPZDataset
from batchloom.cli.main import main
from batchloom.reading import engine
from batchloom.storage.store import Store

pytestmark = pytest.mark.filterwarnings("error:Each epoch decodes")
tolerates_poor_shuffle = pytest.mark.filterwarnings("ignore:The shuffle is poor")

MIB = 2**20
LIMIT = 16 * MIB
ROWS = 2**16
NUMBERS = np.arange(ROWS)
Y = NUMBERS * 10 // ROWS


def x_of(rows, width=384):
    """48 MiB in all, which are quick to compress."""
    return (np.asarray(rows)[..., None] + np.arange(width) // 96).astype("u2")


X_BYTES = x_of(0).nbytes * ROWS


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("streams") / "large.npz"
    np.savez_compressed(path, x=x_of(NUMBERS), y=Y)
    return path


def loader_of(dataset, **options):
    return Loader(dataset, **{"batch_size": 256, "memory_limit": LIMIT, "return_index": True} | options)


def epoch(loader, expected=x_of):
    """Checks the values of one pass. Gives its samples, and how many times it decoded the data."""
    before = loader.stats()["bytes_decoded"]
    indices = []
    for batch in loader:
        indices.append(batch["index"].numpy().copy())
        assert np.array_equal(batch["x"], expected(indices[-1]))
    return np.concatenate(indices), (loader.stats()["bytes_decoded"] - before) / X_BYTES


def classes_in_a_batch(samples):
    return np.median([len(set(Y[batch])) for batch in samples[: len(samples) // 256 * 256].reshape(-1, 256)])


def in_shards(folder):
    for number, rows in enumerate(np.array_split(NUMBERS, 10)):
        np.savez_compressed(folder / f"{number}.npz", x=x_of(rows))
    return NPZDataset(folder)


def in_gzip(folder, chunks=(ROWS, 384), **filters):
    return HDF5Dataset(write_h5(folder / "a.h5", {"compression": 1, "chunks": chunks} | filters, x=x_of(NUMBERS)))


@pytest.mark.filterwarnings("error:The shuffle is poor")
@pytest.mark.parametrize("threads", [0, 6])
def test_one_large_file_is_mixed_within_the_limit(large, threads):
    epoch(loader_of(NPZDataset(large), max_batches=1))  # which compiles
    loader = loader_of(NPZDataset(large), num_threads=threads)
    with allocating_less_than(1.4 * LIMIT):
        (first, first_cost), (second, second_cost) = epoch(loader), epoch(loader)
    assert first_cost < 2.2 and second_cost < 1.2
    assert np.array_equal(np.sort(first), NUMBERS) and np.array_equal(np.sort(second), NUMBERS)
    assert classes_in_a_batch(first) == 10
    assert (first != second).mean() > 0.99


@pytest.mark.parametrize(
    ("write", "limit"),
    [
        pytest.param(in_shards, LIMIT, id="shards"),
        pytest.param(in_gzip, LIMIT, id="one gzip chunk"),
        slow(lambda folder: in_gzip(folder, chunks=(22_000, 384)), LIMIT, id="three gzip chunks"),
        slow(lambda folder: in_gzip(folder, chunks=(ROWS, 192)), 2 * LIMIT, id="gzip chunks side by side"),
        pytest.param(lambda folder: in_gzip(folder, shuffle=True, fletcher32=True), 2 * LIMIT, id="shuffled"),
    ],
)
def test_other_streams_are_mixed_too(tmp_path, write, limit):
    loader = loader_of(write(tmp_path), memory_limit=limit)
    (samples, first_cost), (_, second_cost) = epoch(loader), epoch(loader)
    assert np.array_equal(np.sort(samples), NUMBERS) and classes_in_a_batch(samples) == 10
    assert first_cost < 2.2 and second_cost < 1.2


@tolerates_poor_shuffle
def test_fortran_order_is_streamed_where_the_limit_has_a_decoder_for_each_column(tmp_path):
    def narrow(rows):
        return (np.asarray(rows)[:, None] + np.arange(3)).astype("f8")

    np.savez_compressed(tmp_path / "narrow.npz", x=np.asfortranarray(narrow(np.arange(2**19))))
    samples, _ = epoch(loader_of(NPZDataset(tmp_path / "narrow.npz"), memory_limit="8MiB"), narrow)
    assert np.array_equal(np.sort(samples), np.arange(2**19))

    np.savez_compressed(tmp_path / "wide.npz", x=np.zeros((ROWS, 384), "u1", order="F"))
    with pytest.raises(DataError, match=r"wide\.npz: field 'x'.*Set memory_limit=32MiB.*cache_decoded"):
        loader_of(NPZDataset(tmp_path / "wide.npz"))


def test_evaluation_reads_in_file_order(large):
    loader = loader_of(NPZDataset(large), training=False)
    (samples, first_cost), (_, second_cost) = epoch(loader), epoch(loader)
    assert np.array_equal(samples, NUMBERS)
    assert first_cost < 2.2 and second_cost < 1.2


@pytest.mark.parametrize("ranks", [2, slow(5)])
def test_ranks_decode_only_their_share_once_they_have_scanned(large, ranks):
    loaders = [loader_of(NPZDataset(large), rank=rank, world_size=ranks) for rank in range(ranks)]
    assert all(epoch(loader)[1] < 1 + 1.3 / ranks for loader in loaders)
    samples, costs = zip(*map(epoch, loaders), strict=True)
    assert np.array_equal(np.unique(np.concatenate(samples)), NUMBERS)
    assert sum(costs) < 1.3


def first_batches(dataset, **options):
    return epoch(loader_of(dataset, max_batches=20, **options))[0].reshape(-1, 256)


@pytest.mark.parametrize(("rank", "ranks"), [(0, 5), (4, 5), (5, 11)])
def test_each_of_many_ranks_mixes_rows_from_all_over_a_stream(large, rank, ranks):
    for batch in first_batches(NPZDataset(large), rank=rank, world_size=ranks):
        assert len(set(batch * 16 // ROWS)) >= 8


@pytest.mark.parametrize("source", [{"weight": 24}, {"weight": 8.5}, {"share": 1}], ids=str)
def test_repeats_of_a_stream_are_not_read_side_by_side(large, source):
    options = {"epoch_samples": 12 * ROWS} if "share" in source else {}
    assert classes_in_a_batch(first_batches(NPZDataset({"path": large, **source}), **options).ravel()) == 10


def test_lanes_do_not_keep_in_step_through_runs_that_are_each_sorted(large):
    runs = 24  # as many as lanes
    batches = first_batches(NPZDataset(large), memory_limit="24MiB")
    assert np.median([len(set(batch * runs * 10 // ROWS % 10)) for batch in batches]) >= 6


def test_the_order_of_a_stream_never_changes(large):
    orders = [
        first_batches(NPZDataset(large), memory_limit="24MiB", lanes=lanes)[-1, :5].tolist() for lanes in ("auto", 40)
    ]
    assert orders == [[46190, 46958, 50019, 53176, 56500], [40295, 42246, 43824, 45473, 47114]]


def test_a_resumed_or_pickled_loader_goes_on_with_the_same_batches(large):
    loader = loader_of(NPZDataset(large))
    batches = iter(loader)
    list(itertools.islice(batches, 100))
    state = json.loads(json.dumps(loader.state_dict()))
    rest = joined(list(batches), "index")

    resumed = loader_of(pickle.loads(pickle.dumps(loader.dataset)), memory_limit=LIMIT + MIB)
    resumed.load_state_dict(state)
    assert np.array_equal(epoch(resumed)[0], rest)


RELEASED_STATE = {
    "batchloom_format": 2, "epoch": 0, "cycle": 0, "position": 25600, "finished": False, "seed": 0, "stream": None,
    "data": {"samples": 65536, "fingerprint": "92f6766484d84250"},
    "files": {"aeaafa1522c8aedc": "aeaafa1522c8aedc", "e0b2a78515d2b06d": "e0b2a78515d2b06d"},
    "shuffle": {"kind": "blocks", "memory_limit": LIMIT, "block_size": None, "lanes": 1},
    "order": {"samples": "9284a62887573a40", "blocks": "addd131e3f047552", "lanes": None, "overfit": False},
}  # fmt: skip
RELEASED_SAMPLES = [22178, 64568, 6551, 42078, 27437, 37771]


def test_state_from_when_a_member_was_one_block_ends_its_epoch_in_that_order(tmp_path):
    loader = loader_of(in_shards(tmp_path))
    loader.load_state_dict(RELEASED_STATE)
    samples, _ = epoch(loader)
    assert samples[:: len(samples) // 6].tolist() == RELEASED_SAMPLES
    assert classes_in_a_batch(samples) == 1
    assert classes_in_a_batch(epoch(loader)[0]) == 10


@pytest.mark.parametrize("ranks", [1, 5])
def test_block_size_and_lanes_give_the_order_from_when_a_member_was_one_block(tmp_path, ranks):
    dataset = in_shards(tmp_path)
    samples = np.empty(ROWS, int)
    for rank in range(ranks):
        loader = loader_of(dataset, block_size=6554, lanes=1, rank=rank, world_size=ranks, global_batch_size=256)
        samples[rank::ranks] = epoch(loader)[0]
    rest = samples[RELEASED_STATE["position"] :]
    assert rest[:: len(rest) // 6].tolist() == RELEASED_SAMPLES


def test_windows_that_overlap_blocks_are_decoded_about_once(large):
    def windows(samples):
        return x_of(6 * samples[:, None] + np.arange(12))

    loader = loader_of(NPZDataset(large, ["x"], window=12, stride=6), batch_size=32)
    epoch(loader, windows)
    assert epoch(loader, windows)[1] < 1.35


def test_a_held_out_fraction_and_a_condition(large):
    source = {"path": large, "where": "x > 5000"}
    fields = {"x": {"path": "x", "select": [0]}}
    data = NPZDataModule(train=source, fields=fields, val=0.1, memory_limit=LIMIT, batch_size=256)
    data.setup("fit")
    values = [joined(list(loader), "x").ravel() for loader in (data.train_dataloader(), data.val_dataloader())]
    assert np.array_equal(np.sort(np.concatenate(values)), NUMBERS[5001:])


def test_a_global_shuffle_is_right_and_says_what_it_costs(large):
    with pytest.warns(UserWarning, match='Each epoch decodes.*shuffle="blocks"'):
        loader = loader_of(NPZDataset(large), shuffle="global", max_batches=3)
    epoch(loader)


@tolerates_poor_shuffle
def test_a_sparse_matrix(tmp_path):
    rows, entries = 2**14, 256
    columns = (np.arange(rows)[:, None] % 7 + 2 * np.arange(entries)).ravel()
    values = np.arange(rows, dtype="f4").repeat(entries)
    matrix = scipy.sparse.csr_matrix((values, columns, np.arange(rows + 1) * entries))
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    loader = loader_of(NPZDataset(tmp_path / "a.npz", {"x": "matrix"}))
    (samples, _), (_, cost) = (epoch(loader, lambda rows: matrix[rows].toarray()) for _ in range(2))
    assert len(set(samples[:256] * 10 // rows)) >= 8
    assert cost * X_BYTES < 1.4 * (matrix.data.nbytes + matrix.indices.nbytes)


def test_shards_of_different_types(tmp_path):
    for number, (rows, dtype) in enumerate(zip(np.array_split(NUMBERS, 2), ["<u2", ">u2"], strict=True)):
        np.savez_compressed(tmp_path / f"{number}.npz", x=x_of(rows).astype(dtype))
    loader = loader_of(NPZDataset(tmp_path))
    (samples, _), (_, cost) = epoch(loader), epoch(loader)
    assert classes_in_a_batch(samples) == 10 and cost < 1.3


@pytest.mark.parametrize("side", [64, slow(256)])
def test_patches_of_many_volumes_in_one_member(tmp_path, side):
    count = X_BYTES // (2 * side * side)
    volumes = (np.arange(count)[:, None, None] + np.arange(side) // 32 + np.zeros((side, 1), int)).astype("u2")
    np.savez_compressed(tmp_path / "a.npz", x=volumes)
    patches = volumes.reshape(count, 2, side // 2, 2, side // 2).swapaxes(2, 3).reshape(-1, side // 2, side // 2)
    dataset = NPZDataset(tmp_path / "a.npz", patch=[side // 2] * 2, patch_stride=[side // 2] * 2, patch_jitter=False)
    for training in (True, False):
        loader = loader_of(dataset, batch_size=32, training=training)
        (samples, first_cost), (_, second_cost) = (epoch(loader, patches.__getitem__) for _ in range(2))
        assert np.array_equal(np.sort(samples), np.arange(len(patches)))
        assert len(set(samples[:32] * 10 // len(patches))) == (10 if training else 1)
        assert first_cost < 2.2 and second_cost < 1.2


def test_tokens(tmp_path):
    tokens = (np.arange(2**23) // 256).astype("i4")
    np.savez_compressed(tmp_path / "a.npz", tokens=tokens)
    loader = loader_of(LanguageModelDataset(tmp_path / "a.npz", seq_len=256, batch_format="hf"), batch_size=64)
    firsts = joined(list(loader), "input_ids")[:, 0]
    assert len(np.unique(firsts)) == len(firsts) == len(loader.dataset)
    assert len(set(firsts[:64] * 10 // 2**15)) == 10


@pytest.mark.slow
def test_a_url_is_fetched_about_once_an_epoch(served, server):
    x = np.random.default_rng(0).integers(0, 2**16, (ROWS // 2, 384), "u2")
    archive = zipfile.ZipFile(served / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=0)
    with archive, archive.open("x.npy", "w") as member:
        np.save(member, x)
    loader = loader_of(NPZDataset(f"{server.url}/a.npz"))
    epoch(loader, x.__getitem__)
    before = loader.stats()["bytes_read"]
    epoch(loader, x.__getitem__)
    assert loader.stats()["bytes_read"] - before < 1.35 * x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_of_a_dataloader(large, start_method):
    dataset = NPZDataset(large)
    epoch(loader_of(dataset, max_batches=2))
    rows = [60_000, 3, 30_000, 4]
    workers = torch.utils.data.DataLoader(dataset, sampler=rows, num_workers=2, multiprocessing_context=start_method)
    assert np.array_equal(joined(list(workers), "x"), x_of(rows))


def test_check_reads_a_stream_in_pieces(large):
    assert not main(["check", str(large)])


def crc_offset(path):
    data = path.read_bytes()
    return data.index(b"PK\1\2") + 16


@pytest.mark.parametrize(
    ("offset", "words"), [(crc_offset, "CRC does not match"), (lambda path: path.stat().st_size // 2, "damaged")]
)
def test_damage_is_found_before_any_row_of_the_member_is_used(large, tmp_path, offset, words):
    path = tmp_path / "damaged.npz"
    path.write_bytes(large.read_bytes())
    flip_bits(path, offset(path))
    loader = loader_of(NPZDataset(path), training=False)
    with pytest.raises(DataError, match=rf"damaged\.npz: field 'x'.*row 0 to row {ROWS - 1}.*") as error:
        next(iter(loader))
    assert words in str(error.value)
    assert loader.stats()["bytes_decoded"] < 1.1 * X_BYTES


def test_max_damaged_gives_up_at_once_where_every_substitute_is_damaged_too(large, tmp_path):
    class Counting(NPZDataset):
        requests = 0

        def request(self, samples, rng):
            Counting.requests += 1
            return super().request(samples, rng)

    path = tmp_path / "damaged.npz"
    path.write_bytes(large.read_bytes())
    flip_bits(path, crc_offset(path))
    with pytest.raises(DataError, match="CRC does not match"):
        next(iter(loader_of(Counting(path), max_damaged=1000, num_threads=0)))
    assert Counting.requests < 8 * 256


def filtered(path, values, chunks, filters):
    """The filters are applied in their order, which `create_dataset` does not offer."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk(chunks)
    for name in filters.split():
        {"gzip": properties.set_deflate, "shuffle": properties.set_shuffle, "sum": properties.set_fletcher32}[name]()
    with h5py.File(path, "w") as file:
        space = h5py.h5s.create_simple(values.shape)
        h5py.h5d.create(file.id, b"x", h5py.h5t.py_create(values.dtype), space, properties)
        file["x"][...] = values
    return path


def read_in_parts(path, name, boxes):
    """With no room for the kernel to decode a chunk."""
    with engine.open_container(str(path)) as container, Store(scratch=1) as store:
        store.seek_points.plan = store.seek_points.plan._replace(cursors=3, piece_bytes=5000)
        array = container.array(name)
        return [engine.read(array, box, store) for box in boxes]


FILTERS = ["gzip", "shuffle gzip", "shuffle gzip sum", "sum gzip", "sum shuffle gzip", "shuffle sum gzip", "C", "F"]
TABLE = np.dtype([("a", "u1"), ("b", ">i2", (3,)), ("c", "f8")])


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("seed", seeds(40, quick=5))
def test_any_box_equals_numpys(tmp_path, filters, seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype([TABLE, "u1", ">i2", "f4", "i8"][seed % 5])
    shape = tuple(rng.permutation([2500, 9, 3])[: rng.integers(1, 4)].tolist())
    values = rng.integers(0, 4, (*shape, dtype.itemsize), "u1").view(dtype).reshape(shape)
    if filters in "CF":
        path = tmp_path / "a.npz"
        np.savez_compressed(path, x=np.asarray(values, order=filters))
    else:
        path = filtered(tmp_path / "a.h5", values, (shape[0] // (1 + seed % 2) + seed % 2, *shape[1:]), filters)

    for name, expected in {"x.b": values["b"], "x.c": values["c"]}.items() if dtype.names else [("x", values)]:
        boxes = [
            tuple(slice(*sorted(rng.choice(length + 1, 2, replace=False).tolist())) for length in expected.shape)
            for _ in range(6)
        ]
        for box, found in zip(boxes, read_in_parts(path, name, boxes), strict=True):
            assert np.array_equal(found, expected[box])


@pytest.mark.parametrize(
    ("filters", "from_the_end", "words"),
    [("gzip sum", 1, "checksum does not match"), ("gzip", 1, "stream is broken"), ("shuffle gzip", 900, "damaged")],
)
def test_a_damaged_gzip_chunk_is_an_error_for_any_part(tmp_path, filters, from_the_end, words):
    path = filtered(tmp_path / "a.h5", x_of(NUMBERS[:1000]), (1000, 384), filters)
    with h5py.File(path) as file:
        chunk = file["x"].id.get_chunk_info(0)
    flip_bits(path, chunk.byte_offset + chunk.size - from_the_end)
    with pytest.raises(DataError, match=f"field 'x'.*{words}"):
        read_in_parts(path, "x", [(slice(0, 1), slice(0, 1))])
