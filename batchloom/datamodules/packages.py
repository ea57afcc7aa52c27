"""`lightning.pytorch` and `pytorch_lightning` have unrelated classes. Mixing them gets an error that says so."""

import sys
from typing import ClassVar

from batchloom.callers import module_of

_OUR_MODULE_FOR = {"lightning.pytorch": "batchloom", "pytorch_lightning": "batchloom.pytorch_lightning"}


class ForOnePackage:
    _package: ClassVar[str] = "lightning.pytorch"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A failing `isinstance` is all that the other package does before its own "Expected a parent".
        self._refuse_other_package(module_of(sys._getframe(1)))
        return type(self)

    def _refuse_other_package(self, module: str) -> None:
        for package, ours in _OUR_MODULE_FOR.items():
            if package != self._package and module.startswith(f"{package}."):
                raise TypeError(
                    f"This {type(self).__name__} is for {self._package}, but the Trainer is from {package}. "
                    f"Take batchloom's classes from {ours}, or the Trainer and the model from {self._package}."
                )

    def _check_trainer(self, trainer: object) -> None:
        for kind in type(trainer).__mro__:
            self._refuse_other_package(kind.__module__)
