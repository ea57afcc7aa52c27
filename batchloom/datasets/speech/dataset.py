"""The dataset of noisy speech over one split of a `dataset.cfg`."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batchloom.config_values import launch_folder
from batchloom.datasets.base import LaidOutDataset, Location, Values
from batchloom.datasets.collation import Samples
from batchloom.datasets.speech.config import SPLITS, read_config
from batchloom.datasets.speech.features import SpeechFeatures
from batchloom.datasets.speech.mixing import SEEDS_PER_SAMPLE, Mixer, SpeechMixture
from batchloom.datasets.speech.options import (
    DEFAULT_GAINS,
    DEFAULT_P_REVERB,
    DEFAULT_SNRS,
    check_path,
    checked_mixing_options,
)
from batchloom.datasets.speech.recordings import AudioFile, Recording, RecordingPool
from batchloom.datasets.speech.signals import require
from batchloom.errors import DataError, check_choice
from batchloom.ranges import Ints, edges_of, range_of
from batchloom.reading.field import Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.storage.store import Store

_SIGNAL_KEYS = ("speech", "noise", "noisy")


class _BatchKeySpec(NamedTuple):
    """The shape and dtype of one key of a sample."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class SpeechDataset(LaidOutDataset):
    """Speech mixed with noise, from DeepFilterNet's `dataset.cfg` and HDF5 files.

    An epoch has a sample for each speech recording, times its file's sampling factor. A `Loader` mixes anew in each
    training epoch, while `dataset[i]` is always the same mixture.

    A sample has the target `speech`, the `noise`, the input `noisy` and its features `feat_erb` and `feat_spec`, each
    of shape `[1, frames, bins or bands]`. It also has `lengths`, the frames before any padding, the speech's
    `max_freq` in Hz, and the `snr` and `gain` that were drawn.

    Args:
        config: The `dataset.cfg`, which names the files of all splits.
        data_dir: Where those files are. By default, beside the config.
        split: "train", "valid" (or "val") or "test".
        seconds: The length of a sample.
        snrs: Signal-to-noise ratios to draw from, in dB. -100 and under make a sample without speech.
        gains: Gains to draw from, in dB.
        augment: False turns off the augmentations, generated noise, reverberation and distortions.
        p_reverb: How often the speech, and apart from it the noise, is put in a room, if the split has a `rir` file.
        distortions: The probability of each, by name: "clipping", "zeroing", "air_absorption", "band_limit" and
            "interfering_speakers". A list of names, or True for all, gives each 0.1.
        spectra: False makes `speech`, `noise` and `noisy` waveforms of shape `[1, samples]`. `lengths` then counts
            samples.
        sr: The sample rate of the batches. Audio at other rates is resampled.
        fft_size: Samples in a frame.
        hop_size: Samples from one frame to the next.
        nb_erb: Bands in `feat_erb`.
        min_nb_erb_freqs: The fewest frequency bins in a band.
        nb_spec: Bins in `feat_spec`. None leaves it out.
        norm_alpha: The decay of the means that normalise the features. None does not normalise.

    Attributes:
        split: "train", "valid" or "test".
        spectra: Whether the signals are spectra, rather than waveforms.
        features: The `SpeechFeatures` that makes the spectra and the features, for use at inference.

    Raises:
        DataError: If the config or a file is missing or damaged, or the split has no speech or no noise.
        ImportError: If the files or the augmentations need the `audio` extra, and it is not installed.

    Example:
        >>> import json, pathlib, h5py, numpy as np
        >>> from batchloom import SpeechDataset
        >>> for role in ("speech", "noise"):
        ...     with h5py.File(f"{role}.hdf5", "w") as file:
        ...         file[f"{role}/first"] = np.random.default_rng(0).integers(-999, 999, 48000, np.int16)
        >>> files = [["speech.hdf5"], ["noise.hdf5"]]
        >>> _ = pathlib.Path("dataset.cfg").write_text(json.dumps({"train": files, "valid": files, "test": files}))
        >>> with SpeechDataset("dataset.cfg", seconds=0.5, augment=False) as dataset:
        ...     sample = dataset[0]
        >>> sample["noisy"].shape, sample["feat_erb"].shape
        ((1, 50, 481), (1, 50, 32))
    """

    read_together = False

    def __init__(
        self,
        config: str | os.PathLike[str],
        data_dir: str | os.PathLike[str] | None = None,
        *,
        split: str = "train",
        seconds: float = 5.0,
        snrs: Sequence[float] = DEFAULT_SNRS,
        gains: Sequence[float] = DEFAULT_GAINS,
        augment: bool = True,
        p_reverb: float = DEFAULT_P_REVERB,
        distortions: Mapping[str, float] | Sequence[str] | bool | None = None,
        spectra: bool = True,
        sr: int = SpeechFeatures.sr,
        fft_size: int = SpeechFeatures.fft_size,
        hop_size: int = SpeechFeatures.hop_size,
        nb_erb: int = SpeechFeatures.nb_erb,
        min_nb_erb_freqs: int = SpeechFeatures.min_nb_erb_freqs,
        nb_spec: int | None = SpeechFeatures.nb_spec,
        norm_alpha: float | None = SpeechFeatures.norm_alpha,
    ) -> None:
        check_choice("split", split, (*SPLITS, "val"))
        self.split = "valid" if split == "val" else split
        self.spectra = spectra
        self.features = SpeechFeatures(
            sr=sr,
            fft_size=fft_size,
            hop_size=hop_size,
            nb_erb=nb_erb,
            min_nb_erb_freqs=min_nb_erb_freqs,
            nb_spec=nb_spec,
            norm_alpha=norm_alpha,
        )
        self._options = checked_mixing_options(
            self.features,
            spectra=spectra,
            seconds=seconds,
            snrs=snrs,
            gains=gains,
            augment=augment,
            p_reverb=p_reverb,
            distortions=distortions,
        )
        if augment:  # fail now, not at the first sample that happens to need them
            require("soxr")
            require("scipy.signal")

        config_path = _absolute_path("config", config)
        data_path = os.path.dirname(config_path) if data_dir is None else _absolute_path("data_dir", data_dir)
        files = [AudioFile(entry, sr) for entry in read_config(config_path, data_path, self.split)]
        self._speech_pool = RecordingPool(files, "speech")
        self._noise_pool = RecordingPool(files, "noise")
        self._room_pool = RecordingPool(files, "rir")
        self._check_pools(config_path)

        self.identity = digest("speech", *((file.role, file.weighted_count, file.names) for file in files))
        self._lay_out()

    def _check_pools(self, config_path: str) -> None:
        for role, pool in (("speech", self._speech_pool), ("noise", self._noise_pool)):
            if not pool:
                raise DataError(
                    f"{config_path}: the split {self.split!r} has no {role}. "
                    f"Add a file with the group {role!r} and a sampling factor above 0."
                )
        asks_for_rooms = self._options.p_reverb not in (0, DEFAULT_P_REVERB)
        if asks_for_rooms and not self._room_pool:
            warnings.warn(
                f"{config_path}: p_reverb has no effect, as the split {self.split!r} has no `rir` file.", stacklevel=3
            )

    def _training_options(self) -> list[str]:
        return ["new mixtures each epoch"] if self.split == "train" else []

    def _lay_out(self) -> None:
        """Number the samples file by file. Those of one file cycle through its recordings."""
        sources: list[tuple[int, float]] = []
        sample_counts = []
        for file in self._speech_pool.files:
            file_sources = self._sources_of(file)
            sources += file_sources
            sample_counts.append(sum(count for count, _ in file_sources))

        self._file_edges = edges_of(sample_counts)
        is_weighted = any(weight != 1 for _, weight in sources)
        self.layout = Layout(
            Runs([0], [sum(sample_counts)]),
            sample_bytes=sum(spec.nbytes for spec in self._output_specs().values()),
            sources=tuple(sources) if is_weighted else (),
        )

    def _sources_of(self, file: AudioFile) -> list[tuple[int, float]]:
        """A file's samples, as pairs of a count and a weight.

        In training, an unfinished last cycle is listed whole with a weight, so that each epoch draws from all of it.
        So 10 recordings with a factor of 2.3 are `[(20, 1.0), (10, 0.3)]`, and in evaluation `[(23, 1.0)]`.
        """
        cycle = len(file.names)
        remainder = file.weighted_count % cycle if self.split == "train" else 0
        sources = []
        if file.weighted_count > remainder:
            sources.append((file.weighted_count - remainder, 1.0))
        if remainder:
            sources.append((cycle, remainder / cycle))
        return sources

    def _output_specs(self) -> dict[str, _BatchKeySpec]:
        features = self.features
        frames = self._options.length // features.hop_size
        if self.spectra:
            signal_spec = _BatchKeySpec((1, frames, features.bins), "complex64")
        else:
            signal_spec = _BatchKeySpec((1, self._options.length), "float32")

        specs = dict.fromkeys(_SIGNAL_KEYS, signal_spec)
        specs["feat_erb"] = _BatchKeySpec((1, frames, features.nb_erb), "float32")
        if features.nb_spec is not None:
            specs["feat_spec"] = _BatchKeySpec((1, frames, features.nb_spec), "complex64")
        specs["lengths"] = _BatchKeySpec((), "int64")
        specs["max_freq"] = _BatchKeySpec((), "int64")
        specs["snr"] = _BatchKeySpec((), "float32")
        specs["gain"] = _BatchKeySpec((), "float32")
        return specs

    def sample_shapes(self) -> str:
        """The keys of a sample with their dtypes and shapes, as text."""
        descriptions = []
        for key, spec in self._output_specs().items():
            shape = str(list(spec.shape)) if spec.shape else ""
            descriptions.append(f"{key} {spec.dtype}{shape}")
        return ", ".join(descriptions)

    def locate(self, index: int) -> Location:
        """The speech recording that a sample starts with: its file, its path there, and its number in name order."""
        sample = int(self._checked([index])[0])
        file, number = self._first_recording(sample)
        return Location(file.file.path, file.path_of(number), number)

    def _first_recording(self, sample: int) -> Recording:
        file_index = int(range_of(self._file_edges, sample))
        file = self._speech_pool.files[file_index]
        sample_in_file = sample - int(self._file_edges[file_index])
        return Recording(file, sample_in_file % len(file.names))

    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        """Request nothing ahead, since which recordings a mixture needs depends on the lengths of those before."""
        return {}

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        """Read the recordings of these samples, and mix them."""
        if isinstance(values, Values):
            return self._mixed(samples, rng, values.store)
        with Store() as store:  # called by hand, with no loader
            return self._mixed(samples, rng, store)

    def _mixed(self, samples: Ints, rng: Draws, store: Store) -> Samples:
        batch = {key: np.empty((len(samples), *spec.shape), spec.dtype) for key, spec in self._output_specs().items()}
        mixer = Mixer(
            self._options,
            speech_pool=self._speech_pool,
            noise_pool=self._noise_pool,
            room_pool=self._room_pool,
            store=store,
            training=rng.training,
        )
        seeds = rng.child("speech").child(self.split).bits((SEEDS_PER_SAMPLE,)).tolist()
        for row, sample in enumerate(samples.tolist()):
            mixture = mixer.mix(self._first_recording(sample), seeds[row])
            self._write_row(batch, row, mixture)
        return batch

    def _write_row(self, batch: Samples, row: int, mixture: SpeechMixture) -> None:
        """Fill one row of the batch. A mixture that is too short is padded with zeros."""
        frames = len(mixture.speech) // self.features.hop_size
        if self.spectra:
            length = frames
            noisy_spectrum = self._write_spectra(batch, row, mixture, frames)
        else:
            length = len(mixture.speech)
            for key in _SIGNAL_KEYS:
                batch[key][row, 0, :length] = getattr(mixture, key)
            noisy_spectrum = np.empty((frames, self.features.bins), np.complex64)
            self.features._stft(mixture.noisy, out=noisy_spectrum)
        for key in _SIGNAL_KEYS:
            batch[key][row, 0, length:] = 0

        for key, feature in self.features._features_of(noisy_spectrum).items():
            batch[key][row, 0, :frames] = feature
            batch[key][row, 0, frames:] = 0

        batch["lengths"][row] = length
        batch["max_freq"][row] = mixture.max_freq
        batch["snr"][row] = mixture.snr
        batch["gain"][row] = mixture.gain

    def _write_spectra(self, batch: Samples, row: int, mixture: SpeechMixture, frames: int) -> np.ndarray:
        """Compute the three spectra straight into the batch, and return a view of the noisy one."""
        speech = batch["speech"][row, 0, :frames]
        noise = batch["noise"][row, 0, :frames]
        noisy = batch["noisy"][row, 0, :frames]
        self.features._stft(mixture.speech, out=speech)
        self.features._stft(mixture.noise, out=noise)
        if mixture.is_sum:  # the transform is linear, so a third one is not needed
            np.add(speech, noise, out=noisy)
        else:
            self.features._stft(mixture.noisy, out=noisy)
        return noisy


def _absolute_path(argument: str, path: str | os.PathLike[str]) -> str:
    check_path(argument, path)
    return os.path.join(launch_folder(), os.path.expanduser(path))
