"""Finding which bytes the opening of an HDF5 file will need, without waiting for any under h5py's global lock.

h5py tries on a stream that has only what was fetched so far, and fails elsewhere. The misses are fetched once the
lock is free, and it tries again. So many files can be waited for at once.
"""

import contextlib
from collections.abc import Callable, Collection
from itertools import islice

import h5py

from batchloom.formats.hdf5.library import encode_path
from batchloom.io.streams import Stream

Range = tuple[int, int]  # offset and size

_MOST_ROUNDS = 12
_MOST_OBJECTS = 64  # a file with more spends its time in h5py, whatever is fetched
_FEW_CHUNKS = 64  # one node of the index. The indexing of more overlaps its own reads


class _Miss(Exception):
    pass


class _Sparse(Stream):
    def __init__(self, size: int, at_hand: Callable[[int, int], bytes | None]) -> None:
        super().__init__(size)
        self._at_hand = at_hand
        self.misses: list[Range] = []

    def bytes_at(self, offset: int, size: int) -> bytes:
        data = self._at_hand(offset, size)
        if data is None:
            self.misses.append((offset, size))
            raise _Miss
        return data


def rehearse(
    size: int, paths: Collection[str], at_hand: Callable[[int, int], bytes | None], fetch: Callable[[list[Range]], None]
) -> None:
    """`paths` are the fields that will be asked for. Without any, it is those at the top level."""
    for _ in range(_MOST_ROUNDS):
        stream = _Sparse(size, at_hand)
        # The real opening reports whatever is wrong with the file.
        with contextlib.suppress(Exception), h5py.File(stream, "r") as file:
            _visit(file.id, paths)
        if not stream.misses:
            return
        fetch(stream.misses)


def _visit(root: h5py.h5f.FileID, paths: Collection[str]) -> None:
    pending = [(b"", encode_path(path.partition("@")[0].strip("/")).split(b"/")) for path in paths or ["*"]]
    for _ in range(_MOST_OBJECTS):
        if not pending:
            return
        path, below = pending.pop(0)
        with contextlib.suppress(Exception):  # a miss here need not keep us from finding the others in this round
            found = h5py.h5o.open(root, path or b"/")
            if isinstance(found, h5py.h5d.DatasetID):
                _visit_array(found)
            elif below:
                names = islice(found, _MOST_OBJECTS) if b"*" in below[0] else {below[0], below[0].partition(b".")[0]}
                pending += [(path + b"/" + name, below[1:]) for name in names]


def _visit_array(dataset: h5py.h5d.DatasetID) -> None:
    creation = dataset.get_create_plist()
    if creation.get_layout() == h5py.h5d.CHUNKED:
        cells = 1
        for length, side in zip(dataset.shape, creation.get_chunk(), strict=True):
            cells *= -(-length // side)
        if cells <= _FEW_CHUNKS:
            dataset.get_storage_size()
