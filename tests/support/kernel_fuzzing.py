"""Gives the kernel random work, sound and damaged, in guarded memory. h5py and NumPy know the answers.

`make fuzz` runs it with Numba's bounds checks on, as `python -m support.kernel_fuzzing ROUNDS [FIRST_SEED]`.
"""

import contextlib
import faulthandler
import math
import sys
import tempfile
import zlib
from collections import Counter
from unittest import mock

import h5py
import hdf5plugin
import numcodecs
import numpy as np

from batchloom.formats.chunks import strides_of
from batchloom.formats.hdf5.filters import filters_of, plan_parameter
from batchloom.kernel import workspace
from batchloom.kernel.gather import gather, locate
from batchloom.kernel.load import load
from batchloom.kernel.order import shuffled_places
from batchloom.kernel.tables import DecodeStep, LoadError, PlanColumn, SpanColumn, codec_of
from batchloom.storage.files import File
from batchloom.storage.handle import Handle
from support.file_fuzzing import damaged, pick
from support.guards import Guards
from support.libraries import without_c_functions

FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "lzf"},
    {"compression": "lzf"},
    dict(hdf5plugin.Zstd()),
    dict(hdf5plugin.LZ4(nbytes=500)),
    dict(hdf5plugin.Blosc()),
    "deflate",
    "zarr",
    "zarr",
    *[dict(hdf5plugin.Bitshuffle(block, name)) for block in (0, 64) for name in ("none", "lz4", "zstd")],
    *[dict(hdf5plugin.Blosc2(name, filters=1)) for name in ("blosclz", "lz4", "zlib", "zstd")],
    *[dict(hdf5plugin.Blosc2("blosclz", level, filters)) for level, filters in [(0, 1), (9, 0), (1, 2)]],
]
ZARR_CODECS = [
    (DecodeStep.GZIP, numcodecs.GZip()),
    (DecodeStep.SIZED_LZ4, numcodecs.LZ4()),
    (DecodeStep.CRC32C, numcodecs.get_codec({"id": "crc32c"})),
]
CHECKED = {
    DecodeStep.ZLIB,
    DecodeStep.DEFLATE,
    DecodeStep.GZIP,
    DecodeStep.CRC32C,
}  # by a checksum of the decoded bytes
EXTREMES = [0, 1, -1, 2, 255, 2**16, 2**31, -(2**31), 2**62, 2**63 - 1, -(2**63)]


def encoded(rng, values):
    """The bytes of one chunk, as HDF5, Zarr or a ZIP archive stores them, its codec and its parameter."""
    options = pick(rng, FILTERS)
    if options == "deflate":
        return zlib.compress(values.tobytes(), wbits=-15), int(DecodeStep.DEFLATE), zlib.crc32(values.tobytes())
    if options == "zarr":
        step, codec = pick(rng, ZARR_CODECS)
        return bytes(codec.encode(values.tobytes())), int(step), 0
    if rng.random() < 0.3:  # Blosc2 has another kind of frame for one axis
        values = values.ravel()
    options = {**options, "shuffle": rng.random() < 0.4, "fletcher32": rng.random() < 0.2}
    with h5py.File("chunk", "w", driver="core", backing_store=False) as file:
        array = file.create_dataset("x", data=values, chunks=values.shape, **options)
        skipped, stored = array.id.read_direct_chunk((0,) * array.ndim)
        filters = filters_of(array.id.get_create_plist())
    steps = [each.step for bit, each in enumerate(filters) if not skipped >> bit & 1]
    return stored, codec_of(reversed(steps)), plan_parameter(filters)


def random_load(rng, harm):
    """A plan for some boxes of a few chunks, the bytes of its file, and what it should give."""
    data = b""
    entries = []
    expected = b""
    for _ in range(rng.integers(1, 4)):
        shape = tuple(rng.integers(1, pick(rng, [4, 12, 30]), 3).tolist())
        values = rng.integers(pick(rng, [1, 2, 9, 250]), size=shape).astype(pick(rng, ["u1", "u2", "f4", "i8", "S3"]))
        stored, codec, parameter = encoded(rng, values)
        if harm and codec:
            stored = damaged(rng, stored, range(min(len(stored), pick(rng, [20, 260, 10**6])))) or b"\0"
        data += bytes(pick(rng, [0, 0, 3, 5000]))
        for _ in range(rng.integers(1, 4)):
            whole = rng.random() < 0.4
            corner = [0 if whole else int(rng.integers(length)) for length in shape]
            stops = [
                length if whole else int(rng.integers(at, length)) + 1 for at, length in zip(corner, shape, strict=True)
            ]
            box = values[tuple(map(slice, corner, stops))]
            transposed = rng.random() < 0.2
            strides = strides_of(shape, values.itemsize)
            entry = [0, len(data), len(stored), codec, values.nbytes, values.itemsize, parameter]
            entry += [int(np.dot(corner, strides)), 0, len(expected), values.itemsize]
            for axis in zip(box.shape, strides, strides_of(box.shape, box.itemsize, transposed), strict=True):
                entry += axis
            entries.append(entry)
            expected += box.tobytes("F" if transposed else "C")
        data += stored
    return np.array(entries), data, expected


