"""Whether this process can do without torch, whose import takes longer than all of `batchloom inspect`."""

import sys

_only_looks_at_files = False


def do_without_torch() -> None:
    """For a command that hands no dataset to torch. It counts only before the datasets are imported."""
    global _only_looks_at_files
    _only_looks_at_files = True


def needs_torch() -> bool:
    return not _only_looks_at_files or "torch" in sys.modules
