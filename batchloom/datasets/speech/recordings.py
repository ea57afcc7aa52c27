"""The HDF5 files of a split, pooled by role, and random crops of their recordings."""

import bisect
import functools
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.speech.clips import CODECS, opened_clip
from batchloom.datasets.speech.config import Entry, hertz
from batchloom.datasets.speech.random_stream import RandomStream
from batchloom.datasets.speech.signals import Signal, resampled
from batchloom.errors import DataError, listed
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.detection import open_container
from batchloom.io.files import File
from batchloom.io.store import Store

ROLES = ("speech", "noise", "rir")
_KEPT_DESCRIPTIONS = 1024  # for each open file
_LOUDEST = 1e9  # far above any audio, and low enough that sums of squares stay finite


class Crop(NamedTuple):
    signal: Signal
    max_freq: int


class AudioFile:
    """Only names are read at first: a corpus has a million recordings, and a short run needs few of them."""

    def __init__(self, entry: Entry, sr: int) -> None:
        self.sr = sr
        with open_container(entry.path) as container:
            self.file, path = container.file, container.file.path
            top = container.children("")
            roles = [name for name in top if name in ROLES and container.kind(name) == "group"]
            if not roles:
                raise DataError(f"{path}: it needs one of the groups {listed(ROLES)}, but it holds {listed(top)}.")
            self.role = roles[0]
            self.names = sorted(container.children(self.role))
            if not self.names:
                raise DataError(f"{path}: the group {self.role!r} has no recordings. Remove the file from the config.")
            self.codec = _attribute(container, "codec") or "pcm"
            if self.codec not in CODECS:
                raise DataError(f"{path}: its `codec` attribute is {self.codec!r}. Use one of {listed(CODECS)}.")
            self.rate = hertz(path, "its `sr`", _attribute(container, "sr")) or entry.fallback_sr
            self.max_freq = hertz(path, "its `max_freq`", _attribute(container, "max_freq")) or entry.fallback_max_freq
            # A wrong codec or a missing library shows in any clip, so say it now.
            with opened_clip(container.array(self.path_of(0)), self.codec, container.store):
                pass
        self.entries = max(1, math.floor(len(self.names) * entry.factor + 0.5))

    def path_of(self, number: int) -> str:
        return f"{self.role}/{self.names[number]}"

    def crop(self, number: int, length: int | None, chance: RandomStream, store: Store) -> Crop:
        """`length` samples at the loader's rate from a random place, or the whole recording if it has fewer."""
        array = store.held(self.file, "recordings", lambda: _Descriptions(self.file)).of(self.path_of(number))
        with opened_clip(array, self.codec, store) as clip:
            rate = clip.rate or self.rate or self.sr
            if self.rate not in (None, rate):
                raise array.error(f"it is encoded at {rate} Hz, but the file's `sr` is {self.rate}. Correct `sr`")
            needed = clip.length if length is None else min(clip.length, -(-length * rate // self.sr))
            start = chance.below(clip.length - needed + 1)
            signal = clip.read(start, start + needed) if needed else np.zeros(0, np.float32)
        if array.dtype.kind == "f" and not -_LOUDEST < signal.min(initial=0) <= signal.max(initial=0) < _LOUDEST:
            raise array.error("it holds NaN, infinity or values far beyond full scale. Repair or remove it")
        max_freq = min(self.max_freq or rate, rate // 2, self.sr // 2)
        return Crop(resampled(signal, rate, self.sr)[:length], max_freq)


def _attribute(container: Container, name: str) -> Any:
    value = container.attributes("").get(name)
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    return value.strip().lower() if isinstance(value, str) else value


class _Descriptions:
    """Where the recordings of one open file are stored. Safe from any thread."""

    def __init__(self, file: File) -> None:
        self._container, self._lock = open_container(file.path), threading.Lock()
        self._describe = functools.lru_cache(_KEPT_DESCRIPTIONS)(self._container.array)
        if self._container.file != file:
            self.close()
            raise DataError(f"{file.path}: the file was changed after it was opened. Leave files alone during a run.")

    def of(self, path: str) -> Array:
        with self._lock:
            return self._describe(path)

    def close(self) -> None:
        with self._lock:
            self._container.close()


class Pool:
    """The files of one role. Each is drawn in proportion to its recordings times its sampling factor."""

    def __init__(self, files: Sequence[AudioFile], role: str) -> None:
        self.files = [file for file in files if file.role == role]
        self._ends = list(itertools.accumulate(file.entries for file in self.files))

    def __bool__(self) -> bool:
        return bool(self.files)

    def __str__(self) -> str:
        return listed(file.file.path for file in self.files)

    def draw(self, chance: RandomStream) -> tuple[AudioFile, int]:
        file = self.files[bisect.bisect_right(self._ends, chance.below(self._ends[-1]))]
        return file, chance.below(len(file.names))
