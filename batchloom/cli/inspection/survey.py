"""What the files of a source hold. Unlike a dataset, a survey notes each fault and goes on."""

import dataclasses
from collections.abc import Collection, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.cli.inspection.array_names import series_patterns, split_in
from batchloom.cli.inspection.data_spec import DataSpec, check_option_names
from batchloom.cli.inspection.file_names import fields_of_files, files_of_splits, split_folders
from batchloom.cli.text import counted
from batchloom.datasets.arrays.field_finder import FieldFinder
from batchloom.datasets.arrays.field_specs import parse_fields
from batchloom.datasets.clicks.shards import ARRAYS as CLICK_ARRAYS
from batchloom.datasets.clicks.shards import SHARD_ENDING
from batchloom.datasets.language_model.finding import find_token_files
from batchloom.datasets.language_model.vocabulary import read_vocabulary
from batchloom.datasets.sources import Source, parse_source
from batchloom.errors import DataError
from batchloom.formats.ahead import prefetch_metadata
from batchloom.formats.array import Array
from batchloom.formats.chunks import ChunkCount
from batchloom.formats.container import Container
from batchloom.formats.conventions.matlab import holds_references
from batchloom.formats.detection import is_array_file
from batchloom.formats.dtypes import check_deliverable, is_text, numeric
from batchloom.formats.hdf5.library import H5PY_FAULTS
from batchloom.formats.tokens import RAW_SUFFIXES, TEXT_SUFFIXES, TextArray, is_container, open_tokens
from batchloom.progress_bars import with_progress
from batchloom.reading.engine import open_container
from batchloom.sampling.frozen import naturally_sorted
from batchloom.storage.files import Unreadable
from batchloom.storage.locations import suffix_of
from batchloom.storage.store import Store

_TABLE_FORMATS = {"Parquet", "Arrow"}
_TOKEN_ARRAY_NAMES = {"train", "tokens", "input_ids"}

# The arrays of each field, in all files, by the field's path. A path with `*` stands for a series of arrays.
ArraysByField = dict[str, list[Array]]


@dataclass
class FileFault:
    """Something wrong with a file, or with one field of it. `check --json` prints these attributes."""

    file: str
    field: str | None
    message: str  # complete, with the file and the field
    rows: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # first and last, both included


@dataclass
class Survey:
    """The files of a source, their arrays, and the faults that were met in opening them."""

    kind: str  # a key of DATA_KINDS
    formats: dict[str, str]  # by the path of each file that opened
    fields: ArraysByField
    faults: list[FileFault]
    joined: bool = False  # whether each field has files of its own, after which it is named

    @property
    def holds_tables(self) -> bool:
        return not _TABLE_FORMATS.isdisjoint(self.formats.values())

    def without(self, paths: Collection[str]) -> "Survey":
        """The survey of the other files."""
        formats = {path: name for path, name in self.formats.items() if path not in paths}
        fields = {name: [a for a in arrays if a.file.path not in paths] for name, arrays in self.fields.items()}
        return dataclasses.replace(self, formats=formats, fields={name: kept for name, kept in fields.items() if kept})


@dataclass
class _SurveyedFile:
    """A file that opened."""

    path: str
    format: str
    arrays: list[tuple[str, Array]]  # each with the name of its field, which several may share

    def has_array(self, name: str) -> bool:
        return any(array_name == name for array_name, _ in self.arrays)


