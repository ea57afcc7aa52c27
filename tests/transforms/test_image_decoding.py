"""Encoded images and other rows of varying size, on every back end, against Pillow."""

import io

import h5py
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import joined
from support.transforms import MEAN, STD, noise, pillow_resize, smooth

from batchloom import DataError, HDF5Dataset, Loader
from batchloom.transforms import (
    CenterCrop,
    DecodeImage,
    Normalize,
    Permute,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    SubtractMean,
)


def encode(image, kind, mode="RGB"):
    picture = Image.fromarray(image.transpose(1, 2, 0))
    file = io.BytesIO()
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
        top = (height - 28) // 2
        left = (width - 28) // 2
        expected = pillow_resize(image, (height, width))[:, top : top + 28, left : left + 28]
        error = np.abs(got * STD[:, None, None] + MEAN[:, None, None] - expected).max()
        assert error <= (5 if backend == "dali-cuda" else 1.1)


def test_imagenet_training_recipe_matches_torch(load, tmp_path):
    dataset = write_images(tmp_path / "i.h5", FILES)
    chain = [DecodeImage("x"), RandomResizedCrop("x", 80), RandomFlip("x"), Normalize("x", MEAN, STD)]
    expected = joined(list(Loader(dataset, transform=chain, shuffle=False, num_threads=0)), "x")
    np.testing.assert_allclose(joined(load(dataset, chain), "x"), expected, atol=5 / 50)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_on_request(load, tmp_path, kind):
    files = []
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(noise(5, 7, 3)).save(file := io.BytesIO(), kind, exif=exif)
        files.append(file.getvalue())
    dataset = write_images(tmp_path / "i.h5", files, ragged="list")
    for applies in (False, True):
        batches = load(dataset, DecodeImage("x", apply_exif_orientation=applies))
        for got, data in zip([image for batch in batches for image in batch["x"]], files, strict=True):
            picture = Image.open(io.BytesIO(data))
            expected = ImageOps.exif_transpose(picture) if applies else picture
            np.testing.assert_array_equal(got.permute(1, 2, 0), expected)


def test_decode_other_formats(load, tmp_path):
    kinds = [("WEBP", "RGBA"), ("BMP", "P"), ("GIF", "P"), ("TIFF", "CMYK"), ("TIFF", "I;16"), ("PPM", "L")]
    files = [encode(smooth(8, 9, at), *kind) for at, kind in enumerate(kinds)]
    batches = load(write_images(tmp_path / "i.h5", files), DecodeImage("x"))
    np.testing.assert_array_equal(joined(batches, "x"), list(map(pillow_decode, files)))


def test_decode_other_ways_of_storing_files(load):
    files = [encode(smooth(8, 9, phase), "PNG") for phase in range(6)]
    width = max(map(len, files)) + 3
    rows = np.array([np.frombuffer(data.ljust(width, b"\0"), "u1") for data in files])
    batches = load({"rows": rows, "strings": np.array(files)}, DecodeImage(["rows", "strings"]))
    for key in ("rows", "strings"):
        np.testing.assert_array_equal(joined(batches, key), [smooth(8, 9, phase) for phase in range(6)])


FRAMES = [smooth(12, 16, phase) for phase in range(7)]


def write_frames(path, storage):
    files = [encode(frame, "PNG") for frame in FRAMES]
    width = max(map(len, files)) + 5
    if storage == "variable":
        return write_images(path, files).close()
    with h5py.File(path, "w") as file:
        strings = np.array(files, f"S{width}")
        forms = {"strings": strings, "opaque": strings.view(f"V{width}"), "padded": strings.view("u1").reshape(7, -1)}
        file["x"] = forms[storage]


@pytest.mark.parametrize("ragged", [None, "list"])
@pytest.mark.parametrize("storage", ["padded", "variable", "strings", "opaque"])
def test_windows_of_encoded_frames(load, tmp_path, storage, ragged):
    write_frames(tmp_path / "i.h5", storage)
    batches = load(HDF5Dataset(tmp_path / "i.h5", ["x"], window=3, window_pad="edge", ragged=ragged), DecodeImage("x"))
    assert list(batches[0]) == ["x", "window_mask"]
    expected = np.array(FRAMES)[np.minimum(6, np.arange(7)[:, None] + np.arange(3))]
    np.testing.assert_array_equal([sample.numpy() for batch in batches for sample in batch["x"]], expected)


