"""The libraries of the `audio` extra, imported only by the work that needs them."""

from importlib import import_module
from typing import Any

_PURPOSES = {
    "soundfile": "FLAC and Vorbis audio",
    "soxr": "Resampling audio",
    "scipy": "Augmenting audio",
}


def require(module: str) -> Any:
    """Import a module of one of these libraries, or raise an `ImportError` that says how to install it."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # soundfile raises OSError without libsndfile
        raise ImportError(
            f"{_PURPOSES[package]} needs {package}, which cannot be imported ({error}). "
            "Install the extra batchloom[audio], or `pip install soundfile soxr scipy`."
        ) from error
