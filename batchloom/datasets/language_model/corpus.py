"""The token arrays of a source: all that is known of them before they are cut into windows."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from batchloom.datasets.containers import open_for_reading
from batchloom.datasets.language_model.finding import find_token_files
from batchloom.datasets.language_model.vocabulary import (
    EOS_KEY,
    FORMAT_KEY,
    OFFSETS_SUFFIX,
    Vocabulary,
    byte_vocabulary,
    read_vocabulary,
    widest,
)
from batchloom.datasets.metadata_progress import LateBar, with_progress
from batchloom.datasets.mixture import mixture_of
from batchloom.errors import DataError, listed
from batchloom.formats.ahead import side_by_side
from batchloom.formats.array import Array, field_error
from batchloom.formats.container import Container
from batchloom.formats.dtypes import element_of
from batchloom.formats.tokens import IndexedTokens, TextArray, is_container, open_tokens
from batchloom.formats.views import FlattenedArray
from batchloom.io.store import Store
from batchloom.ranges import Ints, edges_of, ints, range_of
from batchloom.reading.direct import read_range
from batchloom.reading.field import Field

if TYPE_CHECKING:
    from batchloom.datasets.language_model.boundaries import Examples

_SPLITS = ("train", "val", "test")
_SCAN_TOKENS = 2**22
_SCAN_VARIABLE_ROWS = 2**12


@dataclass
class Shard:
    """One file's tokens, in one dimension. `width` is that of its packed rows, or its whole length.

    If it is `variable`, `tokens` has a row of any length for each example instead.
    """

    tokens: Array
    width: int
    mask: Array | None = None
    other_splits: Sequence[Array] = ()
    offsets: Array | None = None  # of the examples that `batchloom tokenize` marked
    eos: int | None = None  # the token that it ended them with

    @property
    def variable(self) -> bool:
        return self.tokens.dtype.hasobject

    @property
    def packed(self) -> bool:
        return self.width < self.tokens.shape[0]


class Corpus:
    """The files of one split, end to end. Opening reads only their metadata."""

    def __init__(self, source: Any, split: str, field: str | None, dtype: np.dtype | None, mask: bool | str) -> None:
        found = find_token_files(source, split)
        self.place, self.shards = str(found), list[Shard]()
        self.vocabulary: Vocabulary | None = None
        self.mixture = mixture_of(found)
        leaves = list(found.leaves())
        files = [file for leaf in leaves for file in leaf.files]
        opened = side_by_side(lambda file: _open_shard(file, split, field, dtype, mask), files)
        for (shard, vocabulary), _ in zip(opened, with_progress(files), strict=True):
            self.shards.append(shard)
            self.vocabulary = widest([self.vocabulary, vocabulary])
        self._check_text_is_alone()
        self.variable = self._all_or_none_variable()
        self.examples: dict[int | None, Examples] = {}  # kept here by `find_examples`, which may read all tokens
        self.edges = edges_of([shard.tokens.shape[0] for shard in self.shards])
        self.widths = np.maximum(1, ints([shard.width for shard in self.shards]))
        leaf_shards = edges_of([len(leaf.files) for leaf in leaves])
        self.leaf_edges = self.edges[leaf_shards]
        self.source_shards = leaf_shards[self.mixture.leaf_edges]
        self.source_edges = self.edges[self.source_shards]
        self.tokens = Field([shard.tokens for shard in self.shards])
        self.mask = Field([shard.mask for shard in self.shards if shard.mask]) if mask else None

    def shard_of(self, positions: Ints) -> Ints:
        return range_of(self.edges[:-1], positions)

    def row_starts(self, positions: Ints) -> Ints:
        """The start of the packed row, or else of the file, that each position lies in."""
        shards = self.shard_of(positions)
        return positions - (positions - self.edges[shards]) % self.widths[shards]

    def warn_if_one_based(self) -> None:
        for shard in self.shards:
            if isinstance(shard.tokens, IndexedTokens) and shard.tokens.index.adds_one:
                warnings.warn(
                    f"{shard.tokens.file.path}: its index is of fairseq's older kind, whose writer stores each id "
                    "plus 1. Set one_based=True for the ids of its dictionary.",
                    stacklevel=2,
                )
                return

    def _check_text_is_alone(self) -> None:
        texts = [shard.tokens for shard in self.shards if isinstance(shard.tokens, TextArray)]
        others = [shard.tokens for shard in self.shards if not isinstance(shard.tokens, TextArray)]
        if texts and others:
            raise texts[0].error(
                f"it is text, to be read as bytes, but {others[0].file.path} holds token ids. "
                "Name one kind only, with a glob such as `*.bin`"
            )

    def _all_or_none_variable(self) -> bool:
        variable = [shard.tokens for shard in self.shards if shard.variable]
        others = [shard.tokens for shard in self.shards if not shard.variable]
        if variable and others:
            raise variable[0].error(
                f"it has rows of variable length, but {others[0].file.path} has one run of tokens. Store them alike"
            )
        return bool(variable)


def _open_shard(
    path: str, split: str, field: str | None, dtype: np.dtype | None, mask: bool | str
) -> tuple[Shard, Vocabulary | None]:
    if is_container(path):
        with open_for_reading(path) as container:
            shard = _shard_in(container, split, field, mask)
            vocabulary = read_vocabulary(path, container.attributes(""))
            if FORMAT_KEY in container.attributes(""):
                _add_marks(shard, container)
            return shard, vocabulary
    tokens = open_tokens(path, dtype)
    if mask:
        raise _no_mask(path)
    vocabulary = byte_vocabulary(path) if isinstance(tokens, TextArray) else read_vocabulary(path, {})
    return Shard(tokens, tokens.shape[0]), vocabulary


def _add_marks(shard: Shard, container: Container) -> None:
    """What `batchloom tokenize` stored of where examples end."""
    eos = container.attributes("").get(EOS_KEY)
    if isinstance(eos, int | np.integer):
        shard.eos = int(eos)
    if container.kind(shard.tokens.name + OFFSETS_SUFFIX) == "array":
        shard.offsets = container.array(shard.tokens.name + OFFSETS_SUFFIX)


def _number_kind(array: Array) -> str:
    """Also of the numbers in a column of variable-length rows."""
    element = element_of(array.dtype)
    return array.dtype.kind if element is None or len(array.shape) != 1 else element.kind


def _no_mask(path: str) -> DataError:
    return DataError(f"{path}: it holds one array and so no mask. Set mask=False, or use HDF5 or NPZ.")


def _shard_in(container: Container, split: str, field: str | None, mask: bool | str) -> Shard:
    single = container.format == "NPY"
    if single and mask:
        raise _no_mask(container.file.path)
    mask_name = mask.replace("{split}", split) if isinstance(mask, str) else None
    if field is None and container.kind(split) != "array":
        name = _only_integer_array(container, split, mask_name)
    else:
        name = (field or split).replace("{split}", split)
    tokens = _array(container, name, "Set `field`")
    if _number_kind(tokens) not in "iu":
        raise tokens.error(f"it holds {tokens.dtype}, and tokens are integers. Check `field`, or store it as integers")
    if len(tokens.shape) not in (1, 2):
        raise tokens.error(f"its shape is {tokens.shape}, not one run of tokens or packed rows. Check `field`")
    flat = _flat(tokens)
    # A column, as MATLAB writes vectors, is one run.
    shard = Shard(flat, tokens.shape[-1] if tokens.shape[-1] > 1 else flat.shape[0])
    if mask:
        weights = _array(container, mask_name or f"{name}_mask", "Set `mask` to False or")
        if weights.shape != tokens.shape:
            raise weights.error(
                f"the mask has the shape {weights.shape} but {name!r} has {tokens.shape}. Store one for each token"
            )
        if weights.dtype.hasobject != shard.variable and _number_kind(weights) in "biuf":
            raise weights.error(f"its rows are not shaped like those of {name!r}. Store one value for each token")
        if _number_kind(weights) not in "biuf":
            raise weights.error(f"a mask holds numbers, not {weights.dtype}. Check `mask`")
        shard.mask = _flat(weights)
    if not single:
        names = {(field or "{split}").replace("{split}", other) for other in _SPLITS} - {name}
        others = [container.array(other) for other in sorted(names) if container.kind(other) == "array"]
        shard.other_splits = [_flat(a) for a in others if _number_kind(a) in "iu" and len(a.shape) in (1, 2)]
    return shard


def _array(container: Container, name: str, remedy: str) -> Array:
    if container.kind(name) != "array":
        cause = f"there is no such array. {remedy} to one that exists: {listed(container.walk())}"
        raise field_error(container.file.path, name, cause)
    return container.array(name)


def _flat(array: Array) -> Array:
    return FlattenedArray(array) if len(array.shape) == 2 else array


def _only_integer_array(container: Container, split: str, mask_name: str | None) -> str:
    names = [name for name in container.walk() if name != mask_name and not name.endswith("_mask")]
    if len(names) == 1:
        return names[0]
    integers = []
    for name in names:
        try:
            array = container.array(name)
        except DataError:  # a pickled or empty neighbour does not stand in the way
            continue
        if _number_kind(array) in "iu" and array.shape:
            integers.append(name)
    if len(integers) != 1:
        raise DataError(
            f"{container.file.path}: it has no array {split!r}, and {len(integers)} arrays of integers. "
            f"Set `field` to the one with the tokens. Its arrays: {listed(names)}."
        )
    return integers[0]


class Ids:
    """What the ids of some corpora are, found with as little reading as can be. Other splits in their files count."""

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self.vocabulary = widest(corpus.vocabulary for corpus in corpora)
        shards = [shard for corpus in corpora for shard in corpus.shards]
        arrays = [array for shard in shards for array in (shard.tokens, *shard.other_splits)]
        self._arrays = list({(array.file, array.name): array for array in arrays}.values())
        self._ends = {shard.eos: shard.tokens for shard in shards if shard.eos is not None}
        self._has_zero: bool | None = None
        self._largest: int | None = None

    def stored_eos(self) -> int:
        """The token that `batchloom tokenize` ended documents with."""
        if not self._ends:
            raise DataError(
                f"{self._arrays[0].file.path}: eos_token_id='auto' needs the id that `batchloom tokenize` stores with "
                "documents and examples, and it has none. Give the number."
            )
        (eos, array), *others = self._ends.items()
        if others:
            other_eos, other = others[0]
            raise DataError(
                f"{array.file.path}: its documents end in the id {eos}, but those of {other.file.path} in "
                f"{other_eos}, so eos_token_id='auto' cannot choose. Give the number."
            )
        return eos

    def one_based(self) -> bool:
        if self.vocabulary is not None and self.vocabulary.first is not None:
            return self.vocabulary.first == 1
        if self._has_zero is None:
            self._scan(until_zero=True)
        return not self._has_zero

    def size(self, shift: int) -> int:
        if self.vocabulary is not None:
            return self.vocabulary.size_after(shift)
        if self._largest is None:
            self._scan(until_zero=False)
        return (self._largest or 0) + 1 - shift

    def decode(self, ids: Any, shift: int) -> str:
        if self.vocabulary is None or self.vocabulary.first is None:
            raise ValueError(f"{self._arrays[0].file.path} has no vocabulary. Decode with the tokenizer that wrote it.")
        values = ints(ids.tolist() if hasattr(ids, "tolist") else ids)
        if values.ndim > 1:
            raise ValueError(f"`decode` takes one row of ids, not the shape {values.shape}.")
        return self.vocabulary.decode((values.reshape(-1) + shift).tolist())

    def _scan(self, until_zero: bool) -> None:
        largest, self._has_zero = 0, None
        for piece in self._pieces():
            largest = max(largest, int(piece.max()))
            if not (self._has_zero or piece.all()):
                self._has_zero = True
                if until_zero:
                    return
        self._largest, self._has_zero = largest, bool(self._has_zero)

    def _pieces(self) -> Iterator[np.ndarray]:
        total = sum(array.shape[0] for array in self._arrays)
        bar = LateBar(total=total, desc="Scanning the ids", unit="token", unit_scale=True)
        with bar, Store() as store:
            for array in self._arrays:
                for _, piece in pieces_of(array, store):
                    ids = np.concatenate(list(piece)) if piece.dtype.hasobject else piece
                    if len(ids):
                        yield ids
                    bar.update(len(piece))


def pieces_of(array: Array, store: Store) -> Iterator[tuple[int, np.ndarray]]:
    """All of a shard's array, some whole chunks at a time, each piece with its start."""
    field = Field([array])
    step = max(1, array.chunks[0])
    step *= max(1, (_SCAN_VARIABLE_ROWS if array.dtype.hasobject else _SCAN_TOKENS) // step)
    for start in range(0, array.shape[0], step):
        yield start, read_range(field, start, min(array.shape[0], start + step), store)
