"""Taking secrets out of the configs that Hydra and LightningCLI save beside a run."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from batchloom.io.secrets import redact
from batchloom.io.writing import atomically

_HYDRA_FILE_NAMES = ("config.yaml", "overrides.yaml", "hydra.yaml")


def redact_hydra_files() -> None:
    """Rewrite the files that Hydra saved for this run, if any.

    Hydra has no way to leave values out of them, and writes them before it calls the app.
    """
    for path in _hydra_files():
        with contextlib.suppress(FileNotFoundError):
            _rewrite_without_secrets(path)


def redact_cli_config(trainer: Any) -> None:
    """Give LightningCLI's callback a config without secrets.

    Call it from the DataModule's `setup`: the callback saves its config just after that.
    """
    for callback in trainer.callbacks:
        if any(base.__name__ == "SaveConfigCallback" for base in type(callback).__mro__):
            callback.config = _cli_config_without_secrets(callback.config)


def _hydra_files() -> list[Path]:
    if "hydra" not in sys.modules:
        return []

    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode
    from omegaconf import OmegaConf

    if not HydraConfig.initialized():
        return []
    hydra = HydraConfig.get()
    if OmegaConf.is_missing(hydra.runtime, "output_dir"):  # a config that was only composed has no files
        return []

    paths = []
    if hydra.output_subdir is not None:
        folder = Path(hydra.runtime.output_dir, hydra.output_subdir)
        paths += [folder / name for name in _HYDRA_FILE_NAMES]
    if hydra.mode == RunMode.MULTIRUN:
        paths.append(Path(hydra.runtime.cwd, hydra.sweep.dir, "multirun.yaml"))
    return paths


def _rewrite_without_secrets(path: Path) -> None:
    import yaml  # Hydra has imported it already

    config = yaml.safe_load(path.read_text("utf-8"))
    safe_config = redact(config)
    if safe_config != config:
        text = yaml.safe_dump(safe_config, sort_keys=False, allow_unicode=True)
        with atomically(path) as temporary:
            temporary.write_text(text, "utf-8")


def _cli_config_without_secrets(config: Any) -> Any:
    """A copy of a jsonargparse `Namespace`, whose keys are dotted paths."""
    safe_config = config.clone()
    for key, value in config.items():
        safe_value = redact(value, secret="storage_options" in key.split("."))
        if isinstance(value, str | list | dict) and safe_value != value:
            safe_config[key] = safe_value
    return safe_config
