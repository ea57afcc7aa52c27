"""A progress bar for set-up that takes long."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")


def with_progress(items: Sequence[T], what: str = "file") -> Iterable[T]:
    if len(items) < 16:
        return items
    return LateBar(items, desc="Reading metadata", unit=what)


class LateBar(tqdm):
    """Appears once the work has taken a few seconds, and leaves no line behind."""

    monitor_interval = 0  # no thread that outlives the bar

    def __init__(self, items: Iterable[Any] | None = None, **options: Any) -> None:
        super().__init__(items, delay=3, leave=False, **options)
