"""The last steps of a batch: tensors, transforms, the hand-over to the device, and its final form."""

import functools
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any

import numpy as np
import torch

from batchloom.errors import listed
from batchloom.loading.handover import Deferred, Handover
from batchloom.loading.options import Options
from batchloom.ranges import Ints
from batchloom.transforms import torch_backend
from batchloom.transforms.backends import Unsupported, choose_backend, refusal
from batchloom.transforms.buffers import Buffers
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
        if device is not None:  # before a Trainer is attached, the choice is not final
            self._announce(reason)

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
        if self.transforms:
            batches = self._released_after(batches)
        return batches if self._handover is None else self._handover.deliver(batches)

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
