"""A loader for each back end of the transforms, and images to give it."""

import importlib.util

import numpy as np
import pytest
import torch
from PIL import Image

from batchloom import HDF5Dataset, Loader
from batchloom.loading.run_config import TrainerContext
from batchloom.transforms import gpu, torch_backend
from support import write_h5

needs_dali = pytest.mark.skipif(
    not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")), reason="DALI is absent"
)
MEAN = np.array([120.0, 110, 100])
STD = np.array([60.0, 50, 70])
FILTERS = {"bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}


class CudaLoader(Loader):
    def _context(self):
        return TrainerContext(device=torch.device("cuda", 0))


class DeviceOpsLoader(Loader):
    """Divides the work as for a GPU, and then runs the GPU's share on the CPU."""

    def __iter__(self):
        def apply(work, last, context):
            later = torch_backend.device_ops(work) if last else []
            values = torch_backend.run(work.values, work.ops[: len(work.ops) - len(later)], work.stacked)
            return gpu.apply_all(later, values) if later else values

        self._source().batch_stage._backend.run = apply
        return super().__iter__()


def loader_class(backend):
    return {"": Loader, "device-ops": DeviceOpsLoader, "cuda": CudaLoader}[backend.partition("-")[2]]


@pytest.fixture(
    params=[
        "torch",
        "torch-device-ops",
        pytest.param("dali", marks=needs_dali),
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
        pytest.param("dali-cuda", marks=[pytest.mark.gpu, needs_dali]),
    ]
)
def backend(request):
    """A back end, and after a dash how it is run: on a GPU, or with the GPU's share of the work on the CPU."""
    return request.param


@pytest.fixture
def load(backend, tmp_path):
    """The batches of one epoch, in file order, on the CPU."""
    name, _, mode = backend.partition("-")
    kind = loader_class(backend)

    def to_cpu(value):
        if isinstance(value, list):
            return [to_cpu(item) for item in value]
        assert not isinstance(value, torch.Tensor) or value.is_cuda == (mode == "cuda")
        return value.cpu() if isinstance(value, torch.Tensor) else value

    def load(data, transform, **options):
        dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", **data)) if isinstance(data, dict) else data
        with (
            dataset,
            kind(dataset, transform=transform, backend=name, shuffle=False, batch_size=5, **options) as loader,
        ):
            batches = [{key: to_cpu(value) for key, value in batch.items()} for batch in loader]
            assert loader.stats()["backend"] == name
            return batches

    return load


def noise(*shape, dtype="u1"):
    return np.random.default_rng(0).integers(1, 256, shape).astype(dtype)


def smooth(height, width, phase=0):
    """A CHW image with no sharp edge, as photographs mostly are."""
    down, across = np.mgrid[:height, :width]
    waves = [np.sin(down / (7 + c) + phase) * np.cos(across / (9 - c) + c + phase) for c in range(3)]
    return np.rint(127 + 100 * np.array(waves)).astype("u1")


def pillow_resize(image, size, interpolation="bilinear"):
    planes = [Image.fromarray(plane.astype("f4")).resize(size[::-1], FILTERS[interpolation]) for plane in image]
    return np.array([np.asarray(plane) for plane in planes])
