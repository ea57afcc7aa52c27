"""Taking the secrets out of configs and messages, before they are saved or shown."""

import re
from collections.abc import Mapping
from typing import Any

from batchloom.io.urls import without_secrets

MISSING = "???"  # Hydra's mark for a value that must be given

_URL = re.compile(r"[a-z][a-z0-9+.-]+://[^\s'\"]+", re.IGNORECASE)
_STORAGE_OPTIONS_OVERRIDE = re.compile(r"(\bstorage_options\b[\w.-]*\s*[=:]).*", re.DOTALL)
_INTERPOLATION = re.compile(r"\$\{[\w.:]+\}")  # such as ${oc.env:KEY}, which only says where a secret is


def redact(value: Any, secret: bool = False) -> Any:
    """A copy in plain containers, with `???` for each value of `storage_options` and after each URL that had secrets.

    `secret` says that `value` itself lies under `storage_options`.
    """
    if isinstance(value, Mapping):
        return {key: redact(item, secret or key == "storage_options") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, secret) for item in value]
    if secret:
        return value if _reveals_nothing(value) else MISSING
    if not isinstance(value, str):
        return value

    text = _STORAGE_OPTIONS_OVERRIDE.sub(rf"\1{MISSING}", value)
    return _URL.sub(_url_without_secrets, text)


def redact_lines(message: str) -> str:
    """A message without its secrets. An override of `storage_options` is blanked only to the end of its line."""
    return "\n".join(redact(line) for line in message.split("\n"))


def _reveals_nothing(value: object) -> bool:
    if isinstance(value, str):
        return _INTERPOLATION.fullmatch(value) is not None
    return value is None or isinstance(value, bool)


def _url_without_secrets(match: re.Match[str]) -> str:
    address = match[0]
    bare = without_secrets(address)
    return address if bare == address else bare + MISSING
