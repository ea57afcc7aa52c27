"""Choosing between torch and DALI."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch

from batchloom.transforms.base import Transform
from batchloom.transforms.chain import name_of
from batchloom.transforms.values import Cast


class Unsupported(Exception):
    """DALI cannot do this, and torch can."""


def dali_absence() -> str | None:
    """Why DALI cannot be used here, if it cannot."""
    try:
        import_module("nvidia.dali")
    except Exception as error:  # a broken install fails in many ways
        missing = isinstance(error, ModuleNotFoundError) and error.name in ("nvidia", "nvidia.dali")
        return "DALI is not installed" if missing else f"DALI does not import ({error})"
    return None


def require_dali(user: str) -> None:
    if absence := dali_absence():
        raise ImportError(
            f"{user} needs NVIDIA DALI, but {absence}. Run `pip install nvidia-dali-cuda120`, "
            "or `pip install '.[dali]'` in batchloom's folder. For CUDA 13: `nvidia-dali-cuda130`, or `.[dali-cuda13]`."
        )


def _obstacle(steps: Sequence[Any]) -> str | None:
    for step in steps:
        if not isinstance(step, Transform):
            return f"DALI cannot run the Python transform {name_of(step)}"
        if isinstance(step, Cast) and step.dtype == "bfloat16":
            return f"DALI cannot run {step} to bfloat16"
    return None


def refusal(obstacle: object) -> ValueError:
    return ValueError(f"backend='dali' does not work here: {obstacle}. Set backend='auto' or 'torch'.")


def choose_backend(asked: str, steps: Sequence[Any], device: torch.device | None) -> tuple[str, str]:
    """The back end, and the reason for it."""
    if asked == "dali":
        require_dali("backend='dali'")
        if obstacle := _obstacle(steps):
            raise refusal(obstacle)
    if asked != "auto":
        return asked, f"backend={asked!r} was set"
    if device is None or device.type != "cuda":
        return "torch", "there is no Trainer" if device is None else f"batches go to {device.type}, not CUDA"
    if not steps:
        return "torch", "there are no transforms for DALI to run"
    if obstacle := _obstacle(steps) or dali_absence():
        return "torch", obstacle
    return "dali", "the accelerator is CUDA, and DALI can run every transform"
