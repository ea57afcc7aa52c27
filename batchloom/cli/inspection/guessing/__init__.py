"""Guessing which arrays of a file are its samples, when the command line does not say."""

import posixpath
from collections.abc import Iterator
from typing import Any

from batchloom.cli.inspection.array_names import is_internal
from batchloom.cli.inspection.data_spec import DataSpec
from batchloom.cli.inspection.guessing import by_format, by_groups, by_shapes
from batchloom.cli.inspection.guessing.fields_guess import FieldsGuess, GuessedField
from batchloom.cli.inspection.survey import ArraysByField, Survey, differ_in_kind, why_no_tensor
from batchloom.datasets.arrays.episode_ends import usual_arrays
from batchloom.errors import DataError
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.conventions.metadata import Attributes
from batchloom.formats.conventions.netcdf import is_placeholder
from batchloom.reading.engine import open_container


def ranked_guesses(spec: DataSpec, survey: Survey) -> list[FieldsGuess]:
    """All guesses, the likeliest first.

    The first file is taken to show the format of all. If the user gave a `row_axis`, only row counts are used.
    """
    if not survey.formats or survey.joined:
        return list(by_shapes.guess_from_row_counts(survey.fields, spec.row_axis))

    with open_container(next(iter(survey.formats))) as container:
        usable = _usable_fields(container, survey)
        in_every_file = {name: arrays for name, arrays in usable.items() if _file_count(arrays) >= len(survey.formats)}

        guesses: list[FieldsGuess] = []
        if "row_axis" not in spec.options and not container.has_one_array:
            guesses += _guess_from_format(container, usable)
            guesses += by_groups.guess_from_groups(container, usable)
            guesses += by_shapes.guess_graph(in_every_file)
            guesses += by_format.guess_pytables(container, in_every_file)
            guesses += by_shapes.guess_from_label_length(in_every_file)
        guesses += by_shapes.guess_from_row_counts(in_every_file, spec.row_axis)
        guesses = [by_format.split_tables(container, guess) for guess in guesses]
        for guess in guesses:
            guess.episodes = _episodes_beside(container, guess.fields[0])
            guess.doubt = "" if guess.episodes else guess.doubt
        return guesses


def known_guesses(survey: Survey) -> list[FieldsGuess]:
    """Those where conventions such as netCDF's say which arrays line up, so that the others need not."""
    if not survey.formats or survey.joined or survey.kind != "arrays":
        return []
    with open_container(next(iter(survey.formats))) as container:
        if container.has_one_array:
            return []
        usable = _usable_fields(container, survey)
        return [*_guess_from_format(container, usable), *by_shapes.guess_graph(usable)]


def marked_episodes(spec: DataSpec, survey: Survey) -> dict[str, Any] | None:
    """A source's `episodes` for the fields that the user has named, if the first file seems to mark some."""
    if not survey.fields:
        return None
    with open_container(next(iter(survey.formats))) as container:
        return _episodes_beside(container, GuessedField(next(iter(survey.fields)), 0, spec.row_axis))


def _episodes_beside(container: Container, field: GuessedField) -> dict[str, Any] | None:
    if "*" in field.path or field.row_axis != 0:  # groups are episodes already
        return None
    found = list(usual_arrays(container, posixpath.dirname(field.path)))
    if not found:
        return None
    kind, path = found[0]
    return {kind: [path for other, path in found if other == kind] if kind == "done" else path}


def _usable_fields(container: Container, survey: Survey) -> ArraysByField:
    return {name: arrays for name, arrays in survey.fields.items() if _is_usable(container, name, arrays)}


def _is_usable(container: Container, name: str, arrays: list[Array]) -> bool:
    is_unfit = why_no_tensor(arrays[0]) or differ_in_kind(arrays)
    return not (is_internal(name) or is_unfit or is_placeholder(Attributes(container, name)))


def _file_count(arrays: list[Array]) -> int:
    return len({array.file.path for array in arrays})


def _guess_from_format(container: Container, usable: ArraysByField) -> Iterator[FieldsGuess]:
    for guess_format in by_format.FORMAT_GUESSERS:
        try:
            yield from guess_format(container, usable)
        except DataError:  # the survey has noted the fault, and another guess may do without that array
            continue
