"""The callback that writes a Trainer's predictions to one HDF5 file.

Each rank appends its batches to a spool, in a hidden folder beside the output. At the end, rank 0 merges the spools
into one file in that folder, and renames it to the output.
"""

import contextlib
import io
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from lightning.pytorch import Callback
from lightning.pytorch.utilities import CombinedLoader

from batchloom.config_values import launch_path
from batchloom.datamodules.lightning_internals import recorded_indices
from batchloom.datamodules.loader import Loader
from batchloom.datamodules.ranks import all_gather, on_all_ranks
from batchloom.datasets.base import Dataset
from batchloom.loading.once_logger import log
from batchloom.ranges import Ints, ints
from batchloom.results.merging import check_writable, merge_spools
from batchloom.results.sources import write_classes
from batchloom.results.spool import Outputs, OutputSpec, Spool, to_arrays
from batchloom.results.volumes import check_blendable, has_patch_shape
from batchloom.sizes import MIB
from batchloom.storage.urls import is_url
from batchloom.transforms.chain import Chain

FORMAT = 1  # the version of the output's layout, stored in its attribute `batchloom_format`
_TASK = "write the predictions"
_CHUNK_CACHE_BYTES = 16 * MIB  # for the chunks that neighbouring patches share


def check_output(path: Path) -> None:
    """Raise `FileExistsError` if anything is at `path`, even a broken link."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists, and predictions never replace a file. Remove it, or choose a new name.")


class PredictionWriter(Callback):
    """Writes what `predict_step` returns to one HDF5 file, in the order of the source, from any number of ranks.

    A tensor is stored as `prediction`, and a dict under its keys. Predictions for patches are blended into whole
    volumes, stored as `<key>/<number of the volume>`. With several loaders, each has a group. `source/file`,
    `source/group` and `source/row` say where each sample came from. The file appears only when it is complete.

    Call `trainer.predict(..., return_predictions=False)`, or Lightning also keeps all predictions in memory.

    Args:
        path: A local file that does not exist yet, in a folder that all ranks can reach.

    Attributes:
        path: That file, as an absolute `Path`.

    Example:
        >>> import h5py
        >>> import numpy as np
        >>> from lightning.pytorch import LightningModule, Trainer
        >>> from batchloom import NPZDataModule, PredictionWriter
        >>> np.savez("new.npz", x=np.arange(5))
        >>> class Doubler(LightningModule):
        ...     def predict_step(self, batch):
        ...         return 2 * batch["x"]
        >>> writer = PredictionWriter("doubled.h5")
        >>> trainer = Trainer(callbacks=[writer], devices=1, logger=False, enable_progress_bar=False)
        >>> data = NPZDataModule(predict="new.npz", batch_size=2)
        >>> trainer.predict(Doubler(), datamodule=data, return_predictions=False)
        >>> with h5py.File("doubled.h5") as file:
        ...     file["prediction"][:].tolist()
        [0, 2, 4, 6, 8]
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not _is_local_path(path):
            raise ValueError("PredictionWriter needs the path of a local file, like 'predictions.h5'.")
        self.path = launch_path(path)

        # These describe the prediction under way.
        self._work_folder: Path | None = None
        self._keeps_parts = False
        self._loaders: list[Any] = []
        self._distinct_ranks: list[int] = []
        self._spools: list[Spool] = []  # this rank's, one for each loader

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Raise `FileExistsError`, before any work, if the file exists."""
        if stage == "predict":
            check_output(self.path)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        """Check that the loaders give every sample, and make the temporary folder that all ranks write in."""
        self._loaders = CombinedLoader(trainer.predict_dataloaders).flattened
        self._distinct_ranks = _ranks_with_distinct_samples(trainer)
        folder_name = trainer.strategy.broadcast(f".{self.path.name}.{uuid.uuid4().hex}.part")
        self._work_folder = self.path.with_name(folder_name)

        with on_all_ranks(trainer, _TASK, ValueError):
            for loader, batch_limit in zip(self._loaders, trainer.num_predict_batches, strict=True):
                _check_gives_every_sample(loader, batch_limit)
            if trainer.is_global_zero:
                self._work_folder.mkdir(parents=True)

        with on_all_ranks(trainer, _TASK, ValueError):
            _check_folder_is_shared(self._work_folder, trainer.global_rank)

        self._spools = [Spool(self._spool_path(index, trainer.global_rank)) for index in range(len(self._loaders))]

    def _spool_path(self, dataloader_idx: int, rank: int) -> Path:
        assert self._work_folder is not None
        return self._work_folder / f"loader{dataloader_idx}-rank{rank}.spool"

    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Append the batch's predictions to this rank's temporary file."""
        loader = self._loaders[dataloader_idx]
        spool = self._spools[dataloader_idx]
        samples = _sample_numbers(loader, batch_idx)
        arrays = to_arrays(outputs, sample_count=None if samples is None else len(samples))
        if samples is None:  # the loader does not number its samples, so they are numbered as they arrive
            if len(self._distinct_ranks) > 1:
                raise ValueError(
                    f"A {type(loader).__name__} does not say which samples each rank has, so "
                    "their order is unknown. Use a batchloom Loader, or one device."
                )
            first_array = next(iter(arrays.values()))
            samples = spool.manifest.sample_count + np.arange(len(first_array))

        if not spool.manifest.batch_count:
            _check_first_batch(loader, arrays)
        with self._naming_the_output():
            spool.append(samples, arrays)

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        """Merge the predictions of all ranks into the file. All ranks wait until it is written."""
        with on_all_ranks(trainer, _TASK, ValueError), self._naming_the_output():
            for spool in self._spools:
                spool.finish()

        self._keeps_parts = True  # they are all of the work now
        with on_all_ranks(trainer, _TASK, ValueError), self._naming_the_output():
            if trainer.is_global_zero:
                self._write_file(self._distinct_ranks, pl_module)
        self._keeps_parts = False
        self._clean_up()

    @contextlib.contextmanager
    def _naming_the_output(self) -> Iterator[None]:
        try:
            yield
        except FileExistsError:
            raise
        except OSError as error:
            kept = f" The predictions are kept in {self._work_folder}." if self._keeps_parts else ""
            remedy = "Make room on that disk, or choose another"
            raise OSError(f"{self.path} cannot be written: {error.strerror or error}. {remedy}.{kept}") from error

    def _write_file(self, ranks: list[int], model: Any) -> None:
        assert self._work_folder is not None
        temporary = self._work_folder / "unfinished"
        try:
            with _FailingLater(temporary, "w+") as stream:
                with h5py.File(stream, "w", rdcc_nbytes=_CHUNK_CACHE_BYTES) as file:
                    for dataloader_idx, loader in enumerate(self._loaders):
                        group = self._group_for_loader(file, dataloader_idx)
                        spools = [Spool.open_finished(self._spool_path(dataloader_idx, rank)) for rank in ranks]
                        merge_spools(group, spools, _batchloom_dataset(loader), stream.check)
                    write_classes(file, model)
                    file.attrs["batchloom_format"] = FORMAT
                stream.check()
                os.fsync(stream.fileno())
            self._move_into_place(temporary)
        finally:
            temporary.unlink(missing_ok=True)

    def _group_for_loader(self, file: h5py.File, dataloader_idx: int) -> h5py.Group:
        """A new group with the loader's name or number. A single loader without a name gets the file's root."""
        name = _name_of(self._loaders[dataloader_idx])
        if name:
            return file.create_group(name)
        if len(self._loaders) > 1:
            return file.create_group(str(dataloader_idx))
        return file

    def _move_into_place(self, temporary: Path) -> None:
        """Rename the finished file to `path`. If another file has taken that name, keep both."""
        if not os.path.lexists(self.path):
            temporary.rename(self.path)
            return

        random_tag = uuid.uuid4().hex[:8]
        other_path = self.path.with_name(f"{self.path.stem}.{random_tag}{self.path.suffix}")
        temporary.rename(other_path)
        self._keeps_parts = False
        raise FileExistsError(f"{self.path} has appeared meanwhile, so the predictions are in {other_path}.")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Remove the temporary folder, unless it has all predictions and only joining them has failed."""
        self._clean_up()

    def _clean_up(self) -> None:
        if self._work_folder is not None and self._keeps_parts:
            log.error("The parts of the predictions are kept in %s", self._work_folder)
        elif self._work_folder is not None:
            shutil.rmtree(self._work_folder, ignore_errors=True)
        self._work_folder = None
        self._keeps_parts = False
        self._loaders = []
        self._spools = []


class _FailingLater(io.FileIO):
    """A file that keeps its first failure to itself until `check`. HDF5 crashes when it closes one after a failure."""

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self._failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0

    def readinto(self, buffer: Any) -> int:
        """HDF5 reads what it has not written yet, and expects zeros."""
        view = memoryview(buffer).cast("B")
        count = super().readinto(view) or 0
        view[count:] = bytes(len(view) - count)
        return len(view)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure


def _name_of(loader: Any) -> str:
    return getattr(loader, "name", "") if isinstance(loader, Loader) else ""


def _check_first_batch(loader: Any, arrays: Outputs) -> None:
    specs = {key: OutputSpec.of(values) for key, values in arrays.items()}
    check_writable(_name_of(loader), specs)

    dataset = _batchloom_dataset(loader)
    patches = None if dataset is None else dataset.patches
    if patches is not None and any(has_patch_shape(spec, patches.shape) for spec in specs.values()):
        check_blendable(dataset, Chain(loader._last_source().config.options.transform).steps)


def _is_local_path(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    text = os.fspath(path)
    return bool(text) and not is_url(text)


def _check_folder_is_shared(folder: Path, rank: int) -> None:
    """Raise unless this rank sees the folder that rank 0 has made."""
    # By listing its parent, since a network file system may remember that a name was absent.
    if not (folder.parent.is_dir() and folder.name in os.listdir(folder.parent)):
        raise ValueError(
            f"Rank {rank} does not see the same {folder.parent} as rank 0. "
            "Write predictions to a folder that all nodes share."
        )


def _ranks_with_distinct_samples(trainer: Any) -> list[int]:
    """One rank for each shard of the data. Under model parallelism several ranks have the same samples."""
    shard = trainer.global_rank
    if trainer.distributed_sampler_kwargs:
        shard = trainer.distributed_sampler_kwargs.get("rank", shard)

    shard_of_rank = all_gather(trainer, shard)
    return [shard_of_rank.index(shard) for shard in sorted(set(shard_of_rank))]


def _batchloom_dataset(loader: Any) -> Dataset | None:
    """The dataset of a batchloom Loader. None for other loaders, and for iterable datasets."""
    if not isinstance(loader, Loader):
        return None
    dataset = loader._last_source().data.dataset
    return dataset if isinstance(dataset, Dataset) else None


def _check_gives_every_sample(loader: Any, batch_limit: float) -> None:
    """`batch_limit` is the number of batches that the Trainer will take from the loader."""
    batch_count: float
    try:
        batch_count = len(loader)
    except (TypeError, NotImplementedError):
        batch_count = math.inf
    if batch_limit < batch_count:
        raise ValueError(
            "PredictionWriter writes every sample, but `limit_predict_batches` or `fast_dev_run` would leave some "
            "out. Remove it, and choose samples with the source's `rows`."
        )

    dataset = _batchloom_dataset(loader)
    if dataset is None or not loader.training:
        return
    repeats_samples = bool(dataset.layout.sources) or dataset.layout.classes is not None
    config = loader._last_source().config
    drops_samples = batch_count * config.step_size < len(dataset)
    if repeats_samples or drops_samples or dataset.patches is not None:
        raise ValueError("A training Loader does not give each sample once and in its place. Set training=False.")


def _sample_numbers(loader: Any, batch_idx: int) -> Ints | None:
    """The numbers, within the loader's dataset, of the samples of a batch. None if the loader does not say."""
    if isinstance(loader, Loader):
        return loader._predicted_samples(batch_idx)

    indices_by_batch = recorded_indices(loader)
    return ints(indices_by_batch[batch_idx]) if indices_by_batch else None
