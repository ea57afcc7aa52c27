"""Checkpoints as the commands write and read them. All that opens the stored runs of any release is here.

`train` puts its config in each checkpoint, so that `evaluate` and `predict` need nothing else.

A sharded strategy saves a folder. Only the file with all but the weights and the optimizers is read here:

    FSDP, ModelParallel   meta.pt
    DeepSpeed             checkpoint/mp_rank_00_model_states.pt, with zero_pp_rank_0_ in front of the name at stage 3
"""

import contextlib
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from omegaconf import DictConfig, OmegaConf
from torch.distributed.checkpoint import CheckpointException

from batchloom.config_values import escape_interpolations, launch_folder, launch_path
from batchloom.storage.secrets import VARIABLE_PREFIX, is_secret, reveals_nothing, secret_keys
from batchloom.storage.urls import has_secrets, without_secrets

WHERE_CHECKPOINTS_ARE = "A run saves checkpoints/last.ckpt in its folder."

_CHECKPOINT_KEY = "batchloom_run"
_FORMAT_VERSION = 1
_METADATA_PATTERNS = ("meta.pt", "checkpoint/*mp_rank_00_model_states.pt")
_MISMATCH_MESSAGES = ("Error(s) in loading state_dict", "Size mismatch between saved", "Missing key in checkpoint")

_CONFIG_KEYS_NOT_SAVED = ("ckpt_path", "logger", "trainer")  # they belong to one run
_TRAINER_KEYS_SAVED = ("precision", "deterministic", "inference_mode")  # the others describe training, or its machine
_RUN_SPECIFIC_INTERPOLATION = re.compile(r"\$\{\s*(hydra:|now:|trainer\.|logger\.)")

SampleShapes = dict[str | int, list[int] | None]  # by the key in a batch; None for what is no tensor


@dataclass
class SavedRun:
    """A training run, as `RunRecorder` has described it in a checkpoint."""

    checkpoint_path: str
    config: dict[str, Any]
    choices: dict[str, str | None]  # the options chosen in the config groups `datamodule` and `model`
    launch_folder: str  # where the config's relative paths start
    sample_shapes: SampleShapes
    checkpoint: dict[str, Any]
    model_class: str
    hyperparameters: dict[str, Any] | None  # the model's, if it has saved any


