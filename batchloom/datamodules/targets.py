"""Opening data for predictions, which has the fields of training but usually lacks the targets."""

from collections.abc import Callable, Mapping
from typing import Any

from batchloom.datasets.arrays import ArrayDataset
from batchloom.errors import DataError, MissingField


def build_without_absent_fields(build: Callable[[Any], ArrayDataset], fields: Any) -> tuple[ArrayDataset, list[str]]:
    """Call `build` with those `fields` that the files have. Returns the dataset, and the keys that were left out.

    If the files have none of the fields, the error for that is raised.
    """
    try:
        return build(fields), []
    except MissingField:
        if not isinstance(fields, Mapping | list):
            raise
        field_by_key = dict(fields) if isinstance(fields, Mapping) else {path: path for path in fields}
        absent_keys = [key for key, field in field_by_key.items() if _is_absent(build, key, field)]
        present_fields = {key: field for key, field in field_by_key.items() if key not in absent_keys}
        if not absent_keys or not present_fields:
            raise
    return build(present_fields), absent_keys


def _is_absent(build: Callable[[Any], ArrayDataset], key: str, field: Any) -> bool:
    try:
        build({key: field})
    except MissingField:
        return True
    except (DataError, ValueError):
        return False  # some fields, such as attributes, make no dataset by themselves
    return False
