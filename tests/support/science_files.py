"""Compressed files in the layouts of the scientific presets, and the per-sample Dataset one would write for each.

`size` scales the number of samples. The benchmarks race the same Datasets.
"""

import csv
import io
import os

import h5py
import netCDF4
import numpy as np
import torch
from PIL import Image

CAMERAS = ["cam_high", "cam_left_wrist", "cam_right_wrist"]
FLOW = ["density", "pressure", "Vx", "Vy"]
FLOW_FILE = "pdebench/2D_CFD_Rand_M0.1_Eta0.01_Zeta0.01_periodic_128_Train.hdf5"
TRACK_FLOATS = ["d0", "z0SinTheta", "dphi", "deta", "qOverP"]
TRACK_FLOATS += ["IP3D_signed_d0_significance", "IP3D_signed_z0_significance"]
TRACK_COUNTS = ["numberOfPixelHits", "numberOfSCTHits"]
PATCH = (32, 64, 64)


def smooth(rng, shape, dtype):
    """A random walk along the last axis, which compresses about as measurements do."""
    return rng.integers(-3, 4, shape, "i1").cumsum(-1, dtype="i2").astype(dtype)


class PerSample(torch.utils.data.Dataset):
    """`samples` lists each sample's file and place. Each process opens a file or array once."""

    def __init__(self):
        self.samples = []
        self._opened = {}

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.read(*self.samples[index])

    def array(self, path, name):
        key = os.getpid(), path
        if key not in self._opened:
            self._opened[key] = h5py.File(path), {}
        file, arrays = self._opened[key]
        if name not in arrays:
            arrays[name] = file[name]
        return arrays[name]


def _jpeg(pixels):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=50)
    return np.frombuffer(encoded.getvalue(), "u1")


def _padded_jpegs(frames):
    encoded = list(map(_jpeg, frames))
    rows = np.zeros((len(encoded), max(map(len, encoded))), "u1")
    for row, image in zip(rows, encoded, strict=True):
        row[: len(image)] = image
    return rows


def write_aloha(folder, size, jpeg=False, frame_size=(120, 160)):
    rng = np.random.default_rng(0)
    height, width = frame_size
    (folder / "aloha").mkdir()
    for number in range(5):
        steps = int(200 * size) + number
        with h5py.File(folder / "aloha" / f"episode_{number}.hdf5", "w") as file:
            for name in ("action", "observations/qpos"):
                file.create_dataset(name, data=rng.random((steps, 14), "f4"), compression="gzip")
            for camera in CAMERAS:
                frames = np.moveaxis(smooth(rng, (steps, height, 3, width), "u1"), 2, 3)
                stored = _padded_jpegs(frames) if jpeg else frames
                options = {"chunks": (1, *stored.shape[1:]), "compression": None if jpeg else "gzip"}
                file.create_dataset(f"observations/images/{camera}", data=stored, **options)


class Aloha(PerSample):
    def __init__(self, folder):
        super().__init__()
        for path in sorted((folder / "aloha").iterdir()):
            self.samples += [(path, step) for step in range(len(self.array(path, "action")))]

    def read(self, path, step):
        sample = {"qpos": self.array(path, "observations/qpos")[step]}
        for camera in CAMERAS:
            frame = self.array(path, f"observations/images/{camera}")[step]
            sample[camera] = frame if frame.ndim == 3 else np.array(Image.open(io.BytesIO(frame))).transpose(2, 0, 1)
        actions = self.array(path, "action")[step : step + 100]
        sample["action"] = np.pad(actions, [(0, 100 - len(actions)), (0, 0)])
        sample["action_mask"] = np.arange(100) < len(actions)
        return sample


def write_era5(folder, size):
    rng = np.random.default_rng(0)
    (folder / "era5").mkdir()
    land = rng.random((32, 64)) < 0.3
    for year in (2001, 2002, 2003):
        steps = int(1460 * size)
        with netCDF4.Dataset(folder / "era5" / f"{year}.nc", "w") as file:
            axes = {"time": steps, "level": 13, "latitude": 32, "longitude": 64}
            for name, length in axes.items():
                file.createDimension(name, length)
            file.createVariable("lsm", "f4", ("latitude", "longitude"), zlib=True)[:] = land
            for name, offset in (("z", 50_000.0), ("t", 250.0)):
                options = {"zlib": True, "complevel": 1, "chunksizes": (1, 1, 32, 64), "fill_value": -32767}
                variable = file.createVariable(name, "i2", tuple(axes), **options)
                variable.set_auto_maskandscale(False)
                variable.scale_factor = offset / (20 * year)  # each file is packed by itself
                variable.add_offset = offset
                variable[:] = smooth(rng, tuple(axes.values()), "i2")


