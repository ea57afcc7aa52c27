"""`Listing`: the files of a local or remote folder, as columns."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from batchloom.ranges import Ints
from batchloom.storage.files import File, file_of, storage_of
from batchloom.storage.locations import join
from batchloom.storage.protocol import Stat

_ENTRIES_AT_A_TIME = 2**14  # as Python objects, which take several times the memory of columns
_NUMBER_TYPES = ("i8", "i8", "u8", "?", "u8", "i8")  # of the fields of a `Stat` before its `version`


@dataclass(frozen=True, eq=False)
class Listing:
    """What a folder holds, in no order. Names are relative to it, with `/` between their parts."""

    folder: str
    names: list[str]  # of the files
    versions: np.ndarray  # a record for each file, with the fields of a `Stat`
    folders: list[str]  # the names of the subfolders

    @property
    def sizes(self) -> Ints:
        """-1 where the listing does not say, as on a web server's index page."""
        return self.versions["size"]

    def path(self, index: int) -> str:
        return join(self.folder, self.names[index])

    def file(self, index: int) -> File:
        """The file as it was listed. It makes a request only where the size is unknown."""
        record = self.versions[index].item()
        stat = Stat._make([*record[:-1], record[-1].decode(), False])
        return File.at(self.path(index)) if stat.size < 0 else file_of(self.path(index), stat)


def list_files(folder: str, recursive: bool = False) -> Listing:
    """List a folder, or with `recursive` all below it. Links are followed. Raises `NoListing` if a store cannot."""
    names, folders = [], []
    records = [_records([])]
    entries = iter(storage_of(folder).entries(folder, recursive))
    while some := list(islice(entries, _ENTRIES_AT_A_TIME)):
        folders += [name for name, stat in some if stat.is_folder]
        names += [name for name, stat in some if not stat.is_folder]
        records.append(_records([stat for _, stat in some if not stat.is_folder]))
    return Listing(folder, names, np.concatenate(records), folders)


def _records(stats: list[Stat]) -> np.ndarray:
    versions = [stat.version.encode() for stat in stats]
    types = [*_NUMBER_TYPES, f"S{max([1, *map(len, versions)])}"]
    rows = [(*stat[:6], version) for stat, version in zip(stats, versions, strict=True)]
    return np.array(rows, list(zip(Stat._fields, types, strict=False)))
