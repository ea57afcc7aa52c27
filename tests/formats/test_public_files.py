"""Files from many writers, against what h5py or NumPy reads."""

import json

import h5py
import hdf5plugin  # noqa: F401 - so that h5py can read the expected values
import numpy as np
import pytest
from support import PUBLIC_DATA, needs_public_data
from support.cases import slow
from support.stored import assert_reads_as

from batchloom import DataError, HDF5Dataset, Loader

pytestmark = needs_public_data

FOLDER = PUBLIC_DATA / "public"
MANIFEST = json.loads((FOLDER / "manifest.json").read_text()) if FOLDER.is_dir() else []


def entries(readable):
    """A case for each field that torch can hold, or cannot. Only a file's first field is quick."""
    interpreted = ("mismatched_dim", "opaque_datetimes")  # these differ from what h5py reads
    cases = []
    files = set()
    for entry in MANIFEST:
        file = entry["file"]
        field = entry["field"]
        if (entry["kind"] != "other") != readable or field in interpreted:
            continue
        case = slow if file in files else pytest.param
        cases.append(case(FOLDER / file, field or "data", id=f"{file}:{field}"))
        files.add(file)
    return cases


def stored_values(path, field):
    if path.suffix == ".npy":
        return np.load(path)
    with np.load(path) if path.suffix == ".npz" else h5py.File(path) as file:
        return file[field][...]


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize(("path", "field"), entries(readable=True))
def test_array_equals_what_its_library_reads(path, field):
    assert_reads_as(path, field, stored_values(path, field))


@pytest.mark.parametrize(("path", "field"), entries(readable=False))
def test_type_that_torch_lacks_is_named(path, field):
    with pytest.raises(DataError, match="torch cannot hold") as error:
        HDF5Dataset(path, [field])
    assert path.name in str(error.value)
    assert field in str(error.value)


@pytest.mark.parametrize(
    ("file", "field", "cause"),
    [
        ("hdf5-tools/tfilters.h5", "external", "is missing"),
        ("hdf5-tools/tfilters.h5", "myfilter", "not installed"),
        ("hdf5-tools/h5diff_extlink_src.h5", "ext_link_noexist1", "is missing"),
        ("hdf5-tools/h5diff_extlink_src.h5", "ext_link_noexist2", "is missing"),
        ("rhdf5/h5ex_filters.h5", "VBZ", "not installed"),
        ("pytables/float.h5", "quadprecision", "cannot"),
        ("numpy/py3-objarr.npz", "x", "pickle"),
    ],
)
def test_unreadable_field_is_refused_on_opening(file, field, cause):
    with pytest.raises(DataError, match=cause) as error:
        HDF5Dataset(FOLDER / file, [field])
    assert file in str(error.value)
    assert field in str(error.value)


def test_conventions_in_public_files():
    times = FOLDER / "pyfive/opaque_datetime.hdf5"
    assert_reads_as(times, "opaque_datetimes", stored_values(times, "opaque_datetimes").view("i8"))
    shadowed = FOLDER / "pyfive/h5netcdf_test.hdf5"
    [sample] = HDF5Dataset(shadowed, ["mismatched_dim"], row_axis=None)
    assert sample["mismatched_dim"] == stored_values(shadowed, "_nc4_non_coord_mismatched_dim")
    cells = FOLDER / "anndata/adata.h5ad"  # of version 0.7, which stored categories apart from their codes
    names = stored_values(cells, "obs/__categories/obs_cat")
    assert HDF5Dataset(cells, {"y": "obs/obs_cat"}).categories == {"y": [name.decode() for name in names]}


def test_caffes_own_samples():
    listing = PUBLIC_DATA / "caffe" / "local_list.txt"
    batches = list(Loader(HDF5Dataset(listing, ["data", "label"]), batch_size=6, shuffle=False))
    labels = [batch["label"].flatten().tolist() for batch in batches]
    assert labels == [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 1, 2], [3, 4, 5, 6, 7, 8], [9, 10]]
    assert batches[2]["data"][:, 0, 0, 0].tolist() == [240 * row for row in range(12, 18)]
