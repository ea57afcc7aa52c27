"""One training run, from a composed Hydra config."""

import logging
import os
from typing import Any

from hydra.utils import instantiate
from lightning.pytorch import LightningDataModule, Trainer
from omegaconf import DictConfig

from batchloom.cli.training.run import (
    check_no_checkpoint,
    is_overridden,
    keep_earlier_checkpoint,
    keep_earlier_metrics,
    log_final_metrics,
    make_trainer,
    prepare_data,
    save_configs,
    set_up_run,
)
from batchloom.cli.training.saved_run import (
    WHERE_CHECKPOINTS_ARE,
    RunRecorder,
    check_strategy_reads,
    explaining_weights_mismatch,
    read_checkpoint,
)
from batchloom.cli.training.sigterm import exit_on_sigterm
from batchloom.datamodules.base import DataModule
from batchloom.datamodules.lightning_internals import load_no_checkpoint
from batchloom.loading.once_logger import log
from batchloom.models.checkpoint import REPLACED_SUFFIX, LastCheckpoint

_DEFAULT_MAX_EPOCHS = 20  # as in conf/trainer/default.yaml


def fit_and_test(config: DictConfig) -> None:
    """Train the config's model, test it if there is a test split, and log the final metrics."""
    callbacks = set_up_run(config)
    last_path = next((callback.path for callback in callbacks if isinstance(callback, LastCheckpoint)), None)
    if config.ckpt_path is None:
        check_no_checkpoint(last_path)
    ckpt_path, checkpoint = _checkpoint_to_resume(config.ckpt_path, last_path)
    save_configs(config, takes_over=True)
    _lift_default_epoch_limit(config.trainer)
    trainer = make_trainer(config, callbacks)
    if ckpt_path is not None:
        check_strategy_reads(trainer, ckpt_path)

    prepare_data(config)
    datamodule = instantiate(config.datamodule)
    _open_splits_early(datamodule, checkpoint)
    del checkpoint  # it maps a file that this run may rewrite

    model = instantiate(config.model)
    if config.model.get("_partial_"):  # it reads its sizes from the data
        model = model(datamodule)

    trainer.callbacks.insert(0, RunRecorder(config))  # type: ignore[attr-defined]
    if ckpt_path is not None and last_path is not None:
        keep_earlier_checkpoint(last_path, ckpt_path)
    keep_earlier_metrics(trainer)
    mismatch = f"{ckpt_path} is of another model. Give the same overrides as in the run that saved it."
    with exit_on_sigterm(trainer), explaining_weights_mismatch(mismatch):
        trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path, weights_only=True)
    _warn_if_epochs_ran_out(trainer)
    metrics = dict(trainer.callback_metrics)

    if _has_test_split(datamodule):
        load_no_checkpoint(trainer)
        with exit_on_sigterm(trainer):
            trainer.test(model, datamodule=datamodule, verbose=False)
        metrics |= trainer.callback_metrics

    log_final_metrics(trainer, metrics)
    if trainer.is_global_zero:
        log.info("Metrics and checkpoints are in %s", trainer.default_root_dir)


def _checkpoint_to_resume(ckpt_path: Any, last_path: str | None) -> tuple[str | None, dict[str, Any]]:
    """The path for `Trainer.fit` that the config's `ckpt_path` stands for, and its content if it is local."""
    if ckpt_path is None or "://" in str(ckpt_path):
        return ckpt_path, {}

    if ckpt_path == "last" and last_path is not None:
        saved = [path for path in (last_path, last_path + REPLACED_SUFFIX) if os.path.exists(path)]
        if not saved:
            log.info("There is no %s yet, so training starts afresh.", last_path)
            return None, {}
        ckpt_path = os.path.abspath(saved[0])

    path, checkpoint = read_checkpoint(str(ckpt_path))
    # A folder keeps the optimizers apart. Lightning saves the list of schedulers whenever it saves them.
    if ("lr_schedulers" if os.path.isdir(path) else "optimizer_states") not in checkpoint:
        raise ValueError(
            f"ckpt_path={ckpt_path!r} is not a Lightning checkpoint with an optimizer's state. {WHERE_CHECKPOINTS_ARE}"
        )
    return path, checkpoint


def _lift_default_epoch_limit(trainer_config: DictConfig) -> None:
    """With `max_steps`, training should not be cut short by a `max_epochs` that nobody has asked for."""
    max_steps = trainer_config.get("max_steps")
    has_step_limit = isinstance(max_steps, int) and max_steps > 0
    has_default_epochs = trainer_config.get("max_epochs") == _DEFAULT_MAX_EPOCHS
    if has_step_limit and has_default_epochs and not is_overridden("trainer.max_epochs"):
        trainer_config.max_epochs = -1


def _open_splits_early(datamodule: LightningDataModule, checkpoint: dict[str, Any]) -> None:
    """The model reads its sizes from the data, and a fault in the test split should not wait for the fit to end."""
    if not isinstance(datamodule, DataModule):
        return  # the `prepare_data` and `setup` of a user's own class may count on the Trainer

    level = log.level
    log.setLevel(logging.WARNING)  # the Trainer's own `setup` describes the splits
    try:
        datamodule.prepare_data()
        datamodule._use_defaults_of(checkpoint)
        datamodule.setup("fit")
        if _has_test_split(datamodule):
            datamodule.setup("test")
    finally:
        log.setLevel(level)


def _has_test_split(datamodule: LightningDataModule) -> bool:
    if isinstance(datamodule, DataModule):
        return datamodule._has("test")
    return type(datamodule).test_dataloader is not LightningDataModule.test_dataloader


def _warn_if_epochs_ran_out(trainer: Trainer) -> None:
    out_of_epochs = trainer.max_epochs is not None and 0 < trainer.max_epochs <= trainer.current_epoch
    if trainer.is_global_zero and out_of_epochs and trainer.global_step < trainer.max_steps:
        log.warning(
            "Training ended at max_epochs=%d, after %d of max_steps=%d. Set trainer.max_epochs=-1 to take them all.",
            trainer.max_epochs,
            trainer.global_step,
            trainer.max_steps,
        )
