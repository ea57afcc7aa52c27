"""`PerSample`, and functions of whole batches that draw from the global generators."""

import os
import random

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from support import joined
from support.augmentation import IMAGES, images_h5
from support.cases import slow
from torch.testing import assert_close

from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader, NPZDataset
from batchloom.transforms import CenterCrop, Normalize, PerSample, RandomCrop, RandomFlip, Scale

pytestmark = pytest.mark.usefixtures("start_method")


@pytest.fixture
def path(tmp_path):
    return images_h5(tmp_path / "a.h5")


def noisy(x):
    return x + torch.rand(()) + np.random.rand() + random.random()


def mix(batch):
    return batch | {"x": batch["x"].lerp(batch["x"].roll(1, 0), torch.rand(()))}


def with_pid(sample):
    return sample | {"pid": os.getpid()}


def by_row(batches):
    return joined(batches, "x")[np.argsort(joined(batches, "y"))]


def assert_repeats(path, transform, workers=2, by_sample=True):
    """On any threads, workers and ranks, and after a resume. The next epoch differs, and the model's draws do not."""

    def loader(**options):
        return Loader(HDF5Dataset(path), global_batch_size=8, transform=transform, **options)

    def own_draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def seed():
        return torch.manual_seed(0), np.random.seed(0), random.seed(0)

    seed()
    undisturbed = own_draws()
    seed()
    first = loader(num_threads=0)
    expected = list(first)
    assert own_draws() == undisturbed
    assert not np.array_equal(by_row(list(first)), by_row(expected))

    with loader(num_threads=3, num_workers=workers) as parallel, loader() as resumed:
        batches = iter(parallel)
        begun = [next(batches), next(batches)]
        resumed.load_state_dict(parallel.state_dict())
        assert_close(begun + list(batches), expected, rtol=0, atol=0)
        assert_close(list(resumed), expected[2:], rtol=0, atol=0)
    if by_sample:
        shared = [batch for rank in range(2) for batch in loader(rank=rank, world_size=2, drop_last=True)]
        assert_close(by_row(shared), by_row(expected[:-1]), rtol=0, atol=0)


def test_it_repeats_between_built_in_transforms(path):
    steps = [RandomCrop("x", 8), PerSample(noisy, "x"), RandomFlip("x"), PerSample(noisy, "x"), Normalize("x", 9, 2)]
    assert_repeats(path, steps)


@pytest.mark.parametrize("place", ["alone", "before", "after"])
def test_a_random_batch_function_repeats(path, place):
    steps = {"alone": [mix], "before": [mix, PerSample(noisy, "x")], "after": [PerSample(noisy, "x"), mix]}
    assert_repeats(path, [Scale("x", 1), *steps[place]], workers=1, by_sample=False)


def test_albumentations_repeats_though_it_has_generators_of_its_own(path):
    a = pytest.importorskip("albumentations")
    pipeline = a.Compose([a.ColorJitter(p=1), a.OneOf([a.GaussNoise(), a.CoarseDropout(), a.Affine(rotate=(-9, 9))])])
    assert_repeats(path, [RandomCrop("x", 8), PerSample(pipeline, "x")])

    flipped = Loader(HDF5Dataset(path), transform=PerSample(a.VerticalFlip(p=1), "x"))
    np.testing.assert_array_equal(by_row(list(flipped)), IMAGES[:, :, ::-1])


def test_torchvision_repeats(path):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    steps = [RandomCrop("x", 8), PerSample(v2.Compose([v2.ColorJitter(0.4, 0.4, 0.4), v2.RandAugment()]), "x")]
    assert_repeats(path, steps)

    mixup = v2.MixUp(num_classes=len(IMAGES))

    def mixed(batch):
        images, targets = mixup(batch["x"], batch["y"])
        return batch | {"x": images, "targets": targets}

    assert_repeats(path, [*steps, Scale("x", 1 / 255), mixed], by_sample=False)


def test_each_sample_step_and_generator_has_numbers_of_its_own(path):
    def draw(name):
        return PerSample(lambda sample: sample | {name: np.array([torch.rand(()), np.random.rand(), random.random()])})

    batches = list(Loader(HDF5Dataset(path), transform=[draw("a"), draw("b")]))
    assert len(np.unique([joined(batches, "a"), joined(batches, "b")])) == 2 * 3 * len(IMAGES)


def test_it_runs_at_its_place_and_the_fields_of_a_list_share_draws(path):
    steps = [CenterCrop(["x", "z"], 4), PerSample(lambda x: x.roll(random.randrange(4), -1), ["x", "z"]), Scale("x", 2)]
    batches = list(Loader(HDF5Dataset(path, {"x": "x", "z": "x", "y": "y"}), transform=steps))
    np.testing.assert_array_equal(joined(batches, "x"), 2.0 * joined(batches, "z"))
    np.testing.assert_array_equal(np.sort(by_row(batches)), 2.0 * np.sort(IMAGES[..., 3:7, 3:7]))


def test_evaluation_passes_it_over_unless_asked(path):
    def validated(**options):
        steps = [PerSample(lambda x: x + 1.0, "x", evaluate=True), PerSample(noisy, "x", **options), Normalize("x")]
        data = HDF5DataModule(path, test=path, transform=steps)
        first, again = (by_row(list(data.test_dataloader())) for _ in range(2))
        np.testing.assert_array_equal(first, again)
        return first

    axes = (0, 2, 3)
    expected = (IMAGES - IMAGES.mean(axes, keepdims=True)) / IMAGES.std(axes, keepdims=True)
    np.testing.assert_allclose(validated(), expected, atol=1e-5)
    assert not np.allclose(validated(evaluate=True), expected, atol=1e-3)

    steps = [Scale("x", 1), mix, PerSample(abs, "x", evaluate=True)]
    with pytest.raises(ValueError, match="draws random numbers in 'mix'"):
        list(HDF5DataModule(test=path, transform=steps).test_dataloader())


