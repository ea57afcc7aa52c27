"""The DataModule over token files."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from batchloom.datamodules.base import DataModule
from batchloom.datamodules.splits import SPLITS
from batchloom.datasets.language_model.batches import sample_text
from batchloom.datasets.language_model.corpus import Corpus, HeldOut
from batchloom.datasets.language_model.dataset import LanguageModelDataset
from batchloom.datasets.language_model.finding import find_token_files
from batchloom.datasets.language_model.options import TokenOptions
from batchloom.datasets.language_model.token_ids import TokenIdSpace
from batchloom.datasets.wrappers import Subset
from batchloom.sampling.hashing import digest
from batchloom.storage.settings import STORAGE_OPTIONS


class _LazyVocabSize:
    """The descriptor behind `vocab_size`. It gives the size that was set, or else finds it in the data when asked."""

    def __get__(self, module: "LanguageModelDataModule | None", owner: type | None = None) -> Any:
        if module is None:
            return None  # `dataclass` is asking for the default
        if module._explicit_vocab_size is not None:
            return module._explicit_vocab_size
        if not module._is_constructed or not module._vocabulary_splits():
            return None
        return max(module._shared_ids().size(module._id_shift()), module.pad_token_id + 1)

    def __set__(self, module: "LanguageModelDataModule", size: int | None) -> None:
        module._explicit_vocab_size = size


class _CorpusKey(NamedTuple):
    """What an open corpus is cached under."""

    split: str
    arguments: str  # the `repr` of its source, and of the options that opening it depends on


@dataclass(kw_only=True, eq=False, repr=False)
class LanguageModelDataModule(DataModule):
    """Serves windows of tokens, or whole examples, to Lightning.

    Each split is a source of token or text files. A fraction for `val` or `test` is taken from the end of `train`, or
    is made of whole files with `split_by="file"`. It also takes the arguments of `DataModule`, and the options that all
    DataModules share with `Loader`.

    Args:
        seq_len: Tokens in `inputs`, and in `targets`. It may be assigned between epochs.
        field: The array of tokens. By default `{split}`, else the file's only integer array. In a table, `input_ids`.
        dtype: The type of the tokens in raw files that have no header.
        vocab_size: One more than the largest id. By default it comes from the files' metadata or vocabulary, or else
            from a scan of the tokens when the attribute is first read.
        offset: Tokens skipped at the start of each file, or "random" for another number each training epoch.
        one_based: Subtract 1 from each id. "auto" does so if no split holds a 0.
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

    Example:
        >>> import numpy as np
        >>> from batchloom import LanguageModelDataModule
        >>> np.save("tokens.npy", np.arange(9))
        >>> data = LanguageModelDataModule("tokens.npy", seq_len=4, shuffle=False)
        >>> batch = next(iter(data.train_dataloader()))
        >>> batch["inputs"].tolist(), batch["targets"].tolist()
        ([[0, 1, 2, 3], [4, 5, 6, 7]], [[1, 2, 3, 4], [5, 6, 7, 8]])
        >>> data.vocab_size
        9
    """

    seq_len: int = 128
    field: str | None = None
    dtype: str | None = None
    vocab_size: int | None = _LazyVocabSize()  # type: ignore[assignment]
    offset: int | Literal["random"] = 0
    one_based: bool | Literal["auto"] = False
    mask: bool | str | None = None
    preinputs: bool = False
    continuous: bool = False
    batch_format: Literal["shifted", "hf"] = "shifted"
    eos_token_id: int | Literal["auto"] | None = None
    examples: Literal["pad", "pack"] | None = None
    overlong: Literal["error", "truncate", "drop"] = "error"
    pad_token_id: int = 0
    cu_seqlens: bool = False

    _is_constructed = False  # until it is, reading `vocab_size` must not open a file

    def __post_init__(self) -> None:
        self._explicit_vocab_size: int | None
        if self.dtype is not None and not isinstance(self.dtype, str):
            self.dtype = np.dtype(self.dtype).str  # as text, a checkpoint can hold it
        super().__post_init__()

        # These outlive the datasets, so that assigning an option such as `seq_len` opens and scans no file again.
        self._corpora: dict[_CorpusKey, Corpus] = {}
        self._ids_by_corpora: dict[tuple[_CorpusKey, ...], TokenIdSpace] = {}
        self._is_constructed = True

    def decode(self, ids: Any) -> str:
        """The text of one row of ids, or of the labels that are not -100, by the files' vocabulary.

        Raises:
            ValueError: The files have no vocabulary, or `ids` has more than one axis.
        """
        return self._shared_ids().decode(ids, self._id_shift())

    def as_text(self, sample: Mapping[str, Any]) -> str:
        """The text of a sample, without padding. Where a mask applies, what is learnt stands between « and ».

        Raises:
            ValueError: The files have no vocabulary.
        """
        return sample_text(sample, self.decode)

    def _check_data_options(self) -> None:
        super()._check_data_options()
        self._token_options()
        if self.split_by not in ("row", "file"):
            raise ValueError(f"split_by={self.split_by!r} does not apply to tokens. Use 'row' for the tail, or 'file'.")

    def _data_options(self) -> dict[str, Any]:
        # The inherited method would read `vocab_size`, which may scan the files.
        return vars(self._token_options()) | self._arguments("split_seed", "split_by", *STORAGE_OPTIONS)

    def _token_options(self) -> TokenOptions:
        names = [option.name for option in fields(TokenOptions) if option.name != "vocab_size"]
        return TokenOptions(vocab_size=self._explicit_vocab_size, **self._arguments(*names))

    def _dependencies_of(self, split: str) -> tuple[str, ...]:
        dependencies = super()._dependencies_of(split)
        if self.one_based == "auto":  # which looks for a 0 in all of them
            return (*dependencies, *self._vocabulary_splits())
        return dependencies

    def _invalidate(self, split: str) -> None:
        super()._invalidate(split)
        self._corpora = {key: corpus for key, corpus in self._corpora.items() if key.split != split}
        self._ids_by_corpora = {}

    def _invalidate_all(self) -> None:
        super()._invalidate_all()
        self._corpora = {}
        self._ids_by_corpora = {}

    def _corpus_key(self, source: Any, split: str) -> _CorpusKey:
        storage = [getattr(self, name) for name in STORAGE_OPTIONS]
        return _CorpusKey(split, repr((source, storage, self.field, self.dtype, self.mask, self.examples is None)))

    def _open_corpus(self, source: Any, split: str) -> Corpus:
        key = self._corpus_key(source, split)
        if key not in self._corpora:
            with self._opening_files():
                self._corpora[key] = self._token_options().open(source, split)
        return self._corpora[key]

    def _current_corpora(self) -> list[Corpus]:
        """The corpora that are open already, without those of sources or options that have since been replaced."""
        current_keys = set()
        for split in SPLITS:
            for source in self._named_sources(split).values():
                current_keys.add(self._corpus_key(source, split))
        return [corpus for key, corpus in self._corpora.items() if key in current_keys]

    def _vocabulary_splits(self) -> list[str]:
        """The splits whose files say what the ids are.

        `predict` counts only if there is no other, since its files may not exist until later.
        """
        splits = [split for split in ("train", "val", "test") if self._has_own_source(split)]
        if not splits and self._has("predict"):
            return ["predict"]
        return splits

    def _shared_ids(self) -> TokenIdSpace:
        """What is known of the ids of all `_vocabulary_splits` together. This opens them."""
        splits = self._vocabulary_splits()
        if not splits:
            raise ValueError(f"{type(self).__name__} has no data. Set `train`.")

        corpora = []
        for split in splits:
            for source in self._named_sources(split).values():
                corpora.append(self._open_corpus(source, split))

        keys = tuple(key for key, corpus in self._corpora.items() if corpus in corpora)
        if keys not in self._ids_by_corpora:
            self._ids_by_corpora[keys] = TokenIdSpace(corpora)
        return self._ids_by_corpora[keys]

    def _id_shift(self) -> int:
        """What is subtracted from each stored id."""
        one_based = self._shared_ids().one_based() if self.one_based == "auto" else self.one_based
        return 1 if one_based else 0

    def _files_named(self, source: Any, split: str) -> list[str]:
        return [file for leaf in find_token_files(source, split).leaves() for file in leaf.files]

    def _build(self, source: Any, split: str) -> LanguageModelDataset:
        options = self._token_options()
        if split != "train" and options.offset == "random":
            options = replace(options, offset=0)

        corpus = self._open_corpus(source, split)
        # Only "auto" needs to open the splits that this stage does not read.
        ids = self._shared_ids() if self.one_based == "auto" else TokenIdSpace([corpus, *self._current_corpora()])

        fractions = self._fractions() if split == "train" else {}
        held_out = HeldOut(fractions, seed=self.split_seed, by_file=self.split_by == "file")
        return LanguageModelDataset._over(corpus, ids, options, held_out)

    def _divide_train(self, fractions: dict[str, float]) -> dict[str, Any]:
        """The dataset itself divides its tokens, so that no window reaches from one split into another."""
        if not fractions or not self._has("train"):
            return super()._divide_train(fractions)

        whole = self._build(self.train, "train")
        # The seed counts only where it chooses files. Checkpoints hold the digest, so False must stay its stand-in.
        seed = self.split_seed if self.split_by == "file" else False
        division = (whole.identity, sorted(fractions.items()), seed, self.split_by)
        return {split: Subset(whole, samples, digest(split, *division)) for split, samples in whole._splits().items()}
