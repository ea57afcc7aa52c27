"""Small stand-ins for the files that a page of the manual expects its reader to have."""

from pathlib import Path

import h5py
import numpy as np
import scipy.sparse
import torch
from lightning.pytorch import LightningModule
from PIL import Image

from batchloom.demos import speech
from support import science_files, write_h5
from support.language import save_tokenizer, write_jsonl
from support.matlab import matlab_file, write_array, write_cells

TEXT = "the quick brown fox jumps over the lazy dog\n"


def noise(*shape, dtype="f4"):
    return (np.random.default_rng(0).random(shape) * 255).astype(dtype)


def labels(count):
    return np.arange(count) % 2


def folder(path):
    Path(path).mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_tables():
    x = noise(200, 8) / 255
    y = x.sum(axis=1, keepdims=True)
    np.savez("table.npz", x=x, y=y)
    np.savez("labelled.npz", x=x[:50], y=y[:50])
    np.savez("new.npz", x=x[:25])


class ReadersModel(LightningModule):
    """What the README calls `model`."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch["x"]), batch["y"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def write_for_readme():
    import xarray

    x = noise(200, 8) / 255
    table = xarray.Dataset({"x": (("row", "feature"), x), "y": ("row", x.sum(axis=1))})
    table.to_zarr("table.zarr")
    table[["x"]].head(row=25).to_zarr("new.zarr")
    write_pets()
    for shard in range(2):
        write_h5(folder("shards") / f"{shard}.h5", images=noise(20, 4), labels=labels(20))


def write_scans():
    for patient in range(10):
        write_h5(folder("scans") / f"{patient}.h5", x=noise(20, 8, 8), y=labels(20), patient=np.full(20, patient))


def write_images():
    write_h5("images.h5", x=noise(50, 32, 32, 3, dtype="u1"), y=labels(50))


def write_pets():
    for number in range(10):
        animal = ["cat", "dog"][number % 2]
        Image.new("RGB", (40 + number, 50)).save(folder(f"pets/{animal}") / f"{number}.jpg")


def write_bucket_contents():
    for shard in range(2):
        write_h5(folder("upload") / f"{shard}.h5", x=noise(40, 8), y=labels(40))


def write_documents():
    for shard in range(2):
        write_jsonl(folder("pages") / f"{shard}.jsonl", [{"text": TEXT}] * 40)


def write_text():
    Path("input.txt").write_text(TEXT * 100)


def write_pairs():
    pair = {"prompt": "What does math.floor do?\n", "response": "Return the floor of x as an Integral."}
    write_jsonl("pairs.jsonl", [pair] * 30)


def write_tiny_gpt2():
    """transformers takes a folder of the model's name in place of the Hub."""
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = save_tokenizer("distilbert/distilgpt2")
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, n_embd=16, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained("distilbert/distilgpt2")


def write_labelled_arrays():
    members = {}
    for split in ("train", "val", "test"):
        members[f"{split}_images"] = noise(20, 28, 28, 3, dtype="u1")
        members[f"{split}_labels"] = labels(20)[:, None]
    np.savez_compressed("bloodmnist.npz", **members)

    write_h5("train_x.h5", x=noise(20, 96, 96, 3, dtype="u1"))
    write_h5("train_y.h5", y=labels(20).reshape(20, 1, 1, 1))

    shards = [write_h5(f"{shard}.h5", data=noise(10, 3, 32, 32), label=labels(10).astype("f4")) for shard in range(2)]
    Path("train.txt").write_text("\n".join(shards))

    science_files.write_salt(folder("data"), 0.005)
    write_cells_atlas()


def write_episodes():
    science_files.write_aloha(folder("data"), 0.02)
    science_files.write_pusht(folder("data"), 0.05, side=8)
    with h5py.File("demos.hdf5", "w") as file:
        for number in range(3):
            file[f"data/demo_{number}/obs/object"] = noise(20, 10)
            file[f"data/demo_{number}/actions"] = noise(20, 7)
        file["mask/train"] = ["demo_0", "demo_1"]
        file["mask/valid"] = ["demo_2"]


def write_medical_images():
    science_files.write_unet3d(folder("data"), 0.01)

    for split in ("train", "val"):
        for width in (36, 38):
            with h5py.File(folder(f"data/fastmri/singlecoil_{split}") / f"{width}.h5", "w") as file:
                file["kspace"] = noise(4, 64, width, dtype="c8")
                file["reconstruction_esc"] = noise(4, 32, 32)
                file.attrs.update(max=255.0, acquisition="CORPD_FBK")

    for case in ("0005", "0006", "0031"):
        np.savez(folder("slices") / f"case{case}_slice000.npz", image=noise(512, 512), label=noise(512, 512))


def write_cells_atlas():
    import anndata  # slow to import
    import pandas as pd

    for number, types in enumerate([["T cell", "B cell"], ["monocyte", "T cell"]]):
        columns = {"cell_type": np.resize(types, 50), "donor_id": np.resize(list("abcde"), 50)}
        annotations = pd.DataFrame(columns, np.arange(50).astype(str), dtype="category")
        counts = scipy.sparse.random(50, 30, 0.2, "csr", "f4", random_state=number)
        with anndata.settings.override(allow_write_nullable_strings=True):
            anndata.AnnData(counts, annotations).write_h5ad(folder("atlas") / f"{number}.h5ad")


def write_trials():
    with matlab_file("train.mat") as file:
        write_array(file, "Y", labels(30)[None] + 1.0)
        write_cells(file, "X", [noise(50 + trial, 4, dtype="f8") for trial in range(30)], (30, 1))


def write_ragged_samples():
    science_files.write_ani1x(folder("data"), 0.04)
    science_files.write_clam(folder("data"), 0.01, width=8)
    write_trials()


def write_forecasts():
    science_files.write_era5(folder("data"), 0.03)
    science_files.write_pdebench(folder("data"), 0.05)


WRITERS = {
    "README": write_for_readme,
    "recipes/dali-pipelines": write_pets,
    "recipes/fine-tuning": write_pairs,
    "recipes/holding-out": write_scans,
    "recipes/labelled-arrays": write_labelled_arrays,
    "recipes/many-gpus": write_tables,
    "recipes/medical-images": write_medical_images,
    "recipes/molecules": write_ragged_samples,
    "recipes/own-hydra-app": write_tables,
    "recipes/own-model": write_tables,
    "recipes/pre-training": write_documents,
    "recipes/predictions": write_tables,
    "recipes/recurrent-models": write_text,
    "recipes/remote-data": write_bucket_contents,
    "recipes/robot-episodes": write_episodes,
    "recipes/speech": lambda: speech.write("data/speech"),
    "recipes/sweeps": write_tables,
    "recipes/transforms": write_images,
    "recipes/weather": write_forecasts,
}
