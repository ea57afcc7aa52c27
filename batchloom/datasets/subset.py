"""A view of some samples of a dataset."""

from collections.abc import Collection
from typing import Any

from batchloom.datasets.base import Dataset, LaidOutDataset, Location
from batchloom.datasets.collation import Samples
from batchloom.io.store import Store
from batchloom.ranges import Ints
from batchloom.reading.field import Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.runs import Runs


class Subset(LaidOutDataset):
    """Indices from `return_index` and for `locate` stay those of the whole dataset."""

    def __init__(self, dataset: Dataset, chosen: Runs, identity: str) -> None:
        self.dataset = dataset
        self.chosen = chosen
        self.identity = identity
        self.layout = dataset.layout.select(chosen)
        self.ragged = dataset.ragged
        self.pad_values = dict(dataset.pad_values)
        self.patches = dataset.patches
        self.read_together = dataset.read_together
        self._finish_batch = dataset._finish_batch

    @property
    def categories(self) -> dict[str, list[Any]]:
        return getattr(self.dataset, "categories", {})

    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        return dict(self.dataset._requests(self.chosen.at(samples), rng))

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        return self.dataset.assemble(values, self.chosen.at(samples), rng)

    def _assembled(self, values: Samples, samples: Ints, rng: Draws, store: Store) -> Samples:
        return self.dataset._assembled(values, self.chosen.at(samples), rng, store)

    def _narrow_keys(self) -> Collection[str]:
        return self.dataset._narrow_keys()

    def _assembled_narrow(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        return self.dataset._assembled_narrow(values, self.chosen.at(samples), rng)

    def index_of(self, rows: Ints) -> Ints:
        return self.dataset.index_of(self.chosen.at(rows))

    def locate(self, index: int) -> Location:
        return self.dataset.locate(index)

    def close(self) -> None:
        super().close()
        self.dataset.close()

    def sample_shapes(self) -> str:
        return self.dataset.sample_shapes()
