"""One idea has one name, so a search for a class finds one definition."""

import ast
from collections import defaultdict

from support import ROOT

PACKAGE = ROOT / "batchloom"
MIRRORS = PACKAGE / "pytorch_lightning.py"  # the public classes again, for Lightning's separate package


def test_no_two_classes_share_a_name():
    definitions = defaultdict(list)
    for path in sorted(PACKAGE.rglob("*.py")):
        if path == MIRRORS:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                definitions[node.name.lstrip("_")].append(f"{path.relative_to(ROOT)}:{node.lineno}")

    assert "Loader" in definitions
    assert {name: places for name, places in definitions.items() if len(places) > 1} == {}
