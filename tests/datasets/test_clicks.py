"""Click histories: SIM's worked examples, masks and crosses against plain loops, and bad input."""

import pickle

import numpy as np
import pytest
from support import joined, open_files, values_of
from support.cases import seeds
from support.commands import last_metrics, train

from batchloom import ClickHistoryDataModule, ClickHistoryDataset, DataError, Loader

FIELDS = ("item", "cate", "shop", "node", "product", "brand")


def random_shard(rows, first=0, width=6, dtype="i8", seed=0):
    """The user id is the row's number. Few distinct ids, so that matches and padding are common."""
    rng = np.random.default_rng([seed, first])
    arrays = {
        "source_array": np.column_stack([np.arange(first, first + rows), rng.integers(-1, 9, (rows, 6))]),
        "target_array": np.eye(2, dtype="i8")[np.arange(rows) % 2],
    }
    for name in (f"{kind}_{field}_array" for kind in ("history", "neg_history") for field in FIELDS):
        arrays[name] = rng.integers(-1, 9, (rows, width)).astype(dtype)
    return arrays


def write_shards(folder, sizes, save=np.savez, name="train", **options):
    shards = [random_shard(rows, sum(sizes[:k]), **options) for k, rows in enumerate(sizes)]
    for k, shard in enumerate(shards):
        save(folder / f"{name}_{k}_processed.npz", **shard)
    return {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}


def write_one(folder, **changes):
    arrays = {name: values for name, values in (random_shard(4) | changes).items() if values is not None}
    np.savez(folder / "train_0_processed.npz", **arrays)
    return folder


def example(folder, brand=50, dtype="i8", **options):
    arrays = {name: np.ones_like(values, dtype) for name, values in random_shard(1).items()}
    arrays["source_array"][0] = [1, 7, 3, 9, 50, 50, brand]
    arrays["history_item_array"][0] = [11, 12, 7, 14, 15, 0]
    arrays["history_cate_array"][0] = [3, 4, 5, 3, 4, 0]
    arrays["history_shop_array"][0] = [1, 9, 1, 1, 1, 0]
    arrays["history_brand_array"][0, -1] = 0
    return ClickHistoryDataset(write_one(folder, **arrays), **options)[0]


@pytest.mark.parametrize("dtype", ["i8", "i4", "f8"])
@pytest.mark.parametrize(
    ("mode", "ranges", "brand", "mask"),
    [
        pytest.param(None, None, 50, [1, 1, 1, 1, 1, 0], id="no_search"),
        pytest.param(None, "0:4", 50, [1, 1, 1, 1, 1, 0], id="ranges_alone"),
        pytest.param("cate", "0:4", 50, [1, 0, 0, 1, 1, 0], id="cate"),
        pytest.param("cate", "0:2,4:6", 50, [1, 0, 1, 1, 0, 0], id="cate_two_ranges"),
        pytest.param("all", "0:6", 50, [1, 1, 1, 1, 0, 0], id="all"),
        pytest.param("all", "0:6", 0, [1, 1, 1, 1, 0, 0], id="brand_0_does_not_match_padding"),
        pytest.param("all", "0:2,4:6", 50, [1, 1, 1, 1, 0, 0], id="all_searches_the_union"),
    ],
)
def test_worked_masks(tmp_path, mode, ranges, brand, mask, dtype):
    assert example(tmp_path, brand, dtype, search_mode=mode, long_seq_split=ranges)["mask"].tolist() == mask


def test_worked_ranges_count_after_seq_len(tmp_path):
    sample = example(tmp_path, seq_len=-3, search_mode="cate", long_seq_split="0:2")
    assert (sample["history_item"].tolist(), sample["mask"].tolist()) == ([14, 15, 0], [1, 0, 0])


