"""An order for users' own map-style datasets."""

from typing import Any

from batchloom.datasets.base import LaidOutDataset
from batchloom.datasets.collation import Samples
from batchloom.ranges import Ints
from batchloom.reading.field import Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs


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
