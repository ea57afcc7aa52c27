"""One message for a user's mistake under Hydra, with a remedy that can be typed as an override."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.errors import HydraException, InstantiationException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from batchloom.errors import DataError
from batchloom.near_misses import foreign_advice, nearest
from batchloom.storage.secrets import redact_lines


@contextlib.contextmanager
def explaining_mistakes(configs: Sequence[DictConfig] = ()) -> Iterator[None]:
    """Raise a user's mistake as a `ValueError` with one message and no secrets, however Hydra has wrapped it.

    The last of `configs`, if there is one by then, is the config in use.
    """
    try:
        yield
    except BrokenPipeError:
        raise
    except Exception as error:
        config: Any = OmegaConf.to_container(configs[-1]) if configs else {}
        message = _unknown_argument(error, config) or _message_for_user(error)
        if message is None:
            raise
        raise ValueError(redact_lines(_with_full_key(message, config))) from error


def _message_for_user(error: BaseException) -> str | None:
    """The message for a user's mistake, or None for what may be a bug and needs its traceback."""
    if isinstance(error, InstantiationException) and error.__cause__ is not None:
        return _message_for_user(error.__cause__) or str(error)

    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        choices = [choice for choice in error.options if choice != "common"]
        guess = f"Did you mean {meant!r}? " if (meant := nearest(name, choices)) else ""
        return f"Could not find '{group}/{name}'. {guess}The choices are: {', '.join(choices)}."

    if isinstance(error, OverrideParseException) and os.path.exists(error.override):
        return f"{error.override!r} is a path, not NAME=VALUE. `batchloom inspect` prints a config that reads its data."

    if isinstance(error, OverrideParseException):
        return (
            f"Hydra cannot parse {error.override!r}: {str(error).splitlines()[0]}. Write NAME=VALUE. A value with "
            "braces, brackets, commas or = as text needs two levels of quotes: \"datamodule.train='d/{split}.h5'\"."
        )

    if isinstance(error, HydraException) and str(error).startswith("Could not override"):
        advice = _advice_for_override(str(error).split("'")[1], getattr(error.__cause__, "parent_node", None))
        if advice is None:
            return f"{error}\nIf it is misspelt: `--cfg job` lists the options that exist."
        return f"{str(error).splitlines()[0]} {advice}"

    user_errors = (DataError, ValueError, ImportError, OSError, HydraException, OmegaConfBaseException)
    # Lightning's error is matched by name, so that a mistake in an override need not wait for Lightning to load.
    if isinstance(error, user_errors) or type(error).__name__ == "MisconfigurationException":
        message, _, _ = str(error).partition("\nConfig search path:")
        return message.replace("\t", "  ").strip()
    return None


def _advice_for_override(key: str, node: Any) -> str | None:
    """For an override of a key that the config lacks. `node` is the part of the config where the search ended."""
    if not isinstance(node, DictConfig):
        return None
    group, _, name = key.rpartition(".")
    config: Any = OmegaConf.to_container(node._get_root())
    config.pop("hydra", None)
    keys = [*config, *(f"{top}.{key}" for top, part in config.items() if isinstance(part, dict) for key in part)]
    splits = [f"datamodule.{split}" for split in ("train", "val", "test", "predict")]
    keys += [split for split in splits if split != key]  # a config from `inspect` lacks most of them

    if group == "datamodule" and (advice := foreign_advice(name, config.get(group) or ())):
        return advice
    elsewhere = [other for other in keys if other.rpartition(".")[2] == name]
    siblings = [other.rpartition(".")[2] for other in keys if other.rpartition(".")[0] == group]
    sibling = nearest(name, siblings)
    longer = [other for other in keys if other.endswith(f"_{name}")]  # `epochs` for `trainer.max_epochs`
    meant = next(iter([*elsewhere, *([key.removesuffix(name) + sibling] if sibling else longer)]), None)
    return meant and f"Did you mean {meant!r}? To add a new key instead, write +{key}=..."


def _unknown_argument(error: BaseException, config: dict[str, Any]) -> str | None:
    """For a key that was added to a part of the config whose class does not take it."""
    match = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    for group, part in config.items():
        if match and isinstance(part, dict) and match[1] in part and group != "datamodule":
            meant = nearest(match[1], part.keys() - {match[1]})
            advice = f"Did you mean '{group}.{meant}'?" if meant else "Remove it."
            return f"{part.get('_target_', group)} has no option {match[1]!r}. {advice}"
    return None


def _with_full_key(message: str, config: dict[str, Any]) -> str:
    """A DataModule's messages name its options as Python does."""
    names = re.findall(r"\b[Ss]et `?(\w+)[`=]", message)
    keys = [f"datamodule.{name}" for name in dict.fromkeys(names) if name in (config.get("datamodule") or ())]
    return f"{message} In an override, write {' or '.join(keys)}." if keys else message
