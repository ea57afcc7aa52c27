"""Plain operations on one channel of audio. None changes its input, and the heavy ones release the GIL."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchloom.ranges import ceil_div

Signal = NDArray[np.float32]  # full scale is 1

EPSILON = 1e-10  # added to a power or a peak, so that silence can be divided by and has a logarithm
_ENERGY_EPSILON = 1e-20  # the same for `with_energy`, which also scales very quiet signals
_SILENT_POWER = 1e-10  # that of an amplitude of a third of the smallest step of int16
_SILENCE_PROBE_SAMPLES = 4096  # the start of a signal nearly always shows that it is not silent
_FFT_LANES = 4  # SciPy does four FFTs at once, which makes `convolved` a third quicker than its `fftconvolve`

_PURPOSES = {
    "soundfile": "FLAC and Vorbis audio",
    "soxr": "Resampling audio",
    "scipy": "Augmenting audio",
}


def energy(signal: Signal) -> float:
    """The sum of the squares."""
    # Not `dot`: BLAS starts threads of its own, and its sum depends on how many.
    return float(np.square(signal).sum())


def peak(signal: Signal) -> float:
    """The largest absolute value, or 0 for an empty signal."""
    return float(max(signal.max(initial=0), -signal.min(initial=0)))


def is_silent(signal: Signal) -> bool:
    limit = _SILENT_POWER * len(signal)
    return energy(signal[:_SILENCE_PROBE_SAMPLES]) <= limit and energy(signal) <= limit


def amplitude_ratio(decibels: float) -> float:
    return 10 ** (decibels / 20)


def power_ratio(decibels: float) -> float:
    return 10 ** (decibels / 10)


def with_energy(signal: Signal, wanted: float) -> Signal:
    """The signal, scaled to have this energy."""
    factor = (wanted / (energy(signal) + _ENERGY_EPSILON)) ** 0.5
    return signal * np.float32(factor)


def with_length(signal: Signal, length: int) -> Signal:
    """The signal, cut or padded with zeros at its end."""
    if len(signal) >= length:
        return signal[:length]
    return np.pad(signal, (0, length - len(signal)))


def clipped(signal: Signal, share_of_peak: float) -> Signal:
    limit = share_of_peak * peak(signal)
    return np.clip(signal, -limit, limit)


def resampled(signal: Signal, rate: float, new_rate: float) -> Signal:
    if rate == new_rate or not len(signal):
        return signal
    return require("soxr").resample(signal, rate, new_rate)


def length_before_resampling(length: int, rate: int, new_rate: int) -> int:
    """How many samples at `rate` give at least `length` samples at `new_rate`."""
    return ceil_div(length * rate, new_rate)


def low_passed(signal: Signal, cutoff: int, sr: int) -> Signal:
    """The signal without what lies above `cutoff` Hz, which is removed by resampling down and up again."""
    low_rate = 2 * cutoff
    downsampled = resampled(signal, sr, low_rate)
    return with_length(resampled(downsampled, low_rate, sr), len(signal))


def equalized(signal: Signal, gains: Callable[[np.ndarray], np.ndarray]) -> Signal:
    """Scale each frequency, and keep its phase. `gains` maps frequencies, as shares of `sr / 2`, to their factors."""
    fft = require("scipy.fft")
    fft_size = fft.next_fast_len(len(signal), real=True)
    spectrum = fft.rfft(signal, fft_size)
    spectrum *= gains(np.linspace(0, 1, len(spectrum), dtype=np.float32))
    return fft.irfft(spectrum, fft_size)[: len(signal)]


def convolved(signal: Signal, response: Signal) -> Signal:
    """The convolution by overlap-add, cut to the length of the signal."""
    fft = require("scipy.fft")
    response = response[: len(signal)]
    block_length = math.ceil(len(signal) / _FFT_LANES)
    blocks = with_length(signal, _FFT_LANES * block_length).reshape(_FFT_LANES, block_length)

    fft_size = fft.next_fast_len(block_length + len(response) - 1, real=True)
    spectra = fft.rfft(blocks, fft_size)
    spectra *= fft.rfft(response, fft_size)

    result = np.zeros(_FFT_LANES * block_length + fft_size, np.float32)
    for index, block in enumerate(fft.irfft(spectra, fft_size)):
        start = index * block_length
        result[start : start + fft_size] += block
    return result[: len(signal)]


def require(module: str) -> Any:
    """Import a module of one of these libraries, or raise an `ImportError` that says how to install it."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # soundfile raises OSError without libsndfile
        raise ImportError(
            f"{_PURPOSES[package]} needs {package}, which cannot be imported ({error}). "
            "Install the extra batchloom[audio], or `pip install soundfile soxr scipy`."
        ) from error
