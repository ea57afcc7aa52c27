"""Links and citations lead somewhere, in a repository browser as well as on the site."""

import re

import pytest
from support import ROOT
from support.manual import DOCS, PAGES, name_of, prose_of


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        yield target.resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists(), target
        if anchor:
            assert anchor in anchors_of(target), f"{target}#{anchor}"


def test_the_index_links_to_every_page():
    linked = {target for target, _ in links_of(DOCS / "index.md")}
    assert [name_of(page) for page in DOCS.glob("*/*.md") if page not in linked] == []


def test_the_pages_that_the_source_points_to_exist():
    cited = set()
    for folder in ("batchloom", "benchmarks", "conf", "examples"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".yaml", ".md", ".c", ".h"):
                cited.update(re.findall(r"docs/[\w/-]+\.md", path.read_text()))
    assert cited
    assert [page for page in cited if not (ROOT / page).exists()] == []
