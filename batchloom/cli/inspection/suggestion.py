"""Suggesting a config for the files of a survey. It is offered only once its dataset opens."""

import os
import shlex
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchloom.cli.inspection.config_text import inline
from batchloom.cli.inspection.data_spec import DATA_KINDS, DataSpec, open_dataset
from batchloom.cli.inspection.file_names import files_by_split, short_source, split_folders
from batchloom.cli.inspection.guessing import marked_episodes, ranked_guesses
from batchloom.cli.inspection.guessing.by_shapes import other_axes, paths_for_all_splits, rows_differ_in_shape
from batchloom.cli.inspection.guessing.fields_guess import FieldsGuess
from batchloom.cli.inspection.images import decoding_transforms
from batchloom.cli.inspection.survey import Survey, differ_in_kind
from batchloom.cli.text import counted
from batchloom.config_values import split_as_text
from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.base import Dataset
from batchloom.datasets.language_model.vocabulary import OFFSETS_SUFFIX
from batchloom.errors import DataError, listed
from batchloom.sizes import GIB, format_bytes
from batchloom.storage.secrets import redact
from batchloom.storage.urls import is_url

DEFAULT_MEMORY_LIMIT = GIB  # that of the Loader

_DEEPFILTERNET_GROUPS = ("speech/", "noise/", "rir/")
_PACK_SIZES = (2**9, 2**11, 2**13, 2**15, 2**17)  # common context lengths; the first that holds all examples is taken
_MAX_NAMES_LISTED = 8
_EPISODES_NOTE = "Its rows are steps of episodes. Windows will stay inside one, and fractions hold out whole ones."
_MAX_CHOICES = 3
_LEAST_SHARE_OF_A_CHOICE = 0.1  # of the size of the input; smaller arrays are taken for metadata
_MAX_CHOICES_TRIED = 6  # each opens a dataset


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


class _Candidate(NamedTuple):
    """Options to try, and the notes to show if they open."""

    options: dict[str, Any]
    notes: list[str]
    guess: FieldsGuess | None = None
    episodes: dict[str, Any] | None = None


def suggest_config(spec: DataSpec, survey: Survey) -> ConfigSuggestion:
    """The config of the likeliest guess that opens. If none does, the error of the likeliest is raised."""
    for fault in survey.faults:
        # A guess can do without an array that does not open, but not without a file or a field that the user named.
        if fault.field is None or spec.names_fields:
            raise DataError(fault.message)

    suggester = _Suggester(spec, survey)
    errors = []
    for number, candidate in enumerate(suggester.candidates):
        try:
            dataset = suggester.open(candidate)
        except DataError as error:
            errors.append(error)
            continue
        return suggester.suggestion(candidate, dataset, suggester.candidates[number + 1 :])

    if errors:
        raise errors[0]
    if survey.faults and not survey.fields:
        raise DataError(survey.faults[0].message)
    first_path = redact(_absolute_paths(spec.source)[0])
    raise DataError(f"{first_path}: no array with rows that torch can hold is in every file. Check the files.")


