"""`inspect` and `check` on Zarr, tables, image folders and tar shards. Each config is instantiated as it is printed."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import joined, write_h5
from support.commands import QUIET, suggested_datamodule, train

ROWS = np.arange(6)


def jpeg(width):
    Image.new("RGB", (16 + width, 16), "red").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_table(path, **columns):
    pyarrow = pytest.importorskip("pyarrow")
    Path(path).parent.mkdir(exist_ok=True)
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table(columns), path)
    return path


def first_batch(run, *arguments):
    return next(iter(suggested_datamodule(run, *arguments, "shuffle=false").train_dataloader()))


def test_absent_chunks_are_counted_and_are_no_fault(run):
    array = pytest.importorskip("zarr").create_array("a.zarr", shape=(100, 4), chunks=(10, 4), dtype="f4")
    array[:30] = 1
    for command in ("inspect", "check"):
        result = run(command, "a.zarr")
        assert result.status == 0
        assert "7 absent chunks among 10" in result.out
    np.testing.assert_array_equal(first_batch(run, "a.zarr")["data"], array[:32])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_xarray_gives_steps_of_time(run, version):
    values = np.arange(18.0).reshape(3, 6)
    variables = {"t": (("lat", "time"), values), "land": ("lat", np.ones(3))}
    pytest.importorskip("xarray").Dataset(variables, {"time": ROWS}).to_zarr("a.zarr", zarr_format=version)
    batch = first_batch(run, "a.zarr")
    assert list(batch) == ["t"]
    np.testing.assert_array_equal(batch["t"], values.T)
    assert run("check", "a.zarr").status == 0


@pytest.mark.parametrize(
    "marks",
    [{"meta/episode_ends": [3, 6]}, {"episode_index": ROWS // 3}, {"timeouts": ROWS % 3 == 2, "terminals": ROWS < 0}],
    ids=["ends", "id", "done"],
)
def test_episodes_are_suggested(run, marks):
    write_h5("a.h5", obs=np.outer(ROWS, [1, 1]), next_obs=np.ones((6, 2)), **marks)
    batch = first_batch(run, "a.h5", "window=3")
    assert next(iter(batch)) == "obs"
    assert batch["obs"][..., 0].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert len(first_batch(run, "a.h5", "window=3", "episodes=false")["obs"]) == 4
    assert len(first_batch(run, "a.h5", "window=3", "--fields", "obs")["obs"]) == 2


def write_images(form, split, count):
    files = [jpeg(width) for width in range(count)]
    if form == "parquet":
        images = [{"bytes": file, "path": None} for file in files]
        write_table(f"data/{split}-00000.parquet", image=images, label=np.arange(count) % 2)
        return
    for number, file in enumerate(files):
        if form == "folder":
            Path(f"data/{split}/{number % 2}").mkdir(parents=True, exist_ok=True)
            Path(f"data/{split}/{number % 2}/{number}.JPG").write_bytes(file)
            continue
        Path("data").mkdir(exist_ok=True)
        with tarfile.open(f"data/{split}-{number // 2}.tar", "a") as shard:
            for suffix, content in {"jpg": file, "cls": b"%d" % (number % 2)}.items():
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("form", ["folder", "tar", "parquet"])
def test_images_of_two_splits(run, form):
    write_images(form, "train", 6)
    write_images(form, "validation", 2)
    data = suggested_datamodule(run, "data")
    for loader, count in ((data.train_dataloader(), 6), (data.val_dataloader(), 2)):
        ((images, labels),) = (batch.values() for batch in loader)
        assert images.shape == (count, 3, 224, 224)
        assert labels.sum() == count // 2
    assert run("check", "data").status == 0


def test_check_names_an_image_that_does_not_decode(run):
    write_images("folder", "train", 4)
    Path("data/train/0/2.JPG").write_bytes(jpeg(0)[:-30])
    Path("data/train/1/1.JPG").write_text("<html>")
    result = run("check", "data/train")
    assert result.status == 1
    assert "('0/2.JPG', '1/1.JPG')" in result.out


def test_a_tables_numbers_are_stacked(run):
    write_table("a.parquet", id=ROWS, b=ROWS / 2, a=ROWS / 4, count=ROWS, label=ROWS % 2)
    batch = first_batch(run, "a.parquet")
    assert list(batch) == ["x", "label", "count"]
    np.testing.assert_array_equal(batch["x"], np.column_stack([ROWS / 2, ROWS / 4]))
    assert "no part of the input: 'count'" in run("inspect", "a.parquet").out
    assert run("check", "a.parquet").status == 0


def test_columns_that_a_model_would_not_get_are_named(run):
    write_table("a.parquet", a=ROWS, b=ROWS + 1, flag=ROWS > 2, price=ROWS / 2, label=ROWS % 2)
    np.testing.assert_array_equal(first_batch(run, "a.parquet")["x"], np.column_stack([ROWS, ROWS + 1, ROWS > 2]))
    assert "no part of the input: 'price'" in run("inspect", "a.parquet").out

    for label in range(2):
        write_table(f"label={label}/0.parquet", a=ROWS, b=ROWS, c=ROWS)
    report = run("inspect", "label*/*.parquet").out
    assert "are left out: 'label'" in report
    assert "No column is named like a label" in report


def test_check_blames_only_the_rows_with_a_null(run):
    write_table("a.parquet", few=[None if row in (3, 4, 900) else row for row in range(1000)], many=[None, 1] * 500)
    few, many = run("check", "a.parquet", "--fields", "few,many", "--json").json()["faults"]
    assert few["rows"] == [[3, 4], [900, 900]]
    assert "up to" in many["message"]


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
def test_a_printed_config_serves_evaluate_and_predict(run):
    write_table("a.parquet", a=ROWS / 2, b=ROWS / 4, label=ROWS % 2)
    Path("conf/datamodule").mkdir(parents=True)
    Path("conf/datamodule/mine.yaml").write_text(run("inspect", "a.parquet", "--yaml").out)
    assert "NAME=VALUE" in run("train", "--epochs", "1").err
    assert "'trainer.max_epochs'" in run("train", "epochs=1").err
    assert train("--config-dir", "conf", "datamodule=mine", "trainer.max_epochs=1") == 0

    assert "run/checkpoints/last.ckpt" in run("evaluate", "ckpt_path=run").err
    checkpoint = "ckpt_path=run/checkpoints/last.ckpt"
    for override in ("datamodule.test=a.parquet", "+datamodule.test=a.parquet"):
        assert run("evaluate", *QUIET, checkpoint, override, "datamodule.batch_size=4").status == 0
    assert "'datamodule.test'?" in run("evaluate", checkpoint, "test=a.parquet").err
    assert "HDF5" in run("predict", checkpoint, "datamodule.predict=a.parquet", "output=out.csv").err
    assert run("predict", *QUIET, checkpoint, "datamodule.predict=a.parquet", "output=out.h5").status == 0


def test_no_model_trains_on_the_bytes_of_image_files(run):
    write_images("folder", "train", 4)
    assert "DecodeImage" in run("train", *QUIET, "datamodule=hdf5", "datamodule.train=data/train").err


@pytest.mark.parametrize("kind", [[], ["--kind", "tokens"]])
def test_token_tables_of_two_splits_in_one_folder(run, kind):
    for split in ("train", "test"):
        write_table(f"data/{split}-00000.parquet", input_ids=[list(range(1, 4 + row)) for row in ROWS])
    data = suggested_datamodule(run, "data", *kind)
    assert [Path(data.train).name, Path(data.test).name] == ["train-00000.parquet", "test-00000.parquet"]
    assert run("check", "data", *kind).status == 0


def test_token_ids_in_a_table(run):
    ids = [list(range(1, 4 + row)) for row in ROWS]
    write_table("a.parquet", input_ids=ids, labels=[[-100, -100, *row[2:]] for row in ids])
    assert joined(suggested_datamodule(run, "a.parquet").train_dataloader(), "mask").sum() == sum(ROWS + 1)
    assert run("check", "a.parquet").status == 0
    assert "outside vocab_size=8" in run("check", "a.parquet", "vocab_size=8").out


def test_chats_in_a_table_are_sent_to_tokenize(run):
    write_table("a.parquet", messages=[[{"role": "user", "content": "Hi"}]])
    assert "--messages-key messages" in run("inspect", "a.parquet").out
