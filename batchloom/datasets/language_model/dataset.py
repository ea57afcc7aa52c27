"""The dataset for language models. Its samples are windows of a run of tokens, or whole examples."""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from batchloom.datasets.base import LaidOutDataset, Location, StoredSteps
from batchloom.datasets.collation import Samples
from batchloom.datasets.language_model.batches import (
    finish_batch,
    packed_samples,
    padded_samples,
    sample_text,
    widened,
    window_samples,
)
from batchloom.datasets.language_model.boundaries import find_examples
from batchloom.datasets.language_model.corpus import Corpus, HeldOut
from batchloom.datasets.language_model.examples import ExampleSamples
from batchloom.datasets.language_model.options import TokenOptions
from batchloom.datasets.language_model.token_ids import IdValidator, TokenIdSpace
from batchloom.datasets.language_model.windows import TokenWindows
from batchloom.datasets.provenance import without_held_out_copies
from batchloom.formats.dtypes import element_of
from batchloom.ranges import Ints
from batchloom.reading.field import Field, Request
from batchloom.released import old_defaults
from batchloom.sampling.draws import Draws
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Chunking, Layout
from batchloom.sampling.runs import Runs
from batchloom.storage.settings import using_storage

# The keys of a window that hold ids.
_TOKEN_KEYS = frozenset({"inputs", "targets", "preinputs", "input_ids", "labels"})


