"""Token ids in Parquet and Arrow."""

from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support.trainers import BatchRecorder, SaveEverywhere, quiet_trainer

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


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (("ids", "attention_mask", "labels"), {"field": "ids"}),
        (("chosen_input_ids", "chosen_attention_mask", "chosen_labels"), {"field": "chosen_input_ids"}),
        (("input_ids", "attention_mask", "label_ids"), {"mask": "label_ids"}),
    ],
)
def test_columns_of_other_names_keep_their_padding_and_labels(tmp_path, names, options):
    path = parquet(tmp_path, **dict(zip(names, COLUMNS["padded"].values(), strict=True)))
    data = LanguageModelDataModule(path, examples="pad", **options, **HF)
    assert examples_in(data.train_dataloader()) == list(zip(ROWS, LABELS, strict=True))


def test_a_folder_may_mix_neither_schemas_nor_splits(tmp_path):
    parquet(tmp_path, "train-0.parquet", **COLUMNS["labels"])
    parquet(tmp_path, "train-1.parquet", input_ids=ROWS)
    with pytest.raises(DataError, match=r"train-1\.parquet: .*no mask, but .*train-0\.parquet has"):
        LanguageModelDataset(tmp_path)
    parquet(tmp_path, "test-0.parquet", input_ids=ROWS)
    with pytest.raises(DataError, match=r"test-0\.parquet: its name says that it is held out"):
        LanguageModelDataset(tmp_path, mask=False)
    assert len(LanguageModelDataset([tmp_path / "train*", tmp_path / "test*"], mask=False, examples="pad")) == 270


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
    "unknown_mask": ({"input_ids": ROWS, "loss_mask": MASKS}, "Set mask='loss_mask', or False"),
    "mask_of_numbers": ({"input_ids": ROWS, "completion_mask": [1] * 90}, "not lists of numbers"),
    "nothing_learnt": ({"input_ids": [[1, 2]], "assistant_masks": [[0, 0]]}, "no token is learnt"),
    "shifted": ({"input_ids": ROWS, "labels": changed(LABELS, 60, [*ROWS[60][1:], -100])}, "row 60 has labels"),
    "unequal": ({"input_ids": [[1, 2], [3]], "completion_mask": [[1], [1, 1]]}, "row 0 is not as long"),
}


@pytest.mark.parametrize(("columns", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named_at_opening(tmp_path, columns, cause):
    with pytest.raises(DataError, match=f"a.parquet: .*{cause}"):
        LanguageModelDataset(parquet(tmp_path, **columns))


NULLS = {
    "row": {"input_ids": pyarrow.array(changed(ROWS, 50, None), pyarrow.list_(pyarrow.uint16()))},
    "id": {"input_ids": changed(ROWS, 50, [1, None, 3])},
    "label": COLUMNS["padded"] | {"labels": changed(padded(LABELS, 7), 50, None)},
}


@pytest.mark.parametrize("columns", NULLS.values(), ids=NULLS)
@pytest.mark.parametrize("write", [parquet, arrow])
def test_a_row_with_a_null_is_damage(tmp_path, write, columns):
    path = write(tmp_path, **columns)
    options = {"examples": "pad", "cache_dir": tmp_path / "cache", "cache_decoded": write is parquet, **HF}
    with pytest.raises(DataError, match=r"row 50 has a null.*max_damaged"):
        next(iter(LanguageModelDataModule(path, shuffle=False, **options).train_dataloader()))

    data = LanguageModelDataModule(path, max_damaged=1, **options)
    batches = list(data.train_dataloader())
    assert sum(batch["replaced"].sum() for batch in batches) == 1
    expected = zip(ROWS, LABELS if "labels" in columns else ROWS, strict=True)
    assert set(map(str, examples_in(batches))) == {str(example) for example in expected if example[0] != ROWS[50]}
    assert data.vocab_size == 190


@pytest.mark.parametrize("examples", [None, "pack"])
def test_the_window_or_pack_with_a_null_is_replaced(tmp_path, caplog, examples):
    data = LanguageModelDataModule(parquet(tmp_path, **NULLS["label"]), examples=examples, max_damaged=1, **HF)
    assert all(batch["input_ids"].min() >= 0 for batch in data.train_dataloader())
    assert "row 50 has a null" in caplog.text


class IdRecorder(BatchRecorder):
    def training_step(self, batch):
        self.batches.append((batch["input_ids"].tolist(), batch["labels"].tolist()))
        return self.weight.sum()

    @property
    def trained(self):
        return self.batches


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"examples": "pad", "bucket": 4}, {"examples": "pack"}, {}], ids=str)
def test_a_trainer_resumes_in_a_mix_of_tables(tmp_path, options):
    folder = shards(tmp_path, **COLUMNS["padded"])
    mix = [{"path": str(folder / "0.parquet"), "share": 0.3}, {"path": str(folder / "1.parquet"), "share": 0.7}]

    def trained(checkpoint=None, **trainer):
        model = IdRecorder()
        data = LanguageModelDataModule(mix, val=0.1, batch_size=8, **options, **HF)
        quiet_trainer(max_epochs=2, **trainer).fit(model, data, ckpt_path=checkpoint)
        return model.batches

    saver = SaveEverywhere(tmp_path, ["on_train_batch_end"])
    expected = trained(callbacks=saver)
    for checkpoint, count in saver.saved[1::5]:
        assert trained(checkpoint) == expected[count:]
