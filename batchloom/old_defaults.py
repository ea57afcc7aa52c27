"""Reading data as a checkpoint was trained, if it is from before the defaults in CHANGELOG.md changed.

A DataModule that is given such a checkpoint builds its datasets inside `using_old_defaults`.
`git grep old_defaults` finds each place where that makes a difference.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_apply: ContextVar[bool] = ContextVar("old_defaults", default=False)


def old_defaults() -> bool:
    return _apply.get()


@contextlib.contextmanager
def using_old_defaults(apply: bool) -> Iterator[None]:
    token = _apply.set(apply)
    try:
        yield
    finally:
        _apply.reset(token)
