"""`inspect`, `check`, `bench` and `preview`, through the command's own entry point."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import h5py
import lightning  # noqa: F401 - first, or its log would hold on to one test's captured stream
import numpy as np
import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf
from PIL import Image
from support import PUBLIC_DATA, ROOT, joined, needs_public_data, numbered_h5, open_files, reader_threads, write_h5

from batchloom import DataError, HDF5Dataset, LanguageModelDataset
from batchloom.cli import scanning
from batchloom.cli.main import main
from batchloom.cli.recipe import Recipe
from batchloom.demos import clicks


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=lambda: json.loads(out))

    return run


def pasted(run, *arguments):
    """The DataModule of the config at the end of `inspect`'s text."""
    out = run("inspect", *arguments).out
    return instantiate(OmegaConf.create(out[out.index("\n_target_:") :]))


def test_help_inspect_and_check_import_no_torch(tmp_path):
    numbered_h5(tmp_path / "a.h5", 10)
    clicks.write(tmp_path / "clicks", 1, 4, 4)
    (tmp_path / "text.txt").write_text("Some words. " * 50)
    script = """if True:
        import contextlib, runpy, sys
        helps = [[name, "--help"] for name in ("inspect", "check", "bench", "preview", "tokenize")]
        uses = [[name, source, "batch_size=2"] for name in ("inspect", "check") for source in sys.argv[1:]]
        for sys.argv[1:] in [["--help"], *helps, *uses]:
            try:
                runpy.run_module("batchloom", run_name="__main__")
            except SystemExit as stop:
                assert stop.code == 0, sys.argv
        assert "torch" not in sys.modules
    """
    sources = [tmp_path / name for name in ("a.h5", "clicks/train_*", "text.txt")]
    done = subprocess.run([sys.executable, "-c", script, *sources], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"batchloom.{kind}DataModule" in done.stdout for kind in ("HDF5", "ClickHistory", "LanguageModel"))


def test_inspect_agrees_with_h5py(run, tmp_path):
    stored = 0
    for at, rows in enumerate((30, 50)):
        with h5py.File(numbered_h5(tmp_path / f"{at}.h5", rows, chunk=8)) as file:
            stored += file["x"].id.get_storage_size()
    x, y = run("inspect", tmp_path, "--json").json()["fields"]
    assert (x["shape"], x["dtype"], x["chunks"], x["compression"]) == ([80, 6], "float32", [8, 6], "gzip")
    assert (x["bytes"], x["stored_bytes"], y["chunks"], y["compression"]) == (80 * 24, stored, None, None)
    assert x["read_path"].startswith("threads") and y["read_path"].startswith("mapped")
    assert re.search(r"x +80x6 +float32 +8x6 +gzip", run("inspect", tmp_path).out)


@pytest.mark.filterwarnings("ignore:The shuffle is poor")
@pytest.mark.parametrize(
    ("rows", "width", "chunk", "limit", "reason"),
    [
        (500, 600, 10, "1GiB", "fits"),
        (500, 600, 10, "512KiB", "many at a time.*poor"),
        (500, 600, None, "512KiB", "too small"),
        (20, 20_000, None, "512KiB", "can be read singly"),
    ],
)
def test_inspect_names_the_shuffle_that_the_loader_takes(run, rows, width, chunk, limit, reason):
    arguments = numbered_h5("a.h5", rows, width=width, chunk=chunk), f"memory_limit={limit}"
    shuffle = run("inspect", *arguments, "--json").json()["shuffle"]
    assert shuffle["kind"] == pasted(run, *arguments).train_dataloader().stats()["shuffle"]
    assert re.search(reason, shuffle["reason"])


def test_config_leaves_out_what_does_not_line_up_or_cannot_be_read(run):
    np.savez("a.npz", x=np.eye(9), y=np.arange(9), names=np.arange(3), scalar=1, pickled=np.array([None] * 9))
    assert "'pickled'" in run("inspect", "a.npz").out
    (batch,) = pasted(run, "a.npz").train_dataloader()
    assert list(batch) == ["x", "y"] and batch["x"].argmax(1).tolist() == batch["y"].tolist()


def test_config_follows_splits_in_names(run):
    np.savez("a.npz", x_train=np.eye(4), y_train=np.arange(4), x_test=np.ones((7, 4)), y_test=np.arange(7))
    data = pasted(run, "a.npz")
    assert [len(joined(loader, "y")) for loader in (data.train_dataloader(), data.test_dataloader())] == [4, 7]
    assert run("check", "a.npz").status == 0


