"""The one exception of our own, and the checks and wording that errors share."""

from collections.abc import Iterable, Sequence
from itertools import islice
from numbers import Integral
from typing import TypeGuard


class DataError(Exception):
    """The data is missing, damaged or not what the options say. Bad options raise `ValueError`.

    The message names the file, the field and the remedy.

    Attributes:
        file: The path or URL of the file, or None if it is not known.
        field: The name of the array in that file, or None.
        rows: The `range` of its rows that cannot be read, or None.

    Example:
        >>> import numpy as np
        >>> from batchloom import DataError, NPZDataset
        >>> np.savez("table.npz", x=np.zeros(3))
        >>> try:
        ...     NPZDataset("table.npz", fields=["y"])
        ... except DataError as error:
        ...     print(error.file.endswith("table.npz"), error.field)
        True y
    """

    def __init__(
        self, *message: object, file: str | None = None, field: str | None = None, rows: range | None = None
    ) -> None:
        super().__init__(*message)
        self.file = file
        self.field = field
        self.rows = rows


class MissingField(DataError):
    """A file has nothing under the name of a field."""


class DamagedRows(DataError):
    """The bytes of some rows were read, and are wrong. They will be wrong on every rank and in every run."""


class StorageUnavailable(DataError):
    """The storage does not give the bytes. What could be retried has been, so reading again is of no use."""


def listed(names: Iterable[object], most: int = 30) -> str:
    """Names for a message. They come from files, so they are quoted with control codes escaped."""
    shown = [repr(name) for name in islice(names, most + 1)]
    if not shown:
        return "none"
    if len(shown) > most:
        shown[most] = "..."
    return ", ".join(shown)


def check_integer(name: str, value: object, least: int | None = 1, optional: bool = False) -> None:
    """Raise unless the option `name` is a whole number, of `least` or more if that is given."""
    if value is None and optional:
        return
    if is_integer(value) and (least is None or int(value) >= least):
        return
    bound = "" if least is None else f", {least} or more"
    raise ValueError(f"{name}={value!r} is not valid. Give a whole number{bound}.")


def is_integer(value: object) -> TypeGuard[Integral]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise unless the option `name` is one of the choices. Only text is compared by value, so 1 is not True."""
    is_choice = value in choices if isinstance(value, str) else any(value is choice for choice in choices)
    if not is_choice:
        raise ValueError(f"{name}={value!r} is not valid. Choose from {listed(choices)}.")
