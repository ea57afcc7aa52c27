"""The manual's code, configs and commands work as they are written. `support.manual` says how a page is run."""

import os
from pathlib import Path
from unittest import mock

import pytest
from support import manual, manual_files

from batchloom.formats.detection import FORMATS


def cases():
    """Each page without its slow blocks, and again with them."""
    for page in manual.PAGES:
        blocks = [block for block in manual.blocks_of(page) if block.runs]
        name = manual.name_of(page)
        if blocks:
            yield pytest.param(page, False, id=name)
        if any(block.slow for block in blocks):
            yield pytest.param(page, True, id=f"{name}-whole", marks=pytest.mark.slow)


def serve_from_bucket(bucket, monkeypatch):
    bucket.upload(Path("upload"), "train")
    monkeypatch.setenv("S3_ENDPOINT", bucket.options["endpoint_url"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")


@pytest.mark.parametrize(("page", "include_slow"), list(cases()))
def test_a_reader_can_follow_the_page(page, include_slow, in_tmp_path, monkeypatch, request):
    name = manual.name_of(page)
    if any("dali" in block.text for block in manual.blocks_of(page) if block.runs):
        pytest.importorskip("nvidia.dali")
    monkeypatch.syspath_prepend(os.getcwd())

    if name in manual_files.WRITERS:
        manual_files.WRITERS[name]()
    if name == "recipes/remote-data":
        serve_from_bucket(request.getfixturevalue("bucket"), monkeypatch)
    if name == "recipes/fine-tuning" and include_slow:
        manual_files.write_tiny_gpt2()
    variables = {"model": manual_files.ReadersModel()} if name == "README" else {}

    with mock.patch.dict(FORMATS):  # one recipe adds a format
        manual.follow(page, variables, include_slow)


def test_every_recipe_has_something_that_runs():
    recipes = [page for page in manual.PAGES if page.parent.name in ("recipes", "tutorial")]
    assert recipes
    assert [page.name for page in recipes if not any(block.runs for block in manual.blocks_of(page))] == []


@pytest.mark.parametrize("shown", [["has 3 rows"], ["loss ... 2 rows"], ["loss 0.5", "has 2 rows"]], ids=str)
def test_output_that_the_command_does_not_print_is_noticed(shown):
    output = "has 2 rows\nloss 0.25\n"
    manual.assert_shown_in(output, ["has ... rows", "...", "loss 0.5"])
    with pytest.raises(AssertionError):
        manual.assert_shown_in(output, shown)
