"""Fast, reproducible data loading for PyTorch Lightning, from the files that you already have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchloom.datamodules.arrays import ArrayDataModule as ArrayDataModule
    from batchloom.datamodules.arrays import HDF5DataModule as HDF5DataModule
    from batchloom.datamodules.arrays import NPZDataModule as NPZDataModule
    from batchloom.datamodules.base import DataModule as DataModule
    from batchloom.datamodules.clicks import ClickHistoryDataModule as ClickHistoryDataModule
    from batchloom.datamodules.dali import DALIDataModule as DALIDataModule
    from batchloom.datamodules.language_model import LanguageModelDataModule as LanguageModelDataModule
    from batchloom.datamodules.loader import Loader as Loader
    from batchloom.datamodules.monitor import DataMonitor as DataMonitor
    from batchloom.datamodules.speech import SpeechDataModule as SpeechDataModule
    from batchloom.datamodules.streaming import StreamingDataset as StreamingDataset
    from batchloom.datasets.arrays import ArrayDataset as ArrayDataset
    from batchloom.datasets.arrays import HDF5Dataset as HDF5Dataset
    from batchloom.datasets.arrays import NPZDataset as NPZDataset
    from batchloom.datasets.arrays.opening import open_field as open_field
    from batchloom.datasets.base import Dataset as Dataset
    from batchloom.datasets.clicks import ClickHistoryDataset as ClickHistoryDataset
    from batchloom.datasets.language_model import LanguageModelDataset as LanguageModelDataset
    from batchloom.datasets.speech import SpeechDataset as SpeechDataset
    from batchloom.datasets.speech import SpeechFeatures as SpeechFeatures
    from batchloom.errors import DataError as DataError
    from batchloom.loading.dali_loader import DALILoader as DALILoader
    from batchloom.results.writer import PredictionWriter as PredictionWriter

# Names load on first use: Hydra imports this package to find its configs, and torch is slow.
_HOMES = {
    "ArrayDataModule": "datamodules.arrays",
    "ArrayDataset": "datasets.arrays",
    "ClickHistoryDataModule": "datamodules.clicks",
    "ClickHistoryDataset": "datasets.clicks",
    "DALIDataModule": "datamodules.dali",
    "DALILoader": "loading.dali_loader",
    "DataError": "errors",
    "DataModule": "datamodules.base",
    "DataMonitor": "datamodules.monitor",
    "Dataset": "datasets.base",
    "HDF5DataModule": "datamodules.arrays",
    "HDF5Dataset": "datasets.arrays",
    "LanguageModelDataModule": "datamodules.language_model",
    "LanguageModelDataset": "datasets.language_model",
    "Loader": "datamodules.loader",
    "NPZDataModule": "datamodules.arrays",
    "NPZDataset": "datasets.arrays",
    "PredictionWriter": "results.writer",
    "SpeechDataModule": "datamodules.speech",
    "SpeechDataset": "datasets.speech",
    "SpeechFeatures": "datasets.speech",
    "StreamingDataset": "datamodules.streaming",
    "open_field": "datasets.arrays.opening",
}
_MODULES = ("testing", "transforms")
__all__ = list(_HOMES)
__version__ = "0.2.0"  # here, so that a checkout needs no package metadata


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"batchloom.{name}")
    if name not in _HOMES:
        advice = ". ArrayDataset and ArrayDataModule read all formats" if "Data" in name else ""
        raise AttributeError(f"module 'batchloom' has no attribute {name!r}{advice}")
    return getattr(import_module(f"batchloom.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
