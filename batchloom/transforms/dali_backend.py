"""The DALI back end: a pipeline for each field, run once for each job. It draws nothing and has no state to save."""

import ctypes
import io
import itertools
import threading
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import Pipeline, tensors
from nvidia.dali.backend import ReleaseUnusedMemory  # type: ignore[attr-defined]
from PIL import Image

from batchloom.reading.stored_rows import StoredRows
from batchloom.transforms import torch_backend
from batchloom.transforms.backends import UnsupportedByDALI
from batchloom.transforms.dali_graph import DALI_DTYPES, SPATIAL_OPS, DALIGraph
from batchloom.transforms.gpu import on_side_stream
from batchloom.transforms.image_files import decode_frame
from batchloom.transforms.ops import Crop, Decode, Flip, Op, TensorSpec, dtype_name
from batchloom.transforms.planning import FieldOps, Values

_TORCH_DTYPES = {dali_dtype: torch_dtype for torch_dtype, dali_dtype in DALI_DTYPES.items()}


class _BuiltPipeline(NamedTuple):
    """A DALI pipeline that is ready to run, and the graph that knows its inputs."""

    pipeline: Pipeline
    graph: DALIGraph


class DALIBackend:
    """Runs operations with DALI, on the calling thread's CUDA device or else on the CPU.

    It is safe from any thread. One batch runs at a time, on all of DALI's threads, since a GPU decoder is large.
    """

    def __init__(self, on_gpu: bool, threads: int) -> None:
        self._on_gpu = on_gpu
        self._threads = max(1, threads)
        self._pipelines: dict[Hashable, _BuiltPipeline] = {}
        self._lock = threading.Lock()

    def run(self, field_ops: FieldOps) -> Values:
        """Run a field's operations, of which there is at least one. Raises `UnsupportedByDALI` if DALI cannot."""
        _check_dtypes(field_ops)
        first = field_ops.ops[0]
        if not isinstance(first, Decode):
            return self._run_pipeline(field_ops, _as_arrays(field_ops.values))

        try:
            if first.before.ndim == 1:  # one file in each sample
                return self._run_pipeline(field_ops, _files_for_dali(first))
            return self._run_by_frames(field_ops, first)
        except UnsupportedByDALI:
            # An image may be damaged. DALI does not say which, but Pillow raises an error that does.
            for sample, file, _ in first.frames:
                decode_frame(first, sample, file)
            raise

    def release(self) -> None:
        """End DALI's threads and free its buffers. The next batch builds its pipelines anew."""
        self._pipelines = {}
        if self._on_gpu:
            ReleaseUnusedMemory()  # from DALI's own pools, where torch cannot use it

    def _run_by_frames(self, field_ops: FieldOps, decode: Decode) -> Values:
        """Run the operations on samples that hold several image files each.

        DALI decodes one image a sample, so it gets each frame as a sample. That works for as long as the operations
        treat all frames alike. The torch back end runs the rest.
        """
        spatial_ops = itertools.takewhile(lambda op: isinstance(op, SPATIAL_OPS), field_ops.ops[1:])
        dali_ops = [decode, *spatial_ops]
        remaining_ops = field_ops.ops[len(dali_ops) :]

        frame_counts = decode.before.shapes[:, :-1].prod(axis=1)
        frame_ops = [_repeated_for_frames(op, frame_counts) for op in dali_ops]
        frame_field = FieldOps(
            key=field_ops.key,
            values=[],
            spec=frame_ops[-1].after,
            ragged="list",
            ops=frame_ops,
            causes=field_ops.causes[: len(dali_ops)],
        )
        frames = self._run_pipeline(frame_field, _files_for_dali(decode))

        samples = _frames_to_samples(frames, frame_counts, dali_ops[-1].after)
        return torch_backend.run(samples, remaining_ops, stacked=field_ops.stacked, threads=self._threads)

    def _run_pipeline(self, field_ops: FieldOps, samples: Any) -> Values:
        input_spec = field_ops.ops[0].before
        cache_key = (field_ops.key, input_spec.dtype, input_spec.ndim)
        with self._lock:
            built = self._pipelines.get(cache_key)
            if built is None or built.pipeline.max_batch_size < len(samples):
                built = self._build_pipeline(field_ops, max_batch_size=len(samples))
                self._pipelines[cache_key] = built

            inputs = built.graph.inputs_for(field_ops.ops)
            try:
                (output,) = built.pipeline.run(values=samples, **inputs)
            except (RuntimeError, ValueError) as error:
                self._pipelines.pop(cache_key, None)  # a pipeline that has failed cannot run again
                raise UnsupportedByDALI(f"DALI failed to run {_transform_names(field_ops)}: {error}") from error

            if [list(shape) for shape in output.shape()] != field_ops.spec.shapes.tolist():
                raise UnsupportedByDALI(f"DALI gave other shapes than expected for {_transform_names(field_ops)}")
            return copy_to_torch(output, built.pipeline.device_id, stacked=field_ops.stacked)

    def _build_pipeline(self, field_ops: FieldOps, max_batch_size: int) -> _BuiltPipeline:
        try:
            pipeline = Pipeline(
                batch_size=max_batch_size,
                num_threads=self._threads,
                device_id=torch.cuda.current_device() if self._on_gpu else None,
                prefetch_queue_depth=1,
                exec_dynamic=True,
            )
            with pipeline:
                graph = DALIGraph(field_ops.ops, on_gpu=self._on_gpu)
            pipeline.set_outputs(graph.output)
            pipeline.build()
        except (RuntimeError, ValueError) as error:
            names = _transform_names(field_ops)
            raise UnsupportedByDALI(f"DALI could not build a pipeline for {names}: {error}") from error
        return _BuiltPipeline(pipeline, graph)


