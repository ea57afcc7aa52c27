"""Choosing the back end that runs the transforms: torch or DALI."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch

from batchloom.transforms.base import Transform
from batchloom.transforms.chain import name_of
from batchloom.transforms.values import Cast


class UnsupportedByDALI(Exception):
    """DALI cannot run some operations on a batch. The torch back end can take over."""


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
            raise refusal(obstacle)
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


def refusal(obstacle: object) -> ValueError:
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
