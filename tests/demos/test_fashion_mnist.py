"""The Fashion-MNIST experiment converts its IDX files, which the tests write."""

import gzip

import h5py
import numpy as np
import pytest
from support.commands import train

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def write_idx(folder):
    rng = np.random.default_rng(0)
    written = {}
    for prefix, rows in (("train", 300), ("t10k", 20)):
        images = rng.integers(0, 256, (rows, 28, 28), "u1")
        labels = rng.integers(0, 10, rows, "u1")
        written[prefix] = images, labels
        for name, values in ((f"{prefix}-images-idx3-ubyte.gz", images), (f"{prefix}-labels-idx1-ubyte", labels)):
            content = np.array([0x800 + values.ndim, *values.shape], ">u4").tobytes() + values.tobytes()
            (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return written


def test_fashion_mnist_is_converted_once(tmp_path):
    written = write_idx(tmp_path)
    assert train("experiment=fashion_mnist", "prepare.source=.", "trainer.max_epochs=1", "hydra.job.chdir=true") == 0
    for split, prefix in (("train", "train"), ("test", "t10k")):
        with h5py.File(f"data/fashion_mnist/{split}.h5") as file:
            np.testing.assert_equal((file["x"][:], file["y"][:]), written[prefix])
            assert file["x"].compression == "gzip"
    assert (
        train("experiment=fashion_mnist", "prepare.source=gone", "trainer.fast_dev_run=true", "hydra.run.dir=again")
        == 0
    )


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte"])
def test_a_truncated_idx_file_is_named(name, tmp_path, capsys):
    write_idx(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    assert train("experiment=fashion_mnist", "prepare.source=.") == 2
    assert name in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.h5"))
