"""The DALI back end: a pipeline for each field, run once for each batch. It draws nothing and holds no state."""

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline

from batchloom.transforms.backends import Unsupported
from batchloom.transforms.dali_graph import Graph, encoded_rows
from batchloom.transforms.dali_tensors import DALI_TYPES, copied
from batchloom.transforms.decoding import decoded
from batchloom.transforms.ops import Decode
from batchloom.transforms.planning import Values, Work


class DALIBackend:
    """Safe from any thread. One batch runs at a time, on all of DALI's threads, since a GPU decoder is large."""

    def __init__(self, device_id: int | None, threads: int) -> None:
        self._device_id, self._threads = device_id, max(1, threads)
        self._built: dict[Hashable, tuple[Pipeline, Graph]] = {}
        self._lock = threading.Lock()

    def run(self, work: Work) -> Values:
        for op, cause in zip(work.ops, work.causes, strict=True):
            for dtype in {op.before.dtype, op.after.dtype} - DALI_TYPES.keys():
                raise Unsupported(f"DALI cannot run {cause} on {str(dtype).removeprefix('torch.')} values")
        first = work.ops[0]
        # Given a torch tensor, DALI asks for a CUDA stream even where there is none.
        values: Any = _array(work.values) if isinstance(work.values, torch.Tensor) else list(map(_array, work.values))
        if isinstance(first, Decode):
            values = encoded_rows(first, values)
        key = (work.key, first.before.dtype, first.before.ndim)
        with self._lock:
            pipeline, graph = self._pipeline(key, work)
            inputs = {name: supply(work.ops[place]) for name, (place, supply) in graph.inputs.items()}
            try:
                (output,) = pipeline.run(values=values, **inputs)
            except (RuntimeError, ValueError) as error:
                self._built.pop(key, None)  # a pipeline that has failed stays so
                if isinstance(first, Decode):  # DALI does not say which image it was
                    for sample, row in enumerate(values):
                        decoded(row, first.mode, sample)
                raise Unsupported(f"DALI failed to run {_names(work)}: {error}") from error
            if [tuple(shape) for shape in output.shape()] != list(map(tuple, work.form.shapes.tolist())):
                raise Unsupported(f"DALI gave other shapes than expected for {_names(work)}")
            return copied(output, self._device_id, stacked=work.ragged is None)

    def release(self) -> None:
        """End DALI's threads and free its buffers. The next batch builds its pipelines anew."""
        self._built = {}

    def _pipeline(self, key: Hashable, work: Work) -> tuple[Pipeline, Graph]:
        built = self._built.get(key)
        if built is None or built[0].max_batch_size < len(work.values):
            try:
                pipeline = Pipeline(
                    len(work.values), self._threads, self._device_id, prefetch_queue_depth=1, exec_dynamic=True
                )
                with pipeline:
                    graph = Graph(work.ops, on_gpu=self._device_id is not None)
                pipeline.set_outputs(graph.output)
                pipeline.build()
            except (RuntimeError, ValueError) as error:
                raise Unsupported(f"DALI could not build a pipeline for {_names(work)}: {error}") from error
            self._built[key] = built = pipeline, graph
        return built


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


def _names(work: Work) -> str:
    return ", ".join(dict.fromkeys(map(str, work.causes)))
