"""Folders of images and tar shards, and what they should read as."""

import io
import tarfile

import numpy as np
from PIL import Image

from batchloom import Loader


def photo(seed, size=(24, 16), kind="JPEG", mode="RGB", **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def pixels_of(file):
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB")).transpose(2, 0, 1)


def write_folder(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_tar(path, members, mode="w", **options):
    with tarfile.open(path, mode, **options) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def npy(values):
    np.save(out := io.BytesIO(), values)
    return out.getvalue()


def assert_once_on_ranks_and_resumes(dataset, key):
    """Three ranks give each sample's name once, also if all go on from a saved state in mid-epoch."""
    seen = []
    for rank in range(3):
        options = {"batch_size": 2, "training": True, "seed": 5, "rank": rank, "world_size": 3}
        loader = Loader(dataset, **options)
        batches = iter(loader)
        seen += next(batches)[key]
        resumed = Loader(dataset, **options)
        resumed.load_state_dict(loader.state_dict())
        rest = [batch[key] for batch in resumed]
        assert rest == [batch[key] for batch in batches]
        seen += [name for names in rest for name in names]
    assert sorted(seen) == sorted(dataset[at][key] for at in range(len(dataset)))
    assert seen != sorted(seen)
