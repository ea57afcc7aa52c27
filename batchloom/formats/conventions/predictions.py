"""A file of predictions also has arrays that describe them, which are no fields unless they are named."""

from batchloom.formats.container import Container
from batchloom.formats.conventions.metadata import Attributes

DESCRIPTION = "batchloom_description"  # the attribute that such an array has


def is_description(container: Container, path: str) -> bool:
    return container.format == "HDF5" and DESCRIPTION in Attributes(container, path)
