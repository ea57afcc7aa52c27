"""Language-model data: files of tokens, served as windows or as whole examples.

`finding` names the files of a source, `shards` opens each, and `corpus` lays them end to end. `windows` or `examples`
then says which tokens each sample holds, and `batches` turns those into what a model takes. `dataset` joins these
steps.
"""

from batchloom.datasets.language_model.dataset import LanguageModelDataset

__all__ = ["LanguageModelDataset"]
