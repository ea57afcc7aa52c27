"""Each shipped layout on synthetic files, against a plain h5py or NumPy reader."""

import h5py
import numpy as np
import pytest
from support import presets, write_h5
from support.stored import assert_same

from batchloom import DataError


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def datamodule(name, *overrides):
    module = presets.datamodule(name, "data", *overrides)
    module.setup()
    return module


def assert_serves(module, splits, expected):
    """Together these splits hold each of the expected samples once."""
    seen = []
    for split in splits.split():
        for batch in getattr(module, f"{split}_dataloader")():
            index = batch.pop("index").numpy()
            assert list(batch) == list(expected)
            for key, values in expected.items():
                assert_same(batch[key], np.asarray(values)[index])
            seen += index.tolist()
    assert sorted(seen) == list(range(len(next(iter(expected.values())))))


def read_all(paths, **fields):
    found = {key: [] for key in fields}
    for path in paths:
        with h5py.File(path) as file:
            for key, name in fields.items():
                found[key].append(file[name][...])
    return {key: np.concatenate(parts) for key, parts in found.items()}


def test_caffe(data, rng):
    labels = np.arange(10, dtype="f4")[:, None]
    packed = {"data": rng.random((7, 8, 6, 5), "f4"), "label": labels[:7].astype("u1"), "ignored": [1]}
    paths = [
        write_h5("data/plain.h5", data=rng.random((10, 8, 6, 5), "f4"), label=labels),
        write_h5("data/gzip.h5", {"compression": "gzip"}, **packed),
    ]
    (data / "list.txt").write_text("\n".join(paths))
    module = datamodule("caffe", "datamodule.train=data/list.txt")
    assert_serves(module, "train", read_all(paths, data="data", label="label"))


@pytest.mark.parametrize("shape", [(28, 28), (28, 28, 3)], ids=["grey", "hwc"])
def test_medmnist(data, rng, shape):
    arrays = {}
    for split, rows in (("train", 70), ("val", 9), ("test", 11)):
        arrays[f"{split}_images"] = rng.integers(256, size=(rows, *shape), dtype="u1")
        arrays[f"{split}_labels"] = rng.integers(9, size=(rows, 1), dtype="u1")
    np.savez_compressed(data / "bloodmnist.npz", **arrays)
    module = datamodule("medmnist", "datamodule.train=data/bloodmnist.npz")
    with np.load(data / "bloodmnist.npz") as file:
        for split in ("train", "val", "test"):
            assert_serves(module, split, {"x": file[f"{split}_images"], "y": file[f"{split}_labels"]})


def test_modelnet40(data, rng):
    folder = data / "modelnet40_ply_hdf5_2048"
    folder.mkdir()
    names = {}
    for split, counts in (("train", [16, 16, 5]), ("test", [16, 3])):
        names[split] = [f"data/{folder.name}/ply_data_{split}{n}.h5" for n in range(len(counts))]
        for name, rows in zip(names[split], counts, strict=True):
            points = rng.random((rows, 2048, 3), "f4")
            labels = rng.integers(40, size=(rows, 1), dtype="u1")
            write_h5(name, {"compression": "gzip"}, data=points, label=labels, faceId=np.zeros((rows, 2048), "i4"))
        (folder / f"{split}_files.txt").write_text("\n".join(names[split]) + "\n")
    module = datamodule("modelnet40")
    assert_serves(module, "train val", read_all(names["train"], x="data", y="label"))
    assert_serves(module, "test", read_all(names["test"], x="data", y="label"))


def test_patchcamelyon(data, rng):
    (data / "pcam").mkdir()
    expected = {}
    for split, name, rows in (("train", "train", 40), ("val", "valid", 8), ("test", "test", 6)):
        stem = data / "pcam" / f"camelyonpatch_level_2_split_{name}"
        images = write_h5(f"{stem}_x.h5", x=rng.integers(256, size=(rows, 96, 96, 3), dtype="u1"))
        labels = write_h5(f"{stem}_y.h5", y=rng.integers(2, size=(rows, 1, 1, 1), dtype="u1"))
        expected[split] = read_all([images], x="x") | read_all([labels], y="y")
    module = datamodule("patchcamelyon")
    for split, arrays in expected.items():
        assert_serves(module, split, arrays)


@pytest.mark.parametrize(
    ("rows", "chosen"),
    [
        pytest.param("null", slice(None), id="all_rows"),
        pytest.param("'::4'", slice(0, None, 4), id="every_fourth"),
        pytest.param("'24:72'", slice(24, 72), id="a_range"),
    ],
)
def test_radioml(data, rng, rows, chosen):
    classes = np.repeat(np.eye(24, dtype="i8"), 6, 0)
    snrs = np.tile([[-20], [-20], [0], [0], [30], [30]], (24, 1))
    path = write_h5(data / "GOLD_XYZ_OSC.0001_1024.hdf5", X=rng.random((144, 1024, 2), "f4"), Y=classes, Z=snrs)
    expected = {key: values[chosen] for key, values in read_all([path], x="X", y="Y", snr="Z").items()}
    assert_serves(datamodule("radioml", f"datamodule.train.rows={rows}"), "train val test", expected)


def test_synapse(data, rng):
    folder = data / "Synapse" / "train_npz"
    folder.mkdir(parents=True)
    paths = [folder / f"case000{case}_slice00{n}.npz" for case in (5, 6) for n in range(3)]
    for path in paths:
        np.savez(path, image=rng.random((512, 512), "f4"), label=rng.integers(9, size=(512, 512)).astype("f4"))
    expected = {key: [np.load(path)[key] for path in paths] for key in ("image", "label")}
    assert_serves(datamodule("synapse", "datamodule.batch_size=4"), "train", expected)


