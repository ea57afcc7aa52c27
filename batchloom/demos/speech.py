"""Synthetic voices, noises and rooms in DeepFilterNet's layout. No recording is in two splits."""

import json
import os
from pathlib import Path

import h5py
import numpy as np

from batchloom.config_values import launch_path
from batchloom.storage.writing import atomically

_FORMAT_VERSION = 1
_PEAK = 16000  # of every recording: about half of int16's range
_RECORDING_COUNTS = {
    "train": {"speech": 192, "noise": 96, "rir": 16},
    "valid": {"speech": 48, "noise": 24, "rir": 4},
    "test": {"speech": 48, "noise": 24, "rir": 4},
}
_SPEECH_SAMPLING_FACTORS = {"train": 2, "valid": 2, "test": 4}  # how often an epoch uses each speech recording

# A vowel has three formants, each at a random frequency between its two limits.
_FORMANT_LOW_HZ = (300, 900, 2300)
_FORMANT_HIGH_HZ = (850, 2200, 3200)
_FORMANT_GAINS = np.array([1, 0.5, 0.25])
_FORMANT_WIDTH_HZ = 120
_HIGHEST_HARMONIC_HZ = 4000

_TILT_OFFSET_HZ = 100  # keeps a falling noise spectrum finite at 0 Hz
_HUM_PROBABILITY = 0.3
_HUM_HARMONICS = 5
_ROOM_SECONDS = 0.4  # the length of an impulse response


def write(target: str | os.PathLike[str], sr: int = 8000) -> Path:
    """Write synthetic speech, noise and room responses for each split, and a `dataset.cfg` that lists them.

    Files that exist are left as they are.

    Args:
        target: The folder to write in. It is made if need be.
        sr: The sample rate in Hz.

    Returns:
        The path of `dataset.cfg`, for `SpeechDataModule`.

    Example:
        >>> from batchloom.demos import speech
        >>> speech.write("speech", sr=1000).name
        'dataset.cfg'
    """
    folder = launch_path(target)
    synthesizers = {"speech": voice, "noise": noise, "rir": room}

    config: dict[str, list[tuple[str, int]]] = {}
    for split_number, (split, counts) in enumerate(_RECORDING_COUNTS.items()):
        config[split] = []
        for role_number, (role, synthesize) in enumerate(synthesizers.items()):
            path = folder / f"{role}_{split}.hdf5"
            sampling_factor = _SPEECH_SAMPLING_FACTORS[split] if role == "speech" else 1
            config[split].append((path.name, sampling_factor))
            if not path.exists():
                rng = np.random.default_rng([split_number, role_number])
                recordings = [synthesize(rng, sr) for _ in range(counts[role])]
                _write_recordings(path, role, sr, recordings)

    config_path = folder / "dataset.cfg"
    if not config_path.exists():
        with atomically(config_path) as temporary:
            temporary.write_text(json.dumps(config, indent=2) + "\n")
    return config_path


