"""Rows that are held out stay out of training, and a weight is that of a whole source."""

import os

import numpy as np
import pytest
from support import joined, numbered_h5, values_of, write_h5

from batchloom import HDF5DataModule, HDF5Dataset, LanguageModelDataModule, LanguageModelDataset, Loader
from batchloom.sampling.hashing import digest

pytestmark = pytest.mark.filterwarnings("ignore:.*is listed 2 times")


def rows_of(loader, key="y"):
    return set(joined(loader, key).ravel().tolist())


@pytest.mark.parametrize("options", [{}, {"window": 3, "stride": 2}], ids=["rows", "windows"])
@pytest.mark.parametrize("second", ["same", "stepped", "masked", "link"])
def test_no_row_comes_back_through_a_second_source(tmp_path, second, options):
    path = numbered_h5(tmp_path / "a.h5", 600)
    os.symlink(path, tmp_path / "link.h5")
    again = {
        "same": path,
        "stepped": {"path": path, "rows": "100:500" if options else "1::3"},
        "masked": {"path": path, "rows": np.arange(600) % 50 < 10, "weight": 5},
        "link": tmp_path / "link.h5",
    }[second]
    data = HDF5DataModule([path, numbered_h5(tmp_path / "b.h5", 50, 600), again], 0.1, 0.1, **options)
    trained = rows_of(data.train_dataloader())
    held = rows_of(data.val_dataloader()) | rows_of(data.test_dataloader())
    assert not trained & held
    if options:  # windows that would span two splits are left out
        assert len(trained) > 250
    else:
        assert trained | held == set(range(650))


def test_other_arrays_of_the_same_file_are_other_rows(tmp_path):
    path = write_h5(tmp_path / "a.h5", a=np.arange(100), b=np.arange(100, 200))
    data = HDF5DataModule([{"path": path, "fields": {"y": name}} for name in "ab"], 0.2)
    assert len(rows_of(data.train_dataloader())) == 160


def test_the_held_out_tail_of_tokens_stays_out(tmp_path):
    path = write_h5(tmp_path / "a.h5", tokens=np.arange(1000))
    data = LanguageModelDataModule([path, path], 0.1, seq_len=8)
    assert not rows_of(data.train_dataloader(), "targets") & rows_of(data.val_dataloader(), "targets")


@pytest.mark.parametrize("weight", [0.3, 0.5, 1.4])
def test_a_fractional_weight_counts_a_list_as_it_counts_a_glob(tmp_path, weight):
    paths = [write_h5(tmp_path / f"{at}.h5", y=[at], tokens=np.arange(5)[None] + at) for at in range(20)]
    for make in (
        lambda source: HDF5Dataset(source, ["y"]),
        lambda source: LanguageModelDataset(source, 4, field="tokens"),
    ):
        epochs = []
        for listed in (tmp_path / "*.h5", paths, [paths[:7], {"path": paths[7:]}]):
            [batch] = Loader(make({"path": listed, "weight": weight}), return_index=True)
            epochs.append(batch["index"].tolist())
        assert epochs[0] == epochs[1] == epochs[2]
        assert len(epochs[0]) == round(20 * weight)


def test_equal_options_of_other_types_resume_each_other(tmp_path):
    def loader(number):
        source = {"path": tmp_path / "a.h5", "weight": number(2)}
        return Loader(HDF5Dataset(source, window=number(3), stride=number(2)), batch_size=number(4), seed=number(1))

    numbered_h5(tmp_path / "a.h5", 21)
    first = loader(np.int64)
    next(iter(first))
    state = first.state_dict()
    # Version 1 took its digests of the options' `repr`.
    edges = np.array([0, 21])
    starts = np.array([0]), np.array([10])
    released = state | {
        "batchloom_format": 1,
        "data": state["data"] | {"fingerprint": digest(0, (6,), edges, 1, (), edges, *starts, np.int64(3))},
        "order": state["order"] | {"samples": digest(*starts, np.int64(2), np.int64(3), ((10, 2.0),), None, False)},
    }
    for number, saved in ((int, state), (np.int32, state), (np.int64, released)):
        second = loader(number)
        second.load_state_dict(saved)
        assert values_of(second) == values_of(loader(int))[1:]
