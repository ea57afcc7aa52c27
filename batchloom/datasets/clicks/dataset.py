"""The dataset of click histories. A sample is a candidate item, with the events of its user before it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.arrays.catalog import Catalog
from batchloom.datasets.clicks.options import SEARCHED_FIELDS, check_click_options, parse_crosses, parse_search_ranges
from batchloom.datasets.clicks.shards import (
    ARRAYS,
    FIELDS,
    HISTORIES,
    SOURCE_COLUMNS,
    find_shards,
    parse_shard_range,
    trimmed,
)
from batchloom.datasets.collation import Samples
from batchloom.formats.array import Array, field_error
from batchloom.ranges import Ints
from batchloom.sampling.draws import Draws
from batchloom.storage.settings import using_storage

_CANDIDATE_POSITION = 1024  # SIM's constant: past the end of its longest histories
_INT64_LIMIT = np.float64(2**63)

# SIM's names for the keys of a batch. Those of the item's histories break the pattern, and so come again.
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

_WORD_BITS = 64


class ClickHistoryDataset(ArrayDataset):
    """Click histories in SIM's `*_processed.npz` shards. A sample is one row: a candidate item and its user's events.

    Items have six fields of ids: `item`, `cate`, `shop`, `node`, `product` and `brand`. `dataset[i]` is a dict of
    NumPy values. It has the `uid`, the candidate's `<field>`, `history_<field>` and `neg_history_<field>` for each
    field, and the one-hot `target`. Its `mask` is 0 for padding and for the events that the search rejects.
    `position` and `history_position` number the candidate and the events.

    Args:
        source: A shard, folder, glob, list file, list, or mapping with `path`, `weight` or `share`, and `rows`.
        shard_range: The numbers of the first and the last shard to read, both included. By default, all.
        seq_len: Keeps the first this many events of a history, or if negative the last. 0 keeps all.
        long_seq_split: The columns that are searched, counted after `seq_len`: "0:900" or [[0, 900]].
        search_mode: In those columns, "cate" masks the events of another category than the candidate's, and "all"
            those that share no field with it.
        cross_feature: Adds products of a candidate's id and its history's, modulo a size: "item_cate:1000".
        legacy_keys: Use SIM's `*_batch_ph` names, and its float64 mask.
        epoch_samples: The length of a training epoch, where sources have a `share`. By default, all their samples.
        split: What `{split}` stands for in paths.
        storage_options: For fsspec, where the source has URLs.
        cache_dir: A local folder that keeps indexes and fetched bytes, for all ranks of a node and for later runs.
        cache_limit: The most that it holds: bytes, or a string like "200GiB". By default, half the free space.
        cache_decoded: Keep decoded rows there too. They then read and shuffle as uncompressed rows do.

    Raises:
        DataError: If a shard of `shard_range` is missing, or a shard lacks an array or has one of the wrong shape.

    Example:
        >>> from batchloom import ClickHistoryDataset
        >>> from batchloom.demos.clicks import write
        >>> write("shards", train_shards=2, rows=10, events=8)
        >>> with ClickHistoryDataset("shards/train_*", seq_len=-5, cross_feature="item_cate:100") as dataset:
        ...     sample = dataset[0]
        >>> len(dataset), sample["history_item"].shape, sample["item_cate"].shape
        (20, (5,), (5,))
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
        self._seq_len = int(seq_len)
        self._legacy_keys = legacy_keys
        self._search_ranges = parse_search_ranges(long_seq_split)
        self._searched_fields = SEARCHED_FIELDS[search_mode] if search_mode else ()
        self._crosses = parse_crosses(cross_feature)

        with using_storage(storage_options, cache_dir, cache_limit, cache_decoded):
            shards = find_shards(source, split, parse_shard_range(shard_range))
            super().__init__(shards, ARRAYS, epoch_samples=epoch_samples, split=split)

        width = self._main_fields["history_item"].row_shape[0]
        if self._search_ranges and self._search_ranges[-1].stop > width:
            raise ValueError(
                f"long_seq_split={long_seq_split!r} reaches column {self._search_ranges[-1].stop}, but with "
                f"seq_len={seq_len} the histories of {self.locate(0).file} have {width}. Shorten the range."
            )
        if self._searched_fields and not self._search_ranges:
            warnings.warn(f"search_mode={search_mode!r} searches nothing until `long_seq_split` is set.", stacklevel=2)

        sample_bytes = sum(np.asarray(values).nbytes for values in self._blank_batch().values())
        self.layout = replace(self.layout, sample_bytes=sample_bytes)

    def _prepare_catalog(self, catalog: Catalog) -> None:
        """Cut the stored histories to `seq_len`, so that the other columns are never copied."""
        for key in HISTORIES:
            table = catalog.arrays(key)
            arrays = table.forms
            if self._seq_len:
                arrays = [trimmed(array, self._seq_len) for array in arrays]
            _check_same_width([array for array in arrays if array.shape[0]])
            catalog.fields[key] = replace(catalog.fields[key], values=table.with_forms(arrays))

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        """Make a batch of the stored rows, with its positions, its mask and its crossed ids."""
        stored = super().assemble(values, samples, rng)
        for cross in self._crosses.values():
            candidate_column = SOURCE_COLUMNS.index(cross.candidate_field)
            history_key = f"history_{cross.history_field}"
            self._check_whole_ids(stored["source"][:, candidate_column, None], "source", samples)
            self._check_whole_ids(stored[history_key], history_key, samples)
        return self._batch_from(stored)

    def _batch_from(self, stored: Samples) -> Samples:
        source_columns = stored["source"].T.copy()
        batch = dict(zip(SOURCE_COLUMNS, source_columns, strict=True))
        for key in HISTORIES:
            batch[key] = stored[key]

        count, width = stored["history_item"].shape
        batch["position"] = np.full(count, _CANDIDATE_POSITION, np.int32)
        batch["history_position"] = np.tile(np.arange(width, dtype=np.int32), (count, 1))

        mask_dtype = np.float64 if self._legacy_keys else np.float32
        batch["mask"] = _search_mask(batch, self._searched_fields, self._search_ranges).astype(mask_dtype)
        batch["target"] = stored["target"]

        for key, cross in self._crosses.items():
            history_ids = batch[f"history_{cross.history_field}"]
            candidate_ids = batch[cross.candidate_field][:, None]
            batch[key] = _product_modulo(history_ids, candidate_ids, cross.modulus)

        if self._legacy_keys:
            return {_LEGACY_KEYS.get(key, key): values for key, values in batch.items()}
        return batch

    def _check_whole_ids(self, ids: np.ndarray, key: str, samples: Ints) -> None:
        """Refuse a NaN or a fraction. Cast to an integer, it would give a wrong cross, and nothing would show it."""
        if ids.dtype.kind != "f":
            return
        is_whole = (np.floor(ids) == ids) & (np.abs(ids) < _INT64_LIMIT)
        if is_whole.all():
            return
        index, column = np.argwhere(~is_whole)[0]
        file, _, row = self.locate(int(samples[index]))
        cause = f"row {row} has the id {ids[index, column]}, but `cross_feature` needs whole numbers. Pad with -1"
        raise field_error(file, ARRAYS[key], cause)

    def _blank_batch(self) -> Samples:
        """A batch of one sample of zeros, which shows the shapes and dtypes without reading a row."""
        stored = {key: np.zeros((1, *field.row_shape), field.dtype) for key, field in self._main_fields.items()}
        return self._batch_from(stored)

    def sample_shapes(self) -> str:
        """The keys of a sample with their dtypes and shapes, as text. Keys that are alike in both come together."""
        keys_by_shape: dict[str, list[str]] = {}
        for key, values in self._blank_batch().items():
            shape = f"{values.dtype} {values.shape[1:]}"
            keys_by_shape.setdefault(shape, []).append(repr(key))
        return ", ".join(f"{' '.join(keys)} {shape}" for shape, keys in keys_by_shape.items())


