"""The keys of a source, and the paths in `fields`."""

import logging
import pickle
import shutil

import h5py
import numpy as np
import pytest
import torch
from support import joined, numbered_h5, numbered_x, values_of, write_h5

from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader, NPZDataModule

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def whole(source, fields=None, **options):
    """All samples as one batch of lists, from a dataset that has been through a pickle."""
    dataset = pickle.loads(pickle.dumps(HDF5Dataset(source, fields, **options)))
    batch = next(iter(Loader(dataset, batch_size=10_000, shuffle=False)))
    return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in batch.items()}


def write_groups(path="g.h5", numbers=(10, 2, 1), prefix="data/demo_"):
    """Group n has two rows, 10 n and 10 n + 1."""
    with h5py.File(path, "w") as file:
        file.attrs["max"] = 2.5
        for n in numbers:
            file[f"{prefix}{n}/obs/x"] = file[f"{prefix}{n}/y"] = [10 * n, 10 * n + 1]
            file[f"{prefix}{n}"].attrs.update(label=n, name=f"é{n}", vector=[n, -n])
        file["data/total"] = len(numbers)
        file["mask/train"] = np.array([b"demo_10", b"demo_1"])
    return path


def test_join_across_formats_and_file_boundaries():
    numbered_h5("x1.h5", 4, chunk=3)
    numbered_h5("x2.h5", 6, first=4)
    np.save("y.npy", np.arange(10))
    write_h5("w.h5", only_array=np.arange(10) * 2)
    dataset = HDF5Dataset({"join": {"x": "x*.h5", "y": "y.npy", "w": "w.h5"}, "rows": "1:"})
    batches = list(Loader(dataset, batch_size=4))
    y = joined(batches, "y")
    assert sorted(y) == list(range(1, 10))
    assert (joined(batches, "x") == numbered_x(y)).all()
    assert (joined(batches, "w") == 2 * y).all()


def test_join_with_fields_naming_the_arrays():
    write_h5("a.h5", images=[1, 2], other=[0])
    write_h5("b.h5", labels=[3, 4], other=[0])
    assert whole({"join": {"x": "a.h5", "y": "b.h5"}}, {"x": "images", "y": "labels"}) == {"x": [1, 2], "y": [3, 4]}


@pytest.mark.parametrize("counts", [[9], [4, 5], [6, 4]], ids=["one_file", "shorter", "equal_totals_but_shifted"])
def test_joined_files_with_different_row_counts(counts):
    for key, sizes in (("x", [4, 6]), ("y", counts)):
        for n, size in enumerate(sizes):
            numbered_h5(f"{key}{n}.h5", size)
    with pytest.raises(DataError, match=r"y\d\.h5: field 'y': it has \d+ rows.* but 'x' in .*x\d\.h5 has"):
        HDF5Dataset({"join": {"x": "x*.h5", "y": "y*.h5"}})


@pytest.mark.parametrize("path", ["data/*/y", "data/*@label"])
@pytest.mark.parametrize("numbers", [(1, 2, 4), (1,)])
def test_joined_groups_pair_by_name(path, numbers):
    write_groups("a.h5", (1, 2, 3))
    write_groups("b.h5", numbers)
    path = path.replace("*", "demo_*")
    with pytest.raises(DataError, match=r"\.h5: field"):
        HDF5Dataset({"join": {"x": "a.h5", "y": "b.h5"}}, {"x": "data/demo_*/y", "y": path})


def test_a_source_has_its_own_fields_and_split_fills_paths():
    np.savez("a.npz", train_x=[1, 2], train_y=[3, 4], val_x=[5], val_y=[6])
    np.savez("predict.npz", images=[7])
    data = NPZDataModule(
        train="a.npz",
        val="a.npz",
        predict={"path": "{split}.npz", "fields": {"x": "images"}},
        fields={"x": "{split}_x", "y": "{split}_y"},
    )
    assert values_of(data.val_dataloader()) == [[6]]
    assert [{key: value.tolist() for key, value in batch.items()} for batch in data.predict_dataloader()] == [
        {"x": [7]}
    ]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("2:5", [2, 3, 4]),
        (":2", [0, 1]),
        ("-2:", [8, 9]),
        ("1::4", [1, 5, 9]),
        (slice(3, 7), [3, 4, 5, 6]),
        (range(0, 10, 9), [0, 9]),
        ([7, 0, -1], [0, 7, 9]),
        (np.array([3, 4], "u1"), [3, 4]),
        (torch.tensor([5]), [5]),
        (np.arange(10) % 4 == 0, [0, 4, 8]),
        ([True] + [False] * 9, [0]),
    ],
    ids=str,
)
def test_rows_count_across_the_files_of_their_source(rows, expected):
    numbered_h5("1.h5", 4)
    numbered_h5("2.h5", 6, first=4, chunk=4)
    numbered_h5("other.hdf5", 3, first=20)
    assert whole({"path": "*.h5", "rows": rows})["y"] == expected
    assert whole(["other.hdf5", {"path": "*.h5", "rows": rows}])["y"] == [20, 21, 22, *expected]