def test_frames_of_a_sample_are_transformed_alike(load, tmp_path):
    files = np.array([encode(frame, "PNG") for frame in FRAMES[:6]])
    pick = np.random.default_rng(0).integers(6, size=(9, 2, 3))
    chain = [RandomCrop("x", 8), RandomFlip("x"), Normalize("x", MEAN, STD, axis=2), Permute("x", [2, 0, 1, 3, 4])]
    got = joined(load({"x": files[pick]}, [DecodeImage("x"), *chain]), "x")
    expected = joined(load({"x": np.array(FRAMES)[pick]}, [RandomFlip("x", 0), *chain]), "x")
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_opaque_files_of_different_lengths(load, tmp_path):
    with h5py.File(tmp_path / "i.h5", "w") as file:
        for number, frame in enumerate(FRAMES):
            file[f"images/{number}"] = np.void(encode(frame, "PNG"))
    dataset = HDF5Dataset(tmp_path / "i.h5", {"x": "images/*"}, row_axis=None, ragged="pad")
    np.testing.assert_array_equal(joined(load(dataset, DecodeImage("x")), "x"), FRAMES)


def test_only_masked_steps_may_hold_no_file(load):
    files = np.array([[encode(FRAMES[0], "PNG"), b""], [b"", b""]])
    (batch,) = load({"x": files, "x_mask": files != b""}, DecodeImage("x"))
    np.testing.assert_array_equal(batch["x"][0, 0], FRAMES[0])
    assert batch["x"].shape == (2, 2, 3, 12, 16)
    assert not batch["x"].flatten(0, 1)[1:].any()
    with pytest.raises(DataError, match=r"row 0: the image in 'x' does not decode"):
        load({"x": files}, DecodeImage("x"))
    with pytest.raises(DataError, match=r"row 0.*frames differ in size"):
        load({"x": np.array([FILES[3:5]])}, DecodeImage("x"))


def test_palette_masks_keep_their_classes(load, tmp_path):
    classes = noise(6, 7) % 21
    file = io.BytesIO()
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
    assert batch["x"].tolist() == [[-7, -8, -9], [-6, 0, 0]]
    assert batch["x_lengths"].tolist() == [3, 1]


BAD_FILES = {
    "not_an_image": b"hello",
    "empty": b"",
    "tiff_of_floats": encode(smooth(8, 9), "TIFF", "F"),
    "tiff_cut_short": encode(smooth(8, 9), "TIFF")[:-40],
    "webp_cut_short": encode(smooth(8, 9), "WEBP")[:-40],
    "jpeg_cut_short": FILES[0][:-150],
    "jpeg_cut_short_and_padded": FILES[0][:-150] + bytes(4000),
    "git_lfs_pointer": b"version https://git-lfs.github.com/spec/v1\n",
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


def jpeg(image, **options):
    file = io.BytesIO()
    Image.fromarray(image.transpose(1, 2, 0)).save(file, "JPEG", **options)
    return file.getvalue()


def with_thumbnail(data):
    """Its header then holds another file's, as a camera's does."""
    thumbnail = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + jpeg(noise(3, 8, 8))
    return data[:2] + b"\xff\xe1" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail + data[2:]


def test_jpeg_files_of_every_kind_give_pillows_pixels(tmp_path):
    kinds = [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"progressive": True}, {"keep_rgb": True}]
    files = [jpeg(noise(3, *size), **kind) for kind in kinds for size in ((1, 1), (17, 33), (33, 17), (17, 33))]
    files += map(with_thumbnail, files.copy())
    loader = Loader(write_images(tmp_path / "i.h5", files, ragged="list"), transform=DecodeImage("x"), shuffle=False)
    for got, data in zip([image for batch in loader for image in batch["x"]], files, strict=True):
        np.testing.assert_array_equal(got, pillow_decode(data))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_damaged_jpeg_fails_or_decodes_as_it_does_in_pillow(tmp_path):
    rng = np.random.default_rng(0)
    sound = jpeg(smooth(24, 40))
    outcomes = set()
    for _ in range(120):
        data = bytearray(sound)
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        if rng.random() < 0.2:
            del data[rng.integers(1, len(data)) : rng.choice([-2, None])]
        loader = Loader(write_images(tmp_path / "i.h5", [bytes(data)]), transform=DecodeImage("x"))
        try:
            expected = pillow_decode(bytes(data))
        except (OSError, SyntaxError):
            outcomes.add("refused")
            with pytest.raises(DataError, match=r"i\.h5, row 0.*does not decode"):
                list(loader)
        else:
            outcomes.add("decoded")
            np.testing.assert_array_equal(next(iter(loader))["x"][0], expected)
    assert outcomes == {"refused", "decoded"}
