"""Batches from users' own DALI pipelines, which read and shuffle by themselves."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch

from batchloom.config_values import plain
from batchloom.errors import DataError, check_choice, check_integer, listed
from batchloom.ranges import ceil_div
from batchloom.transforms.backends import require_dali

Outputs = dict[str, torch.Tensor]  # some samples of a pipeline, by the names of its outputs

_MOST_SHAPES_LISTED = 3  # in a message


class DALILoader:
    """An iterable of batches from your own NVIDIA DALI pipelines, as torch tensors by name.

    Each pass is one epoch, and goes on where the last one stopped; there is no reset to call. The tensors are on the
    device of the pipeline's outputs, and nothing overwrites them later. The order is the pipelines' own, so batchloom's
    promises about order and resuming do not cover it.

    Args:
        pipelines: One pipeline, for batches that are dicts; or a list, for batches that are lists with a dict from
            each. All must have the same batch size.
        output_map: A name for each output.
        size: The samples in an epoch, over all these pipelines. By default, their shards of their reader's data.
        drop_last: Leave out a short last step.
        carry_over: Fill a short last step, and make the next epoch shorter by the samples that this took.

    Attributes:
        batch_size: The samples in a full batch of one pipeline.
        size: The samples in an epoch, also where that was taken from the reader.

    Raises:
        ImportError: DALI is not installed.
        ValueError: An argument is not valid, or `size` is needed because the pipeline has no reader.
        DataError: During a pass, the samples of an output differ in shape, or an external source has ended for good.

    Example:
        >>> import numpy as np
        >>> from nvidia.dali import fn, pipeline_def
        >>> from batchloom import DALILoader
        >>> @pipeline_def
        ... def counting():
        ...     return fn.external_source(lambda sample: np.array(sample.idx_in_epoch), batch=False)
        >>> pipeline = counting(batch_size=4, num_threads=1, device_id=None)
        >>> loader = DALILoader(pipeline, output_map=["number"], size=10)
        >>> [batch["number"].tolist() for batch in loader]
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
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
        self.output_map = parse_output_map(output_map)
        check_integer("size", size, optional=True)
        check_epoch_ending(drop_last, carry_over)
        self.drop_last = drop_last
        self.carry_over = carry_over

        self._yields_lists = isinstance(pipelines, list | tuple)
        pipeline_list = list(pipelines) if self._yields_lists else [pipelines]
        if not pipeline_list or not all(hasattr(pipeline, "reader_meta") for pipeline in pipeline_list):
            raise ValueError(f"pipelines={pipelines!r} is not valid. Call the function that has @pipeline_def.")
        self.batch_size = _common_batch_size(pipeline_list)
        self._streams = [_PipelineStream(pipeline, self.output_map) for pipeline in pipeline_list]

        self.size = _samples_in_shards(pipeline_list) if size is None else size
        self._step_size = self.batch_size * len(pipeline_list)
        self._carried_samples = 0  # of the coming epoch, which the last one has taken already
        if len(self) == 0:
            raise ValueError(f"size={self.size} is less than one step of {self._step_size}. Set drop_last=False.")

    def __len__(self) -> int:
        """The number of steps in the coming epoch. With `carry_over` it varies."""
        if self.drop_last:
            return self.size // self._step_size
        return ceil_div(self.size - self._carried_samples, self._step_size)

    def __iter__(self) -> Iterator[Any]:
        """The batches of one epoch."""
        step_count = len(self)
        samples_left = step_count * self._step_size if self.carry_over else self.size
        for step in range(step_count):
            batches = self._take_step(samples_left)
            samples_left -= self._step_size
            if step == step_count - 1:  # now, since a loop that knows the length asks for no batch after the last
                self._end_epoch(step_count, samples_left)
            yield batches if self._yields_lists else batches[0]

    def _take_step(self, samples_left: int) -> list[Outputs]:
        """A batch from each pipeline in turn, for as long as the epoch has samples left."""
        batches = []
        for stream in self._streams:
            if samples_left > 0:
                batches.append(stream.take(min(self.batch_size, samples_left)))
            samples_left -= self.batch_size
        return batches

    def _end_epoch(self, step_count: int, samples_left: int) -> None:
        self._take_step(samples_left)  # discards what `drop_last` leaves out, so that epochs end with the reader's
        if self.carry_over:
            samples_taken = self._carried_samples + step_count * self._step_size
            self._carried_samples = samples_taken % self.size


