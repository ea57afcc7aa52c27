"""The pages for contributors cite files and commands that exist."""

import re

import pytest
from support import ROOT
from support.manual import DOCS, name_of, prose_of

PACKAGE = ROOT / "batchloom"
ARCHITECTURE = DOCS / "explanation" / "architecture.md"
CONTRIBUTORS_PAGES = [ROOT / "CONTRIBUTING.md", ARCHITECTURE, DOCS / "recipes" / "new-format.md"]
FILES_THAT_THE_READER_WRITES = {"idx.py", "build/docs"}


def code_spans(page):
    return set(re.findall(r"`([^`\n]+)`", prose_of(page)))


@pytest.mark.parametrize("page", CONTRIBUTORS_PAGES, ids=name_of)
def test_cited_files_exist(page):
    paths = {span for span in code_spans(page) if re.fullmatch(r"[\w.]*/[\w./]*|\w+\.py", span)}
    paths -= FILES_THAT_THE_READER_WRITES
    assert paths
    assert [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []


def test_cited_make_targets_exist():
    cited = set(re.findall(r"`make ([\w-]+)`", prose_of(ROOT / "CONTRIBUTING.md")))
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert cited
    assert cited - targets == set()
