"""Statistics as projects have them: for all stored channels, under other names, and for each pixel."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from support import joined, write_h5

from batchloom import ArrayDataModule, DataError, Loader, NPZDataModule, NPZDataset
from batchloom.transforms import CenterCrop, Normalize, Permute, RandomFlip, Reshape, SubtractMean

RNG = np.random.default_rng(0)
X = RNG.normal(5, 3, (6, 4, 5, 7)).astype("f4")
SHAPES = {"vector": (4,), "batch_of_one": (1, 4, 1, 1), "pixels": (4, 5, 7), "map": (5, 7), "levels": (4, 5)}
SELECTS = {
    "list": np.s_[[3, 1],],
    "all_reordered": np.s_[[2, 0, 3, 1],],
    "one": np.s_[2,],
    "slices": np.s_[1:, ::-1, ::2],
    "later_axis": np.s_[..., [6, 0]],
    "list_and_number": np.s_[[0, 3], 1],
    "new_axis": np.s_[None, 1],
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", x=X, z=X + 1)


def saved(shape):
    """X, standardized by numbers of this shape, which are then in mean.npy and std.npy."""
    mean, std = RNG.uniform(1, 9, (2, *shape))
    np.save("mean.npy", mean)
    np.save("std.npy", std)
    spread = {(4,): (4, 1, 1), (4, 5): (4, 5, 1)}.get(shape, shape)
    return (X - mean.reshape(spread)) / std.reshape(spread)


def loaded(transform, window=None, **field):
    dataset = NPZDataset("d.npz", {"x": {"path": "x", **field}}, window=window)
    return joined(Loader(dataset, transform=transform, shuffle=False), "x")


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("index", SELECTS.values(), ids=SELECTS)
def test_a_file_follows_select(shape, index):
    expected = np.stack([sample[index] for sample in saved(shape)])
    select = ", ".join(
        f"{item.start}:{item.stop}:{item.step}" if isinstance(item, slice) else "..." if item is ... else str(item)
        for item in index
    )
    fits_both = expected.shape == X.shape
    normalize = Normalize("x", "mean.npy", "std.npy", describes="stored" if fits_both else None)
    got = loaded(normalize, select=select)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    stored = np.stack([sample[index] for sample in X])
    np.testing.assert_allclose(pickle.loads(pickle.dumps(normalize)).inverse(torch.from_numpy(got)), stored, atol=1e-4)


@pytest.mark.parametrize("shape", [(4,), (4, 5, 7)])
def test_it_follows_steps_and_permutes_too(shape):
    whole = saved(shape)[:, [3, 0]]
    got = loaded(
        [Permute("x", [2, 0, 3, 1]), Normalize("x", "mean.npy", "std.npy", axis=None if shape[1:] else -1)],
        2,
        select=[3, 0],
    )
    np.testing.assert_allclose(got, np.stack([whole[:-1], whole[1:]], 1).transpose(0, 3, 1, 4, 2), atol=1e-5)


def test_channels_are_picked_after_a_reshape_and_for_subtract_mean():
    expected = saved((4,))[:, [3, 0]]
    got = loaded([Reshape("x", [2, -1]), Normalize("x", "mean.npy", "std.npy")], select=[3, 0])
    np.testing.assert_allclose(got, expected.reshape(6, 2, -1), atol=1e-5)
    centred = X - np.load("mean.npy")[:, None, None]
    np.testing.assert_allclose(loaded(SubtractMean("x", "mean.npy"), select=[3, 0]), centred[:, [3, 0]], atol=1e-5)


def test_numbers_in_the_call_are_for_the_sample_if_they_fit_it():
    mean = np.arange(4.0)
    centred = X - mean[:, None, None]
    np.testing.assert_allclose(loaded(Normalize("x", mean, 1), select="::-1"), X[:, ::-1] - mean[:, None, None], 1e-5)
    np.testing.assert_allclose(loaded(Normalize("x", mean, 1), select=[3, 0]), centred[:, [3, 0]], 1e-5)


@pytest.mark.parametrize("kind", [SubtractMean, partial(Normalize, std=1)])
@pytest.mark.parametrize("shape", [(4,), (1, 4, 1, 1)])
def test_a_file_that_fits_both_orders_must_say_which_it_has(kind, shape):
    mean = np.arange(4.0)[:, None, None]
    np.save("mean.npy", mean.reshape(shape))
    with pytest.raises(ValueError, match=r"describes='stored'.*describes='sample'"):
        loaded(kind("x", "mean.npy"), select="::-1")
    for describes, expected in {"stored": (X - mean)[:, ::-1], "sample": X[:, ::-1] - mean}.items():
        for given in ("mean.npy", mean):
            np.testing.assert_allclose(loaded(kind("x", given, describes=describes), select="::-1"), expected, 1e-5)


def test_a_checkpoint_from_before_files_followed_select_keeps_its_numbers():
    mean = np.arange(4.0)[:, None, None]
    np.save("mean.npy", mean)
    normalize = Normalize("x", "mean.npy", 1)
    data = NPZDataModule("d.npz", fields={"x": {"path": "x", "select": "::-1"}}, shuffle=False, transform=normalize)
    data._old_defaults = True
    [batch] = data.train_dataloader()
    np.testing.assert_allclose(batch["x"], X[:, ::-1] - mean, 1e-5)
    np.testing.assert_allclose(normalize.inverse(batch["x"]), X[:, ::-1], atol=1e-5)


def test_other_names_and_channels_that_are_not_used():
    write_h5("stats.h5", avg=[1, np.nan, 3, 4], stdev=[2.0, 0, 2, 2])
    normalize = Normalize("x", "stats.h5", "stats.h5", mean_name="avg")
    np.testing.assert_allclose(loaded(normalize, select="::2"), (X[:, ::2] - [[[1]], [[3]]]) / 2, atol=1e-6)
    with pytest.raises(DataError, match=r"stats\.h5: its `mean` for 'x' has NaN"):
        loaded(normalize)
    with pytest.raises(DataError, match=r"no array 'mean'\. Set `mean_name` to one of 'avg', 'stdev'"):
        loaded(Normalize("x", "stats.h5", 1))


@pytest.mark.parametrize("std", ["a.zarr", "a.zarr/stdev"])
def test_a_zarr_store_holds_its_own_statistics_behind_a_login(served, server, std):
    group = pytest.importorskip("zarr").open_group(served / "a.zarr", mode="w")
    for name, values in {"data": X, "mean": np.arange(4.0), "stdev": np.arange(4.0) + 1}.items():
        group.create_array(name, data=values)
    server.password = "sesame"
    data = ArrayDataModule(
        f"{server.url}/a.zarr",
        fields={"x": {"path": "data", "select": [3, 0]}},
        shuffle=False,
        storage_options={"headers": {"Authorization": "sesame"}},
        transform=[Permute("x", [1, 2, 0]), Normalize("x", f"{server.url}/a.zarr", f"{server.url}/{std}")],
    )
    expected = (X[:, [3, 0]].transpose(0, 2, 3, 1) - [3, 0]) / [4, 1]
    np.testing.assert_allclose(joined(data.train_dataloader(), "x"), expected, atol=1e-5)


def test_a_stack_takes_an_array_for_each_path():
    write_h5("means.h5", x=np.arange(4.0), z=-np.arange(4.0))
    got = loaded(Normalize("x", "means.h5", 1, mean_name=["x", "z"]), path=["x", "z"], select=[3, 1])
    levels = np.array([3, 1])[:, None, None]
    np.testing.assert_allclose(got, np.stack([X[:, [3, 1]] - levels, X[:, [3, 1]] + 1 + levels], 1), atol=1e-5)


def test_what_could_be_wrong_is_refused():
    saved((4, 5, 7))
    with pytest.raises(ValueError, match="Put it before random crops and flips"):
        loaded([RandomFlip("x"), Normalize("x", "mean.npy", "std.npy")])
    with pytest.raises(ValueError, match=r"`mean` has shape \(4, 5, 7\)"):
        loaded([CenterCrop("x", 3), Normalize("x", "mean.npy", "std.npy")])

    np.savez("d.npz", x=X[:, :, :4])
    saved((4,))
    with pytest.raises(ValueError, match="fits several axes"):
        loaded(Normalize("x", "mean.npy", "std.npy"), select=2)


@pytest.mark.parametrize(("axis", "over"), [([0, 1, 2], 0), ([-1, 1], (0, 1))])
def test_each_pixel_is_measured_and_saved(axis, over):
    expected = (X - X.mean(over)) / X.std(over)
    data = NPZDataModule("d.npz", shuffle=False, transform=Normalize("x", axis=axis))
    np.testing.assert_allclose(joined(data.train_dataloader(), "x"), expected, atol=1e-4)

    np.savez("other.npz", x=X * 2, z=X)
    later = NPZDataModule("other.npz", shuffle=False, transform=Normalize("x", axis=axis))
    later.load_state_dict(data.state_dict())
    later.predict = "d.npz"
    np.testing.assert_allclose(joined(later.predict_dataloader(), "x"), expected, atol=1e-4)
