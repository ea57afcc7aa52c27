"""A view of some samples of a dataset."""

from collections.abc import Iterable

from batchloom.datasets.base import Dataset, Location
from batchloom.datasets.samples import Samples
from batchloom.ranges import Ints
from batchloom.sampling.draws import Draws
from batchloom.sampling.runs import Runs
from batchloom.storage.cache import BlockCache, Need


class Subset(Dataset):
    """Indices from `return_index` and for `locate` stay those of the whole dataset."""

    def __init__(self, dataset: Dataset, chosen: Runs, identity: str) -> None:
        self.dataset, self.chosen, self.identity = dataset, chosen, identity
        self.layout = dataset.layout.select(chosen)
        self.columns, self.ragged, self.read_together = dataset.columns, dataset.ragged, dataset.read_together
        self.widened = dataset.widened

    def read(self, rows: Ints, cache: BlockCache, rng: Draws) -> Samples:
        return self.dataset.read(self.chosen.at(rows), cache, rng)

    def read_narrow(self, rows: Ints, cache: BlockCache, rng: Draws) -> Samples:
        return self.dataset.read_narrow(self.chosen.at(rows), cache, rng)

    def needs(self, rows: Ints, rng: Draws) -> Iterable[Need]:
        return self.dataset.needs(self.chosen.at(rows), rng)

    def index_of(self, rows: Ints) -> Ints:
        return self.dataset.index_of(self.chosen.at(rows))

    def locate(self, index: int) -> Location:
        return self.dataset.locate(index)

    def close(self) -> None:
        super().close()
        self.dataset.close()

    def sample_shapes(self) -> str:
        return self.dataset.sample_shapes()
