"""One sample: speech and noises drawn from the pools, changed, and mixed at a drawn level."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchloom.config_values import plain
from batchloom.datasets.speech import augmentations, reverberation, signals
from batchloom.datasets.speech.distortions import check_probability, distorted, probabilities
from batchloom.datasets.speech.random_stream import RandomStream
from batchloom.datasets.speech.recordings import AudioFile, Crop, Pool
from batchloom.datasets.speech.signals import Signal
from batchloom.errors import DataError, check_choice
from batchloom.io.store import Store

SNRS, GAINS, P_REVERB = (-5, 0, 5, 10, 20, 40), (-6, 0, 6), 0.2
STREAMS = 5  # one for each stage, so that turning a stage off leaves the others' draws as they were
_NO_SPEECH_SNR = -100
_SHORTEST_NOISE = 100
_P_GENERATED_NOISE = 0.05
_MOST_DRAWS = 500  # even where nine recordings in ten are silent, all of these are only once in 1e22 samples


class Recipe:
    """The options that say how to mix, checked."""

    def __init__(
        self, sr: int, seconds: float, snrs: Any, gains: Any, augment: bool, p_reverb: float, distortions: Any
    ) -> None:
        if type(seconds := plain(seconds)) not in (int, float) or not 0 < seconds < math.inf:
            raise ValueError(f"seconds={seconds!r} is not valid. Give the length of a sample, above 0.")
        check_choice("augment", augment, (False, True))
        check_probability("p_reverb", p_reverb)
        chances = probabilities(plain(distortions))
        self.sr, self.length, self.augment = sr, math.floor(seconds * sr + 0.5), augment
        self.snrs, self.gains = _decibels("snrs", snrs), _decibels("gains", gains)
        self.p_reverb = p_reverb if augment else 0.0
        self.distortions = chances if augment else {}


def _decibels(name: str, given: Any) -> list[float]:
    values = given.tolist() if isinstance(given, np.ndarray) else plain(given)
    values = list(values) if isinstance(values, list | range) else [values]
    if not values or not all(type(value) in (int, float) and abs(value) <= 200 for value in values):
        raise ValueError(f"{name}={given!r} is not valid. Give a list of levels in dB, from -200 to 200.")
    return values


class Mixture(NamedTuple):
    speech: Signal
    noise: Signal
    noisy: Signal
    is_sum: bool  # whether `noisy` is `speech + noise`, as it is without reverberant or distorted speech
    max_freq: int
    snr: float
    gain: float


def mixed(target: Signal, heard: Signal, noise: Signal, snr: float, gain: float) -> tuple[Signal, Signal, Signal]:
    """Speech, noise and noisy at these levels, all lowered alike if any would pass full scale."""
    level = signals.amplitude(gain)
    speech = target * np.float32(level)
    ratio = (signals.energy(noise) + 1e-10) / (signals.energy(target) * level**2 + 1e-10)
    noise = noise * np.float32(1 / math.sqrt(ratio * 10 ** (snr / 10)))
    heard = speech if heard is target else heard * np.float32(level)
    noisy = heard + noise
    if (highest := max(map(signals.peak, (speech, noise, noisy)))) > 1:
        speech, noise, noisy = (signal / np.float32(highest) for signal in (speech, noise, noisy))
    return speech, noise, noisy


@dataclass
class Mixer:
    """Makes the samples of one batch."""

    recipe: Recipe
    speech: Pool
    noise: Pool
    rooms: Pool
    store: Store
    training: bool

    def mixture(self, recording: tuple[AudioFile, int], seeds: Sequence[int]) -> Mixture:
        recipe, sr = self.recipe, self.recipe.sr
        for_levels, for_speech, for_noise, for_room, for_damage = map(RandomStream, seeds)
        snr, gain = for_levels.choice(recipe.snrs), for_levels.choice(recipe.gains)
        if snr <= _NO_SPEECH_SNR:
            dry, max_freq = np.zeros(recipe.length, np.float32), sr // 2
        else:
            dry, max_freq = self._speech(recording, for_speech)
        target, heard, noise = self._in_room(dry, self._noises(len(dry), for_noise), for_room)

        def other_speech() -> Signal:
            return self._speech(self.speech.draw(for_damage), for_damage).signal

        heard = distorted(heard, recipe.distortions, other_speech, sr, max_freq, for_damage, self.training)
        if max_freq < sr // 2:
            noise = signals.low_passed(noise, max_freq, sr)
        return Mixture(*mixed(target, heard, noise, snr, gain), heard is target, max_freq, snr, gain)

    def _crop(self, recording: tuple[AudioFile, int], length: int, chance: RandomStream) -> Crop:
        file, number = recording
        changes = augmentations.OF_SPEECH if file.role == "speech" else augmentations.OF_NOISE
        read = functools.partial(file.crop, number, chance=chance, store=self.store)
        return (
            changes.applied(read, length, self.recipe.sr, chance, self.training)
            if self.recipe.augment
            else read(length)
        )

    def _speech(self, first: tuple[AudioFile, int], chance: RandomStream) -> Crop:
        """This recording, then random ones until the sample is full."""
        crops, left = [], self.recipe.length
        for attempt in range(_MOST_DRAWS):
            crop = self._crop(self.speech.draw(chance) if attempt else first, left, chance)
            if not signals.is_silent(crop.signal):
                crops.append(crop)
                if not (left := left - len(crop.signal)):
                    break
        if not crops:
            raise _nothing_usable(self.speech, "speech recordings were all silent or empty")
        return Crop(np.concatenate([crop.signal for crop in crops]), min(crop.max_freq for crop in crops))

    def _noises(self, length: int, chance: RandomStream) -> Signal:
        total, wanted, drawn = np.zeros(length, np.float32), chance.between(2, 5), 0
        # Two crops of one steady hum can cancel, and silence cannot be brought to an SNR.
        while (drawn := drawn + 1) <= wanted or (signals.is_silent(total) and drawn < _MOST_DRAWS):
            if self.training and self.recipe.augment and chance.hits(_P_GENERATED_NOISE):
                total += augmentations.generated_noise(length, self.recipe.sr, chance)
            else:
                noise = self._noise(length, chance)
                noise *= signals.amplitude(chance.choice(self.recipe.gains))
                total += noise
        return total

    def _noise(self, length: int, chance: RandomStream) -> Signal:
        for _ in range(_MOST_DRAWS):
            noise = self._crop(self.noise.draw(chance), max(length, _SHORTEST_NOISE), chance).signal
            if len(noise) >= _SHORTEST_NOISE and not signals.is_silent(noise):
                if len(noise) >= length:
                    return noise[:length]
                start = chance.below(len(noise))
                return np.tile(noise, -(-(start + length) // len(noise)))[start : start + length]
        raise _nothing_usable(self.noise, f"noise recordings were all silent or under {_SHORTEST_NOISE} samples")

    def _in_room(self, dry: Signal, noise: Signal, chance: RandomStream) -> tuple[Signal, Signal, Signal]:
        """The target, the speech as it is heard, and the noise."""
        sr, p_reverb = self.recipe.sr, self.recipe.p_reverb if self.rooms else 0
        for_speech, for_noise = chance.hits(p_reverb), chance.hits(p_reverb)
        if not (for_speech or for_noise):
            return dry, dry, noise
        response = reverberation.varied(self._response(chance), sr, p_reverb, chance)
        if for_noise:
            noise = signals.convolved(noise, response)
        if for_speech:
            return reverberation.target_in_room(dry, response, sr), signals.convolved(dry, response), noise
        return dry, dry, noise

    def _response(self, chance: RandomStream) -> Signal:
        for _ in range(_MOST_DRAWS):
            file, number = self.rooms.draw(chance)
            if signals.peak(response := file.crop(number, None, chance, self.store).signal):
                return response
        raise _nothing_usable(self.rooms, "room responses were all silent or empty")


def _nothing_usable(pool: Pool, what: str) -> DataError:
    return DataError(f"{pool}: {_MOST_DRAWS} random {what}. Check how they were written.")
