"""Telling the same files in another order from files that were moved or renamed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from batchloom.sampling.hashing import digest


@dataclass(frozen=True)
class FileOrder:
    """The order of a dataset's files, in a form that holds no path.

    Attributes:
        digests: Maps a digest of the files' sorted names to a digest of those names in the order of listing.
    """

    digests: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, paths: Sequence[str]) -> "FileOrder":
        # Files are known by their own names, or where those are all alike, by their folders' too.
        common_folder = os.path.dirname(os.path.commonprefix(list(paths)))  # noqa: RUF071 - also for URLs
        relative_paths = [path[len(common_folder) :] for path in paths]
        base_names = [path.replace(os.sep, "/").rpartition("/")[2] for path in relative_paths]

        digests = {}
        for names in (base_names, relative_paths):
            if len(set(names)) > 1:
                digests[digest(*sorted(names))] = digest(*names)
        return cls(digests)

    def contradicts(self, other: "FileOrder") -> bool:
        """Whether both list files of the same names, but in different orders."""
        shared_keys = self.digests.keys() & other.digests.keys()
        return any(self.digests[key] != other.digests[key] for key in shared_keys)
