"""The operations as a DALI graph. All that differs between batches comes in through named inputs."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, math, types
from PIL import Image

from batchloom.transforms.dali_tensors import DALI_TYPES
from batchloom.transforms.decoding import decoded_frame
from batchloom.transforms.ops import Affine, Convert, Crop, Decode, Flip, Form, Op, Resample, Transpose, View

Node = Any
# Each input is a function of its operation, so that one graph serves every batch.
Input = Callable[[Any], Any]

_FILTERS = {
    "nearest": types.DALIInterpType.INTERP_NN,
    "bilinear": types.DALIInterpType.INTERP_LINEAR,
    "bicubic": types.DALIInterpType.INTERP_CUBIC,
}


def encoded_rows(op: Decode) -> list[np.ndarray]:
    """Pillow decodes the unusual images, such as CMYK, so that both back ends read them alike."""
    return [
        np.frombuffer(bytearray(file), np.uint8) if file and plain else _as_bitmap(decoded_frame(op, sample, file))
        for sample, files in enumerate(op.files)
        for file, plain in zip(files, op.plain[sample], strict=True)
    ]


def _as_bitmap(pixels: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG", compress_level=0)
    return np.frombuffer(file.getbuffer(), np.uint8)


def _ints(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.int32)


def _planes(form: Form) -> np.ndarray:
    """Each shape as planes, height and width."""
    shapes = np.pad(form.shapes, ((0, 0), (2, 0)), constant_values=1)
    return np.column_stack([shapes[:, :-2].prod(1), shapes[:, -2:]])


class Graph:
    """Built inside a pipeline's scope. `inputs` maps a name to the place of an operation and what it supplies."""

    def __init__(self, ops: Sequence[Op], on_gpu: bool) -> None:
        self.inputs: dict[str, tuple[int, Input]] = {}
        self._on_gpu = on_gpu
        self._channels_last = False  # as images are decoded; turning them is cheapest after crops and resizes
        node = fn.external_source(name="values")
        if on_gpu and not isinstance(ops[0], Decode):
            node = node.gpu()
        for self._place, op in enumerate(ops):
            if not isinstance(op, Crop | Flip | Resample):
                node = self._channels_first(node)
            node = self._apply(op, node)
        self.output = self._channels_first(node)

    def _input(self, supply: Input) -> Node:
        name = f"input{len(self.inputs)}"
        self.inputs[name] = self._place, supply
        return fn.external_source(name=name)

    def _channels_first(self, node: Node) -> Node:
        turn, self._channels_last = self._channels_last, False
        return fn.transpose(node, perm=[2, 0, 1]) if turn else node

    def _apply(self, op: Op, node: Node) -> Node:
        match op:
            case Decode():
                self._channels_last = True
                return fn.decoders.image(
                    node,
                    device="mixed" if self._on_gpu else "cpu",
                    output_type=types.DALIImageType.RGB if op.mode == "RGB" else types.DALIImageType.GRAY,
                    adjust_orientation=False,
                    jpeg_fancy_upsampling=True,  # as libjpeg does
                )
            case Crop():
                return self._moved(op, node, self._crop)
            case Flip():
                flipped = self._input(lambda op: _ints(op.flipped))
                return self._moved(op, node, lambda frames: fn.flip(frames, horizontal=flipped))
            case Resample(interpolation="nearest"):
                return self._moved(op, node, self._nearest)
            case Resample():
                return self._blend(op, node)
            case Affine():
                return self._affine(op, node)
            case Convert():
                return _converted(op, node)
            case Transpose():
                return fn.transpose(node, perm=list(op.dims), transpose_layout=False) if op.after.ndim > 1 else node
            case View():
                return self._reshaped(node, op.after.dtype)
        raise TypeError(f"{type(op).__name__} has no DALI operator")

    def _reshaped(self, node: Node, dtype: torch.dtype) -> Node:
        return fn.reinterpret(node, self._input(lambda op: _ints(op.after.shapes)), dtype=DALI_TYPES[dtype], layout="")

    def _moved(self, op: Op, node: Node, move: Callable[[Node], Node]) -> Node:
        """Moves the bytes of each value as if they were a pixel's channels, which is exact for every type."""
        if self._channels_last:
            return move(node)
        size = op.before.dtype.itemsize
        shapes = self._input(lambda op: _ints(np.pad(_planes(op.before), ((0, 0), (0, 1)), constant_values=size)))
        return self._reshaped(
            move(fn.reinterpret(node, shapes, dtype=DALI_TYPES[torch.uint8], layout="FHWC")), op.after.dtype
        )

    def _crop(self, node: Node) -> Node:
        corners, sizes = (
            self._input(lambda op: _ints(op.corners)),
            self._input(lambda op: _ints(op.after.shapes[:, -2:])),
        )
        return fn.slice(node, start=corners, shape=sizes, axis_names="HW", out_of_bounds_policy="pad")

    def _resize(self, node: Node, interpolation: str, **options: Any) -> Node:
        sizes = self._input(lambda op: op.after.shapes[:, -2:].astype(np.float32, order="C"))
        return fn.resize(node, size=sizes, interp_type=_FILTERS[interpolation], **options)

    def _nearest(self, node: Node) -> Node:
        # A new pixel's centre can lie on the edge between two old ones. The nudge settles that as torch does:
        # it is half of the least distance that a centre can otherwise have from an edge.
        def nudges(op: Op) -> np.ndarray:
            sizes = op.after.shapes[:, -2:]
            return np.gcd(op.before.shapes[:, -2:], sizes) / (4 * sizes)

        start = self._input(lambda op: nudges(op).astype(np.float32, order="C"))
        end = self._input(lambda op: (op.before.shapes[:, -2:] + nudges(op)).astype(np.float32, order="C"))
        return self._resize(node, "nearest", antialias=False, roi_start=start, roi_end=end)

    def _blend(self, op: Resample, node: Node) -> Node:
        if self._channels_last:
            return self._resize(node, op.interpolation)
        dtype = op.before.dtype
        node = fn.reshape(node, self._input(lambda op: _ints(_planes(op.before))), layout="CHW")
        if dtype in (torch.uint8, torch.float32):
            return self._reshaped(self._resize(node, op.interpolation), dtype)
        node = self._resize(fn.cast(node, dtype=DALI_TYPES[torch.float32]), op.interpolation)
        return self._reshaped(fn.cast(node, dtype=DALI_TYPES[dtype]), dtype)

    def _affine(self, op: Affine, node: Node) -> Node:
        def constant(name: str) -> Node:
            if op.offset.dtype == np.float32:
                return types.Constant(getattr(op, name), device="gpu" if self._on_gpu else "cpu")
            given = self._input(lambda op: np.repeat(getattr(op, name)[None], len(op.before), 0))
            return given.gpu() if self._on_gpu else given  # DALI's constants cannot be float64

        work = torch.float32 if op.offset.dtype == np.float32 else torch.float64
        node = node if op.before.dtype == work else fn.cast(node, dtype=DALI_TYPES[work])
        node = (node - constant("offset")) * constant("factor")
        return node if op.after.dtype == work else fn.cast(node, dtype=DALI_TYPES[op.after.dtype])


def _converted(op: Convert, node: Node) -> Node:
    before, after = op.before.dtype, op.after.dtype
    if after != torch.bool and (after.is_floating_point or not before.is_floating_point):
        return fn.cast(node, dtype=DALI_TYPES[after])
    node = fn.cast(node, dtype=DALI_TYPES[torch.float64])
    if after == torch.bool:
        return node != 0
    whole = math.floor(math.max(node, 0)) + math.ceil(math.min(node, 0))  # DALI's cast would round
    return fn.cast(whole, dtype=DALI_TYPES[after])
