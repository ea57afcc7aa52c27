"""Choosing the back end that runs the operations of the built-in transforms: torch or DALI."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch

from batchloom.transforms import torch_backend
from batchloom.transforms.base import Transform
from batchloom.transforms.chain import name_of
from batchloom.transforms.gpu import DeferredOps
from batchloom.transforms.planning import BatchContext, FieldOps
from batchloom.transforms.values import Cast


class UnsupportedByDALI(Exception):
    """DALI cannot run some operations on a batch. The torch back end can take over."""


class Backend:
    """Chooses the back end for a list of transforms, logs the reason, and runs each field's operations on it.

    If DALI was chosen automatically and then meets data that it cannot handle, torch takes over for good.

    Attributes:
        name: The back end in use, "torch" or "dali".
    """

    def __init__(
        self,
        requested: str,
        steps: Sequence[Any],
        device: torch.device | None,
        threads: int,
        log: Callable[[str], None],
    ) -> None:
        self._requested = requested
        self._gpu = device if device is not None and device.type == "cuda" else None
        self._log = log

        self.name, reason = choose_backend(requested, steps, device)
        self._dali = None
        if self.name == "dali":
            from batchloom.transforms.dali_backend import DALIBackend  # DALI is optional

            self._dali = DALIBackend(self._gpu is not None, threads)
        had_choice = (self._gpu is not None and steps) or self.name == "dali"
        if had_choice and device is not None:  # before a Trainer is attached, the choice is not final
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
                if self._requested == "dali":
                    raise _refusal(obstacle) from obstacle.__cause__
                self.name = "torch"
                self._dali = None
                self._log_choice(obstacle)
            dali.release()

        device_ops = torch_backend.device_ops(field_ops) if is_last and self._gpu is not None else []
        host_ops = field_ops.ops[: len(field_ops.ops) - len(device_ops)]
        values = torch_backend.run(field_ops.values, host_ops, field_ops.stacked, context.threads, context.buffers)
        if device_ops and isinstance(values, torch.Tensor):
            return DeferredOps(values, device_ops)
        return values

    def release(self) -> None:
        """Free the memory that a pass has used."""
        if self._dali is not None:
            self._dali.release()

    def _log_choice(self, reason: object) -> None:
        self._log(f"batchloom uses the {self.name} back end on {self._gpu or 'cpu'}: {reason}.")


def choose_backend(requested: str, steps: Sequence[Any], device: torch.device | None) -> tuple[str, str]:
    """Return "torch" or "dali", and the reason for the log.

    Args:
        requested: The `backend` option.
        steps: The transforms, built-in ones and functions.
        device: Where batches go, or None without a Trainer.
    """
    if requested == "dali":
        require_dali("backend='dali'")
        if obstacle := _dali_obstacle(steps):
            raise _refusal(obstacle)
    if requested != "auto":
        return requested, f"backend={requested!r} was set"

    if device is None:
        return "torch", "there is no Trainer"
    if device.type != "cuda":
        return "torch", f"batches go to {device.type}, not CUDA"
    if not steps:
        return "torch", "there are no transforms for DALI to run"
    if obstacle := _dali_obstacle(steps):
        return "torch", obstacle
    if absence := dali_absence():
        return "torch", absence
    return "dali", "the accelerator is CUDA, and DALI can run every transform"


def dali_absence() -> str | None:
    """Why DALI cannot be imported, or None if it can."""
    try:
        import_module("nvidia.dali")
    except Exception as error:  # a broken install fails in many ways
        is_missing = isinstance(error, ModuleNotFoundError) and error.name in ("nvidia", "nvidia.dali")
        return "DALI is not installed" if is_missing else f"DALI does not import ({error})"
    return None


def require_dali(feature: str) -> None:
    """Raise an `ImportError` that says how to install DALI, if it cannot be imported. `feature` is what needs it."""
    if absence := dali_absence():
        raise ImportError(
            f"{feature} needs NVIDIA DALI, but {absence}. Run `pip install nvidia-dali-cuda120`, "
            "or `pip install '.[dali]'` in batchloom's folder. For CUDA 13: `nvidia-dali-cuda130`, or `.[dali-cuda13]`."
        )


def _refusal(obstacle: object) -> ValueError:
    """The error for `backend="dali"` where DALI cannot run the transforms."""
    return ValueError(f"backend='dali' does not work here: {obstacle}. Set backend='auto' or 'torch'.")


def _dali_obstacle(steps: Sequence[Any]) -> str | None:
    """Why DALI cannot run these transforms, as far as that shows without a batch."""
    for step in steps:
        if not isinstance(step, Transform):
            return f"DALI cannot run the Python transform {name_of(step)}"
        if isinstance(step, Cast) and step.dtype == "bfloat16":
            return f"DALI cannot run {step} to bfloat16"
    return None
