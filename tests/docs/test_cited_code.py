"""The pages for contributors cite files and names that exist, and calls that really happen."""

import ast
import re
import sys
import threading
from pathlib import Path

import pytest
from support import ROOT
from support.manual import DOCS, follow, name_of, prose_of

PACKAGE = ROOT / "batchloom"
ARCHITECTURE = DOCS / "explanation" / "architecture.md"
CONTRIBUTORS_PAGES = [ROOT / "CONTRIBUTING.md", ARCHITECTURE, DOCS / "recipes" / "new-format.md"]
FILES_THAT_THE_READER_WRITES = {"idx.py", "build/docs"}


def code_spans(page):
    return set(re.findall(r"`([^`\n]+)`", prose_of(page)))


def names_with_files(text):
    """The table rows that start with a name and the file that defines it."""
    return set(re.findall(r"^\| `([\w.]+)` \| `([\w/]+\.py)` \|", text, re.MULTILINE))


def names_defined_in(path):
    """The module's classes, functions and variables, and each method as `Class.method`."""
    names = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        if isinstance(node, ast.ClassDef):
            names.update(f"{node.name}.{member.name}" for member in node.body if isinstance(member, ast.FunctionDef))
        if isinstance(node, ast.Assign):
            names.update(target.id for target in node.targets if isinstance(target, ast.Name))
    return names


@pytest.mark.parametrize("page", CONTRIBUTORS_PAGES, ids=name_of)
def test_cited_files_exist(page):
    paths = {span for span in code_spans(page) if re.fullmatch(r"[\w.]*/[\w./]*|\w+\.py", span)}
    paths -= FILES_THAT_THE_READER_WRITES
    assert paths
    assert [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []


def test_cited_classes_and_constants_exist():
    cited = {span for page in CONTRIBUTORS_PAGES for span in code_spans(page) if re.fullmatch(r"[A-Z]\w+", span)}
    defined = {name for path in PACKAGE.rglob("*.py") for name in names_defined_in(path)}
    assert cited
    assert cited - defined == set()


def test_names_are_defined_in_the_files_beside_them():
    rows = names_with_files(ARCHITECTURE.read_text())
    assert rows
    assert [(name, file) for name, file in rows if name not in names_defined_in(PACKAGE / file)] == []


def test_cited_make_targets_exist():
    cited = set(re.findall(r"`make ([\w-]+)`", prose_of(ROOT / "CONTRIBUTING.md")))
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert cited
    assert cited - targets == set()


@pytest.mark.parametrize("engine", ["native"], indirect=True)
def test_one_batch_makes_the_calls_that_the_architecture_page_lists(engine, in_tmp_path):
    called = set()

    def record(frame, event, argument):
        if event == "call":
            called.add(frame.f_code)

    sys.setprofile(record)
    threading.setprofile(record)
    try:
        follow(ARCHITECTURE, variables={}, include_slow=False)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)

    walk_through = ARCHITECTURE.read_text().split("\n## One batch")[1].split("\n## ")[0]
    listed = {(name, PACKAGE / file) for name, file in names_with_files(walk_through)}
    assert listed
    assert listed - {(code.co_qualname, Path(code.co_filename)) for code in called} == set()
