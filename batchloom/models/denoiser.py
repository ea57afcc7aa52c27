"""A small speech enhancer: a recurrent network that turns each frequency bin up or down."""

import dataclasses
from typing import Any, Self

import torch
from torch import nn

from batchloom.datamodules.speech import SpeechDataModule
from batchloom.datasets.speech import SpeechFeatures
from batchloom.errors import check_integer
from batchloom.models.base import Model


def si_sdr(estimate: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The scale-invariant signal-to-distortion ratio along the last axis, in dB."""
    scale = (estimate * target).sum(-1, keepdim=True) / (target.square().sum(-1, keepdim=True) + 1e-10)
    wanted = scale * target
    return 10 * torch.log10((wanted.square().sum(-1) + 1e-10) / ((estimate - wanted).square().sum(-1) + 1e-10))


class Denoiser(Model):
    """Takes a batch's `noisy`, `feat_erb` and `feat_spec`, and returns the enhanced spectrum.

    Args:
        features: The arguments of the `SpeechFeatures` that make its inputs.
        hidden: Units of the GRU.
        lr: For Adam.
    """

    window: torch.Tensor

    def __init__(self, features: dict[str, Any], hidden: int = 96, lr: float = 0.003) -> None:
        super().__init__()
        check_integer("hidden", hidden)
        self.save_hyperparameters()
        self.features = made = SpeechFeatures(**features)
        self.register_buffer("window", torch.from_numpy(made._window.copy()), persistent=False)
        self.encode = nn.Sequential(
            nn.Linear(made.nb_erb + (made.nb_spec or 0), hidden), nn.LayerNorm(hidden), nn.ReLU()
        )
        self.recur = nn.GRU(hidden, hidden, batch_first=True)
        self.decode = nn.Sequential(nn.Linear(hidden, made.bins), nn.Sigmoid())

    @classmethod
    def for_data(cls, data: SpeechDataModule, **options: Any) -> Self:
        if not isinstance(data, SpeechDataModule) or not data.spectra:
            raise ValueError("model=denoiser needs datamodule=speech, with spectra=true.")
        return cls(dataclasses.asdict(data.features), **options)

    def forward(
        self, noisy: torch.Tensor, feat_erb: torch.Tensor, feat_spec: torch.Tensor | None = None
    ) -> torch.Tensor:
        inputs = feat_erb if feat_spec is None else torch.cat([feat_erb, feat_spec.abs().sqrt()], -1)
        encoded = self.encode(inputs.flatten(0, -3))
        return noisy * self.decode(encoded + self.recur(encoded)[0]).float().view(noisy.shape)

    def waveform(self, spec: torch.Tensor) -> torch.Tensor:
        """The inverse of the features' STFT, up to the last sample that all its frames have reached."""
        size, hop, frames = self.features.fft_size, self.features.hop_size, spec.shape[-2]

        def overlapped(pieces: torch.Tensor) -> torch.Tensor:
            whole = nn.functional.fold(pieces.mT, (1, (frames - 1) * hop + size), (1, size), stride=(1, hop))
            return whole.flatten(1)[:, size - hop : frames * hop]

        pieces = torch.fft.irfft(spec.reshape(-1, *spec.shape[-2:]), size, norm="forward") * self.window
        signal = overlapped(pieces) / overlapped(self.window.square().expand(1, frames, size))
        return signal.view(*spec.shape[:-2], -1)

    def _step(self, batch: dict[str, torch.Tensor], split: str) -> torch.Tensor:
        speech = self.waveform(batch["speech"])
        spoken = speech.any(-1)  # SI-SDR means nothing without speech
        count = int(spoken.sum())

        def score(spec: torch.Tensor) -> torch.Tensor:
            return (si_sdr(self.waveform(spec), speech) * spoken).sum() / max(1, count)

        enhanced = score(self.predict_step(batch))
        self.log_mean(f"{split}/loss", -enhanced, count)
        if split != "train":
            self.log_mean(f"{split}/si_sdr_gain", enhanced - score(batch["noisy"]), count)
        return -enhanced

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._step(batch, "val")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._step(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int = 0) -> torch.Tensor:
        return self(batch["noisy"], batch["feat_erb"], batch.get("feat_spec"))

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.hparams["lr"])
