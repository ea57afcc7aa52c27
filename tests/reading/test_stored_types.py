"""What each stored type becomes in a sample and in a batch."""

import h5py
import numpy as np
import pytest
import torch
from support import write_h5
from support.stored import assert_reads_as

from batchloom import DataError, HDF5Dataset, Loader

STORAGES = {
    "contiguous": {},
    "shuffled": {"compression": "gzip", "shuffle": True, "chunks": True},
    "lzf": {"compression": "lzf"},
}
GAPS = np.dtype({"names": ["a", "b"], "formats": ["u1", ">f8"], "offsets": [2, 11], "itemsize": 24})
NESTED = np.dtype([("id", ">i2"), ("at", [("xy", "f4", (2,)), ("z", "f2")]), ("name", "S5"), ("dotted.name", "?")])


def filled(dtype, shape=(23,)):
    values = np.zeros(shape, dtype)
    for name in values.dtype.names or ():
        values[name] = filled(values.dtype[name].base, values[name].shape)
    if not values.dtype.names:
        values[...] = np.arange(values.size).reshape(shape) % 50 * (1 + 2j if values.dtype.kind == "c" else 1)
    return values


def rows_of(lengths, dtype="i4"):
    rows = np.empty(np.shape(lengths), h5py.vlen_dtype(np.dtype(dtype)))
    for place, length in np.ndenumerate(lengths):
        rows[place] = np.arange(1, length + 1, dtype=dtype)
    return rows


def whole(source, fields=None, **options):
    return next(iter(Loader(HDF5Dataset(source, fields, **options), batch_size=1000, shuffle=False)))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    "dtype",
    [
        "?",
        "i1",
        ">u2",
        "u8",
        "f2",
        ">f2",
        ">f8",
        "c8",
        ">c16",
        "S4",
        h5py.enum_dtype({"a": 0}, ">i2"),
        "u1,f8",
        GAPS,
        NESTED,
    ],
    ids=str,
)
def test_fixed_size_types(tmp_path, dtype, storage):
    values = filled(dtype, (23, 3))
    assert_reads_as(write_h5(tmp_path / "a.h5", STORAGES[storage], x=values), "x", values)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", [">f4", "S4", "U4", ">U4", "u1,f8", GAPS, NESTED], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_types_in_npz(tmp_path, dtype, save, order):
    values = filled(dtype, (23, 3)).copy(order)
    save(tmp_path / "a.npz", x=values)
    assert_reads_as(tmp_path / "a.npz", "x", values)


@pytest.mark.parametrize("storage", STORAGES)
def test_element_that_is_an_array_adds_axes(tmp_path, storage):
    values = filled(">f4", (23, 5, 3))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (23, 5), np.dtype((">f4", (3,))), **STORAGES[storage])[...] = values
    assert_reads_as(tmp_path / "a.h5", "x", values)
    assert_reads_as(tmp_path / "a.h5", "x", values, memory_limit=4000)


@pytest.mark.parametrize("storage", ["contiguous", "lzf"])
@pytest.mark.parametrize("lengths", [[3, 0, 1, 5, 1], [2, 2, 2], [1], [0, 0], [[1, 2], [3, 0], [1, 1]]], ids=str)
def test_variable_length_rows_are_padded(tmp_path, lengths, storage):
    rows = rows_of(lengths)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", rows.shape, rows.dtype, **STORAGES[storage])
        array.id.write(h5py.h5s.ALL, h5py.h5s.ALL, rows)
    assert_reads_as(tmp_path / "a.h5", "x", rows)
    listed = flat(whole(tmp_path / "a.h5", ragged="list")["x"])
    assert [row.tolist() for row in listed] == [row.tolist() for row in np.ravel(rows)]


def flat(nested):
    return [leaf for item in nested for leaf in flat(item)] if isinstance(nested, list) else [nested]


@pytest.mark.parametrize("length", [1, 3])
def test_scalars_as_samples(tmp_path, length):
    for n in range(2):
        with h5py.File(tmp_path / f"{n}.h5", "w") as file:
            file["number"] = n
            file["text"] = f"é{n}"
            file["record"] = np.array((n, 2.0), "i2,f4")
            row = np.empty((), h5py.vlen_dtype("i4"))
            row[()] = np.arange(length + n, dtype="i4")
            file.create_dataset("row", (), row.dtype).id.write(h5py.h5s.ALL, h5py.h5s.ALL, row)
    batch = whole(tmp_path, ["number", "text", "record", "record.f0", "row"], row_axis=None)
    assert batch["number"].tolist() == batch["record"]["f0"].tolist() == batch["record.f0"].tolist() == [0, 1]
    assert batch["text"] == ["é0", "é1"]
    assert batch["row_lengths"].tolist() == [length, length + 1]
    assert batch["row"][1].tolist() == list(range(length + 1))


def test_strings_of_every_kind_mix(tmp_path):
    write_h5(tmp_path / "1.h5", x=np.array(["é", ""], h5py.string_dtype()))
    write_h5(tmp_path / "2.h5", x=np.array(["ü".encode(), b"\xff"]))
    np.savez(tmp_path / "3.npz", x=["longer text"])
    assert whole(tmp_path)["x"] == ["é", "", "ü", "\udcff", "longer text"]


