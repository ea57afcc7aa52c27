"""Every public name is in the API reference, with a docstring whose example runs."""

import doctest
import re
from importlib import import_module
from pkgutil import resolve_name

import pytest
from support import ROOT
from support.manual import DOCS

from batchloom.loading.options import OPTION_NAMES


def exported_names():
    modules = ("batchloom", "batchloom.transforms", "batchloom.testing")
    return [f"{module}.{name}" for module in modules for name in import_module(module).__all__]


def configured_names():
    """The models and demos that a shipped config names. For a factory method, its class."""
    targets = set()
    for config in (ROOT / "batchloom" / "conf").rglob("*.yaml"):
        targets.update(re.findall(r"_target_: (batchloom\.(?:models|demos)\.\w+\.\w+)", config.read_text()))
    return sorted(targets)


PUBLIC_NAMES = [*exported_names(), *configured_names()]


def examples_of(name):
    """A doctest for each docstring with examples: the object's own, and those of its methods."""
    found = doctest.DocTestFinder().find(resolve_name(name), name, globs={})
    return [test for test in found if test.examples]


EXAMPLES = [test for name in [*PUBLIC_NAMES, "batchloom.pytorch_lightning"] for test in examples_of(name)]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_the_example_runs_in_an_empty_folder(example, in_tmp_path):
    if "dali" in "".join(step.source for step in example.examples).lower():
        pytest.importorskip("nvidia.dali")
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    result = runner.run(example, out=report.append)
    assert not result.failed, "".join(report)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_a_public_name_has_a_docstring_with_an_example(name):
    assert name in {example.name for example in EXAMPLES}


def test_every_public_name_is_on_a_reference_page():
    pages = "".join(page.read_text() for page in (DOCS / "reference" / "api").glob("*.md"))
    documented = re.findall(r"^\.\. auto\w+:: (\S+)", pages, re.MULTILINE)
    assert sorted(documented) == sorted(PUBLIC_NAMES)


def test_the_classes_for_pytorch_lightning_have_the_docstrings_of_those_that_they_mirror():
    mirrors = import_module("batchloom.pytorch_lightning")
    for name in mirrors.__all__:
        assert getattr(mirrors, name).__doc__ == resolve_name(f"batchloom.{name}").__doc__, name


def test_the_options_page_has_a_row_for_every_option():
    page = (DOCS / "reference" / "options.md").read_text()
    tables = page.split("## Splits")[0]
    assert sorted(re.findall(r"^\| `(\w+)` \|", tables, re.MULTILINE)) == sorted(OPTION_NAMES)
