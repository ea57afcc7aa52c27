"""Finding the JPEG and PNG files in a field, and decoding them. A sample has one, or several along its leading axes.

simplejpeg takes the usual JPEG files, and holds no GIL meanwhile. Pillow gives the same pixels for those. It takes all
other files, and any that simplejpeg finds fault with, so it alone decides what is damaged.
"""

import contextlib
import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import Image, UnidentifiedImageError

from batchloom.ranges import Ints, edges_of, ints
from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform, UnfitSample
from batchloom.transforms.ops import Decode, Frame, ImageBytes, Op, TensorSpec

_FILE_ENDS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}  # by Pillow's names of the formats
_JPEG_START = b"\xff\xd8\xff"
_FILE_STARTS = (_JPEG_START, b"\x89PNG")
_CHANNELS_BY_MODE = {"RGB": 3, "L": 1, "P": 1}
_PORTABLE_JPEG_SPACES = {"RGB": ("YCbCr", "RGB", "Gray"), "L": ("Gray",), "P": ()}  # for each mode
_JPEG_SCAN = b"\xff\xda"  # the marker of a header's last segment
_JPEG_SCAN_HEADER_BYTES = 14  # of that segment, with three colours
_LONGEST_SHARED_HEADER = 2048  # a longer one has metadata, which differs from file to file
_PNG_BIT_DEPTH_OFFSET = 24  # of the byte in a PNG's header that gives the bits of each value

_Header = tuple[int, int, bool]  # an image's height and width, and whether all decoders give the same pixels for it


class UndecodableImage(UnfitSample):
    """A sample's bytes are no image, or a damaged one. Unlike other unfit samples, this is a fault of the data."""


@dataclass(frozen=True)
class EncodedSpec(TensorSpec):
    """The spec of rows of bytes, with the files in them. Planning needs those, as an image's size is in its header."""

    files: Sequence[ImageBytes] = ()  # of all samples, in C order


