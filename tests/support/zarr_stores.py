"""Stores in the layouts of anemoi and OME-Zarr, which zarr writes, and a plain reader of each that goes by samples."""

import numcodecs
import numpy as np
import zarr

BLOSC = numcodecs.Blosc("lz4", 5, shuffle=1)


def write_anemoi(folder, dates=30, variables=3, cells=50, missing=(7, 8, 20)):
    group = zarr.open_group(folder / "anemoi.zarr", mode="w", zarr_format=2)
    times = np.datetime64("2020-01-01", "s") + np.arange(dates) * np.timedelta64(6, "h")
    shape = (dates, variables, 1, cells)
    data = group.create_array(
        "data", shape=shape, chunks=(1, *shape[1:]), dtype="f4", fill_value=np.nan, compressors=BLOSC
    )
    rng = np.random.default_rng(0)
    for date in sorted(set(range(dates)) - set(missing)):
        data[date] = 280 + rng.integers(-8, 9, shape[1:]).cumsum(-1) / 64
    group.create_array("dates", data=times)
    for name in ("latitudes", "longitudes"):
        group.create_array(name, data=rng.uniform(-90, 90, cells))
    group.create_array("mean", data=280.0 + np.arange(variables))
    group.create_array("stdev", data=1.0 + np.arange(variables))
    group["longitudes"][0] = 0
    group["longitudes"].attrs["_ARRAY_DIMENSIONS"] = ["cell"]
    names = [f"t_{level}" for level in range(variables)]
    group.attrs.update(variables=names, frequency="6h", missing_dates=[str(times[date]) for date in missing])


class PlainAnemoi:
    def __init__(self, path):
        group = zarr.open_group(path, mode="r")
        self.data = group["data"]
        is_missing = np.array([str(date) in group.attrs["missing_dates"] for date in group["dates"][...]])
        self.anchors = [date for date in range(1, len(is_missing) - 1) if not is_missing[date - 1 : date + 2].any()]

    def __len__(self):
        return len(self.anchors)

    def __getitem__(self, index):
        anchor = self.anchors[index]
        values = self.data[anchor - 1 : anchor + 2].transpose(0, 2, 3, 1)
        return {"x": values[:2], "y": values[2:]}


def write_ome(folder, images=3, shape=(1, 2, 40, 70, 96), chunks=(1, 1, 16, 64, 64)):
    """Versions 0.4 and 0.5 take turns."""
    rng = np.random.default_rng(0)
    for number in range(images):
        root = zarr.open_group(folder / f"ome/{number}.ome.zarr", mode="w", zarr_format=2 + number % 2)
        image = (1000 + rng.integers(-2, 3, shape, "i2").cumsum(-1)).astype("u2")
        _write_pyramid(root, image, chunks)
        labels = root.create_group("labels")
        _set_ome(labels, labels=["cells"])
        _write_pyramid(labels.create_group("cells"), (image[:, :1] // 16).astype("u1"), chunks)


def _write_pyramid(group, values, chunks):
    options = {"dimension_names": list("tczyx")}
    if group.metadata.zarr_format == 2:
        options = {"compressors": BLOSC, "chunk_key_encoding": {"name": "v2", "separator": "/"}}
    levels = []
    for level, step in enumerate((1, 2)):
        group.create_array(f"s{level}", data=values[..., ::step, ::step], chunks=chunks, **options)
        scale = {"type": "scale", "scale": [1, 1, 1, step, step]}
        levels.append({"path": f"s{level}", "coordinateTransformations": [scale]})
    axes = [{"name": name, "type": {"t": "time", "c": "channel"}.get(name, "space")} for name in "tczyx"]
    _set_ome(group, multiscales=[{"axes": axes, "datasets": levels}])


def _set_ome(group, **attributes):
    group.attrs.update(attributes if group.metadata.zarr_format == 2 else {"ome": {"version": "0.5", **attributes}})


class PlainOME:
    """`corners` has the path of a store and the corner of a patch for each sample."""

    def __init__(self, corners, patch=(32, 64, 64)):
        self.corners = corners
        self.patch = patch
        groups = {path: zarr.open_group(path, mode="r") for path in dict(corners)}
        self.arrays = {path: (group["s0"], group["labels/cells/s0"]) for path, group in groups.items()}

    def __len__(self):
        return len(self.corners)

    def __getitem__(self, index):
        path, corner = self.corners[index]
        box = (..., *(slice(start, start + side) for start, side in zip(corner, self.patch, strict=True)))
        image, label = self.arrays[path]
        return {"image": image[box], "label": label[box]}
