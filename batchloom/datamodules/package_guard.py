"""A clear error for mixing `lightning.pytorch` with `pytorch_lightning`, whose classes are unrelated."""

import sys
from typing import ClassVar

from batchloom.callers import module_of

# For each of Lightning's two packages, the module that has batchloom's classes for it.
_BATCHLOOM_MODULES = {"lightning.pytorch": "batchloom", "pytorch_lightning": "batchloom.pytorch_lightning"}


class LightningPackageGuard:
    """A mixin for DataModules and callbacks that raises `TypeError` when the other package's Trainer is given one."""

    _package: ClassVar[str] = "lightning.pytorch"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # The other package calls no hook before its own error, "Expected a parent". It only makes an `isinstance`
        # check that fails, and a failing `isinstance` reads `__class__`.
        caller = sys._getframe(1)
        self._refuse_other_package(module_of(caller))
        return type(self)

    def _check_trainer(self, trainer: object) -> None:
        for trainer_class in type(trainer).__mro__:
            self._refuse_other_package(trainer_class.__module__)

    def _refuse_other_package(self, module_name: str) -> None:
        for package, batchloom_module in _BATCHLOOM_MODULES.items():
            if package != self._package and module_name.startswith(f"{package}."):
                raise TypeError(
                    f"This {type(self).__name__} is for {self._package}, but the Trainer is from {package}. Take "
                    f"batchloom's classes from {batchloom_module}, or the Trainer and the model from {self._package}."
                )
