"""What the classifier and the regressor learn from the data beforehand: keys, scales and classes."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchloom.datamodules.base import DataModule
from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.subset import Subset
from batchloom.errors import DataError, listed
from batchloom.io.store import Store
from batchloom.loading.loader import Loader
from batchloom.sizes import MIB
from batchloom.transforms.base import Key
from batchloom.transforms.chain import Chain

_SAMPLES_FOR_SCALE, _BYTES_FOR_SCALE = 2048, 32 * MIB
_LABELS_AT_A_TIME = 2**14


def first_samples(
    data: DataModule, input_key: Key | None, label_key: Key | None
) -> tuple[Key, Key, torch.Tensor, list[Any]]:
    """The keys of the input and the label, the first inputs as training sees them, and their labels by batch."""
    labels = []
    inputs: list[torch.Tensor] = []
    with contextlib.closing(iter(data.train_dataloader())) as batches:  # type: ignore[type-var]
        for batch in batches:
            input_key, label_key = _choose_keys(batch, input_key, label_key)
            x = batch[input_key]
            if not isinstance(x, torch.Tensor) or x.is_complex() or not x.numel():
                raise DataError(
                    f"The input {input_key!r} is not an array of real numbers. Set model.input_key to one that is."
                )
            if inputs and x.shape[1:] != inputs[0].shape[1:]:
                raise DataError(f"The input {input_key!r} varies in shape. Resize or crop it in datamodule.transform.")
            inputs.append(x.cpu())
            labels.append(batch[label_key])
            if len(x) * len(inputs) >= _SAMPLES_FOR_SCALE or x.nbytes * len(inputs) >= _BYTES_FOR_SCALE:
                break
    if not inputs or input_key is None or label_key is None:
        raise DataError("The training split has no samples. Check datamodule.train.")
    return input_key, label_key, torch.cat(inputs), labels


def check_evaluation_splits(data: DataModule, input_key: Key, label_key: Key, shape: Sequence[int]) -> None:
    """Look at one batch of each, so that a misfit does not wait for the end of training."""
    for split in ("val", "test"):
        for dataset in data._split(split).values():
            with _one_pass(data, dataset) as loader:
                for batch in itertools.islice(loader, 1):
                    _choose_keys(batch, input_key, label_key)
                    if (found := tuple(np.shape(batch[input_key])[1:])) != tuple(shape):
                        raise DataError(
                            f"The input {input_key!r} has shape {found} in `{split}` but {tuple(shape)} in `train`. "
                            "Give all splits one shape, with datamodule.transform and eval_transform if need be."
                        )


def _one_pass(data: DataModule, dataset: Any) -> Loader:
    """Every sample once, on each rank."""
    options: dict[str, Any] = data._shared_options() | {"overfit": 0, "device": "auto"}
    return Loader(dataset, training=False, rank=0, world_size=1, **options)


def _choose_keys(batch: Any, input_key: Key | None, label_key: Key | None) -> tuple[Key, Key]:
    keys: list[Key] = list(batch) if isinstance(batch, Mapping) else []
    if isinstance(batch, tuple | list):
        keys = list(range(len(batch)))
    for option, key in (("input_key", input_key), ("label_key", label_key)):
        if key is not None and key not in keys:
            raise ValueError(f"model.{option}={key!r} is not among the batch's keys: {listed(keys)}.")
    if input_key is None and "x" in keys and label_key != "x":
        input_key = "x"
    if label_key is None and "y" in keys and input_key != "y":
        label_key = "y"
    added = {"index", "window_mask", *(f"{key}_{suffix}" for key in keys for suffix in ("lengths", "shapes"))}
    spare = [key for key in keys if key not in {input_key, label_key, *added}]
    if len(spare) < [input_key, label_key].count(None):
        raise DataError(
            f"The model needs an input and a label, but batches have {listed(keys)}. "
            "Name both, as in 'datamodule.fields={x:images,y:labels}'."
        )
    if input_key is None and label_key is None:
        # HDF5 lists fields by name, so `labels` comes before `pixels`: the label is the one with fewer values.
        spare = sorted(spare[:2], key=lambda key: -getattr(batch[key], "numel", int)())
    return (spare.pop(0) if input_key is None else input_key), (spare.pop(0) if label_key is None else label_key)


def has_category_codes(data: DataModule, key: Key) -> bool:
    field = data.as_tuple[key] if data.as_tuple and isinstance(key, int) else key
    return field in getattr(data, "categories", {}) and not _may_change(data, field)


def find_classes(data: DataModule, key: Key, missing: int | None = None) -> list[Any]:
    """Every label of the training, validation and test splits, sorted. All are read: a class may come last."""
    found: set[Any] = set()
    for split in ("train", "val", "test"):
        for dataset in data._split(split).values():
            for labels in _labels_of(data, dataset, key):
                found.update(_classes_in(labels, key))
    found.discard(missing)
    if len({isinstance(label, str) for label in found}) > 1:
        raise DataError(f"The label {key!r} is text in some splits and numbers in others. Store it one way.")
    if len(found) < 2:
        raise DataError(f"The label {key!r} is always {listed(found)}. Set model.label_key to a field of classes.")
    return sorted(found)


def _labels_of(data: DataModule, dataset: Any, key: Key) -> Iterator[Any]:
    whole = dataset.dataset if isinstance(dataset, Subset) else dataset
    field = data.as_tuple[key] if data.as_tuple and isinstance(key, int) else key
    if isinstance(whole, ArrayDataset) and field in whole._columns and not _may_change(data, field):
        # Only the labels are read, not the inputs beside them.
        for first in range(0, len(dataset), _LABELS_AT_A_TIME):
            rows = np.arange(first, min(first + _LABELS_AT_A_TIME, len(dataset)))
            with Store() as store:
                yield whole._values_of(field, dataset.index_of(rows), store)
    else:
        with _one_pass(data, dataset) as loader:
            yield from (batch[key] for batch in loader)


def _may_change(data: DataModule, field: Key) -> bool:
    """Whether a transform may touch this field. Ours name their fields; other code can do anything."""
    if data.sample_transform or data.eval_sample_transform or data.collate_fn:
        return True
    steps = [*Chain(data.transform).steps, *Chain(data.eval_transform).steps]
    return any(field in np.atleast_1d(getattr(step, "field", field)).tolist() for step in steps)


def _classes_in(labels: Any, key: Key) -> Sequence[Any]:
    if isinstance(labels, torch.Tensor):
        labels = (labels.double() if labels.is_floating_point() else labels).cpu()
    values = np.asarray(labels)
    flat = values.reshape(len(values) if values.ndim else 1, -1)
    if values.ndim == 1 and isinstance(values[0], str | bytes):
        return [v.decode("utf-8", "surrogateescape") if isinstance(v, bytes) else v for v in set(values.tolist())]
    if flat.dtype.kind not in "biuf" or not flat.size:
        problem = "it is neither numbers nor text"
    elif flat.shape[1] > 1:
        shares = flat.astype(np.float64)
        if (shares >= 0).all() and np.allclose(shares.sum(1), 1, atol=0.01):
            return range(flat.shape[1])
        problem = f"it has {flat.shape[1]} values a sample that are not one-hot"
    else:
        distinct = np.unique(flat).tolist()
        if not (odd := [value for value in distinct if not float(value).is_integer()]):
            return [int(value) for value in distinct]
        problem = f"it holds {odd[0]:g}, which is no whole number"
    raise DataError(
        f"The label {key!r} does not give one class a sample: {problem}. "
        "For numbers, set model=regressor. Or name the right fields, as in 'datamodule.fields={x:images,y:labels}'."
    )
