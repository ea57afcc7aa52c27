"""A run's folder, in which nothing that an earlier run left is ever replaced."""

import itertools
import os
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig, OmegaConf

from batchloom.storage.saved_configs import write_without_secrets
from batchloom.storage.secrets import secret_keys


def check_no_checkpoint(last_path: str | None) -> None:
    """Refuse to start afresh where a run has left its weights. `last_path` is where this run would save its own."""
    folder = Path(HydraConfig.get().runtime.output_dir)
    if "SLURM_JOB_ID" in os.environ and any(folder.glob("hpc_ckpt_*.ckpt")):
        return  # Lightning resumes a job that was requeued

    own = [Path(last_path)] if last_path is not None else []
    checkpoint = next((path for path in (*own, *folder.glob("checkpoints/*.ckpt")) if path.exists()), None)
    if checkpoint is not None:
        raise ValueError(
            f"{checkpoint} is the checkpoint of an earlier run. To go on with that, add ckpt_path=last. "
            "To start afresh, choose another hydra.run.dir, or remove that one."
        )


@rank_zero_only
def keep_earlier_checkpoint(last_path: str, ckpt_path: str) -> None:
    """Rename the checkpoint that this run will rewrite, unless the run goes on from that very one."""
    path = Path(last_path)
    if path.exists() and path.resolve() != Path(ckpt_path).resolve():
        path.rename(_unused_name(path))


def keep_earlier_metrics(trainer: Trainer) -> None:
    """Rename the `metrics.csv` of an earlier run in the same folder, since a CSVLogger would delete it.

    That run is often the one that is being resumed.
    """
    for logger in trainer.loggers if trainer.is_global_zero else ():
        path = Path(logger.log_dir or "", "metrics.csv")
        if isinstance(logger, CSVLogger) and path.exists():
            path.rename(_unused_name(path))


@rank_zero_only
def save_configs(config: DictConfig, takes_over: bool) -> None:
    """Write the files that Hydra would, without secrets, in `.hydra`.

    If an earlier run has that folder, one of the two gets a numbered name: the earlier, if this run `takes_over`.
    """
    hydra = HydraConfig.get()
    if hydra.output_subdir is not None or any("hydra.output_subdir=" in text for text in hydra.overrides.hydra):
        return  # the user has asked Hydra for them, or for none

    folder = Path(hydra.runtime.output_dir, ".hydra")
    if folder.exists() and takes_over:
        folder.rename(_unused_name(folder))
    elif folder.exists():
        folder = _unused_name(folder)

    job_config = OmegaConf.to_container(config)
    hydra_config: Any = OmegaConf.to_container(hydra)
    overrides = hydra_config["overrides"]["task"]
    files = {"config.yaml": job_config, "hydra.yaml": {"hydra": hydra_config}, "overrides.yaml": overrides}
    for name, content in files.items():
        write_without_secrets(folder / name, content, secret_keys(job_config))


def _unused_name(path: Path) -> Path:
    """`metrics.1.csv` for `metrics.csv`, or the next number that is free."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())
