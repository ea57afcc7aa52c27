"""The options that the Loader and every DataModule take, declared once."""

import os
from dataclasses import dataclass, fields, is_dataclass
from numbers import Real
from typing import Any, Literal

from batchloom.config_values import plain
from batchloom.errors import check_choice, check_integer
from batchloom.loading.devices import check_device
from batchloom.near_misses import KnownKeywords, check_spelling
from batchloom.sampling.sampler import check_lanes
from batchloom.sizes import parse_bytes
from batchloom.transforms.chain import Chain

_METHODS_OF_TRANSFORMS_AND_DATASETS = ("__call__", "__getitem__", "__iter__")


@dataclass(kw_only=True, eq=False, repr=False)
class Options(KnownKeywords):
    """The options that say how batches are made. The Loader and every DataModule take them as keywords.

    Args:
        batch_size: The samples in a batch, on each rank.
        global_batch_size: The samples in a step over all ranks. If set, it replaces `batch_size`.
        eval_batch_size: The samples in an evaluation batch, on each rank. By default, as many as in training.
        shuffle: The order of training: "global", "blocks", False for file order, or "auto" (also True) to choose from
            the data's layout.
        block_size: The rows in each block of a block shuffle. By default it follows from the file's chunks.
        lanes: How many blocks a block shuffle mixes at a time, over all ranks. "auto" gives each rank lanes of its own.
            A number gives one order on any number of ranks.
        bucket: Sort the samples of this many training batches at a time by length, so that batches need less padding.
        seed: Fixes the order and the random draws. By default, the seed given to `seed_everything`, or else 0.
        drop_last: Leave out a short last training batch.
        overfit: If above 0, every epoch is the same this many batches, and validation and test use them too.
        max_batches: End each training epoch after this many batches.
        epoch_samples: The length of a training epoch, where sources have a `share`. By default, all their samples.
        transform: A transform of whole batches, or a list of them.
        eval_transform: If set, it replaces `transform` in evaluation.
        sample_transform: A function of one sample. The global random generators are seeded for each call.
        eval_sample_transform: If set, it replaces `sample_transform` in evaluation.
        collate_fn: A function that makes a batch from a list of samples.
        eval_collate_fn: If set, it replaces `collate_fn` in evaluation.
        ragged: Allows samples that differ in shape: "pad" pads each batch to its largest, and "list" gives lists.
        num_workers: The processes for your own dataset, `sample_transform`, `collate_fn` and `PerSample`. 0 runs them
            in this one. They stay between epochs, and start anew if anything has changed that their code refers to.
        backend: What runs the built-in transforms: "torch", "dali", or "auto" for DALI where batches go to a GPU and
            it can run them all.
        device: Where batches go: a device like "cuda:0", "cpu" for pinned host batches, or "auto" for the device of a
            DataModule's running Trainer.
        num_threads: The threads that read. By default, this rank's share of the cores. 0 reads in the caller.
        prefetch: The most batches that are made ahead. By default, enough to keep the threads busy.
        memory_limit: The memory for each loader's decoded blocks and prefetched batches: bytes, or a string like
            "4GiB".
        timeout: The seconds without progress after which a `TimeoutError` is raised. None waits for ever.
        return_index: Add "index" to each batch, with each sample's number in its source.
        as_tuple: Yield a tuple of the values under these keys, instead of a dict.
        strict_resume: Refuse saved state from other data or another seed. False warns, and starts its epoch again.
        max_damaged: The damaged training samples that a rank may meet in an epoch. Each is replaced by another sample,
            which the seed determines.
    """

    batch_size: int = 32
    global_batch_size: int | None = None
    eval_batch_size: int | None = None
    shuffle: bool | str = "auto"
    block_size: int | None = None
    lanes: int | str = "auto"
    bucket: int | None = None
    seed: int | None = None
    drop_last: bool = False
    overfit: int = 0
    max_batches: int | None = None
    epoch_samples: int | None = None
    transform: Any = None
    eval_transform: Any = None
    sample_transform: Any = None
    eval_sample_transform: Any = None
    collate_fn: Any = None
    eval_collate_fn: Any = None
    ragged: Literal["pad", "list"] | None = None
    num_workers: int = 0
    backend: str = "auto"
    device: str = "auto"
    num_threads: int | None = None
    prefetch: int | None = None
    memory_limit: int | str = "1GiB"
    timeout: float | None = 300
    return_index: bool = False
    as_tuple: list[str] | None = None
    strict_resume: bool = True
    max_damaged: int = 0

    def __post_init__(self) -> None:
        for name in OPTION_NAMES:
            value = getattr(self, name)
            if (built_in := plain_option(value)) is not value:
                setattr(self, name, built_in)
        self._check_options()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _KNOWN_NAMES:
            check_spelling(self, name)
        super().__setattr__(name, value)

    def _check_options(self) -> None:
        check_integer("batch_size", self.batch_size, optional=self.global_batch_size is not None)
        for name in ("global_batch_size", "eval_batch_size", "block_size", "max_batches", "epoch_samples", "bucket"):
            check_integer(name, getattr(self, name), optional=True)
        for name in ("seed", "num_threads", "prefetch", "num_workers"):
            check_integer(name, getattr(self, name), least=0, optional=True)
        check_integer("max_damaged", self.max_damaged, least=0)
        if self.overfit:  # None and False turn it off, as 0 does
            check_integer("overfit", self.overfit, least=0)

        for name in ("drop_last", "return_index", "strict_resume"):
            check_choice(name, getattr(self, name), (False, True))
        check_choice("shuffle", self.shuffle, ("auto", "global", "blocks", True, False))
        check_lanes(self.lanes)
        check_choice("ragged", self.ragged, (None, "pad", "list"))
        check_choice("backend", self.backend, ("auto", "torch", "dali"))

        check_device(self.device)
        parse_bytes(self.memory_limit)  # raises if it is no size
        _check_timeout(self.timeout)
        for name in ("sample_transform", "eval_sample_transform", "collate_fn", "eval_collate_fn"):
            _check_function(name, getattr(self, name))
        _check_tuple_keys(self.as_tuple)
        for transform in (self.transform, self.eval_transform):
            Chain(transform)  # raises if a step is no transform

    def _transform_for(self, training: bool) -> Any:
        if training or self.eval_transform is None:
            return self.transform
        return self.eval_transform

    def _sample_transform_for(self, training: bool) -> Any:
        if training or self.eval_sample_transform is None:
            return self.sample_transform
        return self.eval_sample_transform

    def _shared_options(self) -> dict[str, Any]:
        """The current values of these options by name, with the default seed filled in."""
        values = {name: plain_option(getattr(self, name)) for name in OPTION_NAMES}
        values["seed"] = resolve_seed(self.seed)
        return values


