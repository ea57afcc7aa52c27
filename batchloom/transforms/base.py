"""The base class of the built-in transforms, and what a new one must provide.

A built-in transform never touches values. It looks at the shapes and the dtype of a field, makes its random draws, and
returns operations. A back end runs those, so one transform serves the kernel, torch and DALI::

    Chain -> planning.plan -> Transform.plan -> [Op, ...] -> torch_backend or dali_backend

To add a transform:

1. Subclass `Transform` under `@dataclass(eq=False)`, with a dataclass field for each argument. Checkpoints store these
   fields and make the transform again from them, so they must be plain values. `eq=False` keeps it hashable.
2. Override `check` to refuse bad arguments.
3. Implement `plan` with the operations in `ops.py`.
4. Set `random`, `aligned` and `settles_size` where they apply.
5. Export it in `__init__.py`. Checkpoints restore only the names in `__all__`.
6. Give it a docstring with an example, and test it against NumPy or Pillow on each back end.

For example::

    @dataclass(eq=False)
    class Shift(Transform):
        amount: float

        def check(self) -> None:
            if type(self.amount) not in (int, float):
                raise self.invalid("amount", "a number")

        def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
            if spec.dtype.is_complex:
                raise self.unfit(key, spec, "it is for real numbers")
            return [affine(spec, offset=-self.amount, factor=1)]

Two cases need more:

- If the existing operations cannot express it, add one to `ops.py`. Implement it for the host in `folding.py`, with a
  stage of the kernel, for a GPU in `gpu.apply`, and in `DALIGraph._apply`.
- If it changes the units of values, as `Shift` does, the code that follows units must learn of it: the statistics of
  `Normalize` and the regressor's metrics. `git grep SubtractMean` finds those places.
"""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from batchloom.config_values import plain
from batchloom.datasets.patches import MOST_COLOURS
from batchloom.near_misses import KnownKeywords, check_spelling
from batchloom.opaque import hide_fields
from batchloom.sampling.draws import Draws
from batchloom.transforms.ops import Op, TensorSpec, dtype_name

Key = str | int  # a batch key, or a position in a batch that is a tuple

_NAME_OF_CLASSES = re.compile(r"(^|[\W_])(mask|label|seg|segmentation)s?($|[\W_])", re.IGNORECASE)


def names_classes(key: Key) -> bool:
    """Whether a field is named as masks of class numbers are."""
    return bool(_NAME_OF_CLASSES.search(str(key)))


def is_channels_last(shape: Sequence[int]) -> bool:
    """Whether a sample plainly ends in height, width and channels."""
    return len(shape) >= 3 and shape[-1] in (1, 3, 4) and min(shape[-3:-1]) > MOST_COLOURS


class UnfitSample(Exception):
    """A transform cannot take the sample at index `sample` of the batch.

    A transform does not know where a sample is stored. `planning.locating_errors` adds the file and the row.
    """

    def __init__(self, message: str, sample: int) -> None:
        super().__init__(message)
        self.sample = sample


@dataclass(eq=False)
class Transform(KnownKeywords, ABC):
    """A built-in transform. It checks a field and plans the operations on it, which a back end then runs.

    Args:
        field: The batch key to transform, or a list of them.
    """

    field: Key | list[Key]

    random: ClassVar[bool] = False
    """Whether it draws for each sample. If so, a field with another number of samples than the batch is refused."""

    aligned: ClassVar[bool] = False
    """Whether its fields must have the same height and width, as they must for a crop to cut them alike."""

    _old_defaults = False  # a loader sets it on its own copy, for a checkpoint from before they changed

    def __setattr__(self, name: str, value: Any) -> None:
        check_spelling(self, name)
        super().__setattr__(name, value)

    def __post_init__(self) -> None:
        hide_fields(type(self))
        for argument in dataclasses.fields(self):
            setattr(self, argument.name, plain(getattr(self, argument.name)))

        keys = self.fields
        are_keys = all(type(key) in (str, int) for key in keys)
        if not keys or not are_keys or len(set(keys)) < len(keys):
            raise self.invalid("field", "a batch key, or a list of different ones")
        self.check()

    def check(self) -> None:
        """Refuse bad arguments with `invalid`. Tuples and Hydra's containers have become lists and dicts by now.

        It runs when the transform is made, and again on the copy that each loader takes. So it must accept whatever
        it has itself assigned. It must open no file, since `prepare_data` may not have written it yet.
        """

    @abstractmethod
    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        """Return the operations for one field of one batch, or refuse the field with `unfit`.

        The first operation starts from `spec`, and each other from the `after` of the one before. The list may be
        empty. Its kinds of operations and their constants must be the same for every batch with this dtype and number
        of axes, because DALI builds one graph for them all. Several threads call this at once.

        Args:
            key: The field.
            spec: The field's dtype and the shape of each sample. Samples may differ in shape.
            draws: The only source of randomness. Each field gets the same draws. Where `draws.training` is false, a
                random transform must do something fixed instead.
        """

    @property
    def fields(self) -> list[Key]:
        """The keys in `field`, as a list even if there is one."""
        return self.field if isinstance(self.field, list) else [self.field]

    @property
    def settles_size(self) -> bool:
        """Whether it gives images of mixed sizes one size, so that they can be stacked without padding."""
        return False

    def invalid(self, argument: str, wanted: str) -> ValueError:
        """The error for a bad argument. `wanted` completes the sentence "Give ..."."""
        value = getattr(self, argument)
        return ValueError(f"{type(self).__name__}'s {argument}={value!r:.200} is not valid. Give {wanted}.")

    def unfit(self, key: Key, spec: TensorSpec, problem: str, sample: int = 0) -> UnfitSample:
        """The error for a sample that it cannot take. `problem` gives the cause and the remedy, with no last period."""
        description = f"a {dtype_name(spec.dtype)} sample of shape {spec.shape(sample)}"
        return UnfitSample(f"{self} cannot take {key!r}, {description}: {problem}.", sample)

    def check_channels_first(self, key: Key, spec: TensorSpec) -> None:
        """Refuse images that are plainly HWC, whose channels would be taken for their width."""
        shapes = spec.distinct_shapes
        if spec.ndim >= 3 and all(map(is_channels_last, map(np.ndarray.tolist, shapes))) and not self._old_defaults:
            *leading, height, width, channels = range(spec.ndim)
            dims = [*leading, channels, height, width]
            raise self.unfit(key, spec, f"it is HWC, and images are CHW. Put Permute({key!r}, {dims}) before it")

    def __str__(self) -> str:
        return f"{type(self).__name__}({self.field!r})"
