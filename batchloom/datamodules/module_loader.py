"""The Loader that a DataModule hands out."""

from dataclasses import dataclass, replace
from typing import Any

from batchloom.datamodules.lightning_internals import loaders_of_run
from batchloom.datamodules.loader import Loader
from batchloom.datamodules.ranks import context_of_trainer, is_fitting, with_device_of
from batchloom.errors import listed
from batchloom.loading.batch_source import BatchSource
from batchloom.loading.cursor import Cursor
from batchloom.loading.loader import BaseLoader
from batchloom.loading.open_data import OpenData
from batchloom.loading.options import OPTION_NAMES, plain_option
from batchloom.loading.run_config import TrainerContext
from batchloom.loading.snapshot import Derived, Spec
from batchloom.sizes import format_bytes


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
        self._data = module._data_of(self.split, self.name)
        self._progress = module._progress_of(self.split, self.name)
        self._statistics = module._statistics
        self._once_logger = module._once_logger

        self._taken_over: Derived[None] = Derived(spec=self._spec_of_module())
        self._changes_deferred = False  # whether the module has changes that this loader cannot take over yet
        self._module_training_data: OpenData | None = None
        self._old_defaults = module._old_defaults

    def _reset_process_attributes(self) -> None:
        super()._reset_process_attributes()
        if self.module is not None:  # like any other, that source is built again if anything has changed since
            self._built = self.module._checked_sources.pop((self.split, self.name), self._built)

    def _training_data(self) -> OpenData | None:
        if self.training:
            return self._data
        if self.module is not None and not self._changes_deferred:
            self._module_training_data = self.module._data_of("train") if self.module._has("train") else None
        return self._module_training_data

    def _context(self) -> TrainerContext:
        trainer = None if self.module is None else self.module._running_trainer()
        context = super()._context() if trainer is None else with_device_of(trainer, context_of_trainer(trainer))
        return replace(context, in_module=True, predicts=self.split == "predict", old_defaults=self._old_defaults)

    def _source(self) -> BatchSource:
        if self.module is None:
            return super()._source()

        self.module._adopt_hparams()
        self.module._drop_outdated_statistics()
        self._old_defaults = self.module._old_defaults
        self._take_over_changes()
        source = super()._source()
        if self.split == "train":
            self.module._apply_pending_cursor_state(self._progress, source)
        return source

    def _spec_of_module(self) -> Spec:
        """The module's options, and this loader's data under the name of its split."""
        options = {name: getattr(self.module, name) for name in OPTION_NAMES}
        return options | {self.split: self.module._data_of(self.split, self.name)}

    def _take_over_changes(self) -> None:
        """An option that was assigned on this loader alone stays."""
        spec = self._spec_of_module()
        changed = self._taken_over.changes(spec)
        self._changes_deferred = bool(changed) and self._trainer_counts_on_old_lengths()
        if self._changes_deferred and not self.module.trainer.reload_dataloaders_every_n_epochs:
            self._data.warn_once(
                f"The DataModule's {listed(changed)} changed, and with it the number of batches, but Lightning "
                "keeps its old loaders. Set Trainer(reload_dataloaders_every_n_epochs=1) for that to take effect."
            )
        if self._changes_deferred or not changed:
            return

        for name in changed:
            if name in OPTION_NAMES:
                setattr(self, name, plain_option(spec[name]))
        if self.split in changed or "overfit" in changed:
            self._replace_data(spec[self.split])
            self.dataset = self._data.original
            self.training = self.module._split_to_read(self.split) == "train"
        self._taken_over.accept(spec)

    def _trainer_counts_on_old_lengths(self) -> bool:
        """Whether the module's changes would alter the length of any of its loaders that a running fit holds.

        Then none of them takes the changes over. If only some did, rows could be trained on in one and evaluated in
        another.
        """
        if not is_fitting(self.module.trainer) or self.module._is_being_tuned():  # the Tuner reloads the loaders itself
            return False
        loaders = [self]
        for loader in loaders_of_run(self.module.trainer):
            if isinstance(loader, ModuleLoader) and loader.module is self.module:
                loaders.append(loader)
        return any(loader._would_change_length() for loader in loaders)

    def _would_change_length(self) -> bool:
        """Find out by making a plain loader that has the module's changes."""
        source = self._built.value
        if source is None:
            return False

        spec = self._spec_of_module()
        options = self._shared_options()
        options |= {name: spec[name] for name in self._taken_over.changes(spec) if name in OPTION_NAMES}
        options |= {"transform": None, "eval_transform": None}  # they have no part in the length, and may measure
        options |= {"rank": source.config.rank, "world_size": source.config.world_size, "training": self.training}
        changed = BaseLoader(spec[self.split].original, **options)
        return changed._source().steps_from(Cursor()) != source.steps_from(Cursor())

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
        return super().__getstate__() | {"module": None}