def test_config_joins_a_series_of_groups(run):
    write_h5("a.h5", **{f"data/demo_{k}/{name}": np.full((k + 1, 2), k) for k in range(11) for name in ("obs", "act")})
    assert "data/demo_*/obs (11 arrays)  66x2" in run("inspect", "a.h5").out
    rows = joined(pasted(run, "a.h5", "shuffle=false").train_dataloader(), "obs")[:, 0]
    assert rows.tolist() == [k for k in range(11) for _ in range(k + 1)]


def test_config_for_tokens_and_clicks(run, tmp_path):
    np.arange(100, dtype="u2").tofile("a.bin")
    assert "`dtype`" in run("inspect", "a.bin").err
    batch = next(iter(pasted(run, "a.bin", "dtype=uint16", "seq_len=3", "shuffle=false").train_dataloader()))
    assert batch["targets"][1].tolist() == [4, 5, 6]
    write_h5("tokens.h5", train=np.arange(900) % 50, val=np.arange(300) % 50)
    assert len(joined(pasted(run, "tokens.h5").val_dataloader(), "inputs")) == 2
    assert len(pasted(run, "tokens.h5", "--kind", "arrays").train_dataloader().dataset) == 900
    clicks.write(tmp_path / "clicks", 2, 4, 4)
    (tmp_path / "clicks" / "test_0_processed.npz").unlink()
    np.savez("clicks/vocabulary.npz", items=np.arange(3))
    assert joined(pasted(run, "clicks", "seq_len=-2").train_dataloader(), "mask").shape == (8, 2)
    assert run("check", "clicks").status == 0


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "${oc.env:HOME}",
        r"a\${b}$${c",
        "???",
        "\x1b[31m\x9b\u202e\r\n",
        "[red]é😀",
        "a: 'b\" #c",
        "_target_",
        "null",
        "1:30",
    ],
)
def test_names_are_only_ever_text(run, name, nested):
    path = f"{name}/{name}" if nested else name
    file = write_h5(f"{name}.h5", **{path: np.array([1.0, np.nan])})
    for output in (run("inspect", file), run("check", file), run("inspect", file, "--fields", "absent")):
        assert all(line.isprintable() for line in (output.out + output.err).split("\n"))
        assert output.err.count("\n") <= 1
    (batch,) = pasted(run, file, "shuffle=false").train_dataloader()
    assert next(iter(batch.values()))[0] == 1
    inside = OmegaConf.create({"datamodule": OmegaConf.create(run("inspect", file, "--yaml").out)})
    assert len(instantiate(inside, _convert_="all")["datamodule"].train_dataloader().dataset) == 2


@needs_public_data
def test_every_public_file_gets_a_config_that_works_or_one_message(run):
    files = [path for path in sorted((PUBLIC_DATA / "public").glob("*/*")) if path.name != "py3-objarr.npz"]
    assert len(files) > 40
    for file in files:
        assert next(iter(pasted(run, file).train_dataloader())), file
    assert "pickle" in run("inspect", PUBLIC_DATA / "public/numpy/py3-objarr.npz").err


def overwrite(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 8)


def findings(run, *arguments):
    result = run("check", *arguments, "--json")
    faults = result.json()["faults"]
    assert result.status == bool(faults)
    return [(fault["file"].rpartition("/")[2], fault["field"], fault["rows"]) for fault in faults]


@pytest.mark.parametrize("piece", [200, 2**20])
@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"compression": "lzf", "fletcher32": True}])
def test_check_finds_each_damaged_chunk_and_nan(run, tmp_path, monkeypatch, options, piece):
    monkeypatch.setattr(scanning, "_PIECE_BYTES", piece)
    x = np.random.default_rng(0).random((95, 6))
    write_h5("0.h5", options | {"chunks": (10, 4)}, x=x)
    x[[3, 39, 40], [0, 5, 1]] = np.nan, np.inf, np.nan
    with h5py.File(write_h5("1.h5", options | {"chunks": (10, 4)}, x=x)) as file:
        offsets = [file["x"].id.get_chunk_info_by_coord(corner).byte_offset for corner in ((20, 4), (90, 0))]
    assert findings(run, "0.h5") == findings(run, tmp_path, "--allow-nan") == []
    for offset in offsets:
        overwrite("1.h5", offset + 20)
    damage, nans = ("1.h5", "x", [[20, 29], [90, 94]]), ("1.h5", "x", [[3, 3], [39, 40]])
    assert findings(run, tmp_path) == [damage, nans]
    assert "15 rows cannot be read: 20-29, 90-94" in run("check", tmp_path).out
    assert not open_files(tmp_path) and not reader_threads()


