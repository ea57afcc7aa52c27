"""How the samples of an array dataset lie in its chunks. The order follows from this, so the results are fixed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from batchloom.datasets.arrays.sample_field import SampleField
from batchloom.datasets.arrays.steps import overall_reach
from batchloom.datasets.patches import Patches, PatchOptions
from batchloom.formats.dtypes import element_of
from batchloom.ranges import Ints, distinct, ints
from batchloom.reading.direct import row_lengths
from batchloom.reading.field import Field
from batchloom.reading.volumes import VolumeField
from batchloom.sampling.blocks import GridLayout, SampleGrids, SteppedChunking
from batchloom.sampling.frozen import GridAxis
from batchloom.sampling.layout import Chunking, Layout
from batchloom.sampling.runs import Runs
from batchloom.storage.store import Store


def row_layout(fields: Sequence[SampleField], sample_steps: Runs, has_steps: bool, ragged: bool) -> Layout:
    """The layout of samples at these steps. `has_steps` says whether any field has `steps` of its own."""
    per_step = [field for field in fields if field.per_step]
    stored_fields = [stored for field in per_step for stored in field.stack.by_request.values()]
    reach = overall_reach(field.reach for field in per_step).length

    if has_steps:
        chunkings = _stepped_chunkings(per_step, sample_steps.stride)
    else:
        chunkings = tuple(stored.chunking(reach) for stored in stored_fields)

    aligned = [stored for field in per_step if not field.overhang for stored in field.stack.by_request.values()]
    padded = [stored for stored in aligned if ragged or _is_padded(stored)]
    return Layout(
        sample_steps,
        chunkings,
        reach=reach,
        sample_bytes=sum(field.sample_bytes for field in fields),
        length_of=_RowSizes(padded) if padded else None,
    )


def _stepped_chunkings(fields: Sequence[SampleField], stride: int) -> tuple[Chunking, ...]:
    """The chunking of each stored field, with the offsets that all keys together take of it."""
    offsets_by_stored: dict[Field, list[Ints]] = {}
    overhangs = {stored: field.overhang for field in fields for stored in field.stack.by_request.values()}
    for field in fields:
        offsets = ints([0]) if field.steps is None else field.steps.offsets
        for stored in field.stack.by_request.values():
            offsets_by_stored.setdefault(stored, []).append(offsets)

    chunkings = []
    for stored, offset_lists in offsets_by_stored.items():
        offsets = distinct(np.concatenate(offset_lists))
        # Two samples take the same row if two offsets lie a multiple of the stride apart.
        samples_share_rows = len(distinct(offsets % stride)) < len(offsets)
        longest_run = int(Runs.of(offsets - offsets[0]).counts.max())
        chunking = stored.chunking(longest_run)
        if overhang := overhangs[stored]:
            chunking = overhang.chunking(chunking)
        shared = stored.encoded and samples_share_rows
        chunkings.append(SteppedChunking(**vars(chunking), offsets=offsets, shared=shared))
    return tuple(chunkings)


def patch_layout(volumes: Layout, fields: Sequence[SampleField], patches: Patches) -> GridLayout:
    """The layout of the patches, from that of the volumes which they are cut from."""
    grids = _sample_grids(volumes, [field for field in fields if field.is_cut], patches)
    layout = GridLayout(Runs([0], [len(patches)]), sample_bytes=volumes.sample_bytes, grids=grids)

    if volumes.sources:
        patch_counts = np.diff(patches.edges[volumes.source_edges]).tolist()
        layout = replace(layout, sources=tuple(zip(patch_counts, volumes.weights, strict=True)))
    return replace(layout, by_share=volumes.by_share, epoch_samples=volumes.epoch_samples)


def _sample_grids(volumes: Layout, cut_fields: Sequence[SampleField], patches: Patches) -> SampleGrids:
    """A grid for each run of evenly spaced volumes in one array. Its axes are the volume, then those of the patch."""
    field_by_stored = {stored: field for field in cut_fields for stored in field.stack.by_request.values()}
    stored_fields = [stored for stored in field_by_stored if isinstance(stored, VolumeField)]

    array_edges = np.concatenate([stored.edges for stored in stored_fields])
    runs = volumes.samples.without_steps().split_at(array_edges)
    first_volumes = runs.edges[:-1]

    reach = max(field.reach.length for field in field_by_stored.values())
    axes = [_volume_axis(stored_fields, volumes.samples.stride, reach)]
    axes += [_patch_axis(stored_fields, patches.options, axis) for axis in range(len(patches.shape))]

    patch_bytes = sum(stored.held_row_bytes for stored in stored_fields)
    return SampleGrids(
        patches.edges[runs.edges],
        np.column_stack([runs.counts, patches.grid_shapes[first_volumes]]),
        tuple(axes),
        most_bytes=sum(stored.decoded_bytes for stored in stored_fields),
        element_bytes=max(1, patch_bytes // math.prod(patches.shape)),
        streams=tuple(stored.streams for stored in stored_fields if stored.encoded),
    )


def _volume_axis(fields: Sequence[VolumeField], stride: int, reach: int) -> GridAxis:
    chunk_length = max(int(field.grain.max()) if field.encoded else 1 for field in fields)
    takes_each_row_once = reach == 1 and stride == 1
    return GridAxis(stride, reach, chunk_length, aligned=chunk_length == 1 or takes_each_row_once)


def _patch_axis(fields: Sequence[VolumeField], options: PatchOptions, axis: int) -> GridAxis:
    chunk_length = max(field.chunk_along(axis) for field in fields)
    stride = options.stride[axis]
    jitter_range = 2 * options.max_jitter(axis)
    follows_chunks = jitter_range == 0 and (chunk_length % stride == 0 or stride % chunk_length == 0)
    reach = options.shape[axis] + jitter_range
    return GridAxis(stride, reach, chunk_length, aligned=chunk_length == 1 or follows_chunks)


def _is_padded(field: Field) -> bool:
    """Whether its rows can differ in size: from array to array, or because its values have variable length."""
    return field.ragged or element_of(field.dtype) is not None


class _RowSizes:
    """Gives the number of values in rows, summed over those fields that batches pad. It measures on first use."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields

    def __call__(self, rows: Ints) -> Ints:
        return self._sizes[rows]

    @cached_property
    def _sizes(self) -> Ints:
        sizes = np.zeros(len(self._fields[0]), np.int64)
        for field in self._fields:
            if _is_padded(field):
                sizes += _row_sizes(field)
        return sizes


def _row_sizes(field: Field) -> Ints:
    if field.ragged:
        size_by_array = field.arrays.column(lambda array: math.prod(field.row_shape_of(array)))
        return size_by_array.repeat(np.diff(field.edges))
    with Store() as store:
        return np.concatenate([row_lengths(array, store, field.axes) for array in field.arrays])
