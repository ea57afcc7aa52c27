"""Every transform on every back end, against NumPy and Pillow."""

import pickle

import h5py
import numpy as np
import pytest
import torch
from support import PUBLIC_DATA, joined, needs_public_data, write_h5
from support.transforms import FILTERS, MEAN, STD, loader_class, noise, pillow_resize, smooth

from batchloom import HDF5DataModule, HDF5Dataset, Loader
from batchloom.sampling.draws import Draws
from batchloom.transforms import (
    Cast,
    CenterCrop,
    DecodeImage,
    Normalize,
    Permute,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Reshape,
    Resize,
    Scale,
    SubtractMean,
)


def find_crop(image, crop):
    """The one corner and flip that give `crop`, by trying them all."""
    height, width = crop.shape[-2:]
    (found,) = [
        (top, left, flip)
        for top in range(image.shape[-2] - height + 1)
        for left in range(image.shape[-1] - width + 1)
        for flip in (1, -1)
        if np.array_equal(image[..., top : top + height, left : left + width][..., ::flip], crop)
    ]
    return found


def draws_of(place, count):
    return Draws(0, 0, np.arange(count), True).child("transform").child(place)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "f2", "f4", "f8", "?"])
@pytest.mark.parametrize("shape", [(9, 11), (3, 9, 11), (2, 3, 9, 11)], ids=["HW", "CHW", "video"])
def test_crop_and_flip_are_exact(load, shape, dtype):
    x = noise(11, *shape) % 2 == 1 if dtype == "?" else noise(11, *shape, dtype=dtype)
    got = joined(load({"x": x}, [RandomCrop("x", (8, 7), padding=2), RandomFlip("x")]), "x")
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(2, 2)] * 2)
    corners = draws_of(0, 11).integers([6, 9], size=(2,))
    flips = draws_of(1, 11).uniform() < 0.5
    expected = [
        image[..., top : top + 8, left : left + 7][..., :: -1 if flip else 1]
        for image, (top, left), flip in zip(padded, corners, flips, strict=True)
    ]
    np.testing.assert_array_equal(got, np.array(expected), strict=True)


def test_draws_cover_every_crop_and_are_shared_with_a_mask(load):
    x = np.repeat(noise(1, 3, 6, 7), 200, 0)
    both = ["x", "mask"]
    batches = load({"x": x, "mask": x[:, 0].astype("i8")}, [RandomCrop(both, 4), RandomFlip(both, p=0.3)])
    found = [find_crop(x[0], crop) for crop in joined(batches, "x")]
    assert {place[:2] for place in found} == {(top, left) for top in range(3) for left in range(4)}
    assert 40 < sum(place[2] == -1 for place in found) < 80
    np.testing.assert_array_equal(joined(batches, "mask"), joined(batches, "x")[:, 0])


def test_large_images_through_the_usual_chain(load):
    x = noise(7, 3, 256, 260)
    got = joined(load({"x": x}, [RandomCrop("x", 224), RandomFlip("x"), Normalize("x", MEAN, STD)]), "x")
    corners = draws_of(0, 7).integers([33, 37], size=(2,))
    flips = draws_of(1, 7).uniform() < 0.5
    for image, (top, left), flip, result in zip(x, corners, flips, got, strict=True):
        crop = image[:, top : top + 224, left : left + 224][..., :: -1 if flip else 1]
        np.testing.assert_allclose(result, (crop - MEAN[:, None, None]) / STD[:, None, None], atol=1e-6, rtol=0)


def test_evaluation_takes_the_centre_and_never_flips(load):
    x = noise(6, 3, 9, 12)
    chain = [RandomCrop("a", 4, padding=3), RandomFlip("a", p=1), CenterCrop("b", (4, 5)), RandomResizedCrop("c", 9)]
    batches = load({"a": x, "b": x, "c": x}, chain, training=False)
    np.testing.assert_array_equal(joined(batches, "a"), x[..., 2:6, 4:8])
    np.testing.assert_array_equal(joined(batches, "b"), x[..., 2:6, 3:8])
    np.testing.assert_array_equal(joined(batches, "c"), x[..., 1:10])