def test_check_finds_nans_in_tables_ragged_rows_and_along_other_axes(run):
    table = np.zeros(5, [("a", "i4"), ("b", "c8", (2,))])
    table["b"][1, 1] = np.nan
    with h5py.File(write_h5("a.h5", table=table, square=np.diag([0, 0, 0, np.nan], 1), scalar=np.nan), "a") as file:
        file.create_dataset("ragged", (5,), h5py.vlen_dtype("f4"))[4] = [1, np.nan]
    rows = {field: rows for _, field, rows in findings(run, "a.h5")}
    assert rows == {"ragged": [[4, 4]], "scalar": [[0, 0]], "square": [[3, 3]], "table": [[1, 1]]}
    assert findings(run, "a.h5", "--fields", "square", "row_axis=1") == [("a.h5", "square", [[4, 4]])]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_check_verifies_the_crc_of_npz_members(run, save):
    save("a.npz", x=np.random.default_rng(0).integers(99, size=40_000))
    overwrite("a.npz", 30_000)
    assert [finding[:2] for finding in findings(run, "a.npz")] == [("a.npz", "x")]


def test_check_reports_every_file_that_disagrees(run, tmp_path):
    x, y = np.zeros((5, 3), "f4"), np.arange(5)
    changes = [{"x": x[:, :2]}, {}, {}, {"y": y[:4]}, {"y": None}, {"y": y.astype("f8")}, {"x": x.astype("u1")}, {}]
    for at, change in enumerate(changes):
        write_h5(f"{at}.h5", **{name: v for name, v in ({"x": x, "y": y} | change).items() if v is not None})
    (tmp_path / "7.h5").write_bytes((tmp_path / "7.h5").read_bytes()[:900])
    expected = [("0.h5", "x"), ("3.h5", None), ("4.h5", "y"), ("5.h5", "y"), ("7.h5", None)]
    for fields in ([], ["--fields", "x,y"]):
        assert sorted(finding[:2] for finding in findings(run, tmp_path, *fields)) == expected
    assert findings(run, "0.h5", "3.h5", "--fields", "x", "ragged=pad") == []


def test_check_pairs_groups_up_when_fields_are_named(run):
    write_h5("a.h5", **{"0/x": np.zeros(3), "0/y": np.zeros(4), "1/x": np.zeros(4), "1/y": np.zeros(3)})
    assert "'0/y': it has 4 rows but '0/x' has 3" in run("check", "a.h5", "--fields", "*/x,*/y").out


def test_the_recipe_reads_the_same_samples(tmp_path):
    x = np.arange(240).reshape(4, 10, 6)
    table = np.rec.fromarrays([np.arange(4), np.ones(4)], names="a,b")
    write_h5(tmp_path / "0.h5", {"compression": "gzip"}, x=x, t=table)
    np.savez(tmp_path / "1.npz", x=-x, t=table)
    np.save(tmp_path / "rows.npy", x[0])
    files = [tmp_path / "0.h5", tmp_path / "1.npz"]
    shapes = [{"row_axis": 2}, {"row_axis": None}, {"window": 2}, {"window": 3, "window_axis": 1}]
    for dataset in (HDF5Dataset(files, ["x", "t.a"]), *(HDF5Dataset(files, ["x"], **shape) for shape in shapes)):
        recipe = Recipe(dataset, memory_limit=1)
        for at, sample in enumerate(dataset):
            np.testing.assert_equal(recipe[at], list(sample.values()))
    tokens = LanguageModelDataset(tmp_path / "rows.npy", 4)
    assert [Recipe(tokens, 1)[at][0][1:].tolist() for at in range(len(tokens))] == [
        s["targets"].tolist() for s in tokens
    ]


def test_bench_runs_every_contestant(run):
    result = run("bench", numbered_h5("a.h5", 20, chunk=5), "--seconds", 0.05, "--workers", 1, "--json").json()
    rates = {row["name"]: row for row in result["results"]}
    assert list(rates) == ["recipe, 0 workers", "recipe, 1 worker", "batchloom, first epoch", "batchloom, later epochs"]
    best = max(row["samples_per_second"] for name, row in rates.items() if "recipe" in name)
    assert all(row["ratio"] == pytest.approx(row["samples_per_second"] / best) for row in rates.values())
    assert result["stats"]["bytes_decoded"] > 0


def columns_of(colour):
    """The columns of the preview that have much of this colour."""
    return np.flatnonzero((np.asarray(Image.open("preview.png")) == colour).all(2).sum(0) > 50)


