"""From the spools of all ranks to the datasets of the finished file."""

from typing import Any

import h5py

from batchloom.results.rows import Rows
from batchloom.results.spool import Column, Spool, Summary
from batchloom.results.volumes import PatchGrids, Volumes

_PLACE_KEYS = ("patch_volume", "patch_origin")


def merge(group: h5py.Group, spools: list[Spool], expected: int | None, patched: Any) -> None:
    """Write one loader's predictions. `patched` is its dataset, if that has patches."""
    summary = Summary()
    for spool in spools:
        summary.add(spool.summary)
    count = summary.stop if expected is None else expected
    if summary.samples < count:
        raise ValueError(
            f"Only {summary.samples} of {count} samples were predicted, so no file is written. "
            "Use a loader that gives every sample, without `drop_last` or `max_batches`."
        )

    grids = None if patched is None else PatchGrids(patched)
    targets: dict[str, Rows | Volumes] = {}
    for key, column in summary.columns.items():
        if grids is not None and grids.fits(column):
            targets[key] = Volumes(group, key, column, grids)
        else:
            targets[key] = Rows(group, key, column, count)

    places: dict[str, Rows] = {}  # a row for each patch means little without them
    if grids is not None and any(isinstance(target, Rows) for target in targets.values()):
        shapes = zip(_PLACE_KEYS, ([], [len(grids.patch)]), strict=True)
        places = {key: Rows(group, key, Column("int64", shape), count) for key, shape in shapes if key not in targets}

    for spool in spools:
        for samples, arrays in spool:
            for key, target in targets.items():
                target.write(samples, arrays[key])
            if grids is not None and places:
                located = dict(zip(_PLACE_KEYS, grids.locate(samples), strict=True))
                for key, rows in places.items():
                    rows.write(samples, located[key])
        spool.path.unlink(missing_ok=True)  # its room on the disk can serve the rest
