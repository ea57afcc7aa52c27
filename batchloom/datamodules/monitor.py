"""A callback that tells whether training waits for its data, and what to change if it does."""

import warnings
from collections import Counter
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from batchloom.datamodules.packages import ForOnePackage
from batchloom.datasets.base import Dataset
from batchloom.errors import check_integer
from batchloom.loading.loader import Loader
from batchloom.sizes import format_bytes, parse_bytes

_SECONDS_TO_JUDGE = 10.0  # over less, starting threads and filling the cache would pass for slow loading


class DataMonitor(ForOnePackage, Callback):
    """Logs `data/samples_per_second` and `data/wait_share` in training. It works with any loader.

    The figures are those of rank 0, the rate multiplied by the ranks. Validation is left out of both.

    Args:
        every_n_steps: Batches between two log entries. By default, the Trainer's `log_every_n_steps`.
        warn_above: The share of time spent waiting from which it warns, once, naming an option. None never warns.
    """

    def __init__(self, every_n_steps: int | None = None, warn_above: float | None = 0.25) -> None:
        check_integer("every_n_steps", every_n_steps, optional=True)
        if warn_above is not None and not (isinstance(warn_above, int | float) and 0 <= warn_above <= 1):
            raise ValueError(f"warn_above={warn_above!r} is not valid. Give a share from 0 to 1, or None.")
        self.every_n_steps, self.warn_above = every_n_steps, warn_above
        self.latest: dict[str, float] = {}  # what was logged last
        self._own: Counter[str] = Counter()  # what the hooks see, for loaders that count nothing
        self._before: dict[str, float] = {}
        self._unjudged: Counter[str] = Counter()
        self._batches, self._warned = 0, False
        self._validating_since = self._validated = self._idle_since = 0.0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer)  # a run that resumes in mid-epoch has no `on_train_epoch_start`

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating_since = perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated += perf_counter() - self._validating_since

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if _our_loader(trainer) is None:
            self._own.update({"wait_seconds": self._clock() - self._idle_since, "samples": _samples_in(batch)})

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batches += 1
        if self._batches == (self.every_n_steps or trainer.log_every_n_steps):  # type: ignore[attr-defined]
            self._report(trainer)
        self._idle_since = self._clock()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches:
            self._report(trainer)

    def _clock(self) -> float:
        return perf_counter() - self._validated

    def _begin(self, trainer: Trainer) -> None:
        self._before, self._batches, self._idle_since = self._totals(trainer), 0, self._clock()

    def _totals(self, trainer: Trainer) -> dict[str, float]:
        loader = _our_loader(trainer)
        counts = self._own if loader is None else loader.stats()
        return {name: value for name, value in counts.items() if type(value) in (int, float)} | {"time": self._clock()}

    def _report(self, trainer: Trainer) -> None:
        before, self._before, self._batches = self._before, self._totals(trainer), 0
        spent = {name: value - before.get(name, 0) for name, value in self._before.items()}
        if spent["time"] <= 0:
            return
        self.latest = {
            "data/samples_per_second": spent["samples"] * trainer.world_size / spent["time"],
            "data/wait_share": min(1.0, spent["wait_seconds"] / spent["time"]),
        }
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.log_metrics(self.latest, step=max(0, trainer.global_step - 1))
            self._judge(trainer, spent)

    def _judge(self, trainer: Trainer, spent: Mapping[str, float]) -> None:
        self._unjudged.update(spent)
        if self._unjudged["time"] < _SECONDS_TO_JUDGE:
            return
        recent, self._unjudged = self._unjudged, Counter()
        share = min(1.0, recent["wait_seconds"] / recent["time"])
        if self.warn_above is not None and share > self.warn_above and not self._warned:
            self._warned = True
            advice = _advice(_our_loader(trainer), recent, trainer.strategy.root_device.type == "cuda")
            warnings.warn(f"Training spends {share:.0%} of its time waiting for data. {advice}", stacklevel=2)


def _our_loader(trainer: Trainer) -> Loader | None:
    loader = trainer.train_dataloader
    return loader if isinstance(loader, Loader) else None


def _samples_in(batch: Any) -> int:
    """The length of the first tensor or list of strings."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif isinstance(batch, list | tuple) and batch and isinstance(batch[0], str):
        return len(batch)
    if isinstance(batch, list | tuple):
        return next(filter(None, map(_samples_in, batch)), 0)
    return int(batch.shape[0]) if len(getattr(batch, "shape", ())) else 0


def _advice(loader: Loader | None, spent: Mapping[str, float], on_gpu: bool) -> str:
    if loader is None:
        return "Raise the loader's `num_workers`."
    if loader.sample_transform or loader.collate_fn or not isinstance(loader.dataset, Dataset):
        return f"Python code runs for each sample: raise `num_workers` from {loader.num_workers}."
    stats = loader.stats()
    threads = f"raise `num_threads` from {stats['threads']} if cores are free"
    if not stats["threads"]:
        return f"Nothing is read ahead: {threads}."
    if loader.prefetch is not None and loader.prefetch <= stats["threads"]:
        return f"Threads stand idle: raise `prefetch` from {loader.prefetch}, or leave it unset."
    slowest = max(("gather", "read", "decode", "transform"), key=lambda stage: spent[f"{stage}_seconds"])
    if slowest == "transform":
        use_dali = on_gpu and stats["backend"] == "torch"
        return f"Transforms take the most time: {'set `backend` to dali, or ' * use_dali}{threads}."
    size = sum(field.nbytes for field in loader.dataset._fields())
    # Gathering includes the reading and decoding that it had to do itself.
    fetching = spent["read_seconds"] + spent["decode_seconds"] > spent["gather_seconds"] / 2
    if fetching and size > parse_bytes(loader.memory_limit):
        keep = f"`memory_limit` of {format_bytes(size)} keeps the data in memory from the second epoch on"
        return f"Reading and decoding take the most time: {threads}. A {keep}."
    if fetching:
        return f"Reading and decoding take the most time: {threads}."
    return f"Putting batches together takes the most time: {threads}, or raise `batch_size`."