class Era5(PerSample):
    def __init__(self, folder):
        super().__init__()
        paths = sorted((folder / "era5").iterdir())
        self.steps = [(path, step) for path in paths for step in range(len(self.array(path, "z")))]
        self.samples = [(now,) for now in range(1, len(self.steps) - 12)]
        self.land = self.array(paths[0], "lsm")[:]
        self.packing = {(path, name): dict(self.array(path, name).attrs) for path in paths for name in "zt"}

    def state(self, time):
        path, step = self.steps[time]
        variables = []
        for name in "zt":
            packing = self.packing[path, name]
            variables.append(self.array(path, name)[step, [7, 10]] * packing["scale_factor"] + packing["add_offset"])
        return np.stack(variables)

    def read(self, now):
        return {"x": np.stack([self.state(now - 1), self.state(now)]), "y": self.state(now + 12), "land": self.land}


def write_pdebench(folder, size):
    rng = np.random.default_rng(0)
    (folder / "pdebench").mkdir()
    with h5py.File(folder / FLOW_FILE, "w") as file:
        for name in FLOW:
            values = smooth(rng, (int(200 * size), 21, 64, 64), "f4") / 7
            file.create_dataset(name, data=values, compression="gzip", compression_opts=1)
        file["x-coordinate"] = np.linspace(0, 1, 64, dtype="f4")
        file["y-coordinate"] = np.linspace(1, 2, 64, dtype="f4")


class PdeBench(PerSample):
    def __init__(self, folder):
        super().__init__()
        path = folder / FLOW_FILE
        self.samples = [(path, trajectory) for trajectory in range(len(self.array(path, "density")))]
        self.grid = {f"grid_{axis}": self.array(path, f"{axis}-coordinate")[::2] for axis in "xy"}

    def read(self, path, trajectory):
        flow = np.stack([self.array(path, name)[trajectory][:, ::2, ::2] for name in FLOW], -1)
        return {"x": flow[:10], "y": flow[10:], **self.grid}


