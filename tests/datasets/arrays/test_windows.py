"""Windows with groups, attributes, subsets and ragged steps. Plain ones are in reading/test_random_files.py."""

import h5py
import numpy as np
import pytest
from support import joined, write_h5

from batchloom import DataError, HDF5Dataset, Loader


def write_episodes(path, lengths, **options):
    """Step t of episode n holds 100 n + t."""
    with h5py.File(path, "w") as file:
        for n, length in enumerate(lengths):
            file.create_dataset(f"e{n}/t", data=100 * n + np.arange(length), **options)
            file[f"e{n}"].attrs["n"] = n
    return path


def windows(dataset, key="t"):
    return [sample[key].tolist() for sample in dataset]


def test_short_episodes_are_counted_in_a_warning(tmp_path):
    path = write_episodes(tmp_path / "a.h5", [4, 2, 0, 3, 1])
    with pytest.warns(UserWarning, match=r"a\.h5: 2 of 4 episodes are shorter than window=3"):
        dataset = HDF5Dataset(path, {"t": "*/t", "n": "*@n"}, window=3)
    assert windows(dataset) == [[0, 1, 2], [1, 2, 3], [300, 301, 302]]
    assert windows(dataset, "n") == [0, 0, 3]
    assert [dataset.locate(index)[1:] for index in range(3)] == [("e0", 0), ("e0", 1), ("e3", 0)]


def test_window_longer_than_every_episode(tmp_path):
    path = write_episodes(tmp_path / "a.h5", [2, 1])
    with pytest.raises(DataError, match=r"a\.h5: window=3 is longer than every episode; the longest has 2"):
        HDF5Dataset(path, {"t": "*/t"}, window=3)
    padded = HDF5Dataset(path, {"t": "*/t"}, window=3, window_pad="edge")
    assert windows(padded) == [[0, 1, 1], [1, 1, 1], [100, 100, 100]]
    assert windows(padded, "window_mask") == [[True, True, False], [True, False, False], [True, False, False]]


def test_no_window_spans_a_gap_in_rows(tmp_path):
    source = {"path": write_episodes(tmp_path / "a.h5", [9]), "rows": [0, 1, 2, 5, 6]}
    assert windows(HDF5Dataset(source, {"t": "*/t"}, window=2)) == [[0, 1], [1, 2], [5, 6]]


def test_no_window_spans_two_files_of_any_joined_field(tmp_path):
    for name, values in (("a", range(6)), ("b1", range(3)), ("b2", range(3, 6))):
        np.save(tmp_path / name, values)
    dataset = HDF5Dataset({"join": {"a": tmp_path / "a.npy", "b": tmp_path / "b*"}}, window=3)
    assert windows(dataset, "a") == windows(dataset, "b") == [[0, 1, 2], [3, 4, 5]]


def test_trajectories_with_a_value_of_their_own(tmp_path):
    t = 100 * np.arange(3)[:, None] + np.arange(4)
    source = {"path": write_h5(tmp_path / "a.h5", t=t, parameter=[7, 8, 9]), "rows": [0, 2]}
    dataset = HDF5Dataset(source, window=2, stride=2, window_axis=1)
    assert windows(dataset) == [[0, 1], [2, 3], [200, 201], [202, 203]]
    assert windows(dataset, "parameter") == [7, 7, 9, 9]
    assert [dataset.locate(index).row for index in range(4)] == [0, 0, 2, 2]


def test_one_axis_named_from_both_ends(tmp_path):
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", t=[[0, 1, 2]]), row_axis=-1, window=2, window_axis=1)
    assert windows(dataset) == [[[0, 1]], [[1, 2]]]


@pytest.mark.parametrize(("axis", "message"), [(1, "'b': it has 5 steps.*'a' has 4"), (2, "no axis 2 for steps")])
def test_fields_that_disagree_in_steps(tmp_path, axis, message):
    with pytest.raises(DataError, match=message):
        HDF5Dataset(write_h5(tmp_path / "a.h5", a=np.ones((3, 4)), b=np.ones((3, 5))), window=2, window_axis=axis)


def test_windows_of_strings_and_of_steps_that_differ_in_shape(tmp_path):
    write_h5(tmp_path / "1.h5", x=[[1], [2]], text=["a", "b"])
    write_h5(tmp_path / "2.h5", x=[[3, 4], [5, 6]], text=["c", "d"])
    [batch] = Loader(HDF5Dataset(tmp_path, window=2, ragged="pad"), shuffle=False)
    assert batch["x"].tolist() == [[[1, 0], [2, 0]], [[3, 4], [5, 6]]]
    assert batch["text"] == [["a", "b"], ["c", "d"]]


@pytest.mark.filterwarnings("ignore:The shuffle is poor")
@pytest.mark.parametrize(("chunks", "limit"), [((1, 4, 2048), "1GiB"), ((1, 4, 2048), "2MiB"), ((4, 4, 2048), "2MiB")])
def test_only_the_chunks_that_windows_need_are_decoded(tmp_path, chunks, limit):
    values = np.arange(4 * 200 * 2048, dtype="i4").reshape(4, 200, 2048)
    path = write_h5(tmp_path / "a.h5", {"chunks": chunks, "compression": "gzip", "compression_opts": 1}, x=values)
    dataset = HDF5Dataset(path, window=4, stride=100, window_axis=1)
    loader = Loader(dataset, batch_size=2, memory_limit=limit, return_index=True)
    batches = list(loader)
    index = joined(batches, "index")
    assert (joined(batches, "x") == values.reshape(8, 100, 2048)[index, :4]).all()
    assert 0 < loader.stats()["bytes_decoded"] <= 2 * len(dataset) * 4 * np.prod(chunks)


@pytest.mark.parametrize("options", [{"stride": 2}, {"window": 0}, {"window": 2, "window_pad": "zero"}], ids=str)
def test_bad_window_options(tmp_path, options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        HDF5Dataset(write_h5(tmp_path / "a.h5", x=[1, 2]), **options)
