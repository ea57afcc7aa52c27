"""What a file says about itself, judged by the library that wrote it."""

import pickle

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support.matlab import matlab_file, write_array, write_cells

import batchloom
from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader, NPZDataset
from batchloom.formats.views import SlicedArray
from batchloom.io.store import Store
from batchloom.reading.direct import read_request
from batchloom.reading.field import Field, Request

pytestmark = pytest.mark.filterwarnings("error:.*(decode|netCDF dimension)")


def everything(dataset, **options):
    """Each key's values in the order of the source, read in a shuffled epoch."""
    batches = list(Loader(dataset, batch_size=16, return_index=True, **options))
    order = np.concatenate([batch["index"] for batch in batches]).argsort()
    assert len(order) == len(dataset)
    return {key: np.concatenate([batch[key] for batch in batches])[order] for key in batches[0]}


def answer(request):
    with Store() as store:
        return read_request(request, store)


# netCDF


def write_netcdf(path, values, dtype, fill=None, **attributes):
    with netCDF4.Dataset(path, "w") as file:
        axes = [file.createDimension(f"axis{number}", length).name for number, length in enumerate(values.shape)]
        variable = file.createVariable("v", dtype, axes, zlib=True, fill_value=fill)
        variable.setncatts(attributes)
        variable[...] = values
    return path


def netcdf_values(*paths):
    parts = []
    for path in paths:
        with netCDF4.Dataset(path) as file:
            parts.append(file["v"][...].astype("f8").filled(np.nan))
    return np.concatenate(parts)


def temperatures(seed, width=6):
    rng = np.random.default_rng(seed)
    return np.ma.array(rng.uniform(270, 290, (9, width)), mask=rng.random((9, width)) < 0.2)


@pytest.fixture(params=[6, 5000], ids=["short rows", "long rows"])
def years(request, tmp_path):
    width = request.param
    return [
        write_netcdf(tmp_path / "1.nc", temperatures(1, width), "i2", -32767, scale_factor=0.001, add_offset=270.0),
        write_netcdf(tmp_path / "2.nc", temperatures(2, width), "i2", 99, scale_factor=0.002, add_offset=290.0),
        write_netcdf(tmp_path / "3.nc", temperatures(3, width), "f4", 1e20),
    ]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_file_is_unpacked_by_its_own_numbers(years, count):
    got = everything(HDF5Dataset(years[:count], decode=True))
    assert list(got) == ["v", "index"] and got["v"].dtype == np.float32
    np.testing.assert_array_equal(got["v"], netcdf_values(*years[:count]).astype("f4"))


def test_any_request_and_view_is_unpacked(years):
    expected = netcdf_values(*years).astype("f4")
    field = pickle.loads(pickle.dumps(batchloom.open_field(years, "v", decode=True)))
    rows = np.array([[26, 0, 9], [8, 8, 17]])
    np.testing.assert_array_equal(answer(field.rows(rows)), expected[rows])
    across_files = Request(field, np.array([7, 16]), 4, np.array([4, 2]))
    np.testing.assert_array_equal(answer(across_files), expected[[[7, 8, 9, 10], [16, 17, 17, 17]]])
    view = Field([SlicedArray(array, 1, 2, 5) for array in field.arrays])
    np.testing.assert_array_equal(answer(view.rows(rows)), expected[rows, 2:5])


@pytest.mark.parametrize(
    ("dtype", "fill", "attributes", "delivered"),
    [
        ("i1", -1, {"_Unsigned": "true", "scale_factor": 2.0}, "f4"),
        ("i4", None, {"missing_value": np.int32(-5), "add_offset": 0.5}, "f4"),
        ("f8", -999.0, {"scale_factor": 0.1}, "f8"),
        ("f4", None, {"missing_value": np.float32(1e20)}, "f4"),
    ],
    ids=["unsigned", "missing_value", "float64", "float32"],
)
def test_decoding_equals_netcdf4s(tmp_path, dtype, fill, attributes, delivered):
    path = write_netcdf(tmp_path / "a.nc", temperatures(0), dtype, fill, **attributes)
    got = everything(HDF5Dataset(path, decode=True))["v"]
    assert got.dtype == delivered and np.isnan(got).any()
    np.testing.assert_array_equal(got, netcdf_values(path).astype(delivered))


