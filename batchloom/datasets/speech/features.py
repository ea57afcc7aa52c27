"""DeepFilterNet's spectrum and the two features that its models take."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from batchloom.errors import check_integer

_ERB_Q, _ERB_WIDTH = 9.265, 24.7
_FRAMES_AT_ONCE = 64  # so that the windowed frames are still in the CPU's cache for the FFT


@dataclass(frozen=True)
class SpeechFeatures:
    """Turns audio into `spec`, `feat_erb` and `feat_spec`. The defaults are DeepFilterNet's for training.

    Args:
        sr: The sample rate in Hz.
        fft_size: Samples in a frame.
        hop_size: Samples from one frame to the next, at most half a frame.
        nb_erb: Bands in `feat_erb`.
        min_nb_erb_freqs: The fewest frequency bins in a band.
        nb_spec: The lowest bins, which make `feat_spec`. None leaves it out.
        norm_alpha: The decay, each frame, of the running means that normalise both features. None does not normalise.
    """

    sr: int = 48000
    fft_size: int = 960
    hop_size: int = 480
    nb_erb: int = 32
    min_nb_erb_freqs: int = 2
    nb_spec: int | None = 96
    norm_alpha: float | None = 0.99

    def __post_init__(self) -> None:
        for name in ("sr", "fft_size", "hop_size", "nb_erb", "min_nb_erb_freqs", "nb_spec"):
            check_integer(name, getattr(self, name), optional=name == "nb_spec")
        alpha, bins = self.norm_alpha, f"the {self.bins} frequency bins of fft_size={self.fft_size}"
        if alpha is not None and not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
            raise ValueError(f"norm_alpha={alpha!r} is not valid. Give a number between 0 and 1, or None.")
        if 2 * self.hop_size > self.fft_size:
            raise ValueError(f"hop_size={self.hop_size} is more than half of fft_size={self.fft_size}. Lower it.")
        if (self.nb_spec or 0) > self.bins:
            raise ValueError(f"nb_spec={self.nb_spec} is more than {bins}. Lower it.")
        if self.nb_erb > self.bins or self.erb_widths[-1] < 1:
            raise ValueError(
                f"nb_erb={self.nb_erb} bands of min_nb_erb_freqs={self.min_nb_erb_freqs} or more do not fit in "
                f"{bins}. Lower either, or raise fft_size."
            )

    @property
    def bins(self) -> int:
        return self.fft_size // 2 + 1

    @cached_property
    def erb_widths(self) -> tuple[int, ...]:
        """The bins in each band."""
        scale = _ERB_WIDTH * _ERB_Q
        top = _ERB_Q * math.log(1 + self.sr // 2 / scale)
        widths, used = [], 0
        for band in range(1, self.nb_erb + 1):
            hertz = scale * (math.exp(band * top / self.nb_erb / _ERB_Q) - 1)
            widths.append(max(math.floor(hertz / (self.sr / self.fft_size) + 0.5) - used, self.min_nb_erb_freqs))
            used += widths[-1]
        widths[-1] += self.bins - used
        return tuple(widths)

    @cached_property
    def _window(self) -> np.ndarray:
        """Vorbis's window, times the part of the spectrum's scale that the FFT does not apply."""
        size = self.fft_size
        window = np.sin(np.pi / 2 * np.sin(np.pi * (np.arange(size) + 0.5) / size) ** 2)
        return (window * 2 * self.hop_size / size).astype(np.float32)

    def __call__(self, audio: torch.Tensor) -> dict[str, torch.Tensor]:
        """From `[channels, samples]` to `[channels, samples // hop_size, ...]`, on its device, with no gradient."""
        audio = torch.as_tensor(audio)
        if audio.ndim < 1 or not audio.is_floating_point():
            raise ValueError(
                f"Audio must be floating point, of shape [channels, samples], but it is {audio.dtype} of shape "
                f"{list(audio.shape)}. Divide int16 by 32767."
            )
        values = audio.detach().to("cpu", torch.float32).numpy()
        spec = np.empty((*values.shape[:-1], values.shape[-1] // self.hop_size, self.bins), np.complex64)
        for channel in np.ndindex(values.shape[:-1]):
            self._transform(values[channel], spec[channel])
        made = {"spec": spec} | self._features_of(spec)
        return {key: torch.from_numpy(value).to(audio.device) for key, value in made.items()}

    # In NumPy: torch would start a team of threads under each of the loader's.
    def _transform(self, signal: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, of `len(signal) // hop_size` frames, with the spectrum."""
        if not len(out):
            return
        padded = np.concatenate([np.zeros(self.fft_size - self.hop_size, np.float32), signal])
        frames = sliding_window_view(padded, self.fft_size)[:: self.hop_size]
        for start in range(0, len(out), _FRAMES_AT_ONCE):
            some = slice(start, start + _FRAMES_AT_ONCE)
            # Without a `norm`, NumPy works in float64 and takes three times as long.
            out[some] = np.fft.rfft(frames[some] * self._window, norm="forward")

    def _features_of(self, spec: np.ndarray) -> dict[str, np.ndarray]:
        alpha, widths = self.norm_alpha, np.array(self.erb_widths)
        magnitude = np.abs(spec)
        power = np.add.reduceat(np.square(magnitude), np.cumsum(widths) - widths, axis=-1) / widths.astype(np.float32)
        erb = 10 * np.log10(power + 1e-10)
        if alpha is not None:
            erb = (erb - _running_mean(erb, np.linspace(-60, -90, self.nb_erb), alpha)) / 40
        if self.nb_spec is None:
            return {"feat_erb": erb}
        low = spec[..., : self.nb_spec].copy()
        if alpha is not None:
            mean = _running_mean(magnitude[..., : self.nb_spec], np.linspace(1e-3, 1e-4, self.nb_spec), alpha)
            low *= 1 / np.sqrt(np.maximum(mean, 1e-30))  # a long silence takes the mean to 0
        return {"feat_erb": erb, "feat_spec": low}


def _running_mean(values: np.ndarray, initial: np.ndarray, alpha: float) -> np.ndarray:
    """`mean = alpha * mean + (1 - alpha) * value` at each frame, as a cumulative sum over many frames at a time."""
    means, mean = np.empty_like(values), initial
    most = max(1, int(-200 / math.log(alpha)))  # frames before the powers of alpha near the end of float64
    for start in range(0, values.shape[-2], most):
        part = values[..., start : start + most, :]
        powers = alpha ** np.arange(1.0, part.shape[-2] + 1)[:, None]
        sums = np.cumsum(part * ((1 - alpha) / powers), axis=-2)
        sums += mean
        sums *= powers
        means[..., start : start + most, :], mean = sums, sums[..., -1:, :]
    return means
