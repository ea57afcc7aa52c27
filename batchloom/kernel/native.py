"""Calling the compiled kernel. ctypes releases the GIL for each call."""

import ctypes
import importlib
import os
import threading
from collections.abc import Mapping, Sequence
from ctypes import c_int64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from batchloom.kernel import twin
from batchloom.kernel.libraries import KNOWN_CRC, KNOWN_TEXT, LIBRARIES, Library, exported
from batchloom.kernel.tables import (
    BAD_CHECKSUM,
    BAD_CRC,
    BAD_STREAM,
    CHECKSUM_BYTES,
    COLUMNS_PER_AXIS,
    MAX_STEPS,
    WRONG_SIZE,
    Bytes,
    DecodeStep,
    LoadError,
    LoadTotals,
    PlanColumn,
    Source,
    steps_of,
)
from batchloom.ranges import Ints
from batchloom.sizes import KIB, MIB

INTERFACE_VERSION = 1  # as in kernel.h

_LEAST_WINDOW = 256 * KIB  # room for neighbouring chunks to be read together
_MOST_KEPT_SCRATCH = 32 * MIB  # a thread keeps this much between loads, since new pages are slow to touch
_NO_DESCRIPTOR = -1


class _Status(IntEnum):
    """`Status` in kernel.h."""

    OK = 0
    READ_FAILED = 1
    FILE_ENDS = 2
    BAD_STREAM = 3
    WRONG_SIZE = 4
    BAD_CHECKSUM = 5
    BAD_PLAN = 6
    NO_MEMORY = 7


class _Libraries(ctypes.Structure):
    """`Libraries` in kernel.h."""

    _fields_ = (
        ("new_inflater", c_void_p),
        ("free_inflater", c_void_p),
        ("inflate_zlib", c_void_p),
        ("inflate_raw", c_void_p),
        ("crc32", c_void_p),
        ("new_zstd", c_void_p),
        ("free_zstd", c_void_p),
        ("decompress_zstd", c_void_p),
        ("decompress_lz4", c_void_p),
        ("decompress_blosc", c_void_p),
    )


class _Report(ctypes.Structure):
    """`Report` in load.c."""

    _fields_ = (
        ("entry", c_int64),
        ("step", c_int64),
        ("error_number", c_int64),
        ("bytes_read", c_int64),
        ("bytes_decoded", c_int64),
        ("read_nanoseconds", c_int64),
        ("decode_nanoseconds", c_int64),
    )


# The parameters of the exported functions, under their names in C.
_LOAD_PARAMETERS = {
    "plan": c_void_p,
    "count": c_int64,
    "axes": c_int64,
    "sources": c_void_p,
    "source_count": c_int64,
    "targets": c_void_p,
    "target_count": c_int64,
    "scratch": c_void_p,
    "window_room": c_int64,
    "step_room": c_int64,
    "libraries": c_void_p,
    "report": c_void_p,
}
_GATHER_PARAMETERS = {
    "spans": c_void_p,
    "span_count": c_int64,
    "sources": c_void_p,
    "source_count": c_int64,
    "starts": c_void_p,
    "valid": c_void_p,
    "block_ids": c_void_p,
    "count": c_int64,
    "length": c_int64,
    "row_bytes": c_int64,
    "out": c_void_p,
    "done": c_void_p,
}
_ORDER_PARAMETERS = {
    "blocks": c_void_p,
    "block_count": c_int64,
    "length": c_int64,
    "lanes": c_int64,
    "shift": c_int64,
    "positions": c_void_p,
    "count": c_int64,
    "out": c_void_p,
}


def _bound(function: Any, parameters: Mapping[str, object]) -> Any:
    function.argtypes = list(parameters.values())
    function.restype = c_int64
    return function


def _address(array: np.ndarray) -> int:
    return array.ctypes.data


def _packed(values: Ints) -> Ints:
    """As C expects them. The caller must keep the result alive during the call."""
    return np.ascontiguousarray(values, np.int64)


def _c_array(values: list[int]) -> Any:
    return (c_int64 * len(values))(*values)


def _buffers(buffers: Sequence[Source]) -> Any:
    """An array of `Buffer`, as in load.c."""
    described: list[int] = []
    for buffer in buffers:
        if isinstance(buffer, np.ndarray):
            described += [_address(buffer), len(buffer), _NO_DESCRIPTOR]
        else:
            described += [0, buffer.size, buffer.fileno()]
    return _c_array(described)


