"""The fastest other ways that we know to do the jobs of `benchmarks.jobs`.

Each public function takes a file and a batch size, and gives its readers by name.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
import pyarrow.parquet as pq
import simplejpeg
import tensorstore
import torch
from torch.utils.data import DataLoader

from batchloom.transforms.backends import dali_absence
from benchmarks.measuring import Epoch, core_count
from benchmarks.readers import BlockBatches, HDF5Rows, random_batches

MEAN = [123.7, 116.3, 103.5]
STD = [58.4, 57.1, 57.4]
SIDE = 224
PADDING = 4
BATCHES_IN_A_BLOCK = 4
FEATURES = 64
FEATURE_MEANS = torch.linspace(60, 80, FEATURES)
FEATURE_STDS = torch.linspace(80, 100, FEATURES)

_POOL = ThreadPoolExecutor(core_count())


def _loaded(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["x"][:]


def _ahead(make: Callable[[Any], np.ndarray], tasks: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Each core does whole tasks, and runs two ahead."""
    pending: deque[Future[np.ndarray]] = deque()
    waiting = deque(tasks)
    while waiting or pending:
        while waiting and len(pending) <= 2 * core_count():
            pending.append(_POOL.submit(make, waiting.popleft()))
        yield torch.from_numpy(pending.popleft().result())


def _threaded(make_batch: Callable[[np.ndarray], np.ndarray], count: int, batch_size: int) -> Epoch:
    return lambda: ({"x": batch} for batch in _ahead(make_batch, random_batches(count, batch_size)))


def _by_blocks(read_block: Callable[[int], np.ndarray], block_count: int, batch_size: int) -> Epoch:
    """Blocks come in a random order, and rows are shuffled only within one."""

    def shuffled(block: int) -> np.ndarray:
        rows = read_block(block)
        return rows.take(np.random.permutation(len(rows)), axis=0)

    def epoch() -> Iterator[dict[str, torch.Tensor]]:
        for rows in _ahead(shuffled, np.random.permutation(block_count).tolist()):
            yield from ({"x": batch} for batch in rows.split(batch_size))

    return epoch


