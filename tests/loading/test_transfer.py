"""The `device` option and the hand-over to CUDA: its logic with stand-ins, and the real thing where there is a GPU."""

import contextlib
import dataclasses
import itertools
import logging
import threading
import weakref
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import reader_threads, write_h5
from support.augmentation import CHAIN, CUDA, assert_same_on_any_device, images_h5
from support.trainers import BatchRecorder, quiet_trainer
from support.transforms import needs_dali

from batchloom import HDF5DataModule, HDF5Dataset, Loader
from batchloom.loading import devices
from batchloom.loading.devices import destination_of
from batchloom.transforms import Cast, Normalize, RandomCrop, RandomFlip, Resize, gpu

CPU = torch.device("cpu")
ALLOCATE = devices._allocate  # which the fixture `cuda` replaces


@pytest.fixture
def path(tmp_path):
    return images_h5(tmp_path / "a.h5")


def unchanged(batch):
    return batch


def with_odd_strides(batch):
    x = batch["x"]
    return batch | {
        "expanded": batch["y"][:, None].expand(-1, 5),
        "overlapping": x.unfold(-1, 4, 1),
        "channels_last": x.contiguous(memory_format=torch.channels_last),
        "half": x[:, :1],
        "as_bits": x.view(torch.int8),
        "scalar": batch["y"].sum(),
        "empty": x[:, :0],
    }


@pytest.fixture
def cuda(monkeypatch):
    """Stand-ins for torch's CUDA calls. They show the order of the calls, and nothing of what a GPU does."""
    seen = SimpleNamespace(calls=[], blocks=[], events=0, copying_threads=set())
    to = torch.Tensor.to

    def allocate(size, device):
        seen.blocks.append(torch.empty(size, dtype=torch.uint8))
        return seen.blocks[-1]

    def is_pinned(tensor):
        """By its storage, as torch's allocator knows a block. The address alone would not do."""
        return any(tensor.untyped_storage()._cdata == block.untyped_storage()._cdata for block in seen.blocks)

    def record_event(event=None):
        seen.events += 1
        number = seen.events
        seen.calls.append(f"event {number}")
        return SimpleNamespace(number=number, synchronize=lambda: seen.calls.append(f"synchronize {number}"))

    @contextlib.contextmanager
    def stream(side):
        seen.calls.append("side")
        yield
        seen.calls.append("back")

    def copy(tensor, *arguments, **options):
        if arguments not in [(CUDA,), (torch.device("cuda"),)]:
            return to(tensor, *arguments, **options)
        if not options:  # the check that nothing is left behind
            return tensor
        assert is_pinned(tensor) or not tensor.numel()
        assert options == {"non_blocking": True}
        seen.calls.append(f"copy {tensor.dtype}")
        seen.copying_threads.add(threading.current_thread().name)
        return tensor.clone()

    current = SimpleNamespace(wait_event=lambda event: seen.calls.append(f"wait {event.number}"), wait_stream=id)
    stand_ins = {
        "device": lambda device: contextlib.nullcontext(),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "default_stream": id,
        "current_stream": lambda device: current,
        "stream": stream,
        "Event": dict,
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(gpu, "_side_stream", lambda device: SimpleNamespace(record_event=record_event))
    monkeypatch.setattr(devices, "_allocate", allocate)
    monkeypatch.setattr(torch.Tensor, "to", copy)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, on: seen.calls.append(f"claim {on is current}"))
    seen.is_pinned = is_pinned
    return seen


@pytest.mark.parametrize(
    ("asked", "trainers", "hooks", "device", "gpu"),
    [
        pytest.param("auto", None, False, None, None, id="no_trainer"),
        pytest.param("auto", CPU, True, CPU, None, id="cpu_trainer"),
        pytest.param("auto", CUDA, False, CUDA, CUDA, id="cuda_trainer"),
        pytest.param("auto", CUDA, True, CPU, CUDA, id="cuda_trainer_with_hooks"),
        pytest.param("cpu", CUDA, False, CPU, CUDA, id="host_batches_for_cuda"),
        pytest.param("cpu", CPU, False, CPU, None, id="cpu_throughout"),
        pytest.param("cuda:0", None, False, CUDA, CUDA, id="cuda_without_a_trainer"),
    ],
)
def test_where_batches_go(cuda, asked, trainers, hooks, device, gpu):
    destination = destination_of(asked, trainers, hooks)
    assert (destination.device, destination.gpu) == (device, gpu)


