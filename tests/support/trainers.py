"""Models that record what they are given, and a quiet Trainer."""

from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from batchloom import HDF5DataModule
from batchloom.transforms import RandomFlip

SHUFFLES = {"global": {"shuffle": "global"}, "blocks": {"shuffle": "blocks", "block_size": 4, "memory_limit": 4000}}
HOOKS = [
    "on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_train_batch_end",
    "on_validation_batch_end", "on_validation_end", "on_train_epoch_end",
]  # fmt: skip


class Recorder(LightningModule):
    """Learns from the files of `numbered_h5`, so that its weights depend on every batch and on their order."""

    def __init__(self, estimate_steps=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 6))
        self.estimate_steps = estimate_steps
        self.trained = []
        self.validated = []

    def training_step(self, batch, batch_idx):
        self.trained.append((self.current_epoch, batch_idx, batch["y"].tolist(), batch["x"][:, 0].tolist()))
        return ((batch["x"] / 500 @ self.weight - batch["y"] / 50) ** 2).mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated.append((self.global_step, dataloader_idx, batch["y"].tolist()))
        for name, count in (("correct", (batch["y"] % 3 == 0).sum()), ("rows", len(batch["y"]))):
            self.log(name, float(count), reduce_fx="sum", sync_dist=True, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return batch["y"]

    def configure_optimizers(self):
        if self.estimate_steps:
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]

    def rows(self, epoch):
        return [row for at, _, rows, _ in self.trained if at == epoch for row in rows]


class BatchRecorder(LightningModule):
    """Keeps every batch whole. Its weight depends on their `x`."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.batches = []
        self.validated = []

    def training_step(self, batch):
        self.batches.append(batch)
        return (self.weight * batch["x"]).square().mean()

    def validation_step(self, batch):
        self.validated.append(batch)

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class SaveEverywhere(Callback):
    """Saves a checkpoint in each of `hooks`. `saved` has its path, and the number of batches trained on until then."""

    def __init__(self, folder, hooks=HOOKS):
        self.folder = Path(folder)
        self.saved = []
        for hook in hooks:
            setattr(self, hook, lambda trainer, model, *args, hook=hook, **kwargs: self.save(trainer, model, hook))

    def save(self, trainer, model, hook):
        path = self.folder / f"{id(self)}-{len(self.saved)}-{hook}.ckpt"
        trainer.save_checkpoint(path, weights_only=False)
        self.saved.append((path, len(model.trained)))


def quiet_trainer(**options):
    """A Trainer on the CPU that prints and writes nothing, unless `options` say otherwise."""
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | options)


def fit(data, **options):
    """A new `Recorder`, trained on `data` by a quiet Trainer with `options`."""
    model = Recorder()
    quiet_trainer(**options).fit(model, data)
    return model


def flipping_data(path, shuffle="global", **options):
    """A DataModule with both a shuffle and random draws for a resumed run to get right."""
    options = {"val": 0.2, "batch_size": 6, "transform": RandomFlip("x")} | SHUFFLES[shuffle] | options
    return HDF5DataModule(train=path, **options)
