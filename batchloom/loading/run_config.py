"""A loader's options, resolved for its rank and its training loop."""

from dataclasses import dataclass, replace

import torch

from batchloom.loading.devices import Destination, destination_of
from batchloom.loading.machine import default_threads
from batchloom.loading.options import Options, resolve_seed
from batchloom.ranges import ceil_div
from batchloom.sizes import parse_bytes


@dataclass(frozen=True, kw_only=True)
class TrainerContext:
    """What a loader is told of the training loop that it serves. The defaults hold where it is told nothing."""

    rank: int | None = None  # among the ranks that get different data
    world_size: int | None = None  # the number of those
    ranks_on_node: int | None = None  # the processes that share this machine's cores
    device: torch.device | None = None  # the model's
    hooks_want_host: bool = False  # whether code of the user's must see batches on the host first
    predicts: bool = False  # whether the data is for predictions, and so may lack the targets
    in_module: bool = False  # whether the data is a split of a DataModule
    old_defaults: bool = False  # whether that has loaded a checkpoint from before some defaults changed
    overfits: bool = False  # whether the loop wants the same batches in each epoch
    steps_change_dtype: bool = False  # whether torch's default dtype is changed while the model takes a step


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All that a `BatchSource` is set up with, apart from the data. Defaults and "auto" values are filled in."""

    options: Options  # a private copy, whose `transform` and `collate_fn` are those that this loader applies
    trainer_context: TrainerContext
    destination: Destination
    training: bool
    rank: int
    world_size: int
    seed: int
    memory_limit: int  # in bytes
    threads: int  # that read; 0 reads in the caller
    step_size: int  # the samples in a step, over all ranks
    most_steps: int | None  # in a pass, if `overfit` or `max_batches` limits them
    drop_last: bool
    may_draw: bool  # whether batch functions may use the global generators. In evaluation, that must be asked for
    repeats: bool  # whether every pass has the order and the draws of the first

    @classmethod
    def resolve(
        cls, options: Options, trainer_context: TrainerContext, training: bool, rank: int, world_size: int
    ) -> "RunConfig":
        if not training and options.eval_collate_fn is not None:
            options = replace(options, collate_fn=options.eval_collate_fn)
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
            may_draw=training
            or options.eval_transform is not None
            or not trainer_context.in_module
            or trainer_context.old_defaults,
            repeats=not training or bool(options.overfit) or trainer_context.overfits,
        )

    @property
    def batch_size(self) -> int:
        """The most samples in a batch of one rank."""
        return ceil_div(self.step_size, self.world_size)


def _step_size(options: Options, training: bool, world_size: int) -> int:
    """The samples in a step over all ranks. In evaluation it is a multiple of their number."""
    step_size = options.global_batch_size
    if step_size is None:
        step_size = options.batch_size * world_size

    if training:
        if step_size < world_size:
            raise ValueError(f"global_batch_size={step_size} is less than the {world_size} ranks. Raise it.")
        return step_size

    batch_size = options.eval_batch_size
    if batch_size is None:
        batch_size = ceil_div(step_size, world_size)
    return batch_size * world_size
