"""Fields as mappings, `concatenate`, `where` and `split_by` a field: their samples, their reads and their errors."""

import re

import h5py
import numpy as np
import pytest
import torch
from support import joined, write_h5

from batchloom import DataError, HDF5DataModule, HDF5Dataset, LanguageModelDataModule, Loader
from batchloom.transforms import Normalize, Permute, Scale

LEVELS = np.random.default_rng(0).random((40, 13, 6, 5), "f4") * np.arange(1, 14, dtype="f4")[:, None, None]


@pytest.fixture
def path(tmp_path):
    path = write_h5(
        tmp_path / "a.h5", b=LEVELS + 100, t=np.arange(40), short=LEVELS[:, :4], name=["lung", "liver"] * 20
    )
    with h5py.File(path, "a") as file:
        file.create_dataset("a", data=LEVELS, chunks=(4, 1, 6, 5), compression="gzip")
    return path


def bytes_decoded(dataset):
    with Loader(dataset, batch_size=7) as loader:
        list(loader)
        return loader.stats()["bytes_decoded"]


@pytest.mark.usefixtures("engine")
def test_one_level_of_thirteen_decodes_a_thirteenth_however_many_fields_use_it(path):
    fields = {"x": {"path": "a", "select": "5", "steps": [-2, 0]}, "y": {"path": "a", "select": "5", "steps": 3}}
    assert bytes_decoded(HDF5Dataset(path, fields)) == LEVELS.nbytes // 13


@pytest.mark.usefixtures("engine")
def test_thirty_columns_decode_their_table_once(tmp_path):
    values = np.random.default_rng(0).random((500, 30), "f4")
    table = values.view([(f"c{column}", "f4") for column in range(30)])[:, 0]
    path = write_h5(tmp_path / "a.h5", {"chunks": (50,), "compression": "gzip"}, table=table)
    dataset = HDF5Dataset(path, {"x": [f"table.{name}" for name in table.dtype.names], "y": "table.c3"})
    np.testing.assert_array_equal(dataset[7]["x"], values[7])
    assert bytes_decoded(dataset) == table.nbytes


def test_steps_cross_files_only_where_they_are_concatenated(tmp_path):
    files = [write_h5(tmp_path / f"{n}.h5", t=np.arange(5) + 5 * n) for n in range(2)]
    fields = {"x": {"path": "t", "steps": [-1, 2]}}
    assert [sample["x"].tolist() for sample in HDF5Dataset(files, fields)] == [[0, 3], [1, 4], [5, 8], [6, 9]]
    across = HDF5Dataset({"path": files, "concatenate": True}, fields)
    assert [sample["x"].tolist() for sample in across] == [[t - 1, t + 2] for t in range(1, 8)]
    assert across.locate(5) == (files[1], None, 1)


def test_steps_along_trajectories_with_a_static_field(tmp_path):
    u = np.random.default_rng(0).random((3, 6, 4))
    path = write_h5(tmp_path / "a.h5", u=u, grid=np.arange(4), viscosity=[0.1, 0.2, 0.3])
    fields = {"x": {"path": "u", "steps": "-1:1"}, "grid": {"path": "grid", "static": True}, "nu": "viscosity"}
    dataset = HDF5Dataset(path, fields, window_axis=1, stride=2)
    assert len(dataset) == 9
    np.testing.assert_equal(dataset[4], {"x": u[1, 2:4], "grid": np.arange(4), "nu": 0.2})
    assert (dataset.locate(4).row, dataset.locate(4).step) == (1, 3)