@pytest.mark.parametrize("device", ["gpu", 0, None, "cuda:99"])
def test_a_bad_device_is_refused(path, device):
    with pytest.raises(ValueError, match="device="):
        Loader(HDF5Dataset(path), device=device)


def test_another_kind_of_device_gets_all_of_a_batch(path):
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor
        more: tuple

    def regrouped(batch):
        return Batch(batch["x"], ({"y": batch["y"]}, "text"))

    batch = next(iter(Loader(HDF5Dataset(path), device=torch.device("meta"), transform=regrouped)))
    assert batch.x.is_meta
    assert batch.more[0]["y"].is_meta
    assert batch.more[1] == "text"


def test_a_plain_job_is_gathered_into_pinned_memory_and_copied_at_once(path, cuda, monkeypatch):
    staged = []
    copy = torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: staged.append(source) or copy(target, source))
    options = {"batch_size": 8, "num_threads": 1, "return_index": True}
    batches = list(Loader(HDF5Dataset(path), device="cuda", **options))
    assert_same_on_any_device(batches, list(Loader(HDF5Dataset(path), **options)))
    copies = ["copy torch.uint8", "copy torch.int64", "copy torch.int64"]
    assert cuda.calls == ["side", *copies, "event 1", "synchronize 1", "back", *["claim True"] * 18]
    assert cuda.copying_threads == {"batchloom-reader"}
    assert len(staged) == 1, "only the index is made outside pinned memory"
    assert {type(batch) for batch in batches} == {dict}


def test_changing_a_batch_in_place_leaves_the_gradient_of_another(path, cuda):
    first, second, *_ = Loader(HDF5Dataset(path), device="cuda", batch_size=8)
    weight = torch.ones(8, requires_grad=True)
    loss = (weight * first["y"]).sum()
    second["y"] += 1
    loss.backward()
    assert_same_on_any_device(weight.grad, first["y"].float())


def test_a_lent_block_is_known_again_and_a_foreign_one_is_copied(cuda):
    buffers = devices.PinnedBuffers(CUDA)
    array = buffers.empty((4, 3), np.dtype("f4"))
    array[...] = np.arange(12).reshape(4, 3)
    again = buffers.pinned(torch.from_numpy(array))
    assert again.data_ptr() == array.ctypes.data
    assert cuda.is_pinned(again)
    for other in (torch.from_numpy(array[:1]).expand(4, 3), torch.from_numpy(array[1:]), torch.ones(4, 3)):
        copied = buffers.pinned(other)
        assert copied.data_ptr() != other.data_ptr()
        assert cuda.is_pinned(copied)
        assert_same_on_any_device(copied, other)


