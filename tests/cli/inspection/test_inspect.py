"""`batchloom inspect`: its report, and the config that it suggests."""

import re

import h5py
import numpy as np
import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf
from support import PUBLIC_DATA, joined, needs_public_data, numbered_h5, write_h5
from support.cases import slow
from support.commands import suggested_datamodule

from batchloom.demos import clicks


def test_inspect_agrees_with_h5py(run, tmp_path):
    stored = 0
    for at, rows in enumerate((30, 50)):
        with h5py.File(numbered_h5(tmp_path / f"{at}.h5", rows, chunk=8)) as file:
            stored += file["x"].id.get_storage_size()
    x, y = run("inspect", tmp_path, "--json").json()["fields"]
    assert (x["shape"], x["dtype"], x["chunks"], x["compression"]) == ([80, 6], "float32", [8, 6], "gzip")
    assert (x["bytes"], x["stored_bytes"], y["chunks"], y["compression"]) == (80 * 24, stored, None, None)
    assert x["read_path"].startswith("threads")
    assert y["read_path"].startswith("mapped")
    assert re.search(r"x +80x6 +float32 +8x6 +gzip", run("inspect", tmp_path).out)


@pytest.mark.filterwarnings("ignore:The shuffle is poor")
@pytest.mark.parametrize(
    ("rows", "width", "chunk", "limit", "reason"),
    [
        pytest.param(500, 600, 10, "1GiB", "fits", id="all_fits"),
        pytest.param(500, 600, 10, "512KiB", "many at a time.*poor", id="compressed_chunks"),
        pytest.param(500, 600, None, "512KiB", "too small", id="small_plain_rows"),
        pytest.param(20, 20_000, None, "512KiB", "can be read singly", id="large_plain_rows"),
    ],
)
def test_inspect_names_the_shuffle_that_the_loader_takes(run, rows, width, chunk, limit, reason):
    arguments = numbered_h5("a.h5", rows, width=width, chunk=chunk), f"memory_limit={limit}"
    shuffle = run("inspect", *arguments, "--json").json()["shuffle"]
    assert shuffle["kind"] == suggested_datamodule(run, *arguments).train_dataloader().stats()["shuffle"]
    assert re.search(reason, shuffle["reason"])


def test_config_leaves_out_what_does_not_line_up_or_cannot_be_read(run):
    np.savez("a.npz", x=np.eye(9), y=np.arange(9), names=np.arange(3), scalar=1, pickled=np.array([None] * 9))
    assert "'pickled'" in run("inspect", "a.npz").out
    (batch,) = suggested_datamodule(run, "a.npz").train_dataloader()
    assert list(batch) == ["x", "y"]
    assert batch["x"].argmax(1).tolist() == batch["y"].tolist()


def test_config_follows_splits_in_names(run):
    np.savez("a.npz", x_train=np.eye(4), y_train=np.arange(4), x_test=np.ones((7, 4)), y_test=np.arange(7))
    data = suggested_datamodule(run, "a.npz")
    assert [len(joined(loader, "y")) for loader in (data.train_dataloader(), data.test_dataloader())] == [4, 7]
    assert run("check", "a.npz").status == 0


def test_config_follows_splits_in_the_names_of_files_and_of_their_arrays(run, tmp_path):
    for split, rows in {"train": 4, "test": 7}.items():
        write_h5(f"{split}_cats.h5", **{f"{split}_x": np.ones((rows, 2)), f"{split}_y": np.arange(rows)})
    data = suggested_datamodule(run, tmp_path)
    assert [len(joined(loader, "y")) for loader in (data.train_dataloader(), data.test_dataloader())] == [4, 7]
    assert run("check", tmp_path).status == 0


def test_config_joins_a_series_of_groups(run):
    write_h5("a.h5", **{f"data/demo_{k}/{name}": np.full((k + 1, 2), k) for k in range(11) for name in ("obs", "act")})
    assert "data/demo_*/obs (11 arrays)  66x2" in run("inspect", "a.h5").out
    rows = joined(suggested_datamodule(run, "a.h5", "shuffle=false").train_dataloader(), "obs")[:, 0]
    assert rows.tolist() == [k for k in range(11) for _ in range(k + 1)]


def test_config_for_raw_tokens_needs_their_type(run):
    np.arange(100, dtype="u2").tofile("a.bin")
    assert "`dtype`" in run("inspect", "a.bin").err

    data = suggested_datamodule(run, "a.bin", "dtype=uint16", "seq_len=3", "shuffle=false")
    batch = next(iter(data.train_dataloader()))
    assert batch["targets"][1].tolist() == [4, 5, 6]


def test_config_takes_integers_for_tokens_unless_told_otherwise(run):
    write_h5("tokens.h5", train=np.arange(900) % 50, val=np.arange(300) % 50)
    as_tokens = suggested_datamodule(run, "tokens.h5")
    assert len(joined(as_tokens.val_dataloader(), "inputs")) == 2

    as_arrays = suggested_datamodule(run, "tokens.h5", "--kind", "arrays")
    assert len(as_arrays.train_dataloader().dataset) == 900


def test_config_for_click_shards(run, tmp_path):
    clicks.write(tmp_path / "clicks", 2, 4, 4)
    (tmp_path / "clicks" / "test_0_processed.npz").unlink()
    np.savez("clicks/vocabulary.npz", items=np.arange(3))

    data = suggested_datamodule(run, "clicks", "seq_len=-2")
    assert joined(data.train_dataloader(), "mask").shape == (8, 2)
    assert run("check", "clicks").status == 0


@pytest.mark.parametrize("nested", [slow(False, id="top_level"), pytest.param(True, id="in_a_group")])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("${oc.env:HOME}", id="interpolation"),
        pytest.param(r"a\${b}$${c", id="escaped_interpolation"),
        pytest.param("???", id="missing_value"),
        pytest.param("\x1b[31m\x9b\u202e\r\n", id="control_characters"),
        pytest.param("[red]é😀", id="markup"),
        pytest.param("a: 'b\" #c", id="yaml_syntax"),
        pytest.param("_target_", id="hydra_key"),
        pytest.param("null", id="null"),
        pytest.param("1:30", id="base_60_number"),
    ],
)
def test_names_are_only_ever_text(run, name, nested):
    path = f"{name}/{name}" if nested else name
    file = write_h5(f"{name}.h5", **{path: np.array([1.0, np.nan])})
    for output in (run("inspect", file), run("check", file), run("inspect", file, "--fields", "absent")):
        assert all(line.isprintable() for line in (output.out + output.err).split("\n"))
        assert output.err.count("\n") <= 1
    (batch,) = suggested_datamodule(run, file, "shuffle=false").train_dataloader()
    assert next(iter(batch.values()))[0] == 1
    inside = OmegaConf.create({"datamodule": OmegaConf.create(run("inspect", file, "--yaml").out)})
    assert len(instantiate(inside, _convert_="all")["datamodule"].train_dataloader().dataset) == 2


@pytest.mark.slow
@needs_public_data
def test_every_public_file_gets_a_config_that_works_or_one_message(run):
    files = [path for path in sorted((PUBLIC_DATA / "public").glob("*/*")) if path.name != "py3-objarr.npz"]
    assert len(files) > 40
    for file in files:
        assert next(iter(suggested_datamodule(run, file).train_dataloader())), file
    assert "pickle" in run("inspect", PUBLIC_DATA / "public/numpy/py3-objarr.npz").err
