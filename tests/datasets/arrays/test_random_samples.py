"""Random mixes of steps, selections, stacks, patches, filters, splits and ranks, against NumPy."""

import itertools
import re
from dataclasses import dataclass

import numpy as np
import pytest
from support import joined
from support.cases import seeds
from support.random_files import pick, write_random_file

from batchloom import DataError, HDF5DataModule, Loader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEP_SHAPE = (5, 9, 11)
LEFT_OUT = [13, 14, 40]  # the rows that `where` leaves out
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


@dataclass
class Case:
    """Random files, and random options to read them with."""

    arrays: dict
    edges: np.ndarray  # the first row of each file, and the end of the last
    source: dict
    fields: dict
    stride: int
    patch: list | None
    patch_stride: int | list | None

    @property
    def patch_strides(self):
        return np.broadcast_to(self.patch if self.patch_stride is None else self.patch_stride, 2)


def write_random_files(rng, folder):
    edges = np.cumsum([0, *rng.integers(12, 30, rng.integers(2, 4))])
    rows = edges[-1]
    arrays = {
        "a": rng.integers(100, size=(rows, *STEP_SHAPE)).astype("i2"),
        "b": rng.integers(100, size=(rows, *STEP_SHAPE)).astype(pick(rng, ["i2", ">i4", "f4"])),
        "row": np.arange(rows),
        "donor": np.arange(rows) // 11 % 4,
    }
    files = []
    for number, (first, stop) in enumerate(itertools.pairwise(edges)):
        part = {key: values[first:stop] for key, values in arrays.items()}
        files.append(write_random_file(rng, folder / str(number), part | {"n": np.full(2, number)}))
    return files, arrays, edges


def random_case(rng, folder):
    files, arrays, edges = write_random_files(rng, folder)

    may_have_steps = rng.random() < 0.7
    patch = pick(rng, [None, [2, 3], [3, 4]])
    selects = [None, None, *SELECTS]
    if not patch:
        selects += UNCUT_SELECTS
    common_select = pick(rng, selects)  # patches need fields of one shape
    fields = {}
    for key in ("x", "y"):
        select = common_select if patch else pick(rng, selects)
        fields[key] = random_field(rng, select, may_have_steps)

    source = {"path": files, "concatenate": rng.random() < 0.4, "where": pick(rng, [None, f"row not in {LEFT_OUT}"])}
    has_steps = any("steps" in field for field in fields.values())
    stride = int(rng.integers(1, 4)) if has_steps else 1
    patch_stride = pick(rng, [None, 2, [3, 5]]) if patch else None
    return Case(arrays, edges, source, fields, stride, patch, patch_stride)


def episodes_of(case, donors):
    """The rows of each episode. One ends at a row that is left out, and with a file unless files are concatenated."""
    episodes = []
    previous = None
    for row in range(case.edges[-1]):
        if case.source["where"] and row in LEFT_OUT:
            continue
        starts_a_file = row in case.edges and not case.source["concatenate"]
        if starts_a_file or previous != row - 1 or donors[row] != donors[previous]:
            episodes.append([])
        episodes[-1].append(row)
        previous = row
    return [np.array(episode) for episode in episodes]


def patch_origins_of(case):
    if not case.patch:
        return [()]
    select = case.fields["x"]["select"]
    step = case.arrays["a"][0]
    shape = step.shape if select is None else step[SELECTS[select]].shape
    return list(itertools.product(*map(grid, shape[-2:], case.patch, case.patch_strides)))


def expected_samples(case, donors):
    """The episode, step and patch origin of each sample, in the order of their indices."""
    unpadded = [0]  # the offsets that must lie within the episode
    for field in case.fields.values():
        if "steps" in field and not field["pad"]:
            unpadded += np.ravel(offsets_of(field)).tolist()

    origins = patch_origins_of(case)
    return [
        (episode, t, origin)
        for episode in episodes_of(case, donors)
        for t in range(-min(unpadded), len(episode) - max(unpadded), case.stride)
        for origin in origins
    ]


def check_sample(case, sample, expected, jitters):
    """Compares one sample with NumPy's. Returns the stored rows that it shows."""
    episode, t, origin = expected
    assert sample["t"] == episode[t]
    assert sample["file"].tolist() == [case.edges.searchsorted(episode[t], "right") - 1] * 2

    box = (...,)
    if case.patch:
        moved = sample["patch_origin"].numpy()
        furthest = case.patch_strides // 2 if jitters else 0
        assert (abs(moved - origin) <= furthest).all()
        box += tuple(slice(start, start + size) for start, size in zip(moved, case.patch, strict=True))

    rows = set()
    for key, field in case.fields.items():
        values, real = value_of(field, case.arrays, episode, t, box)
        assert sample[key].shape == values.shape
        np.testing.assert_array_equal(sample[key], values)
        if field.get("pad") is None:
            assert f"{key}_mask" not in sample
        else:
            np.testing.assert_array_equal(sample[f"{key}_mask"], real)
        steps = t + np.ravel(offsets_of(field) or 0)
        rows.update(episode[steps[real.reshape(-1)]].tolist())
    return rows


def check_batches(case, batches, samples, jitters=False):
    """Compares every sample with NumPy's. Returns the stored rows that they show."""
    rows = set()
    for batch in batches:
        for at, index in enumerate(batch["index"].tolist()):
            sample = {key: values[at] for key, values in batch.items()}
            rows |= check_sample(case, sample, samples[index], jitters)
    return rows


@pytest.mark.parametrize("seed", seeds(150, quick=25))
def test_samples_equal_numpy(tmp_path, monkeypatch, request, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", pick(rng, ["0", "0", "1"]))
    if pick(rng, [False, False, True]):
        request.getfixturevalue("through_python")
    case = random_case(rng, tmp_path)
    split_by = pick(rng, ["row", "file", {"field": "donor"}])
    options = {
        "global_batch_size": 12,
        "return_index": True,
        "shuffle": pick(rng, ["auto", "blocks"]),
        "memory_limit": pick(rng, ["1GiB", 120_000]),
        "num_threads": int(rng.integers(3)),
    }
    val = pick(rng, [None, 0.3])
    jitters = bool(case.patch) and rng.random() < 0.3

    try:
        data = HDF5DataModule(
            case.source,
            val,
            fields=case.fields | {"t": "row", "file": {"path": "n", "static": True}},
            stride=case.stride,
            patch=case.patch,
            patch_stride=case.patch_stride,
            eval_patch_stride=case.patch_stride,
            patch_jitter=jitters,
            split_by=split_by,
            **options,
        )
        dataset = data.train_dataloader().dataset
    except (DataError, ValueError) as error:
        assert re.search("nothing to train on|reaches into another split|more than every episode", str(error))
        assert val or isinstance(split_by, dict)
        return

    world_size = int(rng.integers(1, 4))
    batches = []
    for rank in range(world_size):
        batches += Loader(dataset, rank=rank, world_size=world_size, **options)

    donors = np.arange(case.edges[-1]) // 11 % 4 if isinstance(split_by, dict) else np.zeros(case.edges[-1])
    samples = expected_samples(case, donors)
    trained_rows = check_batches(case, batches, samples, jitters)
    if val:
        assert not trained_rows & check_batches(case, data.val_dataloader(), samples)
    else:
        indices = joined(batches, "index")
        assert set(indices) == set(range(len(samples)))
        assert len(indices) < len(samples) + world_size
