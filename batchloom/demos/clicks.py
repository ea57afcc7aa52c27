"""Synthetic click histories in SIM's layout, in which a user's past says what they will click."""

from pathlib import Path

import numpy as np

from batchloom.config_values import launch_folder
from batchloom.datasets.clicks.shards import FIELDS
from batchloom.errors import check_integer
from batchloom.io.writing import atomically

_ITEMS, _CATEGORIES, _INTERESTS = 2000, 40, 3
_STRAY = 0.2  # the share of clicks outside a user's interests


def write(target: str, train_shards: int = 3, rows: int = 4000, events: int = 40, seed: int = 0) -> None:
    """Write `train_K_processed.npz` and `test_0_processed.npz`, each with users of its own, unless they exist."""
    for name, value in {"train_shards": train_shards, "rows": rows, "events": events}.items():
        check_integer(name, value)
    for number, name in enumerate(["test_0", *(f"train_{k}" for k in range(train_shards))]):
        path = Path(launch_folder(), target, f"{name}_processed.npz")
        if not path.exists():
            arrays = _shard(np.random.default_rng([seed, number]), number * rows, rows, events)
            with atomically(path) as temporary, temporary.open("wb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]


def _shard(rng: np.random.Generator, first_user: int, rows: int, events: int) -> dict[str, np.ndarray]:
    """Each user has two rows with one history: an item that they clicked, then one drawn at random."""
    users = -(-rows // 2)
    interests = rng.integers(_CATEGORIES, size=(users, _INTERESTS))
    categories = np.take_along_axis(interests, rng.integers(_INTERESTS, size=(users, events + 1)), 1)
    categories = np.where(
        rng.random(categories.shape) < _STRAY, rng.integers(_CATEGORIES, size=categories.shape), categories
    )
    # Some items of a category are more popular, so that the candidate alone says a little.
    ranks = (rng.random(categories.shape) ** 2 * (_ITEMS // _CATEGORIES)).astype(np.int64)
    clicks = 1 + ranks * _CATEGORIES + categories
    real = np.arange(events) < rng.integers(events // 2, events + 1, size=(users, 1))
    candidates = np.column_stack([clicks[:, -1], rng.integers(1, _ITEMS + 1, users)]).ravel()[:rows]
    user = np.arange(rows) // 2
    arrays = {
        "source_array": np.column_stack([first_user + user, *_fields_of(candidates)]),
        "target_array": np.eye(2, dtype=np.int64)[np.arange(rows) % 2],
    }
    for kind, items in {"history": clicks[:, :-1], "neg_history": rng.integers(1, _ITEMS + 1, real.shape)}.items():
        for field, ids in zip(FIELDS, _fields_of(items * real), strict=True):
            arrays[f"{kind}_{field}_array"] = ids[user]
    return arrays


def _fields_of(items: np.ndarray) -> list[np.ndarray]:
    """Item, category, shop, node, product and brand. Padding is 0 in all."""
    return [np.where(items > 0, 1 + (items - 1) % kinds, 0) for kinds in (_ITEMS, _CATEGORIES, 199, 20, 1000, 97)]
