"""The saved state of a loader: plain numbers and strings, the same on every rank."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from batchloom.loading.feed import Feed
from batchloom.loading.progress import Place
from batchloom.sampling.blocks import Shuffle

FORMAT_KEY, FORMAT = "batchloom_format", 1


def is_state(value: object) -> bool:
    return isinstance(value, Mapping) and FORMAT_KEY in value


def save_state(place: Place, feed: Feed) -> dict[str, Any]:
    under_way = place.position > 0 and not place.finished
    return {
        FORMAT_KEY: FORMAT,
        "epoch": int(place.epoch),
        "position": int(place.position),
        "finished": bool(place.finished),
        "seed": feed.seed,
        "data": feed.data_identity(),
        "shuffle": asdict(place.shuffle) if under_way and place.shuffle else None,
        "order": feed.order_identity(place.shuffle) if under_way else None,
        "stream": place.stream,
    }


def restore_state(state: Mapping[str, Any], feed: Feed, strict: bool, epoch: int | None = None) -> Place:
    """The place to go on from. Where state is refused and not `strict`, the start of its epoch, or of `epoch`."""
    try:
        place = _parse(state)
        epoch = place.onward().epoch
        _compare(state, place, feed)
    except ValueError as refusal:
        if strict:
            raise ValueError(
                f"Cannot resume: {refusal}. To go on regardless, from the start of that epoch, set strict_resume=False."
            ) from None
        warnings.warn(f"Starting epoch {epoch or 0} afresh: {refusal}.", stacklevel=3)
        return Place(epoch or 0)
    return feed.resumable(place)


def _parse(state: Mapping[str, Any]) -> Place:
    if not is_state(state):
        raise ValueError("this is not state that batchloom saved")
    if state[FORMAT_KEY] != FORMAT:
        raise ValueError(
            f"the state has format version {state[FORMAT_KEY]!r}, newer than the {FORMAT} that this batchloom "
            "reads. Upgrade batchloom"
        )
    try:
        shuffle = Shuffle(**state["shuffle"]) if state["shuffle"] else None
        place = Place(state["epoch"], state["position"], state["finished"], shuffle, state["stream"])
        whole = {"seed", "data", "order"} <= state.keys() and min(place.epoch, place.position) >= 0
    except (KeyError, TypeError):
        whole = False
    if not whole:
        raise ValueError("the state is damaged")
    return place


def _compare(state: Mapping[str, Any], place: Place, feed: Feed) -> None:
    if state["seed"] != feed.seed:
        raise ValueError(f"the state was saved with seed={state['seed']} but the seed is now {feed.seed}")
    saved, current = state["data"], feed.data_identity()
    if saved["fingerprint"] != current["fingerprint"]:
        if saved["samples"] != current["samples"]:
            raise ValueError(f"the data has changed from {saved['samples']} samples to {current['samples']}")
        raise ValueError("the data has changed in its fields, shapes, files' row counts or held-out rows")
    if state["order"] is not None:
        for what, value in feed.order_identity(place.shuffle).items():
            if state["order"].get(what) != value:
                raise ValueError(f"the state is from the middle of an epoch, and {_CHANGES[what]} since")


_CHANGES = {
    "samples": "the samples (as by `seq_len`), their weights or their balance have changed",
    "blocks": "the data's chunking has changed",
    "lanes": "the global batch size, which fixes the lanes of continuous=True, has changed",
    "evaluation": "the batch size or the number of ranks of this evaluation has changed",
    "overfit": "`overfit` has changed",
}
