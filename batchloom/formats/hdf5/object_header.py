"""The list of messages that describes an object in an HDF5 file, as the HDF5 File Format Specification has it."""

import struct
from collections.abc import Callable
from typing import NamedTuple

from batchloom.storage.files import Unreadable
from batchloom.storage.metadata_cache import ByteRange

ReadBytes = Callable[[int, int], bytes]  # gives exactly so many bytes from an offset, or raises `Unreadable`

LAYOUT_MESSAGE = 0x08
_CONTINUATION_MESSAGE = 0x10
_CONTINUATION = struct.Struct("<QQ")  # the address and size of a further block of messages
_MAX_HEADER_BLOCKS = 64  # the continuations of a damaged header may form a loop
_MAX_HEADER_PREFIX_BYTES = 34

_V1_PREFIX = struct.Struct("<8xI4x")  # it holds the size of the first block of messages
_V1_MESSAGE_HEAD = struct.Struct("<HHB3x")  # type, size and flags

_V2_SIGNATURE = b"OHDR\x02"
_V2_MESSAGE_HEAD = struct.Struct("<BHB")
_V2_ORDERED_MESSAGE_HEAD = struct.Struct("<BHB2x")
_V2_BLOCK_MARGIN_BYTES = 4  # a further block has a signature before its messages, and a checksum after
_V2_SIZE_WIDTH_MASK = 0x03
_V2_TRACKS_ORDER_FLAG = 0x04
_V2_OPTIONAL_BYTES_BY_FLAG = {0x20: 16, 0x10: 4}  # four times; two limits on attributes


class _HeaderLayout(NamedTuple):
    """How the messages of an object header are stored, which depends on its version."""

    first_block: ByteRange
    message_head: struct.Struct
    margin_bytes: int  # at each end of a further block


def _header_layout(prefix: bytes, address: int) -> _HeaderLayout | None:
    """From the first bytes of the header at `address`. None if its version is unknown."""
    if prefix[0] == 1:
        [block_size] = _V1_PREFIX.unpack_from(prefix)
        return _HeaderLayout((address + _V1_PREFIX.size, block_size), _V1_MESSAGE_HEAD, margin_bytes=0)
    if not prefix.startswith(_V2_SIGNATURE):
        return None

    # After the signature come the flags, the optional parts that they announce, and the size of the first block.
    flags = prefix[len(_V2_SIGNATURE)]
    optional_bytes = sum(size for flag, size in _V2_OPTIONAL_BYTES_BY_FLAG.items() if flags & flag)
    size_start = len(_V2_SIGNATURE) + 1 + optional_bytes
    size_stop = size_start + 2 ** (flags & _V2_SIZE_WIDTH_MASK)
    block_size = int.from_bytes(prefix[size_start:size_stop], "little")

    message_head = _V2_ORDERED_MESSAGE_HEAD if flags & _V2_TRACKS_ORDER_FLAG else _V2_MESSAGE_HEAD
    return _HeaderLayout((address + size_stop, block_size), message_head, _V2_BLOCK_MARGIN_BYTES)


def header_messages(read: ReadBytes, address: int) -> list[tuple[int, int, bytes]]:
    """The type, flags and body of each message. Raises `Unreadable` or `struct.error` if the header is not sound."""
    layout = _header_layout(read(address, _MAX_HEADER_PREFIX_BYTES), address)
    if layout is None:
        raise Unreadable("its header has an unknown version")

    first_block, head, margin_bytes = layout
    blocks = [first_block]
    messages = []
    for block_range in blocks:  # continuations add to it
        block = read(*block_range)
        offset = head.size
        while offset <= len(block):
            kind, size, flags = head.unpack_from(block, offset - head.size)
            body = block[offset : offset + size]
            messages.append((kind, flags, body))
            offset += size + head.size
            if kind == _CONTINUATION_MESSAGE:
                start, size = _CONTINUATION.unpack_from(body)
                blocks.append((start + margin_bytes, size - 2 * margin_bytes))
        if len(blocks) > _MAX_HEADER_BLOCKS:
            raise Unreadable("its header has too many blocks")
    return messages