def test_ragged_rows_are_unpacked(tmp_path):
    paths = [write_netcdf(tmp_path / f"{n}.nc", temperatures(n, n), "i2", 0, scale_factor=n / 50) for n in (2, 3)]
    [batch] = Loader(HDF5Dataset(paths, row_axis=None, ragged="list", decode=True), shuffle=False)
    for got, path in zip(batch["v"], paths, strict=True):
        np.testing.assert_array_equal(got, netcdf_values(path).astype("f4"))


def test_left_out_it_warns_once_and_false_is_silent(years):
    with pytest.warns(UserWarning, match=r"1\.nc.*'v'.*scale_factor.*_FillValue.*decode=True") as caught:
        unset = HDF5Dataset(years[:2])
    assert len(caught) == 1
    stored = HDF5Dataset(years[:2], decode=False)
    with h5py.File(years[0]) as file:
        np.testing.assert_array_equal(everything(unset)["v"][:9], file["v"][...], strict=True)
    np.testing.assert_array_equal(everything(stored)["v"], everything(unset)["v"])
    assert stored.identity == unset.identity != HDF5Dataset(years[:2], decode=True).identity
    with pytest.raises(ValueError, match="decode='yes'"):
        HDF5Dataset(years, decode="yes")


def test_datamodule_warns_once_for_all_splits(years):
    with pytest.warns(UserWarning, match="decode") as caught:
        HDF5DataModule(train=years[0], val=years[1], test=years[2]).setup()
    assert len(caught) == 1
    data = HDF5DataModule(train=years[0], val=years[1], decode=True)
    data.setup("fit")
    np.testing.assert_array_equal(next(iter(data.val_dataloader()))["v"], netcdf_values(years[1]).astype("f4"))


def test_nan_as_the_fill_value_needs_no_warning(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", temperatures(0), "f4", np.nan)
    np.testing.assert_array_equal(everything(HDF5Dataset(path))["v"], netcdf_values(path))


@pytest.mark.parametrize(
    ("units", "calendar", "dtype", "first"),
    [
        ("hours since 1900-01-01 00:00:00.0", "gregorian", "i4", 1_000_000),
        ("seconds since 1970-01-01", "proleptic_gregorian", "i8", 1_700_000_000),
        ("days since 2000-1-1T06:30:15Z", "standard", "f8", -0.25),
        ("minutes since 1992-10-8 15:15:42.5 -06:00", "standard", "i2", 5),
        ("hours since 1-1-1 00:00:0.0", "standard", "f8", 17_500_000),
        ("days since 0001-01-01", "proleptic_gregorian", "i4", 730_000),
    ],
)
def test_times_are_nanoseconds_since_1970(tmp_path, units, calendar, dtype, first):
    counts = np.ma.array(first + np.arange(4), mask=[0, 0, 0, 1])
    path = write_netcdf(tmp_path / "a.nc", counts, dtype, -99, units=units, calendar=calendar)
    dates = [date.isoformat() for date in netCDF4.num2date(counts[:3].data, units, calendar)]
    expected = np.array([*dates, "NaT"], "M8[ns]").view("i8")
    np.testing.assert_array_equal(everything(HDF5Dataset(path, decode=True))["v"], expected, strict=True)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"units": "days since 2000-01-01", "calendar": "360_day"}, "calendar '360_day'"),
        ({"units": "months since 2000-01-01"}, "no fixed length"),
        ({"units": "days since 2000-13-01"}, "name no date"),
        ({"units": "days since 3000-01-01"}, "outside the years"),
        ({"scale_factor": [1.0, 2.0]}, "not one finite number"),
    ],
)
def test_what_cannot_be_decoded_is_named(tmp_path, attributes, cause):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("v", data=np.arange(3)).attrs.update(attributes)
    with pytest.raises(DataError, match=rf"a\.nc: field 'v'.*{cause}.*decode=False"):
        HDF5Dataset(tmp_path / "a.nc", decode=True)[0]


