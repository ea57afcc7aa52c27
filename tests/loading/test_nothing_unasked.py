"""Nothing is augmented, blended or ignored unasked."""

import io
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from PIL import Image
from support import joined, numbered_h5, write_h5
from support.trainers import quiet_trainer
from torch.utils.data import DataLoader, Subset

from batchloom import DataError, DataModule, HDF5DataModule, HDF5Dataset, Loader, StreamingDataset
from batchloom import transforms as t

pytestmark = pytest.mark.usefixtures("in_tmp_path")
OWN_RNG = np.random.default_rng(0)
DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "numpy": lambda: np.random.rand(),
    "python": lambda: random.random(),
    "own": lambda: OWN_RNG.uniform(),
}


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("option", ["transform", "sample_transform"])
def test_evaluation_is_augmented_only_if_asked(option, draw):
    def jitter(values, draw=DRAWS[draw]):
        return values | {"x": values["x"] + draw()}

    data = HDF5DataModule(numbered_h5("a.h5", 40), 0.2, **{option: jitter})
    with pytest.raises(ValueError, match=f"`eval_{option}`"):
        list(data.val_dataloader())
    setattr(data, f"eval_{option}", jitter)
    assert len(list(data.val_dataloader())) == 1


@pytest.mark.parametrize("always", [True, False])
@pytest.mark.parametrize("draw", ["torch", "numpy", "python"])
def test_a_batch_function_repeats_with_the_seed_and_leaves_the_models_draws_alone(draw, always):
    function = DRAWS[draw]

    def noise(batch):
        return {"x": torch.tensor([function() if always or batch["y"][0] > 20 else -batch["y"][0]])}

    def epoch(threads, skipped=0):
        torch.manual_seed(threads)
        loader = Loader(HDF5Dataset("a.h5"), batch_size=2, shuffle=False, transform=noise, num_threads=threads)
        loader.load_state_dict(loader.state_dict() | {"position": 2 * skipped})
        pairs = [(float(batch["x"]), float(torch.rand(()))) for batch in loader]
        generator = torch.Generator().manual_seed(threads)
        assert [own for _, own in pairs] == [float(torch.rand((), generator=generator)) for _ in pairs]
        return [drawn for drawn, _ in pairs]

    numbered_h5("a.h5", 200)
    first = epoch(0)
    assert len(set(first)) == 100
    assert epoch(3) == first
    assert epoch(2, skipped=30) == first[30:]


@pytest.mark.parametrize(
    "step", [t.Resize("x", 8), t.RandomResizedCrop("x", 8), t.RandomFlip("x"), t.RandomCrop("x", 8, padding=4)], ids=str
)
def test_channels_last_images_are_refused(step):
    dataset = HDF5Dataset(write_h5("a.h5", x=np.zeros((4, 9, 9, 3), "u1")), window=2)
    with pytest.raises(ValueError, match=r"Permute\('x', \[0, 3, 1, 2\]\)"):
        list(Loader(dataset, transform=step))


def test_class_numbers_are_not_blended():
    classes = np.random.default_rng(0).choice(np.uint8([0, 7]), (16, 16))
    file = io.BytesIO()
    Image.fromarray(classes).save(file, "PNG")
    dataset = HDF5Dataset(write_h5("a.h5", y=np.array([file.getvalue()]), seg_mask=[classes], image=[classes]))
    [batch] = Loader(dataset, transform=[t.DecodeImage("y", "P"), t.Resize(["y", "seg_mask", "image"], 11)])
    assert batch["y"].unique().tolist() == batch["seg_mask"].unique().tolist() == [0, 7]
    assert len(batch["image"].unique()) > 2


def test_numbers_for_other_units_are_refused():
    dataset = HDF5Dataset(write_h5("a.h5", x=np.full((2, 3), 255, "u1")))
    with pytest.raises(ValueError, match=r"Scale\('x', 1 / 255\)"):
        list(Loader(dataset, transform=t.Normalize("x", 0.5, 0.25)))
    scaled = Loader(dataset, transform=[t.Scale("x", 1 / 255), t.Normalize("x", 0.5, 0.25)])
    np.testing.assert_allclose(joined(scaled, "x"), 2, rtol=1e-6)


def test_inverse_keeps_float64():
    energy = -2e5 + np.random.default_rng(0).normal(size=64)
    step = t.Normalize("e")
    [batch] = Loader(HDF5Dataset(write_h5("a.h5", e=energy)), transform=step, shuffle=False, batch_size=64)
    np.testing.assert_allclose(step.inverse(batch["e"]), energy, rtol=0, atol=1e-5)


