"""Resuming a Loader, over our datasets and users' own."""

import os
import random
from itertools import islice

import numpy as np
import pytest
import torch
from support import joined, numbered_h5, values_of
from support.streams import Forgetful, Noisy, SizedStream, Stream, through_disk, with_noise
from torch.utils.data import TensorDataset

from batchloom import HDF5Dataset, Loader, StreamingDataset

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is poor", "ignore:This DataLoader will create")

BLOCKS = {"shuffle": "blocks", "block_size": 4, "memory_limit": 2000}


def endless(loader):
    while True:
        for batch in loader:
            yield batch["y"].tolist(), batch["noise"].tolist()


def state_after(loader, steps):
    batches = endless(loader)
    list(islice(batches, steps))
    return through_disk(loader.state_dict())


@pytest.fixture
def dataset(tmp_path):
    return HDF5Dataset(numbered_h5(tmp_path / "a.h5", 23, chunk=2))


def noisy_loader(source, **options):
    return Loader(HDF5Dataset(source), batch_size=5, transform=with_noise, **options)


LOADERS = {
    "global": noisy_loader,
    "blocks": lambda path: noisy_loader(path, **BLOCKS),
    "drop_last": lambda path: noisy_loader(path, drop_last=True),
    "max_batches": lambda path: noisy_loader(path, max_batches=3),
    "overfit": lambda path: noisy_loader(path, overfit=2),
    "rank": lambda path: noisy_loader(path, rank=1, world_size=2),
    "evaluation": lambda path: noisy_loader(path, training=False),
    "weighted": lambda path: noisy_loader({"path": path, "weight": 1.3}),
    "streaming_dataset": lambda path: Loader(StreamingDataset(HDF5Dataset(path)), batch_size=5, transform=with_noise),
    "map_style": lambda path: Loader(Noisy(), batch_size=5),
    "stream": lambda path: Loader(Stream(), batch_size=5),
    "sized_stream": lambda path: Loader(SizedStream(), batch_size=5),
}


@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
def test_resumes_after_any_batch(tmp_path, make_loader):
    path = numbered_h5(tmp_path / "a.h5", 23, chunk=2)
    expected = list(islice(endless(make_loader(path)), 14))
    for steps in range(12):
        loader = make_loader(path)
        loader.load_state_dict(state_after(make_loader(path), steps))
        loader.load_state_dict(through_disk(loader.state_dict()))  # saved again before any batch
        assert list(islice(endless(loader), 14 - steps)) == expected[steps:]


@pytest.mark.parametrize("options", [{}, BLOCKS], ids=["global", "blocks"])
@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 3), (3, 2), (4, 5)])
def test_other_ranks_and_batch_sizes_finish_the_epoch(dataset, options, world_size, batch_size):
    before = [Loader(dataset, batch_size=2, rank=rank, world_size=2, **options) for rank in range(2)]
    rows = [row for loader in before for row in joined(islice(loader, 2), "y")]
    assert before[0].state_dict() == before[1].state_dict()
    for rank in range(world_size):
        loader = Loader(dataset, batch_size=batch_size, rank=rank, world_size=world_size, **options)
        loader.load_state_dict(before[0].state_dict())
        rows.extend(joined(loader, "y"))
    assert sorted(rows) == list(range(23))


def test_an_epoch_is_finished_in_the_order_it_began_with(dataset):
    first = Loader(dataset, batch_size=5, **BLOCKS)
    expected = values_of(Loader(dataset, batch_size=5, **BLOCKS))
    next(iter(first))
    second = Loader(dataset, batch_size=5)
    second.load_state_dict(first.state_dict())
    assert values_of(second) == expected[1:]


def test_set_epoch_after_loading_keeps_the_place(dataset):
    expected = values_of(Loader(dataset, batch_size=5))
    for steps in (2, 5):
        loader = Loader(dataset, batch_size=5)
        loader.load_state_dict(state_after(Loader(dataset, batch_size=5, transform=with_noise), steps))
        loader.set_epoch(0)
        assert values_of(loader) == expected[steps:]