class NativeKernel:
    """The functions of `twin`, which documents them, and `order`. Safe from any thread."""

    name = "native"

    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        if _bound(library.batchloom_interface_version, {})() != INTERFACE_VERSION:
            raise OSError("it was built from other sources")
        self._load = _bound(library.batchloom_load, _LOAD_PARAMETERS)
        self._gather = _bound(library.batchloom_gather, _GATHER_PARAMETERS)
        self._order = _bound(library.batchloom_order, _ORDER_PARAMETERS)
        self._libraries = _Libraries()
        self._decodable = {0: True}  # by codec
        self._linked: dict[str, bool] = {}  # by module
        self._local = threading.local()

    def load(self, plan: Ints, sources: Sequence[Source], targets: Sequence[Bytes]) -> LoadTotals:
        if all(map(self._decodes, _codecs_in(plan))):
            return self._run(plan, sources, targets)
        return twin.load(plan, sources, targets)

    def _run(self, plan: Ints, sources: Sequence[Source], targets: Sequence[Bytes]) -> LoadTotals:
        plan = _packed(plan)
        window_room = max(_LEAST_WINDOW, int(plan[:, PlanColumn.SIZE].max()))
        # A shuffle that was applied after the compressor is undone on the stored bytes, which may be the larger.
        step_room = max(window_room, int(plan[:, PlanColumn.DECODED_SIZE].max())) + CHECKSUM_BYTES * MAX_STEPS
        scratch = self._scratch(window_room + 2 * step_room)
        report = _Report()
        status = self._load(
            _address(plan),
            len(plan),
            (plan.shape[1] - PlanColumn.AXES) // COLUMNS_PER_AXIS,
            _buffers(sources),
            len(sources),
            _buffers(targets),
            len(targets),
            _address(scratch),
            window_room,
            step_room,
            ctypes.byref(self._libraries),
            ctypes.byref(report),
        )
        if status:
            raise _failure(status, report)
        return LoadTotals(
            bytes_read=report.bytes_read,
            bytes_decoded=report.bytes_decoded,
            read_seconds=report.read_nanoseconds / 1e9,
            decode_seconds=report.decode_nanoseconds / 1e9,
        )

    def _scratch(self, size: int) -> Bytes:
        scratch = getattr(self._local, "scratch", None)
        if scratch is None or len(scratch) < size:
            scratch = np.empty(size, np.uint8)
            if size <= _MOST_KEPT_SCRATCH:
                self._local.scratch = scratch
        return scratch

    def _decodes(self, codec: int) -> bool:
        """Whether the kernel has the libraries for a codec. They are looked for on first use."""
        if codec not in self._decodable:
            needed = [LIBRARIES[step] for step in steps_of(codec) if step in LIBRARIES]
            for library in needed:
                if library.module not in self._linked:
                    self._linked[library.module] = self._link(library)
            self._decodable[codec] = all(self._linked[library.module] for library in needed)
        return self._decodable[codec]

    def _link(self, library: Library) -> bool:
        functions = {ours: exported(library.module, theirs) for ours, theirs in library.functions.items()}
        if None in functions.values():
            return False
        for name, function in functions.items():
            setattr(self._libraries, name, ctypes.cast(function, c_void_p))
        streams = library.known_streams(importlib.import_module(library.module))
        return all(self._decodes_known_text(step, stream) for step, stream in streams.items())

    def _decodes_known_text(self, step: DecodeStep, stream: bytes) -> bool:
        out = np.zeros(len(KNOWN_TEXT), np.uint8)
        plan = np.zeros((1, PlanColumn.AXES), np.int64)
        plan[0, PlanColumn.SIZE] = len(stream)
        plan[0, PlanColumn.CODEC] = step
        plan[0, [PlanColumn.DECODED_SIZE, PlanColumn.RUN]] = len(out)
        plan[0, PlanColumn.ELEMENT_SIZE] = 1
        plan[0, PlanColumn.CHECKSUM] = KNOWN_CRC
        try:
            self._run(plan, [np.frombuffer(stream, np.uint8)], [out])
        except LoadError:
            return False
        return out.tobytes() == KNOWN_TEXT

    def gather(
        self,
        spans: Ints,
        sources: Sequence[np.ndarray],
        starts: Ints,
        valid: Ints | None,
        block_ids: Ints | None,
        out: np.ndarray,
        done: np.ndarray,
    ) -> int:
        if out.dtype.hasobject:  # their reference counts are Python's business
            return twin.gather(spans, sources, starts, valid, block_ids, out, done)
        starts = _packed(starts)
        valid = None if valid is None else _packed(valid)
        block_ids = None if block_ids is None else _packed(block_ids)
        runs, length = out.shape[:2]
        described: list[int] = []  # an array of `RowArray`, as in gather.c
        for source in sources:
            described += [_address(source), len(source), source.strides[0]]
        return self._gather(
            _address(spans),
            len(spans),
            _c_array(described),
            len(sources),
            _address(starts),
            None if valid is None else _address(valid),
            None if block_ids is None else _address(block_ids),
            len(starts),
            length,
            out.nbytes // (runs * length),
            _address(out),
            _address(done),
        )

    def order(self, blocks: Ints, length: int, lanes: int, shift: int, positions: Ints) -> Ints:
        """As `sampling.frozen.shuffled_places`."""
        positions = _packed(positions)
        places = np.empty_like(positions)
        status = self._order(
            _address(blocks),
            len(blocks),
            length,
            lanes,
            shift,
            _address(positions),
            len(positions),
            _address(places),
        )
        if status:
            raise IndexError(f"A position lies outside the epoch of {length} samples.")
        return places


def _codecs_in(plan: Ints) -> set[int]:
    codecs = plan[:, PlanColumn.CODEC]
    if (codecs == codecs[0]).all():  # nearly always, and far quicker for a long plan
        return {int(codecs[0])}
    return set(codecs.tolist())


def _failure(status: int, report: _Report) -> Exception:
    if status == _Status.NO_MEMORY:
        return MemoryError()
    causes: dict[int, Exception | str] = {
        _Status.READ_FAILED: OSError(report.error_number, os.strerror(report.error_number)),
        _Status.FILE_ENDS: EOFError(),
        _Status.BAD_STREAM: BAD_STREAM,
        _Status.WRONG_SIZE: WRONG_SIZE,
        _Status.BAD_CHECKSUM: BAD_CRC if report.step == DecodeStep.DEFLATE else BAD_CHECKSUM,
        _Status.BAD_PLAN: "its place or size is impossible",
    }
    return LoadError(report.entry, causes[status])
