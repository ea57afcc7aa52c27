"""Gives the compiled kernel and its twin the same random work, sound and damaged.

`make fuzz` runs it under AddressSanitizer, as `python -m support.kernel_fuzzing LIBRARY ROUNDS [FIRST_SEED]`.
"""

import contextlib
import faulthandler
import math
import sys
import tempfile
import threading
import zlib
from collections import Counter
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
from batchloom.kernel.native import NativeKernel

from batchloom.formats.hdf5.filters import filters_of
from batchloom.formats.storage import strides_of
from batchloom.io.files import File
from batchloom.io.handle import Handle
from batchloom.kernel import twin
from batchloom.kernel.tables import DecodeStep, LoadError, PlanColumn, SpanColumn, codec_of
from batchloom.sampling import frozen
from support.file_fuzzing import damaged, pick

FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "lzf"},
    {"compression": "lzf"},
    dict(hdf5plugin.Zstd()),
    dict(hdf5plugin.LZ4(nbytes=500)),
    dict(hdf5plugin.Blosc()),
    "deflate",
]
EXTREMES = [0, 1, -1, 2, 255, 2**16, 2**31, -(2**31), 2**62, 2**63 - 1, -(2**63)]


def encoded(rng, values):
    """The bytes of one chunk, as HDF5 or a ZIP archive stores them, and its codec."""
    options = pick(rng, FILTERS)
    if options == "deflate":
        return zlib.compress(values.tobytes(), wbits=-15), int(DecodeStep.DEFLATE)
    options = {**options, "shuffle": rng.random() < 0.4, "fletcher32": rng.random() < 0.2}
    with h5py.File("chunk", "w", driver="core", backing_store=False) as file:
        array = file.create_dataset("x", data=values, chunks=values.shape, **options)
        skipped, stored = array.id.read_direct_chunk((0,) * values.ndim)
        filters = filters_of(array.id.get_create_plist())
    return stored, codec_of(reversed([each.step for bit, each in enumerate(filters) if not skipped >> bit & 1]))


def random_load(rng, harm):
    """A plan for some boxes of a few chunks, the bytes of its file, and what it should give."""
    data = b""
    entries = []
    expected = b""
    for _ in range(rng.integers(1, 4)):
        shape = tuple(rng.integers(1, pick(rng, [4, 12, 30]), 3).tolist())
        values = rng.integers(pick(rng, [1, 2, 9, 250]), size=shape).astype(pick(rng, ["u1", "u2", "f4", "i8", "S3"]))
        stored, codec = encoded(rng, values)
        if harm and codec:
            stored = damaged(rng, stored, range(min(len(stored), pick(rng, [20, 10**6])))) or b"\0"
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
            entry = [0, len(data), len(stored), codec, values.nbytes, values.itemsize, zlib.crc32(values.tobytes())]
            entry += [int(np.dot(corner, strides)), 0, len(expected), values.itemsize]
            for axis in zip(box.shape, strides, strides_of(box.shape, box.itemsize, transposed), strict=True):
                entry += axis
            entries.append(entry)
            expected += box.tobytes("F" if transposed else "C")
        data += stored
    return np.array(entries), data, expected


@contextlib.contextmanager
def source_of(rng, data):
    if rng.random() < 0.5:
        yield np.frombuffer(data, np.uint8).copy()
        return
    with tempfile.NamedTemporaryFile() as stream:
        stream.write(data)
        stream.flush()
        with contextlib.closing(Handle(File.at(stream.name))) as handle:
            yield handle


def outcome_of(kernel, plan, source, size):
    target = np.zeros(size, np.uint8)
    try:
        work = kernel.load(plan, [source], [target])
    except LoadError as error:
        return error.entry
    return target.tobytes(), work.bytes_decoded


def fuzz_sound_load(rng, native):
    plan, data, expected = random_load(rng, harm=False)
    with source_of(rng, data) as source:
        outcome = outcome_of(native, plan, source, len(expected))
        assert outcome == outcome_of(twin, plan, source, len(expected))
    assert outcome[0] == expected


def fuzz_damaged_chunks(rng, native):
    plan, data, expected = random_load(rng, harm=True)
    with source_of(rng, data) as source:
        outcome = outcome_of(native, plan, source, len(expected))
        assert outcome == outcome_of(twin, plan, source, len(expected))
    return "refused" if isinstance(outcome, int) else "read"


def corrupt(rng, table):
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(table.size)
        near = int(table.flat[at]) % 2**62 + int(rng.integers(-9, 10))
        table.flat[at] = pick(rng, EXTREMES) if rng.random() < 0.5 else near


