"""All guesses for a survey's files, the best first."""

from collections.abc import Iterator
from typing import Any

from batchloom.cli.guessing import formats, groups, lengths
from batchloom.cli.guessing.guess import Guess, is_internal
from batchloom.cli.survey import Survey, why_no_tensor
from batchloom.datasets.conventions.metadata import Attributes
from batchloom.datasets.conventions.netcdf import is_placeholder
from batchloom.errors import DataError
from batchloom.formats.container import Container
from batchloom.formats.detection import open_container


def guesses_for(survey: Survey, options: dict[str, Any]) -> list[Guess]:
    """The first file says what they all are. A `row_axis` in the options leaves only lengths to go by."""
    if not survey.formats:
        return []
    with open_container(next(iter(survey.formats))) as container:
        usable = {
            name: arrays
            for name, arrays in survey.fields.items()
            if not (is_internal(name) or why_no_tensor(arrays[0]) or is_placeholder(Attributes(container, name)))
        }
        everywhere = {
            name: arrays
            for name, arrays in usable.items()
            if len({array.file.path for array in arrays}) >= len(survey.formats)
        }
        guesses: list[Guess] = []
        if "row_axis" not in options and container.format != "NPY":
            guesses += _recognised(container, usable, everywhere)
        guesses += lengths.by_lengths(everywhere, options.get("row_axis", 0))
        return [formats.in_columns(container, guess) for guess in guesses]


def _recognised(container: Container, usable: lengths.Fields, everywhere: lengths.Fields) -> Iterator[Guess]:
    for recogniser in formats.RECOGNISERS:
        try:
            yield from recogniser(container, usable)
        except DataError:  # the survey has noted the fault, and another guess may do without that array
            continue
    yield from groups.series(container, usable)
    yield from lengths.graph(everywhere)
    yield from formats.pytables(container, everywhere)
    yield from lengths.by_labels(everywhere)
