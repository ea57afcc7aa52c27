"""Random changes to each recording before it is mixed, rooms, and noise that needs no recording.

A room is given by its impulse response. Its RT60 is the time in which its echoes fade by 60 dB.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batchloom.datasets.speech import signals
from batchloom.datasets.speech.recordings import AudioSegment
from batchloom.datasets.speech.signals import Signal, convolved, energy, peak, require, resampled, with_energy
from batchloom.sampling.draws import RandomStream

_RATE_FACTORS = (0.9, 1.1)  # the range by which resampling changes speed and pitch
_RATE_STEP = 500  # Hz; a drawn rate is rounded to a multiple of this
_MAX_FILTER_COEFFICIENT = 3 / 8  # below 1/2, so that the second-order filter is always stable
_CLIP_SHARES = (0.01, 0.5)  # the range of the clipping level, as a share of the peak
_NOISE_SLOPES = (-2, 2)  # the range of the exponent with which generated noise falls towards high frequencies
_NOISE_PEAKS_DB = (-24, -12, -6, 0)  # of generated noise, against full scale

_STRETCH_FACTORS = (0.8, 1.2)  # the range by which a response is made shorter or longer
_MIN_P_DAMPING = 0.5  # a response is damped at least this often, however low `p_reverb` is
_DAMPING_RT60_SECONDS = (0.2, 1)  # the range of the added decay
_TAIL_FLOOR = 1e-4  # a response is cut where it stays 80 dB under its peak

_TARGET_DRY_SHARE = 0.3  # of the target; the rest is the speech with the early reflections
_EARLY_SECONDS = 0.005  # after the peak of a response, during which the target keeps the reflections whole
_TARGET_RT60_SECONDS = 0.5  # with which the later reflections fade in the target

_LOG_OF_MINUS_60_DB = -3 * np.log(10)  # 60 dB down is a thousandth of the amplitude


@dataclass(frozen=True)
class Augmentations:
    """The random changes to one kind of recording. Each attribute is the probability of one."""

    remove_dc: float = 0
    filter: float = 0
    resample: float = 0
    clip: float = 0  # in training only

    def read_augmented(
        self, read: Callable[[int], AudioSegment], length: int, sr: int, rng: RandomStream, training: bool
    ) -> AudioSegment:
        """At most `length` augmented samples. `read(n)` gives at most n samples as they were recorded."""
        # The rate is drawn first, since it decides how much must be read.
        new_rate = _random_rate(sr, rng) if rng.bernoulli(self.resample) else sr
        segment = read(signals.length_before_resampling(length, sr, new_rate))
        signal = segment.signal
        if not len(signal):
            return segment

        if rng.bernoulli(self.remove_dc):
            signal = signal - signal.mean()
        if rng.bernoulli(self.filter):
            signal = _randomly_filtered(signal, rng)
        signal = signals.resampled(signal, sr, new_rate)[:length]
        if training and rng.bernoulli(self.clip):
            signal = signals.clipped(signal, rng.uniform(*_CLIP_SHARES))
        return AudioSegment(signal, segment.max_freq)


FOR_SPEECH = Augmentations(remove_dc=0.25, filter=0.25, resample=0.1)
FOR_NOISE = Augmentations(filter=0.25, resample=0.1, clip=0.1)


def _random_rate(sr: int, rng: RandomStream) -> int:
    steps = round(rng.uniform(*_RATE_FACTORS) * sr / _RATE_STEP)
    return _RATE_STEP * max(1, steps)


def _randomly_filtered(signal: Signal, rng: RandomStream) -> Signal:
    """The signal after a second-order IIR filter with random coefficients."""

    def random_polynomial() -> np.ndarray:
        first = rng.uniform(-_MAX_FILTER_COEFFICIENT, _MAX_FILTER_COEFFICIENT)
        second = rng.uniform(-_MAX_FILTER_COEFFICIENT, _MAX_FILTER_COEFFICIENT)
        return np.array([1, first, second], np.float32)

    numerator = random_polynomial()
    denominator = random_polynomial()
    return require("scipy.signal").lfilter(numerator, denominator, signal)


def generated_noise(length: int, sr: int, rng: RandomStream) -> Signal:
    """Gaussian noise of a random colour and level."""
    slope = rng.uniform(*_NOISE_SLOPES)
    highest_base = math.sqrt(sr / 2 + 1)

    def gains(frequency_shares: np.ndarray) -> np.ndarray:
        bases = 1 + (highest_base - 1) * frequency_shares
        return bases**-slope

    noise = signals.equalized(rng.normals(length), gains)
    wanted_peak = signals.amplitude_ratio(rng.choice(_NOISE_PEAKS_DB))
    return noise * np.float32(wanted_peak / (signals.peak(noise) + signals.EPSILON))


def varied_response(response: Signal, sr: int, p_reverb: float, rng: RandomStream) -> Signal:
    """The response of another room like this one, stretched and damped at random. It has an energy of 1."""
    if rng.bernoulli(p_reverb):
        stretched = resampled(response, sr, sr * rng.uniform(*_STRETCH_FACTORS))
        if peak(stretched):  # resampling may leave nothing of a very short response
            response = stretched

    if rng.bernoulli(max(p_reverb, _MIN_P_DAMPING)):
        rt60 = rng.uniform(*_DAMPING_RT60_SECONDS)
        response = _damped(response, _peak_index(response), rt60, sr)

    audible = np.flatnonzero(np.abs(response) >= _TAIL_FLOOR * peak(response))
    return with_energy(response[: audible[-1] + 1], 1)


def target_in_room(dry: Signal, response: Signal, sr: int) -> Signal:
    """What a model should recover: the speech with little more than the room's early reflections."""
    early_end = _peak_index(response) + round(_EARLY_SECONDS * sr)
    early_response = with_energy(_damped(response, early_end, _TARGET_RT60_SECONDS, sr), 1)
    target = _TARGET_DRY_SHARE * dry + (1 - _TARGET_DRY_SHARE) * convolved(dry, early_response)
    return with_energy(target, energy(dry))


def _peak_index(response: Signal) -> int:
    return int(np.abs(response).argmax())


def _damped(response: Signal, start: int, rt60: float, sr: int) -> Signal:
    """The response, fading by a further 60 dB every `rt60` seconds from the sample `start` on."""
    samples_since_start = np.maximum(0, np.arange(len(response), dtype=np.float32) - start)
    log_decay_per_sample = np.float32(_LOG_OF_MINUS_60_DB / (sr * rt60))
    return response * np.exp(samples_since_start * log_decay_per_sample)
