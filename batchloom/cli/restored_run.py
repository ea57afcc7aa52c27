"""Evaluating and predicting, from a checkpoint's config."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from hydra.utils import get_object, instantiate
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from omegaconf import DictConfig, OmegaConf, open_dict

from batchloom.cli.restored_config import Restored
from batchloom.cli.running import keep_earlier_metrics, overridden, report, sigterm_as_status, start
from batchloom.cli.saved_run import Shapes, shapes_of
from batchloom.config_values import plain
from batchloom.datamodules.arrays import ArrayDataModule
from batchloom.datamodules.base import SPLITS, DataModule
from batchloom.datasets.provenance import files_of
from batchloom.errors import DataError, listed
from batchloom.loading.once_logger import log
from batchloom.results.writer import PredictionWriter, check_output


def evaluate(config: DictConfig, restored: Restored) -> None:
    callbacks = start(config)
    splits = [split for split in ("val", "test") if overridden(f"datamodule.{split}") and config.datamodule[split]]
    if not splits and config.prepare is not None:
        instantiate(config.prepare, _convert_="all")
    data = _datamodule(config, restored, splits or ["val", "test"])
    splits = splits or [split for split in ("val", "test") if _has(data, split)]
    if not splits:
        raise ValueError("The run had no `val` or `test` data. Give some, as datamodule.test=FILE.")
    for split in splits:
        _files_of(data, split)  # a fault in the second should not wait for the first to end
    model = _model(config, restored, data)
    watch = _Watch(restored.run["shapes"])
    trainer = instantiate(config.trainer, callbacks=[*callbacks, watch], enable_checkpointing=False)

    keep_earlier_metrics(trainer)
    metrics: dict[str, Any] = {}
    for split in splits:
        run = trainer.validate if split == "val" else trainer.test
        with sigterm_as_status(trainer), watch.explaining(data, split):
            run(model, datamodule=data, ckpt_path=restored.path, verbose=False, weights_only=True)
        metrics |= trainer.callback_metrics
    report(trainer, metrics)
    if trainer.is_global_zero and trainer.loggers:
        log.info("The metrics are in %s", trainer.default_root_dir)


def predict(config: DictConfig, restored: Restored) -> None:
    callbacks = start(config)
    if config.output is None:
        raise ValueError("Name the file to write, as output=predictions.h5.")
    writer = PredictionWriter(str(config.output))
    data = _datamodule(config, restored, ["predict"])
    if not _has(data, "predict"):
        raise ValueError("Give the data, as datamodule.predict=FILE.")
    inputs = [restored.path, *_files_of(data, "predict")]
    if any(writer.path.resolve() == writer.path.parent.joinpath(path).resolve() for path in inputs):
        raise ValueError(f"output={config.output!r} is one of the inputs, which are never changed. Choose a new name.")
    check_output(writer.path)
    model = _model(config, restored, data)
    watch = _Watch(restored.run["shapes"])
    callbacks += [watch, writer]
    trainer = instantiate(config.trainer, callbacks=callbacks, enable_checkpointing=False, logger=False)

    with sigterm_as_status(trainer), watch.explaining(data, "predict"):
        trainer.predict(model, datamodule=data, ckpt_path=restored.path, return_predictions=False, weights_only=True)
    if trainer.is_global_zero:
        log.info("The predictions are in %s", writer.path)


def _datamodule(config: DictConfig, restored: Restored, splits: list[str]) -> Any:
    node = config.datamodule
    with open_dict(node):
        if "overfit" in node and not overridden("datamodule.overfit"):
            node.overfit = 0  # or `val` and `test` would be training batches
        held_out = any(isinstance(node.get(split), float) for split in splits)
        for split in SPLITS:
            # A dataset of the user's would open its files, which may be gone, on being made.
            unused = split not in splits and not (held_out and split == "train")
            if unused and _needs_more_than_paths(node, split):
                node[split] = None
    data = instantiate(node)
    if isinstance(data, ArrayDataModule):
        data._saved_training_fields = restored.run["training_fields"]
    return data


def _needs_more_than_paths(node: DictConfig, split: str) -> bool:
    if split not in node.keys():  # noqa: SIM118 - `in` would resolve it
        return False
    value = OmegaConf.select(node, split, default=None, throw_on_resolution_failure=False)
    return value is None or (isinstance(value, DictConfig) and "_target_" in value and _is_ours(node))


def _is_ours(node: DictConfig) -> bool:
    target = get_object(node._target_)
    return isinstance(target, type) and issubclass(target, DataModule)


def _has(data: Any, split: str) -> bool:
    if isinstance(data, DataModule) and data._has(split):
        return True
    hook = getattr(type(data), f"{split}_dataloader")
    return hook.__qualname__ not in (f"DataModule.{split}_dataloader", f"DataHooks.{split}_dataloader")


def _files_of(data: Any, split: str) -> list[str]:
    """This opens them."""
    if not isinstance(data, DataModule):
        return []
    data.prepare_data()
    return [file.path for dataset in data._split(split).values() for file in files_of(dataset)]


def _model(config: DictConfig, restored: Restored, data: Any) -> LightningModule:
    """A model that took its sizes from the training data gets them from its saved hyperparameters instead."""
    if not config.model.get("_partial_"):
        return instantiate(config.model)
    arguments = dict(restored.hyperparameters or {})
    arguments |= {name: plain(config.model[name]) for name in config.model if overridden(f"model.{name!s}")}
    try:
        kind = get_object(restored.run["model_class"])
        inspect.signature(kind).bind(**arguments)
    except (ImportError, TypeError):
        kind = None
    if kind is not None and restored.hyperparameters is not None:
        return kind(**arguments)
    try:
        return instantiate(config.model)(data)
    except DataError as error:
        raise DataError(
            f"{error} The model reads its sizes from that data. To do without, have it take them as arguments and "
            "call save_hyperparameters()."
        ) from error


class _Watch(Callback):
    """Knows what the batch at hand is like, to say why the model cannot take it. It also heeds SIGTERM."""

    def __init__(self, trained_on: Shapes) -> None:
        self._trained_on = trained_on
        self._batch: Any = None  # while a step is under way

    def _step_begins(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *rest: Any, **more: Any) -> None:
        if trainer.received_sigterm and trainer.predicting:  # Lightning's loop would run to its end
            raise SIGTERMException
        self._batch = batch

    def _step_ends(self, *arguments: Any, **options: Any) -> None:
        self._batch = None

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _step_begins
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _step_ends

    @contextlib.contextmanager
    def explaining(self, data: Any, split: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if str(error).startswith("Error(s) in loading state_dict"):
                raise ValueError(
                    f"The checkpoint's weights do not fit. Remove overrides of `model`. {error}"
                ) from error
            misfit = None if self._batch is None else self._misfit(shapes_of(self._batch), error)
            if misfit is None:
                raise
            place = next(iter(_files_of(data, split)), f"`{split}`")
            raise DataError(f"{place} does not fit the model: {misfit}.") from error

    def _misfit(self, shapes: Shapes, error: Exception) -> str | None:
        lacking = [key for key in self._trained_on if key not in shapes]
        wanted = [key for key in lacking if isinstance(error, KeyError) and error.args == (key,)]
        if wanted:
            return (
                f"it needs {listed(wanted)}, but batches have {listed(shapes)}. "
                f"Name the array, as in '++datamodule.fields={{{wanted[0]}:PATH}}'"
            )
        for key, shape in shapes.items():
            trained = self._trained_on.get(key)
            if shape is not None and trained is not None and shape != trained:
                return (
                    f"{key!r} has shape {tuple(shape)}, but had {tuple(trained)} in training. Check "
                    f"datamodule.fields, or resize it in datamodule.eval_transform. The model said: {error}"
                ).rstrip(".")
        return None
