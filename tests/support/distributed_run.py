"""What each rank of the distributed tests runs: FOLDER STRATEGY DEVICES NODES JOB..."""

import json
import sys
from pathlib import Path

import torch.distributed
from torch.utils.data import IterableDataset

from batchloom import DataError, DataModule, HDF5DataModule
from support.trainers import Recorder, flipping_data, quiet_trainer


class Reporting(Recorder):
    def __init__(self, stem):
        super().__init__()
        self.stem, self.predicted = stem, []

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


def run(folder, job, **hardware):
    """A job is NAME:SHUFFLE:SIZE, where SIZE is `global` or `device`."""
    name, shuffle, size = job.split(":")
    sizes = {"global_batch_size": 12} if size == "global" else {"batch_size": 6}
    val = folder / "val.h5"
    data = flipping_data(folder / "train.h5", shuffle, val=val, predict=val, eval_batch_size=100, **sizes)
    model, checkpoint = Reporting(folder / job), folder / f"{shuffle}-{size}.ckpt"
    trainer = quiet_trainer(max_epochs=2, max_steps=3 if name == "stop" else -1, **hardware)
    if name == "predict":
        trainer.predict(model, data, return_predictions=False)
    elif name in ("differing", "missing", "self_sharding"):
        rank = torch.distributed.get_rank()
        data = HDF5DataModule(train=folder / ["train.h5", "val.h5" if name == "differing" else "absent.h5"][rank])
        try:
            trainer.fit(Recorder(), DataModule(SelfSharding()) if name == "self_sharding" else data)
        except (DataError, ValueError) as error:
            Path(f"{folder / job}.{rank}.json").write_text(json.dumps(str(error)))
    else:
        trainer.fit(model, data, ckpt_path=checkpoint if name.startswith("resume") else None)
        if name == "stop":
            trainer.save_checkpoint(checkpoint)


if __name__ == "__main__":
    folder, strategy, devices, nodes, *jobs = sys.argv[1:]
    for job in jobs:
        run(Path(folder), job, strategy=strategy, devices=int(devices), num_nodes=int(nodes))
