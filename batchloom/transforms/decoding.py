"""Finding the image files in a field, and decoding them. A sample has one, or several along its leading axes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchloom.kernel.memory import address
from batchloom.kernel.program import scratch_for
from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, edges_of
from batchloom.sampling.draws import Draws
from batchloom.sizes import KIB
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.image_files import FILE_ENDS, FILE_STARTS, UndecodableImage, decode_into, headers_of
from batchloom.transforms.ops import Decode, ImageBytes, Op, TensorSpec
from batchloom.transforms.pixel_cache import PixelCache, key_of

_CHANNELS_BY_MODE = {"RGB": 3, "L": 1, "P": 1}
_DECODED_AT_A_TIME = 512 * KIB  # which are still in the CPU's cache for the next step


@dataclass(frozen=True)
class EncodedSpec(TensorSpec):
    """The spec of rows of bytes, with the files in them. Planning needs those, as an image's size is in its header."""

    files: Sequence[ImageBytes] = ()  # of all samples, in C order
    pixels: PixelCache | None = None  # where their pixels are kept


@dataclass(eq=False)
class DecodeImage(Transform):
    """Decodes JPEG, PNG, WebP, BMP, GIF, TIFF, PPM or AVIF bytes to uint8 CHW. Alpha is dropped.

    Leading axes, such as those of a window, are kept. A step that was padded with a number becomes a black image.
    Images of different sizes need a crop or a resize afterwards, or the dataset's `ragged` option. An image that does
    not decode raises `DataError` with its file and row.

    Args:
        field: A batch key, or a list of them. Each file is a row of uint8, which may be padded with zeros, or a string.
        mode: "RGB", "L" for one grey channel, or "P" for the class numbers of a palette or grey mask.
        apply_exif_orientation: Turn each image as its EXIF data says, as photos from a phone need.

    Example:
        >>> from PIL import Image
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import DecodeImage
        >>> Image.new("RGB", (24, 32)).save("black.png")
        >>> np.savez("files.npz", x=[np.fromfile("black.png", np.uint8)] * 4)
        >>> loader = Loader(NPZDataset("files.npz"), transform=DecodeImage("x"))
        >>> next(iter(loader))["x"].shape
        torch.Size([4, 3, 32, 24])
    """

    mode: str = "RGB"
    apply_exif_orientation: bool = False

    def check(self) -> None:
        if not isinstance(self.mode, str) or self.mode not in _CHANNELS_BY_MODE:
            raise self.invalid("mode", "'RGB', 'L' or 'P'")
        if not isinstance(self.apply_exif_orientation, bool):
            raise self.invalid("apply_exif_orientation", "True or False")

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        if not isinstance(spec, EncodedSpec):
            raise self.unfit(key, spec, "it needs each file's bytes as they are stored, in a row of uint8")

        frame_counts = spec.shapes[:, :-1].prod(axis=1)
        samples = np.arange(len(spec)).repeat(frame_counts)  # of each file
        found = headers_of(spec.files, samples.tolist(), self.mode, self.apply_exif_orientation)
        headers = np.fromiter(itertools.chain.from_iterable(found), np.int64).reshape(-1, 3)
        sizes = _common_sizes(headers[:, :2], samples, edges_of(frame_counts))

        # A sample that is all padding has no size of its own, and takes that of the first real one.
        is_real = sizes.all(axis=1)
        if not is_real.any():
            raise self.unfit(key, spec, "all its steps are padding, so their size is unknown. Set `pad` to 'edge'")
        sizes[~is_real] = sizes[is_real.argmax()]

        leading_axes = spec.shapes[:, :-1]
        channels = np.full(len(spec), _CHANNELS_BY_MODE[self.mode])
        after = TensorSpec(np.column_stack([leading_axes, channels, sizes]), torch.uint8)
        frames = list(zip(samples.tolist(), spec.files, headers[:, 2].astype(bool).tolist(), strict=True))
        return [Decode(spec, after, self.mode, frames, self.apply_exif_orientation)]


