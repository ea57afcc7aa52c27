"""Running a command as a Hydra app, with one message for a user's mistake."""

import argparse
import contextlib
import os
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, InstantiationException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from batchloom.cli.search_path import with_search_path
from batchloom.cli.secret_overrides import hide_secrets
from batchloom.errors import DataError
from batchloom.near_misses import foreign_advice, nearest
from batchloom.storage.saved_configs import redact_hydra_files
from batchloom.storage.secrets import redact_lines

_FULL_ERROR_VARIABLE = "HYDRA_FULL_ERROR"
_RUN_TAG_VARIABLE = "BATCHLOOM_RUN_TAG"  # ends the name of a default run folder, so that no two commands share one


def run_hydra_app(config_name: str, overrides: list[str], task: Callable[[Any], None]) -> int:
    """Compose the config, call `task` with it, and return the exit status.

    `overrides` may hold Hydra's flags too, such as `--multirun`. A user's mistake is raised as a `ValueError`.
    """
    arguments, secrets = hide_secrets(overrides)
    user_argv = list(sys.argv)
    user_full_error = os.environ.get(_FULL_ERROR_VARIABLE)
    launch_folder = os.getcwd()

    def run_task(config: Any) -> None:
        redact_hydra_files()
        # `python -m batchloom` finds a user's modules in this folder, and an installed command would not.
        if launch_folder not in sys.path:
            sys.path.append(launch_folder)
        # Under ddp, Lightning starts the other ranks with this process's arguments and environment.
        with _using_argv(user_argv), _using_variables({_FULL_ERROR_VARIABLE: user_full_error}):
            task(config)

    app = hydra.main(config_path=None, config_name=config_name, version_base="1.3")(run_task)
    with (
        explaining_mistakes(),
        _using_argv([user_argv[0], *with_search_path(arguments)]),  # Hydra reads its arguments from there
        _using_variables(secrets | {_RUN_TAG_VARIABLE: f"-{uuid.uuid4().hex[:6]}"}),
        _using_variables({_FULL_ERROR_VARIABLE: "1"}),  # so that Hydra raises an error rather than printing it
        _restoring_hydra_config(),
        _without_help_check(),
    ):
        try:
            app()
        except Exception:
            if user_full_error != "1":
                raise
            traceback.print_exc()
            return 1
    return 0


@contextlib.contextmanager
def explaining_mistakes() -> Iterator[None]:
    """Raise a user's mistake as a `ValueError` with one message and no secrets, however Hydra has wrapped it."""
    try:
        yield
    except BrokenPipeError:
        raise
    except Exception as error:
        message = _message_for_user(error)
        if message is None:
            raise
        raise ValueError(redact_lines(message)) from error


@contextlib.contextmanager
def _using_argv(argv: list[str]) -> Iterator[None]:
    previous = sys.argv
    sys.argv = argv
    try:
        yield
    finally:
        sys.argv = previous


@contextlib.contextmanager
def _using_variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the length of the block. None unsets one."""
    previous = {name: os.environ.get(name) for name in values}
    _set_variables(values)
    try:
        yield
    finally:
        _set_variables(previous)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _restoring_hydra_config() -> Iterator[None]:
    """After `--cfg`, Hydra would still seem to run, and relative paths would start from this folder for good."""
    previous = HydraConfig.instance().cfg
    try:
        yield
    finally:
        HydraConfig.instance().cfg = previous


@contextlib.contextmanager
def _without_help_check() -> Iterator[None]:
    """From Python 3.14 on, argparse refuses one of Hydra 1.3's help texts, which is no string."""
    argparse.ArgumentParser._check_help = lambda parser, action: None  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del argparse.ArgumentParser._check_help  # type: ignore[attr-defined]


def _message_for_user(error: BaseException) -> str | None:
    """The message for a user's mistake, or None for what may be a bug and needs its traceback."""
    if isinstance(error, InstantiationException) and error.__cause__ is not None:
        return _message_for_user(error.__cause__) or str(error)

    if isinstance(error, OverrideParseException):
        return (
            f"Hydra cannot parse {error.override!r}: {str(error).splitlines()[0]}. Write NAME=VALUE. A value with "
            "braces, brackets, commas or = as text needs two levels of quotes: \"datamodule.train='d/{split}.h5'\"."
        )

    if isinstance(error, HydraException) and str(error).startswith("Could not override"):
        advice = _advice_for_override(str(error).split("'")[1], getattr(error.__cause__, "parent_node", None))
        if advice is None:
            return f"{error}\nIf it is misspelt: `--cfg job` lists the options that exist."
        return f"{str(error).splitlines()[0]} {advice}"

    user_errors = (DataError, ValueError, ImportError, OSError, HydraException, OmegaConfBaseException)
    # Lightning's error is matched by name, so that a mistake in an override need not wait for Lightning to load.
    if isinstance(error, user_errors) or type(error).__name__ == "MisconfigurationException":
        message, _, _ = str(error).partition("\nConfig search path:")
        return message.replace("\t", "  ").strip()
    return None


def _advice_for_override(key: str, node: Any) -> str | None:
    """For an override of a key that the config lacks. `node` is the part of the config where the search ended."""
    if not isinstance(node, DictConfig):
        return None
    group, _, name = key.rpartition(".")
    config: Any = OmegaConf.to_container(node._get_root())
    config.pop("hydra", None)
    keys = [*config, *(f"{top}.{key}" for top, part in config.items() if isinstance(part, dict) for key in part)]

    if group == "datamodule" and (advice := foreign_advice(name, config.get(group) or ())):
        return advice
    elsewhere = [other for other in keys if other.rpartition(".")[2] == name]
    siblings = [other.rpartition(".")[2] for other in keys if other.rpartition(".")[0] == group]
    sibling = nearest(name, siblings)
    meant = elsewhere[0] if elsewhere else sibling and key.removesuffix(name) + sibling
    return meant and f"Did you mean {meant!r}? To add a new key instead, write +{key}=..."
