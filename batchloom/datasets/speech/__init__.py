"""Noisy speech, mixed on the fly from DeepFilterNet's files."""

from batchloom.datasets.speech.dataset import SpeechDataset
from batchloom.datasets.speech.features import SpeechFeatures

__all__ = ["SpeechDataset", "SpeechFeatures"]
