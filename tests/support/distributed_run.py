"""What each rank of the distributed tests runs: `distributed_run.py FOLDER STRATEGY DEVICES NODES JOB...`.

A job is NAME:SHUFFLE:SIZE, where SIZE says whether the batch size is `global` or for each `device`.
Each rank writes what happened to FOLDER/JOB.RANK.json.
"""

import json
import sys
from pathlib import Path

import torch.distributed
from torch.utils.data import IterableDataset

from batchloom import DataError, DataModule, HDF5DataModule
from support.trainers import Recorder, flipping_data, quiet_trainer

FAULTS = ("differing", "missing", "self_sharding")
STEPS_BEFORE_THE_STOP = 3


class Reporting(Recorder):
    def __init__(self, stem):
        super().__init__()
        self.stem = stem
        self.predicted = []
        self.checkpoint = None  # where to save once training has stopped

    def on_train_end(self):
        if self.checkpoint:
            self.trainer.save_checkpoint(self.checkpoint)

    def predict_step(self, batch, batch_idx):
        self.predicted += batch["y"].tolist()

    def teardown(self, stage):
        sums = self.trainer.callback_metrics
        accuracy = sums["correct"].item() / sums["rows"].item() if "rows" in sums else None
        report = {"trained": self.trained, "predicted": self.predicted, "weight": self.weight.tolist()}
        report |= {"accuracy": accuracy, "validated": self.validated}
        Path(f"{self.stem}.{self.global_rank}.json").write_text(json.dumps(report))


class SelfSharding(IterableDataset):
    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 100, torch.distributed.get_world_size()))


def faulty_data(folder, fault):
    if fault == "self_sharding":
        return DataModule(SelfSharding())
    if torch.distributed.get_rank() == 0:
        return HDF5DataModule(train=folder / "train.h5")
    other_file = {"differing": "val.h5", "missing": "absent.h5"}[fault]
    return HDF5DataModule(train=folder / other_file)


def run(folder, job, **hardware):
    """NAME is `whole`, `stop`, `predict`, one of `FAULTS`, or starts with `resume`."""
    name, shuffle, size = job.split(":")
    sizes = {"global_batch_size": 12} if size == "global" else {"batch_size": 6}
    val = folder / "val.h5"
    data = flipping_data(folder / "train.h5", shuffle, val=val, predict=val, eval_batch_size=100, **sizes)
    model = Reporting(folder / job)
    checkpoint = folder / f"{shuffle}-{size}.ckpt"

    if name == "whole":
        quiet_trainer(max_epochs=2, **hardware).fit(model, data)
    elif name == "stop":
        model.checkpoint = checkpoint
        quiet_trainer(max_epochs=2, max_steps=STEPS_BEFORE_THE_STOP, **hardware).fit(model, data)
    elif name == "predict":
        quiet_trainer(**hardware).predict(model, data, return_predictions=False)
    elif name in FAULTS:
        try:
            quiet_trainer(max_epochs=2, **hardware).fit(Recorder(), faulty_data(folder, name))
        except (DataError, ValueError) as error:
            Path(f"{folder / job}.{torch.distributed.get_rank()}.json").write_text(json.dumps(str(error)))
    else:
        quiet_trainer(max_epochs=2, **hardware).fit(model, data, ckpt_path=checkpoint)


if __name__ == "__main__":
    folder, strategy, devices, nodes, *jobs = sys.argv[1:]
    for job in jobs:
        run(Path(folder), job, strategy=strategy, devices=int(devices), num_nodes=int(nodes))
