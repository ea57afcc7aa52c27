"""Windows of tokens, against plain NumPy slicing."""

import h5py
import numpy as np
import pytest
import torch
from support import PUBLIC_DATA, joined, needs_public_data, open_files, values_of, write_h5

from batchloom import DataError, LanguageModelDataModule, LanguageModelDataset, Loader
from batchloom.reading import direct


def npy(path, values):
    np.save(path, values)
    return str(path)


def counting(tmp_path, count, name="a.npy", first=0):
    return npy(tmp_path / name, np.arange(first, first + count, dtype="i4"))


@pytest.fixture
def torch_rnn_batches(tmp_path):
    path = write_h5(tmp_path / "a.h5", train=np.arange(1, 25, dtype="u1"), train_mask=np.arange(24) % 2)
    fixed = {"seq_len": 3, "batch_size": 2, "one_based": "auto", "preinputs": True, "continuous": True, "mask": True}
    return lambda **options: list(LanguageModelDataModule(path, **fixed | options).train_dataloader())


def test_the_batches_of_the_torch_rnn_loader(torch_rnn_batches):
    batches = torch_rnn_batches()
    assert values_of(batches, "inputs") == [
        [[3, 4, 5], [12, 13, 14]],
        [[6, 7, 8], [15, 16, 17]],
        [[9, 10, 11], [18, 19, 20]],
    ]
    assert batches[0]["preinputs"].tolist() == [[0, 1, 2], [9, 10, 11]]
    assert batches[0]["mask"].tolist() == [[0, 1, 0], [1, 0, 1]]
    for batch in batches:
        assert torch.equal(batch["targets"], batch["inputs"] + 1)
        assert torch.equal(batch["preinputs"], batch["inputs"] - 3)


@pytest.mark.parametrize(
    ("options", "count", "first"),
    [
        ({"offset": 1}, 3, [[4, 5, 6], [13, 14, 15]]),
        ({"offset": 2}, 3, [[5, 6, 7], [14, 15, 16]]),  # that loader wastes the last window here, and has 2
        ({"seq_len": 6, "batch_size": 1}, 2, [[6, 7, 8, 9, 10, 11]]),
        ({"max_batches": 1}, 1, [[3, 4, 5], [12, 13, 14]]),
    ],
)
def test_other_cuts_of_the_torch_rnn_loader(torch_rnn_batches, options, count, first):
    batches = torch_rnn_batches(**options)
    assert (len(batches), batches[0]["inputs"].tolist()) == (count, first)


@needs_public_data
def test_both_shakespeare_files_give_the_same_batches():
    paths = [PUBLIC_DATA / "text" / f"tiny-shakespeare{kind}.h5" for kind in ("", "-zero-based")]
    one, zero = (LanguageModelDataModule(p, p, p, seq_len=64, batch_size=512, one_based="auto") for p in paths)
    assert one.vocab_size == zero.vocab_size == 65
    for split in ("train", "val", "test"):
        ours, theirs = (list(getattr(data, f"{split}_dataloader")()) for data in (one, zero))
        assert all(np.array_equal(joined(ours, key), joined(theirs, key)) for key in ("inputs", "targets"))
    text = (PUBLIC_DATA / "text" / "tiny-shakespeare.txt").read_text()[-111539:][: 1742 * 64]
    assert one.decode(joined(ours, "inputs").ravel()) == zero.decode(joined(theirs, "inputs").ravel()) == text


@pytest.mark.parametrize("batch_format", ["shifted", "hf"])
def test_values_are_int64_and_share_no_memory(tmp_path, batch_format):
    dataset = LanguageModelDataset(npy(tmp_path / "a.npy", np.arange(99)), 7, batch_format=batch_format)
    first, second = next(iter(Loader(dataset, batch_size=1))).values()
    assert first.dtype == second.dtype == torch.int64
    assert first.is_contiguous()
    assert second.is_contiguous()
    assert not np.shares_memory(first.numpy(), second.numpy())


