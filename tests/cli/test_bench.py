"""`batchloom bench`, and the per-sample reader that it compares batchloom with."""

import io
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from PIL import Image
from support import numbered_h5, write_h5
from support.matlab import matlab_file, write_cells

from batchloom import ArrayDataset, HDF5Dataset, LanguageModelDataset
from batchloom.cli.inspection.per_sample import PerSampleDataset
from batchloom.cli.main import main


def test_the_recipe_reads_the_same_samples(tmp_path):
    x = np.arange(240).reshape(4, 10, 6)
    table = np.rec.fromarrays([np.arange(4), np.ones(4)], names="a,b")
    write_h5(tmp_path / "0.h5", {"compression": "gzip"}, x=x, t=table)
    np.savez(tmp_path / "1.npz", x=-x, t=table)
    np.save(tmp_path / "rows.npy", x[0])
    files = [tmp_path / "0.h5", tmp_path / "1.npz"]
    shapes = [{"row_axis": 2}, {"row_axis": None}, {"window": 2}, {"window": 3, "window_axis": 1}]
    for dataset in (HDF5Dataset(files, ["x", "t.a"]), *(HDF5Dataset(files, ["x"], **shape) for shape in shapes)):
        recipe = PerSampleDataset(dataset, memory_limit=1)
        for at, sample in enumerate(dataset):
            np.testing.assert_equal(recipe[at], list(sample.values()))
    tokens = LanguageModelDataset(tmp_path / "rows.npy", 4)
    for at, sample in enumerate(tokens):
        (window,) = PerSampleDataset(tokens, 1)[at]
        assert window[1:].tolist() == sample["targets"].tolist()


def test_the_recipe_reads_stores_tables_folders_and_shards(run):
    zarr, blosc2, pyarrow = map(pytest.importorskip, ("zarr", "blosc2", "pyarrow"))
    x = np.arange(24.0).reshape(6, 4)
    zarr.open_group("a.zarr").create_array("g/x", data=x, chunks=(2, 4))
    shutil.make_archive("b.zarr", "zip", "a.zarr")
    blosc2.asarray(x, urlpath="a.b2nd")
    table = pyarrow.table({"x": x.tolist(), "s": [{"n": row} for row in range(6)]})
    pytest.importorskip("pyarrow.parquet").write_table(table, "a.parquet", row_group_size=4)
    pytest.importorskip("pyarrow.feather").write_feather(table, "a.feather")
    with pyarrow.ipc.new_stream("a.arrow", table.schema) as stream:
        stream.write_table(table)
    with tarfile.open("a.tar", "w") as shard:
        for row, values in enumerate(x):
            np.save(npy := io.BytesIO(), values)
            for suffix, data in {"npy": npy.getvalue(), "cls": b"%d" % row, "txt": b"a" * (row + 1)}.items():
                member = tarfile.TarInfo(f"{row}.{suffix}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    Path("pets/cat").mkdir(parents=True)
    for side in (1, 9):
        Image.new("L", (side, side)).save(f"pets/cat/{side}.png")

    numbers = {"a.zarr": ["g/x"], "b.zarr.zip": ["g/x"], "a.b2nd": ["data"], "a.tar": ["npy", "cls"]}
    numbers |= dict.fromkeys(("a.parquet", "a.feather", "a.arrow"), ("x", "s.n"))
    for name, fields in numbers.items():
        for dataset in (ArrayDataset(name, fields), ArrayDataset(name, fields, window=2)):
            recipe = PerSampleDataset(dataset, memory_limit=1)
            for at, sample in enumerate(dataset):
                for read, expected in zip(recipe[at], sample.values(), strict=True):
                    np.testing.assert_array_equal(read, expected)
    assert PerSampleDataset(ArrayDataset("a.tar", ["txt"]), 1)[2] == [b"aaa"]
    assert PerSampleDataset(ArrayDataset("pets", ["image"]), 1)[1] == [Path("pets/cat/9.png").read_bytes()]
    assert run("bench", "pets", "--seconds", 0.01, "--workers", 0).status == 0


def test_bench_runs_every_contestant(run):
    result = run("bench", numbered_h5("a.h5", 20, chunk=5), "--seconds", 0.05, "--workers", 1, "--json").json()
    rates = {row["name"]: row for row in result["results"]}
    assert list(rates) == ["recipe, 0 workers", "recipe, 1 worker", "batchloom, first epoch", "batchloom, later epochs"]
    best = max(row["samples_per_second"] for name, row in rates.items() if "recipe" in name)
    assert all(row["ratio"] == pytest.approx(row["samples_per_second"] / best) for row in rates.values())
    assert result["stats"]["bytes_decoded"] > 0


def test_bench_and_check_read_what_inspect_suggests(tmp_path, capsys):
    matrix = scipy.sparse.random(12, 50, 0.5, "csr", random_state=0)
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    np.save(tmp_path / "a.npy", np.arange(5).astype("M8[s]"))
    with matlab_file(tmp_path / "a.mat") as file:
        write_cells(file, "x", [np.ones((2, 2)), np.full((900, 2), 7.0)], (2, 1))
    for name, expected in {"a.npz": matrix.toarray()[1], "a.npy": 1, "a.mat": np.full(1800, 7)}.items():
        [read] = PerSampleDataset(HDF5Dataset(tmp_path / name), 2**20)[1]
        np.testing.assert_array_equal(np.ravel(read), expected)
        assert main(["check", str(tmp_path / name)]) == 0
        assert "Not read" not in capsys.readouterr().out