@pytest.mark.parametrize("column", ["id", "at", "at.xy", "at.z", "name", "dotted.name"])
@pytest.mark.parametrize("kind", ["h5", "npy"])
def test_one_column_of_a_table(tmp_path, column, kind):
    table = filled(NESTED)
    path = tmp_path / f"a.{kind}"
    if kind == "h5":
        write_h5(path, STORAGES["shuffled"], table=table)
    else:
        np.save(path, table)
    expected = table["at"][column[3:]] if column.startswith("at.") else table[column]
    assert_reads_as(path, f"table.{column}", expected)


@pytest.mark.parametrize("storage", STORAGES)
def test_table_whose_columns_are_stored_out_of_order(tmp_path, storage):
    inner = np.dtype({"names": ["p", "q"], "formats": ["i2", "i2"], "offsets": [2, 0]})
    table = np.zeros(9, {"names": ["a", "b", "c"], "formats": ["i4", inner, "i4"], "offsets": [8, 4, 0]})
    table["a"] = 1
    table["b"]["p"] = 2
    table["b"]["q"] = 3
    table["c"] = 4
    path = write_h5(tmp_path / "a.h5", STORAGES[storage], table=table)
    dataset = HDF5Dataset(path)
    with h5py.File(path) as file:
        array = file["table"]
        array.astype([("c", "i8"), ("b", [("q", "i8"), ("p", "i8")]), ("a", "i8")])[...]
        assert dataset[0]["table"] == {"a": 1, "b": {"p": 2, "q": 3}, "c": 4}


def test_narrow_column_of_a_wide_table_is_read_in_pieces(tmp_path):
    table = np.zeros(100, [("label", "i4"), ("image", "u1", (2**17,))])
    table["label"] = np.arange(100)
    path = write_h5(tmp_path / "a.h5", {"compression": "gzip", "chunks": (7,)}, table=table)
    assert whole({"path": path, "rows": "3:"}, {"y": "table.label"})["y"].tolist() == list(range(3, 100))


def test_table_with_variable_length_and_reference_columns(tmp_path):
    columns = [("id", "i4"), ("name", h5py.string_dtype()), ("hits", h5py.vlen_dtype("i4"))]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = [(n, f"n{n}", np.arange(n, dtype="i4")) for n in range(4)]
        file["table"] = np.array(rows, columns)
        file["linked"] = np.array([(*row, file.ref) for row in rows], [*columns, ("to", h5py.ref_dtype)])
        expected = file["table"][...]
    assert_reads_as(tmp_path / "a.h5", "table", expected)
    assert_reads_as(tmp_path / "a.h5", "linked.hits", expected["hits"])
    with pytest.raises(DataError, match=r"column 'to' has type HDF5 reference.*'table\.column'"):
        HDF5Dataset(tmp_path / "a.h5", ["linked"])
    with pytest.raises(DataError, match=r"no column 'nam'.*'id', 'name', 'hits'"):
        HDF5Dataset(tmp_path / "a.h5", ["table.nam"])


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble], ids=str)
def test_types_that_torch_lacks(tmp_path, dtype):
    np.savez(tmp_path / "a.npz", x=np.zeros(3, dtype))
    with pytest.raises(DataError, match=r"a\.npz: field 'x'.*torch cannot hold"):
        HDF5Dataset(tmp_path / "a.npz")


@pytest.mark.parametrize("value", [5, h5py.Empty("f4")], ids=["scalar", "empty_dataspace"])
def test_arrays_without_rows_are_refused(tmp_path, value):
    with pytest.raises(DataError, match=r"field 'x'.*rows.*Leave it out"):
        HDF5Dataset(write_h5(tmp_path / "a.h5", x=value, y=[1]))


def test_rows_of_no_values(tmp_path):
    assert whole(write_h5(tmp_path / "a.h5", x=np.zeros((5, 0), "f4")))["x"].shape == (5, 0)


@pytest.mark.parametrize(
    ("left", "right", "promoted"),
    [("f4", "u1", torch.float32), (">i2", "u2", torch.int32), ("?", "i1", torch.int8), ("i4", "f4", torch.float64)],
)
def test_files_that_differ_in_type_and_storage(tmp_path, left, right, promoted):
    write_h5(tmp_path / "1.h5", x=np.array([0, 1], left))
    write_h5(tmp_path / "2.h5", STORAGES["shuffled"], x=np.array([2, 3], right))
    write_h5(tmp_path / "3.h5", STORAGES["lzf"], x=np.array([4, 5], right))
    np.savez(tmp_path / "4.npz", x=[])  # no rows, so its float64 has no say
    values = whole(tmp_path)["x"]
    assert (values.dtype, values.tolist()) == (promoted, [0, 1, 2, 3, 4, 5])


def test_variable_length_rows_are_promoted(tmp_path):
    write_h5(tmp_path / "1.h5", x=rows_of([1, 2], "u1"))
    write_h5(tmp_path / "2.h5", x=rows_of([3, 1], "f4"))
    assert {sample["x"].dtype for sample in HDF5Dataset(tmp_path)} == {np.dtype("f4")}
    assert whole(tmp_path)["x"].tolist() == [[1, 0, 0], [1, 2, 0], [1, 2, 3], [1, 0, 0]]


@pytest.mark.parametrize(("left", "right"), [("i8", "f4"), ("u8", "i1"), ("S2", "i4"), ("i4,i4", "i4")])
def test_types_that_no_type_holds_without_loss(tmp_path, left, right):
    write_h5(tmp_path / "1.h5", x=np.zeros(2, left))
    write_h5(tmp_path / "2.h5", x=np.zeros(2, right))
    with pytest.raises(DataError, match=r"2\.h5: field 'x'.*1\.h5.*without loss"):
        HDF5Dataset(tmp_path)
