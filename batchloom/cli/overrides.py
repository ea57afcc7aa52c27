"""Paths in the commands that we print for people to paste."""

import glob
import os
import re
import shlex
from pathlib import Path

_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./-]*\.(h5|hdf5)")


def path_override(key: str, path: Path) -> str:
    """`key=path`, so that the shell, Hydra and then a DataModule each leave the path as it is."""
    from hydra.core.override_parser.types import Quote, QuotedString  # slow to import

    text = str(path)
    if "${" in text or "{split}" in text:
        # No escape survives both Hydra and a source. A pattern that matches only this file needs none.
        text = re.sub(r"\{", "[{]", glob.escape(text))
    if text.startswith("~") or text == "???":  # a home folder, or Hydra's missing value
        text = os.path.join(os.curdir, text)
    if not _PLAIN_PATH.fullmatch(text):
        text = QuotedString(text, Quote.double).with_quotes()
    return shlex.quote(f"{key}={text}")
