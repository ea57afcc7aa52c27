"""A DataModule for users' own DALI pipelines."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

from lightning.pytorch import LightningDataModule

from batchloom.datamodules.base import SPLITS
from batchloom.datamodules.packages import ForOnePackage
from batchloom.datamodules.ranks import ranks_of
from batchloom.datamodules.trainer_hooks import TrainerHooks
from batchloom.datasets.sources import plain
from batchloom.errors import check_choice, check_integer
from batchloom.loading.dali_loader import DALILoader, check_epoch_ending, parse_output_map, reader_meta_of, shard_size
from batchloom.loading.machine import default_threads, resolve_ranks
from batchloom.loading.options import resolve_seed
from batchloom.loading.snapshot import snapshot
from batchloom.opaque import hide_fields
from batchloom.sampling.hashing import key_of
from batchloom.transforms.backends import require_dali


@dataclass(eq=False, repr=False)
class DALIDataModule(ForOnePackage, LightningDataModule):
    """Builds one pipeline for each rank. Their order is DALI's, so a resumed epoch does not go on where it stopped.

    Each split is a function with `@pipeline_def`, or any that returns a pipeline. It is called with `batch_size`,
    `num_threads`, `device_id` (None without CUDA) and `seed`, and with `shard_id` and `num_shards` if it has them.

    Args:
        batch_size: Samples in a batch, on each device.
        output_map: A name for each output.
        size: Samples in a training epoch over all ranks, or a mapping of splits to that. By default, the reader's.
        drop_last: Leave out a short last training batch.
        carry_over: Fill the last training batch, and make the next epoch shorter by the overshoot.
        num_threads: By default, from the cores that this rank may use.
        seed: By default the seed given to `seed_everything`, else 0. Each rank gets one made from it.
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

    _hooks_class: ClassVar[type[TrainerHooks]] = TrainerHooks

    def __post_init__(self) -> None:
        hide_fields(type(self))
        LightningDataModule.__init__(self)
        require_dali("DALIDataModule")
        self.output_map, self.size = parse_output_map(self.output_map), plain(self.size)
        check_epoch_ending(self.drop_last, self.carry_over)
        check_integer("batch_size", self.batch_size)
        check_integer("num_threads", self.num_threads, optional=True)
        check_integer("seed", self.seed, least=0, optional=True)
        for split, size in self._sizes().items():
            check_choice("size's key", split, SPLITS)
            check_integer("size", size, optional=True)
        for split in SPLITS:
            if (factory := getattr(self, split)) is not None and not callable(factory):
                raise ValueError(f"{split}={factory!r} is not valid. Give the function that makes the pipeline.")
        self._training: DALILoader | None = None
        self._training_inputs: Any = None  # a snapshot of the arguments that it was made from

    def setup(self, stage: str | None = None) -> None:
        if self.trainer is not None:
            self._check_trainer(self.trainer)
            self._hooks_class.install(self.trainer)

    def _sizes(self) -> Mapping[str, int | None]:
        return self.size if isinstance(self.size, Mapping) else {"train": self.size}

    def _loader(self, split: str) -> DALILoader:
        factory, trainer, training = getattr(self, split), self.trainer, split == "train"
        if factory is None:
            raise ValueError(f"{type(self).__name__} has no `{split}` pipeline. Set `{split}`.")
        ranks = ranks_of(trainer)
        rank, world_size = resolve_ranks(ranks.get("rank"), ranks.get("world_size"))
        device = trainer and trainer.strategy.root_device
        epoch = trainer.current_epoch if trainer and training else 0  # so that a resumed run does not replay the first
        pipeline = factory(
            batch_size=self.batch_size,
            num_threads=self.num_threads or default_threads(trainer.num_devices if trainer else None),
            device_id=device.index or 0 if device and device.type == "cuda" else None,
            seed=key_of(resolve_seed(self.seed), split, rank, epoch) % 2**31,
            **_shard_arguments(factory, split, rank, world_size),
        )
        reader, size = reader_meta_of(pipeline), self._sizes().get(split)
        if reader is not None and (reader["shard_id"], reader["number_of_shards"]) != (rank, world_size):
            raise ValueError(
                f"The reader of `{split}` reads shard {reader['shard_id']} of {reader['number_of_shards']} on rank "
                f"{rank} of {world_size}. Pass `shard_id` and `num_shards` on to it."
            )
        if size is None:
            if reader is None:
                raise ValueError(f"`{split}` has no reader that knows its length. Set size={{{split!r}: ...}}.")
            size = reader["epoch_size"]
        if size < world_size:
            raise ValueError(f"`{split}` has {size} samples, fewer than the {world_size} ranks. Use fewer ranks.")
        if training:  # all ranks must take the same number of steps
            return DALILoader(pipeline, self.output_map, -(-size // world_size), self.drop_last, self.carry_over)
        return DALILoader(pipeline, self.output_map, shard_size(size, rank, world_size))

    def train_dataloader(self) -> DALILoader:
        inputs = snapshot([getattr(self, field.name) for field in fields(self) if field.name not in SPLITS[1:]])
        if self._training is None or inputs != self._training_inputs:
            self._training = self._loader("train")
            self._training_inputs = inputs
        if self.carry_over and self.trainer is not None:
            # Lightning otherwise keeps the first epoch's length, and skips validation after a shorter one.
            self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
        return self._training

    def val_dataloader(self) -> Any:
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        return [] if self.val is None and fitting else _Afresh(lambda: self._loader("val"))

    def test_dataloader(self) -> Any:
        return _Afresh(lambda: self._loader("test"))

    def predict_dataloader(self) -> Any:
        return _Afresh(lambda: self._loader("predict"))

    def teardown(self, stage: str | None = None) -> None:
        self._training = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_training": None}


def _shard_arguments(factory: Callable[..., Any], split: str, rank: int, world_size: int) -> dict[str, int]:
    parameters = inspect.signature(factory).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if open_ended or {"shard_id", "num_shards"} <= parameters.keys():
        return {"shard_id": rank, "num_shards": world_size}
    if world_size > 1:
        raise ValueError(f"All ranks would read the same data. Give `{split}` the arguments shard_id and num_shards.")
    return {}


class _Afresh:
    """A new pipeline for each pass, so that every evaluation sees the same samples: DALI's readers cannot rewind."""

    def __init__(self, make: Callable[[], DALILoader]) -> None:
        self._make, self._unused = make, [make()]
        self._length = len(self._unused[0])

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        yield from self._unused.pop() if self._unused else self._make()
