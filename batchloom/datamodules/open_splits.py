"""The cache of the datasets that a DataModule has opened."""

from collections.abc import Iterator
from typing import Any

from batchloom.datasets.provenance import watched_files_of
from batchloom.errors import DataError
from batchloom.loading.caching import CacheSlot
from batchloom.loading.open_data import OpenData
from batchloom.loading.snapshot import Derived, Spec
from batchloom.storage.files import changed_among


class OpenSplits:
    """The open data of each split, which is kept for as long as what it was built from stays the same.

    It also remembers the files that fractions were held out of. If one of them changes, the same fraction may get
    rows that the model has trained on.
    """

    def __init__(self) -> None:
        self._splits: dict[str, Derived[dict[str, OpenData]]] = {}
        self._divided_files: dict[str, Any] = {}  # by path, as they were when fractions were first held out

    def __contains__(self, split: str) -> bool:
        return split in self._splits

    def __getitem__(self, split: str) -> dict[str, OpenData]:
        """The split's data by name, even if it is out of date. Empty if the split has never been opened."""
        return self._splits.get(split, Derived()).value or {}

    def __iter__(self) -> Iterator[OpenData]:
        for split in self._splits:
            yield from self[split].values()

    def is_current(self, split: str, spec: Spec) -> bool:
        """Whether the split is open, and was built from these sources and options."""
        return split in self._splits and self._splits[split].holds(spec)

    def put(self, split: str, spec: Spec, datasets: dict[str, Any]) -> None:
        """Replace the split's datasets, and close those that are gone."""
        old = self[split]
        new = {}
        for name, dataset in datasets.items():
            # A user's own dataset may be given again. It keeps its OpenData, which knows where a stream began.
            if name in old and old[name].holds(dataset):
                new[name] = old[name]
            else:
                new[name] = OpenData(dataset)

        for name, data in old.items():
            if new.get(name) is not data:
                data.close()
        CacheSlot.share_limit([data.cache for data in new.values()])
        self._splits[split] = Derived(new, spec)

    def invalidate(self, split: str) -> None:
        """Have the split built again on its next use, and drop what `Normalize` has measured on it."""
        if split not in self._splits:
            return
        self._splits[split].expire()
        for data in self[split].values():
            data.token = object()

    def invalidate_all(self) -> None:
        for split in self._splits:
            self.invalidate(split)

    def files_changed(self, split: str) -> bool:
        """Whether any file of the split has changed since it was opened."""
        files = [file for data in self[split].values() for file in watched_files_of(data.original)]
        return bool(changed_among(files))

    def remember_divided_files(self, dataset: Any) -> None:
        """Note the files of the training dataset, for `check_held_out`. The first version of each is kept."""
        for file in watched_files_of(dataset):
            self._divided_files.setdefault(file.path, file)

    def forget_divided_files(self) -> None:
        self._divided_files.clear()

    def check_held_out(self, split: str, dataset: Any) -> None:
        """Raise `DataError` if a file has changed since `dataset`, a fraction of `train`, was held out of it."""
        files_as_divided = [self._divided_files.get(file.path, file) for file in watched_files_of(dataset)]
        changed = changed_among(files_as_divided)
        if changed:
            raise DataError(
                f"{changed[0].path} has changed since `{split}` was held out of it, so that fraction may now have rows "
                f"that were trained on. Give `{split}` files of its own, or call setup('fit') and train again."
            )
