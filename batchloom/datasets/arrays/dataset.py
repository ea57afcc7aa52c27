"""Samples that are rows, or windows of rows, of named arrays."""

import copy
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import astuple, replace
from functools import reduce
from typing import Any, Literal, Self

import numpy as np

from batchloom.config_values import plain
from batchloom.datasets.arrays.attributes import stack_attributes
from batchloom.datasets.arrays.balance import as_labels, classes_of, read_labels
from batchloom.datasets.arrays.catalog import Axes, Catalog, catalog_of
from batchloom.datasets.arrays.field_specs import names_steps
from batchloom.datasets.arrays.patching import cut_fields, patch_layout
from batchloom.datasets.arrays.row_choice import chosen_rows, concatenated_rows
from batchloom.datasets.arrays.row_locator import RowLocator, steps_of_trajectories
from batchloom.datasets.arrays.row_values import RowValues
from batchloom.datasets.arrays.sample_field import SampleField, SamplePositions, stepped_chunkings
from batchloom.datasets.arrays.timeline import Reach, Timeline
from batchloom.datasets.base import LaidOutDataset, Location
from batchloom.datasets.collation import Samples, is_ragged
from batchloom.datasets.containers import using_storage
from batchloom.datasets.gaps import Gaps, fill_values_of
from batchloom.datasets.lengths import RowSizes, is_padded
from batchloom.datasets.mixture import mixture_of
from batchloom.datasets.patches import Patches, PatchOptions, checked_patch
from batchloom.datasets.sources import parse_source
from batchloom.errors import check_choice, check_integer, listed
from batchloom.formats.dtypes import describe
from batchloom.io.store import Store
from batchloom.ranges import Ints, distinct, range_of
from batchloom.reading.direct import read_request
from batchloom.reading.field import Field, Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.splits import SplitUnits

MAX_BALANCED = 2**30  # each sample's class is kept in memory


def check_array_options(
    row_axis: object,
    ragged: object,
    window: object,
    stride: object,
    window_axis: object,
    window_pad: object,
    has_steps: bool,
) -> None:
    check_integer("row_axis", row_axis, least=None, optional=True)
    check_choice("ragged", ragged, (None, "pad", "list"))
    check_integer("window", window, optional=True)
    check_integer("stride", stride)
    check_integer("window_axis", window_axis, least=None)
    check_choice("window_pad", window_pad, (None, "edge"))
    if window is None and (window_pad is not None or (not has_steps and (stride, window_axis) != (1, 0))):
        raise ValueError(
            "`stride`, `window_axis` and `window_pad` describe windows. Set `window` too; "
            "the first two also go with a field's `steps`."
        )


