"""Reading `fields`: for each batch key, its arrays and what a sample takes of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from batchloom.datasets.arrays.selection import Index, parse_select
from batchloom.errors import check_choice, check_integer, listed

FIELD_KEYS = ("path", "stack_axis", "steps", "pad", "select", "static", "row_axis")
_MOST_STEPS = 2**24


@dataclass(frozen=True)
class FieldSpec:
    paths: tuple[str, ...]
    stack_axis: int | None = None  # None unless the paths were given as a list
    steps: int | tuple[int, ...] | None = None
    pad: str | float | None = None
    select: Index | None = None
    static: bool = False
    row_axis: tuple[int | None] | None = None  # in a tuple if the field has its own, which may be None

    @property
    def options(self) -> str:
        """All but the names of its arrays, as text for comparing. Empty for a plain path."""
        unnamed = replace(self, paths=("",) * len(self.paths))
        return "" if unnamed == FieldSpec(("",)) else repr(list(vars(unnamed).values()))

    def array_keys(self, key: str) -> list[str]:
        """The name of each of its arrays in a catalog."""
        return [key, *(f"{key} ({path_number})" for path_number in range(2, len(self.paths) + 1))]


def parse_specs(fields: Any, split: str) -> dict[str, FieldSpec] | None:
    """By batch key. None stands for every top-level array."""
    if fields is None:
        return None
    given = [fields] if isinstance(fields, str) else fields
    if isinstance(given, list) and all(isinstance(path, str) for path in given):
        given = {path: path for path in given}
    if not (isinstance(given, Mapping) and given):
        raise ValueError(f"fields={fields!r} must be a list of array paths, or a mapping of batch key to path.")
    specs = {}
    for key, value in given.items():
        try:
            specs[str(key)] = _parse_field(value if isinstance(value, Mapping) else {"path": value}, split)
        except ValueError as error:
            raise ValueError(f"fields[{key!r}]: {error}") from None
    return specs


def names_steps(*values: Any) -> bool:
    """Whether any field in these sources or `fields` has `steps`. It looks at no file."""
    for value in values:
        inner = list(value.values()) if isinstance(value, Mapping) else value if isinstance(value, list) else []
        if isinstance(value, Mapping) and "path" in value and value.get("steps") is not None:
            return True
        if names_steps(*(item for item in inner if isinstance(item, Mapping | list))):
            return True
    return False


def _parse_field(given: Mapping[str, Any], split: str) -> FieldSpec:
    unknown = [key for key in given if key not in FIELD_KEYS]
    if unknown:
        raise ValueError(f"it has the unknown key {listed(unknown)}. Its keys can be {listed(FIELD_KEYS)}.")
    path = given.get("path")
    paths: list[Any] = path if isinstance(path, list) else [path]
    if not (paths and all(isinstance(each, str) and each for each in paths)):
        raise ValueError(f"path={path!r} is not valid. Give the path of an array, or a list of them to stack.")
    stack_axis = given.get("stack_axis")
    check_integer("stack_axis", stack_axis, least=None, optional=True)
    if stack_axis is not None and not isinstance(path, list):
        raise ValueError("`stack_axis` places the axis of a stack. Give `path` as a list.")
    static = given.get("static") or False
    check_choice("static", static, (False, True))
    check_integer("row_axis", given.get("row_axis"), least=None, optional=True)
    if static and (given.get("steps") is not None or given.get("row_axis") is not None):
        raise ValueError("a static field is the same for every sample, so it has no `steps` or `row_axis`.")
    return FieldSpec(
        tuple(each.replace("{split}", split) for each in paths),
        int(stack_axis or 0) if isinstance(path, list) else None,
        _parse_steps(given.get("steps")),
        _parse_pad(given.get("pad")),
        None if given.get("select") is None else parse_select(given["select"]),
        static,
        (given["row_axis"],) if "row_axis" in given and not static else None,
    )


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _parse_steps(steps: Any) -> int | tuple[int, ...] | None:
    if steps is None:
        return None
    if _is_whole(steps):
        return int(steps)
    offsets = _range_of(steps) if isinstance(steps, str | slice) else steps
    if not isinstance(offsets, list | range) or not 0 < len(offsets) <= _MOST_STEPS or not all(map(_is_whole, offsets)):
        raise ValueError(
            f"steps={steps!r:.100} is not valid. Give an offset, a list of them, or a quoted slice with its end, "
            "like '0:100' or '-6:1'."
        )
    return tuple(map(int, offsets))


def _range_of(steps: str | slice) -> range | None:
    """Offsets are not counted from the end, so a slice means what `range` does."""
    bounds: list[Any]
    try:
        if isinstance(steps, slice):
            bounds = [steps.start, steps.stop, steps.step]
        else:
            bounds = [int(part) if part.strip() else None for part in steps.split(":")]
        if len(bounds) == 2:
            bounds.append(None)
        start, stop, step = bounds
        return range(start or 0, stop, 1 if step is None else step)
    except (ValueError, TypeError):
        return None


def _parse_pad(pad: Any) -> str | float | None:
    if pad is None or pad == "edge":
        return pad
    if not isinstance(pad, Real):
        raise ValueError(f"pad={pad!r} is not valid. Give 'edge' or a number.")
    if isinstance(pad, Integral):
        return int(pad)
    return int(float(pad)) if float(pad).is_integer() else float(pad)