def fuzz_impossible_plan(rng, native):
    """Only a crash, a hang or a sanitizer's report can fail this."""
    plan, data, expected = random_load(rng, harm=False)
    corrupt(rng, plan)
    plan[:, [PlanColumn.SIZE, PlanColumn.DECODED_SIZE]] = np.minimum(
        plan[:, [PlanColumn.SIZE, PlanColumn.DECODED_SIZE]], 2**20
    )
    with source_of(rng, data) as source:
        try:
            native._run(plan, [source], [np.zeros(len(expected), np.uint8)])
        except LoadError:
            return "refused"
    return "read"


def random_gather(rng):
    """Spans of a field whose row r holds r, some of them absent, and runs to gather from them."""
    edges = np.cumsum(rng.integers(1, 20, rng.integers(2, 9)))
    shape = pick(rng, [(), (1,), (3, 5), (200,)])
    dtype = pick(rng, ["u1", "i4", "i8"])
    spans = np.zeros((len(edges) - 1, SpanColumn.COLUMNS), np.int64)
    sources = []
    for number, span in enumerate(spans):
        rows = np.arange(edges[number] - 2, edges[number + 1]).astype(dtype)
        padded = np.zeros((len(rows), pick(rng, [1, 2]), math.prod(shape)), dtype)
        padded[:] = rows[:, None, None]
        sources.append(padded[:, 0].reshape(len(rows), *shape))
        span[:] = edges[number], edges[number + 1], number, SpanColumn.ABSENT if rng.random() < 0.2 else 2
    length = int(pick(rng, [1, 1, 3, 12]))
    starts = rng.integers(edges[-1] + 2, size=rng.integers(1, 40))
    valid = rng.integers(1, length + 1, len(starts)) if rng.random() < 0.3 else None
    homes = np.clip(edges.searchsorted(starts, "right") - 1, 0, len(spans) - 1) if rng.random() < 0.4 else None
    return spans, sources, starts, valid, homes, np.zeros((len(starts), length, *shape), dtype)


def fuzz_gather(rng, native):
    *arguments, out = random_gather(rng)
    found = []
    for kernel in (native, twin):
        values = out.copy()
        done = np.zeros(len(out), bool)
        assert kernel.gather(*arguments, values, done) == np.count_nonzero(~done)
        rows = twin.rows_of_runs(arguments[2], out.shape[1], arguments[3]).astype(out.dtype)
        assert (values.reshape(*rows.shape, -1) == rows[..., None])[done].all()
        found.append(done.tolist())
    assert found[0] == found[1]


def fuzz_impossible_gather(rng, native):
    """Only a crash, a hang or a sanitizer's report can fail this."""
    spans, sources, starts, valid, homes, out = random_gather(rng)
    corrupt(rng, pick(rng, [table for table in (spans, spans, starts, valid, homes) if table is not None]))
    native.gather(spans, sources, starts, valid, homes, out, np.zeros(len(out), bool))


def fuzz_order(rng, native):
    sizes = rng.integers(1, pick(rng, [3, 70, 5000, 2**40]), rng.integers(1, 30))
    counts = np.maximum(1, sizes - rng.integers(2, size=len(sizes)))
    keys = rng.integers(-(2**63), 2**63 - 1, len(sizes))
    blocks = np.column_stack([counts.cumsum() - counts, rng.integers(2**40, size=len(sizes)), sizes, keys])
    length = int(counts.sum())
    arguments = length, int(pick(rng, [1, 8, 24, 384])), int(rng.integers(length)), rng.integers(length, size=150)
    assert np.array_equal(native.order(blocks, *arguments), frozen.shuffled_places(blocks, *arguments))
    corrupt(rng, pick(rng, [blocks, arguments[-1]]))
    with contextlib.suppress(IndexError):
        native.order(blocks, *arguments)


FUZZERS = [fuzz_sound_load, fuzz_damaged_chunks, fuzz_impossible_plan, fuzz_gather, fuzz_impossible_gather, fuzz_order]


def main(library, rounds, first=0):
    native = NativeKernel(library)
    outcomes = Counter()
    for seed in range(first, first + rounds):
        for fuzz in FUZZERS:
            native._local = threading.local()  # new scratch memory, so that the sanitizer knows where it ends
            faulthandler.dump_traceback_later(60, exit=True)
            try:
                outcomes[f"{fuzz.__name__}: {fuzz(np.random.default_rng(seed), native) or 'passed'}"] += 1
            except AssertionError:
                outcomes[f"{fuzz.__name__}: FAILED at seed {seed}"] += 1
    print(*(f"{outcome} ({count})" for outcome, count in sorted(outcomes.items())), sep="\n")
    return any("FAILED" in outcome for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), *map(int, sys.argv[2:])))
