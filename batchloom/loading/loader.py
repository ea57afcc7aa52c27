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
from batchloom.kernel.libraries import engine_name
from batchloom.loading.batch_format import Batches, as_tuple
from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.index_tracker import IndexTracker
from batchloom.loading.indexed_source import IndexedSource
from batchloom.loading.integration.fabric import FabricReady
from batchloom.loading.integration.fit_loop import FitLoopFetch, load_overlooked_state
from batchloom.loading.integration.precision import changes_default_dtype, without_step_precision
from batchloom.loading.integration.prediction_loop import with_seen_indices
from batchloom.loading.integration.trainer_checks import LengthCheck, warn_of_inexact_means
from batchloom.loading.machine import resolve_ranks
from batchloom.loading.once_logger import LogOnce, OnceLogger
from batchloom.loading.open_data import OpenData
from batchloom.loading.options import Options, resolve_seed
from batchloom.loading.progress import Progress
from batchloom.loading.run_config import RunConfig, TrainerContext
from batchloom.loading.snapshot import snapshot
from batchloom.loading.split_state import SplitState
from batchloom.loading.state import save_state
from batchloom.loading.statistics.estimator import SharedStatistics, StatisticsEstimator
from batchloom.loading.statistics.normalize_steps import copy_steps
from batchloom.loading.stream_source import StreamSource
from batchloom.ranges import ints
from batchloom.transforms import Normalize
from batchloom.transforms.chain import Chain
from batchloom.transforms.values import Statistics

# The totals that `Loader.stats` reports.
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

# The attributes that `Loader._reset_process_attributes` sets. They are neither pickled nor copied.
_PROCESS_ATTRIBUTES = ("_latest_source", "_source_inputs", "_index_tracker", "_length_check", "_open_iterators")