OPTION_NAMES = tuple(field.name for field in fields(Options))
_KNOWN_NAMES = frozenset(OPTION_NAMES)


def _check_timeout(timeout: Any) -> None:
    if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):  # type: ignore[operator]
        raise ValueError(f"timeout={timeout!r} is not valid. Give seconds, or None to wait for ever.")


def _check_function(name: str, function: object) -> None:
    if function is not None and not callable(function):
        raise ValueError(f"{name}={function!r} is not valid. Give a function.")


def _check_tuple_keys(keys: object) -> None:
    if keys is None:
        return
    if not isinstance(keys, list) or not keys or not all(isinstance(key, str) for key in keys):
        raise ValueError(f"as_tuple={keys!r} is not valid. Give a list of batch keys, like ['x', 'y'].")


def plain_option(value: Any) -> Any:
    """An option's value in built-in types, as `plain` gives it, but with users' transforms and datasets intact.

    Without `_convert_`, Hydra turns each dataclass that it instantiates inside a list or a mapping into a config.
    Where that was a transform or a dataset, this turns it back into an object.
    """
    if type(value).__name__ not in ("ListConfig", "DictConfig"):
        return plain(value)
    from omegaconf import OmegaConf  # slow to import, and loaded already if a config is given

    original_type = OmegaConf.get_type(value)
    if original_type is list:
        return [plain_option(item) for item in value]
    if is_dataclass(original_type) and any(name in dir(original_type) for name in _METHODS_OF_TRANSFORMS_AND_DATASETS):
        return OmegaConf.to_object(value)
    return {key: plain_option(item) for key, item in value.items()}


def resolve_seed(seed: int | None) -> int:
    """The seed, or by default the one that was given to `seed_everything`, or else 0."""
    if seed is not None:
        return seed
    return int(os.environ.get("PL_GLOBAL_SEED", 0))
