"""Suggesting a config for the files of a survey, and writing it as YAML. It is offered only once its dataset opens."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from batchloom.cli.inspection.data_spec import DATA_KINDS, DataSpec, open_dataset
from batchloom.cli.inspection.guessing import ranked_guesses
from batchloom.cli.inspection.survey import Survey
from batchloom.config_values import split_as_text
from batchloom.datasets.base import Dataset
from batchloom.datasets.language_model.vocabulary import OFFSETS_SUFFIX
from batchloom.errors import DataError, listed
from batchloom.sizes import GIB, format_bytes
from batchloom.storage.secrets import redact
from batchloom.storage.urls import is_url

DEFAULT_MEMORY_LIMIT = GIB  # that of the Loader

_DEEPFILTERNET_GROUPS = ("speech/", "noise/", "rir/")
_PACK_SIZES = (2**9, 2**11, 2**13, 2**15, 2**17)  # common context lengths; the first that holds all examples is taken
_MAX_IDS_LISTED = 8
_UNLIMITED_WIDTH = 2**31  # of a line of YAML


@dataclass
class ConfigSuggestion:
    """A DataModule and its arguments, which are known to open."""

    datamodule_class: str  # its name in `batchloom`
    arguments: dict[str, Any]
    dataset: Dataset  # of `train`
    notes: list[str]  # sentences that explain the arguments

    @property
    def config(self) -> dict[str, Any]:
        """The config for Hydra's `instantiate`, with secrets concealed."""
        return {"_target_": f"batchloom.{self.datamodule_class}", "_convert_": "all", **redact(self.arguments)}


class _CandidateOptions(NamedTuple):
    """Options to try, and the notes to show if they open."""

    options: dict[str, Any]
    notes: list[str]


def suggest_config(spec: DataSpec, survey: Survey) -> ConfigSuggestion:
    """The config of the likeliest guess that opens. If none does, the error of the likeliest is raised."""
    for fault in survey.faults:
        # A guess can do without an array that does not open, but not without a file or a field that the user named.
        if fault.field is None or spec.names_fields:
            raise DataError(fault.message)

    paths = _absolute_paths(spec.source)
    source = paths[0] if len(paths) == 1 else paths
    errors = []
    for candidate in _candidates(spec, survey):
        options = candidate.options | spec.options
        notes = list(candidate.notes)
        try:
            dataset = open_dataset(survey.kind, source, options)
        except DataError as error:
            errors.append(error)
            continue

        other_splits = dict.fromkeys(_other_splits(survey, source, options), source)
        arguments = {"train": source, **other_splits, **options}
        _raise_memory_limit(dataset, arguments, notes)
        return ConfigSuggestion(_datamodule_class(survey), arguments, dataset, notes)

    if errors:
        raise errors[0]
    if survey.faults and not survey.fields:
        raise DataError(survey.faults[0].message)
    raise DataError(f"{redact(paths[0])}: no array with rows that torch can hold is in every file. Check the files.")


def _absolute_paths(source: str | list[str]) -> list[str]:
    paths = [source] if isinstance(source, str) else source
    folder = split_as_text(os.getcwd())
    return [
        path if is_url(path) else os.path.normpath(os.path.join(folder, os.path.expanduser(path))) for path in paths
    ]


def _candidates(spec: DataSpec, survey: Survey) -> Iterator[_CandidateOptions]:
    """The options to try besides the user's own, the likeliest first."""
    if survey.kind == "arrays" and not spec.names_fields:
        yield from _array_candidates(spec, survey)
        return

    holds_examples = "train_mask" in survey.fields and "train" + OFFSETS_SUFFIX in survey.fields
    if survey.kind == "tokens" and holds_examples and "examples" not in spec.options:
        note = "It holds whole examples with a mask, as `batchloom tokenize` writes pairs and chats."
        for size in _PACK_SIZES:
            yield _CandidateOptions({"examples": "pack", "seq_len": size - 1}, [note])
    yield _CandidateOptions({}, [])


