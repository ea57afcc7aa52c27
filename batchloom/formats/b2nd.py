"""Blosc2's files of one array, as nnU-Net writes them. The package blosc2 decodes them."""

import importlib.util
import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.container import OneArrayContainer
from batchloom.formats.dtypes import assign_by_name
from batchloom.storage.files import File, Unreadable
from batchloom.storage.store import Store
from batchloom.storage.urls import is_url

MAGIC = b"\x9e\xa8b2frame"

_ONLY_AN_ARRAY = b"\xde\x00\x01\xa4b2nd"  # a frame's list of metalayers, if it has just that of an array
_HEAD_BYTES = 128


@dataclass
class _Opened:
    array: Any

    def close(self) -> None:
        """For `Store.library_object`. Blosc2 opens its file for each read."""


def _open_blosc2(file: File) -> _Opened:
    import blosc2

    file.check()
    return _Opened(blosc2.open(file.path, mode="r", dparams={"nthreads": 1}))


class Blosc2Array(Array):
    """Each thread opens the file for itself, since an open one decodes in one context."""

    method = "threads: blosc2"

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        try:
            opened = store.library_object(self.file, threading.get_ident(), partial(_open_blosc2, self.file))
            values = np.asarray(opened.array[box])
        except (RuntimeError, ValueError) as error:
            raise self.damage(error, range(box[0].start, box[0].stop) if box else range(1)) from error
        finally:
            self.file.check()  # a change explains a failure, and spoils a success
        assign_by_name(out, values.reshape(out.shape))
        store.count(bytes_decoded=values.nbytes)


class Blosc2Container(OneArrayContainer):
    """A `.b2nd` file."""

    format = "Blosc2"

    def _only_array(self) -> Array:
        if importlib.util.find_spec("blosc2") is None:
            raise Unreadable("reading Blosc2 needs batchloom's `filters` extra. Run `pip install blosc2`")
        if is_url(self.file.path):
            raise Unreadable("Blosc2 files are read only from a disk. Copy it there")
        # Other metalayers may have blosc2 evaluate an expression, or ask a server.
        if _ONLY_AN_ARRAY not in self.store.read(self.file, 0, min(_HEAD_BYTES, self.file.size)).tobytes():
            raise Unreadable("it is no plain Blosc2 array. Open it with `blosc2.open`, and give that in `arrays`")
        try:
            array = _open_blosc2(self.file).array
        except (RuntimeError, ValueError, OSError) as error:
            raise Unreadable(f"it is a truncated or damaged Blosc2 file ({error}). Copy it again") from error
        described = Blosc2Array(self.file, "", array.shape, array.dtype, tuple(max(1, side) for side in array.chunks))
        described.address = 0  # it answers to any name
        return described
