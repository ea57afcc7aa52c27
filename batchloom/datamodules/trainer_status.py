"""What a Trainer is doing. A DataModule keeps its `trainer` after the run has ended, so having one says little."""

from typing import Any


def is_running(trainer: Any) -> bool:
    return trainer is not None and trainer.state.status == "running"


def is_fitting(trainer: Any) -> bool:
    return is_running(trainer) and trainer.state.fn == "fit"
