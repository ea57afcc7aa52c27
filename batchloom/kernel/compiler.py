"""All that we use of Numba's insides, above all a cache of compiled code that replaces its own.

Numba's cache fails where no folder is writable, loads damaged files, misses edits to other files, and has an index that
processes overwrite for each other. Ours has one checked file for each signature, and no index.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, ccallback, compiler, registry, runtime, serialize
from numba.misc.appdirs import user_cache_dir

log = logging.getLogger("lightning.pytorch.batchloom.kernel")

_PACKAGE = Path(__file__).parent
_CONFIG: Any = numba.config  # whose names are made at run time
_DIGEST_BYTES = hashlib.sha256().digest_size


def dispatcher(function: Callable[..., Any], sources: bytes | None, **options: bool) -> Any:
    """`numba.njit`, cached if the digest of its `sources` is given."""
    made: Any = registry.CPUDispatcher(
        function, targetoptions={"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True, **options}
    )
    if sources is not None:
        made._cache = _CodeCache(function, sources)
    # Or it would be compiled again for each constant that it is called with.
    template_for = made.get_call_template
    made.get_call_template = lambda arguments, named: template_for(tuple(map(numba.types.unliteral, arguments)), named)
    return made


def callback(function: Callable[..., Any], sources: bytes) -> Any:
    """`numba.cfunc` for a function of integers."""
    arguments = (numba.intp,) * function.__code__.co_argcount
    result = numba.intp if function.__annotations__.get("return") in (int, "int") else numba.void
    made: Any = ccallback.CFunc(function, (arguments, result), locals={}, options={"error_model": "numpy"})
    made._cache = _CodeCache(function, sources)
    made.compile()
    return made


def type_of(function: Any) -> Any:
    """The type that a dispatcher or an intrinsic has in compiled code."""
    context = registry.cpu_target.typing_context
    context.refresh()
    return context.resolve_value_type(function)


def cache_folders() -> list[Path]:
    """Code is loaded from any of these, and saved in the first that is writable."""
    if _CONFIG.CACHE_DIR:
        return [Path(_CONFIG.CACHE_DIR, "batchloom")]
    return [_PACKAGE / "__pycache__", Path(user_cache_dir("numba", appauthor=False), "batchloom")]


class _CodeCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any], sources: bytes) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
        self._sources = sources

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder in cache_folders():
            with contextlib.suppress(OSError):
                saved = (folder / self._file_name(signature)).read_bytes()
                code = saved[_DIGEST_BYTES:]
                if saved[:_DIGEST_BYTES] == self._digest(code):
                    # Numba would import all its implementations here, which only compiling needs.
                    runtime.rtsys.initialize(context)
                    return compiler.CompileResult._rebuild(context, *pickle.loads(code))
        _announce()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            raise TypeError(f"{self._name} cannot be cached, as it holds an address. Pass that as an argument.")
        code = serialize.dumps(result._reduce())
        for folder in cache_folders():
            if _saved(folder / self._file_name(signature), self._digest(code) + code):
                return

    def _file_name(self, signature: Any) -> str:
        """Machines and environments that share a folder each have their own files."""
        cpu = registry.cpu_target.target_context.codegen().magic_tuple()
        versions = sys.version, numba.__version__, llvmlite.__version__
        settings = _CONFIG.BOUNDSCHECK, int(_CONFIG.OPT)
        key = repr((str(signature), cpu, versions, settings, str(_PACKAGE)))
        return f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc"

    def _digest(self, code: bytes) -> bytes:
        """It fails for a damaged file, and for one from other sources."""
        return hashlib.sha256(self._sources + code).digest()


def _saved(path: Path, content: bytes) -> bool:
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(content)
        os.replace(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
        return False
    return True


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


@functools.cache
def _announce() -> None:
    later = "Later runs reuse them."
    if not any(map(_is_writable, cache_folders())):
        later = "Set NUMBA_CACHE_DIR to a writable folder, so that later runs can reuse them."
    log.warning("batchloom is compiling its inner loops for this machine, which takes a few seconds. %s", later)
