"""The checkpoint that a stopped run resumes from."""

import logging
import os
import shutil
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from batchloom.errors import check_integer

log = logging.getLogger("lightning.pytorch.batchloom")

REPLACED_SUFFIX = ".old"  # of a folder while a new one takes its name. After a kill just then, a run resumes from it


class LastCheckpoint(Checkpoint):
    """A callback that rewrites one checkpoint after each epoch, every so many optimizer steps, and on SIGTERM.

    Lightning's `ModelCheckpoint` takes only one of these triggers at a time. It also saves on either all exceptions
    or none, and saving waits for every rank, so an error on one rank would become a hang.

    Args:
        path: The file to write. A sharded strategy makes it a folder, which is replaced only by a whole one.
        every_n_steps: Optimizer steps between saves within an epoch. None saves only after epochs and on SIGTERM.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from batchloom.models.checkpoint import LastCheckpoint
        >>> trainer = Trainer(callbacks=[LastCheckpoint("last.ckpt", every_n_steps=500)], logger=False)
        >>> trainer.checkpoint_callback.path
        'last.ckpt'
    """

    def __init__(self, path: str, every_n_steps: int | None = 1000) -> None:
        check_integer("every_n_steps", every_n_steps, optional=True)
        self.path = path
        self.every_n_steps = every_n_steps
        self._last_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        previous_step = self._last_step
        self._last_step = trainer.global_step
        if self.every_n_steps is None:
            return

        # A batch may take no optimizer step or several, so look for a multiple that has been passed.
        if previous_step // self.every_n_steps != trainer.global_step // self.every_n_steps:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Reading the metrics syncs them. Rank 0's progress bar is doing that now, and waits for the other ranks.
        _ = trainer.callback_metrics
        self._save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException) and trainer.state.fn == TrainerFn.FITTING:
            self._save(trainer)
            if trainer.is_global_zero:
                log.info("Stopped by SIGTERM. To go on, add ckpt_path=%s", self.path)

    def _save(self, trainer: Trainer) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if not trainer.strategy.broadcast(os.path.isdir(self.path)):
            trainer.save_checkpoint(self.path, weights_only=False)
            return

        # Lightning overwrites a folder file by file, so a kill would leave a mixture of two checkpoints.
        unfinished, replaced = f"{self.path}.part", f"{self.path}{REPLACED_SUFFIX}"
        if trainer.is_global_zero:
            for leftover in (unfinished, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
        trainer.strategy.barrier()
        trainer.save_checkpoint(unfinished, weights_only=False)
        if trainer.is_global_zero:
            os.rename(self.path, replaced)
            os.rename(unfinished, self.path)
            shutil.rmtree(replaced)
        trainer.strategy.barrier()
