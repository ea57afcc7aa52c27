"""Telling the same files in another order from files that were moved or renamed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from batchloom.sampling.hashing import digest


@dataclass(frozen=True)
class FileOrder:
    """Maps a digest of the sorted names to one of the names as listed. It holds no path."""

    digests: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, paths: Sequence[str]) -> "FileOrder":
        # Files are known by their own names, or where those are all alike, by their folders' too.
        common = os.path.dirname(os.path.commonprefix(list(paths)))  # noqa: RUF071 - also for URLs
        spellings = [[os.path.basename(path) for path in paths], [path[len(common) :] for path in paths]]
        return cls({digest(*sorted(names)): digest(*names) for names in spellings if len(set(names)) > 1})

    def contradicts(self, other: "FileOrder") -> bool:
        return any(other.digests.get(names, order) != order for names, order in self.digests.items())
