"""Running a list of transforms on a batch: built-in ones and users' functions, each with draws of its own."""

import copy
import inspect
from collections.abc import Callable, Mapping
from itertools import groupby, takewhile
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from batchloom.datasets.collation import is_numeric, is_ragged
from batchloom.reading.stored_rows import StoredRows
from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.batches import batch_as_dict, rebuild_batch
from batchloom.transforms.decoding import DecodeImage
from batchloom.transforms.per_sample import PerSample, albumentations_classes
from batchloom.transforms.planning import (
    BatchContext,
    FieldOps,
    locating_errors,
    note_padding_of_new_keys,
    plan,
    settled,
    store_result,
)

# Runs the operations of one field. The flag is true if they end the chain, so that no function of the user's follows.
RunOps = Callable[[FieldOps, bool, BatchContext], Any]


class Rng:
    """Seeded random numbers for your own transform, which gets them if it takes a second argument.

    Each call returns a tensor with one new draw for each sample of the batch. A sample's draws follow from the seed,
    the epoch, its position in the epoch and the transform's position in the list. So threads, ranks and a resume do
    not change them.

    Attributes:
        training: False in validation, testing and prediction.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> np.savez("ones.npz", x=np.ones((4, 3), np.float32))
        >>> def brighten(batch, rng):
        ...     gain = rng.uniform(2, 3)[:, None] if rng.training else 1.0
        ...     return batch | {"x": batch["x"] * gain}
        >>> batch = next(iter(Loader(NPZDataset("ones.npz"), transform=brighten, training=True)))
        >>> bool((batch["x"] >= 2).all())
        True
    """

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self.training = draws.training

    def uniform(self, low: float = 0.0, high: float = 1.0) -> torch.Tensor:
        """Draw float32 numbers evenly between `low` and `high`."""
        return torch.from_numpy(self._draws.uniform(low, high)).float()

    def integers(self, low: int, high: int | None = None) -> torch.Tensor:
        """Draw int64 numbers from `low` up to but not including `high`. Without `high`, from 0 up to `low`."""
        return torch.from_numpy(self._draws.integers(low, high))

    def normal(self, mean: float = 0.0, std: float = 1.0) -> torch.Tensor:
        """Draw float32 numbers from a normal distribution."""
        return torch.from_numpy(self._draws.normal(mean, std)).float()


Kind = Literal["built in", "per sample", "function"]


class StepGroup(NamedTuple):
    """Consecutive steps of a chain that are of one kind."""

    kind: Kind
    positions: list[int]


