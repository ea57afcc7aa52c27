"""A small regression task for the commands that train, evaluate and predict."""

import numpy as np
import pytest

TABLE = ["model=regressor", "datamodule=npz", "datamodule.train=table.npz"]


def table(rows, seed):
    """Inputs and targets whose columns differ widely in scale."""
    x = np.random.default_rng(seed).normal([100, 0, -5], [20, 0.01, 1], (rows, 3)).astype("f4")
    large = x @ np.float32([30, 4e4, 0]) + 5e4
    small = x[:, 2] / 1000
    return x, np.stack([large, small], 1)


NEW_X, NEW_Y = table(1001, seed=1)


@pytest.fixture
def tables(in_tmp_path):
    """`table.npz` to train on, and other rows: `labelled.npz` with their targets, `new.npz` without."""
    x, y = table(512, seed=0)
    np.savez("table.npz", x=x, y=y)
    np.savez("labelled.npz", x=NEW_X, y=NEW_Y)
    np.savez("new.npz", x=NEW_X)
