"""What the classifier and the regressor read from the data before training: keys, shapes, scales and classes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from batchloom.datamodules.base import DataModule
from batchloom.datamodules.loader import Loader
from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.provenance import whole_of
from batchloom.datasets.wrappers import Subset
from batchloom.errors import DamagedRows, DataError, listed
from batchloom.formats.members import Names
from batchloom.ranges import Ints
from batchloom.sizes import MIB
from batchloom.storage.store import Store
from batchloom.transforms.base import Key
from batchloom.transforms.chain import Chain

# Scales are measured on the first training batches, until either of these is reached.
_USE_INSPECT = "`batchloom inspect` prints a config for your files."
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")  # JPEG and PNG

_SAMPLES_FOR_SCALE = 2048
_BYTES_FOR_SCALE = 32 * MIB

_LABELS_PER_READ = 2**14  # bounds the memory that finding the classes takes
_ONE_HOT_TOLERANCE = 0.01  # how far from 1 the sum of a one-hot or soft label may be


@dataclass(frozen=True)
class FirstBatches:
    """The start of the training data, after its transforms, and the keys of the input and the label in it."""

    input_key: Key
    label_key: Key
    inputs: torch.Tensor  # of all the batches, joined, on the CPU
    label_batches: list[Any]  # not joined, since labels may be text or vary in shape

    @property
    def input_shape(self) -> list[int]:
        return list(self.inputs.shape[1:])


def read_first_batches(data: DataModule, input_key: Key | None, label_key: Key | None) -> FirstBatches:
    """Read enough training batches to measure scales. A key that is None is chosen from the batch's keys."""
    input_batches: list[torch.Tensor] = []
    label_batches = []
    names = _keys_of_names(data)
    with contextlib.closing(iter(data.train_dataloader())) as batches:  # type: ignore[type-var]
        for batch in batches:
            input_key, label_key = _choose_keys(batch, input_key, label_key, names)
            inputs = batch[input_key]
            if not is_real_tensor(inputs):
                raise DataError(
                    f"The input {input_key!r} is not an array of real numbers. Set model.input_key to one that is."
                )
            if _are_image_files(inputs):
                raise DataError(f"The input {input_key!r} holds image files, which need `DecodeImage`. {_USE_INSPECT}")
            if input_batches and inputs.shape[1:] != input_batches[0].shape[1:]:
                raise DataError(f"The input {input_key!r} varies in shape. Resize or crop it in datamodule.transform.")

            input_batches.append(inputs.cpu())
            label_batches.append(batch[label_key])

            sample_count = len(inputs) * len(input_batches)
            byte_count = inputs.nbytes * len(input_batches)
            if sample_count >= _SAMPLES_FOR_SCALE or byte_count >= _BYTES_FOR_SCALE:
                break

    if not input_batches or input_key is None or label_key is None:
        raise DataError("The training split has no samples. Check datamodule.train.")
    return FirstBatches(input_key, label_key, torch.cat(input_batches), label_batches)


def _are_image_files(inputs: torch.Tensor) -> bool:
    if inputs.dtype != torch.uint8 or inputs.ndim != 2:
        return False
    return all(bytes(start).startswith(_IMAGE_SIGNATURES) for start in inputs[:, :4].tolist())


def is_real_tensor(values: Any) -> bool:
    """Whether `values` is a tensor that holds at least one number, and is not complex."""
    return isinstance(values, torch.Tensor) and not values.is_complex() and values.numel() > 0


def check_evaluation_splits(data: DataModule, training: FirstBatches) -> None:
    """Compare one batch of `val` and of `test` with training's, so that a mismatch is reported before the fit."""
    for split in ("val", "test"):
        for dataset in data._datasets_of(split).values():
            with _single_pass_loader(data, dataset) as loader:
                for batch in itertools.islice(loader, 1):
                    _check_evaluation_batch(batch, split, training)


def _check_evaluation_batch(batch: Any, split: str, training: FirstBatches) -> None:
    for key in (training.input_key, training.label_key):
        if key not in _keys_of(batch):
            raise DataError(
                f"`train` has {key!r}, but `{split}` has only {listed(_keys_of(batch))}. Give it the same fields, or "
                "name data without labels as `predict`."
            )

    shape = tuple(np.shape(batch[training.input_key])[1:])
    training_shape = tuple(training.input_shape)
    if shape != training_shape:
        raise DataError(
            f"The input {training.input_key!r} has shape {shape} in `{split}` but {training_shape} in `train`. "
            "Give all splits one shape, with datamodule.transform and eval_transform if need be."
        )


def _single_pass_loader(data: DataModule, dataset: Any) -> Loader:
    """A loader with the module's options that gives every sample once, on each rank."""
    options: dict[str, Any] = data._shared_options() | {"overfit": 0, "device": "auto"}
    return Loader(dataset, training=False, rank=0, world_size=1, **options)