def _with_dali(samples: np.ndarray, batch_size: int, operations: Callable[[Any, Any], Any]) -> dict[str, Epoch]:
    """On the CPU. The samples are HWC pixels or JPEG files."""
    if dali_absence():
        return {}
    from nvidia import dali

    def draw() -> list[np.ndarray]:
        return [samples[row] for row in np.random.randint(len(samples), size=batch_size)]

    with dali.Pipeline(batch_size, core_count(), device_id=None) as pipeline:
        source = dali.fn.external_source(draw, layout="" if samples.dtype.hasobject else "HWC")
        pipeline.set_outputs(operations(dali.fn, source))
    pipeline.build()
    return {"DALI": lambda: ({"x": pipeline.run()[0]} for _ in range(len(samples) // batch_size))}


def _finished_by_dali(fn: Any, images: Any, **crop: Any) -> Any:
    return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), mean=MEAN, std=STD, **crop)


def padded_crops(path: Path, batch_size: int) -> dict[str, Epoch]:
    images = _loaded(path)
    size = images.shape[2:]
    padded = np.pad(images, [(0, 0), (0, 0), (PADDING, PADDING), (PADDING, PADDING)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, size, axis=(2, 3))
    offsets = np.array(MEAN, np.float32).reshape(3, 1, 1)
    factors = 1 / np.array(STD, np.float32).reshape(3, 1, 1)

    def with_numpy(rows: np.ndarray) -> np.ndarray:
        corners = np.random.randint(2 * PADDING + 1, size=(len(rows), 2))
        crops = windows[rows, :, corners[:, 0], corners[:, 1]]
        half = len(rows) // 2
        crops[:half] = crops[:half, :, :, ::-1]
        batch = crops.astype(np.float32)
        return np.multiply(np.subtract(batch, offsets, out=batch), factors, out=batch)

    def with_dali(fn: Any, pixels: Any) -> Any:
        left, top = fn.random.uniform(range=(0, 1)), fn.random.uniform(range=(0, 1))
        return _finished_by_dali(fn, pixels, crop=size, crop_pos_x=left, crop_pos_y=top)

    channels_last = np.ascontiguousarray(np.moveaxis(padded, 1, -1))
    return {"NumPy": _threaded(with_numpy, len(images), batch_size)} | _with_dali(channels_last, batch_size, with_dali)


def _random_crop(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Of 8% of the area or more, with sides at most 4 to 3."""
    height, width = image.shape[:2]
    while True:
        side = math.sqrt(height * width * rng.uniform(0.08, 1))
        stretch = math.sqrt(4 / 3) ** rng.uniform(-1, 1)
        crop_height, crop_width = round(side / stretch), round(side * stretch)
        if crop_height <= height and crop_width <= width:
            top, left = rng.integers([height - crop_height + 1, width - crop_width + 1])
            return image[top : top + crop_height, left : left + crop_width]


def resized_crops(path: Path, batch_size: int) -> dict[str, Epoch]:
    """OpenCV does less than the others: it does not antialias."""
    samples = _loaded(path)
    are_files = samples.dtype.hasobject
    cv2.setNumThreads(0)
    normalized = ((np.arange(256) - np.c_[MEAN]) / np.c_[STD]).astype(np.float32)  # by channel and byte

    def with_opencv(rows: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng()
        batch = np.empty((len(rows), 3, SIDE, SIDE), np.float32)
        for number, row in enumerate(rows):
            image = simplejpeg.decode_jpeg(samples[row]) if are_files else samples[row]
            image = cv2.resize(_random_crop(image, rng), (SIDE, SIDE))
            if number % 2:
                image = cv2.flip(image, 1)
            for channel, plane in enumerate(cv2.split(image)):
                cv2.LUT(plane, normalized[channel], dst=batch[number, channel])
        return batch

    def with_dali(fn: Any, source: Any) -> Any:
        if are_files:
            return _finished_by_dali(fn, fn.resize(fn.decoders.image_random_crop(source), size=(SIDE, SIDE)))
        return _finished_by_dali(fn, fn.random_resized_crop(source, size=SIDE))

    name = "simplejpeg and OpenCV" if are_files else "OpenCV"
    return {name: _threaded(with_opencv, len(samples), batch_size)} | _with_dali(samples, batch_size, with_dali)


def decoding(path: Path, batch_size: int) -> dict[str, Epoch]:
    """Both leave the channels last, where batchloom moves them first."""
    files = _loaded(path)
    shape = simplejpeg.decode_jpeg(files[0]).shape

    def with_simplejpeg(rows: np.ndarray) -> np.ndarray:
        batch = np.empty((len(rows), *shape), np.uint8)
        for number, row in enumerate(rows):
            simplejpeg.decode_jpeg(files[row], buffer=batch[number])
        return batch

    with_dali = _with_dali(files, batch_size, lambda fn, source: fn.decoders.image(source))
    return {"simplejpeg": _threaded(with_simplejpeg, len(files), batch_size)} | with_dali


def standardizing(path: Path, batch_size: int) -> dict[str, Epoch]:
    features = torch.from_numpy(_loaded(path))
    labels = torch.arange(len(features))

    def epoch() -> Iterator[dict[str, torch.Tensor]]:
        for rows in torch.randperm(len(features)).split(batch_size):
            batch = torch.index_select(features, 0, rows)
            yield {"x": batch.sub_(FEATURE_MEANS).div_(FEATURE_STDS), "y": labels[rows]}

    return {"torch": epoch}


class _Transformed(HDF5Rows):
    def __init__(self, path: Path, function: Callable[..., Any]) -> None:
        super().__init__(path)
        self.function = function

    def __getitem__(self, rows: Any) -> dict[str, Any]:
        return self.function(super().__getitem__(rows))


_in_workers = partial(DataLoader, num_workers=core_count(), persistent_workers=True)


def per_sample(function: Callable[..., Any], path: Path, batch_size: int) -> dict[str, Epoch]:
    loader = _in_workers(_Transformed(path, function), batch_size, shuffle=True)
    return {"torch's DataLoader": lambda: loader}


def blocks(path: Path, batch_size: int) -> dict[str, Epoch]:
    """These shuffle only within a few batches."""
    loader = _in_workers(BlockBatches([path], batch_size), batch_size=None)
    return {"h5py, by blocks in workers": lambda: loader, "h5py, by blocks": partial(BlockBatches, [path], batch_size)}


def zarr_blocks(path: Path, batch_size: int) -> dict[str, Epoch]:
    driver = "zarr3" if (path / "zarr.json").exists() else "zarr"
    array = tensorstore.open({"driver": driver, "kvstore": (path / "x").as_uri()}).result()
    block_rows = BATCHES_IN_A_BLOCK * batch_size

    def read_block(block: int) -> np.ndarray:
        return array[block * block_rows : (block + 1) * block_rows].read().result()

    return {"tensorstore, by blocks": _by_blocks(read_block, array.shape[0] // block_rows, batch_size)}


def row_groups(path: Path, batch_size: int) -> dict[str, Epoch]:
    metadata = pq.read_metadata(path)

    def read_block(block: int) -> np.ndarray:
        table = pq.ParquetFile(path, metadata=metadata).read_row_group(block, use_threads=False)
        return table["x"].chunk(0).values.to_numpy().reshape(len(table), -1)

    return {"pyarrow, by row groups": _by_blocks(read_block, metadata.num_row_groups, batch_size)}
