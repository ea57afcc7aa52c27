"""Speech and noise as they would sound in a room.

A room is given by its impulse response. Its RT60 is the time in which its echoes fade by 60 dB.
"""

import numpy as np

from batchloom.datasets.speech.random_stream import RandomStream
from batchloom.datasets.speech.signals import Signal, convolved, energy, peak, resampled, with_energy

_STRETCH_FACTORS = (0.8, 1.2)  # the range by which a response is made shorter or longer
_MIN_P_DAMPING = 0.5  # a response is damped at least this often, however low `p_reverb` is
_DAMPING_RT60_SECONDS = (0.2, 1)  # the range of the added decay
_TAIL_FLOOR = 1e-4  # a response is cut where it stays 80 dB under its peak

_TARGET_DRY_SHARE = 0.3  # of the target; the rest is the speech with the early reflections
_EARLY_SECONDS = 0.005  # after the peak of a response, during which the target keeps the reflections whole
_TARGET_RT60_SECONDS = 0.5  # with which the later reflections fade in the target

_LOG_OF_MINUS_60_DB = -3 * np.log(10)  # 60 dB down is a thousandth of the amplitude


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
