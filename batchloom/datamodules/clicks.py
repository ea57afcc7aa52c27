"""The DataModule over SIM's click-history shards."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from batchloom.datamodules.base import SPLITS, DataModule
from batchloom.datasets.clicks.dataset import ClickHistoryDataset, check_click_options
from batchloom.datasets.clicks.shards import parse_shard_range
from batchloom.errors import listed


@dataclass(kw_only=True, eq=False, repr=False)
class ClickHistoryDataModule(DataModule):
    """Each split is a source of `*_processed.npz` shards: a folder, glob, list file or list.

    Args:
        shard_range: The numbers of the first and the last shard, both included; or a mapping of split to such a pair.
        seq_len: Keeps the first this many events of a history, or if negative the last. 0 keeps all.
        long_seq_split: The columns that are searched, counted after `seq_len`: "0:900" or [[0, 900]].
        search_mode: There, "cate" masks events of another category, and "all" those that share no field.
        cross_feature: Adds products of a candidate's id and its history's, modulo a size: "item_cate:1000".
        legacy_keys: SIM's `*_batch_ph` names, and its float64 mask.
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
            sources = [split for split in SPLITS if self._has(split) and split not in self._fractions()]
            if unknown := [split for split in self.shard_range if split not in sources]:
                raise ValueError(
                    f"shard_range names {listed(unknown)}, but the splits with shards are {listed(sources)}."
                )
        for split in SPLITS:
            parse_shard_range(self._range_of(split))

    def _click_options(self) -> dict[str, Any]:
        names = ("seq_len", "long_seq_split", "search_mode", "cross_feature", "legacy_keys")
        return {name: getattr(self, name) for name in names}

    def _range_of(self, split: str) -> Any:
        return self.shard_range.get(split) if isinstance(self.shard_range, Mapping) else self.shard_range

    def _build(self, source: Any, split: str) -> ClickHistoryDataset:
        return ClickHistoryDataset(source, shard_range=self._range_of(split), split=split, **self._click_options())
