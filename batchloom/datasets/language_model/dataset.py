"""Samples that are windows of a run of tokens, or whole examples."""

import warnings
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from batchloom.datasets.base import LaidOutDataset, Location
from batchloom.datasets.collation import Samples
from batchloom.datasets.containers import using_storage
from batchloom.datasets.language_model.batches import (
    IGNORED_LABEL,
    PADDING_ID,
    finished,
    packed_samples,
    padded_samples,
)
from batchloom.datasets.language_model.boundaries import find_examples
from batchloom.datasets.language_model.corpus import Corpus, Ids
from batchloom.datasets.language_model.examples import ExampleSamples, value_dtype
from batchloom.datasets.language_model.held_out import HeldOut
from batchloom.datasets.language_model.options import TokenOptions
from batchloom.datasets.language_model.windows import TokenWindows
from batchloom.datasets.provenance import without_held_out_copies
from batchloom.ranges import Ints
from batchloom.reading.field import Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Chunking, Layout
from batchloom.sampling.runs import Runs

_TOKEN_KEYS = frozenset({"inputs", "targets", "preinputs", "input_ids", "labels"})


class LanguageModelDataset(LaidOutDataset):
    """Windows of tokens, or whole examples. Window i of a file is the `seq_len + 1` tokens from `offset + i * seq_len`.

    Args:
        source: HDF5, NPZ, NPY, `.bin` or text files: a path, folder, glob, list file, list, or a mapping
            with `path` and `weight` or `share`.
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
        eos_token_id: Add `position_ids`, which restart after each of these tokens. With `examples`, they end the
            examples instead. "auto" is the one that `batchloom tokenize` stored.
        examples: "pad" makes each whole example a sample, and "pack" as many as fit `seq_len + 1` tokens.
        overlong: What becomes of a longer example: "error", "truncate" or "drop".
        cu_seqlens: Add the boundaries of the flattened batch, for attention kernels that take them.
        epoch_samples: The length of a training epoch, where sources have a `share`. By default, all their samples.
        split: What `{split}` stands for.
        storage_options: For fsspec, where the source has URLs.
        cache_dir: A local folder that keeps indexes and fetched bytes, for all ranks of a node and for later runs.
        cache_limit: The most that it holds: bytes, or a string like "200GiB". By default, half the free space.
        cache_decoded: Keep decoded rows there too. They then read and shuffle as uncompressed rows do.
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
        eos_token_id: int | Literal["auto"] | None = None,
        examples: Literal["pad", "pack"] | None = None,
        overlong: Literal["error", "truncate", "drop"] = "error",
        cu_seqlens: bool = False,
        epoch_samples: int | None = None,
        split: str = "train",
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Any = None,
        cache_limit: int | str | None = None,
        cache_decoded: bool = False,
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
            examples,
            overlong,
            cu_seqlens,
        )
        with using_storage(storage_options, cache_dir, cache_limit, cache_decoded):
            corpus = options.open(source, split)
        self._cut(corpus, Ids([corpus]), options, HeldOut({}, seed=0, by_file=False))
        self.layout = self.layout.with_epoch_samples(epoch_samples)

    @classmethod
    def _over(cls, corpus: Corpus, ids: Ids, options: TokenOptions, held_out: HeldOut) -> Self:
        """Over files that are described already."""
        dataset = cls.__new__(cls)
        dataset._cut(corpus, ids, options, held_out)
        return dataset

    def _cut(self, corpus: Corpus, ids: Ids, options: TokenOptions, held_out: HeldOut) -> None:
        self._corpus = corpus
        self._ids = ids
        self._options = options
        self._held_out = held_out
        self._shift = int(ids.one_based() if options.one_based == "auto" else options.one_based)
        self._limit = options.vocab_size or (ids.size(self._shift) if ids.vocabulary else None)
        self._eos = ids.stored_eos() - self._shift if isinstance(options.eos_token_id, str) else options.eos_token_id
        if self._limit and (self._eos or 0) >= self._limit:
            raise ValueError(f"eos_token_id={self._eos} is outside vocab_size={self._limit}.")
        if not self._shift:
            corpus.warn_if_one_based()
        self._columns = {"tokens": corpus.tokens} | ({} if corpus.mask is None else {"mask": corpus.mask})
        self._examples: ExampleSamples | None = None
        # Without `seq_len`, which may change between epochs.
        self.identity = digest("tokens", corpus.edges, corpus.widths, self._shift)
        if options.examples is None:
            self._lay_out_windows()
        else:
            self._lay_out_examples()
        if options.examples == "pad" or options.cu_seqlens:
            self._finish_batch = partial(finished, trim=options.examples == "pad", cu_seqlens=options.cu_seqlens)

    def _lay_out_windows(self) -> None:
        corpus = self._corpus
        options = self._options
        if corpus.variable:
            raise corpus.tokens.arrays[0].error("its rows differ in length. Set `examples` to 'pad' or 'pack'")
        if options.continuous:
            self._check_continuous()
        self._windows = windows = TokenWindows(corpus, int(options.seq_len), options.offset, options.preinputs)
        counts = np.diff(windows.starts.below(corpus.source_edges))
        chunkings = tuple(field.chunking(windows.span) for field in self._columns.values())
        self._lay_out(windows.starts, chunkings, windows.span, counts)

    def _lay_out_examples(self) -> None:
        options = self._options
        packed = options.examples == "pack"
        found = find_examples(self._corpus, None if self._eos is None else self._eos + self._shift)
        self._examples = examples = ExampleSamples(found, int(self.seq_len), options.overlong, packed, self._held_out)
        chunkings = tuple(map(examples.chunking, self._columns.values()))
        self._lay_out(examples.starts, chunkings, examples.span, examples.source_counts())
        if not packed:
            self.layout = replace(self.layout, length_of=examples.length_at)
        self.identity = digest(self.identity, options.examples, found.lengths, self._held_out.seed if packed else None)

    def _lay_out(self, starts: Runs, chunkings: tuple[Chunking, ...], span: int, counts: Ints) -> None:
        """`counts` are the samples of each source."""
        sample_bytes = sum(dtype.itemsize for dtype in self._dtypes().values()) * self._sample_length
        layout = Layout(starts, chunkings, span, sample_bytes, continuous=self._options.continuous)
        self.layout = self._corpus.mixture.applied_to(layout, counts)

    def _splits(self) -> dict[str, Runs]:
        """The samples of each fraction that is held out, and of "train"."""
        if self._examples is not None:
            return self._examples.splits()
        return without_held_out_copies(self, self._windows.hold_out(self._held_out))

    def _check_continuous(self) -> None:
        if self._corpus.mixture.by_share:
            raise ValueError("A `share` draws scattered windows, which continuous=True cannot follow. Use `weight`.")
        if any(weight % 1 for weight in self._corpus.mixture.amounts):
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
        if self._examples is not None:
            return self._examples.request(samples, self._columns)
        starts = self.layout.samples.at(samples)
        valid = self._windows.valid(starts)
        return {key: Request(field, starts, self.layout.span, valid) for key, field in self._columns.items()}

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        if self._examples is not None:
            return self._assembled_examples(self._examples, values, samples)
        made = self._assembled_narrow(values, samples, rng)
        return {key: each.astype(np.int64) if key in _TOKEN_KEYS else each for key, each in made.items()}

    def _narrow_keys(self) -> Collection[str]:
        if self._examples is not None or self._finish_batch is not None:
            return ()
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
        if self._eos is not None:
            made["position_ids"] = _positions(inputs, self._eos)
        return made

    def _assembled_examples(self, examples: ExampleSamples, values: Samples, samples: Ints) -> Samples:
        contents = examples.contents(samples)
        rows, real = examples.rows(values, contents, {"tokens": PADDING_ID + self._shift, "mask": 0})
        tokens = rows["tokens"]
        bad = self._find_bad_id(tokens)
        if bad is not None:
            example, step = contents.example_at(*bad)
            shard, number = examples.examples.place_of(example)
            raise shard.tokens.error(f"token {step} of example {number} {self._why_bad(int(tokens[bad]))}")
        if self._shift:
            tokens = tokens - 1
        weights = rows.get("mask", real)
        if examples.packs is None:
            return padded_samples(tokens, weights, real, self._options.batch_format)
        return packed_samples(tokens, weights, contents, self._options.batch_format)

    def _check_ids(self, tokens: np.ndarray, starts: Ints, moves: int | Ints) -> None:
        bad = self._find_bad_id(tokens)
        if bad is None:
            return
        row, step = bad
        position = (starts + moves)[row : row + 1] + step
        shard = int(self._corpus.shard_of(position)[0])
        place = position[0] - self._corpus.edges[shard]
        raise self._corpus.shards[shard].tokens.error(f"token {place} {self._why_bad(int(tokens[bad]))}")

    def _find_bad_id(self, tokens: np.ndarray) -> tuple[int, int] | None:
        """The row and the step of an id that a model would have no embedding for."""
        end = (self._limit or 2**63 - 1) + self._shift
        if (self._shift or tokens.dtype.kind == "i") and int(tokens.min()) < self._shift:
            return divmod(int(tokens.argmin()), tokens.shape[1])
        if (self._limit or tokens.dtype == np.uint64) and int(tokens.max()) >= end:
            return divmod(int(tokens.argmax()), tokens.shape[1])
        return None

    def _why_bad(self, value: int) -> str:
        if value < 0:
            cause = "and ids cannot be negative. Check `dtype` and `field`"
        elif value < self._shift:
            cause = "but one-based ids start at 1. Set one_based=False"
        else:
            cause = f"outside vocab_size={self._limit}. Check `vocab_size`, `one_based` and `dtype`"
        return f"has the id {value}, {cause}"

    def _allowed_ids(self) -> dict[Hashable, range]:
        """For each stored array of tokens, in all splits, the ids that it may hold. Empty if no size is known."""
        if not self._limit:
            return {}
        arrays = [array for shard in self._corpus.shards for array in (shard.tokens, *shard.other_splits)]
        return {array.base.key: range(self._shift, self._limit + self._shift) for array in arrays}

    def locate(self, index: int) -> Location:
        """`row` is the example's number in its file, or the packed row, or else the place of the first input."""
        if self._examples is not None:
            first, *others = self.locate_examples(index)
            if others:
                warnings.warn(
                    "With examples='pack' a sample has several places, and `locate` gives that of its first example. "
                    "`locate_examples` gives them all.",
                    stacklevel=2,
                )
            return first
        position = self.layout.samples.at(self._checked([index])) + self._options.preinputs * self.seq_len
        at = int(self._corpus.shard_of(position)[0])
        shard = self._corpus.shards[at]
        place = int(position[0] - self._corpus.edges[at])
        if shard.packed:
            return Location(shard.tokens.file.path, None, place // shard.width)
        if self._windows.room[at] > 1:
            warnings.warn(
                f"In training, offset='random' moves this window up to {self._windows.room[at] - 1} tokens on, by "
                "the seed and the epoch. `locate` gives its place before that move.",
                stacklevel=2,
            )
        return Location(shard.tokens.file.path, None, place)

    def locate_examples(self, index: int) -> list[Location]:
        """The place of each example in a sample, in the order of `document_ids`."""
        if self._examples is None:
            raise ValueError("`locate_examples` needs `examples`. For a window, use `locate`.")
        numbers = self._examples.contents(self._checked([index])).examples.tolist()
        places = map(self._examples.examples.place_of, numbers)
        return [Location(shard.tokens.file.path, None, number) for shard, number in places]

    @property
    def _sample_length(self) -> int:
        """The longest, where examples are padded."""
        tokens = self.seq_len + 1 if self._examples is None else self._examples.width
        return tokens if self._options.batch_format == "hf" else max(1, tokens - 1)

    def _dtypes(self) -> dict[str, np.dtype]:
        options = self._options
        keys = ["input_ids", "labels"] if options.batch_format == "hf" else ["inputs", "targets"]
        if options.preinputs:
            keys.append("preinputs")
        if options.examples == "pad":
            keys.append("attention_mask")
        elif options.examples == "pack":
            keys += ["position_ids", "document_ids"]
        elif self._eos is not None:
            keys.append("position_ids")
        dtypes: dict[str, np.dtype] = dict.fromkeys(keys, np.dtype(np.int64))
        mask = self._corpus.mask
        if options.batch_format == "shifted" and (mask is not None or options.examples):
            dtypes["mask"] = np.dtype(bool) if mask is None else value_dtype(mask)
        return dtypes

    def sample_shapes(self) -> str:
        length = f"up to {self._sample_length}" if self._options.examples == "pad" else self._sample_length
        return ", ".join(f"{key!r} {dtype} ({length},)" for key, dtype in self._dtypes().items())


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
