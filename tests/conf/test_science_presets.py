"""The presets whose samples are steps, patches or chosen rows, against plain per-sample readers."""

import itertools

import netCDF4
import numpy as np
import pytest
from support import science_files as files
from support.presets import datamodule, samples_of


def assert_same(sample, expected):
    assert sample.keys() - {"index"} == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(sample[key], values, strict=True, err_msg=key)


def indices_compared(loader, by_hand, compare=assert_same):
    indices = []
    for index, sample in samples_of(loader):
        compare(sample, by_hand[index])
        indices.append(index)
    assert len(set(indices)) == len(indices) > 0
    return indices


@pytest.mark.parametrize("preset", ["aloha", "aloha_jpeg"])
def test_aloha(tmp_path, preset):
    files.write_aloha(tmp_path, 0.04, jpeg=preset == "aloha_jpeg")
    by_hand = files.Aloha(tmp_path)

    def compare(sample, expected):
        assert_same({key: sample[key] for key in expected}, expected)

    data = datamodule(preset, tmp_path, "datamodule.backend=torch")
    train = indices_compared(data.train_dataloader(), by_hand, compare)
    val = indices_compared(data.val_dataloader(), by_hand, compare)
    assert sorted(train + val) == list(range(len(by_hand)))
    held_out = {by_hand.samples[index][0] for index in val}
    assert len(held_out) == 1
    assert held_out.isdisjoint(by_hand.samples[index][0] for index in train)


def test_era5(tmp_path):
    files.write_era5(tmp_path, 0.03)
    years = [netCDF4.Dataset(path) for path in sorted((tmp_path / "era5").iterdir())]
    states = np.concatenate([np.stack([year[name][:, [7, 10]] for name in "zt"], 1) for year in years])
    land = years[0]["lsm"][:]
    for year in years:
        year.close()

    def compare(sample, now):
        np.testing.assert_allclose(sample["x"], states[now - 1 : now + 1], rtol=1e-6)
        np.testing.assert_allclose(sample["y"], states[now + 12], rtol=1e-6)
        np.testing.assert_array_equal(sample["land"], land)

    times = range(1, len(states) - 12)
    whole = datamodule("era5", tmp_path, "datamodule.val=null")
    assert len(indices_compared(whole.train_dataloader(), times, compare)) == len(times)

    data = datamodule("era5", tmp_path)
    steps = []
    for loader in (data.train_dataloader(), data.val_dataloader()):
        steps.append({times[at] + ahead for at in indices_compared(loader, times, compare) for ahead in (-1, 0, 12)})
    assert steps[0].isdisjoint(steps[1])


def test_pdebench(tmp_path):
    files.write_pdebench(tmp_path, 0.05)
    by_hand = files.PdeBench(tmp_path)
    data = datamodule("pdebench", tmp_path)
    train = indices_compared(data.train_dataloader(), by_hand)
    val = indices_compared(data.val_dataloader(), by_hand)
    assert len(val) == 1
    assert sorted(train + val) == list(range(10))


def test_unet3d(tmp_path):
    files.write_unet3d(tmp_path, 0.05)
    data = datamodule("unet3d", tmp_path, "datamodule.backend=torch")
    unmoved = files.Unet3d(tmp_path, "val", stride=files.PATCH)
    assert indices_compared(data.val_dataloader(), unmoved) == list(range(len(unmoved)))

    by_hand = files.Unet3d(tmp_path)
    choices = [axes for count in range(4) for axes in itertools.combinations(range(3), count)]
    flips = []
    moves = []
    for index, sample in samples_of(data.train_dataloader()):
        path, origin = by_hand.samples[index]
        stored = by_hand.read(path, sample["patch_origin"])
        (axes,) = (axes for axes in choices if np.array_equal(sample["raw"], np.flip(stored["raw"], axes)))
        np.testing.assert_array_equal(sample["label"], np.flip(stored["label"], axes), strict=True)
        flips.append(axes)
        moves.append(np.abs(sample["patch_origin"] - origin))
    assert len(flips) == len(by_hand)
    assert len(set(flips)) > 4
    assert (np.max(moves, 0) > 0).all()
    assert (np.max(moves, 0) <= [8, 16, 16]).all()


def test_salt(tmp_path):
    files.write_salt(tmp_path, 0.01)
    data = datamodule("salt", tmp_path)
    for split, loader in (("train", data.train_dataloader()), ("val", data.val_dataloader())):
        by_hand = files.Salt(tmp_path, split)
        assert len(indices_compared(loader, by_hand)) == len(by_hand) < len(by_hand.jets)


def test_ani1x(tmp_path):
    files.write_ani1x(tmp_path, 0.04)
    by_hand = files.Ani1x(tmp_path)

    def compare(sample, expected):
        for key in ("coordinates", "atomic_numbers"):
            atoms = sample.pop(f"{key}_lengths")
            assert not sample[key][atoms:].any()
            sample[key] = sample[key][:atoms]
        del sample["coordinates_shapes"]
        assert_same(sample, expected)

    data = datamodule("ani1x", tmp_path)
    train = indices_compared(data.train_dataloader(), by_hand, compare)
    val = indices_compared(data.val_dataloader(), by_hand, compare)
    assert sorted(train + val) == list(range(len(by_hand)))
    assert {by_hand.samples[index][1] for index in val}.isdisjoint(by_hand.samples[index][1] for index in train)


def test_diffusion_policy(tmp_path):
    pytest.importorskip("zarr")
    files.write_pusht(tmp_path, 0.05, side=8)
    by_hand = files.PushT(tmp_path)

    def compare(sample, expected):
        for key, values in expected.items():
            np.testing.assert_allclose(sample[key], values, rtol=1e-6, strict=True, err_msg=key)

    data = datamodule("diffusion_policy", tmp_path, "datamodule.batch_size=4")
    train = indices_compared(data.train_dataloader(), by_hand, compare)
    val = indices_compared(data.val_dataloader(), by_hand, compare)
    assert sorted(train + val) == list(range(len(by_hand)))
    (held_out,) = {by_hand.samples[index][0] for index in val}
    assert held_out not in {by_hand.samples[index][0] for index in train}


def test_clam(tmp_path):
    files.write_clam(tmp_path, 0.01, width=8)
    data = datamodule("clam", tmp_path)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    slides = [indices_compared(loader, files.Clam(tmp_path)) for loader in loaders]
    assert sorted(itertools.chain(*slides)) == list(range(40))
    assert [len({slide // 2 for slide in own}) for own in slides] == [16, 2, 2]
    assert data.categories == {"y": ["normal_tissue", "tumor_tissue"]}
