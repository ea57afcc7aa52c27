"""The DALI back end: a pipeline for each field, run once for each batch. It draws nothing and holds no state."""

import itertools
import threading
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline

from batchloom.transforms import torch_backend
from batchloom.transforms.backends import Unsupported
from batchloom.transforms.dali_graph import Graph, encoded_rows
from batchloom.transforms.dali_tensors import DALI_TYPES, copied
from batchloom.transforms.decoding import decoded_sample
from batchloom.transforms.ops import Crop, Decode, Flip, Form, Op, Resample
from batchloom.transforms.planning import FieldOps, Values


class DALIBackend:
    """Safe from any thread. One batch runs at a time, on all of DALI's threads, since a GPU decoder is large."""

    def __init__(self, device_id: int | None, threads: int) -> None:
        self._device_id, self._threads = device_id, max(1, threads)
        self._built: dict[Hashable, tuple[Pipeline, Graph]] = {}
        self._lock = threading.Lock()

    def run(self, work: FieldOps) -> Values:
        for op, cause in zip(work.ops, work.causes, strict=True):
            for dtype in {op.before.dtype, op.after.dtype} - DALI_TYPES.keys():
                raise Unsupported(f"DALI cannot run {cause} on {str(dtype).removeprefix('torch.')} values")
        first = work.ops[0]
        if not isinstance(first, Decode):
            # Given a torch tensor, DALI asks for a CUDA stream even where there is none.
            stacked = isinstance(work.values, torch.Tensor)
            return self._run(work, _array(work.values) if stacked else list(map(_array, work.values)))
        try:
            return self._run(work, encoded_rows(first)) if first.before.ndim == 1 else self._run_by_frames(work, first)
        except Unsupported:
            for sample in range(len(first.before)):  # DALI does not say which image it was
                decoded_sample(first, sample)
            raise

    def _run_by_frames(self, work: FieldOps, decode: Decode) -> Values:
        """DALI decodes one image a sample. So it gets the frames as samples, for as long as they are treated alike."""
        counts = decode.before.shapes[:, :-1].prod(1)
        spatial = itertools.takewhile(lambda op: isinstance(op, Crop | Flip | Resample), work.ops[1:])
        ops = [decode, *spatial]
        frame_ops = [_for_frames(op, counts) for op in ops]
        frame_work = FieldOps(work.key, [], frame_ops[-1].after, "list", frame_ops, work.causes[: len(ops)])
        frames = iter(self._run(frame_work, encoded_rows(decode)))
        samples = [
            torch.stack(list(itertools.islice(frames, count))).view(shape)
            for count, shape in zip(counts.tolist(), ops[-1].after.shapes.tolist(), strict=True)
        ]
        rest = work.ops[len(ops) :]
        values = torch.stack(samples) if ops[-1].after.uniform else samples
        return torch_backend.run(values, rest, work.ragged is None, self._threads)

    def _run(self, work: FieldOps, values: Any) -> Values:
        first = work.ops[0]
        key = (work.key, first.before.dtype, first.before.ndim)
        with self._lock:
            pipeline, graph = self._pipeline(key, work, len(values))
            inputs = {name: supply(work.ops[place]) for name, (place, supply) in graph.inputs.items()}
            try:
                (output,) = pipeline.run(values=values, **inputs)
            except (RuntimeError, ValueError) as error:
                self._built.pop(key, None)  # a pipeline that has failed stays so
                raise Unsupported(f"DALI failed to run {_names(work)}: {error}") from error
            if [tuple(shape) for shape in output.shape()] != list(map(tuple, work.form.shapes.tolist())):
                raise Unsupported(f"DALI gave other shapes than expected for {_names(work)}")
            return copied(output, self._device_id, stacked=work.ragged is None)

    def release(self) -> None:
        """End DALI's threads and free its buffers. The next batch builds its pipelines anew."""
        self._built = {}

    def _pipeline(self, key: Hashable, work: FieldOps, samples: int) -> tuple[Pipeline, Graph]:
        built = self._built.get(key)
        if built is None or built[0].max_batch_size < samples:
            try:
                pipeline = Pipeline(samples, self._threads, self._device_id, prefetch_queue_depth=1, exec_dynamic=True)
                with pipeline:
                    graph = Graph(work.ops, on_gpu=self._device_id is not None)
                pipeline.set_outputs(graph.output)
                pipeline.build()
            except (RuntimeError, ValueError) as error:
                raise Unsupported(f"DALI could not build a pipeline for {_names(work)}: {error}") from error
            self._built[key] = built = pipeline, graph
        return built


def _for_frames(op: Op, counts: np.ndarray) -> Op:
    """An operation on the last axes, for each of the `counts` frames of each sample."""
    before = Form(op.before.shapes[:, -1 if isinstance(op, Decode) else -3 :].repeat(counts, 0), op.before.dtype)
    after = Form(op.after.shapes[:, -3:].repeat(counts, 0), op.after.dtype)
    match op:
        case Crop():
            return replace(op, before=before, after=after, corners=op.corners.repeat(counts, 0))
        case Flip():
            return replace(op, before=before, after=after, flipped=op.flipped.repeat(counts))
    return replace(op, before=before, after=after)


def _array(tensor: Any) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


def _names(work: FieldOps) -> str:
    return ", ".join(dict.fromkeys(map(str, work.causes)))