@dataclass(eq=False)
class DecodeImage(Transform):
    """Decodes JPEG or PNG bytes to uint8 CHW. Alpha is dropped, and EXIF orientation is ignored.

    Leading axes, such as those of a window, are kept. A step that was padded with a number becomes a black image.
    Images of different sizes need a crop or a resize afterwards, or the dataset's `ragged` option. An image that does
    not decode raises `DataError` with its file and row.

    Args:
        field: A batch key, or a list of them. Each file is a row of uint8, which may be padded with zeros, or a string.
        mode: "RGB", "L" for one grey channel, or "P" for the class numbers of a palette or grey mask.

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

    def check(self) -> None:
        if not isinstance(self.mode, str) or self.mode not in _CHANNELS_BY_MODE:
            raise self.invalid("mode", "'RGB', 'L' or 'P'")

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        if not isinstance(spec, EncodedSpec):
            raise self.unfit(key, spec, "it needs each file's bytes as they are stored, in a row of uint8")

        frame_counts = spec.shapes[:, :-1].prod(axis=1)
        samples = np.arange(len(spec)).repeat(frame_counts)  # of each file
        headers = ints(list(map(self._read_header, spec.files, samples.tolist())))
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
        return [Decode(spec, after, self.mode, frames)]

    def _read_header(self, file: ImageBytes, sample: int) -> _Header:
        if file is None:
            return 0, 0, False
        header = _header_of_usual_jpeg(file, self.mode)
        if header is not None:
            return header
        with _open_image(file, sample) as image:
            # Pillow refuses a file that was cut short, but other decoders fill in what is missing.
            is_png = image.format == "PNG"
            is_complete = file.endswith(_FILE_ENDS["PNG" if is_png else "JPEG"])
            has_8_bits = not is_png or file[_PNG_BIT_DEPTH_OFFSET] == 8
            converts_simply = self.mode != "P" and image.mode in ("L", self.mode)
            portable = is_complete and has_8_bits and converts_simply
            return image.height, image.width, portable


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
    if not all(map(are_byte_rows, parts)):
        return sample
    leading_shape = parts[0].shape[:-1]
    if any(part.shape[:-1] != leading_shape for part in parts):
        return sample

    longest = max(part.shape[-1] for part in parts)
    rows = np.zeros((len(parts), *leading_shape, longest), np.uint8)
    for row, part in zip(rows, parts, strict=True):
        row[..., : part.shape[-1]] = part
    return rows


def are_byte_rows(sample: Any) -> bool:
    return isinstance(sample, np.ndarray) and sample.ndim > 0 and sample.dtype == np.uint8


def with_image_files(samples: Sequence[np.ndarray], real_steps: Any) -> TensorSpec:
    """An `EncodedSpec` if these rows of bytes can be image files, and else their plain spec.

    `real_steps` is the batch's `<key>_mask`, if any. It may mask whole samples, or the steps on their first axis.
    """
    spec = TensorSpec(ints([sample.shape for sample in samples]), torch.uint8)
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
    return EncodedSpec(spec.shapes, spec.dtype, files)


def _as_bytes(row: np.ndarray) -> bytes:
    """A variable-length row is a view of bytes already, which then need no copy."""
    owner = row.base
    return owner if type(owner) is bytes and len(owner) == len(row) and row.strides == (1,) else row.tobytes()


def _any_looks_encoded(files: list[ImageBytes]) -> bool:
    return any(file is None or file.startswith(_FILE_STARTS) for file in files)


def _without_zero_padding(row: bytes) -> bytes:
    """Trailing zeros count as padding only if the end of a file comes just before them."""
    if not row.endswith(b"\0"):
        return row
    stripped = row.rstrip(b"\0")
    return stripped if stripped.endswith(tuple(_FILE_ENDS.values())) else row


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
        if file is not None and not file.startswith(_FILE_STARTS):
            files[index] = None


# Reading headers and pixels


def _header_of_usual_jpeg(file: bytes, mode: str) -> _Header | None:
    if not (file.startswith(_JPEG_START) and file.endswith(_FILE_ENDS["JPEG"])):
        return None
    # The frames of a camera have the same header. Parsing it gives up the GIL, for which threads then queue.
    scan = file.find(_JPEG_SCAN, 0, _LONGEST_SHARED_HEADER)
    shared = _shared_jpeg_header(file[: scan + _JPEG_SCAN_HEADER_BYTES]) if scan > 0 else None
    height, width, space = shared or _jpeg_header(file) or (0, 0, "")
    is_too_large = Image.MAX_IMAGE_PIXELS is not None and height * width > Image.MAX_IMAGE_PIXELS
    return None if is_too_large or space not in _PORTABLE_JPEG_SPACES[mode] else (height, width, True)


def _jpeg_header(start: bytes) -> tuple[int, int, str] | None:
    """The height, width and colour space, if these bytes hold a whole header."""
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(start)
    except (ValueError, KeyError):  # the second for a subsampling that it has no name for
        return None
    return (height, width, space) if height > 0 and width > 0 else None


_shared_jpeg_header = functools.lru_cache(maxsize=64)(_jpeg_header)


def _common_sizes(sizes: Ints, samples: Ints, edges: Ints) -> Ints:
    """From the size of each frame, the one that all frames of a sample must share. It is 0 if all are padding."""
    common = np.maximum.reduceat(sizes, edges[:-1])
    differs = (sizes != common[samples]).any(axis=1) & sizes.all(axis=1)
    if differs.any():
        sample = int(samples[differs.argmax()])
        found = {(height, width) for height, width in sizes[samples == sample].tolist() if height}
        raise UndecodableImage(f"its frames differ in size, from {min(found)} to {max(found)}", sample)
    return common


@contextlib.contextmanager
def _open_image(file: bytes, sample: int) -> Iterator[Image.Image]:
    """Open an image. Pillow's errors, also those inside the `with` block, become `UndecodableImage`."""
    try:
        with Image.open(io.BytesIO(file), formats=tuple(_FILE_ENDS)) as image:
            yield image
    except UnidentifiedImageError:
        raise UndecodableImage(f"its {len(file)} bytes are not a JPEG or PNG file", sample) from None
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise UndecodableImage(str(error).rstrip("."), sample) from error


def decode_into(out: np.ndarray, op: Decode, frame: Frame) -> None:
    """Fill `out`, a run of bytes, with an image as HWC."""
    sample, file, is_portable = frame
    if is_portable and file and file.startswith(_JPEG_START):
        try:
            if simplejpeg.decode_jpeg(file, "RGB" if op.mode == "RGB" else "GRAY", buffer=out).size == out.size:
                return
        except ValueError:
            pass
    out[...] = decode_frame(op, sample, file).reshape(-1)


def decode_frame(op: Decode, sample: int, file: ImageBytes) -> np.ndarray:
    """One of a sample's images from Pillow, as HWC, which may be read-only."""
    if file is None:
        channels, height, width = op.after.shape(sample)[-3:]
        return np.zeros((height, width, channels), np.uint8)
    with _open_image(file, sample) as image:
        pixels = _class_numbers(image) if op.mode == "P" else _pixels_in_mode(image, op.mode)
    return pixels.reshape(*pixels.shape[:2], -1)


def _class_numbers(image: Image.Image) -> np.ndarray:
    if image.mode in ("P", "L"):
        return np.array(image)
    if image.mode == "1":
        return np.array(image.convert("L")) // 255
    raise ValueError(f"mode='P' is for palette and 8-bit grey images, but this one is {image.mode}")


def _pixels_in_mode(image: Image.Image, mode: str) -> np.ndarray:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
        high_bytes = np.asarray(image) >> 8
        image = Image.fromarray(high_bytes.astype(np.uint8))
    image.info.pop("transparency", None)  # or Pillow warns that it is lost
    if image.mode != mode:
        image = image.convert(mode)
    return np.asarray(image)
