"""A permute that puts many channels last, which the kernel does in squares of vectors."""

import numpy as np
import pytest
from support import joined
from support.cases import sweep

from batchloom import ArrayDataset, Loader
from batchloom.transforms import Permute


@pytest.mark.parametrize("dtype", sweep(["u1", "i2", "f4", "f8"], ["f4"]))
@pytest.mark.parametrize("shape", [(2, 17, 1, 1031), (1, 16, 2, 8)])
def test_it_equals_numpy(tmp_path, dtype, shape):
    values = np.random.default_rng(0).integers(0, 255, (3, *shape)).astype(dtype)
    np.save(tmp_path / "x.npy", values)
    loader = Loader(ArrayDataset(tmp_path / "x.npy"), shuffle=False, transform=Permute("data", [0, 2, 3, 1]))
    np.testing.assert_array_equal(joined(loader, "data"), values.transpose(0, 1, 3, 4, 2))