def write_unet3d(folder, size):
    rng = np.random.default_rng(0)
    for split, count in (("train", 3), ("val", 1)):
        (folder / "volumes" / split).mkdir(parents=True)
        for number in range(count):
            shape = 40 + int(100 * size), 70 + int(200 * size) + 9 * number, 90 + int(200 * size) - 7 * number
            raw = smooth(rng, shape, "u1")
            with h5py.File(folder / "volumes" / split / f"{number}.h5", "w") as file:
                file.create_dataset("raw", data=raw, compression="gzip")
                file.create_dataset("label", data=(raw // 16).astype("u2"), compression="gzip")


class Unet3d(PerSample):
    def __init__(self, folder, split="train", stride=(16, 32, 32)):
        super().__init__()
        for path in sorted((folder / "volumes" / split).iterdir()):
            lasts = np.subtract(self.array(path, "raw").shape, PATCH)
            z, y, x = ([*range(0, last, step), last] for last, step in zip(lasts, stride, strict=True))
            self.samples += [(path, np.array([k, j, i])) for k in z for j in y for i in x]

    def read(self, path, origin):
        box = tuple(map(slice, origin, origin + PATCH))
        return {"raw": self.array(path, "raw")[box], "label": self.array(path, "label")[box], "patch_origin": origin}


def write_salt(folder, size):
    rng = np.random.default_rng(0)
    (folder / "jets").mkdir()
    floats = [*TRACK_FLOATS, *(f"other{number}" for number in range(20))]
    track = [*((name, "f4") for name in floats), *((name, "u1") for name in TRACK_COUNTS), ("valid", "?")]
    for split, count in (("train", int(40_000 * size)), ("val", 100)):
        jets = np.zeros(count, [("pt_btagJes", "f4"), ("eta_btagJes", "f4"), ("flavour_label", "i4")])
        jets["pt_btagJes"] = 15_000 + rng.exponential(50_000, count)
        jets["eta_btagJes"] = rng.normal(0, 1.3, count)
        jets["flavour_label"] = rng.integers(3, size=count)
        tracks = np.zeros((count, 40), track)
        valid = tracks["valid"] = np.arange(40) < rng.integers(1, 20, (count, 1))
        for name in floats + TRACK_COUNTS:
            tracks[name][valid] = 10 * rng.random(valid.sum())
        with h5py.File(folder / "jets" / f"pp_output_{split}.h5", "w") as file:
            file.create_dataset("jets", data=jets, chunks=(100,), compression="lzf")
            file.create_dataset("tracks", data=tracks, chunks=(100, 40), compression="lzf")


class Salt(PerSample):
    def __init__(self, folder, split="train"):
        super().__init__()
        path = folder / "jets" / f"pp_output_{split}.h5"
        self.jets = self.array(path, "jets")[:]
        passed = (self.jets["pt_btagJes"] > 20_000) & (np.abs(self.jets["eta_btagJes"]) < 2.5)
        self.samples = [(path, row) for row in np.flatnonzero(passed).tolist()]

    def read(self, path, row):
        jet = self.jets[row]
        tracks = self.array(path, "tracks")[row]
        return {
            "jet": np.array([jet["pt_btagJes"], jet["eta_btagJes"]]),
            "tracks": np.stack([tracks[name] for name in TRACK_FLOATS + TRACK_COUNTS], -1),
            "valid": tracks["valid"].copy(),
            "y": jet["flavour_label"],
        }


def write_ani1x(folder, size):
    rng = np.random.default_rng(0)
    with h5py.File(folder / "ani1x-release.h5", "w") as file:
        for number in range(int(300 * size)):
            group = file.create_group(f"C{number:03}")
            atoms = rng.integers(3, 30)
            count = rng.integers(1, 1500 * size)
            energies = np.where(rng.random(count) < 0.1, np.nan, -400 * rng.random(count))
            group["atomic_numbers"] = rng.choice([1, 6, 7, 8], atoms).astype("u1")
            group.create_dataset("coordinates", data=rng.random((count, atoms, 3), "f4"), compression="gzip")
            group.create_dataset("wb97x_dz.energy", data=energies, compression="gzip")


class Ani1x(PerSample):
    def __init__(self, folder):
        super().__init__()
        path = folder / "ani1x-release.h5"
        self.molecules = {}
        with h5py.File(path) as file:
            for name, group in file.items():
                energies = group["wb97x_dz.energy"][:]
                self.molecules[name] = group["atomic_numbers"][:], energies
                self.samples += [(path, name, row) for row in np.flatnonzero(np.isfinite(energies)).tolist()]

    def read(self, path, name, row):
        atomic_numbers, energies = self.molecules[name]
        coordinates = self.array(path, f"{name}/coordinates")[row]
        return {"coordinates": coordinates, "atomic_numbers": atomic_numbers, "energy": energies[row]}


def write_pusht(folder, size, side=96):
    import numcodecs
    import zarr

    rng = np.random.default_rng(0)
    ends = np.cumsum(rng.integers(8, 8 + max(8, 240 * size), max(5, int(20 * size))))
    frames = np.full((ends[-1], side, side, 3), 255, "f4")  # a shape on a white table
    for frame, (y, x) in zip(frames, rng.integers(0, side * 3 // 4, (len(frames), 2)), strict=True):
        frame[y : y + side // 4, x : x + side // 4] = rng.integers(0, 255, 3)
    arrays = {"img": frames, "state": rng.random((ends[-1], 5), "f4"), "action": rng.random((ends[-1], 2), "f4")}

    store = zarr.open_group(folder / "pusht" / "pusht_cchi_v7_replay.zarr", mode="w", zarr_format=2)
    blosc = numcodecs.Blosc("zstd", 5, numcodecs.Blosc.BITSHUFFLE)
    for name, values in arrays.items():
        store.create_array(f"data/{name}", data=values, chunks=(18, *values.shape[1:]), compressors=blosc)
    store.create_array("meta/episode_ends", data=ends, compressors=None)


class PushT(PerSample):
    """With `in_memory`, it first decodes the whole store, as Diffusion Policy does where that fits."""

    def __init__(self, folder, in_memory=True):
        import zarr

        super().__init__()
        store = zarr.open_group(folder / "pusht" / "pusht_cchi_v7_replay.zarr", mode="r")
        self.arrays = {name: array[:] if in_memory else array for name, array in store["data"].arrays()}
        ends = store["meta/episode_ends"][:].tolist()
        for first, end in zip([0, *ends], ends, strict=False):
            self.samples += [(first, end, start) for start in range(first - 1, end - 16 + 7 + 1)]

    def read(self, first, end, start):
        steps = {}
        for name, array in self.arrays.items():
            real = array[max(first, start) : min(end, start + 16)]
            padding = [(max(0, first - start), max(0, start + 16 - end))] + [(0, 0)] * (real.ndim - 1)
            steps[name] = np.pad(real, padding, "edge") if any(padding[0]) else real
        image = np.moveaxis(steps["img"], -1, 1) / 255
        return {"image": image, "agent_pos": steps["state"][:, :2], "action": steps["action"]}


def write_clam(folder, size, width=1024):
    rng = np.random.default_rng(0)
    (folder / "clam" / "h5_files").mkdir(parents=True)
    rows = []
    for slide in range(40):
        tiles = int(size * rng.integers(1000, 9000))
        arrays = {"features": rng.random((tiles, width), "f4"), "coords": rng.integers(0, 10**5, (tiles, 2))}
        with h5py.File(folder / "clam" / "h5_files" / f"slide_{slide}.h5", "w") as file:
            for name, values in arrays.items():
                row_shape = values.shape[1:]
                file.create_dataset(name, data=values, chunks=(32, *row_shape), maxshape=(None, *row_shape))
        rows.append(f"patient_{slide // 2},slide_{slide},{'tumor' if slide % 8 < 2 else 'normal'}_tissue\n")
    (folder / "clam" / "labels.csv").write_text("case_id,slide_id,label\n" + "".join(reversed(rows)))


class Clam(PerSample):
    def __init__(self, folder):
        super().__init__()
        with open(folder / "clam" / "labels.csv") as table:
            for row in reversed(list(csv.DictReader(table))):
                self.samples.append((folder / "clam" / "h5_files" / f"{row['slide_id']}.h5", row["label"]))

    def read(self, path, label):
        with h5py.File(path) as file:
            return {"features": file["features"][:], "coords": file["coords"][:], "y": int(label == "tumor_tissue")}