IMAGES = noise(7, 3, 4, 5)
WIDE = 1_700_000_000 + noise(7, 3, dtype="i8")
FRACTIONS = np.array([[-300.7, -1.5, -0.5, 0.0, 0.5, 1.5, 2.5, 2.9, 300.2]] * 7, "f4")
VALUE_CASES = {
    "normalize": (IMAGES, Normalize("x", MEAN, STD), ((IMAGES.T - MEAN[:, None]) / STD[:, None]).T.astype("f4")),
    "normalize_grey": (IMAGES[:, 0], Normalize("x", [8], 4), (IMAGES[:, 0].astype("f4") - 8) / 4),
    "normalize_last_axis": (
        IMAGES,
        Normalize("x", np.arange(5), 2, axis=-1),
        ((IMAGES - np.arange(5)) / 2).astype("f4"),
    ),
    "normalize_timestamps": (WIDE, Normalize("x", 1.7e9 + 1, 64), ((WIDE - 1.7e9 - 1) / 64).astype("f4")),
    "normalize_numbers": (WIDE[:, 0], Normalize("x", 1.7e9, 2), ((WIDE[:, 0] - 1.7e9) / 2).astype("f4")),
    "scale": (IMAGES, Scale("x", 1 / 255), (IMAGES / 255).astype("f4")),
    "scale_float64": (IMAGES / 7, Scale("x", 0.1), IMAGES / 7 * 0.1),
    "scale_float16": (IMAGES.astype("f2"), Scale("x", 0.5), IMAGES.astype("f2") / 2),
    "scale_bool": (IMAGES > 99, Scale("x", 2), (IMAGES > 99).astype("f4") * 2),
    "subtract_number": (IMAGES, SubtractMean("x", 200), IMAGES.astype("f4") - 200),
    "subtract_channels": (IMAGES, SubtractMean("x", MEAN), (IMAGES - MEAN[:, None, None]).astype("f4")),
    "subtract_image": (IMAGES, SubtractMean("x", IMAGES[:1]), IMAGES.astype("f4") - IMAGES[0]),
    "cast_float": (IMAGES, Cast("x", torch.float16), IMAGES.astype("f2")),
    "cast_truncates": (FRACTIONS, Cast("x", "int64"), FRACTIONS.astype("i8")),
    "cast_saturates": (FRACTIONS, Cast("x", np.uint8), FRACTIONS.clip(0, 255).astype("u1")),
    "cast_narrower": (WIDE, Cast("x", "int16"), np.full_like(WIDE, 32767, "i2")),
    "cast_large_whole_numbers": (WIDE.astype("f8"), Cast("x", "long"), WIDE),
    "cast_bool": (FRACTIONS, Cast("x", "bool"), FRACTIONS != 0),
    "cast_unsigned": (IMAGES.astype("u2") * 257, Cast("x", "int32"), IMAGES.astype("i4") * 257),
    "permute": (IMAGES, Permute("x", [2, 0, 1]), IMAGES.transpose(0, 3, 1, 2)),
    "permute_int64": (IMAGES.astype("i8"), Permute("x", [-1, 1, 0]), IMAGES.astype("i8").transpose(0, 3, 2, 1)),
    "reshape": (IMAGES, Reshape("x", [-1, 10]), IMAGES.reshape(7, 6, 10)),
    "reshape_to_number": (WIDE[:, :1], Reshape("x", []), WIDE[:, 0]),
    "flip_vector": (WIDE, RandomFlip("x", p=1), WIDE[:, ::-1]),
    "chain": (
        IMAGES,
        [Permute("x", [2, 0, 1]), CenterCrop("x", 2), Scale("x", 2), RandomFlip("x", 1), Reshape("x", -1)],
        (IMAGES.transpose(0, 3, 1, 2)[..., :2, 2:0:-1].astype("f4") * 2).reshape(7, 20),
    ),
}


