"""What the commands that run a Trainer share: setting up the process, the run's folder, and reporting.

In a run's folder, nothing that an earlier run left is ever replaced.
"""

import itertools
import logging
import os
import sys
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig, OmegaConf

from batchloom.errors import check_integer
from batchloom.loading.once_logger import log
from batchloom.storage.saved_configs import write_without_secrets
from batchloom.storage.secrets import secret_keys

_SECONDS_BETWEEN_LINES = 60

# Lightning's warnings that are no concern of the user's here.
_NEEDLESS_WARNINGS = (
    "The number of training batches .* is smaller than the logging interval",  # means are logged each epoch anyway
    "Experiment logs directory .* exists and is not empty",  # Hydra's files are there; see `keep_earlier_metrics`
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # Lightning's own use of torch
)


def set_up_run(config: DictConfig) -> list[Callback]:
    """Silence needless output, seed the random number generators, and return the config's callbacks."""
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    if logging.getLogger().handlers:  # Hydra's, which would print each of Lightning's lines a second time
        logging.getLogger("lightning").handlers.clear()

    check_integer("seed", config.seed, least=0)
    seed_everything(config.seed, verbose=False)
    return [instantiate(callback) for callback in config.callbacks.values() if callback is not None]


def make_trainer(config: DictConfig, callbacks: list[Callback], **arguments: Any) -> Trainer:
    """The config's Trainer. Unless a progress bar is asked for, it draws none into a file or a pipe."""
    is_open = config.trainer.get("enable_progress_bar", True) is None
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if is_open and not has_bar and not sys.stdout.isatty():
        arguments["enable_progress_bar"] = False
        callbacks = [*callbacks, _ProgressLines()]
    return instantiate(config.trainer, callbacks=callbacks, **arguments)


class _ProgressLines(Callback):
    """Logs how far training is, now and then."""

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._last_line = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.is_global_zero and time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            # Not `callback_metrics`, which may wait for the other ranks.
            log.info("Epoch %d, step %d", trainer.current_epoch, trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        summary = _summary(trainer.callback_metrics)
        if trainer.is_global_zero:
            self._last_line = time.monotonic()
            log.info("Epoch %d, step %d: %s", trainer.current_epoch, trainer.global_step, summary)


def is_overridden(key: str) -> bool:
    """Whether the command line sets this key of the config, or one inside it."""
    for override in HydraConfig.get().overrides.task:
        name, _, _ = override.lstrip("+~").partition("=")
        if name == key or name.startswith(f"{key}."):
            return True
    return False


def prepare_data(config: DictConfig) -> None:
    if config.prepare is not None:
        instantiate(config.prepare, _convert_="all")


def log_final_metrics(trainer: Trainer, metrics: Mapping[str, Any]) -> None:
    if trainer.is_global_zero:
        log.info("Finished: %s", _summary(metrics))


def _summary(metrics: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {float(value):.4g}" for name, value in metrics.items() if name != "train/batch_loss")


def check_no_checkpoint(last_path: str | None) -> None:
    """Refuse to start afresh where a run has left its weights. `last_path` is where this run would save its own."""
    folder = Path(HydraConfig.get().runtime.output_dir)
    if "SLURM_JOB_ID" in os.environ and any(folder.glob("hpc_ckpt_*.ckpt")):
        return  # Lightning resumes a job that was requeued

    own = [Path(last_path)] if last_path is not None else []
    checkpoint = next((path for path in (*own, *folder.glob("checkpoints/*.ckpt")) if path.exists()), None)
    if checkpoint is not None:
        raise ValueError(
            f"{checkpoint} is the checkpoint of an earlier run. To go on with that, add ckpt_path=last. "
            "To start afresh, choose another hydra.run.dir, or remove that one."
        )


@rank_zero_only
def keep_earlier_checkpoint(last_path: str, ckpt_path: str) -> None:
    """Rename the checkpoint that this run will rewrite, unless the run goes on from that very one."""
    path = Path(last_path)
    if path.exists() and path.resolve() != Path(ckpt_path).resolve():
        path.rename(_unused_name(path))


def keep_earlier_metrics(trainer: Trainer) -> None:
    """Rename the `metrics.csv` of an earlier run in the same folder, since a CSVLogger would delete it.

    That run is often the one that is being resumed.
    """
    for logger in trainer.loggers if trainer.is_global_zero else ():
        path = Path(logger.log_dir or "", "metrics.csv")
        if isinstance(logger, CSVLogger) and path.exists():
            path.rename(_unused_name(path))


@rank_zero_only
def save_configs(config: DictConfig, takes_over: bool) -> None:
    """Write the files that Hydra would, without secrets, in `.hydra`.

    If an earlier run has that folder, one of the two gets a numbered name: the earlier, if this run `takes_over`.
    """
    hydra = HydraConfig.get()
    if hydra.output_subdir is not None or any("hydra.output_subdir=" in text for text in hydra.overrides.hydra):
        return  # the user has asked Hydra for them, or for none

    folder = Path(hydra.runtime.output_dir, ".hydra")
    if folder.exists() and takes_over:
        folder.rename(_unused_name(folder))
    elif folder.exists():
        folder = _unused_name(folder)

    job_config = OmegaConf.to_container(config)
    hydra_config: Any = OmegaConf.to_container(hydra)
    overrides = hydra_config["overrides"]["task"]
    files = {"config.yaml": job_config, "hydra.yaml": {"hydra": hydra_config}, "overrides.yaml": overrides}
    for name, content in files.items():
        write_without_secrets(folder / name, content, secret_keys(job_config))


def _unused_name(path: Path) -> Path:
    """`metrics.1.csv` for `metrics.csv`, or the next number that is free."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())
