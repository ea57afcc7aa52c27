"""The DataModule for speech enhancement."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from batchloom.datamodules.base import DataModule
from batchloom.datasets.speech.dataset import SpeechDataset, check_path, checked_recipe
from batchloom.datasets.speech.features import SpeechFeatures
from batchloom.datasets.speech.mixing import GAINS, P_REVERB, SNRS

_MIXING = ("seconds", "snrs", "gains", "augment", "p_reverb", "distortions", "spectra")
_FEATURES = tuple(each.name for each in dataclasses.fields(SpeechFeatures))


@dataclass(eq=False, repr=False)
class SpeechDataModule(DataModule):
    """Mixes speech with noise from DeepFilterNet's `dataset.cfg` and HDF5 files.

    Args:
        config: The `dataset.cfg`, which names the files of all splits.
        data_dir: Where those files are. By default, beside the config.
        seconds: The length of a sample.
        snrs: Signal-to-noise ratios to draw from, in dB. -100 and under make a sample without speech.
        gains: Gains to draw from, in dB.
        augment: False turns off the augmentations, reverberation and distortions.
        p_reverb: How often the speech, and apart from it the noise, is put in a room, if the split has a `rir` file.
        distortions: The probability of each, by name: "clipping", "zeroing", "air_absorption", "band_limit" and
            "interfering_speakers". A list of names, or True for all, gives each 0.1.
        spectra: False makes `speech`, `noise` and `noisy` waveforms.
        sr: The sample rate of the batches. This and the rest are the arguments of `SpeechFeatures`.
        fft_size: Samples in a frame.
        hop_size: Samples from one frame to the next.
        nb_erb: Bands in `feat_erb`.
        min_nb_erb_freqs: The fewest frequency bins in a band.
        nb_spec: Bins in `feat_spec`. None leaves it out.
        norm_alpha: The decay of the means that normalise the features. None does not normalise.
    """

    # Not arguments: each is the name of a split in the config.
    train: Any = field(default="train", init=False)
    val: Any = field(default="valid", init=False)
    test: Any = field(default="test", init=False)
    predict: Any = field(default="test", init=False)

    config: str | os.PathLike
    data_dir: str | os.PathLike | None = None
    _: KW_ONLY
    seconds: float = 5.0
    snrs: Sequence[float] = SNRS
    gains: Sequence[float] = GAINS
    augment: bool = True
    p_reverb: float = P_REVERB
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
        checked_recipe(self.features, **self._values(_MIXING))

    @property
    def features(self) -> SpeechFeatures:
        """What makes the features of the batches, for use at inference."""
        return SpeechFeatures(**self._values(_FEATURES))

    def _values(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def _build(self, source: Any, split: str) -> SpeechDataset:
        return SpeechDataset(self.config, self.data_dir, split=source, **self._values(_MIXING + _FEATURES))