class Chain:
    """The `transform` option as a list of steps, in groups that can be run on a batch from any thread.

    Consecutive built-in transforms are planned together, so that the back end passes over each field once.

    Attributes:
        steps: The built-in transforms and the user's functions, in order.
        active: The same, without each `PerSample` that an evaluation passes over.
        head: If there is a `PerSample`, the group of the leading built-in transforms.
        middle: The groups after those, up to the last `PerSample`.
        tail: All other groups.
        on_absent: If set, a field that a batch lacks is no error. It is passed over, and reported to this function.
    """

    def __init__(self, transforms: Any, training: bool = True) -> None:
        self.steps = steps = _checked_steps(transforms)
        self.on_absent: Callable[[Transform, Key], None] | None = None

        positions = [
            at for at, step in enumerate(steps) if training or not isinstance(step, PerSample) or step.evaluate
        ]
        self.active = [steps[at] for at in positions]
        groups = [StepGroup(kind, list(run)) for kind, run in groupby(positions, lambda at: _kind_of(steps[at]))]
        stop = max((number + 1 for number, group in enumerate(groups) if group.kind == "per sample"), default=0)
        start = int(stop > 0 and groups[0].kind == "built in")
        self.head, self.middle, self.tail = groups[:start], groups[start:stop], groups[stop:]
        self._groups = groups
        self._takes_rng = [_takes_rng(step) for step in steps]

        # The keys of the leading built-in transforms, each with the first of them that names it.
        self._job_keys: dict[Any, Transform] = {}
        for step in takewhile(lambda step: isinstance(step, Transform), self.active):
            self._job_keys = dict.fromkeys(step.fields, step) | self._job_keys

    @property
    def has_users_code(self) -> bool:
        return any(group.kind != "built in" for group in self._groups)

    def functions_without_rng(self, groups: list[StepGroup]) -> list[Any]:
        """The users' functions of whole batches in these groups that cannot tell training from evaluation."""
        positions = [at for group in groups if group.kind == "function" for at in group.positions]
        return [self.steps[at] for at in positions if not self._takes_rng[at]]

    def run(self, groups: list[StepGroup], batch: Any, context: BatchContext, run_ops: RunOps) -> Any:
        """Run some groups, of which none is per sample. The result may still have `Mixed` fields."""
        for group in groups:
            if group.kind == "function":
                batch = settled(batch, context)
                earlier_keys = list(batch) if context.padded and isinstance(batch, dict) else None
                batch = self._run_functions(group.positions, batch, context.draws.child("transform"))
                if earlier_keys is not None and group is not self._groups[-1]:
                    note_padding_of_new_keys(batch, earlier_keys, context)
            elif not (context.job_transformed and group is self._groups[0]):
                batch = self._run_built_ins(group, batch, context, run_ops)
        return batch

    def middle_only(self) -> "Chain":
        """A copy that can run only the middle, so that a worker needs no other step to pickle."""
        chain = copy.copy(self)
        positions = {at for group in self.middle for at in group.positions}
        chain.steps = [step if at in positions else None for at, step in enumerate(self.steps)]
        chain.active = []
        chain._job_keys = {}
        chain.on_absent = self.on_absent and _pass_over
        return chain

    def has_steps_left(self, job_transformed: bool) -> bool:
        return len(self._groups) > job_transformed

    def run_on_job(self, samples: Mapping[str, Any], context: BatchContext, run_ops: RunOps) -> dict[str, Any] | None:
        """Run the leading built-in transforms once for all of a job's samples, before those are collated.

        Returns:
            The result for each key that they change. It is None if they have to run batch by batch, as they do where
            samples still differ in shape after them.
        """
        if not self._job_keys or not all(_suits_job(samples.get(key), step) for key, step in self._job_keys.items()):
            return None
        positions = self._groups[0].positions
        fields = {key: torch.from_numpy(values) if _is_numbers(values) else values for key, values in samples.items()}
        planned = plan(self._steps_and_draws(positions, fields, context), fields, context)
        if not all(field_ops.ragged is None and field_ops.spec.uniform for field_ops in planned):
            self._job_keys = {}  # later jobs are most likely the same
            return None

        results = {}
        for field_ops in planned:
            with locating_errors(field_ops.key, context):
                results[str(field_ops.key)] = run_ops(field_ops, len(self._groups) == 1, context)
        return results

    @property
    def keys_read_in_place(self) -> list[Key]:
        """The keys whose values `run_on_job` takes as `StoredRows`."""
        return [key for key, step in self._job_keys.items() if not isinstance(step, DecodeImage)]

    def _run_functions(self, positions: list[int], batch: Any, draws: Draws) -> Any:
        for position in positions:
            function = self.steps[position]
            batch = function(batch, Rng(draws.child(position))) if self._takes_rng[position] else function(batch)
            if batch is None:
                raise ValueError(f"The transform {name_of(function)} returned None. It must return the batch.")
        return batch

    def _steps_and_draws(
        self, positions: list[int], fields: dict[Any, Any], context: BatchContext
    ) -> list[tuple[Transform, Draws]]:
        draws = context.draws.child("transform")
        return [(self._without_absent_fields(self.steps[at], fields), draws.child(at)) for at in positions]

    def _run_built_ins(self, group: StepGroup, batch: Any, context: BatchContext, run_ops: RunOps) -> Any:
        fields = batch_as_dict(batch, self.steps[group.positions[0]])
        planned = plan(self._steps_and_draws(group.positions, fields, context), fields, context)
        ends_chain = group is self._groups[-1]
        for field_ops in planned:
            # A list of samples may have to be stacked, even if no operation changes them.
            if field_ops.ops or isinstance(field_ops.values, list):
                with locating_errors(field_ops.key, context):
                    values = run_ops(field_ops, ends_chain, context)
                    store_result(fields, field_ops, values, context)
        return rebuild_batch(fields, like=batch)

    def _without_absent_fields(self, step: Transform, fields: dict[Any, Any]) -> Transform:
        """The step itself, or under `on_absent` a copy that names only the fields that the batch has."""
        if self.on_absent is None or all(key in fields for key in step.fields):
            return step
        for key in step.fields:
            if key not in fields:
                self.on_absent(step, key)
        narrowed = copy.copy(step)
        narrowed.field = [key for key in step.fields if key in fields]
        return narrowed


def _pass_over(step: Transform, key: Key) -> None:
    """An `on_absent` that reports nothing."""


def _is_numbers(values: Any) -> bool:
    return isinstance(values, np.ndarray) and is_numeric(values)


def _suits_job(values: Any, step: Transform) -> bool:
    """Whether a step sees the same samples in these values as it would once they are collated."""
    if isinstance(values, StoredRows) or _is_numbers(values):
        return True
    if values is None or values.dtype.names:
        return False
    return isinstance(step, DecodeImage) or (values.ndim == 1 and is_ragged(values))


def name_of(step: Any) -> str:
    """What messages call a built-in transform, a function or a callable object."""
    if isinstance(step, Transform | PerSample):
        return str(step)
    return getattr(step, "__name__", type(step).__name__)


def _kind_of(step: Any) -> Kind:
    return "built in" if isinstance(step, Transform) else "per sample" if isinstance(step, PerSample) else "function"


def _checked_steps(transforms: Any) -> list[Any]:
    if transforms is None:
        return []
    steps = transforms if isinstance(transforms, list) else [transforms]
    for step in steps:
        if isinstance(step, type) or not (isinstance(step, Transform | PerSample) or callable(step)):
            raise ValueError(
                f"{step!r} is not a transform. Give one like RandomFlip('x'), a function of a batch, or a list."
            )
        if isinstance(step, albumentations_classes()):
            raise ValueError(f"{name_of(step)} takes one image, and not a batch. Put it in PerSample(..., field).")
    return steps


def _takes_rng(step: Any) -> bool:
    """Whether a step is a function whose second positional parameter is required, or is named `rng`."""
    if isinstance(step, Transform | PerSample):
        return False
    function = getattr(step, "forward", step)  # a torch module's own signature is (*args, **kwargs)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some functions that are written in C have no signature
        return False

    positional_kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    positional = [parameter for parameter in parameters if parameter.kind in positional_kinds]
    if len(positional) < 2:
        return False
    second = positional[1]
    return second.default is inspect.Parameter.empty or second.name == "rng"
