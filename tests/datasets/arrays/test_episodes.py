"""Episodes inside arrays, and arrays of an episode that differ in length."""

import itertools

import h5py
import numpy as np
import pytest

from batchloom import ArrayDataModule, ArrayDataset, DataError, Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*episodes are shorter")

LENGTHS = [5, 3, 8, 4, 6, 7, 3, 4]
ENDS = np.cumsum(LENGTHS)
EPISODE = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
SPELLINGS = [{"ends": "meta/episode_ends"}, {"id": "episode"}, {"done": ["terminals", "timeouts"]}]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, compression="gzip" if np.size(values) else None)


def write_flat(path, first=0):
    is_last = np.isin(np.arange(ENDS[-1]) + 1, ENDS)
    flags = {"terminals": is_last & (EPISODE % 2 == 0), "timeouts": (is_last & (EPISODE % 2 == 1)).astype("f4")}
    write(path, x=first + np.arange(ENDS[-1]), episode=EPISODE % 3, **flags, **{"meta/episode_ends": ENDS})


def values(loader, key="x"):
    return [row for batch in loader for row in batch[key].tolist()]


@pytest.mark.parametrize("episodes", SPELLINGS, ids=str)
@pytest.mark.parametrize("axes", [{}, {"row_axis": None}], ids=["rows", "whole_files"])
def test_steps_stay_inside_an_episode(episodes, axes):
    write_flat("a.h5")
    write_flat("b.h5", first=100)
    spans = [(first + end - n, first + end) for first in (0, 100) for end, n in zip(ENDS, LENGTHS, strict=True)]
    source = {"path": "*.h5", "episodes": episodes}

    windows = ArrayDataset(source, ["x"], window=3, **axes)
    expected = [[t, t + 1, t + 2] for start, stop in spans for t in range(start, stop - 2)]
    assert sorted(values(Loader(windows, batch_size=7))) == expected

    padded = ArrayDataset(source, {"x": {"path": "x", "steps": [-1, 2], "pad": "edge"}}, **axes)
    expected = [[max(start, t - 1), min(stop - 1, t + 2)] for start, stop in spans for t in range(start, stop)]
    assert [sample["x"].tolist() for sample in padded] == expected


def test_episodes_end_inside_trajectories():
    write("envs.h5", x=np.arange(12).reshape(2, 6), done=[[0, 1, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0]])
    dataset = ArrayDataset({"path": "envs.h5", "episodes": {"done": "done"}}, ["x"], window=3, window_axis=1)
    assert [sample["x"][0] for sample in dataset] == [2, 3, 6, 7]


def test_an_episode_goes_on_through_concatenated_files():
    write("0.h5", x=[0, 1, 2], id=["a", "a", "b"])
    write("1.h5", x=[3, 4], id=["b", "c"])
    source = {"path": "*.h5", "episodes": {"id": "id"}}
    assert [sample["x"][0] for sample in ArrayDataset(source | {"concatenate": True}, ["x"], window=2)] == [0, 2]


def test_ends_may_be_in_groups_or_in_a_joined_file():
    write("runs.h5", **{"a/x": [0, 1, 2, 3], "a/ends": [2, 4], "b/x": [4, 5, 6], "b/ends": [3]})
    in_groups = ArrayDataset({"path": "runs.h5", "episodes": {"ends": "*/ends"}}, {"x": "*/x"}, window=2)
    assert [sample["x"][0] for sample in in_groups] == [0, 2, 4, 5]

    np.save("x.npy", np.arange(5))
    np.save("ends.npy", [2, 5])
    joined = ArrayDataset({"join": {"x": "x.npy", "ends": "ends.npy"}, "episodes": {"ends": "ends"}}, ["x"], window=2)
    assert [sample["x"][0] for sample in joined] == [0, 2, 3]


@pytest.mark.parametrize("options", [{}, {"window": 2}, {"split_by": "group"}], ids=str)
def test_fractions_hold_out_whole_episodes(options):
    write_flat("a.h5")
    source = {"path": "a.h5", "episodes": SPELLINGS[0], "where": "x != 10"}  # a gap makes no two episodes of one
    for seed in range(3):
        data = ArrayDataModule(source, val=0.25, test=0.25, fields=["x"], split_seed=seed, drop_last=False, **options)
        loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
        rows = [np.unique(values(loader)) for loader in loaders]
        assert [len(set(EPISODE[own])) for own in rows] == [4, 2, 2]
        assert sorted(np.concatenate(rows)) == [row for row in range(ENDS[-1]) if row != 10]


