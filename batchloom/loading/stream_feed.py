"""Batches from a user's iterable dataset. Every rank reads the whole stream and keeps its share."""

import contextlib
import copy
import pickle
import warnings
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch.distributed

from batchloom.loading.feed import Counted, Feed, Setting
from batchloom.loading.machine import distributed
from batchloom.loading.options import Options
from batchloom.loading.per_sample import SampleStage, SampleTask, borrowed_generators, seed_generators
from batchloom.loading.progress import Pass, Place
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.steps import SharedSteps
from batchloom.transforms.planning import Origin

_PLACES_KEPT = 1024  # Lightning lags behind the batches handed over, by an accumulation window at most


class StreamFeed(Feed):
    def __init__(
        self, dataset: Any, options: Options, training: bool, rank: int, world_size: int, setting: Setting
    ) -> None:
        super().__init__(options, training, rank, world_size, setting)
        if options.shuffle in ("global", "blocks"):
            raise ValueError(f"shuffle={options.shuffle!r} needs a map-style dataset: an iterable sets its own order.")
        self.dataset, self.stage = dataset, SampleStage(options, training)
        self._stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        try:
            self._length: int | None = len(dataset)
        except TypeError:
            self._length = None

    def steps_from(self, place: Place) -> int | None:
        if place.finished or self._length is None:
            return 0 if place.finished else None
        return len(self._steps(place.position, min(self._length, self._stop() or self._length)))

    def _stop(self) -> int | None:
        return None if self.most_steps is None else self.most_steps * self.step_size

    def _steps(self, start: int, stop: int) -> SharedSteps:
        stop -= (stop - start) % self.step_size if self.drop_last else 0
        return SharedSteps(start, stop, self.step_size, self.rank, self.world_size, pad=self.training)

    def data_identity(self) -> dict[str, Any]:
        return {"samples": self._length, "fingerprint": digest("stream", self._length)}

    def resumable(self, place: Place) -> Place:
        if place.finished or not place.position or (self._stateful and place.stream is not None):
            return place
        warnings.warn(
            f"{type(self.dataset).__name__} has no state_dict and load_state_dict, so epoch {place.epoch} "
            "starts again. Give it both to resume in mid-epoch.",
            stacklevel=4,
        )
        return Place(place.epoch)

    def _snapshot(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict()) if self._stateful else None

    def batches(self, run: Pass, totals: Counter[str]) -> Generator[Counted, None, None]:
        origin = run.origin
        if origin.finished:
            return
        repeating = self.options.overfit or self.setting.frozen or not self.training
        if repeating and not origin.position:  # always from where the stream first stood
            origin = replace(origin, stream=self.setting.kept.setdefault("first state", self._snapshot()))
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch_of(origin))
        if origin.stream is not None:
            self.dataset.load_state_dict(copy.deepcopy(origin.stream))
        places = {0: origin if origin.stream is not None else replace(origin, stream=self._snapshot())}
        run.after = lambda steps: places[steps]
        with contextlib.closing(self.stage.run(self._tasks(origin, places))) as collated:
            for batch, task in collated:
                if self.finisher.prepares:
                    batch = self.finisher.prepare(batch, self._origin(task.draws))
                yield batch, len(task.draws)

    def _origin(self, draws: Draws) -> Origin:
        def locate(sample: int) -> str:
            return f"sample {draws.positions[min(sample, len(draws) - 1)]} of the stream"

        return Origin(draws, locate, threads=self.threads)

    def _tasks(self, origin: Place, places: dict[int, Place]) -> Iterator[SampleTask]:
        """Reads one step ahead, to know which is the last. Notes the place after each."""
        epoch, position, step = self.epoch_of(origin), origin.position, 0
        stream, samples = self._pull(None, epoch, position)
        if not samples and not position and origin.stream is not None:  # the state was the last epoch's end
            stream, samples = self._pull(None, epoch, position)
        if samples and self.world_size > 1 and self.setting.first_time("same stream"):
            self._check_same_stream(samples[0])
        while len(steps := self._steps(position, position + len(samples))):
            positions = steps.positions(0, 1)[0]
            items = [samples[at] for at in (positions - position).tolist()]
            position, step, snapshot = position + len(samples), step + 1, self._snapshot()
            samples = self._pull(stream, epoch, position)[1] if len(samples) == self.step_size else []
            finished = not len(self._steps(position, position + len(samples)))
            places[step] = Place(origin.epoch, position, finished, stream=self._snapshot() if finished else snapshot)
            if step > _PLACES_KEPT:
                del places[step - _PLACES_KEPT]
            draws = Draws(self.seed, epoch, positions, self.training)
            yield SampleTask(items, draws, positions if self.options.return_index else None)
        if not step:
            if not position and (self.drop_last or not samples):
                raise ValueError(
                    f"{type(self.dataset).__name__} gave {len(samples)} samples, too few for a batch. Use an "
                    "iterable that can be read again each epoch, or set drop_last=False."
                )
            places[0] = replace(origin, finished=True, stream=self._snapshot())

    def _pull(self, stream: Iterator[Any] | None, epoch: int, position: int) -> tuple[Iterator[Any], list[Any]]:
        """The samples of one step over all ranks."""
        stop = min(position + self.step_size, self._stop() or position + self.step_size)
        seeds = Draws(self.seed, epoch, np.arange(position, stop), self.training).child("stream").bits()
        samples = []
        with borrowed_generators():
            if stream is None:
                seed_generators(int(Draws(self.seed, epoch, np.zeros(1, np.int64), self.training).bits()[0]))
                stream = iter(self.dataset)
            with contextlib.suppress(StopIteration):
                for seed in seeds.tolist():
                    seed_generators(seed)
                    samples.append(next(stream))
        return stream, samples

    def _check_same_stream(self, sample: Any) -> None:
        """A stream that shards itself would be sharded twice, and most of its samples silently lost."""
        if not distributed() or torch.distributed.get_world_size() != self.world_size:
            return
        marks: list[Any] = [None] * self.world_size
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