def survey_source(spec: DataSpec) -> Survey:
    """Read the metadata of every file of the source."""
    faults: list[FileFault] = []
    with spec.using_storage():
        files, are_tokens = _open_files(spec, faults)

    kind = spec.kind or _detect_kind(files, are_tokens)
    check_option_names(spec.options, [kind])
    if kind == "clicks" and any(map(_is_click_shard, files)):
        # The folder of the shards may hold vocabularies too, which the dataset passes over.
        files = [file for file in files if _is_click_shard(file) or file.path.endswith(SHARD_ENDING)]

    formats = {file.path: file.format for file in files}
    keys = {}
    if kind == "arrays" and not spec.names_fields and all(len(file.arrays) == 1 for file in files):
        keys = fields_of_files({file.path: file.arrays[0][1] for file in files})
    for file in files if keys else ():
        file.arrays = [(keys[file.path], file.arrays[0][1])]
    fields = _group_into_fields(files, find_series=not spec.names_fields)
    return Survey(kind, formats, fields, faults, joined=bool(keys))


def why_no_tensor(array: Array) -> str | None:
    """Why the array's values cannot go into a batch, or None if they can."""
    if holds_references(array):
        return None
    try:
        check_deliverable(numeric(array.dtype))
    except Unreadable as error:
        return str(error)
    return None


def differ_in_kind(arrays: list[Array]) -> bool:
    """Whether some are text and others numbers, as where a missing value is stored as "None"."""
    return len({is_text(array.dtype) for array in arrays if array.nbytes}) > 1


