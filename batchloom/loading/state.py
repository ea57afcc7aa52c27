"""The saved state of a loader: plain numbers and strings, the same on every rank."""

import warnings
from collections.abc import Mapping
from typing import Any

from batchloom.loading.batch_source import BatchSource
from batchloom.loading.cursor import Cursor
from batchloom.loading.file_order import FileOrder
from batchloom.sampling.blocks import Shuffle

FORMAT_KEY = "batchloom_format"
FORMAT = 2

_CHANGES = {
    "samples": "the samples (as by `seq_len`), their weights, shares, `epoch_samples` or balance have changed",
    "blocks": "the data's chunking has changed",
    "lanes": "the global batch size, which fixes the lanes of continuous=True, has changed",
    "evaluation": "the batch size or the number of ranks of this evaluation has changed",
    "overfit": "`overfit` has changed",
    "bucket": "`bucket` has changed",
}


def is_state(value: object) -> bool:
    return isinstance(value, Mapping) and FORMAT_KEY in value


def save_state(cursor: Cursor, source: BatchSource) -> dict[str, Any]:
    return {
        FORMAT_KEY: FORMAT,
        "epoch": int(cursor.epoch),
        "cycle": int(cursor.cycle),
        "position": int(cursor.position),
        "finished": bool(cursor.finished),
        "seed": source.config.seed,
        "data": source.data_identity(),
        "files": dict(source.file_order().digests),
        "shuffle": cursor.shuffle.saved() if cursor.under_way and cursor.shuffle else None,
        "order": source.order_identity(cursor.shuffle) if cursor.under_way else None,
        "stream": cursor.stream,
    }


def restore_state(state: Mapping[str, Any], source: BatchSource, epoch: int | None = None) -> Cursor:
    """The cursor to go on from. With `strict_resume=False`, refused state gives the start of its epoch, or `epoch`."""
    try:
        state = _migrated(state)
        cursor = _parse(state)
        epoch = cursor.onward().epoch
        _compare(state, cursor, source)
    except ValueError as refusal:
        if source.config.options.strict_resume:
            raise ValueError(
                f"Cannot resume: {refusal}. To go on regardless, from the start of that epoch, set strict_resume=False."
            ) from None
        warnings.warn(f"Starting epoch {epoch or 0} afresh: {refusal}.", stacklevel=3)
        return Cursor(epoch=epoch or 0)
    return source.resumable(cursor)


def _migrated(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if not is_state(state):
        raise ValueError("this is not state that batchloom saved")
    if state[FORMAT_KEY] == 1:  # all cycles were like the first, and the order of the files was not noted
        return {**state, FORMAT_KEY: 2, "cycle": 0, "files": {}}
    if state[FORMAT_KEY] != FORMAT:
        raise ValueError(
            f"the state has format version {state[FORMAT_KEY]!r}, newer than the {FORMAT} that this batchloom "
            "reads. Upgrade batchloom"
        )
    return state


def _parse(state: Mapping[str, Any]) -> Cursor:
    try:
        cursor = Cursor(
            epoch=state["epoch"],
            cycle=state["cycle"],
            position=state["position"],
            finished=state["finished"],
            shuffle=Shuffle(**state["shuffle"]) if state["shuffle"] else None,
            stream=state["stream"],
        )
        complete = {"seed", "order"} <= state.keys() and {"samples", "fingerprint"} <= state["data"].keys()
        sound = isinstance(state["files"], Mapping) and min(cursor.epoch, cursor.cycle, cursor.position) >= 0
    except (AttributeError, KeyError, TypeError):
        raise ValueError("the state is damaged") from None
    if not (complete and sound):
        raise ValueError("the state is damaged")
    return cursor


def _compare(state: Mapping[str, Any], cursor: Cursor, source: BatchSource) -> None:
    if state["seed"] != source.config.seed:
        raise ValueError(f"the state was saved with seed={state['seed']} but the seed is now {source.config.seed}")
    if source.file_order().contradicts(FileOrder(state["files"])):
        raise ValueError("the same files are now listed in another order. List them as they were")
    saved = state["data"]
    current = source.data_identity()
    if saved.get("cache_decoded") != current.get("cache_decoded"):
        raise ValueError(f"the state was saved with cache_decoded={'cache_decoded' in saved}, which shapes the order")
    released = source.released_digests()
    if released.get(saved["fingerprint"], saved["fingerprint"]) != current["fingerprint"]:
        if saved["samples"] != current["samples"]:
            raise ValueError(f"the data has changed from {saved['samples']} samples to {current['samples']}")
        raise ValueError("the data has changed in its fields, shapes, files' row counts or held-out rows")
    if state["order"] is not None:
        # `bucket` is part of an identity only when it is set.
        for what, value in ({"bucket": None} | source.order_identity(cursor.shuffle)).items():
            was = state["order"].get(what)
            if was != value and not (isinstance(was, str) and released.get(was, was) == value):
                raise ValueError(f"the state is from the middle of an epoch, and {_CHANGES[what]} since")
