"""Workers outlive an epoch, never serve stale code or batches, and end with their loader."""

import collections
import contextlib
import functools
import multiprocessing
import os
import random
import signal
import sys
import time
import types

import h5py
import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from support import joined, numbered_h5, numbered_x, reader_threads, values_of
from support.cases import slow
from support.processes import started_python
from support.trainers import quiet_trainer
from support.waiting import PATIENCE_SECONDS
from torch.utils.data import DataLoader, TensorDataset, default_collate, get_worker_info

from batchloom import HDF5DataModule, HDF5Dataset, Loader
from batchloom.sampling.draws import Draws

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:.*returned `None`"),
    pytest.mark.usefixtures("start_method"),
]

ROWS = 600
WIDTH = 200  # so that a batch is too large for the pipe


@pytest.fixture
def path(tmp_path):
    return numbered_h5(tmp_path / "a.h5", ROWS, width=WIDTH)


def with_pid(sample):
    return sample | {"pid": os.getpid(), "draw": np.random.uniform() + random.random() + torch.rand(()).item()}


def loader_of(path, **options):
    return Loader(HDF5Dataset(path), **{"batch_size": 8, "num_workers": 2, "sample_transform": with_pid} | options)


def pids_of(batches):
    return set(joined(batches, "pid").tolist())


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(")")[2].split()[0] != "Z"
    return False


def test_the_same_workers_make_every_epoch_as_the_caller_would(path):
    with loader_of(path) as loader:
        here = loader_of(path, num_workers=0)
        epochs = [list(loader) for _ in range(3)]
        assert not reader_threads()
    assert len(set.union(*map(pids_of, epochs))) == 2
    for batches in epochs:
        assert values_of(batches, "draw") == values_of(here, "draw")
        np.testing.assert_array_equal(joined(batches, "x"), numbered_x(joined(batches, "y"), WIDTH))


@pytest.mark.parametrize("start_method", ["spawn", slow("forkserver")], indirect=True)
def test_workers_need_no_fork(path, start_method):
    expected = joined(Loader(HDF5Dataset(path)), "x")
    with loader_of(path, num_workers=1, sample_transform=dict, collate_fn=default_collate) as loader:
        np.testing.assert_array_equal(joined(loader, "x"), expected)
        workers = multiprocessing.active_children()
        list(loader)
        assert multiprocessing.active_children() == workers != []
    assert not any(worker.is_alive() for worker in workers)


def draw_from_all(sample=None):
    """An odd count of normal numbers, since NumPy and Python make two at a time and keep one."""
    return [random.random(), random.gauss(), np.random.uniform(), np.random.normal(), torch.rand(()).item()]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_sample_draws_as_after_seeding_the_three_generators(workers):
    expected = []
    for seed in Draws(5, 0, np.arange(50), True).child("sample").bits().tolist():
        random.seed(seed)
        np.random.seed([seed % 2**32, seed >> 32])
        torch.manual_seed(seed)
        expected.append(draw_from_all())
    options = {"batch_size": 7, "seed": 5, "num_workers": workers, "collate_fn": list}
    with Loader(list(range(50)), sample_transform=draw_from_all, **options) as loader:
        assert [draws for batch in loader for draws in batch] == expected


class Informed:
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        info = get_worker_info()
        return info.id, info.num_workers, info.seed, torch.get_num_threads()


def test_worker_info_and_turns_are_those_of_torchs_loader():
    expected = list(DataLoader(Informed(), 16, num_workers=2, generator=torch.Generator()))
    with Loader(Informed(), batch_size=16, num_workers=2) as loader:
        torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


def odd_values(samples):
    x = torch.stack([sample[0] for sample in samples])
    parameter = torch.nn.Parameter(x)
    return [
        x,
        parameter,
        x.bfloat16(),
        x.T,
        x[:0].bfloat16(),
        x[:, ::7],
        x.to_sparse(),
        x.numpy(),
        x[:0],
        x.sum(),
        x.repeat(1, 100).share_memory_(),
    ]


def test_any_kind_of_tensor_arrives_and_belongs_to_its_receiver():
    dataset = TensorDataset(torch.rand(40, 400))
    with Loader(dataset, batch_size=8, collate_fn=odd_values, num_workers=1) as loader:
        batches = list(loader)
        list(loader)
    torch.testing.assert_close(batches, list(Loader(dataset, batch_size=8, collate_fn=odd_values)), rtol=0, atol=0)


# Changes between epochs

SCALE = 1
settings = types.ModuleType("settings")


