"""DataMonitor under a real Trainer. The clock is the test's own, so that nothing depends on the machine's speed."""

import csv
import time
import warnings
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from support import numbered_h5, warnings_about

from batchloom import DataMonitor, HDF5DataModule, HDF5Dataset, Loader
from batchloom.datamodules import monitor
from batchloom.loading import loader


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(monitor, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(loader, "time", SimpleNamespace(**vars(time) | {"perf_counter": lambda: clock.now}))
    return clock


class Model(LightningModule):
    """A training step takes 3 seconds, and a validation step 100."""

    def __init__(self, clock):
        super().__init__()
        self.clock = clock
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        self.clock.now += 3
        return self.weight * 0

    def validation_step(self, batch):
        self.clock.now += 100

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def taking(clock, seconds):
    def slow(batch):
        clock.now += seconds
        return batch

    return slow


def fit(tmp_path, clock, callback, **data):
    logger = CSVLogger(tmp_path)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(accelerator="cpu", max_epochs=2, val_check_interval=3, logger=logger, callbacks=callback, **quiet)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(Model(clock), **data)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["data/wait_share"]]
    logged = [(float(row["data/samples_per_second"]), float(row["data/wait_share"])) for row in rows]
    return logged, warnings_about("waiting for data", caught)


@pytest.mark.parametrize(("warn_above", "warned"), [(0.2, 1), (0.3, 0), (None, 0)])
def test_rate_and_share_leave_validation_out(tmp_path, clock, warn_above, warned):
    path = numbered_h5(tmp_path / "a.h5", 80)
    data = HDF5DataModule(path, path, batch_size=8, num_threads=0, transform=taking(clock, 1))
    logged, messages = fit(tmp_path, clock, DataMonitor(4, warn_above), datamodule=data)
    assert logged == [(2.0, 0.25)] * 6  # after 4, 8 and 10 batches of each epoch
    assert len(messages) == warned
    assert all("25%" in message and "`num_threads`" in message for message in messages)


def test_a_torch_loader_is_measured_between_the_hooks(tmp_path, clock):
    slow = taking(clock, 1)
    train = torch.utils.data.DataLoader(range(80), 8, collate_fn=lambda rows: slow({"x": torch.tensor(rows)}))
    val = torch.utils.data.DataLoader(range(2))
    logged, messages = fit(tmp_path, clock, DataMonitor(5, 0.2), train_dataloaders=train, val_dataloaders=val)
    assert logged == [(2.0, 0.25)] * 4
    assert len(messages) == 1
    assert "`num_workers`" in messages[0]


@pytest.mark.parametrize(
    ("options", "stage", "on_gpu", "named"),
    [
        pytest.param({"sample_transform": dict}, "gather", False, "`num_workers`", id="per_sample_code"),
        pytest.param({"prefetch": 1}, "decode", False, "`prefetch`", id="little_prefetch"),
        pytest.param({}, "transform", True, "`backend`", id="transforms_for_a_gpu"),
        pytest.param({}, "transform", False, "`num_threads`", id="transforms_for_the_cpu"),
        pytest.param(
            {"memory_limit": "200KiB", "shuffle": False},
            "decode",
            False,
            "`memory_limit` of 312.5KiB",
            id="decoding_again",
        ),
        pytest.param({}, "gather", False, "`batch_size`", id="gathering"),
    ],
)
def test_advice_names_the_option(tmp_path, options, stage, on_gpu, named):
    dataset = HDF5Dataset(numbered_h5(tmp_path / "a.h5", 10_000, chunk=100))
    spent = Counter({f"{stage}_seconds": 5})
    assert named in monitor._advice(Loader(dataset, num_threads=2, **options), spent, on_gpu)


@pytest.mark.parametrize("options", [{"every_n_steps": 0}, {"warn_above": 25}, {"warn_above": "high"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DataMonitor(**options)
