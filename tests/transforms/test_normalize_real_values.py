"""`Normalize` measures no padding, fill values or NaN."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image
from support import write_h5

from batchloom import HDF5Dataset, Loader
from batchloom.transforms import DecodeImage, Normalize, Permute, RandomFlip, Scale

pytestmark = pytest.mark.filterwarnings("error:Normalize")

STEPS = np.random.default_rng(0).integers(0, 200, (60, 2, 4, 4)).astype("u1") + np.uint8([0, 50])[:, None, None]
PADDED = {"window": 50, "stride": 50, "window_pad": "edge"}


def measured(dataset, *chain):
    next(iter(Loader(dataset, transform=list(chain))))
    return chain[-1].statistics["x"]


def assert_are_those_of(statistics, values, axes):
    np.testing.assert_allclose(
        statistics, np.reshape([np.nanmean(values, axes), np.nanstd(values, axes)], (2, -1)), 1e-5
    )


@pytest.mark.parametrize(
    ("earlier", "axis", "factor"),
    [
        ([], 1, 1),
        ([Scale("x", 0.5), Permute("x", [1, 2, 3, 0]), RandomFlip("x", 1)], 0, 0.5),
        ([Permute("x", [1, 0, 2, 3]), lambda batch: batch], 0, 1),
    ],
    ids=["alone", "steps moved and flipped", "after a function"],
)
def test_padded_steps(tmp_path, earlier, axis, factor):
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=STEPS), **PADDED)
    assert_are_those_of(measured(dataset, *earlier, Normalize("x", axis=axis)), STEPS * factor, (0, 2, 3))


@pytest.mark.parametrize("ragged", ["pad", "list"])
def test_padded_steps_of_ragged_samples(tmp_path, ragged):
    path = write_h5(tmp_path / "a.h5", **{"a/x": STEPS, "b/x": STEPS[:7, :, :2]})
    dataset = HDF5Dataset(path, {"x": "*/x"}, ragged=ragged, **PADDED)
    real = np.concatenate([np.moveaxis(part, 1, 0).reshape(2, -1) for part in (STEPS, STEPS[:7, :, :2])], 1)
    assert_are_those_of(measured(dataset, Normalize("x", axis=1)), real, 1)


def test_windows_of_rows_of_varying_length(tmp_path):
    rows = [step.ravel()[: 1 + number % 9] for number, step in enumerate(STEPS)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.array(rows, object), dtype=h5py.vlen_dtype("u1"))
    statistics = measured(HDF5Dataset(tmp_path / "a.h5", **PADDED), Normalize("x"))
    assert_are_those_of(statistics, np.concatenate(rows), None)


def test_padded_steps_of_encoded_frames(tmp_path):
    files = [io.BytesIO() for _ in STEPS]
    for file, step in zip(files, STEPS, strict=True):
        Image.fromarray(step[0]).save(file, "PNG")
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=np.array([file.getvalue() for file in files])), **PADDED)
    assert_are_those_of(measured(dataset, DecodeImage("x", "L"), Normalize("x", axis=1)), STEPS[:, 0], None)


def test_padding_that_cannot_be_found_is_refused(tmp_path):
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=STEPS), **PADDED)
    with pytest.raises(ValueError, match="Normalize would count the padding of 'x'"):
        measured(dataset, lambda batch: batch | {"x": batch["x"][:, ::2]}, Normalize("x", axis=1))


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(("dtype", "fill"), [("f4", 1e20), ("i2", -32767)])
def test_fill_values(tmp_path, dtype, fill, decode):
    gaps = STEPS % 5 == 0
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["x"] = np.where(gaps, np.array(fill, dtype), STEPS)
        file["x"].attrs["_FillValue"] = np.array([fill], dtype)
    statistics = measured(HDF5Dataset(tmp_path / "a.nc", decode=decode), Scale("x", 2), Normalize("x"))
    assert_are_those_of(statistics, np.where(gaps, np.nan, 2.0 * STEPS), (0, 2, 3))


@pytest.mark.parametrize(
    ("stored_order", "options", "steps"),
    [
        ((0, 1, 2, 3), {"window": 3, "stride": 3}, []),
        ((1, 2, 3, 0), {"window": 3, "stride": 3, "row_axis": 3, "window_axis": 3}, []),
        ((0, 1, 2, 3), {"window": 3, "stride": 3}, [Permute("x", [1, 0, 2, 3])]),
        ((0, 2, 3, 1), {}, []),
        ((0, 2, 3, 1), {"window": 3, "stride": 3}, []),
        ((0, 2, 3, 1), {"patch": [4, 4]}, []),
        ((0, 2, 3, 1), {"patch": [4, 4]}, [Permute("x", [2, 0, 1])]),
    ],
)
def test_the_channels_are_found(tmp_path, stored_order, options, steps):
    images = np.random.default_rng(0).normal([[[0]], [[50]], [[900]]], 3, (12, 3, 8, 8)).astype("f4")
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=images.transpose(stored_order)), **options)
    assert_are_those_of(measured(dataset, *steps, Normalize("x")), images.astype("f8"), (0, 2, 3))


def test_a_patch_of_a_grey_volume_is_one_channel(tmp_path):
    volume = np.arange(512.0).reshape(8, 8, 8)
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=volume), row_axis=None, patch=[4, 4, 4])
    assert_are_those_of(measured(dataset, Normalize("x")), volume, None)
