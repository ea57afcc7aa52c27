"""The Loader: batches from a dataset, the same on any number of threads or ranks and after a resume."""

import contextlib
import os
import time
import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from types import SimpleNamespace
from typing import Any, Self

from batchloom.errors import check_integer
from batchloom.loading.adapters import adapted
from batchloom.loading.copying import LoadsInPlace
from batchloom.loading.feed import Feed, Setting
from batchloom.loading.feeds import make_feed
from batchloom.loading.machine import resolve_ranks
from batchloom.loading.options import Options, resolve_seed
from batchloom.loading.progress import Place
from batchloom.loading.state import restore_state, save_state

_COUNTS = ("samples", "batches", "bytes_read", "bytes_decoded")
_TIMES = ("wait_seconds", "read_seconds", "decode_seconds", "gather_seconds", "transform_seconds")


@dataclass(eq=False, repr=False)
class Loader(Options, LoadsInPlace):
    """An iterable of batches. Each pass is one epoch, and its threads and files end with it.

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
        self._source = adapted(self.dataset)
        self._setting = self._new_setting()
        self._totals: Counter[str] = Counter()
        self._forget_process()
        self._feed()

    def _new_setting(self) -> Setting:
        return Setting()

    def _forget_process(self) -> None:
        self._made: tuple[tuple[Any, ...], Feed] | None = None
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def _feed(self) -> Feed:
        """Made anew when an option was assigned, or `torch.distributed` has started."""
        ranks, values = resolve_ranks(self.rank, self.world_size), self._shared_options()
        plain_types = (int, float, str, type(None))
        marks = [v if isinstance(v, plain_types) else id(getattr(self, k)) for k, v in values.items()]
        key = (os.getpid(), self.training, *ranks, *marks)
        if self._made is None or self._made[0] != key:
            feed = make_feed(self._source, Options(**values), self.training, *ranks, self._setting)
            self._count_transforms()
            self._made = key, feed
        return self._made[1]

    def _count_transforms(self) -> None:
        if self._made is not None:
            self._totals.update({"transform_seconds": self._made[1].finisher.seconds})

    def __len__(self) -> int:
        """The batches in a whole epoch, also when resuming in the middle of one."""
        steps = self._feed().steps_from(Place())
        if steps is None:
            raise TypeError(f"{type(self.dataset).__name__} has no length, so its Loader has none.")
        return steps

    def __iter__(self) -> Iterator[Any]:
        """Nothing happens until the first `next`: Lightning makes iterators that it never uses."""
        batches = self._iterate()
        self._passes.add(batches)
        return batches

    def _iterate(self) -> Generator[Any, None, None]:
        asked_at, feed, totals = time.perf_counter(), self._feed(), self._totals
        run = self._setting.progress.begin()
        left, final_form = feed.steps_from(run.origin), feed.finisher.final_form
        with contextlib.closing(feed.finisher.deliver(feed.batches(run, totals))) as batches:
            for batch, count in batches:
                batch = final_form(batch)
                run.handed += 1
                if run.handed == left:  # Lightning never asks for more, so clean up before the last batch
                    batches.close()
                totals["samples"] += count
                totals["batches"] += 1
                totals["wait_seconds"] += time.perf_counter() - asked_at  # type: ignore[assignment]
                yield batch
                asked_at = time.perf_counter()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. If this is never called, each finished pass moves on by one."""
        check_integer("epoch", epoch, least=0)
        self._setting.progress.set_epoch(int(epoch))

    @property
    def batch_sampler(self) -> Any:
        """Lightning calls `batch_sampler.sampler.set_epoch`. A `sampler` would break its `overfit_batches`."""
        return SimpleNamespace(sampler=SimpleNamespace(set_epoch=self.set_epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed over. It is the same on all ranks."""
        return save_state(self._setting.progress.now(), self._last_feed())

    def _last_feed(self) -> Feed:
        return self._feed() if self._made is None else self._made[1]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from the saved place, on any number of ranks and with any batch size."""
        self._setting.progress.resume(restore_state(state, self._feed(), self.strict_resume))

    def stats(self) -> dict[str, Any]:
        """Totals so far. `bytes_read` is as stored; the times of the stages are summed over threads."""
        feed = self._last_feed()
        totals = self._totals + feed.work_under_way()
        totals.update({"transform_seconds": feed.finisher.seconds})
        amounts = {name: int(totals[name]) for name in _COUNTS} | {name: float(totals[name]) for name in _TIMES}
        return amounts | {
            "shuffle": feed.shuffle_kind(),
            "backend": feed.finisher.backend,
            "threads": feed.threads,
        }

    def close(self) -> None:
        """End any pass under way and free the cache. The loader can be used again."""
        self._end_passes()
        self._setting.kept.clear()
        self._setting.cache.drop()

    def _end_passes(self) -> None:
        for batches in list(self._passes):
            batches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key not in ("_made", "_passes")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_process()

    def __repr__(self) -> str:
        return f"Loader({self.dataset!r}, training={self.training})"
