"""A dataset's samples one at a time, for code that wants an `IterableDataset`."""

import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from batchloom.datamodules.lightning_internals import current_run
from batchloom.datasets.base import Dataset, read_samples
from batchloom.datasets.collation import one_sample
from batchloom.errors import check_integer
from batchloom.loading.adapters import adapted, users_dataset
from batchloom.loading.caching import CacheSlot, decoding_warning
from batchloom.loading.machine import is_distributed, resolve_ranks
from batchloom.loading.options import Options, resolve_seed
from batchloom.loading.stages.seeding import find_instances
from batchloom.ranges import Ints
from batchloom.sampling.draws import Draws
from batchloom.sampling.sampler import Sampler
from batchloom.sizes import MIB, parse_bytes

# Samples are read several at a time, up to both of these limits.
_BYTES_PER_READ = 1 * MIB
_SAMPLES_PER_READ = 1024

_NOT_SET = -1
_MOST_WORKERS = 1024

_SPLITTERS_OF_ACCELERATE = ("DataLoaderDispatcher.", "DataLoaderShard.", "IterableDatasetShard.")


class StreamingDataset(IterableDataset):
    """Yields a dataset's samples in the Loader's order, split over ranks and over the workers of torch's DataLoader.

    Use it where torch's own DataLoader must read compressed data, of which random rows would cost a chunk each. Each
    epoch has another order: it follows a Trainer's count or `set_epoch`, and else a finished pass moves on by one. It
    has no saved state. Under accelerate and the Hugging Face Trainer it leaves the ranks to them. A Loader or
    DataModule that is given one reads the dataset that it wraps instead.

    Args:
        dataset: A batchloom dataset, or any map-style torch dataset.
        shuffle: True, "auto", "global" or "blocks", as for the Loader. All ranks then get equally many samples, so up
            to `world_size - 1` are repeated. False evaluates: each rank gets one range, and nothing is repeated.
        seed: Fixes the order. By default, the seed given to `seed_everything`, or else 0.
        block_size: The rows in each block of a block shuffle. By default it follows from the file's chunks.
        lanes: How many blocks a block shuffle mixes at a time, over all ranks, as for the Loader.
        memory_limit: The memory for each worker's decoded blocks: bytes, or a string like "4GiB".
        rank: This process's number among the ranks. By default it comes from `torch.distributed`, or else is 0.
        world_size: The number of ranks that share the data. By default it comes from `torch.distributed`, or else is 1.

    Raises:
        ValueError: An argument is not valid, or the dataset is itself an iterable.

    Example:
        >>> import numpy as np
        >>> from torch.utils.data import DataLoader
        >>> from batchloom import NPZDataset, StreamingDataset
        >>> np.savez("data.npz", y=np.arange(10))
        >>> stream = StreamingDataset(NPZDataset("data.npz"), seed=0)
        >>> stream.set_epoch(1)
        >>> [len(batch["y"]) for batch in DataLoader(stream, batch_size=4)]
        [4, 4, 2]
    """

    def __init__(
        self,
        dataset: Any,
        shuffle: bool | str = True,
        seed: int | None = None,
        *,
        block_size: int | None = None,
        lanes: int | str = "auto",
        memory_limit: int | str = "1GiB",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        Options(
            shuffle=shuffle, seed=seed, block_size=block_size, lanes=lanes, memory_limit=memory_limit
        )  # checks them
        self._unsharded = adapted(dataset)
        if not isinstance(self._unsharded, Dataset):
            raise ValueError(f"StreamingDataset needs a map-style dataset, not a {type(dataset).__name__}.")

        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = resolve_seed(seed)
        self.block_size = block_size
        self.lanes = lanes
        self.memory_limit = memory_limit
        self.rank = rank
        self.world_size = world_size
        # Both are shared with the workers. The second has a count for each.
        self._epoch = torch.full((), _NOT_SET, device="cpu").share_memory_()
        self._finished_passes = torch.zeros(_MOST_WORKERS, dtype=torch.int64, device="cpu").share_memory_()
        self._trainer_epoch: int | None = None  # in a worker, that of its next pass
        self._cache_slot = CacheSlot()

        sampler = self._sampler()
        plan = self._cache_slot.plan_for(self._unsharded, sampler, sampler.shuffle)
        for warning in (sampler.poor_shuffle_warning(), decoding_warning(self._unsharded, sampler, plan)):
            if warning is not None:
                warnings.warn(warning, stacklevel=2)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of all passes to come. This reaches persistent workers too."""
        check_integer("epoch", epoch, least=0)
        self._check_split_once()  # accelerate calls this on every rank, so none is left waiting for the others
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        """The number of samples that this rank gets in an epoch, over all its workers."""
        steps, _ = self._sampler().steps()
        return len(steps)

    def __iter__(self) -> Iterator[Any]:
        """This worker's share of this rank's samples."""
        self._check_split_once()
        return self._samples_of_epoch(self._next_epoch())

    def _ranks(self) -> tuple[int, int]:
        """accelerate splits a stream among the processes itself, and so must get the whole."""
        if self.rank is None and self.world_size is None and _is_asked_by_accelerate():
            return 0, 1
        return resolve_ranks(self.rank, self.world_size)

    def _check_split_once(self) -> None:
        """`_ranks` is no help against given ranks, or a wrapper that has asked for the length or reads on a thread."""
        accelerate = sys.modules.get("accelerate.state")
        prepared = accelerate and accelerate.GradientState().active_dataloader
        if prepared is None or resolve_ranks(self.rank, self.world_size)[1] == 1:
            return
        is_shard = type(prepared.dataset).__name__ == "IterableDatasetShard"
        dataset = prepared.dataset.dataset if is_shard else prepared.dataset
        if dataset is self and self.rank is None and self.world_size is None:
            return
        if any(one is self for one in find_instances([dataset], (StreamingDataset,))):
            raise ValueError(
                "accelerate splits this StreamingDataset among the processes, and so does the stream itself: most "
                "samples would never come. Give it rank=0, world_size=1, or use batchloom's Loader, which is faster."
            )

    def _next_epoch(self) -> int:
        if int(self._epoch) != _NOT_SET:
            return int(self._epoch)
        if not self.shuffle:
            return 0

        # A Trainer may end an epoch before the pass, as with `drop_last`. A worker that stays counts on by itself.
        is_worker = get_worker_info() is not None
        epoch = self._trainer_epoch if is_worker and self._trainer_epoch is not None else _epoch_of_trainer()
        if epoch is not None:
            self._trainer_epoch = epoch + 1 if is_worker else None
            return epoch
        _, worker_count = _worker_and_count()
        return int(self._finished_passes[:worker_count].min())

    def _samples_of_epoch(self, epoch: int) -> Iterator[Any]:
        dataset = self._unsharded
        torch_dataset = users_dataset(dataset)
        sampler = self._sampler()
        order = sampler.order(sampler.shuffle, self.seed, epoch)
        cache = self._cache_slot.cache_for(dataset, sampler, sampler.shuffle)

        with cache.opened():
            for positions in _positions_of_worker(sampler):
                rows = order(positions)
                draws = Draws(self.seed, epoch, positions, sampler.training)
                samples = read_samples(dataset, rows, draws, cache)
                for offset in range(len(rows)):
                    if torch_dataset is None:
                        yield one_sample(samples, offset)
                    else:
                        yield torch_dataset[int(samples["row"][offset])]

        worker, worker_count = _worker_and_count()
        self._finished_passes[worker::worker_count] = epoch + 1  # also for a later pass with more workers

    def _sampler(self) -> Sampler:
        rank, world_size = self._ranks()
        return Sampler(
            self._unsharded.layout,
            training=bool(self.shuffle),
            shuffle=self.shuffle,
            block_size=self.block_size,
            lanes=self.lanes,
            limit=parse_bytes(self.memory_limit),
            step_size=world_size,  # a step is one sample on each rank
            rank=rank,
            world_size=world_size,
        )

    def __getstate__(self) -> dict[str, Any]:
        attributes: dict[str, Any] = self.__dict__.copy()
        if is_distributed():  # a spawned worker is not part of the process group
            attributes["rank"], attributes["world_size"] = self._ranks()
        attributes["_trainer_epoch"] = _epoch_of_trainer()  # nor can it see the Trainer
        return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        self._epoch.share_memory_()
        self._finished_passes.share_memory_()


def _is_asked_by_accelerate() -> bool:
    """Whether a loader that it has prepared is calling, here or where this worker was started. It leaves no mark."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_qualname.startswith(_SPLITTERS_OF_ACCELERATE):
        frame = frame.f_back
    return frame is not None


def _epoch_of_trainer() -> int | None:
    """The epoch of the Trainer that asks for training batches, on this thread or the one that forked this worker."""
    run = current_run()
    return run.trainer.current_epoch if run is not None and run.trainer.state.fn == "fit" else None


def _worker_and_count() -> tuple[int, int]:
    worker_info = get_worker_info()
    return (0, 1) if worker_info is None else (worker_info.id, worker_info.num_workers)


def _positions_of_worker(sampler: Sampler) -> Iterator[Ints]:
    """The positions in the epoch that this DataLoader worker takes, one read at a time."""
    worker, worker_count = _worker_and_count()
    steps, _ = sampler.steps()

    if sampler.training:  # the workers take turns, which keeps each on its own lanes of a block shuffle
        start = 0
        stop = len(steps)
        own_turns = slice(worker, None, worker_count)
        steps_per_read = _samples_per_read(sampler) * worker_count
    else:  # in file order, each takes a range
        start = len(steps) * worker // worker_count
        stop = len(steps) * (worker + 1) // worker_count
        own_turns = slice(None)
        steps_per_read = _samples_per_read(sampler)

    for first_step in range(start, stop, steps_per_read):
        positions, _ = steps.positions(first_step, min(stop, first_step + steps_per_read))
        own_positions = positions[own_turns]
        if len(own_positions) > 0:
            yield own_positions


def _samples_per_read(sampler: Sampler) -> int:
    samples_that_fit = _BYTES_PER_READ // max(1, sampler.layout.sample_bytes)
    return max(1, min(samples_that_fit, _SAMPLES_PER_READ))
