"""netCDF's packed values, times and dimensions, judged by netCDF4."""

import pickle

import h5py
import netCDF4
import numpy as np
import pytest
from support.conventions import answer, everything

import batchloom
from batchloom import DataError, HDF5DataModule, HDF5Dataset, Loader
from batchloom.formats.views import SlicedArray
from batchloom.reading.field import Field, Request

pytestmark = pytest.mark.filterwarnings("error:.*(decode|netCDF dimension)")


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
    assert list(got) == ["v", "index"]
    assert got["v"].dtype == np.float32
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
    assert got.dtype == delivered
    assert np.isnan(got).any()
    np.testing.assert_array_equal(got, netcdf_values(path).astype(delivered))


def test_ragged_rows_are_unpacked(tmp_path):
    paths = [write_netcdf(tmp_path / f"{n}.nc", temperatures(n, n), "i2", 0, scale_factor=n / 50) for n in (2, 3)]
    [batch] = Loader(HDF5Dataset(paths, row_axis=None, ragged="list", decode=True), shuffle=False)
    for got, path in zip(batch["v"], paths, strict=True):
        np.testing.assert_array_equal(got, netcdf_values(path).astype("f4"))


def test_it_decodes_unless_told_not_to(years):
    data = HDF5DataModule(train=years[0], val=years[1])
    np.testing.assert_array_equal(next(iter(data.val_dataloader()))["v"], netcdf_values(years[1]).astype("f4"))
    stored = HDF5Dataset(years[:2], decode=False)
    with h5py.File(years[0]) as file:
        np.testing.assert_array_equal(everything(stored)["v"][:9], file["v"][...], strict=True)
    assert stored.identity != HDF5Dataset(years[:2]).identity == HDF5Dataset(years[:2], decode=True).identity
    with pytest.raises(ValueError, match="decode='yes'"):
        HDF5Dataset(years, decode="yes")


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u1", "i2", "u2", "i4"])
def test_default_fill_values_are_gaps(tmp_path, dtype):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 3)
        variable = file.createVariable("v", dtype, ("time",))
        if dtype[0] != "f":
            variable.scale_factor = 0.5
        variable[:] = np.ma.array([4.0, 0, 6], mask=[False, True, False])
    np.testing.assert_array_equal(everything(HDF5Dataset(tmp_path / "a.nc"))["v"], [4, np.nan, 6])


def test_integers_with_only_a_fill_value_stay_exact(tmp_path):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["id"], file["unsigned"] = np.int64([2**53 + 1, -1]), np.int32([-3, 5])
        file["id"].attrs["_FillValue"] = -1
        file["unsigned"].attrs["_Unsigned"] = "true"
    got = everything(HDF5Dataset(tmp_path / "a.nc"))
    assert got["id"].tolist() == [2**53 + 1, -1]
    assert got["unsigned"].tolist() == [2**32 - 3, 5]


def test_plain_integers_beside_packed_ones_have_gaps_too(tmp_path):
    for name, attributes in {"1.nc": {}, "2.nc": {"scale_factor": 0.5}}.items():
        with h5py.File(tmp_path / name, "w") as file:
            file["v"] = np.int16([4, -9])
            file["v"].attrs.update(attributes, _FillValue=-9)
    np.testing.assert_array_equal(everything(HDF5Dataset(tmp_path))["v"], [4, np.nan, 2, np.nan])


def test_where_compares_times_with_dates(tmp_path):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["time"] = np.arange(5)
        file["time"].attrs["units"] = "days since 2020-01-01"
    assert len(HDF5Dataset({"path": tmp_path, "where": "time >= 2020-01-04"})) == 2
    assert len(HDF5Dataset({"path": tmp_path, "where": "time >= 3"}, decode=False)) == 2
    with pytest.raises(DataError, match="Give a date"):
        HDF5Dataset({"path": tmp_path, "where": "time >= 3"})


