"""A config for a survey's files. It is tried before it is offered."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from batchloom.cli.guessing.guesses import guesses_for
from batchloom.cli.request import KINDS, Request, open_dataset
from batchloom.cli.survey import Survey
from batchloom.datasets.base import Dataset
from batchloom.datasets.language_model.vocabulary import OFFSETS_SUFFIX
from batchloom.errors import DataError, listed
from batchloom.io.secrets import concealed
from batchloom.io.urls import is_url
from batchloom.sizes import GIB, format_bytes

_SPEECH_GROUPS = ("speech/", "noise/", "rir/")

_PACK_SIZES = (2**9, 2**11, 2**13, 2**15, 2**17)  # common context lengths; the first that holds all examples is taken


@dataclass
class Suggestion:
    datamodule: str
    arguments: dict[str, Any]
    dataset: Dataset  # of `train`
    notes: list[str] = field(default_factory=list)

    @property
    def config(self) -> dict[str, Any]:
        return {"_target_": f"batchloom.{self.datamodule}", "_convert_": "all", **concealed(self.arguments)}


def suggest(request: Request, survey: Survey) -> Suggestion:
    """The first guess that opens. If none does, the error of the best one is raised."""
    unopened = [fault for fault in survey.faults if fault.field is None or request.options.get("fields")]
    if unopened:
        raise DataError(unopened[0].message)
    paths = [request.source] if isinstance(request.source, str) else request.source
    paths = [path if is_url(path) else os.path.abspath(os.path.expanduser(path)) for path in paths]
    source, errors = paths[0] if len(paths) == 1 else paths, []
    for guess, notes in _guesses(survey, request.options):
        options = guess | request.options
        try:
            dataset = _opened(survey.kind, source, options, notes)
        except DataError as error:
            errors.append(error)
            continue
        arguments = {"train": source, **_other_splits(survey, source, options), **options}
        piece = max((field.least_bytes for field in dataset._fields() if field.encoded), default=0)
        if piece > GIB and "memory_limit" not in options:
            arguments["memory_limit"] = format_bytes(4 * piece // 3)
            notes.append(f"memory_limit is raised, since one piece decodes to {format_bytes(piece)}.")
        zipped = survey.kind == "arrays" and "HDF5" not in survey.formats.values()
        return Suggestion("NPZDataModule" if zipped else KINDS[survey.kind].datamodule, arguments, dataset, notes)
    if errors or (survey.faults and not survey.fields):
        raise errors[0] if errors else DataError(survey.faults[0].message)
    raise DataError(f"{concealed(paths[0])}: no array with rows that torch can hold is in every file. Check the files.")


def _guesses(survey: Survey, options: dict[str, Any]) -> Iterable[tuple[dict[str, Any], list[str]]]:
    if survey.kind == "arrays" and not options.get("fields"):
        return _array_guesses(survey, options)
    holds_examples = {"train_mask", "train" + OFFSETS_SUFFIX} <= survey.fields.keys()
    if survey.kind != "tokens" or not holds_examples or "examples" in options:
        return [({}, [])]
    notes = ["It holds whole examples with a mask, as `batchloom tokenize` writes pairs and chats."]
    packed = [({"examples": "pack", "mask": True, "seq_len": size - 1}, notes) for size in _PACK_SIZES]
    return [*packed, ({}, [])]


def _array_guesses(survey: Survey, options: dict[str, Any]) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """The options of each guess, and its reason and other notes."""
    for guess in guesses_for(survey, options):
        notes = [f"{guess.reason} This is unsure: {guess.doubt}." if guess.doubt else guess.reason]
        if guess.ids:
            notes.append(f"These only tell samples apart, and are left out: {listed(guess.ids, 8)}.")
        if all(name.startswith(_SPEECH_GROUPS) for name in survey.fields):
            notes.append(
                "If these are DeepFilterNet's recordings, use SpeechDataModule with their dataset.cfg instead."
            )
        yield guess.as_options(), notes


def _opened(kind: str, source: Any, options: dict[str, Any], notes: list[str]) -> Dataset:
    """It adds `decode` to the options, if the fields have attributes that call for it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Set decode=True")
        dataset = open_dataset(kind, source, options)
    arrays = [array for field in dataset._fields() for array in field.arrays] if kind == "arrays" else []
    attributes = dict.fromkeys(name for array in arrays for name in array.meaning.unapplied)
    if not attributes:
        return dataset
    options["decode"] = True
    notes.append(f"decode is set, since the values are stored with {', '.join(attributes)}.")
    return open_dataset(kind, source, options)


def _other_splits(survey: Survey, source: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The splits that live in the same files as `train`."""
    if survey.kind == "tokens":
        by_split = "train" in survey.fields and not options.get("field")
    else:
        by_split = "{split}" in str(options.get("fields"))
    splits = {}
    for split in ("val", "test") if by_split else ():
        try:
            if survey.kind != "tokens" or split in survey.fields:
                open_dataset(survey.kind, source, options, split)
                splits[split] = source
        except DataError:
            continue
    return splits


def as_yaml(config: dict[str, Any]) -> str:
    """In ASCII, with every text quoted and safe from interpolation."""
    lines = []
    for key, value in config.items():
        if isinstance(value, dict) and value:
            lines += [f"{key}:", *(f"  {_quoted(str(name))}: {_inline(item)}" for name, item in value.items())]
        else:
            lines.append(f"{key}: {value if key.startswith('_') else _inline(value)}")
    return "\n".join(lines)


def _inline(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(str(key))}: {_inline(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return yaml.safe_dump(value).split("\n")[0]
    # Escaping as `\${` is not enough: `instantiate` resolves a value more than once. So it joins harmless pieces.
    pieces = list(value) if value == "???" else re.split(r"(?<=\$)(?=\{)", value)
    return _quoted(value) if len(pieces) == 1 else f'{{_target_: builtins.str.join, _args_: ["", {_inline(pieces)}]}}'


def _quoted(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', width=2**31).rstrip("\n")
