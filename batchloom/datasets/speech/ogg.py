"""Finding the last page of an Ogg stream, into which libsndfile cannot be trusted to seek."""

import re
import struct

from batchloom.formats.array import Array
from batchloom.reading import engine
from batchloom.sizes import KIB
from batchloom.storage.files import Unreadable
from batchloom.storage.store import Store

_PAGE_START = re.compile(b"OggS\0")
_PAGE_HEADER = struct.Struct("<6xq12xB")  # the granule position, and the number of segments
_TAIL_BYTES = (16 * KIB, 256 * KIB)  # tried in turn: enough for two usual pages, and for four of the largest


def samples_in_last_page(array: Array, store: Store) -> int | None:
    """None if that page is the only one found. A stream that ends inside a page raises `Unreadable`."""
    size = array.shape[0]
    for tail_bytes in _TAIL_BYTES:
        box = (slice(max(0, size - tail_bytes), size),)
        tail = engine.read(array, box, store).tobytes()
        positions = [_granule_position(tail, page.start()) for page in _PAGE_START.finditer(tail)]
        known_positions = [position for position in positions if position >= 0]
        if len(known_positions) > 1:
            return known_positions[-1] - known_positions[-2]
    return None


def _granule_position(tail: bytes, page_start: int) -> int:
    """The number of samples in the stream up to the end of this page, or -1 if the page does not say."""
    table_start = page_start + _PAGE_HEADER.size
    if table_start > len(tail):
        raise Unreadable("it is cut short")
    position, segment_count = _PAGE_HEADER.unpack_from(tail, page_start)

    # After the header comes a table with the size of each segment, and then the segments.
    table_end = table_start + segment_count
    page_end = table_end + sum(tail[table_start:table_end])
    if page_end > len(tail):
        raise Unreadable("it is cut short")
    return position
