"""Configs without their secrets, for whatever is saved or shown."""

import re
from collections.abc import Mapping
from typing import Any

from batchloom.io.urls import without_secrets

MISSING = "???"  # Hydra's mark for a value that must be given
_URL = re.compile(r"[a-z][a-z0-9+.-]+://[^\s'\"]+", re.IGNORECASE)
_OVERRIDE = re.compile(r"(\bstorage_options\b[\w.-]*\s*[=:]).*", re.DOTALL)


def concealed(value: Any, secret: bool = False) -> Any:
    """Plain containers, with `storage_options` blanked out, and the logins and queries of URLs too."""
    if isinstance(value, Mapping):
        return {key: concealed(item, secret or key == "storage_options") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [concealed(item, secret) for item in value]
    if secret:
        refers = isinstance(value, str) and re.fullmatch(r"\$\{[\w.:]+\}", value)  # as to the environment
        return value if refers or value is None or isinstance(value, bool) else MISSING
    if not isinstance(value, str):
        return value
    return _URL.sub(lambda url: _marked(url[0]), _OVERRIDE.sub(rf"\1{MISSING}", value))


def concealed_lines(message: str) -> str:
    return "\n".join(map(concealed, message.split("\n")))


def _marked(address: str) -> str:
    bare = without_secrets(address)
    return address if bare == address else bare + MISSING
