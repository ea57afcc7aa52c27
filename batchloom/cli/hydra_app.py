"""Running a command as a Hydra app, with one message for a user's mistake."""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from batchloom.errors import DataError
from batchloom.io.saved_configs import conceal_in_hydra_files
from batchloom.io.secrets import concealed, concealed_lines

_FULL_ERROR = "HYDRA_FULL_ERROR"
_PLUGIN_SWITCH = "BATCHLOOM_HYDRA_PLUGIN"


def run_app(config_name: str, overrides: list[str], work: Callable[[Any], None]) -> int:
    import hydra

    argv = list(sys.argv)
    full_error = os.environ.get(_FULL_ERROR)
    folder = os.getcwd()

    def task(config: Any) -> None:
        conceal_in_hydra_files()
        # `python -m batchloom` finds a user's modules there, and an installed command would not.
        if folder not in sys.path:
            sys.path.append(folder)
        with _process_as(argv, full_error):  # under ddp, Lightning starts the other ranks from these
            work(config)

    # Our configs come through the plugin, so that those under `--config-dir` win over them.
    app = hydra.main(None, config_name, version_base="1.3")(task)
    try:
        # Hydra reads `sys.argv`, and prints a traceback itself unless told to raise.
        with _process_as([argv[0], *overrides], "1"), _all_groups_offered(), _hydras_state_kept():
            app()
    except Exception as error:
        # Users add a `logger` group of their own with `+`, which Hydra refuses where a config lists that group.
        without_plus = [re.sub(r"^\+logger=", "logger=", word) for word in overrides]
        if str(error).startswith("Multiple values for logger") and without_plus != overrides:
            return run_app(config_name, without_plus, work)
        if full_error == "1":
            traceback.print_exc()
            return 1
        if isinstance(error, BrokenPipeError) or (message := _explain(error)) is None:
            raise
        raise ValueError(concealed_lines(message)) from error
    return 0


@contextlib.contextmanager
def _process_as(argv: list[str], full_error: str | None) -> Iterator[None]:
    def assign(argv: list[str], full_error: str | None) -> None:
        sys.argv = argv
        os.environ.pop(_FULL_ERROR, None)
        if full_error is not None:
            os.environ[_FULL_ERROR] = full_error

    before = sys.argv, os.environ.get(_FULL_ERROR)
    assign(argv, full_error)
    try:
        yield
    finally:
        assign(*before)


@contextlib.contextmanager
def _hydras_state_kept() -> Iterator[None]:
    """After `--cfg`, Hydra would still seem to run, and relative paths would start from this folder for good."""
    from hydra.core.hydra_config import HydraConfig

    before = HydraConfig.instance().cfg
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before


@contextlib.contextmanager
def _all_groups_offered() -> Iterator[None]:
    """This command needs the plugin, also where it is turned off for other apps."""
    before = os.environ.get(_PLUGIN_SWITCH)
    os.environ[_PLUGIN_SWITCH] = "all"
    try:
        yield
    finally:
        del os.environ[_PLUGIN_SWITCH]
        if before is not None:
            os.environ[_PLUGIN_SWITCH] = before


def _explain(error: BaseException) -> str | None:
    """The message for a user's mistake, or None for what may be a bug and needs its traceback."""
    from hydra.errors import HydraException, InstantiationException, OverrideParseException
    from omegaconf.errors import OmegaConfBaseException

    if isinstance(error, InstantiationException) and error.__cause__ is not None:
        return _explain(error.__cause__) or str(error)
    if isinstance(error, OverrideParseException):
        if concealed(error.override) != error.override:  # Hydra's own words would quote the secret
            return f"Hydra cannot parse this. Give its value two levels of quotes: {concealed(error.override)}"
        return (
            f"Hydra cannot parse {error.override!r}: {str(error).splitlines()[0]}. Write NAME=VALUE. A value with "
            "braces, brackets, commas or = as text needs two levels of quotes: \"datamodule.train='d/{split}.h5'\"."
        )
    if isinstance(error, HydraException) and str(error).startswith("Could not override"):
        return f"{error}\nIf it is misspelt: `--cfg job` lists the options that exist."
    mistakes = (DataError, ValueError, ImportError, OSError, HydraException, OmegaConfBaseException)
    # By name, so that a mistake in an override need not wait for Lightning to load.
    if isinstance(error, mistakes) or type(error).__name__ == "MisconfigurationException":
        return str(error).partition("\nConfig search path:")[0].replace("\t", "  ").strip()
    return None
