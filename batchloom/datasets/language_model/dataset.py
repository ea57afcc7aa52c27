"""Samples that are windows of a run of tokens."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from batchloom.datasets.base import LaidOutDataset, Location
from batchloom.datasets.language_model.corpus import Corpus, Ids
from batchloom.datasets.language_model.windows import TokenWindows
from batchloom.datasets.samples import Samples
from batchloom.errors import DataError, check_choice, check_integer
from batchloom.ranges import Ints
from batchloom.reading.field import Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout

IGNORED_LABEL = -100  # what torch's cross entropy, and so Hugging Face's models, pass over
_TOKEN_KEYS = frozenset({"inputs", "targets", "preinputs", "input_ids", "labels"})


@dataclass(frozen=True)
class TokenOptions:
    """The arguments of `LanguageModelDataset`, checked."""

    seq_len: int
    field: str | None
    dtype: Any
    vocab_size: int | None
    offset: int | str
    one_based: bool | str
    mask: bool | str
    preinputs: bool
    continuous: bool
    batch_format: str
    eos_token_id: int | None

    def __post_init__(self) -> None:
        check_integer("seq_len", self.seq_len)
        check_integer("vocab_size", self.vocab_size, optional=True)
        check_integer("eos_token_id", self.eos_token_id, least=0, optional=True)
        if isinstance(self.offset, str) and self.offset != "random":
            raise ValueError(f"offset={self.offset!r} is not valid. Give a whole number or 'random'.")
        if self.offset != "random":
            check_integer("offset", self.offset, least=0)
        check_choice("one_based", self.one_based, (False, True, "auto"))
        check_choice("preinputs", self.preinputs, (False, True))
        check_choice("continuous", self.continuous, (False, True))
        check_choice("batch_format", self.batch_format, ("shifted", "hf"))
        if not (self.field is None or (isinstance(self.field, str) and self.field)):
            raise ValueError(f"field={self.field!r} is not valid. Give the name of one array.")
        if not (self.mask is None or isinstance(self.mask, bool | str)):
            raise ValueError(f"mask={self.mask!r} is not valid. Give True, False or the name of an array.")
        if self.preinputs and self.batch_format == "hf":
            raise ValueError("Hugging Face models take no `preinputs`. Unset it, or use batch_format='shifted'.")
        self._raw_dtype()

    def _raw_dtype(self) -> np.dtype | None:
        if self.dtype is None:
            return None
        try:
            if (dtype := np.dtype(self.dtype)).kind in "iu":
                return dtype
        except (TypeError, ValueError):
            pass
        raise ValueError(f"dtype={self.dtype!r} is not valid. Tokens are integers, such as 'uint16' or 'uint32'.")

    def open(self, source: Any, split: str) -> Corpus:
        return Corpus(source, split, self.field, self._raw_dtype(), self.mask)


class LanguageModelDataset(LaidOutDataset):
    """Windows of tokens. Sample i of a file is the `seq_len + 1` tokens from `offset + i * seq_len`.

    Args:
        source: HDF5, NPZ, NPY, `.bin` or text files: a path, folder, glob, list file, list, or a mapping
            with `path` and `weight`.
        seq_len: Tokens in `inputs`, and in `targets`.
        field: The array of tokens. By default `{split}`, else the file's only integer array.
        dtype: The type of the tokens in raw files that have no header.
        vocab_size: By default from the files' metadata or vocabulary, else from a scan when it is asked for.
        offset: Tokens passed over at the start of each file, or "random" for another number each epoch.
        one_based: Take 1 from each id. "auto" does so if no split holds a 0.
        mask: True adds `mask` from the array `<field>_mask`. A string names another array.
        preinputs: Add the `seq_len` tokens before `inputs`.
        continuous: Row j of each batch goes on where row j of the last one ended.
        batch_format: "shifted" for `inputs` and `targets`, or "hf" for `input_ids` and `labels`.
        eos_token_id: Add `position_ids`, which restart after each of these tokens.
        split: What `{split}` stands for.
    """

    def __init__(
        self,
        source: Any,
        seq_len: int = 128,
        *,
        field: str | None = None,
        dtype: Any = None,
        vocab_size: int | None = None,
        offset: int | Literal["random"] = 0,
        one_based: bool | Literal["auto"] = False,
        mask: bool | str = False,
        preinputs: bool = False,
        continuous: bool = False,
        batch_format: Literal["shifted", "hf"] = "shifted",
        eos_token_id: int | None = None,
        split: str = "train",
    ) -> None:
        options = TokenOptions(
            seq_len,
            field,
            dtype,
            vocab_size,
            offset,
            one_based,
            mask,
            preinputs,
            continuous,
            batch_format,
            eos_token_id,
        )
        corpus = options.open(source, split)
        self._cut(corpus, Ids([corpus]), options)

    @classmethod
    def _over(cls, corpus: Corpus, ids: Ids, options: TokenOptions) -> Self:
        """Over files that are described already."""
        dataset = cls.__new__(cls)
        dataset._cut(corpus, ids, options)
        return dataset

    def _cut(self, corpus: Corpus, ids: Ids, options: TokenOptions) -> None:
        self._corpus, self._ids, self._options = corpus, ids, options
        if options.continuous:
            self._check_continuous()
        self._windows = windows = TokenWindows(corpus, int(options.seq_len), options.offset, options.preinputs)
        self._shift = int(ids.one_based() if options.one_based == "auto" else options.one_based)
        self._limit = options.vocab_size or (ids.size(self._shift) if ids.vocabulary else None)
        if self._limit and (options.eos_token_id or 0) >= self._limit:
            raise ValueError(f"eos_token_id={options.eos_token_id} is outside vocab_size={self._limit}.")
        self._columns = {"tokens": corpus.tokens} | ({} if corpus.mask is None else {"mask": corpus.mask})
        counts = np.diff(windows.starts.below(corpus.source_edges)).tolist()
        self.layout = Layout(
            windows.starts,
            tuple(field.chunking(windows.span) for field in self._columns.values()),
            windows.span,
            sum(dtype.itemsize for dtype in self._dtypes().values()) * self._sample_length,
            tuple(zip(counts, corpus.weights, strict=True)) if corpus.weighted else (),
            continuous=options.continuous,
        )
        # Without `seq_len`, which may change between epochs.
        self.identity = digest("tokens", corpus.edges, corpus.widths, self._shift)

    def _check_continuous(self) -> None:
        if any(weight % 1 for weight in self._corpus.weights):
            raise ValueError("A fractional `weight` draws scattered windows, which continuous=True cannot follow.")
        if packed := [shard.tokens.file.path for shard in self._corpus.shards if shard.packed]:
            raise ValueError(f"continuous=True needs one run of tokens, but {packed[0]} holds packed rows.")

    @property
    def seq_len(self) -> int:
        return self._options.seq_len

    @property
    def vocab_size(self) -> int:
        """One more than the largest id. If neither given nor in the files' metadata, this reads them once."""
        return self._limit or self._ids.size(self._shift)

    def decode(self, ids: Any) -> str:
        """The text of a row of ids, by the files' vocabulary."""
        return self._ids.decode(ids, self._shift)

    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        starts = self.layout.samples.at(samples)
        valid = self._windows.valid(starts)
        return {key: Request(field, starts, self.layout.span, valid) for key, field in self._columns.items()}

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        made = self._assembled_narrow(values, samples, rng)
        return {key: each.astype(np.int64) if key in _TOKEN_KEYS else each for key, each in made.items()}

    def _narrow_keys(self) -> Collection[str]:
        # A subclass's own `assemble` must get its int64.
        return _TOKEN_KEYS if type(self).assemble is LanguageModelDataset.assemble else ()

    def _assembled_narrow(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        options = self._options
        starts = self.layout.samples.at(samples)
        moves = self._windows.moves(starts, rng.seed, rng.epoch) if rng.training else 0
        tokens = _moved(values["tokens"], moves, self._windows.length)
        mask = _moved(values["mask"], moves, self._windows.length) if "mask" in values else None
        self._check_ids(tokens, starts, moves)
        if self._shift:
            tokens = tokens - 1
        if options.batch_format == "hf":
            inputs = tokens
            made = {"input_ids": tokens, "labels": tokens}
            if mask is not None:
                made["labels"] = tokens.astype(np.int64)
                made["labels"][mask == 0] = IGNORED_LABEL
        else:
            length = options.seq_len
            inputs = tokens[:, -length - 1 : -1]
            made = {"inputs": inputs, "targets": tokens[:, -length:]}
            if mask is not None:
                made["mask"] = mask[:, -length:].copy()
            if options.preinputs:
                made["preinputs"] = tokens[:, :length]
        if options.eos_token_id is not None:
            made["position_ids"] = _positions(inputs, options.eos_token_id)
        return made

    def _check_ids(self, tokens: np.ndarray, starts: Ints, moves: int | Ints) -> None:
        end = (self._limit or 2**63 - 1) + self._shift
        too_low = (self._shift or tokens.dtype.kind == "i") and int(tokens.min()) < self._shift
        if too_low or ((self._limit or tokens.dtype == np.uint64) and int(tokens.max()) >= end):
            row, step = np.unravel_index(tokens.argmin() if too_low else tokens.argmax(), tokens.shape)
            raise self._bad_id(int(tokens[row, step]), (starts + moves)[row : row + 1] + step)

    def _bad_id(self, value: int, position: Ints) -> DataError:
        shard = int(self._corpus.shard_of(position)[0])
        if value < 0:
            cause = "and ids cannot be negative. Check `dtype` and `field`"
        elif value < self._shift:
            cause = "but one-based ids start at 1. Set one_based=False"
        else:
            cause = f"outside vocab_size={self._limit}. Check `vocab_size`, `one_based` and `dtype`"
        place = position[0] - self._corpus.edges[shard]
        return self._corpus.shards[shard].tokens.error(f"token {place} has the id {value}, {cause}")

    def locate(self, index: int) -> Location:
        """`row` is the packed row, or else the place of the first input in the file, before any random offset."""
        position = self.layout.samples.at(self._checked([index])) + self._options.preinputs * self.seq_len
        at = int(self._corpus.shard_of(position)[0])
        shard, place = self._corpus.shards[at], int(position[0] - self._corpus.edges[at])
        return Location(shard.tokens.file.path, None, place // shard.width if shard.packed else place)

    @property
    def _sample_length(self) -> int:
        return self.seq_len + (self._options.batch_format == "hf")

    def _dtypes(self) -> dict[str, np.dtype]:
        options, mask = self._options, self._corpus.mask
        keys = ["input_ids", "labels"] if options.batch_format == "hf" else ["inputs", "targets"]
        keys += ["preinputs"] * options.preinputs + ["position_ids"] * (options.eos_token_id is not None)
        masks = {} if mask is None or options.batch_format == "hf" else {"mask": mask.dtype}
        return dict.fromkeys(keys, np.dtype(np.int64)) | masks

    def sample_shapes(self) -> str:
        return ", ".join(f"{key!r} {dtype} ({self._sample_length},)" for key, dtype in self._dtypes().items())


def _moved(spans: np.ndarray, moves: int | Ints, length: int) -> np.ndarray:
    if isinstance(moves, int):
        return spans[:, moves : moves + length]
    return np.take_along_axis(spans, moves[:, None] + np.arange(length), 1)


def _positions(tokens: Ints, eos_token_id: int) -> Ints:
    """Counts from the start of the window, and afresh after each end of a document."""
    steps = np.arange(tokens.shape[1])
    document_starts = np.zeros(tokens.shape, np.int64)
    np.multiply(tokens[:, :-1] == eos_token_id, steps[1:], out=document_starts[:, 1:])
    np.maximum.accumulate(document_starts, axis=1, out=document_starts)
    return np.subtract(steps, document_starts, out=document_starts)
