"""Moving the secrets of a command line into environment variables, before Hydra can print or save them."""

import contextlib
import re
from typing import Any, NamedTuple
from urllib.parse import quote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from hydra.errors import HydraException

from batchloom.cli.search_path import quoted, users_configs
from batchloom.storage.secrets import VARIABLE_PREFIX, is_secret, redact, secret_keys
from batchloom.storage.urls import has_secrets, is_url, secrets_of, with_escaped_login

_OVERRIDE = re.compile(r"(?P<signs>[+~]*)(?P<key>[\w.@/$][\w.@/$-]*)=(?P<value>.*)", re.DOTALL)
_REFERENCE = re.compile(r"\$\{[\w.]+(:[^{}]*)?\}")
_SPECIAL_IN_KEY = re.compile(r"[\\()\[\]{}:=, \t]")


class _Override(NamedTuple):
    signs: str
    key: str
    values: list[Any]  # several for a sweep


def hide_secrets(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Hydra's arguments with an interpolation in place of each secret, and the variables that those name."""
    sweeps = "-m" in arguments or "--multirun" in arguments
    overrides = [_parse(argument, sweeps) for argument in arguments]
    given = {override.key: override.values[0] for override in overrides if override is not None}
    keys = secret_keys(given)
    for config in users_configs(arguments):
        keys |= secret_keys(config | given)

    hider = _Hider(keys)
    hidden = list(arguments)
    hidden_keys = {}  # by place among the arguments
    for place, override in enumerate(overrides):
        if override is None:
            continue
        variable_count = len(hider.variables)
        values = [hider.as_text(value, override.key) for value in override.values]
        if len(hider.variables) > variable_count:
            hidden[place] = f"{override.signs}{override.key}={','.join(values)}"
            hidden_keys[place] = quoted(override.key)

    if hidden_keys:  # or they might be resolved into the name of a sweep's folder
        excluded = ",".join(hidden_keys.values())
        hidden.insert(min(hidden_keys), f"hydra.job.config.override_dirname.exclude_keys=[{excluded}]")
    return hidden, hider.variables


def _parse(argument: str, sweeps: bool) -> _Override | None:
    """A value that Hydra cannot parse, or that has a comma outside a sweep, is taken as text: it may be a password."""
    match = _OVERRIDE.fullmatch(argument)
    if match is None:
        return None
    signs, key, text = match.groups()
    with contextlib.suppress(HydraException):
        [parsed] = OverridesParser.create().parse_overrides([argument])
        if not parsed.is_sweep_override():
            return _Override(signs, key, [parsed.value()])
        if sweeps:
            choices: list[Any] = list(parsed.sweep_iterator()) if parsed.is_choice_sweep() else []
            return _Override(signs, key, choices) if choices else None

    if key.endswith("storage_options") or (not is_url(text) and redact(text) != text):
        raise ValueError(f"Hydra cannot parse this. Give its value two levels of quotes: {redact(argument)}")
    return _Override(signs, key, [text])


class _Hider:
    """Writes values in the syntax of an override, and collects their secrets."""

    def __init__(self, keys: set[str]) -> None:
        self._keys = keys
        self.variables: dict[str, str] = {}

    def as_text(self, value: Any, path: str) -> str:
        if isinstance(value, QuotedString):
            value = value.text
        if isinstance(value, dict):
            names = {key: _SPECIAL_IN_KEY.sub(r"\\\g<0>", str(key)) for key in value}
            return "{" + ",".join(f"{names[key]}:{self.as_text(value[key], f'{path}.{key}')}" for key in value) + "}"
        if isinstance(value, list):
            return "[" + ",".join(self.as_text(item, path) for item in value) + "]"
        if value is None:
            return "null"

        if isinstance(value, str) and has_secrets(value):
            return quoted(self._hidden_url(value))
        if isinstance(value, bool) or not is_secret(path, self._keys):
            return quoted(value) if isinstance(value, str) else str(value)
        if not isinstance(value, str):
            return quoted(f"${{oc.decode:{self._reference(str(value))}}}")
        if _REFERENCE.fullmatch(value) or (is_url(value) and _REFERENCE.search(value)):
            return quoted(value)
        if "${" in value or value == "???":  # `instantiate` would resolve it a second time
            return f"{{_target_:os.getenv,key:{self._variable(value)}}}"
        return quoted(self._reference(value))

    def _hidden_url(self, url: str) -> str:
        if not _REFERENCE.search(url):
            url = with_escaped_login(url)
        login, query = secrets_of(url)
        if login and not _REFERENCE.search(login):
            url = url.replace(f"{login}@", f"{self._reference(login)}@", 1)
        if query and not _REFERENCE.search(query):
            hidden = self._reference(query[1:].replace("${", quote("${")))
            url = url.removesuffix(query) + f"?{hidden}"
        return url

    def _reference(self, secret: str) -> str:
        return f"${{oc.env:{self._variable(secret)}}}"

    def _variable(self, secret: str) -> str:
        name = f"{VARIABLE_PREFIX}{len(self.variables)}"
        self.variables[name] = secret
        return name