class Mutable:
    """Its samples are the sum of all that a user might change."""

    on_class = 0

    def __init__(self, file):
        self.number = 0
        self.nested = types.SimpleNamespace(options={"deep": [0]})
        self.long_list = [0] * 5000
        self.array = np.zeros(5000)
        self.tensor = torch.zeros(3)
        self.queue = collections.deque([0])
        self.raw = bytearray(3)
        self.rng = np.random.default_rng(0)
        self.python_rng = random.Random(0)
        self.partial = functools.partial(dict, value=0)
        self.file = file
        self.from_file = None
        enclosed = 0
        self.get_enclosed = lambda: enclosed

    def __len__(self):
        return 4

    def helper(self):
        return sum(SCALE + settings.shift for _ in range(1))

    def __getitem__(self, index):
        if self.from_file is None and get_worker_info() is not None:
            self.from_file = self.file.read_text()
        values = [self.number, self.nested.options["deep"][0], self.long_list[-1], self.array[-1], self.tensor[-1]]
        values += [self.queue[-1], self.raw[-1], self.partial()["value"], self.get_enclosed(), self.on_class]
        values += [self.rng.bit_generator.state["state"]["state"] % 999, self.python_rng.getstate()[1][-1]]
        values += [self.helper(), len(self.from_file or self.file.read_text()), len(os.environ.get("EXTRA", ""))]
        return {"sum": float(sum(values)), "pid": os.getpid()}


CHANGES = {
    "attribute": lambda data, patch: setattr(data, "number", 1),
    "nested": lambda data, patch: data.nested.options["deep"].insert(0, 1),
    "end of a list": lambda data, patch: data.long_list.__setitem__(-1, 1),
    "array": lambda data, patch: data.array[-1:].fill(1),
    "tensor through NumPy": lambda data, patch: data.tensor.numpy().fill(1),
    "deque": lambda data, patch: data.queue.append(1),
    "bytes": lambda data, patch: data.raw.__setitem__(-1, 1),
    "generator": lambda data, patch: data.rng.random(),
    "Python's generator": lambda data, patch: data.python_rng.random(),
    "partial": lambda data, patch: data.partial.keywords.update(value=1),
    "closure": lambda data, patch: setattr(data.get_enclosed.__closure__[0], "cell_contents", 1),
    "class attribute": lambda data, patch: patch.setattr(Mutable, "on_class", 1),
    "method": lambda data, patch: patch.setattr(Mutable, "helper", lambda self: 7),
    "global": lambda data, patch: patch.setitem(globals(), "SCALE", 2),
    "member of a module": lambda data, patch: patch.setattr(settings, "shift", 1),
    "file": lambda data, patch: data.file.write_text("longer"),
    "environment": lambda data, patch: patch.setenv("EXTRA", "1"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_epochs_reaches_the_workers(tmp_path, monkeypatch, change):
    settings.shift = 0
    (tmp_path / "a.txt").write_text("text")
    dataset = Mutable(tmp_path / "a.txt")
    with Loader(dataset, num_workers=1) as loader:
        [first], [second] = loader, loader
        assert pids_of([first]) == pids_of([second])
        CHANGES[change](dataset, monkeypatch)
        [third] = loader
    assert third["sum"][0] == dataset[0]["sum"] != first["sum"][0]


def test_a_global_that_only_shares_its_name_with_an_attribute_keeps_the_workers(tmp_path, monkeypatch):
    settings.shift = 0
    (tmp_path / "a.txt").write_text("text")
    with Loader(Mutable(tmp_path / "a.txt"), num_workers=1) as loader:
        pids = pids_of(loader)
        monkeypatch.setitem(globals(), "number", 1)
        assert pids_of(loader) == pids


def test_workers_start_anew_where_there_is_too_much_to_compare():
    samples = [{"y": number} for number in range(30_000)]
    loader = Loader(samples, num_workers=1, shuffle=False, max_batches=1)
    assert joined(loader, "y")[0] == 0
    samples[0]["y"] = 5
    assert joined(loader, "y")[0] == 5


def test_workers_keep_no_lock_on_a_file_that_was_being_written(path, tmp_path):
    with loader_of(path) as loader:
        with h5py.File(tmp_path / "out.h5", "w") as file:
            file["y"] = joined(loader, "y")
        with h5py.File(tmp_path / "out.h5") as file:
            assert len(file["y"]) == ROWS


# Passes that do not run their course


def test_a_pass_that_is_broken_off_leaves_nothing_for_the_next(path):
    with loader_of(path) as loader:
        next(iter(loader))
        loader.set_epoch(1)
        here = loader_of(path, num_workers=0)
        here.set_epoch(1)
        assert values_of(loader, "draw") == values_of(here, "draw")


def test_two_passes_at_once(path):
    with loader_of(path) as loader:
        pairs = list(zip(loader, loader, strict=True))
    expected = values_of(loader_of(path, num_workers=0), "draw")
    for batches in zip(*pairs, strict=True):
        assert values_of(batches, "draw") == expected
        assert not any(map(is_running, pids_of(batches)))


def fails(sample):
    raise ZeroDivisionError("in the user's code")


def fails_with_a_local_class(sample):
    raise type("Local", (Exception,), {})("in the user's code")


def does_not_pickle(sample):
    return lambda: None


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (fails, ZeroDivisionError, r"(?s)in fails\n.*in the user's code"),
        (fails_with_a_local_class, RuntimeError, "Local: in the user's code"),
        (does_not_pickle, Exception, "pickled a batch"),
    ],
)
def test_an_error_comes_at_its_batch_with_its_traceback(path, fault, kind, message):
    def transform(sample):
        return fault(sample) if sample["y"] == 500 else int(sample["y"])

    rows = []
    with loader_of(path, shuffle=False, sample_transform=transform, collate_fn=list) as loader:
        with pytest.raises(kind, match=message):
            rows.extend(row for batch in loader for row in batch)
        assert rows == list(range(496))
        assert next(iter(loader)) == list(range(8))


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, r"worker 0 \(pid \d+\) .* signal 9"),
        (lambda: time.sleep(PATIENCE_SECONDS), TimeoutError, "0.5 s while waiting for a worker to make the batch from"),
    ],
    ids=["killed", "hung"],
)
def test_a_lost_worker_is_an_error_and_is_replaced(path, fault, kind, message):
    others = set(multiprocessing.active_children())
    timeout = 0.5 if kind is TimeoutError else None
    with loader_of(path, sample_transform=lambda sample: fault(), timeout=timeout) as loader:
        with pytest.raises(kind, match=message):
            list(loader)
        assert set(multiprocessing.active_children()) <= others
        loader.sample_transform = with_pid
        loader.timeout = None
        os.kill(min(pids_of(loader)), signal.SIGKILL)
        while len(set(multiprocessing.active_children()) - others) == 2:
            time.sleep(0.01)
        assert len(joined(loader, "y")) == ROWS


