"""The operations on one field as a DALI graph.

A graph is built once, from the operations of the first batch. All that differs between batches, such as shapes and
draws, comes in through named inputs, which are fed from each later batch's operations.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import fn, math, types

from batchloom.transforms.ops import Affine, Convert, Crop, Decode, Flip, Op, Resample, TensorSpec, Transpose, View

Node = Any  # a DALI DataNode
Getter = Callable[[Any], np.ndarray]  # gives the data of an input, from one batch's operation

SPATIAL_OPS = (Crop, Flip, Resample)  # those that treat all channels and frames of a sample alike

DALI_DTYPES = {
    torch.bool: types.DALIDataType.BOOL,
    torch.uint8: types.DALIDataType.UINT8,
    torch.uint16: types.DALIDataType.UINT16,
    torch.uint32: types.DALIDataType.UINT32,
    torch.uint64: types.DALIDataType.UINT64,
    torch.int8: types.DALIDataType.INT8,
    torch.int16: types.DALIDataType.INT16,
    torch.int32: types.DALIDataType.INT32,
    torch.int64: types.DALIDataType.INT64,
    torch.float16: types.DALIDataType.FLOAT16,
    torch.float32: types.DALIDataType.FLOAT,
    torch.float64: types.DALIDataType.FLOAT64,
}
_INTERPOLATION_TYPES = {
    "nearest": types.DALIInterpType.INTERP_NN,
    "bilinear": types.DALIInterpType.INTERP_LINEAR,
    "bicubic": types.DALIInterpType.INTERP_CUBIC,
}


class _GraphInput(NamedTuple):
    """How one named input of a graph gets its data for a batch."""

    op_index: int
    getter: Getter


class DALIGraph:
    """The DALI operators for a list of operations. Make it inside the `with` block of a pipeline.

    The samples go in under the name "values", and `output` is the node of the results.
    """

    def __init__(self, ops: Sequence[Op], on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._inputs: dict[str, _GraphInput] = {}
        self._op_index = 0  # of the operation that is being added
        # Images are decoded as HWC. They stay so through crops and resizes, after which turning them costs least.
        self._channels_last = False

        node = fn.external_source(name="values")
        if on_gpu and not isinstance(ops[0], Decode):
            node = node.gpu()
        for index, op in enumerate(ops):
            self._op_index = index
            if not isinstance(op, SPATIAL_OPS):
                node = self._to_channels_first(node)
            node = self._apply(op, node)
        self.output = self._to_channels_first(node)

    def inputs_for(self, ops: Sequence[Op]) -> dict[str, np.ndarray]:
        """The data of each named input, for a batch that has these operations."""
        return {name: getter(ops[op_index]) for name, (op_index, getter) in self._inputs.items()}

    def _add_input(self, getter: Getter) -> Node:
        """A new input for the current operation. `getter` must use the operation that it is called with."""
        name = f"input{len(self._inputs)}"
        self._inputs[name] = _GraphInput(self._op_index, getter)
        return fn.external_source(name=name)

    def _apply(self, op: Op, node: Node) -> Node:
        match op:
            case Decode():
                return self._decode(op, node)
            case Crop():
                return self._move_pixels(op, node, self._crop)
            case Flip():
                return self._move_pixels(op, node, self._flip)
            case Resample(interpolation="nearest"):
                return self._move_pixels(op, node, self._resize_nearest)
            case Resample():
                return self._interpolate(op, node)
            case Affine():
                return self._affine(op, node)
            case Convert():
                return _convert(op, node)
            case Transpose():
                return fn.transpose(node, perm=list(op.dims), transpose_layout=False) if op.after.ndim > 1 else node
            case View():
                return self._view_as_result(node, op.after.dtype)
        raise TypeError(f"{type(op).__name__} has no DALI operator")

    def _decode(self, op: Decode, node: Node) -> Node:
        self._channels_last = True
        return fn.decoders.image(
            node,
            device="mixed" if self._on_gpu else "cpu",
            output_type=types.DALIImageType.RGB if op.mode == "RGB" else types.DALIImageType.GRAY,
            adjust_orientation=False,
            jpeg_fancy_upsampling=True,  # as libjpeg does
        )

    def _to_channels_first(self, node: Node) -> Node:
        if not self._channels_last:
            return node
        self._channels_last = False
        return fn.transpose(node, perm=[2, 0, 1])

    def _view_as_result(self, node: Node, dtype: torch.dtype) -> Node:
        """The same bytes as `dtype`, in the shapes that the current operation results in."""
        shapes = self._add_input(lambda op: _int32(op.after.shapes))
        return fn.reinterpret(node, shapes, dtype=DALI_DTYPES[dtype], layout="")

    def _move_pixels(self, op: Op, node: Node, move: Callable[[Node], Node]) -> Node:
        """Apply `move` to the bytes of each value as if they were a pixel's channels, which is exact for every type."""
        if self._channels_last:
            return move(node)
        shapes = self._add_input(lambda op: _int32(_byte_plane_shapes(op.before)))
        planes = fn.reinterpret(node, shapes, dtype=DALI_DTYPES[torch.uint8], layout="FHWC")
        return self._view_as_result(move(planes), op.after.dtype)

    def _crop(self, node: Node) -> Node:
        corners = self._add_input(lambda op: _int32(op.corners))
        sizes = self._add_input(lambda op: _int32(op.after.image_sizes))
        return fn.slice(node, start=corners, shape=sizes, axis_names="HW", out_of_bounds_policy="pad")

    def _flip(self, node: Node) -> Node:
        flipped = self._add_input(lambda op: _int32(op.flipped))
        return fn.flip(node, horizontal=flipped)

    def _resize(self, node: Node, interpolation: str, **options: Any) -> Node:
        sizes = self._add_input(lambda op: _float32(op.after.image_sizes))
        return fn.resize(node, size=sizes, interp_type=_INTERPOLATION_TYPES[interpolation], **options)

    def _resize_nearest(self, node: Node) -> Node:
        start = self._add_input(lambda op: _float32(_tie_nudges(op)))
        end = self._add_input(lambda op: _float32(op.before.image_sizes + _tie_nudges(op)))
        return self._resize(node, "nearest", antialias=False, roi_start=start, roi_end=end)

    def _interpolate(self, op: Resample, node: Node) -> Node:
        if self._channels_last:
            return self._resize(node, op.interpolation)

        dtype = op.before.dtype
        shapes = self._add_input(lambda op: _int32(_plane_shapes(op.before)))
        planes = fn.reshape(node, shapes, layout="CHW")
        if dtype in (torch.uint8, torch.float32):
            resized = self._resize(planes, op.interpolation)
        else:
            resized_floats = self._resize(_cast(planes, torch.float32), op.interpolation)
            resized = _cast(resized_floats, dtype)
        return self._view_as_result(resized, dtype)

    def _affine(self, op: Affine, node: Node) -> Node:
        if op.offset.dtype == np.float32:
            compute_dtype = torch.float32
            device = "gpu" if self._on_gpu else "cpu"
            offset = types.Constant(op.offset, device=device)
            factor = types.Constant(op.factor, device=device)
        else:
            compute_dtype = torch.float64
            offset = self._float64_constant(lambda op: op.offset)
            factor = self._float64_constant(lambda op: op.factor)

        if op.before.dtype != compute_dtype:
            node = _cast(node, compute_dtype)
        node = (node - offset) * factor
        if op.after.dtype != compute_dtype:
            node = _cast(node, op.after.dtype)
        return node

    def _float64_constant(self, getter: Getter) -> Node:
        """DALI's constants cannot be float64, so this is an input that has the same array for each sample."""
        node = self._add_input(lambda op: np.repeat(getter(op)[None], len(op.before), axis=0))
        return node.gpu() if self._on_gpu else node


