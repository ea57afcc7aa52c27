"""Servers and comparisons for the tests of remote and slow storage. All listen on the loopback address."""

import logging

import h5py
import numpy as np
import pytest
import torch

from batchloom.storage import retries
from support.range_server import RangeServer

SECRET = "s3cr3t-t0ken"


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 1e-5)


@pytest.fixture
def served(tmp_path):
    folder = tmp_path / "served"
    folder.mkdir()
    return folder


@pytest.fixture
def server(served, short_pauses):
    with RangeServer(served) as running:
        yield running


class Bucket:
    def __init__(self, endpoint):
        import s3fs

        self.options = {
            "key": "dummy",
            "secret": SECRET,
            "endpoint_url": endpoint,
            "client_kwargs": {"region_name": "eu-west-1"},
        }
        self.fs = s3fs.S3FileSystem(**self.options, skip_instance_cache=True, use_listings_cache=False)
        self.fs.makedirs("bucket", exist_ok=True)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.fs.pipe_file(f"bucket/{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://bucket/{prefix}"


@pytest.fixture(scope="module")
def bucket():
    """moto's S3 server."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        yield Bucket(f"http://127.0.0.1:{moto.get_host_and_port()[1]}")
    finally:
        moto.stop()


def noisy_h5(path, rows=2000, width=256, chunk=20, first=0, **options):
    """`y` numbers the rows. `x` hardly compresses, so the file's size is that of its data."""
    x = np.random.default_rng(first).integers(0, 200, (rows, width), "u1")
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, chunks=(chunk, width), **{"compression": "gzip"} | options)
        file["y"] = np.arange(first, first + rows)
    return x


def assert_same_batches(ours, theirs):
    ours = list(ours)
    theirs = list(theirs)
    assert len(ours) == len(theirs) > 0
    for one, other in zip(ours, theirs, strict=True):
        assert one.keys() == other.keys()
        for key, value in one.items():
            assert torch.equal(value, other[key]) if torch.is_tensor(value) else value == other[key], key


def assert_every_row_once(loader, x):
    batches = list(loader)
    numbers = torch.cat([batch["y"] for batch in batches]).numpy()
    assert sorted(numbers) == list(range(len(x)))
    np.testing.assert_array_equal(torch.cat([batch["x"] for batch in batches]), x[numbers])
