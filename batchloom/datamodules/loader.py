"""The Loader that users get: one that also finds the Trainer or Fabric that it is given to, and fits in with it."""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from batchloom.datamodules import lightning_internals
from batchloom.datamodules.ranks import context_of_fabric, context_of_trainer, is_running
from batchloom.datasets.base import Dataset
from batchloom.errors import check_integer
from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.loader import BaseLoader
from batchloom.loading.run_config import TrainerContext
from batchloom.ranges import Ints

if TYPE_CHECKING:
    from batchloom.datamodules.trained_position import TrainedPosition
    from batchloom.datamodules.trainer_hooks import TrainerHooks

_HOW_TO_RESUME = (
    "To resume in mid-epoch, use its `state_dict` and `load_state_dict`, or `loader.skip_batches(count)` in place of "
    "accelerate's `skip_first_batches`. Under the Hugging Face Trainer, return that from `get_resumed_dataloader`."
)


@dataclass(eq=False, repr=False)
class Loader(BaseLoader):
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

    _fabrics_context = None  # a `TrainerContext`, once `fabric.setup_dataloaders` has had this loader

    def _reset_process_attributes(self) -> None:
        super()._reset_process_attributes()
        self._latest_hooks: weakref.ref[TrainerHooks] | None = None
        self._prediction: EpochPass | None = None  # the latest pass that was a Trainer's prediction

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_latest_hooks": None, "_prediction": None}

    # Under a Trainer

    def _hooks(self) -> "TrainerHooks | None":
        """batchloom's callback in the Trainer that this loader is used under. It is added at the first use."""
        run = lightning_internals.current_run()
        if run is not None:
            from batchloom.datamodules.trainer_hooks import TrainerHooks  # a program without a Trainer is spared this

            self._latest_hooks = weakref.ref(TrainerHooks.join(run, self))
        hooks = self._latest_hooks and self._latest_hooks()  # remembered, for a wrapper's thread
        return hooks if hooks and is_running(hooks.trainer) else None

    def _trained_position(self) -> "TrainedPosition | None":
        """While a fit trains on this loader, the position is the callback's, and no pass by others moves it."""
        hooks = self._hooks()
        return None if hooks is None else hooks.position_of(self)

    def _context(self) -> TrainerContext:
        hooks = self._hooks()
        if hooks is not None:
            return context_of_trainer(hooks.trainer)
        return self._fabrics_context or TrainerContext()

    def _source(self) -> BatchSource:
        self._hooks()  # first, since a resume that this sets off builds the source too
        return super()._source()

    def __iter__(self) -> Iterator[Any]:
        """One pass over the data. It begins at the first `next`, so an iterator that is never used moves nothing."""
        self._hooks()
        iterator = self._open_iterator(lambda source: self._begin_pass(source, own_iterator()))
        own_iterator = weakref.ref(iterator)  # or an abandoned pass would keep its threads
        return iterator

    def _begin_pass(self, source: BatchSource, iterator: Any) -> EpochPass:
        hooks = self._hooks()
        if hooks is not None and (position := hooks.position_of(self)) is not None:
            if hooks.is_installed:  # the Tuner's trials change lengths, and end early anyway
                position.warn_of_new_length(source)
            return position.begin_pass(source, iterator)

        epoch_pass = self._progress.begin_pass(source)
        if hooks is not None and hooks.trainer.predicting:
            epoch_pass.samples = deque()
            self._prediction = epoch_pass
        return epoch_pass

    def _predicted_samples(self, batch: int) -> Ints:
        """The samples of a recent batch of a Trainer's prediction, as the dataset numbers them."""
        assert self._prediction is not None
        return self._prediction.samples_of(batch)

    @property
    def epoch(self) -> int:
        hooks = self._hooks()
        return super().epoch if hooks is None or hooks.position_of(self) is None else hooks.trainer.current_epoch

    def set_epoch(self, epoch: int) -> None:
        position = self._trained_position()
        if position is None:
            super().set_epoch(epoch)
        else:
            check_integer("epoch", epoch, least=0)
            position.users_epoch = int(epoch)

    def state_dict(self) -> dict[str, Any]:
        position = self._trained_position()
        return super().state_dict() if position is None else position.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = self._trained_position()
        if position is None:
            super().load_state_dict(state)
        else:
            position.load_state_dict(state)

    # What Lightning asks of a DataLoader

    @property
    def batch_sampler(self) -> Any:
        """A stand-in for a DataLoader's batch sampler, for Lightning's use. It cannot be iterated.

        Lightning calls its `sampler.set_epoch`, and takes a prediction's `batch_indices` from it. The DeepSpeed
        strategy reads its `batch_size`.
        """
        hooks = self._hooks()
        source = self._last_source()
        batch_sampler = SimpleNamespace(
            sampler=SimpleNamespace(set_epoch=self._take_announced_epoch),
            batch_size=source.config.batch_size,
            drop_last=source.config.drop_last,
        )
        if hooks is None or not hooks.trainer.predicting or self._prediction is None:
            return batch_sampler

        def indices_of(batch: int) -> list[int]:
            samples = self._predicted_samples(batch)
            dataset = source.data.dataset
            return (dataset.index_of(samples) if isinstance(dataset, Dataset) else samples).tolist()

        return lightning_internals.with_seen_indices(hooks.trainer, batch_sampler, indices_of)

    def _take_announced_epoch(self, epoch: int) -> None:
        if self._fabrics_context is not None and self._hooks() is None:
            self._progress.end_pass()  # Fabric counts from 0 again after a resume, so its number is of no use
        elif self._trained_position() is None:
            super().set_epoch(epoch)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`fabric.setup_dataloaders` takes only a DataLoader, and has no other way in.

        The Loader is no real subclass, since a Trainer would then rebuild it around a sampler of its own.
        """
        fabric = lightning_internals.fabric_setting_up_loaders()
        if fabric is None:
            return type(self)
        self._fabrics_context = context_of_fabric(fabric)
        return DataLoader

    @property
    def sampler(self) -> DistributedSampler[Any]:
        """Tells Fabric that the data is sharded already. Without Fabric it is absent, for `overfit_batches` to work."""
        if self._fabrics_context is None:
            raise AttributeError(f"A batchloom Loader has no `sampler`. Call its own `set_epoch`. {_HOW_TO_RESUME}")
        return DistributedSampler([], num_replicas=1, rank=0)  # type: ignore[arg-type]

    @property
    def pin_memory_device(self) -> str:
        """Only code that copies a DataLoader asks for it. With an iterable, accelerate's asks for no `sampler`."""
        error = ValueError if isinstance(self.dataset, IterableDataset) else AttributeError
        raise error(f"A batchloom Loader cannot be rebuilt as torch's DataLoader. {_HOW_TO_RESUME}")