class LanguageModelDataset(LaidOutDataset):
    """Token files as samples for a language model: windows of a long run of tokens, or whole examples.

    By default, sample i of a file is the `seq_len + 1` tokens from `offset + i * seq_len`. Its `inputs` are all but the
    last of them and its `targets` all but the first, both int64. No window crosses a file or a packed row. Opening
    reads only metadata, unless `examples`, a mask or `one_based="auto"` has to look at the tokens.

    Args:
        source: HDF5, NPZ, NPY, Parquet, Arrow, `.bin` or text files: a path, folder, glob, list file, list, or a
            mapping with `path` and `weight` or `share`.
        seq_len: Tokens in `inputs`, and in `targets`.
        field: The array of tokens. By default `{split}`, else the file's only integer array. In a table, `input_ids`.
        dtype: The type of the tokens in raw files that have no header.
        vocab_size: By default from the files' metadata or vocabulary, else from a scan when it is asked for.
        offset: Tokens passed over at the start of each file, or "random" for another number each epoch.
        one_based: Take 1 from each id. "auto" does so if no split holds a 0.
        mask: Which tokens are learnt. By default, those in the mask that `batchloom tokenize` stored, or in a table's
            `labels`, `completion_mask` and `assistant_masks`. True takes the array `<field>_mask`, a string names
            another array, and False learns all.
        preinputs: Add the `seq_len` tokens before `inputs`.
        continuous: Row j of each batch goes on where row j of the last one ended.
        batch_format: "shifted" for `inputs` and `targets`, or "hf" for `input_ids` and `labels`.
        eos_token_id: Add `position_ids`, which restart after each of these tokens. With `examples`, they end the
            examples instead. "auto" is the one that `batchloom tokenize` stored.
        examples: "pad" makes each whole example a sample, and "pack" as many as fit `seq_len + 1` tokens.
        overlong: What becomes of a longer example: "error", "truncate" or "drop".
        pad_token_id: The id that fills a sample after its examples.
        cu_seqlens: Add the boundaries of the flattened batch, for attention kernels that take them.
        epoch_samples: The length of a training epoch, where sources have a `share`. By default, all their samples.
        split: What `{split}` stands for.
        storage_options: For fsspec, where the source has URLs.
        cache_dir: A local folder that keeps indexes and fetched bytes, for all ranks of a node and for later runs.
        cache_limit: The most that it holds: bytes, or a string like "200GiB". By default, half the free space.
        cache_decoded: Keep decoded rows there too. They then read and shuffle as uncompressed rows do.

    Raises:
        DataError: If a file is missing or holds no tokens, or no file is long enough for one sample. An id outside the
            vocabulary raises it when its sample is read.

    Example:
        >>> import numpy as np
        >>> from batchloom import LanguageModelDataset
        >>> np.save("tokens.npy", np.arange(9, dtype=np.uint16))
        >>> with LanguageModelDataset("tokens.npy", seq_len=4) as dataset:
        ...     sample = dataset[1]
        >>> sample["inputs"].tolist(), sample["targets"].tolist()
        ([4, 5, 6, 7], [5, 6, 7, 8])
        >>> len(dataset), dataset.vocab_size
        (2, 9)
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
        mask: bool | str | None = None,
        preinputs: bool = False,
        continuous: bool = False,
        batch_format: Literal["shifted", "hf"] = "shifted",
        eos_token_id: int | Literal["auto"] | None = None,
        examples: Literal["pad", "pack"] | None = None,
        overlong: Literal["error", "truncate", "drop"] = "error",
        pad_token_id: int = 0,
        cu_seqlens: bool = False,
        epoch_samples: int | None = None,
        split: str = "train",
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Any = None,
        cache_limit: int | str | None = None,
        cache_decoded: bool = False,
    ) -> None:
        options = TokenOptions(
            seq_len=seq_len,
            field=field,
            dtype=dtype,
            vocab_size=vocab_size,
            offset=offset,
            one_based=one_based,
            mask=mask,
            preinputs=preinputs,
            continuous=continuous,
            batch_format=batch_format,
            eos_token_id=eos_token_id,
            examples=examples,
            overlong=overlong,
            pad_token_id=pad_token_id,
            cu_seqlens=cu_seqlens,
        )
        with using_storage(storage_options, cache_dir, cache_limit, cache_decoded):
            corpus = options.open(source, split)
        nothing_held_out = HeldOut({}, seed=0, by_file=False)
        self._set_up(corpus, TokenIdSpace([corpus]), options, nothing_held_out)
        self.layout = self.layout.with_epoch_samples(epoch_samples)

    @classmethod
    def _over(cls, corpus: Corpus, id_space: TokenIdSpace, options: TokenOptions, held_out: HeldOut) -> Self:
        """A dataset over a corpus that is open already. The DataModule keeps its corpora while `seq_len` changes."""
        dataset = cls.__new__(cls)
        dataset._set_up(corpus, id_space, options, held_out)
        return dataset

    def _set_up(self, corpus: Corpus, id_space: TokenIdSpace, options: TokenOptions, held_out: HeldOut) -> None:
        self._corpus = corpus
        self._id_space = id_space
        self._options = options
        self._held_out = held_out
        self._columns = {"tokens": corpus.tokens}
        if corpus.mask is not None:
            self._columns["mask"] = corpus.mask
        self._resolve_ids()

        # `seq_len` is no part of the identity, since it may change between epochs.
        self.identity = digest("tokens", corpus.edges, corpus.widths, self._shift)
        self._examples: ExampleSamples | None = None
        if options.examples is None:
            self._lay_out_windows()
        else:
            self._lay_out_examples()

        self._separates_packs = options.examples == "pack" and options.batch_format == "hf" and not old_defaults()
        self.finishes_batches = options.examples == "pad" or bool(options.cu_seqlens) or self._separates_packs
        if options.mask is None and corpus.mask is not None:
            self.identity = digest(self.identity, "masked")

    def _resolve_ids(self) -> None:
        """Settle `one_based`, `vocab_size` and `eos_token_id`, each of which may be left to the files."""
        options = self._options
        one_based = self._id_space.one_based() if options.one_based == "auto" else options.one_based
        self._shift = 1 if one_based else 0  # what is subtracted from each stored id

        vocab_size = options.vocab_size
        if vocab_size is None and self._id_space.vocabulary is not None:
            vocab_size = self._id_space.size(self._shift)
        self._validator = IdValidator(self._shift, vocab_size)

        self._eos: int | None  # as batches hold it
        if isinstance(options.eos_token_id, str):
            self._eos = self._id_space.stored_eos() - self._shift
        else:
            self._eos = options.eos_token_id
        for name, token in (("eos_token_id", self._eos), ("pad_token_id", options.pad_token_id)):
            if vocab_size and token is not None and token >= vocab_size:
                raise ValueError(f"{name}={token} is outside vocab_size={vocab_size}. Change it, or set `vocab_size`.")

        if not one_based:
            self._corpus.warn_if_one_based()

    def _lay_out_windows(self) -> None:
        corpus = self._corpus
        options = self._options
        if corpus.variable:
            raise corpus.tokens.arrays[0].error("its rows differ in length. Set `examples` to 'pad' or 'pack'")
        if options.continuous:
            self._check_continuous()

        windows = TokenWindows(corpus, int(options.seq_len), offset=options.offset, preinputs=options.preinputs)
        self._windows = windows
        if corpus.mask is not None and options.batch_format == "hf" and not old_defaults():
            windows.leave_out_unlearnt(may_leave_out=not options.continuous)
        chunkings = tuple(field.chunking(windows.reach) for field in self._columns.values())
        source_counts = np.diff(windows.starts.below(corpus.source_edges))
        self._lay_out(windows.starts, chunkings, windows.reach, source_counts)

    def _check_continuous(self) -> None:
        if self._corpus.mixture.by_share:
            raise ValueError("A `share` draws scattered windows, which continuous=True cannot follow. Use `weight`.")
        if any(weight % 1 for weight in self._corpus.mixture.amounts):
            raise ValueError("A fractional `weight` draws scattered windows, which continuous=True cannot follow.")
        for shard in self._corpus.shards:
            if shard.packed:
                raise ValueError(f"continuous=True needs one run of tokens, but {shard.path} holds packed rows.")

    def _lay_out_examples(self) -> None:
        options = self._options
        packed = options.examples == "pack"
        stored_eos = None if self._eos is None else self._eos + self._shift
        index = find_examples(self._corpus, stored_eos)

        examples = ExampleSamples(
            index,
            seq_len=int(options.seq_len),
            overlong=options.overlong,
            packed=packed,
            needs_labels=options.batch_format == "hf",
            held_out=self._held_out,
        )
        self._examples = examples
        chunkings = tuple(examples.chunking(field) for field in self._columns.values())
        self._lay_out(examples.starts, chunkings, examples.reach, examples.source_counts())
        if not packed:  # padded examples differ in length, so batches can be bucketed
            self.layout = replace(self.layout, length_of=examples.length_at)

        packing_seed = self._held_out.seed if packed else None
        self.identity = digest(self.identity, options.examples, index.lengths, packing_seed)

    def _lay_out(self, starts: Runs, chunkings: tuple[Chunking, ...], reach: int, source_counts: Ints) -> None:
        """`source_counts` are the numbers of samples of each source."""
        bytes_per_token = sum(dtype.itemsize for dtype in self._dtypes().values())
        stored_bytes = sum(field.row_bytes for field in self._columns.values())  # which a job holds beside its batches
        sample_bytes = (bytes_per_token + stored_bytes) * self._sample_length
        layout = Layout(starts, chunkings, reach, sample_bytes, continuous=self._options.continuous)
        self.layout = self._corpus.mixture.applied_to(layout, source_counts)

    def _stored_steps(self) -> StoredSteps:
        return StoredSteps([self._corpus.tokens], Runs([0], [len(self._corpus.tokens)]))

    def _training_options(self) -> list[str]:
        return super()._training_options() + (["offset"] if self._options.offset == "random" else [])

    def _splits(self) -> dict[str, Runs]:
        """The samples of each fraction that is held out, and of "train"."""
        if self._examples is not None:
            return self._examples.splits()
        return without_held_out_copies(self, self._windows.hold_out(self._held_out))

    @property
    def seq_len(self) -> int:
        """The number of tokens in `inputs` and in `targets`. Padded examples may have fewer."""
        return self._options.seq_len

    @property
    def vocab_size(self) -> int:
        """One more than the largest id. If it was neither given nor in the files' metadata, this reads them once."""
        if self._validator.vocab_size:
            return self._validator.vocab_size
        return max(self._id_space.size(self._shift), self._options.pad_token_id + 1)

    def decode(self, ids: Any) -> str:
        """The text of one row of ids, or of the labels that are not -100, by the files' vocabulary.

        Raises:
            ValueError: If the files have no vocabulary, or it lacks one of the ids.
        """
        return self._id_space.decode(ids, self._shift)

    def as_text(self, sample: Mapping[str, Any]) -> str:
        """The text of a sample, without padding. Where a mask applies, what is learnt stands between « and ».

        Raises:
            ValueError: If the files have no vocabulary.
        """
        return sample_text(sample, self.decode)

    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        """Request the tokens of these samples, and their mask if there is one."""
        if self._examples is not None:
            return self._examples.request(samples, self._columns)
        starts = self.layout.samples.at(samples)
        valid = self._windows.valid_lengths(starts)
        return {key: Request(field, starts, self.layout.reach, valid) for key, field in self._columns.items()}

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        """Check the ids that were read, and arrange them in the `batch_format`, as int64."""
        if self._examples is not None:
            return self._assemble_examples(self._examples, values, samples)
        batch = self._assemble_windows(values, samples, rng)
        return {key: widened(array) if key in _TOKEN_KEYS else array for key, array in batch.items()}

    def finish_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Drop the padding that only other batches needed, and add what keeps sequences apart."""
        cu_seqlens = self._options.cu_seqlens or self._separates_packs
        batch = finish_batch(batch, trim=self._options.examples == "pad", cu_seqlens=cu_seqlens)
        # A transformers model that keeps a cache does not look at `position_ids` for where examples start.
        return batch | {"use_cache": False} if self._separates_packs else batch

    def _assemble_windows(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        """The windows, with their ids still in the stored dtype."""
        starts = self.layout.samples.at(samples)
        offsets = self._windows.random_offsets(starts, rng.seed, rng.epoch) if rng.training else 0
        tokens = self._windows.cut(values["tokens"], offsets)
        mask = self._windows.cut(values["mask"], offsets) if "mask" in values else None

        invalid = self._validator.find_invalid(tokens)
        if invalid is not None:
            row, column = invalid
            shard_index, position = self._corpus.locate(int((starts + offsets)[row]) + column)
            problem = self._validator.explain(int(tokens[invalid]))
            shard = self._corpus.shards[shard_index]
            raise shard.null_error(tokens[invalid], position) or shard.tokens.error(f"token {position} {problem}")

        if self._shift:
            tokens = tokens - self._shift
        return window_samples(tokens, mask, self._options, self._eos)

    def _assemble_examples(self, examples: ExampleSamples, values: Samples, samples: Ints) -> Samples:
        contents = examples.contents(samples)
        padding = {"tokens": self._options.pad_token_id + self._shift, "mask": 0}
        rows, is_real = examples.padded_rows(values, contents, padding)
        tokens = rows["tokens"]

        invalid = self._validator.find_invalid(tokens)
        if invalid is not None:
            example, position = contents.example_at(*invalid)
            shard, number = examples.index.locate(example)
            problem = self._validator.explain(int(tokens[invalid]))
            _, start = self._corpus.locate(int(examples.index.starts[example]))
            error = shard.tokens.error(f"token {position} of example {number} {problem}")
            raise shard.null_error(tokens[invalid], start) or error

        if self._shift:
            tokens = tokens - self._shift
        weights = rows.get("mask", is_real)
        if examples.packs is None:
            return padded_samples(tokens, weights, is_real, self._options)
        return packed_samples(tokens, weights, contents, self._options.batch_format)

    def _allowed_ids(self) -> dict[Hashable, range]:
        """For each stored array of tokens, in all splits, the ids that it may hold. Empty if no size is known."""
        vocab_size = self._validator.vocab_size
        if not vocab_size:
            return {}
        stored_ids = range(self._shift, vocab_size + self._shift)
        return {array.base.key: stored_ids for shard in self._corpus.shards for array in shard.all_splits}

    def locate(self, index: int) -> Location:
        """The file that a sample comes from, and where in it.

        The `row` is the number of the example in its file, or of the packed row, or else the position of the first
        input token. It warns where one location cannot be exact: for a pack, and under `offset="random"`.
        """
        if self._examples is not None:
            first, *others = self.locate_examples(index)
            if others:
                warnings.warn(
                    "With examples='pack' a sample has several places, and `locate` gives that of its first example. "
                    "`locate_examples` gives them all.",
                    stacklevel=2,
                )
            return first

        first_input = int(self.layout.samples.at(self._checked([index]))[0])
        if self._options.preinputs:
            first_input += int(self.seq_len)
        shard_index, position = self._corpus.locate(first_input)
        shard = self._corpus.shards[shard_index]
        if shard.packed:
            return Location(shard.path, None, position // shard.width)

        largest_offset = self._windows.offset_counts[shard_index] - 1
        if largest_offset > 0:
            warnings.warn(
                f"In training, offset='random' moves this window up to {largest_offset} tokens on, by "
                "the seed and the epoch. `locate` gives its place before that move.",
                stacklevel=2,
            )
        return Location(shard.path, None, position)

    def locate_examples(self, index: int) -> list[Location]:
        """The file and the number of each example in a sample, in the order of `document_ids`.

        Raises:
            ValueError: If the samples are windows.
        """
        if self._examples is None:
            raise ValueError("`locate_examples` needs `examples`. For a window, use `locate`.")
        contents = self._examples.contents(self._checked([index]))
        locations = []
        for example in contents.examples.tolist():
            shard, number = self._examples.index.locate(example)
            locations.append(Location(shard.path, None, number))
        return locations

    @property
    def _sample_length(self) -> int:
        """The length of each key of a sample. Where examples are padded, that of the longest."""
        token_count = self.seq_len + 1 if self._examples is None else self._examples.width
        if self._options.batch_format == "hf":
            return token_count
        return max(1, token_count - 1)

    def _dtypes(self) -> dict[str, np.dtype]:
        """The dtype of each key of a sample."""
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

        if options.batch_format == "shifted":
            if self._corpus.mask is not None:
                dtypes["mask"] = _value_dtype(self._corpus.mask)
            elif options.examples is not None:
                dtypes["mask"] = np.dtype(bool)
        return dtypes

    def sample_shapes(self) -> str:
        """The keys of a sample with their dtypes and shapes, as text."""
        length = f"up to {self._sample_length}" if self._options.examples == "pad" else self._sample_length
        return ", ".join(f"{key!r} {dtype} ({length},)" for key, dtype in self._dtypes().items())


def _value_dtype(field: Field) -> np.dtype:
    """The dtype of a field's numbers, also where they are in variable-length rows."""
    element = element_of(field.dtype)
    return field.dtype if element is None else element
