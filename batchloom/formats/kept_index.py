"""Indexes of chunks in `cache_dir`, each as an NPZ file, whose CRCs show any damage."""

import contextlib
import io
import os
import zipfile
from collections.abc import Callable, Hashable

import numpy as np

from batchloom.formats.storage import ChunkIndex
from batchloom.io.disk_cache import DiskCache, cache_of, digest
from batchloom.io.files import File
from batchloom.io.settings import current_settings


def kept_index(file: File, key: Hashable, make: Callable[[], ChunkIndex]) -> ChunkIndex:
    """The index that an earlier run or another rank has made for this version of the file, or else a new one."""
    cache = cache_of(current_settings())
    if cache is None or not cache.keeps(file):
        return make()
    path = cache.path_of(file, digest(key), "index")
    index = _load(path)
    if index is None:
        index = make()
        try:
            _save(cache, path, index)
        except OSError as error:
            cache.note_failure(error)
    return index


def _load(path: str) -> ChunkIndex | None:
    try:
        with zipfile.ZipFile(path) as archive:
            # Whole members, since `zipfile` checks a CRC only at the end.
            arrays = {name: np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}
            if archive.comment != _comment(path, len(arrays)):
                return None
        index = ChunkIndex(arrays["offsets.npy"], arrays["sizes.npy"], arrays.get("skipped.npy"))
    except Exception:  # a damaged archive can fail in nearly any way
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as used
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


def _comment(path: str, members: int) -> bytes:
    """No CRC covers the archive's directory, and none tells one entry from another."""
    return f"{os.path.basename(path)} {members}".encode()
