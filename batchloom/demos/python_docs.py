"""A corpus that comes with Python: the reference pages that `help()` shows."""

import tempfile
from pathlib import Path

from batchloom.datasets.language_model.tokenizing import write_tokens
from batchloom.io.writing import atomically


def write(target: str) -> None:
    """Tokenize the pages by characters, unless `target` is there already."""
    if Path(target).exists():
        return
    from pydoc_data.topics import topics

    # Many pages quote others whole, which would put validation text into training.
    paragraphs = dict.fromkeys(part for page in topics.values() for part in page.split("\n\n"))
    with tempfile.TemporaryDirectory() as folder, atomically(Path(target)) as temporary:
        text = Path(folder, "topics.txt")
        text.write_text("\n\n".join(paragraphs), encoding="utf-8")
        write_tokens([str(text)], temporary, val=0.05, test=0.05, quiet=True)
