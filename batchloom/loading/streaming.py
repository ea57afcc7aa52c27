"""A dataset's samples one at a time, for code that wants an `IterableDataset`."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from batchloom.datasets.base import Dataset
from batchloom.datasets.collation import one_sample
from batchloom.errors import check_integer
from batchloom.loading.adapters import adapted, users_dataset
from batchloom.loading.caching import CacheSlot, decoding_warning
from batchloom.loading.machine import is_distributed, resolve_ranks
from batchloom.loading.options import Options, resolve_seed
from batchloom.sampling.draws import Draws
from batchloom.sampling.sampler import Sampler
from batchloom.sizes import MIB, parse_bytes

_READ_BYTES, _READ_ROWS = 1 * MIB, 1024


class StreamingDataset(IterableDataset):
    """Samples in the Loader's order, split over ranks and over the workers of torch's DataLoader.

    Call `set_epoch` before each epoch; it reaches persistent workers too. Shuffled, all ranks get equally
    many samples, so up to `world_size - 1` are repeated. With `shuffle=False` it evaluates: each rank gets
    one range and nothing is repeated. `memory_limit` is for each worker.
    """

    def __init__(
        self,
        dataset: Any,
        shuffle: bool | str = True,
        seed: int | None = None,
        *,
        block_size: int | None = None,
        memory_limit: int | str = "1GiB",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        Options(shuffle=shuffle, seed=seed, block_size=block_size, memory_limit=memory_limit)
        self._unsharded = adapted(dataset)
        if not isinstance(self._unsharded, Dataset):
            raise ValueError(f"StreamingDataset needs a map-style dataset, not a {type(dataset).__name__}.")
        self.dataset, self.shuffle, self.seed = dataset, shuffle, resolve_seed(seed)
        self.block_size, self.memory_limit = block_size, memory_limit
        self.rank, self.world_size = rank, world_size
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._cache_slot = CacheSlot()
        sampler = self._sampler()
        cache = self._cache_slot.cache_for(self._unsharded, sampler, sampler.shuffle)
        for warning in filter(
            None, [sampler.poor_shuffle_warning(), decoding_warning(self._unsharded, sampler, cache)]
        ):
            warnings.warn(warning, stacklevel=2)

    def set_epoch(self, epoch: int) -> None:
        check_integer("epoch", epoch, least=0)
        self._epoch.fill_(epoch)

    def _sampler(self) -> Sampler:
        rank, world_size = resolve_ranks(self.rank, self.world_size)
        return Sampler(
            self._unsharded.layout,
            training=bool(self.shuffle),
            shuffle=self.shuffle,
            block_size=self.block_size,
            limit=parse_bytes(self.memory_limit),
            step_size=world_size,  # a step is one sample on each rank
            rank=rank,
            world_size=world_size,
        )

    def __len__(self) -> int:
        """The samples of this rank."""
        return len(self._sampler().steps()[0])

    def __iter__(self) -> Iterator[Any]:
        sampler, epoch, dataset = self._sampler(), int(self._epoch), self._unsharded
        order = sampler.order(sampler.shuffle, self.seed, epoch)
        cache = self._cache_slot.cache_for(dataset, sampler, sampler.shuffle)
        theirs = users_dataset(dataset)
        with cache.opened(), contextlib.closing(self._positions(sampler)) as runs:
            for positions in runs:
                rows = order(positions)
                samples = dataset._read(rows, Draws(self.seed, epoch, positions, sampler.training), cache)
                for at in range(len(rows)):
                    yield one_sample(samples, at) if theirs is None else theirs[int(samples["row"][at])]

    def _positions(self, sampler: Sampler) -> Any:
        """This worker's positions, a read at a time."""
        info, steps = get_worker_info(), sampler.steps()[0]
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        size = max(1, min(_READ_ROWS, _READ_BYTES // max(1, sampler.layout.sample_bytes)))
        # Shuffled, workers take turns, which keeps each on its own lanes. In file order, each takes a range.
        turns = workers if sampler.training else 1
        start, stop = (0, len(steps)) if sampler.training else (len(steps) * np.array([worker, worker + 1]) // workers)
        for first in range(start, stop, size * turns):
            positions = steps.positions(first, min(stop, first + size * turns))[0][worker % turns :: turns]
            if len(positions):
                yield positions

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = self.__dict__.copy()
        if is_distributed():  # a spawned worker is not part of the process group
            state["rank"], state["world_size"] = resolve_ranks(self.rank, self.world_size)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._epoch.share_memory_()
