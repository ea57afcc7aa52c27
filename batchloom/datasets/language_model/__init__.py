"""Language-model data: long runs of tokens, cut into windows."""

from batchloom.datasets.language_model.dataset import LanguageModelDataset

__all__ = ["LanguageModelDataset"]