class RunRecorder(Callback):
    """Adds the config, the model's class and the shapes of the samples to every checkpoint."""

    def __init__(self, config: DictConfig) -> None:
        choices = HydraConfig.get().runtime.choices
        self._record: dict[str, Any] = {
            "format": _FORMAT_VERSION,
            "config": _portable_config(config),
            "choices": {group: choices.get(group) for group in ("datamodule", "model")},
            "folder": launch_folder(),
            "shapes": {},
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._record["shapes"] = checkpoint.get(_CHECKPOINT_KEY, {}).get("shapes", {})

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self._record["shapes"]:
            self._record["shapes"] = sample_shapes_of(batch)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        model_class = type(pl_module)
        class_path = f"{model_class.__module__}.{model_class.__qualname__}"
        checkpoint[_CHECKPOINT_KEY] = self._record | {"model_class": class_path}


def load_saved_run(ckpt_path: str) -> SavedRun:
    """Read the run from the checkpoint that the command line names."""
    path, checkpoint = read_checkpoint(ckpt_path)
    record = checkpoint.get(_CHECKPOINT_KEY)
    if not isinstance(record, dict):
        raise ValueError(
            f"ckpt_path={ckpt_path!r} has no config: `batchloom train` did not save it, or an older version did. "
            "Resume it once with `batchloom train`, or load it in Python and use a Trainer with PredictionWriter."
        )
    if record.get("format") != _FORMAT_VERSION:
        raise ValueError(f"ckpt_path={ckpt_path!r} has a config of format {record.get('format')!r}. Upgrade batchloom.")

    return SavedRun(
        checkpoint_path=path,
        config=record["config"],
        choices=record["choices"],
        launch_folder=record["folder"],
        sample_shapes=record["shapes"],
        checkpoint=checkpoint,
        model_class=record["model_class"],
        hyperparameters=checkpoint.get("hyper_parameters"),
    )


def read_checkpoint(ckpt_path: str) -> tuple[str, dict[str, Any]]:
    """The absolute path of a checkpoint and its content, read without running any code in it.

    The content of a folder lacks the weights and the optimizers, which only its strategy can read.
    """
    path = launch_path(ckpt_path)
    if not path.exists():
        raise ValueError(f"ckpt_path={ckpt_path!r} does not exist. {WHERE_CHECKPOINTS_ARE}")

    files = [file for pattern in _METADATA_PATTERNS for file in sorted(path.glob(pattern))] if path.is_dir() else [path]
    if not files and (path / "checkpoints").is_dir():
        last = os.path.join(ckpt_path, "checkpoints", "last.ckpt")
        raise ValueError(f"ckpt_path={ckpt_path!r} is the folder of a run. Name a checkpoint in it, such as {last}.")
    if not files:
        raise ValueError(
            f"ckpt_path={ckpt_path!r} is a folder, but not a whole checkpoint of a sharded strategy: it has neither "
            f"{' nor '.join(_METADATA_PATTERNS)}. {WHERE_CHECKPOINTS_ARE}"
        )

    try:
        checkpoint = torch.load(files[0], map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"ckpt_path={ckpt_path!r} is damaged, or not a checkpoint of plain values. {WHERE_CHECKPOINTS_ARE}"
        ) from error
    return os.path.abspath(path), checkpoint if isinstance(checkpoint, dict) else {}


def check_strategy_reads(trainer: Trainer, path: str) -> None:
    """Refuse a folder of shards if the Trainer reads only files. Every rank finds that, before any has started."""
    strategy = trainer.strategy
    loads_through_plugin = type(strategy).load_checkpoint is Strategy.load_checkpoint
    if os.path.isdir(path) and loads_through_plugin and type(strategy.checkpoint_io) is TorchCheckpointIO:
        raise ValueError(
            f"{path} is the folder of a sharded strategy, which {type(strategy).__name__} cannot read. "
            "Give the same `trainer.strategy` as in the run that saved it."
        )


@contextlib.contextmanager
def explaining_weights_mismatch(explanation: str) -> Iterator[None]:
    """Turn torch's errors for weights that do not fit the model into a `ValueError` that starts with `explanation`."""
    try:
        yield
    except (RuntimeError, CheckpointException) as error:
        # A sharded load raises the failures of all ranks on each of them.
        cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
        if not str(cause).startswith(_MISMATCH_MESSAGES):
            raise
        raise ValueError(f"{explanation} {cause}") from error


def sample_shapes_of(batch: Any) -> SampleShapes:
    """The shape of one sample of each field. The fields of a batch that has no keys are numbered."""
    if isinstance(batch, list | tuple):
        batch = dict(enumerate(batch))
    elif not isinstance(batch, Mapping):
        batch = {0: batch}

    shapes: SampleShapes = {}
    for key, value in batch.items():
        if value is not None and type(key) in (str, int):
            shapes[key] = list(value.shape[1:]) if isinstance(value, torch.Tensor) else None

    # What is padded to the longest sample of its batch has no shape of its own.
    padded = [key for key in shapes if f"{key}_lengths" in shapes or f"{key}_shapes" in shapes]
    if "attention_mask" in shapes:
        padded += [key for key, shape in shapes.items() if shape == shapes["attention_mask"]]
    shapes.update(dict.fromkeys(padded))
    return shapes


def _portable_config(config: DictConfig) -> dict[str, Any]:
    """The parts of the config that a later run can use, as plain values.

    Most interpolations stay, so that an override of `data_dir` works later and no environment variable is saved.
    """
    plain_config = _plain_node(config, resolve_run_specific=True)
    if config.callbacks is not None:
        # Callbacks should write to the folder of the later run.
        plain_config["callbacks"] = _plain_node(config.callbacks, resolve_run_specific=False)

    _blank_secrets(plain_config, secret_keys(OmegaConf.to_container(config)))
    portable = {key: value for key, value in plain_config.items() if key not in _CONFIG_KEYS_NOT_SAVED}
    portable["trainer"] = {key: config.trainer[key] for key in _TRAINER_KEYS_SAVED if key in config.trainer}
    return portable


def _blank_secrets(node: Any, keys: set[str], path: str = "") -> None:
    """Set to None what `storage_options` refer to, and what stood for a secret of the command line."""
    for key, value in list(node.items() if isinstance(node, dict) else enumerate(node)):
        own_path = f"{path}.{key}".lstrip(".")
        if isinstance(value, dict | list):
            _blank_secrets(value, keys, own_path)
        elif VARIABLE_PREFIX in str(value) or (is_secret(own_path, keys) and not reveals_nothing(value)):
            node[key] = None


def _plain_node(node: Any, resolve_run_specific: bool) -> Any:
    """A config node as a dict or a list, without secrets.

    With `resolve_run_specific`, interpolations that a later run would resolve differently get their present values.
    """
    container: Any = OmegaConf.to_container(node)
    keys = list(container) if isinstance(container, dict) else range(len(container))
    for key in keys:
        value = container[key]
        if key == "storage_options":  # they may hold credentials
            container[key] = None
        elif isinstance(value, dict | list):
            container[key] = _plain_node(node[key], resolve_run_specific)
        elif resolve_run_specific and isinstance(value, str) and _RUN_SPECIFIC_INTERPOLATION.search(value):
            container[key] = _plain_value(escape_interpolations(node[key]))
        else:
            container[key] = _plain_value(value)
    return container


def _plain_value(value: Any) -> Any:
    """The value without secrets, as a type that `torch.load` accepts with `weights_only`."""
    if OmegaConf.is_config(value):
        return _plain_node(value, resolve_run_specific=False)
    if has_secrets(value):
        return without_secrets(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    return str(value)
