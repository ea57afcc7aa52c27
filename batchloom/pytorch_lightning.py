"""The DataModules and callbacks, for programs that import the separate `pytorch_lightning` package.

The classes in `batchloom` work with `lightning.pytorch`, and the Trainer of `pytorch_lightning` does not accept them.
Each class here has the same name, arguments and behaviour as the one in `batchloom`. Datasets, transforms and the
`Loader` work with both packages, so they are not repeated.

Example:
    >>> import pytorch_lightning
    >>> from batchloom.demos import digits
    >>> from batchloom.pytorch_lightning import HDF5DataModule
    >>> isinstance(HDF5DataModule(digits.path()), pytorch_lightning.LightningDataModule)
    True
"""

import lightning.pytorch
import pytorch_lightning

from batchloom.datamodules import arrays, base, clicks, dali, language_model, monitor, speech
from batchloom.results import writer

__all__ = [
    "ArrayDataModule",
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


# The classes below inherit from both packages. If `lightning.pytorch`'s default hooks came first, `pytorch_lightning`
# would take them for overrides. These two bases put its own hooks first.
class _DataHooks(pytorch_lightning.LightningDataModule, lightning.pytorch.LightningDataModule):  # type: ignore[misc]
    """A DataModule of both packages, with the default hooks of `pytorch_lightning`."""


class _CallbackHooks(pytorch_lightning.Callback, lightning.pytorch.Callback):  # type: ignore[misc]
    """A callback of both packages, with the default hooks of `pytorch_lightning`."""


# Each class takes the docstring of its original, since LightningCLI makes its help from that.
class DataMonitor(monitor.DataMonitor, _CallbackHooks):  # type: ignore[misc]
    __doc__ = monitor.DataMonitor.__doc__


class PredictionWriter(writer.PredictionWriter, _CallbackHooks):  # type: ignore[misc]
    __doc__ = writer.PredictionWriter.__doc__


class DataModule(base.DataModule, _DataHooks):  # type: ignore[misc]
    __doc__ = base.DataModule.__doc__
    _package = _PACKAGE


class DALIDataModule(dali.DALIDataModule, _DataHooks):  # type: ignore[misc]
    __doc__ = dali.DALIDataModule.__doc__
    _package = _PACKAGE


class ArrayDataModule(arrays.ArrayDataModule, DataModule):  # type: ignore[misc]
    __doc__ = str(arrays.ArrayDataModule.__doc__)


class HDF5DataModule(arrays.HDF5DataModule, DataModule):  # type: ignore[misc]
    __doc__ = str(arrays.HDF5DataModule.__doc__)


class NPZDataModule(arrays.NPZDataModule, DataModule):  # type: ignore[misc]
    __doc__ = str(arrays.NPZDataModule.__doc__)


class LanguageModelDataModule(language_model.LanguageModelDataModule, DataModule):  # type: ignore[misc]
    __doc__ = language_model.LanguageModelDataModule.__doc__


class SpeechDataModule(speech.SpeechDataModule, DataModule):  # type: ignore[misc]
    __doc__ = speech.SpeechDataModule.__doc__


class ClickHistoryDataModule(clicks.ClickHistoryDataModule, DataModule):  # type: ignore[misc]
    __doc__ = clicks.ClickHistoryDataModule.__doc__
