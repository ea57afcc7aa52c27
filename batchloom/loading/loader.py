"""The Loader: batches from a dataset, the same on any number of threads or ranks and after a resume."""

import contextlib
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
import torch

from batchloom.datasets.base import Dataset
from batchloom.errors import check_integer
from batchloom.kernel.libraries import engine_name
from batchloom.loading.batch_format import Batches, as_tuple
from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.default_dtype import without_step_precision
from batchloom.loading.indexed_source import IndexedSource
from batchloom.loading.machine import resolve_ranks
from batchloom.loading.measuring import KnownStatistics, Measurer
from batchloom.loading.once_logger import OnceLogger
from batchloom.loading.open_data import OpenData
from batchloom.loading.options import Options, resolve_seed
from batchloom.loading.progress import Progress
from batchloom.loading.run_config import RunConfig, TrainerContext
from batchloom.loading.snapshot import Derived
from batchloom.loading.state import carry_over, restore_state, save_state
from batchloom.loading.stream_source import StreamSource
from batchloom.opaque import hide_fields
from batchloom.transforms.chain import Chain
from batchloom.transforms.statistics.steps import copy_steps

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

# The attributes that `_reset_process_attributes` sets. They are neither pickled nor copied.
_PROCESS_ATTRIBUTES = ("_built", "_open_iterators")


