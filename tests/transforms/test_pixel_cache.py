"""`cache_decoded` for images: each is decoded once, and the pixels are always those of the file as it is."""

import os

import h5py
import numpy as np
import pytest
import simplejpeg
import torch
from support import joined
from support.images import photo, pixels_of, write_folder, write_tar
from support.storage import assert_same_batches

from batchloom import ArrayDataModule, ArrayDataset, Loader
from batchloom.transforms import DecodeImage, PerSample, RandomFlip, RandomResizedCrop

FILES = [photo(seed, (64, 48)) for seed in range(8)]


@pytest.fixture
def decoded(monkeypatch):
    """Has an item for each JPEG file that is decoded."""
    calls = []
    decode = simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *args, **kwargs: calls.append(1) or decode(*args, **kwargs))
    return calls


def write(folder, kind, files=FILES):
    """The source, and the path of its images."""
    named = {f"{at}.jpg": file for at, file in enumerate(files)}
    if kind == "folder":
        return write_folder(folder / "photos", named), {"x": "image"}
    if kind == "tar":
        return write_tar(folder / "a.tar", named), {"x": "jpg"}
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=np.array(files), compression="gzip")
    return folder / "a.h5", {"x": "x"}


def cached(tmp_path, source, mode="RGB", **options):
    dataset = ArrayDataset(*source, cache_dir=tmp_path / "cache", cache_decoded=True, **options)
    return Loader(dataset, batch_size=3, shuffle=False, transform=DecodeImage("x", mode))


def assert_pixels(loader, files=FILES):
    np.testing.assert_array_equal(joined(list(loader), "x"), list(map(pixels_of, files)))


@pytest.mark.parametrize("no_maps", ["", "1"])
@pytest.mark.parametrize("kind", ["folder", "tar", "hdf5"])
def test_epochs_splits_and_runs_decode_each_image_once(tmp_path, decoded, monkeypatch, kind, no_maps):
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", no_maps)
    source, fields = write(tmp_path, kind)

    def run(**options):
        transform = [DecodeImage("x"), RandomResizedCrop("x", 16), RandomFlip("x")]
        data = ArrayDataModule(source, 0.25, fields=fields, transform=transform, seed=0, batch_size=4, **options)
        return [batch for loader in (data.train_dataloader(), data.val_dataloader()) for batch in (*loader, *loader)]

    expected = run()
    decoded.clear()
    for _ in range(2):
        assert_same_batches(run(cache_dir=tmp_path / "cache", cache_decoded=True), expected)
    assert len(decoded) == len(FILES)


def test_a_file_with_the_same_size_and_time_is_not_mistaken(tmp_path):
    files = [photo(seed, kind="BMP") for seed in range(3)]
    source = write(tmp_path, "folder", files[:2])
    loader = cached(tmp_path, source)
    assert_pixels(loader, files[:2])
    path = source[0] / "1.jpg"
    before = path.stat()
    path.write_bytes(files[2])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_pixels(loader, files[::2])


def test_modes_and_windows_share_a_cache(tmp_path):
    source = write(tmp_path, "tar")
    assert joined(list(cached(tmp_path, source, "L")), "x").shape == (8, 1, 48, 64)
    assert_pixels(cached(tmp_path, source))
    windows = joined(list(cached(tmp_path, source, window=2, stride=2)), "x")
    np.testing.assert_array_equal(windows.reshape(8, 3, 48, 64), list(map(pixels_of, FILES)))


@pytest.mark.parametrize("kept", [0, 100, -5000, -1])
@pytest.mark.parametrize("cut", [False, True])
def test_a_damaged_cache_gives_no_wrong_pixels(tmp_path, kept, cut):
    source = write(tmp_path, "folder")
    loader = cached(tmp_path, source)
    assert_pixels(loader)
    assert_pixels(loader)
    (path,) = (tmp_path / "cache").rglob("*.rows")
    data = path.read_bytes()
    path.write_bytes(data[:kept] + (b"" if cut else bytes(255 - byte for byte in data[kept:])))
    for again in (loader, loader, cached(tmp_path, source)):
        assert_pixels(again)


def test_images_beyond_the_limit_are_decoded_each_time(tmp_path, decoded):
    loader = cached(tmp_path, write(tmp_path, "tar"), cache_limit=4 * 64 * 48 * 3)
    with pytest.warns(UserWarning, match="Raise `cache_limit`"):
        assert_pixels(loader)
    assert_pixels(loader)
    assert len(decoded) == 8 + 5


def test_pixels_are_kept_before_a_function_for_each_sample(tmp_path, decoded):
    dataset = ArrayDataset(*write(tmp_path, "tar"), cache_dir=tmp_path / "cache", cache_decoded=True)
    loader = Loader(dataset, shuffle=False, transform=[DecodeImage("x"), PerSample(torch.clone, "x", evaluate=True)])
    for _ in range(2):
        assert_pixels(loader)
    assert len(decoded) == len(FILES)
