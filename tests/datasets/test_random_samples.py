"""Random mixes of steps, selections, stacks, patches, filters, splits and ranks, against NumPy."""

import itertools

import numpy as np
import pytest
from support import joined
from support.random_files import pick, write_random_file

from batchloom import DataError, HDF5DataModule, Loader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEP_SHAPE = (5, 9, 11)
SELECTS = {
    "2": np.s_[2],
    "-1, ::2": np.s_[-1, ::2],
    "1:4, 1::3, ::2": np.s_[1:4, 1::3, ::2],
    "[4, 0, 1]": np.s_[[4, 0, 1]],
    "::-2": np.s_[::-2],
    "..., 3:": np.s_[..., 3:],
}
UNCUT_SELECTS = {"0, :, [7, 2]": np.s_[0, :, [7, 2]], "None, 1, ::-1": np.s_[None, 1, ::-1], "1, 2, 3": np.s_[1, 2, 3]}
STEPS = {0: 0, -2: -2, "0:3": [0, 1, 2], "-3:1": [-3, -2, -1, 0], "1:6:2": [1, 3, 5], (2, -1, 2): [2, -1, 2]}


def random_field(rng, select, stepped):
    field = {"path": pick(rng, ["a", "b", ["a", "b"], ["b"]]), "select": select}
    if stepped and rng.random() < 0.8:
        steps = pick(rng, list(STEPS))
        field |= {"steps": list(steps) if isinstance(steps, tuple) else steps, "pad": pick(rng, [None, "edge", -7])}
    if isinstance(field["path"], list):
        field["stack_axis"] = 0 if select == "1, 2, 3" else pick(rng, [0, 0, 1, -1])
    return field


def offsets_of(field):
    steps = field.get("steps")
    return None if steps is None else STEPS[tuple(steps) if isinstance(steps, list) else steps]


def value_of(field, arrays, episode, t, box):
    """One sample of a field and its mask. `episode` has the row of each step."""

    def step(row):
        index = ... if field["select"] is None else (SELECTS | UNCUT_SELECTS)[field["select"]]
        values = [arrays[path][row][index][box] for path in np.atleast_1d(field["path"])]
        return np.stack(values, field["stack_axis"]) if "stack_axis" in field else values[0]

    offsets = offsets_of(field)
    steps = t + np.array(0 if offsets is None else offsets)
    real = (steps >= 0) & (steps < len(episode))
    values = np.array([step(episode[at]) for at in np.clip(steps, 0, len(episode) - 1).reshape(-1)])
    if field.get("pad") == -7:
        values[~real.reshape(-1)] = -7
    return values if steps.ndim else values[0], real


def grid(length, size, stride):
    return sorted({*range(0, length - size, stride), length - size})


