"""Drawing a batch, for `preview`: a panel for each key, with a cell for each sample."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# In pixels.
_SHEET_WIDTH = 1160
_GAP = 8  # between cells
_LINE_HEIGHT = 14
_CAPTION_GAP = 2  # between a cell and its caption
_SMALL_IMAGE_SIDE = 136  # smaller images are enlarged up to this
_LARGE_IMAGE_SIDE = 280  # larger images are reduced to this
_CURVE_WIDTH = 280
_CURVE_HEIGHT = 96

_MAX_CAPTION_LINES = 2
# Text is fitted a character at a time, so a very long one is first cut to these lengths.
_MAX_CAPTION_CHARACTERS = 80
_MAX_TITLE_CHARACTERS = 400

# A matrix is drawn as curves if it has this few rows or columns, and is at least this many times longer than that.
_MAX_CURVES = 6
_MIN_CURVE_ASPECT = 4

_DECIBEL_RANGE = 100  # below the largest value; without a floor, silence would take up the whole scale
_MIN_MAGNITUDE = 1e-30  # keeps the logarithm of zero finite

_RGB_CHANNELS = 3
_RGBA_CHANNELS = 4
_NOT_FINITE_COLOUR = (255, 0, 255)
_CURVE_COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b")
_CURVE_BACKGROUND = "#f4f4f4"
_FRAME_COLOUR = "#bbbbbb"

SamplesByKey = Mapping[str, Sequence[Any]]


def can_draw(samples: Sequence[Any]) -> bool:
    """Whether the samples are numeric arrays, and not all of them single numbers."""
    are_numeric = all(isinstance(sample, np.ndarray) and sample.dtype.kind in "biufc" for sample in samples)
    return are_numeric and any(sample.size > 1 for sample in samples)


def draw_batch(batch: SamplesByKey, keys: Sequence[str]) -> Image.Image:
    """One sheet with a panel for each of `keys`. The batch's single numbers and strings are the captions."""
    labels = {key: samples for key, samples in batch.items() if not can_draw(samples)}
    panels = [_draw_panel(key, batch[key], labels) for key in keys]

    sheet = Image.new("RGB", (_SHEET_WIDTH, sum(panel.height for panel in panels)), "white")
    top = 0
    for panel in panels:
        sheet.paste(panel, (0, top))
        top += panel.height
    return sheet


def _draw_panel(key: str, samples: Sequence[np.ndarray], labels: SamplesByKey) -> Image.Image:
    largest = max(samples, key=lambda sample: sample.size)
    arrays, notes = _as_images_or_curves(samples, largest.shape)

    # All samples share one scale, so that a dark or flat one shows as such.
    low, high = _finite_range(arrays)
    if largest.dtype.kind == "c":
        low = max(low, high - _DECIBEL_RANGE)
    scaled = [_scale_to_unit(array, low, high) for array in arrays]

    if scaled[0].ndim == 2:
        most_steps = max(curves.shape[1] for curves in scaled)
        cells = [_draw_curves(curves, most_steps) for curves in scaled]
    else:
        longest_side = max(max(image.shape[:2]) for image in scaled)
        cells = [_draw_image(image, longest_side) for image in scaled]

    title = f"{key}: {largest.dtype} {largest.shape}, {', '.join(notes)}, from {low:.4g} to {high:.4g}"
    if not all(np.isfinite(array).all() for array in arrays):
        title += "; NaN and infinity are magenta"
    captions = [_caption(labels, sample) for sample in range(len(cells))]
    return _lay_out_grid(title, cells, captions)


