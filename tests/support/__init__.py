"""Builders, servers and scripts that the tests share. The helpers that most test files need are here."""

import contextlib
import os
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

# So that a failed comparison in one of these shows its values, as it does in a test.
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("memory", "processes", "storage", "stored")))

from .isolation import THREADS_OF_EARLIER_TESTS  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
PUBLIC_DATA = ROOT.parent / "shared" / "data"
needs_public_data = pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public sample files are absent")


def write_h5(path, options=None, **arrays):
    """Writes `arrays` under their names. `options` go to h5py's `create_dataset`."""
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options or {}))
    return str(path)


def numbered_h5(path, rows, first=0, width=6, chunk=None):
    """`y` is each row's number, and `x` follows from it. With `chunk`, `x` is compressed, so many rows at a time."""
    y = np.arange(first, first + rows)
    options = {}
    if chunk and rows:
        options = {"compression": "gzip", "chunks": (min(chunk, rows), width)}

    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=numbered_x(y, width), **options)
        file["y"] = y
    return str(path)


def numbered_x(y, width=6):
    """The `x` that `numbered_h5` writes for the rows `y`."""
    return ((np.asarray(y)[:, None] * 7 + np.arange(width)) % 1009).astype("f4")


def overwrite(path, offset, data):
    """Replaces bytes of a file in place."""
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip_bits(path, offset, mask=0xFF):
    """Inverts the bits of `mask` in one byte of a file."""
    byte = Path(path).read_bytes()[offset]
    overwrite(path, offset, bytes([byte ^ mask]))


def values_of(batches, key="y"):
    """One key of each batch, as lists."""
    return [batch[key].tolist() for batch in batches]


def joined(batches, key):
    """One key of all batches, as one array."""
    return torch.cat([batch[key] for batch in batches]).numpy()


def warnings_about(words, caught):
    """The messages that contain `words`. The collector may add warnings about other tests' objects at any time."""
    return [str(warning.message) for warning in caught if words in str(warning.message)]


def open_files(folder):
    """Descriptors and maps that this process holds on files in `folder`."""
    held = Path("/proc/self/maps").read_text().splitlines()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            held.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return [line for line in held if str(folder) in line]


def reader_threads():
    """batchloom's threads that were started during this test, and are still alive."""
    started = [thread for thread in threading.enumerate() if thread not in THREADS_OF_EARLIER_TESTS]
    return [thread for thread in started if thread.name.startswith("batchloom")]
