"""The Loader that a DataModule hands out, and descriptions of it for people."""

from dataclasses import dataclass, fields, replace
from typing import Any

from batchloom.callers import lightning_caller
from batchloom.datamodules.trainer_status import is_fitting, is_running
from batchloom.datasets.base import Dataset
from batchloom.errors import listed
from batchloom.loading.batch_source import BatchSource
from batchloom.loading.cursor import Cursor
from batchloom.loading.loader import Loader
from batchloom.loading.open_data import OpenData
from batchloom.loading.options import OPTION_NAMES, plain_option
from batchloom.loading.snapshot import snapshot
from batchloom.loading.split_state import SplitState
from batchloom.loading.statistics.estimator import StatisticsEstimator
from batchloom.sizes import format_bytes
from batchloom.transforms.values import Statistics


def describe_split(split: str, name: str, dataset: Any) -> str:
    """A phrase such as "train has 1,000 samples of ...", for logs and `print`."""
    title = f"{split} {name!r}" if name else split
    count = f"{len(dataset):,} samples" if hasattr(dataset, "__len__") else "a stream"
    shapes = dataset.sample_shapes() if isinstance(dataset, Dataset) else ""
    return f"{title} has {count} of {shapes}" if shapes else f"{title} has {count}"


@dataclass(eq=False, repr=False, kw_only=True)
class ModuleLoader(Loader):
    """A Loader that belongs to a DataModule.

    The module owns its data, its cache and its position, since Lightning often replaces loaders. Before each pass, the
    loader takes over whatever has been assigned on the module.
    """

    module: Any  # None in a pickled copy
    split: str
    name: str

    def _attach(self) -> None:
        module = self.module
        self._split_state = SplitState(
            data=module._data_of(self.split, self.name),
            progress=module._progress_of(self.split, self.name),
        )
        self._trainer_context = replace(module._trainer_context(), predicts=self.split == "predict")
        self._once_logger = module._once_logger

        self._applied_settings = self._snapshot_module()
        self._changes_deferred = False  # whether the module has changes that this loader cannot take over yet
        self._module_training_data: OpenData | None = None
        self._recalled_statistics: dict[int, Statistics] | None = None  # from a checkpoint

    def _training_data(self) -> OpenData | None:
        if self.training:
            return self._split_state.data
        if self.module is not None and not self._changes_deferred:
            self._module_training_data = self.module._data_of("train") if self.module._has("train") else None
        return self._module_training_data

    def _statistics_for(self, steps: list[Any], estimator: StatisticsEstimator) -> dict[int, Statistics]:
        """The statistics from a checkpoint if there are any, and otherwise measured ones."""
        module = self.module
        if module is not None:  # a copy has only those that its original had recalled
            self._recalled_statistics = module._statistics.recall(
                self.training, steps, snapshot_training_inputs=lambda: module._snapshot_inputs("train")
            )

        statistics = self._recalled_statistics
        if not statistics:
            statistics = estimator.statistics_for(steps)

        if module is not None:
            module._statistics.record(self.training, steps, statistics)
        return statistics

    def _source(self) -> BatchSource:
        if self.module is None:
            return super()._source()

        self.module._adopt_hparams()
        self._trainer_context = replace(self._trainer_context, old_defaults=self.module._old_defaults)
        self._apply_module_changes()
        self._drop_device_after_run()
        source = super()._source()
        if self.split == "train":
            self.module._apply_pending_cursor_state(self._progress, source)
        return source

    def _drop_device_after_run(self) -> None:
        """Stop sending batches to the GPU of a Trainer that is done, since it has moved the model back to the host."""
        device = self._trainer_context.device
        if device is not None and device.type != "cpu" and not is_running(self.module.trainer):
            self._trainer_context = replace(self._trainer_context, device=None)

    def _snapshot_module(self) -> dict[str, Any]:
        """A snapshot of each of the module's options by name, and one of this loader's data under its split."""
        settings = {name: snapshot(getattr(self.module, name)) for name in OPTION_NAMES}
        settings[self.split] = snapshot(self.module._data_of(self.split, self.name))
        return settings

    def _changed_names(self, settings: dict[str, Any]) -> list[str]:
        return [name for name, value in settings.items() if value != self._applied_settings[name]]

    def _apply_module_changes(self) -> None:
        """Take over what has changed on the module. An option that was assigned on this loader alone stays."""
        settings = self._snapshot_module()
        changed = self._changed_names(settings)

        self._changes_deferred = bool(changed) and self._trainer_counts_on_old_lengths()
        if self._changes_deferred:
            if not self.module.trainer.reload_dataloaders_every_n_epochs:
                self._split_state.data.warn_once(
                    f"The DataModule's {listed(changed)} changed, and with it the number of batches, but Lightning "
                    "keeps its old loaders. Set Trainer(reload_dataloaders_every_n_epochs=1) for that to take effect."
                )
            return

        for name in changed:
            if name in OPTION_NAMES:
                setattr(self, name, plain_option(getattr(self.module, name)))
        if self.split in changed or "overfit" in changed:
            data = self.module._data_of(self.split, self.name)
            self._split_state = self._split_state.with_data(data)
            self.dataset = data.original
            self.training = self.module._split_to_read(self.split) == "train"
        self._applied_settings = settings

    def _trainer_counts_on_old_lengths(self) -> bool:
        """Whether the module's changes would alter the length of any of its loaders that a running fit holds.

        Then none of them takes the changes over. If only some did, rows could be trained on in one and evaluated in
        another.
        """
        trainer = self.module.trainer
        if not is_fitting(trainer):
            return False
        if lightning_caller("BatchSizeFinder") is not None:  # the Tuner reloads the loaders itself
            return False

        loaders = [self]
        for loader in _loaders_of_fit(trainer):
            if isinstance(loader, ModuleLoader) and loader.module is self.module:
                loaders.append(loader)
        return any(loader._would_change_length() for loader in loaders)

    def _would_change_length(self) -> bool:
        """Find out by making a plain Loader that has the module's changes."""
        if self._latest_source is None:
            return False

        arguments = {field.name: getattr(self, field.name) for field in fields(Loader)}
        for name in self._changed_names(self._snapshot_module()):
            if name in OPTION_NAMES:
                arguments[name] = getattr(self.module, name)
        arguments["dataset"] = self.module._data_of(self.split, self.name).original

        # Transforms have no part in the length, and `Normalize` is slow to measure.
        arguments["transform"] = None
        arguments["eval_transform"] = None

        new_length = Loader(**arguments)._source().steps_from(Cursor())
        old_length = self._latest_source.steps_from(Cursor())
        return new_length != old_length

    def _describe_settings(self) -> str:
        """The length of an epoch, and the values that the automatic options have taken."""
        source = self._source()
        config = source.config
        batch_count = source.steps_from(Cursor())
        batches = "batches" if batch_count is None else f"{batch_count:,} batches"
        order = f"shuffle={source.shuffle_kind()}" if source.shuffle_kind() else "not shuffled"
        return (
            f"{batches} of {config.batch_size}, {order}, backend={source.batch_stage.backend}, "
            f"num_threads={config.threads}, memory_limit={format_bytes(config.memory_limit)}, seed={config.seed}"
        )

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["module"] = None
        state["_trainer_context"] = replace(self._trainer_context, device=None)
        return state


def _loaders_of_fit(trainer: Any) -> list[Any]:
    """The training and validation loaders that a fit has made so far."""
    loaders = []
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):
        if loop._combined_loader is not None:
            loaders += loop._combined_loader.flattened
    return loaders
