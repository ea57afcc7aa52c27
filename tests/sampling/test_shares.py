"""Sources with a `share`, and `epoch_samples`."""

from itertools import islice

import numpy as np
import pytest
from support import joined, numbered_h5
from support.memory import allocating_less_than

from batchloom import HDF5DataModule, HDF5Dataset, Loader
from batchloom.sampling.epoch_samples import turn_of, whole_quotas
from batchloom.sizes import parse_bytes

SIZES = (50, 9000, 7)
EDGES = np.cumsum([0, *SIZES])


@pytest.fixture
def files(tmp_path):
    return [numbered_h5(tmp_path / f"{at}.h5", size, EDGES[at], chunk=16) for at, size in enumerate(SIZES)]


def shared(files, shares=(3, 6, 1)):
    return [{"path": path, "share": share} for path, share in zip(files, shares, strict=True)]


def counts_of(rows):
    return np.histogram(rows, EDGES)[0].tolist()


@pytest.mark.filterwarnings("ignore:The shuffle is poor")
@pytest.mark.parametrize("shuffle", ["global", "blocks", False])
def test_counts_are_exact_and_samples_take_turns(files, shuffle):
    loader = Loader(HDF5Dataset(shared(files)), batch_size=500, epoch_samples=4001, shuffle=shuffle, block_size=64)
    uses = np.zeros(EDGES[-1], int)
    for _ in range(9):
        assert len(loader) == 9
        rows = joined(list(loader), "y")
        assert counts_of(rows) == [1200, 2401, 400]
        np.add.at(uses, rows, 1)
        assert all(np.ptp(part) <= 1 for part in np.split(uses, EDGES[1:-1]))


def test_turns_in_rings_of_any_size():
    rng = np.random.default_rng(0)
    for samples in (1, 2, 13, 4096, 4097, 10_000):
        for quota in rng.integers(1, 3 * samples + 1, 5).tolist():
            uses = np.zeros(samples, int)
            for epoch in range(7):
                uses += quota // samples
                np.add.at(uses, turn_of(samples, quota, epoch, key=5).values(), 1)
                assert np.ptp(uses) <= 1
                assert uses.sum() == (epoch + 1) * quota


def test_quotas_and_turns_stay_as_they_are():
    assert whole_quotas([0.1, 0.1, 0.1], 10) == [4, 3, 3]
    assert whole_quotas([0.15, 0.85, 0], 10) == [2, 8, 0]
    assert [turn_of(5, 2, epoch, key=1).values().tolist() for epoch in range(3)] == [[3, 4], [0, 2], [1, 4]]


def test_a_share_covers_all_its_paths_and_may_be_divided(files):
    rows = joined(list(Loader(HDF5Dataset(shared([files[:2], files[2]], (0.9, 0.1)), epoch_samples=1000))), "y")
    assert counts_of(rows)[2] == 100
    assert len(set(rows[rows < EDGES[2]])) == 900
    nested = shared([shared(files[:2], (1, 2)), files[2]], (0.9, 0.1))
    assert counts_of(joined(list(Loader(HDF5Dataset(nested), epoch_samples=1000)), "y")) == [300, 600, 100]


def test_shares_are_of_what_is_left_to_train_on(files):
    data = HDF5DataModule(shared(files, (1, 1, 0)), val=0.1, batch_size=1000)
    train, val = (joined(list(loader), "y") for loader in (data.train_dataloader(), data.val_dataloader()))
    assert len(set(val)) == len(val) == 906
    assert not set(val) & set(train)
    assert counts_of(train) == [4076, 4075, 0]


def test_a_resume_on_other_ranks(files):
    dataset = HDF5Dataset(shared(files))
    options = {"global_batch_size": 30, "epoch_samples": 300}
    unbroken = Loader(dataset, **options)
    broken = Loader(dataset, **options)
    list(unbroken)
    list(broken)
    seen = list(islice(broken, 4))
    for rank in range(3):
        resumed = Loader(dataset, rank=rank, world_size=3, **options)
        resumed.load_state_dict(broken.state_dict())
        seen += resumed
    assert sorted(joined(seen, "y")) == sorted(joined(list(unbroken), "y"))
    with pytest.raises(ValueError, match="epoch_samples"):
        Loader(dataset, global_batch_size=30, epoch_samples=330).load_state_dict(broken.state_dict())


MISTAKES = {
    "only_some": ([{"share": 1}, {}], {}, r"1\.h5: it has no `share`"),
    "with_weight": ([{"share": 1}, {"weight": 2}], {}, r"1\.h5: it has a `weight`"),
    "both": ([{"share": 1, "weight": 1}], {}, "both `weight` and `share`"),
    "negative": ([{"share": -1}], {}, "share=-1"),
    "all_zero": ([{"share": 0}, {"share": 0}], {}, "share 0"),
    "too_small": ([{"share": 1}, {"share": 0.001}], {"epoch_samples": 10}, "Source 2 of 2 .* no sample in an epoch"),
    "no_rows": ([{"share": 1}, {"share": 1, "rows": "0:0"}], {}, "Source 2 of 2 .* no sample to train on"),
    "no_shares": ([{}], {"epoch_samples": 10}, "epoch_samples=10 is for sources with a `share`"),
    "balance": ([{"share": 1}], {"balance": "y"}, "`share`"),
}


@pytest.mark.parametrize(("keys", "options", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes(files, keys, options, cause):
    with pytest.raises(ValueError, match=cause):
        HDF5DataModule([{"path": path} | own for path, own in zip(files, keys, strict=False)], **options).setup("fit")


@pytest.mark.parametrize("shuffle", ["global", False])
@pytest.mark.parametrize("option", ["share", "weight"])
def test_repeats_take_no_memory(files, option, shuffle):
    sources = [{"path": path, option: 10**9} for path in (files[0], files[2])]
    dataset = HDF5Dataset(sources, epoch_samples=10**11 if option == "share" else None)
    with allocating_less_than(2**23):
        rows = joined(list(Loader(dataset, shuffle=shuffle, max_batches=20, memory_limit="4MiB")), "y")
    assert set(rows) <= {*range(50), *range(9050, 9057)}
    assert shuffle or rows.tolist() == (np.arange(640) % 50).tolist()


def test_a_block_shuffle_refuses_repeats_that_it_cannot_list_with_a_limit_that_can(files):
    dataset = HDF5Dataset(shared(files[:1], [1]), epoch_samples=50 * 10**6)
    with allocating_less_than(2**20), pytest.raises(ValueError, match="Lower `epoch_samples`") as refusal:
        Loader(dataset, shuffle="blocks", memory_limit="4MiB")
    limit = str(refusal.value).split("memory_limit=")[-1].split()[0]
    with allocating_less_than(parse_bytes(limit)):
        assert len(list(Loader(dataset, shuffle="blocks", memory_limit=limit, max_batches=2))) == 2


def test_an_epoch_too_long_to_count_is_refused(files):
    with pytest.raises(ValueError, match=r"too long.*`epoch_samples`"):
        Loader(HDF5Dataset(shared(files)), epoch_samples=10**19)
