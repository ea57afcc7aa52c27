"""The end of an Ogg stream, where libsndfile cannot be trusted."""

import re
import struct

from batchloom.formats.array import Array
from batchloom.io.files import Unreadable
from batchloom.io.store import Store
from batchloom.reading import engine
from batchloom.sizes import KIB

_PAGE_START = re.compile(b"OggS\0")
_HEADER = struct.Struct("<6xq12xB")  # the samples so far, or -1, and the number of segments
_TAILS = (16 * KIB, 256 * KIB)  # enough for two usual pages, and for four of the largest


def samples_in_last_page(array: Array, store: Store) -> int | None:
    """None if that page is the only one found. A stream that ends inside a page is `Unreadable`."""
    size = array.shape[0]
    for length in _TAILS:
        tail = engine.read(array, (slice(max(0, size - length), size),), store).tobytes()
        totals = [_samples_up_to(tail, found.start()) for found in _PAGE_START.finditer(tail)]
        if len(totals := [total for total in totals if total >= 0]) > 1:
            return totals[-1] - totals[-2]
    return None


def _samples_up_to(tail: bytes, page: int) -> int:
    table = page + _HEADER.size
    if table <= len(tail):
        total, segments = _HEADER.unpack_from(tail, page)
        if table + segments + sum(tail[table : table + segments]) <= len(tail):
            return total
    raise Unreadable("it is cut short")
