"""The DataModule for speech enhancement."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from batchloom.datamodules.base import DataModule
from batchloom.datasets.speech.dataset import SpeechDataset
from batchloom.datasets.speech.features import SpeechFeatures
from batchloom.datasets.speech.options import (
    DEFAULT_GAINS,
    DEFAULT_P_REVERB,
    DEFAULT_SNRS,
    check_path,
    checked_mixing_options,
)

_MIXING_OPTIONS = ("seconds", "snrs", "gains", "augment", "p_reverb", "distortions", "spectra")
_FEATURE_OPTIONS = tuple(option.name for option in dataclasses.fields(SpeechFeatures))


@dataclass(eq=False, repr=False)
class SpeechDataModule(DataModule):
    """Mixes speech with noise from DeepFilterNet's `dataset.cfg` and HDF5 files.

    The config names the files of each split, so `train`, `val`, `test` and `predict` are not arguments; `predict` reads
    the config's `test`. It takes the other arguments of `DataModule`, and the options that all DataModules share with
    `Loader`.

    Args:
        config: The `dataset.cfg`, which names the files of all splits.
        data_dir: The folder of those files. By default, that of the config.
        seconds: The length of a sample.
        snrs: Signal-to-noise ratios to draw from, in dB. -100 and under make a sample without speech.
        gains: Gains to draw from, in dB.
        augment: False turns off the augmentations, reverberation and distortions.
        p_reverb: The probability of reverberation, if the split has a `rir` file. It is drawn separately for the
            speech and the noise.
        distortions: The probability of each, by name: "clipping", "zeroing", "air_absorption", "band_limit" and
            "interfering_speakers". A list of names, or True for all, gives each 0.1.
        spectra: False gives `speech`, `noise` and `noisy` as waveforms instead of spectra.
        sr: The sample rate of the batches. This and the rest are the arguments of `SpeechFeatures`.
        fft_size: Samples in a frame.
        hop_size: Samples from one frame to the next.
        nb_erb: Bands in `feat_erb`.
        min_nb_erb_freqs: The fewest frequency bins in a band.
        nb_spec: Bins in `feat_spec`. None leaves it out.
        norm_alpha: The decay of the means that normalise the features. None does not normalise.

    Example:
        >>> from batchloom import SpeechDataModule
        >>> from batchloom.demos import speech
        >>> config = speech.write("speech", sr=1000)
        >>> data = SpeechDataModule(config, sr=1000, seconds=0.5, spectra=False, batch_size=2, max_batches=1)
        >>> [batch["noisy"].shape for batch in data.train_dataloader()]
        [torch.Size([2, 1, 500])]
    """

    # These are not arguments. The source of each split is its name in the config.
    train: Any = field(default="train", init=False)
    val: Any = field(default="valid", init=False)
    test: Any = field(default="test", init=False)
    predict: Any = field(default="test", init=False)

    config: str | os.PathLike
    data_dir: str | os.PathLike | None = None
    _: KW_ONLY
    seconds: float = 5.0
    snrs: Sequence[float] = DEFAULT_SNRS
    gains: Sequence[float] = DEFAULT_GAINS
    augment: bool = True
    p_reverb: float = DEFAULT_P_REVERB
    distortions: Mapping[str, float] | Sequence[str] | bool | None = None
    spectra: bool = True
    sr: int = SpeechFeatures.sr
    fft_size: int = SpeechFeatures.fft_size
    hop_size: int = SpeechFeatures.hop_size
    nb_erb: int = SpeechFeatures.nb_erb
    min_nb_erb_freqs: int = SpeechFeatures.min_nb_erb_freqs
    nb_spec: int | None = SpeechFeatures.nb_spec
    norm_alpha: float | None = SpeechFeatures.norm_alpha

    def _check_data_options(self) -> None:
        super()._check_data_options()
        check_path("config", self.config)
        checked_mixing_options(self.features, **self._arguments(*_MIXING_OPTIONS))

    @property
    def features(self) -> SpeechFeatures:
        """The `SpeechFeatures` that the batches are made with. Use it to make the same features at inference."""
        return SpeechFeatures(**self._arguments(*_FEATURE_OPTIONS))

    def _build(self, source: Any, split: str) -> SpeechDataset:
        options = self._arguments(*_MIXING_OPTIONS, *_FEATURE_OPTIONS)
        return SpeechDataset(self.config, self.data_dir, split=source, **options)
