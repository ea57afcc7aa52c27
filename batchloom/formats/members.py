"""Arrays with a small file in each row: an image in a folder, or a member of a tar shard.

They are variable-length values, so a cache holds only their references, and `reading/heap.py` fetches a job's files.
"""

from collections.abc import Iterable, Sequence
from typing import Self

import h5py
import numpy as np
import xxhash

from batchloom.errors import DamagedRows, DataError
from batchloom.formats.array import Array, field_error
from batchloom.formats.composed import InMemoryArray
from batchloom.formats.hdf5.variable import REFERENCE, VariableArray
from batchloom.formats.texts import Texts
from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints
from batchloom.storage.files import File
from batchloom.storage.store import Store

BYTES = h5py.vlen_dtype(np.uint8)
TEXT = h5py.string_dtype()
MAX_MEMBER_BYTES = 2**32 - 1  # which a reference can hold
_SYSTEM_FOLDERS = {
    *("__macosx", ".appledouble", ".trashes", "$recycle.bin", "@eadir", "lost+found"),
    *(".git", ".ipynb_checkpoints", "__pycache__"),
}


class MemberArray(VariableArray):
    """A subclass implements `fetch`. A reference's `object` is its row.

    Args:
        stored: `TEXT`, or the type of variable-length rows such as `BYTES`.
        row_names: What errors call each sample.
        sizes: Of each row in bytes, or -1 where that is not known.
    """

    encoded = False
    row_names: Texts

    def __init__(self, file: File, name: str, stored: np.dtype, row_names: Texts, sizes: np.ndarray) -> None:
        references = np.zeros(len(row_names), REFERENCE)
        super().__init__(InMemoryArray(file, name, references), stored, chunks=None, heap_start=0)
        references["length"] = np.clip(sizes.astype(np.int64), 0, MAX_MEMBER_BYTES) // self.element_bytes
        references["object"] = np.arange(len(references))
        self.row_names = row_names

    @classmethod
    def fetch(cls, arrays: Sequence[Self], owners: Ints, rows: Ints, store: Store) -> list[Bytes]:
        """The bytes of row `rows[i]` of `arrays[owners[i]]`, for each i. Safe from any thread."""
        raise NotImplementedError

    def value(self, row: int, data: Bytes) -> object:
        """What a request gets for these bytes."""
        return data.tobytes() if self.element is None else data


class Names(MemberArray):
    """The names of the samples, with no object for each."""

    method = InMemoryArray.method

    def __init__(self, file: File, name: str, names: Texts) -> None:
        super().__init__(file, name, TEXT, names, np.diff(names.edges))

    @classmethod
    def fetch(cls, arrays: Sequence[Self], owners: Ints, rows: Ints, store: Store) -> list[Bytes]:
        names = (arrays[owner].row_names[row] for owner, row in zip(owners.tolist(), rows.tolist(), strict=True))
        return [np.frombuffer(name.encode("utf-8", "surrogateescape"), np.uint8) for name in names]


def is_system_folder(name: str) -> bool:
    """Whether a system or a tool has left it among the user's own."""
    return name.lower() in _SYSTEM_FOLDERS


def digests_of_names(arrays: Iterable[Array]) -> list[str]:
    """For a dataset's identity. An image that is renamed or moved to another class shifts the rows of the others."""
    columns = dict.fromkeys(names for array in arrays if (names := array.base.row_names) is not None)
    return [xxhash.xxh3_64_hexdigest(names.data) for names in columns]


def damaged_sample(array: Array, row_names: Texts, row: int, cause: str) -> DataError:
    """An error to raise, which `max_damaged` covers."""
    where = f"sample {row_names[row]!r} (row {row})"
    return field_error(array.file.path, array.name, f"{where} {cause}", range(row, row + 1), DamagedRows)
