"""The batch stage: transforms of whole batches, and then the transfer to the device."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from batchloom.buffers import Buffers
from batchloom.datasets.collation import Samples
from batchloom.loading.batch_format import Batches, as_arrays
from batchloom.loading.default_dtype import DefaultDtypeCheck
from batchloom.loading.devices import PinnedMemoryTransfer, finish_batches, transfer_for
from batchloom.loading.once_logger import LogOnce
from batchloom.loading.run_config import RunConfig
from batchloom.loading.stages.per_sample import PerSampleStage, Postponed
from batchloom.loading.stages.seeding import (
    bind_to_global_rngs,
    names_random_functions,
    preserved_global_rngs,
    seed_apart,
    watching_draws,
)
from batchloom.loading.stages.workers import WorkerSlot
from batchloom.reading.stored_rows import StoredRows
from batchloom.transforms.backends import Backend
from batchloom.transforms.base import Key
from batchloom.transforms.chain import Chain
from batchloom.transforms.gpu import DeferredOps, using_gpu
from batchloom.transforms.planning import BatchContext, settled


class BatchStage:
    """Takes collated batches through the transforms and to their device, in two halves.

    `transform_job` and `prepare` run wherever a batch is made, often on a reader thread. They transform it, and pin it
    if it is bound for a GPU. `deliver` runs on the thread that iterates, and brings batches to their device in order.
    All from the first `PerSample` on is left for `deliver`.

    Attributes:
        reduce: If set, what it returns replaces each transformed batch. That is how statistics are measured.
    """

    def __init__(self, config: RunConfig, log_once: LogOnce) -> None:
        self._destination = config.destination
        self._chain = Chain(config.options._transform_for(config.training), config.training)
        if config.trainer_context.predicts:
            self._chain.on_absent = lambda step, key: log_once(f"{step} passes over {key!r}, which `predict` lacks.")

        self._backend = Backend(
            config.options.backend, self._chain.active, self._destination.device, config.threads, log_once
        )
        self.reduce: Callable[[Any, BatchContext], Any] | None = None
        self._per_sample = PerSampleStage(config, self._chain) if self._chain.middle else None
        self._ragged = config.options.ragged
        self._seconds = 0.0

        # A user's function must not run beside a step that changes the default dtype. Reading ahead goes on.
        self._transforms_in_caller = config.trainer_context.steps_change_dtype and self.runs_users_code
        self._dtype_check = DefaultDtypeCheck()

        # Nor may one that draws from the global generators, which the model shares. The first batch of a pass shows it.
        self._draws = self._per_sample is not None and any(group.kind == "function" for group in self._chain.tail)
        self._awaits_first_batch = False
        self._may_draw = config.may_draw

    @cached_property
    def transfer(self) -> PinnedMemoryTransfer | None:
        """How batches get into pinned memory or onto a GPU, if at all. Only a pass may ask: this starts CUDA."""
        return transfer_for(self._destination)

    @property
    def seconds(self) -> float:
        """The time spent on transforms so far, summed over threads and workers."""
        return self._seconds + (0 if self._per_sample is None else self._per_sample.seconds)

    @property
    def needed(self) -> bool:
        """Whether `prepare` has anything to do."""
        return self.has_transforms or self.transfer is not None

    @property
    def has_transforms(self) -> bool:
        return bool(self._chain.active) or self.reduce is not None

    @property
    def runs_users_code(self) -> bool:
        return self._chain.has_users_code

    @property
    def backend(self) -> str:
        """What runs the built-in transforms: "torch" or "dali"."""
        return self._backend.name

    @property
    def pinned_buffers(self) -> Buffers | None:
        """Memory to gather batches into, so that they need no second copy on their way to a GPU."""
        if self.transfer is None or self.backend == "dali":
            return None
        return self.transfer.buffers

    @property
    def transforms_jobs_on_host(self) -> bool:
        """Whether the kernel may do all the transforms, a job at a time, with no GPU's memory involved."""
        return (
            bool(self._chain.active) and not self.runs_users_code and self.transfer is None and self.backend == "torch"
        )

    @property
    def keys_read_in_place(self) -> list[Key]:
        return self._chain.keys_read_in_place

    def transform_job(self, samples: Samples, context: BatchContext) -> tuple[dict[str, Any], bool]:
        """A job's samples after the leading built-in transforms, and whether those could run. Safe from any thread.

        Each key is then an array, or a tensor where NumPy cannot hold it, as on a GPU.
        """
        with self._working():
            results = self._chain.run_on_job(samples, context, self._backend.run)
            if results is None:
                return {key: _as_array(values, context) for key, values in samples.items()}, False
            deferred = {key: values for key, values in results.items() if isinstance(values, DeferredOps)}
            if deferred and self.transfer is not None:
                results |= self.transfer.send_job(deferred)
        return samples | as_arrays(results), True

    def has_transforms_left(self, job_transformed: bool) -> bool:
        """Whether `prepare` has more to do than the transfer."""
        return self.reduce is not None or self._chain.has_steps_left(job_transformed)

    def prepare(self, batch: Any, context: BatchContext) -> Any:
        """Transform and pin a batch. The result is only for `deliver`. Safe from any thread."""
        context.ragged = context.ragged or self._ragged
        if self._per_sample is not None:
            with self._working():
                return Postponed(self._chain.run(self._chain.head, batch, context, self._backend.run), context)
        if self._awaits_first_batch and not self._transforms_in_caller:  # the caller waits, so nothing else draws
            batch = self._transform_and_detect_draws(batch, context)
        elif self._transforms_in_caller or self._draws:
            return Postponed(batch, context)
        else:
            self._dtype_check.warn_if_changed()
            batch = self._transform(batch, context)
        self._dtype_check.warn_if_changed()
        return batch

    def _transform_and_detect_draws(self, batch: Any, context: BatchContext) -> Any:
        functions = self._chain.functions_without_rng(self._chain.tail)
        bind_to_global_rngs(*functions)
        with preserved_global_rngs(), watching_draws(_seed_of(context), functions, self._may_draw) as detector:
            batch = self._transform(batch, context)
            drew = detector.saw_draws()
        self._draws = self._draws or drew or any(map(names_random_functions, functions))
        self._awaits_first_batch = False
        return batch

    def _transform(self, batch: Any, context: BatchContext) -> Any:
        with self._working():
            batch = self._chain.run(self._chain.tail, batch, context, self._backend.run)
            batch = (self.reduce or settled)(batch, context)
            return batch if self.transfer is None else self.transfer.pin(batch)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        started = time.perf_counter()
        with contextlib.nullcontext() if self.transfer is None else using_gpu(self.transfer.device):
            yield
        self._seconds += time.perf_counter() - started

    def deliver(self, batches: Batches, made_by_users_code: bool, worker_slot: WorkerSlot) -> Batches:
        """The prepared batches of a pass, on their device. Closing the result closes `batches`."""
        if self._per_sample is not None:
            batches = self._per_sample.run(batches, worker_slot)
        if self.runs_users_code:
            self._awaits_first_batch = True
            batches = self._transform_postponed(batches)
            if not self._transforms_in_caller:
                self._dtype_check.start()

        if self.has_transforms:
            batches = self._release_backend_after(batches)
        if self.transfer is not None:
            batches = self.transfer.deliver(batches, made_on_device=self.has_transforms or made_by_users_code)
        return finish_batches(batches, self._destination)

    def _transform_postponed(self, batches: Batches) -> Batches:
        with contextlib.closing(batches):
            for batch, sample_count in batches:
                yield self._transform_now(batch) if isinstance(batch, Postponed) else batch, sample_count

    def _transform_now(self, postponed: Postponed) -> Any:
        if self._awaits_first_batch:
            return self._transform_and_detect_draws(postponed.batch, postponed.context)
        if not self._draws:
            return self._transform(postponed.batch, postponed.context)
        with preserved_global_rngs():
            seed_apart(_seed_of(postponed.context))
            return self._transform(postponed.batch, postponed.context)

    def _release_backend_after(self, batches: Batches) -> Batches:
        try:
            yield from batches
        finally:
            self._backend.release()


def _seed_of(context: BatchContext) -> int:
    """A batch's seed for the global generators follows from its first sample."""
    return int(context.draws.child("batch functions").bits()[0])


def _as_array(values: np.ndarray | StoredRows, context: BatchContext) -> np.ndarray:
    return values.read(context.buffers) if isinstance(values, StoredRows) else values
