"""Batches from users' own DALI pipelines, which read and shuffle by themselves."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from batchloom.datasets.sources import plain
from batchloom.errors import DataError, check_choice, check_integer, listed
from batchloom.transforms.backends import require_dali

Outputs = dict[str, torch.Tensor]


def parse_output_map(output_map: Any) -> list[str]:
    names = plain(output_map)
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise ValueError(f"output_map={names!r} is not valid. Give a name for each output, like ['data', 'label'].")
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"output_map repeats {listed(repeated)}. Give each output a name of its own.")
    return names


def check_epoch_ending(drop_last: object, carry_over: object) -> None:
    check_choice("drop_last", drop_last, (False, True))
    check_choice("carry_over", carry_over, (False, True))
    if drop_last and carry_over:
        raise ValueError("drop_last and carry_over both say how an epoch ends. Keep one.")


def reader_meta_of(pipeline: Any) -> dict[str, Any] | None:
    """What DALI knows of the pipeline's reader, if it has one."""
    pipeline.build()
    return next(iter(pipeline.reader_meta().values()), None)


def shard_size(samples: int, shard: int, shards: int) -> int:
    """As DALI's readers divide their data."""
    return (shard + 1) * samples // shards - shard * samples // shards


class DALILoader:
    """An iterable of named torch tensors. Each pass is one epoch, and goes on where the last one stopped.

    The order is the pipelines' own: batchloom's promises about order and resume do not cover it.

    Args:
        pipelines: One pipeline, for batches that are dicts; or a list, for a list with a dict from each.
        output_map: A name for each output.
        size: Samples in an epoch, over all these pipelines. By default, their shards of their reader's data.
        drop_last: Leave out a short last step.
        carry_over: Fill the last step, and make the next epoch shorter by the overshoot.
    """

    def __init__(
        self,
        pipelines: Any,
        output_map: Sequence[str] = ("data", "label"),
        size: int | None = None,
        drop_last: bool = False,
        carry_over: bool = False,
    ) -> None:
        require_dali("DALILoader")
        self.output_map, self.drop_last, self.carry_over = parse_output_map(output_map), drop_last, carry_over
        check_integer("size", size, optional=True)
        check_epoch_ending(drop_last, carry_over)
        self._several = isinstance(pipelines, list | tuple)
        given = list(pipelines) if self._several else [pipelines]
        if not given or not all(hasattr(pipeline, "reader_meta") for pipeline in given):
            raise ValueError(f"pipelines={pipelines!r} is not valid. Call the function that has @pipeline_def.")
        if len(sizes := {pipeline.max_batch_size for pipeline in given}) > 1:
            raise ValueError(f"The pipelines have the batch sizes {listed(sorted(sizes))}. Give all the same.")
        self._streams = [_Stream(pipeline, self.output_map) for pipeline in given]
        self.batch_size: int = sizes.pop()
        self._step_size, self._carried = self.batch_size * len(given), 0
        if size is None:
            if (reader := reader_meta_of(given[0])) is None:
                raise ValueError("The pipeline has no reader that knows its length. Set `size`.")
            size = -(-reader["epoch_size"] * len(given) // reader["number_of_shards"])
        self.size: int = size
        if not len(self):
            raise ValueError(f"size={size} is less than one step of {self._step_size}. Set drop_last=False.")

    def __len__(self) -> int:
        """The steps of the coming epoch. With `carry_over` they vary."""
        return self.size // self._step_size if self.drop_last else -(-(self.size - self._carried) // self._step_size)

    def __iter__(self) -> Iterator[Any]:
        steps = len(self)
        left = steps * self._step_size if self.carry_over else self.size
        for step in range(steps):
            batches = self._take(left)
            left -= self._step_size
            if step == steps - 1:  # before the last batch, since Lightning never asks for more
                self._take(left)  # what drop_last leaves out, so that epochs stay in step with the reader's
                if self.carry_over:
                    self._carried = (self._carried + steps * self._step_size) % self.size
            yield batches if self._several else batches[0]

    def _take(self, left: int) -> list[Outputs]:
        counts = [min(self.batch_size, left - at * self.batch_size) for at in range(len(self._streams))]
        return [stream.take(count) for stream, count in zip(self._streams, counts, strict=True) if count > 0]


class _Stream:
    """A pipeline's samples without end, and without the copies that `pad_last_batch` adds."""

    def __init__(self, pipeline: Any, names: list[str]) -> None:
        self._pipeline, self._names = pipeline, names
        self._reader = reader_meta_of(pipeline)
        self._held: list[Outputs] = []  # read, and not yet taken
        self._runs = 0

    def take(self, count: int) -> Outputs:
        while sum(map(_length, self._held)) < count:
            outputs = self._run()
            if self._held and _sample_shapes(outputs) != _sample_shapes(self._held[0]):
                warnings.warn(
                    "The rest of a DALI batch is left out, since it cannot join the next, which has other shapes. "
                    "Make `size` a multiple of the batch size, or set carry_over=True.",
                    stacklevel=2,
                )
                self._held = []
            self._held += [outputs] if _length(outputs) else []
        whole = self._held[0]
        if len(self._held) > 1:
            whole = {name: torch.cat([part[name] for part in self._held]) for name in self._names}
        self._held = [{name: values[count:] for name, values in whole.items()}] if _length(whole) > count else []
        return {name: values[:count] for name, values in whole.items()}

    def _run(self) -> Outputs:
        from batchloom.transforms.dali_tensors import copy_to_torch  # DALI is optional

        try:
            outputs = self._pipeline.run()
        except StopIteration:  # an external source has ended
            self._pipeline.reset()
            try:
                outputs = self._pipeline.run()
            except StopIteration:
                raise DataError("The pipeline's external source has ended. Give it cycle='quiet'.") from None
        if len(outputs) != len(self._names):
            raise ValueError(f"The pipeline has {len(outputs)} outputs, but output_map names {listed(self._names)}.")
        real, tensors = self._real_samples(), {}
        for name, output in zip(self._names, outputs, strict=True):
            if len(shapes := set(map(tuple, output.shape()))) > 1:
                raise DataError(
                    f"The samples of the output {name!r} have the shapes {listed(sorted(shapes), 3)}. "
                    "Give them one shape in the pipeline, with fn.resize or fn.pad."
                )
            tensors[name] = torch.as_tensor(copy_to_torch(output, self._pipeline.device_id, stacked=True))[:real]
        return tensors

    def _real_samples(self) -> int:
        """Of the batch just run. A padding reader gives every shard as many whole batches as the largest needs."""
        reader, size = self._reader, self._pipeline.max_batch_size
        if reader is None or not reader["pad_last_batch"]:
            return size
        samples, shards = reader["epoch_size"], reader["number_of_shards"]
        epoch, batch = divmod(self._runs, -(-samples // (shards * size)))
        self._runs += 1
        shard = (reader["shard_id"] + (0 if reader["stick_to_shard"] else epoch)) % shards
        return max(0, shard_size(samples, shard, shards) - batch * size)


def _length(outputs: Outputs) -> int:
    return len(next(iter(outputs.values())))


def _sample_shapes(outputs: Outputs) -> list[torch.Size]:
    return [values.shape[1:] for values in outputs.values()]
