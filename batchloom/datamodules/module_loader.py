"""The Loader that a DataModule hands out."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from batchloom.loading.feed import Setting
from batchloom.loading.loader import Loader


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

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"module": None}
