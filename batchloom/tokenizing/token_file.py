"""What the writers of token files share.

A token file is HDF5, with the arrays `train`, `val` and `test` and the vocabulary in its attributes. The sizes and the
dtype of those arrays are known only after all text was seen. So the ids first go to a spool, a nameless temporary file,
and memory does not grow with the text.
"""

import os
from collections.abc import Sequence
from typing import IO, NamedTuple

import h5py
import numpy as np
from tqdm import tqdm

from batchloom.datasets.language_model.vocabulary import EOS_KEY, attributes_of
from batchloom.tokenizing.encoders import Encoder

SPOOL_DTYPE = np.dtype("<u4")  # of the ids in a spool
_VALUES_PER_COPY = 2**20  # bounds the memory of copying a spool


class TokenFileSummary(NamedTuple):
    """What was written to a token file."""

    tokens: dict[str, int]  # the count in each split
    vocab_size: int
    eos_token_id: int | None
    examples: dict[str, int] | None = None  # the count in each split, if the file marks them
    longest: int = 0  # the tokens in the longest example
    notes: Sequence[str] = ()  # sentences about what was left out


def check_fractions(val: float, test: float) -> None:
    if not (val >= 0 and test >= 0 and val + test < 1):
        raise ValueError(f"--val {val} and --test {test} must be fractions that leave something to train on.")


def split_counts(total: int, val: float, test: float) -> dict[str, int]:
    """How many of `total` tokens or examples each split gets, in the order in which the splits follow each other."""
    val_count = int(val * total)
    test_count = int(test * total)
    return {"train": total - val_count - test_count, "val": val_count, "test": test_count}


def progress_bar(files: Sequence[str], quiet: bool) -> tqdm:
    """A bar over the stored bytes of the input. It has no total for a pipe, whose size is 0."""
    size = sum(os.path.getsize(file) for file in files)
    return tqdm(total=size if size else None, desc="Tokenizing", unit="B", unit_scale=True, disable=quiet)


def id_dtype(vocab_size: int) -> np.dtype:
    """The smallest unsigned dtype that holds every id."""
    return np.min_scalar_type(vocab_size - 1)


def write_vocabulary(token_file: h5py.File, encoder: Encoder) -> None:
    token_file.attrs.update(attributes_of(encoder.vocabulary()))
    if encoder.eos is not None:
        token_file.attrs[EOS_KEY] = encoder.eos


def copy_from_spool(spool: IO[bytes], target: h5py.Dataset, dtype: np.dtype = SPOOL_DTYPE, subtract: int = 0) -> None:
    """Fill `target` with the spool's next values, which are stored there as `dtype`."""
    for start in range(0, len(target), _VALUES_PER_COPY):
        count = min(_VALUES_PER_COPY, len(target) - start)
        values = np.frombuffer(spool.read(count * dtype.itemsize), dtype)
        target[start : start + count] = (values - subtract).astype(target.dtype, copy=False)
