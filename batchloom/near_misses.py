"""Refusing to assign a misspelt option, which would otherwise become an attribute that nothing reads."""

import difflib
from types import CodeType

_SIMILARITY = 0.8  # "batchsize" is 0.95 like "batch_size", and "train_set" 0.71 like "train"


def check_spelling(owner: object, name: str) -> None:
    """Raise `AttributeError` if `name` is new to this dataclass, and nearly that of one of its fields."""
    if name.startswith("_") or name in vars(owner) or any(name in vars(cls) for cls in type(owner).__mro__):
        return
    options = getattr(owner, "__dataclass_fields__", {})
    nearest = [] if name in options else difflib.get_close_matches(name.lower(), options, 1, _SIMILARITY)
    if nearest and not _is_named_by_class(type(owner), name):
        raise AttributeError(f"{type(owner).__name__} has no option {name!r}. Did you mean `{nearest[0]}`?")


def _is_named_by_class(owner: type, name: str) -> bool:
    """Whether the class declares the name, or its code uses it. A subclass may well have `transforms` of its own."""
    for cls in owner.__mro__:
        if cls.__module__.startswith("batchloom."):
            continue
        if name in vars(cls).get("__annotations__", ()):
            return True
        functions = [getattr(member, "fget", member) for member in vars(cls).values()]
        codes = [getattr(getattr(function, "__wrapped__", function), "__code__", None) for function in functions]
        if any(isinstance(code, CodeType) and name in code.co_names for code in codes):
            return True
    return False
