"""DeepFilterNet's spectrum, and the two features that its models take."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from batchloom.datasets.speech.signals import EPSILON
from batchloom.errors import check_integer

# The scale of equivalent rectangular bandwidths (ERB), on which the ear's frequency bands are equally wide.
_ERB_Q = 9.265
_ERB_MIN_WIDTH_HZ = 24.7

# DeepFilterNet's normalisation. Its running means start on a line from the lowest band or bin to the highest.
_INITIAL_ERB_MEANS_DB = (-60, -90)
_INITIAL_MAGNITUDE_MEANS = (1e-3, 1e-4)
_ERB_UNIT_DB = 40  # the distance from the mean that makes a feature of 1

_MIN_MAGNITUDE_MEAN = 1e-30  # a long silence would take the mean to 0, which cannot be divided by
_FRAMES_PER_FFT = 64  # so that the windowed frames are still in the CPU's cache for the FFT
_MIN_LOG_DECAY = -200  # keeps the powers of `norm_alpha`, and their inverses, well within the range of float64


@dataclass(frozen=True)
class SpeechFeatures:
    """Turns audio into DeepFilterNet's spectrum and features. The defaults are those that it trains with.

    Use it at inference to get what `SpeechDataset` gives in training. It needs no audio library.

    Args:
        sr: The sample rate in Hz.
        fft_size: Samples in a frame.
        hop_size: Samples from one frame to the next, at most half a frame.
        nb_erb: Bands in `feat_erb`.
        min_nb_erb_freqs: The fewest frequency bins in a band.
        nb_spec: The number of lowest bins, which make `feat_spec`. None leaves it out.
        norm_alpha: The decay, each frame, of the running means that normalise both features. None does not normalise.

    Raises:
        ValueError: If the hop is more than half a frame, or the bands or `nb_spec` do not fit in the bins.

    Example:
        >>> import torch
        >>> from batchloom import SpeechFeatures
        >>> features = SpeechFeatures()(torch.zeros(2, 48000))
        >>> {key: tuple(value.shape) for key, value in features.items()}
        {'spec': (2, 100, 481), 'feat_erb': (2, 100, 32), 'feat_spec': (2, 100, 96)}
    """

    sr: int = 48000
    fft_size: int = 960
    hop_size: int = 480
    nb_erb: int = 32
    min_nb_erb_freqs: int = 2
    nb_spec: int | None = 96
    norm_alpha: float | None = 0.99

    def __post_init__(self) -> None:
        for name in ("sr", "fft_size", "hop_size", "nb_erb", "min_nb_erb_freqs"):
            check_integer(name, getattr(self, name))
        check_integer("nb_spec", self.nb_spec, optional=True)
        alpha = self.norm_alpha
        if alpha is not None and not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
            raise ValueError(f"norm_alpha={alpha!r} is not valid. Give a number between 0 and 1, or None.")
        if 2 * self.hop_size > self.fft_size:
            raise ValueError(f"hop_size={self.hop_size} is more than half of fft_size={self.fft_size}. Lower it.")

        all_bins = f"the {self.bins} frequency bins of fft_size={self.fft_size}"
        if self.nb_spec is not None and self.nb_spec > self.bins:
            raise ValueError(f"nb_spec={self.nb_spec} is more than {all_bins}. Lower it.")
        if self.nb_erb > self.bins or self.erb_widths[-1] < 1:
            raise ValueError(
                f"nb_erb={self.nb_erb} bands of min_nb_erb_freqs={self.min_nb_erb_freqs} or more do not fit in "
                f"{all_bins}. Lower either, or raise fft_size."
            )

    @property
    def bins(self) -> int:
        """The number of frequency bins in a frame of `spec`."""
        return self.fft_size // 2 + 1

    @cached_property
    def erb_widths(self) -> tuple[int, ...]:
        """The number of bins in each band of `feat_erb`, from the lowest up. They add up to `bins`."""
        hertz_per_bin = self.sr / self.fft_size
        highest_erb = _hertz_to_erb(self.sr // 2)
        widths = []
        used_bins = 0
        for band in range(1, self.nb_erb + 1):
            upper_hertz = _erb_to_hertz(band * highest_erb / self.nb_erb)
            upper_bin = math.floor(upper_hertz / hertz_per_bin + 0.5)
            width = max(upper_bin - used_bins, self.min_nb_erb_freqs)
            widths.append(width)
            used_bins += width
        widths[-1] += self.bins - used_bins  # the last band ends with the last bin
        return tuple(widths)

    def __call__(self, audio: torch.Tensor) -> dict[str, torch.Tensor]:
        """Compute the features on the CPU and without gradients. The running means start afresh at each call.

        Args:
            audio: Floats of shape `[channels, samples]`, at the rate `sr`.

        Returns:
            The complex `spec`, the real `feat_erb` and, unless `nb_spec` is None, the complex `feat_spec`. Each has
            the shape `[channels, samples // hop_size, bins or bands]` and is on the device of `audio`.
        """
        audio = torch.as_tensor(audio, device=audio.device if isinstance(audio, torch.Tensor) else "cpu")
        if audio.ndim < 1 or not audio.is_floating_point():
            raise ValueError(
                f"Audio must be floating point, of shape [channels, samples], but it is {audio.dtype} of shape "
                f"{list(audio.shape)}. Divide int16 by 32767."
            )
        signals = audio.detach().to("cpu", torch.float32).numpy()

        channel_shape = signals.shape[:-1]
        frame_count = signals.shape[-1] // self.hop_size
        spec = np.empty((*channel_shape, frame_count, self.bins), np.complex64)
        for channel in np.ndindex(channel_shape):
            self._stft(signals[channel], out=spec[channel])

        arrays = {"spec": spec} | self._features_of(spec)
        return {key: torch.from_numpy(array).to(audio.device) for key, array in arrays.items()}

    @cached_property
    def _window(self) -> np.ndarray:
        """Vorbis's window, times the part of the spectrum's scale that the FFT does not apply."""
        size = self.fft_size
        sine = np.sin(np.pi * (np.arange(size) + 0.5) / size)
        window = np.sin(np.pi / 2 * sine**2)
        return (window * 2 * self.hop_size / size).astype(np.float32)

    def _stft(self, signal: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, of `len(signal) // hop_size` frames, with the short-time Fourier transform.

        It uses NumPy, because torch would start a team of threads under each of the loader's.
        """
        if not len(out):
            return
        leading_zeros = np.zeros(self.fft_size - self.hop_size, np.float32)
        padded = np.concatenate([leading_zeros, signal])
        frames = sliding_window_view(padded, self.fft_size)[:: self.hop_size]
        for start in range(0, len(out), _FRAMES_PER_FFT):
            block = slice(start, start + _FRAMES_PER_FFT)
            # Without a `norm`, NumPy works in float64 and takes three times as long.
            out[block] = np.fft.rfft(frames[block] * self._window, norm="forward")

    def _features_of(self, spec: np.ndarray) -> dict[str, np.ndarray]:
        magnitudes = np.abs(spec)
        features = {"feat_erb": self._erb_feature(magnitudes)}
        if self.nb_spec is not None:
            features["feat_spec"] = self._spec_feature(spec[..., : self.nb_spec], magnitudes[..., : self.nb_spec])
        return features

    def _erb_feature(self, magnitudes: np.ndarray) -> np.ndarray:
        """The mean power of each band in dB, normalised by its running mean."""
        widths = np.array(self.erb_widths)
        band_starts = np.cumsum(widths) - widths
        powers = np.add.reduceat(np.square(magnitudes), band_starts, axis=-1) / widths.astype(np.float32)
        decibels = 10 * np.log10(powers + EPSILON)
        if self.norm_alpha is None:
            return decibels

        initial_means = np.linspace(*_INITIAL_ERB_MEANS_DB, num=self.nb_erb)
        return (decibels - _running_mean(decibels, initial_means, self.norm_alpha)) / _ERB_UNIT_DB

    def _spec_feature(self, low_bins: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """The lowest bins, each divided by the square root of the running mean of its magnitude."""
        feature = low_bins.copy()
        if self.norm_alpha is not None:
            initial_means = np.linspace(*_INITIAL_MAGNITUDE_MEANS, num=low_bins.shape[-1])
            means = _running_mean(magnitudes, initial_means, self.norm_alpha)
            feature *= 1 / np.sqrt(np.maximum(means, _MIN_MAGNITUDE_MEAN))
        return feature


def _hertz_to_erb(hertz: float) -> float:
    return _ERB_Q * math.log(1 + hertz / (_ERB_MIN_WIDTH_HZ * _ERB_Q))


def _erb_to_hertz(erb: float) -> float:
    return _ERB_MIN_WIDTH_HZ * _ERB_Q * (math.exp(erb / _ERB_Q) - 1)


def _running_mean(values: np.ndarray, initial: np.ndarray, alpha: float) -> np.ndarray:
    """`mean = alpha * mean + (1 - alpha) * value` at each frame, where the frames are the last axis but one.

    To avoid a loop over the frames, it uses that after n of them the mean is a cumulative sum::

        alpha**n * (initial + sum((1 - alpha) * value[k] / alpha**k for k from 1 to n))

    The powers would underflow in a long signal, so it starts anew for each block of frames.
    """
    means = np.empty_like(values)
    mean_before_block = initial
    block_frames = max(1, int(_MIN_LOG_DECAY / math.log(alpha)))
    for start in range(0, values.shape[-2], block_frames):
        frames = slice(start, start + block_frames)
        block = values[..., frames, :]
        decays = alpha ** np.arange(1.0, block.shape[-2] + 1)[:, None]

        block_means = np.cumsum(block * ((1 - alpha) / decays), axis=-2)
        block_means += mean_before_block
        block_means *= decays

        means[..., frames, :] = block_means
        mean_before_block = block_means[..., -1:, :]
    return means
