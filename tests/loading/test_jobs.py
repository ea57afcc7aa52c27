"""Batches are made many at a time, and nothing but the speed shows it."""

import time

import numpy as np
import pytest
import torch
from support import numbered_h5, values_of

from batchloom import Dataset, HDF5Dataset, Loader, open_field

ROWS = 4003
BATCH_SIZE = 8


class Watched(Dataset):
    """Notes how many samples each job has."""

    def __init__(self, path):
        self.y = open_field(path, "y")
        self.job_samples = []

    def __len__(self):
        return len(self.y)

    def request(self, samples, rng):
        return {"y": self.y.rows(samples)}

    def assemble(self, values, samples, rng):
        self.job_samples.append(len(samples))
        return values


@pytest.fixture
def path(tmp_path):
    return numbered_h5(tmp_path / "a.h5", ROWS, chunk=50)


@pytest.fixture
def clock(monkeypatch):
    """Work takes no time, unless it adds to the one number in this list."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def jitter(batch, rng):
    return batch | {"noise": rng.uniform(), "sum": batch["y"].sum()[None]}


def draw(sample):
    return sample | {"noise": np.random.uniform()}


@pytest.mark.parametrize("options", [{"transform": jitter}, {"sample_transform": draw}], ids=["batch", "sample"])
def test_batches_do_not_depend_on_how_jobs_are_cut(path, clock, options):
    joining, single = Watched(path), Watched(path)
    single.read_together = False
    options = options | {"batch_size": BATCH_SIZE, "return_index": True, "max_damaged": 1, "num_threads": 2}
    torch.testing.assert_close(list(Loader(joining, **options)), list(Loader(single, **options)), rtol=0, atol=0)
    assert joining.job_samples[0] == max(single.job_samples) == BATCH_SIZE
    assert max(joining.job_samples) > 4 * BATCH_SIZE


def test_slow_batches_are_jobs_of_their_own(path, clock):
    def slow(batch):
        clock[0] += 0.06
        return batch

    dataset = Watched(path)
    list(Loader(dataset, batch_size=BATCH_SIZE, transform=slow, num_threads=1))
    assert max(dataset.job_samples) == BATCH_SIZE


def test_enlarged_batches_stay_within_the_memory_limit_also_once_they_have_grown(path, clock):
    made = []
    width = 1

    def enlarge(batch):
        made.append(None)
        return {"x": torch.empty(len(batch["y"]), width, dtype=torch.uint8)}

    loader = Loader(Watched(path), batch_size=BATCH_SIZE, transform=enlarge, num_threads=2, memory_limit="4MiB")
    list(loader)
    made.clear()
    width = 2**15
    ahead = [len(made) - taken for taken, _ in enumerate(loader, 1)]
    assert max(ahead) * BATCH_SIZE * width <= 4 * 2**20


@pytest.mark.parametrize("prefetch", [1, 7, 40])
def test_prefetch_counts_batches_and_not_jobs(path, clock, prefetch):
    made = []

    def note(batch):
        made.append(None)
        return batch

    loader = Loader(HDF5Dataset(path), batch_size=BATCH_SIZE, transform=note, num_threads=2, prefetch=prefetch)
    assert max(len(made) - taken for taken, _ in enumerate(loader, 1)) <= prefetch


def test_an_error_inside_a_job_comes_at_its_batch_and_no_batch_is_transformed_twice(path, clock):
    seen = []

    def fail_once(batch):
        seen.append(int(batch["y"][0]))
        if seen.count(300 * BATCH_SIZE) == 1 and seen[-1] == 300 * BATCH_SIZE:
            raise KeyError("once")
        return batch

    batches = []
    with pytest.raises(KeyError, match="once"):
        batches.extend(Loader(Watched(path), batch_size=BATCH_SIZE, shuffle=False, transform=fail_once, num_threads=1))
    assert values_of(batches) == np.arange(300 * BATCH_SIZE).reshape(-1, BATCH_SIZE).tolist()
    assert len(seen) == len(set(seen))
