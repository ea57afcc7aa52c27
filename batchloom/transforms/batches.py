"""The fields of a batch, whatever its form, and those among them whose samples are still apart."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch


class Mixed(list[torch.Tensor]):
    """The samples of a field, which may differ in shape, on their way through the transforms. Users never get one.

    Attributes:
        ragged: What becomes of them if nothing gives them one size: "pad", "list", or None for an error.
        cause: The transform that made them, for that error.
    """

    def __init__(self, samples: Iterable[torch.Tensor] = (), ragged: str | None = None, cause: str = "") -> None:
        super().__init__(samples)
        self.ragged = ragged
        self.cause = cause


def fields_of(batch: Any) -> dict[Any, Any] | None:
    """A new dict of the fields of a batch or a sample, if it has any. The keys of a tuple's are their positions."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, list | tuple) and not isinstance(batch, Mixed):
        return dict(enumerate(batch))
    return None


def batch_as_dict(batch: Any, step: object) -> dict[Any, Any]:
    """The fields for `step` to work on."""
    fields = fields_of(batch)
    if fields is None:
        kind = "Tensor" if isinstance(batch, Mixed) else type(batch).__name__
        raise ValueError(f"{step} needs batches that are dicts or tuples, but they are {kind}.")
    return fields


def rebuild_batch(fields: dict[Any, Any], like: Any) -> Any:
    """Undo `fields_of`."""
    if isinstance(like, Mapping):
        return fields
    if hasattr(like, "_make"):  # a named tuple
        return like._make(fields.values())
    if isinstance(like, tuple):
        return tuple(fields.values())
    return list(fields.values())
