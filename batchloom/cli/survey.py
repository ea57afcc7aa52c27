"""What the files of a source hold. Unlike a dataset, a survey notes each fault and goes on."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batchloom.cli.request import Request, check_option_names, storage_of
from batchloom.datasets.arrays.field_finder import FieldFinder, parse_fields
from batchloom.datasets.clicks.shards import ARRAYS as CLICK_ARRAYS
from batchloom.datasets.clicks.shards import SHARD_ENDING
from batchloom.datasets.conventions.matlab import holds_references
from batchloom.datasets.language_model.finding import find_token_files
from batchloom.datasets.language_model.vocabulary import read_vocabulary
from batchloom.datasets.metadata_progress import with_progress
from batchloom.datasets.sources import Source, parse_source
from batchloom.errors import DataError
from batchloom.formats.ahead import opening_ahead
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.detection import open_container
from batchloom.formats.dtypes import check_deliverable, numeric
from batchloom.formats.hdf5.library import H5PY_FAULTS
from batchloom.formats.paths import is_array_file
from batchloom.formats.tokens import RAW_SUFFIXES, TEXT_SUFFIXES, TextArray, is_container, open_tokens, suffix_of
from batchloom.io.files import Unreadable
from batchloom.sampling.frozen import naturally_sorted

# So many names that differ only in their numbers are one field. A few arrays, as in x1 and x2, are more likely columns.
_SERIES_OF_GROUPS, _SERIES_OF_ARRAYS = 3, 10
_TOKEN_NAMES = {"train", "tokens", "input_ids"}
_SPLIT_WORD = re.compile(r"(?<![A-Za-z])(train|val|test)(?![A-Za-z])")


@dataclass
class Fault:
    file: str
    field: str | None
    message: str  # whole, with the file and the field
    rows: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # first and last, both included


@dataclass
class Survey:
    kind: str = "arrays"
    formats: dict[str, str] = dataclasses.field(default_factory=dict)  # by the path of each file that opened
    fields: dict[str, list[Array]] = dataclasses.field(default_factory=dict)  # by path, with `*` for a series
    faults: list[Fault] = dataclasses.field(default_factory=list)


def survey_of(request: Request) -> Survey:
    with storage_of(request):
        return _survey(request)


def _survey(request: Request) -> Survey:
    survey, found = Survey(), dict[str, list[tuple[str, Array]]]()
    files, are_tokens = _find_files(request)
    for _, file in zip(opening_ahead(files), with_progress(files), strict=True):
        try:
            if are_tokens and not is_container(file):
                tokens = open_tokens(file, _token_dtype(request))
                survey.formats[file], found[file] = (
                    "text" if isinstance(tokens, TextArray) else "binary",
                    [("tokens", tokens)],
                )
                continue
            with open_container(file) as container:
                found[file] = list(_arrays_in(container, request, survey.faults))
                survey.formats[file] = container.format
                are_tokens |= len(found) == 1 and request.kind is None and _holds_tokens(container, found[file])
        except DataError as error:
            survey.faults.append(Fault(file, None, str(error)))
    shards = [file for file, pairs in found.items() if CLICK_ARRAYS["source"] in dict(pairs)]
    are_clicks = any(CLICK_ARRAYS["history_item"] in dict(found[file]) for file in shards)
    survey.kind = request.kind or ("tokens" if are_tokens else "clicks" if are_clicks else "arrays")
    if survey.kind == "clicks" and shards:  # their folder may hold vocabularies too, which the dataset passes over
        for file in [file for file in found if file not in shards and not file.endswith(SHARD_ENDING)]:
            del found[file], survey.formats[file]
    series = {} if request.options.get("fields") else _series({name for pairs in found.values() for name, _ in pairs})
    for pairs in found.values():
        for name, array in pairs:
            survey.fields.setdefault(series.get(name, name), []).append(array)
    check_option_names(request.options, [survey.kind])
    return survey


def _find_files(request: Request) -> tuple[list[str], bool]:
    """The files, and whether they are known to be tokens."""

    def files_of(source: Source) -> list[str]:
        return list(dict.fromkeys(file for leaf in source.leaves() for file in leaf.files))

    if request.kind == "tokens":
        return files_of(find_token_files(request.source, "train")), True
    try:
        files = files_of(parse_source(request.source, "train"))
    except DataError as error:
        try:
            files = files_of(find_token_files(request.source, "train"))
        except DataError:
            raise error from None
        if request.kind is not None or not all(map(_named_as_tokens, files)):
            raise
    if request.kind is None and all(_named_as_tokens(file) or suffix_of(file) == ".idx" for file in files):
        return files_of(find_token_files(request.source, "train")), True
    return files, False


def _named_as_tokens(file: str) -> bool:
    return suffix_of(file) in RAW_SUFFIXES | TEXT_SUFFIXES and not is_array_file(file)


def _token_dtype(request: Request) -> np.dtype | None:
    given = request.options.get("dtype")
    try:
        return None if given is None else np.dtype(given)
    except TypeError:
        raise ValueError(f"dtype={given!r} is not valid. Tokens are integers, such as 'uint16'.") from None


def _arrays_in(container: Container, request: Request, faults: list[Fault]) -> Iterator[tuple[str, Array]]:
    asked = parse_fields(request.options.get("fields"), "train")
    for path in dict.fromkeys(asked.values()) if asked else naturally_sorted(container.walk()):
        try:
            if asked:
                found = FieldFinder(None, "train").find(container, {path: path})[path]
                yield from ((path, item.value) for item in found if isinstance(item.value, Array))
            else:
                yield path, container.array(path)
        except DataError as error:
            faults.append(Fault(container.file.path, path, str(error)))


def _holds_tokens(container: Container, arrays: list[tuple[str, Array]]) -> bool:
    """By the arrays' names or a vocabulary: a run of integers alone may as well be labels."""
    if not arrays or not all(a.dtype.kind in "iu" or name.endswith("_mask") for name, a in arrays):
        return False
    if any(name in _TOKEN_NAMES and len(array.shape) == 1 for name, array in arrays):
        return all(name.removesuffix("_mask") in _TOKEN_NAMES or split_in(name) for name, _ in arrays)
    try:
        return read_vocabulary(container.file.path, container.attributes("")) is not None
    except (DataError, *H5PY_FAULTS):
        return False


def _series(paths: set[str]) -> dict[str, str]:
    """For each path, the pattern that it belongs to: `demo_7/obs` becomes `demo_*/obs` if there are more such."""

    def starred(name: str) -> str:
        return re.sub(r"\d+", "*", name)

    nodes = {
        tuple(parts[:depth]) for parts in (path.split("/") for path in paths) for depth in range(1, len(parts) + 1)
    }
    siblings = Counter((*node[:-1], starred(node[-1])) for node in nodes)
    patterns = {}
    for path in paths:
        parts = path.split("/")
        least = [_SERIES_OF_GROUPS] * (len(parts) - 1) + [_SERIES_OF_ARRAYS]
        patterns[path] = "/".join(
            starred(part) if siblings[*parts[:at], starred(part)] >= least[at] else part
            for at, part in enumerate(parts)
        )
    return patterns


def split_in(name: str) -> str | None:
    """The split that a name such as `x_train` or `test/y` speaks of."""
    match = _SPLIT_WORD.search(name)
    return match[1] if match else None


def with_split(name: str, split: str) -> str:
    return _SPLIT_WORD.sub(split, name, count=1)


def why_no_tensor(array: Array) -> str | None:
    if holds_references(array):
        return None
    try:
        check_deliverable(numeric(array.dtype))
    except Unreadable as error:
        return str(error)
    return None
