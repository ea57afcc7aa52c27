"""Writing a token file of whole examples: each split has its tokens, their mask, and where each example starts."""

import functools
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import h5py
import numpy as np

from batchloom.datasets.language_model.vocabulary import MASK_SUFFIX, OFFSETS_SUFFIX
from batchloom.errors import DataError
from batchloom.tokenizing.chats import TOOLS_KEY, ChatEncoder
from batchloom.tokenizing.encoders import Encoder, TokenizedExample, make_encoder
from batchloom.tokenizing.records import Record, read_records
from batchloom.tokenizing.text import check_encoding
from batchloom.tokenizing.token_file import (
    SPOOL_DTYPE,
    TokenFileSummary,
    check_fractions,
    copy_from_spool,
    id_dtype,
    progress_bar,
    split_counts,
    write_vocabulary,
)

_MASK_DTYPE = np.dtype("u1")
_OFFSET_DTYPE = np.dtype("<i8")

RecordEncoder = Callable[[Record], TokenizedExample | None]  # None for a record with nothing to learn


@dataclass(frozen=True)
class ExampleKeys:
    """The keys under which a record holds its example: either `prompt` and `response`, or `messages`."""

    prompt: str | None = None
    response: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        if self.messages is not None and (self.prompt, self.response) != (None, None):
            raise ValueError("--messages-key reads chats, and --prompt-key and --response-key read pairs. Keep one.")
        if self.messages is None and None in (self.prompt, self.response):
            raise ValueError("--prompt-key and --response-key go together. Set both, or --messages-key for chats.")

    @property
    def names(self) -> list[str]:
        return [key for key in (self.prompt, self.response, self.messages) if key is not None]


def write_examples(
    files: Sequence[str],
    output: Path,
    tokenizer: str,
    keys: ExampleKeys,
    *,
    val: float = 0.1,
    test: float = 0.1,
    encoding: str = "utf-8",
    eos_token: str | None = None,
    quiet: bool = False,
) -> TokenFileSummary:
    """Write a token file of examples. The splits are fractions of the examples, and follow each other."""
    check_fractions(val, test)
    check_encoding(encoding)
    encoder, encode_record = _make_record_encoder(tokenizer, keys, eos_token)
    optional_keys = () if keys.messages is None else (TOOLS_KEY,)
    skipped = _SkippedRecords(key=keys.response if keys.messages is None else keys.messages)

    with (
        tempfile.TemporaryFile(dir=output.parent) as tokens,
        tempfile.TemporaryFile(dir=output.parent) as masks,
        tempfile.TemporaryFile(dir=output.parent) as offsets,
    ):
        spool = _ExampleSpool(tokens, masks, offsets)
        with progress_bar(files, quiet) as bar:
            for file in files:
                for record in read_records(file, encoding, bar.update, keys.names, optional_keys):
                    example = encode_record(record)
                    if example is None:
                        skipped.add(file, record)
                    else:
                        spool.add(example)
        if not spool.example_count:
            raise DataError(" ".join([f"{files[0]}: there is no example to write.", *skipped.notes()]))

        example_counts = split_counts(spool.example_count, val, test)
        vocab_size = encoder.vocabulary().size
        with h5py.File(output, "w") as token_file:
            write_vocabulary(token_file, encoder)
            token_counts = spool.write_splits(token_file, example_counts, id_dtype(vocab_size))

    return TokenFileSummary(
        tokens=token_counts,
        vocab_size=vocab_size,
        eos_token_id=encoder.eos,
        examples=example_counts,
        longest=spool.longest,
        notes=skipped.notes(),
    )


def _make_record_encoder(tokenizer: str, keys: ExampleKeys, eos_token: str | None) -> tuple[Encoder, RecordEncoder]:
    """The encoder, which knows the vocabulary, and a function that makes an example of a record with it."""
    if keys.messages is not None:
        chat_encoder = ChatEncoder(tokenizer, eos_token)
        return chat_encoder.encoder, functools.partial(chat_encoder.encode_record, key=keys.messages)
    encoder = make_encoder(tokenizer, separate=True, eos_token=eos_token)
    prompt_key, response_key = keys.names
    return encoder, functools.partial(_encode_pair, encoder=encoder, prompt_key=prompt_key, response_key=response_key)


def _encode_pair(record: Record, encoder: Encoder, prompt_key: str, response_key: str) -> TokenizedExample | None:
    """The prompt, the response and the end of the document. All but the prompt is to be learnt."""
    prompt = record.text(prompt_key, "--prompt-key")
    response = record.text(response_key, "--response-key")
    if not response:
        return None
    ids, prompt_length = encoder.encode_pair(prompt, response)
    ids = np.concatenate([ids.astype(SPOOL_DTYPE), np.array([encoder.eos], SPOOL_DTYPE)])
    return TokenizedExample(ids, mask=np.arange(len(ids)) >= prompt_length)


class _ExampleSpool:
    """Examples that wait in three temporary files until their number is known. The caller owns the files."""

    def __init__(self, tokens: IO[bytes], masks: IO[bytes], offsets: IO[bytes]) -> None:
        self._tokens = tokens
        self._masks = masks
        self._offsets = offsets
        self._token_count = 0
        self.example_count = 0
        self.longest = 0
        self._write_offset()

    def add(self, example: TokenizedExample) -> None:
        self._tokens.write(example.ids.astype(SPOOL_DTYPE).tobytes())
        self._masks.write(example.mask.astype(_MASK_DTYPE).tobytes())
        self._token_count += len(example.ids)
        self._write_offset()
        self.example_count += 1
        self.longest = max(self.longest, len(example.ids))

    def _write_offset(self) -> None:
        self._offsets.write(np.array(self._token_count, _OFFSET_DTYPE).tobytes())

    def write_splits(self, token_file: h5py.File, example_counts: dict[str, int], dtype: np.dtype) -> dict[str, int]:
        """Write the offsets, tokens and mask of each split, and return how many tokens each has."""
        for file in (self._tokens, self._masks, self._offsets):
            file.seek(0)

        token_counts: dict[str, int] = {}
        for split, example_count in example_counts.items():
            offsets = token_file.create_dataset(split + OFFSETS_SUFFIX, (example_count + 1,), _OFFSET_DTYPE)
            earlier_tokens = sum(token_counts.values())
            copy_from_spool(self._offsets, offsets, _OFFSET_DTYPE, subtract=earlier_tokens)
            self._offsets.seek(-_OFFSET_DTYPE.itemsize, os.SEEK_CUR)  # where this split ends, the next starts

            token_count = int(offsets[example_count])
            tokens = token_file.create_dataset(split, (token_count,), dtype)
            copy_from_spool(self._tokens, tokens)
            mask = token_file.create_dataset(split + MASK_SUFFIX, (token_count,), _MASK_DTYPE)
            copy_from_spool(self._masks, mask, _MASK_DTYPE)
            token_counts[split] = token_count
        return token_counts


class _SkippedRecords:
    """Counts, for each file, the records that have nothing to learn under `key`."""

    def __init__(self, key: str | None) -> None:
        self._key = key
        self._counts: Counter[str] = Counter()
        self._first_locations: dict[str, str] = {}

    def add(self, file: str, record: Record) -> None:
        self._counts[file] += 1
        self._first_locations.setdefault(file, record.location)

    def notes(self) -> list[str]:
        return [
            f"Skipped {count:,} with an empty response in {self._key!r}. The first is {self._first_locations[file]}."
            for file, count in self._counts.items()
        ]
