"""Patches of volumes: the grid, the splits, what is read, and resuming."""

import itertools

import h5py
import numpy as np
import pytest
from support import joined, values_of, write_h5
from support.transforms import noise

from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader
from batchloom.transforms import RandomFlip


def numbered_volume(path, shape, first=0):
    values = first + np.arange(np.prod(shape), dtype="i4").reshape(shape)
    with h5py.File(path, "w") as file:
        file.create_dataset("raw", data=values, chunks=(4, 5), compression="gzip")
        file["label"] = first
    return values


def test_patches_are_numbered_by_volume_and_cover_each(tmp_path):
    volumes = [numbered_volume(tmp_path / f"{n}.h5", shape, 1000 * n) for n, shape in enumerate([(9, 10), (4, 13)])]
    dataset = HDF5Dataset(tmp_path, ["raw", "label"], row_axis=None, patch=[4, 6])
    grids = [itertools.product([0, 4, 5], [0, 4]), itertools.product([0], [0, 6, 7])]
    expected = [
        {"raw": volume[y : y + 4, x : x + 6], "label": volume[0, 0], "patch_origin": [y, x]}
        for volume, grid in zip(volumes, grids, strict=True)
        for y, x in grid
    ]
    np.testing.assert_equal(list(dataset), expected)


def test_volumes_stay_in_one_split_and_evaluation_has_its_own_grid(tmp_path):
    for number in range(4):
        numbered_volume(tmp_path / f"{number}.h5", (8, 12), 1000 * number)
    options = {"patch": [4, 6], "patch_stride": 2, "eval_patch_stride": [4, 6], "patch_jitter": True}
    data = HDF5DataModule(train=tmp_path, val=0.25, row_axis=None, **options)
    (held_out,) = set(joined(data.val_dataloader(), "label"))
    assert joined(data.val_dataloader(), "patch_origin").tolist() == [[0, 0], [0, 6], [4, 0], [4, 6]]
    labels = joined(data.train_dataloader(), "label")
    assert len(labels) == 3 * 3 * 4
    assert held_out not in labels


def test_the_sections_of_a_single_volume_share_no_element(tmp_path):
    numbered_volume(tmp_path / "a.h5", (100, 12))
    options = {"patch": [6, 6], "patch_stride": 4, "patch_jitter": True}
    data = HDF5DataModule(train=tmp_path, val=0.2, test=0.2, row_axis=None, **options)
    train = data.train_dataloader()
    epochs = np.concatenate([joined(train, "raw") for _ in range(20)])
    splits = [epochs, joined(data.val_dataloader(), "raw"), joined(data.test_dataloader(), "raw")]
    for one, other in itertools.combinations(splits, 2):
        assert not np.intersect1d(one, other).size


@pytest.mark.usefixtures("engine")
def test_a_volume_far_above_the_memory_limit_reads_only_what_its_patches_touch(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        volume = file.create_dataset("raw", (512, 1024, 1024), "u2", chunks=(32, 32, 32), compression="gzip")
        volume[:32, :32, :32] = 7
    dataset = HDF5Dataset(tmp_path / "a.h5", row_axis=None, patch=[32, 32, 32])
    with Loader(dataset, shuffle=False, batch_size=2, max_batches=1, memory_limit="16MiB") as loader:
        assert joined(loader, "raw").mean((1, 2, 3)).tolist() == [7, 0]
        assert loader.stats()["bytes_decoded"] <= 2 * 32**3 * 2


def test_jittered_patches_resume_on_other_threads(tmp_path):
    numbered_volume(tmp_path / "a.h5", (40, 50))
    dataset = HDF5Dataset(tmp_path, ["raw"], row_axis=None, patch=[6, 7], patch_jitter=True)
    expected = values_of(Loader(dataset, batch_size=4, seed=1, num_threads=0), "raw")
    interrupted = Loader(dataset, batch_size=4, seed=1, num_threads=1)
    before = values_of(itertools.islice(interrupted, 5), "raw")
    resumed = Loader(dataset, batch_size=4, seed=1, num_threads=3)
    resumed.load_state_dict(interrupted.state_dict())
    assert before + values_of(resumed, "raw") == expected


def test_flips_along_several_axes_keep_fields_aligned(load):
    raw = noise(64, 2, 3, 4, 5)
    batches = load({"raw": raw, "label": raw[:, 0]}, RandomFlip(["raw", "label"], axis=[-3, -1]))
    choices = [(), (-3,), (-1,), (-3, -1)]
    found = set()
    for stored, flipped, label in zip(raw, joined(batches, "raw"), joined(batches, "label"), strict=True):
        (axes,) = (axes for axes in choices if np.array_equal(flipped, np.flip(stored, axes)))
        np.testing.assert_array_equal(label, flipped[0])
        found.add(axes)
    assert found == set(choices)


@pytest.mark.parametrize(
    ("patch", "row_axis", "remedy"), [([4, 11], None, "Make `patch` smaller"), ([4, 4], 0, "set row_axis=None")]
)
def test_a_patch_that_does_not_fit(tmp_path, patch, row_axis, remedy):
    path = write_h5(tmp_path / "a.h5", raw=np.zeros((9, 10)))
    with pytest.raises(DataError, match=f"a.h5: field 'raw'.*{remedy}"):
        HDF5DataModule(path, patch=patch, row_axis=row_axis).setup("fit")
    with pytest.raises(DataError, match=remedy):
        next(iter(Loader(HDF5Dataset(path, patch=patch, row_axis=row_axis))))