@contextlib.contextmanager
def source_of(rng, guards, data):
    if rng.random() < 0.5:
        yield guards.copy(np.frombuffer(data, np.uint8))
        return
    with tempfile.NamedTemporaryFile() as stream:
        stream.write(data)
        stream.flush()
        with contextlib.closing(Handle(File.at(stream.name))) as handle:
            yield handle


def loaded(rng, guards, plan, data, size):
    """The target after a load, or None if it was refused. Some loads do without the libraries' C functions."""
    target = guards.empty(size)
    libraries = without_c_functions() if rng.random() < 0.2 else contextlib.nullcontext()
    with source_of(rng, guards, data) as source, libraries, mock.patch.object(workspace, "allocate", guards.empty):
        workspace.spare.workspaces.clear()
        try:
            load(guards.copy(plan), [source], [target])
        except LoadError as error:
            assert 0 <= error.entry < len(plan)
            return None
        finally:
            workspace.spare.workspaces.clear()
    return target.tobytes()


def fuzz_sound_load(rng, guards):
    plan, data, expected = random_load(rng, harm=False)
    assert loaded(rng, guards, plan, data, len(expected)) == expected


def fuzz_damaged_chunks(rng, guards):
    plan, data, expected = random_load(rng, harm=True)
    found = loaded(rng, guards, plan, data, len(expected))
    if all(CHECKED & set(codec.to_bytes(8, "little")) for codec in plan[:, PlanColumn.CODEC].tolist()):
        assert found in (None, expected)
    return "refused" if found is None else "read"


def fuzz_one_damaged_chunk(rng, guards):
    """The chunk and its result are all of their buffers, so that each of their ends is guarded. It is damaged often."""
    values = rng.integers(pick(rng, [1, 2, 9]), size=rng.integers(1, 30, 3)).astype(pick(rng, ["u1", "u2", "i8"]))
    stored, codec, parameter = encoded(rng, values)
    for _ in range(10 if codec else 0):
        data = damaged(rng, stored, range(min(len(stored), pick(rng, [20, 260, 10**6]))))
        data = data[: pick(rng, [None, None, rng.integers(len(stored))])] or b"\0"
        plan = np.array([[0, 0, len(data), codec, values.nbytes, values.itemsize, parameter, 0, 0, 0, values.nbytes]])
        loaded(rng, guards, plan, data, values.nbytes)


def corrupt(rng, table):
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(table.size)
        near = int(table.flat[at]) % 2**62 + int(rng.integers(-9, 10))
        table.flat[at] = pick(rng, EXTREMES) if rng.random() < 0.5 else near


def fuzz_impossible_plan(rng, guards):
    plan, data, expected = random_load(rng, harm=False)
    corrupt(rng, plan)
    sizes = [PlanColumn.SIZE, PlanColumn.DECODED_SIZE]  # the workspace grows to these
    plan[:, sizes] = np.minimum(plan[:, sizes], 2**20)
    return "refused" if loaded(rng, guards, plan, data, len(expected)) is None else "read"


def random_gather(rng, guards):
    """Spans of a field whose row r holds r, some of them absent, and runs to gather from them."""
    edges = np.cumsum(rng.integers(1, 20, rng.integers(2, 9)))
    shape = pick(rng, [(), (1,), (3, 5), (200,)])
    dtype = pick(rng, ["u1", "i4", "i8"])
    spans = np.zeros((len(edges) - 1, SpanColumn.COLUMNS), np.int64)
    sources = []
    for number, span in enumerate(spans):
        rows = np.arange(edges[number] - 2, edges[number + 1]).astype(dtype)
        padded = guards.copy(np.zeros((len(rows), pick(rng, [1, 2]), math.prod(shape)), dtype))
        padded[:] = rows[:, None, None]
        sources.append(padded[:, 0].reshape(len(rows), *shape))
        span[:] = edges[number], edges[number + 1], number, SpanColumn.ABSENT if rng.random() < 0.2 else 2
    length = int(pick(rng, [1, 1, 3, 12]))
    starts = rng.integers(edges[-1] + 2, size=rng.integers(1, 40))
    valid = rng.integers(1, length + 1, len(starts)) if rng.random() < 0.3 else None
    homes = np.clip(edges.searchsorted(starts, "right") - 1, 0, len(spans) - 1) if rng.random() < 0.4 else None
    out = np.zeros((len(starts), length, *shape), dtype)
    return guards.copy(spans), sources, *map(guards.copy, (starts, valid, homes, out))


