"""Categoricals and enums, whose codes must mean the same in every file and split."""

import anndata
import h5py
import netCDF4
import numpy as np
import pytest
from support.anndata_files import sparse_counts, write_h5ad
from support.conventions import everything

import batchloom
from batchloom import DataError, HDF5DataModule, HDF5Dataset

pytestmark = pytest.mark.filterwarnings("error:.*(decode|netCDF dimension)")


def named(categories, codes):
    return [None if code == -1 else categories[code] for code in codes.tolist()]


def test_categoricals_get_codes_in_the_sorted_union(tmp_path):
    labels = [["T", "B", None], ["Mono", "T", "NK"]]
    paths = [write_h5ad(tmp_path / f"{n}.h5ad", sparse_counts(n, 6), labels[n]) for n in range(2)]
    dataset = HDF5Dataset(paths, {"y": "obs/kind", "name": "obs/_index"})
    assert dataset.categories == {"y": ["B", "Mono", "NK", "T"]}
    got = everything(dataset)
    assert named(dataset.categories["y"], got["y"]) == 2 * labels[0] + 2 * labels[1]
    assert got["name"][7] == "cell1"
    one = anndata.read_h5ad(paths[0]).obs["kind"].cat
    assert batchloom.open_field(paths[0], "obs/kind").categories == list(one.categories)
    np.testing.assert_array_equal(everything(HDF5Dataset(paths[0], ["obs/kind"]))["obs/kind"], one.codes, strict=True)


def test_a_missing_category_is_no_class_to_balance(tmp_path):
    path = write_h5ad(tmp_path / "a.h5ad", sparse_counts(0, 40), ["B", "B", "T", None])
    data = HDF5DataModule(train=path, fields={"y": "obs/kind"}, balance="y", batch_size=40)
    assert sorted(next(iter(data.train_dataloader()))["y"].tolist()) == [0] * 20 + [1] * 20


def test_a_union_too_large_for_the_stored_type(tmp_path):
    labels = [[f"{letter}{number:03}" for number in range(100)] for letter in "ab"]
    paths = [write_h5ad(tmp_path / f"{n}.h5ad", sparse_counts(n, 100), labels[n]) for n in range(2)]
    assert everything(HDF5Dataset(paths, {"y": "obs/kind"}))["y"].tolist() == list(range(200))


def test_every_split_has_the_codes_of_training(tmp_path):
    train = write_h5ad(tmp_path / "train.h5ad", sparse_counts(0, 6), ["B", "T"])
    val = write_h5ad(tmp_path / "val.h5ad", sparse_counts(1, 6), ["T", "A"])
    data = HDF5DataModule(train=train, val=val, fields={"y": "obs/kind"})
    data.setup("validate")
    loader = data.val_dataloader()
    assert next(iter(loader))["y"].tolist() == [1, 2] * 3
    held_out = HDF5DataModule(train=train, val=0.5, fields={"y": "obs/kind"})
    held_out.setup("fit")
    assert held_out.categories == held_out.val_dataloader().dataset.categories == {"y": ["B", "T"]}


def write_enum(path, members, codes):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("n", len(codes))
        kind = file.createEnumType("u1", "kind", members)
        file.createVariable("y", kind, ("n",))[:] = codes
    return path


def test_enums_keep_their_codes_unless_files_differ(tmp_path):
    first = write_enum(tmp_path / "1.nc", {"rain": 0, "fog": 2}, [2, 0])
    second = write_enum(tmp_path / "2.nc", {"sun": 0, "rain": 1}, [0, 1])
    assert HDF5Dataset(first).categories == {"y": ["rain", None, "fog"]}
    assert everything(HDF5Dataset(first))["y"].tolist() == [2, 0]
    both = HDF5Dataset([first, second])
    assert both.categories == {"y": ["fog", "rain", "sun"]}
    assert everything(both)["y"].tolist() == [0, 1, 2, 1]


def test_stacked_enums_share_their_codes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, members in {"a": {"x": 0, "y": 1}, "b": {"w": 0, "x": 1}}.items():
            file.create_dataset(name, data=np.int8([0, 1]), dtype=h5py.enum_dtype(members, "i1"))
    dataset = HDF5Dataset(tmp_path / "a.h5", {"both": ["a", "b"], "a": "a"})
    assert dataset.categories == {"both": ["w", "x", "y"], "a": ["x", "y"]}
    got = everything(dataset)
    assert got["both"].tolist() == [[1, 0], [2, 1]]
    assert got["a"].tolist() == [0, 1]


def test_enum_columns(tmp_path):
    for number, members in enumerate([{"a": 0, "b": 1}, {"b": 0, "c": 1}]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["t"] = np.array([(0,), (1,)], [("y", h5py.enum_dtype(members, "i1"))])
    assert everything(HDF5Dataset(tmp_path, ["t.y"]))["t.y"].tolist() == [0, 1, 1, 2]
    with pytest.raises(DataError, match="enum column"):
        HDF5Dataset(tmp_path, ["t"])


def test_codes_do_not_mix_with_plain_numbers(tmp_path):
    write_enum(tmp_path / "1.nc", {"rain": 0}, [0])
    with h5py.File(tmp_path / "2.h5", "w") as file:
        file["y"] = np.zeros(2, "u1")
    with pytest.raises(DataError, match=r"2\.h5.*no names"):
        HDF5Dataset(tmp_path, ["y"])
    assert HDF5Dataset(tmp_path, ["y"], align=False).categories == {}


def test_categories_of_anndata_before_0_7(tmp_path):
    for number, names in enumerate([[b"B", b"T"], [b"T", b"mono"]]):
        with h5py.File(tmp_path / f"{number}.h5ad", "w") as file:
            file["obs"] = np.array([(0,), (1,)], [("kind", "i1")])
            file["uns/kind_categories"] = np.array(names)
    dataset = HDF5Dataset(tmp_path, {"y": "obs.kind"})
    assert [dataset.categories["y"][sample["y"]] for sample in dataset] == ["B", "T", "T", "mono"]
    with pytest.raises(DataError, match="no category 'Mono'"):
        HDF5Dataset({"path": tmp_path, "where": "y != Mono"}, {"y": "obs.kind"})
