"""One recording as it is stored, from which any run of samples can be read."""

import contextlib
import io
import time
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from batchloom.datasets.speech.libraries import library
from batchloom.datasets.speech.ogg import samples_in_last_page
from batchloom.datasets.speech.signals import Signal
from batchloom.formats.array import Array
from batchloom.io.files import Unreadable
from batchloom.io.store import Store
from batchloom.reading import engine
from batchloom.sizes import KIB

CODECS = ("pcm", "flac", "vorbis")
_FULL_SCALE = np.float32(32767)  # DeepFilterNet's; soundfile's is 32768
_MOST_CHANNELS = 64
_MOST_SAMPLES = 2**36  # FLAC's limit. libsndfile reports a length that it does not know as 2**63 - 1
_BUFFER_BYTES = 64 * KIB
_LONGEST_VORBIS_BLOCK = 8192


class Clip(Protocol):
    array: Array
    length: int  # the `n_samples` attribute can be wrong, so it is never read
    rate: int | None  # if the clip itself says

    def read(self, start: int, stop: int) -> Signal:
        """A new array of these samples of channel 0."""


@contextlib.contextmanager
def opened_clip(array: Array, codec: str, store: Store) -> Iterator[Clip]:
    if codec == "pcm":
        yield _PlainClip(array, store)
        return
    if len(array.shape) != 1 or array.dtype != np.uint8:
        raise array.error(
            f"the file's codec is {codec!r}, so it must be 1-D uint8, but it is {array.dtype} of shape "
            f"{array.shape}. Correct the file's `codec` attribute"
        )
    soundfile, stored = library("soundfile"), _StoredBytes(array, store)
    try:
        with soundfile.SoundFile(io.BufferedReader(stored, _BUFFER_BYTES)) as decoder:
            yield _EncodedClip(array, decoder, store)
    except (soundfile.SoundFileError, Unreadable) as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise array.error(f"it does not decode as {codec} ({cause}). Encode it again or remove it") from error
    finally:
        if stored.failure is not None:
            raise stored.failure


class _PlainClip:
    rate: int | None = None

    def __init__(self, array: Array, store: Store) -> None:
        self.array, self._store, shape = array, store, array.shape
        if array.dtype != np.int16 and array.dtype.kind != "f":
            raise array.error(
                f"PCM audio must be int16 or floating point, but it is {array.dtype}. "
                "If it holds FLAC or Vorbis, set the file's `codec` attribute"
            )
        if len(shape) not in (1, 2) or (len(shape) == 2 and shape[0] > max(_MOST_CHANNELS, shape[1])):
            raise array.error(f"its shape is {shape}. Store audio as (channels, samples) or (samples,)")
        self.length = shape[-1] if shape[0] else 0

    def read(self, start: int, stop: int) -> Signal:
        box = (slice(0, 1), slice(start, stop))[-len(self.array.shape) :]
        values = engine.read(self.array, box, self._store).reshape(-1)
        signal = values.astype(np.float32, copy=False)
        if values.dtype == np.int16:
            signal /= _FULL_SCALE
        return signal


class _EncodedClip:
    def __init__(self, array: Array, decoder: Any, store: Store) -> None:
        self.array, self._decoder, self._store = array, decoder, store
        self.length, self.rate = decoder.frames, decoder.samplerate
        if self.length > _MOST_SAMPLES:
            raise Unreadable("its length is unknown: it is cut short, or was encoded to a pipe")
        self._last_seek = self.length
        if decoder.format == "OGG":  # libsndfile 1.2.2 lands in the wrong place when it seeks into the last page
            last_page = samples_in_last_page(array, store) or self.length
            self._last_seek = max(0, self.length - abs(last_page) - _LONGEST_VORBIS_BLOCK)

    def read(self, start: int, stop: int) -> Signal:
        started, decoder = time.perf_counter(), self._decoder
        if first := min(start, self._last_seek):
            decoder.seek(first)
        # As floats, since libsndfile wraps around where Vorbis overshoots the range of int16.
        values = decoder.read(stop - first, dtype="float32", always_2d=True)
        if len(values) < stop - first:
            raise Unreadable(f"it ends after {first + len(values)} of its {self.length} samples")
        if "reports a hole" in decoder.extra_info:  # libsndfile only logs it, and goes on with the next page
            raise Unreadable("a page of it is damaged")
        self._store.count(bytes_decoded=values.nbytes, decode_seconds=time.perf_counter() - started)
        signal = values[start - first :, 0] * np.float32(32768)
        np.clip(signal, -32768, 32767, out=signal)
        signal /= _FULL_SCALE
        return signal


class _StoredBytes(io.RawIOBase):
    """A uint8 array as a file, so that the decoder reads only what it needs."""

    def __init__(self, array: Array, store: Store) -> None:
        self._array, self._store, self._at = array, store, 0
        self.failure: Exception | None = None  # kept for later, as it cannot cross the decoder's C code

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._array.shape[0])[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._array.shape[0] - self._at))
        try:
            engine.read(
                self._array, (slice(self._at, self._at + count),), self._store, np.frombuffer(buffer, np.uint8, count)
            )
        except Exception as error:
            self.failure = error
            return 0
        self._at += count
        return count
