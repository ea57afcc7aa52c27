"""The last steps of a batch: tensors, transforms, the hand-over to the device, and its final form."""

import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from batchloom.buffers import Buffers
from batchloom.errors import listed
from batchloom.loading.devices.transfer import Batches, DeferredOps, DeviceTransfer, PinnedMemoryTransfer, moved
from batchloom.loading.run_config import RunConfig
from batchloom.transforms import torch_backend
from batchloom.transforms.backends import UnsupportedByDALI, choose_backend, refusal
from batchloom.transforms.chain import Chain
from batchloom.transforms.planning import BatchContext, FieldOps


@dataclass(frozen=True)
class _Postponed:
    """A batch that is still to be transformed."""

    batch: Any
    origin: BatchContext


class BatchStage:
    """`prepare` runs wherever a batch was made, often on a reader thread; `deliver` runs in the caller.

    `say` is given each choice of back end, with its reason, for the log.
    """

    def __init__(self, config: RunConfig, say: Callable[[str], None]) -> None:
        options = config.options
        device = config.destination.device
        gpu = config.destination.gpu
        self._may_lack_targets = config.trainer_context.predicts
        self._moves_to = device if config.destination.moves_all else None
        self.chain = Chain(options._transform_for(config.training))
        if self._may_lack_targets:
            self.chain.on_absent = lambda step, key: say(f"{step} passes over {key!r}, which `predict` lacks.")
        self.keys, self.seconds = options.as_tuple, 0.0
        self._on_gpu = gpu is not None and device == gpu
        self.transfer = None if gpu is None else DeviceTransfer(gpu) if self._on_gpu else PinnedMemoryTransfer(gpu)
        self.backend, reason = choose_backend(options.backend, self.chain.steps, device)
        self._insists, self._say = options.backend == "dali", say
        self._dali = None
        self._buffers = self._new_buffers()
        if self.backend == "dali":
            from batchloom.transforms.dali_backend import DALIBackend  # DALI is optional

            self._dali = DALIBackend(gpu.index or 0 if gpu is not None and self._on_gpu else None, config.threads)
        self._place = device if self._on_gpu else "cpu"
        self.reduce: Callable[[Any, BatchContext], Any] | None = None  # replaces each transformed batch on the host
        self._postpones = False
        self._callers_thread: int | None = None
        self._callers_dtype: torch.dtype | None = None  # torch's default, until it is seen to change
        if device is not None:  # before a Trainer is attached, the choice is not final
            self._announce(reason)

    def _new_buffers(self) -> Buffers:
        return Buffers() if self.transfer is None else self.transfer.buffers

    @property
    def pinned_buffers(self) -> Buffers | None:
        """Memory to gather batches into, so that they need no second copy on their way to a GPU."""
        return None if self.transfer is None or self._dali is not None else self.transfer.buffers

    def keep_users_code_in_caller(self) -> None:
        """Batches are still read ahead, but a chain that has a function of the user's runs in `deliver`."""
        self._postpones = self.chain.has_users_code

    def _announce(self, reason: object) -> None:
        self._say(f"batchloom uses the {self.backend} back end on {self._place}: {reason}.")

    @property
    def has_transforms(self) -> bool:
        return bool(self.chain.steps or self.reduce)

    @property
    def needed(self) -> bool:
        """Whether `prepare` has anything to do."""
        return self.has_transforms or self.transfer is not None

    def prepare(self, batch: Any, origin: BatchContext) -> Any:
        """Safe from any thread."""
        if self._postpones:
            return _Postponed(batch, origin)
        self._check_default_dtype()
        batch = self._transformed(batch, origin)
        self._check_default_dtype()
        return batch

    def _check_default_dtype(self) -> None:
        """For a loop of the user's own, whose precision is not known beforehand."""
        if self._callers_dtype in (None, torch.get_default_dtype()) or threading.get_ident() == self._callers_thread:
            return
        self._callers_dtype = None
        warnings.warn(
            "torch's default dtype changed while a transform ran on a reader thread, so its results may vary. "
            "Pass the loader through fabric.setup_dataloaders, or set num_threads=0.",
            stacklevel=2,
        )

    def _transformed(self, batch: Any, origin: BatchContext) -> Any:
        started, apply = time.perf_counter(), functools.partial(self._apply, threads=origin.threads)
        if self.transfer is None:
            batch = self.chain(batch, origin, apply)
            batch = batch if self.reduce is None else self.reduce(batch, origin)
        else:
            with torch.cuda.device(self.transfer.device):  # or a new thread would start CUDA on device 0
                batch = self.transfer.pinned(self.chain(batch, origin, apply))
        self.seconds += time.perf_counter() - started
        return batch

    def _apply(self, work: FieldOps, last: bool, threads: int) -> Any:
        if (dali := self._dali) is not None and work.ops:
            try:
                return dali.run(work)
            except UnsupportedByDALI as obstacle:
                if self._insists:
                    raise refusal(obstacle) from obstacle.__cause__
                self.backend, self._dali = "torch", None
                self._announce(obstacle)
        # Users' functions always get host tensors, so that they run the same with and without a GPU.
        later = torch_backend.device_ops(work) if self._on_gpu and last else []
        now = work.ops[: len(work.ops) - len(later)]
        values = torch_backend.run(work.values, now, work.ragged is None, threads, self._buffers)
        return DeferredOps(values, later) if later and isinstance(values, torch.Tensor) else values

    def deliver(self, batches: Batches, made_by_users_code: bool) -> Batches:
        """Each batch comes and goes with the number of its samples. Closing the result closes `batches`."""
        if self._postpones:
            batches = self._transformed_in_caller(batches)
        elif self.chain.has_users_code:
            self._callers_thread = threading.get_ident()
            self._callers_dtype = torch.get_default_dtype()
        if self.has_transforms:
            batches = self._released_after(batches)
        if self.transfer is not None:
            batches = self.transfer.deliver(batches, made_on_device=self.has_transforms or made_by_users_code)
        return batches if self._moves_to is None else _moved(batches, self._moves_to)

    def _transformed_in_caller(self, batches: Generator[Any, None, None]) -> Generator[tuple[Any, int], None, None]:
        with contextlib.closing(batches):
            for postponed, count in batches:
                yield self._transformed(postponed.batch, postponed.origin), count

    def _released_after(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        try:
            yield from batches
        finally:
            self._buffers = self._new_buffers()
            if self._dali is not None:
                self._dali.release()

    def final_form(self, batch: Any) -> Any:
        if self.keys is None:
            return batch
        if not isinstance(batch, Mapping):
            raise ValueError(f"as_tuple picks keys from a dict, but batches are {type(batch).__name__}. Remove it.")
        missing = [key for key in self.keys if key not in batch]
        if missing and not (self._may_lack_targets and len(missing) < len(self.keys)):
            raise ValueError(f"as_tuple names {listed(missing)}, but batches have {listed(batch)}.")
        return tuple(batch.get(key) for key in self.keys)


def _moved(batches: Batches, device: torch.device) -> Batches:
    with contextlib.closing(batches):
        for batch, count in batches:
            yield moved(batch, device), count
