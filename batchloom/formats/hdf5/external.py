"""HDF5 arrays with external storage, whose bytes lie in raw files."""

import os

from h5py import h5d

from batchloom.formats.hdf5.h5py_array import H5pyArray
from batchloom.storage.files import File, Unreadable


def describe_external_array(file: File, name: str, dataset: h5d.DatasetID) -> H5pyArray:
    """Check each raw file first, since HDF5 would pad a short one with zeros."""
    creation = dataset.get_create_plist()
    remaining_bytes = dataset.get_space().get_simple_extent_npoints() * dataset.get_type().get_size()
    sources = []
    folder = ""  # where the names of the raw files start
    for number in range(creation.get_external_count()):
        if remaining_bytes <= 0:
            break
        encoded_name, offset, size = creation.get_external(number)
        source_name = os.fsdecode(encoded_name)
        path = find_source_file(file, source_name, "HDF5_EXTFILE_PREFIX")
        source = File.at(path)
        if not path.endswith(source_name):
            raise Unreadable(f"its data is kept in {source_name!r}, which is missing. Restore that file")
        if source.size < offset + min(size, remaining_bytes):
            raise Unreadable(f"its data is kept in {source.path}, which is truncated. Restore that file")

        if not folder:
            folder = path.removesuffix(source_name)
        sources.append(source)
        remaining_bytes -= size

    return H5pyArray(
        file, name, dataset, reason="external storage", sources=tuple(sources), external_folder=os.fsencode(folder)
    )


def find_source_file(file: File, name: str, prefix_variable: str) -> str:
    """The path of a file that `file` refers to by `name`. An environment variable may list folders to try first."""
    own_folder = os.path.dirname(file.path)
    real_folder = os.path.dirname(os.path.realpath(file.path))
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", own_folder).split(os.pathsep)
    folders = [*filter(None, prefixes), own_folder, os.getcwd(), real_folder]

    has_moved = os.path.isabs(name) and not os.path.exists(name)
    name_in_folder = os.path.basename(name) if has_moved else name
    for folder in folders:
        path = os.path.join(folder, name_in_folder)
        if os.path.isfile(path):
            return path
    raise Unreadable(f"its data is kept in {name!r}, which is missing. Put that file beside this one")