# Finding the files


def as_byte_rows(sample: Any) -> Any:
    """One sample's files as an array, each in a row that is padded with zeros. Other values are returned as they are.

    The sample may be bytes, a `str` if it was stored as a string, a tensor, or nested lists of those.
    """
    if isinstance(sample, np.ndarray):
        return sample
    if isinstance(sample, torch.Tensor):
        # torch gives up the GIL for each view that it makes or frees, and threads would queue for it.
        return sample.numpy() if sample.dtype == torch.uint8 else sample
    if isinstance(sample, str):
        sample = sample.encode("utf-8", "surrogateescape")
    if isinstance(sample, bytes):
        return np.frombuffer(sample, np.uint8)
    if not isinstance(sample, list | tuple) or not sample:
        return sample

    parts = [as_byte_rows(part) for part in sample]
    if not all(map(_are_byte_rows, parts)):
        return sample
    leading_shape = parts[0].shape[:-1]
    if any(part.shape[:-1] != leading_shape for part in parts):
        return sample

    longest = max(part.shape[-1] for part in parts)
    rows = np.zeros((len(parts), *leading_shape, longest), np.uint8)
    for row, part in zip(rows, parts, strict=True):
        row[..., : part.shape[-1]] = part
    return rows


def _are_byte_rows(sample: Any) -> bool:
    return isinstance(sample, np.ndarray) and sample.ndim > 0 and sample.dtype == np.uint8


def with_image_files(samples: Sequence[Any], real_steps: Any, pixels: PixelCache | None) -> TensorSpec | None:
    """An `EncodedSpec` if these rows of bytes can be image files, and else their plain spec. None for other values.

    `real_steps` is the batch's `<key>_mask`, if any. It may mask whole samples, or the steps on their first axis.
    """
    if not all(map(_are_byte_rows, samples)) or len({sample.ndim for sample in samples}) != 1:
        return None
    lengths = itertools.chain.from_iterable([sample.shape for sample in samples])
    spec = TensorSpec(np.fromiter(lengths, np.int64).reshape(len(samples), -1), torch.uint8)
    if not spec.shapes[:, :-1].all():
        return spec

    rows = samples
    if spec.ndim > 1:
        rows = [sample[index] for sample in samples for index in np.ndindex(sample.shape[:-1])]
    files: list[ImageBytes] = [_without_zero_padding(_as_bytes(row)) for row in rows]
    if isinstance(real_steps, torch.Tensor) and real_steps.dtype == torch.bool:
        _blank_padded_steps(files, spec, real_steps.numpy())

    # A sample with several rows of uint8 may just as well be pixels.
    if spec.ndim > 1 and not _any_looks_encoded(files):
        return spec
    return EncodedSpec(spec.shapes, spec.dtype, files, pixels)


def _as_bytes(row: np.ndarray) -> bytes:
    """A variable-length row is a view of bytes already, which then need no copy."""
    owner = row.base
    return owner if type(owner) is bytes and len(owner) == len(row) and row.strides == (1,) else row.tobytes()


def _any_looks_encoded(files: list[ImageBytes]) -> bool:
    return any(file is None or file.startswith(FILE_STARTS) for file in files)


def _without_zero_padding(row: bytes) -> bytes:
    """Trailing zeros count as padding only if the end of a file comes just before them."""
    if not row.endswith(b"\0"):
        return row
    stripped = row.rstrip(b"\0")
    return stripped if stripped.endswith(FILE_ENDS) else row


