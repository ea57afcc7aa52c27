"""Lets any Hydra app use batchloom's config groups, and keeps them out of the way of apps that do not.

Every Hydra app in the environment imports this module, so it must not import batchloom. Its folder has no
`__init__.py`, which would hide other packages' plugins.

Hydra asks a config source only for a name. What else is on the search path, and which override the question is
about, is read from the calling frames. Where those are not as expected, the source is an ordinary folder.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any

from hydra._internal.core_plugins import file_config_source
from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

_SWITCH = "BATCHLOOM_HYDRA_PLUGIN"  # "0" turns the plugin off, and "all" offers every group
_BASE_CONFIG = "batchloom_base"  # an app that includes it has asked for every group
_OPEN_TO_ALL = ("datamodule", "experiment", "model", "trainer", "batchloom_base", "batchloom_train")  # never add one
_LOOKUPS = ("_find_object_source", "group_exists")  # they only pass a question on


class BatchloomSearchPathPlugin(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if os.environ.get(_SWITCH, "").lower() in ("0", "off", "false", "no"):
            return
        spec = find_spec("batchloom")
        if spec is not None and spec.origin is not None:
            search_path.append("batchloom", f"batchloom://{Path(spec.origin).parent / 'conf'}")


class BatchloomConfigSource(file_config_source.FileConfigSource):
    """batchloom's folder of configs, which gives way to all that an app has of its own."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._asked_for_all = os.environ.get(_SWITCH) == "all"  # Hydra copies a source for each composition

    @staticmethod
    def scheme() -> str:
        return "batchloom"

    def load_config(self, config_path: str) -> Any:
        if config_path.removesuffix(".yaml") == _BASE_CONFIG:
            self._asked_for_all = True
        return super().load_config(config_path)

    def is_config(self, config_path: str) -> bool:
        if not (self._offers(config_path) and super().is_config(config_path)):
            return False
        return not any(source.is_config(config_path) for source in self._other_sources())

    def is_group(self, config_path: str) -> bool:
        if not super().is_group(config_path):
            return False
        asker = next((frame for frame in _hydra_frames() if frame.f_code.co_name not in _LOOKUPS), None)
        if asker is None or asker.f_back is None or asker.f_code.co_qualname != "Overrides.__init__":
            return self._offers(config_path)
        if "config_name" not in asker.f_back.f_locals or not {"override", "repo"} <= asker.f_locals.keys():
            return self._offers(config_path)
        return self._chooses_from_group(asker.f_back.f_locals["config_name"], asker)

    def list(self, config_path: str, results_filter: Any) -> Any:
        """`--help` and `model=glob(*)` have only the app's own choices in a group of the app's own."""
        apps_own = config_path and any(source.is_group(config_path) for source in self._other_sources())
        return [] if apps_own and not self._asked_for_all else super().list(config_path, results_filter)

    def _offers(self, config_path: str) -> bool:
        top = config_path.split("/")[0].removesuffix(".yaml")
        return self._asked_for_all or not top or top in _OPEN_TO_ALL

    def _other_sources(self) -> Any:
        for frame in _hydra_frames():
            sources = getattr(frame.f_locals.get("self"), "sources", None)
            if sources is not None and self in sources:
                return [source for source in sources if not isinstance(source, type(self))]
        return []

    def _chooses_from_group(self, config_name: str | None, frame: FrameType) -> bool:
        """Whether the override that is being parsed means our group, and not a plain key of that name."""
        override = frame.f_locals["override"]
        repository = frame.f_locals["repo"]
        group = override.key_or_group
        if override.package is not None:  # only groups have one
            return True
        others = [
            other
            for other in frame.f_locals["overrides_list"]
            if other is not override and (other.key_or_group != group or other.is_add())
        ]
        if _defaults_have(group, repository, config_name, others):
            return True
        if not override.is_add():
            return False
        value = override.value()
        choices = value if isinstance(value, list) else [value]
        return bool(choices) and all(self.is_config(f"{group}/{choice}") for choice in choices)


def _hydra_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("hydra._internal."):
            yield frame
        frame = frame.f_back


def _defaults_have(group: str, repository: Any, config_name: str | None, overrides_list: Any) -> bool:
    """Whether the app's defaults name the group, at any depth. Hydra itself is asked, with the other overrides."""
    from hydra._internal.defaults_list import Overrides, _create_defaults_list
    from hydra.errors import HydraException

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real composition gives them
            overrides = Overrides(repo=repository, overrides_list=overrides_list)
            _create_defaults_list(repository, config_name, overrides, prepend_hydra=True, skip_missing=True)
    except HydraException:
        return True  # the default may be a missing config that the override replaces; else Hydra reports the fault
    return group in overrides.known_choices
