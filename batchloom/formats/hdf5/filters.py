"""HDF5's filters, and which of them the kernel can undo."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import h5py

from batchloom.formats.hdf5.library import NeedsH5py
from batchloom.kernel.tables import COMPRESSORS, MAX_STEPS, DecodeStep
from batchloom.storage.files import Unreadable

# Both tables are by the id that HDF5 has registered for a filter.
FILTER_NAMES = {
    1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 5: "n-bit", 6: "scale-offset", 307: "bzip2",
    32000: "lzf", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", 32015: "Zstandard", 32026: "Blosc2",
}  # fmt: skip
_DECODE_STEPS = {
    1: DecodeStep.ZLIB, 2: DecodeStep.SHUFFLE, 3: DecodeStep.FLETCHER32,
    32000: DecodeStep.LZF, 32001: DecodeStep.BLOSC, 32004: DecodeStep.LZ4, 32015: DecodeStep.ZSTD,
    32008: DecodeStep.BITSHUFFLE, 32026: DecodeStep.BLOSC2,
}  # fmt: skip

# The positions of parameters, and their values.
_BLOSC_SHUFFLE, _BLOSC_COMPRESSOR = 5, 6  # also for Blosc2
_SNAPPY = 3  # the one compressor that numcodecs is built without
_BLOSC2_SHUFFLES = (0, 1, 2, 4)  # none, bytes, bits and truncation
_BLOSC2_COMPRESSORS = (0, 1, 2, 4, 5)  # blosclz, lz4, lz4hc, zlib and zstd
_BITSHUFFLE_WIDTH, _BITSHUFFLE_BLOCK, _BITSHUFFLE_COMPRESSOR = 2, 3, 4
_BITSHUFFLE_STEPS = {2: DecodeStep.BITSHUFFLE_LZ4, 3: DecodeStep.BITSHUFFLE_ZSTD}


class Filter(NamedTuple):
    """One filter that an array's chunks went through when they were written."""

    id: int
    parameters: tuple[int, ...]
    name: str

    @property
    def step(self) -> DecodeStep:
        """The kernel's step that undoes it. Only for a filter that has passed `check_decodable_by_kernel`."""
        step = _DECODE_STEPS[self.id]
        if step == DecodeStep.BITSHUFFLE:
            return _BITSHUFFLE_STEPS.get(self.parameter(_BITSHUFFLE_COMPRESSOR), step)
        return step

    def parameter(self, position: int) -> int:
        """0 for one that the writer left out."""
        return self.parameters[position] if position < len(self.parameters) else 0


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
        if not _kernel_knows(hdf5_filter, element_bytes):
            raise NeedsH5py(f"the {hdf5_filter.name} filter")
        # HDF5 gives the shuffle of variable-length data no width, and then skips it. The index shows if it did.
        has_shuffle_width = hdf5_filter.step == DecodeStep.SHUFFLE and len(hdf5_filter.parameters) > 0
        if has_shuffle_width and hdf5_filter.parameters[0] != element_bytes:
            raise NeedsH5py("a shuffle of another width than its type's")

    compressors = [hdf5_filter for hdf5_filter in filters if hdf5_filter.step in COMPRESSORS]
    if len(compressors) > 1:
        raise NeedsH5py("two compressors in turn")
    if sum(hdf5_filter.step == DecodeStep.BITSHUFFLE for hdf5_filter in filters) > 1:
        raise NeedsH5py("two bitshuffles in turn")
    if len(filters) > MAX_STEPS:
        raise NeedsH5py(f"more than {MAX_STEPS} filters")


def _kernel_knows(hdf5_filter: Filter, element_bytes: int) -> bool:
    step = _DECODE_STEPS.get(hdf5_filter.id)
    if step == DecodeStep.BLOSC:
        return hdf5_filter.parameter(_BLOSC_COMPRESSOR) != _SNAPPY
    if step == DecodeStep.BLOSC2:
        knows_shuffle = hdf5_filter.parameter(_BLOSC_SHUFFLE) in _BLOSC2_SHUFFLES
        return knows_shuffle and hdf5_filter.parameter(_BLOSC_COMPRESSOR) in _BLOSC2_COMPRESSORS
    if step == DecodeStep.BITSHUFFLE:
        return hdf5_filter.parameter(_BITSHUFFLE_WIDTH) == element_bytes
    return step is not None


def plan_parameter(filters: Iterable[Filter]) -> int:
    """What the kernel must be told of these filters, since their chunks do not say."""
    return next((each.parameter(_BITSHUFFLE_BLOCK) for each in filters if each.step == DecodeStep.BITSHUFFLE), 0)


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