@pytest.mark.parametrize("channels_last", [False, True])
def test_preview_shows_colours_and_transforms(run, channels_last):
    x = np.zeros((1, 3, 8, 8), "u1")
    x[:, 0, :, :2] = x[:, 2, :, 6:] = 255  # red on the left, blue on the right
    write_h5("a.h5", x=np.moveaxis(x, 1, 3) if channels_last else x)
    assert run("preview", "a.h5").status == 0
    assert columns_of((255, 0, 0)).max() < columns_of((0, 0, 255)).min()
    # The last axis is the width, or else the channels: either way the colours change sides.
    run("preview", "a.h5", "transform={_target_:batchloom.transforms.RandomFlip,field:x,p:1}", "as_tuple=[x]")
    assert columns_of((255, 0, 0)).min() > columns_of((0, 0, 255)).max()


def test_preview_keeps_a_spike_and_marks_a_nan_in_a_long_curve(run):
    x = np.zeros((1, 100_000))
    x[0, [25_000, 75_000]] = 1, np.nan
    run("preview", write_h5("a.h5", x=x))
    assert abs(columns_of((31, 119, 180)).mean() - 78) <= 1 and abs(columns_of((255, 0, 255)).mean() - 217) <= 1


@pytest.mark.parametrize(
    "shape", [(2,), (2, 2), (1, 9, 9), (2, 50), (5, 9, 9), (9, 9, 2), (2, 3, 2, 4), (900, 7)], ids=str
)
@pytest.mark.parametrize("dtype", ["?", "c8"])
def test_preview_draws_any_shape(run, shape, dtype):
    assert run("preview", write_h5("a.h5", x=np.ones((2, *shape), dtype), name=["é", "\x1b"])).status == 0
    assert Image.open("preview.png").format == "PNG"


def test_preview_takes_configs(run, tmp_path):
    assert "'x' of 16 samples" in run("preview", "datamodule=digits", "--split", "val").out
    (tmp_path / "conf" / "datamodule").mkdir(parents=True)
    (tmp_path / "conf/datamodule/mine.yaml").write_text(run("inspect", numbered_h5("a.h5", 5), "--yaml").out)
    assert "'x' of 5 samples" in run("preview", "--config-dir", "conf", "datamodule=mine").out
    assert (
        "of 2 samples"
        in run("preview", "--config-dir", "conf/datamodule", "--config-name", "mine", "+batch_size=2").out
    )


@pytest.mark.parametrize(
    ("line", "told"),
    [
        *((f"{command} absent.h5", "absent.h5") for command in ("inspect", "check", "bench", "preview")),
        *((f"{command} a.h5 --fields x,z", "'z'") for command in ("inspect", "check", "bench", "preview")),
        *((f"{command} a.h5 batchsize=3", "'batch_size'?") for command in ("inspect", "check", "bench", "preview")),
        *((f"{command} a.h5 row_axis=last", "row_axis") for command in ("inspect", "check", "bench", "preview")),
        ("inspekt a.h5", "inspect"),
        ("inspect", "SOURCE"),
        ("inspect a.h5 --jsno", "--jsno"),
        ("inspect a.h5 memory_limit=lots", "memory_limit"),
        ("inspect a.h5 fields=x,y", "[a,b]"),
        ("inspect a.h5 fields=[x", "syntax"),
        ("inspect a.h5 seq_len=3", "seq_len"),
        ("inspect window=3", "no source"),
        ("inspect junk.h5", "not an HDF5"),
        ("bench a.h5 --seconds 0", "--seconds"),
        ("bench a.h5 batch_size=-1", "batch_size"),
        ("bench a.h5 overfit=1", "overfit"),
        ("preview", "source"),
        ("preview a.h5 -o a.h5", ".png"),
        ("preview a.h5 -o absent/a.png", "folder"),
        ("preview a.h5 --keys y", "'x'"),
        ("preview a.h5 --fields y", "no image or curve"),
        ("preview a.h5 --split test", "`test`"),
        ("preview a.h5 transform={_target_:batchloom.transforms.RandomFlip,field:z}", "'z'"),
        ("preview a.h5 transform={_target_:batchloom.transforms.Flip}", "Flip"),
        ("preview datamodule=absent", "datamodule/absent"),
        ("preview datamodule.batchsize=3", "batchsize"),
    ],
)
def test_a_mistake_is_one_message(run, tmp_path, line, told):
    numbered_h5("a.h5", 5)
    (tmp_path / "junk.h5").write_text("junk")
    result = run(*line.split())
    assert (result.status, result.out) == (2, "")
    assert (
        told in result.err
        and "Traceback" not in result.err
        and len(re.findall(r"(?m)^batchloom( \w+)?:", result.err)) == 1
    )


def test_a_traceback_on_request(run):
    with pytest.raises(DataError, match="absent"):
        run("inspect", "absent.h5", "--traceback")