def _array_candidates(spec: DataSpec, survey: Survey) -> Iterator[_CandidateOptions]:
    for guess in ranked_guesses(spec, survey):
        notes = [f"{guess.reason} This is unsure: {guess.doubt}." if guess.doubt else guess.reason]
        if guess.id_paths:
            notes.append(f"These only tell samples apart, and are left out: {listed(guess.id_paths, _MAX_IDS_LISTED)}.")
        if all(name.startswith(_DEEPFILTERNET_GROUPS) for name in survey.fields):
            notes.append(
                "If these are DeepFilterNet's recordings, use SpeechDataModule with their dataset.cfg instead."
            )
        yield _CandidateOptions(guess.as_options(), notes)


def _raise_memory_limit(dataset: Dataset, arguments: dict[str, Any], notes: list[str]) -> None:
    """Add a `memory_limit` to `arguments`, with a note, if the default cannot hold what is decoded at once."""
    large = [field for field in dataset._fields() if field.encoded and field.least_bytes > DEFAULT_MEMORY_LIMIT]
    piece_sizes = [field.least_bytes for field in large if not field.streams.fit(DEFAULT_MEMORY_LIMIT)]
    largest_piece = max(piece_sizes, default=0)
    if largest_piece and "memory_limit" not in arguments:
        headroom = largest_piece // 3
        arguments["memory_limit"] = format_bytes(largest_piece + headroom)
        notes.append(f"memory_limit is raised, since one piece decodes to {format_bytes(largest_piece)}.")


def _other_splits(survey: Survey, source: Any, options: dict[str, Any]) -> list[str]:
    """Those of `val` and `test` that open from the same files as `train`."""
    if survey.kind == "tokens":
        has_array_per_split = "train" in survey.fields and not options.get("field")
        candidates = [split for split in ("val", "test") if has_array_per_split and split in survey.fields]
    elif "{split}" in str(options.get("fields")).replace("{{split}}", ""):
        candidates = ["val", "test"]
    else:
        return []

    splits: list[str] = []
    for split in candidates:
        try:
            open_dataset(survey.kind, source, options, split)
        except DataError:
            continue
        splits.append(split)
    return splits


def _datamodule_class(survey: Survey) -> str:
    if survey.kind == "arrays" and "HDF5" not in survey.formats.values():
        return "NPZDataModule"
    return DATA_KINDS[survey.kind].datamodule_class


def as_yaml(config: dict[str, Any]) -> str:
    """The config in ASCII, safe to paste whatever names the files hold: each string is quoted, and not resolved."""
    lines = []
    for key, value in config.items():
        if isinstance(value, dict) and value:
            lines.append(f"{key}:")
            lines += [f"  {entry}" for entry in _entries(value)]
        elif key.startswith("_"):  # `_target_` and `_convert_`, whose values are our own
            lines.append(f"{key}: {value}")
        else:
            lines.append(f"{key}: {_inline(value)}")
    return "\n".join(lines)


def _entries(mapping: dict[Any, Any]) -> list[str]:
    return [f"{_quoted(str(key))}: {_inline(value)}" for key, value in mapping.items()]


def _inline(value: Any) -> str:
    """The value on one line."""
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(_entries(value)) + "}"
    if isinstance(value, str):
        return _literal_string(value)
    return yaml.safe_dump(value).split("\n")[0]


def _literal_string(text: str) -> str:
    """YAML that `instantiate` turns into exactly this text, even if it holds `${` or is Hydra's missing value.

    Escaping is not enough, since `instantiate` resolves a value more than once. So such a text is written as a call
    that joins harmless pieces.
    """
    pieces = list(text) if text == "???" else re.split(r"(?<=\$)(?=\{)", text)
    if len(pieces) == 1:
        return _quoted(text)
    return f'{{_target_: builtins.str.join, _args_: ["", {_inline(pieces)}]}}'


def _quoted(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', width=_UNLIMITED_WIDTH).rstrip("\n")
