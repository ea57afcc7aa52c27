"""Builds the kernel for a wheel or an editable install. Where that fails, the install goes on without it."""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "batchloom/kernel/libkernel.so"
# For no particular CPU, since a wheel or a shared environment may run on another.
FLAGS = ["-std=c11", "-O3", "-shared", "-fPIC", "-fvisibility=hidden"]


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        editable = version == "editable"
        library = Path(self.root if editable else self._folder.name, LIBRARY)
        if self._compile(library) and not editable:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(library)] = LIBRARY
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{platform}"  # it is called through ctypes, by any Python

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()

    def _compile(self, library: Path) -> bool:
        library.parent.mkdir(parents=True, exist_ok=True)
        library.unlink(missing_ok=True)  # never leave a stale one, or overwrite one that is in use
        compiler = shlex.split(os.environ.get("CC") or "cc")
        sources = sorted(Path(self.root, LIBRARY).parent.glob("*.c"))
        try:
            subprocess.run([*compiler, *FLAGS, *sources, "-o", library], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The kernel was not built, so batchloom will read with NumPy: {error}")
        return library.exists()
