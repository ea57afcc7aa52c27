"""What a Loader draws batches from, for one setting of its options."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from batchloom.loading.caching import CacheSlot
from batchloom.loading.finishing import Finisher
from batchloom.loading.machine import default_threads
from batchloom.loading.options import Options, resolve_seed
from batchloom.loading.progress import Pass, Place, Progress
from batchloom.sampling.blocks import Shuffle
from batchloom.sizes import parse_bytes

log = logging.getLogger("lightning.pytorch.batchloom")

Counted = tuple[Any, int]  # a batch, and the samples in it


@dataclass
class Setting:
    """What a loader's owner supplies. A DataModule keeps one for each split, as Lightning rebuilds loaders."""

    progress: Progress = field(default_factory=Progress)
    device: torch.device | None = None  # where the Trainer wants batches
    ranks_on_node: int | None = None
    frozen: bool = False  # every epoch like the first, for the Trainer's `overfit_batches`
    kept: dict[str, Any] = field(default_factory=dict)  # what outlives a feed
    cache: CacheSlot = field(default_factory=CacheSlot)
    said: set[str] = field(default_factory=set)  # warnings and log lines that are given once
    training_data: Callable[[], Any] | None = None  # gives the training split, for `Normalize` to measure
    shared: dict[str, Any] = field(default_factory=dict)  # one for all splits of a DataModule; it pickles

    def first_time(self, topic: str) -> bool:
        new = topic not in self.said
        self.said.add(topic)
        return new

    def say(self, rank: int, line: str) -> None:
        """Log a line once for all splits, on the first rank."""
        lines = self.shared.setdefault("lines", set())
        if not rank and line not in lines and log.isEnabledFor(logging.INFO):
            lines.add(line)
            log.info("%s", line)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"kept": {}, "training_data": None}


class Feed(ABC):
    def __init__(self, options: Options, training: bool, rank: int, world_size: int, setting: Setting) -> None:
        self.options, self.training, self.setting = options, training, setting
        self.rank, self.world_size = rank, world_size
        self.seed, self.limit = resolve_seed(options.seed), parse_bytes(options.memory_limit)
        self.threads = default_threads(setting.ranks_on_node) if options.num_threads is None else options.num_threads
        self.step_size = options.global_batch_size or options.batch_size * world_size  # over all ranks
        if not training:
            self.step_size = world_size * (options.eval_batch_size or -(-self.step_size // world_size))
        if self.step_size < world_size:
            raise ValueError(f"global_batch_size={self.step_size} is less than the {world_size} ranks. Raise it.")
        limits = [limit for limit in (options.overfit, options.max_batches) if limit and training]
        self.most_steps = min(limits, default=None)
        self.drop_last = options.drop_last and training
        self.finisher = Finisher(options, training, setting.device, self.threads, partial(setting.say, rank))

    def epoch_of(self, place: Place) -> int:
        """The epoch whose order and draws are used."""
        return place.epoch if self.training and not (self.options.overfit or self.setting.frozen) else 0

    @abstractmethod
    def steps_from(self, place: Place) -> int | None:
        """The batches left in the epoch for this rank, if that is known."""

    @abstractmethod
    def batches(self, run: Pass, totals: Counter[str]) -> Generator[Counted, None, None]:
        """The batches from `run.origin` on. Sets `run.after`, and adds the work done to `totals`."""

    @abstractmethod
    def data_identity(self) -> dict[str, Any]:
        """What must be the same for any resume."""

    def order_identity(self, shuffle: Shuffle | None) -> dict[str, Any]:
        """What must also be the same in the middle of an epoch."""
        return {} if self.training else {"evaluation": [self.step_size, self.world_size]}

    def resumable(self, place: Place) -> Place:
        """The place itself, or the nearest before it that can be reached."""
        return place

    def shuffle_kind(self) -> str | bool:
        return False

    def work_under_way(self) -> Counter[str]:
        """Work of running passes that `totals` does not have yet."""
        return Counter()
