"""A sample is a candidate item, with the user's history before it."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.arrays.catalog import Catalog
from batchloom.datasets.clicks.features import SEARCHED, parse_crosses, parse_ranges, product_modulo, search_mask
from batchloom.datasets.clicks.shards import ARRAYS, FIELDS, HISTORIES, find_shards, parse_shard_range, trimmed
from batchloom.datasets.collation import Samples
from batchloom.datasets.containers import using_storage
from batchloom.errors import check_choice, check_integer
from batchloom.formats.array import Array, field_error
from batchloom.ranges import Ints
from batchloom.sampling.draws import Draws

_CANDIDATE_POSITION = 1024  # SIM's constant: past the end of its longest histories

_LEGACY_KEYS = {
    "uid": "uid_batch_ph",
    **{field: f"{field}_id_batch_ph" for field in FIELDS},
    **{f"history_{field}": f"{field}_his_batch_ph" for field in FIELDS},
    **{f"neg_history_{field}": f"{field}_neg_batch_ph" for field in FIELDS},
    "history_item": "item_id_his_batch_ph",
    "neg_history_item": "item_id_neg_batch_ph",
    "position": "time_id_batch_ph",
    "history_position": "time_id_his_batch_ph",
    "target": "target_ph",
}


def check_click_options(
    seq_len: object, long_seq_split: object, search_mode: object, cross_feature: object, legacy_keys: object
) -> None:
    check_integer("seq_len", seq_len, least=None)
    check_choice("search_mode", None if search_mode == "" else search_mode, (None, *SEARCHED))
    check_choice("legacy_keys", legacy_keys, (False, True))
    parse_ranges(long_seq_split), parse_crosses(cross_feature)


class ClickHistoryDataset(ArrayDataset):
    """The rows of SIM's `*_processed.npz` shards. `dataset[i]` is a dict of NumPy values.

    Args:
        source: A shard, folder, glob, list file, list, or mapping with `path`, `weight` or `share`, and `rows`.
        shard_range: The numbers of the first and the last shard to read, both included. By default, all.
        seq_len: Keeps the first this many events of a history, or if negative the last. 0 keeps all.
        long_seq_split: The columns that are searched, counted after `seq_len`: "0:900" or [[0, 900]].
        search_mode: There, "cate" masks events of another category, and "all" those that share no field.
        cross_feature: Adds products of a candidate's id and its history's, modulo a size: "item_cate:1000".
        legacy_keys: SIM's `*_batch_ph` names, and its float64 mask.
        epoch_samples: The length of a training epoch, where sources have a `share`. By default, all their samples.
        split: What `{split}` stands for in paths.
        storage_options: For fsspec, where the source has URLs.
        cache_dir: A local folder that keeps indexes and fetched bytes, for all ranks of a node and for later runs.
        cache_limit: The most that it holds: bytes, or a string like "200GiB". By default, half the free space.
        cache_decoded: Keep decoded rows there too. They then read and shuffle as uncompressed rows do.
    """

    def __init__(
        self,
        source: Any,
        *,
        shard_range: Any = None,
        seq_len: int = 0,
        long_seq_split: Any = None,
        search_mode: Literal["cate", "all"] | None = None,
        cross_feature: Any = None,
        legacy_keys: bool = False,
        epoch_samples: int | None = None,
        split: str = "train",
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Any = None,
        cache_limit: int | str | None = None,
        cache_decoded: bool = False,
    ) -> None:
        check_click_options(seq_len, long_seq_split, search_mode, cross_feature, legacy_keys)
        self._seq_len, self._legacy = int(seq_len), legacy_keys
        self._ranges, self._searched = parse_ranges(long_seq_split), SEARCHED.get(search_mode or "", ())
        self._crosses = parse_crosses(cross_feature)
        with using_storage(storage_options, cache_dir, cache_limit, cache_decoded):
            shards = find_shards(source, split, parse_shard_range(shard_range))
            super().__init__(shards, ARRAYS, epoch_samples=epoch_samples, split=split)
        width = self._columns["history_item"].row_shape[0]
        if self._ranges and self._ranges[-1].stop > width:
            raise ValueError(
                f"long_seq_split={long_seq_split!r} reaches column {self._ranges[-1].stop}, but with "
                f"seq_len={seq_len} the histories of {self.locate(0).file} have {width}. Shorten the range."
            )
        if self._searched and not self._ranges:
            warnings.warn(f"search_mode={search_mode!r} searches nothing until `long_seq_split` is set.", stacklevel=2)
        self.layout = replace(self.layout, sample_bytes=sum(np.asarray(v).nbytes for v in self._blank().values()))

    def _prepare_catalog(self, catalog: Catalog) -> None:
        for key in HISTORIES:
            arrays = [found.value for found in catalog.fields[key] if isinstance(found.value, Array)]
            if self._seq_len:
                arrays = [trimmed(array, self._seq_len) for array in arrays]
            _check_widths([array for array in arrays if array.shape[0]])
            catalog.fields[key] = [f._replace(value=a) for f, a in zip(catalog.fields[key], arrays, strict=True)]

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        stored = super().assemble(values, samples, rng)
        for cross in self._crosses.values():
            self._check_whole(stored["source"][:, 1 + FIELDS.index(cross.candidate), None], "source", samples)
            self._check_whole(stored[f"history_{cross.history}"], f"history_{cross.history}", samples)
        return self._derive(stored)

    def _derive(self, stored: Samples) -> Samples:
        batch = dict(zip(("uid", *FIELDS), stored["source"].T.copy(), strict=True))
        batch |= {key: stored[key] for key in HISTORIES}
        count, width = stored["history_item"].shape
        batch["position"] = np.full(count, _CANDIDATE_POSITION, np.int32)
        batch["history_position"] = np.tile(np.arange(width, dtype=np.int32), (count, 1))
        batch["mask"] = search_mask(batch, self._searched, self._ranges).astype("f8" if self._legacy else "f4")
        batch["target"] = stored["target"]
        for key, cross in self._crosses.items():
            batch[key] = product_modulo(
                batch[f"history_{cross.history}"], batch[cross.candidate][:, None], cross.modulus
            )
        return {_LEGACY_KEYS.get(key, key): values for key, values in batch.items()} if self._legacy else batch

    def _check_whole(self, ids: np.ndarray, key: str, rows: Ints) -> None:
        """Casting a NaN or a fraction to an integer would give a wrong cross, unseen."""
        if ids.dtype.kind == "f" and not (whole := (np.floor(ids) == ids) & (np.abs(ids) < np.float64(2**63))).all():
            at, column = np.argwhere(~whole)[0]
            file, _, row = self.locate(int(rows[at]))
            cause = f"row {row} has the id {ids[at, column]}, but `cross_feature` needs whole numbers. Pad with -1"
            raise field_error(file, ARRAYS[key], cause)

    def _blank(self) -> Samples:
        """One sample of zeros, for its shapes and size."""
        return self._derive({key: np.zeros((1, *c.row_shape), c.dtype) for key, c in self._columns.items()})

    def sample_shapes(self) -> str:
        alike: dict[str, list[str]] = {}
        for key, values in self._blank().items():
            alike.setdefault(f"{values.dtype} {values.shape[1:]}", []).append(repr(key))
        return ", ".join(f"{' '.join(keys)} {shape}" for shape, keys in alike.items())


def _check_widths(histories: list[Array]) -> None:
    for history in histories:
        if history.shape[1] != (first := histories[0]).shape[1]:
            shortest = min(array.shape[1] for array in histories)
            raise history.error(
                f"its histories have {history.shape[1]} events, but those of {first.file.path} have "
                f"{first.shape[1]}. Set `seq_len` between -{shortest} and {shortest}, and not 0"
            )
