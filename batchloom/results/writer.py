"""The callback that writes a Trainer's predictions to one HDF5 file."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from lightning.pytorch import Callback

from batchloom.config_values import launch_folder
from batchloom.datamodules.packages import ForOnePackage
from batchloom.datasets.base import Dataset
from batchloom.io.urls import is_url
from batchloom.loading.loader import Loader
from batchloom.ranges import Ints, ints
from batchloom.results.merging import merge
from batchloom.results.spool import Spool, as_arrays
from batchloom.sizes import MIB

FORMAT = 1
_CHUNK_CACHE_BYTES = 16 * MIB  # for the chunks that neighbouring patches share


def check_output(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists, and predictions never replace a file. Remove it, or choose a new name.")


class PredictionWriter(ForOnePackage, Callback):
    """Writes what `predict_step` returns to one HDF5 file, in the order of the source, from any number of ranks.

    A tensor is stored as `prediction`, and a dict under its keys. Patches are blended into volumes,
    `<key>/<number of the volume>`. With several loaders, each has a group. The file appears only when it is whole.
    Call `trainer.predict(..., return_predictions=False)`, or Lightning also keeps them all in memory.

    Args:
        path: A file that does not exist yet, in a folder that all ranks can reach.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or is_url(os.fspath(path)):
            raise ValueError("PredictionWriter needs the path of a local file, like 'predictions.h5'.")
        self.path = Path(launch_folder(), os.path.expanduser(path))
        self._folder: Path | None = None  # of the work under way
        self._loaders: list[Any] = []
        self._spools: list[Spool] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "predict":
            check_output(self.path)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._loaders = list(trainer.predict_loop._combined_loader.flattened)
        name = trainer.strategy.broadcast(f".{self.path.name}.{uuid.uuid4().hex}.part")
        self._folder = self.path.with_name(name)
        _on_all_ranks(trainer, lambda: self._prepare(trainer))
        _on_all_ranks(trainer, lambda: self._check_folder_is_shared(trainer))
        self._spools = [Spool(self._spool_path(place, trainer.global_rank)) for place in range(len(self._loaders))]

    def _prepare(self, trainer: Any) -> None:
        assert self._folder is not None
        for loader, batches in zip(self._loaders, trainer.num_predict_batches, strict=True):
            _check_loader(loader, batches)
        if trainer.is_global_zero:
            self._folder.mkdir(parents=True)

    def _check_folder_is_shared(self, trainer: Any) -> None:
        assert self._folder is not None
        # By listing, since a network file system may remember that a name was absent.
        if not (self.path.parent.is_dir() and self._folder.name in os.listdir(self.path.parent)):
            raise ValueError(
                f"Rank {trainer.global_rank} does not see the same {self.path.parent} as rank 0. "
                "Write predictions to a folder that all nodes share."
            )

    def _spool_path(self, loader: int, rank: int) -> Path:
        assert self._folder is not None
        return self._folder / f"loader{loader}-rank{rank}.spool"

    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        spool = self._spools[dataloader_idx]
        samples = _samples_of(self._loaders[dataloader_idx], batch_idx)
        arrays = as_arrays(outputs, None if samples is None else len(samples))
        if samples is None:
            if trainer.world_size > 1:
                raise ValueError(
                    f"A {type(self._loaders[dataloader_idx]).__name__} does not say which samples each rank has, so "
                    "their order is unknown. Use a batchloom Loader, or one device."
                )
            samples = spool.summary.samples + np.arange(len(next(iter(arrays.values()))))
        spool.append(samples, arrays)

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        _on_all_ranks(trainer, self._finish_spools)
        # Under model parallelism several ranks have the same samples, and the first of them stands for all.
        own_share = (trainer.distributed_sampler_kwargs or {}).get("rank", trainer.global_rank)
        shares = _gathered(trainer, own_share)
        ranks = [shares.index(share) for share in sorted(set(shares))]
        try:
            _on_all_ranks(trainer, lambda: self._write(ranks) if trainer.is_global_zero else None)
        finally:
            self._clean_up()

    def _finish_spools(self) -> None:
        for spool in self._spools:
            spool.finish()

    def _write(self, ranks: list[int]) -> None:
        assert self._folder is not None
        unfinished = self._folder / "unfinished"
        with h5py.File(unfinished, "w", rdcc_nbytes=_CHUNK_CACHE_BYTES) as file:
            for place, loader in enumerate(self._loaders):
                name = getattr(loader, "name", "") if isinstance(loader, Loader) else ""
                group = file.create_group(name or str(place)) if name or len(self._loaders) > 1 else file
                spools = [Spool.finished_at(self._spool_path(place, rank)) for rank in ranks]
                dataset = _our_dataset(loader)
                patched = dataset if getattr(dataset, "patches", None) is not None else None
                merge(group, spools, None if dataset is None else len(dataset), patched)
            file.attrs["batchloom_format"] = FORMAT
        with unfinished.open("rb+") as written:
            os.fsync(written.fileno())
        self._publish(unfinished)

    def _publish(self, whole: Path) -> None:
        if not os.path.lexists(self.path):
            whole.rename(self.path)
            return
        aside = self.path.with_name(f"{self.path.stem}.{uuid.uuid4().hex[:8]}{self.path.suffix}")
        whole.rename(aside)
        raise FileExistsError(f"{self.path} has appeared meanwhile, so the predictions are in {aside}.")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._clean_up()

    def _clean_up(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None
        self._loaders = []
        self._spools = []


def _our_dataset(loader: Any) -> Dataset | None:
    dataset = loader._last_source().data.dataset if isinstance(loader, Loader) else None
    return dataset if isinstance(dataset, Dataset) else None


def _check_loader(loader: Any, batches: float) -> None:
    try:
        length = len(loader)
    except (TypeError, NotImplementedError):
        length = float("inf")  # type: ignore[assignment]
    if batches < length:
        raise ValueError(
            "PredictionWriter writes every sample, but `limit_predict_batches` or `fast_dev_run` would leave some "
            "out. Remove it, and choose samples with the source's `rows`."
        )
    dataset = _our_dataset(loader)
    if dataset is None or not loader.training:
        return
    repeats_samples = bool(dataset.layout.sources) or dataset.layout.classes is not None
    if repeats_samples or getattr(dataset, "patches", None) is not None:
        raise ValueError("A training Loader does not give each sample once and in its place. Set training=False.")


def _samples_of(loader: Any, batch: int) -> Ints | None:
    """The numbers, within the loader's dataset, of the samples of a batch."""
    if isinstance(loader, Loader):
        assert loader._index_tracker is not None
        return loader._index_tracker[batch]
    seen = getattr(getattr(loader, "batch_sampler", None), "seen_batch_indices", None)  # Lightning's, for a DataLoader
    return ints(seen[batch]) if seen else None


def _gathered(trainer: Any, value: Any) -> list[Any]:
    return [trainer.strategy.broadcast(value, src=rank) for rank in range(trainer.world_size)]


def _on_all_ranks(trainer: Any, action: Callable[[], None]) -> None:
    """Returns once all have done it. If it fails on one, all raise, so that none hangs."""
    failure: Exception | None = None
    try:
        action()
    except Exception as error:
        failure = error
    messages = _gathered(trainer, None if failure is None else str(failure))
    if failure is not None:
        raise failure
    for rank, message in enumerate(messages):
        if message is not None:
            raise ValueError(f"Rank {rank} cannot write the predictions: {message}")
