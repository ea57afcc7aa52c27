"""One training run, from a composed Hydra config."""

import logging
from pathlib import Path
from typing import Any

from hydra.utils import instantiate, to_absolute_path
from lightning.pytorch import Callback, LightningDataModule, Trainer
from omegaconf import DictConfig

from batchloom.cli.running import keep_earlier_metrics, overridden, report, sigterm_as_status, start
from batchloom.cli.saved_run import WHERE_CHECKPOINTS_ARE, SaveRun, read_checkpoint
from batchloom.datamodules.base import DataModule
from batchloom.loading.once_logger import log
from batchloom.models.checkpoint import LastCheckpoint

_DEFAULT_MAX_EPOCHS = 20  # as in conf/trainer/default.yaml


def fit_and_test(config: DictConfig) -> None:
    callbacks = start(config)
    checkpoint = _find_checkpoint(config.ckpt_path, callbacks)
    _honour_max_steps(config.trainer)
    trainer = instantiate(config.trainer, callbacks=callbacks)
    if config.prepare is not None:
        instantiate(config.prepare, _convert_="all")
    data = instantiate(config.datamodule)
    _open_early(data)
    model = instantiate(config.model)
    if config.model.get("_partial_"):
        model = model(data)

    trainer.callbacks.insert(0, SaveRun(config, data))
    keep_earlier_metrics(trainer)
    try:
        with sigterm_as_status(trainer):
            trainer.fit(model, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        raise ValueError(
            f"{checkpoint} is of another model. Give the same overrides as in the run that saved it. {error}"
        ) from error
    out_of_epochs = 0 < (trainer.max_epochs or 0) <= trainer.current_epoch
    if trainer.is_global_zero and out_of_epochs and trainer.global_step < trainer.max_steps:
        log.warning(
            "Training ended at max_epochs=%d, after %d of max_steps=%d. Set trainer.max_epochs=-1 to take them all.",
            *(trainer.max_epochs, trainer.global_step, trainer.max_steps),
        )
    metrics = dict(trainer.callback_metrics)
    if _has_test_split(data):
        _load_no_checkpoint(trainer)
        with sigterm_as_status(trainer):
            trainer.test(model, datamodule=data, verbose=False)
        metrics |= trainer.callback_metrics
    metrics.pop("train/batch_loss", None)
    report(trainer, metrics)
    if trainer.is_global_zero:
        log.info("Metrics and checkpoints are in %s", trainer.default_root_dir)


def _honour_max_steps(trainer: DictConfig) -> None:
    """A number of steps is not cut short by a number of epochs that nobody has asked for."""
    steps = trainer.get("max_steps")
    has_default_epochs = trainer.get("max_epochs") == _DEFAULT_MAX_EPOCHS and not overridden("trainer.max_epochs")
    if isinstance(steps, int) and steps > 0 and has_default_epochs:
        trainer.max_epochs = -1


def _load_no_checkpoint(trainer: Trainer) -> None:
    """Under Slurm, Lightning takes `ckpt_path=None` to mean the checkpoint of the last requeue, also in `test`.

    It has no public way to ask for the weights as they are.
    """
    trainer._checkpoint_connector._ckpt_path = None
    trainer._checkpoint_connector._user_managed = True


def _find_checkpoint(given: Any, callbacks: list[Callback]) -> str | None:
    if given is None or "://" in str(given):
        return given
    own = next((callback.path for callback in callbacks if isinstance(callback, LastCheckpoint)), None)
    if given == "last" and own is not None:
        if Path(own).exists():
            return own
        log.info("There is no %s yet, so training starts afresh.", own)
        return None
    path = to_absolute_path(str(Path(str(given)).expanduser()))
    content = read_checkpoint(path, given)
    if not isinstance(content, dict) or "optimizer_states" not in content:
        raise ValueError(
            f"ckpt_path={given!r} is not a Lightning checkpoint with an optimizer's state. {WHERE_CHECKPOINTS_ARE}"
        )
    return path


def _has_test_split(data: LightningDataModule) -> bool:
    if isinstance(data, DataModule):
        return data._has("test")
    return type(data).test_dataloader is not LightningDataModule.test_dataloader


def _open_early(data: LightningDataModule) -> None:
    """The model reads its sizes from the data, and a fault in the test split should not wait for the fit to end."""
    if not isinstance(data, DataModule):
        return  # another's `prepare_data` and `setup` may count on the Trainer
    level = log.level
    log.setLevel(logging.WARNING)  # the Trainer's own `setup` describes the splits
    try:
        data.prepare_data()
        data.setup("fit")
        if _has_test_split(data):
            data.setup("test")
    finally:
        log.setLevel(level)
