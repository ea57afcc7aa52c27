"""A callback that tells whether training waits for its data, and what to change if it does."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from batchloom.datamodules.loader import Loader
from batchloom.datasets.base import Dataset
from batchloom.errors import check_integer
from batchloom.sizes import format_bytes, parse_bytes
from batchloom.transforms.chain import Chain

# The least time that a warning is based on. Over less, starting threads and filling the cache would look like slow
# loading.
_MIN_SECONDS_FOR_WARNING = 10.0

_STAGES = ("gather", "read", "decode", "transform")  # `Loader.stats` has the seconds of each


class DataMonitor(Callback):
    """Logs how fast training gets its samples, and warns if it waits for them.

    It logs `data/samples_per_second` and `data/wait_share`, the fraction of the time that is spent waiting for a batch.
    Both are measured on rank 0, and the rate is multiplied by the number of ranks. Validation is left out of both. It
    works with any loader.

    Args:
        every_n_steps: Batches between two log entries. By default, the Trainer's `log_every_n_steps`.
        warn_above: The `data/wait_share` above which it warns, once, and names an option to change. None never warns.

    Attributes:
        latest: The two figures by name, as they were last logged.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from batchloom import DataMonitor, HDF5DataModule
        >>> from batchloom.demos import digits
        >>> from batchloom.models.classifier import Classifier
        >>> data = HDF5DataModule(digits.path())
        >>> monitor = DataMonitor(every_n_steps=2)
        >>> quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(callbacks=[monitor], max_steps=2, devices=1, **quiet)
        >>> trainer.fit(Classifier.for_data(data), data)
        >>> sorted(monitor.latest)
        ['data/samples_per_second', 'data/wait_share']
    """

    def __init__(self, every_n_steps: int | None = None, warn_above: float | None = 0.25) -> None:
        check_integer("every_n_steps", every_n_steps, optional=True)
        if warn_above is not None and not (isinstance(warn_above, int | float) and 0 <= warn_above <= 1):
            raise ValueError(f"warn_above={warn_above!r} is not valid. Give a share from 0 to 1, or None.")
        self.every_n_steps = every_n_steps
        self.warn_above = warn_above
        self.latest: dict[str, float] = {}

        # An interval is the time between two log entries.
        self._totals_at_interval_start: dict[str, float] = {}
        self._batches_in_interval = 0

        # A loader of another kind has no `stats`, so the hooks count its samples and the waiting.
        self._counted_by_hooks: Counter[str] = Counter()
        self._waiting_since = 0.0

        self._validation_start = 0.0
        self._validation_seconds = 0.0

        self._since_last_check: Counter[str] = Counter()  # the sum of the intervals that no warning has looked at yet
        self._has_warned = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start measuring. A run that resumes in mid-epoch has no `on_train_epoch_start`."""
        self._start_measuring(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start measuring anew, so that the time between epochs does not count."""
        self._start_measuring(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop the clock."""
        self._validation_start = perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Let the clock go on."""
        self._validation_seconds += perf_counter() - self._validation_start

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Count the batch and the wait for it, unless the loader is batchloom's and does that itself."""
        if _batchloom_loader(trainer) is None:
            wait_seconds = self._training_clock() - self._waiting_since
            self._counted_by_hooks.update({"wait_seconds": wait_seconds, "samples": _sample_count(batch)})

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Log the figures after every `every_n_steps` batches."""
        interval_length = self.every_n_steps
        if interval_length is None:
            interval_length = trainer.log_every_n_steps  # type: ignore[attr-defined]

        self._batches_in_interval += 1
        if self._batches_in_interval == interval_length:
            self._log_interval(trainer)
        self._waiting_since = self._training_clock()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log the figures of the batches since the last entry."""
        if self._batches_in_interval:
            self._log_interval(trainer)

    def _training_clock(self) -> float:
        """A time in seconds that stands still during validation."""
        return perf_counter() - self._validation_seconds

    def _start_measuring(self, trainer: Trainer) -> None:
        self._start_interval(trainer)
        self._waiting_since = self._training_clock()

    def _start_interval(self, trainer: Trainer) -> None:
        self._totals_at_interval_start = self._totals(trainer)
        self._batches_in_interval = 0

    def _totals(self, trainer: Trainer) -> dict[str, float]:
        """The loader's counts and times so far, and the clock under "time"."""
        loader = _batchloom_loader(trainer)
        stats = self._counted_by_hooks if loader is None else loader.stats()
        totals: dict[str, float] = {name: value for name, value in stats.items() if type(value) in (int, float)}
        totals["time"] = self._training_clock()
        return totals

    def _log_interval(self, trainer: Trainer) -> None:
        """Log the interval that ends now, and start the next."""
        totals_before = self._totals_at_interval_start
        self._start_interval(trainer)
        totals_now = self._totals_at_interval_start
        interval = {name: total - totals_before.get(name, 0) for name, total in totals_now.items()}
        if interval["time"] <= 0:
            return

        self.latest = {
            "data/samples_per_second": interval["samples"] * trainer.world_size / interval["time"],
            "data/wait_share": _wait_share(interval),
        }
        if trainer.is_global_zero:
            last_step = max(0, trainer.global_step - 1)
            for logger in trainer.loggers:
                logger.log_metrics(self.latest, step=last_step)
            self._warn_if_waiting(trainer, interval)

    def _warn_if_waiting(self, trainer: Trainer, interval: Mapping[str, float]) -> None:
        self._since_last_check.update(interval)
        if self._since_last_check["time"] < _MIN_SECONDS_FOR_WARNING:
            return
        recent = self._since_last_check
        self._since_last_check = Counter()

        wait_share = _wait_share(recent)
        if self.warn_above is None or wait_share <= self.warn_above or self._has_warned:
            return
        self._has_warned = True

        on_gpu = trainer.strategy.root_device.type == "cuda"
        advice = _advice(_batchloom_loader(trainer), recent, on_gpu)
        warnings.warn(f"Training spends {wait_share:.0%} of its time waiting for data. {advice}", stacklevel=2)


def _wait_share(interval: Mapping[str, float]) -> float:
    return min(1.0, interval["wait_seconds"] / interval["time"])


def _batchloom_loader(trainer: Trainer) -> Loader | None:
    loader = trainer.train_dataloader
    return loader if isinstance(loader, Loader) else None


def _sample_count(batch: Any) -> int:
    """The length of the first tensor or list of strings in a batch, at any depth. 0 if it has none."""
    if isinstance(batch, Mapping):
        return _first_sample_count(batch.values())
    if isinstance(batch, list | tuple):
        is_text = len(batch) > 0 and isinstance(batch[0], str)
        return len(batch) if is_text else _first_sample_count(batch)

    shape: Any = getattr(batch, "shape", ())
    return int(shape[0]) if len(shape) else 0


def _first_sample_count(parts: Iterable[Any]) -> int:
    for part in parts:
        count = _sample_count(part)
        if count:
            return count
    return 0


def _advice(loader: Loader | None, interval: Mapping[str, float], on_gpu: bool) -> str:
    """Say which option to change, from the seconds that each stage of the loader took in `interval`."""
    if loader is None:
        return "Raise the loader's `num_workers`."
    has_function_for_samples = loader.sample_transform or loader.collate_fn or Chain(loader.transform).middle
    if has_function_for_samples or not isinstance(loader.dataset, Dataset):
        return f"Python code runs for each sample: raise `num_workers` from {loader.num_workers}."

    stats = loader.stats()
    more_threads = f"raise `num_threads` from {stats['threads']} if cores are free"
    if not stats["threads"]:
        return f"Nothing is read ahead: {more_threads}."
    if loader.prefetch is not None and loader.prefetch <= stats["threads"]:
        return f"Threads stand idle: raise `prefetch` from {loader.prefetch}, or leave it unset."

    slowest_stage = max(_STAGES, key=lambda stage: interval[f"{stage}_seconds"])
    if slowest_stage == "transform":
        if on_gpu and stats["backend"] == "torch":
            return f"Transforms take the most time: set `backend` to dali, or {more_threads}."
        return f"Transforms take the most time: {more_threads}."

    # The time of gathering includes the reading and decoding that it had to do itself, so they are held against half.
    read_and_decode_seconds = interval["read_seconds"] + interval["decode_seconds"]
    if read_and_decode_seconds <= interval["gather_seconds"] / 2:
        return f"Putting batches together takes the most time: {more_threads}, or raise `batch_size`."

    advice = f"Reading and decoding take the most time: {more_threads}."
    data_bytes = sum(field.nbytes for field in loader.dataset._fields())
    if data_bytes > parse_bytes(loader.memory_limit):
        advice += f" A `memory_limit` of {format_bytes(data_bytes)} keeps the data in memory from the second epoch on."
    return advice