def test_a_job_is_copied_as_uint8_and_transformed_on_the_side_stream(path, cuda):
    options = {"transform": CHAIN, "batch_size": 2, "backend": "torch", "num_threads": 1}
    batches = list(Loader(HDF5Dataset(path), device="cuda", **options))
    assert_same_on_any_device(batches, list(Loader(HDF5Dataset(path), **options)), atol=1e-6)
    assert cuda.calls[:5] == ["side", "copy torch.uint8", "event 1", "synchronize 1", "back"]
    assert cuda.calls.count("copy torch.uint8") < len(batches) / 2
    assert cuda.copying_threads == {"batchloom-reader"}
    assert not reader_threads()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"sample_transform": unchanged}, id="sample_transform"),
        pytest.param({"transform": [*CHAIN, unchanged]}, id="python_transform_last"),
        pytest.param({"transform": with_odd_strides}, id="odd_strides"),
    ],
)
def test_batches_finished_on_the_host(path, cuda, options):
    batches = list(Loader(HDF5Dataset(path), batch_size=8, device="cuda", **options))
    assert_same_on_any_device(batches, list(Loader(HDF5Dataset(path), batch_size=8, **options)))
    assert cuda.calls.count("claim True") == len(batches[0]) * len(batches)
    if "channels_last" in batches[0]:
        assert batches[0]["channels_last"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("options", [{}, {"transform": CHAIN}])
def test_host_batches_are_tensors_that_torchs_allocator_knows(path, cuda, options):
    expected = list(Loader(HDF5Dataset(path), batch_size=8, **options))
    batches = list(Loader(HDF5Dataset(path), batch_size=8, device="cpu", **options))
    assert_same_on_any_device(batches, expected)
    assert all(cuda.is_pinned(tensor) for batch in batches for tensor in batch.values())
    assert not cuda.calls


def test_an_error_comes_after_the_batch_sent_ahead_of_it(path, cuda):
    def fail_third(batch):
        return batch if batch["y"][0] < 16 else 1 / 0

    batches = iter(Loader(HDF5Dataset(path), batch_size=8, shuffle=False, transform=fail_third, device="cuda"))
    assert [int(next(batches)["y"][0]) for _ in range(2)] == [0, 8]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@needs_dali
@pytest.mark.skipif(torch.cuda.is_available(), reason="DALI can use the GPU")
def test_auto_falls_back_if_dali_cannot_use_the_gpu(path, cuda, caplog):
    caplog.set_level(logging.INFO, "lightning.pytorch.batchloom")
    loader = Loader(HDF5Dataset(path), transform=CHAIN, num_threads=0, device="cuda")
    assert_same_on_any_device(list(loader), list(Loader(HDF5Dataset(path), transform=CHAIN)), atol=1e-6)
    assert loader.stats()["backend"] == "torch"
    assert "could not build a pipeline" in caplog.text


def test_cuda_starts_with_the_first_pass_so_that_ranks_can_be_forked_before(path, cuda, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "current_device", lambda: asked.append("current") or 0)
    for device in ("auto", "cpu", "cuda", "cuda:0"):
        data = HDF5DataModule(path, device=device, transform=Normalize("x"), backend="torch")
        data.setup("fit")
        for loader in (data.train_dataloader(), Loader(HDF5Dataset(path), device=device)):
            len(loader)
            loader.state_dict()
    assert not asked + cuda.calls + cuda.blocks


class ThreadState(threading.local):
    """What CUDA keeps for each thread, with its defaults."""

    device = 0
    capture_mode = 0  # in which allocating or waiting spoils any thread's capture of a graph


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        pytest.param({"transform": CHAIN, "backend": "torch"}, id="transforms"),
        pytest.param({"sample_transform": unchanged}, id="sample_transform"),
    ],
)
def test_all_work_is_on_the_chosen_gpu_and_outside_any_graph_capture(path, cuda, monkeypatch, options):
    expected = list(Loader(HDF5Dataset(path), batch_size=8, **options))
    second_gpu = torch.device("cuda", 1)
    state = ThreadState()
    seen = set()
    empty, to = torch.empty, torch.Tensor.to

    def note(call):
        seen.add((call, state.device, state.capture_mode))

    @contextlib.contextmanager
    def on_device(device):
        before, state.device = state.device, device.index
        yield
        state.device = before

    def exchange_mode(pointer):
        pointer._obj.value, state.capture_mode = state.capture_mode, pointer._obj.value

    def allocate(*arguments, pin_memory=False, **options):
        if pin_memory:
            note("pin")
        return empty(*arguments, **options)

    def copy(tensor, *arguments, **options):
        if arguments != (second_gpu,):
            return to(tensor, *arguments, **options)
        if options:
            note("copy")
        return tensor.clone()

    def record_event(event=None):
        note("event")
        return SimpleNamespace(number=0, synchronize=lambda: note("event"))

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "to", copy)
    monkeypatch.setattr(devices, "_allocate", ALLOCATE)
    monkeypatch.setattr(gpu, "_capture_mode_exchange", lambda: exchange_mode)
    monkeypatch.setattr(gpu, "_side_stream", lambda device: SimpleNamespace(record_event=record_event))
    batches = list(Loader(HDF5Dataset(path), batch_size=8, num_threads=2, device="cuda:1", **options))
    assert_same_on_any_device(batches, expected, atol=1e-6)
    relaxed = 2
    assert seen == {("pin", 1, relaxed), ("copy", 1, relaxed), ("event", 1, relaxed)}
    assert (state.device, state.capture_mode) == (0, 0)


