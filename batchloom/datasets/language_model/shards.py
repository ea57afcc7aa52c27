"""Opening files of tokens: finding the tokens, the mask and the vocabulary of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from batchloom.config_values import with_split_name
from batchloom.datasets.language_model.null_rows import NULL_ID
from batchloom.datasets.language_model.tables import open_table
from batchloom.datasets.language_model.vocabulary import (
    EOS_KEY,
    FORMAT_KEY,
    MASK_SUFFIX,
    OFFSETS_SUFFIX,
    Vocabulary,
    byte_vocabulary,
    read_vocabulary,
    widest_vocabulary,
)
from batchloom.errors import DamagedRows, DataError, listed
from batchloom.formats.ahead import map_files
from batchloom.formats.array import Array, field_error
from batchloom.formats.arrow.container import ArrowContainer
from batchloom.formats.container import Container
from batchloom.formats.dtypes import element_of
from batchloom.formats.saved_scans import scanned_once
from batchloom.formats.tokens import TextArray, is_container, open_tokens
from batchloom.formats.views import FlattenedArray
from batchloom.ranges import Ints, edges_of, range_of
from batchloom.reading.decoded import DECODED_COPIES, open_for_reading
from batchloom.released import old_defaults

_SPLITS = ("train", "val", "test")
_INTEGER_KINDS = "iu"  # of NumPy's dtypes
_NUMBER_KINDS = "biuf"


@dataclass
class TokenShard:
    """The tokens of one file. They are stored as one run, as packed rows of one width, or as variable-length rows."""

    tokens: Array  # in one dimension. Packed rows lie end to end, and a variable-length row is one element
    width: int  # of a packed row, or else the whole length
    mask: Array | None = None  # shaped like `tokens`
    other_splits: Sequence[Array] = ()  # the tokens of the other splits in the same file
    offsets: Array | None = None  # of the examples that `batchloom tokenize` marked
    is_table: bool = False
    lengths: Ints | None = None  # of the rows of a table, if they were read
    first_labels: Ints | None = None  # for each of those, as `TableTokens` has them
    eos: int | None = None  # the id that `batchloom tokenize` ended documents with

    @property
    def variable(self) -> bool:
        """Whether it has a variable-length row for each example."""
        return self.tokens.dtype.hasobject

    @property
    def packed(self) -> bool:
        """Whether it has several rows of one width."""
        return self.width < self.tokens.shape[0]

    @property
    def path(self) -> str:
        return self.tokens.file.path

    @property
    def all_splits(self) -> tuple[Array, ...]:
        """The file's arrays of tokens, which share one vocabulary."""
        return (self.tokens, *self.other_splits)

    def null_error(self, stored_id: int, position: int) -> DataError | None:
        """The error for an invalid id at this position, if it stands for a table's row with a null."""
        if stored_id != NULL_ID or self.lengths is None or not self.tokens.base.truncation:
            return None
        row = int(range_of(edges_of(self.lengths), position))
        cause = f"row {row} has a null. Fill or drop it"
        return field_error(self.path, self.tokens.name, cause, range(row, row + 1), DamagedRows)


def open_shards(
    paths: Sequence[str], split: str, field: str | None, dtype: np.dtype | None, mask: bool | str | None, by_row: bool
) -> tuple[list[TokenShard], Vocabulary | None]:
    """Describe the files, unless that has been saved. The vocabulary is the one that covers them all.

    `by_row` asks for the lengths of a table's rows.
    """

    def scan() -> tuple[list[TokenShard], Vocabulary | None]:
        shards = []
        widest = None
        open_file = partial(_open_shard, split=split, field=field, dtype=dtype, mask=mask, by_row=by_row)
        for shard, vocabulary in map_files(open_file, paths):
            shards.append(shard)
            widest = widest_vocabulary([widest, vocabulary])
        return shards, widest

    return scanned_once(scan, paths, ["tokens", split, field, dtype, mask, by_row], DECODED_COPIES)


def _open_shard(
    path: str, *, split: str, field: str | None, dtype: np.dtype | None, mask: bool | str | None, by_row: bool
) -> tuple[TokenShard, Vocabulary | None]:
    """Describe a file of any supported kind. The options are those of `LanguageModelDataset`."""
    if is_container(path):
        with open_for_reading(path) as container:
            if isinstance(container, ArrowContainer):
                return _shard_in_table(container, split, field, mask, by_row), read_vocabulary(path, {})
            shard = _shard_in_container(container, split, field, mask)
            attributes = container.attributes("")
            vocabulary = read_vocabulary(path, attributes)
            if FORMAT_KEY in attributes:
                _add_example_marks(shard, container)
            return shard, vocabulary

    tokens = open_tokens(path, dtype)
    if mask:
        raise _no_mask_error(path)
    vocabulary = byte_vocabulary(path) if isinstance(tokens, TextArray) else read_vocabulary(path, {})
    return TokenShard(tokens, width=tokens.shape[0]), vocabulary


def _shard_in_table(
    container: ArrowContainer, split: str, field: str | None, mask: bool | str | None, by_row: bool
) -> TokenShard:
    if isinstance(mask, str):
        mask = with_split_name(mask, split)
    table = open_table(container, field and with_split_name(field, split), mask, by_row)
    stand_in = (lambda array: array) if table.tokens.truncation else container.stand_in  # a copy would hide that
    return TokenShard(
        stand_in(table.tokens),
        width=table.tokens.shape[0],
        mask=table.mask and stand_in(table.mask),
        is_table=True,
        lengths=table.lengths,
        first_labels=table.first_labels,
    )