def test_a_second_view_of_a_padded_field():
    files = [write_h5(f"{side}.h5", x=np.ones((side, 20 - side), "f4")) for side in (6, 9)]
    dataset = HDF5Dataset(files, row_axis=None, ragged="pad")

    def view(make):
        return joined(Loader(dataset, transform=[lambda batch: batch | make(batch), t.Resize("v", [4, 4])]), "v")

    np.testing.assert_allclose(view(lambda batch: {"v": batch["x"]}), 1, rtol=1e-6)
    np.testing.assert_allclose(view(lambda batch: {"v": 2 * batch["x"], "v_shapes": batch["x_shapes"]}), 2, rtol=1e-6)
    with pytest.raises(ValueError, match="`v_shapes`"):
        view(lambda batch: {"v": 2 * batch["x"]})


def test_patches_cut_channels_last_images_with_their_masks():
    image = np.arange(2 * 12 * 12 * 3).reshape(2, 12, 12, 3)
    path = write_h5("a.h5", image=image, mask=image[..., 0], small=image[:, ::2, ::2, 0])
    for fields in (["image"], ["image", "mask"]):
        sample = HDF5Dataset(path, fields, patch=[6, 4])[4]
        np.testing.assert_array_equal(sample["image"], image[0, 6:, 4:8])
    np.testing.assert_array_equal(sample["mask"], sample["image"][..., 0])
    with pytest.raises(DataError, match=r"'small'.*no patch fits both"):
        HDF5Dataset(path, patch=[6, 4])


def test_a_misspelt_option_is_refused():
    class Own(HDF5DataModule):
        def choose(self):
            self.transforms = []

    data = Own(numbered_h5("a.h5", 8))
    for owner, name in ((data, "batchSize"), (data.train_dataloader(), "shufle"), (t.Scale("x", 2), "factr")):
        with pytest.raises(AttributeError, match=r"Did you mean `(batch_size|shuffle|factor)`"):
            setattr(owner, name, 4)
    data.choose()
    data.train_set = data.num_classes = 3
    assert data.transforms == []


def test_hparams_take_effect():
    class Doubling(HDF5DataModule):
        def __init__(self, batch_size=4):
            super().__init__("a.h5", batch_size=2 * batch_size)
            self.save_hyperparameters()

    numbered_h5("a.h5", 40)
    data = Doubling()
    loader = data.train_dataloader()
    assert len(loader) == 5
    data.hparams.batch_size = 10
    assert len(loader) == 4
    data.hparams.update(batch_size=5)
    data.batch_size = 20
    assert len(data.train_dataloader()) == 2
    data.hparams.batchsize = 1
    with pytest.raises(AttributeError, match="batch_size"):
        data.train_dataloader()


def test_a_list_of_datasets_is_refused():
    dataset = HDF5Dataset(numbered_h5("a.h5", 8))
    for train in ([dataset, dataset], [{"path": dataset, "share": 1}]):
        with pytest.raises(ValueError, match="list of datasets"):
            DataModule(train).train_dataloader()


def test_torchs_loader_would_ignore_shares():
    sources = [{"path": numbered_h5("a.h5", 90), "share": 1}, {"path": numbered_h5("b.h5", 10, 90), "share": 1}]
    dataset = HDF5Dataset(sources)
    assert dataset[95]["y"] == 95
    for wrapped in (dataset, Subset(dataset, range(50))):
        with pytest.raises(ValueError, match=r"'share'.*StreamingDataset"):
            list(DataLoader(wrapped, 10))
    assert (joined(DataLoader(StreamingDataset(dataset), 10), "y") >= 90).sum() == 50


class Noting(LightningModule):
    def __init__(self):
        super().__init__()
        self.orders = {}

    def training_step(self, batch):
        self.orders.setdefault(self.current_epoch, []).extend(batch["y"].tolist())

    def configure_optimizers(self):
        return None


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_stream_has_each_epochs_order(options):
    def loader(epoch=None):
        stream = StreamingDataset(HDF5Dataset("a.h5"), seed=0)
        if epoch is not None:
            stream.set_epoch(epoch)
        return DataLoader(stream, 7, drop_last=True, **options)

    numbered_h5("a.h5", 30)
    expected = [joined(loader(epoch), "y").tolist() for epoch in range(3)]
    assert expected[0] != expected[1]
    plain = loader()
    assert [joined(plain, "y").tolist() for _ in range(3)] == expected
    model = Noting()
    quiet_trainer(max_epochs=3).fit(model, loader())
    assert list(model.orders.values()) == expected
