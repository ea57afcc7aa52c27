"""Encoded images and other rows of varying size, on every back end, against Pillow."""

import io

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from support import joined
from transform_support import MEAN, STD, noise, pillow_resize, smooth

from batchloom import DataError, HDF5Dataset, Loader
from batchloom.transforms import (
    CenterCrop,
    DecodeImage,
    Normalize,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    SubtractMean,
)


def encode(image, kind, mode="RGB"):
    picture, file = Image.fromarray(image.transpose(1, 2, 0)), io.BytesIO()
    picture = Image.fromarray(image[0].astype("u2") * 257) if mode == "I;16" else picture.convert(mode)
    picture.save(file, kind)
    return file.getvalue()


def write_images(path, files, **options):
    with h5py.File(path, "w") as file:
        rows = file.create_dataset("x", (len(files),), h5py.vlen_dtype("u1"))
        for at, data in enumerate(files):
            rows[at] = np.frombuffer(data, "u1")
        file["y"] = np.arange(len(files))
    return HDF5Dataset(path, **options)


KINDS = [("JPEG", m) for m in ("RGB", "L", "CMYK")] + [("PNG", m) for m in ("RGB", "L", "RGBA", "LA", "P", "1", "I;16")]
FILES = [encode(smooth(40 + 3 * at, 70 - 4 * at, at), *kind) for at, kind in enumerate(KINDS)]


def pillow_decode(data, mode="RGB"):
    picture = Image.open(io.BytesIO(data))
    if picture.mode == "I;16":
        picture = Image.fromarray((np.asarray(picture) // 257).astype("u1"))
    return np.atleast_3d(np.asarray(picture.convert(mode))).transpose(2, 0, 1)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_decode_mixed_sizes_and_modes(load, backend, tmp_path, mode):
    batches = load(write_images(tmp_path / "i.h5", FILES, ragged="list"), DecodeImage("x", mode))
    for got, data in zip([image for batch in batches for image in batch["x"]], FILES, strict=True):
        assert got.dtype == torch.uint8
        np.testing.assert_allclose(got.numpy(), pillow_decode(data, mode), atol=4 * (backend == "dali-cuda"), rtol=0)


@pytest.mark.parametrize("ragged", [None, "list", "pad"])
def test_imagenet_evaluation_recipe(load, backend, tmp_path, ragged):
    chain = [DecodeImage("x"), Resize("x", 32), CenterCrop("x", 28), Normalize("x", MEAN, STD)]
    batches = load(write_images(tmp_path / "i.h5", FILES, ragged=ragged), chain, training=False)
    assert list(batches[0]) == ["x", "y"]
    for got, data in zip(joined(batches, "x"), FILES, strict=True):
        image = pillow_decode(data)
        height, width = (side * 32 // min(image.shape[1:]) for side in image.shape[1:])
        top, left = (height - 28) // 2, (width - 28) // 2
        expected = pillow_resize(image, (height, width))[:, top : top + 28, left : left + 28]
        error = np.abs(got * STD[:, None, None] + MEAN[:, None, None] - expected).max()
        assert error <= (5 if backend == "dali-cuda" else 1.1)


def test_imagenet_training_recipe_matches_torch(load, tmp_path):
    dataset = write_images(tmp_path / "i.h5", FILES)
    chain = [DecodeImage("x"), RandomResizedCrop("x", 80), RandomFlip("x"), Normalize("x", MEAN, STD)]
    expected = joined(list(Loader(dataset, transform=chain, shuffle=False, num_threads=0)), "x")
    np.testing.assert_allclose(joined(load(dataset, chain), "x"), expected, atol=5 / 50)


def test_decode_other_ways_of_storing_files(load):
    files = [encode(smooth(8, 9, phase), "PNG") for phase in range(6)]
    width = max(map(len, files)) + 3
    rows = np.array([np.frombuffer(data.ljust(width, b"\0"), "u1") for data in files])
    batches = load({"rows": rows, "strings": np.array(files)}, DecodeImage(["rows", "strings"]))
    for key in ("rows", "strings"):
        np.testing.assert_array_equal(joined(batches, key), [smooth(8, 9, phase) for phase in range(6)])


def test_palette_masks_keep_their_classes(load, tmp_path):
    classes, file = noise(6, 7) % 21, io.BytesIO()
    picture = Image.fromarray(classes)
    picture.putpalette(noise(21 * 3).tolist())
    picture.save(file, "PNG")
    batches = load(write_images(tmp_path / "i.h5", [file.getvalue()] * 2), DecodeImage("x", "P"))
    np.testing.assert_array_equal(joined(batches, "x"), [[classes]] * 2)


def test_mixed_sizes_are_padded_on_request_and_else_refused(load, tmp_path):
    (batch,) = load(write_images(tmp_path / "i.h5", FILES[3:5], ragged="pad"), [DecodeImage("x"), RandomFlip("x", 1)])
    assert batch["x_shapes"].tolist() == [[3, 49, 58], [3, 52, 54]]
    np.testing.assert_array_equal(batch["x"][1, :, :, :54], pillow_decode(FILES[4])[..., ::-1])
    assert not batch["x"][1, :, :, 54:].any()
    with pytest.raises(DataError, match=r"j\.h5, row 1: 'x' has shape \(3, 43, 66\).*Crop or resize"):
        load(write_images(tmp_path / "j.h5", FILES), DecodeImage("x"))


def test_padding_of_ragged_rows_is_not_data(load, tmp_path):
    (batch,) = load(write_images(tmp_path / "i.h5", [b"\1\2\3", b"\4"]), [RandomFlip("x", 1), SubtractMean("x", 10)])
    assert batch["x"].tolist() == [[-7, -8, -9], [-6, 0, 0]] and batch["x_lengths"].tolist() == [3, 1]


BAD_FILES = {
    "not_an_image": b"hello",
    "empty": b"",
    "jpeg_cut_short": FILES[0][:-150],
    "png_cut_short": FILES[3][:-400],
    "png_damaged": FILES[3][:200] + bytes(50) + FILES[3][250:],
}


@pytest.mark.parametrize("damage", BAD_FILES)
def test_an_image_that_does_not_decode_is_named(load, tmp_path, damage):
    write_images(tmp_path / "good.h5", FILES[:4]).close()
    write_images(tmp_path / "spoilt.h5", [*FILES[:3], BAD_FILES[damage], FILES[0]]).close()
    dataset = HDF5Dataset([tmp_path / "good.h5", tmp_path / "spoilt.h5"])
    with pytest.raises(DataError, match=r"spoilt\.h5, row 3: the image in 'x' does not decode"):
        load(dataset, [DecodeImage("x"), Resize("x", (8, 8))])
