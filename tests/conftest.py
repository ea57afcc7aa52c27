"""Settings and fixtures for all tests. `support` has the builders, servers and scripts that they share."""

# ruff: noqa: E402 - some libraries read the environment when they are imported

import gc
import logging
import os
import socket
import tempfile

# Long scans are saved in the user's cache folder.
_cache_home = tempfile.TemporaryDirectory(prefix="batchloom-tests-")
os.environ["XDG_CACHE_HOME"] = _cache_home.name

# A client that gets no options finds no real login, asks no metadata service, and is refused at a port of ours.
_closed_port = socket.socket()
_closed_port.bind(("127.0.0.1", 0))
_nowhere = f"127.0.0.1:{_closed_port.getsockname()[1]}"
for _name in list(os.environ):
    if _name.startswith(("AWS_", "AZURE_", "GOOGLE_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")):
        del os.environ[_name]
os.environ.update(
    AWS_ENDPOINT_URL=f"http://{_nowhere}",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
    STORAGE_EMULATOR_HOST=f"http://{_nowhere}",
    NO_GCE_CHECK="true",
    GCE_METADATA_HOST=_nowhere,
    GCE_METADATA_IP=_nowhere,
    CLOUDSDK_CONFIG=_cache_home.name,
    GCSFS_DEFAULT_PROJECT="dummy",  # gcsfs keeps tokens by project
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # that file system has a gRPC endpoint too
    AZURE_STORAGE_CONNECTION_STRING=f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint=http://{_nowhere}/dummy",
    HF_ENDPOINT=f"http://{_nowhere}",
    HF_TOKEN_PATH=os.path.join(_cache_home.name, "no-token"),
    no_proxy="127.0.0.1,localhost",
)

import pytest
import torch
from support import ROOT
from support.commands import run  # noqa: F401 - a fixture
from support.isolation import isolated_process_state  # noqa: F401 - a fixture
from support.libraries import engine, through_python  # noqa: F401 - fixtures
from support.processes import start_method  # noqa: F401 - a fixture
from support.storage import bucket, served, server, short_pauses  # noqa: F401 - fixtures
from support.tables import tables  # noqa: F401 - a fixture
from support.transforms import backend, load  # noqa: F401 - fixtures
from support.waiting import stall  # noqa: F401 - a fixture

# The models are tiny, and several tests start processes of their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# Or importing netCDF4 would point h5py to filters that are built for another copy of HDF5.
os.environ.setdefault("HDF5_PLUGIN_PATH", os.path.dirname(__file__))
# Or importing albumentations would ask the network for its latest version.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# Which test is the first to compile depends on the cache.
logging.getLogger("lightning.pytorch.batchloom.kernel").disabled = True
# The scripts that tests start import this checkout's batchloom, and `support`.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    # The libraries are imported by now. Every full garbage collection would walk all of their objects.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    _closed_port.close()


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Makes the test's temporary folder the working folder."""
    monkeypatch.chdir(tmp_path)
