"""Random changes to each recording before it is mixed, and noise that needs no recording."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batchloom.datasets.speech.libraries import library
from batchloom.datasets.speech.random_stream import RandomStream
from batchloom.datasets.speech.recordings import Crop
from batchloom.datasets.speech.signals import Signal, amplitude, clipped, equalized, peak, resampled


@dataclass(frozen=True)
class Augmentations:
    """The probability of each step."""

    remove_dc: float = 0
    filter: float = 0
    resample: float = 0
    clip: float = 0  # in training only

    def applied(self, read: Callable[[int], Crop], length: int, sr: int, chance: RandomStream, training: bool) -> Crop:
        """At most `length` augmented samples. `read(n)` gives at most n plain ones."""
        # Drawn first, since it decides how much must be read.
        rate = max(500, 500 * round(chance.uniform(0.9, 1.1) * sr / 500)) if chance.hits(self.resample) else sr
        signal, max_freq = read(-(-length * sr // rate))
        if not len(signal):
            return Crop(signal, max_freq)
        if chance.hits(self.remove_dc):
            signal = signal - signal.mean()
        if chance.hits(self.filter):
            above, below = (np.array([1, *(chance.uniform(-3 / 8, 3 / 8) for _ in range(2))], "f4") for _ in range(2))
            signal = library("scipy.signal").lfilter(above, below, signal)
        signal = resampled(signal, sr, rate)[:length]
        if training and chance.hits(self.clip):
            signal = clipped(signal, chance.uniform(0.01, 0.5))
        return Crop(signal, max_freq)


OF_SPEECH = Augmentations(remove_dc=0.25, filter=0.25, resample=0.1)
OF_NOISE = Augmentations(filter=0.25, resample=0.1, clip=0.1)


def generated_noise(length: int, sr: int, chance: RandomStream) -> Signal:
    """Gaussian noise of a random colour, with its peak from 0 to 24 dB under full scale."""
    slope, top = chance.uniform(-2, 2), math.sqrt(sr / 2 + 1)
    noise = equalized(chance.normals(length), lambda shares: (1 + (top - 1) * shares) ** -slope)
    return noise * np.float32(amplitude(chance.choice((-24, -12, -6, 0))) / (peak(noise) + 1e-10))
