"""Keeping a Trainer's precision away from users' transforms and datasets.

Under "bf16-true" and its like, Lightning changes torch's default dtype for each step. That setting is one for all
threads, so code that runs beside the step would see it come and go.
"""

import contextlib
from collections.abc import Generator
from typing import TypeVar

import torch

Item = TypeVar("Item")

_PRECISIONS_THAT_KEEP_THE_DTYPE = ("32-true", "16-mixed", "bf16-mixed")


def changes_default_dtype(precision: object) -> bool:
    return str(precision) not in _PRECISIONS_THAT_KEEP_THE_DTYPE


def shielded(items: Generator[Item, None, None], dtype: torch.dtype | None) -> Generator[Item, None, None]:
    """Makes each item without autocast, and with this default dtype if given, even if asked from inside a step."""
    with contextlib.closing(items):
        while True:
            with contextlib.ExitStack() as restore:
                for device in ("cpu", "cuda"):
                    if torch.is_autocast_enabled(device):
                        restore.enter_context(torch.autocast(device, enabled=False))
                if dtype is not None:
                    restore.callback(torch.set_default_dtype, torch.get_default_dtype())
                    torch.set_default_dtype(dtype)
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item