def _blank_padded_steps(files: list[ImageBytes], spec: TensorSpec, real_steps: np.ndarray) -> None:
    """Put None for the steps that were padded with a number. Those that repeat the edge hold a file, and keep it."""
    masks_samples = real_steps.ndim == 1
    masks_steps = real_steps.ndim == 2 and spec.ndim > 1 and (spec.shapes[:, 0] == real_steps.shape[1]).all()
    if not (masks_samples or masks_steps) or len(real_steps) != len(spec):
        return

    is_real = real_steps.reshape(len(spec), -1)
    files_per_step = spec.shapes[:, :-1].prod(axis=1) // is_real.shape[1]
    for index in np.flatnonzero(~is_real.ravel().repeat(files_per_step.repeat(is_real.shape[1]))).tolist():
        file = files[index]
        if file is not None and not file.startswith(FILE_STARTS):
            files[index] = None


# Sizes and pixels


def _common_sizes(sizes: Ints, samples: Ints, edges: Ints) -> Ints:
    """From the size of each frame, the one that all frames of a sample must share. It is 0 if all are padding."""
    common = np.maximum.reduceat(sizes, edges[:-1])
    differs = (sizes != common[samples]).any(axis=1) & sizes.all(axis=1)
    if differs.any():
        sample = int(samples[differs.argmax()])
        found = {(height, width) for height, width in sizes[samples == sample].tolist() if height}
        raise UndecodableImage(f"its frames differ in size, from {min(found)} to {max(found)}", sample)
    return common


class PixelDecoder:
    """Provides the pixels of a `Decode`'s samples, as HWC. Threads may work on different samples at once.

    Attributes:
        addresses: Where each sample lies. Those of a piece hold until the next is asked for.
    """

    def __init__(self, op: Decode) -> None:
        frame_counts = op.before.shapes[:, :-1].prod(axis=1)
        frame_offsets = edges_of(op.after.shapes[:, -3:].prod(axis=1).repeat(frame_counts))
        self._op = op
        self._cache = op.before.pixels if isinstance(op.before, EncodedSpec) else None
        self._first_frames = edges_of(frame_counts).tolist()
        self._offsets = frame_offsets.tolist()
        self._starts = frame_offsets[self._first_frames]
        self._groups = (self._starts // _DECODED_AT_A_TIME).tolist()
        self.addresses = np.empty(len(op.after), np.int64)

    def pieces(self, samples: range) -> Iterator[range]:
        """Runs of these samples, each once its pixels are there."""
        kept = self._look_up(range(self._first_frames[samples.start], self._first_frames[samples.stop]))
        if len(kept) == len(samples) == self._first_frames[samples.stop] - self._first_frames[samples.start]:
            found = [pixels for _, pixels in kept.values() if pixels is not None]
            if len(found) == len(samples):  # they are read where they lie
                self.addresses[samples.start : samples.stop] = list(map(address, found))
                yield samples
                return

        offsets = self._offsets
        for _, group in itertools.groupby(samples, self._groups.__getitem__):
            first, *others = group
            stop = first + 1 + len(others)
            frames = range(self._first_frames[first], self._first_frames[stop])
            origin = offsets[frames.start]
            scratch = scratch_for("images", offsets[frames.stop] - origin)
            for frame in frames:
                out = scratch[offsets[frame] - origin : offsets[frame + 1] - origin]
                key, pixels = kept.get(frame, (None, None))
                if pixels is not None:
                    out[...] = pixels
                    continue
                decode_into(out, self._op, self._op.frames[frame])
                if self._cache is not None and key is not None:
                    self._cache.add(key, out)
            self.addresses[first:stop] = self._starts[first:stop] + (address(scratch) - origin)
            yield range(first, stop)

    def _look_up(self, frames: range) -> dict[int, tuple[bytes, Bytes | None]]:
        """For each frame that has a file, its key in the cache and any pixels that are kept there."""
        if self._cache is None:
            return {}
        options = ord(self._op.mode[0]) << 1 | self._op.orients
        keys = {frame: key_of(file, options) for frame in frames if (file := self._op.frames[frame][1]) is not None}
        sizes = [self._offsets[frame + 1] - self._offsets[frame] for frame in keys]
        found = self._cache.find(list(keys.values()), sizes)
        return {frame: (key, pixels) for (frame, key), pixels in zip(keys.items(), found, strict=True)}