@pytest.mark.parametrize("seed", range(150))
def test_samples_equal_numpy(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", pick(rng, ["0", "0", "1"]))
    monkeypatch.setenv("BATCHLOOM_NO_KERNEL", pick(rng, ["0", "0", "1"]))
    lengths = rng.integers(12, 30, rng.integers(2, 4))
    edges = np.cumsum([0, *lengths])
    arrays = {
        "a": rng.integers(100, size=(edges[-1], *STEP_SHAPE)).astype("i2"),
        "b": rng.integers(100, size=(edges[-1], *STEP_SHAPE)).astype(pick(rng, ["i2", ">i4", "f4"])),
        "row": np.arange(edges[-1]),
        "donor": np.arange(edges[-1]) // 11 % 4,
    }
    files = [
        write_random_file(
            rng, tmp_path / str(n), {key: v[first:stop] for key, v in arrays.items()} | {"n": np.full(2, n)}
        )
        for n, (first, stop) in enumerate(itertools.pairwise(edges))
    ]
    stepped = rng.random() < 0.7
    patch = pick(rng, [None, [2, 3], [3, 4]])
    selects = [None, None, *SELECTS, *([] if patch else UNCUT_SELECTS)]
    select = pick(rng, selects)
    fields = {key: random_field(rng, select if patch else pick(rng, selects), stepped) for key in ("x", "y")}
    stepped = any("steps" in field for field in fields.values())
    source = {"path": files, "concatenate": rng.random() < 0.4, "where": pick(rng, [None, "row not in [13, 14, 40]"])}
    stride = int(rng.integers(1, 4)) if stepped else 1
    patch_stride = pick(rng, [None, 2, [3, 5]]) if patch else None
    split_by = pick(rng, ["row", "file", {"field": "donor"}])

    kept = [row for row in range(edges[-1]) if not source["where"] or row not in (13, 14, 40)]
    starts = [at for at, row in enumerate(kept) if row - 1 not in kept or (row in edges and not source["concatenate"])]
    unpadded = [0, *(at for f in fields.values() if "steps" in f and not f["pad"] for at in np.ravel(offsets_of(f)))]
    boxes = [()]
    if patch:
        shape = arrays["a"][0][... if select is None else SELECTS[select]].shape[-2:]
        strides = patch if patch_stride is None else np.broadcast_to(patch_stride, 2)
        boxes = list(itertools.product(*map(grid, shape, patch, strides)))
    samples = [
        (episode, t, origin)
        for episode in np.split(kept, starts[1:])
        for t in range(-min(unpadded), len(episode) - max(unpadded), stride)
        for origin in boxes
    ]

    options = {"global_batch_size": 12, "return_index": True, "shuffle": pick(rng, ["auto", "blocks"])}
    options |= {"memory_limit": pick(rng, ["1GiB", 120_000]), "num_threads": int(rng.integers(3))}
    val = pick(rng, [None, 0.3])
    try:
        data = HDF5DataModule(
            source,
            val,
            fields=fields | {"t": "row", "file": {"path": "n", "static": True}},
            stride=stride,
            patch=patch,
            patch_stride=patch_stride,
            patch_jitter=bool(patch) and rng.random() < 0.3,
            split_by=split_by,
            **options,
        )
        train = data.train_dataloader().dataset
    except (DataError, ValueError) as error:
        assert val and "nothing to train on" in str(error)
        return
    world_size = int(rng.integers(1, 4))
    batches = {
        "train": [b for rank in range(world_size) for b in Loader(train, rank=rank, world_size=world_size, **options)]
    }
    batches |= {"val": list(data.val_dataloader())} if val else {}
    touched = {split: set() for split in batches}
    for split, own in batches.items():
        for batch in own:
            for at, index in enumerate(batch["index"].tolist()):
                episode, t, origin = samples[index]
                if patch:
                    moved = batch["patch_origin"][at].numpy()
                    most = np.array(strides) // 2 if data.patch_jitter and split == "train" else 0
                    assert (abs(moved - origin) <= most).all()
                    origin = moved
                box = (..., *(slice(start, start + size) for start, size in zip(origin, patch or (), strict=True)))
                assert batch["t"][at] == episode[t]
                assert batch["file"][at].tolist() == [edges.searchsorted(episode[t], "right") - 1] * 2
                for key, field in fields.items():
                    values, real = value_of(field, arrays, episode, t, box)
                    assert batch[key][at].shape == values.shape
                    np.testing.assert_array_equal(batch[key][at], values)
                    assert (f"{key}_mask" in batch) == (field.get("pad") is not None)
                    np.testing.assert_array_equal(batch[f"{key}_mask"][at] if field.get("pad") else real, real)
                    steps = t + np.ravel(offsets_of(field) or 0)
                    touched[split].update(episode[steps[real.reshape(-1)]].tolist())
    if val:
        assert not touched["train"] & touched["val"]
    else:
        assert set(joined(batches["train"], "index")) == set(range(len(samples)))
        assert len(joined(batches["train"], "index")) < len(samples) + world_size
