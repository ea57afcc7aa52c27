"""Which files a dataset reads."""

from typing import Any

from batchloom.storage.files import File


def files_of(dataset: Any) -> list[File]:
    """Each once, in the order of the rows and as it was when it was opened. Users' own datasets have none."""
    columns = getattr(dataset, "columns", ())
    return list(dict.fromkeys(array.file for column in columns for array in column.arrays))
