"""Two torchrun nodes are killed in mid-epoch, and one node finishes their epoch."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from support import numbered_h5
from support.processes import TIMEOUT_SECONDS, finish, free_port, started_python

ROWS = 203
RANKS_PER_NODE = 2
SAVED_STEPS = 6  # checkpoints come every 3 steps, and the ranks are killed in the 9th

SCRIPT = """
import json, os, sys, time
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from batchloom import HDF5DataModule

phase, nodes, shuffle = sys.argv[1:]
Path(f"{phase}-rank.{os.getpid()}").touch()


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        with open(f"{phase}.{self.global_rank}.jsonl", "a") as file:
            print(json.dumps([self.global_step, batch["y"].tolist()]), file=file)
        if phase == "killed" and self.global_step == 8:
            Path(f"waiting.{os.getpid()}").touch()
            time.sleep(600)
        return (self.weight * batch["x"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


data = HDF5DataModule(train="train.h5", global_batch_size=12, **json.loads(shuffle))
saver = ModelCheckpoint(".", "periodic", every_n_train_steps=3, enable_version_counter=False)
hardware = {"accelerator": "cpu", "strategy": "ddp", "devices": 2, "num_nodes": int(nodes)}
trainer = Trainer(max_epochs=1, callbacks=[saver], logger=False, enable_progress_bar=False, **hardware)
trainer.fit(Model(), data, ckpt_path="periodic.ckpt" if phase == "resumed" else None)
"""


def started_node(node_rank, node_count, port, *arguments):
    cluster = [f"--nnodes={node_count}", f"--node-rank={node_rank}", f"--nproc-per-node={RANKS_PER_NODE}"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return started_python("-m", "torch.distributed.run", *cluster, *rendezvous, "node.py", *arguments)


def pids_of(mark):
    return [int(path.suffix[1:]) for path in Path().glob(f"{mark}.*")]


def train_on_two_nodes_and_kill(shuffle):
    port = free_port()
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(started_node(rank, 2, port, "killed", 2, shuffle)) for rank in range(2)]
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            while len(pids_of("waiting")) < 2 * RANKS_PER_NODE:
                assert time.monotonic() < deadline
                for node in nodes:
                    assert node.poll() is None, node.communicate(timeout=TIMEOUT_SECONDS)
                time.sleep(0.1)
        finally:
            # torchrun gives each rank a process group of its own, so killing the node would leave them.
            for pid in [*(node.pid for node in nodes), *pids_of("killed-rank")]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def steps_of(phase):
    """The number and the rows of each step of each rank."""
    return [json.loads(line) for path in Path().glob(f"{phase}.*.jsonl") for line in path.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.usefixtures("in_tmp_path")
@pytest.mark.parametrize(
    "shuffle",
    [{"shuffle": "global"}, {"shuffle": "blocks", "block_size": 4, "memory_limit": 4000}],
    ids=["global", "blocks"],
)
def test_each_row_comes_once_after_a_kill_and_a_resume_on_one_node(shuffle):
    numbered_h5("train.h5", ROWS)
    Path("node.py").write_text(SCRIPT)

    train_on_two_nodes_and_kill(json.dumps(shuffle))
    assert torch.load("periodic.ckpt")["global_step"] == SAVED_STEPS
    with started_node(0, 1, free_port(), "resumed", 1, json.dumps(shuffle)) as node:
        finish(node)

    before = [row for step, rows in steps_of("killed") if step < SAVED_STEPS for row in rows]
    after = [row for _, rows in steps_of("resumed") for row in rows]
    assert len(before) == 12 * SAVED_STEPS
    assert sorted(before + after) == list(range(ROWS))