@dataclass(eq=False, repr=False)
class BaseLoader(Options):
    """Options, a dataset and a cursor in it. `batchloom.Loader` adds what training frameworks ask of a loader."""

    dataset: Any
    _: KW_ONLY
    rank: int | None = None
    world_size: int | None = None
    training: bool = True

    def __post_init__(self) -> None:
        hide_fields(type(self))
        super().__post_init__()
        self.seed = resolve_seed(self.seed)
        self._totals: Counter[str] = Counter()
        self._default_dtype = torch.get_default_dtype()
        self._attach()
        self._reset_process_attributes()
        self._source()  # checks the options against the data, before any thread starts

    def _attach(self) -> None:
        """Set what outlives a pass. A DataModule's loaders share it with their module."""
        self._data = OpenData(self.dataset)
        self._progress = Progress()
        self._statistics = KnownStatistics()
        self._once_logger = OnceLogger()

    def _reset_process_attributes(self) -> None:
        self._built: Derived[BatchSource] = Derived()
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
        """One pass over the data. It begins at the first `next`, so an iterator that is never used moves nothing."""
        return self._open_iterator(self._progress.begin_pass)

    def _open_iterator(self, begin_pass: Callable[[BatchSource], EpochPass]) -> Iterator[Any]:
        iterator = self._iterate(begin_pass)
        self._open_iterators.add(iterator)
        return iterator

    def _iterate(self, begin_pass: Callable[[BatchSource], EpochPass]) -> Generator[Any, None, None]:
        asked_at = time.perf_counter()
        source = self._source()
        epoch_pass = begin_pass(source)
        skipped, self._progress.skipped = self._progress.skipped, 0
        if skipped and isinstance(source, IndexedSource):
            start = epoch_pass.start
            position = source.sampler.position_after(start.position, skipped)
            epoch_pass.start = replace(start, position=position, finished=skipped >= source.steps_from(start))
            skipped = 0
        batches = self._batches_of(source, epoch_pass)

        batch_count = source.steps_from(epoch_pass.start)
        tuple_keys = source.config.options.as_tuple
        may_lack_targets = source.config.trainer_context.predicts
        totals = self._totals

        with contextlib.closing(batches):
            epoch_pass.delivered = sum(1 for _ in islice(batches, skipped))  # a stream must be read to get there
            for batch, sample_count in batches:
                if tuple_keys is not None:
                    batch = as_tuple(batch, tuple_keys, may_lack_targets)

                epoch_pass.delivered += 1  # this is what moves the cursor
                if epoch_pass.delivered == batch_count:
                    batches.close()  # now, since a loop that knows the length asks for no batch after the last

                totals["samples"] += sample_count
                totals["batches"] += 1
                totals["wait_seconds"] += time.perf_counter() - asked_at  # type: ignore[assignment]
                yield batch
                asked_at = time.perf_counter()

    def _batches_of(self, source: BatchSource, epoch_pass: EpochPass) -> Batches:
        """The batches of a pass: read, put through both stages, and on their device."""
        batches = source.batches(epoch_pass, self._totals)
        batches = source.batch_stage.deliver(batches, source.runs_users_code, source.data.workers)
        if not source.runs_users_code:
            return batches
        default_dtype = self._default_dtype if source.config.trainer_context.steps_change_dtype else None
        return without_step_precision(batches, default_dtype)

    # The source of batches

    def _source(self) -> BatchSource:
        """The source for the dataset and the options as they are now. It is built again only if they have changed."""
        if not self._data.holds(self.dataset):
            self._replace_data(OpenData(self.dataset))
        option_values = self._shared_options()
        options = Options(**option_values)
        context = self._context()
        has_own_ranks = self.rank is not None or self.world_size is not None
        ranks = (self.rank, self.world_size) if has_own_ranks else (context.rank, context.world_size)
        rank, world_size = resolve_ranks(*ranks)
        log_once = partial(self._once_logger.info, rank)

        measurer = Measurer(self._training_data, options, context, log_once)
        steps = Chain(options._transform_for(self.training)).steps
        statistics = self._statistics.for_steps(steps, self.training, measurer)

        def build() -> BatchSource:
            copies = copy_steps(steps, statistics, context.old_defaults)
            eval_transform = None if options.eval_transform is None else copies
            own_options = replace(options, transform=copies, eval_transform=eval_transform)
            config = RunConfig.resolve(own_options, context, self.training, int(rank), int(world_size))
            source_class = IndexedSource if isinstance(self._data.dataset, Dataset) else StreamSource
            source = source_class(self._data, config, log_once)
            if self._built.value is not None:
                self._totals["transform_seconds"] += self._built.value.batch_stage.seconds  # type: ignore[assignment]
            return source

        run = [self.training, rank, world_size, repr(context), os.getpid()]
        # As arrays, which are compared quickly even with a number for each pixel.
        numbers: Any = {index: list(map(np.array, fields.values())) for index, fields in statistics.items()}
        return self._built.get(option_values | {"data": self._data, "statistics": numbers, "run": run}, build)

    def _last_source(self) -> BatchSource:
        """The source that was built last, without regard to what has been assigned since."""
        return self._built.value or self._source()

    def _replace_data(self, data: OpenData) -> None:
        """Drop what was read from the old data. The count of epochs goes on."""
        if data is not self._data:
            self._data.release()
        self._data = data

    def _context(self) -> TrainerContext:
        return TrainerContext()

    def _training_data(self) -> OpenData | None:
        """The data on which `Normalize` measures its statistics, if this loader knows of any."""
        return self._data if self.training else None

    # Epochs and state

    @property
    def epoch(self) -> int:
        """The epoch that a pass would be of, if it began now. After `load_state_dict`, a loop goes on from it."""
        return self._progress.next_start().epoch

    def skip_batches(self, count: int) -> Self:
        """Leave out the first batches of the next pass, for a framework that resumes by counting them.

        Only an iterable dataset has to read them. `set_epoch` may come before or after this.

        Returns:
            This loader.
        """
        check_integer("count", count, least=0)
        self._progress.skipped = int(count)
        return self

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
        return self._state_at(self._progress.latest.cursor(), self._progress.latest.source)

    def _state_at(self, cursor: Cursor, reached_in: BatchSource | None) -> dict[str, Any]:
        if reached_in is not None and cursor.under_way:  # a position means something only in the order that it is from
            return save_state(cursor, reached_in)
        source = self._source()
        return save_state(carry_over(cursor, reached_in, source), source)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from saved state. Training may do so on any number of ranks and at any batch size.

        Raises:
            ValueError: The state is damaged, or is of other data, another seed or another order. With
                `strict_resume=False` this is a warning, and the epoch starts again.
        """
        source = self._source()
        self._progress.go_to(restore_state(state, source), source, resumes=True)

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
        self._data.release()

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
