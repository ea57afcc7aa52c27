"""The arguments that `inspect`, `check`, `bench` and `preview` share: sources, and options for the DataModule."""

import argparse
import contextlib
import inspect
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

import batchloom
from batchloom.conf import CONFIG_FOLDER
from batchloom.datasets.base import Dataset
from batchloom.errors import listed
from batchloom.near_misses import advice_for
from batchloom.storage.secrets import redact
from batchloom.storage.settings import using_storage

_HYDRA_OVERRIDE = re.compile(r"[+~]*[A-Za-z_][\w.@]*=|~\w")
_SOURCE_KEYS = ("episodes", "table", "where", "groups", "concatenate")
_CONFIG_KEYS_THAT_ARE_NO_OPTIONS = {"defaults", "_target_", "_convert_", "train"}


class DataKind(NamedTuple):
    """What reads one kind of data. Classes are given by name, so that they are imported only when needed."""

    config_name: str  # in conf/datamodule
    dataset_class: str
    datamodule_class: str


DATA_KINDS = {
    "arrays": DataKind("hdf5", "ArrayDataset", "HDF5DataModule"),
    "tokens": DataKind("language_model", "LanguageModelDataset", "LanguageModelDataModule"),
    "clicks": DataKind("click_history", "ClickHistoryDataset", "ClickHistoryDataModule"),
}


@dataclass
class DataSpec:
    """The data that a command line names."""

    source: str | list[str]
    kind: str | None  # a key of DATA_KINDS, or None to tell it from the files
    options: dict[str, Any]  # for the DataModule
    source_keys: dict[str, Any]  # that go beside the `path` of each split

    @property
    def names_fields(self) -> bool:
        """Whether the user has said which arrays to read."""
        return bool(self.options.get("fields"))

    @property
    def row_axis(self) -> Any:
        """The option `row_axis`, which has not been checked yet."""
        return self.options.get("row_axis", 0)

    def using_storage(self) -> contextlib.AbstractContextManager[Any]:
        """Apply the options for remote files. `cache_decoded` is left out, to see the files as they are stored."""
        return using_storage(
            self.options.get("storage_options"), self.options.get("cache_dir"), self.options.get("cache_limit")
        )


def add_source_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Add the arguments that `parse_data_spec` reads. `words` holds both sources and options."""
    parser.add_argument(
        "words",
        nargs="+" if required else "*",
        metavar="SOURCE",
        help="files, folders, globs or list files; then any of the DataModule's options, as in memory_limit=4GiB",
    )
    parser.add_argument("--fields", metavar="A,B", help="array paths, or KEY=PATH, separated by commas")
    parser.add_argument("--kind", choices=DATA_KINDS, help="what the files hold, if their contents mislead")


def is_option(word: str) -> bool:
    """Whether a word of the command line is an option such as `batch_size=64`, rather than a source."""
    return _HYDRA_OVERRIDE.match(word) is not None and not os.path.exists(word)


def parse_data_spec(args: argparse.Namespace) -> DataSpec:
    sources = [word for word in args.words if not is_option(word)]
    if not sources:
        raise ValueError(f"There is no source among {listed(redact(args.words))}. Name a file, folder or glob.")

    options = dict(_parse_option(word) for word in args.words if is_option(word))
    if args.fields is not None:
        options["fields"] = _parse_fields_flag(args.fields)

    source_keys = {key: options.pop(key) for key in _SOURCE_KEYS if key in options}
    kind = args.kind or _kind_implied_by(options)
    check_option_names(options, [kind] if kind else list(DATA_KINDS))
    return DataSpec(sources[0] if len(sources) == 1 else sources, kind, options, source_keys)


def _parse_option(word: str) -> tuple[str, Any]:
    """The name and the value in `name=value`, by Hydra's syntax."""
    from hydra.core.override_parser.overrides_parser import OverridesParser  # slow to import
    from hydra.errors import HydraException

    try:
        (override,) = OverridesParser.create().parse_overrides([word])
    except HydraException:
        override = None
    if override is None or override.is_sweep_override() or override.is_delete():
        raise ValueError(
            f"{redact(word)!r} is not an option in Hydra's syntax. Write lists as name=[a,b], and quote text "
            "that has commas or brackets: \"name='a,b'\"."
        )
    return override.key_or_group.removeprefix("datamodule."), override.value()


def _parse_fields_flag(text: str) -> list[str] | dict[str, str]:
    """`a,b` as a list of paths, and `x=a,b` as a dict from keys to paths."""
    entries = text.split(",")
    if "=" not in text:
        return entries

    fields = {}
    for entry in entries:
        key, _, path = entry.partition("=")
        fields[key] = path or key
    return fields


def _kind_implied_by(options: dict[str, Any]) -> str | None:
    """The kind of data, if only one kind has all of these options."""
    kinds = [kind for kind in DATA_KINDS if options.keys() <= _option_names(kind)]
    return kinds[0] if len(kinds) == 1 else None


def _option_names(kind: str) -> set[str]:
    """The options of the kind's DataModule. They come from its config, since importing the class would import torch."""
    names: set[str] = set()
    for config_name in ("common", DATA_KINDS[kind].config_name):
        path = CONFIG_FOLDER / "datamodule" / f"{config_name}.yaml"
        names.update(yaml.safe_load(path.read_text("utf-8")))
    return names - _CONFIG_KEYS_THAT_ARE_NO_OPTIONS


def check_option_names(options: dict[str, Any], kinds: Sequence[str]) -> None:
    """Raise a `ValueError` for an option that none of these kinds of data has."""
    known = sorted({name for kind in kinds for name in _option_names(kind)})
    for name in options:
        if name in known:
            continue
        for_kind = f" for {kinds[0]}" if len(kinds) == 1 else ""
        raise ValueError(f"There is no option {name!r}{for_kind}. {advice_for(name, known)}")


def open_dataset(kind: str, source: Any, options: dict[str, Any], split: str = "train") -> Dataset:
    """The dataset that a DataModule with these options would build, without importing torch."""
    dataset_class = getattr(batchloom, DATA_KINDS[kind].dataset_class)
    parameters = inspect.signature(dataset_class).parameters
    dataset_options = {name: value for name, value in options.items() if name in parameters}
    return dataset_class(source, split=split, **dataset_options)
