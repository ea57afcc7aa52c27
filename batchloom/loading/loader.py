"""The Loader: batches from a dataset, the same on any number of threads or ranks and after a resume."""

import contextlib
import os
import time
import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import torch

from batchloom.callers import lightning_caller
from batchloom.datasets.base import Dataset
from batchloom.errors import check_integer
from batchloom.kernel.choice import kernel
from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.index_tracker import IndexTracker, with_seen_indices
from batchloom.loading.indexed_source import IndexedSource
from batchloom.loading.integration.fabric import FabricReady
from batchloom.loading.integration.fit_loop import FitLoopFetch, load_overlooked_state
from batchloom.loading.integration.precision import changes_default_dtype, shielded
from batchloom.loading.machine import resolve_ranks
from batchloom.loading.once_logger import OnceLogger
from batchloom.loading.open_data import OpenData
from batchloom.loading.options import Options, resolve_seed
from batchloom.loading.progress import Progress
from batchloom.loading.run_config import RunConfig, TrainerContext
from batchloom.loading.snapshot import snapshot
from batchloom.loading.state import save_state
from batchloom.loading.statistics.estimator import SharedStatistics, StatisticsEstimator, settled
from batchloom.loading.stream_source import StreamSource
from batchloom.ranges import ints
from batchloom.transforms import Normalize
from batchloom.transforms.chain import Chain
from batchloom.transforms.values import Statistics

_COUNTS = (
    "samples",
    "batches",
    "bytes_read",
    "bytes_decoded",
    "requests",
    "bytes_fetched",
    "cache_hits",
    "retries",
    "replaced",
)
_TIMES = ("wait_seconds", "read_seconds", "decode_seconds", "gather_seconds", "transform_seconds")


