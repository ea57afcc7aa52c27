"""JPEG and PNG bytes to pixels, with Pillow."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform, Unfit
from batchloom.transforms.ops import Decode, Form, Op

_CHANNELS = {"RGB": 3, "L": 1, "P": 1}
_ENDS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class Undecodable(Unfit):
    pass


@dataclass(frozen=True)
class Encoded(Form):
    """The form of rows of bytes, with the bytes: an image's size is in its header."""

    rows: Sequence[np.ndarray] = ()


@dataclass(eq=False)
class DecodeImage(Transform):
    """Decodes JPEG or PNG bytes to uint8 CHW. Alpha is dropped, and EXIF orientation is ignored.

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
        shapes, plain = [], []
        for sample, row in enumerate(form.rows):
            with _opened(row, sample) as image:
                shapes.append((_CHANNELS[self.mode], image.height, image.width))
                # Other decoders fill in what is missing from a file that was cut short.
                whole = row[-16:].tobytes().endswith(_ENDS.get(image.format or "", _ENDS["JPEG"]))
                deep = image.format == "PNG" and row[24] != 8  # its header's bits for each value
                plain.append(whole and not deep and image.mode in ("L", self.mode) and self.mode != "P")
        return [Decode(form, Form(np.array(shapes, np.int64), torch.uint8), self.mode, plain)]


@contextlib.contextmanager
def _opened(row: np.ndarray, sample: int) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(row.tobytes()), formats=tuple(_ENDS)) as image:
            yield image
    except UnidentifiedImageError:
        raise Undecodable(f"its {len(row)} bytes are not a JPEG or PNG file", sample) from None
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise Undecodable(str(error).rstrip("."), sample) from error


def decoded(row: np.ndarray, mode: str, sample: int) -> np.ndarray:
    """One image as HWC. Pillow releases the GIL while it decodes."""
    with _opened(row, sample) as image:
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
