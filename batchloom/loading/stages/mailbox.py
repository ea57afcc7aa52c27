"""Passing objects from one process to another, with their arrays and tensors through memory that is used again.

A pipe costs several times as much for each byte. So does torch's way, which maps new pages for every tensor.
"""

import contextlib
import io
import mmap
import os
import pickle
import tempfile
from multiprocessing import reduction
from multiprocessing.connection import Connection, Pipe
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from batchloom.buffers import Buffers
from batchloom.loading.batch_format import is_strided
from batchloom.sizes import KIB, MIB

_LEAST_SHARED_BYTES = 4 * KIB  # smaller arrays go through the pipe
MOST_COPIED_BYTES = 1 * MIB  # a larger tensor that is in shared memory already is passed on as it is


class Mailbox:
    """One end of a one-way channel, which holds one message at a time. It pickles as an argument of a new process."""

    def __init__(self, connection: Connection, file: BinaryIO | None = None) -> None:
        self._connection = connection
        self._file = file
        self._memory = np.empty(0, np.uint8)  # the file, as far as it is mapped
        self._is_full = False

    @classmethod
    def pair(cls) -> tuple["Mailbox", "Mailbox"]:
        one_end, other_end = Pipe()
        if os.name != "posix":  # a file cannot be handed on, so all goes through the pipe
            return cls(one_end), cls(other_end)
        file = _memory_file()
        return cls(one_end, file), cls(other_end, _opened(os.dup(file.fileno())))

    def send(self, message: Any) -> None:
        """Waits until the last message has been taken. A message that does not pickle leaves the channel usable."""
        arrays: list[np.ndarray] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            array = np.frombuffer(buffer.raw(), np.uint8)
            if len(array) < _LEAST_SHARED_BYTES or self._file is None:
                return True
            arrays.append(array)
            return False

        pickled = io.BytesIO()
        _TensorPickler(pickled, 5, False, stays_in_pickle).dump(message)
        sizes = [len(array) for array in arrays]

        if self._is_full:
            self._connection.recv_bytes()
        if self._file is not None and sum(sizes) > len(self._memory):
            self._file.truncate(2 * sum(sizes))  # pages cost nothing until they are touched
        for array, place in zip(arrays, self._places(sizes), strict=True):
            place[:] = array
        self._connection.send((pickled.getvalue(), sizes))
        self._is_full = True

    def receive(self, buffers: Buffers) -> Any:
        """The next message, which shares no memory with the channel. Raises EOFError if the other end is gone."""
        pickled, sizes = self._connection.recv()
        arrays = [buffers.empty((size,), np.dtype(np.uint8)) for size in sizes]
        for array, place in zip(arrays, self._places(sizes), strict=True):
            array[:] = place
        message = pickle.loads(pickled, buffers=arrays)
        self._connection.send_bytes(b"taken")
        return message

    def _places(self, sizes: list[int]) -> list[np.ndarray]:
        if self._file is not None and sum(sizes) > len(self._memory):
            self._memory = np.frombuffer(mmap.mmap(self._file.fileno(), 0), np.uint8)
        places = []
        start = 0
        for size in sizes:
            places.append(self._memory[start : start + size])
            start += size
        return places

    def close(self) -> None:
        self._connection.close()
        if self._file is not None:
            self._file.close()
        self._memory = np.empty(0, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._file is None:
            return Mailbox, (self._connection,)
        return _rebuilt_mailbox, (self._connection, reduction.DupFd(self._file.fileno()))


def _rebuilt_mailbox(connection: Connection, descriptor: Any) -> Mailbox:
    return Mailbox(connection, _opened(descriptor.detach()))


def _memory_file() -> BinaryIO:
    """A file without a name. On Linux it is in memory, but not bound by the size of /dev/shm."""
    if hasattr(os, "memfd_create"):
        return _opened(os.memfd_create("batchloom"))
    return tempfile.TemporaryFile(buffering=0)


def _opened(descriptor: int) -> BinaryIO:
    return open(descriptor, "r+b", buffering=0)


class _TensorPickler(reduction.ForkingPickler):
    """Pickles the memory of tensors as arrays.

    torch would move it to shared memory. That frees the old memory, which arrays in the same message may be views of.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.UntypedStorage and value.device.type == "cpu" and not _is_passed_on(value):
            return _storage_of, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy(),)

        if type(value) is not torch.Tensor or not is_strided(value) or value.requires_grad or _is_passed_on(value):
            return NotImplemented
        if value.is_contiguous():
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy lacks its dtype, say
                return torch.from_numpy, (value.numpy(),)
        return reduce_tensor(value.clone())  # without the rest of a storage that it is a view of


def _is_passed_on(value: torch.Tensor | torch.UntypedStorage) -> bool:
    nbytes = value.nbytes if isinstance(value, torch.Tensor) else value.nbytes()
    return nbytes > MOST_COPIED_BYTES and value.is_shared()


def _storage_of(array: np.ndarray) -> torch.UntypedStorage:
    return torch.from_numpy(array).untyped_storage()