class _Suggester:
    """Tries candidates on the files of a survey. They are guessed from the training files alone."""

    def __init__(self, spec: DataSpec, survey: Survey) -> None:
        self._spec = spec
        self._survey = survey
        self._files = {} if survey.kind == "clicks" else files_by_split(list(survey.formats))
        self._training = survey.without(survey.formats.keys() - self._files.get("train", survey.formats))
        self.candidates = list(_candidates(spec, self._training, survey.fields))

    def open(self, candidate: _Candidate, split: str = "train") -> Dataset:
        return open_dataset(self._survey.kind, self._source(candidate, split), self._options(candidate), split)

    def suggestion(self, candidate: _Candidate, dataset: Dataset, later: list[_Candidate]) -> ConfigSuggestion:
        notes = list(candidate.notes)
        if candidate.guess is not None and candidate.guess.doubt:
            notes += self._other_choices(candidate.guess, dataset, later)

        arguments = {"train": self._source(candidate, "train")}
        for split in self._other_splits(candidate):
            try:
                self.open(candidate, split)
                arguments[split] = self._source(candidate, split)
            except DataError as error:
                notes += [f"`{split}` is left out. {error}"] if self._files else []
        named = {path for paths in self._files.values() for path in paths}
        if named and (unnamed := [os.path.basename(path) for path in self._survey.formats if path not in named]):
            notes.append(f"These name no split, and are left out: {listed(unnamed, _MAX_NAMES_LISTED)}.")

        if columns := _partition_columns(self._survey):
            notes.append(f"These are in the names of folders, not in the files, and are left out: {listed(columns)}.")

        arguments |= self._options(candidate)
        _raise_memory_limit(dataset, arguments, notes)
        may_decode = isinstance(dataset, ArrayDataset) and "transform" not in arguments
        if may_decode and (transforms := decoding_transforms(dataset)):  # type: ignore[arg-type]
            arguments["transform"] = transforms
            notes.append("It holds encoded images, which the transforms decode and give one size.")
        return ConfigSuggestion(_datamodule_class(self._survey), arguments, dataset, notes)

    def _options(self, candidate: _Candidate) -> dict[str, Any]:
        options = candidate.options | self._spec.options
        if self._survey.joined:  # the source names them
            del options["fields"]
        return options

    def _source(self, candidate: _Candidate, split: str) -> Any:
        paths = self._files.get(split, self._survey.formats)
        keys = ({"episodes": candidate.episodes} if candidate.episodes else {}) | self._spec.source_keys
        source: Any
        if self._survey.joined and candidate.guess is not None:
            fields = self._survey.without(self._survey.formats.keys() - paths).fields
            pairs = zip(candidate.guess.keys, candidate.guess.fields, strict=True)
            files = {key: [array.file.path for array in fields.get(field.path, ())] for key, field in pairs}
            if not all(files.values()):
                raise DataError(f"It has no file for {listed(key for key in files if not files[key])}.")
            return {"join": {key: short_source(paths) for key, paths in files.items()}, **keys}

        if self._files:
            source = short_source(list(paths))
        else:
            source = _absolute_paths(split_folders(self._spec.source) or self._spec.source)
            source = source[0] if len(source) == 1 else source
        return {"path": source, **keys} if keys else source

    def _other_splits(self, candidate: _Candidate) -> list[str]:
        """Those of `val` and `test` that have files of their own, or arrays of their own in the same files."""
        options = self._options(candidate)
        fields = self._survey.fields
        if self._files:
            splits = list(self._files)[1:]
        elif self._survey.kind == "tokens":
            has_array_per_split = "train" in fields and not options.get("field")
            splits = [split for split in ("val", "test") if has_array_per_split and split in fields]
        else:
            splits = ["val", "test"] if "{split}" in str(options.get("fields")).replace("{{split}}", "") else []
        return [split for split in splits if split not in options]

    def _other_choices(self, guess: FieldsGuess, dataset: Dataset, later: list[_Candidate]) -> list[str]:
        """Lines with other things that a sample may be, and the options for each."""
        paths = {field.path for field in guess.fields}
        guesses = [] if "row_axis" in self._spec.options else list(other_axes(guess))
        for other in (candidate.guess for candidate in later if candidate.guess):
            is_part = {field.path for field in other.fields} < paths
            if not is_part and other.fields[0].size >= _LEAST_SHARE_OF_A_CHOICE * guess.fields[0].size:
                guesses.append(other)

        lines = {dataset.sample_shapes(): ""}
        for other in guesses[:_MAX_CHOICES_TRIED]:
            if other.fields[0].row_axis is None and self._differ_in_shape(other):
                other.options = other.options | {"ragged": "pad"}
            candidate = _Candidate(other.as_options(), [], other, other.episodes)
            try:
                with warnings.catch_warnings(action="ignore"):
                    opened = self.open(candidate)
            except (DataError, ValueError):
                continue
            options = {"row_axis": 0} | candidate.options
            if options["fields"] == guess.as_options()["fields"]:
                del options["fields"]
            elif self._survey.joined:
                continue
            settings = ", ".join(f"{name}: {inline(value)}" for name, value in options.items())
            shapes = opened.sample_shapes()
            lines.setdefault(shapes, f"  {counted(len(opened), 'sample')} of {shapes}, with {settings}")
        choices = list(lines.values())[1 : 1 + _MAX_CHOICES]
        return ["Other likely choices:", *choices] if choices else []

    def _differ_in_shape(self, guess: FieldsGuess) -> bool:
        return any(rows_differ_in_shape(self._training.fields.get(field.path, []), None) for field in guess.fields)


def _partition_columns(survey: Survey) -> list[str]:
    """The columns that a writer of Parquet has turned into folders, such as `label=0/` and `label=1/`."""
    paths = [path for path, name in survey.formats.items() if name in ("Parquet", "Arrow")]
    folders = {folder for path in paths for folder in path.split("/")[:-1] if "=" in folder}
    counts = Counter(folder.partition("=")[0] for folder in folders)
    return sorted(name for name, count in counts.items() if count > 1 and name not in survey.fields)


