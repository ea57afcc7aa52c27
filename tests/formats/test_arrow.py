"""Parquet and Arrow files, against the values that pyarrow was given."""

import json
import pickle

import numpy as np
import pytest
from support import flip_bits, joined

from batchloom import ArrayDataModule, ArrayDataset, DataError, Loader
from batchloom.reading.engine import open_container, read
from batchloom.storage.store import Store
from batchloom.transforms import DecodeImage

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

KINDS = ["parquet", "stream", "file"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def write(path, kind, columns, groups=None, **options):
    """`groups` has the rows of each row group or record batch."""
    table = columns if isinstance(columns, pa.Table) else pa.table(columns)
    if kind == "parquet":
        writer = pq.ParquetWriter(path, table.schema, **options)
    elif kind == "stream":
        writer = pa.ipc.new_stream(str(path), table.schema)
    else:
        writer = pa.ipc.new_file(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4"))
    with writer:
        start = 0
        for count in groups or [len(table)]:
            writer.write_table(table.slice(start, count))
            start += count
    return path


def as_lists(dataset, key):
    return [np.asarray(sample[key]).tolist() for sample in dataset]


@each_kind
def test_each_type_of_column(tmp_path, kind):
    expected = {
        "flag": [True, False, True],
        "text": ["a", "", "é"],
        "even": [[1, 2], [3, 4], [5, 6]],
        "uneven": [[1, 2], [3], [4, 5, 6]],
        "some_empty": [[], [1.5], []],
        "grid": [[[1], [2]], [[3], [4]], [[5], [6]]],
        "boxes": [[[1, 2]], [], [[3, 4], [5, 6]]],
        "words": [["a", "b"], ["c", "d"], ["e", "f"]],
        "state.x": [1, 2, 3],
    }
    columns = {"nothing": pa.nulls(3), "map": pa.array([[("a", 1)]] * 3, pa.map_(pa.string(), pa.int8()))}
    columns["view"] = pa.array(["long enough to lie in a buffer", "b", "c"], pa.string_view())
    columns["coded"] = pa.array(["u", "v", "u"]).dictionary_encode()
    columns["nested"] = [{"a": number, "b": [{"c": 0.5}] * number} for number in range(3)]
    columns["image"] = [{"bytes": b"\0\xff" * number, "path": None} for number in (1, 2, 3)]
    columns["time"] = np.array([1, 2, 3], "M8[ms]")
    columns["tensor"] = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12, dtype="f4").reshape(3, 2, 2))
    path = write(tmp_path / "a", kind, columns | expected, groups=[1, 2])

    expected |= {"view": columns["view"].to_pylist(), "coded": ["u", "v", "u"], "time": [1, 2, 3]}
    expected |= {"nested.a": [0, 1, 2], "nested.b.c": [[], [0.5], [0.5, 0.5]]}
    expected |= {"image.bytes": [[0, 255] * number for number in (1, 2, 3)]}
    expected |= {"image": expected["image.bytes"], "tensor": np.arange(12).reshape(3, 2, 2).tolist()}
    dataset = pickle.loads(pickle.dumps(ArrayDataset(path, list(expected))))
    assert {key: as_lists(dataset, key) for key in expected} == expected

    [batch] = Loader(dataset, shuffle=False)
    assert batch["even"].shape == (3, 2) and "even_lengths" not in batch
    assert batch["uneven_lengths"].tolist() == [2, 1, 3]
    for field, message in {"nested": r"nested column.*'nested\.a'", "map": "type map", "nothing": "only nulls"}.items():
        with pytest.raises(DataError, match=message):
            ArrayDataset(path, [field])


@pytest.mark.parametrize("other", [[[1, 2, 3]], [[1], [2, 3]]], ids=["another_length", "ragged"])
def test_lists_are_an_axis_only_if_all_files_agree(tmp_path, other):
    write(tmp_path / "0.parquet", "parquet", {"x": [[7, 8]]})
    write(tmp_path / "1.parquet", "parquet", {"x": other})
    [batch] = Loader(ArrayDataset(tmp_path), shuffle=False)
    assert [row[:length] for row, length in zip(batch["x"].tolist(), batch["x_lengths"], strict=True)] == [
        [7, 8],
        *other,
    ]


@each_kind
@pytest.mark.filterwarnings("ignore:The shuffle is poor")
def test_uneven_groups_are_each_decoded_once_in_a_shuffled_epoch(tmp_path, kind):
    groups = np.random.default_rng(0).integers(0, 60, 200).tolist()
    x = np.arange(sum(groups) * 256, dtype="f4").reshape(-1, 256)
    columns = {"x": pa.FixedSizeListArray.from_arrays(x.ravel(), 256)}
    with Loader(ArrayDataset(write(tmp_path / "a", kind, columns, groups)), memory_limit="2MiB") as loader:
        found = joined(loader, "x")
        assert loader.stats()["bytes_decoded"] < 1.25 * x.nbytes
    np.testing.assert_array_equal(found[found[:, 0].argsort()], x)


