"""The DataModules and callbacks, for the separate `pytorch_lightning` package."""

import lightning.pytorch
import pytorch_lightning

from batchloom.datamodules import arrays, base, clicks, dali, language_model, monitor, speech, trainer_hooks
from batchloom.results import writer

__all__ = [
    "ClickHistoryDataModule",
    "DALIDataModule",
    "DataModule",
    "DataMonitor",
    "HDF5DataModule",
    "LanguageModelDataModule",
    "NPZDataModule",
    "PredictionWriter",
    "SpeechDataModule",
]

_PACKAGE = "pytorch_lightning"


# These two put the package's own hooks ahead of `lightning.pytorch`'s, which it would take for overrides.
class _DataHooks(pytorch_lightning.LightningDataModule, lightning.pytorch.LightningDataModule):  # type: ignore[misc]
    pass


class _CallbackHooks(pytorch_lightning.Callback, lightning.pytorch.Callback):  # type: ignore[misc]
    pass


class _TrainerHooks(trainer_hooks.TrainerHooks, _CallbackHooks):  # type: ignore[misc]
    pass


class DataMonitor(monitor.DataMonitor, _CallbackHooks):  # type: ignore[misc]
    __doc__ = monitor.DataMonitor.__doc__
    _package = _PACKAGE


class PredictionWriter(writer.PredictionWriter, _CallbackHooks):  # type: ignore[misc]
    __doc__ = writer.PredictionWriter.__doc__
    _package = _PACKAGE


class DataModule(base.DataModule, _DataHooks):  # type: ignore[misc]
    __doc__ = base.DataModule.__doc__
    _package = _PACKAGE
    _hooks_class = _TrainerHooks


class DALIDataModule(dali.DALIDataModule, _DataHooks):  # type: ignore[misc]
    __doc__ = dali.DALIDataModule.__doc__
    _package = _PACKAGE
    _hooks_class = _TrainerHooks


class HDF5DataModule(arrays.HDF5DataModule, DataModule):  # type: ignore[misc]
    __doc__ = arrays.HDF5DataModule.__doc__


class NPZDataModule(arrays.NPZDataModule, DataModule):  # type: ignore[misc]
    __doc__ = arrays.NPZDataModule.__doc__


class LanguageModelDataModule(language_model.LanguageModelDataModule, DataModule):  # type: ignore[misc]
    __doc__ = language_model.LanguageModelDataModule.__doc__


class SpeechDataModule(speech.SpeechDataModule, DataModule):  # type: ignore[misc]
    __doc__ = speech.SpeechDataModule.__doc__


class ClickHistoryDataModule(clicks.ClickHistoryDataModule, DataModule):  # type: ignore[misc]
    __doc__ = clicks.ClickHistoryDataModule.__doc__
