"""What the commands that run a Trainer share: setting up the process, and keeping and reporting metrics."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch import Callback, Trainer, seed_everything
from omegaconf import DictConfig

from batchloom.errors import check_integer
from batchloom.loading.once_logger import log

# Lightning's warnings that are no concern of the user's here.
_NEEDLESS_WARNINGS = (
    "The number of training batches .* is smaller than the logging interval",  # means are logged each epoch anyway
    "Experiment logs directory .* exists and is not empty",  # Hydra's files are there; see `keep_earlier_metrics`
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # Lightning's own use of torch
)


def set_up_process(config: DictConfig) -> None:
    """Silence needless output, and seed the random number generators."""
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    if logging.getLogger().handlers:  # Hydra's, which would print each of Lightning's lines a second time
        logging.getLogger("lightning").handlers.clear()

    check_integer("seed", config.seed, least=0)
    seed_everything(config.seed, verbose=False)


def instantiate_callbacks(config: DictConfig) -> list[Callback]:
    return [instantiate(callback) for callback in config.callbacks.values() if callback is not None]


def is_overridden(key: str) -> bool:
    """Whether the command line sets this key of the config, or one inside it."""
    for override in HydraConfig.get().overrides.task:
        name, _, _ = override.lstrip("+~").partition("=")
        if name == key or name.startswith(f"{key}."):
            return True
    return False


def is_weights_mismatch(error: Exception) -> bool:
    """Whether this is torch's error for a checkpoint whose weights do not fit the model."""
    return str(error).startswith("Error(s) in loading state_dict")


def log_final_metrics(trainer: Trainer, metrics: Mapping[str, Any]) -> None:
    if trainer.is_global_zero:
        summary = ", ".join(f"{name} {float(value):.4g}" for name, value in metrics.items())
        log.info("Finished: %s", summary)
