"""One training run, from a composed Hydra config."""

import logging
import warnings
from pathlib import Path
from typing import Any

from hydra.utils import instantiate, to_absolute_path
from lightning.pytorch import LightningDataModule, seed_everything
from omegaconf import DictConfig

from batchloom.datamodules.base import DataModule, log


def fit_and_test(config: DictConfig) -> dict[str, float]:
    """Returns the last value of each metric."""
    # Our means are logged once an epoch, however short it is.
    warnings.filterwarnings("ignore", "The number of training batches .* is smaller than the logging interval")
    checkpoint = _checkpoint(config.ckpt_path)
    seed_everything(config.seed, verbose=False)
    callbacks = [instantiate(callback) for callback in config.callbacks.values() if callback is not None]
    trainer = instantiate(config.trainer, callbacks=callbacks)
    if config.prepare is not None:
        instantiate(config.prepare, _convert_="all")
    data = instantiate(config.datamodule)
    _open_early(data)
    model = instantiate(config.model)
    if "_partial_" in config.model and config.model._partial_:
        model = model(data)

    trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    metrics = dict(trainer.callback_metrics)
    if _has_test_split(data):
        trainer.test(model, datamodule=data)
        metrics |= trainer.callback_metrics
    results = {name: float(value) for name, value in sorted(metrics.items())}
    if trainer.is_global_zero:
        log.info("Finished: %s", ", ".join(f"{name} {value:.4g}" for name, value in results.items()))
        log.info("Metrics and checkpoints are in %s", trainer.default_root_dir)
    return results


def _checkpoint(given: Any) -> str | None:
    if given is None or "://" in str(given):
        return given
    path = to_absolute_path(str(given))
    if not Path(path).exists():
        raise ValueError(f"ckpt_path={given!r} does not exist. A run saves checkpoints/last.ckpt in its folder.")
    return path


def _has_test_split(data: LightningDataModule) -> bool:
    if isinstance(data, DataModule):
        return data._has("test")
    return type(data).test_dataloader is not LightningDataModule.test_dataloader


def _open_early(data: LightningDataModule) -> None:
    """The model reads its sizes from the data, and a fault in the test split should not wait for the fit to end."""
    level = log.level
    log.setLevel(logging.WARNING)  # the Trainer's own `setup` describes the splits
    try:
        data.prepare_data()
        data.setup("fit")
        if _has_test_split(data):
            data.setup("test")
    finally:
        log.setLevel(level)
