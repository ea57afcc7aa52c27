"""The HDF5 files of a split, pooled by role, and random segments of their recordings."""

import bisect
import functools
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.speech.clips import CODECS, opened_clip
from batchloom.datasets.speech.config import ConfigEntry, parse_hertz
from batchloom.datasets.speech.signals import Signal, length_before_resampling, resampled
from batchloom.errors import DataError, listed
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.reading.engine import open_container
from batchloom.sampling.draws import RandomStream
from batchloom.storage.files import File
from batchloom.storage.store import Store

ROLES = ("speech", "noise", "rir")  # a file's root group, which says what it holds; "rir" is room impulse responses
_CACHED_ARRAYS = 1024  # descriptions of recordings in the LRU cache of each open file
_MAX_AMPLITUDE = 1e9  # far above any audio, and low enough that sums of squares stay finite


class AudioSegment(NamedTuple):
    """A part of a recording, at the sample rate of the batches."""

    signal: Signal
    max_freq: int  # the highest frequency that it can hold, in Hz


class AudioFile:
    """One file of recordings, as an entry of the config names it.

    Only their names are read at first: a corpus has a million recordings, and a short run needs few of them.

    Attributes:
        role: One of `ROLES`.
        names: The names of the recordings, sorted. A recording's number is its index here.
        sr: The sample rate of the batches.
        stored_sr: The sample rate of the recordings, if the file or the config gives it.
        weighted_count: The number of recordings times the sampling factor, rounded half up and at least 1.
    """

    def __init__(self, entry: ConfigEntry, sr: int) -> None:
        self.sr = sr
        with open_container(entry.path) as container:
            self.file = container.file
            path = self.file.path
            self.role = _role_of(container)
            self.names = sorted(container.children(self.role))
            if not self.names:
                raise DataError(f"{path}: the group {self.role!r} has no recordings. Remove the file from the config.")

            self.codec = _codec_of(container)
            self.stored_sr = _hertz_attribute(container, "sr", default=entry.fallback_sr)
            self.max_freq = _hertz_attribute(container, "max_freq", default=entry.fallback_max_freq)

            # A wrong codec or a missing library shows in any clip, so open one and fail now.
            with opened_clip(container.array(self.path_of(0)), self.codec, container.store):
                pass
        self.weighted_count = max(1, math.floor(len(self.names) * entry.factor + 0.5))

    def path_of(self, number: int) -> str:
        """The path of a recording within the file."""
        return f"{self.role}/{self.names[number]}"


class Recording(NamedTuple):
    """One recording of a file."""

    file: AudioFile
    number: int

    def read_segment(self, length: int | None, rng: RandomStream, store: Store) -> AudioSegment:
        """`length` samples from a random place, or the whole recording if it has fewer or `length` is None."""
        file = self.file
        array = self._array(store)
        with opened_clip(array, file.codec, store) as clip:
            rate = self._sample_rate(array, clip.rate)
            count = clip.length
            if length is not None:
                count = min(count, length_before_resampling(length, rate, file.sr))
            start = rng.below(clip.length - count + 1)
            signal = clip.read(start, start + count) if count else np.zeros(0, np.float32)

        if array.dtype.kind == "f" and not _is_plausible(signal):
            raise array.error("it holds NaN, infinity or values far beyond full scale. Repair or remove it")

        max_freq = min(rate // 2, file.sr // 2)
        if file.max_freq is not None:
            max_freq = min(max_freq, file.max_freq)
        return AudioSegment(resampled(signal, rate, file.sr)[:length], max_freq)

    def _array(self, store: Store) -> Array:
        stored_file = self.file.file
        arrays = store.library_object(stored_file, "recordings", lambda: _RecordingArrays(stored_file))
        return arrays.get(self.file.path_of(self.number))

    def _sample_rate(self, array: Array, header_rate: int | None) -> int:
        """The rate that the clip's header or its file gives, which must agree, or else that of the batches."""
        stored_sr = self.file.stored_sr
        if not header_rate:
            return self.file.sr if stored_sr is None else stored_sr
        if stored_sr not in (None, header_rate):
            raise array.error(f"it is encoded at {header_rate} Hz, but the file's `sr` is {stored_sr}. Correct `sr`")
        return header_rate


class RecordingPool:
    """The files of one role, to draw recordings from. It is false if there are none."""

    def __init__(self, files: Sequence[AudioFile], role: str) -> None:
        self.files = [file for file in files if file.role == role]
        self._cumulative_counts = list(itertools.accumulate(file.weighted_count for file in self.files))

    def __bool__(self) -> bool:
        return bool(self.files)

    def __str__(self) -> str:
        return listed(file.file.path for file in self.files)

    def draw(self, rng: RandomStream) -> Recording:
        """Draw a file in proportion to its `weighted_count`, and then any of its recordings."""
        position = rng.below(self._cumulative_counts[-1])
        file = self.files[bisect.bisect_right(self._cumulative_counts, position)]
        return Recording(file, rng.below(len(file.names)))


class _RecordingArrays:
    """An open file that says where its recordings are stored, with an LRU cache. Safe from any thread."""

    def __init__(self, file: File) -> None:
        self._container = open_container(file.path)
        self._lock = threading.Lock()
        self._cached_array = functools.lru_cache(_CACHED_ARRAYS)(self._container.array)
        if self._container.file != file:
            self.close()
            raise DataError(f"{file.path}: the file was changed after it was opened. Leave files alone during a run.")

    def get(self, path: str) -> Array:
        with self._lock:
            return self._cached_array(path)

    def close(self) -> None:
        with self._lock:
            self._container.close()


def _is_plausible(signal: Signal) -> bool:
    """Whether all values lie within `_MAX_AMPLITUDE`. A NaN fails the comparisons too."""
    return bool(signal.min(initial=0) > -_MAX_AMPLITUDE and signal.max(initial=0) < _MAX_AMPLITUDE)


def _role_of(container: Container) -> str:
    names = container.children("")
    for name in names:
        if name in ROLES and container.kind(name) == "group":
            return name
    raise DataError(f"{container.file.path}: it needs one of the groups {listed(ROLES)}, but it holds {listed(names)}.")


def _codec_of(container: Container) -> str:
    codec = _root_attribute(container, "codec")
    if not codec:
        return "pcm"
    if codec not in CODECS:
        raise DataError(f"{container.file.path}: its `codec` attribute is {codec!r}. Use one of {listed(CODECS)}.")
    return codec


def _hertz_attribute(container: Container, name: str, default: int | None) -> int | None:
    hertz = parse_hertz(container.file.path, f"its `{name}`", _root_attribute(container, name))
    return default if hertz is None else hertz


def _root_attribute(container: Container, name: str) -> Any:
    """An attribute of the file as a plain Python value, or None. Text is stripped and in lower case."""
    value = container.attributes("").get(name)
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    return value.strip().lower() if isinstance(value, str) else value
