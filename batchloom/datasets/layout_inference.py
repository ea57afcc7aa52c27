"""The layout of a user's own dataset, inferred from what a few of its samples request.

The dataset's order follows from its layout, so a change to the result would spoil saved runs.
"""

import math
from collections.abc import Callable, Collection, Iterable

import numpy as np

from batchloom.ranges import Ints, Ranges, ints
from batchloom.reading.field import Field, Request
from batchloom.sampling import frozen
from batchloom.sampling.layout import Chunking, Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.streams import CoarserStreams


def inferred_layout(length: int, probe: Callable[[Ints], Iterable[Request]]) -> Layout:
    """The layout of `length` samples. `probe` gives the requests of some of them."""
    samples = frozen.probed_samples(length)
    requests = list(probe(samples))
    requested_bytes = sum(request.starts.size * request.field.row_bytes for request in requests)
    sample_bytes = requested_bytes // len(samples)

    # Only a field that is read from front to back gains by blocks of neighbouring samples.
    all_extents = _extents_by_field(requests, len(samples))
    extents = {field: extent for field, extent in all_extents.items() if (np.diff(extent.starts) >= 0).all()}
    fields = list({field.key: field for field in extents}.values())  # an array that was opened twice counts once

    # Evenly spaced samples are laid out as windows are, so that blocks can follow the chunks.
    field_lengths = {len(field) for field in fields}
    if len(field_lengths) == 1:
        overall = _covering(extents.values())
        stride = _even_stride(overall.starts, samples, length)
        if stride is not None:
            reach = int(overall.lengths.max())
            starts = Runs(overall.starts[:1], [length], stride)
            chunkings = tuple(field.chunking(reach) for field in fields)
            return Layout(starts, chunkings, reach=reach, sample_bytes=sample_bytes)

    chunkings = tuple(_chunking_in_samples(field, extents[field], length) for field in fields)
    return Layout(Runs([0], [length]), chunkings, reach=1, sample_bytes=sample_bytes)


def _extents_by_field(requests: list[Request], sample_count: int) -> dict[Field, Ranges]:
    """The rows that each sample takes of each field. Requests that are not by sample are passed over."""
    extents: dict[Field, Ranges] = {}
    for request in requests:
        extent = request.rows_by_sample(sample_count)
        if extent is None:
            continue
        if request.field in extents:
            extent = _covering([extent, extents[request.field]])
        extents[request.field] = extent
    return extents


def _covering(extents: Collection[Ranges]) -> Ranges:
    return Ranges(
        starts=np.min([extent.starts for extent in extents], axis=0),
        stops=np.max([extent.stops for extent in extents], axis=0),
    )


def _even_stride(starts: Ints, samples: Ints, length: int) -> int | None:
    """The rows from one sample to the next, if that is the same for all the probed `samples`."""
    distance = int(starts[-1] - starts[0])
    stride = max(1, distance // max(1, length - 1))
    is_even = np.array_equal(starts, starts[0] + stride * samples)
    return stride if is_even else None


def _chunking_in_samples(field: Field, extents: Ranges, length: int) -> Chunking:
    """A field's storage counted in samples, for samples so unevenly spaced that blocks cannot follow its chunks."""
    covered_rows = max(1, int(extents.stops.max() - extents.starts[0]))
    rows_apart = covered_rows / length
    reach = int(extents.lengths.max())

    # Where one block ends and the next begins, both decode the rest of a chunk and the rest of a sample.
    def in_samples(grain: Ints) -> Ints:
        shared_rows = (int(grain.max()) - 1) + (reach - 1)
        return ints([max(1, math.ceil(frozen.SHARED_CHUNK_FACTOR * shared_rows / rows_apart))])

    edges = ints([0, length])
    streams = CoarserStreams(field.streams, edges, in_samples(field.streams.grain))
    sample_bytes = math.ceil(rows_apart * field.row_bytes)
    singly = field.chunking(reach).singly
    return Chunking(edges, in_samples(field.grain), sample_bytes, field.nbytes, singly, streams=streams)
