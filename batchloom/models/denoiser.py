"""A small speech enhancer: a recurrent network that turns each frequency bin up or down."""

import dataclasses
from typing import Any, Self

import torch
from torch import nn

from batchloom.datamodules.speech import SpeechDataModule
from batchloom.datasets.speech import SpeechFeatures
from batchloom.models.base import Model, check_sizes

_EPSILON = 1e-10  # added to energies, so that silence gives no division by zero or logarithm of zero


def si_sdr(estimate: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The scale-invariant signal-to-distortion ratio along the last axis, in dB."""
    correlation = (estimate * target).sum(dim=-1, keepdim=True)
    target_energy = target.square().sum(dim=-1, keepdim=True) + _EPSILON
    projection = correlation / target_energy * target

    signal_energy = projection.square().sum(dim=-1) + _EPSILON
    distortion_energy = (estimate - projection).square().sum(dim=-1) + _EPSILON
    return 10 * torch.log10(signal_energy / distortion_energy)


class Denoiser(Model):
    """A small speech enhancer, `model=denoiser`, for the spectra of `SpeechDataModule`.

    A GRU gives each frequency bin of each frame a gain from 0 to 1. The model logs each split's `loss`, which is the
    negative SI-SDR in dB. For `val` and `test` it also logs `si_sdr_gain`, the improvement over the noisy input.

    Args:
        features: The arguments of the `SpeechFeatures` that make its inputs.
        hidden: Units of the GRU.
        lr: Adam's learning rate.

    Example:
        >>> import torch
        >>> from batchloom.models.denoiser import Denoiser
        >>> model = Denoiser({"sr": 8000, "fft_size": 256, "hop_size": 128, "nb_erb": 16, "nb_spec": None})
        >>> noisy = torch.ones(2, 1, 10, 129, dtype=torch.complex64)  # clips, channels, frames, bins
        >>> enhanced = model(noisy, feat_erb=torch.zeros(2, 1, 10, 16))
        >>> model.waveform(enhanced).shape
        torch.Size([2, 1, 1152])
    """

    window: torch.Tensor  # a buffer: the window of the features' STFT

    def __init__(self, features: dict[str, Any], hidden: int = 96, lr: float = 0.003) -> None:
        super().__init__()
        check_sizes(hidden=hidden)
        self.save_hyperparameters()
        self.features = SpeechFeatures(**features)
        self.register_buffer("window", torch.from_numpy(self.features._window.copy()), persistent=False)

        input_size = self.features.nb_erb
        if self.features.nb_spec is not None:
            input_size += self.features.nb_spec
        self.encode = nn.Sequential(nn.Linear(input_size, hidden), nn.LayerNorm(hidden), nn.ReLU())
        self.recur = nn.GRU(hidden, hidden, batch_first=True)
        self.decode = nn.Sequential(nn.Linear(hidden, self.features.bins), nn.Sigmoid())

    @classmethod
    def for_data(cls, data: SpeechDataModule, **options: Any) -> Self:
        """Make a model for the features of a DataModule that has `spectra=True`. `options` go to the class."""
        if not isinstance(data, SpeechDataModule) or not data.spectra:
            raise ValueError("model=denoiser needs datamodule=speech, with spectra=true.")
        return cls(dataclasses.asdict(data.features), **options)

    def forward(
        self, noisy: torch.Tensor, feat_erb: torch.Tensor, feat_spec: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The enhanced spectrum, in the shape of `noisy`. The arguments are a batch's entries of the same names."""
        inputs = feat_erb
        if feat_spec is not None:
            inputs = torch.cat([feat_erb, feat_spec.abs().sqrt()], dim=-1)

        sequences = inputs.flatten(0, -3)  # each channel of each clip is a sequence of frames
        encoded = self.encode(sequences)
        context, _ = self.recur(encoded)
        gains = self.decode(encoded + context).float()
        return noisy * gains.view(noisy.shape)

    def waveform(self, spec: torch.Tensor) -> torch.Tensor:
        """Invert the features' STFT. The signal ends at the last sample for which `spec` has all frames."""
        *leading_shape, frame_count, bin_count = spec.shape
        fft_size = self.features.fft_size

        spectra = spec.reshape(-1, frame_count, bin_count)
        frames = torch.fft.irfft(spectra, fft_size, norm="forward") * self.window
        window_power = self.window.square().expand(1, frame_count, fft_size)
        signal = self._overlap_add(frames) / self._overlap_add(window_power)
        return signal.view(*leading_shape, -1)

    def _overlap_add(self, frames: torch.Tensor) -> torch.Tensor:
        """Add up frames of shape (signals, frames, fft_size), one hop apart, and trim both incomplete ends."""
        frame_count = frames.shape[1]
        fft_size = self.features.fft_size
        hop_size = self.features.hop_size

        length = (frame_count - 1) * hop_size + fft_size
        summed = nn.functional.fold(frames.mT, output_size=(1, length), kernel_size=(1, fft_size), stride=(1, hop_size))
        return summed.flatten(1)[:, fft_size - hop_size : frame_count * hop_size]

    def _step(self, batch: dict[str, torch.Tensor], split: str, dataloader_idx: int = 0) -> torch.Tensor:
        speech = self.waveform(batch["speech"])
        has_speech = speech.any(dim=-1)  # SI-SDR means nothing for a clip without speech
        count = int(has_speech.sum())

        def mean_si_sdr(spec: torch.Tensor) -> torch.Tensor:
            ratios = si_sdr(self.waveform(spec), speech)
            return ratios.where(has_speech, 0).sum() / max(1, count)

        enhanced_si_sdr = mean_si_sdr(self.predict_step(batch))
        loss = -enhanced_si_sdr
        self.log_mean(f"{split}/loss", loss, count)

        if split != "train":
            gain = enhanced_si_sdr - mean_si_sdr(batch["noisy"])
            self.log_mean(f"{split}/si_sdr_gain", gain, count)
        return loss

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> torch.Tensor:
        """The enhanced spectrum of each clip."""
        return self(batch["noisy"], batch["feat_erb"], batch.get("feat_spec"))
