"""Merging the spools of all ranks into the datasets of the finished file."""

from collections.abc import Collection

import h5py

from batchloom.datasets.base import Dataset
from batchloom.ranges import Ints
from batchloom.results.rows import RowWriter
from batchloom.results.spool import OutputSpec, Spool, SpoolManifest
from batchloom.results.volumes import PatchGrids, VolumeWriter


def merge_spools(group: h5py.Group, spools: list[Spool], dataset: Dataset | None) -> None:
    """Write the predictions for one loader into `group`, and delete its spools.

    `dataset` is the loader's dataset if that is one of batchloom's, and otherwise None.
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
        if grids is not None and grids.has_patch_shape(spec):
            writers[key] = VolumeWriter(group, key, spec, grids)
        else:
            writers[key] = RowWriter(group, key, spec, sample_count)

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
        spool.path.unlink(missing_ok=True)  # at once, since the output may need its room on the disk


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