# The end of the workers


@pytest.mark.parametrize("ending", ["close", "dropped", "dropped_in_mid_epoch", "no_workers"])
def test_workers_end_with_their_loader(path, ending):
    descriptors = len(os.listdir("/proc/self/fd"))
    loader = loader_of(path)
    pids = pids_of(loader)
    assert all(map(is_running, pids))
    if ending == "close":
        loader.close()
    elif ending == "no_workers":
        loader.num_workers = 0
        list(loader)
    else:
        if ending == "dropped_in_mid_epoch":
            next(iter(loader))
        del loader
    assert not any(map(is_running, pids))
    assert len(os.listdir("/proc/self/fd")) <= descriptors


class Noting(LightningModule):
    def __init__(self):
        super().__init__()
        self.pids = {"train": set(), "val": set()}

    def training_step(self, batch):
        self.pids["train"] |= pids_of([batch])

    def validation_step(self, batch):
        self.pids["val"] |= pids_of([batch])

    def configure_optimizers(self):
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)


def test_each_split_keeps_its_workers_through_a_fit_that_rebuilds_its_loaders(path):
    model = Noting()
    data = HDF5DataModule(
        path, val=0.2, batch_size=60, sample_transform=with_pid, eval_sample_transform=with_pid, num_workers=1
    )
    quiet_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model, data)
    [training], [validation] = model.pids.values()
    assert training != validation
    assert not is_running(training)
    assert not is_running(validation)


PARENT = """
import os, sys
from batchloom import Loader
loader = Loader(list(range(64)), batch_size=2, num_workers=2, sample_transform=lambda sample: os.getpid())
batches = iter(loader)
print(int(next(batches)[0]), int(next(batches)[0]), flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="a lambda needs fork, which is no longer the default")
@pytest.mark.parametrize("ending", [slow("exit"), "killed"])
def test_workers_end_with_their_parent(ending):
    with started_python("-c", PARENT, ending) as parent:
        stdout, stderr = parent.communicate(timeout=4 * PATIENCE_SECONDS)  # the workers hold these pipes too
    assert len(set(stdout.split())) == 2
    assert (parent.returncode, stderr) == (-9 if ending == "killed" else 0, "")


class EpochAware(HDF5DataModule):
    def __init__(self, path):
        super().__init__(path, batch_size=ROWS, sample_transform=self.note_epoch, num_workers=1)

    def note_epoch(self, sample):
        return {"pid": self.trainer.current_epoch}


def test_code_that_looks_at_the_trainer_sees_each_epoch(path):
    model = Noting()
    quiet_trainer(max_epochs=3).fit(model, EpochAware(path))
    assert model.pids["train"] == {0, 1, 2}