def test_random_offsets_take_every_value_in_epochs_of_one_length(tmp_path):
    path = counting(tmp_path, 105)
    data = LanguageModelDataModule(path, path, seq_len=8, offset="random", batch_size=5)
    loader = data.train_dataloader()
    epochs = [sorted(joined(list(loader), "inputs")[:, 0]) for _ in range(8)]
    assert sorted(epochs) == [list(range(move, move + 96, 8)) for move in range(8)]
    assert joined(list(data.val_dataloader()), "inputs").ravel().tolist() == list(range(104))


def test_weights_repeat_the_windows_of_their_files(tmp_path):
    a, b, c = (counting(tmp_path, 41, f"{at}.npy", 100 * at) for at in range(3))
    source = [{"path": a, "weight": 2}, b, {"path": c, "weight": 0.5}]
    firsts = joined(list(Loader(LanguageModelDataset(source, 4))), "inputs")[:, 0]
    assert sorted(firsts[firsts < 200]) == sorted([*range(0, 40, 4)] * 2 + [*range(100, 140, 4)])
    assert len(set(firsts[firsts >= 200])) == (firsts >= 200).sum() == 5


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_lanes_go_on_on_every_rank(tmp_path, training, world_size):
    dataset = LanguageModelDataset(counting(tmp_path, 4 * 46 + 1), 4, continuous=True)
    seen = []
    for rank in range(world_size):
        loader = Loader(dataset, global_batch_size=6, rank=rank, world_size=world_size, training=training)
        batches = [batch["inputs"] for batch in loader]
        assert {len(batch) for batch in batches[:-1]} == {6 // world_size}
        assert all(torch.equal(batches[at], batches[at - 1][: len(batches[at])] + 4) for at in range(1, len(batches)))
        seen += torch.cat(batches).ravel().tolist()
    assert sorted(seen) == list(range(4 * 46))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        pytest.param({"continuous": True, "offset": "random"}, id="continuous"),
        pytest.param({"val": 0.2, "offset": "random"}, id="held_out"),
    ],
)
def test_resumes_at_any_step(tmp_path, options):
    path = counting(tmp_path, 120)

    def loader():
        return LanguageModelDataModule(path, seq_len=5, batch_size=4, seed=3, **options).train_dataloader()

    running = loader()
    batches = []
    states = []
    for _ in range(2):
        for batch in running:
            batches.append(batch["inputs"].tolist())
            states.append(running.state_dict())
    for step, state in enumerate(states[: len(running)], 1):
        resumed = loader()
        resumed.load_state_dict(state)
        assert values_of([*resumed, *resumed], "inputs")[: len(batches) - step] == batches[step:]


def test_what_may_change_at_a_resume(tmp_path):
    path = counting(tmp_path, 500)

    def loader(**options):
        return LanguageModelDataModule(
            path, 0.2, continuous=True, **{"seq_len": 5, "batch_size": 4} | options
        ).train_dataloader()

    running = loader()
    states = [running.state_dict() for _ in running]
    for change, cause in [({"batch_size": 8}, "global batch size"), ({"seq_len": 10}, "middle of an epoch")]:
        with pytest.raises(ValueError, match=cause):
            loader(**change).load_state_dict(states[2])
        resumed = loader(**change)
        resumed.load_state_dict(states[-1])
        assert values_of(resumed, "inputs") == values_of(loader(**change), "inputs")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        pytest.param({"offset": "random"}, id="random_offset"),
        pytest.param({"preinputs": True}, id="preinputs"),
    ],
)
def test_the_held_out_tail_stays_put_when_seq_len_changes(tmp_path, options):
    paths = [counting(tmp_path, 700), counting(tmp_path, 300, "b.npy", 700)]
    data = LanguageModelDataModule(paths, 0.2, 0.1, **options)
    for data.seq_len in (1, 7, 10, 24):
        for split, (first, end) in {"train": (0, 700), "val": (700, 900), "test": (900, 1000)}.items():
            batches = list(getattr(data, f"{split}_dataloader")())
            assert batches[0]["inputs"].shape[1] == data.seq_len
            tokens = np.concatenate([joined(batches, key) for key in batches[0]])
            assert first <= tokens.min() < first + data.seq_len
            assert end - 2 * data.seq_len <= tokens.max() < end


