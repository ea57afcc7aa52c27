"""Settings and fixtures for all tests. `support` has the builders, servers and scripts that they share."""

import gc
import logging
import os
import tempfile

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
# Long scans are saved in the user's cache folder.
_cache_home = tempfile.TemporaryDirectory(prefix="batchloom-tests-")
os.environ["XDG_CACHE_HOME"] = _cache_home.name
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


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Makes the test's temporary folder the working folder."""
    monkeypatch.chdir(tmp_path)
