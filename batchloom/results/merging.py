"""Merging the spools of all ranks into the datasets of the finished file."""

import io
from collections.abc import Callable, Collection, Mapping

import h5py

from batchloom.datasets.base import Dataset
from batchloom.ranges import Ints
from batchloom.results.rows import RowWriter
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
    location_writer = None
    if grids is not None and any(isinstance(writer, RowWriter) for writer in writers.values()):
        location_writer = _PatchLocationWriter(group, grids, sample_count, taken_keys=writers)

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
