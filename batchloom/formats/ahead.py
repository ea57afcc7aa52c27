"""Opening many files one after another, while the bytes that the next ones need are already on their way."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from batchloom.errors import DataError
from batchloom.formats.detection import format_of, open_container
from batchloom.formats.hdf5.rehearsal import Range, rehearse
from batchloom.io.files import File, RemoteFile, Unreadable
from batchloom.io.overlap import Pace, overlapped
from batchloom.io.retries import OutOfAttempts, count_nothing
from batchloom.io.store import Store, peek
from batchloom.io.streams import Blocks, shared_blocks
from batchloom.io.urls import Url
from batchloom.sizes import KIB

Result = TypeVar("Result")

_MOST_MEMBERS = 16  # of an archive, where no fields are named
_LOCAL_READ_BYTES = 64 * KIB


def opening_ahead(paths: Sequence[str | None], fields: Collection[str] = ()) -> Iterator[None]:
    """One step for each path, to be zipped with the loop that opens them. Files on a fast disk cost it nothing."""
    pace = Pace()
    for done, path in enumerate(paths):
        if isinstance(path, Url) or pace.is_slow():
            with contextlib.closing(overlapped(partial(_prepare, fields=fields), paths[done:])) as prepared:
                for blocks in prepared:
                    yield
                    del blocks  # they were kept until the file had been opened
            return
        yield


def side_by_side(function: Callable[[str], Result], paths: Sequence[str]) -> Iterator[Result]:
    """Like `map`, for a function that opens each path and is safe on any thread."""

    def prepared_and_opened(path: str) -> Result:
        blocks = _prepare(path, ())
        result = function(path)
        del blocks  # they were kept until the file had been opened
        return result

    pace = Pace()
    for done, path in enumerate(paths):
        if isinstance(path, Url) or pace.is_slow():
            yield from overlapped(prepared_and_opened, paths[done:])
            return
        yield function(path)


def _prepare(path: str | None, fields: Collection[str]) -> Blocks | None:
    """A remote file's metadata is kept in the result. That of a mounted one stays in the system's cache."""
    blocks = None
    try:
        if path is not None:
            file = File.at(path)
            blocks = shared_blocks(file) if isinstance(file, RemoteFile) else None
            _read_metadata(file, blocks, fields)
    except OutOfAttempts:  # the real opening would only wait as long again
        raise
    except (DataError, Unreadable, OSError):
        pass  # the real opening reports it, in its turn
    return blocks


def _read_metadata(file: File, blocks: Blocks | None, fields: Collection[str]) -> None:
    found = format_of(file.path)
    if found == "HDF5" and blocks is not None:
        _rehearse_remote(blocks, fields)
    elif found == "HDF5":
        _rehearse_mounted(file, fields)
    elif found is not None:
        with open_container(file.path) as container:
            named = [path for path in fields if container.kind(path) == "array"]
            for path in named or islice(container.walk(), _MOST_MEMBERS):
                container.array(path)


def _rehearse_remote(blocks: Blocks, fields: Collection[str]) -> None:
    def at_hand(offset: int, size: int) -> bytes | None:
        return blocks.read(offset, size, count_nothing) if blocks.has(offset, size) else None

    with Store() as store:

        def fetch(misses: list[Range]) -> None:
            blocks.load([(offset, max(size, blocks.ahead)) for offset, size in misses], store.fetcher)

        rehearse(blocks.file.size, fields, at_hand, fetch)


def _rehearse_mounted(file: File, fields: Collection[str]) -> None:
    fetched: dict[int, bytes] = {}

    def at_hand(offset: int, size: int) -> bytes | None:
        for start, data in fetched.items():
            if start <= offset and min(file.size, offset + size) <= start + len(data):
                return data[offset - start :][:size]
        return None

    def fetch(misses: list[Range]) -> None:
        for offset, size in misses:
            if at_hand(offset, size) is None:
                fetched[offset] = peek(file.path, offset, min(file.size, max(size, _LOCAL_READ_BYTES)))

    fetch([(0, 1)])
    rehearse(file.size, fields, at_hand, fetch)