def test_nan_as_the_fill_value_needs_no_warning(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", temperatures(0), "f4", np.nan)
    np.testing.assert_array_equal(everything(HDF5Dataset(path))["v"], netcdf_values(path))


@pytest.mark.parametrize(
    ("units", "calendar", "dtype", "first"),
    [
        pytest.param("hours since 1900-01-01 00:00:00.0", "gregorian", "i4", 1_000_000, id="hours"),
        pytest.param("seconds since 1970-01-01", "proleptic_gregorian", "i8", 1_700_000_000, id="seconds"),
        pytest.param("days since 2000-1-1T06:30:15Z", "standard", "f8", -0.25, id="fractional_days"),
        pytest.param("minutes since 1992-10-8 15:15:42.5 -06:00", "standard", "i2", 5, id="time_zone"),
        pytest.param("hours since 1-1-1 00:00:0.0", "standard", "f8", 17_500_000, id="julian_origin"),
        pytest.param("days since 0001-01-01", "proleptic_gregorian", "i4", 730_000, id="proleptic_origin"),
    ],
)
def test_times_are_nanoseconds_since_1970(tmp_path, units, calendar, dtype, first):
    counts = np.ma.array(first + np.arange(4), mask=[0, 0, 0, 1])
    path = write_netcdf(tmp_path / "a.nc", counts, dtype, -99, units=units, calendar=calendar)
    dates = [date.isoformat() for date in netCDF4.num2date(counts[:3].data, units, calendar)]
    expected = np.array([*dates, "NaT"], "M8[ns]").view("i8")
    np.testing.assert_array_equal(everything(HDF5Dataset(path, decode=True))["v"], expected, strict=True)


@pytest.mark.parametrize(
    ("units", "count", "time"),
    [
        pytest.param("hours since 2000-01-01 6", 1, "2000-01-01T07", id="hour_without_minutes"),
        pytest.param("ns since 2000-01-01 00:00:00.000000001", 2, "2000-01-01T00:00:00.000000003", id="nanoseconds"),
        pytest.param("days since 2000", 1, "2000-01-02", id="only_a_year"),
        # That day is 1500-03-10 in NumPy's calendar, which has 73,049 days in the next two centuries.
        pytest.param("days since 1500-02-29", 73_049, "1700-03-10", id="julian_leap_day"),
    ],
)
def test_every_part_of_an_origin_counts(tmp_path, units, count, time):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("v", data=[count]).attrs["units"] = units
    assert HDF5Dataset(tmp_path / "a.nc")[0]["v"] == np.datetime64(time, "ns").astype("i8")


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        pytest.param(
            {"units": "days since 2000-01-01", "calendar": "360_day"}, "calendar '360_day'", id="other_calendar"
        ),
        pytest.param({"units": "months since 2000-01-01"}, "no fixed length", id="months"),
        pytest.param({"units": "days since 2000-13-01"}, "name no date", id="no_date"),
        pytest.param({"units": "days since 0000-01-01"}, "no year 0", id="year_zero"),
        pytest.param({"units": "days since 3000-01-01"}, "outside the years", id="too_far_ahead"),
        pytest.param({"scale_factor": [1.0, 2.0]}, "not one finite number", id="two_scale_factors"),
    ],
)
def test_what_cannot_be_decoded_is_named(tmp_path, attributes, cause):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("v", data=np.arange(3)).attrs.update(attributes)
    with pytest.raises(DataError, match=rf"a\.nc: field 'v'.*{cause}.*decode=False"):
        HDF5Dataset(tmp_path / "a.nc", decode=True)[0]


def test_dimensions_are_not_variables(tmp_path):
    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("sample", 3)
        file.createDimension("depth", 2)
        file.createVariable("depth", "f4", ("sample", "depth"))[...] = 5
    for fields in (None, ["depth"]):
        got = everything(HDF5Dataset(path, fields))
        assert list(got) == ["depth", "index"]
        assert got["depth"].tolist() == [[5, 5]] * 3
    with pytest.raises(DataError, match="'sample': it is a netCDF dimension"):
        HDF5Dataset(path, ["sample"])
