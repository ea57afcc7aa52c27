"""Finding the image files in a field, and decoding them. A sample has one, or several along its leading axes.

simplejpeg takes the usual JPEG files, and holds no GIL meanwhile. Pillow gives the same pixels for those. It takes all
other files, and any that simplejpeg finds fault with, so it alone decides what is damaged.
"""

import contextlib
import functools
import io
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from batchloom.formats.images import pillow_formats
from batchloom.kernel.memory import address
from batchloom.kernel.program import scratch_for
from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, edges_of
from batchloom.sampling.draws import Draws
from batchloom.sizes import KIB
from batchloom.transforms.base import Key, Transform, UnfitSample
from batchloom.transforms.ops import Decode, Frame, ImageBytes, Op, TensorSpec
from batchloom.transforms.pixel_cache import PixelCache, key_of

_JPEG_END = b"\xff\xd9"
_PNG_END = b"IEND\xaeB`\x82"
_JPEG_START = b"\xff\xd8\xff"
_FILE_STARTS = (_JPEG_START, b"\x89PNG", b"RIFF", b"BM", b"GIF8", b"II*\0", b"MM\0*")
_CHANNELS_BY_MODE = {"RGB": 3, "L": 1, "P": 1}
_PORTABLE_JPEG_SPACES = {"RGB": ("YCbCr", "RGB", "Gray"), "L": ("Gray",), "P": ()}  # for each mode
_JPEG_SCAN = b"\xff\xda"  # the marker of a header's last segment
_JPEG_METADATA = b"\xff\xe1"  # the marker of a segment with EXIF or XMP data
_JPEG_SCAN_HEADER_BYTES = 14  # of that segment, with three colours
_LONGEST_SHARED_HEADER = 2048  # a longer one has metadata, which differs from file to file
_PNG_BIT_DEPTH_OFFSET = 24  # of the byte in a PNG's header that gives the bits of each value
_FLIPPED_AXES = [(), (1,), (0, 1), (0,)]  # by EXIF's orientation, from 1 and again from 5
_DECODED_AT_A_TIME = 512 * KIB  # which are still in the CPU's cache for the next step

_Header = tuple[int, int, bool]  # an image's height and width, and whether all decoders give the same pixels for it


class UndecodableImage(UnfitSample):
    """A sample's bytes are no image, or a damaged one. Unlike other unfit samples, this is a fault of the data."""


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
        found = itertools.chain.from_iterable(self._headers_of(spec.files, samples.tolist()))
        headers = np.fromiter(found, np.int64).reshape(-1, 3)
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

    def _headers_of(self, files: Sequence[ImageBytes], samples: list[int]) -> Iterator[_Header]:
        """The frames of a camera have the same header. Parsing it gives up the GIL, for which threads then queue."""
        start = b""
        header = None
        for file, sample in zip(files, samples, strict=True):
            if file is None:
                yield 0, 0, False
                continue
            if not (start and file.startswith(start) and file.endswith(_JPEG_END)):
                header, start = _header_of_usual_jpeg(file, self.mode, self.apply_exif_orientation)
            yield header or self._header_from_pillow(file, sample)

    def _header_from_pillow(self, file: bytes, sample: int) -> _Header:
        with _open_image(file, sample) as image:
            orientation = _orientation(image) if self.apply_exif_orientation else 1
            if orientation > 1:
                return (image.width, image.height, False) if orientation > 4 else (image.height, image.width, False)
            # Pillow refuses a file that was cut short, but other decoders fill in what is missing.
            is_png = image.format == "PNG"
            is_complete = file.endswith(_PNG_END) if is_png else _is_whole_jpeg(file)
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
    return any(file is None or file.startswith(_FILE_STARTS) for file in files)


def _without_zero_padding(row: bytes) -> bytes:
    """Trailing zeros count as padding only if the end of a file comes just before them."""
    if not row.endswith(b"\0"):
        return row
    stripped = row.rstrip(b"\0")
    return stripped if stripped.endswith((_JPEG_END, _PNG_END)) else row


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
        with Image.open(io.BytesIO(file), formats=pillow_formats()) as image:
            yield image
    except UnidentifiedImageError:
        raise UndecodableImage(
            f"its {len(file)} bytes are not an image in a known format, such as JPEG or PNG", sample
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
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


class Decoder:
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
        self._space = "RGB" if op.mode == "RGB" else "GRAY"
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
                self._decode_into(out, self._op.frames[frame])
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

    def _decode_into(self, out: Bytes, frame: Frame) -> None:
        sample, file, is_portable = frame
        if is_portable and file and file.startswith(_JPEG_START):
            try:
                if simplejpeg.decode_jpeg(file, self._space, buffer=out).size == out.size:
                    return
            except ValueError:
                pass
        out[...] = decode_frame(self._op, sample, file).reshape(-1)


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
