"""What two ranks run on the examples in FILE: they stop in mid-epoch and resume, and note the examples they get."""

import json
import sys
from pathlib import Path

import torch
from lightning.pytorch import LightningModule

from batchloom import LanguageModelDataModule
from support.trainers import quiet_trainer


class Noting(LightningModule):
    def __init__(self, stem):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.stem = stem
        self.firsts = {}

    def training_step(self, batch, batch_idx):
        ids = batch["input_ids"]
        self.firsts.setdefault(self.current_epoch, []).extend(ids[ids >= 100].tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def teardown(self, stage):
        Path(f"{self.stem}.{self.global_rank}.json").write_text(json.dumps(self.firsts))


def fit(source, mode, resume):
    options = {"examples": mode, "seq_len": 79, "eos_token_id": 1, "bucket": 3 if mode == "pad" else None}
    data = LanguageModelDataModule(source, batch_format="hf", batch_size=4, **options)
    checkpoint = source.with_name(f"{mode}.ckpt")
    trainer = quiet_trainer(max_epochs=2, max_steps=-1 if resume else 4, strategy="ddp", devices=2)
    trainer.fit(Noting(source.with_name(f"{mode}.{resume}")), data, ckpt_path=checkpoint if resume else None)
    if not resume:
        trainer.save_checkpoint(checkpoint)


if __name__ == "__main__":
    for mode in ("pad", "pack"):
        for resume in (False, True):
            fit(Path(sys.argv[1]), mode, resume)
