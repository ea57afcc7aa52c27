"""The DataModule over token files."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from batchloom.datamodules.base import SPLITS, DataModule
from batchloom.datasets.containers import STORAGE_OPTIONS
from batchloom.datasets.language_model.corpus import Corpus, Ids
from batchloom.datasets.language_model.dataset import LanguageModelDataset
from batchloom.datasets.language_model.held_out import HeldOut
from batchloom.datasets.language_model.options import TokenOptions
from batchloom.datasets.subset import Subset
from batchloom.sampling.hashing import digest


class _FoundOnDemand:
    """`vocab_size` as it was given, or else as the data has it."""

    def __get__(self, module: "LanguageModelDataModule | None", owner: type | None = None) -> Any:
        if module is None:
            return None  # the default, for `dataclass`
        if module._given_size is not None or not module._made or not module._main_splits():
            return module._given_size
        return module._shared_ids().size(module._shift())

    def __set__(self, module: "LanguageModelDataModule", size: int | None) -> None:
        module._given_size = size


@dataclass(kw_only=True, eq=False, repr=False)
class LanguageModelDataModule(DataModule):
    """Windows of tokens, or whole examples. Each split is a source of token or text files; a fraction is the tail.

    Args:
        seq_len: Tokens in `inputs`, and in `targets`. It may be assigned between epochs.
        field: The array of tokens. By default `{split}`, else the file's only integer array.
        dtype: The type of the tokens in raw files that have no header.
        vocab_size: By default from the files' metadata or vocabulary, else from a scan when it is asked for.
        offset: Tokens passed over at the start of each file, or "random" for another number each training epoch.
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
    """

    seq_len: int = 128
    field: str | None = None
    dtype: str | None = None
    vocab_size: int | None = _FoundOnDemand()  # type: ignore[assignment]
    offset: int | Literal["random"] = 0
    one_based: bool | Literal["auto"] = False
    mask: bool | str = False
    preinputs: bool = False
    continuous: bool = False
    batch_format: Literal["shifted", "hf"] = "shifted"
    eos_token_id: int | Literal["auto"] | None = None
    examples: Literal["pad", "pack"] | None = None
    overlong: Literal["error", "truncate", "drop"] = "error"
    cu_seqlens: bool = False

    _made = False  # until then, `vocab_size` is as given: the constructor opens no file

    def __post_init__(self) -> None:
        self._given_size: int | None
        if self.dtype is not None and not isinstance(self.dtype, str):
            self.dtype = np.dtype(self.dtype).str  # as text, a checkpoint can hold it
        super().__post_init__()
        self._corpora: dict[tuple[str, str], Corpus] = {}
        self._ids: dict[tuple[str, ...], Ids] = {}
        self._made = True

    def _check_data_options(self) -> None:
        super()._check_data_options()
        self._token_options()
        if self.split_by not in ("row", "file"):
            raise ValueError(f"split_by={self.split_by!r} does not apply to tokens. Use 'row' for the tail, or 'file'.")

    def _data_options(self) -> dict[str, Any]:
        # Not through `vocab_size`, which may scan the files.
        names = ("split_seed", "split_by", *STORAGE_OPTIONS)
        return vars(self._token_options()) | {name: getattr(self, name) for name in names}

    def _splits_behind(self, split: str) -> tuple[str, ...]:
        own = super()._splits_behind(split)
        return (*own, *self._main_splits()) if self.one_based == "auto" else own

    def _outdate(self, split: str) -> None:
        super()._outdate(split)
        self._corpora = {key: corpus for key, corpus in self._corpora.items() if key[0] != split}
        self._ids = {}

    def _forget_files(self) -> None:
        super()._forget_files()
        self._corpora = {}
        self._ids = {}

    def decode(self, ids: Any) -> str:
        """The text of a row of ids, by the files' vocabulary."""
        return self._shared_ids().decode(ids, self._shift())

    def _token_options(self) -> TokenOptions:
        given = {option.name: option.name for option in fields(TokenOptions)} | {"vocab_size": "_given_size"}
        return TokenOptions(**{name: getattr(self, attribute) for name, attribute in given.items()})

    def _corpus_key(self, source: Any, split: str) -> tuple[str, str]:
        storage = [getattr(self, name) for name in STORAGE_OPTIONS]
        return split, repr((source, storage, self.field, self.dtype, self.mask))

    def _corpora_in_use(self) -> list[Corpus]:
        """Those opened so far, of the sources as they now are."""
        keys = {self._corpus_key(source, split) for split in SPLITS for source in self._named_sources(split).values()}
        return [corpus for key, corpus in self._corpora.items() if key in keys]

    def _corpus(self, source: Any, split: str) -> Corpus:
        key = self._corpus_key(source, split)
        if key not in self._corpora:
            with self._opening_files():
                self._corpora[key] = self._token_options().open(source, split)
        return self._corpora[key]

    def _main_splits(self) -> tuple[str, ...]:
        """Those with files that say what the ids are. What is to be predicted may not exist until later."""
        splits = [split for split in ("train", "val", "test") if self._has(split) and split not in self._fractions()]
        return tuple(splits or ["predict"] * self._has("predict"))

    def _shared_ids(self) -> Ids:
        if not self._main_splits():
            raise ValueError(f"{type(self).__name__} has no data. Set `train`.")
        corpora = []
        for split in self._main_splits():
            corpora += [self._corpus(source, split) for source in self._named_sources(split).values()]
        key = tuple(repr(known) for known, corpus in self._corpora.items() if corpus in corpora)
        if key not in self._ids:
            self._ids[key] = Ids(corpora)
        return self._ids[key]

    def _shift(self) -> int:
        return int(self._shared_ids().one_based() if self.one_based == "auto" else self.one_based)

    def _build(self, source: Any, split: str) -> LanguageModelDataset:
        options, corpus = self._token_options(), self._corpus(source, split)
        if split != "train" and options.offset == "random":
            options = replace(options, offset=0)
        # Only "auto" needs the splits that this stage does not read.
        ids = Ids([corpus, *self._corpora_in_use()]) if self.one_based != "auto" else self._shared_ids()
        held_out = HeldOut(self._fractions() if split == "train" else {}, self.split_seed, self.split_by == "file")
        return LanguageModelDataset._over(corpus, ids, options, held_out)

    def _divide_train(self, fractions: dict[str, float]) -> dict[str, Any]:
        if not fractions or not self._has("train"):
            return super()._divide_train(fractions)
        whole, by_file = self._build(self.train, "train"), self.split_by == "file"
        how = (whole.identity, sorted(fractions.items()), by_file and self.split_seed, self.split_by)
        return {split: Subset(whole, chosen, digest(split, *how)) for split, chosen in whole._splits().items()}
