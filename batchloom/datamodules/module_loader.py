"""The Loader that a DataModule hands out, and the words that describe it."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.loading.feed import Setting
from batchloom.loading.loader import Loader
from batchloom.loading.progress import Place
from batchloom.sizes import format_bytes


def describe_split(split: str, name: str, dataset: Any) -> str:
    shapes = dataset.sample_shapes() if isinstance(dataset, Dataset) else ""
    count = f"{len(dataset):,} samples" if hasattr(dataset, "__len__") else "a stream"
    return f"{split}{f' {name!r}' * bool(name)} has {count}{' of ' * bool(shapes)}{shapes}"


@dataclass(eq=False, repr=False, kw_only=True)
class ModuleLoader(Loader):
    """A Loader whose place and cache belong to its DataModule."""

    setting: Setting
    module: Any  # a weak reference

    def _new_setting(self) -> Setting:
        return self.setting

    def __iter__(self) -> Iterator[Any]:
        if self.training and self._outdated() and self.setting.first_time("outdated"):
            warnings.warn(
                "The DataModule's batch size or data was changed, but Lightning keeps its old loader. "
                "Set Trainer(reload_dataloaders_every_n_epochs=1) for the change to take effect.",
                stacklevel=2,
            )
        return super().__iter__()

    def _outdated(self) -> bool:
        module = self.module and self.module()
        trainer = module and module._fitting_trainer()
        if not trainer or trainer.reload_dataloaders_every_n_epochs:
            return False
        resized = (module.batch_size, module.global_batch_size) != (self.batch_size, self.global_batch_size)
        return resized or module._split("train").get("") is not self.dataset

    def _choices(self) -> str:
        feed = self._feed()
        steps, order = feed.steps_from(Place()), feed.shuffle_kind()
        return (
            f"{'' if steps is None else f'{steps:,} '}batches of {-(-feed.step_size // feed.world_size)}, "
            f"{f'shuffle={order}' if order else 'not shuffled'}, backend={feed.finisher.backend}, "
            f"num_threads={feed.threads}, memory_limit={format_bytes(feed.limit)}, seed={feed.seed}"
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"module": None}
