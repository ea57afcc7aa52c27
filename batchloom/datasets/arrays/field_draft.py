"""One batch key during set-up: which of its arrays' axes are rows, steps and patches, and what `select` keeps."""

import math
from collections.abc import Sequence

import numpy as np

from batchloom.datasets.arrays.catalog import Axes, Catalog
from batchloom.datasets.arrays.selection import Selection, resolve_selection
from batchloom.datasets.arrays.steps import FieldSteps, SamplePositions, WindowOptions
from batchloom.formats.array import Array
from batchloom.formats.composed import targets_as_rows
from batchloom.formats.conventions.metadata import first_with_values
from batchloom.formats.sparse import has_sparse_rows
from batchloom.formats.table import ArrayTable
from batchloom.ranges import Ints, edges_of, ints, range_of


class FieldDraft:
    """All that metadata says of one batch key which is read from arrays. A `SampleField` is made from it.

    A key has one path, or several that are stacked. Its `select` reads one piece of each step, or several that are
    joined. Each path has an array for every file or match of `*`. So `views` is indexed by path, piece and array.

    Without `window`, the draft is of the key's plain rows, whatever steps it has in a dataset.
    """

    def __init__(
        self, catalog: Catalog, key: str, axes: Axes, window: WindowOptions | None = None, ragged: bool = True
    ) -> None:
        self.key = key
        self.spec = catalog.specs[key]
        self._clips_slices = ragged or self.spec.pad_number is not None  # as a sample may be shorter than others
        self.static_edges = catalog.edges(key) if self.spec.static else None  # the rows that each array covers

        arrays_by_path = [catalog.arrays(name) for name in self.spec.catalog_names(key)]
        catalog_array = first_with_values(arrays_by_path[0].forms)
        own_axes = axes.for_field(self.spec).of(catalog_array)
        self.catalog_axes = own_axes.present  # those that number rows and steps, in the arrays that `fields` names

        # Where each row is a reference, it is the arrays behind the references that are selected from and cut.
        targets_by_path = _targets_of(arrays_by_path, self.catalog_axes)
        self.follows_references = targets_by_path is not None
        self.axes = self.catalog_axes  # the same for the arrays that are read
        if targets_by_path is not None:
            arrays_by_path = targets_by_path
            self.axes = ()
        self.first_array = first_with_values(arrays_by_path[0].forms)

        self.selection: Selection | None = None
        self.views = [self._selected_views(arrays) for arrays in arrays_by_path]

        self.per_step = False  # whether it has a value for each step, as opposed to each trajectory or file
        self.steps: FieldSteps | None = None  # None if a sample takes just one value
        if window is not None and not self.spec.static:
            self._find_steps(catalog_array, axes, own_axes, window)

        self.patch_lengths: dict[int, int] = {}  # for each axis of a step that patches cut, the patch's length
        self.channels_last = False  # whether an axis follows those

    def _step_axes(self, array: Array) -> list[int]:
        """The axes of an array that belong to the value of one step."""
        return [axis for axis in range(len(array.shape)) if axis not in self.axes]

    # `select`.

    def _selected_views(self, table: ArrayTable) -> list[ArrayTable]:
        """The views of one path, by piece and array. The first array with values sets `selection`."""
        index = self.spec.select
        if index is None:
            return [table]

        arrays = table.forms
        read_whole = has_sparse_rows(arrays, self.axes)
        selection_by_shape: dict[tuple[int, ...], Selection] = {}
        views_by_array: dict[int, list[Array]] = {}
        for number, array in enumerate(arrays):
            if not array.nbytes:
                continue
            axes = self._step_axes(array)
            shape = tuple(array.shape[axis] for axis in axes)
            if shape not in selection_by_shape:
                selection_by_shape[shape] = resolve_selection(index, array, axes, read_whole, self._clips_slices)
                self._adopt_selection(selection_by_shape[shape], array)
            views_by_array[number] = selection_by_shape[shape].views(array, axes)

        # An empty array has nothing to select from, so it stands for itself in every piece.
        piece_count = 1 if self.selection is None else len(self.selection.pieces)
        views_by_piece = [list(arrays) for _ in range(piece_count)]
        for number, views in views_by_array.items():
            for piece, view in enumerate(views):
                views_by_piece[piece][number] = view
        return list(map(table.with_forms, views_by_piece))

    def _adopt_selection(self, selection: Selection, array: Array) -> None:
        """One index is applied to all that is read, so it must suit arrays of every shape."""
        if self.selection is None:
            self.selection = selection
        elif not selection.applies_like(self.selection):
            raise array.error(
                f"`select` chooses other places of it than of {self.first_array.name!r} in "
                f"{self.first_array.file.path}. Store them alike, or count from the front"
            )

    # `steps` and `window`.

    def _find_steps(self, array: Array, dataset_axes: Axes, own_axes: Axes, window: WindowOptions) -> None:
        """Set `per_step` and `steps`. A field without `steps` of its own takes the window, if there is one."""
        rows_are_steps = dataset_axes.step is None
        self.per_step = rows_are_steps or own_axes.step is not None
        if not self.per_step:
            if self.spec.steps is not None:
                raise array.error(
                    f"its shape {array.shape} has no axis {dataset_axes.step} for `steps`. Check `window_axis`"
                )
            return

        if self.spec.steps is not None:
            has_axis = isinstance(self.spec.steps, tuple)
            offsets = ints(self.spec.steps).reshape(-1)
            self.steps = FieldSteps(offsets, axis=0 if has_axis else None, pad=self.spec.pad)
        elif window.length is not None:
            pad = window.pad if self.spec.pad is None else self.spec.pad
            self.steps = FieldSteps(np.arange(window.length), axis=self._window_axis(own_axes), pad=pad)

    def _window_axis(self, own_axes: Axes) -> int:
        """Where a sample has the window's steps: where the file has them, unless the stored axes are rearranged."""
        if self.spec.select is not None or self.spec.stack_axis is not None or self.follows_references:
            return 0
        row, step = own_axes
        if step is None:
            return 0 if row is None else row
        if row is not None and row < step:
            return step - 1  # a sample has no row axis
        return step

    # `patch`.

    def volume_shapes(self, axis_count: int, volumes: SamplePositions, channel_axes: int = 0) -> Ints | None:
        """For each volume, the lengths of the last axes of a step, not counting `channel_axes` at its very end.

        None if it has too few axes, or holds no numbers.
        """
        axes = self._last_axes(axis_count, channel_axes)
        if axes is None or self.first_array.dtype.kind not in "biufc":
            return None
        step_axes = self._step_axes(self.first_array)
        stored_axes = [step_axes[axis] for axis in axes]

        shape_by_form = []
        for array in self.views[0][0].forms:
            if not array.nbytes:
                shape_by_form.append([0] * axis_count)
            elif len(array.shape) == len(self.first_array.shape):
                shape_by_form.append([array.shape[axis] for axis in stored_axes])
            else:
                raise array.error(f"it has other axes than in {self.first_array.file.path}. Store them alike")
        return ints(shape_by_form)[self.views[0][0].form_of[self._array_numbers(volumes)]]

    def array_at(self, volumes: SamplePositions, index: int) -> Array:
        """The array that holds one of these volumes, for an error to name."""
        return self.views[0][0][self._array_numbers(volumes)[index]]

    def cut_into(self, patch_shape: Sequence[int], channel_axes: int = 0) -> None:
        """Have patches of this shape cut the axes that `volume_shapes` measures."""
        axes = self._last_axes(len(patch_shape), channel_axes)
        assert axes is not None
        if self.selection is not None and not self.selection.leaves_as_read(axes):
            raise self.first_array.error(
                "patches cannot cut axes that `select` reverses or takes a list of. Use numbers and slices there"
            )
        self.channels_last = bool(channel_axes)
        self.patch_lengths = dict(zip(axes, patch_shape, strict=True))

    def _last_axes(self, count: int, channel_axes: int) -> list[int] | None:
        """The last `count` of those axes of a step that `select` leaves. None if it leaves fewer."""
        if self.selection is None:
            axes = list(range(len(self._step_axes(self.first_array))))
        else:
            axes = self.selection.remaining_axes
        axes = axes[: len(axes) - channel_axes]
        return axes[-count:] if len(axes) >= count else None

    def _array_numbers(self, positions: SamplePositions) -> Ints:
        """For each sample, which of a path's arrays holds it."""
        if self.static_edges is not None:
            return range_of(self.static_edges, positions.rows)
        row_counts = self.views[0][0].column(lambda array: math.prod(array.shape[axis] for axis in self.axes))
        rows = positions.steps if self.per_step else positions.rows
        return range_of(edges_of(row_counts), rows)


def _targets_of(arrays_by_path: Sequence[Sequence[Array]], axes: tuple[int, ...]) -> list[ArrayTable] | None:
    """For each path, the array that each of its rows points to. None unless every row is a reference."""
    targets_by_path = []
    for arrays in arrays_by_path:
        targets = targets_as_rows(arrays, axes)
        if not targets:
            return None
        targets_by_path.append(ArrayTable.of(targets))
    return targets_by_path
