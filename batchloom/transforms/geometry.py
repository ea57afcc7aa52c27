"""Transforms that move pixels."""

from dataclasses import dataclass

import torch

from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Transform


@dataclass
class RandomFlip(Transform):
    """Reverses the last axis of each sample with probability `p`. Does nothing in evaluation."""

    p: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.p <= 1:
            raise ValueError(f"RandomFlip's p={self.p!r} must be from 0 to 1.")

    def draw(self, draws: Draws) -> torch.Tensor:
        return torch.from_numpy((draws.uniform() < self.p) & draws.training)

    def apply(self, values: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
        if values.ndim < 2:
            raise ValueError(f"{self} needs samples with an axis to reverse, but they are single numbers.")
        return torch.where(drawn.view(-1, *[1] * (values.ndim - 1)), values.flip(-1), values)