def test_rows_of_rows():
    numbered_h5("a.h5", 10)
    source = {"path": [{"path": "a.h5", "rows": "::2"}, {"path": "a.h5", "rows": [1]}], "rows": "3:"}
    assert whole(source)["y"] == [6, 8, 1]


@pytest.mark.parametrize("rows", ["0:11", "11:", "5:5", [10], [-11], [], [True] * 9], ids=str)
def test_rows_out_of_range(rows):
    with pytest.raises(DataError, match=r"a\.h5: .*`rows`"):
        HDF5Dataset({"path": numbered_h5("a.h5", 10), "rows": rows})


@pytest.mark.parametrize(
    "source",
    [{"rows": rows} for rows in ("5", 650, [1, 1], [0.5], [[1]], "a:b", "::0", slice(0.5), {1, 2})]
    + [{"weight": -1}, {"weight": 0}, {"wieght": 1}, {"join": {"x": "a.h5"}}, {"fields": 3}]
    + [{"groups": groups} for groups in (3, ["a"], "y")],
    ids=str,
)
def test_bad_options_of_a_source(source):
    with pytest.raises(ValueError, match=next(iter(source))):
        HDF5Dataset({"path": numbered_h5("a.h5", 10)} | source)


def test_star_joins_groups_in_natural_order_with_their_attributes():
    fields = {"label": "data/*@label", "x": "data/*/obs/x", "name": "data/*@name", "v": "data/*@vector", "max": "@max"}
    assert whole(write_groups(), fields) == {
        "label": [1, 1, 2, 2, 10, 10],
        "x": [10, 11, 20, 21, 100, 101],
        "name": ["é1", "é1", "é2", "é2", "é10", "é10"],
        "v": [[1, -1], [1, -1], [2, -2], [2, -2], [10, -10], [10, -10]],
        "max": [2.5] * 6,
    }


def test_star_over_arrays_in_hdf5_and_npz():
    arrays = {f"{kind}_{n}": [n, sign * n] for n in (10, 9) for kind, sign in (("image", 1), ("mask", -1))}
    write_h5("a.h5", **arrays)
    np.savez("a.npz", **arrays)
    for path in ("a.h5", "a.npz"):
        batch = whole(path, {"x": "image_*", "y": "mask_*"}, row_axis=None)
        assert batch == {"x": [[9, 9], [10, 10]], "y": [[9, -9], [10, -10]]}


def test_attribute_of_a_group_above_the_arrays():
    with h5py.File("a.h5", "w") as file:
        for subject, trials in ((1, 2), (2, 1)):
            for trial in range(trials):
                file[f"s{subject}/eeg/t{trial}"] = [10 * subject + trial]
            file[f"s{subject}"].attrs["age"] = 30 + subject
    fields = {"x": "s*/eeg/*", "age": "s*@age"}
    assert whole("a.h5", fields) == {"x": [10, 11, 20], "age": [31, 31, 32]}
    with h5py.File("a.h5", "r+") as file:
        file.create_group("s3")
    with pytest.raises(DataError, match=r"a\.h5: field 's3/eeg/\*'.*matches nothing"):
        whole("a.h5", fields)
    assert whole({"path": "a.h5", "groups": ["s2"]}, fields)["x"] == [20]


def test_attributes_that_writers_stored_in_several_types():
    with h5py.File("a.h5", "w") as file:
        for n, (number, text) in enumerate([(1, "a"), (1.5, np.bytes_("b")), (2, "a"), (np.float32(3), b"b")]):
            file.create_dataset(str(n), data=[n]).attrs.update(number=number, text=text, large=number * 2**60)
    batch = whole("a.h5", {"x": "*", "number": "*@number", "text": "*@text"})
    assert (batch["number"], batch["text"]) == ([1, 1.5, 2, 3], ["a", "b", "a", "b"])
    with pytest.raises(DataError, match=r"'1@large': it is float64"):
        whole("a.h5", {"x": "*", "large": "*@large"})


@pytest.mark.parametrize(
    "groups",
    [
        "mask/train",
        "mask/{split}",
        ["demo_10", "demo_1"],
        ["data/demo_1", "/data/demo_10"],
        np.array([b"demo_1", b"demo_10"]),
    ],
    ids=str,
)
def test_groups(groups):
    assert whole({"path": write_groups(), "groups": groups}, {"y": "data/*/y"})["y"] == [10, 11, 100, 101]


def test_groups_spread_over_files_some_of_which_have_none():
    write_groups("1.h5", (1, 2))
    write_groups("2.h5", (3,))
    write_groups("3.h5", (4, 5))
    batch = whole({"path": "*.h5", "groups": [2, 5]}, {"y": "data/demo_*/y", "max": "@max"})
    assert batch["y"] == [20, 21, 50, 51]


