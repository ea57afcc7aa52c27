"""The one exception of our own, and the checks and wording that errors share."""

from collections.abc import Iterable, Sequence
from itertools import islice
from numbers import Integral


class DataError(Exception):
    """The data is missing, damaged or not what the options say. Bad options raise `ValueError`.

    `file`, `field` and `rows` say where. Each is None if it is not known.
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

    @classmethod
    def like(cls, error: DataError) -> "MissingField":
        return cls(*error.args, file=error.file, field=error.field)


class DamagedRows(DataError):
    """The bytes of some rows were read, and are wrong. They will be wrong on every rank and in every run."""


class StorageUnavailable(DataError):
    """The storage does not give the bytes. What could be retried has been, so reading again is of no use."""


def listed(names: Iterable[object], most: int = 30) -> str:
    """Names for a message. They come from files, so they are quoted with control codes escaped."""
    shown = [repr(name) for name in islice(names, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "") or "none"


def check_integer(name: str, value: object, least: int | None = 1, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or (least is not None and int(value) < least):
        bound = "" if least is None else f", {least} or more"
        raise ValueError(f"{name}={value!r} is not valid. Give a whole number{bound}.")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        raise ValueError(f"{name}={value!r} is not valid. Choose from {listed(choices)}.")