@pytest.mark.parametrize(("start_method", "workers"), [("fork", 2), slow("spawn", 1)], indirect=["start_method"])
def test_workers_run_it_and_stay_between_epochs(path, start_method, workers):
    with Loader(HDF5Dataset(path), batch_size=8, num_workers=workers, transform=PerSample(with_pid)) as loader:
        first, second = (set(joined(loader, "pid")) for _ in range(2))
    assert first == second
    assert len(first - {os.getpid()}) == workers


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_comes_at_its_batch(path, workers):
    def fail(sample):
        return sample if sample["y"] != 17 else None

    loader = Loader(HDF5Dataset(path), batch_size=8, shuffle=False, num_workers=workers, transform=PerSample(fail))
    batches = iter(loader)
    assert joined([next(batches), next(batches)], "y").tolist() == list(range(16))
    with pytest.raises(ValueError, match=r"PerSample\(fail\) returned None"):
        next(batches)


def test_samples_come_without_padding_and_with_all_their_fields(tmp_path):
    for number in range(3):
        np.savez(tmp_path / f"{number}.npz", x=np.ones((number + 1, 2)), name=f"n{number}")
    dataset = NPZDataset(tmp_path, row_axis=None, ragged="pad")
    step = PerSample(lambda sample: {"x": sample["x"].repeat(2, 1), "text": f"{sample['name']}: {sorted(sample)}"})
    [batch] = Loader(dataset, shuffle=False, return_index=True, transform=step)
    assert batch["x"].sum((1, 2)).tolist() == [4, 8, 12]
    assert batch["x_lengths"].tolist() == [2, 4, 6]
    assert batch["text"][2] == "n2: ['index', 'name', 'x']"
    assert batch["index"].tolist() == [0, 1, 2]


def test_tuples_and_bare_tensors():
    rows = torch.arange(6.0).view(3, 2)
    pairs = [(row, [1, 2, 3]) for row in rows]
    [(x, y)] = Loader(pairs, shuffle=False, transform=[PerSample(torch.neg, 0), PerSample(lambda s: (s[0], sum(s[1])))])
    assert_close([x, y], [-rows, torch.tensor([6, 6, 6])])
    assert_close(list(Loader(list(rows), shuffle=False, transform=PerSample(torch.neg))), [-rows])


@pytest.mark.parametrize("dims", [(0, 1, 2), (1, 2, 0)], ids=["CHW", "HWC"])
def test_albumentations_gets_images_the_right_way_round_and_masks_as_masks(dims):
    albumentations = pytest.importorskip("albumentations")
    samples = [{"x": image.transpose(dims), "mask": image[0] % 5} for image in IMAGES]
    pipeline = albumentations.Compose([albumentations.HorizontalFlip(p=1), albumentations.InvertImg(p=1)])
    batches = list(Loader(samples, shuffle=False, transform=PerSample(pipeline, ["mask", "x"])))
    np.testing.assert_array_equal(joined(batches, "x"), [255 - image[..., ::-1].transpose(dims) for image in IMAGES])
    np.testing.assert_array_equal(joined(batches, "mask"), IMAGES[:, 0, :, ::-1] % 5)
    with pytest.raises(ValueError, match="takes one image of two or three axes"):
        list(Loader([{"x": IMAGES}], transform=PerSample(pipeline, "x")))


def test_work_in_place_does_not_reach_the_dataset():
    samples = [{"x": torch.zeros(length)} for length in (2, 3)]
    [batch] = Loader(samples, transform=PerSample(lambda x: x.add_(1).numpy()[::-1], "x"), ragged="pad")
    assert batch["x"].sum() == 5
    assert not any(sample["x"].any() for sample in samples)


def test_scaling_that_normalize_would_not_measure_is_refused(path):
    def loader(function, **options):
        return Loader(HDF5Dataset(path), transform=[PerSample(function, "x", **options), Normalize("x")])

    with pytest.raises(ValueError, match="scales 'x' to fractions"):
        list(loader(lambda x: x / 255))
    for fine in (loader(lambda x: x / 255, evaluate=True), loader(noisy)):
        assert abs(joined(fine, "x").mean()) < 0.1


def test_from_a_config(path):
    step = {"_target_": "batchloom.transforms.PerSample", "function": {"_target_": "torch.nn.Flatten"}, "field": "x"}
    data = instantiate({"_target_": "batchloom.HDF5DataModule", "train": str(path), "transform": [step]})
    np.testing.assert_array_equal(by_row(list(data.train_dataloader())), IMAGES.reshape(-1, 3, 100))


def test_refusals(path):
    with pytest.raises(ValueError, match="Give a function or a callable object first"):
        PerSample("x", abs)
    with pytest.raises(ValueError, match=r"PerSample\(abs, 'z'\) needs 'z', but batches have 'x', 'y'"):
        list(Loader(HDF5Dataset(path), transform=PerSample(abs, "z")))
    with pytest.raises(DataError, match=r"a\.h5, row 1: 'x' has shape \(1, 10, 10\)"):
        list(Loader(HDF5Dataset(path), shuffle=False, transform=PerSample(lambda s: {"x": s["x"][: s["y"]]})))
