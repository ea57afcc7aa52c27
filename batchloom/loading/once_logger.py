"""Logging each line only once."""

import logging
from collections.abc import Callable

# Under Lightning's logger, so that these lines show and hide with its own.
log = logging.getLogger("lightning.pytorch.batchloom")

LogOnce = Callable[[str], None]  # `OnceLogger.info`, with the rank filled in


class OnceLogger:
    """Logs each distinct line once, on rank 0.

    The loaders of a DataModule share one, so that its splits do not repeat each other.
    """

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def info(self, rank: int, line: str) -> None:
        if rank == 0 and line not in self._logged and log.isEnabledFor(logging.INFO):
            self._logged.add(line)
            log.info("%s", line)
