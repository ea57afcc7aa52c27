"""What a split holds, and what the model gets of it, in words. Nothing is read for that, and no user's code runs."""

from itertools import takewhile
from typing import Any

import numpy as np
import torch

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.base import Dataset, fixed_draws
from batchloom.datasets.wrappers import without_subsets
from batchloom.loading.run_config import RunConfig
from batchloom.transforms import DecodeImage
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.chain import Chain, name_of
from batchloom.transforms.ops import TensorSpec, dtype_name

# Transforms are planned for two samples. Where only reading would tell a length, they differ in it.
_IMAGE_SIZES = [[3000, 4000], [4400, 3100]]


def describe_split(split: str, name: str, dataset: Any) -> str:
    """A phrase such as "train has 1,000 samples of ...", for logs and `print`."""
    title = f"{split} {name!r}" if name else split
    count = f"{len(dataset):,} sample{'s' * (len(dataset) != 1)}" if hasattr(dataset, "__len__") else "a stream"
    shapes = dataset.sample_shapes() if isinstance(dataset, Dataset) else ""
    return f"{title} has {count} of {shapes}" if shapes else f"{title} has {count}"


def describe_transformed(dataset: Any, config: RunConfig) -> str:
    """The types and shapes that the built-in transforms make, and the functions whose results cannot be foreseen."""
    options = config.options
    functions = [options._sample_transform_for(config.training), options.collate_fn]
    steps = [function for function in functions if function is not None]
    steps += Chain(options._transform_for(config.training), config.training).active
    built_in = list(takewhile(lambda step: isinstance(step, Transform), steps))
    keys = dict.fromkeys(key for step in built_in for key in step.fields)

    shapes = [_outcome(without_subsets(dataset), key, built_in, config.training) for key in keys]
    if not all(shapes):
        shapes, built_in = [], []
    later = ", ".join(map(name_of, steps[len(built_in) :]))
    if shapes and later:
        return f"{', '.join(shapes)} through {later}"
    return f"them through {later}" if later else ", ".join(shapes)


def _outcome(dataset: Any, key: Key, steps: list[Transform], training: bool) -> str:
    """As in "'x' float32 (3, 224, ?)". Empty if that is not known, or a step will refuse the field."""
    field = dataset._sample_fields.get(str(key)) if isinstance(dataset, ArrayDataset) else None
    if field is None:
        return ""

    first, *later = steps = [step for step in steps if key in step.fields]
    if isinstance(first, DecodeImage):
        leading = field.shape[:-1] if field.dtype == np.uint8 else field.shape
        channels = 3 if first.mode == "RGB" else 1
        spec = TensorSpec(np.array([[*leading, channels, *size] for size in _IMAGE_SIZES]), torch.uint8)
        steps = later
    elif field.dtype.kind in "biufc" and not field.ragged:
        spec = TensorSpec.of(2, field.shape, getattr(torch, field.dtype.name))
    else:
        return ""

    try:
        for step in steps:
            operations = step.plan(key, spec, fixed_draws(np.arange(2), training))
            spec = operations[-1].after if operations else spec
    except Exception:  # the first batch reports a misfit, and a checkpoint may yet bring the statistics
        return ""
    lengths = [str(one) if one == other else "?" for one, other in spec.shapes.T]
    return f"{key!r} {dtype_name(spec.dtype)} ({', '.join(lengths)}{',' * (len(lengths) == 1)})"
