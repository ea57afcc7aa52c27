"""Random shapes, types, chunks, filters and file splits, against the arrays that were written."""

import numpy as np
import pytest
from support import joined
from support.cases import seeds
from support.random_files import DTYPES, pick, random_values, write_random_file

from batchloom import HDF5Dataset, Loader

pytestmark = [
    pytest.mark.filterwarnings("ignore:The shuffle is poor", "ignore:Each epoch decodes"),
    pytest.mark.usefixtures("engine"),
]


def random_options(rng):
    return {
        "batch_size": int(pick(rng, [1, 7, 32, 500])),
        "shuffle": pick(rng, ["auto", "global", "blocks", False]),
        "block_size": pick(rng, [None, None, 5, 64]),
        "num_threads": int(rng.integers(5)),
        "prefetch": pick(rng, [None, None, 0, 3]),
        "return_index": True,
    }


def tight_limit(rng, dataset):
    least = sum(column.least_bytes for column in dataset._fields())
    return int(least * pick(rng, [1, 3, 10, 10_000]))


@pytest.mark.parametrize("seed", seeds(120, quick=20))
def test_rows_equal_what_was_written(tmp_path, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", pick(rng, ["0", "0", "1"]))
    counts = [int(pick(rng, [0, 1, 13, 150, 400])) for _ in range(rng.integers(1, 4))] + [29]
    row_shape = tuple(rng.integers(1, 9, rng.integers(4)))
    axis = int(rng.integers(len(row_shape) + 1)) if rng.random() < 0.3 else 0
    x = random_values(rng, (sum(counts), *row_shape), pick(rng, DTYPES))
    y = random_values(rng, (sum(counts), *[2] * len(row_shape)), pick(rng, DTYPES))
    pieces = zip(*(np.split(values, np.cumsum(counts)[:-1]) for values in (x, y)), strict=True)
    files = [
        write_random_file(rng, tmp_path / str(n), {"x": np.moveaxis(a, 0, axis), "y": np.moveaxis(b, 0, axis)})
        for n, (a, b) in enumerate(pieces)
    ]
    dataset = HDF5Dataset(files, ["x", "y"], row_axis=axis)
    for row in rng.integers(len(x), size=5):
        np.testing.assert_array_equal(dataset[row]["x"], x[row])
    loader = Loader(dataset, memory_limit=tight_limit(rng, dataset), **random_options(rng))
    for _ in range(2):
        batches = list(loader)
        index = joined(batches, "index")
        assert len(batches) == len(loader)
        assert sorted(index) == list(range(len(x)))
        for key, values in (("x", x), ("y", y)):
            expected = values[index].astype(values.dtype.newbyteorder("="))
            np.testing.assert_array_equal(joined(batches, key), expected, strict=True)


@pytest.mark.filterwarnings("ignore:.*shorter than window")
@pytest.mark.parametrize("seed", seeds(80, quick=20))
def test_windows_equal_numpy_slices(tmp_path, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", pick(rng, ["0", "0", "1"]))
    window = int(rng.integers(1, 9))
    stride = int(rng.integers(1, 11))
    pad = pick(rng, [None, "edge"])
    row_axis, window_axis = pick(rng, [(0, 0), (0, 0), (0, 1), (0, 2), (1, 0), (None, 1), (2, 2)])
    files = []
    expected = []
    for n, steps in enumerate([*rng.integers(1, 120, rng.integers(3)), 40]):
        shape = [3, 4, 5]
        shape[window_axis] = steps
        values = random_values(rng, shape, "i4")
        files.append(write_random_file(rng, tmp_path / str(n), {"x": values}))
        separate = row_axis not in (None, window_axis)
        for row in range(shape[row_axis]) if separate else [None]:
            for start in range(0, steps if pad else steps - window + 1, stride):
                wanted = np.arange(start, start + window)
                sample = values.take(np.minimum(wanted, steps - 1), window_axis)
                expected.append((sample.take(row, row_axis) if separate else sample, wanted < steps))
    dataset = HDF5Dataset(
        files, row_axis=row_axis, window=window, stride=stride, window_axis=window_axis, window_pad=pad
    )
    samples, masks = map(np.stack, zip(*expected, strict=True))
    np.testing.assert_array_equal(dataset[-1]["x"], samples[-1])
    batches = list(Loader(dataset, memory_limit=tight_limit(rng, dataset), **random_options(rng)))
    index = joined(batches, "index")
    assert sorted(index) == list(range(len(samples)))
    np.testing.assert_array_equal(joined(batches, "x"), samples[index])
    if pad:
        np.testing.assert_array_equal(joined(batches, "window_mask"), masks[index])