@needs_dali
@pytest.mark.parametrize("batches_taken", [1, None], ids=["broken_off", "finished"])
def test_dali_frees_its_pipelines_and_then_its_pools_after_a_pass(path, cuda, monkeypatch, batches_taken):
    from batchloom.transforms import dali_backend

    pipelines = weakref.WeakSet()
    alive_at_release = []
    build = dali_backend.DALIBackend._build_pipeline

    def build_for_the_cpu(backend, *arguments, **options):
        built = build(dali_backend.DALIBackend(on_gpu=False, threads=1), *arguments, **options)
        pipelines.add(built.pipeline)
        return built

    monkeypatch.setattr(dali_backend.DALIBackend, "_build_pipeline", build_for_the_cpu)
    monkeypatch.setattr(dali_backend, "ReleaseUnusedMemory", lambda: alive_at_release.append(len(pipelines)))
    loader = Loader(HDF5Dataset(path), batch_size=8, transform=CHAIN, backend="dali", device="cuda")
    for _ in itertools.islice(loader, batches_taken):
        assert pipelines or alive_at_release
    assert alive_at_release == [0]


@pytest.mark.parametrize("options", [{}, {"sample_transform": unchanged}])
def test_mps_gets_float32_for_float64(tmp_path, monkeypatch, options):
    x = np.linspace(0, 1, 8)
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=x, z=x * 1j, y=np.arange(8)))
    to = torch.Tensor.to

    def refusing_float64(tensor, target):
        if target != torch.device("mps"):
            return to(tensor, target)
        assert tensor.dtype not in (torch.float64, torch.complex128)
        return tensor

    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.Tensor, "to", refusing_float64)
    with pytest.warns(UserWarning, match="MPS has no"):
        (batch,) = Loader(dataset, batch_size=8, shuffle=False, device="mps", **options)
    expected = {"x": x.astype("f4"), "z": (x * 1j).astype("c8"), "y": np.arange(8)}
    assert_same_on_any_device(batch, {key: torch.from_numpy(values) for key, values in expected.items()})


def with_numbers(sample):
    return sample | {"int": 1, "float": 0.5, "bool": True, "scalar": np.float32(2), "strided": sample["x"][:, ::2]}


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"return_index": True}, id="plain"),
        pytest.param({"transform": [*CHAIN, Resize("x", 5), Cast("x", "bfloat16")]}, id="built_in"),
        pytest.param({"transform": [unchanged, RandomFlip("x"), Normalize("x")]}, id="measured"),
        pytest.param({"transform": CHAIN, "backend": "dali"}, id="dali", marks=needs_dali),
        pytest.param({"sample_transform": with_numbers, "transform": CHAIN}, id="collated"),
        pytest.param({"sample_transform": with_numbers, "num_workers": 1}, id="workers"),
    ],
)
def test_torchs_default_device_changes_no_batch(path, options, threads):
    def batches():
        with Loader(HDF5Dataset(path), batch_size=8, num_threads=threads, **deepcopy(options)) as loader:
            return list(loader)

    with torch.device("meta"):
        under_default_device = batches()
    torch.testing.assert_close(under_default_device, batches(), rtol=0, atol=0)


class Hooked(BatchRecorder):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert batch["x"].is_pinned()
        return batch | {"y": torch.from_numpy(batch["y"].numpy() + 1)}