def count_chunks(arrays: list[Array], most: int | None = None) -> ChunkCount | None:
    """The sum over arrays whose chunks may be absent without a trace, with a look at about `most` chunks or shards."""
    with Store() as store:
        counts = [array.count_chunks(store, most and max(1, most // len(arrays))) for array in arrays]
    found = [count for count in counts if count is not None]
    return ChunkCount(*map(sum, zip(*found, strict=True))) if found else None


def describe_absent(name: str, count: ChunkCount) -> str:
    among = f"{count.total:,}" if count.looked_at == count.total else f"the {count.looked_at:,} that were looked at"
    return f"Field {name!r} has {counted(count.absent, 'absent chunk')} among {among}, read as the fill value."


def axis_in(shape: Sized, axis: Any) -> int | None:
    """`axis` counted from the front, or None if it is no axis of this shape."""
    if isinstance(axis, int) and -len(shape) <= axis < len(shape):
        return axis % len(shape)
    return None


def row_shape(array: Array, row_axis: int | None) -> tuple[int, ...]:
    row_axis = axis_in(array.shape, row_axis)
    return tuple(length for axis, length in enumerate(array.shape) if axis != row_axis)


def _open_files(spec: DataSpec, faults: list[FileFault]) -> tuple[list[_SurveyedFile], bool]:
    """The files that open, and whether they hold tokens. What does not open is added to `faults`."""
    paths, are_tokens = _find_paths(spec)
    files = []
    for _, path in zip(prefetch_metadata(paths), with_progress(paths), strict=True):
        try:
            if are_tokens and not is_container(path):
                files.append(_open_token_file(path, spec))
                continue

            with open_container(path) as container:
                arrays = _open_arrays(container, spec, faults)
                files.append(_SurveyedFile(path, container.format, arrays))
                # The first file that opens decides for all of them.
                if len(files) == 1 and spec.kind is None and _holds_tokens(container, arrays):
                    are_tokens = True
        except DataError as error:
            faults.append(FileFault(path, None, str(error)))
    return files, are_tokens


def _find_paths(spec: DataSpec) -> tuple[list[str], bool]:
    """The paths of the source's files, and whether `--kind` or their names say that they hold tokens."""
    try:
        return _find_paths_of_one_source(spec)
    except DataError:
        if not (files := files_of_splits(spec.source)):
            raise
    spec.source = files
    return _find_paths_of_one_source(spec)


def _find_paths_of_one_source(spec: DataSpec) -> tuple[list[str], bool]:
    if spec.kind == "tokens":
        return _token_paths(spec), True

    try:
        paths = _paths_in(parse_source(split_folders(spec.source) or spec.source, "train"))
    except DataError as error:
        # A source without array files may still have token files. If it has none, the first error is the one to show.
        try:
            paths = _token_paths(spec)
        except DataError:
            raise error from None
        if spec.kind is not None or not all(map(_is_named_as_tokens, paths)):
            raise

    if spec.kind is None and all(_is_named_as_tokens(path) or suffix_of(path) == ".idx" for path in paths):
        return _token_paths(spec), True
    return paths, False


def _token_paths(spec: DataSpec) -> list[str]:
    return _paths_in(find_token_files(split_folders(spec.source) or spec.source, "train"))


def _paths_in(source: Source) -> list[str]:
    paths = (path for leaf in source.leaves() for path in leaf.files)
    return list(dict.fromkeys(paths))


def _is_named_as_tokens(path: str) -> bool:
    return suffix_of(path) in RAW_SUFFIXES | TEXT_SUFFIXES and not is_array_file(path)


def _open_token_file(path: str, spec: DataSpec) -> _SurveyedFile:
    """Open a file of raw tokens or of text."""
    dtype_name = spec.options.get("dtype")
    try:
        dtype = None if dtype_name is None else np.dtype(dtype_name)
    except TypeError:
        raise ValueError(f"dtype={dtype_name!r} is not valid. Tokens are integers, such as 'uint16'.") from None

    tokens = open_tokens(path, dtype)
    file_format = "text" if isinstance(tokens, TextArray) else "binary"
    return _SurveyedFile(path, file_format, [("tokens", tokens)])


def _open_arrays(container: Container, spec: DataSpec, faults: list[FileFault]) -> list[tuple[str, Array]]:
    """The arrays that `fields` names, or else all of them. What does not open is added to `faults`."""
    named_fields = parse_fields(spec.options.get("fields"), "train")
    names = (
        dict.fromkeys(named_fields.values()) if named_fields else naturally_sorted(container.walk(with_dangling=True))
    )

    arrays = []
    for name in names:
        try:
            if named_fields:
                matches = FieldFinder(None, "train").find(container, {name: name})[name]
                arrays += [(name, match.value) for match in matches if isinstance(match.value, Array)]
            else:
                arrays.append((name, container.array(name)))
        except DataError as error:
            faults.append(FileFault(container.file.path, name, str(error)))
    return arrays


def _holds_tokens(container: Container, arrays: list[tuple[str, Array]]) -> bool:
    """Judge by the arrays' names or by a vocabulary, since a run of integers alone may as well be labels."""
    if container.format in _TABLE_FORMATS:
        return any(name == "input_ids" for name, _ in arrays)

    only_integers_and_masks = all(array.dtype.kind in "iu" or name.endswith("_mask") for name, array in arrays)
    if not arrays or not only_integers_and_masks:
        return False

    if any(name in _TOKEN_ARRAY_NAMES and len(array.shape) == 1 for name, array in arrays):
        return all(name.removesuffix("_mask") in _TOKEN_ARRAY_NAMES or split_in(name) for name, _ in arrays)

    try:
        return read_vocabulary(container.file.path, container.attributes("")) is not None
    except (DataError, *H5PY_FAULTS):
        return False


def _detect_kind(files: list[_SurveyedFile], are_tokens: bool) -> str:
    if are_tokens:
        return "tokens"
    if any(_is_click_shard(file) and file.has_array(CLICK_ARRAYS["history_item"]) for file in files):
        return "clicks"
    return "arrays"


def _is_click_shard(file: _SurveyedFile) -> bool:
    return file.has_array(CLICK_ARRAYS["source"])


def _group_into_fields(files: list[_SurveyedFile], find_series: bool) -> ArraysByField:
    """Group the arrays of all files by name. With `find_series`, each numbered series is one field."""
    named_arrays = [named_array for file in files for named_array in file.arrays]
    patterns = series_patterns({name for name, _ in named_arrays}) if find_series else {}

    fields: ArraysByField = {}
    for name, array in named_arrays:
        fields.setdefault(patterns.get(name, name), []).append(array)
    return fields
