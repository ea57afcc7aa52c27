"""What earlier releases stored, in today's terms: their loader state, and the defaults that their runs began under."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from batchloom.sampling.hashing import digest

FORMAT_KEY = "batchloom_format"


# Loader state


def upgraded_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """State of an earlier version as version 3 has it. Any other stays as it is."""
    if state[FORMAT_KEY] == 1:  # all cycles had the order of the first, and the order of the files was not saved
        state = {**state, FORMAT_KEY: 2, "cycle": 0, "files": {}}
    if state[FORMAT_KEY] == 2:  # no shuffle had braids or sweeps, which is what one without those keys still means
        state = {**state, FORMAT_KEY: 3}
    return state


def is_of_one_pass(state: Mapping[str, Any]) -> bool:
    """Version 1 held neither the other training loaders of a DataModule, nor how often a short one had cycled."""
    return state[FORMAT_KEY] == 1


def released_digests(dataset: Any, parts: Sequence[object], window: Any, stride: Any) -> dict[str, str]:
    """A table from version 1's digests to today's. `parts` are what the dataset's identity digests before its window.

    Version 1 digested `window` and `stride` as they were passed, and NumPy's integers give other digests than Python's.
    """
    if not window or (type(window) is int and type(stride) is int):
        return {}
    samples = copy.copy(dataset.layout.samples)
    samples.stride = stride
    layout = replace(dataset.layout, samples=samples, reach=window)
    return {digest(*parts, window): dataset.identity, layout.fingerprint: dataset.layout.fingerprint}


# Checkpoints from before the defaults in CHANGELOG.md changed


def old_trained_split(state: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `TrainedSplit`, for a DataModule's state that has none."""
    loader_state = {key: state.get(key) for key in ("data", "files")} if FORMAT_KEY in state else {}
    return {"old_defaults": True, "loader_state": loader_state}


def old_training_fields(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """`TrainedSplit.fields`, which only `batchloom train` saved."""
    return checkpoint.get("batchloom_run", {}).get("training_fields") or {}


_apply: ContextVar[bool] = ContextVar("old_defaults", default=False)


def old_defaults() -> bool:
    """Whether data is being opened for such a checkpoint. `git grep old_defaults` finds where that matters."""
    return _apply.get()


@contextlib.contextmanager
def using_old_defaults(apply: bool) -> Iterator[None]:
    token = _apply.set(apply)
    try:
        yield
    finally:
        _apply.reset(token)
