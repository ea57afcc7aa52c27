"""`ArrayDataset`, and its other names `HDF5Dataset` and `NPZDataset`."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any, Literal, Self

import numpy as np

from batchloom.config_values import plain
from batchloom.datasets.arrays.attributes import AttributeField
from batchloom.datasets.arrays.catalog import Axes, Catalog
from batchloom.datasets.arrays.episodes import SplitRole, find_samples, pad_later_targets
from batchloom.datasets.arrays.field_draft import FieldDraft
from batchloom.datasets.arrays.field_specs import uses_steps
from batchloom.datasets.arrays.layouts import patch_layout, row_layout
from batchloom.datasets.arrays.lookup import FieldLookup
from batchloom.datasets.arrays.overhangs import Overhang
from batchloom.datasets.arrays.patching import cut_fields, pad_small_volumes
from batchloom.datasets.arrays.row_choice import chosen_rows
from batchloom.datasets.arrays.row_locator import RowLocator
from batchloom.datasets.arrays.row_values import MAX_BALANCED, as_labels, classes_of, read_labels
from batchloom.datasets.arrays.sample_field import Gaps, OpenedFields, SampleField, gaps_of
from batchloom.datasets.arrays.steps import Reach, SamplePositions, WindowOptions, overall_reach
from batchloom.datasets.arrays.units import UnitFields, Units
from batchloom.datasets.base import LaidOutDataset, Location, StoredSteps, fixed_draws
from batchloom.datasets.collation import Samples
from batchloom.datasets.patches import Patches, PatchOptions, checked_patch
from batchloom.datasets.sources import mixture_of, parse_source
from batchloom.errors import DataError, check_choice, check_integer, listed
from batchloom.formats.dtypes import describe
from batchloom.formats.members import digests_of_names
from batchloom.ranges import Ints, range_of
from batchloom.reading.direct import read_request
from batchloom.reading.field import Field, Request
from batchloom.released import released_digests
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.splits import SplitUnits
from batchloom.storage.settings import using_storage
from batchloom.storage.store import Store


def check_array_options(
    row_axis: object,
    ragged: object,
    window: object,
    stride: object,
    window_axis: object,
    window_pad: object,
    has_steps: bool,
) -> None:
    """Refuse bad options before any file is opened. `has_steps` says whether any field has `steps`."""
    check_integer("row_axis", row_axis, least=None, optional=True)
    check_choice("ragged", ragged, (None, "pad", "list"))
    check_integer("window", window, optional=True)
    check_integer("stride", stride)
    check_integer("window_axis", window_axis, least=None)
    check_choice("window_pad", window_pad, (None, "edge"))

    sets_step_options = stride != 1 or window_axis != 0
    needs_window = window_pad is not None or (sets_step_options and not has_steps)
    if needs_window and window is None:
        raise ValueError(
            "`stride`, `window_axis` and `window_pad` describe windows. Set `window` too; "
            "the first two also go with a field's `steps`."
        )


class ArrayDataset(LaidOutDataset):
    """The rows, windows or patches of arrays in any supported format.

    Give it to a `Loader`, or index it: `dataset[i]` is a dict of NumPy values. It holds no open file until it is read,
    and can be pickled. Each file's format is told from its content, so a source may mix formats.

    Args:
        source: A path, folder, glob, list file, list of sources, or mapping with `path` or `join`.
        fields: Array paths, or a mapping of batch key to path, list of paths or options such as `steps` and
            `select`. By default, every top-level array.
        row_axis: The axis of the samples. None makes each file or match of `*` one sample.
        ragged: Allows samples that differ in shape. "pad" pads each batch to its largest, and "list" gives lists.
        ragged_fields: Keys to pad or list even where their shapes agree, so that batches match another source's.
        window: Makes a sample of this many consecutive steps.
        stride: The steps from one sample to the next, with `window` or a field's `steps`.
        window_axis: The axis of the steps. If it is not `row_axis`, each row is a trajectory of steps.
        window_pad: "edge" starts a window at every stride, repeats the last step, and adds `window_mask`.
        epoch_samples: The length of a training epoch, where sources have a `share`. By default, all their samples.
        decode: False leaves netCDF's packing, fill values and time units unapplied.
        align: False reads files as stored, without comparing their coordinates, dimensions, times, genes and names.
        patch: Cuts each sample into boxes of this shape over its last axes, and adds `patch_origin`.
        patch_stride: The distance from one patch to the next along each axis. By default, `patch`.
        patch_jitter: In training, move each patch by up to half a stride each way.
        split: What `{split}` stands for in paths.
        storage_options: For fsspec, where the source has URLs.
        cache_dir: A local folder that keeps indexes and fetched bytes, for all ranks of a node and for later runs.
        cache_limit: The most that folder holds: bytes, or a string like "200GiB". By default, half the free space.
        cache_decoded: Keep decoded rows there too. They then read and shuffle as uncompressed rows do.
        role: A DataModule sets it, to say what the split is for.

    Raises:
        DataError: If a file is damaged, lacks a field, or has fields that do not line up.
        ValueError: If an option is not valid.

    Example:
        >>> import h5py
        >>> import numpy as np
        >>> from batchloom import ArrayDataset
        >>> with h5py.File("signals.h5", "w") as file:
        ...     file["signal"] = np.arange(12, dtype="float32").reshape(6, 2)
        ...     file["label"] = np.arange(6)
        >>> with ArrayDataset("signals.h5", fields={"x": "signal", "y": "label"}) as dataset:
        ...     print(dataset)
        ...     print(dataset[1]["x"])
        ArrayDataset(6 samples: 'x' float32 (2,), 'y' int64 ())
        [2. 3.]
        >>> ArrayDataset("signals.h5", fields=["signal"], window=4)
        ArrayDataset(3 samples: 'signal' float32 (4, 2))
    """

    _small_volume: DataError | None = None  # what to raise in training, where no volume is padded to a patch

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
        align: bool = True,
        patch: Sequence[int] | None = None,
        patch_stride: Sequence[int] | int | None = None,
        patch_jitter: bool = False,
        split: str = "train",
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Any = None,
        cache_limit: int | str | None = None,
        cache_decoded: bool = False,
        role: SplitRole | None = None,
    ) -> None:
        # Check the options.
        trains = role is not None and split == "train"
        role = role or SplitRole()
        if ragged_fields and not ragged:
            raise ValueError("`ragged_fields` needs `ragged`. Set it to 'pad' or 'list'.")
        has_steps = uses_steps(plain(source), plain(fields))
        check_array_options(
            row_axis=row_axis,
            ragged=ragged,
            window=window,
            stride=stride,
            window_axis=window_axis,
            window_pad=window_pad,
            has_steps=has_steps,
        )
        patch_options = checked_patch(plain(patch), plain(patch_stride), patch_jitter)
        self.ragged = ragged
        self._window = WindowOptions(
            length=None if window is None else int(window), stride=int(stride), pad=window_pad, has_steps=has_steps
        )

        # Find the arrays, and the rows of them that the sources choose.
        has_step_axis = self._window.takes_steps and window_axis != row_axis
        axes = Axes(row=row_axis, step=window_axis if has_step_axis else None)
        with using_storage(storage_options, cache_dir, cache_limit, cache_decoded):
            parsed_source = parse_source(source, split, fields)
            mixture = mixture_of(parsed_source)
            self._lookup = FieldLookup(parsed_source, axes, split, decode, align, role.labels)
        catalog = self._lookup.catalog
        self._chosen_rows = chosen_rows(catalog, self._lookup)
        unit_fields = UnitFields(self._lookup, self._chosen_rows)
        unit_runs = unit_fields.runs_if_present(role.unit_field) if self._window.takes_steps else None
        self._prepare_catalog(catalog)
        if role.predicts and has_steps:
            pad_later_targets(catalog, self._window.length)

        # Work out what each key takes of its arrays, and which samples there are.
        axes = catalog.distinct_axes()
        self._keys = list(catalog.specs)
        self.pad_values = {key: spec.pad_number for key, spec in catalog.specs.items() if spec.pad_number is not None}
        drafts = [FieldDraft(catalog, key, axes, self._window, bool(ragged)) for key in catalog.array_keys()]
        self._attribute_fields = self._read_attributes(catalog, ragged_fields)
        per_step = [draft for draft in drafts if draft.per_step]
        unit_edges = None if unit_runs is None else unit_runs.row_edges
        self._timeline, self._sample_steps, overhangs, episode_edges = find_samples(
            self._lookup, axes, drafts, self._chosen_rows, self._window, unit_edges, needs_all=role.predicts
        )
        self._lookup.forget_fields()
        self._locator = RowLocator(catalog, [draft.key for draft in per_step], axes, self._timeline)

        patches = None
        if patch_options is not None:
            if overhangs:
                raise ValueError(f"`patch` needs arrays of equal length, but {listed(overhangs)} have more steps.")
            volumes = SamplePositions(self._timeline, self._sample_steps.values())
            patches = Patches(cut_fields(drafts, volumes, patch_options), patch_options)
            self._small_volume = pad_small_volumes(drafts, volumes, patches)
            if self._small_volume is not None and trains:
                raise self._small_volume

        self._sample_fields = self._open_fields(drafts, ragged_fields, overhangs)
        self._units = Units(unit_fields, self._locator, self._timeline, self._sample_steps, self._reach, episode_edges)
        self._main_fields = {key: field.stack.main for key, field in self._sample_fields.items()}
        self._check_added_keys(has_patches=patches is not None)

        # Describe the samples to the shuffle and to checkpoints.
        layout = row_layout(list(self._sample_fields.values()), self._sample_steps, has_steps, bool(ragged))
        part_edges = self._samples_before(catalog.leaf_edges[mixture.leaf_edges])
        self.layout = mixture.applied_to(layout, np.diff(part_edges), epoch_samples)
        self._set_identity(catalog, window, stride)

        # With patches, the samples so far are whole volumes.
        self._volume_layout = self.layout
        self._volume_identity = self.identity
        self._evaluation_patch: PatchOptions | None = patch_options
        if patches is not None:
            self._cut_into(patches)

    # Reading.

    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        """Name the stored rows that these samples need. See `Dataset.request`."""
        if self._small_volume is not None and rng.training:
            raise copy.copy(self._small_volume)
        positions = self._positions(samples, rng)
        requests: dict[str, Request] = {}
        for field in self._sample_fields.values():
            requests |= field.request(positions)
        return requests

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        """Make each key from the rows that were read, and add masks and origins. See `Dataset.assemble`."""
        positions = self._positions(samples, rng)
        assembled: Samples = {}
        for key in self._keys:
            if key in self._sample_fields:
                assembled |= self._sample_fields[key].assemble(values, positions)
            else:
                assembled[key] = self._attribute_fields[key].at(positions.rows)

        if self._small_volume is not None and self.patches is not None:
            shapes = self.patches.volume_shapes[range_of(self.patches.edges, samples)]
            for key, field in self._sample_fields.items():
                if field.is_cut:
                    assembled[key] = field.padded_past(shapes, assembled[key])
        if self._window.length and self._window.pad:
            assembled["window_mask"] = positions.in_episode(np.arange(self._window.length))
        if positions.origins is not None:
            assembled["patch_origin"] = positions.origins
        return assembled

    def passes_through(self, name: str) -> bool:
        """Whether a key is rows as they are read: not selected, stacked or padded. See `Dataset.passes_through`."""
        return self._small_volume is None and name in self._sample_fields and self._sample_fields[name].passes_through

    def _positions(self, samples: Ints, rng: Draws) -> SamplePositions:
        if self.patches is None:
            return SamplePositions(self._timeline, self._sample_steps.at(samples))
        volumes, origins = self.patches.locate_jittered(samples, rng)
        return SamplePositions(self._timeline, self._sample_steps.at(volumes), origins)

    def _values_of(self, key: str, samples: Ints, store: Store) -> np.ndarray:
        """Read one key of these samples, without the other keys. It must come from arrays, not from an attribute."""
        positions = self._positions(samples, fixed_draws(samples))
        field = self._sample_fields[key]
        values = {name: read_request(request, store) for name, request in field.request(positions).items()}
        return field.assemble(values, positions)[key]

    # What the samples are.

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each categorical, enum or column of text, the names that its codes index. The code -1 means missing."""
        fields: dict[str, Field | AttributeField] = {**self._main_fields, **self._attribute_fields}
        return {key: field.categories for key, field in fields.items() if field.categories is not None}

    def locate(self, index: int) -> Location:
        """The `file`, `group` and `row` of a sample, by the number that `return_index` gives.

        Where each row is a trajectory, `row` is the trajectory, and the result also has the sample's `step` in it.
        """
        return self._locator.locate(self._steps_of(self._checked([index])))

    def sample_shapes(self) -> str:
        """The keys, types and shapes of a sample as one line of text, which `repr` shows."""
        fields: dict[str, SampleField | AttributeField] = {**self._sample_fields, **self._attribute_fields}
        descriptions = []
        for key in self._keys:
            field = fields[key]
            shape = f"ragged, as {field.shape}" if field.ragged else field.shape
            descriptions.append(f"{key!r} {describe(field.dtype)} {shape}")
        return ", ".join(descriptions)

    def _steps_of(self, samples: Ints) -> Ints:
        """The step of each sample, or of its volume if it is a patch."""
        if self.patches is not None:
            samples = range_of(self.patches.edges, samples)
        return self._sample_steps.at(samples)

    def _samples_before(self, rows: Ints) -> Ints:
        """For each of these rows, how many samples (or volumes) start before it."""
        return self._sample_steps.below(self._timeline.first_step(rows))

    def _fields(self) -> list[Field]:
        stored = [stored for field in self._sample_fields.values() for stored in field.stack.by_request.values()]
        return list(dict.fromkeys(stored))

    def _stored_steps(self) -> StoredSteps:
        per_step = [field for field in self._sample_fields.values() if field.per_step and not field.overhang]
        stored = dict.fromkeys(stored for field in per_step for stored in field.stack.by_request.values())
        return StoredSteps(list(stored), self._timeline.episodes if self._window.takes_steps else self._chosen_rows)

    @property
    def _reach(self) -> Reach:
        return overall_reach(field.reach for field in self._sample_fields.values())

    @property
    def _labels(self) -> dict[str, Any]:
        """The coordinates and genes of its fields, as plain values."""
        return self._lookup.catalog.labels

    def _gaps(self, key: str) -> Gaps:
        """What in the samples of this key is padding or fill values."""
        if key not in self._sample_fields:
            return Gaps()
        return gaps_of(self._sample_fields[key])

    def _ragged_keys(self) -> list[str]:
        fields: dict[str, SampleField | AttributeField] = {**self._sample_fields, **self._attribute_fields}
        return [key for key, field in fields.items() if field.ragged]

    # Splitting.

    def units(self, split_by: Any) -> SplitUnits:
        """The sets of samples that `split_by` keeps together: "group", "file", or a mapping that names a `field`."""
        return self._units.of(split_by)

    def _for_evaluation(self) -> Self:
        """A copy that cuts the same volumes on the grid of evaluation."""
        assert self.patches is not None and self._evaluation_patch is not None
        evaluation = copy.copy(self)
        evaluation._cut_into(Patches(self.patches.volume_shapes, self._evaluation_patch))
        return evaluation

    def _uncut(self) -> Self:
        """A copy with one sample for each volume. It serves to divide the volumes, and cannot be read."""
        volumes = copy.copy(self)
        volumes.patches = None
        volumes.layout = self._volume_layout
        return volumes

    # Options that a DataModule applies before anything is read.

    def _continue_categories(self, known: Mapping[str, list[Any]]) -> None:
        """Give each key's categories the codes that they have in another dataset, whose `categories` are `known`."""
        for key in known.keys() & self.categories.keys():
            field = self._attribute_fields.get(key) or self._sample_fields[key].stack
            field.continue_categories(known[key])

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

        positions = SamplePositions(self._timeline, self._steps_of(np.arange(len(self))))
        if key in self._attribute_fields:
            labels = as_labels(key, self._attribute_fields[key].at(positions.rows))
        else:
            labels = read_labels(self._sample_fields[key], positions)
        classes = classes_of(key, labels, are_codes=key in self.categories)
        self.layout = replace(self.layout, classes=classes)

    # The steps of the constructor.

    def _prepare_catalog(self, catalog: Catalog) -> None:
        """A subclass may replace arrays in the catalog here, by others with the same rows."""

    def _read_attributes(self, catalog: Catalog, ragged_fields: Collection[str]) -> dict[str, AttributeField]:
        attributes = {}
        for key in catalog.attribute_keys():
            may_be_ragged = bool(self.ragged) or catalog.specs[key].pad is not None
            attributes[key] = AttributeField(catalog, key, may_be_ragged, always_ragged=key in ragged_fields)
        return attributes

    def _open_fields(
        self, drafts: Sequence[FieldDraft], ragged_fields: Collection[str], overhangs: Mapping[str, Overhang]
    ) -> dict[str, SampleField]:
        opened: OpenedFields = {}
        fields = {}
        for draft in drafts:
            always_ragged = draft.key in ragged_fields
            fields[draft.key] = SampleField(draft, bool(self.ragged), always_ragged, opened, overhangs.get(draft.key))
        return fields

    def _check_added_keys(self, has_patches: bool) -> None:
        """Refuse a field that has the name of a key which some option adds to the batch."""
        option_by_added_key = {}
        for key, field in self._sample_fields.items():
            if field.mask_key:
                option_by_added_key[field.mask_key] = f"The `pad` of {key!r}"
        if self._window.pad:
            option_by_added_key["window_mask"] = "window_pad"
        if has_patches:
            option_by_added_key["patch_origin"] = "patch"

        for key in self._keys:
            if key in option_by_added_key:
                option = option_by_added_key[key]
                raise ValueError(f"{option} adds {key!r}, which is also a field. Rename it in `fields`.")

    def _set_identity(self, catalog: Catalog, raw_window: Any, raw_stride: Any) -> None:
        """Checkpoints hold this digest, so an option that is left out must add nothing to it."""
        parts: list[Any] = []
        for number, key in enumerate(self._keys):
            if key in self._main_fields:
                parts += [number, self._main_fields[key].row_shape, self._main_fields[key].edges]
        parts += self._sample_steps.for_digest()
        if catalog.decode or (catalog.decode is None and self._decodes_stated_packing()):
            parts.append("decoded")
        field_options = [spec.options for spec in catalog.specs.values()]
        if any(field_options):
            parts += [field_options, self._sample_steps.stride]
        if self._timeline.concatenates or self._timeline.has_further_ends:
            parts += self._timeline.episodes.for_digest()
        parts += [field.named_codes() for field in self._attribute_fields.values() if field.categories is not None]
        parts += digests_of_names(form for field in self._main_fields.values() for form in field.arrays.forms)
        self.identity = digest(*parts, self._window.length)
        self._released_digests = released_digests(self, parts, raw_window, raw_stride)

    def _decodes_stated_packing(self) -> bool:
        packings = (array.meaning.packing for field in self._fields() for array in field.arrays.forms)
        return any(packing is not None and packing.stated for packing in packings)

    def _cut_into(self, patches: Patches) -> None:
        """Make these patches of the volumes the samples."""
        self.patches = patches
        self.layout = patch_layout(self._volume_layout, list(self._sample_fields.values()), patches)
        self.identity = digest(self._volume_identity, patches.volume_shapes, astuple(patches.options))


class HDF5Dataset(ArrayDataset):
    """An `ArrayDataset` under the name of HDF5, which includes netCDF-4, AnnData and MATLAB v7.3.

    It takes the same arguments, and reads the same sources.

    Example:
        >>> from batchloom import HDF5Dataset
        >>> from batchloom.demos import digits
        >>> with HDF5Dataset(digits.path(), fields=["x", "y"]) as dataset:
        ...     dataset[0]["x"].shape
        (8, 8)
    """


class NPZDataset(ArrayDataset):
    """An `ArrayDataset` under the name of NumPy's NPZ and NPY files, compressed or not.

    It takes the same arguments, and reads the same sources.

    Example:
        >>> import numpy as np
        >>> from batchloom import NPZDataset
        >>> np.savez_compressed("points.npz", x=np.eye(3), y=[7, 8, 9])
        >>> with NPZDataset("points.npz") as dataset:
        ...     sample = dataset[-1]
        >>> print(sample["x"], sample["y"])
        [0. 0. 1.] 9
    """