def test_dimensions_are_not_variables(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("sample", 3)
        file.createDimension("depth", 2)
        file.createVariable("depth", "f4", ("sample", "depth"))[...] = 5
    for fields in (None, ["depth"]):
        got = everything(HDF5Dataset(path, fields))
        assert list(got) == ["depth", "index"] and got["depth"].tolist() == [[5, 5]] * 3
    with pytest.warns(UserWarning, match="'sample' is a netCDF dimension"):
        assert len(HDF5Dataset(path, ["sample"])) == 3


# Sparse matrices and categories


def counts(seed, rows=300, columns=40):
    matrix = scipy.sparse.random(rows, columns, 0.2, "lil", "f4", random_state=seed)
    matrix[3] = 0
    return matrix.tocsr()


def write_cells_file(path, matrix, labels=None):
    obs = pd.DataFrame(index=[f"cell{number}" for number in range(matrix.shape[0])])
    if labels is not None:
        obs["kind"] = pd.Categorical(np.resize(np.array(labels, object), len(obs)))
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.AnnData(matrix, obs).write_h5ad(path, compression="gzip")
    return path


@pytest.mark.parametrize("options", [{}, {"memory_limit": "1MiB"}, {"shuffle": False}], ids=str)
def test_anndata_rows_are_dense(tmp_path, options):
    paths = [write_cells_file(tmp_path / f"{n}.h5ad", counts(n, 1500, 400)) for n in range(2)]
    expected = np.concatenate([anndata.read_h5ad(path).X.toarray() for path in paths])
    np.testing.assert_array_equal(everything(HDF5Dataset(paths, ["X"]), **options)["X"], expected, strict=True)


def test_sparse_rows_are_cached_sparse(tmp_path):
    matrix = scipy.sparse.eye(64, 200_000, dtype="f4", format="csr")
    loader = Loader(
        HDF5Dataset(write_cells_file(tmp_path / "a.h5ad", matrix), ["X"]), memory_limit="1MiB", batch_size=1
    )
    assert sum(float(batch["X"].sum()) for batch in loader) == 64
    field = batchloom.open_field(tmp_path / "a.h5ad", "X")
    assert field.shape == matrix.shape and field.held_bytes < 64 * 1024


def test_any_request_and_view_of_a_matrix(tmp_path):
    paths = [write_cells_file(tmp_path / f"{n}.h5ad", counts(n)) for n in range(2)]
    expected = np.concatenate([counts(n).toarray() for n in range(2)])
    field = pickle.loads(pickle.dumps(batchloom.open_field(paths, "X")))
    rows = np.array([[599, 3], [3, 300]])
    np.testing.assert_array_equal(answer(field.rows(rows)), expected[rows])
    runs = Request(field, np.array([298, 2]), 3, np.array([3, 1]))
    np.testing.assert_array_equal(answer(runs), expected[[[298, 299, 300], [2, 2, 2]]])
    view = Field([SlicedArray(array, 1, 7, 19) for array in field.arrays])
    np.testing.assert_array_equal(answer(view.rows(rows)), expected[rows, 7:19])
    whole = batchloom.open_field(paths, "X", row_axis=None)
    np.testing.assert_array_equal(answer(whole.rows([1]))[0], expected[300:])


def test_select_and_patches_of_a_matrix(tmp_path):
    path = write_cells_file(tmp_path / "a.h5ad", counts(0))
    genes = everything(HDF5Dataset(path, {"x": {"path": "X", "select": [30, 1, 2]}}))["x"]
    np.testing.assert_array_equal(genes, counts(0).toarray()[:, [30, 1, 2]])
    np.testing.assert_array_equal(
        everything(HDF5Dataset(path, ["X"], patch=[10]))["X"], counts(0).toarray().reshape(-1, 10)
    )


def test_sparse_and_dense_files_mix(tmp_path):
    paths = [
        write_cells_file(tmp_path / "1.h5ad", counts(1)),
        write_cells_file(tmp_path / "2.h5ad", counts(2).toarray()),
    ]
    expected = scipy.sparse.vstack([counts(1), counts(2)]).toarray()
    np.testing.assert_array_equal(everything(HDF5Dataset(paths, ["X"]))["X"], expected)


@pytest.mark.parametrize("compressed", [True, False])
def test_scipy_npz(tmp_path, compressed):
    scipy.sparse.save_npz(tmp_path / "csr.npz", counts(0), compressed)
    scipy.sparse.save_npz(tmp_path / "csc.npz", counts(0).tocsc(), compressed)
    expected = counts(0).toarray()
    np.testing.assert_array_equal(everything(NPZDataset(tmp_path / "csr.npz"))["data"], expected)
    np.testing.assert_array_equal(everything(NPZDataset(tmp_path / "csc.npz", ["x"], row_axis=1))["x"], expected.T)
    with pytest.raises(DataError, match=r"csc\.npz: field 'x'.*CSC.*row_axis=1"):
        NPZDataset(tmp_path / "csc.npz", ["x"])


def test_unsorted_and_repeated_entries_add_up_as_in_scipy(tmp_path):
    matrix = scipy.sparse.csr_matrix(([1, 2, 4, 8, 16], [2, 0, 2, 1, 0], [0, 3, 3, 5]), (3, 3))
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    np.testing.assert_array_equal(everything(NPZDataset(tmp_path / "a.npz"))["data"], matrix.toarray())


def test_10x_and_matlab_matrices(tmp_path):
    genes_by_cells = counts(0).T.tocsc()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for part, in_matlab in (("data", "data"), ("indices", "ir"), ("indptr", "jc")):
            file[f"matrix/{part}"] = file[f"m/{in_matlab}"] = getattr(genes_by_cells, part)
        file["matrix/shape"] = genes_by_cells.shape
        file["matrix/barcodes"] = np.arange(300).astype("S")
        file["m"].attrs["MATLAB_sparse"] = np.uint64(40)
    got = everything(HDF5Dataset(tmp_path / "a.h5", ["matrix", "m", "matrix/barcodes"]))
    np.testing.assert_array_equal(got["matrix"], counts(0).toarray())
    np.testing.assert_array_equal(got["m"], counts(0).toarray())


@pytest.mark.parametrize(
    ("part", "place", "value", "cause"),
    [
        ("indptr", 5, 10**6, "does not rise"),
        ("indptr", -1, 10**6, "counts 1000000 values"),
        ("indices", 0, 40, "row 0 names the place 40"),
        ("indices", 0, -1, "row 0 names the place -1"),
    ],
)
def test_broken_sparse_index(tmp_path, part, place, value, cause):
    with h5py.File(write_cells_file(tmp_path / "a.h5ad", counts(0)), "r+") as file:
        file["X"][part][place] = value
    with pytest.raises(DataError, match=rf"a\.h5ad: field 'X': its sparse index is broken.*{cause}.*again"):
        everything(HDF5Dataset(tmp_path / "a.h5ad", ["X"]))


def named(categories, codes):
    return [None if code == -1 else categories[code] for code in codes.tolist()]


def test_categoricals_get_codes_in_the_sorted_union(tmp_path):
    labels = [["T", "B", None], ["Mono", "T", "NK"]]
    paths = [write_cells_file(tmp_path / f"{n}.h5ad", counts(n, 6), labels[n]) for n in range(2)]
    dataset = HDF5Dataset(paths, {"y": "obs/kind", "name": "obs/_index"})
    assert dataset.categories == {"y": ["B", "Mono", "NK", "T"]}
    got = everything(dataset)
    assert named(dataset.categories["y"], got["y"]) == 2 * labels[0] + 2 * labels[1]
    assert got["name"][7] == "cell1"
    one = anndata.read_h5ad(paths[0]).obs["kind"].cat
    assert batchloom.open_field(paths[0], "obs/kind").categories == list(one.categories)
    np.testing.assert_array_equal(everything(HDF5Dataset(paths[0], ["obs/kind"]))["obs/kind"], one.codes, strict=True)


def test_a_missing_category_is_no_class_to_balance(tmp_path):
    path = write_cells_file(tmp_path / "a.h5ad", counts(0, 40), ["B", "B", "T", None])
    data = HDF5DataModule(train=path, fields={"y": "obs/kind"}, balance="y", batch_size=40)
    assert sorted(next(iter(data.train_dataloader()))["y"].tolist()) == [0] * 20 + [1] * 20


def test_a_union_too_large_for_the_stored_type(tmp_path):
    labels = [[f"{letter}{number:03}" for number in range(100)] for letter in "ab"]
    paths = [write_cells_file(tmp_path / f"{n}.h5ad", counts(n, 100), labels[n]) for n in range(2)]
    assert everything(HDF5Dataset(paths, {"y": "obs/kind"}))["y"].tolist() == list(range(200))


def test_every_split_has_the_codes_of_training(tmp_path):
    train = write_cells_file(tmp_path / "train.h5ad", counts(0, 6), ["B", "T"])
    val = write_cells_file(tmp_path / "val.h5ad", counts(1, 6), ["T", "A"])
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
    assert got["both"].tolist() == [[1, 0], [2, 1]] and got["a"].tolist() == [0, 1]


def test_enum_columns(tmp_path):
    for number, members in enumerate([{"a": 0, "b": 1}, {"b": 0, "c": 1}]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["t"] = np.array([(0,), (1,)], [("y", h5py.enum_dtype(members, "i1"))])
    assert everything(HDF5Dataset(tmp_path, ["t.y"]))["t.y"].tolist() == [0, 1, 1, 2]
    with pytest.warns(UserWarning, match="enum column"):
        HDF5Dataset(tmp_path, ["t"])


def test_codes_do_not_mix_with_plain_numbers(tmp_path):
    write_enum(tmp_path / "1.nc", {"rain": 0}, [0])
    with h5py.File(tmp_path / "2.h5", "w") as file:
        file["y"] = np.zeros(2, "u1")
    with pytest.warns(UserWarning, match=r"2\.h5.*no names"):
        assert HDF5Dataset(tmp_path, ["y"]).categories == {}


# MATLAB and references

TRIALS = [np.arange(3.0 * length).reshape(3, length) + length for length in (400, 2, 700)]


@pytest.mark.parametrize(("shape", "row_axis"), [((4, 1), 0), ((1, 4), 1)])
def test_cells_are_the_arrays_that_they_point_to(tmp_path, shape, row_axis):
    with matlab_file(tmp_path / "a.mat") as file:
        write_cells(file, "trials", [*TRIALS, np.zeros((0, 0))], shape)
        write_cells(file, "subjects/name", ["Åsa", "", "😀", "x"], shape)
        write_cells(file, "subjects/age", [np.full((1, 1), age, "u1") for age in (4, 5, 6, 7)], shape)
    fields = ["trials", "subjects/name", "subjects/age"]
    [batch] = Loader(HDF5Dataset(tmp_path / "a.mat", fields, row_axis=row_axis, ragged="list"), shuffle=False)
    for got, expected in zip(batch["trials"], [*TRIALS, np.zeros((0, 0))], strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    assert batch["subjects/name"] == ["Åsa", "", "😀", "x"]
    assert batch["subjects/age"].flatten().tolist() == [4, 5, 6, 7]
    [padded] = Loader(HDF5Dataset(tmp_path / "a.mat", ["trials"], row_axis=row_axis), shuffle=False)
    assert padded["trials_shapes"].tolist() == [[3, 400], [3, 2], [3, 700], [0, 0]]


def test_select_patches_and_conditions_reach_into_cells(tmp_path):
    with matlab_file(path := tmp_path / "a.mat") as file:
        write_cells(file, "x", TRIALS, (1, 3))
        write_cells(file, "name", ["a", "b", "a"], (1, 3))
    chosen = {"path": path, "where": "name == a"}
    got = everything(HDF5Dataset(path, {"x": {"path": "x", "select": "1, :2"}}, row_axis=1))
    np.testing.assert_array_equal(got["x"], [trial[1, :2] for trial in TRIALS])
    patches = everything(HDF5Dataset(chosen, ["x"], row_axis=1, patch=[100]))["x"]
    np.testing.assert_array_equal(patches, np.split(np.hstack(TRIALS[::2]), 11, 1))
    [window, _] = HDF5Dataset(path, ["name"], row_axis=1, window=2, window_axis=1)
    assert window["name"] == ["a", "b"]


def test_rows_of_several_cells(tmp_path):
    with matlab_file(tmp_path / "a.mat") as file:
        write_cells(file, "pairs", [*TRIALS, TRIALS[0].astype("f4")], (2, 2))
    [batch] = Loader(HDF5Dataset(tmp_path / "a.mat", ragged="list"), shuffle=False)
    np.testing.assert_array_equal(batch["pairs"][1][0], TRIALS[2])
    np.testing.assert_array_equal(batch["pairs"][1][1], TRIALS[0], strict=True)


def test_a_field_of_the_struct_in_each_cell(tmp_path):
    with matlab_file(tmp_path / "a.mat") as file:
        write_cells(file, "runs", [{"signal": trial} for trial in TRIALS], (3, 1))
    for path in ("runs/signal", "runs.signal"):
        np.testing.assert_array_equal(HDF5Dataset(tmp_path / "a.mat", {"x": path})[2]["x"], TRIALS[2])
    with pytest.raises(DataError, match=r"element 0 is a struct or group of 'signal'.*'runs/name'"):
        HDF5Dataset(tmp_path / "a.mat", ["runs"])


def test_empty_arrays_are_empty_and_plain_text_is_as_stored(tmp_path):
    with matlab_file(tmp_path / "a.mat") as file:
        write_array(file, "none", np.zeros((3, 0), "f4"))
        write_array(file, "word", "abc")
    got = everything(HDF5Dataset(tmp_path / "a.mat"))
    assert got["none"].shape == (3, 0) and got["none"].dtype == np.float32
    assert got["word"].ravel().tolist() == [97, 98, 99]


def test_bad_references_are_named_at_set_up(tmp_path):
    with matlab_file(tmp_path / "a.mat") as file:
        handle = file.create_dataset("label", data=np.uint32([[0xDD000000, 2, 1, 1, 1, 1]]))
        handle.attrs.update(MATLAB_class=np.bytes_("string"), MATLAB_object_decode=3)
        file.create_dataset("objects", data=[handle.ref], dtype=h5py.ref_dtype)
        file.create_dataset("unset", (2,), h5py.ref_dtype)
        write_cells(file, "mixed", ["a", TRIALS[0]], (2, 1))
        loop = file.create_dataset("loop", (1,), h5py.ref_dtype)
        loop[0] = loop.ref
        deleted = write_cells(file, "deleted", TRIALS, (3, 1))
        del file[file[deleted[1, 0]].name]
    causes = {
        "label": "MATLAB object of class 'string'",
        "objects": "element 0 is a handle",
        "unset": "element 0 is a dangling reference",
        "deleted": "element 1 is a dangling reference",
        "mixed": "element 1 is an array, but others are text",
        "loop": "itself an array of references",
    }
    for field, cause in causes.items():
        with pytest.raises(DataError, match=rf"a\.mat: field '{field}'.*{cause}"):
            HDF5Dataset(tmp_path / "a.mat", [field])


# Times and opaque bytes


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_times_and_opaque_bytes_in_npz(tmp_path, save):
    when = np.array(["2020-01-01", "NaT", "1969-12-31"], ">M8[D]")
    raw = np.arange(24, dtype="u1").reshape(3, 2, 4)
    table = np.zeros(3, [("n", "u1"), ("wait", "m8[ms]"), ("tag", "V4")])
    table["wait"] = [5, -6, 7]
    table["tag"] = raw[:, 0].copy().view("V4")[:, 0]
    save(tmp_path / "a.npz", when=when, raw=np.asfortranarray(raw.view("V4")[..., 0]), table=table)
    fields = ["when", "raw", "table", "table.wait", "table.tag"]
    [batch] = Loader(NPZDataset(tmp_path / "a.npz", fields), shuffle=False)
    assert batch["when"].tolist() == when.astype("i8").tolist()
    assert batch["raw"].tolist() == raw.tolist()
    assert batch["table"]["wait"].tolist() == batch["table.wait"].tolist() == [5, -6, 7]
    assert batch["table"]["tag"].tolist() == batch["table.tag"].tolist() == raw[:, 0].tolist()


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip", "shuffle": True}, {"maxshape": (None,)}], ids=str)
def test_times_and_opaque_bytes_in_hdf5(tmp_path, storage):
    when = np.arange(5).astype("M8[s]")
    raw = np.arange(15, dtype="u1").reshape(5, 3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("when", data=when.astype(h5py.opaque_dtype(when.dtype)), **storage)
        file.create_dataset("raw", data=raw.view("V3")[:, 0], **storage)
        file.attrs["key"] = np.void(b"\1\0")
    got = everything(HDF5Dataset(tmp_path / "a.h5", ["when", "raw", "@key"]))
    assert got["when"].tolist() == list(range(5)) and got["raw"].tolist() == raw.tolist()
    assert got["@key"].tolist() == [[1, 0]] * 5


def test_times_in_different_units_do_not_mix(tmp_path):
    for unit in ("s", "ms"):
        np.save(tmp_path / f"{unit}.npy", np.zeros(2, f"M8[{unit}]"))
    with pytest.raises(DataError, match=r"datetime64\[s\].*datetime64\[ms\]"):
        NPZDataset(tmp_path)