def _as_images_or_curves(
    samples: Sequence[np.ndarray], largest_shape: tuple[int, ...]
) -> tuple[list[np.ndarray], list[str]]:
    """Each sample as (height, width, 1 or 3) or as (curves, steps), and notes that say how it was made so.

    The shape of the largest sample decides for all of them.
    """
    notes = []
    axes = [axis for axis, length in enumerate(largest_shape) if length != 1]  # by their original numbers
    shape = [largest_shape[axis] for axis in axes]
    arrays = [sample.reshape([sample.shape[axis] for axis in axes]) for sample in samples]

    if arrays[0].dtype.kind == "c":
        arrays = [_decibels(array) for array in arrays]
        notes.append("magnitude in dB")

    while len(shape) > 2 and not _is_colour_image(shape):
        axis = _axis_to_slice(shape)
        arrays = [array.take(array.shape[axis] // 2, axis) for array in arrays]
        notes.append(f"slice {shape[axis] // 2} of axis {axes[axis]}")
        del axes[axis]
        del shape[axis]

    arrays = [array.astype(np.float64) for array in arrays]
    if len(shape) == 3 and shape[0] == _RGB_CHANNELS:
        arrays = [np.moveaxis(array, 0, 2)[..., :_RGB_CHANNELS] for array in arrays]
        notes.append("RGB from CHW")
    elif len(shape) == 3:
        arrays = [array[..., :_RGB_CHANNELS] for array in arrays]
        notes.append("RGB from HWC")
    elif _is_grey_image(shape):
        arrays = [array[..., np.newaxis] for array in arrays]
        notes.append("grey")
    else:
        if shape[0] > shape[-1]:  # the steps are the longer axis
            arrays = [array.T for array in arrays]
        arrays = [np.atleast_2d(array) for array in arrays]
        notes.append("curves")
    return arrays, notes


def _decibels(array: np.ndarray) -> np.ndarray:
    magnitude = np.abs(array).astype(np.float64)
    return 20 * np.log10(magnitude + _MIN_MAGNITUDE)


def _is_colour_image(shape: list[int]) -> bool:
    return len(shape) == 3 and (shape[0] == _RGB_CHANNELS or shape[2] in (_RGB_CHANNELS, _RGBA_CHANNELS))


def _is_grey_image(shape: list[int]) -> bool:
    if len(shape) != 2:
        return False
    short_side, long_side = sorted(shape)
    return short_side > _MAX_CURVES or long_side < _MIN_CURVE_ASPECT * short_side


def _axis_to_slice(shape: list[int]) -> int:
    """The first axis, unless the shape is that of a square image with its channels last."""
    has_channels_last = len(shape) == 3 and shape[0] == shape[1] and shape[2] < shape[0]
    return 2 if has_channels_last else 0


def _finite_range(arrays: Sequence[np.ndarray]) -> tuple[float, float]:
    """The lowest and the highest finite value, or zeros if there is none."""
    finite_parts = [array[np.isfinite(array)] for array in arrays]
    low = min((float(part.min()) for part in finite_parts if part.size), default=0.0)
    high = max((float(part.max()) for part in finite_parts if part.size), default=0.0)
    return low, high


def _scale_to_unit(array: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` to 0 and `high` to 1. Values that are not finite become NaN."""
    span = high - low if high != low else 1
    with np.errstate(all="ignore"):
        scaled = np.clip((array - low) / span, 0, 1)
    return np.where(np.isfinite(array), scaled, np.nan)


def _draw_image(values: np.ndarray, longest_side: int) -> Image.Image:
    """Draw values from 0 to 1, of shape (height, width, 1 or 3). `longest_side` is that of all the panel's images."""
    if not values.size:
        return Image.new("RGB", (1, 1), "white")

    zoom: float
    if longest_side <= _SMALL_IMAGE_SIDE:
        zoom = _SMALL_IMAGE_SIDE // longest_side  # a whole multiple keeps the pixels square and sharp
    else:
        zoom = min(1.0, _LARGE_IMAGE_SIDE / longest_side)
    height, width, _ = values.shape
    size = (max(1, round(width * zoom)), max(1, round(height * zoom)))

    levels = np.nan_to_num(values) * 255 + 0.5  # the half makes the cast round
    pixels = np.broadcast_to(levels, (height, width, _RGB_CHANNELS)).astype(np.uint8)
    resampling = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX
    image = Image.fromarray(pixels).resize(size, resampling)

    # A pixel is marked if any value that went into it is not finite.
    is_nan = np.isnan(values).any(axis=2)
    nan_share = Image.fromarray(is_nan.astype(np.float32)).resize(size, Image.Resampling.BOX)
    image.paste(_NOT_FINITE_COLOUR, mask=Image.fromarray(np.asarray(nan_share) > 0))
    return image


def _draw_curves(curves: np.ndarray, most_steps: int) -> Image.Image:
    """Draw values from 0 to 1, of shape (curves, steps). A curve of `most_steps` fills the width."""
    image = Image.new("RGB", (_CURVE_WIDTH, _CURVE_HEIGHT), _CURVE_BACKGROUND)
    steps = curves.shape[1]
    if steps == 0:
        return image

    draw = ImageDraw.Draw(image)
    columns = np.rint(np.arange(steps) * (_CURVE_WIDTH - 1) / max(1, most_steps - 1))  # of pixels, for each step
    first_steps = np.flatnonzero(np.diff(columns, prepend=-1))  # of each column
    for curve, colour in zip(curves, _CURVE_COLOURS, strict=False):
        # The line visits both extremes of each column, so that no spike falls between two columns.
        lowest = np.fmin.reduceat(curve, first_steps)
        highest = np.fmax.reduceat(curve, first_steps)
        extremes = np.column_stack([lowest, highest]).ravel()

        x = columns[first_steps].repeat(2)
        y = 1 + (1 - extremes) * (_CURVE_HEIGHT - 3)  # one pixel stays free at the top and at the bottom
        points = np.column_stack([x, y])[~np.isnan(extremes)]
        draw.line(points.ravel().tolist(), colour)

    nan_columns = np.unique(columns[np.isnan(curves).any(axis=0)])
    for column in nan_columns.tolist():
        draw.line([column, 0, column, _CURVE_HEIGHT], _NOT_FINITE_COLOUR)
    return image


def _caption(labels: SamplesByKey, sample: int) -> list[str]:
    """Lines such as `y=3`, for the sample's single numbers and strings."""
    lines = []
    for key, values in labels.items():
        if sample >= len(values):
            continue
        value = values[sample]
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()

        if isinstance(value, float):
            lines.append(f"{key}={value:.4g}")
        elif isinstance(value, str | int):
            lines.append(f"{key}={value}"[:_MAX_CAPTION_CHARACTERS])
    return lines[:_MAX_CAPTION_LINES]


def _lay_out_grid(title: str, cells: Sequence[Image.Image], captions: Sequence[Sequence[str]]) -> Image.Image:
    """A panel with the title on top, and below it the cells in rows, each framed and above its caption."""
    cell_width = max(_SMALL_IMAGE_SIDE, *(cell.width for cell in cells))
    cell_height = max(cell.height for cell in cells)
    caption_height = _LINE_HEIGHT * max(map(len, captions))
    column_width = cell_width + _GAP
    row_height = cell_height + caption_height + _GAP
    title_height = _GAP + _LINE_HEIGHT + _GAP
    column_count = (_SHEET_WIDTH - _GAP) // column_width
    row_count = math.ceil(len(cells) / column_count)

    panel = Image.new("RGB", (_SHEET_WIDTH, title_height + row_count * row_height), "white")
    draw = ImageDraw.Draw(panel)
    font = ImageFont.load_default()

    def write(text: str, x: int, y: int, max_width: int) -> None:
        text = text.encode("unicode_escape").decode()  # the built-in font has little beyond ASCII
        while text and draw.textlength(text, font) > max_width:
            text = text[:-1]
        draw.text((x, y), text, "black", font)

    write(title[:_MAX_TITLE_CHARACTERS], x=_GAP, y=_GAP, max_width=_SHEET_WIDTH - 2 * _GAP)
    for number, (cell, caption) in enumerate(zip(cells, captions, strict=True)):
        row, column = divmod(number, column_count)
        left = _GAP + column * column_width
        top = title_height + row * row_height
        panel.paste(cell, (left, top))
        draw.rectangle([left - 1, top - 1, left + cell.width, top + cell.height], outline=_FRAME_COLOUR)

        caption_top = top + cell_height + _CAPTION_GAP
        for line_number, line in enumerate(caption):
            write(line, x=left, y=caption_top + line_number * _LINE_HEIGHT, max_width=cell_width)
    return panel
