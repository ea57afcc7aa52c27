"""What the commands that run a Trainer share."""

import contextlib
import itertools
import logging
import signal
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.utilities.exceptions import SIGTERMException
from omegaconf import DictConfig

from batchloom.errors import check_integer
from batchloom.loading.once_logger import log

_STOPPED = 128 + signal.SIGTERM  # as a shell reports a process that the signal has ended

# Lightning's warnings that are no concern of the user's here.
_NEEDLESS_WARNINGS = (
    "The number of training batches .* is smaller than the logging interval",  # means are logged each epoch anyway
    "Experiment logs directory .* exists and is not empty",  # Hydra's files are there; see `keep_earlier_metrics`
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # Lightning's own use of torch
)


def start(config: DictConfig) -> list[Callback]:
    """Set up the process, and return the config's callbacks."""
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    if logging.getLogger().handlers:  # Hydra's, which would print each of Lightning's lines a second time
        logging.getLogger("lightning").handlers.clear()
    check_integer("seed", config.seed, least=0)
    seed_everything(config.seed, verbose=False)
    return [instantiate(callback) for callback in config.callbacks.values() if callback is not None]


def overridden(key: str) -> bool:
    """Whether the command line sets this key, or one inside it."""
    names = (word.lstrip("+~").partition("=")[0] for word in HydraConfig.get().overrides.task)
    return any(name == key or name.startswith(f"{key}.") for name in names)


@contextlib.contextmanager
def sigterm_as_status(trainer: Trainer) -> Iterator[None]:
    """Lightning ends a run that got SIGTERM with status 0, or goes on if the signal came in its last step."""
    _heed_sigterm_once(trainer)
    try:
        yield
        if trainer.received_sigterm:
            raise SIGTERMException
    except SIGTERMException:
        # Where rank 0 has started the others, it would kill itself on seeing one of them fail.
        environment = getattr(trainer.strategy, "cluster_environment", None)
        is_child = isinstance(environment, LightningEnvironment) and trainer.local_rank > 0
        raise SystemExit(0 if is_child else _STOPPED) from None


def _heed_sigterm_once(trainer: Trainer) -> None:
    """Rank 0 passes the signal on to the ranks that it has started, so they may get it twice.

    Lightning's handler runs a collective each time, and a second one would wait for ever.
    """
    connector = trainer._signal_connector
    notify = type(connector)._sigterm_notifier_fn
    heeded = False

    def notify_once(signum: Any, frame: Any) -> None:
        nonlocal heeded
        if not heeded:
            heeded = True
            notify(connector, signum, frame)

    if isinstance(trainer.strategy.launcher, _SubprocessScriptLauncher):  # others pickle the Trainer
        connector._sigterm_notifier_fn = notify_once  # type: ignore[assignment]


def report(trainer: Trainer, metrics: Mapping[str, Any]) -> None:
    if trainer.is_global_zero:
        log.info("Finished: %s", ", ".join(f"{name} {float(value):.4g}" for name, value in metrics.items()))


def keep_earlier_metrics(trainer: Trainer) -> None:
    """A CSVLogger deletes the file of a run before it in the same folder, such as the one that is resumed."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, CSVLogger) and (path := Path(logger.log_dir, "metrics.csv")).exists():
            names = (path.with_name(f"metrics.{number}.csv") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