def test_holding_out_weighted_sources_packed_rows_and_files(tmp_path):
    def firsts(*splits, **options):
        data = LanguageModelDataModule(*splits, seq_len=9, **options)
        loaders = data.train_dataloader(), data.val_dataloader()
        return [sorted(set(joined(list(loader), "inputs")[:, 0].tolist())) for loader in loaders]

    paths = [counting(tmp_path, 100, f"{at}.npy", 100 * at) for at in range(4)]
    assert firsts([paths[0], {"path": paths[1], "weight": 2}], 0.2)[1] == [81, 90, 181, 190]
    assert firsts(npy(tmp_path / "rows.npy", np.arange(50).reshape(5, 10)), 0.3) == [[0, 10, 20], [30, 40]]
    train, val = firsts(paths, 0.25, split_by="file")
    assert (len(train), len(val), len({first // 100 for first in val})) == (33, 11, 1)
    assert not set(train) & set(val)


def test_locate_gives_the_file_and_the_place(tmp_path):
    paths = [counting(tmp_path, 13), npy(tmp_path / "rows.npy", np.arange(15).reshape(3, 5))]
    dataset = LanguageModelDataset(paths, 4)
    assert [dataset.locate(index) for index in (2, 4)] == [(paths[0], None, 8), (paths[1], None, 1)]


@pytest.mark.parametrize("shape", [(1, 21), (21, 1)])
def test_matlab_vectors_are_one_run(tmp_path, shape):
    path = write_h5(tmp_path / "a.mat", {"compression": "gzip"}, tokens=np.arange(21).reshape(shape))
    assert [s["targets"][-1] for s in LanguageModelDataset(path, 5, continuous=True)] == [5, 10, 15, 20]


def test_the_field_is_the_split_or_the_only_integers(tmp_path):
    ids = np.arange(9)
    zeros = np.zeros(9, int)
    splits = write_h5(tmp_path / "a.h5", train=ids, val=ids + 10)
    assert LanguageModelDataset(splits, 2, split="val")[0]["inputs"].tolist() == [10, 11]
    lone = write_h5(tmp_path / "b.h5", ids=ids, ids_mask=zeros, scores=ids / 2, count=9)
    assert LanguageModelDataset(lone, 2)[1]["inputs"].tolist() == [2, 3]
    nested = write_h5(tmp_path / "c.h5", **{"val/ids": ids, "val/loss": ids % 2})
    sample = LanguageModelDataset(nested, 2, field="{split}/ids", mask="{split}/loss", split="val")[0]
    assert sample["mask"].tolist() == [1, 0]


@pytest.mark.parametrize(("val_first", "shift"), [(1, 1), (0, 0)])
@pytest.mark.parametrize("one_file", [True, False])
def test_auto_looks_for_a_zero_in_every_split_but_not_in_masks(tmp_path, val_first, shift, one_file):
    train = {"train": np.arange(1, 10), "train_mask": np.arange(9) % 2}
    val = {"val": np.arange(val_first, val_first + 12), "val_mask": np.ones(12, int)}
    paths = (
        [write_h5(tmp_path / "a.h5", **train | val)]
        if one_file
        else [write_h5(tmp_path / "a.h5", **train), write_h5(tmp_path / "b.h5", **val)]
    )
    data = LanguageModelDataModule(*paths, seq_len=8, one_based="auto", mask=True)
    (batch,) = data.train_dataloader()
    assert batch["inputs"][0, 0] == 1 - shift
    assert batch["mask"].tolist() == [[1, 0] * 4]
    assert data.vocab_size == 12


def test_vocab_size_is_scanned_for_once_and_only_on_demand(tmp_path, monkeypatch):
    reads = []
    read = direct.read_range
    monkeypatch.setattr(direct, "read_range", lambda field, *args: reads.append(field) or read(field, *args))
    path = counting(tmp_path, 300)
    data = LanguageModelDataModule(path, 0.5, seq_len=8)
    data.setup("fit")
    assert LanguageModelDataModule(path, vocab_size=512).vocab_size == 512
    assert (data.hparams["vocab_size"], reads) == (None, [])
    assert (data.vocab_size, data.vocab_size, len(reads)) == (300, 300, 1)
    with h5py.File(write_h5(tmp_path / "a.h5", train=np.arange(300)), "a") as file:
        file.attrs["vocab_size"] = 400
    assert (LanguageModelDataset(tmp_path / "a.h5").vocab_size, len(reads)) == (400, 1)
    assert not open_files(tmp_path)


IDS = np.arange(20)
BAD_DATA = {
    "floats": ({"train": IDS / 1}, {}, "float64, and tokens are integers"),
    "lone_floats": ({"ids": IDS / 1}, {}, "float64, and tokens are integers"),
    "three_axes": ({"train": IDS.reshape(2, 2, 5)}, {}, r"its shape is \(2, 2, 5\)"),
    "two_candidates": ({"a": IDS, "b": IDS}, {}, "Set `field`.*'a', 'b'"),
    "no_such_field": ({"train": IDS}, {"field": "ids"}, "no such array.*'train'"),
    "no_mask": ({"train": IDS}, {"mask": True}, "'train_mask'.*no such array"),
    "short_mask": ({"train": IDS, "train_mask": IDS[1:]}, {"mask": True}, r"mask has the shape \(19,\).*\(20,\)"),
    "short_corpus": ({"train": IDS}, {"seq_len": 20}, "20 tokens, and one window takes 21"),
    "empty_split": ({"train": IDS[:0]}, {}, "has 0 tokens"),
    "short_rows": ({"train": IDS.reshape(2, 10)}, {"seq_len": 10}, "Set seq_len=9"),
    "short_tail": ({"train": IDS}, {"val": 0.1}, "2 tokens of `val` are too short"),
    "id_too_large": ({"train": IDS}, {"vocab_size": 16}, "token 16 has the id 16, outside vocab_size=16"),
    "id_past_int64": ({"train": np.full(9, 2**63, "u8")}, {}, f"has the id {2**63}"),
    "id_negative": ({"train": IDS - 1}, {}, "token 0 has the id -1"),
    "zero_in_one_based": ({"train": IDS.astype("u1")}, {"one_based": True}, "id 0, but one-based ids start at 1"),
}


@pytest.mark.parametrize(("arrays", "options", "cause"), BAD_DATA.values(), ids=BAD_DATA)
def test_bad_data_is_named(tmp_path, arrays, options, cause):
    path = write_h5(tmp_path / "bad.h5", **arrays)
    with pytest.raises(DataError, match=f"bad.h5.*{cause}"):
        list(LanguageModelDataModule(path, **{"seq_len": 4} | options).train_dataloader())


def test_a_short_file_among_others_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"1 of 2 files are too short.*b\.npy"):
        assert len(LanguageModelDataset([counting(tmp_path, 9), counting(tmp_path, 4, "b.npy")], 4)) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"seq_len": 0},
        {"offset": -1},
        {"offset": "rand"},
        {"dtype": "float32"},
        {"dtype": "uint17"},
        {"one_based": 1},
        {"mask": 3},
        {"field": ["a"]},
        {"vocab_size": 0},
        {"batch_format": "HF"},
        {"preinputs": True, "batch_format": "hf"},
        {"split_by": "group"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_the_constructor(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LanguageModelDataModule("absent.bin", **options)


def test_continuous_refuses_what_has_no_lanes(tmp_path):
    with pytest.raises(ValueError, match="fractional `weight`"):
        LanguageModelDataset({"path": counting(tmp_path, 99), "weight": 0.5}, 4, continuous=True)
    with pytest.raises(ValueError, match="packed rows"):
        LanguageModelDataset(npy(tmp_path / "rows.npy", IDS.reshape(4, 5)), 4, continuous=True)
