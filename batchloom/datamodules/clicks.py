"""The DataModule over SIM's click-history shards."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from batchloom.datamodules.base import DataModule
from batchloom.datamodules.splits import SPLITS
from batchloom.datasets.clicks.dataset import ClickHistoryDataset
from batchloom.datasets.clicks.options import check_click_options
from batchloom.datasets.clicks.shards import find_shards, parse_shard_range
from batchloom.datasets.sources import parse_source
from batchloom.errors import listed


@dataclass(kw_only=True, eq=False, repr=False)
class ClickHistoryDataModule(DataModule):
    """Serves click histories in SIM's layout to Lightning.

    Each split is a source of `*_processed.npz` shards: a folder, glob, list file or list. It also takes the arguments
    of `DataModule`, and the options that all DataModules share with `Loader`.

    Args:
        shard_range: The numbers of the first and the last shard, both included; or a mapping of split to such a pair.
        seq_len: Keeps the first this many events of a history, or if negative the last. 0 keeps all.
        long_seq_split: The columns that are searched, counted after `seq_len`: "0:900" or [[0, 900]].
        search_mode: Which events in those columns are masked: "cate" masks those of another category than the
            candidate's, and "all" those that share no field with it.
        cross_feature: Adds products of a candidate's id and its history's, modulo a size: "item_cate:1000".
        legacy_keys: Use SIM's `*_batch_ph` names for the batch's keys, and its float64 mask.

    Example:
        >>> from batchloom import ClickHistoryDataModule
        >>> from batchloom.demos import clicks
        >>> clicks.write("clicks", train_shards=2, rows=8, events=20)
        >>> data = ClickHistoryDataModule("clicks/train_*_processed.npz", seq_len=5, batch_size=4)
        >>> batch = next(iter(data.train_dataloader()))
        >>> batch["history_item"].shape
        torch.Size([4, 5])
    """

    shard_range: list[int] | dict[str, list[int]] | None = None
    seq_len: int = 0
    long_seq_split: str | list[Any] | None = None
    search_mode: Literal["cate", "all"] | None = None
    cross_feature: str | list[Any] | dict[str, int] | None = None
    legacy_keys: bool = False

    def _check_data_options(self) -> None:
        super()._check_data_options()
        check_click_options(**self._click_options())
        if isinstance(self.shard_range, Mapping):
            sharded_splits = [split for split in SPLITS if self._has_own_source(split)]
            unknown = [split for split in self.shard_range if split not in sharded_splits]
            if unknown:
                raise ValueError(
                    f"shard_range names {listed(unknown)}, but the splits with shards are {listed(sharded_splits)}."
                )

        for split in SPLITS:
            parse_shard_range(self._shard_range_of(split))

    def _click_options(self) -> dict[str, Any]:
        return self._arguments("seq_len", "long_seq_split", "search_mode", "cross_feature", "legacy_keys")

    def _shard_range_of(self, split: str) -> Any:
        return self.shard_range.get(split) if isinstance(self.shard_range, Mapping) else self.shard_range

    def _files_named(self, source: Any, split: str) -> list[str]:
        shards = find_shards(source, split, parse_shard_range(self._shard_range_of(split)))
        return [file for leaf in parse_source(shards, split).leaves() for file in leaf.files]

    def _build(self, source: Any, split: str) -> ClickHistoryDataset:
        return ClickHistoryDataset(
            source, shard_range=self._shard_range_of(split), split=split, **self._click_options()
        )
