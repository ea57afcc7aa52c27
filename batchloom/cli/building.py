"""The DataModule that a command line describes."""

import argparse
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, InstantiationException
from hydra.utils import instantiate
from omegaconf.errors import OmegaConfBaseException

import batchloom
from batchloom.cli.request import CONFIG_FOLDER, Request
from batchloom.cli.suggestion import suggest
from batchloom.cli.survey import Survey
from batchloom.errors import DataError


def from_request(request: Request, survey: Survey) -> Any:
    """With the config that `inspect` would print."""
    suggestion = suggest(request, survey)
    # Only the user's own words are instantiated, never names from files.
    made = {
        name: _instantiated({"value": value})["value"] for name, value in request.options.items() if _has_target(value)
    }
    return getattr(batchloom, suggestion.datamodule)(**suggestion.arguments | made)


def from_config(args: argparse.Namespace) -> Any:
    """As `batchloom train` would make it. A config that has no `datamodule` is taken to be one."""
    folder, overrides = CONFIG_FOLDER, list(args.words)
    if args.config_dir is not None and not Path(args.config_dir).is_dir():
        raise ValueError(f"--config-dir {args.config_dir} is no folder. Check the path.")
    if args.config_name is not None:
        folder = Path(args.config_dir or ".").resolve()
    elif args.config_dir is not None:
        folder = Path(args.config_dir).resolve()  # first, so that the user's configs win over ours
        overrides.append(f"hydra.searchpath=['file://{CONFIG_FOLDER}']")
    try:
        with initialize_config_dir(str(folder), version_base="1.3"):
            config = compose(args.config_name or "batchloom_train", overrides)
        if "_target_" not in (node := config.get("datamodule", config)):
            raise ValueError(f"The config {args.config_name!r} has no `datamodule` with a `_target_`.")
        if config.get("prepare") is not None:
            _instantiated(config.prepare)
        return _instantiated(node)
    except (HydraException, OmegaConfBaseException) as error:
        raise ValueError(str(error)) from error


def _has_target(value: Any) -> bool:
    if isinstance(value, dict):
        return "_target_" in value or any(map(_has_target, value.values()))
    return isinstance(value, list) and any(map(_has_target, value))


def _instantiated(node: Any) -> Any:
    try:
        return instantiate(node, _convert_="all")
    except InstantiationException as error:
        if isinstance(error.__cause__, DataError | ValueError):
            raise error.__cause__ from None
        raise ValueError(str(error)) from error
    except OmegaConfBaseException as error:
        raise ValueError(str(error)) from error