@each_kind
def test_only_the_needed_columns_and_groups_are_fetched(served, server, kind):
    noise = np.random.default_rng(0).random((4, 2**18))
    write(served / "a", kind, dict(zip("abcd", noise, strict=True)), groups=[2**16] * 4)
    with Loader(ArrayDataset(f"{server.url}/a", ["c"]), batch_size=2**14, shuffle=False) as loader:
        np.testing.assert_array_equal(joined(loader, "c"), noise[2])
        assert loader.stats()["bytes_fetched"] < noise.nbytes / 3
    with Loader(ArrayDataset({"path": served / "a", "rows": slice(0, 2**16)}, ["c"]), batch_size=2**14) as loader:
        assert sorted(joined(loader, "c")) == sorted(noise[2, : 2**16])
        assert loader.stats()["bytes_read"] < noise.nbytes / 8


@each_kind
@pytest.mark.parametrize("null", [None, [1, None]], ids=["row", "inside_a_list"])
def test_a_null_is_refused_by_its_row(tmp_path, kind, null):
    x = [[number, number] for number in range(20)]
    x[13] = null
    path = write(tmp_path / "a", kind, {"x": x, "y": range(20)}, groups=[10, 10])
    with pytest.raises(DataError, match=r"a: field 'x': row 13 has a null"):
        list(Loader(ArrayDataset(path)))
    assert set(joined(Loader(ArrayDataset(path), max_damaged=1, batch_size=5), "y")) == set(range(20)) - {13}
    assert len(joined(Loader(ArrayDataset({"path": path, "where": "y != 13"})), "y")) == 19


@pytest.mark.parametrize(
    ("other", "message"), [({"x": ["a"], "y": [1]}, "type str but .*0.parquet has int64"), ({"x": [1]}, "'y'")]
)
def test_schemas_that_differ(tmp_path, other, message):
    write(tmp_path / "0.parquet", "parquet", {"x": [1], "y": [1]})
    write(tmp_path / "1.parquet", "parquet", other)
    with pytest.raises(DataError, match=rf"1\.parquet: .*{message}"):
        ArrayDataset(tmp_path)


def test_a_single_row_to_predict_has_the_keys_of_training(tmp_path):
    train = write(tmp_path / "train", "parquet", {"x": [[1], [2, 3]]})
    data = ArrayDataModule(train, predict=write(tmp_path / "new", "parquet", {"x": [[4, 5, 6]]}))
    [batch] = data.predict_dataloader()
    assert {key: values.tolist() for key, values in batch.items()} == {"x": [[4, 5, 6]], "x_lengths": [3]}


def test_a_page_with_a_wrong_checksum(tmp_path):
    path = write(tmp_path / "a", "parquet", {"x": np.arange(4000)}, [2000, 2000], write_page_checksum=True)
    flip_bits(path, pq.read_metadata(path).row_group(1).column(0).data_page_offset + 200)
    with pytest.raises(DataError, match="'x': the data from row 2000 to row 3999 is damaged"):
        list(Loader(ArrayDataset(path)))


@each_kind
def test_lists_end_to_end(tmp_path, kind):
    rows = [[1, 2], [], [3], [4, 5, 6], [7]]
    with open_container(str(write(tmp_path / "a", kind, {"ids": rows}, [2, 1, 2]))) as container:
        flat, lengths = container.flat("ids"), container.lengths("ids")
    with Store() as store:
        assert read(flat, (slice(1, 6),), store).tolist() == [2, 3, 4, 5, 6]
        assert read(lengths, lengths.whole, store).tolist() == [2, 0, 1, 3, 1]


def test_no_file_of_another_format_is_left_out_unsaid(tmp_path):
    np.savez(tmp_path / "part-0.npz", y=[1, 2])
    write(tmp_path / "part-0.parquet", "parquet", {"y": [1, 2]})
    assert as_lists(ArrayDataset(tmp_path), "y") == [1, 2]

    labels = write(tmp_path / "labels.parquet", "parquet", {"name": ["part-0"], "z": [3]})
    assert as_lists(ArrayDataset({"path": tmp_path, "table": {"path": labels, "key": "name"}}), "y") == [1, 2]
    with pytest.warns(UserWarning, match=r"Not read.*labels\.parquet"):
        assert as_lists(ArrayDataset(tmp_path), "y") == [1, 2]

    labels.rename(tmp_path / "part-1.parquet")
    with pytest.raises(DataError, match=r"part-1\.parquet: it lies beside .*part-0\.npz"):
        ArrayDataset(tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [("mean.npy", "another format"), ("test-0.parquet", "held out"), ("_delta_log/0.json", "Delta table")],
)
def test_folders_that_are_more_than_shards(tmp_path, other, message):
    for name in ("train-0.parquet", "train-1.parquet", other):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write(tmp_path / name, "parquet", {"y": [1]})
    with pytest.raises(DataError, match=message):
        ArrayDataset(tmp_path)
    assert len(ArrayDataset(tmp_path / "train*")) == 2


