"""Running a list of transforms, ours and users' own, each with draws of its own."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Transform


class Rng:
    """Seeded draws for a user's transform. Each call returns a tensor with one new draw for each sample."""

    def __init__(self, draws: Draws) -> None:
        self._draws, self.training = draws, draws.training

    def uniform(self, low: float = 0.0, high: float = 1.0) -> torch.Tensor:
        return torch.from_numpy(self._draws.uniform(low, high)).float()

    def integers(self, low: int, high: int | None = None) -> torch.Tensor:
        """From `low` up to but not including `high`, or from 0 to `low`."""
        return torch.from_numpy(self._draws.integers(low, high))

    def normal(self, mean: float = 0.0, std: float = 1.0) -> torch.Tensor:
        return torch.from_numpy(self._draws.normal(mean, std)).float()


def _takes_rng(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return len(positional) > 1 and (positional[1].default is inspect.Parameter.empty or positional[1].name == "rng")


class Chain:
    def __init__(self, transforms: Any) -> None:
        self.steps = [] if transforms is None else transforms if isinstance(transforms, list) else [transforms]
        for step in self.steps:
            if not (isinstance(step, Transform) or callable(step)):
                raise ValueError(f"{step!r} is not a transform. Give a function of a batch, or a list of them.")
        self._with_rng = [not isinstance(step, Transform) and _takes_rng(step) for step in self.steps]

    def __call__(self, batch: Any, draws: Draws) -> Any:
        for place, (step, with_rng) in enumerate(zip(self.steps, self._with_rng, strict=True)):
            own = draws.child("transform").child(place)
            if isinstance(step, Transform):
                batch = step.run(batch, own)
            else:
                batch = step(batch, Rng(own)) if with_rng else step(batch)
            if batch is None:
                raise ValueError(f"The transform {step!r} returned None. It must return the batch.")
        return batch
