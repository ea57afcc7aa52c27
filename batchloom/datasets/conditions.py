"""A source's `where`: conditions on rows. They are parsed, never evaluated."""

import operator
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.errors import listed

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt,
}  # fmt: skip
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"',\[\]()<>=!&|][^"',\[\]()<>=!&|]*?)"""
_CONDITION = re.compile(
    rf"""\s*(?P<name>[^\s<>=!()][^<>=!]*?)
    (?: \s*(?P<comparison><=|>=|==|!=|<|>)\s*(?P<value>{_VALUE})
      | \s+(?P<membership>not\s+in|in)\s*\[(?P<values>\s*{_VALUE}\s*(?:,\s*{_VALUE}\s*)*,?\s*)\]
      | \s+is\s+finite
    )\s*""",
    re.VERBOSE,
)
_LISTED_VALUE = re.compile(rf"\s*({_VALUE})\s*(?:,|$)")
_CONNECTIVE = re.compile(r"\s(and|or)\s")
_TRUTHS = {"true": 1, "false": 0}


class UnfitCondition(Exception):
    """Why a condition does not suit its field."""


@dataclass(frozen=True)
class Condition:
    text: str
    name: str  # a field's key or path
    test: str  # a comparison, "in", "not in" or "is finite"
    operands: tuple[str, ...] = ()

    def holds(self, values: np.ndarray) -> np.ndarray:
        """For each row of numbers or of `str`."""
        values = values.reshape(len(values), -1)
        numeric = values.dtype.kind in "biuf"
        if self.test == "is finite":
            if values.dtype.kind not in "biufc":
                raise UnfitCondition("it holds no numbers")
            return np.isfinite(values).all(1)
        if values.shape[1] != 1:
            raise UnfitCondition(f"each row has {values.shape[1]} values. Name a field with one, as `select` can make")
        operands = [_number(operand) for operand in self.operands] if numeric else self.operands
        if self.test in _COMPARISONS:
            if not numeric:
                raise UnfitCondition("it holds text, which has no order. Use ==, !=, in or not in")
            return _COMPARISONS[self.test](values[:, 0], operands[0])
        found = np.logical_or.reduce([values[:, 0] == operand for operand in operands])
        return found if self.test == "in" else ~found

    def holds_for_codes(self, codes: np.ndarray, names: Sequence[Any]) -> np.ndarray:
        """For categories, which are compared by their names. A missing one equals nothing."""
        if self.test == "is finite":
            return codes.reshape(len(codes), -1).min(1) >= 0
        if codes.size != len(codes):
            raise UnfitCondition(
                f"each row has {codes.size // len(codes)} values. Name a field with one, as `select` can make"
            )
        named = np.array([code for code, name in enumerate(names) if name is not None], np.int64)
        by_code = np.full(len(names) + 1, self.test == "not in")
        by_code[named] = self.holds(np.array([names[code] for code in named]))
        codes = codes.reshape(-1).astype(np.int64)
        return by_code[np.where((codes >= 0) & (codes < len(names)), codes, -1)]

    def warn_of_unknown_names(self, names: Sequence[Any], place: object) -> None:
        if all(isinstance(name, str | None) for name in names):
            unknown = [operand for operand in self.operands if operand not in names]
            if unknown:
                warnings.warn(
                    f"{place}: where={self.text!r} names {listed(unknown)}, but the categories are {listed(names)}.",
                    stacklevel=2,
                )


def parse_where(where: Any) -> list[Condition]:
    texts = where if isinstance(where, list) else [] if where is None else [where]
    return [_parse_condition(text) for text in texts]


def _parse_condition(text: Any) -> Condition:
    match = _CONDITION.fullmatch(text) if isinstance(text, str) else None
    if match is None or _CONNECTIVE.search(re.sub(r""""[^"]*"|'[^']*'""", "", text)):
        raise ValueError(
            f"where={text!r:.200} is not valid. Give a condition like 'pt > 20000', 'tissue in [lung, liver]' or "
            "'energy is finite', or a list of them that must all hold. Quote text that has signs or commas."
        )
    name = match["name"]
    if match["membership"]:
        operands = tuple(map(_unquoted, _LISTED_VALUE.findall(match["values"])))
        return Condition(text, name, " ".join(match["membership"].split()), operands)
    if match["comparison"]:
        test = {"==": "in", "!=": "not in"}.get(match["comparison"], match["comparison"])
        return Condition(text, name, test, (_unquoted(match["value"]),))
    return Condition(text, name, "is finite")


def _unquoted(value: str) -> str:
    return value[1:-1] if value[0] in "'\"" else value


def _number(text: str) -> float:
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    for kind in (int, float):
        try:
            number = kind(text)
        except ValueError:
            continue
        if number != number:
            raise UnfitCondition("nothing compares to NaN. Use 'is finite'")
        return number
    raise UnfitCondition(f"it holds numbers, and {text!r} is none")
