"""Stopping a Trainer on SIGTERM, with an exit status that says so."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.utilities.exceptions import SIGTERMException

from batchloom.cli.training.sigterm_vote import voting_on_sigterm

_EXIT_TERMINATED = 128 + signal.SIGTERM  # as a shell reports a process that the signal has ended


@contextlib.contextmanager
def exit_on_sigterm(trainer: Trainer) -> Iterator[None]:
    """Exit with a failing status if the Trainer gets SIGTERM inside the block.

    By itself, Lightning exits with status 0, or goes on if the signal came in its last step.
    """
    try:
        with _stopping_ranks_together(trainer):
            yield
        if trainer.received_sigterm:
            raise SIGTERMException
    except SIGTERMException:
        # Where rank 0 has started the others, it would kill itself on seeing one of them fail.
        environment = getattr(trainer.strategy, "cluster_environment", None)
        is_child = isinstance(environment, LightningEnvironment) and trainer.local_rank > 0
        raise SystemExit(0 if is_child else _EXIT_TERMINATED) from None


def _stopping_ranks_together(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    # Other launchers run the ranks on copies of the Trainer, in processes that do not pass through this block.
    each_rank_runs_the_script = isinstance(trainer.strategy.launcher, _SubprocessScriptLauncher)
    if each_rank_runs_the_script and trainer.world_size > 1:
        return voting_on_sigterm(trainer)
    return contextlib.nullcontext()


class StopPredictingOnSigterm(Callback):
    """Stops at the next batch after SIGTERM. Lightning's prediction loop would run to its end."""

    def on_predict_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.received_sigterm:
            raise SIGTERMException