def _shard_in_container(container: Container, split: str, field: str | None, mask: bool | str | None) -> TokenShard:
    if container.has_one_array and mask:
        raise _no_mask_error(container.file.path)
    mask_name = with_split_name(mask, split) if isinstance(mask, str) else None

    if field is None and container.kind(split) != "array":
        name = _only_integer_array(container, split, mask_name)
        _check_not_of_another_split(container, name, split)
    else:
        name = _array_name(field, split)
    tokens = _existing_array(container, name, remedy="Set `field`")
    _check_tokens(tokens)

    flat_tokens = _flattened(tokens)
    row_width = tokens.shape[-1]
    is_column = row_width <= 1  # as MATLAB writes vectors. It counts as one run
    shard = TokenShard(flat_tokens, width=flat_tokens.shape[0] if is_column else row_width)

    if mask is None:
        mask = FORMAT_KEY in container.attributes("") and container.kind(name + MASK_SUFFIX) == "array"
    if mask:
        if mask_name is None:
            mask_name = name + MASK_SUFFIX
        mask_array = _existing_array(container, mask_name, remedy="Set `mask` to False or")
        _check_mask(mask_array, tokens, tokens_name=name)
        shard.mask = _flattened(mask_array)
    if not container.has_one_array:
        shard.other_splits = _other_splits(container, field, own_name=name)
    return shard


def _array_name(field: str | None, split: str) -> str:
    return split if field is None else with_split_name(field, split)


def _only_integer_array(container: Container, split: str, mask_name: str | None) -> str:
    """The name of the tokens in a file that has no array named after the split."""
    names = [name for name in container.walk() if name != mask_name and not name.endswith(MASK_SUFFIX)]
    if len(names) == 1:
        return names[0]

    integer_names = []
    for name in names:
        try:
            array = container.array(name)
        except DataError:  # a pickled or empty array beside the tokens is no reason to fail
            continue
        if _number_kind(array) in _INTEGER_KINDS and array.shape:
            integer_names.append(name)
    if len(integer_names) != 1:
        raise DataError(
            f"{container.file.path}: it has no array {split!r}, and {len(integer_names)} arrays of integers. "
            f"Set `field` to the one with the tokens. Its arrays: {listed(names)}."
        )
    return integer_names[0]


def _check_not_of_another_split(container: Container, name: str, split: str) -> None:
    if name == "train" and split in _SPLITS and not old_defaults():
        raise DataError(
            f"{container.file.path}: it has no array {split!r}, only the tokens of {name!r}. Give `{split}` a fraction "
            f"or another file, or set field={name!r} if these are meant."
        )


def _existing_array(container: Container, name: str, remedy: str) -> Array:
    if container.kind(name) != "array":
        cause = f"there is no such array. {remedy} to one that exists: {listed(container.walk())}"
        raise field_error(container.file.path, name, cause)
    return container.array(name)


def _check_tokens(tokens: Array) -> None:
    if _number_kind(tokens) not in _INTEGER_KINDS:
        raise tokens.error(f"it holds {tokens.dtype}, and tokens are integers. Check `field`, or store it as integers")
    if len(tokens.shape) not in (1, 2):
        raise tokens.error(f"its shape is {tokens.shape}, not one run of tokens or packed rows. Check `field`")


def _check_mask(mask: Array, tokens: Array, tokens_name: str) -> None:
    if mask.shape != tokens.shape:
        raise mask.error(
            f"the mask has the shape {mask.shape} but {tokens_name!r} has {tokens.shape}. Store one for each token"
        )
    if _number_kind(mask) not in _NUMBER_KINDS:
        raise mask.error(f"a mask holds numbers, not {mask.dtype}. Check `mask`")
    if mask.dtype.hasobject != tokens.dtype.hasobject:
        raise mask.error(f"its rows are not shaped like those of {tokens_name!r}. Store one value for each token")


def _other_splits(container: Container, field: str | None, own_name: str) -> list[Array]:
    names = {_array_name(field, split) for split in _SPLITS} - {own_name}
    arrays = []
    for name in sorted(names):
        if container.kind(name) != "array":
            continue
        array = container.array(name)
        if _number_kind(array) in _INTEGER_KINDS and len(array.shape) in (1, 2):
            arrays.append(_flattened(array))
    return arrays


def _add_example_marks(shard: TokenShard, container: Container) -> None:
    """Add what `batchloom tokenize` stored about where examples end."""
    eos = container.attributes("").get(EOS_KEY)
    if isinstance(eos, int | np.integer):
        shard.eos = int(eos)
    offsets_name = shard.tokens.name + OFFSETS_SUFFIX
    if container.kind(offsets_name) == "array":
        shard.offsets = container.array(offsets_name)


def _number_kind(array: Array) -> str:
    """NumPy's `kind` of the array's values. For a column of variable-length rows, that of the values in them."""
    element = element_of(array.dtype)
    if element is not None and len(array.shape) == 1:
        return element.kind
    return array.dtype.kind


def _flattened(array: Array) -> Array:
    return FlattenedArray(array) if len(array.shape) == 2 else array


def _no_mask_error(path: str) -> DataError:
    return DataError(f"{path}: it holds one array and so no mask. Set mask=False, or use HDF5 or NPZ.")
