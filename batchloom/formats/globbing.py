"""Globs on a local disk, where brackets may also be part of a name."""

import glob
import os


def glob_local(pattern: str) -> list[str]:
    """The paths that an absolute pattern matches, in no order. `**` matches any depth of folders."""
    # The folders at the start that exist are meant literally, even with brackets in their names.
    root = pattern
    rest = ""
    while not os.path.isdir(root):
        root, name = os.path.split(root)
        rest = os.path.join(name, rest) if rest else name

    matches = glob.glob(rest, root_dir=root, recursive=True)
    if not matches:  # where brackets match nothing as a set of characters, they may be part of the names
        matches = glob.glob(rest.replace("[", "[[]"), root_dir=root, recursive=True)
    return [os.path.join(root, match) for match in set(matches)]