def test_resuming_does_not_read_what_it_skips(tmp_path):
    dataset = HDF5Dataset(numbered_h5(tmp_path / "a.h5", 100_000, width=64, chunk=256))
    first, second = (Loader(dataset, batch_size=1000, memory_limit="2MiB") for _ in range(2))
    list(islice(first, 90))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 10
    assert second.stats()["bytes_decoded"] < 0.15 * 100_000 * 64 * 4


def test_moved_data_resumes_and_other_state_is_refused(dataset, tmp_path):
    state = state_after(Loader(dataset, batch_size=5, transform=with_noise, shuffle="blocks"), 7)
    moved = HDF5Dataset(numbered_h5(tmp_path / "moved.h5", 23, chunk=2))
    Loader(moved).load_state_dict(state)
    cases = {
        "from 23 samples to 24": (HDF5Dataset(numbered_h5(tmp_path / "b.h5", 24)), {}, state),
        "fields, shapes": (HDF5Dataset(numbered_h5(tmp_path / "c.h5", 23, width=7)), {}, state),
        "weights": (HDF5Dataset({"path": tmp_path / "a.h5", "weight": 2}), {}, state),
        "seed=0 but the seed is now 1": (moved, {"seed": 1}, state),
        "format version 4": (moved, {}, state | {"batchloom_format": 4}),
        "not state that batchloom saved": (moved, {}, {"epoch": 1}),
    }
    for difference, (data, options, saved) in cases.items():
        with pytest.raises(ValueError, match=f"{difference}.*strict_resume=False"):
            Loader(data, **options).load_state_dict(saved)
    lenient = Loader(moved, seed=1, strict_resume=False)
    fresh = Loader(moved, seed=1)
    with pytest.warns(UserWarning, match="Starting epoch 1 afresh"):
        lenient.load_state_dict(state)
    fresh.set_epoch(1)
    assert values_of(lenient) == values_of(fresh)


def test_a_stream_without_state_warns_and_starts_its_epoch_again():
    loader = Loader(Forgetful(), batch_size=5)
    with pytest.warns(UserWarning, match="Forgetful has no state_dict.*epoch 1 starts again"):
        loader.load_state_dict(state_after(Loader(Forgetful(), batch_size=5), 7))
    assert list(islice(endless(loader), 5)) == list(islice(endless(Loader(Forgetful(), batch_size=5)), 5, 10))


@pytest.mark.parametrize("kind", [Noisy, Stream])
@pytest.mark.parametrize("options", [{"num_threads": 3}, {"num_workers": 2}], ids=["threads", "workers"])
def test_users_datasets_get_the_same_draws_anywhere_and_leave_the_generators_alone(kind, options):
    expected = list(islice(endless(Loader(kind(), batch_size=5)), 10))
    torch.manual_seed(1)
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    assert list(islice(endless(Loader(kind(), batch_size=5, **options)), 10)) == expected
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before[1:]
    assert len({noise for _, noises in expected for noise in noises}) == 46


@pytest.mark.parametrize("threads", [None, 3])
def test_a_users_dataset_gets_our_order(dataset, threads):
    loader = Loader(TensorDataset(torch.arange(23)), batch_size=5, num_threads=threads, return_index=True)
    assert values_of(loader, 0) == values_of(Loader(dataset, batch_size=5))
    assert all(torch.equal(rows, index) for rows, index in loader)


@pytest.mark.parametrize("training", [True, False])
def test_a_stream_is_shared_among_ranks(training):
    loaders = [Loader(SizedStream(), batch_size=2, rank=rank, world_size=5, training=training) for rank in range(5)]
    ranks = [list(loader) for loader in loaders]
    rows = [row for batches in ranks for row in joined(batches, "y")]
    assert [len(batches) for batches in ranks] == [len(loader) for loader in loaders]
    assert (set(rows), len(rows)) == (set(range(23)), 25 if training else 23)


class Dying(Noisy):
    def __getitem__(self, row):
        os._exit(1)


def test_a_worker_that_dies_is_an_error():
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(Loader(Dying(), num_workers=1))
