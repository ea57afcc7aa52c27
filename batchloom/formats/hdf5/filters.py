"""HDF5's filters, and which of them the kernel can undo."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import h5py

from batchloom.formats.hdf5.library import NeedsH5py
from batchloom.io.files import Unreadable
from batchloom.kernel.tables import COMPRESSORS, MAX_STEPS, DecodeStep

# Both tables are by the id that HDF5 has registered for a filter.
FILTER_NAMES = {
    1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 5: "n-bit", 6: "scale-offset", 307: "bzip2",
    32000: "lzf", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", 32015: "Zstandard", 32026: "Blosc2",
}  # fmt: skip
_DECODE_STEPS = {
    1: DecodeStep.ZLIB, 2: DecodeStep.SHUFFLE, 3: DecodeStep.FLETCHER32,
    32000: DecodeStep.LZF, 32001: DecodeStep.BLOSC, 32004: DecodeStep.LZ4, 32015: DecodeStep.ZSTD,
}  # fmt: skip
_BLOSC_COMPRESSOR_PARAMETER = 6  # which of Blosc's parameters names its inner compressor
_BLOSC_SNAPPY = 3  # the one that numcodecs is built without


class Filter(NamedTuple):
    """One filter that an array's chunks went through when they were written."""

    id: int
    parameters: tuple[int, ...]
    name: str

    @property
    def step(self) -> DecodeStep:
        """The kernel's step that undoes it. Only for a filter that has passed `check_decodable_by_kernel`."""
        return _DECODE_STEPS[self.id]


def filters_of(creation: h5py.h5p.PropDCID) -> tuple[Filter, ...]:
    """The filters in an array's creation properties, in the order that the writer applied them."""
    filters = []
    for position in range(creation.get_nfilters()):
        filter_id, _flags, parameters, stored_name = creation.get_filter(position)
        filters.append(Filter(filter_id, tuple(parameters), _filter_name(filter_id, stored_name)))
    return tuple(filters)


def _filter_name(filter_id: int, stored_name: bytes) -> str:
    if filter_id in FILTER_NAMES:
        return FILTER_NAMES[filter_id]
    name, _, _remark = stored_name.decode("ascii", "replace").partition(";")
    return name or f"number {filter_id}"


def check_decodable_by_kernel(filters: tuple[Filter, ...], element_bytes: int) -> None:
    """Raise `NeedsH5py` unless the kernel can undo these filters."""
    for hdf5_filter in filters:
        if not _kernel_knows(hdf5_filter):
            raise NeedsH5py(f"the {hdf5_filter.name} filter")
        # HDF5 gives the shuffle of variable-length data no width, and then skips it. The index shows if it did.
        has_shuffle_width = hdf5_filter.step == DecodeStep.SHUFFLE and len(hdf5_filter.parameters) > 0
        if has_shuffle_width and hdf5_filter.parameters[0] != element_bytes:
            raise NeedsH5py("a shuffle of another width than its type's")

    compressors = [hdf5_filter for hdf5_filter in filters if hdf5_filter.step in COMPRESSORS]
    if len(compressors) > 1:
        raise NeedsH5py("two compressors in turn")
    if len(filters) > MAX_STEPS:
        raise NeedsH5py(f"more than {MAX_STEPS} filters")


def _kernel_knows(hdf5_filter: Filter) -> bool:
    step = _DECODE_STEPS.get(hdf5_filter.id)
    if step == DecodeStep.BLOSC and len(hdf5_filter.parameters) > _BLOSC_COMPRESSOR_PARAMETER:
        return hdf5_filter.parameters[_BLOSC_COMPRESSOR_PARAMETER] != _BLOSC_SNAPPY
    return step is not None


def load_filter(filter_id: int) -> bool:
    """Make a filter available to the HDF5 library if it is installed, and return whether it is."""
    if not h5py.h5z.filter_avail(filter_id):
        with contextlib.suppress(ImportError):
            import hdf5plugin  # noqa: F401 - importing registers its filters
    return bool(h5py.h5z.filter_avail(filter_id))


def check_installed(filters: Iterable[Filter]) -> None:
    """Raise `Unreadable` unless the HDF5 library can undo these filters."""
    for hdf5_filter in filters:
        if not load_filter(hdf5_filter.id):
            raise Unreadable(
                f"it needs the HDF5 filter {hdf5_filter.name!r} (id {hdf5_filter.id}), which is not installed. "
                "`pip install hdf5plugin` brings the common ones; for others, set HDF5_PLUGIN_PATH"
            )
