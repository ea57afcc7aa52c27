"""What loaders need to know of a Trainer's ranks and devices, and the check that all ranks see the same data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed
from lightning.pytorch import Trainer

from batchloom.callers import lightning_argument
from batchloom.errors import DataError
from batchloom.loading.batch_source import BatchSource
from batchloom.loading.file_order import FileOrder
from batchloom.loading.integration.precision import changes_default_dtype
from batchloom.loading.machine import is_distributed
from batchloom.loading.run_config import TrainerContext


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


def trainer_context_of(trainer: Any) -> TrainerContext:
    if trainer is None:
        return TrainerContext()

    hook_owners = (trainer.datamodule, trainer.lightning_module)
    return TrainerContext(
        device=trainer.strategy.root_device,
        hooks_want_host=any(_overrides_transfer_hooks(owner) for owner in hook_owners),
        ranks_on_node=trainer.num_devices,
        overfits=trainer.overfit_batches > 0,
        steps_change_dtype=changes_default_dtype(trainer.precision),
    )


def _overrides_transfer_hooks(owner: Any) -> bool:
    """Whether a model or DataModule overrides a hook that expects batches on the host."""
    for name in ("on_before_batch_transfer", "transfer_batch_to_device"):
        hook = getattr(owner, name, None)
        if hook is not None and getattr(hook, "__qualname__", None) != f"DataHooks.{name}":
            return True
    return False


def rank_options(trainer: Trainer | None) -> dict[str, Any]:
    """A Loader's `rank` and `world_size` under this Trainer.

    They come from the arguments for Lightning's own sampler, in which a model-parallel strategy counts only the ranks
    that get different data.
    """
    if trainer is None:
        return {}
    sampler_arguments = trainer.distributed_sampler_kwargs
    if sampler_arguments is None:
        sampler_arguments = {}
    return {"rank": sampler_arguments.get("rank", 0), "world_size": sampler_arguments.get("num_replicas", 1)}


def check_ranks_agree(trainer: Trainer | None, open_splits: Callable[[], list[SplitReport]]) -> None:
    """Call `open_splits` on every rank. If it fails on one or the reports differ, raise on all, so that none hangs."""
    if not _all_ranks_are_in_setup(trainer):
        open_splits()
        return

    try:
        own_reports = open_splits()
    except Exception as error:
        _all_gather(str(error))
        raise

    reports_by_rank = _all_gather(own_reports)
    for rank, reports in enumerate(reports_by_rank):
        if isinstance(reports, str):  # the message of that rank's error
            raise DataError(f"Rank {rank} cannot read the data: {reports}")
    for rank, reports in enumerate(reports_by_rank):
        _check_same_as_first_rank(rank, reports, reports_by_rank[0])


def _all_ranks_are_in_setup(trainer: Trainer | None) -> bool:
    """Whether there are other ranks, and all are sure to make the same call.

    That holds only when Lightning calls `setup`. A user's own call, from `prepare_data` or a callback, may be on one
    rank alone.
    """
    if trainer is None or trainer.world_size == 1 or not is_distributed():
        return False
    return lightning_argument("_call_setup_hook", "trainer") is not None


def _all_gather(value: Any) -> list[Any]:
    values: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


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
