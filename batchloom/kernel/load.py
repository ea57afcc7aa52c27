"""Carrying out a read plan: read each entry's bytes, undo their filters, and copy a box of them into place.

Only the sizes of buffers are trusted. Every offset and length from a file or a plan is checked against them.
"""

import functools
from collections.abc import Sequence

import numpy as np

from batchloom.kernel import bitshuffle, blosc2, codecs, shuffles
from batchloom.kernel.boxes import AXIS, MAX_AXES, copy_box, merged
from batchloom.kernel.jit import address_of, helper, jit
from batchloom.kernel.libraries import FOR_STEPS, READ
from batchloom.kernel.memory import address, call, larger, product, read, record, smaller
from batchloom.kernel.tables import (
    BAD_PLAN,
    CHECKSUM_BYTES,
    COLUMNS_PER_AXIS,
    DAMAGE,
    MAX_STEPS,
    PYTHON_FAILED,
    UNPREPARED,
    WRONG_SIZE,
    Bytes,
    DecodeStep,
    LoadError,
    LoadTotals,
    PlanColumn,
    Source,
    record_of,
)
from batchloom.kernel.workspace import STATE, Workspace, in_python, now, spare, undo
from batchloom.ranges import Ints
from batchloom.sizes import KIB

_STEPS = {
    DecodeStep.ZLIB: codecs.zlib,
    DecodeStep.SHUFFLE: shuffles.byte_planes,
    DecodeStep.FLETCHER32: codecs.fletcher32,
    DecodeStep.LZF: codecs.lzf,
    DecodeStep.DEFLATE: codecs.deflate,
    DecodeStep.ZSTD: codecs.zstd,
    DecodeStep.LZ4: codecs.lz4,
    DecodeStep.BLOSC: codecs.blosc,
    DecodeStep.BLOSC2: blosc2.frame,
    DecodeStep.BITSHUFFLE: bitshuffle.plain,
    DecodeStep.BITSHUFFLE_LZ4: bitshuffle.with_lz4,
    DecodeStep.BITSHUFFLE_ZSTD: bitshuffle.with_zstd,
    DecodeStep.GZIP: codecs.gzip,
    DecodeStep.SIZED_LZ4: codecs.sized_lz4,
    DecodeStep.CRC32C: codecs.crc32c,
    DecodeStep.LZ4_BLOCK: codecs.lz4_block,
    DecodeStep.BLOSCLZ: codecs.blosclz,
    DecodeStep.BIT_PLANES: shuffles.bit_planes,
}
_BLOCKWISE = {DecodeStep.BLOSC2, DecodeStep.BITSHUFFLE, DecodeStep.BITSHUFFLE_LZ4, DecodeStep.BITSHUFFLE_ZSTD}
_LAST_FILTER = int(DecodeStep.CRC32C)
_SHUFFLE = int(DecodeStep.SHUFFLE)
_BITSHUFFLE = int(DecodeStep.BITSHUFFLE)
_FLETCHER32 = int(DecodeStep.FLETCHER32)
_CRC32C = int(DecodeStep.CRC32C)

_JOINED_READ_BYTES = 256 * KIB  # neighbours are read together up to this size, which stays in the CPU's cache
_DIRECT_READ_BYTES = 4 * KIB  # from here on, a read of its own costs less than a second copy
_LARGEST_READ_BYTES = 2**30  # some systems refuse a read of 2 GiB
_MOST_BYTES = 2**60  # so that a few sizes can be added without overflow
_MOST_CHECKSUM_BYTES = CHECKSUM_BYTES * MAX_STEPS

_ENTRY = record_of(PlanColumn, PlanColumn.AXES)
_ENTRY_BYTES = _ENTRY.itemsize
_AXIS_BYTES = AXIS.itemsize
_CHUNK_COLUMNS = PlanColumn.SOURCE_START  # those before are equal for entries that share a chunk's decoding
_BUFFER = np.dtype([("start", np.int64), ("size", np.int64), ("descriptor", np.int64)])
_IN_MEMORY = -1  # in place of a descriptor
_NOT_READ = 0  # in place of an address


def load(plan: Ints, sources: Sequence[Source], targets: Sequence[Bytes]) -> LoadTotals:
    """Carry out the entries of a plan in turn. The first that fails raises `LoadError`. Safe from any thread."""
    plan = np.ascontiguousarray(plan, np.int64)
    axes = (plan.shape[1] - PlanColumn.AXES) // COLUMNS_PER_AXIS
    buffers = np.array([*map(_describe, sources), *map(_describe, targets)], np.int64)
    workspace = spare.workspaces.pop() if spare.workspaces else Workspace()
    workspace.sources = sources
    state = workspace.state
    arguments = workspace.address, address(plan), len(plan), axes, address(buffers), len(sources), len(targets)
    try:
        while (status := _load(*arguments)) == UNPREPARED:
            _prepare(workspace)
        if status < 0:
            raise _failure(status, workspace)
        return LoadTotals(
            state.bytes_read, state.bytes_decoded, state.read_nanoseconds / 1e9, state.decode_nanoseconds / 1e9
        )
    finally:
        workspace.tidy()
        spare.workspaces.append(workspace)


