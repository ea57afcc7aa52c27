"""Where the commands look for configs: in the user's folders, and last in `batchloom.conf`.

Hydra searches `--config-path`, `--config-dir`, the entries of `hydra.searchpath` and its ConfigStore, in that order. It
reads the primary config before it knows `hydra.searchpath`, so the commands' own primary configs are in the store.
"""

import contextlib
from collections.abc import Iterator, Sequence
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from batchloom.conf import CONFIG_FOLDER

TRAIN_CONFIG = "batchloom_train"

_OUR_PACKAGE = "pkg://batchloom.conf"
_FOLDER_FLAGS = (("--config-path", "-cp"), ("--config-dir", "-cd"))
_NAME_FLAGS = ("--config-name", "-cn")
_CONFIG_PATTERNS = ("*.yaml", "*/*.yaml", "*/*/*.yaml")


@contextlib.contextmanager
def stored_config(name: str, config: dict[str, Any]) -> Iterator[None]:
    """Offer a primary config under `name` within the block."""
    store = ConfigStore.instance()
    store.store(name, config)
    try:
        yield
    finally:
        del store.repo[f"{name}.yaml"]


def offering_train_config(folders: Sequence[Path]) -> contextlib.AbstractContextManager[None]:
    """Offer our `TRAIN_CONFIG` within the block, unless one of the folders that Hydra searches has it."""
    file_name = f"{TRAIN_CONFIG}.yaml"
    if any((folder / file_name).is_file() for folder in folders):
        return contextlib.nullcontext()  # Hydra would take a stored config of the same name for its schema
    return stored_config(TRAIN_CONFIG, _read_config(CONFIG_FOLDER / file_name))


def with_search_path(arguments: list[str]) -> list[str]:
    """Hydra's arguments, with an override that adds our configs to the user's `hydra.searchpath`."""
    override = search_path_override(users_folders(arguments), _flag_value(arguments, _NAME_FLAGS), arguments)

    # Hydra takes its overrides only side by side, and Lightning adds some after the flags for the ranks that it starts.
    overrides = [override]  # Hydra heeds the first one of this key
    flags: list[str] = []
    for previous, argument in pairwise(["", *arguments]):
        (flags if _belongs_to_flag(previous, argument) else overrides).append(argument)
    return [*overrides, *flags]


def _belongs_to_flag(previous: str, argument: str) -> bool:
    """Whether the argument is one of Hydra's flags, or the value of the flag before it."""
    if argument.startswith("-") or previous in (*_NAME_FLAGS, *_FOLDER_FLAGS[0], *_FOLDER_FLAGS[1]):
        return True
    is_bare_word = "=" not in argument and not argument.startswith("~")
    return is_bare_word and previous.startswith("-") and "=" not in previous


def search_path_override(folders: Sequence[Path], config_name: str | None, overrides: Sequence[str]) -> str:
    """The override of `hydra.searchpath` that keeps the user's entries, and ends in ours unless they name it."""
    entries = _users_search_path(folders, config_name or TRAIN_CONFIG, overrides)
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise ValueError(f"hydra.searchpath={entries!r} must be a list of strings, such as [file://more_configs].")
    if _OUR_PACKAGE not in entries:
        entries = [*entries, _OUR_PACKAGE]
    return f"hydra.searchpath=[{','.join(map(quoted, entries))}]"


def quoted(text: str) -> str:
    """The text as a value in an override."""
    return QuotedString(text, Quote.single).with_quotes()


def users_folders(arguments: Sequence[str]) -> list[Path]:
    """The folders that Hydra's flags name, in the order in which it searches them."""
    folders = []
    for flags in _FOLDER_FLAGS:
        folder = _flag_value(arguments, flags)
        if folder is not None and folder.startswith("pkg://"):
            folder = str(resources.files(folder.removeprefix("pkg://").replace("/", ".")))
        if folder is not None:
            folders.append(Path(folder))
    return folders


def users_configs(arguments: Sequence[str]) -> list[dict[str, Any]]:
    """The content of each config file in the folders that Hydra's flags name."""
    folders = users_folders(arguments)
    return [_read_config(path) for folder in folders for pattern in _CONFIG_PATTERNS for path in folder.glob(pattern)]


def group_choices(arguments: Sequence[str]) -> dict[str, list[str]]:
    """The configs of each group, in our folder and in those that Hydra's flags name."""
    choices: dict[str, set[str]] = {}
    for folder in (CONFIG_FOLDER, *users_folders(arguments)):
        for path in folder.glob("*/**/*.yaml"):
            choices.setdefault(path.parent.relative_to(folder).as_posix(), set()).add(path.stem)
    choices["datamodule"].discard("common")  # only a part of the others
    return {group: sorted(names) for group, names in sorted(choices.items())}


def _users_search_path(folders: Sequence[Path], config_name: str, overrides: Sequence[str]) -> Any:
    """`hydra.searchpath` as the command line gives it, or else the primary config."""
    for override in overrides:
        if override.lstrip("+").startswith("hydra.searchpath="):
            return OverridesParser.create().parse_override(override).value()

    for folder in folders:
        path = folder / f"{config_name.removesuffix('.yaml')}.yaml"
        if path.is_file():
            hydra = _read_config(path).get("hydra") or {}
            return hydra.get("searchpath") or []
    return []


def _flag_value(arguments: Sequence[str], flags: Sequence[str]) -> str | None:
    words = [word for argument in arguments for word in (argument.split("=", 1) if argument[:1] == "-" else [argument])]
    values = [value for flag, value in pairwise(words) if flag in flags]
    return values[-1] if values else None


def _read_config(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, yaml.YAMLError):  # Hydra reports it, if it needs the file
        config = yaml.safe_load(path.read_bytes())
        if isinstance(config, dict):
            return config
    return {}
