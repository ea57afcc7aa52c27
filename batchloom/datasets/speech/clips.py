"""Reading any run of samples from one stored recording: PCM, FLAC or Vorbis."""

import contextlib
import io
import re
import struct
import time
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from batchloom.datasets.speech.signals import Signal, require
from batchloom.formats.array import Array
from batchloom.reading import engine
from batchloom.sizes import KIB
from batchloom.storage.files import Unreadable
from batchloom.storage.store import Store
from batchloom.storage.streams import RandomAccessStream

CODECS = ("pcm", "flac", "vorbis")

_FULL_SCALE = np.float32(32767)  # what DeepFilterNet divides int16 by
_SOUNDFILE_FULL_SCALE = np.float32(32768)  # what soundfile divides it by
_INT16 = np.iinfo(np.int16)
_MAX_CHANNELS = 64  # an array with more rows than this, and than columns, is taken for (samples, channels)
_MAX_SAMPLES = 2**36  # FLAC's limit. libsndfile reports a length that it does not know as 2**63 - 1
_DECODER_BUFFER_BYTES = 64 * KIB  # the decoder's small reads are served from a buffer of this size
_MAX_VORBIS_BLOCK = 8192  # samples

_PAGE_START = re.compile(b"OggS\0")
_PAGE_HEADER = struct.Struct("<6xq12xB")  # the granule position, and the number of segments
_TAIL_BYTES = (16 * KIB, 256 * KIB)  # tried in turn: enough for two usual pages, and for four of the largest


class Clip(Protocol):
    """A stored recording that is open for reading."""

    length: int  # in samples. The `n_samples` attribute can be wrong, so it is never read
    rate: int | None  # in Hz, if the clip has a header that gives it

    def read(self, start: int, stop: int) -> Signal:
        """A new array of these samples of channel 0."""


@contextlib.contextmanager
def opened_clip(array: Array, codec: str, store: Store) -> Iterator[Clip]:
    """Open a recording for one `read`. A failure to decode it, also inside the `with` block, raises `DataError`."""
    if codec == "pcm":
        yield _PCMClip(array, store)
        return
    if len(array.shape) != 1 or array.dtype != np.uint8:
        raise array.error(
            f"the file's codec is {codec!r}, so it must be 1-D uint8, but it is {array.dtype} of shape "
            f"{array.shape}. Correct the file's `codec` attribute"
        )

    soundfile = require("soundfile")
    encoded_file = _ArrayAsFile(array, store)
    try:
        with soundfile.SoundFile(io.BufferedReader(encoded_file, _DECODER_BUFFER_BYTES)) as decoder:
            yield _EncodedClip(array, decoder, store)
    except (soundfile.SoundFileError, Unreadable) as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise array.error(f"it does not decode as {codec} ({cause}). Encode it again or remove it") from error
    finally:
        # If the bytes could not be read, that is the real cause, whatever the decoder made of it.
        if encoded_file.read_error is not None:
            raise encoded_file.read_error


class _PCMClip:
    """A recording that is stored as its samples, in the shape (channels, samples) or (samples,)."""

    rate: int | None = None

    def __init__(self, array: Array, store: Store) -> None:
        if array.dtype != np.int16 and array.dtype.kind != "f":
            raise array.error(
                f"PCM audio must be int16 or floating point, but it is {array.dtype}. "
                "If it holds FLAC or Vorbis, set the file's `codec` attribute"
            )
        shape = array.shape
        looks_transposed = len(shape) == 2 and shape[0] > max(_MAX_CHANNELS, shape[1])
        if len(shape) not in (1, 2) or looks_transposed:
            raise array.error(f"its shape is {shape}. Store audio as (channels, samples) or (samples,)")

        self._array = array
        self._store = store
        self.length = shape[-1] if shape[0] else 0

    def read(self, start: int, stop: int) -> Signal:
        samples = slice(start, stop)
        first_channel = slice(0, 1)
        box = (samples,) if len(self._array.shape) == 1 else (first_channel, samples)
        values = engine.read(self._array, box, self._store).reshape(-1)

        signal = values.astype(np.float32, copy=False)
        if values.dtype == np.int16:
            signal /= _FULL_SCALE
        return signal


class _EncodedClip:
    """A recording that is stored as the bytes of a FLAC or Vorbis file. `decoder` is an open `SoundFile` of those."""

    def __init__(self, array: Array, decoder: Any, store: Store) -> None:
        self._decoder = decoder
        self._store = store
        self.length = decoder.frames
        self.rate = decoder.samplerate
        if self.length > _MAX_SAMPLES:
            raise Unreadable("its length is unknown: it is cut short, or was encoded to a pipe")
        self._last_safe_seek = self._last_safe_ogg_seek(array) if decoder.format == "OGG" else self.length

    def _last_safe_ogg_seek(self, array: Array) -> int:
        """libsndfile 1.2.2 lands in the wrong place when it seeks into the last page, so stay a block before that."""
        last_page_samples = _samples_in_last_page(array, self._store)
        if not last_page_samples:
            return 0
        return max(0, self.length - abs(last_page_samples) - _MAX_VORBIS_BLOCK)

    def read(self, start: int, stop: int) -> Signal:
        started = time.perf_counter()
        first = min(start, self._last_safe_seek)
        if first:
            self._decoder.seek(first)
        # As floats, since libsndfile wraps around where Vorbis overshoots the range of int16.
        values = self._decoder.read(stop - first, dtype="float32", always_2d=True)
        if len(values) < stop - first:
            raise Unreadable(f"it ends after {first + len(values)} of its {self.length} samples")
        if "reports a hole" in self._decoder.extra_info:  # libsndfile only logs it, and goes on with the next page
            raise Unreadable("a page of it is damaged")
        self._store.count(bytes_decoded=values.nbytes, decode_seconds=time.perf_counter() - started)

        # Scale it as if it had been stored as int16 PCM.
        signal = values[start - first :, 0] * _SOUNDFILE_FULL_SCALE
        np.clip(signal, _INT16.min, _INT16.max, out=signal)
        signal /= _FULL_SCALE
        return signal


class _ArrayAsFile(RandomAccessStream):
    """A stored uint8 array as a file, so that the decoder reads only the bytes that it needs.

    No exception can cross the decoder's C code. So a seek stops at the start, and `read_error` keeps a failure.
    """

    def __init__(self, array: Array, store: Store) -> None:
        super().__init__(array.shape[0])
        self._array = array
        self._store = store
        self.read_error: Exception | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return super().seek(offset, whence)
        except OSError:
            return super().seek(0)

    def bytes_at(self, offset: int, size: int) -> bytes:
        stop = max(offset, min(offset + size, self._size))
        try:
            return engine.read(self._array, (slice(offset, stop),), self._store).tobytes()
        except Exception as error:
            self.read_error = error
            return b""


def _samples_in_last_page(array: Array, store: Store) -> int | None:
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
