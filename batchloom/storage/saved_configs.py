"""Taking secrets out of the configs that Hydra and LightningCLI save beside a run."""

import contextlib
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from batchloom.storage.secrets import redact, secret_keys
from batchloom.storage.writing import atomically

_HYDRA_FILE_NAMES = ("config.yaml", "overrides.yaml", "hydra.yaml")


def redact_hydra_files() -> None:
    """Rewrite the files that Hydra itself has saved for this run, if any.

    It has no way to leave values out of them, and writes them before it calls the app. That matters in an app of the
    user's own, and for the `multirun.yaml` of a sweep whose config files hold secrets.
    """
    keys: set[str] = set()
    for path in _hydra_files():
        import yaml  # Hydra has imported it already

        with contextlib.suppress(FileNotFoundError):
            config = yaml.safe_load(path.read_text("utf-8"))
            keys |= secret_keys(config)
            if redact(config, keys=keys) != config:
                write_without_secrets(path, config, keys)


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


def write_without_secrets(path: Path, config: Any, keys: Collection[str]) -> None:
    """Write a config of plain values as YAML. `keys` are those that are secret besides `storage_options`."""
    import yaml  # Hydra has imported it already

    text = yaml.dump(redact(config, keys=keys), sort_keys=False, allow_unicode=True)
    with atomically(path) as temporary:
        temporary.write_text(text, "utf-8")


def _cli_config_without_secrets(config: Any) -> Any:
    """A copy of a jsonargparse `Namespace`, whose keys are dotted paths."""
    safe_config = config.clone()
    for key, value in config.items():
        safe_value = redact(value, path=key)
        if isinstance(value, str | list | dict) and safe_value != value:
            safe_config[key] = safe_value
    return safe_config
