"""The Trainer's ranks: which share of the data is ours, and whether all see the same."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed
from lightning.pytorch import Trainer

from batchloom.errors import DataError
from batchloom.loading.batch_source import BatchSource
from batchloom.loading.file_order import FileOrder
from batchloom.loading.integration.precision import changes_default_dtype
from batchloom.loading.machine import is_distributed
from batchloom.loading.run_config import TrainerContext


@dataclass(frozen=True)
class SplitReport:
    """What all ranks must agree on. Their files may have other names, but not the same in another order."""

    split: str
    seed: int
    data: dict[str, Any]
    order: dict[str, Any]
    files: FileOrder = field(compare=False)

    @classmethod
    def of(cls, split: str, source: BatchSource) -> "SplitReport":
        return cls(split, source.config.seed, source.data_identity(), source.order_identity(None), source.file_order())

    def __str__(self) -> str:
        return f"{self.data['samples']} {self.split} samples (fingerprint {self.data['fingerprint']}, seed {self.seed})"


def placement_of(trainer: Any) -> TrainerContext:
    if trainer is None:
        return TrainerContext()
    return TrainerContext(
        device=trainer.strategy.root_device,
        hooks_want_host=_has_transfer_hooks(trainer.datamodule) or _has_transfer_hooks(trainer.lightning_module),
        ranks_on_node=trainer.num_devices,
        overfits=trainer.overfit_batches > 0,
        steps_change_dtype=changes_default_dtype(trainer.precision),
    )


def _has_transfer_hooks(owner: Any) -> bool:
    for name in ("on_before_batch_transfer", "transfer_batch_to_device"):
        hook = getattr(owner, name, None)
        if hook is not None and getattr(hook, "__qualname__", None) != f"DataHooks.{name}":
            return True
    return False


def ranks_of(trainer: Trainer | None) -> dict[str, Any]:
    """Model-parallel strategies count only the ranks that get different data."""
    if trainer is None:
        return {}
    sampler = trainer.distributed_sampler_kwargs or {}
    return {"rank": sampler.get("rank", 0), "world_size": sampler.get("num_replicas", 1)}


def check_ranks_agree(trainer: Trainer | None, look: Callable[[], list[SplitReport]]) -> None:
    """Run `look` on every rank. If it fails on one or the results differ, raise on all, so that none hangs."""
    if trainer is None or trainer.world_size == 1 or not is_distributed() or not _in_lightnings_setup():
        look()
        return
    failure: Exception | None = None
    try:
        seen: Any = look()
    except Exception as error:
        failure = error
        seen = str(error)
    reports: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(reports, seen)
    if failure is not None:
        raise failure
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise DataError(f"Rank {rank} cannot read the data: {report}")
    for rank, report in enumerate(reports):
        if report != reports[0]:
            raise DataError(
                f"The ranks see different data or seeds: rank 0 has {_summary(reports[0])}, and rank {rank} has "
                f"{_summary(report)}. Give every rank the same files and the same seed."
            )
        for own, first in zip(report, reports[0], strict=True):
            if own.files.contradicts(first.files):
                raise DataError(
                    f"Rank {rank} lists the files of `{own.split}` in another order than rank 0. Sort them."
                )


def _in_lightnings_setup() -> bool:
    """A user's own call, from `prepare_data` or a callback, may be on one rank alone."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_call_setup_hook":
        frame = frame.f_back
    return frame is not None


def _summary(report: list[SplitReport]) -> str:
    return ", ".join(map(str, report))
