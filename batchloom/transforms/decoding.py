"""Decoding JPEG and PNG bytes to pixels.

simplejpeg takes the usual JPEG files, and holds no GIL meanwhile. Pillow gives the same pixels for those. It takes all
other files, and any that simplejpeg finds fault with, so it alone decides what is damaged.
"""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import simplejpeg
import torch
from PIL import Image, UnidentifiedImageError

from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform, UnfitSample
from batchloom.transforms.encoded import FILE_ENDS, JPEG_START, EncodedSpec
from batchloom.transforms.ops import Decode, ImageBytes, Op, TensorSpec

_CHANNELS_BY_MODE = {"RGB": 3, "L": 1, "P": 1}
_PORTABLE_JPEG_SPACES = {"RGB": ("YCbCr", "RGB", "Gray"), "L": ("Gray",), "P": ()}  # for each mode
_PNG_BIT_DEPTH_OFFSET = 24  # of the byte in a PNG's header that gives the bits of each value

ImageSize = tuple[int, int]  # height and width


class UndecodableImage(UnfitSample):
    """A sample's bytes are no image, or a damaged one. Unlike other unfit samples, this is a fault of the data."""


class _ImageHeader(NamedTuple):
    """What is known of an image file without decoding it."""

    size: ImageSize
    portable: bool  # whether all decoders give the same pixels for it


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

        sizes = []
        portable = []
        for sample, files in enumerate(spec.files):
            headers = [None if file is None else self._read_header(file, sample) for file in files]
            sizes.append(_common_size(headers, sample))
            portable.append([header is not None and header.portable for header in headers])

        # A sample that is all padding has no size of its own, and takes that of the first real one.
        first_size = next((size for size in sizes if size is not None), None)
        if first_size is None:
            raise self.unfit(key, spec, "all its steps are padding, so their size is unknown. Set `pad` to 'edge'")
        sizes_or_first = [first_size if size is None else size for size in sizes]

        leading_axes = spec.shapes[:, :-1]
        channels = np.full(len(spec), _CHANNELS_BY_MODE[self.mode])
        shapes = np.column_stack([leading_axes, channels, sizes_or_first])
        return [Decode(spec, TensorSpec(shapes, torch.uint8), mode=self.mode, files=spec.files, portable=portable)]

    def _read_header(self, file: bytes, sample: int) -> _ImageHeader:
        size = _size_of_usual_jpeg(file, self.mode)
        if size is not None:
            return _ImageHeader(size, portable=True)
        with _open_image(file, sample) as image:
            # Pillow refuses a file that was cut short, but other decoders fill in what is missing.
            is_png = image.format == "PNG"
            is_complete = file.endswith(FILE_ENDS["PNG" if is_png else "JPEG"])
            has_8_bits = not is_png or file[_PNG_BIT_DEPTH_OFFSET] == 8
            converts_simply = self.mode != "P" and image.mode in ("L", self.mode)
            portable = is_complete and has_8_bits and converts_simply
            return _ImageHeader((image.height, image.width), portable)


def _size_of_usual_jpeg(file: bytes, mode: str) -> ImageSize | None:
    if not (file.startswith(JPEG_START) and file.endswith(FILE_ENDS["JPEG"])):
        return None
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(file)
    except (ValueError, KeyError):  # the second for a subsampling that it has no name for
        return None
    is_too_large = Image.MAX_IMAGE_PIXELS is not None and height * width > Image.MAX_IMAGE_PIXELS
    return None if is_too_large or space not in _PORTABLE_JPEG_SPACES[mode] else (height, width)


def _common_size(headers: Sequence[_ImageHeader | None], sample: int) -> ImageSize | None:
    """The size that all frames of a sample must share, or None if all of them are padding."""
    sizes = {header.size for header in headers if header is not None}
    if len(sizes) > 1:
        raise UndecodableImage(f"its frames differ in size, from {min(sizes)} to {max(sizes)}", sample)
    return sizes.pop() if sizes else None


@contextlib.contextmanager
def _open_image(file: bytes, sample: int) -> Iterator[Image.Image]:
    """Open an image. Pillow's errors, also those inside the `with` block, become `UndecodableImage`."""
    try:
        with Image.open(io.BytesIO(file), formats=tuple(FILE_ENDS)) as image:
            yield image
    except UnidentifiedImageError:
        raise UndecodableImage(f"its {len(file)} bytes are not a JPEG or PNG file", sample) from None
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise UndecodableImage(str(error).rstrip("."), sample) from error


def decode_sample(op: Decode, sample: int, out: np.ndarray) -> None:
    """Fill `out`, a run of bytes, with a sample's images as HWC."""
    files = op.files[sample]
    frames = (out,) if len(files) == 1 else out.reshape(len(files), -1)
    for file, is_portable, frame in zip(files, op.portable[sample], frames, strict=True):
        if not (is_portable and file and _decode_jpeg(file, op.mode, frame)):
            frame[...] = decode_frame(op, sample, file).reshape(-1)


def _decode_jpeg(file: bytes, mode: str, out: np.ndarray) -> bool:
    """Whether it is a JPEG file, and a sound one."""
    if not file.startswith(JPEG_START):
        return False
    try:
        return simplejpeg.decode_jpeg(file, "RGB" if mode == "RGB" else "GRAY", buffer=out).size == out.size
    except ValueError:
        return False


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
