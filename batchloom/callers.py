"""Finding out who is calling.

Lightning, Fabric and OmegaConf tell a loader nothing of why they ask, and some of their questions need another
answer than a user's. The call stack is the only place that says which it is. Each use has a test with the real
library, and where no caller is recognised, the answer is the ordinary one.
"""

import sys
import traceback
from types import FrameType
from typing import Any

_LIGHTNING_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_called_from(module: str) -> bool:
    """Whether a function of this module is under way on this thread."""
    return any(module_of(frame) == module for frame, _ in traceback.walk_stack(sys._getframe(1)))


def lightning_argument(method: str, name: str) -> Any:
    """An argument of a Lightning method, like `Trainer._run`, that is under way on this thread. Else None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_qualname == method and module_of(frame).startswith(_LIGHTNING_PACKAGES):
            return frame.f_locals.get(name)
        frame = frame.f_back
    return None


def lightning_caller(class_name: str) -> Any:
    """The nearest object of this Lightning class that has a method under way on this thread, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if module_of(frame).startswith(_LIGHTNING_PACKAGES):
            owner = frame.f_locals.get("self")
            if any(base.__name__ == class_name for base in type(owner).__mro__):
                return owner
        frame = frame.f_back
    return None