def _write_recordings(path: Path, role: str, sr: int, recordings: list[np.ndarray]) -> None:
    with atomically(path) as temporary, h5py.File(temporary, "w") as file:
        file.attrs.update(sr=sr, max_freq=sr // 2, codec="pcm", dtype="int16", format_version=_FORMAT_VERSION)
        for number, signal in enumerate(recordings):
            gain = _PEAK / np.abs(signal).max()
            pcm = np.round(signal * gain).astype(np.int16)
            recording = file.create_dataset(f"{role}/{number:04}.wav", data=pcm[None])  # one channel
            recording.attrs["n_samples"] = len(pcm)


def voice(rng: np.random.Generator, sr: int) -> np.ndarray:
    """A synthetic utterance at the sample rate `sr`: four to eight vowels, each followed by a short pause."""
    pitch_hz = rng.uniform(90, 260)
    vowel_count = rng.integers(4, 9)

    parts = []
    for _ in range(vowel_count):
        vowel = _vowel(rng, sr, pitch_hz)
        loudness = rng.uniform(0.5, 1)
        pause_seconds = rng.uniform(0.02, 0.2)
        parts.append(vowel * loudness)
        parts.append(np.zeros(int(pause_seconds * sr)))
    return np.concatenate(parts)


def _vowel(rng: np.random.Generator, sr: int, pitch_hz: float) -> np.ndarray:
    """The harmonics of a pitch that glides around `pitch_hz`, shaped by three formants, and faded in and out."""
    seconds = rng.uniform(0.1, 0.3)
    length = int(seconds * sr)
    start_ratio, end_ratio = rng.uniform(0.85, 1.15, size=2)
    glide_hz = pitch_hz * np.linspace(start_ratio, end_ratio, length)

    # From here on, each row is a harmonic.
    highest_hz = min(sr / 2, _HIGHEST_HARMONIC_HZ)
    harmonic_count = int(highest_hz / glide_hz.max())
    harmonics = np.arange(1, harmonic_count + 1)[:, None]

    formants_hz = rng.uniform(_FORMANT_LOW_HZ, _FORMANT_HIGH_HZ)
    offsets_hz = harmonics * glide_hz.mean() - formants_hz
    amplitudes = _resonance(offsets_hz, _FORMANT_WIDTH_HZ, _FORMANT_GAINS).sum(axis=1, keepdims=True)

    pitch_phase = np.cumsum(2 * np.pi * glide_hz / sr)
    start_phases = rng.uniform(0, 7, harmonics.shape)  # radians: about a full turn
    waves = amplitudes * np.sin(harmonics * pitch_phase + start_phases)

    envelope = np.hanning(length) ** 0.5
    return waves.sum(axis=0) * envelope


def _resonance(offset_hz: np.ndarray, width_hz: float, gain: np.ndarray | float) -> np.ndarray:
    """A peak that is `gain` at an offset of 0 from its centre, and half of that at `width_hz`."""
    return gain / (1 + (offset_hz / width_hz) ** 2)


def noise(rng: np.random.Generator, sr: int) -> np.ndarray:
    """One to three seconds of hiss or rumble at the sample rate `sr`. It throbs, and may have a mains hum."""
    seconds = rng.uniform(1, 3)
    length = int(seconds * sr)
    time = np.arange(length) / sr
    signal = _coloured_noise(rng, sr, length)

    throb_depth = rng.uniform(0, 0.6)
    throb_hz = rng.uniform(0.5, 8)
    throb = 1 + throb_depth * np.sin(2 * np.pi * throb_hz * time)
    signal *= throb / signal.std()

    if rng.random() < _HUM_PROBABILITY:
        signal += _mains_hum(rng, time)
    return signal


def _coloured_noise(rng: np.random.Generator, sr: int, length: int) -> np.ndarray:
    """White noise with one resonance and a tilted spectrum."""
    frequencies_hz = np.fft.rfftfreq(length, 1 / sr)
    gain = rng.uniform(0, 5)
    centre_hz = rng.uniform(0, sr / 2)
    width_hz = rng.uniform(50, 500)
    resonance = 1 + _resonance(frequencies_hz - centre_hz, width_hz, gain)

    white_spectrum = np.fft.rfft(rng.normal(size=length))
    tilt_exponent = rng.uniform(-1, 0.3)
    tilt = (frequencies_hz + _TILT_OFFSET_HZ) ** tilt_exponent
    return np.fft.irfft(white_spectrum * resonance * tilt, length)


def _mains_hum(rng: np.random.Generator, time: np.ndarray) -> np.ndarray:
    mains_hz = rng.choice([50, 60])
    hum = np.zeros_like(time)
    for harmonic in range(1, _HUM_HARMONICS + 1):
        amplitude = rng.uniform(0, 1)
        hum += amplitude * np.sin(2 * np.pi * mains_hz * harmonic * time)
    return hum


def room(rng: np.random.Generator, sr: int) -> np.ndarray:
    """A room's impulse response at the sample rate `sr`: the direct sound, and then echoes that die away."""
    time = np.arange(int(_ROOM_SECONDS * sr)) / sr
    white = rng.normal(size=len(time))
    rt60_seconds = rng.uniform(0.2, 0.6)  # the time in which the echoes fall by 60 dB, to 10 ** -3
    echoes = white * 10 ** (-3 * time / rt60_seconds)

    echo_level = rng.uniform(0.2, 0.6)  # relative to the direct sound
    echoes = echoes * echo_level / np.linalg.norm(echoes)
    return np.concatenate([[1.0], echoes])
