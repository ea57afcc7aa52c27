"""Damage to the speech in the input, which the target does not share."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from batchloom.datasets.speech import signals
from batchloom.datasets.speech.random_stream import RandomStream
from batchloom.datasets.speech.signals import Signal
from batchloom.errors import listed

NAMES = ("interfering_speakers", "air_absorption", "clipping", "zeroing", "band_limit")  # in the order applied
_IN_TRAINING_ONLY = ("air_absorption", "clipping", "zeroing")
_USUAL_PROBABILITY = 0.1
_LOWEST_LIMIT, _HIGHEST_LIMIT = 4000, 22050


def probabilities(distortions: Any) -> dict[str, float]:
    """The option in one form, without those that never happen."""
    if distortions is None or isinstance(distortions, bool):
        distortions = list(NAMES) if distortions else []
    names = [distortions] if isinstance(distortions, str) else distortions
    if not isinstance(names, list | Mapping) or not all(name in NAMES for name in names):
        raise ValueError(
            f"distortions={distortions!r} is not valid. Map names to probabilities, like {{'clipping': 0.05}}. "
            f"The names are {listed(NAMES)}."
        )
    given = names if isinstance(names, Mapping) else dict.fromkeys(names, _USUAL_PROBABILITY)
    for name, probability in given.items():
        check_probability(f"distortions[{name!r}]", probability)
    return {name: float(given[name]) for name in NAMES if given.get(name)}


def check_probability(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name}={value!r} is not valid. Give a probability from 0 to 1.")


def distorted(
    speech: Signal,
    chances: Mapping[str, float],
    other_speech: Callable[[], Signal],
    sr: int,
    max_freq: int,
    chance: RandomStream,
    training: bool,
) -> Signal:
    """`speech` itself if no distortion is drawn."""
    drawn = {name for name, p in chances.items() if chance.hits(p) and (training or name not in _IN_TRAINING_ONLY)}
    if "interfering_speakers" in drawn:
        others = np.zeros_like(speech)
        for _ in range(chance.between(1, 2)):
            others += signals.fitted(other_speech(), len(speech))
        speech = speech + signals.with_energy(others, signals.energy(speech) / 10 ** (chance.choice((15, 20, 30)) / 10))
    if "air_absorption" in drawn:
        metres = chance.uniform(1, 20)
        speech = signals.equalized(speech, lambda shares: np.exp(-metres * air_attenuation(shares * (sr / 2))))
    if "clipping" in drawn:
        speech = signals.clipped(speech, chance.uniform(0.05, 0.9))
    if "zeroing" in drawn:
        speech = _with_gaps(speech, chance)
    if "band_limit" in drawn and max_freq > _LOWEST_LIMIT:
        speech = signals.low_passed(speech, int(chance.uniform(_LOWEST_LIMIT, min(_HIGHEST_LIMIT, max_freq))), sr)
    return speech


def air_attenuation(hertz: np.ndarray) -> np.ndarray:
    """Nepers a metre at 20 °C, 50% humidity and sea level: the classical loss and two relaxations."""
    kelvin, vapour = 293.15, 1.15  # percent of the molecules
    oxygen, nitrogen = 24 + 4.04e4 * vapour * (0.02 + vapour) / (0.391 + vapour), 9 + 280 * vapour
    squared = hertz**2
    return squared * (
        1.84e-11
        + 0.01275 * math.exp(-2239.1 / kelvin) / (oxygen + squared / oxygen)
        + 0.1068 * math.exp(-3352 / kelvin) / (nitrogen + squared / nitrogen)
    )


def _with_gaps(speech: Signal, chance: RandomStream) -> Signal:
    lost, left = np.zeros(len(speech), bool), chance.uniform(0.01, 0.1) * len(speech)
    while left > 0:
        length = min(chance.between(120, 1800), max(120, math.ceil(left)))
        gap = lost[chance.below(max(1, len(speech) - length + 1)) :][:length]
        left -= len(gap) - int(gap.sum())
        gap[:] = True
    return np.where(lost, np.float32(0), speech)
