"""One training run, from a composed Hydra config."""

import itertools
import logging
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from hydra.utils import instantiate, to_absolute_path
from lightning.pytorch import Callback, LightningDataModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from omegaconf import DictConfig

from batchloom.datamodules.base import DataModule
from batchloom.errors import check_integer
from batchloom.loading.announcer import log
from batchloom.models.checkpoint import LastCheckpoint

# Lightning's warnings that are no concern of the user's here.
_NEEDLESS_WARNINGS = (
    "The number of training batches .* is smaller than the logging interval",  # means are logged each epoch anyway
    "Experiment logs directory .* exists and is not empty",  # Hydra's files are there; see `_keep_earlier_metrics`
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # Lightning's own use of torch
)


def fit_and_test(config: DictConfig) -> None:
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    if logging.getLogger().handlers:  # Hydra's, which would print each of Lightning's lines a second time
        logging.getLogger("lightning").handlers.clear()
    check_integer("seed", config.seed, least=0)
    seed_everything(config.seed, verbose=False)
    callbacks = [instantiate(callback) for callback in config.callbacks.values() if callback is not None]
    checkpoint = _find_checkpoint(config.ckpt_path, callbacks)
    trainer = instantiate(config.trainer, callbacks=callbacks)
    if config.prepare is not None:
        instantiate(config.prepare, _convert_="all")
    data = instantiate(config.datamodule)
    _open_early(data)
    model = instantiate(config.model)
    if config.model.get("_partial_"):
        model = model(data)

    _keep_earlier_metrics(trainer)
    try:
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        raise ValueError(
            f"{checkpoint} is of another model. Give the same overrides as in the run that saved it. {error}"
        ) from error
    metrics = dict(trainer.callback_metrics)
    if _has_test_split(data):
        trainer.test(model, datamodule=data, verbose=False)
        metrics |= trainer.callback_metrics
    if trainer.is_global_zero:
        metrics.pop("train/batch_loss", None)
        log.info("Finished: %s", ", ".join(f"{name} {float(value):.4g}" for name, value in metrics.items()))
        log.info("Metrics and checkpoints are in %s", trainer.default_root_dir)


def _find_checkpoint(given: Any, callbacks: list[Callback]) -> str | None:
    if given is None or "://" in str(given):
        return given
    own = next((callback.path for callback in callbacks if isinstance(callback, LastCheckpoint)), None)
    if given == "last" and own is not None:
        if Path(own).exists():
            return own
        log.info("There is no %s yet, so training starts afresh.", own)
        return None
    path = to_absolute_path(str(Path(str(given)).expanduser()))
    advice = "A run saves checkpoints/last.ckpt in its folder."
    if not Path(path).is_file():
        raise ValueError(f"ckpt_path={given!r} is not a file. {advice}")
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise ValueError(f"ckpt_path={given!r} is damaged, or not a checkpoint of plain values. {advice}") from error
    if not isinstance(content, dict) or "optimizer_states" not in content:
        raise ValueError(f"ckpt_path={given!r} is not a Lightning checkpoint with an optimizer's state. {advice}")
    return path


def _has_test_split(data: LightningDataModule) -> bool:
    if isinstance(data, DataModule):
        return data._has("test")
    return type(data).test_dataloader is not LightningDataModule.test_dataloader


def _open_early(data: LightningDataModule) -> None:
    """The model reads its sizes from the data, and a fault in the test split should not wait for the fit to end."""
    if not isinstance(data, DataModule):
        return  # another's `prepare_data` and `setup` may count on the Trainer
    level = log.level
    log.setLevel(logging.WARNING)  # the Trainer's own `setup` describes the splits
    try:
        data.prepare_data()
        data.setup("fit")
        if _has_test_split(data):
            data.setup("test")
    finally:
        log.setLevel(level)


def _keep_earlier_metrics(trainer: Trainer) -> None:
    """A CSVLogger deletes the file of a run before it in the same folder, such as the one that is resumed."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, CSVLogger) and (path := Path(logger.log_dir, "metrics.csv")).exists():
            names = (path.with_name(f"metrics.{number}.csv") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