@dataclass(eq=False, repr=False)
class Loader(Options, FabricReady):
    """An iterable of batches, in an order that follows from the seed and the epoch.

    Each pass over it is one epoch, and its threads and open files end with the pass. A finished pass moves on by one
    epoch; one that is broken off starts its epoch again. `state_dict` and `load_state_dict` resume in mid-epoch.

    Besides the arguments below it takes, as keywords, the options that it shares with every DataModule, such as
    `batch_size`, `shuffle` and `transform`. Each argument is also an attribute, which may be assigned or changed in
    place. That takes effect at the next pass.

    Args:
        dataset: A batchloom dataset, or any map-style or iterable torch dataset.
        rank: This process's number among the ranks. By default it comes from `torch.distributed`, or else is 0.
        world_size: The number of ranks that share the data. By default it comes from `torch.distributed`, or else is 1.
        training: False evaluates: each sample comes once and in file order, weights are ignored, and random draws are
            the same in every pass.

    Raises:
        ValueError: An option is not valid, or does not suit the dataset.
        DataError: The data cannot be read. During a pass, this is raised at the batch that it spoils.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> np.savez("data.npz", x=np.zeros((10, 3), "float32"), y=np.arange(10))
        >>> loader = Loader(NPZDataset("data.npz"), batch_size=4, shuffle=False)
        >>> [batch["y"].tolist() for batch in loader]
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]

        Another Loader goes on from where this one stops:

        >>> first_batch = next(iter(loader))
        >>> resumed = Loader(NPZDataset("data.npz"), batch_size=4, shuffle=False)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch["y"].tolist() for batch in resumed]
        [[4, 5, 6, 7], [8, 9]]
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
        self._attach()
        self._reset_process_attributes()
        self._source()  # checks the options against the data, before any thread starts

    def _attach(self) -> None:
        """Set the attributes that a DataModule's loaders, which override this, take from their DataModule."""
        self._split_state = SplitState(OpenData(self.dataset))
        self._trainer_context = TrainerContext()
        self._once_logger = OnceLogger()

    def _reset_process_attributes(self) -> None:
        self._latest_source: BatchSource | None = None
        self._source_inputs: Any = None  # a snapshot of all that `_latest_source` was built from
        self._index_tracker: IndexTracker | None = None  # of the latest pass that was a Trainer's prediction
        self._length_check = LengthCheck()
        self._open_iterators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    # Iterating

    def __len__(self) -> int:
        """The number of batches in a whole epoch, also when resuming in the middle of one.

        Raises:
            TypeError: The dataset is an iterable without a length.
        """
        steps = self._source().steps_from(Cursor())
        if steps is None:
            raise TypeError(f"{type(self.dataset).__name__} has no length, so its Loader has none.")
        return steps

    def __iter__(self) -> Iterator[Any]:
        """One pass over the data. It begins at the first `next`, since Lightning makes iterators that it never uses."""
        iterator = self._iterate()
        self._open_iterators.add(iterator)
        return iterator

    def _iterate(self) -> Generator[Any, None, None]:
        asked_at = time.perf_counter()
        source, epoch_pass = self._begin_pass()
        batches = self._batches_of(source, epoch_pass)

        batch_count = source.steps_from(epoch_pass.start)
        tuple_keys = source.config.options.as_tuple
        may_lack_targets = source.config.trainer_context.predicts
        before_batch = epoch_pass.before_batch
        totals = self._totals

        with contextlib.closing(batches):
            for batch, sample_count in batches:
                if tuple_keys is not None:
                    batch = as_tuple(batch, tuple_keys, may_lack_targets)
                if before_batch is not None:
                    before_batch()

                epoch_pass.delivered += 1  # this is what moves the cursor
                if epoch_pass.delivered == batch_count:
                    batches.close()  # now, since Lightning never asks for a batch after the last

                totals["samples"] += sample_count
                totals["batches"] += 1
                totals["wait_seconds"] += time.perf_counter() - asked_at  # type: ignore[assignment]
                yield batch
                asked_at = time.perf_counter()

    def _begin_pass(self) -> tuple[BatchSource, EpochPass]:
        """Decide which source the pass reads, and from which cursor. Under a Trainer, also fit in with its loop."""
        loop = lightning_caller("_Loop")
        if loop is None:
            source = self._source()
            return source, self._progress.begin_pass(source, fetch=None)

        changes_dtype = changes_default_dtype(loop.trainer.precision)
        self._trainer_context = replace(self._trainer_context, steps_change_dtype=changes_dtype)
        source = self._source()

        fetch = FitLoopFetch.current()
        if fetch is None:
            warn_of_inexact_means(loop.trainer, source)
        else:
            self._length_check.warn_if_changed(fetch, source)

        epoch_pass = self._progress.begin_pass(source, fetch)
        if loop.trainer.predicting:
            self._index_tracker = IndexTracker()
            epoch_pass.index_tracker = self._index_tracker
            epoch_pass.before_batch = self._index_tracker.note_delivered

        start = epoch_pass.start
        if fetch is not None and (start.position or start.cycle):
            fetch.catch_up(self, source.steps_before(start), cycled=start.cycle > 0)
        return source, epoch_pass

    def _batches_of(self, source: BatchSource, epoch_pass: EpochPass) -> Batches:
        """The batches of a pass: read, put through both stages, and on their device."""
        batches = source.batches(epoch_pass, self._totals)
        batches = source.batch_stage.deliver(batches, source.runs_users_code)
        if not source.runs_users_code:
            return batches
        default_dtype = self._default_dtype if self._trainer_context.steps_change_dtype else None
        return without_step_precision(batches, default_dtype)

    # The source of batches

    def _source(self) -> BatchSource:
        """The source for the dataset and the options as they are now. It is built again only if they have changed."""
        if not self._split_state.data.holds(self.dataset):
            self._split_state = self._split_state.with_data(OpenData(self.dataset))
        option_values = self._shared_options()
        options = Options(**option_values)
        rank, world_size = resolve_ranks(self.rank, self.world_size)
        log_once = partial(self._once_logger.info, rank)

        steps = Chain(options._transform_for(self.training)).steps
        estimator = StatisticsEstimator(
            training_data=self._training_data,
            options=options,
            trainer_context=self._trainer_context,
            shared=self._shared_statistics,
            log_once=log_once,
        )
        statistics = self._statistics_for(steps, estimator)

        settings = snapshot([self._split_state.data, option_values, statistics, self.training])
        inputs = (settings, rank, world_size, self._trainer_context, os.getpid())
        if self._latest_source is not None and inputs == self._source_inputs:
            return self._latest_source

        steps = copy_steps(steps, statistics, self._trainer_context.old_defaults)
        options = replace(options, transform=steps, eval_transform=None if options.eval_transform is None else steps)
        config = RunConfig.resolve(options, self._trainer_context, self.training, int(rank), int(world_size))
        source = _build_source(self._split_state.data, config, log_once)
        if self._latest_source is not None:
            self._totals["transform_seconds"] += self._latest_source.batch_stage.seconds  # type: ignore[assignment]
        self._latest_source = source
        self._source_inputs = inputs
        return source

    def _last_source(self) -> BatchSource:
        """The source that was built last, without regard to what has been assigned since."""
        return self._latest_source or self._source()

    def _training_data(self) -> OpenData | None:
        """The data on which `Normalize` measures its statistics, if this loader knows of any."""
        return self._split_state.data if self.training else None

    def _statistics_for(self, steps: list[Any], estimator: StatisticsEstimator) -> dict[int, Statistics]:
        """The statistics that transforms need, by their index. A DataModule may take them from a checkpoint instead."""
        return estimator.statistics_for(steps)

    # Epochs and state

    @property
    def _progress(self) -> Progress:
        return self._split_state.progress.active()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, and with it the order and the random draws.

        Once this has been called, a finished pass no longer moves on to the next epoch by itself.
        """
        check_integer("epoch", epoch, least=0)
        self._progress.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was yielded, however many more have been prefetched.

        Returns:
            State for `load_state_dict`, which is the same on all ranks. It holds only plain values, apart from any
            state that an iterable dataset has of its own.
        """
        for_trainer = lightning_caller("CombinedLoader") is not None
        fit_pass = self._progress.last_fit_pass() if for_trainer else None
        cursor_owner = fit_pass or self._progress
        cursor = cursor_owner.cursor()
        cursor_source = cursor_owner.source

        # A position means something only in the order in which it was reached.
        if cursor_source is not None and (cursor.under_way or for_trainer):
            return save_state(cursor, cursor_source)

        source = self._source()
        if cursor_source is not None and not cursor_source.has_same_dataset(source):
            cursor = replace(cursor, stream=None)
        return save_state(cursor, source)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from saved state. Training may do so on any number of ranks and at any batch size.

        Raises:
            ValueError: The state is damaged, or is of other data, another seed or another order. With
                `strict_resume=False` this is a warning, and the epoch starts again.
        """
        self._progress.load(state, self._source())

    # What Lightning asks of a DataLoader

    @property
    def batch_sampler(self) -> Any:
        """A stand-in for a DataLoader's batch sampler, for Lightning's use. It cannot be iterated.

        Lightning calls its `sampler.set_epoch`, and takes a prediction's `batch_indices` from it. The DeepSpeed
        strategy reads its `batch_size`.
        """
        source = self._last_source()
        batch_sampler = SimpleNamespace(
            sampler=SimpleNamespace(set_epoch=self._set_epoch_through_sampler),
            batch_size=source.config.batch_size,
            drop_last=source.config.drop_last,
        )
        prediction_loop = lightning_caller("_PredictionLoop")
        if prediction_loop is None or self._index_tracker is None:
            return batch_sampler

        dataset = source.data.dataset
        index_of = dataset.index_of if isinstance(dataset, Dataset) else ints
        return with_seen_indices(batch_sampler, prediction_loop, self._index_tracker, index_of)

    def _set_epoch_through_sampler(self, epoch: int) -> None:
        """`batch_sampler.sampler.set_epoch`, whose meaning depends on whether Fabric, a Trainer or a user calls it."""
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

    # Reporting, closing and copying

    def stats(self) -> dict[str, Any]:
        """What this loader has done so far, and the choices that it has made.

        Returns:
            A dict with these keys.

            - `samples`, `batches`: what has been yielded.
            - `bytes_read`, `bytes_decoded`: as stored, and after decompression.
            - `requests`, `bytes_fetched`, `cache_hits`, `retries`: reads of remote data.
            - `replaced`: damaged samples that `max_damaged` let it replace.
            - `wait_seconds`: the time that the caller spent waiting for batches.
            - `read_seconds`, `decode_seconds`, `gather_seconds`, `transform_seconds`: summed over threads.
            - `shuffle`, `backend`, `threads`, `engine`: what was chosen.
        """
        source = self._last_source()
        totals = self._totals + source.work_under_way()
        totals["transform_seconds"] += source.batch_stage.seconds  # type: ignore[assignment]

        counts = {name: int(totals[name]) for name in _COUNTS}
        times = {name: float(totals[name]) for name in _TIMES}
        choices = {
            "shuffle": source.shuffle_kind(),
            "backend": source.batch_stage.backend,
            "threads": source.config.threads,
            "engine": engine_name(),
        }
        return counts | times | choices

    def close(self) -> None:
        """End any pass and the workers, and free the cache, as a `with` block does. The loader stays usable."""
        for iterator in list(self._open_iterators):
            iterator.close()
        self._split_state.data.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(_PROCESS_ATTRIBUTES)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        self._reset_process_attributes()

    def __repr__(self) -> str:
        return f"Loader({self.dataset!r}, training={self.training})"


def _build_source(data: OpenData, config: RunConfig, log_once: LogOnce) -> BatchSource:
    if isinstance(data.dataset, Dataset):
        return IndexedSource(data, config, log_once)
    return StreamSource(data, config, log_once)
