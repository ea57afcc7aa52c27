"""The arguments that `inspect`, `check`, `bench` and `preview` share: sources, and options for the DataModule."""

import argparse
import contextlib
import difflib
import inspect
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

import batchloom
from batchloom.datasets.base import Dataset
from batchloom.datasets.containers import using_storage
from batchloom.errors import listed
from batchloom.io.secrets import concealed

CONFIG_FOLDER = Path(batchloom.__file__).parent / "conf"


class Kind(NamedTuple):
    config: str
    dataset: str
    datamodule: str


KINDS = {
    "arrays": Kind("hdf5", "HDF5Dataset", "HDF5DataModule"),
    "tokens": Kind("language_model", "LanguageModelDataset", "LanguageModelDataModule"),
    "clicks": Kind("click_history", "ClickHistoryDataset", "ClickHistoryDataModule"),
}


@dataclass
class Request:
    source: str | list[str]
    kind: str | None = None  # None leaves it to the files
    options: dict[str, Any] = field(default_factory=dict)


def add_source_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "words",
        nargs="+" if required else "*",
        metavar="SOURCE",
        help="files, folders, globs or list files; then any of the DataModule's options, as in memory_limit=4GiB",
    )
    parser.add_argument("--fields", metavar="A,B", help="array paths, or KEY=PATH, separated by commas")
    parser.add_argument("--kind", choices=KINDS, help="what the files hold, if their contents mislead")


def is_option(word: str) -> bool:
    return bool(re.match(r"[+~]*[A-Za-z_][\w.@]*=|~\w", word)) and not os.path.exists(word)


def request_of(args: argparse.Namespace) -> Request:
    sources = [word for word in args.words if not is_option(word)]
    if not sources:
        raise ValueError(f"There is no source among {listed(concealed(args.words))}. Name a file, folder or glob.")
    options = _parse_options([word for word in args.words if is_option(word)])
    if args.fields is not None:
        pairs = [part.partition("=") for part in args.fields.split(",")]
        named = any(sign for _, sign, _ in pairs)
        options["fields"] = {key: path or key for key, _, path in pairs} if named else [key for key, _, _ in pairs]
    # An option that only one kind has says which is meant.
    known = {kind: option_names(kind) for kind in KINDS}
    fitting = [kind for kind in KINDS if options.keys() <= known[kind]]
    kind = args.kind or (fitting[0] if len(fitting) == 1 else None)
    check_option_names(options, [kind] if kind else list(KINDS))
    return Request(sources[0] if len(sources) == 1 else sources, kind, options)


def storage_of(request: Request) -> contextlib.AbstractContextManager[Any]:
    """For looking at the files as they are stored, so without `cache_decoded`."""
    return using_storage(*(request.options.get(name) for name in ("storage_options", "cache_dir", "cache_limit")))


def _parse_options(words: Sequence[str]) -> dict[str, Any]:
    if not words:
        return {}
    from hydra.core.override_parser.overrides_parser import OverridesParser  # slow to import
    from hydra.errors import HydraException

    options = {}
    for word in words:
        try:
            (override,) = OverridesParser.create().parse_overrides([word])
            if override.is_sweep_override() or override.is_delete():
                raise HydraException
        except HydraException:
            raise ValueError(
                f"{concealed(word)!r} is not an option in Hydra's syntax. Write lists as name=[a,b], and quote text "
                "that has commas or brackets: \"name='a,b'\"."
            ) from None
        options[override.key_or_group.removeprefix("datamodule.")] = override.value()
    return options


def option_names(kind: str) -> set[str]:
    """From the shipped configs, which name every option, because the classes would import torch."""
    files = (CONFIG_FOLDER / "datamodule" / f"{name}.yaml" for name in ("common", KINDS[kind].config))
    names = {name for file in files for name in yaml.safe_load(file.read_text("utf-8"))}
    return names - {"defaults", "_target_", "_convert_", "train"}


def check_option_names(options: dict[str, Any], kinds: Sequence[str]) -> None:
    known = sorted(set().union(*map(option_names, kinds)))
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            advice = f"Did you mean {close[0]!r}?" if close else f"There are {listed(known, len(known))}."
            raise ValueError(f"There is no option {name!r}{f' for {kinds[0]}' * (len(kinds) == 1)}. {advice}")


def open_dataset(kind: str, source: Any, options: dict[str, Any], split: str = "train") -> Dataset:
    """The dataset that a DataModule with these options would build, without importing torch."""
    dataset_class = getattr(batchloom, KINDS[kind].dataset)
    accepted = inspect.signature(dataset_class).parameters
    return dataset_class(source, split=split, **{name: value for name, value in options.items() if name in accepted})
