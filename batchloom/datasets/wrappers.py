"""Datasets that wrap another: some of its samples, or a user's own map-style dataset."""

from typing import Any

from batchloom.datasets.base import Dataset, LaidOutDataset, Location, checked_assemble, checked_request, passed_through
from batchloom.datasets.collation import Samples
from batchloom.ranges import Ints
from batchloom.reading.field import Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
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
        self.finishes_batches = bool(dataset.finishes_batches)

    @property
    def categories(self) -> dict[str, list[Any]]:
        return getattr(self.dataset, "categories", {})

    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        return dict(checked_request(self.dataset, self.chosen.at(samples), rng))

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        return checked_assemble(self.dataset, values, self.chosen.at(samples), rng)

    def passes_through(self, name: str) -> bool:
        return passed_through(self.dataset, name)

    def finish_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        return self.dataset.finish_batch(batch)

    def index_of(self, rows: Ints) -> Ints:
        return self.dataset.index_of(self.chosen.at(rows))

    def locate(self, index: int) -> Location:
        return self.dataset.locate(index)

    def _training_options(self) -> list[str]:
        return self.dataset._training_options()

    def close(self) -> None:
        super().close()
        self.dataset.close()

    def sample_shapes(self) -> str:
        return self.dataset.sample_shapes()


class TorchDataset(LaidOutDataset):
    """Gives a map-style dataset an order. Its samples are fetched by the per-sample stage."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.layout, self.identity = Layout(Runs([0], [len(dataset)])), digest(len(dataset))
        if not len(self):
            raise ValueError(f"The {type(dataset).__name__} has no samples.")

    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        return {}

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        return {"row": samples}


def without_subsets(dataset: Any) -> Any:
    """The whole dataset from which this one was selected, or else this one."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset
