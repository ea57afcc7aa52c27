"""Stopping a Trainer on SIGTERM: all ranks at the same point, and with an exit status that says so.

Lightning's own handler broadcasts from inside the signal handler. A signal arrives at a different line on each rank, so
that broadcast can meet another rank's gradient all-reduce, and both then wait for ever. Here the handler only sets a
flag, and the ranks vote at points that all of them pass in the same order:

- before each training step;
- every few batches of an evaluation or prediction, for as long as all ranks have batches left;
- at the end of the run.
"""

import contextlib
import math
import os
import signal
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.distributed import ReduceOp
from torch.utils.data import IterableDataset

from batchloom.datamodules.lightning_internals import replace_sigterm_handler

_EXIT_TERMINATED = 128 + signal.SIGTERM  # as a shell reports a process that the signal has ended

# A vote makes the ranks wait for each other, which an evaluation otherwise does not, so it is not held at every batch.
_EVALUATION_BATCHES_PER_VOTE = 16


@contextlib.contextmanager
def exit_on_sigterm(trainer: Any) -> Iterator[None]:
    """Exit with a failing status if any rank of the Trainer gets SIGTERM inside the block.

    By itself, Lightning exits with status 0, or goes on if the signal came in its last step or in a prediction.
    """
    stopper = _Stopper()
    trainer.callbacks.append(stopper)
    try:
        yield
        stopper.stop_if_signalled(trainer)
    except SIGTERMException:
        # Where rank 0 has started the others, it would kill itself on seeing one of them fail.
        environment = getattr(trainer.strategy, "cluster_environment", None)
        is_child = isinstance(environment, LightningEnvironment) and trainer.local_rank > 0
        raise SystemExit(0 if is_child else _EXIT_TERMINATED) from None
    finally:
        trainer.callbacks.remove(stopper)
        replace_sigterm_handler(trainer, None)


class _Stopper(Callback):
    """Raises `SIGTERMException` after the signal. With several ranks, it holds their votes."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._votes = False
        self._was_signalled = False
        self._common_batch_counts: list[int] = []  # for each loader under way, the batches that every rank has

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Ranks that are spawned or forked run on copies of the Trainer, and never reach the vote at the end.
        self._votes = trainer.world_size > 1 and os.getpid() == self._pid
        if self._votes:
            replace_sigterm_handler(trainer, self._note_signal)

    def _note_signal(self, signum: Any, frame: Any) -> None:
        # `trainer.received_sigterm` stays False, since Lightning's loops would stop this rank alone.
        self._was_signalled = True

    def stop_if_signalled(self, trainer: Trainer) -> None:
        """All ranks must call this at the same point."""
        signal_count = int(self._was_signalled or trainer.received_sigterm)
        if self._votes:
            [signal_count] = _all_reduce(trainer, [signal_count], ReduceOp.SUM)
        if signal_count:
            raise SIGTERMException

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._votes:
            self.stop_if_signalled(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batch_counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._count_common_batches(trainer, trainer.val_dataloaders, batch_counts)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._count_common_batches(trainer, trainer.test_dataloaders, trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._count_common_batches(trainer, trainer.predict_dataloaders, trainer.num_predict_batches)

    def _count_common_batches(self, trainer: Trainer, loaders: Any, batch_counts: list[float]) -> None:
        """Ranks may differ in their number of batches, and a vote that one of them does not reach would hang."""
        # Where empty loaders are allowed, a rank without batches skips the whole loop, and this hook with it.
        if not self._votes or _allows_empty_loaders(trainer):
            self._common_batch_counts = [0] * len(batch_counts)
            return

        own_counts = []
        for loader, batch_count in zip(CombinedLoader(loaders).flattened, batch_counts, strict=True):
            is_exact = batch_count < math.inf and _has_indexed_dataset(loader)
            own_counts.append(int(batch_count) if is_exact else 0)
        self._common_batch_counts = _all_reduce(trainer, own_counts, ReduceOp.MIN)

    def _before_evaluation_batch(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.predicting and trainer.received_sigterm:
            raise SIGTERMException

        # Not at the last common batch: for a step with `dataloader_iter`, `batch_idx` is of a batch already taken.
        all_ranks_get_here = batch_idx + 1 < self._common_batch_counts[dataloader_idx]
        if all_ranks_get_here and batch_idx % _EVALUATION_BATCHES_PER_VOTE == 0:
            self.stop_if_signalled(trainer)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _before_evaluation_batch


def _all_reduce(trainer: Trainer, values: list[int], operation: Any) -> list[int]:
    tensor = torch.tensor(values, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(tensor, operation)
    return tensor.tolist()


def _allows_empty_loaders(trainer: Any) -> bool:
    owners = (trainer.lightning_module, trainer.datamodule)
    return any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)


def _has_indexed_dataset(loader: Any) -> bool:
    """Whether the loader's length can be trusted. That of an iterable dataset may be an estimate."""
    dataset = getattr(loader, "dataset", None)
    return hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
