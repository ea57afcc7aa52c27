"""accelerate and the Hugging Face Trainer get every sample once, and resume in mid-epoch."""

import json

import numpy as np
import pytest
from support import ROOT, values_of
from support.processes import run_python
from torch.utils.data import IterableDataset

from batchloom import Loader

ROWS = list(range(24))
SAMPLES = [{"y": row} for row in ROWS]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def runs_of(framework, folder):
    """For each run, what each rank got."""
    pytest.importorskip("accelerate")
    np.savez(folder / "a.npz", i=ROWS)
    output = run_python(ROOT / "tests/support/accelerate_run.py", framework, cwd=folder).stdout
    return json.loads(output.splitlines()[-1])


def steps_of(ranks):
    return [sorted(row for batch in step for row in batch) for step in zip(*ranks, strict=True)]


def assert_two_epochs_and_a_resume(whole, resumed):
    steps = steps_of(whole)
    assert len(steps) == 8
    assert sorted(np.ravel(steps[:4])) == sorted(np.ravel(steps[4:])) == ROWS
    assert steps[:4] != steps[4:]
    assert steps_of(resumed) == steps[6:]


@pytest.mark.slow
def test_accelerate_resumes_on_another_number_of_processes(tmp_path):
    whole, resumed, *streams, with_ranks, wrapped = runs_of("accelerate", tmp_path)
    assert_two_epochs_and_a_resume(whole, resumed)
    assert ["rank=0, world_size=1" in error for error in with_ranks + wrapped] == [True] * 4
    for ranks in streams:
        assert [length for length, _ in ranks] == [4, 4]
        assert sorted(np.ravel([batches for _, batches in ranks])) == ROWS


@pytest.mark.slow
def test_the_hugging_face_trainer_resumes(tmp_path):
    runs = runs_of("trainer", tmp_path)
    assert_two_epochs_and_a_resume(*runs[:2])  # with a Loader
    assert_two_epochs_and_a_resume(*runs[2:])  # with a StreamingDataset


@pytest.mark.parametrize("dataset", [SAMPLES, Stream()], ids=["indexed", "stream"])
@pytest.mark.parametrize("count", [0, 2, 5, 9])
def test_skipping_holds_for_one_pass(dataset, count):
    whole, loader = (Loader(dataset, batch_size=5) for _ in range(2))
    first, second = values_of(whole), values_of(whole)
    assert values_of(loader.skip_batches(count)) == first[count:]
    assert loader.epoch == 1
    assert values_of(loader) == second


@pytest.mark.parametrize("dataset", [SAMPLES, Stream()], ids=["indexed", "stream"])
def test_accelerates_own_skipping_is_refused_with_the_remedy(dataset):
    accelerate = pytest.importorskip("accelerate")
    with pytest.raises((AttributeError, ValueError), match=r"load_state_dict.*skip_batches"):
        accelerate.skip_first_batches(Loader(dataset), 1)
