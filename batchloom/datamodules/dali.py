"""A DataModule for users' own DALI pipelines."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from lightning.pytorch import LightningDataModule

from batchloom.config_values import plain
from batchloom.datamodules.hparams import takes_any_keyword
from batchloom.datamodules.ranks import context_of_trainer
from batchloom.datamodules.splits import SPLITS
from batchloom.datamodules.trainer_hooks import OfOnePackage, TrainerHooks
from batchloom.errors import check_choice, check_integer
from batchloom.loading.dali_loader import DALILoader, check_epoch_ending, parse_output_map, reader_meta_of, shard_size
from batchloom.loading.machine import default_threads, resolve_ranks
from batchloom.loading.options import resolve_seed
from batchloom.loading.run_config import TrainerContext
from batchloom.loading.snapshot import Derived
from batchloom.opaque import hide_fields
from batchloom.sampling.hashing import key_of
from batchloom.transforms.backends import require_dali

_EVALUATION_SPLITS = ("val", "test", "predict")
_SEED_LIMIT = 2**31  # keeps the seed of a pipeline within a signed 32-bit integer


@dataclass(eq=False, repr=False)
class DALIDataModule(OfOnePackage, LightningDataModule):
    """Serves your own DALI pipelines to Lightning, one for each rank and split.

    The order of the samples is DALI's, so a resumed epoch does not go on where it stopped.

    Each split is a function with `@pipeline_def`, or any that returns a pipeline. It is called with `batch_size`,
    `num_threads`, `device_id` (None without CUDA) and `seed`, and with `shard_id` and `num_shards` if it has them.

    Args:
        train: The function that makes the training pipeline.
        val: The function for validation. Each pass gets a new pipeline.
        test: Like `val`.
        predict: Like `val`.
        batch_size: Samples in a batch, on each device.
        output_map: A name for each output.
        size: Samples in a training epoch over all ranks, or a mapping of splits to that. By default, the reader's.
        drop_last: Leave out a short last training batch.
        carry_over: Fill the last training batch, and make the next epoch shorter by the overshoot.
        num_threads: DALI's threads. By default, a number that follows from the cores that this rank may use.
        seed: By default the seed given to `seed_everything`, else 0. Each rank gets one made from it.

    Example:
        This needs DALI, and a folder of images for each class.

        >>> from nvidia.dali import fn, pipeline_def  # doctest: +SKIP
        >>> from batchloom import DALIDataModule
        >>> @pipeline_def
        ... def images(shard_id, num_shards):
        ...     files, labels = fn.readers.file(file_root="photos", shard_id=shard_id, num_shards=num_shards)
        ...     return fn.resize(fn.decoders.image(files), size=(64, 64)), labels  # doctest: +SKIP
        >>> data = DALIDataModule(images, batch_size=8)  # doctest: +SKIP
        >>> next(iter(data.train_dataloader()))["data"].shape  # doctest: +SKIP
        torch.Size([8, 64, 64, 3])
    """

    train: Callable[..., Any] | None = None
    val: Callable[..., Any] | None = None
    test: Callable[..., Any] | None = None
    predict: Callable[..., Any] | None = None
    _: KW_ONLY
    batch_size: int = 32
    output_map: Sequence[str] = ("data", "label")
    size: int | Mapping[str, int] | None = None
    drop_last: bool = False
    carry_over: bool = False
    num_threads: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        hide_fields(type(self))
        LightningDataModule.__init__(self)
        require_dali("DALIDataModule")
        self.output_map = parse_output_map(self.output_map)
        self.size = plain(self.size)
        self._check_arguments()

        # The training loader is kept, so that its reader goes on from one epoch to the next.
        self._training_loader: Derived[DALILoader] = Derived()

    def _check_arguments(self) -> None:
        check_epoch_ending(self.drop_last, self.carry_over)
        check_integer("batch_size", self.batch_size)
        check_integer("num_threads", self.num_threads, optional=True)
        check_integer("seed", self.seed, least=0, optional=True)

        for split, size in self._size_by_split().items():
            check_choice("size's key", split, SPLITS)
            check_integer("size", size, optional=True)

        for split in SPLITS:
            factory = getattr(self, split)
            if factory is not None and not callable(factory):
                raise ValueError(f"{split}={factory!r} is not valid. Give the function that makes the pipeline.")

    def setup(self, stage: str | None = None) -> None:
        """Add the callback that keeps logged means exact over ranks. Pipelines are built only when they are needed."""
        if self.trainer is not None:
            self._check_package(self.trainer)
            TrainerHooks.of(self.trainer).install()

    def train_dataloader(self) -> DALILoader:
        """A `DALILoader` for `train`. It is the same one each time, until an argument changes or `teardown` is called.

        Raises:
            ValueError: `train` is not set, its reader does not read this rank's shard, or its size is unknown.
        """
        names = [field.name for field in fields(self) if field.name not in _EVALUATION_SPLITS]
        spec = {name: getattr(self, name) for name in names}
        loader = self._training_loader.get(spec, lambda: self._make_loader("train"))

        if self.carry_over and self.trainer is not None:
            # Lightning otherwise keeps the first epoch's length, and skips validation after a shorter one.
            self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
        return loader

    def val_dataloader(self) -> Any:
        """An iterable of the batches of `val`, the same in each pass. In a fit without `val`, an empty list."""
        in_fit = self.trainer is not None and self.trainer.state.fn == "fit"
        if self.val is None and in_fit:
            return []
        return self._evaluation_loader("val")

    def test_dataloader(self) -> Any:
        """An iterable of the batches of `test`, the same in each pass."""
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> Any:
        """An iterable of the batches of `predict`, the same in each pass."""
        return self._evaluation_loader("predict")

    def teardown(self, stage: str | None = None) -> None:
        """Drop the training pipeline."""
        self._training_loader = Derived()

    def _evaluation_loader(self, split: str) -> "_PipelinePerPass":
        return _PipelinePerPass(functools.partial(self._make_loader, split))

    def _make_loader(self, split: str) -> DALILoader:
        if getattr(self, split) is None:
            raise ValueError(f"{type(self).__name__} has no `{split}` pipeline. Set `{split}`.")

        context = TrainerContext() if self.trainer is None else context_of_trainer(self.trainer)
        rank, world_size = resolve_ranks(context.rank, context.world_size)
        pipeline = self._make_pipeline(split, rank, world_size)

        reader = reader_meta_of(pipeline)
        if reader is not None:
            _check_reads_own_shard(reader, split, rank, world_size)

        size = self._size_of(split, reader)
        if size < world_size:
            raise ValueError(f"`{split}` has {size} samples, fewer than the {world_size} ranks. Use fewer ranks.")

        if split != "train":
            return DALILoader(pipeline, self.output_map, shard_size(size, rank, world_size))
        size_per_rank = math.ceil(size / world_size)  # all ranks must take the same number of steps
        return DALILoader(
            pipeline, self.output_map, size_per_rank, drop_last=self.drop_last, carry_over=self.carry_over
        )

    def _make_pipeline(self, split: str, rank: int, world_size: int) -> Any:
        factory = getattr(self, split)
        return factory(
            batch_size=self.batch_size,
            num_threads=self._thread_count(),
            device_id=self._cuda_device_id(),
            seed=self._pipeline_seed(split, rank),
            **_shard_arguments(factory, split, rank, world_size),
        )

    def _thread_count(self) -> int:
        if self.num_threads:
            return self.num_threads
        ranks_on_node = None if self.trainer is None else self.trainer.num_devices
        return default_threads(ranks_on_node)

    def _cuda_device_id(self) -> int | None:
        if self.trainer is None:
            return None
        device = self.trainer.strategy.root_device
        if device.type != "cuda":
            return None
        return 0 if device.index is None else device.index

    def _pipeline_seed(self, split: str, rank: int) -> int:
        epoch = 0
        if split == "train" and self.trainer is not None:
            epoch = self.trainer.current_epoch  # so that a resumed run does not replay the first epoch
        return key_of(resolve_seed(self.seed), split, rank, epoch) % _SEED_LIMIT

    def _size_by_split(self) -> Mapping[str, int | None]:
        return self.size if isinstance(self.size, Mapping) else {"train": self.size}

    def _size_of(self, split: str, reader: Mapping[str, Any] | None) -> int:
        """The samples of a split over all ranks, from the argument `size` or else from its reader's metadata."""
        size = self._size_by_split().get(split)
        if size is not None:
            return size
        if reader is None:
            raise ValueError(f"`{split}` has no reader that knows its length. Set size={{{split!r}: ...}}.")
        return reader["epoch_size"]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_training_loader": Derived()}