def _describe(buffer: Source) -> tuple[int, int, int]:
    if isinstance(buffer, np.ndarray):
        return address(buffer), len(buffer), _IN_MEMORY
    return 0, buffer.size, buffer.fileno()


def _prepare(workspace: Workspace) -> None:
    state = workspace.state
    if not state.wanted_step:
        workspace.make_room()
        return
    step = DecodeStep(state.wanted_step)
    workspace.link(FOR_STEPS.get(step, ()))
    if step in _BLOCKWISE:
        workspace.needs_blocks = True
        workspace.make_room()
    state.steps[step] = _compiled(step)


@functools.cache
def _compiled(step: DecodeStep) -> int:
    return address_of(_STEPS[step])


def _failure(status: int, workspace: Workspace) -> BaseException:
    if status != PYTHON_FAILED:
        return LoadError(workspace.state.entry, DAMAGE[status])
    if isinstance(workspace.error, OSError | EOFError):
        return LoadError(workspace.state.entry, workspace.error)
    return workspace.error or KeyboardInterrupt()  # which arrives before Python can catch it, and ctypes drops it


@helper
def _within(start: int, length: int, size: int) -> bool:
    return (start >= 0) & (length >= 0) & (start <= size) and length <= size - start


@helper
def _is_prepared(workspace: int, plan: int, end: int, width: int) -> bool:
    """Whether the workspace has all that a plan needs."""
    state = record(workspace, 0, STATE)
    stored = decoded = 0
    state.wanted_step = 0
    while plan < end:
        entry = record(plan, 0, _ENTRY)
        stored = larger(stored, entry.size)
        codec = entry.codec
        while codec > 0:
            decoded = larger(decoded, entry.decoded_size)
            step = codec & 255
            if 0 < step <= _LAST_FILTER and state.steps[step] == 0:
                state.wanted_step = step
            codec >>= 8
        plan += width
    state.wanted_window_room = larger(stored, _JOINED_READ_BYTES)
    # A shuffle that was applied after the compressor is undone on the stored bytes, which may be the larger.
    state.wanted_room = smaller(larger(state.wanted_window_room, decoded), _MOST_BYTES) + _MOST_CHECKSUM_BYTES
    has_room = (state.wanted_window_room <= state.window_room) & (state.wanted_room <= state.room)
    return has_room & (state.wanted_step == 0)


@helper
def _box_bytes(row: int, axes: int, source_size: int, target_size: int) -> int:
    """What an entry copies, or `BAD_PLAN` unless all that it names lies in the buffers. Nothing checks again."""
    entry = record(row, 0, _ENTRY)
    copied = source_reach = target_reach = entry.run
    if not _within(entry.offset, entry.size, source_size) or not 0 < copied <= _MOST_BYTES:
        return BAD_PLAN
    for number in range(axes):
        axis = record(row + _ENTRY_BYTES, number, AXIS)
        copied = product(copied, axis.extent)
        if copied < 1:
            return BAD_PLAN
        in_source = product(axis.extent - 1, axis.source_stride)
        in_target = product(axis.extent - 1, axis.target_stride)
        if not (_within(source_reach, in_source, _MOST_BYTES) & _within(target_reach, in_target, _MOST_BYTES)):
            return BAD_PLAN
        source_reach += in_source
        target_reach += in_target
    available = entry.size
    if entry.codec != 0:
        if (entry.codec >> 8 * MAX_STEPS != 0) | (entry.element_size < 1) | (entry.decoded_size > _MOST_BYTES):
            return BAD_PLAN
        available = entry.decoded_size
    fits = _within(entry.source_start, source_reach, available) & _within(entry.target_start, target_reach, target_size)
    return copied if fits & (copied <= target_reach) else BAD_PLAN


@helper
def _read(workspace: int, source: int, descriptor: int, offset: int, size: int, target: int) -> int:
    state = record(workspace, 0, STATE)
    pread = state.functions[READ]
    started = now(workspace)
    done = 0
    while (pread != 0) & (done < size):
        got = call(pread, (descriptor, target + done, smaller(size - done, _LARGEST_READ_BYTES), offset + done))
        if got <= 0:
            break
        done += got
    # Python reads where there is no `pread`, and after one that failed: it tries again, or raises the right error.
    if done < size and in_python(workspace, READ, source, offset + done, target + done, size - done) < 0:
        return PYTHON_FAILED
    finished = now(workspace)
    state.bytes_read += size
    state.read_nanoseconds += finished - started
    return PYTHON_FAILED if started | finished < 0 else size


@helper
def _joined_size(row: int, end: int, width: int, most: int) -> int:
    """How many bytes to read for an entry, so that they serve its near neighbours in the file too."""
    first = record(row, 0, _ENTRY)
    size = first.size
    row += width
    while row < end:
        entry = record(row, 0, _ENTRY)
        if (entry.source != first.source) | (entry.offset < first.offset):
            break
        start = entry.offset - first.offset
        if not _within(start, entry.size, most) or start - size > entry.size >> 1:
            break
        size = larger(size, start + entry.size)
        row += width
    return size


