"""Running a list of transforms, ours and users' own, each with draws of its own."""

import copy
import inspect
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

import torch

from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.planning import BatchContext, FieldOps, Values, located, plan, store

Backend = Callable[[FieldOps, bool], Values]  # the flag says that no function of the user's follows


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


def name_of(step: Any) -> str:
    return str(step) if isinstance(step, Transform) else getattr(step, "__name__", type(step).__name__)


def by_key(batch: Any, step: Transform) -> dict[Any, Any]:
    """A new dict of a batch's fields. Those of a tuple go by their places."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, list | tuple):
        return dict(enumerate(batch))
    raise ValueError(f"{step} needs batches that are dicts or tuples, but they are {type(batch).__name__}.")


def shaped_like(batch: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(batch, Mapping):
        return fields
    return getattr(batch, "_make", tuple if isinstance(batch, tuple) else list)(fields.values())


class Chain:
    def __init__(self, transforms: Any) -> None:
        self.steps = [] if transforms is None else transforms if isinstance(transforms, list) else [transforms]
        for step in self.steps:
            if isinstance(step, type) or not (isinstance(step, Transform) or callable(step)):
                raise ValueError(
                    f"{step!r} is not a transform. Give one like RandomFlip('x'), a function of a batch, or a list."
                )
        self._with_rng = [not isinstance(step, Transform) and _takes_rng(step) for step in self.steps]
        runs = groupby(range(len(self.steps)), lambda place: isinstance(self.steps[place], Transform))
        self._runs = [(built_in, list(places)) for built_in, places in runs]
        # If set, a field that a batch lacks is passed over and reported here, instead of being an error.
        self.on_absent: Callable[[Transform, Key], None] | None = None

    def _for_present(self, step: Transform, fields: dict[Any, Any]) -> Transform:
        if self.on_absent is None or all(key in fields for key in step.fields):
            return step
        narrowed = copy.copy(step)
        narrowed.field = [key for key in step.fields if key in fields]
        for key in step.fields:
            if key not in fields:
                self.on_absent(step, key)
        return narrowed

    @property
    def has_users_code(self) -> bool:
        return not all(built_in for built_in, _ in self._runs)

    def __call__(self, batch: Any, origin: BatchContext, backend: Backend) -> Any:
        draws = origin.draws.child("transform")
        for built_in, places in self._runs:
            if not built_in:
                for place in places:
                    step = self.steps[place]
                    batch = step(batch, Rng(draws.child(place))) if self._with_rng[place] else step(batch)
                    if batch is None:
                        raise ValueError(f"The transform {name_of(step)} returned None. It must return the batch.")
                continue
            fields = by_key(batch, self.steps[places[0]])
            steps = [(self._for_present(self.steps[place], fields), draws.child(place)) for place in places]
            for work in plan(steps, fields, origin):
                if work.ops or isinstance(work.values, list):
                    with located(work.key, origin):
                        store(fields, work, backend(work, places[-1] == len(self.steps) - 1), origin)
            batch = shaped_like(batch, fields)
        return batch
