"""Means and deviations that users give: reading them from a file, and laying them over a sample."""

import os
from collections.abc import Mapping, Sequence
from itertools import combinations, islice
from typing import Any, NamedTuple

import numpy as np

from batchloom.config_values import launch_path, split_as_text
from batchloom.datasets.arrays import ArrayDataset
from batchloom.errors import DataError, listed
from batchloom.formats.container import Container
from batchloom.reading.engine import open_container
from batchloom.storage.locations import located
from batchloom.storage.settings import using_storage
from batchloom.storage.urls import Url, is_url

Shape = Sequence[int]

_SPELLINGS = {"mean": ("mean", "means"), "std": ("std", "stds", "stdev", "stddev")}
_MOST_NAMES = 1000  # that are looked through


class Ambiguous(Exception):
    """Numbers fit a sample in more than one way. The message says how, and what to do."""


class Origin(NamedTuple):
    """How a sample is made of stored arrays. Numbers that describe those are taken through the same steps."""

    shape: tuple[int, ...]  # of one stored step of one path
    select: tuple[Any, ...] = ()
    paths: int = 1
    stack_axis: int | None = None
    step_axis: int | None = None
    permutes: tuple[Sequence[int], ...] = ()
    keeps_axes: bool = True  # false after a `Reshape`, or a function of the user's

    def followed(self, numbers: np.ndarray) -> list[np.ndarray]:
        """What is left of the numbers in a sample, for each way in which they fit the stored arrays."""
        if self.stack_axis is None:
            steps = [self._selected(placed) for placed in _placements(numbers, self.shape)]
        else:
            at = self.stack_axis % (len(self.shape) + 1)
            stacks = _placements(numbers, (*self.shape[:at], self.paths, *self.shape[at:]))
            steps = [np.stack(list(map(self._selected, np.moveaxis(one, at, 0))), self.stack_axis) for one in stacks]
        return list(map(self._arranged, steps))

    def _selected(self, numbers: np.ndarray) -> np.ndarray:
        """An axis that the numbers do not vary along keeps its length of 1."""
        index = list(self.select)
        on_axes = [at for at, item in enumerate(index) if item is not None and item is not Ellipsis]
        for number, at in enumerate(on_axes):
            axis = number - len(on_axes) if Ellipsis in index[:at] else number
            if numbers.shape[axis] == 1:
                index[at] = {slice: slice(None), list: [0]}.get(type(index[at]), 0)
        return np.asarray(numbers[tuple(index)])

    def _arranged(self, step: np.ndarray) -> np.ndarray:
        sample = step if self.step_axis is None else np.expand_dims(step, self.step_axis)
        for dims in self.permutes:
            sample = sample.transpose(dims) if len(dims) == sample.ndim else sample
        return sample


def laid_over(
    numbers: np.ndarray, shape: Shape, axes: Sequence[int], origin: Origin | None, describes: str, is_told: bool
) -> np.ndarray | None:
    """The numbers with the axes of a sample of this shape, or None if they do not fit it.

    A vector lies along one of `axes`. So does a larger array, if the user has told those.

    Args:
        describes: "stored" takes them through `origin`. "sample" does so only if they do not fit as they are. "either"
            takes the one that fits, and refuses numbers for which both do with other results.
    """
    rank = numbers.squeeze().ndim
    if not rank:
        return numbers.reshape([1] * len(shape))
    if rank == len(axes) == 1 and origin and numbers.ndim < len(origin.shape):  # as (1, channels), which has no place
        numbers = numbers.squeeze()
    allowed = set(axes if rank == 1 or is_told else range(len(shape)))

    def lies_right(placed: np.ndarray) -> bool:
        return allowed.issuperset(np.flatnonzero(np.greater(placed.shape, 1)).tolist())

    def fitting(array: np.ndarray) -> list[np.ndarray]:
        return list(filter(lies_right, _placements(array, shape)))

    direct = fitting(numbers) or fitting(numbers.squeeze())
    if origin and describes == "stored":
        direct = []
    stored = [] if origin is None else origin.followed(numbers)
    if origin and origin.keeps_axes and all(array.ndim == len(shape) for array in stored):
        stored = [array for array in stored if broadcasts(array.shape, shape)]
        followed = list(filter(lies_right, stored))
        if describes != "sample" and len(stored) == 1 and not (direct or is_told):  # no other axis can be meant
            followed = stored
    else:
        followed = [placed for array in stored for placed in fitting(array.squeeze())]

    if not followed or (direct and describes == "sample"):
        choices = direct
    elif rank == 1 and numbers.ndim == 1 and followed[0].size == 1:  # `select` took one place of its axis
        rivals = [array for array in followed + direct if array.size > 1][:1]
        choices = rivals if rivals and is_told else followed[:1] + rivals
    else:
        choices = followed[:1] if rank == 1 else followed
    if len(choices) > 1:
        raise Ambiguous(
            "it fits several axes. Give it an axis of length 1 for each that it does not vary along, as in "
            "(channels, 1, 1)"
        )
    if direct and not any(np.array_equal(choices[0], array, equal_nan=True) for array in direct):
        raise Ambiguous(
            "it fits both the stored arrays and what `select` or `Permute` makes of them. Set describes='stored' if it "
            "is in the order of the data's file, or describes='sample' if it is in that of the batch"
        )
    return choices[0] if choices else None


