"""Taking secrets out of the configs that Hydra and LightningCLI save beside a run."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from batchloom.io.secrets import concealed
from batchloom.io.writing import atomically

_HYDRA_FILES = ("config.yaml", "overrides.yaml", "hydra.yaml")


def conceal_in_hydra_files() -> None:
    """Hydra has no way to leave values out, and writes these before it calls the app."""
    if "hydra" not in sys.modules:
        return
    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode
    from omegaconf import OmegaConf

    if not HydraConfig.initialized():
        return
    hydra = HydraConfig.get()
    if OmegaConf.is_missing(hydra.runtime, "output_dir"):  # a config that was only composed has no files
        return
    paths = []
    if hydra.output_subdir is not None:
        paths += [Path(hydra.runtime.output_dir, hydra.output_subdir, name) for name in _HYDRA_FILES]
    if hydra.mode == RunMode.MULTIRUN:
        paths.append(Path(hydra.runtime.cwd, hydra.sweep.dir, "multirun.yaml"))
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            _conceal_in(path)


def _conceal_in(path: Path) -> None:
    import yaml  # Hydra has loaded it

    config = yaml.safe_load(path.read_text("utf-8"))
    safe = concealed(config)
    if safe != config:
        with atomically(path) as temporary:
            temporary.write_text(yaml.safe_dump(safe, sort_keys=False, allow_unicode=True), "utf-8")


def conceal_from_cli(trainer: Any) -> None:
    """LightningCLI's callback saves its config at `setup`, just after the DataModule's."""
    for callback in trainer.callbacks:
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            config = callback.config.clone()
            for key, value in callback.config.items():
                safe = concealed(value, secret="storage_options" in key.split("."))
                if isinstance(value, str | list | dict) and safe != value:
                    config[key] = safe
            callback.config = config