def _absolute_paths(source: str | list[str]) -> list[str]:
    paths = [source] if isinstance(source, str) else source
    folder = split_as_text(os.getcwd())
    return [
        path if is_url(path) else os.path.normpath(os.path.join(folder, os.path.expanduser(path))) for path in paths
    ]


def _candidates(spec: DataSpec, survey: Survey, all_names: Collection[str]) -> Iterator[_Candidate]:
    """The options to try besides the user's own, the likeliest first."""
    if survey.kind == "arrays" and not spec.names_fields:
        _refuse_chats(survey)
        yield from _array_candidates(spec, survey, all_names)
        return
    if survey.kind == "arrays" and "episodes" not in spec.source_keys and (episodes := marked_episodes(spec, survey)):
        yield _Candidate({}, [_EPISODES_NOTE], episodes=episodes)

    note = ""
    if "train_mask" in survey.fields and "train" + OFFSETS_SUFFIX in survey.fields:
        note = "It holds whole examples with a mask, as `batchloom tokenize` writes pairs and chats."
    elif survey.holds_tables:
        note = "Each row of token ids is an example. To join the rows into one stream, remove `examples`."
    if survey.kind == "tokens" and note and "examples" not in spec.options:
        for size in _PACK_SIZES:
            yield _Candidate({"examples": "pack", "seq_len": size - 1}, [note])
    yield _Candidate({}, [])


def _refuse_chats(survey: Survey) -> None:
    for name, arrays in survey.fields.items():
        key, _, member = name.partition(".")
        if member in ("role", "from"):
            raise DataError(
                f"{arrays[0].file.path}: it holds chats as text. Turn them into tokens with `batchloom tokenize FILE "
                f"--tokenizer MODEL --messages-key {shlex.quote(key)}`."
            )


def _array_candidates(spec: DataSpec, survey: Survey, all_names: Collection[str]) -> Iterator[_Candidate]:
    mixed = [name for name, arrays in survey.fields.items() if differ_in_kind(arrays)]
    for guess in ranked_guesses(spec, survey):
        paths = paths_for_all_splits([field.path for field in guess.fields], all_names)  # also those of other files
        guess.fields = [field._replace(path=paths[field.path]) for field in guess.fields]
        notes = [f"{guess.reason} This is unsure: {guess.doubt}." if guess.doubt else guess.reason]
        if guess.id_paths:
            ids = listed(guess.id_paths, _MAX_NAMES_LISTED)
            notes.append(f"These only tell samples apart, and are left out: {ids}.")
        if "text" in guess.keys:
            notes.append("To train a language model on its text, first run `batchloom tokenize`.")
        if mixed:
            notes.append(f"These are partly text and partly numbers, and are left out: {listed(mixed)}.")
        if all(name.startswith(_DEEPFILTERNET_GROUPS) for name in survey.fields):
            notes.append(
                "If these are DeepFilterNet's recordings, use SpeechDataModule with their dataset.cfg instead."
            )
        if guess.episodes and "episodes" not in spec.source_keys:
            yield _Candidate(guess.as_options(), [*notes, _EPISODES_NOTE], guess, guess.episodes)
        yield _Candidate(guess.as_options(), notes, guess)


def _raise_memory_limit(dataset: Dataset, arguments: dict[str, Any], notes: list[str]) -> None:
    """Add a `memory_limit` to `arguments`, with a note, if the default cannot hold what is decoded at once."""
    large = [field for field in dataset._fields() if field.encoded and field.least_bytes > DEFAULT_MEMORY_LIMIT]
    piece_sizes = [field.least_bytes for field in large if not field.streams.fit(DEFAULT_MEMORY_LIMIT)]
    largest_piece = max(piece_sizes, default=0)
    if largest_piece and "memory_limit" not in arguments:
        headroom = largest_piece // 3
        arguments["memory_limit"] = format_bytes(largest_piece + headroom)
        notes.append(f"memory_limit is raised, since one piece decodes to {format_bytes(largest_piece)}.")


def _datamodule_class(survey: Survey) -> str:
    formats = set(survey.formats.values())
    if survey.kind == "arrays" and "HDF5" not in formats:
        return "NPZDataModule" if formats <= {"NPZ", "NPY"} else "ArrayDataModule"
    return DATA_KINDS[survey.kind].datamodule_class
