"""A loader's saved state: its cursor, and what must be unchanged for that cursor to mean the same again.

The state is a dict of plain values, the same on every rank. Checkpoints hold it, so its keys never change:

    batchloom_format                    the version of this layout
    epoch, cycle, position, finished    the cursor
    shuffle                             in mid-epoch, the shuffle that the epoch began with
    stream                              an iterable dataset's own state
    seed, data, files                   must be unchanged for any resume
    order                               in mid-epoch, what else must be unchanged
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchloom.loading.batch_source import BatchSource
from batchloom.loading.cursor import Cursor
from batchloom.loading.file_order import FileOrder
from batchloom.released import FORMAT_KEY, upgraded_state
from batchloom.sampling.blocks import Shuffle

FORMAT = 3

# For each key of `BatchSource.order_identity`, what to tell the user if its value differs.
_ORDER_CHANGES = {
    "samples": "the samples (as by `seq_len`), their weights, shares, `epoch_samples` or balance have changed",
    "blocks": "the data's chunking has changed",
    "lanes": "the global batch size, which fixes the lanes of continuous=True, has changed",
    "evaluation": "the batch size or the number of ranks of this evaluation has changed",
    "overfit": "`overfit` has changed",
    "bucket": "`bucket` has changed",
}


def is_state(value: object) -> bool:
    """Whether this is a loader's state, of any version."""
    return isinstance(value, Mapping) and FORMAT_KEY in value


def save_state(cursor: Cursor, source: BatchSource) -> dict[str, Any]:
    """The state for a cursor that was reached in `source`."""
    shuffle = None
    order = None
    if cursor.under_way:
        shuffle = None if cursor.shuffle is None else cursor.shuffle.saved()
        order = source.order_identity(cursor.shuffle)

    return {
        FORMAT_KEY: FORMAT,
        "epoch": int(cursor.epoch),
        "cycle": int(cursor.cycle),
        "position": int(cursor.position),
        "finished": bool(cursor.finished),
        "seed": source.config.seed,
        "data": source.data_identity(),
        "files": dict(source.file_order().digests),
        "shuffle": shuffle,
        "order": order,
        "stream": cursor.stream,
    }


def restore_state(state: Mapping[str, Any], source: BatchSource, epoch: int = 0, may_differ: bool = False) -> Cursor:
    """The cursor from which `source` goes on after saved state.

    State that does not fit the source raises `ValueError`. With `strict_resume=False` it gives a warning instead, and
    the beginning of the epoch that it would have gone on in. If it is too damaged to tell that, `epoch` is used.
    `may_differ` gives the same without an error or a warning.
    """
    try:
        state = _in_current_format(state)
        cursor = _parse_cursor(state)
        epoch = cursor.epoch + 1 if cursor.finished else cursor.epoch
        _check_seed_and_files(state, source)
        _check_data(state["data"], source)
        if state["order"] is not None:
            _check_order(state["order"], cursor, source)
    except ValueError as reason:
        if may_differ:
            return Cursor(epoch=epoch)
        if source.config.options.strict_resume:
            raise ValueError(
                f"Cannot resume: {reason}. To go on regardless, from the start of that epoch, set strict_resume=False."
            ) from None
        warnings.warn(f"Starting epoch {epoch} afresh: {reason}.", stacklevel=3)
        return Cursor(epoch=epoch)
    return source.resumable(cursor)


def carry_over(cursor: Cursor, reached_in: BatchSource | None, source: BatchSource) -> Cursor:
    """The cursor as it holds in `source`, whose data or options may have changed since it was reached."""
    if reached_in is None or reached_in is source:
        return cursor
    if cursor.under_way:  # it must pass the same checks as a resume
        return restore_state(save_state(cursor, reached_in), source)
    if reached_in.data.original is source.data.original:
        return cursor
    return replace(cursor, stream=None)


# Each function below raises a `ValueError` with a clause that `restore_state` puts into its own message.


def _in_current_format(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if not is_state(state):
        raise ValueError("this is not state that batchloom saved")

    state = upgraded_state(state)
    version = state[FORMAT_KEY]
    if version != FORMAT:
        raise ValueError(
            f"the state has format version {version!r}, newer than the {FORMAT} that this batchloom "
            "reads. Upgrade batchloom"
        )
    return state


def _parse_cursor(state: Mapping[str, Any]) -> Cursor:
    """The saved cursor. This also makes sure that the state has all the keys that the checks read."""
    try:
        cursor = Cursor(
            epoch=state["epoch"],
            cycle=state["cycle"],
            position=state["position"],
            finished=state["finished"],
            shuffle=Shuffle(**state["shuffle"]) if state["shuffle"] else None,
            stream=state["stream"],
        )
        is_sound = (
            min(cursor.epoch, cursor.cycle, cursor.position) >= 0
            and (cursor.shuffle is None or cursor.shuffle.lanes % max(1, cursor.shuffle.braids) == 0)
            and state.keys() >= {"seed", "order"}
            and state["data"].keys() >= {"samples", "fingerprint"}
            and isinstance(state["files"], Mapping)
        )
    except (AttributeError, KeyError, TypeError):
        raise ValueError("the state is damaged") from None
    if not is_sound:
        raise ValueError("the state is damaged")
    return cursor


def _check_seed_and_files(state: Mapping[str, Any], source: BatchSource) -> None:
    if state["seed"] != source.config.seed:
        raise ValueError(f"the state was saved with seed={state['seed']} but the seed is now {source.config.seed}")
    if source.file_order().contradicts(FileOrder(state["files"])):
        raise ValueError("the same files are now listed in another order. List them as they were")


def _check_data(saved: Mapping[str, Any], source: BatchSource) -> None:
    current = source.data_identity()
    if saved.get("cache_decoded") != current.get("cache_decoded"):
        raise ValueError(f"the state was saved with cache_decoded={'cache_decoded' in saved}, which shapes the order")

    if "channels" in current and "channels" not in saved:
        raise ValueError("the state was saved when `Normalize` measured other channels. Set its `axis` as it then was")

    if _in_todays_terms(saved["fingerprint"], source) == current["fingerprint"]:
        return
    if saved["samples"] != current["samples"]:
        raise ValueError(f"the data has changed from {saved['samples']} samples to {current['samples']}")
    raise ValueError(
        "the data has changed in its fields, shapes, files' row counts, samples' names, held-out rows, `decode` "
        "or `mask`"
    )


def _check_order(saved: Mapping[str, Any], cursor: Cursor, source: BatchSource) -> None:
    # An identity has the key "bucket" only if that option is set. Unsetting it is a change too.
    current = {"bucket": None} | source.order_identity(cursor.shuffle)
    for key, current_value in current.items():
        saved_value = saved.get(key)
        if current_value not in (saved_value, _in_todays_terms(saved_value, source)):
            raise ValueError(f"the state is from the middle of an epoch, and {_ORDER_CHANGES[key]} since")


def _in_todays_terms(saved_value: Any, source: BatchSource) -> Any:
    """Today's digest in place of one that version 1 of the state holds. Any other value stays as it is."""
    if not isinstance(saved_value, str):
        return saved_value
    return source.released_digests().get(saved_value, saved_value)
