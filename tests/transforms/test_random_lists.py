"""Random lists of built-in transforms, on random types and layouts, against NumPy and torch.

Each list is run at every length. The result must be the last step, done by hand, of the result before it. So however
the steps are folded, only the tolerance of one step applies.
"""

import h5py
import numpy as np
import pytest
import torch
from support.cases import slow
from support.guards import Guards
from torch.nn import functional

from batchloom import HDF5Dataset, Loader
from batchloom import transforms as t
from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Transform
from batchloom.transforms.ops import TensorSpec

ROWS = 11
SEED = 5
STORED_TYPES = ["u1", "u1", "u1", "i1", ">u2", "i2", ">i4", "u4", "i8", "f2", "f4", ">f4", "f8", "?", "c8"]
CAST_TYPES = [torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]


def as_array(sample):
    return (sample.float() if sample.dtype == torch.bfloat16 else sample).numpy()


def moved(function):
    """The reference for a step that only moves values, from a function of an array and the sample's draws."""
    return lambda sample, draws: (function(as_array(sample), draws), sample.dtype, 0)


def cut(image, top, left, size):
    return image[..., top : top + size[0], left : left + size[1]]


def random_crop(rng, smallest):
    padding = int(rng.choice([0, 0, 2, 9]))
    size = [int(rng.integers(1, side + 2 * padding + 1)) for side in smallest[-2:]]

    def by_hand(image, draws):
        padded = np.pad(image, [(0, 0)] * (image.ndim - 2) + [(padding, padding)] * 2)
        (corner,) = draws.integers(np.subtract(padded.shape[-2:], size) + 1, size=(2,))
        return cut(padded, *corner, size)

    return t.RandomCrop("x", size, padding), moved(by_hand)