def _shard_arguments(factory: Callable[..., Any], split: str, rank: int, world_size: int) -> dict[str, int]:
    """`shard_id` and `num_shards`, if the factory takes them. With several ranks, it must."""
    parameters = inspect.signature(factory).parameters
    if takes_any_keyword(factory) or {"shard_id", "num_shards"} <= parameters.keys():
        return {"shard_id": rank, "num_shards": world_size}
    if world_size > 1:
        raise ValueError(f"All ranks would read the same data. Give `{split}` the arguments shard_id and num_shards.")
    return {}


def _check_reads_own_shard(reader: Mapping[str, Any], split: str, rank: int, world_size: int) -> None:
    if reader["shard_id"] != rank or reader["number_of_shards"] != world_size:
        raise ValueError(
            f"The reader of `{split}` reads shard {reader['shard_id']} of {reader['number_of_shards']} on rank "
            f"{rank} of {world_size}. Pass `shard_id` and `num_shards` on to it."
        )


class _PipelinePerPass:
    """An evaluation loader that builds a new pipeline for each pass.

    DALI's readers cannot rewind, and every evaluation must see the same samples.
    """

    def __init__(self, make_loader: Callable[[], DALILoader]) -> None:
        self._make_loader = make_loader
        # The first is made now, to learn the length, and then serves the first pass.
        first_loader = make_loader()
        self._length = len(first_loader)
        self._unused_loader: DALILoader | None = first_loader

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        loader = self._make_loader() if self._unused_loader is None else self._unused_loader
        self._unused_loader = None
        yield from loader
