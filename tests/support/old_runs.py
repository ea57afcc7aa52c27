"""Runs in which a default has changed since their checkpoints in `fixtures/old-runs` were saved.

Run as a script under commit c20e61f, in an empty folder, it writes those and what that commit went on to give.
"""

import io
import json
import sys
from pathlib import Path

import h5py
import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image

from batchloom import HDF5DataModule, LanguageModelDataModule
from batchloom.cli.main import main
from batchloom.transforms import DecodeImage, Normalize, Resize

QUIET = {"accelerator": "cpu", "barebones": True}


def write(name, **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)
    return name


def noise(*shape, dtype="f4"):
    return (np.arange(np.prod(shape)) ** 2 % 251).reshape(shape).astype(dtype)


def netcdf(decode=None, **attributes):
    with h5py.File(write("a.nc", x=noise(40, 3, dtype="i2")), "a") as file:
        file["x"].attrs.update(attributes)
    return HDF5DataModule("a.nc", 0.2, batch_size=4, **{} if decode is None else {"decode": decode})


def arrays(stored, **options):
    return HDF5DataModule(write("a.h5", **stored), **{"val": 0.2, "batch_size": 4} | options)


def class_masks():
    files = [io.BytesIO() for _ in range(20)]
    for file, classes in zip(files, noise(20, 8, 8, dtype="u1"), strict=True):
        Image.fromarray(classes).save(file, "PNG")
    steps = [DecodeImage("x", "P"), Resize("x", 5)]
    return arrays({"x": np.array([file.getvalue() for file in files])}, transform=steps)


def pairs(**options):
    records = [{"p": "q" * (1 + number % 4 * 7), "r": str(number)} for number in range(40)]
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    keys = ["--prompt-key", "p", "--response-key", "r"]
    main(["tokenize", "a.jsonl", "--tokenizer", "bytes", *keys, "--quiet", "--force"])
    return LanguageModelDataModule("a.h5", 0.2, batch_size=4, batch_format="hf", **options)


def overlapping():
    files = [write(f"{number}.h5", x=noise(12, 2) + number) for number in range(3)]
    return HDF5DataModule(files, files[0], batch_size=4)


def flipped_latitudes():
    for number, latitudes in enumerate([[1, 2, 3], [3, 2, 1]]):
        with h5py.File(write(f"{number}.nc", x=noise(20, 3), lat=latitudes), "a") as file:
            file["x"].dims[1].attach_scale(file["lat"])
    return HDF5DataModule("*.nc", 0.2, fields=["x"], batch_size=4)


RUNS = {
    "packed": lambda: netcdf(scale_factor=0.5),
    "integer-gaps": lambda: netcdf(decode=True, _FillValue=np.int16(4)),
    "window-channels": lambda: arrays({"x": noise(60, 2, 3)}, window=3, transform=Normalize("x")),
    "unit-statistics": lambda: arrays({"x": noise(40, 3, dtype="u1")}, transform=Normalize("x", 0.5, 0.25)),
    "channels-last": lambda: arrays({"x": noise(30, 6, 6, 3)}, transform=[Normalize("x"), Resize("x", [6, 3])]),
    "patients": lambda: arrays({"x": noise(90), "id": np.arange(90) // 9}, window=3, split_by={"field": "id"}),
    "sparse-patches": lambda: arrays({"x": noise(10, 9, 9)}, patch=[2, 2], patch_stride=4),
    "augmented": lambda: arrays({"x": noise(40)}, sample_transform=lambda row: {"x": row["x"] + np.random.rand()}),
    "prompts": lambda: pairs(examples="pack", seq_len=31),
    "truncated": lambda: pairs(examples="pad", mask=True, overlong="truncate", seq_len=12),
    "class-masks": class_masks,
    "overlapping": overlapping,
    "flipped-latitudes": flipped_latitudes,
}


class Summing(LightningModule):
    """Notes a weighted sum of each key of each batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.sums = []

    def training_step(self, batch):
        for _, values in sorted(batch.items()):
            flat = values.double().nan_to_num(-7).flatten()
            self.sums.append(float(flat @ torch.arange(1.0, len(flat) + 1, dtype=torch.float64)))
        return self.weight.sum()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def resumed(name, checkpoint, save=None):
    model, trainer = Summing(), Trainer(max_epochs=2, **QUIET)
    trainer.fit(model, RUNS[name](), ckpt_path=checkpoint)
    if save:
        trainer.save_checkpoint(save)
    return model.sums


def validated(name, checkpoint):
    model = Summing()
    Trainer(**QUIET).validate(model, RUNS[name](), ckpt_path=checkpoint, verbose=False)
    return model.sums


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    expected = {}
    for name, make in RUNS.items():
        for leftover in Path().glob("*.nc"):
            leftover.unlink()
        trainer = Trainer(max_steps=1, **QUIET)
        trainer.fit(Summing(), make())
        trainer.save_checkpoint(path := folder / f"{name}.ckpt")
        expected[name] = {"resumed": resumed(name, path), "validated": validated(name, path)}
    (folder / "sums.json").write_text(json.dumps(expected) + "\n")
