"""Samples that are rows, or windows of rows, of named arrays."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from batchloom.datasets.attributes import stack_attributes
from batchloom.datasets.base import LaidOutDataset, Location
from batchloom.datasets.catalog import Axes, Catalog, catalog_of
from batchloom.datasets.gaps import Gaps, fill_values_of
from batchloom.datasets.labels import as_labels, classes_of, read_labels
from batchloom.datasets.lengths import RowSizes, is_padded
from batchloom.datasets.mixture import mixture_of
from batchloom.datasets.samples import Samples, is_ragged
from batchloom.datasets.sources import parse_source
from batchloom.datasets.windows import Windows
from batchloom.errors import check_choice, check_integer, listed
from batchloom.formats.array import Array, field_error
from batchloom.formats.dtypes import describe
from batchloom.ranges import Ints, distinct, edges_of, ints, range_of
from batchloom.reading.field import Field, Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.splits import Units

MAX_BALANCED = 2**30  # each sample's class is kept in memory


def check_array_options(
    row_axis: object, ragged: object, window: object, stride: object, window_axis: object, window_pad: object
) -> None:
    check_integer("row_axis", row_axis, least=None, optional=True)
    check_choice("ragged", ragged, (None, "pad", "list"))
    check_integer("window", window, optional=True)
    check_integer("stride", stride)
    check_integer("window_axis", window_axis, least=None)
    check_choice("window_pad", window_pad, (None, "edge"))
    if window is None and (stride, window_axis, window_pad) != (1, 0, None):
        raise ValueError("`stride`, `window_axis` and `window_pad` describe windows. Set `window` too.")


class ArrayDataset(LaidOutDataset):
    """Rows of arrays in HDF5, NPZ or NPY files. `dataset[i]` is a dict of NumPy values.

    Args:
        source: A path, folder, glob, list file, list of sources, or mapping with `path` or `join`.
        fields: Array paths, or a mapping of batch key to path. By default, every top-level array.
        row_axis: The axis of the samples. None makes each file or match of `*` one sample.
        ragged: "pad" or "list" allows samples that differ in shape.
        ragged_fields: Keys to pad or list even where their shapes agree, so that batches match another source's.
        window: Makes a sample of this many consecutive steps along `window_axis`, every `stride`.
        window_pad: "edge" starts a window at every stride, repeats the last step, and adds `window_mask`.
        epoch_samples: The length of a training epoch, where sources have a `share`. By default, all their samples.
        decode: Whether to apply netCDF's packing, fill values and time units. Left out, it warns where there are any.
        split: What `{split}` stands for in paths.
    """

    def __init__(
        self,
        source: Any,
        fields: Sequence[str] | Mapping[str, str] | None = None,
        *,
        row_axis: int | None = 0,
        ragged: Literal["pad", "list"] | None = None,
        ragged_fields: Collection[str] = (),
        window: int | None = None,
        stride: int = 1,
        window_axis: int = 0,
        window_pad: Literal["edge"] | None = None,
        epoch_samples: int | None = None,
        decode: bool | None = None,
        split: str = "train",
    ) -> None:
        check_array_options(row_axis, ragged, window, stride, window_axis, window_pad)
        if ragged_fields and not ragged:
            raise ValueError("`ragged_fields` needs `ragged`. Set it to 'pad' or 'list'.")
        given_window = window
        given_stride = stride
        window = None if window is None else int(window)
        stride = int(stride)
        parsed = parse_source(source, split, fields)
        mixture = mixture_of(parsed)
        self.ragged = ragged
        self._axes = Axes(row_axis, window_axis if window and window_axis != row_axis else None)
        catalog = catalog_of(parsed, self._axes, split, decode)
        self._keys = list(catalog.fields)
        if all(self._axes.coincide(catalog.fields[key][0]) for key in catalog.array_keys()):
            self._axes = Axes(row_axis)
        if window_pad and "window_mask" in self._keys:
            raise ValueError("window_pad adds 'window_mask', which is also a field. Rename it in `fields`.")
        self._stepped: list[str] = []  # the keys of the fields that have a value for each step
        self._build_fields(catalog, ragged_fields)

        # A row has several steps if windows run along another axis; otherwise rows are the steps.
        steps = self._count_steps(catalog)
        self._row_edges = None if steps is None else edges_of(steps)
        self._stepped = self._stepped or list(self._columns)
        self._windows, samples = None, catalog.chosen
        if window:
            if steps is None:
                episodes = samples.without_steps().split_at(
                    np.concatenate([catalog.edges(key) for key in self._stepped])
                )
            else:
                rows = samples.values()
                episodes = Runs(self._first_step(rows), steps[rows])
            self._windows = Windows(episodes, window, stride, bool(window_pad))
            samples = self._windows.starts(parsed)

        main = max(self._stepped, key=lambda key: len(catalog.fields[key]))
        self._places = [(found.file, found.group) for found in catalog.fields[main]]
        self._place_edges = catalog.edges(main)
        counts = np.diff(samples.below(self._first_step(catalog.leaf_edges[mixture.leaf_edges])))
        self.layout = mixture.applied_to(self._lay_out(samples, window or 1), counts, epoch_samples)
        shapes = [(self._keys.index(key), c.row_shape, c.edges) for key, c in self._columns.items()]
        described: list[Any] = [*(part for shape in shapes for part in shape), *samples.for_digest()]
        if decode:
            described.append("decoded")
        self.identity = digest(*described, window)
        if window and not (type(given_window) is type(given_stride) is int):
            self._note_released_digests(digest(*described, given_window), given_window, given_stride)

    def _note_released_digests(self, identity: str, window: Any, stride: Any) -> None:
        """Version 1 of the saved state told NumPy's integers from Python's."""
        samples = copy.copy(self.layout.samples)
        samples.stride = stride
        layout = replace(self.layout, samples=samples, span=window)
        self._released_digests = {identity: self.identity, layout.fingerprint: self.layout.fingerprint}

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each field of categoricals or enums, the names that its codes index. The code -1 is missing."""
        return {key: field.categories for key, field in self._columns.items() if field.categories is not None}

    def _continue_categories(self, known: Mapping[str, list[Any]]) -> None:
        for key in known.keys() & self.categories.keys():
            self._columns[key].continue_categories(known[key])

    def _build_fields(self, catalog: Catalog, ragged_fields: Collection[str]) -> None:
        self._columns: dict[str, Field] = {}
        self._attributes: dict[str, tuple[Ints, np.ndarray]] = {}
        self._window_at: dict[str, int] = {}  # where the window's axis lies in a sample
        for key, found in catalog.fields.items():
            arrays = [item.value for item in found if isinstance(item.value, Array)]
            if not arrays:
                values = stack_attributes(found, bool(self.ragged), key in ragged_fields)
                self._attributes[key] = catalog.edges(key), values
                continue
            row, step = self._axes.of(next((array for array in arrays if array.nbytes), arrays[0]))
            axes = tuple(axis for axis in (row, step) if axis is not None)
            self._columns[key] = Field(arrays, axes, bool(self.ragged), key in ragged_fields)
            if step is not None:
                self._stepped.append(key)
                self._window_at[key] = step - (row is not None and row < step)
            elif self._axes.step is None:
                self._window_at[key] = row or 0

    def _gaps(self, key: str) -> Gaps:
        fill_values = fill_values_of(self._columns[key]) if key in self._columns else ()
        if self._windows is None or key not in self._window_at:
            return Gaps(fill_values=fill_values)
        axis = self._window_at[key]
        return Gaps(axis, "window_mask" if self._windows.pad else None, fill_values, window_first=axis == 0)

    def _ragged_keys(self) -> list[str]:
        attributes = [key for key, (_, values) in self._attributes.items() if is_ragged(values)]
        return [key for key, column in self._columns.items() if column.ragged] + attributes

    def _count_steps(self, catalog: Catalog) -> Ints | None:
        if self._axes.step is None:
            return None
        if not self._stepped:
            array = next(iter(self._columns.values())).arrays[0]
            raise array.error(f"its shape {array.shape} has no axis {self._axes.step} for steps. Check `window_axis`")
        counted = []
        for key in self._stepped:
            found, axis = catalog.fields[key], self._columns[key].axes[-1]
            counted.append(np.repeat(ints([item.value.shape[axis] for item in found]), catalog.counts[key]))
            if len(differing := np.flatnonzero(counted[-1] != counted[0])):
                row = differing[0]
                item = found[range_of(catalog.edges(key), row)]
                raise field_error(
                    item.file,
                    item.name,
                    f"it has {counted[-1][row]} steps along window_axis but {self._stepped[0]!r} has "
                    f"{counted[0][row]}. Set `fields` to arrays with equal numbers of steps",
                )
        return counted[0]

    def _lay_out(self, samples: Runs, span: int) -> Layout:
        stepped = [self._columns[key] for key in self._stepped]
        sample_bytes = sum(column.row_bytes * (span if column in stepped else 1) for column in self._columns.values())
        padded = [field for field in stepped if self.ragged or is_padded(field)]
        length_of = RowSizes(padded) if padded else None
        return Layout(samples, tuple(c.chunking(span) for c in stepped), span, sample_bytes, length_of=length_of)

    def _first_step(self, rows: Ints) -> Ints:
        return rows if self._row_edges is None else self._row_edges[rows]

    def _row_of(self, steps: Ints) -> Ints:
        return steps if self._row_edges is None else range_of(self._row_edges, steps)

    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        starts = self.layout.samples.at(samples)
        if self._windows is None:
            return {key: Request(field, starts) for key, field in self._columns.items()}
        valid = self._windows.valid(starts)
        rows = self._row_of(starts)
        return {
            key: Request(field, starts, self._windows.length, valid) if key in self._window_at else Request(field, rows)
            for key, field in self._columns.items()
        }

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        if self._windows is None and not self._attributes:
            return values
        starts = self.layout.samples.at(samples)
        made = {key: self._with_window_axis(key, stored) for key, stored in values.items()}
        rows = self._row_of(starts)
        made |= {key: stored[range_of(edges, rows)] for key, (edges, stored) in self._attributes.items()}
        made = {key: made[key] for key in self._keys}
        valid = None if self._windows is None else self._windows.valid(starts)
        if self._windows is not None and valid is not None:
            made["window_mask"] = np.arange(self._windows.length) < valid[:, None]
        return made

    def _with_window_axis(self, key: str, values: np.ndarray) -> np.ndarray:
        """A window's steps come first as they are read, and go where the file has them."""
        if self._windows is None or key not in self._window_at:
            return values
        if self._columns[key].ragged:
            return _stack_steps(values, self._window_at[key])
        return np.ascontiguousarray(np.moveaxis(values, 1, 1 + self._window_at[key]))

    def locate(self, index: int) -> Location:
        step = self.layout.samples.at(self._checked([index]))
        row = self._row_of(step)
        place = int(range_of(self._place_edges, row)[0])
        within = step - self._first_step(row) if self._axes.row is None else row - self._place_edges[place]
        return Location(*self._places[place], int(within[0]))

    def units(self, split_by: str) -> Units:
        edges, names = self._place_edges, [place[: 1 + (split_by == "group")] for place in self._places]
        numbers: dict[tuple[str | None, ...], int] = {}
        owners = ints([numbers.setdefault(name, len(numbers)) for name in names])
        if split_by == "group" and not any(group for _, group in self._places):
            if self._row_edges is None:
                raise ValueError("split_by='group' needs a `*` in `fields`, or windows along trajectories.")
            owners = np.arange(len(self._row_edges) - 1)
            edges = np.append(owners, len(owners))
        edges = self.layout.samples.below(self._first_step(edges))
        return Units(distinct(edges), np.unique(owners[np.diff(edges) > 0], return_inverse=True)[1])

    def _balance(self, key: str) -> None:
        """Draw each value of this field equally often in training. A window counts by its first step."""
        if key not in self._keys:
            raise ValueError(f"balance={key!r} is not among the fields: {listed(self._keys)}.")
        if self.layout.sources:
            raise ValueError(
                "`balance` and a source's `weight` or `share` both say how often rows are drawn. Keep one."
            )
        if len(self) > MAX_BALANCED:
            raise ValueError(f"`balance` supports {MAX_BALANCED} samples, not {len(self)}. Use `weight` on sources.")
        steps = self.layout.samples.at(np.arange(len(self)))
        if key in self._attributes:
            edges, values = self._attributes[key]
            labels = as_labels(key, values[range_of(edges, self._row_of(steps))])
        else:
            labels = read_labels(key, self._columns[key], steps if key in self._stepped else self._row_of(steps))
        self.layout = replace(self.layout, classes=classes_of(key, labels, key in self.categories))

    def sample_shapes(self) -> str:
        shapes = {}
        for key, column in self._columns.items():
            shape = list(column.row_shape)
            if self._windows and key in self._window_at:
                shape.insert(self._window_at[key], self._windows.length)
            shapes[key] = f"{describe(column.value_dtype)} {'ragged, as ' * column.ragged}{tuple(shape)}"
        for key, (_, values) in self._attributes.items():
            first = values[0] if is_ragged(values) else values[0, ...]
            shapes[key] = f"{describe(first.dtype)} {'ragged, as ' * is_ragged(values)}{first.shape}"
        return ", ".join(f"{key!r} {shapes[key]}" for key in self._keys)


def _stack_steps(steps: np.ndarray, axis: int) -> np.ndarray:
    """One object for each window instead of one for each step. A window's steps share a shape."""
    windows = np.empty(len(steps), object)
    for at, window in enumerate(steps):
        windows[at] = np.stack(list(window), axis)
    return windows


class HDF5Dataset(ArrayDataset):
    __doc__ = ArrayDataset.__doc__


class NPZDataset(ArrayDataset):
    __doc__ = ArrayDataset.__doc__
