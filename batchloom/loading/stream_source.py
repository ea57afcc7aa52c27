"""Batches from a user's iterable dataset, here called a stream."""

import contextlib
import copy
import pickle
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch.distributed

from batchloom.loading.batch_format import Batches, with_extras
from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.jobs import Job
from batchloom.loading.machine import is_distributed
from batchloom.loading.once_logger import LogOnce
from batchloom.loading.open_data import OpenData
from batchloom.loading.run_config import RunConfig
from batchloom.loading.stages.sample_stage import SampleJob, SampleStage
from batchloom.loading.stages.seeding import preserved_global_rngs, seed_global_rngs
from batchloom.ranges import Ints
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.sampler import SharedSteps
from batchloom.transforms.planning import BatchContext

_CURSORS_KEPT = 1024  # training lags behind the batches delivered, by an accumulation window at most


class StreamSource(BatchSource):
    """The source for an iterable dataset. Every rank reads the whole stream, and keeps its share of each step.

    The stream sets its own order, so there is no sampler. It can resume in mid-epoch only if it has `state_dict` and
    `load_state_dict`; each cursor then carries the stream's state.
    """

    def __init__(self, data: OpenData, config: RunConfig, log_once: LogOnce) -> None:
        super().__init__(data, config, log_once)
        _refuse_map_style_options(config)
        self.dataset = data.dataset
        self.sample_stage = SampleStage(config, data.workers)
        self._is_stateful = hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")
        try:
            self._length: int | None = len(self.dataset)
        except TypeError:
            self._length = None

    @property
    def runs_users_code(self) -> bool:
        return True

    def batches(self, epoch_pass: EpochPass, totals: Counter[str]) -> Batches:
        if epoch_pass.start.finished:
            return
        start = self._seek(epoch_pass.start)

        # The cursor after each number of steps. `_jobs` adds to it as it reads.
        cursors = {0: start}
        if start.stream is None:
            cursors[0] = replace(start, stream=self._stream_state())
        epoch_pass.cursor_function = cursors.__getitem__

        collated = self.sample_stage.run(self._jobs(start, cursors))
        with contextlib.closing(collated):
            for batch, sample_job, _ in collated:
                job = sample_job.job
                if self.config.options.return_index:
                    batch = with_extras(batch, {"index": torch.tensor(job.rows, device="cpu")})
                epoch_pass.note_samples(job.rows)
                if self.batch_stage.needed:
                    batch = self.batch_stage.prepare(batch, self._batch_context(job.draws))
                yield batch, len(job.rows)

    def _seek(self, start: Cursor) -> Cursor:
        """Give the stream its epoch and state for a pass. Returns `start`, with the state that it was given."""
        if self.data.initial_stream_state is None:
            self.data.initial_stream_state = self._stream_state()
        if self.config.repeats and start.position == 0:
            start = replace(start, stream=self.data.initial_stream_state)

        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch_of(start))
        if start.stream is not None:
            self.dataset.load_state_dict(copy.deepcopy(start.stream))
        return start

    def _jobs(self, start: Cursor, cursors: dict[int, Cursor]) -> Iterator[SampleJob]:
        """A job for each step, whose cursor it adds to `cursors`. It reads one step ahead, to know the last."""
        epoch = self.epoch_of(start)
        position = start.position
        stream, samples = self._read_first_step(start, epoch)
        step = self._step_of(samples, position)
        if len(step) == 0:
            self._check_not_too_short(samples, position)
            cursors[0] = replace(start, finished=True, stream=self._stream_state())
            return

        step_count = 0
        finished = False
        while not finished:
            own_positions, _ = step.positions(0, 1)
            own_samples = [samples[offset] for offset in (own_positions - position).tolist()]
            position += len(samples)
            stream_state = self._stream_state()

            has_ended = len(samples) < self.config.step_size
            samples = [] if has_ended else self._read_step(stream, epoch, position)
            step = self._step_of(samples, position)
            finished = len(step) == 0
            if finished:  # the next epoch goes on from behind all that was read
                stream_state = self._stream_state()

            step_count += 1
            cursors[step_count] = replace(start, position=position, finished=finished, stream=stream_state)
            if step_count > _CURSORS_KEPT:
                del cursors[step_count - _CURSORS_KEPT]

            step_number = (position - 1) // self.config.step_size
            job = Job(step_number, own_positions, self._draws(epoch, own_positions), [0, len(own_samples)])
            yield SampleJob(job, own_samples)

    def _read_first_step(self, start: Cursor, epoch: int) -> tuple[Iterator[Any], list[Any]]:
        """An iterator over the stream, and the samples of the first step, which have been taken from it."""
        stream = self._new_iterator(epoch)
        samples = self._read_step(stream, epoch, start.position)
        if not samples and start.position == 0 and start.stream is not None:
            # The state that was loaded is the end of the last epoch, which has now been played out.
            stream = self._new_iterator(epoch)
            samples = self._read_step(stream, epoch, start.position)

        if samples and self.config.world_size > 1 and not self.data.stream_checked:
            self.data.stream_checked = True
            self._check_same_on_all_ranks(samples[0])
        return stream, samples

    def _new_iterator(self, epoch: int) -> Iterator[Any]:
        seed = self._draws(epoch, np.zeros(1, np.int64)).bits()[0]
        with preserved_global_rngs():
            seed_global_rngs(int(seed))
            return iter(self.dataset)

    def _read_step(self, stream: Iterator[Any], epoch: int, position: int) -> list[Any]:
        """The samples that all ranks take in the step from `position`, or fewer where the pass ends."""
        stop = self._within_step_limit(position + self.config.step_size)
        seeds = self._draws(epoch, np.arange(position, stop)).child("stream").bits()
        samples = []
        with preserved_global_rngs(), contextlib.suppress(StopIteration):
            for seed in seeds.tolist():
                seed_global_rngs(seed)
                samples.append(next(stream))
        return samples

    def _stream_state(self) -> Any:
        if not self._is_stateful:
            return None
        return copy.deepcopy(self.dataset.state_dict())

    def _draws(self, epoch: int, positions: Ints) -> Draws:
        return Draws(self.config.seed, epoch, positions, self.config.training)

    def _batch_context(self, draws: Draws) -> BatchContext:
        def locate(sample: int) -> str:
            position = draws.positions[min(sample, len(draws) - 1)]
            return f"sample {position} of the stream"

        return BatchContext(draws, locate, threads=self.config.threads, buffers=self.batch_stage.pinned_buffers)

    def steps_from(self, cursor: Cursor) -> int | None:
        if cursor.finished:
            return 0
        if self._length is None:
            return None
        return len(self._steps(cursor.position, self._within_step_limit(self._length)))

    def _within_step_limit(self, position: int) -> int:
        """The position, or that at which `max_batches` or `overfit` ends the pass, if that comes first."""
        if self.config.most_steps is None:
            return position
        return min(position, self.config.most_steps * self.config.step_size)

    def _step_of(self, samples: list[Any], position: int) -> SharedSteps:
        """The one step that samples read from `position` make, or none if this rank gets no batch of them."""
        return self._steps(position, position + len(samples))

    def _steps(self, start: int, stop: int) -> SharedSteps:
        config = self.config
        if config.drop_last:
            stop -= (stop - start) % config.step_size
        return SharedSteps(start, stop, config.step_size, config.rank, config.world_size, pad=config.training)

    def data_identity(self) -> dict[str, Any]:
        return {"samples": self._length, "fingerprint": digest("stream", self._length)}

    def resumable(self, cursor: Cursor) -> Cursor:
        has_stream_state = self._is_stateful and cursor.stream is not None
        if has_stream_state or not cursor.under_way:
            return cursor
        warnings.warn(
            f"{type(self.dataset).__name__} has no state_dict and load_state_dict, so epoch {cursor.epoch} "
            "starts again. Give it both to resume in mid-epoch.",
            stacklevel=4,
        )
        return Cursor(epoch=cursor.epoch, cycle=cursor.cycle)

    def _check_not_too_short(self, samples: list[Any], position: int) -> None:
        """A pass without a batch is fine after a resume, or where an evaluation's few samples go to other ranks."""
        if position == 0 and (self.config.drop_last or not samples):
            raise ValueError(
                f"{type(self.dataset).__name__} gave {len(samples)} samples, too few for a batch. Use an "
                "iterable that can be read again each epoch, or set drop_last=False."
            )

    def _check_same_on_all_ranks(self, sample: Any) -> None:
        """A stream that shards itself would be sharded twice, and most of its samples silently lost."""
        if not is_distributed() or torch.distributed.get_world_size() != self.config.world_size:
            return
        digests: list[Any] = [None] * self.config.world_size
        torch.distributed.all_gather_object(digests, digest(_comparable(sample)))
        if len(set(digests)) > 1:
            raise ValueError(
                f"{type(self.dataset).__name__} gives each rank other samples. batchloom splits a stream among "
                "the ranks itself, so remove the dataset's own sharding."
            )


def _refuse_map_style_options(config: RunConfig) -> None:
    options = config.options
    if options.shuffle in ("global", "blocks"):
        raise ValueError(f"shuffle={options.shuffle!r} needs a map-style dataset: an iterable sets its own order.")
    if not config.training:
        return
    for name in ("bucket", "epoch_samples"):
        if getattr(options, name) is not None:
            raise ValueError(f"`{name}` does not apply to an iterable dataset, which sets its own order. Unset it.")
    if options.max_damaged:
        raise ValueError("`max_damaged` needs a map-style dataset: an iterable has no other sample to offer.")


def _comparable(value: Any) -> Any:
    """A sample as plain values that can be compared between processes. What does not pickle counts only by its type."""
    if isinstance(value, dict):
        return [(key, _comparable(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    try:
        return pickle.dumps(value)
    except Exception:
        return type(value).__name__
