"""Comparing samples and batches with arrays as h5py or NumPy read them."""

import numpy as np

from batchloom import HDF5Dataset, Loader


def as_text(value):
    if isinstance(value, list):
        return [as_text(item) for item in value]
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def assert_same(found, expected):
    """`expected` is an array of one sample, or of several along its first axis."""
    if expected.dtype.names:
        assert list(found) == list(expected.dtype.names)
        for name in found:
            assert_same(found[name], expected[name])
    elif is_text(expected):
        assert found == as_text(expected.tolist())
    elif expected.dtype.hasobject:
        rows = np.empty(expected.shape, object)
        for index in np.ndindex(expected.shape):
            rows[index] = found
            for at in index:
                rows[index] = rows[index][at]
            assert_same(rows[index], expected[index])
    else:
        native = expected.astype(expected.dtype.newbyteorder("="))
        np.testing.assert_array_equal(np.asarray(found), native, strict=True)


def is_text(values):
    return values.dtype.kind in "SU" or (values.dtype.kind == "O" and isinstance(values.flat[0], bytes | str))


def assert_batch_same(batch, key, expected):
    if expected.dtype.names:
        for name in expected.dtype.names:
            assert_batch_same(batch[key], name, expected[name])
    elif expected.dtype.hasobject and not is_text(expected):
        for index in np.ndindex(expected.shape):
            length = batch[f"{key}_lengths"][index]
            assert_same(batch[key][index][:length], expected[index])
            assert not batch[key][index][length:].numpy().any()
    else:
        assert_same(batch[key], expected)


def assert_reads_as(source, field, expected, **options):
    """Row by row, and through a shuffled Loader."""
    with HDF5Dataset(source, {"x": field}, decode=False) as dataset:
        assert len(dataset) == len(expected)
        for row in np.unique(np.linspace(0, len(expected) - 1, 200).astype(int)):
            assert_same(dataset[row]["x"], expected[row, ...])
        seen = []
        options = {"batch_size": max(3, len(expected) // 20), "num_threads": 2} | options
        for batch in Loader(dataset, return_index=True, **options):
            assert_batch_same(batch, "x", expected[batch["index"].numpy()])
            seen += batch["index"].tolist()
        assert sorted(seen) == list(range(len(expected)))