@pytest.mark.parametrize("case", VALUE_CASES)
def test_values_and_axes(load, case):
    x, transform, expected = VALUE_CASES[case]
    batches = load({"x": x, "y": np.arange(7), "name": np.array([b"a"] * 7)}, transform)
    got = joined(batches, "x")
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    tolerance = {"f4": 1e-6, "f8": 1e-13}.get(got.dtype.str[1:], 0)
    assert np.abs(got.astype("f8") - expected).max() <= tolerance
    assert all(batch["x"].is_contiguous() for batch in batches)
    assert joined(batches, "y").tolist() == list(range(7))
    assert batches[1]["name"] == ["a", "a"]


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("size", [(20, 31), (90, 75)], ids=["shrink", "enlarge"])
def test_resize_is_near_pillow(load, backend, size, interpolation, dtype):
    x = np.array([smooth(48, 60, phase) for phase in range(6)]).astype(dtype)
    got = joined(load({"x": x}, Resize("x", size, interpolation)), "x")
    error = np.abs(got - np.array([pillow_resize(image, size, interpolation) for image in x]))
    assert got.dtype == x.dtype
    if backend.startswith("dali"):  # it repeats the border's pixels, where Pillow leaves out what is beyond
        assert error[..., 2:-2, 2:-2].max() <= 1.1
        assert error.max() <= 3
    else:
        assert error.max() <= (1.1 if x.dtype.kind == "u" else 1e-3)


@pytest.mark.parametrize("size", [(5, 7), (10, 12), (24, 18), (49, 224), (333, 1), (20, 36)])
def test_nearest_keeps_labels_exactly(load, size):
    mask = 2**40 + np.arange(3 * 20 * 36).reshape(3, 20, 36)
    got = joined(load({"x": mask}, Resize("x", size, "nearest")), "x")
    down, across = ((np.arange(new) + 0.5) * old / new for new, old in zip(size, (20, 36), strict=True))
    np.testing.assert_array_equal(got, mask[:, down.astype(int)[:, None], across.astype(int)], strict=True)


def test_random_resized_crop_of_an_image_and_its_mask(load):
    """The mask holds each pixel's coordinates, and is enlarged, so it shows which box was drawn."""
    x = np.array([smooth(40, 50, phase) for phase in range(60)])
    mask = np.repeat(np.mgrid[:40, :50][None], 60, 0)
    batches = load({"x": x, "mask": mask}, RandomResizedCrop(["x", "mask"], (56, 64), {"mask": "nearest"}))
    areas = []
    ratios = []
    for image, got, (down, across) in zip(x, joined(batches, "x"), joined(batches, "mask"), strict=True):
        box = image[:, down.min() : down.max() + 1, across.min() : across.max() + 1]
        assert np.abs(got - pillow_resize(box, (56, 64))).max() <= 1.1
        areas.append(box[0].size / 2000)
        ratios.append(box.shape[2] / box.shape[1])
    assert 0.07 < min(areas) < 0.2
    assert max(areas) > 0.7
    assert 0.7 < min(ratios) < 0.85
    assert 1.2 < max(ratios) < 1.42


def random_step(rng):
    """A transform, and what it does to a batch in NumPy."""
    dims = rng.permutation(3)
    dtype = str(rng.choice(["uint8", "int16", "int64", "float16", "float32", "float64"]))
    limits = np.iinfo(dtype) if "int" in dtype else np.finfo(dtype)

    def floats(x):
        return x if x.dtype.kind == "f" else x.astype("f4")

    def centre(x):
        top = (x.shape[2] - 2) // 2
        left = (x.shape[3] - 2) // 2
        return x[..., top : top + 2, left : left + 2]

    steps = [
        (CenterCrop("x", 2), centre),
        (RandomFlip("x", p=1), lambda x: x[..., ::-1]),
        (Permute("x", dims.tolist()), lambda x: x.transpose(0, *dims + 1)),
        (Reshape("x", [2, -1, 2]), lambda x: x.reshape(len(x), 2, -1, 2)),
        (Scale("x", 0.5), lambda x: floats(x) / 2),
        (SubtractMean("x", 100), lambda x: floats(x) - 100),
        (Normalize("x", 3, 2), lambda x: (x.astype("f4") - 3) / 2),
        (Cast("x", dtype), lambda x: x.astype("f8").clip(limits.min, limits.max).astype(dtype)),
    ]
    return steps[rng.integers(len(steps))]


