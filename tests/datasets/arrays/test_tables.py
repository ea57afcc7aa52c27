"""A source's `table`."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from lightning.pytorch import LightningModule
from PIL import Image
from support.range_server import RangeServer
from support.trainers import quiet_trainer

from batchloom import ArrayDataModule, ArrayDataset, DataError, Loader

TABLE = {"path": "labels.csv", "key": "slide_id"}
FIELDS = {"label": "@label", "x": "x", "age": "@age"}
CLEAN = "slide_id,label,age\ns2,normal,7.25\ns0,tumor,61.5\ns1,,40\nelsewhere,benign,1\n"


@pytest.fixture(autouse=True)
def slides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(3):
        np.savez(f"s{number}.npz", x=[number, number])


def read(content, fields=FIELDS, **keys):
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return ArrayDataset({"path": "s*.npz", "table": TABLE, **keys}, fields)


def assert_as_clean(dataset):
    assert dataset.categories == {"label": ["benign", "normal", "tumor"]}
    assert [tuple(sample.values()) for sample in dataset][::2] == [(2, 0, 61.5), (-1, 1, 40), (1, 2, 7.25)]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(CLEAN.replace(",", ";").replace(".", ","), id="decimal_commas"),
        pytest.param(CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"), id="utf16_tabs"),
        pytest.param("\ufeffBy slide_id, in 2024\n\n" + CLEAN.replace("\n", "\n,,\n"), id="title_and_empty_rows"),
        pytest.param(CLEAN.replace("slide_id,label", '"Slide ID",LABEL').replace(",", " , "), id="spaces_and_case"),
        pytest.param(CLEAN.replace("s2", "./s2.npz").replace("s0", "s0.svs").replace("s1", "S1"), id="suffixes"),
    ],
)
def test_a_table_is_read_as_people_save_it(content):
    assert_as_clean(read(content))


def test_a_parquet_table():
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import csv, parquet

    parquet.write_table(csv.read_csv(pyarrow.BufferReader(CLEAN.encode())), "labels.parquet")
    assert_as_clean(ArrayDataset({"path": ".", "table": TABLE | {"path": "labels.parquet"}}, FIELDS))


def test_a_table_behind_a_url(tmp_path):
    Path("labels.csv").write_text(CLEAN)
    with RangeServer(tmp_path) as server:
        files = [f"{server.url}/s{number}.npz?token=secret" for number in range(3)]
        assert_as_clean(ArrayDataset({"path": files, "table": TABLE | {"path": f"{server.url}/labels.csv"}}, FIELDS))


def test_whole_numbers_stay_so_unless_a_used_one_is_missing():
    dataset = read("slide_id,n,m,ok\ns0,1,1,TRUE\ns1,2,NA,false\ns2,3,3,true\ns3,,,\n", ["x", "@n", "@m", "@ok"])
    assert [dataset[2][key].dtype for key in ("@n", "@m", "@ok")] == [np.int64, np.float64, bool]
    assert np.isnan(dataset[2]["@m"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("s1,", "s7,"), r"lacks 1 of the source's names: '.*s1.npz'"),
        (CLEAN + "s0,normal,3\n", "several rows whose 'slide_id' is 's0'"),
        (CLEAN + ",normal,3\n", "the row after 'elsewhere' has no 'slide_id'"),
        (CLEAN.replace("slide_id", "id"), "no column 'slide_id'.*'id,label,age'"),
        (CLEAN.replace("label", "grade"), "Nor is it a column.*'grade'"),
        (CLEAN.replace("61.5", "61,5"), "line 3 is malformed"),
        (CLEAN.replace("tumor", '"tumor'), "malformed"),
        (CLEAN.replace("61.5", "unknown"), "'unknown', which is no plain number"),
        ('slide_id,label,age\ns0,a,"1,234"\ns1,a,5\ns2,a,6\n', "'1,234', which is no plain number"),
        ("slide_id;label;age\ns0;a;1.234\ns1;a;5\ns2;a;6\n", "'1.234', whose point may mark"),
        ("slide_id,label,age\ns0,a,\u22124\ns1,a,5\ns2,a,6\n", "4', which is no plain number"),
        ("slide_id,label,age\ns0,a,40%\ns1,a,5%\ns2,a,6%\n", "'40%', which is no plain number"),
        (CLEAN.replace("benign", "Tumor"), "both 'Tumor' and 'tumor'"),
        (CLEAN.replace("benign", "bénin").encode("cp1252"), "not UTF-8"),
        (b"PK\3\4\0\0", "neither CSV nor Parquet"),
    ],
)
def test_a_bad_table_is_refused_by_name(content, message):
    with pytest.raises(DataError, match=message) as error:
        read(content)
    assert "labels.csv" in str(error.value)


def test_a_column_without_its_sign_is_pointed_out():
    with pytest.raises(DataError, match="write '@label'"):
        read(CLEAN, ["x"], where="label == tumor")


def test_a_date_equals_its_other_spellings():
    content = "slide_id,day\ns0,2020/1/2\ns1,2020-01-03 00:00:00\ns2,2020-01-04\n"
    assert [sample["x"] for sample in read(content, ["x"], where="@day in [2020-01-02, 2020-01-03]")] == [0, 0, 1, 1]
    with pytest.raises(DataError, match="no category '2020-01-05'"):
        read(content, ["x"], where="@day != 2020-01-05")


def test_a_missing_row_is_refused_even_if_no_column_is_used():
    with pytest.raises(DataError, match="lacks 1"):
        read(CLEAN.replace("s1,", "s7,"), ["x"])


def test_files_of_one_name_need_their_folders():
    for folder in ("a", "b"):
        Path(folder).mkdir()
        np.savez(f"{folder}/007.npz", x=[0])
    source = {"path": "*/007.npz", "table": TABLE}
    Path("labels.csv").write_text("slide_id,n\n7,1\n")
    assert ArrayDataset(source | {"path": "a"}, ["x", "@n"])[0]["@n"] == 1
    with pytest.raises(DataError, match="would stand for both"):
        ArrayDataset(source, ["x", "@n"])
    Path("labels.csv").write_text("slide_id,n\nb\\007.npz,2\na/007,1\n")
    assert [sample["@n"] for sample in ArrayDataset(source, ["x", "@n"])] == [1, 2]


@pytest.mark.parametrize(
    ("names", "path", "expected"),
    [("ann bob", "@n", [0, 0, 1]), ("ann bob", "*@n", [0, 0, 1]), ("bob/t0 ann/t0 ann/t1", "@n", [1, 2, 0])],
)
def test_rows_may_stand_for_groups(names, path, expected):
    with h5py.File("trials.h5", "w") as file:
        file["ann/t0/x"], file["ann/t1/x"], file["bob/t0/x"] = [0], [1], [2]
    Path("labels.csv").write_text("slide_id,n\n" + "".join(f"{name},{n}\n" for n, name in enumerate(names.split())))
    dataset = ArrayDataset({"path": "trials.h5", "table": TABLE}, {"x": "*/*/x", "n": path})
    assert [sample["n"] for sample in dataset] == expected


def test_each_source_may_have_a_table_of_its_own():
    Path("a.csv").write_text("id,label\ns0,dog\n")
    Path("b.csv").write_text("name,label\ns1,cat\ns2,dog\n")
    first = {"path": "s0.npz", "table": {"path": "a.csv", "key": "id"}}
    second = {"path": ["s1.npz", "s2.npz"], "table": {"path": "b.csv", "key": "name"}, "where": "@label == cat"}
    dataset = ArrayDataset([first, second], ["x", "@label"])
    assert [tuple(sample.values()) for sample in dataset] == [(0, 1), (0, 1), (1, 0), (1, 0)]
    with pytest.raises(ValueError, match="Give this source one too"):
        ArrayDataset([first, "s1.npz"], ["x", "@label"])

    data = ArrayDataModule(first, val=second, fields=["x", "@label"])
    assert data.categories == {"@label": ["dog"]}
    assert next(iter(data.val_dataloader()))["@label"].tolist() == [1, 1]


def test_columns_serve_where_split_by_and_balance():
    rows = ["slide_id,patient,label,seen"]
    for number in range(24):
        np.savez(f"s{number}.npz", x=[number])
        rows.append(f"s{number},p{number // 2},{'tumor' if number % 8 < 2 else 'normal'},2020-01-{number + 1:02}")
    Path("labels.csv").write_text("\n".join(rows))
    source = {"path": "s*.npz", "table": TABLE, "where": "@seen > 2020/1/4"}
    options = {"fields": {"x": "x", "y": "@label"}, "batch_size": 1}

    data = ArrayDataModule(source, val=0.3, split_by={"field": "@patient"}, **options)
    train, val = ([int(batch["x"]) for batch in loader] for loader in (data.train_dataloader(), data.val_dataloader()))
    assert sorted(train + val) == list(range(4, 24))
    assert len(val) == 6
    assert not {number // 2 for number in train} & {number // 2 for number in val}

    balanced = ArrayDataModule(source, balance="y", **options)
    assert np.bincount([int(batch["y"]) for batch in balanced.train_dataloader()]).tolist() == [10, 10]

    with pytest.raises(DataError, match="'p2' are in both"):
        halves = {"train": source | {"rows": ":5"}, "val": source | {"rows": "5:"}}
        ArrayDataModule(**halves, split_by={"field": "@patient"}, **options).setup("fit")


def test_rows_may_stand_for_images():
    Path("images").mkdir()
    for name in ("s2.jpg", "s0.JPG", "s1.png"):
        Image.new("RGB", (4, 4)).save(f"images/{name}")
    Path("labels.csv").write_text(CLEAN)
    dataset = ArrayDataset({"path": "images", "table": TABLE}, {"name": "name", "age": "@age"})
    assert {sample["name"]: sample["age"] for sample in dataset} == {"s2.jpg": 7.25, "s0.JPG": 61.5, "s1.png": 40}


def test_a_resume_is_refused_only_if_a_new_label_shifts_the_codes():
    loader = Loader(read(CLEAN), batch_size=2)
    next(iter(loader))
    resumed = Loader(read(CLEAN + "new,unclear,1\n"), batch_size=2)
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 2
    with pytest.raises(ValueError, match="Cannot resume"):
        shifted = Loader(read(CLEAN + "new,atypical,1\n"), batch_size=2)
        shifted.load_state_dict(loader.state_dict())
        list(shifted)


def test_a_resume_is_refused_if_the_table_now_holds_out_other_files():
    class Idle(LightningModule):
        def training_step(self, batch):
            return None

        def configure_optimizers(self):
            return None

    def fit(cases, epochs, checkpoint=None):
        Path("labels.csv").write_text("slide_id,case\n" + "".join(f"s{n},{case}\n" for n, case in enumerate(cases)))
        source = {"path": "s*.npz", "table": TABLE}
        data = ArrayDataModule(train=source, val=0.3, fields=["x"], split_by={"field": "@case"}, batch_size=2)
        trainer = quiet_trainer(max_epochs=epochs, limit_val_batches=0)
        trainer.fit(Idle(), data, ckpt_path=checkpoint)
        return trainer

    fit("abc", 1).save_checkpoint("first.ckpt")
    assert fit("abc", 2, "first.ckpt").current_epoch == 2
    with pytest.raises(ValueError, match="other rows would be held out"):
        fit("bca", 2, "first.ckpt")
