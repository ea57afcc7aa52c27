"""Batches from a user's iterable dataset. Every rank reads the whole stream and keeps its share."""

import contextlib
import copy
import pickle
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch.distributed

from batchloom.loading.batch_format import CountedBatch
from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.machine import is_distributed
from batchloom.loading.open_data import OpenData
from batchloom.loading.run_config import RunConfig
from batchloom.loading.stages.sample_stage import SampleStage, SampleTask, borrowed_generators, seed_generators
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.steps import SharedSteps
from batchloom.transforms.planning import BatchContext

_CURSORS_KEPT = 1024  # Lightning lags behind the batches handed over, by an accumulation window at most


class StreamSource(BatchSource):
    def __init__(self, data: OpenData, config: RunConfig, say: Callable[[str], None]) -> None:
        super().__init__(data, config, say)
        options = config.options
        dataset = data.dataset
        if options.shuffle in ("global", "blocks"):
            raise ValueError(f"shuffle={options.shuffle!r} needs a map-style dataset: an iterable sets its own order.")
        for name in ("bucket", "epoch_samples"):
            if config.training and getattr(options, name) is not None:
                raise ValueError(f"`{name}` does not apply to an iterable dataset, which sets its own order. Unset it.")
        if options.max_damaged and config.training:
            raise ValueError("`max_damaged` needs a map-style dataset: an iterable has no other sample to offer.")
        self.dataset = dataset
        self.stage = SampleStage(options, config.training)
        self._stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        try:
            self._length: int | None = len(dataset)
        except TypeError:
            self._length = None

    @property
    def runs_users_code(self) -> bool:
        return True

    def steps_from(self, cursor: Cursor) -> int | None:
        if cursor.finished or self._length is None:
            return 0 if cursor.finished else None
        return len(self._steps(cursor.position, min(self._length, self._stop() or self._length)))

    def _stop(self) -> int | None:
        return None if self.config.most_steps is None else self.config.most_steps * self.config.step_size

    def _steps(self, start: int, stop: int) -> SharedSteps:
        stop -= (stop - start) % self.config.step_size if self.config.drop_last else 0
        return SharedSteps(
            start, stop, self.config.step_size, self.config.rank, self.config.world_size, pad=self.config.training
        )

    def data_identity(self) -> dict[str, Any]:
        return {"samples": self._length, "fingerprint": digest("stream", self._length)}

    def resumable(self, cursor: Cursor) -> Cursor:
        if cursor.finished or not cursor.position or (self._stateful and cursor.stream is not None):
            return cursor
        warnings.warn(
            f"{type(self.dataset).__name__} has no state_dict and load_state_dict, so epoch {cursor.epoch} "
            "starts again. Give it both to resume in mid-epoch.",
            stacklevel=4,
        )
        return Cursor(epoch=cursor.epoch, cycle=cursor.cycle)

    def _snapshot(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict()) if self._stateful else None

    def batches(self, run: EpochPass, totals: Counter[str]) -> Generator[CountedBatch, None, None]:
        origin = run.start
        if origin.finished:
            return
        if self.data.stream_start is None:
            self.data.stream_start = self._snapshot()
        if self.config.repeats and not origin.position:
            origin = replace(origin, stream=self.data.stream_start)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch_of(origin))
        if origin.stream is not None:
            self.dataset.load_state_dict(copy.deepcopy(origin.stream))
        cursors = {0: origin if origin.stream is not None else replace(origin, stream=self._snapshot())}
        run.after = lambda steps: cursors[steps]
        with contextlib.closing(self.stage.run(self._tasks(origin, cursors))) as collated:
            for batch, task in collated:
                if run.index_tracker is not None:
                    run.index_tracker.add(task.draws.positions)
                if self.batch_stage.needed:
                    batch = self.batch_stage.prepare(batch, self._origin(task.draws))
                yield batch, len(task.draws)

    def _origin(self, draws: Draws) -> BatchContext:
        def locate(sample: int) -> str:
            return f"sample {draws.positions[min(sample, len(draws) - 1)]} of the stream"

        return BatchContext(draws, locate, threads=self.config.threads)

    def _tasks(self, origin: Cursor, cursors: dict[int, Cursor]) -> Iterator[SampleTask]:
        """Reads one step ahead, to know which is the last. Notes the cursor after each."""
        epoch = self.epoch_of(origin)
        position = origin.position
        step = 0
        stream, samples = self._pull(None, epoch, position)
        if not samples and not position and origin.stream is not None:  # the state was the last epoch's end
            stream, samples = self._pull(None, epoch, position)
        if samples and self.config.world_size > 1 and not self.data.stream_checked:
            self.data.stream_checked = True
            self._check_same_stream(samples[0])
        while len(steps := self._steps(position, position + len(samples))):
            positions = steps.positions(0, 1)[0]
            items = [samples[at] for at in (positions - position).tolist()]
            position += len(samples)
            step += 1
            snapshot = self._snapshot()
            samples = self._pull(stream, epoch, position)[1] if len(samples) == self.config.step_size else []
            finished = not len(self._steps(position, position + len(samples)))
            cursors[step] = replace(
                origin, position=position, finished=finished, stream=self._snapshot() if finished else snapshot
            )
            if step > _CURSORS_KEPT:
                del cursors[step - _CURSORS_KEPT]
            draws = Draws(self.config.seed, epoch, positions, self.config.training)
            yield SampleTask(items, draws, positions if self.config.options.return_index else None)
        if not step:
            if not position and (self.config.drop_last or not samples):
                raise ValueError(
                    f"{type(self.dataset).__name__} gave {len(samples)} samples, too few for a batch. Use an "
                    "iterable that can be read again each epoch, or set drop_last=False."
                )
            cursors[0] = replace(origin, finished=True, stream=self._snapshot())

    def _pull(self, stream: Iterator[Any] | None, epoch: int, position: int) -> tuple[Iterator[Any], list[Any]]:
        """The samples of one step over all ranks."""
        stop = min(position + self.config.step_size, self._stop() or position + self.config.step_size)
        seeds = Draws(self.config.seed, epoch, np.arange(position, stop), self.config.training).child("stream").bits()
        samples = []
        with borrowed_generators():
            if stream is None:
                seed_generators(
                    int(Draws(self.config.seed, epoch, np.zeros(1, np.int64), self.config.training).bits()[0])
                )
                stream = iter(self.dataset)
            with contextlib.suppress(StopIteration):
                for seed in seeds.tolist():
                    seed_generators(seed)
                    samples.append(next(stream))
        return stream, samples

    def _check_same_stream(self, sample: Any) -> None:
        """A stream that shards itself would be sharded twice, and most of its samples silently lost."""
        if not is_distributed() or torch.distributed.get_world_size() != self.config.world_size:
            return
        marks: list[Any] = [None] * self.config.world_size
        torch.distributed.all_gather_object(marks, digest(_content(sample)))
        if len(set(marks)) > 1:
            raise ValueError(
                f"{type(self.dataset).__name__} gives each rank other samples. batchloom splits a stream among "
                "the ranks itself, so remove the dataset's own sharding."
            )


def _content(value: Any) -> Any:
    if isinstance(value, dict):
        return [(key, _content(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_content(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return type(value).__name__
