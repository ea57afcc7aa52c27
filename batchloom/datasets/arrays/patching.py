"""Fitting patches to a dataset's fields: which of them are cut, and the shapes of the volumes."""

from collections.abc import Hashable, Sequence

import numpy as np

from batchloom.datasets.arrays.field_draft import FieldDraft
from batchloom.datasets.arrays.steps import SamplePositions
from batchloom.datasets.patches import MOST_COLOURS, Patches, PatchOptions
from batchloom.errors import DataError
from batchloom.formats.array import Array, Box
from batchloom.formats.composed import ComposedArray, Read
from batchloom.formats.table import ArrayTable
from batchloom.ranges import Ints
from batchloom.released import old_defaults

MAX_VOLUMES = 2**26  # each takes a few numbers in memory


def cut_fields(drafts: Sequence[FieldDraft], volumes: SamplePositions, options: PatchOptions) -> Ints:
    """Have patches cut the largest field, and all that have the same axes. Returns the shape of each volume.

    Those axes are a field's last, or come just before its channels.
    """
    if len(volumes.steps) > MAX_VOLUMES:
        raise drafts[0].first_array.error(f"it has {len(volumes.steps)} volumes, and `patch` supports {MAX_VOLUMES}")

    shapes_by_draft = _shapes_of_candidates(drafts, volumes, options)
    largest = max(shapes_by_draft, key=lambda draft: _element_count(shapes_by_draft[draft]))
    volume_shapes = shapes_by_draft[largest]

    empty = np.flatnonzero((volume_shapes == 0).any(axis=1))
    if len(empty):
        raise largest.array_at(volumes, empty[0]).error("it is empty, so it has no patch. Leave this volume out")

    # A field that matches in no volume, such as a label, comes whole with each patch.
    for draft in shapes_by_draft:
        shapes = draft.volume_shapes(len(options.shape), volumes)
        assert shapes is not None
        matches = (shapes == volume_shapes).all(axis=1)
        before_channels = None if old_defaults() else draft.volume_shapes(len(options.shape), volumes, channel_axes=1)
        if matches.all():
            draft.cut_into(options.shape)
        elif before_channels is not None and np.array_equal(before_channels, volume_shapes):
            draft.cut_into(options.shape, channel_axes=1)
        elif matches.any() or _is_another_volume(draft, shapes_by_draft[draft], options):
            volume = np.flatnonzero(~matches)[0]
            raise draft.array_at(volumes, volume).error(
                f"it ends in the axes {tuple(shapes[volume].tolist())}, but {largest.key!r} has "
                f"{tuple(volume_shapes[volume].tolist())} there, so no patch fits both. Store them alike, or leave "
                "one out of `fields`"
            )
    return volume_shapes


def pad_small_volumes(drafts: Sequence[FieldDraft], volumes: SamplePositions, patches: Patches) -> DataError | None:
    """Have the fields pad each volume that is smaller than a patch. If there is one, returns the error for training."""
    small = np.flatnonzero((patches.volume_shapes < patches.shape).any(axis=1))
    if not len(small):
        return None
    cut = [draft for draft in drafts if draft.patch_lengths]
    shape = tuple(patches.volume_shapes[small[0]].tolist())
    array = cut[0].array_at(volumes, small[0])
    for draft in cut:
        for pieces in draft.views:
            pieces[:] = [ArrayTable.of(_padded(view, draft) for view in piece) for piece in pieces]
    return array.error(
        f"patch={list(patches.shape)} is larger than its volume of shape {shape}, and only evaluation pads volumes. "
        "Make `patch` smaller, or leave this volume out of training"
    )


def _padded(array: Array, draft: FieldDraft) -> Array:
    shape = list(array.shape)
    step_axes = [axis for axis in range(len(shape)) if axis not in draft.axes]
    for axis, length in draft.patch_lengths.items() if array.nbytes else ():
        shape[step_axes[axis]] = max(length, shape[step_axes[axis]])
    if tuple(shape) == array.shape:
        return array
    return _PaddedArray(array, tuple(shape))


class _PaddedArray(ComposedArray):
    """An array with zeros at the ends of its axes."""

    def __init__(self, stored: Array, shape: tuple[int, ...]) -> None:
        super().__init__(stored.file, stored.name, shape, stored.dtype, stored.chunks)
        self.method = f"padded; {stored.method}"
        self.encoded = stored.encoded
        self.meaning = stored.meaning
        self._stored = stored

    @property
    def key(self) -> Hashable:
        return self._stored.key, self.shape

    @property
    def identity(self) -> Hashable:
        return self._stored.identity

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        out[...] = 0
        real = tuple(slice(side.start, min(side.stop, end)) for side, end in zip(box, self._stored.shape, strict=True))
        if all(side.start < side.stop for side in real):
            out[tuple(slice(side.stop - side.start) for side in real)] = read(self._stored, real)


def _is_another_volume(draft: FieldDraft, shapes: Ints, options: PatchOptions) -> bool:
    """Whether a field is large enough to be cut, and so would hardly be meant to come whole."""
    is_large = (shapes >= options.shape).all() and (shapes > MOST_COLOURS).all()
    return bool(is_large) and len(options.shape) > 1 and not draft.spec.static and not old_defaults()


def _shapes_of_candidates(
    drafts: Sequence[FieldDraft], volumes: SamplePositions, options: PatchOptions
) -> dict[FieldDraft, Ints]:
    """The volumes' shapes in each field that holds numbers and has axes enough for a patch."""
    axis_count = len(options.shape)
    shapes_by_draft = {}
    for draft in drafts:
        shapes = draft.volume_shapes(axis_count, volumes)
        if shapes is None:
            continue
        ends_in_colours = (shapes[:, -1] <= MOST_COLOURS).all() and (shapes[:, -1] < options.shape[-1]).all()
        before_channels = draft.volume_shapes(axis_count, volumes, channel_axes=1)
        is_channels_last = ends_in_colours and not old_defaults()
        shapes_by_draft[draft] = before_channels if is_channels_last and before_channels is not None else shapes

    if not shapes_by_draft:
        array = max((draft.first_array for draft in drafts), key=lambda array: len(array.shape))
        raise array.error(
            f"patch={list(options.shape)} cuts the last {axis_count} axes of a sample, but its shape {array.shape} "
            "leaves fewer. If each file is one volume, set row_axis=None"
        )
    return shapes_by_draft


def _element_count(shapes: Ints) -> float:
    return shapes.prod(axis=1, dtype=float).sum()  # as floats, which cannot overflow