class _PipelineStream:
    """A pipeline's samples as an endless stream, without the copies that `pad_last_batch` adds."""

    def __init__(self, pipeline: Any, output_names: list[str]) -> None:
        self._pipeline = pipeline
        self._output_names = output_names
        self._reader_meta = reader_meta_of(pipeline)
        self._pending: list[Outputs] = []  # read, and not yet taken
        self._batches_read = 0

    def take(self, count: int) -> Outputs:
        """The next `count` samples. They are fewer where the rest of a batch has other shapes than the next."""
        while sum(map(_sample_count, self._pending)) < count:
            outputs = self._read_batch()
            if not _sample_count(outputs):
                continue
            if self._pending and _sample_shapes(outputs) != _sample_shapes(self._pending[0]):
                rest = self.take(sum(map(_sample_count, self._pending)))
                self._pending = [outputs]
                return rest
            self._pending.append(outputs)

        samples = self._pending[0]
        if len(self._pending) > 1:
            samples = {name: torch.cat([part[name] for part in self._pending]) for name in self._output_names}

        self._pending = []
        if _sample_count(samples) > count:
            self._pending.append({name: values[count:] for name, values in samples.items()})
        return {name: values[:count] for name, values in samples.items()}

    def _read_batch(self) -> Outputs:
        """Run the pipeline once, and copy its outputs without any padding."""
        from batchloom.transforms.dali_backend import copy_to_torch  # DALI is optional

        outputs = self._run_pipeline()
        if len(outputs) != len(self._output_names):
            raise ValueError(
                f"The pipeline has {len(outputs)} outputs, but output_map names {listed(self._output_names)}."
            )
        real_count = self._real_samples_in(self._batches_read)
        self._batches_read += 1

        tensors = {}
        for name, output in zip(self._output_names, outputs, strict=True):
            _check_one_shape(name, output)
            values = copy_to_torch(output, self._pipeline.device_id, stacked=True)
            tensors[name] = cast(torch.Tensor, values)[:real_count]
        return tensors

    def _run_pipeline(self) -> Any:
        try:
            return self._pipeline.run()
        except StopIteration:  # an external source has ended its epoch
            self._pipeline.reset()
        try:
            return self._pipeline.run()
        except StopIteration:
            raise DataError("The pipeline's external source has ended. Give it cycle='quiet'.") from None

    def _real_samples_in(self, batch_number: int) -> int:
        """How many samples at the start of this batch of the pipeline are not padding."""
        reader = self._reader_meta
        batch_size = self._pipeline.max_batch_size
        if reader is None or not reader["pad_last_batch"]:
            return batch_size

        # A padding reader gives every shard as many whole batches as the largest needs.
        sample_count = reader["epoch_size"]
        shard_count = reader["number_of_shards"]
        batches_per_epoch = ceil_div(sample_count, shard_count * batch_size)
        epoch, batch_in_epoch = divmod(batch_number, batches_per_epoch)

        shard = reader["shard_id"]
        if not reader["stick_to_shard"]:  # it moves on to the next shard with each epoch
            shard = (shard + epoch) % shard_count
        samples_left = shard_size(sample_count, shard, shard_count) - batch_in_epoch * batch_size
        return max(0, min(samples_left, batch_size))


def parse_output_map(output_map: Any) -> list[str]:
    """The names of a pipeline's outputs, checked."""
    names = plain(output_map)
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"output_map={names!r} is not valid. Give a name for each output, like ['data', 'label'].")
    repeated = {name for name in names if names.count(name) > 1}
    if repeated:
        raise ValueError(f"output_map repeats {listed(sorted(repeated))}. Give each output a name of its own.")
    return names


def check_epoch_ending(drop_last: object, carry_over: object) -> None:
    check_choice("drop_last", drop_last, (False, True))
    check_choice("carry_over", carry_over, (False, True))
    if drop_last and carry_over:
        raise ValueError("drop_last and carry_over both say how an epoch ends. Keep one.")


def reader_meta_of(pipeline: Any) -> dict[str, Any] | None:
    """What DALI knows of the pipeline's reader, or None if it has none. This builds the pipeline."""
    pipeline.build()
    return next(iter(pipeline.reader_meta().values()), None)


def shard_size(sample_count: int, shard: int, shard_count: int) -> int:
    """The samples in one shard, as DALI's readers divide their data."""
    start = shard * sample_count // shard_count
    stop = (shard + 1) * sample_count // shard_count
    return stop - start


def _common_batch_size(pipelines: list[Any]) -> int:
    batch_sizes = {pipeline.max_batch_size for pipeline in pipelines}
    if len(batch_sizes) > 1:
        raise ValueError(f"The pipelines have the batch sizes {listed(sorted(batch_sizes))}. Give all the same.")
    return batch_sizes.pop()


def _samples_in_shards(pipelines: list[Any]) -> int:
    """The samples of the reader's data that fall to these pipelines, if each reads one shard."""
    reader = reader_meta_of(pipelines[0])
    if reader is None:
        raise ValueError("The pipeline has no reader that knows its length. Set `size`.")
    return ceil_div(reader["epoch_size"] * len(pipelines), reader["number_of_shards"])


def _check_one_shape(name: str, output: Any) -> None:
    shapes = set(map(tuple, output.shape()))
    if len(shapes) > 1:
        raise DataError(
            f"The samples of the output {name!r} have the shapes {listed(sorted(shapes), _MOST_SHAPES_LISTED)}. "
            "Give them one shape in the pipeline, with fn.resize or fn.pad."
        )


def _sample_count(outputs: Outputs) -> int:
    first_output = next(iter(outputs.values()))
    return len(first_output)


def _sample_shapes(outputs: Outputs) -> list[torch.Size]:
    return [values.shape[1:] for values in outputs.values()]
