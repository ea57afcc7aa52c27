"""Sphinx's settings for the manual. `make docs` builds it, and needs no network."""

import sys
from pathlib import Path

# Document this checkout, whichever batchloom is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import batchloom

project = "batchloom"
release = batchloom.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"  # in docstrings, `name` is code, as it is in Markdown
myst_heading_anchors = 3  # links to headings work as they do in a repository browser

autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False  # leaves out the hooks that Lightning documents
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"batchloom {release}"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]