def _convert(op: Convert, node: Node) -> Node:
    source = op.before.dtype
    target = op.after.dtype
    if target == torch.bool:
        return _cast(node, torch.float64) != 0
    if source.is_floating_point and not target.is_floating_point:
        # DALI's cast would round, so the fraction is dropped first.
        node = _cast(node, torch.float64)
        node = math.floor(math.max(node, 0)) + math.ceil(math.min(node, 0))
    return _cast(node, target)


def _cast(node: Node, dtype: torch.dtype) -> Node:
    return fn.cast(node, dtype=DALI_DTYPES[dtype])


def _tie_nudges(op: Op) -> np.ndarray:
    """How far to shift the region that nearest-neighbour resizing samples, so that it settles ties as torch does.

    A new pixel's centre can lie on the edge between two old ones. The shift is half of the least distance that a
    centre can otherwise have from an edge, so it moves no other centre into another pixel.
    """
    new_sizes = op.after.image_sizes
    return np.gcd(op.before.image_sizes, new_sizes) / (4 * new_sizes)


def _plane_shapes(spec: TensorSpec) -> np.ndarray:
    """Each sample's shape as (planes, height, width). Leading axes are merged, and missing ones have length 1."""
    shapes = np.pad(spec.shapes, ((0, 0), (2, 0)), constant_values=1)
    planes = shapes[:, :-2].prod(axis=1)
    return np.column_stack([planes, shapes[:, -2:]])


def _byte_plane_shapes(spec: TensorSpec) -> np.ndarray:
    """Each sample's shape as (planes, height, width, bytes of a value)."""
    return np.column_stack([_plane_shapes(spec), np.full(len(spec), spec.dtype.itemsize)])


def _int32(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.int32)


def _float32(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.float32)
