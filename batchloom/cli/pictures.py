"""Drawing samples: a panel for each key of a batch, with a cell for each sample."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_WIDTH, _GAP, _LINE = 1160, 8, 14  # pixels: of the sheet, between cells, of a line of text
_IMAGE_SIDE, _LARGE_SIDE, _CURVE_SIZE = 136, 280, (280, 96)
_MOST_CURVES = 6  # a matrix with so few rows or columns is that many curves, not an image
_CAPTION_LINES = 2
_NOT_FINITE = (255, 0, 255)
_CURVE_COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b")


def can_draw(samples: Sequence[Any]) -> bool:
    numeric = all(isinstance(sample, np.ndarray) and sample.dtype.kind in "biufc" for sample in samples)
    return numeric and any(sample.size > 1 for sample in samples)


def sheet(batch: Mapping[str, Sequence[Any]], keys: Sequence[str]) -> Image.Image:
    """Panels for these keys. Single numbers and strings, such as labels, are the captions."""
    labels = {key: values for key, values in batch.items() if not can_draw(values)}
    panels = [_panel(key, batch[key], labels) for key in keys]
    whole = Image.new("RGB", (_WIDTH, sum(panel.height for panel in panels)), "white")
    for at, panel in enumerate(panels):
        whole.paste(panel, (0, sum(above.height for above in panels[:at])))
    return whole


def _panel(key: str, samples: Sequence[np.ndarray], labels: Mapping[str, Sequence[Any]]) -> Image.Image:
    largest = max(samples, key=lambda sample: sample.size)
    shown, how = _arranged(samples, largest.shape)
    finite = [sample[np.isfinite(sample)] for sample in shown]
    low = min((float(values.min()) for values in finite if values.size), default=0.0)
    high = max((float(values.max()) for values in finite if values.size), default=0.0)
    if largest.dtype.kind == "c":
        low = max(low, high - 100)  # dB: silence would take up the whole scale
    faulty = any(values.size < sample.size for values, sample in zip(finite, shown, strict=True))
    title = f"{key}: {largest.dtype} {largest.shape}, {how}, from {low:.4g} to {high:.4g}"
    title += "; NaN and infinity are magenta" * faulty
    # One scale for all samples, so that a dark or flat one shows as such.
    with np.errstate(all="ignore"):
        scaled = [np.where(np.isfinite(s), np.clip((s - low) / (high - low or 1), 0, 1), np.nan) for s in shown]
    if shown[0].ndim == 2:
        cells = [_curves(sample, max(other.shape[1] for other in scaled)) for sample in scaled]
    else:
        cells = [_image(sample, max(max(other.shape[:2]) for other in scaled)) for sample in scaled]
    return _grid(title, cells, [_caption(labels, at) for at in range(len(cells))])


def _arranged(samples: Sequence[np.ndarray], shape: tuple[int, ...]) -> tuple[list[np.ndarray], str]:
    """Each sample as (curves, steps) or (height, width, 1 or 3), and how it got so. The largest one decides."""
    notes, axes = [], [axis for axis, length in enumerate(shape) if length != 1]
    values = [sample.reshape([sample.shape[axis] for axis in axes]) for sample in samples]
    if values[0].dtype.kind == "c":
        values = [20 * np.log10(np.abs(sample).astype(np.float64) + 1e-30) for sample in values]
        notes.append("magnitude in dB")
    sides = [shape[axis] for axis in axes]
    while len(sides) > 3 or (len(sides) == 3 and 3 not in (sides[0], sides[2]) and sides[2] != 4):
        axis = 2 if len(sides) == 3 and sides[2] < sides[0] and sides[0] == sides[1] else 0
        notes.append(f"slice {sides[axis] // 2} of axis {axes.pop(axis)}")
        values = [sample.take(sample.shape[axis] // 2, axis) for sample in values]
        del sides[axis]
    values = [sample.astype(np.float64) for sample in values]
    if len(sides) == 3:
        first = sides[0] == 3
        values = [(np.moveaxis(sample, 0, 2) if first else sample)[..., :3] for sample in values]
        notes.append(f"RGB from {'CHW' if first else 'HWC'}")
    elif len(sides) == 2 and (min(sides) > _MOST_CURVES or max(sides) < 4 * min(sides)):
        values = [sample[..., None] for sample in values]
        notes.append("grey")
    else:
        values = [np.atleast_2d(sample.T if sides[-1] < sides[0] else sample) for sample in values]
        notes.append("curves")
    return values, ", ".join(notes)


def _image(values: np.ndarray, longest: int) -> Image.Image:
    if not values.size:
        return Image.new("RGB", (1, 1), "white")
    pixels = np.broadcast_to(np.nan_to_num(values) * 255 + 0.5, (*values.shape[:2], 3)).astype(np.uint8)
    # Whole multiples keep the pixels square and sharp.
    zoom = _IMAGE_SIDE // longest or min(1.0, _LARGE_SIDE / longest)
    size = max(1, round(values.shape[1] * zoom)), max(1, round(values.shape[0] * zoom))
    image = Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX)
    marks = Image.fromarray(np.isnan(values).any(2).astype(np.float32)).resize(size, Image.Resampling.BOX)
    image.paste(_NOT_FINITE, mask=Image.fromarray(np.asarray(marks) > 0))
    return image


def _curves(values: np.ndarray, longest: int) -> Image.Image:
    (width, height), steps = _CURVE_SIZE, values.shape[1]
    image = Image.new("RGB", _CURVE_SIZE, "#f4f4f4")
    draw = ImageDraw.Draw(image)
    columns = np.rint(np.arange(steps) * (width - 1) / max(1, longest - 1))
    starts = np.flatnonzero(np.diff(columns, prepend=-1))
    for curve, colour in zip(values if steps else (), _CURVE_COLOURS, strict=False):
        # Both extremes of each column of pixels, so that no spike falls between them.
        extremes = np.column_stack([np.fmin.reduceat(curve, starts), np.fmax.reduceat(curve, starts)]).ravel()
        points = np.column_stack([columns[starts].repeat(2), (height - 3) * (1 - extremes) + 1])
        draw.line(points[~np.isnan(extremes)].ravel().tolist(), colour)
    for column in np.unique(columns[np.isnan(values).any(0)]).tolist():
        draw.line([column, 0, column, height], _NOT_FINITE)
    return image


def _caption(labels: Mapping[str, Sequence[Any]], at: int) -> list[str]:
    lines = []
    for key, values in labels.items():
        value = values[at] if at < len(values) else None
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, str | int | float):
            lines.append(f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"[:80])
    return lines[:_CAPTION_LINES]


def _grid(title: str, cells: Sequence[Image.Image], captions: Sequence[Sequence[str]]) -> Image.Image:
    width = max(_IMAGE_SIDE, *(cell.width for cell in cells)) + _GAP
    picture_height = max(cell.height for cell in cells)
    height = picture_height + _LINE * max(map(len, captions)) + _GAP
    across, top = (_WIDTH - _GAP) // width, 2 * _GAP + _LINE
    panel = Image.new("RGB", (_WIDTH, top + height * math.ceil(len(cells) / across)), "white")
    draw, font = ImageDraw.Draw(panel), ImageFont.load_default()

    def write(x: int, y: int, text: str, room: int) -> None:
        text = text.encode("unicode_escape").decode()  # the built-in font has little beyond ASCII
        while text and draw.textlength(text, font) > room:
            text = text[:-1]
        draw.text((x, y), text, "black", font)

    write(_GAP, _GAP, title[:400], _WIDTH - 2 * _GAP)
    for at, (cell, caption) in enumerate(zip(cells, captions, strict=True)):
        x, y = _GAP + at % across * width, top + at // across * height
        panel.paste(cell, (x, y))
        draw.rectangle([x - 1, y - 1, x + cell.width, y + cell.height], outline="#bbbbbb")
        for number, line in enumerate(caption):
            write(x, y + picture_height + 2 + number * _LINE, line, width - _GAP)
    return panel
