"""Fashion-MNIST, by Zalando Research, from its four IDX files to gzip HDF5."""

import gzip
import math
import zlib
from pathlib import Path

import h5py
import numpy as np

from batchloom.config_values import launch_folder
from batchloom.errors import DataError
from batchloom.io.writing import atomically

_PREFIXES = {"train": "train", "test": "t10k"}
_CHUNK_ROWS = 256
_REMEDY = (
    "Install Debian's dataset-fashion-mnist, or download the four IDX files from "
    "https://github.com/zalandoresearch/fashion-mnist and set prepare.source to their folder."
)


def convert(source: str, target: str) -> None:
    """Write train.h5 and test.h5, with images `x` and labels `y`, into `target` unless they are there."""
    folder, out = (Path(launch_folder(), Path(str(given)).expanduser()) for given in (source, target))
    for split, prefix in _PREFIXES.items():
        if (out / f"{split}.h5").exists():
            continue
        images = _read_idx(folder / f"{prefix}-images-idx3-ubyte", axes=3)
        labels = _read_idx(folder / f"{prefix}-labels-idx1-ubyte", axes=1)
        if len(images) != len(labels):
            raise DataError(f"{folder}: {prefix} has {len(images)} images but {len(labels)} labels. {_REMEDY}")
        with atomically(out / f"{split}.h5") as temporary, h5py.File(temporary, "w") as file:
            file.attrs["format_version"] = 1
            for name, values in (("x", images), ("y", labels)):
                chunks = (min(_CHUNK_ROWS, len(values)), *values.shape[1:])
                file.create_dataset(name, data=values, chunks=chunks, compression="gzip")


def _read_idx(plain: Path, axes: int) -> np.ndarray:
    """IDX is two zero bytes, a type (8 is uint8), the number of axes, their big-endian sizes, then the values."""
    path = plain if plain.is_file() else plain.with_suffix(".gz")
    if not path.is_file():
        raise DataError(f"{path} does not exist. {_REMEDY}")
    try:
        content = path.read_bytes() if path == plain else gzip.decompress(path.read_bytes())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is damaged: {error}. {_REMEDY}") from error
    start = 4 + 4 * axes
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, axes]) or not 0 < math.prod(shape) == len(content) - start:
        raise DataError(f"{path} is not a whole IDX file of bytes with {axes} axes. {_REMEDY}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