@pytest.mark.parametrize(
    "options", [{}, {"sample_transform": dict}, {"transform": Scale("x", 1.0)}], ids=["plain", "per sample", "batched"]
)
def test_pad_fills_rows_of_varying_length(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2,), h5py.vlen_dtype("i4"))[:] = [np.array([1]), np.array([2, 3, 4])]
    dataset = HDF5Dataset(tmp_path / "a.h5", {"x": {"path": "x", "pad": -100}})
    (batch,) = Loader(dataset, shuffle=False, **options)
    assert batch["x"].tolist() == [[1, -100, -100], [2, 3, 4]]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        pytest.param("t >= 37", [37, 38, 39], id="one_condition"),
        pytest.param(["t < 6", "name == lung"], [0, 2, 4], id="number_and_text"),
        pytest.param(["t in [1, 2, 3]", "name not in [lung, skin]"], [1, 3], id="lists"),
        pytest.param(["step <= 2", "t != 1"], [0, 2], id="by_key"),
    ],
)
def test_where(path, where, kept):
    assert [sample["step"] for sample in HDF5Dataset({"path": path, "where": where}, {"step": "t"})] == kept


def test_split_by_a_field_keeps_each_value_in_one_split(tmp_path):
    donors = np.random.default_rng(0).integers(12, size=300)
    path = write_h5(tmp_path / "a.h5", donor=donors, row=np.arange(300))
    source = {"path": path, "where": "donor < 10"}
    data = HDF5DataModule(train=source, val=0.2, test=0.1, fields=["row"], split_by={"field": "donor"})
    rows = [joined(loader, "row") for loader in (data.train_dataloader(), data.val_dataloader())]
    rows.append(joined(data.test_dataloader(), "row"))
    assert [len(set(donors[split])) for split in rows] == [7, 2, 1]
    assert sorted(np.concatenate(rows)) == np.flatnonzero(donors < 10).tolist()


def test_tokens_cannot_be_split_by_a_field():
    with pytest.raises(ValueError, match="does not apply to tokens"):
        LanguageModelDataModule(train="tokens.npy", val=0.1, split_by={"field": "x"}).setup("fit")


@pytest.mark.parametrize(
    ("field", "earlier", "axis"),
    [
        pytest.param({"path": "a", "steps": "0:3"}, [], 1, id="steps"),
        pytest.param({"path": "a", "steps": "0:3", "select": ":, 0, 0"}, [], 1, id="steps_of_vectors"),
        pytest.param({"path": "a", "steps": "0:3", "select": "2"}, [], None, id="steps_of_images"),
        pytest.param({"path": "a", "steps": "0:3", "select": "2, 0, 0"}, [], None, id="steps_of_numbers"),
        pytest.param({"path": "a", "steps": 1}, [], 0, id="one_step"),
        pytest.param({"path": "a", "steps": "0:3"}, [Permute("x", [1, 0, 2, 3])], 0, id="permuted"),
        pytest.param({"path": ["a", "b"], "select": "2, 0"}, [], 0, id="stacked"),
        pytest.param({"path": ["a", "b"], "steps": "0:3", "stack_axis": -1}, [], 4, id="stacked_last"),
        pytest.param(
            {"path": ["a", "b"], "steps": "0:3", "select": "2", "stack_axis": -1},
            [Permute("x", [0, 3, 1, 2])],
            1,
            id="stacked_last_and_permuted",
        ),
    ],
)
def test_normalize_finds_the_channels(path, field, earlier, axis):
    dataset = HDF5Dataset(path, {"x": field})
    stored = joined(Loader(dataset, shuffle=False, transform=earlier), "x").astype("f8")
    others = tuple(at for at in range(stored.ndim) if axis is None or at != 1 + axis)
    mean = stored.mean(others, keepdims=True)
    std = stored.std(others, keepdims=True)
    for step in (Normalize("x"), Normalize("x", mean.ravel().tolist(), std.ravel().tolist())):
        normalized = joined(Loader(dataset, shuffle=False, transform=[*earlier, step]), "x")
        np.testing.assert_allclose(normalized, (stored - mean) / std, atol=1e-3)
        np.testing.assert_allclose(step.inverse(torch.from_numpy(normalized)), stored, atol=1e-3)


