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
        module = self.module and self.module()
        sizes = ("batch_size", "global_batch_size", "eval_batch_size")
        stale = module is not None and any(getattr(module, size) != getattr(self, size) for size in sizes)
        if stale and self.training and module._fitting_trainer() and self.setting.first_time("stale size"):
            warnings.warn(
                "The DataModule's batch size was changed, but Lightning keeps its old loader. "
                "Set Trainer(reload_dataloaders_every_n_epochs=1) for the change to take effect.",
                stacklevel=2,
            )
        return super().__iter__()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"module": None}
