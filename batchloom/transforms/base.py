"""What the built-in transforms share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from batchloom.errors import listed
from batchloom.sampling.draws import Draws

Batch = dict[str, Any]


@dataclass
class Transform(ABC):
    """Draws its parameters once, and applies them to each of its fields."""

    field: str | list[str]

    @property
    def fields(self) -> list[str]:
        return [self.field] if isinstance(self.field, str) else list(self.field)

    @abstractmethod
    def draw(self, draws: Draws) -> Any: ...

    @abstractmethod
    def apply(self, values: torch.Tensor, drawn: Any) -> torch.Tensor: ...

    def run(self, batch: Batch, draws: Draws) -> Batch:
        if missing := [field for field in self.fields if field not in batch]:
            raise ValueError(f"{self} needs {listed(missing)}, but batches have {listed(batch)}.")
        drawn = self.draw(draws)
        return batch | {field: self.apply(batch[field], drawn) for field in self.fields}