def test_random_chains(load):
    rng = np.random.default_rng(0)
    for _ in range(30):
        x = expected = noise(6, *2 * rng.integers(1, 4, 3), dtype=rng.choice(["u1", "u2", "u4", "i8", "f4", "f8"]))
        steps = [random_step(rng) for _ in range(4)]
        for _, function in steps:
            expected = function(expected)
        chain = [step for step, _ in steps]
        got = joined(load({"x": x}, chain), "x")
        np.testing.assert_array_equal(got, expected, err_msg=f"{x.dtype} {x.shape} {chain}", strict=True)


def test_a_kept_batch_is_unchanged_and_may_be_changed(backend, tmp_path):
    name = backend.partition("-")[0]
    kind = loader_class(backend)
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=noise(96, 3, 20, 20), y=np.arange(96)))
    chain = [RandomCrop("x", 16), RandomFlip("x"), Normalize("x", MEAN, STD)]
    loader = kind(dataset, batch_size=4, transform=chain, backend=name)
    loader.set_epoch(0)
    kept = [(batch, {key: value.clone() for key, value in batch.items()}) for batch in loader]
    for batch, copy in kept:
        torch.testing.assert_close(batch, copy, atol=0, rtol=0)
        batch["x"].zero_()
        batch["y"].zero_()
    torch.testing.assert_close(list(loader), [copy for _, copy in kept], atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["h5", "npz", "npy"])
def test_mean_from_a_file(load, tmp_path, kind):
    mean, path = IMAGES.mean(0, keepdims=True), tmp_path / f"mean.{kind}"
    transform = SubtractMean("x", path)  # before the file exists, as when `prepare_data` writes it
    {"h5": write_h5, "npz": np.savez, "npy": lambda path, mean: np.save(path, mean)}[kind](path, mean=mean)
    np.testing.assert_allclose(joined(load({"x": IMAGES}, transform), "x"), IMAGES - mean, atol=2e-5)


@needs_public_data
def test_caffe_samples_in_both_orders(load):
    dataset = HDF5Dataset(PUBLIC_DATA / "caffe" / "sample_data.h5")
    with h5py.File(PUBLIC_DATA / "caffe" / "sample_data.h5") as file:
        steps = [SubtractMean("data", file["data"][:].mean(0)), Scale("data", 0.5)]
    assert joined(load(dataset, steps), "data")[:3, 0, 0, 0].tolist() == [-540, -420, -300]
    assert joined(load(dataset, steps[::-1]), "data")[:3, 0, 0, 0].tolist() == [-1080, -960, -840]


UNFIT = {
    "crop_too_large": (RandomCrop("x", 7, padding=1), r"RandomCrop\('x'\).*\(3, 4, 5\).*7 x 7 is larger.*a\.h5, row 0"),
    "mean_too_short": (Normalize("x", [1, 2], 1), "`mean` has 2 values, but axis 0 has 3 channels"),
    "mean_image_of_other_shape": (SubtractMean("x", np.ones((3, 5, 4))), r"the mean has shape \(3, 5, 4\)"),
    "unknown_field": (Scale("z", 2), "needs 'z', but batches have 'x', 'y'"),
    "not_an_image": (CenterCrop("y", 1), "images are CHW or HW"),
    "batch_axis_in_dims": (Permute("x", [0, 3, 1, 2]), "Leave out the batch axis"),
    "wrong_count": (Reshape("x", [7, -1]), "60 values do not make"),
    "decoding_pixels": (DecodeImage("x"), "needs each file's bytes"),
    "mask_of_other_size": ([Reshape("y", [1, 1]), RandomCrop(["x", "y"], 1)], "cuts its fields alike"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_data_that_does_not_fit(load, case):
    transform, message = UNFIT[case]
    with pytest.raises(ValueError, match=message):
        load({"x": IMAGES, "y": np.arange(7)}, transform)


@pytest.mark.parametrize(
    ("kind", "arguments", "named"),
    [
        (RandomCrop, ("x", 0), "size"),
        (RandomCrop, ("x", 4, -1), "padding"),
        (Resize, ("x", [1, 2, 3]), "size"),
        (Resize, ("x", 4, "cubic"), "interpolation"),
        (Resize, ("x", 4, {"mask": "nearest"}), "interpolation"),
        (RandomFlip, (["x", "x"],), "field"),
        (RandomFlip, (0.5,), "field"),
        (RandomFlip, ("x", 2), "p"),
        (Normalize, ("x", 1), "std"),
        (Normalize, ("x", 1, [1, 0]), "std"),
        (Scale, ("x", "1/255"), "factor"),
        (SubtractMean, ("x", [np.nan]), "mean"),
        (Cast, ("x", "float8"), "dtype"),
        (Permute, ("x", [0, 0]), "dims"),
        (Reshape, ("x", [-1, -1]), "shape"),
        (DecodeImage, ("x", "BGR"), "mode"),
    ],
)
def test_bad_arguments(kind, arguments, named):
    with pytest.raises(ValueError, match=f"{kind.__name__}'s {named}="):
        kind(*arguments)


def test_users_functions_get_seeded_draws_between_built_ins(tmp_path):
    def shift(batch, rng):
        return batch | {"shift": rng.uniform(-1, 1), "training": rng.training, "x": batch["x"].bfloat16()}

    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=IMAGES))
    chain = [CenterCrop("x", 2), shift, RandomFlip("x", 1)]
    small, large = (list(Loader(dataset, transform=chain, shuffle=False, batch_size=n)) for n in (2, 7))
    assert joined(small, "shift").tolist() == large[0]["shift"].tolist()
    assert len(set(joined(small, "shift"))) == 7
    assert large[0]["training"]
    assert large[0]["x"].dtype == torch.bfloat16
    np.testing.assert_array_equal(large[0]["x"].float(), IMAGES[..., 1:3, 2:0:-1])


