"""Helpers that many test files share."""

import contextlib
import os
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
PUBLIC_DATA = ROOT.parent / "shared" / "data"
needs_public_data = pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public sample files are absent")


def write_h5(path, options=None, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options or {}))
    return str(path)


def numbered_h5(path, rows, first=0, width=6, chunk=None):
    """`y` is each row's number, and `x` follows from it."""
    y = np.arange(first, first + rows)
    with h5py.File(path, "w") as file:
        options = {"compression": "gzip", "chunks": (min(chunk, rows), width)} if chunk and rows else {}
        file.create_dataset("x", data=numbered_x(y, width), **options)
        file["y"] = y
    return str(path)


def numbered_x(y, width=6):
    return ((np.asarray(y)[:, None] * 7 + np.arange(width)) % 1009).astype("f4")


def values_of(batches, key="y"):
    """One key of each batch, as lists."""
    return [batch[key].tolist() for batch in batches]


def joined(batches, key):
    return torch.cat([batch[key] for batch in batches]).numpy()


def open_files(folder):
    """Descriptors and maps that this process holds on files in `folder`."""
    links = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return [line for line in links + Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("batchloom")]
