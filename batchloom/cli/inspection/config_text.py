"""Writing a config as YAML in which names from files stay text."""

import re
from typing import Any

import yaml

_UNLIMITED_WIDTH = 2**31  # of a line


def as_yaml(config: dict[str, Any]) -> str:
    """The config in ASCII, safe to paste whatever names the files hold: each string is quoted, and not resolved."""
    lines = []
    for key, value in config.items():
        if isinstance(value, dict) and value:
            lines.append(f"{key}:")
            lines += [f"  {entry}" for entry in _entries(value)]
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            lines += [f"{key}:", *(f"  - {inline(item)}" for item in value)]
        elif key.startswith("_"):  # `_target_` and `_convert_`, whose values are our own
            lines.append(f"{key}: {value}")
        else:
            lines.append(f"{key}: {inline(value)}")
    return "\n".join(lines)


def _entries(mapping: dict[Any, Any]) -> list[str]:
    return [f"{_quoted(str(key))}: {inline(value)}" for key, value in mapping.items()]


def inline(value: Any) -> str:
    """The value on one line."""
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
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
    return f'{{_target_: builtins.str.join, _args_: ["", {inline(pieces)}]}}'


def _quoted(text: str) -> str:
    return yaml.safe_dump(str(text), default_style='"', width=_UNLIMITED_WIDTH).rstrip("\n")
