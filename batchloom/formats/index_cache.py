"""Chunk indexes in `cache_dir`. Each is an NPZ file, whose CRCs show any damage."""

import contextlib
import io
import os
import zipfile
from collections.abc import Callable, Hashable

import numpy as np

from batchloom.formats.storage import ChunkIndex
from batchloom.storage.disk_cache import DiskCache, cache_of, digest
from batchloom.storage.files import File
from batchloom.storage.settings import current_settings


def cached_index(file: File, key: Hashable, build: Callable[[], ChunkIndex]) -> ChunkIndex:
    """The index that an earlier run or another rank saved for this version of the file, or else a new one.

    `key` tells the arrays of one file apart.
    """
    cache = cache_of(current_settings())
    if cache is None or not cache.can_cache(file):
        return build()

    path = cache.path_of(file, digest(key), "index")
    index = _load(path)
    if index is None:
        index = build()
        try:
            _save(cache, path, index)
        except OSError as error:
            cache.note_failure(error)
    return index


def _load(path: str) -> ChunkIndex | None:
    """The saved index, or None if it is absent or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            # Members are read whole, since `zipfile` checks a CRC only at the end.
            arrays = {name: np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}
            if archive.comment != _comment(path, len(arrays)):
                return None
        index = ChunkIndex(arrays["offsets.npy"], arrays["sizes.npy"], arrays.get("skipped.npy"))
    except Exception:  # a damaged archive can fail in nearly any way
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks the entry as recently used
    return index


def _save(cache: DiskCache, path: str, index: ChunkIndex) -> None:
    arrays = {"offsets": index.offsets, "sizes": index.sizes}
    if index.skipped is not None:
        arrays["skipped"] = index.skipped

    size = sum(values.nbytes for values in arrays.values())
    if not cache.reserve(size):
        return
    with cache.writing(path, size) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.comment = _comment(path, len(arrays))
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)


def _comment(path: str, member_count: int) -> bytes:
    """The archive's comment. It shows what no CRC does: a member lost from the directory, or a renamed entry."""
    return f"{os.path.basename(path)} {member_count}".encode()
