"""The layout of a user's own dataset, inferred from what a few of its samples request. Its order follows from it."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from batchloom.ranges import Ints, ints
from batchloom.reading.field import Field, Request
from batchloom.sampling import frozen
from batchloom.sampling.layout import Chunking, Layout
from batchloom.sampling.runs import Runs

Reach = tuple[Ints, Ints]  # the first and the end row of each sample


def inferred_layout(length: int, request: Callable[[Ints], Iterable[Request]]) -> Layout:
    samples = frozen.probed_samples(length)
    requests = list(request(samples))
    sample_bytes = sum(each.starts.size * each.field.row_bytes for each in requests) // len(samples)
    reaches = _reaches(requests, len(samples))
    # Only a field that is read from front to back gains by blocks of neighbouring samples.
    reaches = {field: reach for field, reach in reaches.items() if (np.diff(reach[0]) >= 0).all()}
    fields = list({field.key: field for field in reaches}.values())
    if fields and len({len(field) for field in fields}) == 1:
        firsts = np.min([firsts for firsts, _ in reaches.values()], 0)
        stops = np.max([stops for _, stops in reaches.values()], 0)
        stride = max(1, int(firsts[-1] - firsts[0]) // max(1, length - 1))
        if np.array_equal(firsts, firsts[0] + stride * samples):
            span = int((stops - firsts).max())
            chunkings = tuple(field.chunking(span) for field in fields)
            return Layout(Runs(firsts[:1], [length], stride), chunkings, span, sample_bytes)
    chunkings = tuple(_in_samples(field, reaches[field], length) for field in fields)
    return Layout(Runs([0], [length]), chunkings, 1, sample_bytes)


def _reaches(requests: list[Request], count: int) -> dict[Field, Reach]:
    reaches: dict[Field, Reach] = {}
    for request in requests:
        if request.starts.size and request.starts.shape[:1] == (count,):
            firsts = request.starts.reshape(count, -1).min(1)
            stops = request.stops.reshape(count, -1).max(1)
            known_firsts, known_stops = reaches.get(request.field, (firsts, stops))
            reaches[request.field] = np.minimum(firsts, known_firsts), np.maximum(stops, known_stops)
    return reaches


def _in_samples(field: Field, reach: Reach, length: int) -> Chunking:
    """A field's storage counted in samples, whose rows are unevenly spaced, so that blocks cannot follow its chunks."""
    firsts, stops = reach
    rows_apart = max(1, int(stops.max() - firsts[0])) / length
    span = int((stops - firsts).max())
    shared_rows = int(field.grain.max()) + span - 2
    grain = max(1, math.ceil(frozen.SHARED_CHUNK_FACTOR * shared_rows / rows_apart))
    sample_bytes = math.ceil(rows_apart * field.row_bytes)
    return Chunking(ints([0, length]), ints([grain]), sample_bytes, field.nbytes, field.chunking(span).singly)
