"""The datasets that a DataModule has opened, each kept for as long as what it was built from stays the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from batchloom.datasets.provenance import files_of
from batchloom.errors import DataError
from batchloom.io.files import changed_among
from batchloom.loading.open_data import OpenData


@dataclass
class _OpenSplit:
    inputs: Any  # a snapshot of the sources and options that it was built from. None once it is outdated
    parts: dict[str, OpenData]  # by name; a lone dataset has the name ""


class OpenSplits:
    def __init__(self) -> None:
        self._splits: dict[str, _OpenSplit] = {}
        self._divided_files: dict[str, Any] = {}  # as they were when fractions were first held out of them

    def __contains__(self, split: str) -> bool:
        return split in self._splits

    def __iter__(self) -> Iterator[OpenData]:
        return (data for split in self._splits.values() for data in split.parts.values())

    def get(self, split: str, inputs: Any) -> dict[str, OpenData] | None:
        known = self._splits.get(split)
        return known.parts if known is not None and known.inputs == inputs else None

    def put(self, split: str, inputs: Any, datasets: dict[str, Any]) -> None:
        old = self._splits[split].parts if split in self._splits else {}
        parts = {}
        for name, dataset in datasets.items():
            # A dataset of the user's may come again, and a stream must still know where it began.
            parts[name] = old[name] if name in old and old[name].holds(dataset) else OpenData(dataset)
        for name, data in old.items():
            if parts.get(name) is not data:
                data.close()
        self._splits[split] = _OpenSplit(inputs, parts)

    def outdate(self, split: str) -> None:
        if split in self._splits:
            self._splits[split].inputs = None
            for data in self._splits[split].parts.values():
                data.measurements = []

    def outdate_all(self) -> None:
        for split in self._splits:
            self.outdate(split)

    def changed_file(self, split: str) -> str | None:
        parts = self._splits[split].parts.values() if split in self._splits else ()
        changed = changed_among([file for data in parts for file in files_of(data.original)])
        return changed[0].path if changed else None

    def note_divided(self, dataset: Any) -> None:
        for file in files_of(dataset):
            self._divided_files.setdefault(file.path, file)

    def forget_divided(self) -> None:
        self._divided_files.clear()

    def check_held_out(self, split: str, dataset: Any) -> None:
        changed = changed_among([self._divided_files.get(file.path, file) for file in files_of(dataset)])
        if changed:
            raise DataError(
                f"{changed[0].path} has changed since `{split}` was held out of it, so that fraction may now have rows "
                f"that were trained on. Give `{split}` files of its own, or call setup('fit') and train again."
            )