@pytest.mark.parametrize(
    ("source", "field", "named", "remedy"),
    [
        pytest.param({}, {"path": "a", "select": "13"}, "'a'", "Change `select`", id="select_past_the_end"),
        pytest.param({}, {"path": "a", "select": [0, -14]}, "'a'", "Change `select`", id="select_before_the_start"),
        pytest.param({}, {"path": "a", "select": "0, 0, 0, 0"}, "'a'", "Change `select`", id="too_many_axes"),
        pytest.param({}, {"path": "a", "select": "5:5"}, "'a'", "Change `select`", id="empty_selection"),
        pytest.param({}, {"path": ["a", "short"]}, "'short'", "a key of its own", id="stack_of_two_shapes"),
        pytest.param({}, {"path": ["a", "b"], "stack_axis": 4}, "'a'", "from -4 to 3", id="no_such_stack_axis"),
        pytest.param({}, {"path": "t", "steps": "0:2", "pad": 0.5}, "'t'", "Change `pad`", id="fractional_pad"),
        pytest.param({}, {"path": "t", "steps": [-20, 20]}, "'x'", "`pad`", id="steps_too_far_apart"),
        pytest.param({"where": "t > 100"}, "t", "'t'", "Loosen", id="no_row_left"),
        pytest.param({"where": "a > 0"}, "t", "'a'", "Name a field with one", id="condition_on_arrays"),
        pytest.param({"where": "name > lung"}, "t", "'name'", "Use ==", id="order_of_text"),
        pytest.param({"where": "absent > 0"}, "t", "'absent'", "'short'", id="condition_on_nothing"),
    ],
)
def test_what_does_not_fit_the_file_is_refused_at_set_up(path, source, field, named, remedy):
    with pytest.raises(DataError) as caught:
        HDF5Dataset({"path": path, **source}, {"x": field})
    for part in (path, named, remedy):
        assert part in str(caught.value)


@pytest.mark.parametrize("where", ["t", "t >", "t = 3", "t in 3", "t > 1 and t < 3", "__import__('os').getpid() or 1"])
def test_a_malformed_condition(path, where):
    with pytest.raises((ValueError, DataError), match=re.escape(f"where={where!r}")):
        HDF5Dataset({"path": path, "where": where}, ["t"])


@pytest.mark.parametrize(
    "options", [{"steps": "0:"}, {"steps": []}, {"select": "t"}, {"pad": "wrap"}, {"step": 1}, {"stack_axis": 0}]
)
def test_a_malformed_field(path, options):
    with pytest.raises(ValueError, match=r"fields\['x'\]"):
        HDF5Dataset(path, {"x": {"path": "a", **options}})


def test_a_slice_is_clipped_only_where_samples_may_differ(tmp_path):
    path = write_h5(tmp_path / "bags.h5", a=np.arange(3), b=np.arange(9))
    fields = {"x": {"path": "*", "select": "1:5"}}
    bags = HDF5Dataset(path, fields, row_axis=None, ragged="list")
    assert [bag["x"].tolist() for bag in bags] == [[1, 2], [1, 2, 3, 4]]
    with pytest.raises(DataError, match="reaches out of range"):
        HDF5Dataset(path, fields, row_axis=None)


@pytest.mark.parametrize("unit", ["ns", "s", "D", "text"])
@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("t < 2020-01-02", [0, 1]),
        ("t >= 2020/1/1 06:00", [3]),
        ("t <= 2020-01-01T01:00+01:00", [0, 1]),
        ("t > 1500-01", [0, 1, 3]),
        ("t != 2020-01-01T00:00", [0, 2, 3]),
        ("t in [2019/12/31, 2020-01-02]", [0, 3]),
    ],
)
def test_times_are_compared_with_dates_and_a_missing_one_with_none(tmp_path, unit, where, rows):
    texts = np.array(["2019-12-31", "2020-01-01", "", "2020-01-02"])
    np.savez(tmp_path / "a.npz", x=np.arange(4), t=texts if unit == "text" else texts.astype(f"datetime64[{unit}]"))
    assert [sample["x"] for sample in HDF5Dataset({"path": tmp_path / "a.npz", "where": where}, ["x"])] == rows
    with pytest.raises(DataError, match="year first"):
        HDF5Dataset({"path": tmp_path / "a.npz", "where": "t < 01/02/2020"}, ["x"])
    with pytest.raises(DataError, match="date like 2020-01-31"):
        HDF5Dataset({"path": tmp_path / "a.npz", "where": "t >= 20200101"}, ["x"])
