"""The part of a list of transforms that has `PerSample` in it, which runs in worker processes or in the caller."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from batchloom.errors import listed
from batchloom.loading.batch_format import Batches, bytes_of
from batchloom.loading.prefetch import refuse_if_forked
from batchloom.loading.run_config import RunConfig
from batchloom.loading.stages.batch_maker import MadeBatch
from batchloom.loading.stages.collating import collate
from batchloom.loading.stages.seeding import bind_to_global_rngs, preserved_global_rngs, seed_apart, watching_draws
from batchloom.loading.stages.workers import WorkerSlot
from batchloom.transforms import Normalize, PerSample, torch_backend
from batchloom.transforms.batches import Mixed, batch_as_dict, fields_of, rebuild_batch
from batchloom.transforms.chain import Chain, StepGroup
from batchloom.transforms.planning import BatchContext, FieldOps, remove_padding

_BATCHES_AHEAD_EACH = 2  # for each worker, unless `prefetch` is set
_EXTRAS = ("index", "replaced")  # what options have added, and a function that makes a new sample does not know of


class Postponed(NamedTuple):
    """A batch that is yet to go through some transforms."""

    batch: Any
    context: BatchContext


class PerSampleStage:
    """Takes the postponed batches of a pass through the middle of a chain, in order.

    Attributes:
        seconds: The time that this has taken so far, summed over workers.
    """

    def __init__(self, config: RunConfig, chain: Chain) -> None:
        self._maker = _PerSampleMaker(chain.middle_only(), _measured_without(chain))
        self._options = config.options
        self._may_draw = config.may_draw
        self.seconds = 0.0

    def run(self, batches: Batches, worker_slot: WorkerSlot) -> Batches:
        """Workers take batches ahead. An error in reading is raised only after the batches that came before it."""
        workers = self._options.num_workers or 0
        origins: deque[tuple[BatchContext, int]] = deque()
        read_errors: list[Exception] = []

        def tasks() -> Iterator[list[_BatchToTransform]]:
            try:
                for number, ((batch, context), sample_count) in enumerate(batches):
                    origins.append((context, sample_count))
                    yield [
                        _BatchToTransform(
                            batch, _picklable(context) if workers else context, self._may_draw or number > 0
                        )
                    ]
            except Exception as error:
                read_errors.append(error)

        if workers:
            prefetch = self._options.prefetch
            window = _BATCHES_AHEAD_EACH * workers if prefetch is None else max(workers, prefetch)
            made = worker_slot.run(
                self._maker, tasks(), workers=workers, window=lambda: window, timeout=self._options.timeout
            )
        else:
            worker_slot.drop(_PerSampleMaker)
            made = self._make_in_caller(tasks())

        pid = os.getpid()
        with contextlib.closing(batches), contextlib.closing(made):
            for (batch, padded, padded_like), _, seconds in made:
                context, sample_count = origins.popleft()
                context.padded, context.padded_like = padded, padded_like
                self.seconds += seconds
                yield Postponed(batch, context), sample_count
                refuse_if_forked(pid)
        if read_errors:
            raise read_errors[0]

    def _make_in_caller(self, tasks: Iterator[list["_BatchToTransform"]]) -> Generator[MadeBatch, None, None]:
        for [task] in tasks:
            with preserved_global_rngs(), _on_one_torch_thread():
                made = self._maker.make(task)
            yield made


@dataclass
class _BatchToTransform:
    """One batch to transform."""

    batch: Any
    context: BatchContext
    may_draw: bool  # whether functions of whole batches may be random

    def __str__(self) -> str:
        return f"the batch from position {self.context.draws.positions[0]} of epoch {self.context.draws.epoch}"


@dataclass(eq=False)
class _PerSampleMaker:
    """Takes batches through the middle of a chain. A worker process has a copy of it."""

    chain: Chain
    measured_without: dict[int, list[Any]]  # by a step's position, the keys that a later Normalize measures without it
    _rngs_bound_in_pid: int | None = field(default=None, init=False)

    def inputs(self) -> list[Any]:
        """All that the batches depend on, besides their tasks."""
        return self.chain.steps

    def make(self, task: _BatchToTransform) -> MadeBatch:
        """Its `batch` comes with what the context now knows of padding."""
        if self._rngs_bound_in_pid != os.getpid():
            bind_to_global_rngs(*self.inputs())
            self._rngs_bound_in_pid = os.getpid()

        started = time.perf_counter()
        batch, context = task.batch, task.context
        for group in self.chain.middle:
            if group.kind == "per sample":
                batch = self._run_per_sample(group, batch, context)
                continue
            seed = int(context.draws.child("batch functions").child(group.positions[0]).bits()[0])
            with watching_draws(seed, self.chain.functions_without_rng([group]), task.may_draw):
                batch = self.chain.run([group], batch, context, _run_on_host)
        made = batch, list(context.padded), context.padded_like
        return MadeBatch(made, bytes_of(batch), time.perf_counter() - started)

    def _run_per_sample(self, group: StepGroup, batch: Any, context: BatchContext) -> Any:
        steps = [self.chain.steps[position] for position in group.positions]
        seeds = [context.draws.child("transform").child(position).bits().tolist() for position in group.positions]
        count = len(context.draws)
        named = [key for step in steps for key in step.fields] if all(step.fields for step in steps) else None

        fields = fields_of(batch) if named is None else batch_as_dict(batch, steps[0])
        is_bare = fields is None
        fields = {None: batch} if fields is None else fields
        if named is not None and self.chain.on_absent is None and not set(named).issubset(fields):
            raise ValueError(f"{steps[0]} needs {listed(named)}, but batches have {listed(fields)}.")
        columns = _columns(fields, named, count, context)

        samples = []
        for number in range(count):
            sample: Any = {key: values[number] for key, values in columns.items()}
            if named is None:
                sample = sample[None] if is_bare else rebuild_batch(sample, like=() if type(batch) is list else batch)
            for step, step_seeds in zip(steps, seeds, strict=True):
                sample = step.apply(sample, partial(seed_apart, step_seeds[number]), self.chain.on_absent is not None)
            samples.append(sample)

        made = collate(samples, context.ragged, _ways(fields, samples[0]))
        for position in group.positions:
            for key in self.measured_without.get(position, ()):
                _check_same_units(self.chain.steps[position], key, columns.get(key), (fields_of(made) or {}).get(key))
            self.measured_without.pop(position, None)  # one batch shows it
        if named is not None:
            return rebuild_batch(fields | made, like=batch)
        if isinstance(made, dict) and isinstance(batch, Mapping):
            made |= {key: fields[key] for key in fields if key not in made and (key not in columns or key in _EXTRAS)}
        return made


def _measured_without(chain: Chain) -> dict[int, list[Any]]:
    measuring = [(at, step) for at, step in enumerate(chain.steps) if isinstance(step, Normalize) and step.mean is None]
    return {
        position: [key for at, normalize in measuring if at > position for key in normalize.fields]
        for position, step in enumerate(chain.steps)
        if isinstance(step, PerSample) and not step.evaluate
    }


def _check_same_units(step: PerSample, key: Any, before: Any, after: Any) -> None:
    """Pipelines often end by scaling pixels to fractions."""
    if not before or after is None or getattr(before[0], "dtype", None) != torch.uint8:
        return
    are_floats = all(isinstance(sample, torch.Tensor) and sample.is_floating_point() for sample in after)
    if are_floats and all((one.abs() <= 1).all() for one in after) and any((one > 127).any() for one in before):
        raise ValueError(
            f"{step} scales {key!r} to fractions, but evaluation and the measuring of Normalize pass over it, and so "
            "see other units. Leave the scaling out, or give it a step of its own, such as Scale."
        )


def _columns(fields: dict[Any, Any], keys: list[Any] | None, count: int, context: BatchContext) -> dict[Any, list[Any]]:
    """The value of each sample, for these keys or all. Their padding is removed from `fields` too."""
    for key in keys or list(fields):
        remove_padding(fields, key, context)
    columns = {key: _split(fields.get(key), count, context.ragged) for key in keys or fields}
    return {key: values for key, values in columns.items() if values is not None}


def _split(column: Any, count: int, ragged: str | None) -> list[Any] | None:
    """The value of each sample, or None if the column is about the batch as a whole."""
    if isinstance(column, torch.Tensor):
        return list(column.unbind()) if column.shape[:1] == (count,) else None
    if not isinstance(column, Mapping | list | tuple) or not column:
        return None

    # torch collates a list of numbers in each sample into a list of tensors that each run over the samples.
    parts = list(column.values() if isinstance(column, Mapping) else column)
    has_samples_inside = all(isinstance(part, torch.Tensor) and part.shape[:1] == (count,) for part in parts)
    is_listed = isinstance(column, Mixed) or ragged == "list" or not has_samples_inside
    if not isinstance(column, Mapping) and len(column) == count and is_listed:
        # They may be the very tensors that a dataset keeps, and the function may work in place.
        return [part.clone() if isinstance(part, torch.Tensor) else part for part in parts]

    split_parts: list[Any] = [_split(part, count, ragged) for part in parts]
    if None in split_parts:
        return None
    rows = zip(*split_parts, strict=True)
    return [dict(zip(column, row, strict=True)) if isinstance(column, Mapping) else list(row) for row in rows]


def _ways(fields: dict[Any, Any], sample: Any) -> dict[Any, str | None]:
    """A field that was padded or listed stays so, unless its samples have become something else."""
    ways: dict[Any, str | None] = {}
    for key, value in (fields_of(sample) or {None: sample}).items():
        column: Any = fields.get(key)
        is_list = isinstance(column, list) and column and isinstance(column[0], torch.Tensor | list)
        if is_list and getattr(value, "ndim", None) == getattr(column[0], "ndim", None):
            ways[key] = column.ragged if isinstance(column, Mixed) else "list"
    return ways


def _picklable(context: BatchContext) -> BatchContext:
    locate = partial(_place_in_epoch, context.draws.positions)
    return BatchContext(context.draws, locate, context.padded, context.ragged, pad_values=dict(context.pad_values))


def _run_on_host(field_ops: FieldOps, is_last: bool, context: BatchContext) -> Any:
    return torch_backend.run(field_ops.values, field_ops.ops, field_ops.stacked, context.threads, context.buffers)


def _place_in_epoch(positions: Any, sample: int) -> str:
    return f"the sample at position {positions[min(sample, len(positions) - 1)]} of the epoch"


@contextlib.contextmanager
def _on_one_torch_thread() -> Iterator[None]:
    """As in a worker. The last bits of a sum depend on how many threads share it."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
