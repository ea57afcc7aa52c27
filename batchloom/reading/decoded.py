"""`cache_decoded`: a plain copy in `cache_dir` stands in for an encoded array. Nothing is decoded until it is read."""

import weakref
from collections.abc import Hashable, Iterable

from batchloom.formats.array import Array, ContiguousArray
from batchloom.formats.container import Container
from batchloom.formats.records import StandIns
from batchloom.formats.table import ArrayTable
from batchloom.reading import engine
from batchloom.reading.decoded_file import DecodedEntry, DecodedFile
from batchloom.sizes import format_bytes
from batchloom.storage.disk_cache import DiskCache, cache_of
from batchloom.storage.files import Unreadable
from batchloom.storage.settings import StorageSettings, current_settings

_required_entries: weakref.WeakKeyDictionary[StorageSettings, "_RequiredEntries"] = weakref.WeakKeyDictionary()

# For a saved scan, which holds the stored array in place of its copy.
DECODED_COPIES = StandIns(
    array_of=lambda file: file.entry.array if isinstance(file, DecodedFile) else None,
    file_for=lambda array: decoded_copy(array).file,
)


class _RequiredEntries:
    """The entries of the data that is opened with one set of settings. They must fit side by side."""

    def __init__(self, cache: DiskCache) -> None:
        self._paths: set[str] = set()
        self._size = 0
        try:
            self._limit = cache.limit
            self._disk_bytes = cache.disk_bytes()
        except OSError as error:
            raise Unreadable(f"{cache.folder} cannot be written ({error.strerror}). Check `cache_dir`") from None

    def add(self, entry: DecodedEntry) -> None:
        if entry.path not in self._paths:
            self._paths.add(entry.path)
            self._size += entry.size
        if self._size <= min(self._limit, self._disk_bytes):
            return
        needed = f"the decoded rows take at least {format_bytes(self._size)}"
        if self._size > self._disk_bytes:
            raise Unreadable(
                f"{needed}, and the disk of {entry.cache.folder} has room for {format_bytes(self._disk_bytes)}. "
                "Make room there, choose another `cache_dir`, or unset `cache_decoded`"
            )
        raise Unreadable(
            f"{needed}, and the cache may hold {format_bytes(self._limit)}. "
            "Raise `cache_limit`, or unset `cache_decoded`"
        )


class DecodedArray(ContiguousArray):
    """An encoded array, as it is read from its decoded copy."""

    method = "mapped: decoded once into cache_dir"
    file: DecodedFile

    def __init__(self, entry: DecodedEntry) -> None:
        array = entry.array
        source = array.file
        file = DecodedFile(source.path, array.nbytes, source.mtime_ns, source.inode, entry_path=entry.path, entry=entry)
        super().__init__(file, array.name, array.shape, array.stored, 0, entry.pieces.fortran)
        self.borrowed_rows = array.borrowed_rows

    @property
    def key(self) -> Hashable:
        return self.file.entry.path

    @property
    def identity(self) -> Hashable:
        return self.file.entry.array.identity


def open_for_reading(path: str) -> Container:
    """A container whose arrays will be read, so that `cache_decoded` applies to them."""
    container = engine.open_container(path)
    container.stand_in = decoded_copy
    return container


def note_pixel_cache(fields: Iterable[ArrayTable]) -> None:
    """Which arrays hold images is known only to a loader's transforms, so all are told where pixels would go."""
    settings = current_settings()
    if settings.cache_decoded:
        for arrays in fields:
            for array in arrays.forms:
                array.base.pixel_cache = cache_of(settings)


def decoded_copy(array: Array) -> Array:
    """The array itself, unless `cache_decoded` is set and applies to it."""
    settings = current_settings()
    cache = cache_of(settings)
    if cache is None or not settings.cache_decoded:
        return array
    if not (array.encoded and array.shape and array.nbytes):
        return array
    if array.stored.hasobject or array.base is not array:  # objects have no plain bytes, and a view shares its base's
        return array
    if not cache.can_cache(array.file):
        raise Unreadable("the store gives no version of it, so a decoded copy might be outdated. Unset `cache_decoded`")
    if settings not in _required_entries:
        _required_entries[settings] = _RequiredEntries(cache)
    entry = DecodedEntry(array, cache)
    _required_entries[settings].add(entry)
    return DecodedArray(entry)
