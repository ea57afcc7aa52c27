"""The arguments of `LanguageModelDataset`, checked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.datasets.language_model.corpus import Corpus
from batchloom.errors import check_choice, check_integer
from batchloom.released import old_defaults


@dataclass(frozen=True)
class TokenOptions:
    """The options that `LanguageModelDataset` documents and shares with its DataModule. Making it checks them."""

    seq_len: int
    field: str | None
    dtype: Any
    vocab_size: int | None
    offset: int | str
    one_based: bool | str
    mask: bool | str | None
    preinputs: bool
    continuous: bool
    batch_format: str
    eos_token_id: int | str | None
    examples: str | None = None
    overlong: str = "error"
    pad_token_id: int = 0
    cu_seqlens: bool = False

    def __post_init__(self) -> None:
        check_integer("seq_len", self.seq_len)
        check_integer("vocab_size", self.vocab_size, optional=True)
        _check_count_or_word("eos_token_id", self.eos_token_id, word="auto", optional=True)
        _check_count_or_word("offset", self.offset, word="random", optional=False)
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

        self._check_examples()
        self._raw_dtype()  # only to refuse a bad one now

    def _check_examples(self) -> None:
        check_choice("examples", self.examples, (None, "pad", "pack"))
        check_choice("overlong", self.overlong, ("error", "truncate", "drop"))
        check_integer("pad_token_id", self.pad_token_id, least=0)
        check_choice("cu_seqlens", self.cu_seqlens, (False, True))
        if self.examples is None and self.overlong != "error":
            raise ValueError(f"overlong={self.overlong!r} is for whole examples. Set `examples` to 'pad' or 'pack'.")
        for name in ("offset", "preinputs", "continuous"):
            if self.examples is not None and getattr(self, name):
                raise ValueError(
                    f"`{name}` is for windows, and examples={self.examples!r} keeps them whole. Unset one."
                )

    def _raw_dtype(self) -> np.dtype | None:
        """The `dtype` option, which is for raw files, as an integer dtype."""
        if self.dtype is None:
            return None
        try:
            dtype = np.dtype(self.dtype)
        except (TypeError, ValueError):
            dtype = None
        if dtype is None or dtype.kind not in "iu":
            raise ValueError(f"dtype={self.dtype!r} is not valid. Tokens are integers, such as 'uint16' or 'uint32'.")
        return dtype

    def open(self, source: Any, split: str) -> Corpus:
        """Open the files of a source as these options say."""
        mask = False if self.mask is None and old_defaults() else self.mask
        return Corpus(
            source, split, field=self.field, dtype=self._raw_dtype(), mask=mask, by_row=self.examples is not None
        )


def _check_count_or_word(name: str, value: object, word: str, optional: bool) -> None:
    if not isinstance(value, str):
        check_integer(name, value, least=0, optional=optional)
    elif value != word:
        raise ValueError(f"{name}={value!r} is not valid. Give a whole number or {word!r}.")
