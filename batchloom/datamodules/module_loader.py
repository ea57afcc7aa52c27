"""The Loader that a DataModule hands out, and the words that describe it."""

from dataclasses import dataclass, fields, replace
from typing import Any

from batchloom.callers import lightning_caller
from batchloom.datasets.base import Dataset
from batchloom.errors import listed
from batchloom.loading.batch_source import BatchSource
from batchloom.loading.cursor import Cursor
from batchloom.loading.loader import Loader
from batchloom.loading.open_data import OpenData
from batchloom.loading.options import OPTION_NAMES, plain_option
from batchloom.loading.snapshot import snapshot
from batchloom.loading.statistics.estimator import StatisticsEstimator
from batchloom.sizes import format_bytes
from batchloom.transforms.values import Statistics


def describe_split(split: str, name: str, dataset: Any) -> str:
    title = f"{split} {name!r}" if name else split
    count = f"{len(dataset):,} samples" if hasattr(dataset, "__len__") else "a stream"
    shapes = dataset.sample_shapes() if isinstance(dataset, Dataset) else ""
    return f"{title} has {count} of {shapes}" if shapes else f"{title} has {count}"


@dataclass(eq=False, repr=False, kw_only=True)
class ModuleLoader(Loader):
    """A Loader whose place and cache belong to its DataModule, and which follows what is assigned there."""

    module: Any  # None in a copy
    split: str
    name: str

    def _attach(self) -> None:
        module = self.module
        self._open_data = module._data_of(self.split, self.name)
        self._own_progress = module._progress_of(self.split, self.name)
        self._trainer_context = replace(module._trainer_context(), predicts=self.split == "predict")
        self._once_logger = module._once_logger
        self._followed = self._modules_settings()
        self._measured_data: OpenData | None = None
        self._held_back = False
        self._recalled: dict[int, Statistics] | None = None  # from a checkpoint

    def _modules_settings(self) -> dict[str, Any]:
        settings = {name: snapshot(getattr(self.module, name)) for name in OPTION_NAMES}
        return settings | {self.split: snapshot(self.module._data_of(self.split, self.name))}

    def _training_data(self) -> OpenData | None:
        if self.training:
            return self._open_data
        if self.module is not None and not self._held_back:
            self._measured_data = self.module._data_of("train") if self.module._has("train") else None
        return self._measured_data

    def _statistics_for(self, steps: list[Any], estimator: StatisticsEstimator) -> dict[int, Statistics]:
        if self.module is None:  # a copy has only the numbers that its original had
            return self._recalled or estimator.statistics_for(steps)
        self._recalled = self.module._recall_statistics(self.training, steps)
        statistics = self._recalled or estimator.statistics_for(steps)
        if not self.module._statistics.awaited:
            self.module._statistics.note(self.training, steps, statistics)
        return statistics

    def _source(self) -> BatchSource:
        if self.module is not None:
            self._follow_module()
            self._leave_finished_trainers_device()
        source = super()._source()
        if self.module is not None and self.split == "train":
            self.module._apply_loaded_state(self._progress, source)
        return source

    def _leave_finished_trainers_device(self) -> None:
        """Lightning moves the model back to the host when it is done."""
        device = self._trainer_context.device
        if device is not None and device.type != "cpu" and self.module._running_trainer() is None:
            self._trainer_context = replace(self._trainer_context, device=None)

    def _follow_module(self) -> None:
        """Take over what has changed there. What was assigned on this loader alone stays."""
        settings = self._modules_settings()
        changed = [name for name, value in settings.items() if value != self._followed[name]]
        self._held_back = bool(changed) and self._trainer_counts_on_old_lengths()
        if self._held_back:
            if not self.module.trainer.reload_dataloaders_every_n_epochs:
                self._open_data.warn_once(
                    f"The DataModule's {listed(changed)} changed, and with it the number of batches, but Lightning "
                    "keeps its old loaders. Set Trainer(reload_dataloaders_every_n_epochs=1) for that to take effect."
                )
            return
        for name in changed:
            if name in OPTION_NAMES:
                setattr(self, name, plain_option(getattr(self.module, name)))
        if self.split in changed or "overfit" in changed:
            data = self.module._data_of(self.split, self.name)
            self._replace_data(data)
            self.dataset = data.original
            self.training = self.module._source_split(self.split) == "train"
        self._followed = settings

    def _trainer_counts_on_old_lengths(self) -> bool:
        """All its loaders follow or none, or rows could be trained on in one and evaluated in another."""
        trainer = self.module._fitting_trainer()
        if trainer is None or lightning_caller("BatchSizeFinder") is not None:  # the Tuner reloads by itself
            return False
        loops = (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop)
        in_use = [
            each for loop in loops if loop._combined_loader is not None for each in loop._combined_loader.flattened
        ]
        siblings = [each for each in in_use if isinstance(each, ModuleLoader) and each.module is self.module]
        return any(loader._would_change_length() for loader in [self, *siblings])

    def _would_change_length(self) -> bool:
        if self._latest_source is None:
            return False
        settings = self._modules_settings()
        changed = [name for name in OPTION_NAMES if settings[name] != self._followed[name]]
        arguments = {field.name: getattr(self, field.name) for field in fields(Loader)}
        arguments |= {name: getattr(self.module, name) for name in changed}
        arguments |= {"transform": None, "eval_transform": None}  # no part of the length, and slow to measure
        arguments |= {"dataset": self.module._data_of(self.split, self.name).original}
        return Loader(**arguments)._source().steps_from(Cursor()) != self._latest_source.steps_from(Cursor())

    def _choices(self) -> str:
        source = self._source()
        config = source.config
        steps = source.steps_from(Cursor())
        batches = "batches" if steps is None else f"{steps:,} batches"
        order = f"shuffle={source.shuffle_kind()}" if source.shuffle_kind() else "not shuffled"
        return (
            f"{batches} of {config.batch_size}, {order}, backend={source.batch_stage.backend}, "
            f"num_threads={config.threads}, memory_limit={format_bytes(config.memory_limit)}, seed={config.seed}"
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "module": None,
            "_trainer_context": replace(self._trainer_context, device=None),
        }
