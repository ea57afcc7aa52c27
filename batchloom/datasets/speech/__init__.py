"""Noisy speech, mixed on the fly from DeepFilterNet's files.

`config` reads the list of files, `recordings` draws recordings from them, and `clips` decodes one. `mixing` makes a
sample of those, with `augmentations` and `distortions`. `features` gives its spectra, and `dataset` puts the samples in
a batch.
"""

from batchloom.datasets.speech.dataset import SpeechDataset
from batchloom.datasets.speech.features import SpeechFeatures

__all__ = ["SpeechDataset", "SpeechFeatures"]
