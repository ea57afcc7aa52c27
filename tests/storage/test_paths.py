"""Folders, globs, and list files as people save them."""

import os
import unicodedata
import zipfile

import numpy as np
import pytest
from support import numbered_h5

from batchloom import DataError, HDF5Dataset

NAMES = ["b part [1].h5", "café #2.H5", "a"]


def rows(source):
    return [int(sample["y"]) for sample in HDF5Dataset(source, ["y"])]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "my data [v2]"
    folder.mkdir()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("HOME", str(tmp_path))
    for n, name in enumerate(NAMES):
        numbered_h5(folder / name, 2, 2 * n)
    return folder


def listing(template, end="\n"):
    return "".join(template.format(name) + end for name in NAMES)


LISTS = {
    "clean": listing("{}").encode(),
    "no_last_line_end": listing("{}").strip().encode(),
    "windows": listing("{}", "\r\n").encode(),
    "old_mac": listing("{}", "\r").encode(),
    "dos_end_of_file": listing("{}").encode() + b"\x1a",
    **{
        encoding: listing("{}", "\r\n").encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "cp1252")
    },
    "utf-16-be_with_mark": ("\ufeff" + listing("{}")).encode("utf-16-be"),
    "concatenated_marks": listing("\ufeff{}").encode(),
    "decomposed_accents": unicodedata.normalize("NFD", listing("{}")).encode(),
    "blank_lines": listing("\n \t\n{}\n").encode(),
    "comments": listing("# shard\n  #off.h5\n{}").encode(),
    "padding": listing("  {} \t\xa0").encode(),
    "double_quotes": listing('"{}"').encode(),
    "single_quotes": listing("'{}'  # note").encode(),
    "curly_quotes": listing("“{}”").encode(),
    "dot": listing("./{}").encode(),
    "backslashes": listing(".\\{}").encode(),
    "home": listing("~/my data [v2]/{}").encode(),
    "quoted_home": listing('"~/my data [v2]/{}"').encode(),
    "trailing_comments": listing("{}  # note").encode(),
}


@pytest.mark.parametrize("variant", LISTS)
def test_list_as_people_save_it(folder, variant):
    (folder / "list.txt").write_bytes(LISTS[variant])
    assert rows(folder / "list.txt") == list(range(6))


def test_paths_from_the_working_folder_as_in_caffe(folder, monkeypatch):
    (folder / "list").write_text(listing("my data [v2]/{}"))
    with pytest.raises(DataError, match=r"list, line 1: .*neither beside the list nor in the working folder"):
        rows(folder / "list")
    monkeypatch.chdir(folder.parent)
    assert rows(folder / "list") == list(range(6))


def test_several_paths_on_a_line_as_in_caffe(folder):
    numbered_h5(folder / "z.h5", 1, 9)
    (folder / "list.txt").write_text("z.h5 \ta\n")
    assert rows(folder / "list.txt") == [9, 4, 5]


def test_path_that_exists_in_both_places(folder, monkeypatch):
    (folder / "list.txt").write_text("# first\na\n")
    numbered_h5("a", 1)
    with pytest.raises(DataError, match=r"list\.txt, line 2: 'a' is ambiguous"):
        rows(folder / "list.txt")
    monkeypatch.chdir(folder)
    assert rows("list.txt") == [4, 5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("# none\n", "names no files", id="only_comments"),
        pytest.param("list.txt\n", "loop", id="names_itself"),
        pytest.param("a\na 3\n", "line 2: 'a 3'", id="label_after_the_path"),
    ],
)
def test_bad_lists(folder, text, cause):
    (folder / "list.txt").write_text(text)
    with pytest.raises(DataError, match=cause):
        rows(folder / "list.txt")


def test_file_listed_twice_is_pointed_out(folder):
    (folder / "list.txt").write_text("a\n./a\n")
    with pytest.warns(UserWarning, match="a is listed 2 times"):
        assert rows(folder / "list.txt") == [4, 5, 4, 5]


@pytest.mark.parametrize("pattern", ["", "/", "/*", "/**"])
def test_folder_in_natural_order_without_its_clutter(tmp_path, pattern):
    for n, name in enumerate(["2.H5", "9.hdf5", "10.nc", "11.mat", "12", "100.jld2"]):
        numbered_h5(tmp_path / name, 1, n)
    numbered_h5(tmp_path / "5.h5", 0)
    numbered_h5(tmp_path / ".hidden.h5", 1)
    for name in ("._2.H5", ".DS_Store", "README", "README.md", "LICENSE", "files.txt", "_SUCCESS"):
        (tmp_path / name).write_text("text")
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.writestr("2.H5", "")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "subfolder").mkdir()
    assert rows(f"{tmp_path}{pattern}") == list(range(6))


@pytest.mark.parametrize("name", ["{}.h5", "{}.cool", "part-{}", "shard.00{}"])
@pytest.mark.parametrize("pattern", ["", "/*"])
@pytest.mark.parametrize("harm", ["pointer", "broken_link"])
def test_damaged_shard_is_never_passed_over(tmp_path, name, pattern, harm):
    numbered_h5(tmp_path / name.format(1), 3)
    damaged = tmp_path / name.format(2)
    if harm == "pointer":
        damaged.write_text("version https://git-lfs")
    else:
        damaged.symlink_to("gone")
    with pytest.raises(DataError, match=name.format(2)):
        rows(f"{tmp_path}{pattern}")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("*.h5", [0, 1]), ("b part [1].h5", [0, 1]), ("*[1].h5", [0, 1]), ("[ac]*", [4, 5, 2, 3])],
)
def test_brackets_in_names_and_in_patterns(folder, pattern, expected):
    assert rows(folder / pattern) == expected


def test_glob_of_folders_or_of_lists(tmp_path):
    for n in (10, 2):
        (tmp_path / f"run{n}").mkdir()
        numbered_h5(tmp_path / f"run{n}" / "a.h5", 1, n)
        (tmp_path / f"run{n}.txt").write_text(f"run{n}/a.h5")
    assert rows(tmp_path / "run*") == rows(tmp_path / "*.txt") == rows(tmp_path / "**" / "*.h5") == [2, 10]


def test_npz_without_a_suffix(tmp_path):
    with open(tmp_path / "shard", "wb") as stream:
        np.savez(stream, y=[7])
    assert rows(tmp_path) == [7]
