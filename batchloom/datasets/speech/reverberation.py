"""Speech and noise as they would sound in a room."""

import numpy as np

from batchloom.datasets.speech.random_stream import RandomStream
from batchloom.datasets.speech.signals import Signal, convolved, energy, peak, resampled, with_energy

_TAIL_FLOOR = 1e-4  # 80 dB under the peak
_DRY_SHARE, _EARLY_SECONDS, _TARGET_RT60 = 0.3, 0.005, 0.5


def decayed(response: Signal, start: int, rt60: float, sr: int) -> Signal:
    """Fading by 60 dB every `rt60` seconds from `start` on."""
    elapsed = np.maximum(0, np.arange(len(response), dtype=np.float32) - start)
    return response * np.exp(elapsed * np.float32(-3 * np.log(10) / (sr * rt60)))


def varied(response: Signal, sr: int, p_reverb: float, chance: RandomStream) -> Signal:
    """Another room like this one, at unit energy."""
    if chance.hits(p_reverb):
        stretched = resampled(response, sr, sr * chance.uniform(0.8, 1.2))
        response = stretched if peak(stretched) else response
    if chance.hits(max(p_reverb, 0.5)):
        response = decayed(response, int(np.abs(response).argmax()), chance.uniform(0.2, 1), sr)
    last = np.flatnonzero(np.abs(response) >= _TAIL_FLOOR * peak(response))[-1]
    return with_energy(response[: last + 1], 1)


def target_in_room(dry: Signal, response: Signal, sr: int) -> Signal:
    """What a model should recover: the speech with little more than the room's early reflections."""
    start = int(np.abs(response).argmax()) + round(_EARLY_SECONDS * sr)
    early = with_energy(decayed(response, start, _TARGET_RT60, sr), 1)
    return with_energy(_DRY_SHARE * dry + (1 - _DRY_SHARE) * convolved(dry, early), energy(dry))
