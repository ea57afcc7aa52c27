"""Synthetic voices, noises and rooms in DeepFilterNet's layout. No recording is in two splits."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

from batchloom.io.writing import atomically

_VERSION = 1
_RECORDINGS = {"train": (192, 96, 16), "valid": (48, 24, 4), "test": (48, 24, 4)}  # of speech, noise and rooms
_FACTORS = {"train": 2, "valid": 2, "test": 4}


def write(target: str | os.PathLike[str], sr: int = 8000) -> Path:
    """Write `dataset.cfg` and its files in the folder `target`, unless they are there, and return its path."""
    folder, config = Path(target), {}
    makers: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {"speech": voice, "noise": noise, "rir": room}
    for at, (split, counts) in enumerate(_RECORDINGS.items()):
        config[split] = [[f"{role}_{split}.hdf5", _FACTORS[split] if role == "speech" else 1] for role in makers]
        for kind, ((role, make), count) in enumerate(zip(makers.items(), counts, strict=True)):
            if not (path := folder / f"{role}_{split}.hdf5").exists():
                rng = np.random.default_rng([at, kind])
                _write_file(path, role, sr, [make(rng, sr) for _ in range(count)])
    if not (path := folder / "dataset.cfg").exists():
        with atomically(path) as temporary:
            temporary.write_text(json.dumps(config, indent=2) + "\n")
    return path


def _write_file(path: Path, role: str, sr: int, recordings: list[np.ndarray]) -> None:
    with atomically(path) as temporary, h5py.File(temporary, "w") as file:
        file.attrs.update(sr=sr, max_freq=sr // 2, codec="pcm", dtype="int16", format_version=_VERSION)
        for number, signal in enumerate(recordings):
            values = np.round(signal * (16000 / np.abs(signal).max())).astype(np.int16)
            file.create_dataset(f"{role}/{number:04}.wav", data=values[None]).attrs["n_samples"] = len(values)


def voice(rng: np.random.Generator, sr: int) -> np.ndarray:
    """Vowels with short pauses: the harmonics of a gliding pitch, shaped by three formants."""
    pitch, parts = rng.uniform(90, 260), []
    for _ in range(rng.integers(4, 9)):
        length = int(rng.uniform(0.1, 0.3) * sr)
        glide = pitch * np.linspace(rng.uniform(0.85, 1.15), rng.uniform(0.85, 1.15), length)
        orders = np.arange(1, int(min(sr / 2, 4000) / glide.max()) + 1)[:, None]
        formants = rng.uniform([300, 900, 2300], [850, 2200, 3200])
        levels = (np.array([1, 0.5, 0.25]) / (1 + ((orders * glide.mean() - formants) / 120) ** 2)).sum(
            1, keepdims=True
        )
        vowel = (levels * np.sin(orders * np.cumsum(2 * np.pi * glide / sr) + rng.uniform(0, 7, orders.shape))).sum(0)
        parts += [vowel * np.hanning(length) ** 0.5 * rng.uniform(0.5, 1), np.zeros(int(rng.uniform(0.02, 0.2) * sr))]
    return np.concatenate(parts)


def noise(rng: np.random.Generator, sr: int) -> np.ndarray:
    """A hiss or rumble with one resonance. Some throb, and some have a mains hum."""
    length = int(rng.uniform(1, 3) * sr)
    hertz, time = np.fft.rfftfreq(length, 1 / sr), np.arange(length) / sr
    resonance = 1 + rng.uniform(0, 5) / (1 + ((hertz - rng.uniform(0, sr / 2)) / rng.uniform(50, 500)) ** 2)
    signal = np.fft.irfft(
        np.fft.rfft(rng.normal(size=length)) * resonance * (hertz + 100) ** rng.uniform(-1, 0.3), length
    )
    signal *= (1 + rng.uniform(0, 0.6) * np.sin(2 * np.pi * rng.uniform(0.5, 8) * time)) / signal.std()
    if rng.random() < 0.3:
        mains = rng.choice([50, 60])
        signal += sum(rng.uniform(0, 1) * np.sin(2 * np.pi * mains * order * time) for order in range(1, 6))
    return signal


def room(rng: np.random.Generator, sr: int) -> np.ndarray:
    """The direct sound, then echoes that die away."""
    time = np.arange(int(0.4 * sr)) / sr
    echoes = rng.normal(size=len(time)) * 10 ** (-3 * time / rng.uniform(0.2, 0.6))
    return np.concatenate([[1.0], echoes * rng.uniform(0.2, 0.6) / np.linalg.norm(echoes)])
