"""Stopping a Trainer on SIGTERM, with an exit status that says so."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.utilities.exceptions import SIGTERMException

_EXIT_TERMINATED = 128 + signal.SIGTERM  # as a shell reports a process that the signal has ended


@contextlib.contextmanager
def exit_on_sigterm(trainer: Trainer) -> Iterator[None]:
    """Exit with a failing status if the Trainer gets SIGTERM inside the block.

    By itself, Lightning exits with status 0, or goes on if the signal came in its last step.
    """
    _handle_sigterm_once(trainer)
    try:
        yield
        if trainer.received_sigterm:
            raise SIGTERMException
    except SIGTERMException:
        # Where rank 0 has started the others, it would kill itself on seeing one of them fail.
        environment = getattr(trainer.strategy, "cluster_environment", None)
        is_child = isinstance(environment, LightningEnvironment) and trainer.local_rank > 0
        raise SystemExit(0 if is_child else _EXIT_TERMINATED) from None


def _handle_sigterm_once(trainer: Trainer) -> None:
    """Rank 0 passes the signal on to the ranks that it has started, so they may get it twice.

    Lightning's handler runs a collective each time, and a second one would wait for ever.
    """
    if not isinstance(trainer.strategy.launcher, _SubprocessScriptLauncher):
        return  # other launchers pickle the Trainer, which a local function would prevent

    connector = trainer._signal_connector
    notify = type(connector)._sigterm_notifier_fn
    handled = False

    def notify_once(signum: Any, frame: Any) -> None:
        nonlocal handled
        if not handled:
            handled = True
            notify(connector, signum, frame)

    connector._sigterm_notifier_fn = notify_once  # type: ignore[assignment]


class StopPredictingOnSigterm(Callback):
    """Stops at the next batch after SIGTERM. Lightning's prediction loop would run to its end."""

    def on_predict_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.received_sigterm:
            raise SIGTERMException