def _keys_of(batch: Any) -> list[Key]:
    """The keys of a dict, or the indices of a tuple or list."""
    if isinstance(batch, Mapping):
        return list(batch)
    if isinstance(batch, tuple | list):
        return list(range(len(batch)))
    return []


def _check_keys_exist(keys: list[Key], input_key: Key | None, label_key: Key | None) -> None:
    for option, key in (("input_key", input_key), ("label_key", label_key)):
        if key is not None and key not in keys:
            raise ValueError(f"model.{option}={key!r} is not among the batch's keys: {listed(keys)}.")


def _keys_of_names(data: DataModule) -> set[Key]:
    """The keys under which a folder or a shard names its samples."""
    datasets = map(whole_of, data._datasets_of("train").values())
    fields = [item for one in datasets if isinstance(one, ArrayDataset) for item in one._main_fields.items()]
    return {key for key, field in fields if isinstance(field.arrays[0], Names)}


def _choose_keys(batch: Any, input_key: Key | None, label_key: Key | None, names: set[Key]) -> tuple[Key, Key]:
    """The keys of the input and the label. One that is None becomes "x" or "y", or else the first unused field."""
    keys = _keys_of(batch)
    _check_keys_exist(keys, input_key, label_key)
    if names:  # a shard's texts and metadata would come first by their suffixes
        keys.sort(key=lambda key: not _value_count(batch[key]))

    if input_key is None and "x" in keys and label_key != "x":
        input_key = "x"
    if label_key is None and "y" in keys and input_key != "y":
        label_key = "y"

    excluded = {input_key, label_key} | _keys_added_by_loader(keys) | names
    candidates = [key for key in keys if key not in excluded]
    undecided_count = [input_key, label_key].count(None)
    if len(candidates) < undecided_count:
        remedy = "Name both, as in 'datamodule.fields={x:images,y:labels}'"
        if names:
            remedy = "Put images into a subfolder for each class, or give a shard's samples a `cls` member"
        raise DataError(f"The model needs an input and a label, but batches have {listed(keys)}. {remedy}.")

    if input_key is None and label_key is None:
        # HDF5 lists fields by name, so `labels` comes before `pixels`. The input is the one with more values.
        candidates = sorted(candidates[:2], key=lambda key: _value_count(batch[key]), reverse=True)
    if input_key is None:
        input_key = candidates.pop(0)
    if label_key is None:
        label_key = candidates.pop(0)
    return input_key, label_key


def _keys_added_by_loader(keys: list[Key]) -> set[Key]:
    """The keys that batchloom may add to a batch beside the fields of the file."""
    added: set[Key] = {"index", "window_mask", "replaced"}
    for key in keys:
        added.add(f"{key}_lengths")
        added.add(f"{key}_shapes")
    return added


def _value_count(values: Any) -> int:
    """The number of elements of a tensor, and 0 for anything else, such as text."""
    return values.numel() if isinstance(values, torch.Tensor) else 0


def field_of(data: DataModule, key: Key) -> Key:
    """The name of the field at this key of a batch. With `as_tuple`, keys are indices and not names."""
    if data.as_tuple and isinstance(key, int):
        return data.as_tuple[key]
    return key


def has_category_codes(data: DataModule, key: Key) -> bool:
    """Whether batches hold, at this key, the unchanged codes of a categorical field."""
    field = field_of(data, key)
    categorical_fields = getattr(data, "categories", {})
    return field in categorical_fields and not _may_be_transformed(data, field)


def names_of_codes(data: DataModule, key: Key, codes: list[int]) -> list[Any]:
    """What some codes of a categorical field stand for. A split may have classes beyond those of `train`."""
    datasets = [whole_of(one) for split in ("train", "val", "test") for one in data._datasets_of(split).values()]
    names: dict[int, Any] = {}
    for dataset in reversed(datasets):
        names |= enumerate(getattr(dataset, "categories", {}).get(field_of(data, key), ()))
    return [code if names.get(code) is None else names[code] for code in codes]


def find_classes(data: DataModule, key: Key, missing: int | None = None) -> list[Any]:
    """The distinct labels of the training, validation and test splits, sorted, without `missing`.

    Every label is read, since a class may first appear in the last row.
    """
    classes: set[Any] = set()
    for split in ("train", "val", "test"):
        for dataset in data._datasets_of(split).values():
            own = {one for labels in _read_labels(data, dataset, key) for one in _classes_in(labels, key)} - {missing}
            if split != "train" and has_category_codes(data, key):
                _check_named_as_in_training(data, key, split, sorted(own))
            classes |= own

    text_count = sum(isinstance(label, str) for label in classes)
    if 0 < text_count < len(classes):
        raise DataError(f"The label {key!r} is text in some splits and numbers in others. Store it one way.")
    if len(classes) < 2:
        raise DataError(f"The label {key!r} is always {listed(classes)}. Set model.label_key to a field of classes.")
    return sorted(classes)


