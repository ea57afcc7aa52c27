"""The size and the pixels of one image file.

simplejpeg takes the usual JPEG files, and holds no GIL meanwhile. Pillow gives the same pixels for those. It takes all
other files, and any that simplejpeg finds fault with, so it alone decides what is damaged.
"""

import contextlib
import functools
import io
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from batchloom.formats.images import pillow_formats
from batchloom.formats.lookalikes import GIT_LFS_MAGIC
from batchloom.kernel.tables import Bytes
from batchloom.transforms.base import UnfitSample
from batchloom.transforms.ops import Decode, Frame, ImageBytes

_JPEG_END = b"\xff\xd9"
_PNG_END = b"IEND\xaeB`\x82"
_JPEG_START = b"\xff\xd8\xff"
FILE_ENDS = (_JPEG_END, _PNG_END)
FILE_STARTS = (_JPEG_START, b"\x89PNG", b"RIFF", b"BM", b"GIF8", b"II*\0", b"MM\0*")
_PORTABLE_JPEG_SPACES = {"RGB": ("YCbCr", "RGB", "Gray"), "L": ("Gray",), "P": ()}  # for each mode
_JPEG_SCAN = b"\xff\xda"  # the marker of a header's last segment
_JPEG_METADATA = b"\xff\xe1"  # the marker of a segment with EXIF or XMP data
_JPEG_SCAN_HEADER_BYTES = 14  # of that segment, with three colours
_LONGEST_SHARED_HEADER = 2048  # a longer one has metadata, which differs from file to file
_PNG_BIT_DEPTH_OFFSET = 24  # of the byte in a PNG's header that gives the bits of each value
_FLIPPED_AXES = [(), (1,), (0, 1), (0,)]  # by EXIF's orientation, from 1 and again from 5

_Header = tuple[int, int, bool]  # an image's height and width, and whether all decoders give the same pixels for it


class UndecodableImage(UnfitSample):
    """A sample's bytes are no image, or a damaged one. Unlike other unfit samples, this is a fault of the data."""


def headers_of(files: Sequence[ImageBytes], samples: list[int], mode: str, orients: bool) -> Iterator[_Header]:
    """The frames of a camera have the same header. Parsing it gives up the GIL, for which threads then queue."""
    start = b""
    header = None
    for file, sample in zip(files, samples, strict=True):
        if file is None:
            yield 0, 0, False
            continue
        if not (start and file.startswith(start) and file.endswith(_JPEG_END)):
            header, start = _header_of_usual_jpeg(file, mode, orients)
        yield header or _header_from_pillow(file, sample, mode, orients)


def _header_from_pillow(file: bytes, sample: int, mode: str, orients: bool) -> _Header:
    with _open_image(file, sample) as image:
        # Pillow would take zeros for data. They follow a cut in a padded row, or in a download that has not finished.
        header_bytes = image.fp.tell() if image.format == "JPEG" else 0  # type: ignore[attr-defined]
        if header_bytes and file.endswith(b"\0") and file.find(_JPEG_END, header_bytes) < 0:
            raise ValueError("it was cut short, and ends in zeros")
        orientation = _orientation(image) if orients else 1
        if orientation > 1:
            return (image.width, image.height, False) if orientation > 4 else (image.height, image.width, False)
        # Pillow refuses a file that was cut short, but other decoders fill in what is missing.
        is_png = image.format == "PNG"
        is_complete = file.endswith(_PNG_END) if is_png else _is_whole_jpeg(file)
        has_8_bits = not is_png or file[_PNG_BIT_DEPTH_OFFSET] == 8
        converts_simply = mode != "P" and image.mode in ("L", mode)
        portable = is_complete and has_8_bits and converts_simply
        return image.height, image.width, portable


def _is_whole_jpeg(file: bytes) -> bool:
    return file.startswith(_JPEG_START) and file.endswith(_JPEG_END)


def _header_of_usual_jpeg(file: bytes, mode: str, orients: bool) -> tuple[_Header | None, bytes]:
    """None for any other file. It comes with the bytes that it follows from, if those are few."""
    if not _is_whole_jpeg(file):
        return None, b""
    scan = file.find(_JPEG_SCAN, 0, _LONGEST_SHARED_HEADER)
    start = file[: scan + _JPEG_SCAN_HEADER_BYTES]
    shared = _shared_jpeg_header(start) if scan > 0 else None
    if orients and (shared is None or _JPEG_METADATA in start):
        return None, b""
    height, width, space = shared or _jpeg_header(file) or (0, 0, "")
    is_too_large = Image.MAX_IMAGE_PIXELS is not None and height * width > Image.MAX_IMAGE_PIXELS
    if is_too_large or space not in _PORTABLE_JPEG_SPACES[mode]:
        return None, b""
    return (height, width, True), start if shared else b""


def _jpeg_header(start: bytes) -> tuple[int, int, str] | None:
    """The height, width and colour space, if these bytes hold a whole header."""
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(start)
    except (ValueError, KeyError):  # the second for a subsampling that it has no name for
        return None
    return (height, width, space) if height > 0 and width > 0 else None


_shared_jpeg_header = functools.lru_cache(maxsize=64)(_jpeg_header)


@contextlib.contextmanager
def _open_image(file: bytes, sample: int) -> Iterator[Image.Image]:
    """Open an image. Pillow's errors, also those inside the `with` block, become `UndecodableImage`."""
    try:
        with Image.open(io.BytesIO(file), formats=pillow_formats()) as image:
            yield image
    except UnidentifiedImageError:
        cause = f"its {len(file)} bytes are not JPEG, PNG or another known format"
        if file.startswith(GIT_LFS_MAGIC):
            cause = "it is a Git LFS pointer, which `git lfs pull` replaces"
        raise UndecodableImage(cause, sample) from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UndecodableImage(str(error).rstrip("."), sample) from error


def _orientation(image: Image.Image) -> int:
    """EXIF's number: 1 is upright, and from 5 on the sides are swapped."""
    if image.format == "TIFF":  # Pillow always turns those
        return 1
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # PNG's own would decode the file
    except (SyntaxError, ValueError, struct.error):  # viewers too show an image whose metadata is damaged
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def decode_into(out: Bytes, op: Decode, frame: Frame) -> None:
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
        orientation = _orientation(image) if op.orients else 1
        pixels = _class_numbers(image) if op.mode == "P" else _pixels_in_mode(image, op.mode)
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    if pixels.shape[:2] != op.after.shape(sample)[-2:]:
        raise UndecodableImage("its size is not the one in its header", sample)
    return np.flip(pixels, _FLIPPED_AXES[(orientation - 1) % 4])


def _class_numbers(image: Image.Image) -> np.ndarray:
    if image.mode in ("P", "L"):
        return np.array(image)
    if image.mode == "1":
        return np.array(image.convert("L")) // 255
    raise ValueError(f"mode='P' is for palette and 8-bit grey images, but this one is {image.mode}")


def _pixels_in_mode(image: Image.Image, mode: str) -> np.ndarray:
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("it holds floats or signed numbers, which have no range to scale from")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
        high_bytes = np.asarray(image) >> 8
        image = Image.fromarray(high_bytes.astype(np.uint8))
    image.info.pop("transparency", None)  # or Pillow warns that it is lost
    if image.mode != mode:
        image = image.convert(mode)
    return np.asarray(image)
