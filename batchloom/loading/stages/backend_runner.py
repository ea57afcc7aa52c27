"""Running the operations of the built-in transforms on a back end: torch or DALI."""

from typing import TYPE_CHECKING, Any

import torch

from batchloom.loading.devices.nested import DeferredOps
from batchloom.loading.once_logger import LogOnce
from batchloom.loading.run_config import RunConfig
from batchloom.transforms import torch_backend
from batchloom.transforms.backends import UnsupportedByDALI, choose_backend, refusal
from batchloom.transforms.planning import BatchContext, FieldOps

if TYPE_CHECKING:
    from batchloom.transforms.dali_backend import DALIBackend


class BackendRunner:
    """Chooses the back end for a list of transforms, logs the reason, and runs each field's operations on it.

    If DALI was chosen automatically and then meets data that it cannot handle, torch takes over for good.

    Attributes:
        name: The back end in use, "torch" or "dali".
    """

    def __init__(self, config: RunConfig, steps: list[Any], log_once: LogOnce) -> None:
        self._destination = config.destination
        self._dali_is_required = config.options.backend == "dali"
        self._log_once = log_once

        self.name, reason = choose_backend(config.options.backend, steps, self._destination.device)
        self._dali = _dali_backend(config) if self.name == "dali" else None
        if self._destination.device is not None:  # before a Trainer is attached, the choice is not final
            self._log_choice(reason)

    def run(self, field_ops: FieldOps, is_last: bool, context: BatchContext) -> Any:
        """A field's values after its operations. Safe from any thread.

        `is_last` says that no function of the user's follows. Only then may operations be left for the GPU, as
        `DeferredOps`: users' functions always get host tensors, so that they run the same with and without one.
        """
        dali = self._dali  # read once, since another thread may fall back to torch
        if dali is not None and field_ops.ops:
            try:
                return dali.run(field_ops)
            except UnsupportedByDALI as obstacle:
                self._fall_back_to_torch(obstacle)

        device_ops = torch_backend.device_ops(field_ops) if is_last and self._destination.on_gpu else []
        host_ops = field_ops.ops[: len(field_ops.ops) - len(device_ops)]
        values = torch_backend.run(field_ops.values, host_ops, field_ops.stacked, context.threads, context.buffers)
        if device_ops and isinstance(values, torch.Tensor):
            return DeferredOps(values, device_ops)
        return values

    def release(self) -> None:
        """Free the memory that a pass has used."""
        if self._dali is not None:
            self._dali.release()

    def _fall_back_to_torch(self, obstacle: UnsupportedByDALI) -> None:
        if self._dali_is_required:
            raise refusal(obstacle) from obstacle.__cause__
        self.name = "torch"
        self._dali = None
        self._log_choice(obstacle)

    def _log_choice(self, reason: object) -> None:
        device = self._destination.device if self._destination.on_gpu else "cpu"
        self._log_once(f"batchloom uses the {self.name} back end on {device}: {reason}.")


def _dali_backend(config: RunConfig) -> "DALIBackend":
    from batchloom.transforms.dali_backend import DALIBackend  # DALI is optional

    gpu = config.destination.gpu
    device_id = None
    if gpu is not None and config.destination.on_gpu:
        device_id = 0 if gpu.index is None else gpu.index
    return DALIBackend(device_id, config.threads)
