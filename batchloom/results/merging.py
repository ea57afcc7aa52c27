"""Merging the spools of all ranks into the datasets of the finished file."""

import io
from collections.abc import Callable, Collection, Mapping

import h5py
import numpy as np

from batchloom.datasets.base import Dataset
from batchloom.ranges import Ints
from batchloom.results.sources import SOURCE_GROUP, write_sources
from batchloom.results.spool import OutputSpec, Spool, SpoolManifest
from batchloom.results.volumes import PatchGrids, VolumeWriter, has_patch_shape


def merge_spools(group: h5py.Group, spools: list[Spool], dataset: Dataset | None, check: Callable[[], None]) -> None:
    """Write the predictions for one loader into `group`.

    Args:
        dataset: The loader's dataset if that is one of batchloom's, and otherwise None.
        check: It is called after each batch, and raises if the file could not be written.
    """
    manifest = SpoolManifest()
    for spool in spools:
        manifest.add(spool.manifest)

    sample_count = manifest.sample_stop if dataset is None else len(dataset)
    if manifest.sample_count < sample_count:
        raise ValueError(
            f"Only {manifest.sample_count} of {sample_count} samples were predicted, so no file is written. "
            "Use a loader that gives every sample, without `drop_last` or `max_batches`."
        )

    grids = None
    if dataset is not None and dataset.patches is not None:
        grids = PatchGrids(dataset)

    writers: dict[str, RowWriter | VolumeWriter] = {}
    for key, spec in manifest.specs.items():
        if grids is not None and has_patch_shape(spec, grids.patch_shape):
            writers[key] = VolumeWriter(group, key, spec, grids)
        else:
            writers[key] = RowWriter(group, key, spec, sample_count, shapes_given=f"{key}_shapes" in manifest.specs)

    # A row for each patch is of little use unless the file also says where each patch lies.
    has_rows = any(isinstance(writer, RowWriter) for writer in writers.values())
    location_writer = None
    if grids is not None and has_rows:
        location_writer = _PatchLocationWriter(group, grids, sample_count, taken_keys=writers)
    if dataset is not None and has_rows and SOURCE_GROUP not in group:
        write_sources(group, dataset)

    for spool in spools:
        for samples, outputs in spool:
            for key, writer in writers.items():
                writer.write(samples, outputs[key])
            if location_writer is not None:
                location_writer.write(samples)
            check()


def check_writable(loader_name: str, specs: Mapping[str, OutputSpec]) -> None:
    """Try the names and types of a loader's predictions on a file in memory, so that no fault waits for the end."""
    with h5py.File(io.BytesIO(), "w") as file:
        for key, spec in specs.items():
            try:
                RowWriter(file.require_group(loader_name or "/"), key, spec, sample_count=0)
            except (TypeError, ValueError, OSError) as error:
                cause = f"PredictionWriter cannot write {key!r}, of type {spec.dtype}: {error}"
                raise ValueError(f"{cause}. Give it another name or type.") from None


class _PatchLocationWriter:
    """Writes `patch_volume` and `patch_origin` for each patch, unless the predictions have a key of that name."""

    def __init__(self, group: h5py.Group, grids: PatchGrids, sample_count: int, taken_keys: Collection[str]) -> None:
        self._grids = grids
        specs = {
            "patch_volume": OutputSpec("int64", shape=[]),
            "patch_origin": OutputSpec("int64", shape=[len(grids.patch_shape)]),
        }
        self._writers = {
            key: RowWriter(group, key, spec, sample_count) for key, spec in specs.items() if key not in taken_keys
        }

    def write(self, samples: Ints) -> None:
        volumes, origins = self._grids.locate(samples)
        locations = {"patch_volume": volumes, "patch_origin": origins}
        for key, writer in self._writers.items():
            writer.write(samples, locations[key])


class RowWriter:
    """Writes one key of the predictions to a dataset that has a row for each sample.

    If samples differ in shape, they are padded with zeros, and the dataset `<key>_shapes` has each one's own shape.
    With `shapes_given`, the predictions have that key themselves.
    """

    def __init__(
        self, group: h5py.Group, key: str, spec: OutputSpec, sample_count: int, shapes_given: bool = False
    ) -> None:
        self._is_text = spec.is_text
        dtype = h5py.string_dtype() if spec.is_text else np.dtype(spec.dtype)
        self._values = group.create_dataset(key, (sample_count, *spec.shape), dtype)

        self._shapes = None
        if spec.shape_varies and not shapes_given:
            self._shapes = group.create_dataset(f"{key}_shapes", (sample_count, len(spec.shape)), np.int64)

    def write(self, samples: Ints, values: np.ndarray) -> None:
        """Write one batch. `samples` may be in any order, and a sample that is repeated keeps its first value."""
        if not len(samples):
            return

        rows: slice | Ints
        are_consecutive = (np.diff(samples) == 1).all()
        if are_consecutive:
            rows = slice(samples[0], samples[-1] + 1)
        else:
            # h5py takes only strictly increasing indices.
            rows, first_occurrences = np.unique(samples, return_index=True)
            values = values[first_occurrences]

        sample_shape = values.shape[1:]
        if values.size:
            unpadded = [slice(0, length) for length in sample_shape]
            self._values[rows, *unpadded] = values.astype(object) if self._is_text else values
        if self._shapes is not None:
            self._shapes[rows] = np.tile(sample_shape, (len(values), 1))
