"""All that a loader keeps from one pass to the next."""

from dataclasses import dataclass, field, replace

from batchloom.loading.open_data import OpenData
from batchloom.loading.progress import Progress


@dataclass(frozen=True)
class SplitState:
    """The open data of one split, with its cache and workers, and the cursor in it.

    A DataModule owns both parts for each of its splits, since Lightning rebuilds loaders. A bare Loader has its own.
    """

    data: OpenData
    progress: Progress = field(default_factory=Progress)

    def with_data(self, data: OpenData) -> "SplitState":
        """The one way to drop what was read and measured from the old data. The count of epochs goes on."""
        if data is not self.data:
            self.data.release()
        return replace(self, data=data)
