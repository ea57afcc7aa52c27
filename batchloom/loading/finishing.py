"""The last steps of a batch: tensors, transforms, the hand-over to the device, and its final form."""

import time
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
import torch

from batchloom.errors import listed
from batchloom.loading.options import Options
from batchloom.ranges import Ints
from batchloom.sampling.draws import Draws
from batchloom.transforms.chain import Chain


def as_tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, dict):
        return {key: as_tensors(item) for key, item in value.items()}
    return [as_tensors(item) for item in value] if isinstance(value, list) else value


def with_index(batch: Any, index: Ints) -> Any:
    if isinstance(batch, Mapping):
        if "index" in batch:
            raise ValueError("return_index adds 'index', which is also a field. Rename it in `fields`.")
        return {**batch, "index": torch.tensor(index)}
    return (*batch, torch.tensor(index)) if isinstance(batch, tuple | list) else (batch, torch.tensor(index))


class Finisher:
    """`prepare` runs wherever a batch was made, often on a reader thread; `deliver` runs in the caller."""

    backend = "torch"

    def __init__(self, options: Options, training: bool, device: torch.device | None) -> None:
        own = training or options.eval_transform is None
        self.chain = Chain(options.transform if own else options.eval_transform)
        self.keys, self.device = options.as_tuple, device
        self.seconds = 0.0

    @property
    def transforms(self) -> bool:
        return bool(self.chain.steps)

    def prepare(self, batch: Any, draws: Draws) -> Any:
        """Only called if there are `transforms`. Safe from any thread."""
        started = time.perf_counter()
        batch = self.chain(batch, draws)
        self.seconds += time.perf_counter() - started
        return batch

    def deliver(self, batches: Generator[tuple[Any, int], None, None]) -> Generator[tuple[Any, int], None, None]:
        """Each batch comes and goes with the number of its samples. Closing the result closes `batches`."""
        return batches

    def final_form(self, batch: Any) -> Any:
        if self.keys is None:
            return batch
        if not isinstance(batch, Mapping):
            raise ValueError(f"as_tuple picks keys from a dict, but batches are {type(batch).__name__}. Remove it.")
        if missing := [key for key in self.keys if key not in batch]:
            raise ValueError(f"as_tuple names {listed(missing)}, but batches have {listed(batch)}.")
        return tuple(batch[key] for key in self.keys)
