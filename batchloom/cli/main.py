"""The `batchloom` command: it finds the subcommand, and turns a user's mistake into one message."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from batchloom.cli.text import printable
from batchloom.errors import DataError

# Each is a module here with `add_arguments(parser)` and `run(args)`. Only the one that is run gets imported.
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
_HAVE_OWN_PARSER = {"train", "evaluate", "predict"}  # Hydra reads these arguments, `--help` among them
_MISTAKES = (DataError, ValueError, ImportError, OSError)
FAILED = 2  # as for argparse; 1 is for `check` to say that it found faults


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(FAILED, f"{self.prog}: {printable(message)}. See `{self.prog} --help`.\n")


def _parse(arguments: list[str]) -> argparse.Namespace:
    listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    top = _Parser(
        prog="batchloom",
        usage="batchloom [--traceback] COMMAND ...",
        description=f"Fast, reproducible data loading for PyTorch Lightning.\n\ncommands:\n{listing}",
        epilog="`batchloom COMMAND --help` describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    top.add_argument("--traceback", action="store_true", help="show where an error came from")
    top.add_argument("--version", action="version", version=_version() if arguments[:1] == ["--version"] else "")
    name = top.parse_args(arguments[:1] or ["--help"]).command
    command = import_module(f"batchloom.cli.{name}")
    untouched = name in _HAVE_OWN_PARSER
    parser = _Parser(
        prog=f"batchloom {name}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        prefix_chars="\0" if untouched else "-",
        add_help=not untouched,
    )
    command.add_arguments(parser)
    parser.set_defaults(run=command.run)
    return (parser.parse_args if untouched else parser.parse_intermixed_args)(arguments[1:])


def _version() -> str:
    from importlib.metadata import version  # slow to import

    return f"batchloom {version('batchloom')}"


def main(argv: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if argv is None else argv)
    arguments = [argument for argument in given if argument != "--traceback"]
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal's encoding lacks
    try:
        args = _parse(arguments)
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        if given != arguments:
            raise
        return 130
    except _MISTAKES as error:
        if given != arguments:
            raise
        # Hydra's messages have several lines. In one about data, a line break is part of a name.
        lines = [str(error)] if isinstance(error, DataError) else str(error).expandtabs(2).split("\n")
        message = "\n".join(map(printable, lines))
        print(f"batchloom {arguments[0]}: {message}", file=sys.stderr)
        return FAILED