def test_stead(data, rng):
    (data / "STEAD").mkdir()
    expected = {"x": [], "y": []}
    for n, (category, suffix) in enumerate([("noise", "NO"), ("earthquake_local", "EV")], 1):
        with h5py.File(data / "STEAD" / f"chunk{n}.hdf5", "w") as file:
            for trace in range(12):
                array = file.create_dataset(f"data/109C.TA_2006072315{trace:04}_{suffix}", data=rng.random((6000, 3)))
                array.attrs.update(trace_category=category, p_arrival_sample=700.0 if suffix == "EV" else "")
            for array in file["data"].values():
                expected["x"].append(array[...])
                expected["y"].append(array.attrs["trace_category"])
    assert_serves(datamodule("stead"), "train val test", expected)
    with pytest.raises(DataError, match=r"p_arrival_sample.* is float64 .* is text"):
        datamodule("stead", "+datamodule.fields.p='data/*@p_arrival_sample'")


def test_robomimic(data, rng):
    names = {"eef_pos": "obs/robot0_eef_pos", "eef_quat": "obs/robot0_eef_quat"}
    names |= {"gripper_qpos": "obs/robot0_gripper_qpos", "object": "obs/object", "actions": "actions"}
    masks = {"train": [0, 1, 2, 4, 5, 6, 7, 8, 9, 10], "valid": [3, 11]}
    with h5py.File(data / "demos.hdf5", "w") as file:
        for demo, steps in enumerate(rng.integers(4, 30, 12)):
            for name, width in zip(names.values(), (3, 4, 2, 10, 7), strict=True):
                file[f"data/demo_{demo}/{name}"] = rng.random((steps, width))
        for mask, demos in masks.items():
            file[f"mask/{mask}"] = np.array(sorted(f"demo_{demo}" for demo in demos), "S")
    module = datamodule("robomimic", "datamodule.train.path=data/demos.hdf5")
    with h5py.File(data / "demos.hdf5") as file:
        for split, demos in zip(("train", "val"), masks.values(), strict=True):
            expected = {key: [] for key in (*names, "window_mask")}
            for group in (file[f"data/demo_{demo}"] for demo in demos):
                steps = len(group["actions"])
                for start in range(steps):
                    for key, name in names.items():
                        window = group[name][start : start + 10]
                        expected[key].append(np.pad(window, [(0, 10 - len(window)), (0, 0)], "edge"))
                    expected["window_mask"].append(np.arange(start, start + 10) < steps)
            assert_serves(module, split, expected)


def test_fastmri(data, rng):
    slices = {"train": [], "val": []}
    for split, widths in (("train", [36, 38, 36]), ("val", [37])):
        folder = data / "fastmri" / f"singlecoil_{split}"
        folder.mkdir(parents=True)
        for n, width in enumerate(widths):
            with h5py.File(folder / f"file100000{n}.h5", "w") as file:
                file["kspace"] = rng.random((3 + n, 64, width, 2), "f4").view("c8")[..., 0]
                file["reconstruction_esc"] = rng.random((3 + n, 32, 32), "f4")
                file["ismrmrd_header"] = b"<ismrmrdHeader/>"
                file.attrs.update(max=rng.random(), acquisition=["CORPD_FBK", "CORPDFS_FBK"][n % 2])
                for kspace, target in zip(file["kspace"], file["reconstruction_esc"], strict=True):
                    slices[split].append((kspace, target, dict(file.attrs)))
    module = datamodule("fastmri")
    for split, expected in slices.items():
        seen = []
        for batch in getattr(module, f"{split}_dataloader")():
            for at, index in enumerate(batch["index"].tolist()):
                kspace, target, attributes = expected[index]
                assert batch["kspace_shapes"][at].tolist() == list(kspace.shape)
                padding = [(0, 0), (0, batch["kspace"].shape[2] - kspace.shape[1])]
                assert_same(batch["kspace"][at], np.pad(kspace, padding))
                assert_same(batch["target"][at], target)
                assert (batch["max"][at], batch["acquisition"][at]) == (attributes["max"], attributes["acquisition"])
                seen.append(index)
        assert sorted(seen) == list(range(len(expected)))


def test_the_well(data, rng):
    names = {"density": "t0_fields/density", "pressure": "t0_fields/pressure", "velocity": "t1_fields/velocity"}
    shapes = {"density": (3, 11, 8, 12), "pressure": (3, 11, 8, 12), "velocity": (3, 11, 8, 12, 2)}
    expected = {}
    for split, name, files in (("train", "train", 2), ("val", "valid", 1), ("test", "test", 1)):
        folder = data / "turbulent_radiative_layer_2D" / "data" / name
        folder.mkdir(parents=True)
        paths = []
        for n in range(files):
            arrays = {path: rng.random(shapes[key], "f4") for key, path in names.items()}
            paths.append(write_h5(folder / f"tcool_{n}.hdf5", **arrays, **{"dimensions/time": np.arange(11.0)}))
        expected[split] = {
            key: [trajectory[start : start + 5] for trajectory in values for start in range(7)]
            for key, values in read_all(paths, **names).items()
        }
    module = datamodule("the_well")
    for split, windows in expected.items():
        assert_serves(module, split, windows)