def fuzz_gather(rng, guards):
    spans, sources, starts, valid, homes, out = random_gather(rng, guards)
    length = out.shape[1]
    rows = starts[:, None] + np.minimum(np.arange(length), length if valid is None else valid[:, None] - 1)
    firsts, stops, _, positions = spans.T
    holds = (firsts <= rows[..., None]) & (rows[..., None] < stops) & (positions >= 0)  # by run, row and span
    if homes is not None:
        holds &= np.arange(len(spans)) == homes[:, None, None]
    present = holds.any(axis=2).all(axis=1)

    for convert in (lambda values: values, lambda values: values.astype(object)):
        values = convert(out)
        done = guards.copy(np.zeros(len(out), bool))
        missing = gather(spans, list(map(convert, sources)), starts, valid, homes, values, done)
        assert (missing, done.tolist()) == (np.count_nonzero(~present), present.tolist())
        assert (values.reshape(*rows.shape, -1) == rows.astype(out.dtype)[..., None])[done].all()

    row_bytes = out[0, 0].nbytes
    expected = np.zeros(len(out), np.int64)
    for run, number in np.argwhere(holds.all(axis=1)):
        piece = sources[number][positions[number] + starts[run] - firsts[number] :][:length]
        if (valid is None or valid[run] == length) and (length == 1 or piece.strides[0] == row_bytes):
            expected[run] = piece.ctypes.data
    assert np.array_equal(locate(spans, sources, starts, valid, homes, length, row_bytes), expected)


def fuzz_impossible_gather(rng, guards):
    spans, sources, starts, valid, homes, out = random_gather(rng, guards)
    corrupt(rng, pick(rng, [table for table in (spans, spans, starts, valid, homes) if table is not None]))
    gather(spans, sources, starts, valid, homes, out, guards.copy(np.zeros(len(out), bool)))
    bounds = np.array([(source.ctypes.data, source[-1:].ctypes.data + source[0].nbytes) for source in sources])
    for start in filter(None, locate(spans, sources, starts, valid, homes, out.shape[1], out[0, 0].nbytes)):
        assert ((bounds[:, 0] <= start) & (start + out[0].nbytes <= bounds[:, 1])).any()


def fuzz_order(rng, guards):
    """Each block gives each of its places once. `released_orders` pins which, and when."""
    sizes = rng.integers(1, pick(rng, [3, 70, 500]), rng.integers(1, 30))
    firsts = rng.permutation(len(sizes)) * 2**40
    keys = rng.integers(-(2**63), 2**63 - 1, len(sizes))
    blocks = guards.copy(np.column_stack([sizes.cumsum() - sizes, firsts, sizes, keys]))
    length = int(sizes.sum())
    arguments = length, int(pick(rng, [1, 8, 24, 384])), int(rng.integers(length)), np.arange(length)
    expected = np.concatenate([first + np.arange(size) for first, size in zip(firsts, sizes, strict=True)])
    assert np.array_equal(np.sort(shuffled_places(blocks, *arguments)), np.sort(expected))
    corrupt(rng, pick(rng, [blocks, arguments[-1]]))
    with contextlib.suppress(IndexError):
        shuffled_places(blocks, *arguments)


FUZZERS = [
    fuzz_sound_load,
    fuzz_damaged_chunks,
    fuzz_one_damaged_chunk,
    fuzz_impossible_plan,
    fuzz_gather,
    fuzz_impossible_gather,
    fuzz_order,
]


def run(fuzz, seed):
    guards = Guards(at_end=seed % 3 > 0)
    dropped = []  # a compiled callback cannot raise, so a failed bounds check in one ends up here
    with mock.patch.object(sys, "unraisablehook", dropped.append):
        outcome = fuzz(np.random.default_rng(seed), guards)
    assert not dropped, dropped[0].exc_value
    guards.check()
    return outcome


def main(rounds, first=0):
    faulthandler.enable()
    outcomes = Counter()
    for seed in range(first, first + rounds):
        if sys.stderr.isatty():
            print(f"seed {seed}", end="\r", file=sys.stderr)
        for fuzz in FUZZERS:
            faulthandler.dump_traceback_later(120, exit=True)
            try:
                outcomes[f"{fuzz.__name__}: {run(fuzz, seed) or 'passed'}"] += 1
            except Exception as error:
                outcomes[f"{fuzz.__name__}: FAILED at seed {seed}: {error!r}"] += 1
    print(*(f"{outcome} ({count})" for outcome, count in sorted(outcomes.items())), sep="\n")
    return any("FAILED" in outcome for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
