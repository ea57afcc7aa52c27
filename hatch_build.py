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
    """Compiles the kernel into the checkout for an editable install, and into a temporary folder for a wheel."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._build_folder = tempfile.TemporaryDirectory()
        if version == "editable":
            self._compile(Path(self.root, LIBRARY))
            return

        library = Path(self._build_folder.name, LIBRARY)
        if self._compile(library):
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(library)] = LIBRARY
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{platform}"  # it is called through ctypes, by any Python

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._build_folder.cleanup()

    def _compile(self, library: Path) -> bool:
        """Compile the kernel to this path, and return whether it is there."""
        library.parent.mkdir(parents=True, exist_ok=True)
        library.unlink(missing_ok=True)  # never leave a stale one, or overwrite one that is in use

        compiler = shlex.split(os.environ.get("CC") or "cc")
        sources = sorted(Path(self.root, LIBRARY).parent.glob("*.c"))
        try:
            subprocess.run([*compiler, *FLAGS, *sources, "-o", library], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The kernel was not built, so batchloom will read with NumPy: {error}")
        return library.exists()
