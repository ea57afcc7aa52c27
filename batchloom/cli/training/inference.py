"""Evaluating and predicting, from a checkpoint's config."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.utils import get_object, instantiate
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from omegaconf import DictConfig, OmegaConf, open_dict

from batchloom.cli.training.run import (
    is_overridden,
    keep_earlier_metrics,
    log_final_metrics,
    make_trainer,
    prepare_data,
    save_configs,
    set_up_run,
)
from batchloom.cli.training.saved_run import (
    SampleShapes,
    SavedRun,
    check_strategy_reads,
    explaining_weights_mismatch,
    sample_shapes_of,
)
from batchloom.cli.training.sigterm import exit_on_sigterm
from batchloom.config_values import plain
from batchloom.datamodules.base import DataModule
from batchloom.datamodules.splits import SPLITS
from batchloom.datasets.provenance import files_of
from batchloom.errors import DataError, listed
from batchloom.loading.once_logger import log
from batchloom.results.writer import PredictionWriter, check_output

_EVALUATION_SPLITS = ("val", "test")
_SUFFIXES_OF_OTHER_FORMATS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".npy", ".npz", ".parquet", ".pt", ".zarr")


def evaluate(config: DictConfig, saved: SavedRun) -> None:
    """Evaluate the checkpoint on the splits that the command line gives, or else on those of its own run."""
    callbacks = set_up_run(config)
    save_configs(config, takes_over=False)
    datamodule, splits = _open_evaluation_data(config, saved)
    model = _build_model(config, saved, datamodule)

    explainer = _MismatchExplainer(saved.sample_shapes)
    trainer = make_trainer(config, [*callbacks, explainer], enable_checkpointing=False)
    check_strategy_reads(trainer, saved.checkpoint_path)
    keep_earlier_metrics(trainer)

    metrics: dict[str, Any] = {}
    for split in splits:
        run_loop = trainer.validate if split == "val" else trainer.test
        with exit_on_sigterm(trainer), explainer.explaining_errors(datamodule, split):
            run_loop(model, datamodule=datamodule, ckpt_path=saved.checkpoint_path, verbose=False, weights_only=True)
        metrics |= trainer.callback_metrics

    log_final_metrics(trainer, metrics)
    if trainer.is_global_zero and trainer.loggers:
        log.info("The metrics are in %s", trainer.default_root_dir)


def predict(config: DictConfig, saved: SavedRun) -> None:
    """Write the checkpoint's predictions for the `predict` split to `config.output`."""
    callbacks = set_up_run(config)
    save_configs(config, takes_over=False)
    if config.output is None:
        raise ValueError("Name the file to write, as output=predictions.h5.")
    writer = PredictionWriter(str(config.output))

    datamodule = _build_datamodule(config, saved, ["predict"])
    if not _has_split(datamodule, "predict"):
        raise ValueError("Give the data, as datamodule.predict=FILE.")
    inputs = [saved.checkpoint_path, *_open_split_files(datamodule, "predict")]
    if any(writer.path.resolve() == writer.path.parent.joinpath(path).resolve() for path in inputs):
        raise ValueError(f"output={config.output!r} is one of the inputs, which are never changed. Choose a new name.")
    if writer.path.suffix.lower() in _SUFFIXES_OF_OTHER_FORMATS:
        raise ValueError(f"output={config.output!r} would be an HDF5 file. Give it a name like predictions.h5.")
    check_output(writer.path)
    model = _build_model(config, saved, datamodule)

    explainer = _MismatchExplainer(saved.sample_shapes)
    callbacks += [explainer, writer]
    trainer = make_trainer(config, callbacks, enable_checkpointing=False, logger=False)
    check_strategy_reads(trainer, saved.checkpoint_path)
    with exit_on_sigterm(trainer), explainer.explaining_errors(datamodule, "predict"):
        trainer.predict(
            model, datamodule=datamodule, ckpt_path=saved.checkpoint_path, return_predictions=False, weights_only=True
        )

    if trainer.is_global_zero:
        log.info("The predictions are in %s", writer.path)


def _open_evaluation_data(config: DictConfig, saved: SavedRun) -> tuple[Any, list[str]]:
    """The datamodule, and the splits to evaluate."""
    splits = [
        split for split in _EVALUATION_SPLITS if is_overridden(f"datamodule.{split}") and config.datamodule[split]
    ]
    if splits:
        datamodule = _build_datamodule(config, saved, splits)
    else:
        prepare_data(config)
        datamodule = _build_datamodule(config, saved, _EVALUATION_SPLITS)
        splits = [split for split in _EVALUATION_SPLITS if _has_split(datamodule, split)]
    if not splits:
        raise ValueError("The run had no `val` or `test` data. Give some, as datamodule.test=FILE.")

    for split in splits:
        _open_split_files(datamodule, split)  # a fault in the second should not wait for the first to end
    return datamodule, splits


