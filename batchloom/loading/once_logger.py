"""Log lines that are given once."""

import logging

# Under Lightning's logger, so that these lines show and hide with its own.
log = logging.getLogger("lightning.pytorch.batchloom")


class OnceLogger:
    """The loaders of a DataModule share one, so that its splits do not repeat each other."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, rank: int, line: str) -> None:
        if rank == 0 and line not in self._said and log.isEnabledFor(logging.INFO):
            self._said.add(line)
            log.info("%s", line)
