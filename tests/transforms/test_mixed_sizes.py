"""Samples that users' code gives in mixed sizes are cropped, padded, listed or refused."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from batchloom import DataError, DataModule, Loader, NPZDataModule
from batchloom.transforms import CenterCrop, Normalize, PerSample, RandomFlip

IMAGES = [torch.rand(3, 4 + 2 * row, 6, generator=torch.Generator().manual_seed(row)) for row in range(4)]
SAMPLES = [{"x": image, "y": row} for row, image in enumerate(IMAGES)]
CENTRES = torch.stack([image[:, row : row + 4, 1:5] for row, image in enumerate(IMAGES)])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def only_batch(dataset, **options):
    [batch] = Loader(dataset, shuffle=False, **options)
    return batch


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("ragged", [None, "pad"])
@pytest.mark.parametrize(
    ("dataset", "key", "workers"),
    [(SAMPLES, "x", 0), (SAMPLES, "x", 1), (Stream(), "x", 0), ([(image.numpy(), 1) for image in IMAGES], 0, 0)],
    ids=["dicts", "workers", "stream", "tuples"],
)
def test_a_crop_gives_them_one_size(dataset, key, workers, ragged):
    steps = [RandomFlip(key, 0), PerSample(torch.neg, key), CenterCrop(key, 4)]
    batch = only_batch(dataset, transform=steps, num_workers=workers, ragged=ragged)
    assert_close(batch[key], -CENTRES)
    assert len(batch) == 2


def test_they_are_measured_before_the_crop():
    values = torch.cat([image.flatten(1) for image in IMAGES], 1)[..., None]
    mean, std = values.mean(1, keepdim=True), values.std(1, keepdim=True, correction=0)
    assert_close(only_batch(SAMPLES, transform=[Normalize("x"), CenterCrop("x", 4)])["x"], (CENTRES - mean) / std)


@pytest.mark.parametrize("transform", [None, lambda batch: batch, RandomFlip("x", 0)])
def test_they_are_padded_or_listed(transform):
    [batch] = DataModule(SAMPLES, shuffle=False, ragged="pad", transform=transform).train_dataloader()
    assert_close(batch["x"], torch.stack([torch.nn.functional.pad(x, (0, 0, 0, 10 - x.shape[1])) for x in IMAGES]))
    assert batch["x_shapes"].tolist() == [list(image.shape) for image in IMAGES]
    listed = only_batch(SAMPLES, ragged="list", transform=transform)["x"]
    assert type(listed) is list
    assert_close(listed, IMAGES)

    with pytest.raises(DataError, match=r"'x' has shape \(3, 6, 6\).*set `ragged`.*`collate_fn`"):
        only_batch(SAMPLES, transform=transform)


def test_lists_of_numbers_and_tuples_are_padded_too():
    batch = only_batch([{"ids": []}, {"ids": [5, 6]}], ragged="pad")
    assert_close(batch, {"ids": torch.tensor([[0, 0], [5, 6]]), "ids_lengths": torch.tensor([0, 2])})
    assert "ids_lengths" in only_batch([{"ids": [5]}], ragged="pad")
    assert only_batch([(np.ones(1), 7), (np.ones(2), 8)], ragged="pad")[0].tolist() == [[1, 0], [1, 1]]
    with pytest.raises(ValueError, match=r"'target' differ in length.*`collate_fn`"):
        only_batch([{"target": {"boxes": np.ones(count)}} for count in (1, 2)], ragged="pad")


def test_rows_that_a_sample_transform_filters_are_padded(tmp_path):
    def keep_visible(sample):
        sample["boxes"] = sample["boxes"][: sample["count"]]
        return sample

    np.savez(tmp_path / "a.npz", boxes=np.ones((4, 5, 4), "f4"), count=[1, 3, 2, 2])
    data = NPZDataModule(tmp_path / "a.npz", batch_size=2, shuffle=False, ragged="pad", sample_transform=keep_visible)
    batches = list(data.train_dataloader())
    assert [batch["boxes_lengths"].tolist() for batch in batches] == [[1, 3], [2, 2]]
    assert batches[0]["boxes"].sum((1, 2)).tolist() == [4, 12]
