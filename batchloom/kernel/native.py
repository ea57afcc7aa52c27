"""Calling the compiled kernel. ctypes releases the GIL for each call."""

import ctypes
import importlib
import os
import threading
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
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

INTERFACE_VERSION = 1

_READ_FAILED, _FILE_ENDS, _BAD_STREAM, _WRONG_SIZE, _BAD_CHECKSUM, _BAD_PLAN, _NO_MEMORY = range(1, 8)
_LEAST_WINDOW = 256 * KIB  # room for neighbouring chunks to be read together
_MOST_KEPT_SCRATCH = 32 * MIB  # a thread keeps this much between loads, since new pages are slow to touch


class _Libraries(ctypes.Structure):
    _fields_ = tuple(
        (name, c_void_p)
        for name in (
            *("new_inflater", "free_inflater", "inflate_zlib", "inflate_raw", "crc32"),
            *("new_zstd", "free_zstd", "decompress_zstd", "decompress_lz4", "decompress_blosc"),
        )
    )


class _Report(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int64)
        for name in (
            *("entry", "step", "error_number"),
            *("bytes_read", "bytes_decoded", "read_nanoseconds", "decode_nanoseconds"),
        )
    )


def _bound(function: Any, *argtypes: Any) -> Any:
    function.argtypes = argtypes
    function.restype = c_int64
    return function


def _address(array: np.ndarray) -> int:
    return array.ctypes.data


def _packed(values: Ints) -> Ints:
    """As C expects them. The caller must keep the result alive during the call."""
    return np.ascontiguousarray(values, np.int64)


def _numbers(values: list[int]) -> Any:
    return (c_int64 * len(values))(*values)


def _buffers(buffers: Sequence[Source]) -> Any:
    described: list[int] = []
    for buffer in buffers:
        if isinstance(buffer, np.ndarray):
            described += _address(buffer), len(buffer), -1
        else:
            described += 0, buffer.size, buffer.fileno()
    return _numbers(described)


class NativeKernel:
    """The functions of `twin`, which documents them, and `order`. Safe from any thread."""

    name = "native"

    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        if _bound(library.batchloom_interface_version)() != INTERFACE_VERSION:
            raise OSError("it was built from other sources")
        array = c_void_p, c_int64  # its address and length
        self._load = _bound(library.batchloom_load, *array, c_int64, *array * 3, c_int64, c_void_p, c_void_p)
        self._gather = _bound(library.batchloom_gather, *array * 2, *[c_void_p] * 3, *[c_int64] * 3, *[c_void_p] * 2)
        self._order = _bound(library.batchloom_order, *array, *[c_int64] * 3, *array, c_void_p)
        self._libraries = _Libraries()
        self._decodable = {0: True}  # by codec
        self._linked: dict[str, bool] = {}  # by module
        self._local = threading.local()

    def load(self, plan: Ints, sources: Sequence[Source], targets: Sequence[Bytes]) -> LoadTotals:
        codecs = plan[:, PlanColumn.CODEC]
        if not all(map(self._decodes, set(codecs.tolist()) if (codecs != codecs[0]).any() else [int(codecs[0])])):
            return twin.load(plan, sources, targets)
        return self._run(plan, sources, targets)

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
            (plan.shape[1] - PlanColumn.AXES) // 3,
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
            report.bytes_read, report.bytes_decoded, report.read_nanoseconds / 1e9, report.decode_nanoseconds / 1e9
        )

    def _scratch(self, size: int) -> Bytes:
        scratch = getattr(self._local, "scratch", None)
        if scratch is None or len(scratch) < size:
            scratch = np.empty(size, np.uint8)
            if size <= _MOST_KEPT_SCRATCH:
                self._local.scratch = scratch
        return scratch

    def _decodes(self, codec: int) -> bool:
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
        homes: Ints | None,
        out: np.ndarray,
        done: np.ndarray,
    ) -> int:
        if out.dtype.hasobject:  # their reference counts are Python's business
            return twin.gather(spans, sources, starts, valid, homes, out, done)
        starts = _packed(starts)
        valid = None if valid is None else _packed(valid)
        homes = None if homes is None else _packed(homes)
        described: list[int] = []
        for source in sources:
            described += _address(source), len(source), source.strides[0]
        return self._gather(
            _address(spans),
            len(spans),
            _numbers(described),
            len(sources),
            _address(starts),
            None if valid is None else _address(valid),
            None if homes is None else _address(homes),
            len(starts),
            out.shape[1],
            out.nbytes // (out.shape[0] * out.shape[1]),
            _address(out),
            _address(done),
        )

    def order(self, blocks: Ints, length: int, lanes: int, shift: int, positions: Ints) -> Ints:
        """As `sampling.frozen.shuffled_places`."""
        positions = _packed(positions)
        places = np.empty_like(positions)
        arguments = length, lanes, shift, _address(positions), len(positions), _address(places)
        if self._order(_address(blocks), len(blocks), *arguments):
            raise IndexError(f"A position lies outside the epoch of {length} samples.")
        return places


def _failure(status: int, report: _Report) -> Exception:
    if status == _NO_MEMORY:
        return MemoryError()
    causes: dict[int, Exception | str] = {
        _READ_FAILED: OSError(report.error_number, os.strerror(report.error_number)),
        _FILE_ENDS: EOFError(),
        _BAD_STREAM: BAD_STREAM,
        _WRONG_SIZE: WRONG_SIZE,
        _BAD_CHECKSUM: BAD_CRC if report.step == DecodeStep.DEFLATE else BAD_CHECKSUM,
        _BAD_PLAN: "its place or size is impossible",
    }
    return LoadError(report.entry, causes[status])
