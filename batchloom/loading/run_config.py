"""The options of one loader, resolved once for the passes that use them."""

from dataclasses import dataclass

import torch

from batchloom.loading.devices.destination import Destination, destination_of
from batchloom.loading.machine import default_threads
from batchloom.loading.options import Options, resolve_seed
from batchloom.sizes import parse_bytes


@dataclass(frozen=True, kw_only=True)
class TrainerContext:
    """What a loader learns from the Trainer or Fabric that it runs under."""

    device: torch.device | None = None  # the Trainer's
    hooks_want_host: bool = False  # whether the user has transfer hooks, to which Lightning promises host batches
    predicts: bool = False  # whether the data is for predictions, and so may lack the targets
    ranks_on_node: int | None = None
    overfits: bool = False  # the Trainer's `overfit_batches`
    steps_change_dtype: bool = False  # whether torch's default dtype is another while the model takes a step


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    options: Options  # a private copy, whose `transform` is the one that this loader applies
    trainer_context: TrainerContext
    destination: Destination
    training: bool
    rank: int
    world_size: int
    seed: int
    memory_limit: int
    threads: int
    step_size: int  # samples in a step over all ranks
    most_steps: int | None
    drop_last: bool
    repeats: bool  # whether every pass is like the first

    @classmethod
    def resolve(
        cls, options: Options, trainer_context: TrainerContext, training: bool, rank: int, world_size: int
    ) -> "RunConfig":
        threads = options.num_threads
        if threads is None:
            threads = default_threads(trainer_context.ranks_on_node)
        step_limits = [limit for limit in (options.overfit, options.max_batches) if limit]
        return cls(
            options=options,
            trainer_context=trainer_context,
            destination=destination_of(options.device, trainer_context.device, trainer_context.hooks_want_host),
            training=training,
            rank=rank,
            world_size=world_size,
            seed=resolve_seed(options.seed),
            memory_limit=parse_bytes(options.memory_limit),
            threads=threads,
            step_size=_step_size(options, training, world_size),
            most_steps=min(step_limits, default=None) if training else None,
            drop_last=options.drop_last and training,
            repeats=not training or bool(options.overfit) or trainer_context.overfits,
        )

    @property
    def batch_size(self) -> int:
        """The most samples in a batch of one rank."""
        return -(-self.step_size // self.world_size)


def _step_size(options: Options, training: bool, world_size: int) -> int:
    size = options.global_batch_size or options.batch_size * world_size
    if not training:
        return world_size * (options.eval_batch_size or -(-size // world_size))
    if size < world_size:
        raise ValueError(f"global_batch_size={size} is less than the {world_size} ranks. Raise it.")
    return size
