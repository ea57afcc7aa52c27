"""Telling encoded images from other bytes, and the transforms that make batches of them."""

import contextlib
import io
from itertools import takewhile
from typing import Any

import numpy as np
from PIL import Image

from batchloom.cli.inspection.array_names import is_target
from batchloom.datasets.arrays import ArrayDataset
from batchloom.errors import DataError
from batchloom.formats.images import pillow_formats

_FAULTS = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)
_LEAST_FILE_BYTES = 64
_SAMPLES_LOOKED_AT = 4
_USUAL_SIDE = 224


def as_image(value: Any) -> Image.Image | None:
    """The image that a sample's value is the file of, not yet decoded, or None."""
    if isinstance(value, str):
        value = value.encode("utf-8", "surrogateescape")
    elif isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
        value = value.tobytes()
    if not isinstance(value, bytes):
        return None
    try:
        return Image.open(io.BytesIO(value), formats=pillow_formats())
    except _FAULTS:
        return None


def undecodable(values: np.ndarray, are_images: bool) -> np.ndarray:
    """For each of these rows of bytes, whether it fails as an image. Unless `are_images`, most must be one for that."""
    found = 0
    fails = np.ones(len(values), bool)
    for row, value in enumerate(values):
        if image := as_image(value):
            found += 1
            with contextlib.suppress(*_FAULTS):
                image.load()
                fails[row] = False
    return fails & (are_images or 2 * found > len(values))


def decoded(samples: list[Any]) -> list[Any]:
    """The samples as RGB pixels, HWC, if they are image files, and else as they are."""
    images = list(takewhile(bool, map(as_image, samples)))
    if len(images) < len(samples):
        return samples
    return [np.asarray(image.convert("RGB")) for image in images if image]


def decoding_transforms(dataset: ArrayDataset) -> list[dict[str, Any]]:
    """Configs of the transforms that decode the dataset's images and give them one size. A few are read for that."""
    images = _some_images(dataset)
    if not images:
        return []

    transforms = []
    for key, examples in images.items():
        is_mask = is_target(key) and all(image.mode in ("P", "L", "1") for image in examples)
        transforms.append(_transform("DecodeImage", key, **({"mode": "P"} if is_mask else {})))

    sizes = {key: {(image.height, image.width) for image in examples} for key, examples in images.items()}
    if len(images) == 1 and len(*sizes.values()) > 1:
        return [*transforms, _transform("RandomResizedCrop", *images, size=_USUAL_SIDE)]
    for key, seen in sizes.items():  # those that were not looked at may have other sizes
        transforms.append(_transform("Resize", key, size=list(*seen) if len(seen) == 1 else [_USUAL_SIDE] * 2))
    return transforms


def _transform(name: str, key: str, **arguments: Any) -> dict[str, Any]:
    return {"_target_": f"batchloom.transforms.{name}", "field": key, **arguments}


def _some_images(dataset: ArrayDataset) -> dict[str, list[Image.Image]]:
    keys = [key for key, field in dataset._sample_fields.items() if _may_hold_files(field.dtype, field.shape)]
    if not keys:
        return {}

    samples = []
    with dataset:
        for index in np.unique(np.linspace(0, len(dataset) - 1, _SAMPLES_LOOKED_AT).astype(int)):
            try:
                samples.append(dataset[index])
            except DataError:  # `check` reports damage
                continue
    images = {key: [image for sample in samples if (image := as_image(sample[key]))] for key in keys}
    return {key: found for key, found in images.items() if found}


def _may_hold_files(dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    if dtype == np.uint8:
        return len(shape) == 1 and shape[0] >= _LEAST_FILE_BYTES
    return not shape and (dtype.kind == "O" or (dtype.kind in "SV" and dtype.itemsize >= _LEAST_FILE_BYTES))