@dataclass(eq=False, repr=False)
class Loader(Options, FabricReady):
    """An iterable of batches. Each pass is one epoch, and its threads and files end with it.

    The dataset and the options may be assigned, or changed in place. That takes effect at the next pass.

    Args:
        dataset: One of ours, or any map-style or iterable torch dataset.
        rank: With `world_size`, by default from `torch.distributed`, else one process.
        world_size: The number of ranks that share the data.
        training: False evaluates: file order, every row once, no weights, fixed draws.
    """

    dataset: Any
    _: KW_ONLY
    rank: int | None = None
    world_size: int | None = None
    training: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.seed = resolve_seed(self.seed)
        self._totals: Counter[str] = Counter()
        self._shared_statistics: dict[Normalize, SharedStatistics] = {}
        self._default_dtype = torch.get_default_dtype()
        self._length_told: tuple[weakref.ref[Any], int | None] | None = None
        self._attach()
        self._forget_process()
        self._source()

    def _attach(self) -> None:
        """Set what a loader's owner supplies."""
        self._open_data = OpenData(self.dataset)
        self._own_progress = Progress()
        self._trainer_context = TrainerContext()
        self._once_logger = OnceLogger()

    def _forget_process(self) -> None:
        self._latest_source: BatchSource | None = None
        self._latest_snapshot: Any = None
        self._index_tracker: IndexTracker | None = None  # of the latest pass, if that was a Trainer's prediction
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    @property
    def _progress(self) -> Progress:
        return self._own_progress.current()

    def _replace_data(self, data: OpenData) -> None:
        """Drop what was read and measured from the old data. The count of epochs goes on."""
        if data is not self._open_data:
            self._open_data.cache.drop()
        self._open_data = data

    def _training_data(self) -> OpenData | None:
        """What `Normalize` measures."""
        return self._open_data if self.training else None

    def _statistics_for(self, steps: list[Any], estimator: StatisticsEstimator) -> dict[int, Statistics]:
        return estimator.statistics_for(steps)

    def _source(self) -> BatchSource:
        """The source for the dataset and the options as they now are."""
        if not self._open_data.holds(self.dataset):
            self._replace_data(OpenData(self.dataset))
        data = self._open_data
        values = self._shared_options()
        options = Options(**values)
        rank, world_size = resolve_ranks(self.rank, self.world_size)
        say = partial(self._once_logger.info, rank)
        steps = Chain(options._transform_for(self.training)).steps
        estimator = StatisticsEstimator(
            self._training_data, options, self._trainer_context, self._shared_statistics, say
        )
        statistics = self._statistics_for(steps, estimator)

        current = (
            snapshot([data, values, statistics, self.training]),
            rank,
            world_size,
            self._trainer_context,
            os.getpid(),
        )
        if self._latest_source is None or current != self._latest_snapshot:
            options = replace(options, transform=settled(steps, statistics), eval_transform=None)
            config = RunConfig.resolve(options, self._trainer_context, self.training, int(rank), int(world_size))
            kind = IndexedSource if isinstance(data.dataset, Dataset) else StreamSource
            source = kind(data, config, say)
            if self._latest_source is not None:
                self._totals.update({"transform_seconds": self._latest_source.batch_stage.seconds})
            self._latest_source = source
            self._latest_snapshot = current
        return self._latest_source

    def _last_source(self) -> BatchSource:
        return self._latest_source or self._source()

    def __len__(self) -> int:
        """The batches in a whole epoch, also when resuming in the middle of one."""
        steps = self._source().steps_from(Cursor())
        if steps is None:
            raise TypeError(f"{type(self.dataset).__name__} has no length, so its Loader has none.")
        return steps

    def __iter__(self) -> Iterator[Any]:
        """Nothing happens until the first `next`: Lightning makes iterators that it never uses."""
        batches = self._iterate()
        self._passes.add(batches)
        return batches

    def _iterate(self) -> Generator[Any, None, None]:
        asked_at = time.perf_counter()
        source, run = self._begin_pass()
        before_batch = run.before_batch
        totals = self._totals
        left = source.steps_from(run.start)
        final_form = source.batch_stage.final_form
        batches = source.batch_stage.deliver(source.batches(run, totals), source.runs_users_code)
        if source.runs_users_code:
            batches = shielded(batches, self._default_dtype if self._trainer_context.steps_change_dtype else None)
        with contextlib.closing(batches):
            for batch, count in batches:
                batch = final_form(batch)
                if before_batch is not None:
                    before_batch()
                run.delivered += 1
                if run.delivered == left:  # Lightning never asks for more, so clean up before the last batch
                    batches.close()
                totals["samples"] += count
                totals["batches"] += 1
                totals["wait_seconds"] += time.perf_counter() - asked_at  # type: ignore[assignment]
                yield batch
                asked_at = time.perf_counter()

    def _begin_pass(self) -> tuple[BatchSource, EpochPass]:
        loop = lightning_caller("_Loop")
        if loop is not None:
            changes_dtype = changes_default_dtype(loop.trainer.precision)
            self._trainer_context = replace(self._trainer_context, steps_change_dtype=changes_dtype)
        source = self._source()
        fetch = FitLoopFetch.under_way()
        if fetch is not None:
            self._check_length_is_as_told(fetch, source)
        elif loop is not None:
            self._check_means_are_exact(loop.trainer, source)
        run = self._progress.begin_pass(source, fetch)
        if loop is not None and loop.trainer.predicting:
            self._index_tracker = run.index_tracker = IndexTracker()
            run.before_batch = run.index_tracker.note_handed
        if fetch is not None and (run.start.position or run.start.cycle):
            fetch.catch_up(self, source.steps_before(run.start), cycled=run.start.cycle > 0)
        return source, run

    def _check_length_is_as_told(self, fetch: FitLoopFetch, source: BatchSource) -> None:
        combined = fetch.loop._combined_loader
        length = source.steps_from(Cursor())
        if self._length_told is None or self._length_told[0]() is not combined:
            self._length_told = weakref.ref(combined), length
        elif length != self._length_told[1]:
            source.data.warn_once(
                f"The Loader's `dataset` or batch size was changed, so that it has {length} batches, but Lightning "
                f"still counts on {self._length_told[1]}. Set Trainer(reload_dataloaders_every_n_epochs=1)."
            )

    def _check_means_are_exact(self, trainer: Any, source: BatchSource) -> None:
        """A DataModule's callback makes them exact. A bare Loader can only say how."""
        if trainer.predicting or any(hasattr(callback, "make_means_exact") for callback in trainer.callbacks):
            return
        samples = source.data_identity()["samples"]
        if samples is not None and samples % source.config.world_size:
            source.data.warn_once(
                f"{samples} samples do not divide evenly among {source.config.world_size} ranks, and Lightning then "
                "gets the mean of self.log(..., sync_dist=True) wrong. Give it batch_size=float(...), "
                "or use a batchloom DataModule."
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. If this is never called, each finished pass moves on by one."""
        check_integer("epoch", epoch, least=0)
        self._progress.set_epoch(int(epoch))

    def _set_samplers_epoch(self, epoch: int) -> None:
        if lightning_caller("_FabricDataLoader") is not None:
            self._progress.end_pass()  # Fabric counts from 0 again after a resume, so its number is of no use
            return
        loop = lightning_caller("_Loop")
        if loop is None:
            self.set_epoch(epoch)
            return
        training = loop is loop.trainer.fit_loop
        if training:
            load_overlooked_state(loop)
        self._progress.start_epoch(epoch, training)

    @property
    def batch_sampler(self) -> Any:
        """Lightning calls its `sampler.set_epoch` and asks it for a prediction's `batch_indices`.

        The DeepSpeed strategy reads its `batch_size`.
        """
        source = self._last_source()
        config = source.config
        sampler = SimpleNamespace(set_epoch=self._set_samplers_epoch)
        batch_sampler = SimpleNamespace(sampler=sampler, batch_size=config.batch_size, drop_last=config.drop_last)
        loop = lightning_caller("_PredictionLoop")
        if loop is None or self._index_tracker is None:
            return batch_sampler
        dataset = source.data.dataset
        index_of = dataset.index_of if isinstance(dataset, Dataset) else ints
        return with_seen_indices(batch_sampler, loop, self._index_tracker, index_of)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed over. It is the same on all ranks."""
        for_trainer = lightning_caller("CombinedLoader") is not None
        fit_pass = self._progress.last_fit_pass() if for_trainer else None
        place = fit_pass or self._progress
        cursor = place.cursor()
        # A position means something only in the order that it was reached in.
        if place.source is not None and (cursor.under_way or for_trainer):
            return save_state(cursor, place.source)
        source = self._source()
        if place.source is not None and place.source.data.original is not source.data.original:
            cursor = replace(cursor, stream=None)
        return save_state(cursor, source)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from the saved place, on any number of ranks and with any batch size."""
        self._progress.load(state, self._source())

    def stats(self) -> dict[str, Any]:
        """Totals so far. `bytes_read` is as stored; the times of the stages are summed over threads."""
        source = self._last_source()
        totals = self._totals + source.work_under_way()
        totals.update({"transform_seconds": source.batch_stage.seconds})
        amounts = {name: int(totals[name]) for name in _COUNTS} | {name: float(totals[name]) for name in _TIMES}
        return amounts | {
            "shuffle": source.shuffle_kind(),
            "backend": source.batch_stage.backend,
            "threads": source.config.threads,
            "engine": kernel().name,
        }

    def close(self) -> None:
        """End any pass under way and free the cache. The loader can be used again."""
        for batches in list(self._passes):
            batches.close()
        self._open_data.cache.drop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        of_this_process = ("_latest_source", "_latest_snapshot", "_passes", "_length_told", "_index_tracker")
        return self.__dict__ | dict.fromkeys(of_this_process)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_process()

    def __repr__(self) -> str:
        return f"Loader({self.dataset!r}, training={self.training})"
