"""Making one sample: speech and noises are drawn from the pools, changed, and mixed at a drawn level.

The order of the draws within each stream is part of the result, so changing it changes every seeded mixture.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchloom.datasets.speech import augmentations, signals
from batchloom.datasets.speech.distortions import distorted
from batchloom.datasets.speech.options import MixingOptions
from batchloom.datasets.speech.recordings import AudioSegment, Recording, RecordingPool
from batchloom.datasets.speech.signals import Signal
from batchloom.errors import DataError
from batchloom.sampling.draws import RandomStream
from batchloom.storage.store import Store

SEEDS_PER_SAMPLE = 5  # one for each stage, so that turning a stage off leaves the others' draws as they were

_NO_SPEECH_SNR = -100  # at this SNR and under, a sample has no speech
_NOISES_PER_SAMPLE = (2, 5)  # the least and the most
_MIN_NOISE_SAMPLES = 100  # a shorter noise is drawn again
_P_GENERATED_NOISE = 0.05  # how often, in training, a noise is generated instead of read
_MAX_DRAWS = 500  # if nine recordings in ten are silent, so many silent draws in a row come once in 1e22 samples


class SpeechMixture(NamedTuple):
    """One sample, as three waveforms of one length and what was drawn for them."""

    speech: Signal  # the target
    noise: Signal
    noisy: Signal  # the input
    is_sum: bool  # whether `noisy` is `speech + noise`, as it is unless the speech is reverberant or distorted
    max_freq: int
    snr: float
    gain: float


@dataclass
class Mixer:
    """Makes the samples of one batch."""

    options: MixingOptions
    speech_pool: RecordingPool
    noise_pool: RecordingPool
    room_pool: RecordingPool
    store: Store
    training: bool

    def mix(self, recording: Recording, seeds: Sequence[int]) -> SpeechMixture:
        """The sample that starts with this speech recording. It follows from its `SEEDS_PER_SAMPLE` seeds."""
        level_rng, speech_rng, noise_rng, room_rng, distortion_rng = map(RandomStream, seeds)
        sr = self.options.sr
        snr = level_rng.choice(self.options.snrs)
        gain = level_rng.choice(self.options.gains)

        if snr <= _NO_SPEECH_SNR:
            dry = np.zeros(self.options.length, np.float32)
            max_freq = sr // 2
        else:
            dry, max_freq = self._read_speech(recording, speech_rng)
        noise = self._sum_of_noises(len(dry), noise_rng)

        target, heard, noise = self._reverberate(dry, noise, room_rng)
        heard = self._distort(heard, max_freq, distortion_rng)
        if max_freq < sr // 2:
            noise = signals.low_passed(noise, max_freq, sr)

        speech, noise, noisy = mixed(target, heard, noise, snr, gain)
        return SpeechMixture(speech, noise, noisy, is_sum=heard is target, max_freq=max_freq, snr=snr, gain=gain)

    def _read_segment(self, recording: Recording, length: int, rng: RandomStream) -> AudioSegment:
        """At most `length` samples from a random place in a recording, augmented if the options say so."""
        read = functools.partial(recording.read_segment, rng=rng, store=self.store)
        if not self.options.augment:
            return read(length)
        changes = augmentations.FOR_SPEECH if recording.file.role == "speech" else augmentations.FOR_NOISE
        return changes.read_augmented(read, length, sr=self.options.sr, rng=rng, training=self.training)

    def _read_speech(self, first: Recording, rng: RandomStream) -> AudioSegment:
        """A segment of this recording, followed by segments of random ones until the sample is full."""
        segments = []
        missing = self.options.length
        for attempt in range(_MAX_DRAWS):
            recording = first if attempt == 0 else self.speech_pool.draw(rng)
            segment = self._read_segment(recording, missing, rng)
            if signals.is_silent(segment.signal):
                continue
            segments.append(segment)
            missing -= len(segment.signal)
            if not missing:
                break
        if not segments:
            raise _nothing_usable(self.speech_pool, "speech recordings were all silent or empty")

        signal = np.concatenate([segment.signal for segment in segments])
        return AudioSegment(signal, max_freq=min(segment.max_freq for segment in segments))

    def _sum_of_noises(self, length: int, rng: RandomStream) -> Signal:
        total = np.zeros(length, np.float32)
        count = rng.between(*_NOISES_PER_SAMPLE)
        for _ in range(count):
            total += self._draw_noise(length, rng)

        # Two segments of one steady hum can cancel, and silence cannot be brought to an SNR.
        for _ in range(count + 1, _MAX_DRAWS):
            if not signals.is_silent(total):
                break
            total += self._draw_noise(length, rng)
        return total

    def _draw_noise(self, length: int, rng: RandomStream) -> Signal:
        """One noise at a random level, generated or recorded."""
        if self.training and self.options.augment and rng.bernoulli(_P_GENERATED_NOISE):
            return augmentations.generated_noise(length, self.options.sr, rng)
        noise = self._read_noise(length, rng)
        noise *= signals.amplitude_ratio(rng.choice(self.options.gains))
        return noise

    def _read_noise(self, length: int, rng: RandomStream) -> Signal:
        """Exactly `length` samples of a random noise recording. A short one is looped from a random place."""
        for _ in range(_MAX_DRAWS):
            recording = self.noise_pool.draw(rng)
            noise = self._read_segment(recording, max(length, _MIN_NOISE_SAMPLES), rng).signal
            if len(noise) < _MIN_NOISE_SAMPLES or signals.is_silent(noise):
                continue
            if len(noise) >= length:
                return noise[:length]
            start = rng.below(len(noise))
            repeats = math.ceil((start + length) / len(noise))
            return np.tile(noise, repeats)[start : start + length]
        raise _nothing_usable(
            self.noise_pool, f"noise recordings were all silent or under {_MIN_NOISE_SAMPLES} samples"
        )

    def _reverberate(self, dry: Signal, noise: Signal, rng: RandomStream) -> tuple[Signal, Signal, Signal]:
        """Put the speech, the noise, both or neither in one room. Returns the target, the heard speech and the noise.

        Speech that stays dry is returned as both the target and the heard speech, which `mix` relies on.
        """
        p_reverb = self.options.p_reverb if self.room_pool else 0
        speech_is_in_room = rng.bernoulli(p_reverb)
        noise_is_in_room = rng.bernoulli(p_reverb)
        if not (speech_is_in_room or noise_is_in_room):
            return dry, dry, noise

        response = augmentations.varied_response(self._read_response(rng), self.options.sr, p_reverb, rng)
        if noise_is_in_room:
            noise = signals.convolved(noise, response)
        if not speech_is_in_room:
            return dry, dry, noise
        target = augmentations.target_in_room(dry, response, self.options.sr)
        heard = signals.convolved(dry, response)
        return target, heard, noise

    def _read_response(self, rng: RandomStream) -> Signal:
        """The whole impulse response of a random room."""
        for _ in range(_MAX_DRAWS):
            recording = self.room_pool.draw(rng)
            response = recording.read_segment(None, rng, self.store).signal
            if signals.peak(response):
                return response
        raise _nothing_usable(self.room_pool, "room responses were all silent or empty")

    def _distort(self, heard: Signal, max_freq: int, rng: RandomStream) -> Signal:
        def other_speech() -> Signal:
            return self._read_speech(self.speech_pool.draw(rng), rng).signal

        return distorted(
            heard,
            self.options.distortions,
            rng,
            other_speech=other_speech,
            sr=self.options.sr,
            max_freq=max_freq,
            training=self.training,
        )


def mixed(target: Signal, heard: Signal, noise: Signal, snr: float, gain: float) -> tuple[Signal, Signal, Signal]:
    """Return the target speech, the noise and the noisy input at their final levels.

    The speech gets `gain`, and the noise is scaled to `snr` against the target. The input is the heard speech plus the
    noise. If any of the three would pass full scale, all are lowered alike.
    """
    speech_factor = signals.amplitude_ratio(gain)
    speech = target * np.float32(speech_factor)
    heard = speech if heard is target else heard * np.float32(speech_factor)

    speech_energy = signals.energy(target) * speech_factor**2 + signals.EPSILON
    noise_energy = signals.energy(noise) + signals.EPSILON
    noise_excess = noise_energy / speech_energy * signals.power_ratio(snr)
    noise = noise * np.float32(1 / math.sqrt(noise_excess))
    noisy = heard + noise

    highest_peak = max(signals.peak(speech), signals.peak(noise), signals.peak(noisy))
    if highest_peak <= 1:
        return speech, noise, noisy
    divisor = np.float32(highest_peak)
    return speech / divisor, noise / divisor, noisy / divisor


def _nothing_usable(pool: RecordingPool, cause: str) -> DataError:
    return DataError(f"{pool}: {_MAX_DRAWS} random {cause}. Check how they were written.")