def test_a_search_without_ranges_warns_and_masks_only_padding(tmp_path):
    with pytest.warns(UserWarning, match="searches nothing"):
        assert example(tmp_path, search_mode="cate")["mask"].tolist() == [1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    "spelling",
    [
        pytest.param("item_cate:10,cate_item:8", id="one_string"),
        pytest.param(["item_cate:10", " cate_item: 8"], id="strings"),
        pytest.param([("item_cate", 10), ("cate_item", 8)], id="pairs"),
        pytest.param({"item_cate": 10, "cate_item": 8}, id="mapping"),
    ],
)
def test_worked_crosses(tmp_path, spelling):
    sample = example(tmp_path, cross_feature=spelling)
    assert (sample["item_cate"].tolist(), sample["cate_item"].tolist()) == ([1, 8, 5, 1, 8, 0], [1, 4, 5, 2, 5, 0])


def test_worked_int32_cross_does_not_overflow(tmp_path):
    write_one(tmp_path, source_array=np.full((4, 7), 100000, "i4"), history_item_array=np.full((4, 6), 100000, "i4"))
    assert ClickHistoryDataset(tmp_path, cross_feature="item_item:1000003")[0]["item_item"].tolist() == [970003] * 6


@pytest.mark.parametrize("sizes", [(6, 7, 5), (6, 3, 5), (5,), (6, 0, 1, 1, 2)], ids=str)
@pytest.mark.parametrize("drop_last", [False, True])
def test_worked_batches_run_across_shards(tmp_path, sizes, drop_last):
    write_shards(tmp_path, sizes)
    loader = Loader(ClickHistoryDataset(tmp_path), batch_size=4, shuffle=False, drop_last=drop_last)
    rows = list(range(sum(sizes) // 4 * 4 if drop_last else sum(sizes)))
    assert values_of(loader, "uid") == [rows[at : at + 4] for at in range(0, len(rows), 4)]


def test_legacy_batch(tmp_path):
    stored = write_shards(tmp_path, [5], dtype="i4")
    expected = {
        "uid_batch_ph": stored["source_array"][:, 0],
        "time_id_batch_ph": np.full(5, 1024, "i4"),
        "time_id_his_batch_ph": np.array([range(6)] * 5, "i4"),
        "mask": (stored["history_item_array"] > 0).astype("f8"),
        "target_ph": stored["target_array"],
    }
    for at, field in enumerate(FIELDS, 1):
        stem = "item_id" if field == "item" else field
        expected[f"{field}_id_batch_ph"] = stored["source_array"][:, at]
        expected[f"{stem}_his_batch_ph"] = stored[f"history_{field}_array"]
        expected[f"{stem}_neg_batch_ph"] = stored[f"neg_history_{field}_array"]
    (batch,) = Loader(ClickHistoryDataset(tmp_path, legacy_keys=True), shuffle=False)
    assert batch.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(batch[key].numpy(), values, key, strict=True)


def looped_mask(candidate, history, mode, ranges):
    mask = []
    for column, item in enumerate(history["item"]):
        searched = any(start <= column < stop for start, stop in ranges)
        shared = any(history[field][column] == candidate[field] for field in (FIELDS if mode == "all" else ["cate"]))
        mask.append(int(item > 0 and (shared or not searched)))
    return mask


@pytest.mark.filterwarnings("ignore:The shuffle is poor")
@pytest.mark.parametrize("seed", seeds(40, quick=10))
def test_any_options_match_a_plain_loop(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    width = int(rng.integers(1, 20))
    save = pick(np.savez, np.savez, np.savez_compressed)
    sizes = rng.integers(1, 14, pick(1, 3, 11)).tolist()
    stored = write_shards(tmp_path, sizes, save, width=width, dtype=pick("i8", "i4", "f8", ">i2"), seed=seed)
    seq_len = int(rng.integers(-width - 2, width + 3))
    mode = pick("cate", "all")
    kept = slice(seq_len, None) if seq_len <= 0 else slice(seq_len)
    length = len(range(width)[kept])
    ranges = [sorted(rng.choice(length + 1, 2, replace=False).tolist()) for _ in range(pick(1, 2, 4))]
    texts = [f"{start}:{stop}" for start, stop in ranges]
    spelling = pick(ranges, texts, ",".join(texts))
    options = {"seq_len": seq_len, "search_mode": mode, "long_seq_split": spelling, "cross_feature": "cate_item:7"}
    dataset = pickle.loads(pickle.dumps(ClickHistoryDataset(tmp_path, **options)))
    limit = pick("1GiB", "32KiB")
    shuffle = pick("global", "blocks", False)
    batches = list(Loader(dataset, batch_size=5, memory_limit=limit, shuffle=shuffle, num_threads=pick(0, 2)))
    got = {key: joined(batches, key) for key in batches[0]}
    assert sorted(got["uid"]) == list(range(sum(sizes)))
    for at, row in enumerate(got["uid"]):
        candidate = dict(zip(FIELDS, stored["source_array"][row, 1:].tolist(), strict=True))
        history = {field: stored[f"history_{field}_array"][row, kept].tolist() for field in FIELDS}
        assert got["mask"][at].tolist() == looped_mask(candidate, history, mode, ranges)
        assert got["cate_item"][at].tolist() == [int(item) * candidate["cate"] % 7 for item in history["item"]]
        assert got["history_position"][at].tolist() == list(range(length))
        assert got["target"][at].tolist() == stored["target_array"][row].tolist()
        for field in FIELDS:
            assert (got[field][at], got[f"history_{field}"][at].tolist()) == (candidate[field], history[field])
            assert got[f"neg_history_{field}"][at].tolist() == stored[f"neg_history_{field}_array"][row, kept].tolist()
    assert not open_files(tmp_path)


@pytest.mark.parametrize("dtype", ["i8", "u8", "i4", "u1"])
@pytest.mark.parametrize("modulus", [1, 1000003, 2**32 - 1, 2**32, 2**40 + 15, 2**62 + 1, 2**63 - 1])
def test_crosses_of_any_size_match_pythons_integers(tmp_path, dtype, modulus):
    rng = np.random.default_rng(0)
    limits = np.iinfo(dtype)
    source, history = (rng.integers(limits.min, limits.max, (4, n), dtype, endpoint=True) for n in (7, 6))
    source[:2, 1] = history[0, :2] = history[1, :2] = limits.min, limits.max
    write_one(tmp_path, source_array=source, history_cate_array=history)
    crosses = [row["item_cate"].tolist() for row in ClickHistoryDataset(tmp_path, cross_feature=["item_cate", modulus])]
    assert crosses == [[int(id) * int(source[row, 1]) % modulus for id in history[row]] for row in range(4)]


def test_shards_come_in_numeric_order_and_ranges_include_both_ends(tmp_path):
    write_shards(tmp_path, [1] * 12)
    np.savez(tmp_path / "vocabulary.npz", items=np.arange(3))
    assert [row["uid"] for row in ClickHistoryDataset(tmp_path)] == list(range(12))
    data = ClickHistoryDataModule(tmp_path, tmp_path, shard_range={"train": [2, 10], "val": [11, 11]}, shuffle=False)
    assert values_of(data.train_dataloader(), "uid") == [list(range(2, 11))]
    assert values_of(data.val_dataloader(), "uid") == [[11]]
    assert data.train_dataloader().dataset.locate(8) == (str(tmp_path / "train_10_processed.npz"), None, 0)


def test_rows_weights_and_fractions_come_from_the_core(tmp_path):
    write_shards(tmp_path, [10, 10, 10])
    source = [{"path": str(tmp_path / "train_0_*"), "weight": 2, "rows": "0:3"}, tmp_path / "train_2_processed.npz"]
    assert sorted(joined(Loader(ClickHistoryDataset(source)), "uid")) == [0, 0, 1, 1, 2, 2, *range(20, 30)]
    data = ClickHistoryDataModule(tmp_path, val=0.3, split_by="file")
    trained, val = (sorted(joined(loader, "uid")) for loader in (data.train_dataloader(), data.val_dataloader()))
    assert sorted(trained + val) == list(range(30))
    assert val == list(range(val[0] // 10 * 10, val[0] + 10))


def test_seq_len_evens_out_shards_of_different_widths(tmp_path):
    wide = random_shard(2, width=9)
    np.savez(write_one(tmp_path) / "train_1_processed.npz", **wide)
    assert (
        ClickHistoryDataset(tmp_path, seq_len=-6)[5]["history_item"].tolist()
        == wide["history_item_array"][1, 3:].tolist()
    )
    with pytest.raises(DataError, match=r"train_1_processed.npz.*9 events.*`seq_len` between -6 and 6"):
        ClickHistoryDataset(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        pytest.param({"neg_history_shop_array": None}, "lacks 'neg_history_shop_array'", id="missing_array"),
        pytest.param({"source_array": np.zeros((4, 6))}, r"'source_array'.*must be \(4, 7\)", id="narrow_source"),
        pytest.param({"target_array": np.zeros(4)}, "'target_array'.*two axes", id="flat_target"),
        pytest.param(
            {"history_node_array": np.zeros((3, 6))}, r"'history_node_array'.*must be \(4, 6\)", id="fewer_rows"
        ),
        pytest.param(
            {"history_node_array": np.zeros((4, 5))}, r"'history_node_array'.*must be \(4, 6\)", id="shorter_history"
        ),
        pytest.param({"history_item_array": np.full((4, 6), "a")}, "'history_item_array'.*numbers", id="text"),
        pytest.param({"history_item_array": np.full((4, 6), None)}, "'history_item_array'.*pickle", id="objects"),
    ],
)
def test_bad_shards(tmp_path, changes, cause):
    with pytest.raises(DataError, match=f"train_0_processed.npz.*{cause}"):
        ClickHistoryDataset(write_one(tmp_path, **changes))


@pytest.mark.parametrize("bad", [np.nan, np.inf, 0.5, 1e30])
def test_a_cross_refuses_an_id_that_is_no_whole_number(tmp_path, bad):
    history = np.ones((4, 6))
    history[2, 3] = bad
    dataset = ClickHistoryDataset(write_one(tmp_path, history_cate_array=history), cross_feature="item_cate:10")
    with pytest.raises(DataError, match=r"train_0_processed.npz.*'history_cate_array'.*row 2"):
        list(Loader(dataset))


def test_bad_sources(tmp_path):
    write_shards(tmp_path, [1, 1, 1])
    with pytest.raises(ValueError, match=r"reaches column 4.*seq_len=-3"):
        ClickHistoryDataset(tmp_path, seq_len=-3, long_seq_split="0:4")
    with pytest.raises(ValueError, match="unknown key 'fields'"):
        ClickHistoryDataset({"path": tmp_path, "fields": ["x"]})
    (tmp_path / "train_1_processed.npz").unlink()
    with pytest.raises(DataError, match=r"train_1_processed.npz: shard 1 of"):
        ClickHistoryDataset(tmp_path, shard_range=(0, 2))
    write_shards(tmp_path, [1], name="test")
    with pytest.raises(DataError, match="different names: 'test_', 'train_'"):
        ClickHistoryDataset(tmp_path)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(
            ("long_seq_split", v)
            for v in ["0-4", "4:2", "2:2", "-3:2", "0:4,", "0:4:2", ":4", 650, [[0, 2.5]], [1, 2, 3]]
        ),
        *(("cross_feature", v) for v in ["item_cate", "item_shop:5", "item_cate:0", "item_cate:x", "item:3", 7]),
        ("cross_feature", "item_cate:3,item_cate:4"),
        *(("shard_range", v) for v in ["0:3", [3, 1], [1], 5, {"tarin": [0, 1]}, {"val": [0, 1]}, {"train": [-1, 1]}]),
        ("search_mode", "category"),
        ("seq_len", "10"),
        ("legacy_keys", "yes"),
    ],
)
def test_bad_options_are_refused_before_any_file_is_opened(option, value):
    with pytest.raises(ValueError, match=option):
        ClickHistoryDataModule("absent", val=0.1, **{option: value})


def test_the_experiment_gains_a_tenth_of_auc_from_the_history(in_tmp_path):
    def auc(use_history):
        folder = f"run_{use_history}"
        small = ["+prepare.train_shards=2", "+prepare.rows=3000"]
        assert train("experiment=click_history", f"model.use_history={use_history}", *small, folder=folder) == 0
        return last_metrics(folder)["test/auc"]

    assert auc(use_history=True) >= auc(use_history=False) + 0.1
