"""Lets any Hydra app use batchloom's config groups, and keeps them out of the way of apps that do not.

Every Hydra app in the environment imports this module, so it must not import batchloom. Its folder has no
`__init__.py`, which would hide other packages' plugins.

Hydra gives a config source only the name that it is looking for. The source also needs to know what else is on the
search path, and which override is being parsed, so it reads both from Hydra's frames on the call stack. Where those
frames are not as expected, it behaves as an ordinary folder of configs.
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

_ENVIRONMENT_VARIABLE = "BATCHLOOM_HYDRA_PLUGIN"  # "0" turns the plugin off, and "all" offers every group
_OFF_VALUES = ("0", "off", "false", "no")
_BASE_CONFIG = "batchloom_base"  # an app that includes it has asked for every group

# The groups and configs that every app sees. Never add one: a new name could change how existing apps compose.
_OFFERED_TO_EVERY_APP = ("datamodule", "experiment", "model", "trainer", "batchloom_base", "batchloom_train")

# Hydra's functions that only pass a lookup on to the sources. The frame of interest is that of their caller.
_FORWARDING_FUNCTIONS = ("_find_object_source", "group_exists")


class BatchloomSearchPathPlugin(SearchPathPlugin):
    """Appends batchloom's folder of configs to Hydra's search path, to be read by `BatchloomConfigSource`."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if os.environ.get(_ENVIRONMENT_VARIABLE, "").lower() in _OFF_VALUES:
            return

        spec = find_spec("batchloom")
        if spec is not None and spec.origin is not None:
            config_folder = Path(spec.origin).parent / "conf"
            search_path.append("batchloom", f"batchloom://{config_folder}")


class BatchloomConfigSource(file_config_source.FileConfigSource):
    """batchloom's folder of configs. An app's own configs and keys take precedence over everything in it."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        # Hydra copies a source for each composition, so a change to this lasts for only one.
        self._offers_all_groups = os.environ.get(_ENVIRONMENT_VARIABLE) == "all"

    @staticmethod
    def scheme() -> str:
        return "batchloom"

    def load_config(self, config_path: str) -> Any:
        if config_path.removesuffix(".yaml") == _BASE_CONFIG:
            self._offers_all_groups = True
        return super().load_config(config_path)

    def is_config(self, config_path: str) -> bool:
        """Whether batchloom offers this config, and no other source has one of the same name."""
        if not (self._offers(config_path) and super().is_config(config_path)):
            return False
        return not any(source.is_config(config_path) for source in self._other_sources())

    def is_group(self, config_path: str) -> bool:
        """Whether batchloom offers this group.

        Hydra also asks this to decide if an override like `model=small` chooses from a group or sets a plain key.
        The answer must then be False in an app that has a plain key of that name.
        """
        if not super().is_group(config_path):
            return False

        frame = _override_parsing_frame()
        if frame is None:
            return self._offers(config_path)
        return self._override_chooses_from_group(frame)

    def list(self, config_path: str, results_filter: Any) -> Any:
        """The choices for `--help` and `model=glob(*)`. A group that the app has too shows only the app's choices."""
        is_root = not config_path
        if is_root or self._offers_all_groups:
            return super().list(config_path, results_filter)

        app_has_group = any(source.is_group(config_path) for source in self._other_sources())
        return [] if app_has_group else super().list(config_path, results_filter)

    def _offers(self, config_path: str) -> bool:
        top_level_name = config_path.split("/")[0].removesuffix(".yaml")
        is_root = not top_level_name
        return self._offers_all_groups or is_root or top_level_name in _OFFERED_TO_EVERY_APP

    def _other_sources(self) -> Any:
        """The sources on the search path that are not batchloom's, from the repository that is calling."""
        for frame in _hydra_frames():
            sources = getattr(frame.f_locals.get("self"), "sources", None)
            if sources is not None and self in sources:
                return [source for source in sources if not isinstance(source, type(self))]
        return []

    def _override_chooses_from_group(self, frame: FrameType) -> bool:
        """Whether the override that `frame` is parsing means batchloom's group, and not a plain key of that name."""
        override = frame.f_locals["override"]
        group = override.key_or_group
        if override.package is not None:  # only the override of a group has a package
            return True

        # Leave out this override, and any others that change or delete the same name.
        other_overrides = []
        for other in frame.f_locals["overrides_list"]:
            changes_same_name = other.key_or_group == group and not other.is_add()
            if other is not override and not changes_same_name:
                other_overrides.append(other)

        assert frame.f_back is not None
        config_name = frame.f_back.f_locals["config_name"]
        if _defaults_have_group(group, frame.f_locals["repo"], config_name, other_overrides):
            return True
        if not override.is_add():
            return False

        # `+model=lstm` adds the group if batchloom has such a config, and otherwise a plain key.
        value = override.value()
        choices = value if isinstance(value, list) else [value]
        return bool(choices) and all(self.is_config(f"{group}/{choice}") for choice in choices)


def _override_parsing_frame() -> FrameType | None:
    """The frame of Hydra's `Overrides.__init__`, if the lookup comes from there and it has the expected variables."""
    callers = (frame for frame in _hydra_frames() if frame.f_code.co_name not in _FORWARDING_FUNCTIONS)
    frame = next(callers, None)
    if frame is None or frame.f_code.co_qualname != "Overrides.__init__":
        return None
    if "override" not in frame.f_locals or "repo" not in frame.f_locals:
        return None
    if frame.f_back is None or "config_name" not in frame.f_back.f_locals:
        return None
    return frame


def _hydra_frames() -> Iterator[FrameType]:
    """The frames of Hydra's internals on the call stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("hydra._internal."):
            yield frame
        frame = frame.f_back


def _defaults_have_group(group: str, repository: Any, config_name: str | None, overrides_list: Any) -> bool:
    """Whether the app's defaults name the group, at any depth. Hydra itself is asked, with the other overrides."""
    from hydra._internal.defaults_list import Overrides, _create_defaults_list
    from hydra.errors import HydraException

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real composition will give the same warnings
            overrides = Overrides(repo=repository, overrides_list=overrides_list)
            _create_defaults_list(repository, config_name, overrides, prepend_hydra=True, skip_missing=True)
    except HydraException:
        # The default may be a missing config that the override replaces. Any other fault, Hydra will report itself.
        return True
    return group in overrides.known_choices