def center_crop(rng, smallest):
    size = [int(rng.integers(side // 2 + 1, side + 1)) for side in smallest[-2:]]
    return t.CenterCrop("x", size), moved(lambda image, _: cut(image, *np.subtract(image.shape[-2:], size) // 2, size))


def flip(rng, smallest):
    axes = rng.permutation(len(smallest))[: rng.integers(1, 3)].tolist() if rng.random() < 0.5 else [-1]
    chosen = lambda draws: [axis for axis in axes if draws.uniform()[0] < 0.5]  # noqa: E731
    return t.RandomFlip("x", axis=axes), moved(lambda image, draws: np.flip(image, chosen(draws)))


def permute(rng, smallest):
    dims = rng.permutation(len(smallest)).tolist()
    return t.Permute("x", dims), moved(lambda image, _: image.transpose(dims))


def reshape(rng, smallest):
    return t.Reshape("x", [1, -1]), moved(lambda image, _: image.reshape(1, -1))


def resized(sample, size, mode):
    image = as_array(sample)
    if mode == "nearest":
        rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(image.shape[-2:], size))  # noqa: B905
        return image[..., rows[:, None], columns], sample.dtype, 0
    planes = torch.from_numpy(image.astype("f8").reshape(-1, 1, *image.shape[-2:]))
    # torch's antialiasing goes wrong for a result that is one pixel wide, so each axis is resized as the last.
    for length in reversed(size):
        planes = functional.interpolate(planes, (planes.shape[-2], length), mode=mode, antialias=True).mT.contiguous()
    expected = planes.numpy().reshape(*image.shape[:-2], *size)
    scale = np.abs(image.astype("f8")).max()
    if sample.is_floating_point():
        return expected, sample.dtype, 2 * scale * max(1e-5, torch.finfo(sample.dtype).eps)
    limits = np.iinfo(image.dtype)
    return expected.clip(limits.min, limits.max), sample.dtype, 0.75 + scale * 1e-6


def resize(rng, smallest):
    size = rng.choice([1, 2, 7, 16, 19, 40], 2).tolist()
    mode = str(rng.choice(["bilinear", "bilinear", "bicubic", "nearest"]))
    return t.Resize("x", size, mode), lambda sample, _: resized(sample, size, mode)


def resized_crop(rng, smallest):
    size = rng.choice([5, 17, 33], 2).tolist()
    step = t.RandomResizedCrop("x", size)

    def by_hand(sample, draws):
        crop, _ = step.plan("x", TensorSpec.of(1, sample.shape, sample.dtype), draws)
        return resized(cut(sample, *crop.corners[0], crop.after.shape()[-2:]), size, "bilinear")

    return step, by_hand


def arithmetic(offset, factor, dtype=None):
    def by_hand(sample, _):
        values = as_array(sample)
        result_type = dtype or (sample.dtype if values.dtype.kind in "fc" else torch.float32)
        scale = (np.abs(values.astype("c16")).max() + np.abs(offset).max()) * np.abs(factor).max()
        expected = (values.astype("c16" if sample.is_complex() else "f8") - offset) * factor
        return expected, result_type, scale * max(1e-6, torch.finfo(result_type).eps)

    return by_hand


def normalize(rng, smallest):
    axis = int(rng.integers(len(smallest)))
    mean, std = rng.uniform(1, 9, (2, smallest[axis]))
    along_axis = (-1, *[1] * (len(smallest) - 1 - axis))
    by_hand = arithmetic(mean.reshape(along_axis), 1 / std.reshape(along_axis), torch.float32)
    return t.Normalize("x", mean.tolist(), std.tolist(), axis=axis), by_hand


def subtract_mean(rng, smallest):
    mean = rng.uniform(-9, 9, smallest)
    return t.SubtractMean("x", mean), arithmetic(mean, 1)


def scale(rng, smallest):
    return t.Scale("x", -1.5), arithmetic(0, -1.5)


def cast(rng, smallest):
    dtype = CAST_TYPES[rng.integers(len(CAST_TYPES))]

    def by_hand(sample, _):
        if dtype.is_floating_point:
            return as_array(sample.to(dtype)), dtype, 0
        return np.trunc(as_array(sample).astype("f8")).clip(torch.iinfo(dtype).min, torch.iinfo(dtype).max), dtype, 0

    return t.Cast("x", str(dtype).removeprefix("torch.")), by_hand


def random_step(rng, samples):
    """A transform that suits these samples, and its reference."""
    shapes = np.array([sample.shape for sample in samples])
    first = samples[0]
    makers = [flip, flip, permute, permute, reshape, scale]
    can_be_stacked = (shapes[:, :-2] == shapes[0, :-2]).all()  # once their images have one size
    if can_be_stacked:
        makers += [random_crop, random_crop, center_crop]
    if not first.is_complex():
        makers += [cast, normalize, subtract_mean] if (shapes == shapes[0]).all() else [cast]
    if can_be_stacked and not first.is_complex() and first.dtype != torch.bool:
        makers += [resize, resize, resized_crop, resized_crop]
    return makers[rng.integers(len(makers))](rng, shapes.min(axis=0).tolist())


def random_source(rng, folder):
    """A dataset, and its samples."""
    dtype = np.dtype(rng.choice(STORED_TYPES))
    height, width = rng.choice([3, 8, 21, 37], 2)
    shapes = [(height, width), (3, height, width), (height, width, 3), (height, width, 4), (2, 2, height, width)]
    shape = shapes[rng.integers(len(shapes))]
    layout = rng.choice(["contiguous", "chunks", "mixed sizes", "window"])

    def values(*shape):
        numbers = rng.uniform(0, 250 if dtype.kind == "u" else 120, shape) * (rng.random(shape) < 0.8)
        return (numbers * (1 + 2j) if dtype.kind == "c" else numbers).astype(dtype)

    arrays = [values(ROWS, *shape)]
    options = {}
    if layout == "mixed sizes":
        arrays.append(values(ROWS, *shape[:-2], shape[-2] + 3, shape[-1] + 1))
        options = {"ragged": "list"}
    for number, array in enumerate(arrays):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset(
                "x", data=array, **{"chunks": (4, *shape), "compression": 1} if layout == "chunks" else {}
            )
    samples = [row for array in arrays for row in array]
    if layout == "window":
        options = {"window": 2}
        samples = [np.stack(samples[row : row + 2]) for row in range(ROWS - 1)]
    dataset = HDF5Dataset([folder / f"{number}.h5" for number in range(len(arrays))], **options)
    return dataset, [torch.from_numpy(sample.astype(dtype.newbyteorder("="))) for sample in samples]


@pytest.fixture(autouse=True)
def any_shape_is_an_image(monkeypatch):
    """The kernel is also to be tried on shapes that would be refused as channels-last."""
    monkeypatch.setattr(Transform, "check_channels_first", lambda *_: None)


def transformed(dataset, steps, **options):
    with Loader(dataset, transform=steps, shuffle=False, seed=SEED, **options) as loader:
        samples = [sample for batch in loader for sample in batch["x"]]
    assert all(sample.is_contiguous() for sample in samples)
    return samples


def check_last_step(steps, by_hand, before, after):
    for position, (sample, result) in enumerate(zip(before, after, strict=True)):
        draws = Draws(SEED, 0, np.array([position]), training=True).child("transform").child(len(steps) - 1)
        expected, dtype, tolerance = by_hand(sample, draws)
        case = f"{steps} on {sample.dtype} {tuple(sample.shape)}"
        assert (result.dtype, result.shape) == (dtype, expected.shape), case
        np.testing.assert_allclose(as_array(result), expected, rtol=0, atol=tolerance, err_msg=case)


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 8))])
def test_random_lists(tmp_path, seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        dataset, samples = random_source(rng, tmp_path)
        steps = []
        for _ in range(5):
            step, by_hand = random_step(rng, samples)
            steps = [*steps, step]
            results = transformed(dataset, steps, batch_size=4, num_threads=0)
            check_last_step(steps, by_hand, samples, results)
            samples = results
        in_other_jobs = transformed(dataset, steps, batch_size=1, num_threads=3, prefetch=2)
        torch.testing.assert_close(in_other_jobs, samples, rtol=0, atol=0, msg=str(steps))


@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_is_read_outside_a_tensor(at_end):
    """Your own function's tensor lies against a page that ends the process if it is touched."""
    rng = np.random.default_rng(0)
    for _ in range(150):
        shape = [*rng.choice([1, 3, 15, 16, 17, 33], 2), rng.choice([1, 2, 3, 4, 18])]
        stored = Guards(at_end).copy(rng.integers(256, size=(2, *shape)).astype(rng.choice(["u1", "f4"])))
        batch = torch.from_numpy(stored).permute(0, 3, 1, 2)
        step, by_hand = rng.choice([flip, center_crop, random_crop, resize])(rng, list(batch.shape[1:]))
        steps = [lambda _, batch=batch: {"x": batch}, step]
        check_last_step(steps, by_hand, batch, transformed([{"x": 0}] * 2, steps, batch_size=2))


@pytest.mark.parametrize("size", [1, 3, 124, 125, 126, 999])
def test_bytes_keep_their_level_however_far_they_shrink(tmp_path, size):
    levels = np.arange(256, dtype="u1")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.broadcast_to(levels[:, None, None], (256, 20, 1000))
    results = transformed(HDF5Dataset(tmp_path / "a.h5"), t.Resize("x", [3, size]))
    assert [image.unique().tolist() for image in results] == levels[:, None].tolist()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_resizing_spreads_a_gap_only_to_its_neighbours(tmp_path, value):
    image = np.ones((1, 30, 30), "f4")
    image[0, 10, 10] = value
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = image
    for size, spoilt in (([30, 30], 1), ([20, 20], 4), ([60, 60], 16)):
        (result,) = transformed(HDF5Dataset(tmp_path / "a.h5"), t.Resize("x", size))
        np.testing.assert_array_equal(result[~result.isfinite()], [value] * spoilt)
