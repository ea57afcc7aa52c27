"""Two real ranks on gloo, whose model draws random numbers, is split between them, or is sharded."""

import json

import pytest
from support import numbered_h5
from support.processes import run_python

pytestmark = pytest.mark.slow

PROGRAM = """
import json
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from batchloom import HDF5DataModule, HDF5Dataset, Loader

class Model(LightningModule):
    def __init__(self, shards=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(6, 2))
        self.shards = shards
        self.rows = []
    def configure_model(self):
        if self.shards:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
    def setup(self, stage):
        torch.manual_seed(self.global_rank)
    def training_step(self, batch):
        self.rows += batch["y"].tolist()
        return self.net(batch["x"] / 100).square().mean()
    validation_step = training_step
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def trainer(strategy, **options):
    quiet = dict(logger=False, enable_progress_bar=False, enable_checkpointing=False, enable_model_summary=False)
    return Trainer(accelerator="cpu", devices=2, strategy=strategy, inference_mode=False, **quiet, **options)

def bare(**options):
    return Loader(HDF5Dataset("a.h5"), **options)

def weights(steps, checkpoint=None):
    model = Model()
    fitted = trainer("ddp", max_steps=steps)
    fitted.fit(model, bare(batch_size=2), ckpt_path=checkpoint)
    fitted.save_checkpoint(f"{steps}.ckpt")
    return model.net[1].weight.tolist()

def rows_or_refusal(stage, data, data_parallel_size=2):
    model = Model(shards=data_parallel_size > 1)
    strategy = ModelParallelStrategy(data_parallel_size, tensor_parallel_size=2 // data_parallel_size)
    try:
        getattr(trainer(strategy, max_epochs=1, num_sanity_val_steps=0), stage)(model, data)
    except ValueError as error:
        return {"refusal": str(error), "rows": model.rows}
    return {"rows": model.rows}

class LooksOnOneRank(Model):
    def on_validation_start(self):
        if self.global_rank == 0:
            next(iter(bare()))
    def validation_step(self, batch):
        self.log("mean", batch.float().mean(), sync_dist=True)

weights(2)
report = {
    "looked": trainer("ddp").validate(LooksOnOneRank(), torch.utils.data.DataLoader(range(8)), verbose=False),
    "unbroken": weights(7),
    "resumed": weights(7, "2.ckpt"),
    "tensor_parallel": rows_or_refusal("fit", bare(batch_size=4), data_parallel_size=1),
    "even": rows_or_refusal("validate", bare(batch_size=2, training=False)),
    "uneven": rows_or_refusal("validate", bare(batch_size=1, training=False)),
    "uneven_in_fit": rows_or_refusal("fit", HDF5DataModule("a.h5", "a.h5", eval_batch_size=1)),
}
with open(f"{torch.distributed.get_rank()}.json", "w") as file:
    json.dump(report, file)
torch.distributed.barrier()
"""
ROWS = 17


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    numbered_h5(folder / "a.h5", ROWS)
    (folder / "run.py").write_text(PROGRAM)
    run_python("run.py", cwd=folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_each_rank_goes_on_with_its_own_dropout(ranks):
    assert ranks[0]["resumed"] == ranks[1]["resumed"] == ranks[0]["unbroken"]


def test_a_loader_that_one_rank_reads_in_a_hook_does_not_part_the_ranks(ranks):
    assert [rank["looked"] for rank in ranks] == [[{"mean": 3.5}]] * 2


def test_the_halves_of_a_model_get_the_same_batches(ranks):
    first, second = (rank["tensor_parallel"]["rows"] for rank in ranks)
    assert first == second
    assert sorted(first) == list(range(ROWS))


def test_a_sharded_model_evaluates_each_row_once(ranks):
    assert [row for rank in ranks for row in rank["even"]["rows"]] == list(range(ROWS))


@pytest.mark.parametrize("job", ["uneven", "uneven_in_fit"])
def test_uneven_steps_are_refused_on_all_ranks_before_any_batch(ranks, job):
    for rank in ranks:
        assert "8 to 9 steps in `val`" in rank[job]["refusal"]
        assert rank[job]["rows"] == []
