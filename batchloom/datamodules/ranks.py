"""What loaders need to know of a Trainer or Fabric, and the checks that keep its ranks from waiting for each other."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed

from batchloom.datamodules.lightning_internals import package_of
from batchloom.errors import DataError
from batchloom.loading.batch_source import BatchSource
from batchloom.loading.file_order import FileOrder
from batchloom.loading.loader import BaseLoader
from batchloom.loading.machine import is_distributed
from batchloom.loading.run_config import TrainerContext

_PRECISIONS_THAT_KEEP_THE_DTYPE = ("32-true", "16-mixed", "bf16-mixed")


def is_running(trainer: Any) -> bool:
    """A DataModule keeps its `trainer` after the run has ended, so having one says little."""
    return trainer is not None and trainer.state.status == "running"


def is_fitting(trainer: Any) -> bool:
    return is_running(trainer) and trainer.state.fn == "fit"


def context_of_trainer(trainer: Any) -> TrainerContext:
    """The ranks are those of Lightning's own sampler, in which tensor-parallel ranks count as one."""
    sharding = trainer.distributed_sampler_kwargs or {}
    return TrainerContext(
        rank=sharding.get("rank", 0),
        world_size=sharding.get("num_replicas", 1),
        ranks_on_node=trainer.num_devices,
        overfits=trainer.overfit_batches > 0,
        steps_change_dtype=str(trainer.precision) not in _PRECISIONS_THAT_KEEP_THE_DTYPE,
    )


def context_of_fabric(fabric: Any) -> TrainerContext:
    strategy = fabric.strategy
    sharding = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    return TrainerContext(
        rank=sharding.get("rank"),
        world_size=sharding.get("num_replicas"),
        ranks_on_node=getattr(strategy, "num_processes", None),
        steps_change_dtype=str(strategy.precision.precision) not in _PRECISIONS_THAT_KEEP_THE_DTYPE,
    )


def with_device_of(trainer: Any, context: TrainerContext) -> TrainerContext:
    hooks_want_host = any(map(_overrides_transfer_hooks, (trainer.datamodule, trainer.lightning_module)))
    return replace(context, device=trainer.strategy.root_device, hooks_want_host=hooks_want_host)


def _overrides_transfer_hooks(owner: Any) -> bool:
    """Whether a model or DataModule overrides a hook that expects batches on the host."""
    for name in ("on_before_batch_transfer", "transfer_batch_to_device"):
        hook = getattr(owner, name, None)
        if hook is not None and getattr(hook, "__qualname__", None) != f"DataHooks.{name}":
            return True
    return False


def length_of(loader: Any, limit: float = 1.0) -> float:
    """The batches that a Trainer takes under a limit, which is a count or a fraction. Infinity if it is not known."""
    try:
        length = len(loader)
    except (TypeError, NotImplementedError):
        return limit if isinstance(limit, int) else math.inf
    return min(length, limit) if isinstance(limit, int) else int(length * limit)


# Acting together


def all_gather(trainer: Any, value: Any) -> list[Any]:
    """Each rank's `value`, in the order of the ranks. All ranks must call this."""
    if trainer.world_size == 1 or not is_distributed():  # as on a TPU
        return [trainer.strategy.broadcast(value, src=rank) for rank in range(trainer.world_size)]
    values: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def on_all_ranks(trainer: Any, task: str, kind: type[Exception]) -> Iterator[None]:
    """A block that ends when all ranks have run it. If it fails on one, the others raise `kind`, so that none hangs."""
    try:
        yield
    except Exception as error:
        all_gather(trainer, str(error))
        raise
    for rank, message in enumerate(all_gather(trainer, None)):
        if message is not None:
            raise kind(f"Rank {rank} cannot {task}: {message}")


# Equal steps


def check_equal_steps(trainer: Any, split: str, get_loaders: Callable[[], Any], limit: int | None = None) -> None:
    """Refuse, on all ranks, an evaluation in which a sharded model would wait for a rank that has no batch left."""
    if not _shards_model(trainer) or context_of_trainer(trainer).world_size == 1:
        return
    if limit is None:
        limit = getattr(trainer, f"limit_{split}_batches")

    loaders = as_combined_loader(trainer, get_loaders() or []).flattened
    own_steps = [length_of(loader, limit) for loader in loaders if isinstance(loader, BaseLoader)]
    for steps in zip(*all_gather(trainer, own_steps), strict=True):
        if math.inf in steps:
            raise ValueError(
                f"`{split}` has no length, so the ranks may take uneven steps, which a sharded model cannot. "
                f"Give its dataset a `__len__`, or set Trainer(limit_{split}_batches=...) to a count that all have."
            )
        if min(steps) != max(steps):
            raise ValueError(
                f"The ranks would take {min(steps)} to {max(steps)} steps in `{split}`, and a sharded model needs the "
                "same number on each. Set an evaluation batch size of 2 or more, have at least one sample for each "
                "rank, or evaluate on one device."
            )


def _shards_model(trainer: Any) -> bool:
    strategies = package_of(trainer).strategies
    is_sharded = isinstance(trainer.strategy, strategies.FSDPStrategy | strategies.ModelParallelStrategy)
    return is_sharded or getattr(trainer.strategy, "zero_stage_3", False)


def as_combined_loader(trainer: Any, loaders: Any) -> Any:
    """What a `*_dataloader` hook has returned, in the form in which the Trainer finds each loader in it."""
    combined_class = package_of(trainer).utilities.CombinedLoader
    return loaders if isinstance(loaders, combined_class) else combined_class(loaders, "max_size_cycle")


# Equal data


@dataclass(frozen=True)
class SplitReport:
    """What one rank sees of one loader's data, which must be the same on all ranks.

    Files may have other names on another rank, but not the same names in another order.
    """

    split: str
    seed: int
    data: dict[str, Any]
    order: dict[str, Any]
    files: FileOrder = field(compare=False)

    @classmethod
    def of(cls, split: str, source: BatchSource) -> "SplitReport":
        return cls(
            split=split,
            seed=source.config.seed,
            data=source.data_identity(),
            order=source.order_identity(None),
            files=source.file_order(),
        )

    def __str__(self) -> str:
        return f"{self.data['samples']} {self.split} samples (fingerprint {self.data['fingerprint']}, seed {self.seed})"


def check_ranks_agree(trainer: Any, open_splits: Callable[[], list[SplitReport]]) -> None:
    """Call `open_splits` on every rank. If it fails on one or the reports differ, raise on all, so that none hangs."""
    with on_all_ranks(trainer, "read the data", DataError):
        own_reports = open_splits()
    reports_by_rank = all_gather(trainer, own_reports)
    for rank, reports in enumerate(reports_by_rank[1:], start=1):
        _check_same_as_first_rank(rank, reports, reports_by_rank[0])


def _check_same_as_first_rank(rank: int, reports: list[SplitReport], first_reports: list[SplitReport]) -> None:
    if reports != first_reports:
        raise DataError(
            f"The ranks see different data or seeds: rank 0 has {_describe(first_reports)}, and rank {rank} has "
            f"{_describe(reports)}. Give every rank the same files and the same seed."
        )
    for report, first_report in zip(reports, first_reports, strict=True):
        if report.files.contradicts(first_report.files):
            raise DataError(f"Rank {rank} lists the files of `{report.split}` in another order than rank 0. Sort them.")


def _describe(reports: list[SplitReport]) -> str:
    return ", ".join(map(str, reports))
