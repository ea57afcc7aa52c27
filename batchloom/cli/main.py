"""The entry point: it finds the subcommand, and turns a user's mistake into one message."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from batchloom import startup
from batchloom.cli.text import printable
from batchloom.errors import DataError
from batchloom.near_misses import nearest

# Each is a module in `commands/`. Only the one that is run gets imported.
COMMANDS = {
    "inspect": "list a source's fields, say how they would be read, and print a config",
    "check": "read everything, and report damage, NaNs and files that disagree",
    "bench": "race batchloom against a per-sample Dataset on your files",
    "preview": "save a picture of a batch as the model would get it",
    "tokenize": "turn text into token files for language models",
    "train": "train a model from Hydra configs and overrides",
    "evaluate": "evaluate a checkpoint, on its own data or on new data",
    "predict": "write a checkpoint's predictions to an HDF5 file",
}
_HYDRA_COMMANDS = {"train", "evaluate", "predict"}  # Hydra parses their arguments
_COMMANDS_WITHOUT_TORCH = {"inspect", "check", "tokenize"}
_USER_ERRORS = (DataError, ValueError, ImportError, OSError)

_EXIT_USER_ERROR = 2  # as for argparse; 1 is for `check` to say that it found faults
_EXIT_INTERRUPTED = 130  # as a shell reports SIGINT
_EXIT_BROKEN_PIPE = 141  # as a shell reports SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default that of the process, and return the exit status."""
    if argv is None:
        argv = sys.argv[1:]
        # Only as a program. A caller may go on to use the datasets, which must then be torch's.
        if _COMMANDS_WITHOUT_TORCH.intersection(argv[:1]) or _asks_for_help(argv):
            startup.do_without_torch()
    show_traceback = "--traceback" in argv
    arguments = [argument for argument in argv if argument != "--traceback"]

    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding cannot show

    try:
        status = _run_command(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as with `| head`
        # Python flushes stdout again at exit, which would fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except KeyboardInterrupt:
        if show_traceback:
            raise
        return _EXIT_INTERRUPTED
    except _USER_ERRORS as error:
        if show_traceback:
            raise
        print(f"batchloom {arguments[0]}: {_printable_message(error)}", file=sys.stderr)
        return _EXIT_USER_ERROR


class _OneLineErrorParser(argparse.ArgumentParser):
    """An argument parser that reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        _, _, unknown = message.partition("unrecognized arguments: ")
        flag = unknown.replace("=", " ").partition(" ")[0]
        if meant := nearest(flag, self._option_string_actions):
            message += f". Did you mean {meant}?"
        elif flag.startswith("--") and "--kind" in self._option_string_actions:  # a command that takes a source
            message += f". An option of the DataModule is written {flag[2:].replace('-', '_')}=VALUE"
        ending = "" if message.endswith("?") else f". See `{self.prog} --help`."
        self.exit(_EXIT_USER_ERROR, f"{self.prog}: {printable(message)}{ending}\n")


def _run_command(arguments: list[str]) -> int:
    name = _parse_command_name(arguments[0] if arguments else "--help")
    arguments = arguments[1:]
    command = import_module(f"batchloom.cli.commands.{name}")

    if name not in _HYDRA_COMMANDS:
        parser = _OneLineErrorParser(
            prog=f"batchloom {name}", description=command.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        command.add_arguments(parser)
        return command.run(parser.parse_intermixed_args(arguments))

    # Hydra's own help needs a config to show, and omits the groups that come through `hydra.searchpath`.
    if _asks_for_help(arguments):
        print(command.help_text(arguments) if hasattr(command, "help_text") else command.__doc__, end="")
        return 0
    return command.run(arguments)


def _asks_for_help(arguments: Sequence[str]) -> bool:
    return "-h" in arguments or "--help" in arguments


def _parse_command_name(first_argument: str) -> str:
    """The name of the subcommand. For `--help`, `--version` or an unknown name, this prints and exits."""
    listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    parser = _OneLineErrorParser(
        prog="batchloom",
        usage="batchloom [--traceback] COMMAND ...",
        description=f"Fast, reproducible data loading for PyTorch Lightning.\n\ncommands:\n{listing}",
        epilog="`batchloom COMMAND --help` describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if first_argument not in COMMANDS and (meant := nearest(first_argument, COMMANDS)):
        parser.error(f"there is no command {first_argument!r}. Did you mean {meant!r}?")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    parser.add_argument("--version", action="version", version=_version() if first_argument == "--version" else "")
    return parser.parse_args([first_argument]).command


def _version() -> str:
    from importlib.metadata import version  # slow to import

    return f"batchloom {version('batchloom')}"


def _in_hydras_syntax(message: str) -> str:
    """The message with remedies that were worded for Python as they are typed here."""
    message = re.sub(r"\b([Ss]et \w+)=None\b", r"\1=null", message)
    message = re.sub(r"\bTrainer\((\w+=[^)]*)\)", r"++trainer.\1", message)
    return f"{message} For None, write null." if "='None' is not valid" in message else message


def _printable_message(error: Exception) -> str:
    message = _in_hydras_syntax(str(error))
    if isinstance(error, DataError):
        return printable(message)  # a line break in it is part of a name from a file

    lines = message.expandtabs(2).split("\n")  # Hydra's messages have several lines
    return "\n".join(map(printable, lines))
