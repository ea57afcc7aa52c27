"""Our datasets and `StreamingDataset` under torch's own DataLoader."""

import numpy as np
import pytest
from support import joined, numbered_h5, numbered_x, values_of
from support.cases import slow
from torch.utils.data import ConcatDataset, DataLoader, Subset

from batchloom import HDF5Dataset, Loader, StreamingDataset

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is poor", "ignore:This DataLoader will create")


@pytest.fixture
def dataset(tmp_path):
    return HDF5Dataset([numbered_h5(tmp_path / "a.h5", 300, chunk=10), numbered_h5(tmp_path / "b.h5", 203, 300)])


@pytest.mark.parametrize(
    ("workers", "start"),
    [
        pytest.param(0, None, id="no_workers"),
        pytest.param(2, "fork", id="fork"),
        slow(1, "spawn", id="spawn"),
    ],
)
def test_datasets_work_under_torchs_dataloader(dataset, workers, start):
    assert dataset[-1]["y"] == 502  # opens files that the workers then inherit
    options = {"batch_size": 50, "num_workers": workers, "multiprocessing_context": start}
    batches = list(DataLoader(dataset, shuffle=True, **options))
    assert sorted(joined(batches, "y")) == list(range(503))
    np.testing.assert_array_equal(joined(batches, "x"), numbered_x(joined(batches, "y")))
    stream = StreamingDataset(dataset, seed=3)
    stream.set_epoch(1)
    assert sorted(joined(DataLoader(stream, **options), "y")) == list(range(503))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", ["global", "blocks", False])
def test_a_stream_is_split_over_ranks_and_workers(dataset, shuffle, workers):
    streams = [StreamingDataset(dataset, shuffle, rank=rank, world_size=3) for rank in range(3)]
    ranks = [joined(DataLoader(stream, 16, num_workers=workers), "y").tolist() for stream in streams]
    assert [len(rows) for rows in ranks] == [len(s) for s in streams] == ([168] * 3 if shuffle else [167, 168, 168])
    assert {row for rows in ranks for row in rows} == set(range(503))


def test_set_epoch_reaches_persistent_workers(dataset):
    stream = StreamingDataset(dataset, seed=5)
    reference = Loader(dataset, seed=5)
    loader = DataLoader(stream, 32, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        stream.set_epoch(epoch)
        assert values_of(loader) == values_of(reference)


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("workers", [0, 1])
def test_shares_are_refused_inside_a_concat_dataset(dataset, tmp_path, workers):
    shared = HDF5Dataset([{"path": tmp_path / name, "share": 0.5} for name in ("a.h5", "b.h5")])
    of_subsets = ConcatDataset([Subset(shared, [0]), dataset])
    with pytest.raises(ValueError, match="would ignore 'share'"):
        of_subsets[0]
    assert [shared[row]["y"] for row in range(5)] == list(range(5))
    for make_loader in (DataLoader, Loader):
        with pytest.raises(ValueError, match="would ignore 'share'"):
            next(iter(make_loader(ConcatDataset([shared, dataset]), batch_size=32, num_workers=workers)))
    assert len(joined(DataLoader(ConcatDataset([dataset, dataset]), 512), "y")) == 2 * 503