def _build_datamodule(config: DictConfig, saved: SavedRun, splits: Sequence[str]) -> Any:
    """The config's datamodule, such that it needs only the files of these splits."""
    node = config.datamodule
    with open_dict(node):
        if "overfit" in node and not is_overridden("datamodule.overfit"):
            node.overfit = 0  # or `val` and `test` would be training batches

        needed = set(splits)
        if any(isinstance(node.get(split), float) for split in splits):  # a fraction is held out of `train`
            needed.add("train")
        for split in SPLITS:
            if split not in needed and _may_fail_to_instantiate(node, split):
                node[split] = None

    datamodule = instantiate(node)
    if isinstance(datamodule, DataModule):
        datamodule._load_checkpoint(saved.checkpoint)
    return datamodule


def _may_fail_to_instantiate(node: DictConfig, split: str) -> bool:
    """Whether the split's value does not resolve, or is a user's dataset, which would open files that may be gone.

    A plain path does no harm, since nothing opens it until its split is used.
    """
    if split not in node.keys():  # noqa: SIM118 - `in` would resolve it
        return False

    value = OmegaConf.select(node, split, default=None, throw_on_resolution_failure=False)
    if value is None:
        return True
    is_dataset = isinstance(value, DictConfig) and "_target_" in value
    return is_dataset and _is_batchloom_datamodule(node)


def _is_batchloom_datamodule(node: DictConfig) -> bool:
    target = get_object(node._target_)
    return isinstance(target, type) and issubclass(target, DataModule)


def _has_split(datamodule: Any, split: str) -> bool:
    """Whether the datamodule has data for the split, or a dataloader method of the user's own for it."""
    if isinstance(datamodule, DataModule) and datamodule._has(split):
        return True
    name = f"{split}_dataloader"
    return getattr(type(datamodule), name) not in (getattr(DataModule, name), getattr(LightningDataModule, name))


def _open_split_files(datamodule: Any, split: str) -> list[str]:
    """Open the split's datasets, and return the paths of their files. Those of a user's own class are unknown."""
    if not isinstance(datamodule, DataModule):
        return []
    datamodule.prepare_data()
    datasets = datamodule._datasets_of(split).values()
    return [file.path for dataset in datasets for file in files_of(dataset)]


def _build_model(config: DictConfig, saved: SavedRun, datamodule: Any) -> LightningModule:
    """A model that took its sizes from the training data gets them from its saved hyperparameters, if it can."""
    if not config.model.get("_partial_"):
        return instantiate(config.model)

    arguments = dict(saved.hyperparameters or {})
    for name in config.model:
        if is_overridden(f"model.{name!s}"):
            arguments[str(name)] = plain(config.model[name])
    model_class = _class_that_takes(saved.model_class, arguments)
    if model_class is not None and saved.hyperparameters is not None:
        return model_class(**arguments)

    try:
        return instantiate(config.model)(datamodule)
    except DataError as error:
        raise DataError(
            f"{error} The model reads its sizes from that data. To do without, have it take them as arguments and "
            "call save_hyperparameters()."
        ) from error


def _class_that_takes(class_path: str, arguments: dict[str, Any]) -> Any:
    """The class at this dotted path, or None if it cannot be imported or cannot be called with these arguments."""
    try:
        model_class = get_object(class_path)
        inspect.signature(model_class).bind(**arguments)
    except (ImportError, TypeError):
        return None
    return model_class


class _MismatchExplainer(Callback):
    """Remembers the current batch, so that if its step fails, the error can say how it differs from training's."""

    def __init__(self, training_shapes: SampleShapes) -> None:
        self._training_shapes = training_shapes
        self._batch: Any = None  # set only while a step is under way

    def _remember_batch(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._batch = batch

    def _forget_batch(self, *args: Any, **kwargs: Any) -> None:
        self._batch = None

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _remember_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _forget_batch

    @contextlib.contextmanager
    def explaining_errors(self, datamodule: Any, split: str) -> Iterator[None]:
        """Replace an error in the block by a clearer one, if the weights or the data do not fit the model."""
        try:
            with explaining_weights_mismatch("The checkpoint's weights do not fit. Remove overrides of `model`."):
                yield
        except Exception as error:
            mismatch = self._describe_mismatch(error)
            if mismatch is None:
                raise
            files = _open_split_files(datamodule, split)
            source = files[0] if files else f"`{split}`"
            raise DataError(f"{source} does not fit the model: {mismatch}.") from error

    def _describe_mismatch(self, error: Exception) -> str | None:
        if self._batch is None:
            return None
        shapes = sample_shapes_of(self._batch)

        for key in self._training_shapes:
            if key not in shapes and isinstance(error, KeyError) and error.args == (key,):
                return (
                    f"it needs {listed([key])}, but batches have {listed(shapes)}. "
                    f"Name the array, as in '++datamodule.fields={{{key}:PATH}}'"
                )

        for key, shape in shapes.items():
            training_shape = self._training_shapes.get(key)
            if shape is not None and training_shape is not None and shape != training_shape:
                return (
                    f"{key!r} has shape {tuple(shape)}, but had {tuple(training_shape)} in training. Check "
                    f"datamodule.fields, or resize it in datamodule.eval_transform. The model said: {error}"
                ).rstrip(".")
        return None