def test_episodes_are_in_the_saved_state_only_where_they_have_an_effect():
    write("a.h5", x=np.arange(8), two=[4, 8], one=[8])

    def loader(episodes):
        return Loader(ArrayDataset({"path": "a.h5", "episodes": episodes}, ["x"], window=2, window_pad="edge"))

    state = loader(None).state_dict()
    same = loader({"ends": "one"})
    same.load_state_dict(state)
    assert len(values(same)) == 8
    with pytest.raises(ValueError, match="Cannot resume"):
        other = loader({"ends": "two"})
        other.load_state_dict(state)
        values(other)


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ([3, 3, 8], "does not rise.*entry 1 is 3, after 3"),
        ([5, 2, 8], "does not rise"),
        (np.array([5, 2, 8], "u1"), "does not rise"),
        ([0, 4, 8], "entry 0 is 0"),
        ([2.5, 8], "whole rows"),
        ([3, 7], "last entry is 7, but the `fields` have 8 rows"),
        ([3, 9], "last entry is 9"),
        ([[1, 2], [4, 8]], "shape"),
        (np.zeros(0, int), "shape"),
    ],
)
def test_unsound_ends_are_refused(ends, message):
    write("a.h5", x=np.arange(8), ends=ends)
    with pytest.raises(DataError, match=f"a.h5: field 'ends': .*{message}"):
        ArrayDataset({"path": "a.h5", "episodes": {"ends": "ends"}}, ["x"])


@pytest.mark.parametrize("episodes", [True, "ends", {}, {"end": "a"}, {"ends": "a", "id": "b"}, {"ends": [3, 8]}])
def test_a_malformed_key_is_refused(episodes):
    write("a.h5", x=np.arange(8))
    with pytest.raises(ValueError, match=r"episodes=.* is not valid"):
        ArrayDataset({"path": "a.h5", "episodes": episodes})


def test_windows_across_the_files_own_flags_are_refused():
    write("a.h5", x=np.arange(8), terminals=np.arange(8) == 2, timeouts=np.arange(8) == 5)
    with pytest.raises(DataError, match=r"episodes: \{done: \[terminals, timeouts\]\}"):
        ArrayDataset("a.h5", ["x"], window=2)
    assert len(ArrayDataset({"path": "a.h5", "episodes": False}, ["x"], window=2)) == 7
    assert len(ArrayDataset("a.h5", ["x"])) == 8

    write("one.h5", x=np.arange(8), dones=np.arange(8) >= 5, episode_index=np.zeros(8))
    assert len(ArrayDataset("one.h5", ["x"], window=2)) == 7


def test_a_released_run_resumes_across_the_flags_as_it_was_trained():
    write("a.h5", x=np.arange(8), timeouts=np.arange(8) == 3)
    trained = ArrayDataModule({"path": "a.h5", "episodes": False}, fields=["x"], window=2, batch_size=1)
    batches = iter(trained.train_dataloader())
    next(batches)
    state = trained.state_dict()
    state.pop("batchloom_split", None)  # which no release has

    resumed = ArrayDataModule("a.h5", fields=["x"], window=2, batch_size=1)
    resumed.load_state_dict(state)
    assert values(resumed.train_dataloader()) == values(batches)


def write_minari(extra=1):
    arrays = {}
    for number, length in enumerate(LENGTHS):
        arrays[f"e{number}/obs"] = 100 * number + np.arange(length + extra)
        arrays[f"e{number}/act"] = 100 * number + np.arange(length)
    write("minari.h5", **arrays)


