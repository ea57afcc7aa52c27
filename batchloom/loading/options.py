"""The options that the Loader and every DataModule take, declared once."""

import os
from dataclasses import dataclass, fields, is_dataclass
from numbers import Real
from typing import Any

from batchloom.datasets.sources import plain
from batchloom.errors import check_choice, check_integer
from batchloom.loading.devices.destination import check_device
from batchloom.opaque import hide_fields
from batchloom.sizes import parse_bytes
from batchloom.transforms.chain import Chain


@dataclass(kw_only=True, eq=False, repr=False)
class Options:
    """How batches are made.

    Args:
        batch_size: Samples in a batch, on each device.
        global_batch_size: Samples in a step over all ranks. If set, it replaces `batch_size`.
        eval_batch_size: Samples in an evaluation batch, on each device. By default, as in training.
        shuffle: "global", "blocks", False, or "auto" (also True) to choose from the data's layout.
        block_size: Rows in a shuffled block. By default it follows from the file's chunks.
        bucket: Sort each this many training batches by length and cut them again, so that less is padding.
        seed: By default the seed given to `seed_everything`, else 0.
        drop_last: Leave out a short last training batch.
        overfit: Make every epoch, and validation and test, the same this many batches.
        max_batches: End each training epoch after this many batches.
        epoch_samples: The length of a training epoch, where sources have a `share`. By default, all their samples.
        transform: A transform of whole batches, or a list of them.
        eval_transform: Replaces `transform` in evaluation.
        sample_transform: A function of one sample, run with the global generators seeded.
        eval_sample_transform: Replaces `sample_transform` in evaluation.
        collate_fn: Makes a batch from a list of samples.
        num_workers: Processes for per-sample code. 0 runs it in this process.
        backend: What applies the transforms: "torch", "dali" or "auto".
        device: Where batches go. "auto" is a DataModule's running Trainer's; "cpu" gives pinned host batches.
        num_threads: Threads that read. By default, from the cores that this rank may use. 0 reads in the caller.
        prefetch: The most batches made ahead. By default, enough to keep the threads busy.
        memory_limit: For each loader's decoded blocks and prefetched batches: bytes, or a string like "4GiB".
        timeout: Seconds without progress before a `TimeoutError`. None waits for ever.
        return_index: Add "index", each sample's number in its source.
        as_tuple: Yield these keys as a tuple instead of a dict.
        strict_resume: Refuse saved state from other data or another seed. False starts its epoch afresh.
        max_damaged: Damaged training samples that a rank may meet in an epoch. Each is replaced by a seeded other.
    """

    batch_size: int = 32
    global_batch_size: int | None = None
    eval_batch_size: int | None = None
    shuffle: bool | str = "auto"
    block_size: int | None = None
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
        hide_fields(type(self))
        for name in OPTION_NAMES:
            setattr(self, name, plain_option(getattr(self, name)))
        self._check_options()

    def _check_options(self) -> None:
        check_integer("batch_size", self.batch_size, optional=self.global_batch_size is not None)
        for name in ("global_batch_size", "eval_batch_size", "block_size", "max_batches", "epoch_samples", "bucket"):
            check_integer(name, getattr(self, name), optional=True)
        for name in ("seed", "num_threads", "prefetch", "num_workers"):
            check_integer(name, getattr(self, name), least=0, optional=True)
        check_integer("max_damaged", self.max_damaged, least=0)
        check_integer("overfit", self.overfit or 0, least=0)
        for name in ("drop_last", "return_index", "strict_resume"):
            check_choice(name, getattr(self, name), (False, True))
        check_choice("shuffle", self.shuffle, ("auto", "global", "blocks", True, False))
        check_choice("backend", self.backend, ("auto", "torch", "dali"))
        check_device(self.device)
        parse_bytes(self.memory_limit)
        if self.timeout is not None and not (isinstance(self.timeout, Real) and self.timeout > 0):
            raise ValueError(f"timeout={self.timeout!r} is not valid. Give seconds, or None to wait for ever.")
        for name in ("sample_transform", "eval_sample_transform", "collate_fn"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise ValueError(f"{name}={function!r} is not valid. Give a function.")
        keys = self.as_tuple
        if keys is not None and not (isinstance(keys, list) and keys and all(isinstance(k, str) for k in keys)):
            raise ValueError(f"as_tuple={keys!r} is not valid. Give a list of batch keys, like ['x', 'y'].")
        Chain(self.transform), Chain(self.eval_transform)

    def _transform_for(self, training: bool) -> Any:
        return self.transform if training or self.eval_transform is None else self.eval_transform

    def _shared_options(self) -> dict[str, Any]:
        """These options as they stand, with the seed settled."""
        values = {name: plain_option(getattr(self, name)) for name in OPTION_NAMES}
        return values | {"seed": resolve_seed(self.seed)}


OPTION_NAMES = tuple(field.name for field in fields(Options))


def plain_option(value: Any) -> Any:
    """As `plain`, but a user's transform or dataset that OmegaConf has made a config of is an object again.

    Without `_convert_`, Hydra does that to each dataclass that it instantiates inside a list or a mapping.
    """
    if type(value).__name__ not in ("ListConfig", "DictConfig"):
        return plain(value)
    from omegaconf import OmegaConf  # slow to import, and loaded already if a config is given

    kind = OmegaConf.get_type(value)
    if kind is list:
        return [plain_option(item) for item in value]
    if is_dataclass(kind) and {"__call__", "__getitem__", "__iter__"}.intersection(dir(kind)):
        return OmegaConf.to_object(value)
    return {key: plain_option(item) for key, item in value.items()}


def resolve_seed(seed: int | None) -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
