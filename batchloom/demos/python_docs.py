"""A corpus that comes with Python: the reference pages that `help()` shows."""

import tempfile
from pathlib import Path

from batchloom.config_values import launch_path
from batchloom.storage.writing import atomically
from batchloom.tokenizing import write_tokens

_HELD_OUT_FRACTION = 0.05  # of the text, for each of `val` and `test`


def write(target: str) -> None:
    """Write Python's reference pages as a token file, with one token for each character.

    Args:
        target: The HDF5 file to write, with the splits `train`, `val` and `test`. If it exists, it is left as it is.

    Example:
        >>> import h5py
        >>> from batchloom.demos import python_docs
        >>> python_docs.write("docs.h5")
        >>> with h5py.File("docs.h5") as file:
        ...     {"train", "val", "test"} <= set(file)
        True
    """
    path = launch_path(target)
    if path.exists():
        return

    from pydoc_data.topics import topics  # large, so imported only when it is needed

    paragraphs = []
    for page in topics.values():
        paragraphs += page.split("\n\n")
    # Many pages quote others whole, which would put validation text into training.
    distinct_paragraphs = dict.fromkeys(paragraphs)

    with tempfile.TemporaryDirectory() as folder, atomically(path) as temporary:
        text_path = Path(folder, "topics.txt")
        text_path.write_text("\n\n".join(distinct_paragraphs), encoding="utf-8")
        write_tokens([str(text_path)], temporary, val=_HELD_OUT_FRACTION, test=_HELD_OUT_FRACTION, quiet=True)