def test_tuples_from_a_users_dataset():
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(IMAGES), torch.arange(7))
    ((x, y),) = Loader(dataset, transform=[RandomFlip(0, 1), Cast(0, "bfloat16")])
    np.testing.assert_array_equal(x.float(), IMAGES[y][..., ::-1])


def test_one_large_batch_is_shared_among_threads(tmp_path):
    x = noise(40, 3, 256, 256)
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=x))
    (batch,) = Loader(dataset, transform=RandomFlip("x", 1), batch_size=40, num_threads=3, shuffle=False)
    np.testing.assert_array_equal(batch["x"], x[..., ::-1])


@pytest.mark.parametrize("threads", [0, 2])
def test_large_buffers_are_reused_only_when_no_view_is_left(tmp_path, threads):
    x = noise(30, 3, 600, 600)
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=x))
    views = [lambda t: t[0, 1], lambda t: t.numpy()[0][1], lambda t: np.from_dlpack(t)[0, 1]]
    kept = {}
    addresses = []
    for row, batch in enumerate(
        Loader(dataset, transform=Scale("x", 2), batch_size=1, shuffle=False, num_threads=threads, prefetch=4)
    ):
        addresses.append(batch["x"].data_ptr())
        if row % 4 == 0:
            kept[row] = views[row % 3](batch["x"])
    assert len(set(addresses)) < 30
    for row, view in kept.items():
        np.testing.assert_array_equal(view, x[row, 1] * 2.0)


def test_every_transform_survives_a_checkpoint_and_a_pickle(tmp_path):
    chain = [
        *(Resize("x", 12, {"x": "bicubic"}), RandomResizedCrop("x", 10, scale=(0.5, 1)), RandomCrop("x", (8, 8), 1)),
        *(CenterCrop("x", 6), RandomFlip("x"), SubtractMean("x", np.ones((3, 6, 6))), Scale("x", 2), Normalize("x")),
        *(Permute("x", (1, 2, 0)), Reshape("x", -1), Cast("x", torch.float64)),
    ]
    data = HDF5DataModule(write_h5(tmp_path / "a.h5", x=IMAGES), transform=chain)
    torch.save(dict(data.hparams), tmp_path / "saved.pt")
    copies = [HDF5DataModule(**torch.load(tmp_path / "saved.pt", weights_only=True)), pickle.loads(pickle.dumps(data))]
    expected = list(data.train_dataloader())
    for copy in copies:
        torch.testing.assert_close(list(copy.train_dataloader()), expected, atol=0, rtol=0)
