"""Opening files for a dataset, with the user's storage options."""

import contextlib
from collections.abc import Iterator
from typing import Any

from batchloom.config_values import launch_folder, plain
from batchloom.formats.container import Container
from batchloom.formats.detection import open_container
from batchloom.reading.decoded import decoded_copy
from batchloom.storage.settings import StorageSettings, checked_settings, with_settings

STORAGE_OPTIONS = ("storage_options", "cache_dir", "cache_limit", "cache_decoded")


@contextlib.contextmanager
def using_storage(
    storage_options: Any = None, cache_dir: Any = None, cache_limit: Any = None, cache_decoded: Any = False
) -> Iterator[StorageSettings]:
    """Files that are found in this block keep these options for good."""
    settings = checked_settings(
        plain(storage_options), plain(cache_dir), plain(cache_limit), plain(cache_decoded), launch_folder()
    )
    with with_settings(settings):
        yield settings


def open_for_reading(path: str) -> Container:
    """A container whose arrays will be read, so that `cache_decoded` applies to them."""
    container = open_container(path)
    container.stand_in = decoded_copy
    return container
