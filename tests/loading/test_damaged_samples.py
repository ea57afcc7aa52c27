"""`max_damaged`: samples that cannot be read are replaced, reproducibly and within a limit."""

import io

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from support import joined
from support.cases import slow
from support.storage import assert_same_batches, noisy_h5

from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader
from batchloom.transforms import DecodeImage, Normalize

pytestmark = [pytest.mark.usefixtures("short_pauses"), pytest.mark.filterwarnings("ignore:The shuffle is poor")]
DAMAGED = [40, 41, 42, 43, 1200, 1201, 1202, 1203]


@pytest.fixture
def damaged(served):
    x = noisy_h5(served / "a.h5", chunk=4)
    with h5py.File(served / "a.h5", "r+") as file:
        for row in DAMAGED[::4]:
            file["x"].id.write_direct_chunk((row, 0), b"garbage")
    return served / "a.h5", x


@pytest.mark.parametrize(
    "options",
    [
        slow({}, id="all_fits"),
        slow({"memory_limit": "256KiB"}, id="blocks"),
        pytest.param({"memory_limit": "256KiB", "shuffle": False}, id="unshuffled"),
    ],
)
def test_exactly_the_damaged_samples_are_replaced(damaged, served, server, caplog, options):
    path, x = damaged
    noisy_h5(served / "sound.h5", chunk=4)
    sound = joined(list(Loader(HDF5Dataset(served / "sound.h5"), **options)), "y")
    options = options | {"max_damaged": 8, "return_index": True}
    loader = Loader(HDF5Dataset(path), **options)
    batches = list(loader)
    y = joined(batches, "y")
    replaced = joined(batches, "replaced")
    assert replaced.dtype == bool
    assert replaced.tolist() == np.isin(sound, DAMAGED).tolist()
    assert (y[~replaced] == sound[~replaced]).all()
    assert not np.isin(y, DAMAGED).any()
    assert (joined(batches, "x") == x[y]).all()
    assert (joined(batches, "index") == y).all()
    assert loader.stats()["replaced"] == len(caplog.messages) == 8
    assert f"Sample 41 is replaced by sample {y[sound == 41][0]}. {path}: field 'x'" in caplog.text
    assert_same_batches(Loader(HDF5Dataset(f"{server.url}/a.h5"), num_threads=0, **options), batches)
    assert sum(batch["replaced"].sum() for batch in loader) == 8  # each epoch has its own allowance


def test_replacements_are_the_same_on_any_ranks_and_after_a_resume(damaged):
    dataset = HDF5Dataset(damaged[0])
    options = {"global_batch_size": 40, "max_damaged": 8}
    whole = list(Loader(dataset, **options))
    ranks = [list(Loader(dataset, rank=rank, world_size=2, **options)) for rank in range(2)]
    for batch, *parts in zip(whole, *ranks, strict=True):
        assert sorted(batch["y"].tolist()) == sorted(joined(parts, "y"))
    strict = Loader(dataset, global_batch_size=40)
    taken = []
    with pytest.raises(DataError, match="is damaged"):
        taken.extend(strict)
    resumed = Loader(dataset, **options)
    resumed.load_state_dict(strict.state_dict())
    assert_same_batches(resumed, whole[len(taken) :])


def test_one_too_many_raises_and_so_does_evaluation(damaged):
    module = HDF5DataModule(damaged[0], val=damaged[0], max_damaged=7, shuffle=False)
    with pytest.raises(DataError, match="more than max_damaged=7") as caught:
        list(module.train_dataloader())
    assert (caught.value.file, caught.value.field, caught.value.rows) == (str(damaged[0]), "x", range(1200, 1204))
    assert "replaced" not in next(iter(module.val_dataloader()))
    with pytest.raises(DataError, match="row 40 to row 43 is damaged"):
        list(module.val_dataloader())


@pytest.mark.parametrize(
    "stage",
    [
        pytest.param({"sample_transform": dict}, id="sample_transform"),
        pytest.param({"transform": Normalize(field="x")}, id="transform"),
    ],
)
def test_the_mark_comes_through_transforms(damaged, stage):
    loader = Loader(HDF5Dataset(damaged[0]), max_damaged=8, batch_size=250, as_tuple=["y", "replaced"], **stage)
    assert sum(int(replaced.sum()) for _, replaced in loader) == 8


def test_an_image_that_does_not_decode_is_a_damaged_sample(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        images = file.create_dataset("x", (20,), h5py.vlen_dtype("u1"))
        for row in range(20):
            stream = io.BytesIO()
            Image.new("L", (4, 4), row).save(stream, "PNG")
            images[row] = np.frombuffer(stream.getvalue()[: 20 if row == 7 else None], "u1")
    (batch,) = Loader(HDF5Dataset(tmp_path / "a.h5"), transform=DecodeImage("x", "L"), max_damaged=1, shuffle=False)
    assert batch["replaced"].tolist() == [row == 7 for row in range(20)]
    assert torch.equal(batch["x"][:7, 0, 0, 0], torch.arange(7, dtype=torch.uint8))
