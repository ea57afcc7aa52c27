"""Stopping all ranks at the same point after any of them gets SIGTERM.

Lightning's own handler broadcasts from inside the signal handler. A signal arrives at a different line on each rank, so
that broadcast can meet another rank's gradient all-reduce, and both then wait for ever. Here the handler only sets a
flag, and the ranks vote at points that all of them pass in the same order:

- before each training step, in place of the broadcast that Lightning has there;
- every few batches of an evaluation or prediction, for as long as all ranks have batches left;
- at the end of the run.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.distributed import ReduceOp
from torch.utils.data import IterableDataset

# A vote makes the ranks wait for each other, which an evaluation otherwise does not, so it is not held at every batch.
_EVALUATION_BATCHES_PER_VOTE = 16


@contextlib.contextmanager
def voting_on_sigterm(trainer: Trainer) -> Iterator[None]:
    """Within the block, SIGTERM on any rank raises `SIGTERMException` on all, at the same batch.

    Lightning has no public way to replace its handler, so two of its private methods are shadowed meanwhile.
    """
    vote = _SigtermVote(trainer)
    connector = trainer._signal_connector
    epoch_loop = trainer.fit_loop.epoch_loop

    vars(connector)["_sigterm_notifier_fn"] = vote.note_signal
    vars(epoch_loop)["_broadcast_sigterm_tensor"] = vote.stop_if_any_rank_was_signalled
    trainer.callbacks.append(vote)  # type: ignore[attr-defined]
    try:
        yield
        vote.stop_if_any_rank_was_signalled()
    finally:
        trainer.callbacks.remove(vote)  # type: ignore[attr-defined]
        del vars(epoch_loop)["_broadcast_sigterm_tensor"]
        del vars(connector)["_sigterm_notifier_fn"]


class _SigtermVote(Callback):
    """Remembers whether this rank got SIGTERM, and holds the votes within evaluations and predictions."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._was_signalled = False
        self._common_batch_counts: list[int] = []  # for each loader under way, the batches that every rank has

    def note_signal(self, signum: Any, frame: Any) -> None:
        # `trainer.received_sigterm` stays False until a vote, since Lightning's loops would stop this rank alone.
        self._was_signalled = True

    def stop_if_any_rank_was_signalled(self) -> None:
        """Hold a vote. All ranks must call this at the same point."""
        [signal_count] = self._all_reduce([int(self._was_signalled)], ReduceOp.SUM)
        if signal_count:
            self._trainer._signal_connector.received_sigterm = True
            raise SIGTERMException

    def _all_reduce(self, values: list[int], operation: Any) -> list[int]:
        tensor = torch.tensor(values, device=self._trainer.strategy.root_device)
        torch.distributed.all_reduce(tensor, operation)
        return tensor.tolist()

    def _count_common_batches(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Ranks may differ in their number of batches, and a vote that one of them does not reach would hang."""
        loop: Any = trainer._active_loop
        loaders = loop._combined_loader.flattened
        if _allows_empty_loaders(trainer):  # a rank without batches skips the whole loop, and this hook with it
            self._common_batch_counts = [0] * len(loaders)
            return

        own_counts = []
        for loader, batch_count in zip(loaders, loop.max_batches, strict=True):
            is_exact = batch_count < math.inf and _has_indexed_dataset(loader)
            own_counts.append(int(batch_count) if is_exact else 0)
        self._common_batch_counts = self._all_reduce(own_counts, ReduceOp.MIN)

    def _vote_before_batch(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Not at the last common batch: for a step with `dataloader_iter`, `batch_idx` is of a batch already taken.
        all_ranks_get_here = batch_idx + 1 < self._common_batch_counts[dataloader_idx]
        if all_ranks_get_here and batch_idx % _EVALUATION_BATCHES_PER_VOTE == 0:
            self.stop_if_any_rank_was_signalled()

    on_validation_start = _count_common_batches
    on_test_start = _count_common_batches
    on_predict_start = _count_common_batches

    on_validation_batch_start = _vote_before_batch
    on_test_batch_start = _vote_before_batch
    on_predict_batch_start = _vote_before_batch


def _allows_empty_loaders(trainer: Trainer) -> bool:
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    return any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)


def _has_indexed_dataset(loader: Any) -> bool:
    """Whether the loader's length can be trusted. That of an iterable dataset may be an estimate."""
    dataset = getattr(loader, "dataset", None)
    return hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
