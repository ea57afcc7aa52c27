"""Finding the secrets in configs and messages, and taking them out before those are saved or shown."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from batchloom.storage.urls import URL_IN_TEXT, has_secrets, is_url, secrets_of, texts_in, without_secrets

MISSING = "???"  # Hydra's mark for a value that must be given
VARIABLE_PREFIX = "BATCHLOOM_SECRET_"  # of the environment variables that hold a command line's secrets

_INTERPOLATION = re.compile(r"\$\{[\w.:]+\}")  # such as ${oc.env:KEY}, which only says where a secret is
_KEY_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(?P<dots>\.*)(?P<key>\w[\w.-]*)\s*[,}]")


def secret_keys(config: Any) -> set[str]:
    """The dotted keys that `storage_options`, or a URL's login or query, take their values from."""
    keys: set[str] = set()
    while True:
        found = {key for path, text in texts_in(config) for key in _references(path, text, keys)}
        if found <= keys:
            return keys
        keys |= found


def is_secret(path: str, keys: Collection[str]) -> bool:
    """Whether a dotted key lies under `storage_options`, or under one of `keys`."""
    return "storage_options" in path.split(".") or any(f"{path}.".startswith(f"{key}.") for key in keys)


def _references(path: str, text: str, keys: Collection[str]) -> Iterator[str]:
    if not is_secret(path, keys):
        text = "".join(secrets_of(text)) if is_url(text) else ""
    for reference in _KEY_REFERENCE.finditer(text):
        parents = path.split(".")[: -len(reference["dots"])]  # none, unless the reference is relative
        yield ".".join([*parents, reference["key"]])


def redact(value: Any, path: str = "", keys: Collection[str] = ()) -> Any:
    """A copy in plain containers, with `???` for each secret value and after each URL that had secrets.

    Args:
        path: The dotted key of `value` itself.
        keys: Those that are secret besides `storage_options`.
    """
    if isinstance(value, Mapping):
        return {key: redact(item, f"{path}.{key}".lstrip("."), keys) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, path, keys) for item in value]
    if is_secret(path, keys):
        return value if reveals_nothing(value) else MISSING
    if not isinstance(value, str):
        return value
    if has_secrets(value):
        return without_secrets(value) + MISSING

    names = "|".join(map(re.escape, ("storage_options", *keys)))
    text = re.sub(rf"(\b(?:{names})\b[\w.-]*\s*[=:]).*", rf"\1{MISSING}", value, flags=re.DOTALL)  # as in an override
    return URL_IN_TEXT.sub(_url_without_secrets, text)


def redact_lines(message: str) -> str:
    """A message without its secrets. An override of `storage_options` is blanked only to the end of its line."""
    return "\n".join(redact(line) for line in message.split("\n"))


def reveals_nothing(value: object) -> bool:
    if isinstance(value, str):
        return _INTERPOLATION.fullmatch(value) is not None and VARIABLE_PREFIX not in value
    return value is None or isinstance(value, bool)


def _url_without_secrets(match: re.Match[str]) -> str:
    address = match[0]
    bare = without_secrets(address)
    return address if bare == address else bare + MISSING
