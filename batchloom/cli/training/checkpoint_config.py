"""The config of `evaluate` and `predict`: that of a checkpoint, under the overrides of the command line."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf, open_dict

from batchloom.cli.hydra_app import run_hydra_app
from batchloom.cli.search_path import stored_config
from batchloom.cli.training.run import is_overridden
from batchloom.cli.training.saved_run import WHERE_CHECKPOINTS_ARE, SavedRun, load_saved_run
from batchloom.config_values import escape_interpolations, plain, split_as_text
from batchloom.datamodules.splits import SPLITS
from batchloom.storage.urls import is_url

_CONFIG_NAME = "batchloom_from_checkpoint"
_DATAMODULE_PATH_OPTIONS = (*SPLITS, "config", "data_dir")
_TRANSFORM_PATH_ARGUMENTS = {"mean", "std"}  # they may name files of statistics
_SOURCE_KEYS_WITHOUT_PATHS = ("fields", "rows", "groups", "where", "episodes", "arrays")


def run_from_checkpoint(command: str, overrides: list[str], task: Callable[[DictConfig, SavedRun], None]) -> int:
    """Call `task` as a Hydra app, with the config of the checkpoint that `ckpt_path=` names. Returns the status."""
    ckpt_path = _override_value("ckpt_path", overrides)
    if ckpt_path is None:
        raise ValueError(f"Give the checkpoint, as ckpt_path=FILE. {WHERE_CHECKPOINTS_ARE}")
    saved = load_saved_run(ckpt_path)

    saved_model = saved.choices["model"]
    if _override_value("model", overrides) not in (None, saved_model):
        raise ValueError(f"ckpt_path={ckpt_path!r} has the weights of model={saved_model}. Leave out `model=`.")
    changes_datamodule = _override_value("datamodule", overrides) not in (None, saved.choices["datamodule"])

    def run_task(config: DictConfig) -> None:
        if changes_datamodule:
            _carry_over_options(saved.config["datamodule"], config.datamodule)
        if saved.launch_folder != HydraConfig.get().runtime.cwd and os.path.isdir(saved.launch_folder):
            _anchor_saved_paths(config.datamodule, saved.launch_folder)
        task(config, saved)

    with stored_config(_CONFIG_NAME, _primary_config(command, saved.config, changes_datamodule)):
        return run_hydra_app(_CONFIG_NAME, _adding_options(overrides, saved.config["datamodule"]), run_task)


def _adding_options(overrides: list[str], saved_datamodule: dict[str, Any]) -> list[str]:
    """Let `datamodule.test=FILE` work though the run's config lacks that key, as one from `inspect` does."""
    target = str(saved_datamodule.get("_target_"))
    options = inspect.signature(get_object(target)).parameters if target.startswith("batchloom.") else ()
    absent = tuple(f"datamodule.{name}=" for name in options if name not in saved_datamodule)
    return [f"++{override}" if override.startswith(absent) else override for override in overrides]


def _override_value(key: str, overrides: list[str]) -> str | None:
    """The value that the last override of `key` gives, for what is needed before Hydra can compose the config."""
    matches = [override for override in overrides if override.lstrip("+").startswith(f"{key}=")]
    if not matches:
        return None

    last = matches[-1]
    try:
        (parsed,) = OverridesParser.create().parse_overrides([last])
    except HydraException:
        raise ValueError(f"Hydra cannot parse {last!r}. Quote it twice: \"{key}='VALUE'\".") from None
    if parsed.is_sweep_override():
        raise ValueError(f"`{key}` cannot be swept, since the config comes from one checkpoint. Run once for each.")

    value = parsed.value()
    return None if value is None else str(value)


def _primary_config(command: str, saved_config: dict[str, Any], changes_datamodule: bool) -> dict[str, Any]:
    """The config from which Hydra starts composing."""
    config = dict(saved_config)
    if changes_datamodule:
        config.pop("datamodule", None)

    # The saved values, `_self_`, follow the groups, so that repeating `experiment=` or `datamodule=` from training
    # undoes none of them.
    config["defaults"] = [
        "batchloom_base",
        {"logger": None},
        {"experiment": None},
        "_self_",
        {"override datamodule": None},
        {"override model": None},
    ]
    config["hydra"] = {"job": {"name": command}}

    saved_callbacks = saved_config["callbacks"] or {}
    config["callbacks"] = saved_callbacks | {"checkpoint": None, "monitor": None}
    if command == "predict":
        config["output"] = None
    return config


def _carry_over_options(saved_datamodule: dict[str, Any], new_datamodule: DictConfig) -> None:
    """Give another datamodule the transforms and other options of training, where it has none of its own."""
    parameters = inspect.signature(get_object(new_datamodule._target_)).parameters
    for name, value in saved_datamodule.items():
        if name in SPLITS or name not in parameters or is_overridden(f"datamodule.{name}"):
            continue
        if name not in new_datamodule or plain(new_datamodule[name]) == parameters[name].default:
            with open_dict(new_datamodule):
                new_datamodule[name] = value


def _anchor_saved_paths(datamodule: DictConfig, folder: str) -> None:
    """Make the checkpoint's relative paths start in `folder`. Paths from the command line are left as they are."""
    if not is_overridden("data_dir"):
        for name in _DATAMODULE_PATH_OPTIONS:
            if name in datamodule and not is_overridden(f"datamodule.{name}"):
                _anchor_paths(datamodule, name, split_as_text(folder) if name in SPLITS else folder)

    for name in ("transform", "eval_transform"):
        if not is_overridden(f"datamodule.{name}"):
            _anchor_transform_paths(datamodule.get(name), folder)


def _anchor_transform_paths(transforms: Any, folder: str) -> None:
    if not OmegaConf.is_list(transforms):
        transforms = [transforms]

    for transform in transforms:
        if isinstance(transform, DictConfig) and str(transform.get("_target_")).startswith("batchloom."):
            for argument in _TRANSFORM_PATH_ARGUMENTS & set(transform):
                _anchor_paths(transform, argument, folder)


def _anchor_paths(parent: Any, key: Any, folder: str) -> None:
    """Make every relative path in `parent[key]`, which may be a nested source, start in `folder`."""
    value = parent[key]
    if isinstance(value, str) and value and not is_url(value):
        path = os.path.join(folder, os.path.expanduser(value))
        parent[key] = escape_interpolations(path)
    elif OmegaConf.is_list(value):
        for index in range(len(value)):
            _anchor_paths(value, index, folder)
    elif OmegaConf.is_dict(value) and "_target_" not in value:
        is_side_table = key == "table" and "key" in value
        for name in {"path"} & value.keys() if is_side_table else value.keys() - _SOURCE_KEYS_WITHOUT_PATHS:
            _anchor_paths(value, name, folder)
