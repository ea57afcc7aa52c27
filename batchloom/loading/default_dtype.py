"""Keeping a model's precision away from users' transforms and datasets.

A training loop may change torch's default dtype for each step, as under "bf16-true". All threads share that setting,
so code that runs beside the step would see it come and go.
"""

import contextlib
import threading
import warnings

import torch

from batchloom.loading.batch_format import Batches


def without_step_precision(batches: Batches, default_dtype: torch.dtype | None) -> Batches:
    """Make each batch without autocast, and under `default_dtype` if there is one, even from inside a model's step."""
    with contextlib.closing(batches):
        while True:
            with contextlib.ExitStack() as restore:
                for device_type in ("cpu", "cuda"):
                    if torch.is_autocast_enabled(device_type):
                        restore.enter_context(torch.autocast(device_type, enabled=False))
                if default_dtype is not None:
                    restore.callback(torch.set_default_dtype, torch.get_default_dtype())
                    torch.set_default_dtype(default_dtype)
                counted_batch = next(batches, None)
            if counted_batch is None:
                return
            yield counted_batch


class DefaultDtypeCheck:
    """Warns if torch's default dtype changes while a reader thread runs a user's transform.

    This is for a training loop of the user's own, whose precision is not known beforehand.
    """

    def __init__(self) -> None:
        self._callers_thread: int | None = None
        self._expected_dtype: torch.dtype | None = None  # None before `start`, and once the warning has been given

    def start(self) -> None:
        """Note the default dtype. Call it at the start of a pass, on the thread that iterates."""
        self._callers_thread = threading.get_ident()
        self._expected_dtype = torch.get_default_dtype()

    def warn_if_changed(self) -> None:
        if self._expected_dtype in (None, torch.get_default_dtype()):
            return
        if threading.get_ident() == self._callers_thread:
            return
        self._expected_dtype = None
        warnings.warn(
            "torch's default dtype changed while a transform ran on a reader thread, so its results may vary. "
            "Pass the loader through fabric.setup_dataloaders, or set num_threads=0.",
            stacklevel=2,
        )
