"""The config of `evaluate` and `predict`: that of a checkpoint, under the overrides of the command line."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf, open_dict

from batchloom.cli.hydra_app import run_app
from batchloom.cli.running import overridden
from batchloom.cli.saved_run import WHERE_CHECKPOINTS_ARE, as_text, read_checkpoint, run_in
from batchloom.config_values import plain
from batchloom.datamodules.base import SPLITS
from batchloom.io.urls import is_url

_CONFIG_NAME = "batchloom_from_checkpoint"
_PATH_OPTIONS = ("config", "data_dir")  # of a DataModule, besides its splits
_NOT_PATHS = ("fields", "rows", "groups", "where")  # in a source


@dataclass
class Restored:
    path: str
    run: dict[str, Any]  # what `SaveRun` has saved
    hyperparameters: dict[str, Any] | None  # the model's


def run_from_checkpoint(command: str, overrides: list[str], work: Callable[[DictConfig, Restored], None]) -> int:
    given = _value_of("ckpt_path", overrides)
    if given is None:
        raise ValueError(f"Give the checkpoint, as ckpt_path=FILE. {WHERE_CHECKPOINTS_ARE}")
    path = os.path.abspath(os.path.expanduser(given))
    checkpoint = read_checkpoint(path, given)
    restored = Restored(path, run_in(checkpoint, given), checkpoint.get("hyper_parameters"))

    choices = restored.run["choices"]
    if _value_of("model", overrides) not in (None, choices["model"]):
        raise ValueError(f"ckpt_path={given!r} has the weights of model={choices['model']}. Leave out `model=`.")
    other_datamodule = _value_of("datamodule", overrides) not in (None, choices["datamodule"])

    def task(config: DictConfig) -> None:
        if other_datamodule:
            _carry_over(restored.run["config"]["datamodule"], config.datamodule)
        if restored.run["folder"] != HydraConfig.get().runtime.cwd and os.path.isdir(restored.run["folder"]):
            _start_paths_in(restored.run["folder"], config.datamodule)
        work(config, restored)

    store = ConfigStore.instance()
    store.store(_CONFIG_NAME, _primary_config(command, restored.run["config"], other_datamodule))
    try:
        return run_app(_CONFIG_NAME, overrides, task)
    finally:
        del store.repo[f"{_CONFIG_NAME}.yaml"]


def _value_of(key: str, overrides: list[str]) -> str | None:
    """What an override says, which is needed before Hydra can compose the config."""
    words = [word for word in overrides if word.lstrip("+").startswith(f"{key}=")]
    if not words:
        return None
    try:
        (override,) = OverridesParser.create().parse_overrides(words[-1:])
    except HydraException:
        raise ValueError(f"Hydra cannot parse {words[-1]!r}. Quote it twice: \"{key}='VALUE'\".") from None
    if override.is_sweep_override():
        raise ValueError(f"`{key}` cannot be swept, since the config comes from one checkpoint. Run once for each.")
    return None if override.value() is None else str(override.value())


def _primary_config(command: str, saved: dict[str, Any], other_datamodule: bool) -> dict[str, Any]:
    # The saved values come last, so that repeating `experiment=` or `datamodule=` from training undoes none of them.
    defaults = ["batchloom_base", {"logger": None}, {"experiment": None}, "_self_"]
    defaults += [{"override datamodule": None}, {"override model": None}]
    config = {key: value for key, value in saved.items() if key != "datamodule" or not other_datamodule}
    config |= {"defaults": defaults, "hydra": {"job": {"name": command}}}
    config["callbacks"] = (saved["callbacks"] or {}) | {"checkpoint": None, "monitor": None}
    return config | {"output": None} if command == "predict" else config


def _carry_over(saved: dict[str, Any], chosen: DictConfig) -> None:
    """Another datamodule keeps the transforms and other options of training, where it has none of its own."""
    parameters = inspect.signature(get_object(chosen._target_)).parameters
    for name, value in saved.items():
        if name in SPLITS or name not in parameters or overridden(f"datamodule.{name}"):
            continue
        if name not in chosen or plain(chosen[name]) == parameters[name].default:
            with open_dict(chosen):
                chosen[name] = value


def _start_paths_in(folder: str, datamodule: DictConfig) -> None:
    """The checkpoint's relative paths start where training was started. Those given now start here."""
    for name in (*SPLITS, *_PATH_OPTIONS):
        if name in datamodule and not overridden(f"datamodule.{name}") and not overridden("data_dir"):
            _start_in(folder, datamodule, name)
    for name in ("transform", "eval_transform"):
        steps: Any = None if overridden(f"datamodule.{name}") else datamodule.get(name)
        for step in steps if OmegaConf.is_list(steps) else [steps]:
            if isinstance(step, DictConfig) and str(step.get("_target_")).startswith("batchloom."):
                for argument in {"mean", "std"} & set(step):
                    _start_in(folder, step, argument)


def _start_in(folder: str, parent: Any, key: Any) -> None:
    value = parent[key]
    if isinstance(value, str) and value and not is_url(value):
        parent[key] = as_text(os.path.join(folder, os.path.expanduser(value)))
    elif OmegaConf.is_list(value):
        for place in range(len(value)):
            _start_in(folder, value, place)
    elif OmegaConf.is_dict(value) and "_target_" not in value:
        for name in value.keys() - _NOT_PATHS:
            _start_in(folder, value, name)
