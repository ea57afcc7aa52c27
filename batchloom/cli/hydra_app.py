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

from batchloom.cli.mistakes import explaining_mistakes
from batchloom.cli.search_path import with_search_path
from batchloom.cli.secret_overrides import hide_secrets
from batchloom.storage.saved_configs import redact_hydra_files

_EXIT_BAD_FLAG = 2  # argparse's, once it has named the flag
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
    configs: list[Any] = []  # of the jobs that have begun

    def run_task(config: Any) -> None:
        redact_hydra_files()
        # `python -m batchloom` finds a user's modules in this folder, and an installed command would not.
        if launch_folder not in sys.path:
            sys.path.append(launch_folder)
        # Under ddp, Lightning starts the other ranks with this process's arguments and environment.
        configs.append(config)
        with _using_argv(user_argv), _using_variables({_FULL_ERROR_VARIABLE: user_full_error}):
            task(config)

    app = hydra.main(config_path=None, config_name=config_name, version_base="1.3")(run_task)
    with (
        explaining_mistakes(configs),
        _using_argv([user_argv[0], *with_search_path(arguments)]),  # Hydra reads its arguments from there
        _using_variables(secrets | {_RUN_TAG_VARIABLE: f"-{uuid.uuid4().hex[:6]}"}),
        _using_variables({_FULL_ERROR_VARIABLE: "1"}),  # so that Hydra raises an error rather than printing it
        _restoring_hydra_config(),
        _without_help_check(),
    ):
        try:
            app()
        except SystemExit as stop:
            if stop.code == _EXIT_BAD_FLAG and not configs:
                raise ValueError("Options are written NAME=VALUE, as in datamodule.batch_size=64.") from None
            raise
        except Exception:
            if user_full_error != "1":
                raise
            traceback.print_exc()
            return 1
    return 0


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