def copy_to_torch(output: Any, device_id: int | None, stacked: bool) -> Values:
    """Copy a finished output of a pipeline to one tensor if `stacked`, and else to one for each sample.

    DALI may reuse its buffers, so they cannot be shared. The copy stays on the output's device. On a GPU it is ready
    for the current stream.
    """
    shapes = [torch.Size(shape) for shape in output.shape()]
    counts = [shape.numel() for shape in shapes]
    dtype = _TORCH_DTYPES[output.dtype]
    if isinstance(output, tensors.TensorListGPU):
        device = torch.device("cuda", device_id or 0)
        with on_side_stream(device) as stream:
            flat = torch.empty(sum(counts), dtype=dtype, device=device)
            target = ctypes.c_void_p(flat.data_ptr())
            output.copy_to_external(target, ctypes.c_void_p(stream.cuda_stream), non_blocking=False)
        flat.record_stream(torch.cuda.current_stream(device))
    else:
        flat = torch.empty(sum(counts), dtype=dtype, device="cpu")
        if len(flat):
            output.copy_to_external(ctypes.c_void_p(flat.data_ptr()))

    if stacked:
        return flat.view((len(shapes), *shapes[0]))
    return [sample.view(shape) for sample, shape in zip(flat.split(counts), shapes, strict=True)]


def _check_dtypes(field_ops: FieldOps) -> None:
    for op, transform in zip(field_ops.ops, field_ops.causes, strict=True):
        for dtype in (op.before.dtype, op.after.dtype):
            if dtype not in DALI_DTYPES:
                raise UnsupportedByDALI(f"DALI cannot run {transform} on {dtype_name(dtype)} values")


def _transform_names(field_ops: FieldOps) -> str:
    distinct_names = dict.fromkeys(str(transform) for transform in field_ops.causes)
    return ", ".join(distinct_names)


def _as_arrays(values: Values | StoredRows) -> np.ndarray | list[np.ndarray]:
    """DALI gets NumPy arrays. Given a torch tensor, it asks for a CUDA stream even where there is none."""
    if isinstance(values, StoredRows):
        return values.read()
    if isinstance(values, torch.Tensor):
        return values.contiguous().numpy(force=True)
    return [sample.contiguous().numpy(force=True) for sample in values]


def _files_for_dali(op: Decode) -> list[np.ndarray]:
    """The bytes of every frame of every sample.

    Pillow decodes the unusual images, such as CMYK ones, so that both back ends read them alike. DALI gets those as
    uncompressed PNG files.
    """
    rows = []
    for sample, file, is_portable in op.frames:
        if file and is_portable:
            rows.append(np.frombuffer(bytearray(file), np.uint8))
        else:
            rows.append(_uncompressed_png(decode_frame(op, sample, file)))
    return rows


def _uncompressed_png(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[-1] == 1:  # Pillow takes a grey image without its channel axis
        pixels = pixels[..., 0]
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=0)
    return np.frombuffer(file.getbuffer(), np.uint8)


def _repeated_for_frames(op: Op, frame_counts: np.ndarray) -> Op:
    """The same operation for a batch in which each frame is a sample."""

    def frame_spec(spec: TensorSpec, frame_ndim: int) -> TensorSpec:
        return TensorSpec(spec.shapes[:, -frame_ndim:].repeat(frame_counts, axis=0), spec.dtype)

    # A frame is one row of bytes until it is decoded, and CHW from then on.
    before = frame_spec(op.before, frame_ndim=1 if isinstance(op, Decode) else 3)
    after = frame_spec(op.after, frame_ndim=3)
    match op:
        case Crop():
            return replace(op, before=before, after=after, corners=op.corners.repeat(frame_counts, axis=0))
        case Flip():
            return replace(op, before=before, after=after, flipped=op.flipped.repeat(frame_counts))
    return replace(op, before=before, after=after)


def _frames_to_samples(frames: Values, frame_counts: np.ndarray, spec: TensorSpec) -> Values:
    """Join consecutive frames into the samples that `spec` describes, and stack those if they have one shape."""
    remaining_frames = iter(frames)
    samples = []
    for count, shape in zip(frame_counts.tolist(), spec.shapes.tolist(), strict=True):
        sample_frames = list(itertools.islice(remaining_frames, count))
        samples.append(torch.stack(sample_frames).view(shape))
    return torch.stack(samples) if spec.uniform else samples
