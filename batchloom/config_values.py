"""Values as they come from a config or a caller: containers as built-ins, and where relative paths start."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

# The containers of OmegaConf and Lightning are known by name, so that neither has to be imported.
_LIST_CLASS_NAMES = ("ListConfig",)
_DICT_CLASS_NAMES = ("DictConfig", "AttributeDict", "OrderedDict")

_folder_override: ContextVar[str] = ContextVar("folder", default="")


def plain(value: Any) -> Any:
    """Convert config containers, paths and NumPy scalars to built-ins, at any depth. Anything else stays as it is."""
    if value is None or type(value) in (int, float, bool, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple) or type(value).__name__ in _LIST_CLASS_NAMES:
        return [plain(item) for item in value]
    if type(value) is dict or type(value).__name__ in _DICT_CLASS_NAMES:
        return {key: plain(item) for key, item in value.items()}
    return value


def escape_interpolations(value: Any) -> Any:
    """Escape each `${` in a string, so that OmegaConf takes it as text. Other values pass through."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # backslashes in front of it are doubled


def with_split_name(text: str, split: str) -> str:
    """A path with the split's name for each `{split}`. `{{split}}` stands for those very characters."""
    return "{split}".join(piece.replace("{split}", split) for piece in text.split("{{split}}"))


def split_as_text(name: str) -> str:
    """A path for the name of something that exists, which `with_split_name` turns back into that name."""
    return name.replace("{split}", "{{split}}")


def launch_folder() -> str:
    """Where relative paths start: the working folder, or the one from which Hydra moved away."""
    override = _folder_override.get()
    if override:
        return override
    if "hydra" in sys.modules:
        from hydra.utils import to_absolute_path

        return os.path.abspath(to_absolute_path("."))
    return os.getcwd()


def launch_path(path: object) -> Path:
    """A path of the user's, made absolute from `launch_folder()`. A config gives a name like 2024 as a number."""
    return Path(launch_folder(), os.path.expanduser(str(plain(path))))


@contextlib.contextmanager
def relative_to(folder: str) -> Iterator[None]:
    """Make `folder` the `launch_folder()` inside this block."""
    token = _folder_override.set(folder)
    try:
        yield
    finally:
        _folder_override.reset(token)
