"""Lets any Hydra app use batchloom's config groups.

Every Hydra app in the environment imports this module, so it must not import batchloom. Its folder has no
`__init__.py`, which would hide other packages' plugins.
"""

from importlib.util import find_spec
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class BatchloomSearchPathPlugin(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        spec = find_spec("batchloom")
        if spec is not None and spec.origin is not None:
            # Appended, so that the app's own config of the same name wins.
            search_path.append("batchloom", f"file://{Path(spec.origin).parent / 'conf'}")