@helper
def _same_chunk(row: int, other: int) -> bool:
    differences = 0
    for column in range(_CHUNK_COLUMNS):
        differences |= read(row, column, np.int64) ^ read(other, column, np.int64)
    return differences == 0


@helper
def _is_checksum(step: int) -> bool:
    return (step == _FLETCHER32) | (step == _CRC32C)


@helper
def _decode(workspace: int, row: int, data: int, destination: int) -> int:
    """Undo the steps of an entry's codec, lowest byte first, and give the address of the result.

    The last step may write to `destination`, unless that is 0.
    """
    state = record(workspace, 0, STATE)
    entry = record(row, 0, _ENTRY)
    state.parameter = entry.parameter
    size = entry.size
    codec = entry.codec
    while codec != 0:
        step = codec & 255
        codec >>= 8
        if not 0 < step <= _LAST_FILTER:
            return BAD_PLAN
        room = entry.decoded_size
        later = codec
        while later != 0:
            room += CHECKSUM_BYTES * _is_checksum(later & 255)
            later >>= 8
        out = state.other_spare if data == state.spare else state.spare
        if codec == 0:
            if ((step == _SHUFFLE) | (step == _BITSHUFFLE)) & (size != room):  # they write all they are given
                return WRONG_SIZE
            out = destination if destination != 0 else out
        size = undo(workspace, step, data, size, out, room, entry.element_size)
        if size < 0:
            return size
        data = data if _is_checksum(step) else out
    state.bytes_decoded += size
    return data if size == entry.decoded_size else WRONG_SIZE


@helper
def _stored_bytes(workspace: int, row: int, end: int, width: int, source: np.record, direct: bool) -> int:
    """The address of an entry's bytes as they are stored. Those for a `direct` read are not read into the window."""
    state = record(workspace, 0, STATE)
    entry = record(row, 0, _ENTRY)
    if source.descriptor == _IN_MEMORY:
        return source.start + entry.offset
    start = entry.offset - state.window_offset
    if entry.source == state.window_source and _within(start, entry.size, state.window_size):
        return state.window + start
    if direct:
        return _NOT_READ
    state.window_source = entry.source
    state.window_offset = entry.offset
    state.window_size = _joined_size(row, end, width, smaller(_JOINED_READ_BYTES, source.size - entry.offset))
    status = _read(workspace, entry.source, source.descriptor, entry.offset, state.window_size, state.window)
    return status if status < 0 else state.window


@jit
def _load(workspace: int, plan: int, count: int, axes: int, buffers: int, sources: int, targets: int) -> int:
    state = record(workspace, 0, STATE)
    state.entry = state.bytes_read = state.bytes_decoded = state.read_nanoseconds = state.decode_nanoseconds = 0
    state.window_source = -1
    width = _ENTRY_BYTES + axes * _AXIS_BYTES
    end = plan + count * width
    if not 0 <= axes <= MAX_AXES:
        return BAD_PLAN
    if not _is_prepared(workspace, plan, end, width):
        return UNPREPARED
    started = now(workspace)
    data = 0
    shares_chunk = False  # whether `data` holds this entry's chunk already
    for number in range(count):
        state.entry = number
        row = plan + number * width
        entry = record(row, 0, _ENTRY)
        if not (_within(entry.source, 1, sources) & _within(entry.target, 1, targets)):
            return BAD_PLAN
        source = record(buffers, entry.source, _BUFFER)
        buffer = record(buffers, sources + entry.target, _BUFFER)
        copied = _box_bytes(row, axes, source.size, buffer.size)
        if copied < 0:
            return copied
        target = buffer.start + entry.target_start
        box_axes, run = merged(row + _ENTRY_BYTES, axes, entry.run)
        encoded = entry.codec != 0
        wanted_again = encoded & (number + 1 < count) and _same_chunk(row, row + width)

        if not shares_chunk:
            direct = (not encoded) & (box_axes == 0) & (run >= _DIRECT_READ_BYTES)
            data = _stored_bytes(workspace, row, end, width, source, direct)
            if data == _NOT_READ:
                offset = entry.offset + entry.source_start
                if _read(workspace, entry.source, source.descriptor, offset, run, target) < 0:
                    return PYTHON_FAILED
                continue
            if source.descriptor == _IN_MEMORY:
                state.bytes_read += entry.size if encoded else copied
            if encoded & (data > 0):
                whole = (box_axes == 0) & (run == entry.decoded_size) & (not wanted_again)
                data = _decode(workspace, row, data, target if whole else 0)
            if data < 0:
                return data
        if data != target:
            copy_box(target, data + entry.source_start, row + _ENTRY_BYTES, box_axes, run)
        shares_chunk = wanted_again

    finished = now(workspace)
    if state.bytes_decoded > 0:
        state.decode_nanoseconds = finished - started - state.read_nanoseconds
    return PYTHON_FAILED if started | finished < 0 else 0
