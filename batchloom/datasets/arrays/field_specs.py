"""Parsing `fields`: for each batch key, its arrays and what a sample takes of them. No file is opened here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from batchloom.config_values import with_split_name
from batchloom.datasets.arrays.selection import Index, parse_select, parse_slice
from batchloom.errors import check_choice, check_integer, is_integer, listed

FIELD_KEYS = ("path", "stack_axis", "steps", "pad", "select", "static", "row_axis")
_MAX_STEPS = 2**24  # every offset is held in memory, so a mistyped slice is refused


@dataclass(frozen=True)
class FieldSpec:
    """One entry of `fields`. A dataset's identity holds these values in this order, by way of `options`."""

    paths: tuple[str, ...]
    stack_axis: int | None = None  # None unless the paths were given as a list
    steps: int | tuple[int, ...] | None = None  # offsets from the sample's step; a single number adds no axis
    pad: str | float | None = None  # "edge", or a number
    select: Index | None = None
    static: bool = False  # whether its whole array is the value of every row
    row_axis: tuple[int | None] | None = None  # None for the dataset's; its own is in a tuple, as it may be None too

    @property
    def options(self) -> str:
        """All but the names of its arrays, as text for comparing. Empty for a plain path."""
        unnamed = replace(self, paths=("",) * len(self.paths))
        if unnamed == FieldSpec(paths=("",)):
            return ""
        return repr(list(vars(unnamed).values()))

    @property
    def pad_number(self) -> float | None:
        """`pad`, if it is a number."""
        return self.pad if isinstance(self.pad, int | float) else None

    def without_steps(self) -> "FieldSpec":
        return replace(self, steps=None, pad=None)

    def catalog_names(self, key: str) -> list[str]:
        """The name of each of its paths in a catalog: `x`, `x (2)`, `x (3)` and so on."""
        further = [f"{key} ({number})" for number in range(2, len(self.paths) + 1)]
        return [key, *further]


def parse_specs(fields: Any, split: str) -> dict[str, FieldSpec] | None:
    """The spec of each batch key, from a path, a list of paths or a mapping. None stays None: every top-level array."""
    if fields is None:
        return None
    entries = [fields] if isinstance(fields, str) else fields
    if isinstance(entries, list) and all(isinstance(path, str) for path in entries):
        entries = {path: path for path in entries}
    if not (isinstance(entries, Mapping) and entries):
        raise ValueError(f"fields={fields!r} must be a list of array paths, or a mapping of batch key to path.")

    specs = {}
    for key, entry in entries.items():
        options = entry if isinstance(entry, Mapping) else {"path": entry}
        try:
            specs[str(key)] = _parse_field(options, split)
        except ValueError as error:
            raise ValueError(f"fields[{key!r}]: {error}") from None
    return specs


def paths_of(specs: Mapping[str, FieldSpec]) -> dict[str, str]:
    """The path under each catalog name of these fields."""
    paths: dict[str, str] = {}
    for key, spec in specs.items():
        paths.update(zip(spec.catalog_names(key), spec.paths, strict=True))
    return paths


def parse_fields(fields: Any, split: str) -> dict[str, str] | None:
    """The path of each array that `fields` names, without the options."""
    specs = parse_specs(fields, split)
    return None if specs is None else paths_of(specs)


def uses_steps(*values: Any) -> bool:
    """Whether any field has `steps`, at any depth of these unparsed sources or `fields`."""
    return any(map(_has_steps, values))


def _has_steps(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_steps, value))
    if not isinstance(value, Mapping):
        return False
    if "path" in value and value.get("steps") is not None:
        return True
    return any(map(_has_steps, value.values()))


def _parse_field(options: Mapping[str, Any], split: str) -> FieldSpec:
    unknown = [key for key in options if key not in FIELD_KEYS]
    if unknown:
        raise ValueError(f"it has the unknown key {listed(unknown)}. Its keys can be {listed(FIELD_KEYS)}.")

    paths = _parse_paths(options.get("path"), split)
    stack_axis = _parse_stack_axis(options.get("stack_axis"), is_stack=isinstance(options["path"], list))

    static = options.get("static")
    if not static:
        static = False
    check_choice("static", static, (False, True))

    row_axis = options.get("row_axis")
    check_integer("row_axis", row_axis, least=None, optional=True)
    if static and (options.get("steps") is not None or row_axis is not None):
        raise ValueError("a static field is the same for every sample, so it has no `steps` or `row_axis`.")
    has_own_row_axis = "row_axis" in options and not static

    select = options.get("select")
    return FieldSpec(
        paths=paths,
        stack_axis=stack_axis,
        steps=_parse_steps(options.get("steps")),
        pad=_parse_pad(options.get("pad")),
        select=None if select is None else parse_select(select),
        static=static,
        row_axis=(row_axis,) if has_own_row_axis else None,
    )


def _parse_paths(value: Any, split: str) -> tuple[str, ...]:
    paths = value if isinstance(value, list) else [value]
    if not (paths and all(isinstance(path, str) and path for path in paths)):
        raise ValueError(f"path={value!r} is not valid. Give the path of an array, or a list of them to stack.")
    return tuple(with_split_name(path, split) for path in paths)


def _parse_stack_axis(stack_axis: Any, is_stack: bool) -> int | None:
    check_integer("stack_axis", stack_axis, least=None, optional=True)
    if is_stack:
        return 0 if stack_axis is None else int(stack_axis)
    if stack_axis is not None:
        raise ValueError("`stack_axis` places the axis of a stack. Give `path` as a list.")
    return None


def _parse_steps(steps: Any) -> int | tuple[int, ...] | None:
    if steps is None:
        return None
    if is_integer(steps):
        return int(steps)

    offsets = _slice_as_range(steps) if isinstance(steps, str | slice) else steps
    is_valid = isinstance(offsets, list | range) and 0 < len(offsets) <= _MAX_STEPS and all(map(is_integer, offsets))
    if not is_valid:
        raise ValueError(
            f"steps={steps!r:.100} is not valid. Give an offset, a list of them, or a quoted slice with its end, "
            "like '0:100' or '-6:1'."
        )
    return tuple(map(int, offsets))


def _slice_as_range(steps: str | slice) -> Any:
    """The offsets of a slice, or None if it is malformed. Negative ones lie before the sample, not at an end."""
    try:
        bounds = parse_slice(steps) if isinstance(steps, str) else steps
        start = 0 if bounds.start is None else bounds.start
        step = 1 if bounds.step is None else bounds.step
        return range(start, bounds.stop, step)
    except (ValueError, TypeError):
        return None


def _parse_pad(pad: Any) -> str | float | None:
    """A whole number becomes an `int`, so that it also suits a field of integers."""
    if pad is None or pad == "edge":
        return pad
    if not isinstance(pad, Real):
        raise ValueError(f"pad={pad!r} is not valid. Give 'edge' or a number.")
    if isinstance(pad, Integral):
        return int(pad)
    number = float(pad)
    return int(number) if number.is_integer() else number
