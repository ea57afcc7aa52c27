"""Plain operations on one channel of audio. The heavy ones release the GIL."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from batchloom.datasets.speech.libraries import library

Signal = NDArray[np.float32]

_SILENT_POWER = 1e-10  # a third of the smallest step of int16
_FFT_LANES = 4  # SciPy does four FFTs at once, which makes `convolved` a third quicker than its `fftconvolve`


def energy(signal: Signal) -> float:
    # Not `dot`: BLAS starts threads of its own, and its sum depends on how many.
    return float(np.square(signal).sum())


def peak(signal: Signal) -> float:
    return float(max(signal.max(initial=0), -signal.min(initial=0)))


def is_silent(signal: Signal) -> bool:
    limit = _SILENT_POWER * len(signal)
    return energy(signal[:4096]) <= limit and energy(signal) <= limit  # the start nearly always settles it


def amplitude(decibels: float) -> float:
    return 10 ** (decibels / 20)


def with_energy(signal: Signal, wanted: float) -> Signal:
    return signal * np.float32((wanted / (energy(signal) + 1e-20)) ** 0.5)


def fitted(signal: Signal, length: int) -> Signal:
    """Cut, or padded with zeros."""
    return signal[:length] if len(signal) >= length else np.pad(signal, (0, length - len(signal)))


def clipped(signal: Signal, share_of_peak: float) -> Signal:
    limit = share_of_peak * peak(signal)
    return np.clip(signal, -limit, limit)


def resampled(signal: Signal, rate: float, new_rate: float) -> Signal:
    return signal if rate == new_rate or not len(signal) else library("soxr").resample(signal, rate, new_rate)


def low_passed(signal: Signal, cutoff: int, sr: int) -> Signal:
    return fitted(resampled(resampled(signal, sr, 2 * cutoff), 2 * cutoff, sr), len(signal))


def equalized(signal: Signal, gains: Callable[[np.ndarray], np.ndarray]) -> Signal:
    """`gains` maps frequencies, as shares of half the sample rate, to factors. The phase is kept."""
    fft = library("scipy.fft")
    size = fft.next_fast_len(len(signal), real=True)
    spectrum = fft.rfft(signal, size)
    spectrum *= gains(np.linspace(0, 1, len(spectrum), dtype=np.float32))
    return fft.irfft(spectrum, size)[: len(signal)]


def convolved(signal: Signal, response: Signal) -> Signal:
    """As long as the signal."""
    fft, response = library("scipy.fft"), response[: len(signal)]
    step = -(-len(signal) // _FFT_LANES)
    size = fft.next_fast_len(step + len(response) - 1, real=True)
    parts = fft.rfft(fitted(signal, _FFT_LANES * step).reshape(_FFT_LANES, step), size)
    parts *= fft.rfft(response, size)
    whole = np.zeros(_FFT_LANES * step + size, np.float32)
    for at, part in enumerate(fft.irfft(parts, size)):
        whole[at * step : at * step + size] += part
    return whole[: len(signal)]
