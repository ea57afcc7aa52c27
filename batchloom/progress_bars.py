"""A progress bar for set-up that takes long."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_MIN_ITEMS = 16  # a shorter loop gets no bar, so that many short loops do not each pay for one
_DELAY_SECONDS = 3  # a quick set-up prints nothing


def with_progress(items: Sequence[T], unit: str = "file") -> Iterable[T]:
    """Iterate over the items, with a bar if that takes long."""
    if len(items) < _MIN_ITEMS:
        return items
    return LateBar(items, desc="Reading metadata", unit=unit)


class LateBar(tqdm):
    """A progress bar that appears once the work has taken a few seconds, and leaves no line behind.

    Where the output is no terminal, it writes nothing.
    """

    monitor_interval = 0  # tqdm would otherwise start a thread that outlives the bar

    def __init__(self, items: Iterable[Any] | None = None, **options: Any) -> None:
        super().__init__(items, delay=_DELAY_SECONDS, leave=False, disable=None, **options)