class ArrayDataset(LaidOutDataset):
    """Rows of arrays in HDF5, NPZ or NPY files. `dataset[i]` is a dict of NumPy values.

    Args:
        source: A path, folder, glob, list file, list of sources, or mapping with `path` or `join`.
        fields: Array paths, or a mapping of batch key to path, list of paths or options such as `steps` and
            `select`. By default, every top-level array.
        row_axis: The axis of the samples. None makes each file or match of `*` one sample.
        ragged: "pad" or "list" allows samples that differ in shape.
        ragged_fields: Keys to pad or list even where their shapes agree, so that batches match another source's.
        window: Makes a sample of this many consecutive steps along `window_axis`, every `stride`.
        window_pad: "edge" starts a window at every stride, repeats the last step, and adds `window_mask`.
        epoch_samples: The length of a training epoch, where sources have a `share`. By default, all their samples.
        decode: Whether to apply netCDF's packing, fill values and time units. Left out, it warns where there are any.
        patch: Cuts each sample into boxes of this shape over its last axes, and adds `patch_origin`.
        patch_stride: From one patch to the next along each axis. By default, `patch`.
        patch_jitter: In training, move each patch by up to half a stride each way.
        split: What `{split}` stands for in paths.
        storage_options: For fsspec, where the source has URLs.
        cache_dir: A local folder that keeps indexes and fetched bytes, for all ranks of a node and for later runs.
        cache_limit: The most that it holds: bytes, or a string like "200GiB". By default, half the free space.
        cache_decoded: Keep decoded rows there too. They then read and shuffle as uncompressed rows do.
    """

    def __init__(
        self,
        source: Any,
        fields: Sequence[str] | Mapping[str, Any] | None = None,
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
        patch: Sequence[int] | None = None,
        patch_stride: Sequence[int] | int | None = None,
        patch_jitter: bool = False,
        split: str = "train",
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Any = None,
        cache_limit: int | str | None = None,
        cache_decoded: bool = False,
    ) -> None:
        if ragged_fields and not ragged:
            raise ValueError("`ragged_fields` needs `ragged`. Set it to 'pad' or 'list'.")
        has_steps = names_steps(plain(source), plain(fields))
        check_array_options(row_axis, ragged, window, stride, window_axis, window_pad, has_steps)
        patch_options = checked_patch(plain(patch), plain(patch_stride), patch_jitter)
        self.ragged = ragged
        self._window = None if window is None else int(window)
        self._window_pad = window_pad
        with using_storage(storage_options, cache_dir, cache_limit, cache_decoded):
            parsed = parse_source(source, split, fields)
            mixture = mixture_of(parsed)
            along_other_axis = (window or has_steps) and window_axis != row_axis
            catalog = catalog_of(parsed, Axes(row_axis, window_axis if along_other_axis else None), split, decode)
        self._catalog = catalog.emptied()
        self._chosen = chosen_rows(catalog)
        self._keys = list(catalog.specs)
        self._build_fields(catalog, ragged_fields)
        samples = self._find_samples(catalog, int(stride), has_steps)
        volume_shapes = None
        if patch_options is not None:
            volumes = SamplePositions(self._timeline, samples.values())
            volume_shapes = cut_fields(list(self._readers.values()), volumes, patch_options)
        self._open_fields(patch_options, ragged_fields)

        source_edges = self._timeline.first_step(catalog.leaf_edges[mixture.leaf_edges])
        counts = np.diff(samples.below(source_edges))
        self._samples = samples  # the step of each, or with patches of each volume
        self.layout = mixture.applied_to(self._lay_out(has_steps), counts, epoch_samples)
        described = self._described(catalog)
        self.identity = digest(*described, self._window)
        if window and not (type(window) is type(stride) is int):
            self._note_released_digests(digest(*described, window), window, stride)
        self._volume_layout = self.layout
        self._volume_identity = self.identity
        self._evaluation_patch = patch_options
        if patch_options is not None and volume_shapes is not None:
            self._cut(Patches(volume_shapes, patch_options))

    def _described(self, catalog: Catalog) -> list[Any]:
        """What identifies the data, apart from `window`. An option that is left out adds nothing."""
        described: list[Any] = []
        for key, field in self._columns.items():
            described += self._keys.index(key), field.row_shape, field.edges
        described += self._samples.for_digest()
        if catalog.decode:
            described.append("decoded")
        options = [spec.options for spec in catalog.specs.values()]
        if any(options):
            described += options, self._samples.stride
        if self._concatenates:
            described += self._timeline.episodes.for_digest()
        return described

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
            for field in self._readers[key].stored_fields.values():
                field.continue_categories(known[key])

    def _build_fields(self, catalog: Catalog, ragged_fields: Collection[str]) -> None:
        array_keys = catalog.array_keys()
        self._axes = catalog.axes
        with_rows = [key for key in array_keys if not catalog.specs[key].static]
        if all(self._axes.for_field(catalog.specs[key]).coincide(catalog.fields[key][0]) for key in with_rows):
            self._axes = Axes(self._axes.row)
        self._readers = {key: catalog.sample_field(key, self._axes) for key in array_keys}
        self._attributes: dict[str, tuple[Ints, np.ndarray]] = {}
        for key, spec in catalog.specs.items():
            if key not in self._readers:
                may_be_ragged = bool(self.ragged) or spec.pad is not None
                values = stack_attributes(catalog.fields[key], may_be_ragged, key in ragged_fields)
                self._attributes[key] = catalog.edges(key), values
        pads = {key: spec.pad for key, spec in catalog.specs.items()}
        self.pad_values = {key: pad for key, pad in pads.items() if isinstance(pad, int | float)}
        for key in with_rows:
            self._give_steps(self._readers[key])

    def _give_steps(self, reader: SampleField) -> None:
        array = reader.named_array
        row, step = self._axes.for_field(reader.spec).of(array)
        if step is not None:
            window_at = step - 1 if row is not None and row < step else step
            reader.take_steps(self._window, self._window_pad, window_at)
        elif self._axes.step is None:  # rows are the steps
            reader.take_steps(self._window, self._window_pad, row or 0)
        elif reader.spec.steps is not None:
            raise array.error(f"its shape {array.shape} has no axis {self._axes.step} for `steps`. Check `window_axis`")

    @property
    def _stepped(self) -> list[SampleField]:
        return [reader for reader in self._readers.values() if reader.has_steps]

    def _find_samples(self, catalog: Catalog, stride: int, has_steps: bool) -> Runs:
        """The step of each sample."""
        self._timeline = Timeline(self._count_steps(catalog))
        self._places = RowLocator(catalog, [reader.key for reader in self._stepped], self._axes, self._timeline)
        concatenated = concatenated_rows(catalog.source, catalog)
        self._concatenates = bool(len(concatenated)) and bool(self._window or has_steps)
        if not (self._window or has_steps):
            return self._chosen
        if self._concatenates and self._axes.step is not None and self._axes.row is not None:
            raise ValueError(
                "concatenate=True makes one episode of a source's files, but here each row is an episode of its own. "
                "Set `window_axis` to `row_axis`, or `row_axis` to None."
            )
        array_edges = np.concatenate([catalog.edges(reader.key) for reader in self._stepped])
        self._timeline.cut_episodes(self._chosen, array_edges, concatenated)
        unpadded = {reader.key: reader.reach for reader in self._stepped if reader.pad is None}
        inside = reduce(Reach.union, unpadded.values(), Reach())
        window = None if has_steps else self._window
        return self._timeline.samples(inside, stride, catalog.source, window, list(unpadded))

    def _count_steps(self, catalog: Catalog) -> Ints | None:
        """For each row, if rows are trajectories."""
        if self._axes.step is None:
            return None
        if not self._stepped:
            array = next(iter(self._readers.values())).first_array
            raise array.error(f"its shape {array.shape} has no axis {self._axes.step} for steps. Check `window_axis`")
        return steps_of_trajectories(catalog, self._stepped)

    def _open_fields(self, patch: PatchOptions | None, ragged_fields: Collection[str]) -> None:
        opened: dict[Hashable, Field] = {}
        for key, reader in self._readers.items():
            reader.open(patch.shape if patch else (), bool(self.ragged), key in ragged_fields, opened)
        self._columns = {key: reader.main for key, reader in self._readers.items()}
        added = {reader.mask_key: f"The `pad` of {key!r}" for key, reader in self._readers.items() if reader.mask_key}
        added |= {"window_mask": "window_pad"} if self._window_pad else {}
        added |= {"patch_origin": "patch"} if patch else {}
        for key in filter(added.__contains__, self._keys):
            raise ValueError(f"{added[key]} adds {key!r}, which is also a field. Rename it in `fields`.")

    def _lay_out(self, has_steps: bool) -> Layout:
        readers = self._stepped
        span = reduce(Reach.union, (reader.reach for reader in readers), Reach()).span
        stored = [field for reader in readers for field in reader.stored_fields.values()]
        chunkings = (
            stepped_chunkings(readers, self._samples.stride) if has_steps else [f.chunking(span) for f in stored]
        )
        padded = [field for field in stored if self.ragged or is_padded(field)]
        sample_bytes = sum(reader.sample_bytes for reader in self._readers.values())
        return Layout(
            self._samples, tuple(chunkings), span, sample_bytes, length_of=RowSizes(padded) if padded else None
        )

    def _cut(self, patches: Patches) -> None:
        self.patches = patches
        self.layout = patch_layout(self._volume_layout, list(self._readers.values()), patches)
        self.identity = digest(self._volume_identity, patches.volume_shapes, astuple(patches.options))

    def _for_evaluation(self) -> Self:
        """The same volumes on the grid of evaluation."""
        assert self.patches is not None and self._evaluation_patch is not None
        evaluated = copy.copy(self)
        evaluated._cut(Patches(self.patches.volume_shapes, self._evaluation_patch))
        return evaluated

    def _uncut(self) -> Self:
        """With a sample for each volume. It serves to divide them, and cannot be read."""
        volumes = copy.copy(self)
        volumes.patches = None
        volumes.layout = self._volume_layout
        return volumes

    def _fields(self) -> list[Field]:
        return list(
            dict.fromkeys(field for reader in self._readers.values() for field in reader.stored_fields.values())
        )

    def _gaps(self, key: str) -> Gaps:
        reader = self._readers.get(key)
        if reader is None:
            return Gaps()
        fill_values = fill_values_of(*reader.stored_fields.values())
        stack_axis = reader.spec.stack_axis
        if stack_axis is not None:
            step_axes = int(reader.step_axis is not None)
            stack_axis = step_axes + stack_axis % (len(reader.shape) - step_axes)
        if reader.offsets is None:
            return Gaps(fill_values=fill_values, stack_axis=stack_axis)
        mask = reader.mask_key or ("window_mask" if reader.pad else None)
        first = reader.step_axis == 0
        has_window = reader.spec.steps is None
        window_first = first and has_window and stack_axis is None
        return Gaps(reader.step_axis, mask, fill_values, window_first, first and not has_window, stack_axis)

    def _ragged_keys(self) -> list[str]:
        attributes = [key for key, (_, values) in self._attributes.items() if is_ragged(values)]
        return [key for key, column in self._columns.items() if column.ragged] + attributes

    def _moment(self, samples: Ints, rng: Draws) -> SamplePositions:
        if self.patches is None:
            return SamplePositions(self._timeline, self._samples.at(samples))
        volumes, origins = self.patches.place(samples, rng)
        return SamplePositions(self._timeline, self._samples.at(volumes), origins)

    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        moment = self._moment(samples, rng)
        requests: dict[str, Request] = {}
        for reader in self._readers.values():
            requests |= reader.request(moment)
        return requests

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        moment = self._moment(samples, rng)
        made: Samples = {}
        for key in self._keys:
            if key in self._readers:
                made |= self._readers[key].assemble(values, moment)
            else:
                edges, stored = self._attributes[key]
                made[key] = stored[range_of(edges, moment.rows)]
        if self._window and self._window_pad:
            made["window_mask"] = moment.real(np.arange(self._window))
        if moment.origins is not None:
            made["patch_origin"] = moment.origins
        return made

    def _step_of(self, samples: Ints) -> Ints:
        return self._samples.at(samples if self.patches is None else range_of(self.patches.edges, samples))

    def locate(self, index: int) -> Location:
        """Where rows are trajectories, `row` is the trajectory, and the result's `step` is the sample's step in it."""
        return self._places.locate(self._step_of(self._checked([index])))

    def units(self, split_by: Any) -> SplitUnits:
        if isinstance(split_by, Mapping):
            return self._units_by_value(split_by["field"])
        return self._units_of_rows(*self._places.owners(split_by))

    def _units_by_value(self, name: str) -> SplitUnits:
        classes = RowValues(self._catalog.probe(self._catalog.source, [name]), name).classes(self._chosen)
        changes = np.flatnonzero(np.diff(classes, prepend=-1))
        return self._units_of_rows(np.append(self._chosen.at(changes), self._chosen.stops[-1]), classes[changes])

    def _units_of_rows(self, row_edges: Ints, owners: Ints) -> SplitUnits:
        edges = self._samples.below(self._timeline.first_step(row_edges))
        return SplitUnits(distinct(edges), np.unique(owners[np.diff(edges) > 0], return_inverse=True)[1])

    def _values_of(self, key: str, samples: Ints, store: Store) -> np.ndarray:
        """Of one key that is read from arrays, without reading the others."""
        moment = self._moment(samples, Draws(0, 0, samples, training=False))
        reader = self._readers[key]
        values = {name: read_request(request, store) for name, request in reader.request(moment).items()}
        return reader.assemble(values, moment)[key]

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
        moment = SamplePositions(self._timeline, self._step_of(np.arange(len(self))))
        if key in self._attributes:
            edges, values = self._attributes[key]
            labels = as_labels(key, values[range_of(edges, moment.rows)])
        else:
            labels = read_labels(self._readers[key], moment)
        self.layout = replace(self.layout, classes=classes_of(key, labels, key in self.categories))

    def sample_shapes(self) -> str:
        shapes = {key: (reader.dtype, reader.main.ragged, reader.shape) for key, reader in self._readers.items()}
        for key, (_, values) in self._attributes.items():
            first = values[0] if is_ragged(values) else values[0, ...]
            shapes[key] = first.dtype, is_ragged(values), first.shape
        described = ((key, *shapes[key]) for key in self._keys)
        return ", ".join(
            f"{key!r} {describe(dtype)} {'ragged, as ' if ragged else ''}{shape}"
            for key, dtype, ragged, shape in described
        )


class HDF5Dataset(ArrayDataset):
    __doc__ = ArrayDataset.__doc__


class NPZDataset(ArrayDataset):
    __doc__ = ArrayDataset.__doc__