def _check_named_as_in_training(data: DataModule, key: Key, split: str, codes: list[int]) -> None:
    """A split may have further classes. But if it has no others, or they are only spelt otherwise, scores mislead."""
    trained = list(map(str, data.categories[field_of(data, key)]))  # type: ignore[attr-defined]
    further = list(map(str, names_of_codes(data, key, [code for code in codes if code >= len(trained)])))
    spellings = {name.strip().casefold() for name in trained}
    misnamed = (
        further if len(further) == len(codes) else [one for one in further if one.strip().casefold() in spellings]
    )
    if misnamed:
        raise DataError(
            f"The label {key!r} has the classes {listed(misnamed)} in `{split}`, but {listed(trained)} in `train`. "
            "Name them as in `train`. Images need a subfolder for each class in every split."
        )


def _read_labels(data: DataModule, dataset: Any, key: Key) -> Iterator[Any]:
    """All labels of a dataset as the model will see them, some at a time."""
    parent = dataset.dataset if isinstance(dataset, Subset) else dataset
    field = field_of(data, key)
    if isinstance(parent, ArrayDataset) and field in parent._main_fields and not _may_be_transformed(data, field):
        # The labels reach the model as they are stored, so the inputs beside them need not be read.
        for start in range(0, len(dataset), _LABELS_PER_READ):
            stop = min(start + _LABELS_PER_READ, len(dataset))
            indices = dataset.index_of(np.arange(start, stop))
            with Store() as store:
                yield from _sound_values(partial(parent._values_of, field, store=store), indices, data.max_damaged)
    else:
        with _single_pass_loader(data, dataset) as loader:
            for batch in loader:
                yield batch[key]


def _sound_values(read: Callable[[Ints], np.ndarray], indices: Ints, max_damaged: int) -> Iterator[np.ndarray]:
    """If damage is allowed, it is left to the loaders, which count it."""
    try:
        yield read(indices)
    except DamagedRows:
        if not max_damaged:
            raise
        if len(indices) > 1:
            for half in np.array_split(indices, 2):
                yield from _sound_values(read, half, max_damaged)


def _may_be_transformed(data: DataModule, field: Key) -> bool:
    """Whether a transform may change this field. Built-in transforms name their fields; other code may change any."""
    if data.sample_transform or data.eval_sample_transform or data.collate_fn:
        return True

    for step in [*Chain(data.transform).steps, *Chain(data.eval_transform).steps]:
        if getattr(step, "field", None) is None:
            return True
        step_fields = np.atleast_1d(step.field).tolist()
        if field in step_fields:
            return True
    return False


def _classes_in(labels: Any, key: Key) -> Sequence[Any]:
    """The distinct classes among some labels, which are text, whole numbers or one-hot rows."""
    values = _to_numpy(labels)
    if values.ndim == 1 and isinstance(values[0], str | bytes):
        return [_to_text(label) for label in set(values.tolist())]

    sample_count = len(values) if values.ndim else 1
    rows = values.reshape(sample_count, -1)
    if rows.dtype.kind not in "biuf" or not rows.size:
        raise _not_classes_error(key, "it is neither numbers nor text")

    column_count = rows.shape[1]
    if column_count > 1:
        if not _is_one_hot(rows):
            raise _not_classes_error(key, f"it has {column_count} values a sample that are not one-hot")
        return range(column_count)

    distinct = np.unique(rows).tolist()
    for value in distinct:
        if not float(value).is_integer():
            raise _not_classes_error(key, f"it holds {value:g}, which is no whole number")
    return [int(value) for value in distinct]


def _to_numpy(labels: Any) -> np.ndarray:
    if isinstance(labels, torch.Tensor):
        if labels.is_floating_point():
            labels = labels.double()  # NumPy has no bfloat16
        labels = labels.cpu()
    return np.asarray(labels)


def _to_text(label: str | bytes) -> str:
    return label.decode("utf-8", "surrogateescape") if isinstance(label, bytes) else label


def _is_one_hot(rows: np.ndarray) -> bool:
    """Whether each row is a probability distribution. Soft labels count too."""
    probabilities = rows.astype(np.float64)
    if not (probabilities >= 0).all():
        return False
    return np.allclose(probabilities.sum(axis=1), 1, atol=_ONE_HOT_TOLERANCE)


def _not_classes_error(key: Key, problem: str) -> DataError:
    return DataError(
        f"The label {key!r} does not give one class a sample: {problem}. "
        "For numbers, set model=regressor. Or name the right fields, as in 'datamodule.fields={x:images,y:labels}'. "
        + _USE_INSPECT
    )
