"""Fashion-MNIST, by Zalando Research, from its four IDX files to gzip HDF5."""

import gzip
import math
import zlib
from pathlib import Path

import h5py
import numpy as np

from batchloom.config_values import launch_path
from batchloom.errors import DataError
from batchloom.storage.writing import atomically

_IDX_PREFIX_OF_SPLIT = {"train": "train", "test": "t10k"}
_IDX_UINT8 = 8  # IDX's code for the type of the values
_IDX_WORD_BYTES = 4  # the length of the magic number, and of each size after it
_CHUNK_ROWS = 256  # about 200 kB of images in each gzip chunk
_FORMAT_VERSION = 1
_REMEDY = (
    "Install Debian's dataset-fashion-mnist, or download the four IDX files from "
    "https://github.com/zalandoresearch/fashion-mnist and set prepare.source to their folder."
)


def convert(source: str, target: str) -> None:
    """Convert Fashion-MNIST to `train.h5` and `test.h5`, each with images `x` and labels `y`.

    Files that exist are left as they are.

    Args:
        source: The folder of the four IDX files, which may be gzipped.
        target: The folder to write in. It is made if need be.

    Raises:
        DataError: An IDX file is missing or damaged.

    Example:
        This needs the downloaded IDX files.

        >>> import os
        >>> from batchloom.demos import fashion_mnist
        >>> fashion_mnist.convert("downloads", "fashion")  # doctest: +SKIP
        >>> sorted(os.listdir("fashion"))  # doctest: +SKIP
        ['test.h5', 'train.h5']
    """
    source_folder = launch_path(source)
    for split, prefix in _IDX_PREFIX_OF_SPLIT.items():
        path = launch_path(target) / f"{split}.h5"
        if path.exists():
            continue

        images = _read_idx(source_folder / f"{prefix}-images-idx3-ubyte", ndim=3)
        labels = _read_idx(source_folder / f"{prefix}-labels-idx1-ubyte", ndim=1)
        if len(images) != len(labels):
            raise DataError(f"{source_folder}: {prefix} has {len(images)} images but {len(labels)} labels. {_REMEDY}")
        _write_hdf5(path, {"x": images, "y": labels})


def _write_hdf5(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with atomically(path) as temporary, h5py.File(temporary, "w") as file:
        file.attrs["format_version"] = _FORMAT_VERSION
        for name, values in arrays.items():
            chunk_rows = min(_CHUNK_ROWS, len(values))
            file.create_dataset(name, data=values, chunks=(chunk_rows, *values.shape[1:]), compression="gzip")


def _read_idx(plain_path: Path, ndim: int) -> np.ndarray:
    """Read an IDX file of bytes from `plain_path`, or else from the same name with `.gz`.

    The format is two zero bytes, a type code, the number of axes, each axis's size in big-endian, and then the values.
    """
    path = plain_path if plain_path.is_file() else plain_path.with_suffix(".gz")
    if not path.is_file():
        raise DataError(f"{path} does not exist. {_REMEDY}")

    content = path.read_bytes()
    if path != plain_path:
        try:
            content = gzip.decompress(content)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{path} is damaged: {error}. {_REMEDY}") from error

    header_length = _IDX_WORD_BYTES * (1 + ndim)
    magic, *sizes = (content[start : start + _IDX_WORD_BYTES] for start in range(0, header_length, _IDX_WORD_BYTES))
    shape = [int.from_bytes(size, "big") for size in sizes]

    value_count = math.prod(shape)
    is_idx = magic == bytes([0, 0, _IDX_UINT8, ndim])
    is_whole = value_count > 0 and len(content) == header_length + value_count
    if not (is_idx and is_whole):
        raise DataError(f"{path} is not a whole IDX file of bytes with {ndim} axes. {_REMEDY}")
    return np.frombuffer(content, np.uint8, offset=header_length).reshape(shape)
