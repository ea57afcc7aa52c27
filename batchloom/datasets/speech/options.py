"""The options that say how speech and noise are mixed: their defaults and their checks."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from batchloom.config_values import plain
from batchloom.datasets.speech.distortions import NAMES as DISTORTION_NAMES
from batchloom.datasets.speech.features import SpeechFeatures
from batchloom.errors import check_choice, listed

DEFAULT_SNRS = (-5, 0, 5, 10, 20, 40)
DEFAULT_GAINS = (-6, 0, 6)
DEFAULT_P_REVERB = 0.2
_DEFAULT_P_DISTORTION = 0.1  # for a distortion that is named without a probability
_MAX_DECIBELS = 200


@dataclass(frozen=True)
class MixingOptions:
    """The checked options of a `Mixer`. Without `augment`, `p_reverb` is 0 and there are no distortions."""

    sr: int
    length: int  # of a mixture, in audio samples
    snrs: list[float]
    gains: list[float]
    augment: bool
    p_reverb: float
    distortions: dict[str, float]  # the probabilities above 0, in the order in which they are applied


def checked_mixing_options(
    features: SpeechFeatures,
    *,
    spectra: bool,
    seconds: float,
    snrs: Any,
    gains: Any,
    augment: bool,
    p_reverb: float,
    distortions: Any,
) -> MixingOptions:
    """Check these arguments of `SpeechDataset`, and raise `ValueError` for the first that is not valid."""
    check_choice("spectra", spectra, (False, True))
    length = _length_in_samples(seconds, features.sr)
    check_choice("augment", augment, (False, True))
    _check_probability("p_reverb", p_reverb)
    probabilities = _distortion_probabilities(plain(distortions))
    options = MixingOptions(
        sr=features.sr,
        length=length,
        snrs=_decibel_list("snrs", snrs),
        gains=_decibel_list("gains", gains),
        augment=augment,
        p_reverb=p_reverb if augment else 0.0,
        distortions=probabilities if augment else {},
    )
    if length < features.hop_size:
        raise ValueError(f"seconds={seconds} is {length} samples, less than hop_size={features.hop_size}. Raise it.")
    return options


def check_path(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name}={value!r} is not valid. Give a path.")


def _length_in_samples(seconds: Any, sr: int) -> int:
    seconds = plain(seconds)
    if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        raise ValueError(f"seconds={seconds!r} is not valid. Give the length of a sample, above 0.")
    return math.floor(seconds * sr + 0.5)


def _decibel_list(name: str, value: Any) -> list[float]:
    """One level or several, as a list."""
    levels = value.tolist() if isinstance(value, np.ndarray) else plain(value)
    levels = list(levels) if isinstance(levels, list | range) else [levels]
    if not levels or not all(type(level) in (int, float) and abs(level) <= _MAX_DECIBELS for level in levels):
        raise ValueError(
            f"{name}={value!r} is not valid. Give a list of levels in dB, from -{_MAX_DECIBELS} to {_MAX_DECIBELS}."
        )
    return levels


def _distortion_probabilities(distortions: Any) -> dict[str, float]:
    """The `distortions` option as a dict, without those that never happen."""
    if distortions is None or distortions is False:
        return {}
    if distortions is True:
        return dict.fromkeys(DISTORTION_NAMES, _DEFAULT_P_DISTORTION)

    names = [distortions] if isinstance(distortions, str) else distortions
    if not isinstance(names, list | Mapping) or not all(name in DISTORTION_NAMES for name in names):
        raise ValueError(
            f"distortions={distortions!r} is not valid. Map names to probabilities, like {{'clipping': 0.05}}. "
            f"The names are {listed(DISTORTION_NAMES)}."
        )

    probabilities = names if isinstance(names, Mapping) else dict.fromkeys(names, _DEFAULT_P_DISTORTION)
    for name, probability in probabilities.items():
        _check_probability(f"distortions[{name!r}]", probability)
    return {name: float(probabilities[name]) for name in DISTORTION_NAMES if probabilities.get(name)}


def _check_probability(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name}={value!r} is not valid. Give a probability from 0 to 1.")
