"""A progress bar for set-up that takes long."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def with_progress(items: Sequence[T], what: str = "file") -> Iterable[T]:
    """Shows a progress bar once the work has taken a few seconds."""
    if len(items) < 16:
        return items
    return _QuietBar(items, desc="Reading metadata", unit=what, delay=3, leave=False)


class _QuietBar(tqdm):
    monitor_interval = 0  # no thread that outlives the bar