def test_a_file_beside_folders_of_images(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").write_bytes(b"image")
    table = write(tmp_path / "labels.parquet", "parquet", {"y": [1]})
    with pytest.warns(UserWarning, match="images beside"):
        assert as_lists(ArrayDataset(tmp_path), "y") == [1]
    table.rename(tmp_path / "metadata.parquet")
    assert as_lists(ArrayDataset(tmp_path), "label") == [0, 1]


@each_kind
def test_columns_that_would_be_misread_are_refused(tmp_path, kind):
    transposed = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(6).reshape(1, 3, 2).transpose(0, 2, 1))
    path = write(tmp_path / "a", kind, {"a.b": [2], "a": [{"b": 1}], "tensor": transposed, "y": [3]})
    for field, message in {"a.b": "several columns", "tensor": "transposed"}.items():
        with pytest.raises(DataError, match=message):
            ArrayDataset(path, [field])
    assert as_lists(ArrayDataset(path, ["y"]), "y") == [3]


def test_what_pandas_writes(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": [[1, 2], [3, 4]]}, index=pandas.MultiIndex.from_tuples([(1, "a"), (2, "b")]))
    frame.to_parquet(tmp_path / "1.parquet")
    frame[:0].to_parquet(tmp_path / "0.parquet")
    [batch] = Loader(ArrayDataset(tmp_path), shuffle=False)
    assert {key: values.tolist() for key, values in batch.items()} == {"x": [[1, 2], [3, 4]]}


@each_kind
def test_lists_that_differ_late_but_not_in_their_number_of_values(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("batchloom.formats.arrow.container._PROBED_VALUES", 4)
    upright = 20 if kind == "parquet" else 49
    images = [[[1, 2]] * 3] * upright + [[[1, 2, 3]] * 2] * (50 - upright)
    columns = {"labels": [[1]] * 49 + [[]], "image": images}
    dataset = ArrayDataset(write(tmp_path / "a", kind, columns, groups=[10] * 5))
    assert {key: as_lists(dataset, key) for key in columns} == columns


def test_class_names_of_all_files_share_their_codes(tmp_path):
    for number, names in enumerate([["cat", "dog"], ["dog", "cat"]]):
        features = {"y": {"_type": "ClassLabel", "names": names}}
        table = pa.table({"y": [0, 1]}).replace_schema_metadata(
            {"huggingface": json.dumps({"info": {"features": features}})}
        )
        write(tmp_path / f"{number}.parquet", "parquet", table)
    dataset = ArrayDataset(tmp_path)
    assert [dataset.categories["y"][code] for code in as_lists(dataset, "y")] == ["cat", "dog", "dog", "cat"]


@pytest.mark.slow
def test_what_datasets_saves(tmp_path):
    datasets = pytest.importorskip("datasets")
    pictures = np.random.default_rng(0).integers(0, 256, (9, 4, 5, 3), "u1")
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["b", "a", "c"])}
    features["grid"] = datasets.Array2D((2, 3), "int16")
    columns = {"image": list(pictures), "label": [0, 1, 2] * 3, "grid": np.arange(54).reshape(9, 2, 3)}
    saved = datasets.Dataset.from_dict(columns, datasets.Features(features))
    datasets.DatasetDict(train=saved).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "saved" / "train").filter(lambda row: True)  # it leaves a cache there
    saved.to_parquet(tmp_path / "a.parquet")

    for source in ("saved/train", "saved/train/*.arrow", "a.parquet"):
        dataset = ArrayDataset(tmp_path / source)
        [batch] = Loader(dataset, shuffle=False, transform=DecodeImage("image.bytes"))
        np.testing.assert_array_equal(batch["image.bytes"], pictures.transpose(0, 3, 1, 2))
        np.testing.assert_array_equal(batch["grid"], columns["grid"])
        assert batch["label"].tolist() == columns["label"] and dataset.categories == {"label": ["b", "a", "c"]}
    with pytest.raises(DataError, match=r"holds the splits 'train'.* train=.*saved/train"):
        ArrayDataset(tmp_path / "saved")
