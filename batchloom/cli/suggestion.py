"""A config for a survey's files. It is tried before it is offered."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from batchloom.cli.request import KINDS, Request, open_dataset
from batchloom.cli.survey import Survey, split_in, why_no_tensor, with_split
from batchloom.datasets.base import Dataset
from batchloom.errors import DataError, listed
from batchloom.formats.array import Array
from batchloom.sizes import GIB, format_bytes

_MOST_TRIES = 20
_SPEECH_GROUPS = ("speech/", "noise/", "rir/")


@dataclass
class Suggestion:
    datamodule: str
    arguments: dict[str, Any]
    dataset: Dataset  # of `train`
    notes: list[str] = field(default_factory=list)

    @property
    def config(self) -> dict[str, Any]:
        return {"_target_": f"batchloom.{self.datamodule}", "_convert_": "all", **self.arguments}


def suggest(request: Request, survey: Survey) -> Suggestion:
    """The first guess that opens. If none does, the error of the best one is raised."""
    unopened = [fault for fault in survey.faults if fault.field is None or request.options.get("fields")]
    if unopened:
        raise DataError(unopened[0].message)
    paths = [request.source] if isinstance(request.source, str) else request.source
    paths = [os.path.abspath(os.path.expanduser(path)) for path in paths]
    source, errors = paths[0] if len(paths) == 1 else paths, []
    guessing = survey.kind == "arrays" and not request.options.get("fields")
    for guess, notes in _array_guesses(survey, request.options.get("row_axis", 0)) if guessing else [({}, [])]:
        try:
            dataset = open_dataset(survey.kind, source, guess | request.options)
        except DataError as error:
            errors.append(error)
            continue
        options = guess | request.options
        arguments = {"train": source, **_other_splits(survey, source, options), **options}
        piece = max((field.least_bytes for field in dataset._fields() if field.encoded), default=0)
        if piece > GIB and "memory_limit" not in options:
            arguments["memory_limit"] = format_bytes(4 * piece // 3)
            notes.append(f"memory_limit is raised, since one piece decodes to {format_bytes(piece)}.")
        zipped = survey.kind == "arrays" and "HDF5" not in survey.formats.values()
        return Suggestion("NPZDataModule" if zipped else KINDS[survey.kind].datamodule, arguments, dataset, notes)
    if errors or (survey.faults and not survey.fields):
        raise errors[0] if errors else DataError(survey.faults[0].message)
    raise DataError(f"{paths[0]}: no array with rows that torch can hold is in every file. Check the files.")


def _array_guesses(survey: Survey, row_axis: Any) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Sets of fields whose rows line up, the largest first, and then each field alone."""
    alike: dict[Any, list[str]] = {}
    for name, arrays in survey.fields.items():
        everywhere = len({array.file.path for array in arrays}) >= len(survey.formats)
        counts = tuple(_rows(array, row_axis) for array in arrays)
        if everywhere and None not in counts and any(counts) and not why_no_tensor(arrays[0]):
            alike.setdefault((split_in(name), name.count("*"), counts), []).append(name)

    def merit(names: list[str]) -> tuple[bool, int]:
        size = sum(array.nbytes for name in names for array in survey.fields[name])
        return split_in(names[0]) in (None, "train"), size

    sets = sorted(alike.values(), key=merit, reverse=True)
    sets += sorted(([name] for names in sets if len(names) > 1 for name in names), key=merit, reverse=True)
    for names in sets[:_MOST_TRIES]:
        by_split = split_in(names[0]) == "train" and any(
            all(with_split(name, split) in survey.fields for name in names) for split in ("val", "test")
        )
        paths = [with_split(name, "{split}") if by_split else name for name in names]
        guess: dict[str, Any] = {"fields": _keyed(paths)}
        notes = []
        if any(_differ_in_shape(survey.fields[name], row_axis) for name in names):
            guess["ragged"] = "pad"
            notes.append(
                "Samples differ in shape, so batches are padded. If each array is one sample, set row_axis=null."
            )
        used = {*names, *(with_split(name, split) for name in names for split in ("val", "test") if by_split)}
        if others := [name for name in survey.fields if name not in used]:
            notes.append(
                f"These fields were chosen for their equal lengths. Others ({listed(others, 8)}) are left out."
            )
        if all(name.startswith(_SPEECH_GROUPS) for name in survey.fields):
            notes.append(
                "If these are DeepFilterNet's recordings, use SpeechDataModule with their dataset.cfg instead."
            )
        yield guess, notes


def _rows(array: Array, axis: Any) -> int | None:
    if not isinstance(axis, int):
        return 1
    return array.shape[axis] if -len(array.shape) <= axis < len(array.shape) else None


def _differ_in_shape(arrays: list[Array], axis: Any) -> bool:
    shapes = [list(array.shape) for array in arrays if _rows(array, axis)]
    for shape in shapes if isinstance(axis, int) else ():
        del shape[axis]
    return any(shape != shapes[0] for shape in shapes)


def _keyed(paths: list[str]) -> list[str] | dict[str, str]:
    """Short batch keys. They never start with `_`, so that no file can slip a `_target_` into the config."""
    if not any(mark in path for path in paths for mark in "/*{"):
        return paths
    for depth in (1, 2, 64):
        tails = ["/".join(path.replace("{split}", "").split("/")[-depth:]) for path in paths]
        keys = [re.sub(r"[^A-Za-z0-9]+", "_", tail).strip("_") or "x" for tail in tails]
        if len(set(keys)) == len(keys):
            return dict(zip(keys, paths, strict=True))
    return paths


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
