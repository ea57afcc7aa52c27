"""A model whose two layers are each split over the tensor-parallel ranks, for `batchloom train` to run."""

from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def network(hidden=4):
    return nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 2))


class SplitModel(LightningModule):
    """Each rank appends the rows that it trains on to `trained.RANK.txt`."""

    def __init__(self, hidden=4):
        super().__init__()
        self.net = network(hidden)
        self.is_split = False

    def configure_model(self):
        if not self.is_split:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
            self.is_split = True

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch["x"]), batch["x"][:, :2])

    def training_step(self, batch):
        with Path(f"trained.{self.global_rank}.txt").open("a") as file:
            print(*batch["row"].tolist(), file=file)
        return self.loss(batch)

    def test_step(self, batch):
        self.log("test/loss", float(self.loss(batch)), batch_size=len(batch["x"]), sync_dist=True)

    def predict_step(self, batch):
        first = self.net[0]
        spread = DTensor.from_local(first(batch["x"]), first.weight.device_mesh, [Shard(1)])
        return {"y": self.net(batch["x"]), "hidden": spread}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