def running_on_cuda(model, data):
    """A real Trainer, in the state that it has during a test on a GPU."""
    trainer = quiet_trainer()
    trainer.strategy._root_device = CUDA
    trainer.strategy.connect(model)
    trainer.state.status = "running"
    trainer.datamodule = data
    data.trainer = trainer
    return trainer


def test_the_trainers_device_counts_only_while_it_runs(path, cuda):
    data = HDF5DataModule(test=path)
    trainer = running_on_cuda(BatchRecorder(), data)
    kept = data.test_dataloader()
    during = list(kept)
    assert "copy torch.uint8" in cuda.calls
    trainer.state.status = "finished"
    cuda.calls.clear()
    cuda.blocks.clear()
    assert_same_on_any_device([list(kept), list(data.test_dataloader())], [during, during])
    assert not cuda.calls
    assert not cuda.blocks


def test_a_transfer_hook_gets_host_batches(path, cuda):
    data = HDF5DataModule(test=path)
    running_on_cuda(Hooked(), data)
    assert all(cuda.is_pinned(batch["x"]) for batch in data.test_dataloader())
    assert not cuda.calls


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["auto", "cpu"])
@pytest.mark.parametrize("transform", [None, with_odd_strides])
def test_a_fit_on_the_gpu_has_the_batches_of_the_cpu_and_leaves_none_there(path, device, transform):
    data = HDF5DataModule(path, batch_size=8, device=device, transform=transform)
    model = BatchRecorder()
    trainer = quiet_trainer(accelerator="cuda", devices=1, max_epochs=1)
    trainer.fit(model, data)
    assert all(batch["x"].is_cuda for batch in model.batches)
    assert_same_on_any_device(model.batches, list(Loader(HDF5Dataset(path), batch_size=8, transform=transform)))
    assert next(iter(data.train_dataloader()))["x"].is_cpu
    assert next(iter(trainer.train_dataloader))["x"].is_cpu


@pytest.mark.gpu
def test_a_transfer_hook_can_use_numpy_on_the_gpu(path):
    model = Hooked()
    quiet_trainer(accelerator="cuda", devices=1, max_epochs=1).fit(model, HDF5DataModule(path))
    assert sorted(torch.cat([batch["y"] for batch in model.batches]).tolist()) == list(range(1, 44))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("backend", [None, "torch", pytest.param("dali", marks=needs_dali)])
@pytest.mark.parametrize("own_stream", [False, True])
def test_buffers_outlive_a_model_that_lags_far_behind(tmp_path, device, backend, own_stream):
    x = np.random.default_rng(0).integers(0, 256, (512, 3, 128, 128), "u1")
    dataset = HDF5Dataset(write_h5(tmp_path / "large.h5", x=x))
    transform = None if backend is None else [RandomCrop("x", 112), RandomFlip("x"), Cast("x", "int32")]
    options = {"transform": transform, "batch_size": 16, "prefetch": 4}
    copies = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in Loader(dataset, backend=backend or "auto", device=device, **options):
            torch.cuda._sleep(20_000_000)  # the batch is dropped long before the copy below runs
            copies.append({"x": batch["x"].to("cuda", non_blocking=True, copy=True)})
    torch.cuda.synchronize()
    assert_same_on_any_device(copies, list(Loader(dataset, **options)))


@pytest.mark.gpu
def test_a_graph_is_captured_while_reader_threads_copy(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (4096, 3, 64, 64), "u1")
    dataset = HDF5Dataset(write_h5(tmp_path / "large.h5", {"compression": "gzip"}, x=x))
    static = torch.zeros((16, 3, 64, 64), dtype=torch.uint8, device="cuda")
    sums = []
    for batch in Loader(dataset, batch_size=16, shuffle=False, prefetch=8, device="cuda"):
        static.copy_(batch["x"])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total = static.sum()
        graph.replay()
        sums.append(int(total))
    assert sums == x.reshape(len(sums), -1).sum(axis=1).tolist()
