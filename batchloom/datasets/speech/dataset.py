"""The samples of one split of a `dataset.cfg`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchloom.config_values import launch_folder
from batchloom.datasets.base import LaidOutDataset, Location
from batchloom.datasets.collation import Samples
from batchloom.datasets.speech.config import SPLITS, read_config
from batchloom.datasets.speech.features import SpeechFeatures
from batchloom.datasets.speech.libraries import library
from batchloom.datasets.speech.mixing import GAINS, P_REVERB, SNRS, STREAMS, Mixer, Mixture, Recipe
from batchloom.datasets.speech.recordings import ROLES, AudioFile, Pool
from batchloom.errors import DataError, check_choice
from batchloom.io.store import Store
from batchloom.ranges import Ints, edges_of, range_of
from batchloom.reading.field import Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs

_SIGNALS = ("speech", "noise", "noisy")


def checked_recipe(features: SpeechFeatures, spectra: bool, **mixing: Any) -> Recipe:
    check_choice("spectra", spectra, (False, True))
    recipe = Recipe(features.sr, **mixing)
    if recipe.length < features.hop_size:
        raise ValueError(
            f"seconds={mixing['seconds']} is {recipe.length} samples, less than hop_size={features.hop_size}. Raise it."
        )
    return recipe


def check_path(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name}={value!r} is not valid. Give a path.")


class SpeechDataset(LaidOutDataset):
    """Speech mixed with noise. A Loader mixes anew each training epoch; `dataset[i]` is always the same.

    `split` is "train", "valid" (or "val") or "test". The other arguments are those of `SpeechDataModule`.
    """

    read_together = False

    def __init__(
        self,
        config: str | os.PathLike[str],
        data_dir: str | os.PathLike[str] | None = None,
        *,
        split: str = "train",
        seconds: float = 5.0,
        snrs: Sequence[float] = SNRS,
        gains: Sequence[float] = GAINS,
        augment: bool = True,
        p_reverb: float = P_REVERB,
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
        self.split, self.spectra = "valid" if split == "val" else split, spectra
        self.features = SpeechFeatures(sr, fft_size, hop_size, nb_erb, min_nb_erb_freqs, nb_spec, norm_alpha)
        levels = {"seconds": seconds, "snrs": snrs, "gains": gains}
        self._recipe = checked_recipe(
            self.features, spectra, **levels, augment=augment, p_reverb=p_reverb, distortions=distortions
        )
        if augment:  # now, not at the first sample that happens to need them
            library("soxr"), library("scipy.signal")
        files = self._open(config, data_dir)
        self.identity = digest("speech", *((file.role, file.entries, file.names) for file in files))
        self._lay_out()

    def _open(self, config: str | os.PathLike[str], data_dir: str | os.PathLike[str] | None) -> list[AudioFile]:
        check_path("config", config)
        path = os.path.join(launch_folder(), os.path.expanduser(config))
        check_path("data_dir", data_dir := os.path.dirname(path) if data_dir is None else data_dir)
        entries = read_config(path, os.path.join(launch_folder(), os.path.expanduser(data_dir)), self.split)
        files = [AudioFile(entry, self.features.sr) for entry in entries]
        self._speech, self._noise, self._rooms = (Pool(files, role) for role in ROLES)
        for role, pool in (("speech", self._speech), ("noise", self._noise)):
            if not pool:
                raise DataError(
                    f"{path}: the split {self.split!r} has no {role}. "
                    f"Add a file with the group {role!r} and a sampling factor above 0."
                )
        if not self._rooms and self._recipe.p_reverb not in (0, P_REVERB):
            warnings.warn(
                f"{path}: p_reverb has no effect, as the split {self.split!r} has no `rir` file.", stacklevel=3
            )
        return files

    def _lay_out(self) -> None:
        """A file's samples cycle through its recordings.

        In training, an unfinished last cycle is listed whole with a weight, so that each epoch draws from all of it.
        """
        counts, sources = [], list[tuple[int, float]]()
        for file in self._speech.files:
            cycle = len(file.names)
            rest = file.entries % cycle if self.split == "train" else 0
            parts = [(file.entries - rest, 1.0), (cycle, rest / cycle)]
            parts = [(count, weight) for count, weight in parts if count and weight]
            counts.append(sum(count for count, _ in parts))
            sources += parts
        self._edges = edges_of(counts)
        self.layout = Layout(
            Runs([0], [sum(counts)]),
            sample_bytes=sum(int(np.prod(shape)) * np.dtype(kind).itemsize for shape, kind in self._forms().values()),
            sources=tuple(sources) if any(weight != 1 for _, weight in sources) else (),
        )

    def _forms(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each key of a sample."""
        features, length = self.features, self._recipe.length
        frames = length // features.hop_size
        signal = ((1, frames, features.bins), "complex64") if self.spectra else ((1, length), "float32")
        forms: dict[str, tuple[tuple[int, ...], str]] = dict.fromkeys(_SIGNALS, signal)
        forms["feat_erb"] = (1, frames, features.nb_erb), "float32"
        if features.nb_spec is not None:
            forms["feat_spec"] = (1, frames, features.nb_spec), "complex64"
        return forms | {
            "lengths": ((), "int64"),
            "max_freq": ((), "int64"),
            "snr": ((), "float32"),
            "gain": ((), "float32"),
        }

    def sample_shapes(self) -> str:
        return ", ".join(f"{key} {kind}{list(shape) or ''}" for key, (shape, kind) in self._forms().items())

    def _recording(self, row: int) -> tuple[AudioFile, int]:
        at = int(range_of(self._edges, row))
        file = self._speech.files[at]
        return file, (row - int(self._edges[at])) % len(file.names)

    def locate(self, index: int) -> Location:
        """The speech recording that a sample starts with: its file, its path there, and its number by name."""
        file, number = self._recording(int(self._checked([index])[0]))
        return Location(file.file.path, file.path_of(number), number)

    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        """Nothing: which recordings a mixture needs depends on the lengths of those before."""
        return {}

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        with Store() as store:
            return self._assembled(values, samples, rng, store)

    def _assembled(self, values: Samples, samples: Ints, rng: Draws, store: Store) -> Samples:
        made = {key: np.empty((len(samples), *shape), kind) for key, (shape, kind) in self._forms().items()}
        mixer = Mixer(self._recipe, self._speech, self._noise, self._rooms, store, rng.training)
        seeds = rng.child("speech").child(self.split).bits((STREAMS,)).tolist()
        for at, sample in enumerate(samples.tolist()):
            self._store(mixer.mixture(self._recording(sample), seeds[at]), made, at)
        return made

    def _store(self, mixture: Mixture, samples: Samples, at: int) -> None:
        features, length = self.features, len(mixture.speech)
        frames = length // features.hop_size
        speech, noise, noisy = (samples[key][at, 0, : frames if self.spectra else length] for key in _SIGNALS)
        if self.spectra:
            features._transform(mixture.speech, speech)
            features._transform(mixture.noise, noise)
        else:
            speech[:], noise[:], noisy[:] = mixture.speech, mixture.noise, mixture.noisy
        spectrum = noisy if self.spectra else np.empty((frames, features.bins), np.complex64)
        if self.spectra and mixture.is_sum:
            np.add(speech, noise, out=spectrum)
        else:
            features._transform(mixture.noisy, spectrum)
        for key, values in features._features_of(spectrum).items():
            samples[key][at, 0, :frames] = values
            samples[key][at, 0, frames:] = 0
        for key in _SIGNALS:
            samples[key][at, 0, len(noisy) :] = 0
        samples["lengths"][at] = len(noisy)
        for key in ("max_freq", "snr", "gain"):
            samples[key][at] = getattr(mixture, key)
