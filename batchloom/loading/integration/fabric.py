"""Letting a Loader pass through `fabric.setup_dataloaders`, which accepts only torch's DataLoader."""

import sys
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from batchloom.callers import lightning_caller
from batchloom.loading.integration.precision import changes_default_dtype
from batchloom.loading.run_config import TrainerContext


class FabricReady:
    """A mixin that makes the Loader look like a DataLoader to `fabric.setup_dataloaders`, and to nothing else.

    The Loader is no real subclass of DataLoader, since a Trainer would then rebuild it around a new sampler.
    """

    rank: int | None
    world_size: int | None
    _trainer_context: TrainerContext

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by, where the real type does not match."""
        caller = sys._getframe(1).f_code.co_qualname
        if "_validate_setup_dataloaders" not in caller:
            return type(self)
        self._adopt_fabrics_settings(lightning_caller("Fabric"))
        return DataLoader

    @property
    def sampler(self) -> DistributedSampler[Any]:
        """Tells Fabric that the data is sharded already.

        For any other caller the attribute is absent, since it would break a Trainer's `overfit_batches`.
        """
        caller = sys._getframe(1).f_code.co_qualname
        if caller != "Fabric._requires_distributed_sampler":
            raise AttributeError("A batchloom Loader has no `sampler`. Call its own `set_epoch`.")
        return DistributedSampler([], num_replicas=1, rank=0)  # type: ignore[arg-type]

    def _adopt_fabrics_settings(self, fabric: Any) -> None:
        strategy = fabric.strategy
        self._trainer_context = replace(
            self._trainer_context,
            ranks_on_node=getattr(strategy, "num_processes", None),
            steps_change_dtype=changes_default_dtype(strategy.precision.precision),
        )

        # Model-parallel strategies count only the ranks that get different data.
        sharding = getattr(strategy, "distributed_sampler_kwargs", None)
        if sharding and self.rank is None and self.world_size is None:
            self.rank = sharding["rank"]
            self.world_size = sharding["num_replicas"]
