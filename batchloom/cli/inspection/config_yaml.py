"""Writing a config as YAML that is safe to paste, whatever names the files hold."""

import re
from typing import Any

import yaml

_UNLIMITED_WIDTH = 2**31


def as_yaml(config: dict[str, Any]) -> str:
    """The config in ASCII, with every string quoted and safe from interpolation."""
    lines = []
    for key, value in config.items():
        if isinstance(value, dict) and value:
            lines.append(f"{key}:")
            lines += [f"  {entry}" for entry in _entries(value)]
        elif key.startswith("_"):  # `_target_` and `_convert_`, whose values are our own
            lines.append(f"{key}: {value}")
        else:
            lines.append(f"{key}: {_inline(value)}")
    return "\n".join(lines)


def _entries(mapping: dict[Any, Any]) -> list[str]:
    return [f"{_quoted(str(key))}: {_inline(value)}" for key, value in mapping.items()]


def _inline(value: Any) -> str:
    """The value on one line."""
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(_entries(value)) + "}"
    if isinstance(value, str):
        return _literal_string(value)
    return yaml.safe_dump(value).split("\n")[0]


def _literal_string(text: str) -> str:
    """YAML that `instantiate` turns into exactly this text, even if it holds `${` or is Hydra's missing value.

    Escaping is not enough, since `instantiate` resolves a value more than once. So such a text is written as a call
    that joins harmless pieces.
    """
    pieces = list(text) if text == "???" else re.split(r"(?<=\$)(?=\{)", text)
    if len(pieces) == 1:
        return _quoted(text)
    return f'{{_target_: builtins.str.join, _args_: ["", {_inline(pieces)}]}}'


def _quoted(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', width=_UNLIMITED_WIDTH).rstrip("\n")
