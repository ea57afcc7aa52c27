"""What `train` puts in a checkpoint, so that `evaluate` and `predict` need nothing else."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import Callback, LightningModule, Trainer
from omegaconf import DictConfig, OmegaConf

from batchloom.config_values import launch_folder
from batchloom.datamodules.arrays import ArrayDataModule
from batchloom.io.urls import has_secrets, without_secrets

KEY = "batchloom_run"
FORMAT = 1
WHERE_CHECKPOINTS_ARE = "A run saves checkpoints/last.ckpt in its folder."

_OF_ONE_RUN = ("ckpt_path", "logger", "trainer")
_TRAINER_KEYS_KEPT = ("precision", "deterministic")  # the others describe training, or the machine that it ran on
_DIFFERS_BY_RUN = re.compile(r"\$\{\s*(hydra:|now:|trainer\.|logger\.)")

Shapes = dict[str | int, list[int] | None]  # of one sample of each field. None where it is no tensor


def read_checkpoint(path: str, given: object) -> Any:
    if not Path(path).is_file():
        raise ValueError(f"ckpt_path={given!r} is not a file. {WHERE_CHECKPOINTS_ARE}")
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"ckpt_path={given!r} is damaged, or not a checkpoint of plain values. {WHERE_CHECKPOINTS_ARE}"
        ) from error


def run_in(checkpoint: Any, given: object) -> dict[str, Any]:
    run = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(run, dict):
        raise ValueError(
            f"ckpt_path={given!r} has no config: `batchloom train` did not save it, or an older version did. "
            "Resume it once with `batchloom train`, or load it in Python and use a Trainer with PredictionWriter."
        )
    if run.get("format") != FORMAT:
        raise ValueError(f"ckpt_path={given!r} has a config of format {run.get('format')!r}. Upgrade batchloom.")
    return run


def shapes_of(batch: Any) -> Shapes:
    fields = dict(enumerate(batch)) if isinstance(batch, list | tuple) else batch
    if not isinstance(fields, Mapping):
        fields = {0: batch}
    return {
        key: list(value.shape[1:]) if isinstance(value, torch.Tensor) else None
        for key, value in fields.items()
        if value is not None and type(key) in (str, int)
    }


class SaveRun(Callback):
    """Adds the config, the model's class and the form of the batches to every checkpoint."""

    def __init__(self, config: DictConfig, data: Any) -> None:
        self._run: dict[str, Any] = {
            "format": FORMAT,
            "config": _portable(config),
            "choices": {group: HydraConfig.get().runtime.choices.get(group) for group in ("datamodule", "model")},
            "folder": launch_folder(),
            "shapes": {},
            "training_fields": data._training_fields() if isinstance(data, ArrayDataModule) else None,
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._run["shapes"] = checkpoint.get(KEY, {}).get("shapes", {})

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self._run["shapes"]:
            self._run["shapes"] = shapes_of(batch)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        kind = type(pl_module)
        checkpoint[KEY] = self._run | {"model_class": f"{kind.__module__}.{kind.__qualname__}"}


def _portable(config: DictConfig) -> dict[str, Any]:
    """Interpolations stay, so that an override of `data_dir` works later and no environment variable is saved."""
    whole = _saved(config, settles=True)
    if config.callbacks is not None:
        whole["callbacks"] = _saved(config.callbacks, settles=False)  # they write to the folder of the later run
    kept = {key: value for key, value in whole.items() if key not in _OF_ONE_RUN}
    return kept | {"trainer": {key: config.trainer[key] for key in _TRAINER_KEYS_KEPT if key in config.trainer}}


def _saved(node: Any, settles: bool) -> Any:
    written: Any = OmegaConf.to_container(node)
    for key in list(written) if isinstance(written, dict) else range(len(written)):
        value = written[key]
        if key == "storage_options":
            written[key] = None
        elif isinstance(value, dict | list):
            written[key] = _saved(node[key], settles)
        elif isinstance(value, str) and settles and _DIFFERS_BY_RUN.search(value):
            written[key] = _plain(as_text(node[key]))
        else:
            written[key] = _plain(value)
    return written


def as_text(value: Any) -> Any:
    """So that OmegaConf does not read it as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _plain(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return _saved(value, settles=False)
    if has_secrets(value):
        return without_secrets(value)
    return value if value is None or type(value) in (bool, int, float, str) else str(value)
