"""Passing through `fabric.setup_dataloaders`, which takes nothing but torch's DataLoader."""

import sys
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from batchloom.callers import lightning_caller
from batchloom.loading.integration.precision import changes_default_dtype
from batchloom.loading.run_config import TrainerContext


class FabricReady:
    """Is a DataLoader to that one method. A real subclass would have a Trainer rebuild it around a new sampler."""

    rank: int | None
    world_size: int | None
    _trainer_context: TrainerContext

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if "_validate_setup_dataloaders" not in sys._getframe(1).f_code.co_qualname:
            return type(self)
        self._join(lightning_caller("Fabric"))
        return DataLoader

    @property
    def sampler(self) -> DistributedSampler[Any]:
        """Tells Fabric that the data is sharded already. A `sampler` would break a Trainer's `overfit_batches`."""
        if sys._getframe(1).f_code.co_qualname != "Fabric._requires_distributed_sampler":
            raise AttributeError("A batchloom Loader has no `sampler`. Call its own `set_epoch`.")
        return DistributedSampler([], num_replicas=1, rank=0)  # type: ignore[arg-type]

    def _join(self, fabric: Any) -> None:
        strategy = fabric.strategy
        self._trainer_context = replace(
            self._trainer_context,
            ranks_on_node=getattr(strategy, "num_processes", None),
            steps_change_dtype=changes_default_dtype(strategy.precision.precision),
        )
        # Model-parallel strategies count only the ranks that get different data.
        ranks = getattr(strategy, "distributed_sampler_kwargs", None)
        if ranks and self.rank is None and self.world_size is None:
            self.rank = ranks["rank"]
            self.world_size = ranks["num_replicas"]
