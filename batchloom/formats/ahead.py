"""Hiding the latency of slow storage when many files are opened: threads prefetch the metadata of the next ones."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from batchloom.errors import DataError
from batchloom.formats.detection import container_of, format_of
from batchloom.formats.hdf5.dry_run import prefetch_mounted, prefetch_remote
from batchloom.progress_bars import with_progress
from batchloom.storage.files import File, Unreadable
from batchloom.storage.locations import is_folder
from batchloom.storage.metadata_cache import MetadataCache, shared_metadata_cache
from batchloom.storage.parallel import map_until_slow
from batchloom.storage.retries import OutOfAttempts

Result = TypeVar("Result")

_MAX_UNNAMED_ARRAYS = 16  # how many members of an archive are prefetched when no fields are named


def prefetch_metadata(paths: Sequence[str | None], fields: Collection[str] = ()) -> Iterator[object]:
    """Yield once for each path, when its metadata is at hand. Zip this with the loop that opens the files.

    What it yields keeps a remote file's metadata in memory, so hold it while the file is open. Files on a fast disk
    cost nothing.
    """
    return map_until_slow(lambda path: None, partial(_prefetch, fields=fields), paths)


def map_files(function: Callable[[str], Result], paths: Sequence[str]) -> Iterator[Result]:
    """Like `map` with a progress bar, for a function that opens each path. Slow storage gets threads."""

    def prefetch_and_call(path: str) -> Result:
        cache = _prefetch(path, fields=())
        result = function(path)
        del cache  # this reference kept it alive while the function opened the file
        return result

    results = map_until_slow(function, prefetch_and_call, paths)
    return (result for result, _ in zip(results, with_progress(paths), strict=True))


def _prefetch(path: str | None, fields: Collection[str]) -> MetadataCache | None:
    """Read a file's metadata. That of a remote file stays in the result, and that of others in the page cache."""
    if path is None:
        return None

    cache = None
    try:
        if is_folder(path):
            return None
        file = File.at(path)
        cache = shared_metadata_cache(file)
        _read_metadata(file, cache, fields)
    except OutOfAttempts:  # the real opening would only wait as long again
        raise
    except (DataError, Unreadable, OSError):
        pass  # the real opening reports it, in the order of the files
    return cache


def _read_metadata(file: File, cache: MetadataCache | None, fields: Collection[str]) -> None:
    format_name = format_of(file.path)
    if format_name is None:
        return
    if format_name != "HDF5":
        _describe_arrays(file, fields)
    elif cache is None:
        prefetch_mounted(file, fields)
    else:
        prefetch_remote(cache, fields)


def _describe_arrays(file: File, fields: Collection[str]) -> None:
    with container_of(file.path) as container:
        paths = [path for path in fields if container.kind(path) == "array"]
        if not paths:
            paths = list(islice(container.walk(), _MAX_UNNAMED_ARRAYS))
        for path in paths:
            container.array(path)
