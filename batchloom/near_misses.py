"""Naming the option that was meant, where one is misspelt in a call or in an assignment."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from types import CodeType
from typing import TYPE_CHECKING, Any

_SIMILARITY = 0.8  # "batchsize" is 0.95 like "batch_size", and "train_set" 0.71 like "train"
_LOOSE_SIMILARITY = 0.7  # for a name that is wrong in any case

# Names that people bring from torch's DataLoader and from other DataModules: each with an option of ours
# that the advice presumes, and the advice.
_FOREIGN_OPTIONS = {
    "pin_memory": ("device", "Remove it: batches that go to a GPU are pinned anyway"),
    "pin_memory_device": ("device", "Set `device` instead"),
    "persistent_workers": ("num_workers", "Remove it: workers always stay between epochs"),
    "worker_init_fn": ("num_workers", "Remove it: the random generators are seeded for each sample"),
    "in_order": ("shuffle", "Remove it: batches always come in order"),
    "prefetch_factor": ("prefetch", "Set `prefetch`, the most batches that are made ahead"),
    "generator": ("seed", "Set `seed` instead"),
    "sampler": ("shuffle", "Ranks get their shares without one. For another order, set `shuffle` or `balance`"),
    "batch_sampler": ("bucket", "For batches of similar lengths, set `bucket`"),
    **dict.fromkeys(("data_dir", "path", "root"), ("train", "Give the files as `train`, `val` and `test`")),
    **dict.fromkeys(("val_split", "val_size", "val_fraction"), ("val", "Set `val` to the fraction, such as 0.1")),
    **dict.fromkeys(("test_split", "test_size", "test_fraction"), ("test", "Set `test` to the fraction, such as 0.1")),
    **dict.fromkeys(("columns", "keys", "variables", "features"), ("fields", "Name the arrays in `fields`")),
    **dict.fromkeys(("train", "val", "test"), ("source", "A dataset has one `source`. The DataModules have splits")),
    "batch_size": ("source", "It is an option of the Loader and the DataModules"),
    "shuffle": ("source", "It is an option of the Loader and the DataModules"),
    "transform": ("source", "It is an option of the Loader and the DataModules"),
}


class UnknownOption(TypeError, ValueError):
    """Python raises the first for an unknown keyword, and batchloom the second for any bad option."""


class KnownKeywords:
    """A base class whose subclasses answer an unknown keyword with the one that was meant."""

    if not TYPE_CHECKING:  # or type checkers would take this for the constructor

        def __new__(cls, *arguments, **keywords):
            known = _keywords_of(cls.__init__)
            for name in keywords if known is not None else ():
                if name not in known:
                    raise UnknownOption(f"{cls.__name__} has no option {name!r}. {advice_for(name, known)}")
            return super().__new__(cls)


@functools.lru_cache(maxsize=64)
def _keywords_of(constructor: Callable[..., Any]) -> dict[str, Any] | None:
    """The constructor's parameters by name, or None if it takes any keyword."""
    _, *parameters = inspect.signature(constructor, follow_wrapped=False).parameters.values()
    if constructor is object.__init__:
        return {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {parameter.name: parameter for parameter in parameters}


def advice_for(name: str, options: Collection[str]) -> str:
    """What to do about a name that is none of these options, as a sentence or two."""
    if advice := foreign_advice(name, options):
        return advice
    longer = [option for option in options if name in option.split("_")]  # `batch` is `batch_size`, not `patch`
    meant = min(longer, key=len) if longer else nearest(name, options)
    return f"Did you mean {meant!r}?" if meant else f"The options are: {', '.join(sorted(options)) or 'none'}."


def foreign_advice(name: str, options: Collection[str]) -> str | None:
    """For a name that other libraries have: which of these options takes its place."""
    replacement, advice = _FOREIGN_OPTIONS.get(name, (None, ""))
    return f"{advice}." if replacement in options else None


def nearest(name: str, names: Iterable[str], similarity: float = _LOOSE_SIMILARITY) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), list(names), 1, similarity)), None)


def check_spelling(owner: object, name: str) -> None:
    """Raise `AttributeError` if `name` is new to this dataclass, and nearly that of one of its fields."""
    if name.startswith("_") or name in vars(owner) or hasattr(type(owner), name):
        return
    options = getattr(owner, "__dataclass_fields__", {})
    meant = None if name in options else nearest(name, options, _SIMILARITY)
    if meant and not _is_named_by_class(type(owner), name):
        raise AttributeError(f"{type(owner).__name__} has no option {name!r}. Did you mean `{meant}`?")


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
