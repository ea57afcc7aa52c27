"""HDF5's filters, and which of them the kernel can undo."""

from typing import Any, NamedTuple

from batchloom.kernel.choice import decodes_lzf
from batchloom.kernel.tables import COMPRESSORS, MAX_STEPS, DecodeStep

FILTER_NAMES = {
    1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 5: "n-bit", 6: "scale-offset", 307: "bzip2",
    32000: "lzf", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", 32015: "Zstandard", 32026: "Blosc2",
}  # fmt: skip
_STEPS = {
    1: DecodeStep.ZLIB, 2: DecodeStep.SHUFFLE, 3: DecodeStep.FLETCHER32,
    32000: DecodeStep.LZF, 32001: DecodeStep.BLOSC, 32004: DecodeStep.LZ4, 32015: DecodeStep.ZSTD,
}  # fmt: skip
_BLOSC_SNAPPY = 3  # not built into numcodecs


class Filter(NamedTuple):
    id: int
    parameters: tuple[int, ...]
    name: str

    @property
    def step(self) -> DecodeStep:
        return _STEPS[self.id]


def filters_of(creation: Any) -> tuple[Filter, ...]:
    """From an array's creation properties, in the order that the writer applied them."""
    filters = []
    for at in range(creation.get_nfilters()):
        code, _, parameters, name = creation.get_filter(at)
        known = FILTER_NAMES.get(code) or name.decode("ascii", "replace").split(";")[0] or f"number {code}"
        filters.append(Filter(code, tuple(parameters), known))
    return tuple(filters)


def obstacle(filters: tuple[Filter, ...], element_bytes: int) -> str | None:
    """Why these filters must be left to h5py, if they must."""
    for each in filters:
        step = _STEPS.get(each.id)
        snappy = step == DecodeStep.BLOSC and each.parameters[6:7] == (_BLOSC_SNAPPY,)
        if step is None or snappy or (step == DecodeStep.LZF and not decodes_lzf()):
            return f"the {each.name} filter"
        # HDF5 gives the shuffle of variable-length data no width, and then skips it. The index shows if it did.
        if step == DecodeStep.SHUFFLE and each.parameters[:1] not in ((), (element_bytes,)):
            return "a shuffle of another width than its type's"
    if sum(each.step in COMPRESSORS for each in filters) > 1:
        return "two compressors in turn"
    return f"more than {MAX_STEPS} filters" if len(filters) > MAX_STEPS else None
