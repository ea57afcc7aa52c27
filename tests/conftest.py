import logging
import os

import pytest
import torch
from support import ROOT
from support.storage import bucket, served, server, short_pauses  # noqa: F401 - fixtures
from support.transforms import backend, load  # noqa: F401 - fixtures

from batchloom.kernel.choice import BUILT

# The models are tiny, and several tests start processes of their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# Or importing netCDF4 would point h5py to filters that are built for another copy of HDF5.
os.environ.setdefault("HDF5_PLUGIN_PATH", os.path.dirname(__file__))
# The scripts that tests start import `support` too.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["native", "numpy"])
def engine(request, monkeypatch):
    if request.param == "native" and not BUILT.exists():
        pytest.skip("the kernel is not built")
    monkeypatch.setenv("BATCHLOOM_NO_KERNEL", "1" if request.param == "numpy" else "0")
    return request.param


@pytest.fixture(autouse=True)
def restore_process_state():
    """`seed_everything` and Lightning's launchers write to the environment."""
    before, level = dict(os.environ), logging.getLogger("lightning.pytorch").level
    yield
    os.environ.clear()
    os.environ.update(before)
    logging.getLogger("lightning.pytorch").setLevel(level)
