"""`Storage`: what a disk (local.py), a store behind URLs (remote.py) and `cache_dir` (cached.py) all do."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

Count = Callable[..., None]  # adds to the counters behind `stats()`, as in `count(requests=1)`. See `Store.count`


def count_nothing(**amounts: float) -> None:
    """The `Count` for work that belongs to no loader."""


class Stat(NamedTuple):
    """One version of a file. A disk gives times and numbers for it, and a store a `version`."""

    size: int  # -1 where a listing does not say
    mtime_ns: int = 0
    inode: int = 0
    distant: bool = True
    device: int = 0
    ctime_ns: int = 0
    version: str = ""  # an ETag or the like; empty where the store gives none
    is_folder: bool = False


FOLDER = Stat(0, is_folder=True)
UNKNOWN_FILE = Stat(-1)

Kind = Literal["file", "folder", "other"]
Entry = tuple[str, Stat]  # the name is relative to the listed folder, with `/` between its parts
Found = tuple[Any, Stat] | None  # a buffer and the version that it came from, or None for "not found"


class Range(NamedTuple):
    """The bytes of a `File` from `start` on that are to fill `out`."""

    file: Any
    start: int
    out: memoryview


class Storage(Protocol):
    """Safe from any thread. Each method retries, works side by side where that helps, and raises `DataError`.

    `files.storage_of` gives the one for a path.
    """

    def stat(self, path: Any, count: Count = count_nothing) -> Stat:
        """Raises `ObjectNotFound` if nothing is there."""

    def is_file(self, path: Any, count: Count = count_nothing) -> bool: ...

    def is_folder(self, path: Any) -> bool:
        """A store raises `ObjectNotFound` if nothing is there, since its words say why."""

    def kind_of(self, path: Any) -> Kind:
        """What a listed entry is, without a request. A broken link is a file, so that it is reported."""

    def check(self, file: Any, count: Count) -> None:
        """Raise `Unreadable` or `ObjectChanged` if the path now leads to another version."""

    def children(self, folder: Any) -> Sequence[Any]:
        """The paths in a folder, in no order. On a disk this is far quicker than `entries`."""

    def glob(self, pattern: Any) -> list[Any]:
        """The paths that an absolute pattern matches, in no order. `**` matches any depth of folders."""

    def entries(self, folder: Any, recursive: bool) -> Iterable[Entry]:
        """List a folder, in no order."""

    def read_ranges(self, ranges: Sequence[Range], count: Count) -> None:
        """Fill the ranges from the versions that their files name, or raise as `check` does."""

    def read_objects(self, paths: Sequence[Any], last: int | None, count: Count) -> list[Found]:
        """Whole files or their `last` bytes, of whatever version is there."""