@pytest.mark.parametrize(
    ("fields", "groups", "message"),
    [
        pytest.param(["data/run_*/y"], None, r"'data/run_\*': `\*` matches nothing.*'demo_1'", id="no_group_matches"),
        pytest.param(["absent/*"], None, r"'absent/\*': `\*` matches nothing", id="absent_parent"),
        pytest.param(["mask/*/y"], None, "only arrays", id="star_over_arrays"),
        pytest.param(
            ["data/*/y", "data/*/obs/x"],
            None,
            r"'data/demo_2/obs/x': there is no such array",
            id="array_missing_in_one",
        ),
        pytest.param(
            ["data/*/y", "data/*@name"],
            None,
            r"'data/demo_10@name': there is no such attribute.*'label'",
            id="attribute_missing_in_one",
        ),
        pytest.param(["data/*/y", "@min"], None, r"'@min': there is no such attribute.*'max'", id="absent_attribute"),
        pytest.param(["data/*/y"], ["demo_1", "demo_7"], "`groups` names 'demo_7'", id="unknown_group"),
        pytest.param(["data/*/y"], "mask/valid", "'mask/valid': there is no such array", id="absent_list_of_groups"),
        pytest.param(["data/demo_1*/y"], "mask/more", "`groups` names 'demo_2'", id="listed_group_does_not_match"),
    ],
)
def test_faults_in_groups_name_the_place(fields, groups, message):
    with h5py.File(write_groups(), "r+") as file:
        del file["data/demo_2/obs/x"], file["data/demo_10"].attrs["name"]
        file["mask/more"] = ["demo_1", "demo_2"]
    with pytest.raises(DataError, match=rf"g\.h5: .*{message}"):
        HDF5Dataset({"path": "g.h5", "groups": groups}, fields)


@pytest.mark.parametrize("axis", [1, -1, None])
def test_row_axis(axis):
    values = np.arange(24).reshape(2, 3, 4)
    write_h5("1.h5", x=values)
    write_h5("2.h5", {"compression": "gzip"}, x=-values)
    parts = [side[None] if axis is None else np.moveaxis(side, axis, 0) for side in (values, -values)]
    assert whole("*.h5", row_axis=axis)["x"] == np.concatenate(parts).tolist()


def write_uneven(folder="."):
    write_h5(f"{folder}/1.h5", x=np.ones((1, 2, 1), "i2"), y=[[1]])
    write_h5(f"{folder}/2.h5", {"compression": "gzip"}, x=np.full((1, 1, 3), 2, "u1"), y=[[2]])


def test_ragged_pads_or_lists_only_the_fields_that_differ():
    write_uneven()
    assert whole("*.h5", ragged="pad") == {
        "x": [[[1, 0, 0], [1, 0, 0]], [[2, 2, 2], [0, 0, 0]]],
        "x_lengths": [2, 1],
        "x_shapes": [[2, 1], [1, 3]],
        "y": [[1], [2]],
    }
    listed = whole("*.h5", ragged="list")
    assert [(row.dtype, row.tolist()) for row in listed["x"]] == [(torch.int16, [[1], [1]]), (torch.int16, [[2, 2, 2]])]
    assert listed["y"] == [[1], [2]]


@pytest.mark.parametrize("ragged", ["pad", "list"])
@pytest.mark.parametrize("val", [None, 0.4])
def test_a_split_of_one_shape_is_batched_like_training(ragged, val):
    write_uneven()
    data = HDF5DataModule(train="*.h5", val=val, test=shutil.copy("1.h5", "new.hdf5"), ragged=ragged)
    test = next(iter(data.test_dataloader()))
    train = next(iter(data.train_dataloader()))
    assert {key: type(value) for key, value in test.items()} == {key: type(value) for key, value in train.items()}
    assert test["x"][0].tolist() == [[1], [1]]


def test_locate_leads_back_to_the_stored_row():
    write_groups("1.h5", (1, 2))
    write_groups("2.h5", (3, 4, 5))
    source = {"path": "*.h5", "rows": "1:"}
    data = HDF5DataModule(train=source, val=0.3, fields={"y": "data/*/y"}, return_index=True, batch_size=2)
    locations = set()
    for loader in (data.train_dataloader(), data.val_dataloader()):
        for batch in loader:
            for index, value in zip(batch["index"].tolist(), batch["y"].tolist(), strict=True):
                location = loader.dataset.locate(index)
                locations.add(location)
                with h5py.File(location.file) as file:
                    assert file[location.group]["y"][location.row] == value
    assert len(locations) == 9


def test_locate_without_groups():
    numbered_h5("1.h5", 3)
    numbered_h5("2.h5", 0)
    numbered_h5("3.h5", 2)
    file, group, row = HDF5Dataset("*.h5").locate(-2)
    assert (file.endswith("/3.h5"), group, row) == (True, None, 0)
    with pytest.raises(IndexError):
        HDF5Dataset("*.h5").locate(5)


def test_setup_logs_one_line_with_each_splits_shapes(caplog):
    numbered_h5("a.h5", 1200)
    logger = logging.getLogger("lightning.pytorch.batchloom")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, logger.name):
            HDF5DataModule(train="a.h5", val=0.1).setup("fit")
    finally:
        logger.removeHandler(caplog.handler)
    shapes = "samples of 'x' float32 (6,), 'y' int64 ()"
    assert set(caplog.messages) == {f"HDF5DataModule: train has 1,080 {shapes}; val has 120 {shapes}"}