@pytest.mark.parametrize("shuffle", ["global", "blocks"])
@pytest.mark.parametrize(
    ("obs", "act"),
    [
        ({"steps": [0, 1]}, {"steps": [0]}),
        ({"steps": [-1, 3]}, {"steps": [0, 1]}),
        ({"steps": [0, 1, 2], "pad": -1}, {"steps": [0]}),
        ({"steps": [0, 1]}, {"steps": [0, 1, 2, 3], "pad": -1}),
    ],
    ids=str,
)
def test_each_field_stays_inside_its_own_array(obs, act, shuffle):
    write_minari()
    expected = []
    for (number, length), t in itertools.product(enumerate(LENGTHS), range(max(LENGTHS))):
        sample = []
        for options, own_length in (obs, length + 1), (act, length):
            steps = [t + offset for offset in options["steps"]]
            sample += [100 * number + step if 0 <= step < own_length else options.get("pad") for step in steps]
        if t < length and None not in sample:
            expected.append(sample)

    dataset = ArrayDataset("minari.h5", {"obs": {"path": "*/obs", **obs}, "act": {"path": "*/act", **act}})
    batches = Loader(dataset, batch_size=5, shuffle=shuffle, drop_last=False)
    assert sorted(row for batch in batches for row in np.hstack([batch["obs"], batch["act"]]).tolist()) == expected


def test_conditions_and_splits_go_by_the_shorter_array():
    write_minari()
    fields = {"obs": "*/obs", "next": {"path": "*/obs", "steps": 1}, "act": "*/act"}
    for name in ("act", "*/obs"):
        dataset = ArrayDataset({"path": "minari.h5", "where": f"{name} in [101, 102, 200, 201]"}, fields)
        assert [(sample["act"], sample["next"]) for sample in dataset] == [(101, 102), (102, 103), (200, 201)]
    assert dataset.locate(2)[1:] == ("e2", 0)

    data = ArrayDataModule("minari.h5", val=0.25, split_by="group", fields=fields, drop_last=False)
    train, val = (np.array(values(loader, "next")) for loader in (data.train_dataloader(), data.val_dataloader()))
    assert len(train) + len(val) == sum(LENGTHS)
    assert not set(train // 100) & set(val // 100)


def test_trajectories_may_have_one_more_observation():
    write("a.h5", obs=np.arange(6).reshape(2, 3), act=np.arange(4).reshape(2, 2))
    dataset = ArrayDataset("a.h5", {"next": {"path": "obs", "steps": 1}, "act": "act"}, window_axis=1)
    assert [(sample["act"], sample["next"]) for sample in dataset] == [(0, 1), (1, 2), (2, 4), (3, 5)]


def test_lengths_that_the_steps_do_not_explain_are_refused():
    fields = {"next": {"path": "*/obs", "steps": 1}, "act": "*/act"}
    write_minari(extra=2)
    with pytest.raises(DataError, match="'e0/obs': it has 7 rows but 'act' has 5"):
        ArrayDataset("minari.h5", fields)
    with pytest.raises(DataError, match="'e0/obs': it has 7 rows"):
        ArrayDataset("minari.h5", {"stacked": {"path": ["*/obs", "*/act"], "steps": [0, 2]}})
    write_minari(extra=-1)
    with pytest.raises(DataError, match="'e0/act': it has 5 rows but 'next' has 4"):
        ArrayDataset("minari.h5", fields)

    write("minari.h5", **{"a/obs": [0, 1, 2], "a/act": [0, 1], "b/obs": [0, 1], "b/act": [0, 1]})
    with pytest.raises(DataError, match=r"'b/obs'.*same number in every episode"):
        ArrayDataset("minari.h5", fields)


@pytest.mark.parametrize("source", [["long.npz", "part2.npz"], "part*.npz", {"join": {"x": "x.npy", "dones": "d.npy"}}])
def test_unmarked_episodes_are_noticed_in_shorter_and_in_joined_files(source):
    np.savez("long.npz", x=np.arange(20))
    np.savez("part1.npz", x=np.arange(20), dones=np.arange(20) == 19)
    np.savez("part2.npz", x=np.arange(6), dones=np.arange(6) == 2)
    np.save("x.npy", np.arange(6))
    np.save("d.npy", np.arange(6) == 2)
    with pytest.raises(DataError, match=r"episodes: \{done: \[dones\]\}"):
        ArrayDataset(source, None if "join" in source else ["x"], window=2)
