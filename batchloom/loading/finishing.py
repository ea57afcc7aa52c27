"""The last steps of a batch: tensors, transforms, the hand-over to the device, and its final form."""

import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchloom.buffers import Buffers
from batchloom.errors import listed
from batchloom.loading.handover import Deferred, Handover
from batchloom.loading.options import Options
from batchloom.ranges import Ints
from batchloom.transforms import torch_backend
from batchloom.transforms.backends import Unsupported, choose_backend, refusal
from batchloom.transforms.chain import Chain
from batchloom.transforms.planning import Origin, Work


def as_tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, dict):
        return {key: as_tensors(item) for key, item in value.items()}
    return [as_tensors(item) for item in value] if isinstance(value, list) else value


def with_index(batch: Any, index: Ints) -> Any:
    if isinstance(batch, Mapping):
        if "index" in batch:
            raise ValueError("return_index adds 'index', which is also a field. Rename it in `fields`.")
        return {**batch, "index": torch.tensor(index)}
    return (*batch, torch.tensor(index)) if isinstance(batch, tuple | list) else (batch, torch.tensor(index))


@dataclass(frozen=True)
class _Postponed:
    """A batch that is still to be transformed."""

    batch: Any
    origin: Origin


class Finisher:
    """`prepare` runs wherever a batch was made, often on a reader thread; `deliver` runs in the caller.

    `say` is given each choice of back end, with its reason, for the log.
    """

    def __init__(
        self, options: Options, training: bool, device: torch.device | None, threads: int, say: Callable[[str], None]
    ) -> None:
        self.chain = Chain(options._transform_for(training))
        self.keys, self.seconds = options.as_tuple, 0.0
        self._handover = Handover(device) if device is not None and device.type == "cuda" else None
        self.backend, reason = choose_backend(options.backend, self.chain.steps, device)
        self._insists, self._say = options.backend == "dali", say
        self._dali, self._buffers = None, Buffers()
        if self.backend == "dali":
            from batchloom.transforms.dali_backend import DALIBackend  # DALI is optional

            self._dali = DALIBackend(self._handover.device.index or 0 if self._handover else None, threads)
        self._place = device if self._handover else "cpu"
        self.reduce: Callable[[Any, Origin], Any] | None = None  # replaces each transformed batch on the host
        self._postpones = False
        self._callers_thread: int | None = None
        self._callers_dtype: torch.dtype | None = None  # torch's default, until it is seen to change
        if device is not None:  # before a Trainer is attached, the choice is not final
            self._announce(reason)

    def keep_users_code_in_caller(self) -> None:
        """Batches are still read ahead, but a chain that has a function of the user's runs in `deliver`."""
        self._postpones = self.chain.has_users_code

    def _announce(self, reason: object) -> None:
        self._say(f"batchloom uses the {self.backend} back end on {self._place}: {reason}.")

    @property
    def transforms(self) -> bool:
        return bool(self.chain.steps or self.reduce)

    @property
    def prepares(self) -> bool:
        """Whether `prepare` has anything to do."""
        return self.transforms or self._handover is not None

    def prepare(self, batch: Any, origin: Origin) -> Any:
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

    def _transformed(self, batch: Any, origin: Origin) -> Any:
        started, apply = time.perf_counter(), functools.partial(self._apply, threads=origin.threads)
        if self._handover is None:
            batch = self.chain(batch, origin, apply)
            batch = batch if self.reduce is None else self.reduce(batch, origin)
        else:
            torch.cuda.set_device(self._handover.device)  # or a new thread would start CUDA on device 0
            batch = self._handover.pinned(self.chain(batch, origin, apply))
        self.seconds += time.perf_counter() - started
        return batch

    def _apply(self, work: Work, last: bool, threads: int) -> Any:
        if (dali := self._dali) is not None and work.ops:
            try:
                return dali.run(work)
            except Unsupported as obstacle:
                if self._insists:
                    raise refusal(obstacle) from obstacle.__cause__
                self.backend, self._dali = "torch", None
                self._announce(obstacle)
        # Users' functions always get host tensors, so that they run the same with and without a GPU.
        later = torch_backend.device_ops(work) if self._handover and last else []
        now = work.ops[: len(work.ops) - len(later)]
        values = torch_backend.run(work.values, now, work.ragged is None, threads, self._buffers)
        return Deferred(values, later) if later and isinstance(values, torch.Tensor) else values

    def deliver(self, batches: Generator[tuple[Any, int], None, None]) -> Generator[tuple[Any, int], None, None]:
        """Each batch comes and goes with the number of its samples. Closing the result closes `batches`."""
        if self._postpones:
            batches = self._transformed_in_caller(batches)
        elif self.chain.has_users_code:
            self._callers_thread = threading.get_ident()
            self._callers_dtype = torch.get_default_dtype()
        if self.transforms:
            batches = self._released_after(batches)
        return batches if self._handover is None else self._handover.deliver(batches)

    def _transformed_in_caller(self, batches: Generator[Any, None, None]) -> Generator[tuple[Any, int], None, None]:
        with contextlib.closing(batches):
            for postponed, count in batches:
                yield self._transformed(postponed.batch, postponed.origin), count

    def _released_after(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        try:
            yield from batches
        finally:
            self._buffers = Buffers()
            if self._dali is not None:
                self._dali.release()

    def final_form(self, batch: Any) -> Any:
        if self.keys is None:
            return batch
        if not isinstance(batch, Mapping):
            raise ValueError(f"as_tuple picks keys from a dict, but batches are {type(batch).__name__}. Remove it.")
        if missing := [key for key in self.keys if key not in batch]:
            raise ValueError(f"as_tuple names {listed(missing)}, but batches have {listed(batch)}.")
        return tuple(batch[key] for key in self.keys)
