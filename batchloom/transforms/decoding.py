"""JPEG and PNG bytes to pixels, with Pillow."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform, UnfitSample
from batchloom.transforms.encoded import ENDS, Encoded, File
from batchloom.transforms.ops import Decode, Form, Op

_CHANNELS = {"RGB": 3, "L": 1, "P": 1}

Size = tuple[int, int]  # height and width


class Undecodable(UnfitSample):
    pass


@dataclass(eq=False)
class DecodeImage(Transform):
    """Decodes JPEG or PNG bytes to uint8 CHW. Alpha is dropped, and EXIF orientation is ignored.

    Leading axes, such as those of a window, are kept. A step that was padded with a number becomes a black image.

    Args:
        mode: "RGB", "L" for one grey channel, or "P" for the class numbers of a palette or grey mask.
    """

    mode: str = "RGB"

    def check(self) -> None:
        if self.mode not in tuple(_CHANNELS):
            raise self.invalid("mode", "'RGB', 'L' or 'P'")

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        if not isinstance(form, Encoded):
            raise self.unfit(key, form, "it needs each file's bytes as they are stored, in a row of uint8")
        sizes = []
        plain = []
        for sample, files in enumerate(form.files):
            headers = [None if file is None else self._header(file, sample) for file in files]
            sizes.append(_one_size([size for size, _ in filter(None, headers)], sample))
            plain.append([header is not None and header[1] for header in headers])
        # A sample of nothing but padding takes another's size.
        usual = next(filter(None, sizes), None)
        if usual is None:
            raise self.unfit(key, form, "all its steps are padding, so their size is unknown. Set `pad` to 'edge'")
        images = np.array([(_CHANNELS[self.mode], *(size or usual)) for size in sizes], np.int64)
        after = Form(np.column_stack([form.shapes[:, :-1], images]), torch.uint8)
        return [Decode(form, after, self.mode, form.files, plain)]

    def _header(self, file: bytes, sample: int) -> tuple[Size, bool]:
        """An image's size, and whether all decoders agree on it."""
        with _opened(file, sample) as image:
            # Other decoders fill in what is missing from a file that was cut short.
            whole = file.endswith(ENDS.get(image.format or "", ENDS["JPEG"]))
            deep = image.format == "PNG" and file[24] != 8  # its header's bits for each value
            plain = whole and not deep and image.mode in ("L", self.mode) and self.mode != "P"
            return (image.height, image.width), plain


def _one_size(sizes: Sequence[Size], sample: int) -> Size | None:
    if len(set(sizes)) > 1:
        raise Undecodable(f"its frames differ in size, from {min(sizes)} to {max(sizes)}", sample)
    return sizes[0] if sizes else None


@contextlib.contextmanager
def _opened(file: bytes, sample: int) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file), formats=tuple(ENDS)) as image:
            yield image
    except UnidentifiedImageError:
        raise Undecodable(f"its {len(file)} bytes are not a JPEG or PNG file", sample) from None
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise Undecodable(str(error).rstrip("."), sample) from error


def decoded_sample(op: Decode, sample: int) -> np.ndarray:
    """All images of a sample, as CHW after its leading axes."""
    frames = [decoded_frame(op, sample, file).transpose(2, 0, 1) for file in op.files[sample]]
    return frames[0] if op.after.ndim == 3 else np.stack(frames).reshape(op.after.shape(sample))


def decoded_frame(op: Decode, sample: int, file: File) -> np.ndarray:
    """One of a sample's images, as HWC."""
    channels, height, width = op.after.shape(sample)[-3:]
    return np.zeros((height, width, channels), np.uint8) if file is None else _decoded(file, op.mode, sample)


def _decoded(file: bytes, mode: str, sample: int) -> np.ndarray:
    """Pillow releases the GIL while it decodes."""
    with _opened(file, sample) as image:
        if mode == "P":
            if image.mode not in ("P", "L", "1"):
                raise ValueError(f"mode='P' is for palette and 8-bit grey images, but this one is {image.mode}")
            pixels = np.array(image) if image.mode != "1" else np.array(image.convert("L")) // 255
        else:
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image.info.pop("transparency", None)  # or Pillow warns that it is lost
            pixels = np.array(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(*pixels.shape[:2], -1)