def _placements(numbers: np.ndarray, shape: Shape) -> list[np.ndarray]:
    """Each way to lay numbers along axes of the same lengths. There is only one if they broadcast as they are."""
    extra_axes = max(0, numbers.ndim - len(shape))
    padded = (1,) * (len(shape) - numbers.ndim) + numbers.shape
    if numbers.ndim > 1 and broadcasts(padded, (1,) * extra_axes + tuple(shape)):
        return [numbers.reshape(padded[extra_axes:])]

    lengths = numbers.squeeze().shape
    return [
        numbers.reshape([length if axis in axes else 1 for axis, length in enumerate(shape)])
        for axes in combinations(range(len(shape)), len(lengths))
        if tuple(shape[axis] for axis in axes) == lengths
    ]


def broadcasts(lengths: Shape, shape: Shape) -> bool:
    return len(lengths) == len(shape) and all(
        length in (1, other) for length, other in zip(lengths, shape, strict=True)
    )


def looks_like_path(value: Any) -> bool:
    """Whether it is text with a folder, or a suffix that starts with a letter: "mean.npy", but not a quoted "0.5"."""
    if not isinstance(value, str):
        return False
    folder, name = os.path.split(value)
    suffix = os.path.splitext(name)[1].removeprefix(".")
    return any(map(str.isalpha, folder + suffix[:1]))


def absolute(path: str) -> str:
    return path if is_url(path) else str(launch_path(path))


def read_numbers(path: str, name: str | list[str], option: str, data_urls: Mapping[str, Url]) -> np.ndarray:
    """The array `name` of a file, or several stacked, as float64.

    Args:
        option: What sets the name, for an error.
        data_urls: By origin. A file on the same host or in the same bucket gets their `storage_options`.
    """
    beside = data_urls.get(Url(path).origin) if is_url(path) else None
    with using_storage(beside and beside.settings.storage_options):
        location = located(path)
        with open_container(location) as container:
            if isinstance(name, str) and container.kind(name) != "array":
                name = _other_spelling(container, name, option)
        with ArrayDataset(split_as_text(path), {"numbers": {"path": name}}, row_axis=None) as dataset:
            numbers = np.asarray(dataset[0]["numbers"])
    if numbers.dtype.kind not in "iuf" or not numbers.size:
        raise DataError(f"{location}: field {name!r} is no mean or deviation: it must hold finite numbers.")
    return numbers.astype(np.float64)


def _other_spelling(container: Container, name: str, option: str) -> str:
    names = list(islice(container.walk(), _MOST_NAMES))
    found = [other for other in names if other.lower() in _SPELLINGS.get(name, ())]
    if len(found) != 1:
        raise DataError(f"{container.file.path}: there is no array {name!r}. Set `{option}` to one of {listed(names)}.")
    return found[0]
