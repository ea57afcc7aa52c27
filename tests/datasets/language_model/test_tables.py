"""Token ids in Parquet and Arrow."""

from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from batchloom import DataError, LanguageModelDataModule, LanguageModelDataset, Loader
from batchloom.testing import check_dataset

RNG = np.random.default_rng(0)
# Each row starts with 100 more than its number.
ROWS = [[100 + row, *RNG.integers(1, 100, RNG.integers(2, 30)).tolist()] for row in range(90)]
MASKS = [[int(at >= len(row) // 2) for at in range(len(row))] for row in ROWS]
LABELS = [np.where(mask, row, -100).tolist() for row, mask in zip(ROWS, MASKS, strict=True)]
HF = {"batch_format": "hf", "seq_len": 40}


def parquet(folder, name="a.parquet", options=None, **columns):
    table = pyarrow.table(columns)
    pyarrow.parquet.write_table(table, folder / name, **({"row_group_size": 13} | (options or {})))
    return folder / name


def arrow(folder, **columns):
    table = pyarrow.table(columns)
    with pyarrow.ipc.new_stream(str(folder / "a.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=17)
    return folder / "a.arrow"


def shards(folder, **columns):
    (folder / "README.md").write_text("Some words about the data. " * 99)
    for name, rows in (("0.parquet", slice(40)), ("1.parquet", slice(40, None))):
        parquet(folder, name, {"write_statistics": False}, **{key: values[rows] for key, values in columns.items()})
    return folder


def saved(folder, **columns):
    import datasets

    datasets.Dataset.from_dict(columns).save_to_disk(folder / "saved", num_shards=2)
    return folder / "saved"


def examples_in(loader):
    """The ids and the labels of each example, in the order of the rows."""
    found = []
    for batch in loader:
        documents = batch["document_ids"] if "document_ids" in batch else batch["attention_mask"] - 1
        for ids, labels, numbers in zip(batch["input_ids"], batch["labels"], documents, strict=True):
            found += [(ids[numbers == at].tolist(), labels[numbers == at].tolist()) for at in range(numbers.max() + 1)]
    return sorted(found)


def padded(rows, filler):
    """To the left and to the right, in turn."""
    return [np.pad(row, (0, 32 - len(row))[:: at % 2 or -1], constant_values=filler) for at, row in enumerate(rows)]


ONES = [[1] * len(row) for row in ROWS]
COLUMNS = {
    "labels": {"input_ids": ROWS, "attention_mask": ONES, "labels": LABELS},
    "completion_mask": {"input_ids": ROWS, "completion_mask": MASKS, "labels": list(range(90))},
    "two_masks": {"input_ids": ROWS, "completion_mask": ONES, "assistant_masks": MASKS},
    "padded": {"input_ids": padded(ROWS, 7), "attention_mask": padded(ONES, 0), "labels": padded(LABELS, 7)},
}


@pytest.mark.parametrize("columns", COLUMNS.values(), ids=COLUMNS)
@pytest.mark.parametrize("write", [parquet, arrow, shards, pytest.param(saved, marks=pytest.mark.slow)])
def test_each_row_is_an_example_with_its_mask(tmp_path, write, columns):
    source = write(tmp_path, **columns)
    for options in ({"examples": "pad", "bucket": 4}, {"examples": "pack"}):
        data = LanguageModelDataModule(source, batch_size=7, **options, **HF)
        assert examples_in(data.train_dataloader()) == list(zip(ROWS, LABELS, strict=True))


@pytest.mark.parametrize("columns", [COLUMNS["labels"], COLUMNS["padded"]], ids=["ragged", "padded"])
def test_windows_run_through_the_rows(tmp_path, columns):
    dataset = LanguageModelDataset(parquet(tmp_path, **columns), seq_len=5)
    (batch,) = Loader(dataset, batch_size=len(dataset), shuffle=False)
    count = (sum(map(len, ROWS)) - 1) // 5 * 5
    assert batch["inputs"].flatten().tolist() == np.concatenate(ROWS)[:count].tolist()
    assert batch["mask"].flatten().tolist() == np.concatenate(MASKS)[1 : count + 1].tolist()
    assert dataset.vocab_size == 190


def test_other_columns_and_no_mask(tmp_path):
    path = parquet(tmp_path, ids=ROWS, labels=LABELS, weights=[np.divide(mask, 2) for mask in MASKS])
    everything = LanguageModelDataset(path, field="ids", mask=False, examples="pad", **HF)
    assert everything[3]["labels"].tolist() == ROWS[3]
    weighted = LanguageModelDataset(path, 40, field="ids", mask="weights", examples="pad")
    assert (2 * weighted[3]["mask"]).tolist() == MASKS[3][1:]
    assert weighted.locate(3).row == 3


def test_rows_with_nothing_to_learn_are_left_out(tmp_path):
    ids = [[1, 2, 3], [], [4, 5], [6, 7, 8, 9], [3]]
    path = parquet(tmp_path, input_ids=ids, completion_mask=[[0, 0, 1], [], [1, 0], [0, 0, 0, 1], [1]])
    dataset = LanguageModelDataset(path, 2, examples="pad", batch_format="hf", overlong="truncate")
    assert [sample["input_ids"].tolist() for sample in dataset] == [[1, 2, 3]]


def test_shares_and_a_source_without_a_mask(tmp_path):
    mix = [
        {"path": parquet(tmp_path, **COLUMNS["labels"]), "share": 0.25},
        {"path": arrow(tmp_path, input_ids=[[1, 2, 3]] * 9), "share": 0.75},
    ]
    data = LanguageModelDataModule(mix, examples="pad", epoch_samples=80, batch_size=8, **HF)
    assert Counter(ids == labels for ids, labels in examples_in(data.train_dataloader())) == {True: 60, False: 20}


@pytest.mark.parametrize("cache_decoded", [False, True])
def test_it_keeps_the_promises_of_a_dataset(tmp_path, cache_decoded):
    path = parquet(tmp_path, **COLUMNS["padded"])
    storage = {"cache_dir": tmp_path / "cache", "cache_decoded": cache_decoded}
    dataset = LanguageModelDataset(path, examples="pack", **HF, **storage)
    check_dataset(dataset)
    assert examples_in(Loader(dataset, batch_size=5)) == list(zip(ROWS, LABELS, strict=True))


def changed(rows, row, value):
    return [*rows[:row], value, *rows[row + 1 :]]


MISTAKES = {
    "text": ({"text": ["a"]}, "no column 'input_ids'.*batchloom tokenize.*'text'"),
    "floats": ({"input_ids": [[1.0, 2.0]]}, "tokens are integers"),
    "null": ({"input_ids": changed(ROWS, 50, None)}, "row 50 has a null"),
    "shifted": ({"input_ids": ROWS, "labels": changed(LABELS, 60, [*ROWS[60][1:], -100])}, "row 60 has labels"),
    "unequal": ({"input_ids": [[1, 2], [3]], "completion_mask": [[1], [1, 1]]}, "row 0 is not as long"),
}


@pytest.mark.parametrize(("columns", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named_at_opening(tmp_path, columns, cause):
    with pytest.raises(DataError, match=f"a.parquet: .*{cause}"):
        LanguageModelDataset(parquet(tmp_path, **columns))
