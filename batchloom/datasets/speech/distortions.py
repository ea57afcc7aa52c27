"""Damage to the speech in a model's input, which its target does not share."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from batchloom.datasets.speech import signals
from batchloom.datasets.speech.signals import Signal
from batchloom.sampling.draws import RandomStream

NAMES = ("interfering_speakers", "air_absorption", "clipping", "zeroing", "band_limit")  # in the order applied
_IN_TRAINING_ONLY = ("air_absorption", "clipping", "zeroing")

# Each distortion draws its strength from these. A pair is a range.
_INTERFERING_SPEAKERS = (1, 2)
_INTERFERENCE_DB = (15, 20, 30)  # how much quieter the other speakers are, together
_AIR_METRES = (1, 20)
_CLIP_SHARES = (0.05, 0.9)  # of the peak
_ZEROED_SHARES = (0.01, 0.1)  # of all samples
_MIN_GAP_SAMPLES = 120
_MAX_GAP_SAMPLES = 1800
_MIN_CUTOFF_HZ = 4000
_MAX_CUTOFF_HZ = 22050

_AIR_KELVIN = 293.15  # 20 °C
_VAPOUR_PERCENT = 1.15  # of the molecules in air of that temperature at 50% humidity


def distorted(
    speech: Signal,
    probabilities: Mapping[str, float],
    rng: RandomStream,
    *,
    other_speech: Callable[[], Signal],
    sr: int,
    max_freq: int,
    training: bool,
) -> Signal:
    """The speech after the distortions that are drawn. If none is, the result is `speech` itself and not a copy.

    `other_speech` draws another speaker, and `max_freq` is the highest frequency that the speech has.
    """
    drawn = {name for name, probability in probabilities.items() if rng.bernoulli(probability)}
    if not training:
        drawn.difference_update(_IN_TRAINING_ONLY)

    if "interfering_speakers" in drawn:
        speech = _with_interfering_speakers(speech, other_speech, rng)
    if "air_absorption" in drawn:
        speech = _through_air(speech, rng.uniform(*_AIR_METRES), sr)
    if "clipping" in drawn:
        speech = signals.clipped(speech, rng.uniform(*_CLIP_SHARES))
    if "zeroing" in drawn:
        speech = _with_gaps(speech, rng)
    if "band_limit" in drawn and max_freq > _MIN_CUTOFF_HZ:
        cutoff = int(rng.uniform(_MIN_CUTOFF_HZ, min(_MAX_CUTOFF_HZ, max_freq)))
        speech = signals.low_passed(speech, cutoff, sr)
    return speech


def _with_interfering_speakers(speech: Signal, other_speech: Callable[[], Signal], rng: RandomStream) -> Signal:
    interference = np.zeros_like(speech)
    for _ in range(rng.between(*_INTERFERING_SPEAKERS)):
        interference += signals.with_length(other_speech(), len(speech))
    wanted_energy = signals.energy(speech) / signals.power_ratio(rng.choice(_INTERFERENCE_DB))
    return speech + signals.with_energy(interference, wanted_energy)


def _through_air(speech: Signal, metres: float, sr: int) -> Signal:
    def gains(frequency_shares: np.ndarray) -> np.ndarray:
        hertz = frequency_shares * (sr / 2)
        return np.exp(-metres * air_attenuation(hertz))

    return signals.equalized(speech, gains)


def air_attenuation(hertz: np.ndarray) -> np.ndarray:
    """How much air absorbs these frequencies, in nepers a metre, at 20 °C, 50% humidity and sea level.

    It is the sum of the classical loss and the relaxation of oxygen and nitrogen. The numbers are physical constants.
    """
    vapour = _VAPOUR_PERCENT
    oxygen_hertz = 24 + 4.04e4 * vapour * (0.02 + vapour) / (0.391 + vapour)
    nitrogen_hertz = 9 + 280 * vapour

    squared = hertz**2
    classical = 1.84e-11
    oxygen = 0.01275 * math.exp(-2239.1 / _AIR_KELVIN) / (oxygen_hertz + squared / oxygen_hertz)
    nitrogen = 0.1068 * math.exp(-3352 / _AIR_KELVIN) / (nitrogen_hertz + squared / nitrogen_hertz)
    return squared * (classical + oxygen + nitrogen)


def _with_gaps(speech: Signal, rng: RandomStream) -> Signal:
    """Silence random runs of samples, which may overlap, until a drawn share of the speech is lost."""
    is_lost = np.zeros(len(speech), bool)
    left_to_lose = rng.uniform(*_ZEROED_SHARES) * len(speech)
    while left_to_lose > 0:
        longest_useful = max(_MIN_GAP_SAMPLES, math.ceil(left_to_lose))
        length = min(rng.between(_MIN_GAP_SAMPLES, _MAX_GAP_SAMPLES), longest_useful)
        start = rng.below(max(1, len(speech) - length + 1))

        gap = is_lost[start : start + length]
        already_lost = int(gap.sum())
        left_to_lose -= len(gap) - already_lost
        gap[:] = True
    return np.where(is_lost, np.float32(0), speech)
