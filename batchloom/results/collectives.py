"""Steps that all ranks of a Trainer take together while predictions are written."""

import contextlib
from collections.abc import Iterator
from typing import Any


def gather_from_ranks(trainer: Any, value: Any) -> list[Any]:
    """Each rank's `value`, in the order of the ranks. All ranks must call this."""
    return [trainer.strategy.broadcast(value, src=rank) for rank in range(trainer.world_size)]


@contextlib.contextmanager
def on_all_ranks(trainer: Any) -> Iterator[None]:
    """A block that ends when all ranks have run it. If it fails on one rank, all raise, so that none hangs."""
    try:
        yield
    except Exception as error:
        gather_from_ranks(trainer, str(error))
        raise

    messages = gather_from_ranks(trainer, None)
    for rank, message in enumerate(messages):
        if message is not None:
            raise ValueError(f"Rank {rank} cannot write the predictions: {message}")
