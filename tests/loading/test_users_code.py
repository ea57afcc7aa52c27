"""Users' datasets and transforms run as under torch's DataLoader."""

import random
import threading

import numpy as np
import pytest
import torch
from lightning import Fabric
from lightning.pytorch import LightningModule
from support import joined, numbered_h5, values_of, write_h5
from support.trainers import quiet_trainer
from torch.utils.data import DataLoader, Subset

from batchloom import DataModule, HDF5DataModule, HDF5Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:.*dataloader_iter", "ignore:.*returned `None`")


class Scaled(HDF5Dataset):
    def __getitem__(self, index):
        return {"y": super().__getitem__(index)["y"] * 100}


class ScaledTogether(HDF5Dataset):
    def __getitems__(self, indices):
        return [{"y": sample["y"] * 100} for sample in super().__getitems__(indices)]


@pytest.mark.parametrize("kind", [Scaled, ScaledTogether])
def test_a_subclass_makes_its_own_samples_in_the_usual_order(tmp_path, kind):
    path = numbered_h5(tmp_path / "a.h5", 40, chunk=4)
    source = {"path": path, "weight": 2}
    expected = joined(Loader(HDF5Dataset(source), shuffle="blocks"), "y") * 100
    np.testing.assert_array_equal(joined(Loader(kind(source), shuffle="blocks"), "y"), expected)
    np.testing.assert_array_equal(joined(DataLoader(kind(path), 8), "y"), np.arange(40) * 100)
    held_out = joined(HDF5DataModule(path, val=0.2).val_dataloader(), "y") * 100
    np.testing.assert_array_equal(joined(DataModule(kind(path), val=0.2).val_dataloader(), "y"), held_out)


class Singly:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"together": 1, "draw": random.random()}


class Together(Singly):
    def __getitems__(self, indices):
        return [{"together": len(indices), "draw": random.random()} for _ in indices]


@pytest.mark.parametrize("options", [{}, {"sample_transform": dict}, {"num_threads": 2}])
def test_getitems_fetches_whole_batches_with_seeded_draws(options):
    for dataset in (Together(), Subset(Together(), range(6))):
        batches = list(Loader(dataset, batch_size=4, **options))
        assert values_of(batches, "together") == values_of(DataLoader(dataset, 4), "together")
        assert values_of(batches, "draw") == values_of(Loader(Together(), batch_size=4), "draw")


def test_torchs_subset_keeps_a_seed_for_each_sample():
    assert values_of(Loader(Subset(Singly(), range(6))), "draw") == values_of(Loader(Singly()), "draw")


def test_a_list_of_samples_keeps_its_types_and_stays_out_of_checkpoints():
    samples = [(np.zeros(2, "f2"), np.float32(number)) for number in range(4)]
    data = DataModule(samples, val={"first": samples}, shuffle=False)
    [expected] = DataLoader(samples, 32)
    for [batch] in (data.train_dataloader(), data.val_dataloader()["first"]):
        torch.testing.assert_close(batch, expected)
    with pytest.raises(ValueError, match="`train` held a list of samples"):
        DataModule(**data.hparams)
    assert DataModule([[1, 2.0]]).hparams["train"] == [[1, 2.0]]


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_every_integer_type_passes_a_sample_transform(tmp_path, dtype):
    values = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", one=values, row=values[:, None]))
    [batch] = Loader(dataset, shuffle=False, sample_transform=dict)
    np.testing.assert_array_equal(batch["one"].numpy(), values, strict=True)
    np.testing.assert_array_equal(batch["row"].numpy(), values[:, None], strict=True)


class Idle(LightningModule):
    def training_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)


class Fetching(Idle):
    def training_step(self, dataloader_iter):
        next(dataloader_iter)


@pytest.mark.parametrize(
    ("model", "precision", "threads"),
    [(Idle, "bf16-true", 2), (Fetching, "64-true", 2), (Fetching, "bf16-mixed", 0), (None, "bf16-true", 2)],
    ids=["beside_steps", "inside_steps", "inside_autocast", "fabric"],
)
@pytest.mark.parametrize("bare", [False, True])
def test_a_transform_does_not_see_the_precision(tmp_path, model, precision, threads, bare):
    seen = set()

    def transform(batch):
        seen.add(((batch["y"] / 3).dtype, (batch["x"] @ batch["x"].T).dtype, threading.current_thread()))
        return batch

    path = numbered_h5(tmp_path / "a.h5", 12)
    options = {"batch_size": 4, "transform": transform, "num_threads": threads}
    data = Loader(HDF5Dataset(path), **options) if bare else HDF5DataModule(path, **options)
    if model is None:
        list(
            Fabric(accelerator="cpu", precision=precision).setup_dataloaders(data if bare else data.train_dataloader())
        )
    else:
        quiet_trainer(max_epochs=1, precision=precision).fit(model(), data)
    assert seen == {(torch.float32, torch.float32, threading.current_thread())}
    assert torch.get_default_dtype() == torch.float32


def test_a_loop_that_changes_the_default_dtype_by_itself_is_warned(tmp_path):
    def transform(batch):
        torch.set_default_dtype(torch.float64)  # as a step on another thread would
        return batch

    try:
        with pytest.warns(UserWarning, match="default dtype changed.*num_threads=0"):
            list(Loader(HDF5Dataset(numbered_h5(tmp_path / "a.h5", 4)), transform=transform, num_threads=1))
    finally:
        torch.set_default_dtype(torch.float32)
