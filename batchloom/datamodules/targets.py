"""Data for predictions, which has the fields of training but for the targets."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from batchloom.errors import DataError, MissingField

Built = TypeVar("Built")


def without_absent_fields(build: Callable[[Any], Built], fields: Any) -> tuple[Built, list[str]]:
    """The dataset of those `fields` that the files have, and the keys of the others."""
    try:
        return build(fields), []
    except MissingField:
        if not isinstance(fields, Mapping | list):
            raise
        by_key = dict(fields) if isinstance(fields, Mapping) else {path: path for path in fields}
        absent = [key for key, field in by_key.items() if _is_absent(build, {key: field})]
        if len(absent) in (0, len(by_key)):
            raise
    return build({key: field for key, field in by_key.items() if key not in absent}), absent


def _is_absent(build: Callable[[Any], Any], field: dict[str, Any]) -> bool:
    try:
        build(field)
    except (DataError, ValueError) as error:  # some fields, such as attributes, make no dataset by themselves
        return isinstance(error, MissingField)
    return False
