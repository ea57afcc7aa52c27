"""Fitting patches to a dataset's fields: which of them are cut, and how the patches lie in their chunks."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from batchloom.datasets.arrays.sample_field import SampleField, SamplePositions
from batchloom.datasets.patches import MAX_VOLUMES, Patches, PatchOptions
from batchloom.ranges import Ints
from batchloom.reading.volumes import VolumeField
from batchloom.sampling.frozen import GridAxis
from batchloom.sampling.grids import GridLayout, SampleGrids
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs


def cut_fields(fields: Sequence[SampleField], volumes: SamplePositions, options: PatchOptions) -> Ints:
    """Have patches cut the largest field, and all that end in the same axes. Returns the shape of each volume."""
    count = len(options.shape)
    if len(volumes.steps) > MAX_VOLUMES:
        raise fields[0].first_array.error(f"it has {len(volumes.steps)} volumes, and `patch` supports {MAX_VOLUMES}")
    shapes = {field: field.last_axes(count, volumes) for field in fields}
    candidates = {field: own for field, own in shapes.items() if own is not None}
    if not candidates:
        array = max((field.first_array for field in fields), key=lambda array: len(array.shape))
        raise array.error(
            f"patch={list(options.shape)} cuts the last {count} axes of a sample, but its shape {array.shape} leaves "
            "fewer. If each file is one volume, set row_axis=None"
        )
    main = max(candidates, key=lambda field: candidates[field].prod(1, dtype=float).sum())
    volume_shapes = candidates[main]
    too_small = np.flatnonzero((volume_shapes < options.shape).any(1))
    if len(too_small):
        shape = tuple(volume_shapes[too_small[0]].tolist())
        raise main.array_at(volumes, too_small[0]).error(
            f"patch={list(options.shape)} is larger than its volume of shape {shape}. "
            "Make `patch` smaller, or leave this volume out"
        )
    for field, own in candidates.items():
        alike = (own == volume_shapes).all(1)
        if alike.any() and not alike.all():
            odd = int(alike.argmin())
            raise field.array_at(volumes, odd).error(
                f"it ends in the axes {tuple(own[odd].tolist())}, but {main.key!r} has "
                f"{tuple(volume_shapes[odd].tolist())} there, so no patch fits both. Store them alike"
            )
        if alike.all():
            field.cut_into(count)
    return volume_shapes


def patch_layout(volumes: Layout, fields: Sequence[SampleField], patches: Patches) -> GridLayout:
    """`volumes` is the layout of the uncut samples."""
    cut = {stored: field for field in fields if field.is_cut for stored in field.stored_fields.values()}
    stored_fields = [stored for stored in cut if isinstance(stored, VolumeField)]
    # A grid holds evenly spaced volumes of one array.
    runs = volumes.samples.without_steps().split_at(np.concatenate([stored.edges for stored in stored_fields]))
    firsts = runs.edges[:-1]
    reach = max(cut.values(), key=lambda field: field.reach.span).reach
    grain = max(int(stored.grain.max()) if stored.encoded else 1 for stored in stored_fields)
    row_stride = volumes.samples.stride
    axes = [GridAxis(row_stride, reach.span, grain, aligned=grain == 1 or reach.span == 1 == row_stride)]
    axes += [_grid_axis(stored_fields, patches.options, axis) for axis in range(len(patches.shape))]
    grids = SampleGrids(
        patches.edges[runs.edges],
        np.column_stack([runs.counts, patches.grid_shapes[firsts]]),
        tuple(axes),
        most_bytes=sum(stored.decoded_bytes for stored in stored_fields),
        element_bytes=max(1, sum(stored.held_row_bytes for stored in stored_fields) // math.prod(patches.shape)),
    )
    layout = GridLayout(Runs([0], [len(patches)]), sample_bytes=volumes.sample_bytes, grids=grids)
    counts = np.diff(patches.edges[volumes.source_edges]).tolist()
    sources = tuple(zip(counts, volumes.weights, strict=True)) if volumes.sources else ()
    return replace(layout, sources=sources, by_share=volumes.by_share, epoch_samples=volumes.epoch_samples)


def _grid_axis(fields: Sequence[VolumeField], options: PatchOptions, axis: int) -> GridAxis:
    chunk = max(field.chunk_along(axis) for field in fields)
    stride = options.stride[axis]
    moves = 2 * (stride // 2) if options.jitter else 0
    aligned = chunk == 1 or (not moves and (chunk % stride == 0 or stride % chunk == 0))
    return GridAxis(stride, options.shape[axis] + moves, chunk, aligned)
