"""How files are reached and cached. The settings apply to the files that are opened inside `using_storage`."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from batchloom.config_values import launch_path, plain
from batchloom.errors import check_choice
from batchloom.sizes import parse_bytes

STORAGE_OPTIONS = ("storage_options", "cache_dir", "cache_limit", "cache_decoded")


@dataclass(frozen=True, eq=False)
class StorageSettings:
    """The public options of the same names, checked, with `cache_limit` in bytes."""

    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    cache_dir: str | None = None
    cache_limit: int | None = None
    cache_decoded: bool = False


_DEFAULTS = StorageSettings()
_current: ContextVar[StorageSettings] = ContextVar("storage settings", default=_DEFAULTS)


def current_settings() -> StorageSettings:
    return _current.get()


@contextlib.contextmanager
def using_storage(
    storage_options: Any = None, cache_dir: Any = None, cache_limit: Any = None, cache_decoded: Any = False
) -> Iterator[StorageSettings]:
    """Files that are found in this block keep these options for good. One that is left out keeps its current value."""
    changes = _checked_changes(plain(storage_options), plain(cache_dir), plain(cache_limit), plain(cache_decoded))
    settings = replace(current_settings(), **changes)
    if settings.cache_dir is None and (settings.cache_decoded or settings.cache_limit):
        raise ValueError("`cache_limit` and `cache_decoded` describe the cache on disk. Set `cache_dir` too.")
    token = _current.set(settings)
    try:
        yield settings
    finally:
        _current.reset(token)


def _checked_changes(storage_options: Any, cache_dir: Any, cache_limit: Any, cache_decoded: Any) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if storage_options is not None:
        if not isinstance(storage_options, Mapping):
            # The message gives only the type, since the value may be a secret.
            raise ValueError(f"`storage_options` is a {type(storage_options).__name__}. Give a mapping for fsspec.")
        changes["storage_options"] = storage_options
    if cache_dir is not None:
        if not isinstance(cache_dir, str) or not cache_dir or "://" in cache_dir:
            raise ValueError("`cache_dir` is not valid. Give the path of a local folder.")
        changes["cache_dir"] = str(launch_path(cache_dir))
    if cache_limit is not None:
        changes["cache_limit"] = _limit_in_bytes(cache_limit)
    check_choice("cache_decoded", cache_decoded, (False, True))
    if cache_decoded:
        changes["cache_decoded"] = True
    return changes


def _limit_in_bytes(limit: object) -> int:
    try:
        return parse_bytes(limit)
    except ValueError:
        raise ValueError(f"cache_limit={limit!r} is not a size. Give bytes or a string like '200GiB'.") from None