def _check_same_width(histories: list[Array]) -> None:
    for history in histories[1:]:
        first = histories[0]
        if history.shape[1] != first.shape[1]:
            shortest = min(array.shape[1] for array in histories)
            raise history.error(
                f"its histories have {history.shape[1]} events, but those of {first.file.path} have "
                f"{first.shape[1]}. Set `seq_len` between -{shortest} and {shortest}, and not 0"
            )


def _search_mask(batch: Samples, fields: Sequence[str], ranges: Sequence[slice]) -> np.ndarray:
    """Which events are real and, inside these ranges of columns, share one of these fields with the candidate.

    Without fields nothing is searched, and only padding is masked.
    """
    mask = batch["history_item"] > 0
    if not fields:
        return mask
    for columns in ranges:
        shares_a_field = np.zeros_like(mask[:, columns])
        for field in fields:
            shares_a_field |= batch[f"history_{field}"][:, columns] == batch[field][:, None]
        mask[:, columns] &= shares_a_field
    return mask


def _product_modulo(left: np.ndarray, right: np.ndarray, modulus: int) -> np.ndarray:
    """`left * right % modulus` as int64, for whole numbers of any dtype. It is exact, as with Python's integers."""
    left = _residues(left, modulus)
    right = _residues(right, modulus)
    if 2 * modulus.bit_length() <= _WORD_BITS:  # the product of two residues cannot overflow
        return _remainder(left * right, np.uint64(modulus)).view(np.int64)
    return _long_product_modulo(left, right, modulus).view(np.int64)


def _long_product_modulo(left: np.ndarray, right: np.ndarray, modulus: int) -> np.ndarray:
    """Long multiplication of residues, in digits so short that a residue times a digit fits 64 bits."""
    digit_bits = _WORD_BITS - modulus.bit_length()
    base = np.uint64(2**digit_bits)
    divisor = np.uint64(modulus)

    total = np.zeros(np.broadcast_shapes(left.shape, right.shape), np.uint64)
    for shift in reversed(range(0, modulus.bit_length(), digit_bits)):
        digits = (right >> np.uint64(shift)) % base
        shifted_total = _remainder(total * base, divisor)
        partial_product = _remainder(left * digits, divisor)
        total = _remainder(shifted_total + partial_product, divisor)
    return total


def _residues(ids: np.ndarray, modulus: int) -> np.ndarray:
    """`ids % modulus` as uint64. Negative ids get positive residues."""
    if ids.dtype == np.uint64:
        return _remainder(ids, np.uint64(modulus))
    return _remainder(ids.astype(np.int64, copy=False), np.int64(modulus)).view(np.uint64)


def _remainder(values: np.ndarray, divisor: np.integer) -> np.ndarray:
    """`values % divisor`, by way of `//`, because NumPy vectorises only that for a constant divisor."""
    multiples = values // divisor
    multiples *= divisor
    return np.subtract(values, multiples, out=multiples)
