"""Building the DataModule that a command line describes, for the commands that load batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from omegaconf import DictConfig

import batchloom
from batchloom.cli.inspection.data_spec import DataSpec
from batchloom.cli.inspection.suggestion import suggest_config
from batchloom.cli.inspection.survey import Survey
from batchloom.cli.mistakes import explaining_mistakes
from batchloom.cli.search_path import TRAIN_CONFIG, offering_train_config, search_path_override
from batchloom.conf import CONFIG_FOLDER


def datamodule_from_spec(spec: DataSpec, survey: Survey) -> Any:
    """The DataModule of the config that `inspect` would print."""
    suggestion = suggest_config(spec, survey)

    # Only the user's own options and our transforms are instantiated, never names that come from files.
    arguments = dict(suggestion.arguments)
    for name, value in ({"transform": arguments.get("transform")} | spec.options).items():
        if _has_target(value):
            with explaining_mistakes():
                arguments[name] = instantiate({"value": value}, _convert_="all")["value"]

    datamodule_class = getattr(batchloom, suggestion.datamodule_class)
    return datamodule_class(**arguments)


def datamodule_from_config(config_dir: str | None, config_name: str | None, overrides: Sequence[str]) -> Any:
    """The DataModule that `batchloom train` would build. A config without `datamodule` is taken to be that of one."""
    if config_dir is not None and not Path(config_dir).is_dir():
        raise ValueError(f"--config-dir {config_dir} is no folder. Check the path.")

    with explaining_mistakes():
        config = _compose(config_dir, config_name, overrides)
        node = config.get("datamodule", config)
        if "_target_" not in node:
            raise ValueError(f"The config {config_name!r} has no `datamodule` with a `_target_`.")
        if config.get("prepare") is not None:
            instantiate(config.prepare, _convert_="all")
        return instantiate(node, _convert_="all")


def _compose(config_dir: str | None, config_name: str | None, overrides: Sequence[str]) -> DictConfig:
    default_folder = CONFIG_FOLDER if config_name is None else "."
    folder = Path(config_dir or default_folder).resolve()
    search_path = search_path_override([folder], config_name, overrides)
    with offering_train_config([folder]), initialize_config_dir(str(folder), version_base="1.3"):
        return compose(config_name or TRAIN_CONFIG, [search_path, *overrides])


def _has_target(value: Any) -> bool:
    """Whether there is a `_target_` anywhere in an option's value."""
    if isinstance(value, dict):
        return "_target_" in value or any(map(_has_target, value.values()))
    if isinstance(value, list):
        return any(map(_has_target, value))
    return False
