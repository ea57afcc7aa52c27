"""Synthetic click histories in SIM's layout, in which a user's history predicts their clicks."""

import math

import numpy as np

from batchloom.config_values import launch_path
from batchloom.datasets.clicks.shards import FIELDS
from batchloom.errors import check_integer
from batchloom.storage.writing import atomically

_ITEM_COUNT = 2000
_CATEGORY_COUNT = 40
_INTERESTS_PER_USER = 3  # categories in which most of a user's clicks fall
_STRAY_PROBABILITY = 0.2  # that a click's category is drawn from all, and not from the user's interests

# The number of distinct ids in each of `FIELDS`: item, category, shop, node, product and brand.
_ID_COUNTS = (_ITEM_COUNT, _CATEGORY_COUNT, 199, 20, 1000, 97)


def write(target: str, train_shards: int = 3, rows: int = 4000, events: int = 40, seed: int = 0) -> None:
    """Write synthetic click histories: the shards `train_K_processed.npz` and `test_0_processed.npz`.

    Each shard has users of its own. Shards that exist are left as they are.

    Args:
        target: The folder to write in. It is made if need be.
        train_shards: The number of training shards.
        rows: Rows of each shard. Every second row is a click.
        events: The length of the longest history. Shorter ones are padded with 0.
        seed: Fixes all values.

    Example:
        >>> import os
        >>> from batchloom.demos import clicks
        >>> clicks.write("clicks", train_shards=1, rows=10)
        >>> sorted(os.listdir("clicks"))
        ['test_0_processed.npz', 'train_0_processed.npz']
    """
    check_integer("train_shards", train_shards)
    check_integer("rows", rows)
    check_integer("events", events)

    names = ["test_0"] + [f"train_{number}" for number in range(train_shards)]
    for shard_number, name in enumerate(names):
        path = launch_path(target) / f"{name}_processed.npz"
        if path.exists():
            continue

        rng = np.random.default_rng([seed, shard_number])
        arrays = _make_shard(rng, first_user=shard_number * rows, row_count=rows, event_count=events)
        with atomically(path) as temporary, temporary.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]


def _make_shard(rng: np.random.Generator, first_user: int, row_count: int, event_count: int) -> dict[str, np.ndarray]:
    """The arrays of one shard.

    Each user has two rows with the same history. The candidate of the first is an item that they clicked, and that of
    the second is drawn at random.
    """
    user_count = math.ceil(row_count / 2)
    clicks = _draw_clicks(rng, user_count, event_count + 1)
    history = clicks[:, :-1]
    next_click = clicks[:, -1]

    history_lengths = rng.integers(event_count // 2, event_count + 1, size=(user_count, 1))
    is_event = np.arange(event_count) < history_lengths
    random_item = rng.integers(1, _ITEM_COUNT + 1, size=user_count)
    negative_history = rng.integers(1, _ITEM_COUNT + 1, size=history.shape)

    user_of_row, row_of_user = np.divmod(np.arange(row_count), 2)
    candidates = np.column_stack([next_click, random_item])[user_of_row, row_of_user]
    arrays = {
        "source_array": np.column_stack([first_user + user_of_row, *_field_ids(candidates)]),
        "target_array": np.eye(2, dtype=np.int64)[row_of_user],
    }
    for prefix, items in (("history", history), ("neg_history", negative_history)):
        padded = np.where(is_event, items, 0)
        for field, ids in zip(FIELDS, _field_ids(padded), strict=True):
            arrays[f"{prefix}_{field}_array"] = ids[user_of_row]
    return arrays


def _draw_clicks(rng: np.random.Generator, user_count: int, clicks_per_user: int) -> np.ndarray:
    """The ids, from 1, of the items that each user clicks."""
    shape = (user_count, clicks_per_user)
    interests = rng.integers(_CATEGORY_COUNT, size=(user_count, _INTERESTS_PER_USER))
    chosen_interest = rng.integers(_INTERESTS_PER_USER, size=shape)
    usual_category = np.take_along_axis(interests, chosen_interest, axis=1)

    is_stray = rng.random(shape) < _STRAY_PROBABILITY
    stray_category = rng.integers(_CATEGORY_COUNT, size=shape)
    category = np.where(is_stray, stray_category, usual_category)

    # Squaring makes the first items of a category more popular, so that the candidate alone predicts a little.
    items_per_category = _ITEM_COUNT // _CATEGORY_COUNT
    item_in_category = (rng.random(shape) ** 2 * items_per_category).astype(np.int64)
    return 1 + item_in_category * _CATEGORY_COUNT + category


def _field_ids(items: np.ndarray) -> list[np.ndarray]:
    """For each of `FIELDS`, the ids that belong to these items. Padding stays 0 in all."""
    is_item = items > 0
    return [np.where(is_item, 1 + (items - 1) % id_count, 0) for id_count in _ID_COUNTS]
