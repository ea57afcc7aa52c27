"""Writing a token file of whole examples: each split has its tokens, their mask, and where each example starts."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import h5py
import numpy as np

from batchloom.datasets.language_model.chats import TOOLS_KEY, ChatEncoder
from batchloom.datasets.language_model.encoders import Encoder, Example
from batchloom.datasets.language_model.records import Record, read_records
from batchloom.datasets.language_model.text import Progress, check_encoding
from batchloom.datasets.language_model.tokenizing import (
    SPOOLED,
    Written,
    check_fractions,
    copy_spooled,
    describe_ids,
    encoder_named,
    progress_bar,
    split_counts,
)
from batchloom.datasets.language_model.vocabulary import OFFSETS_SUFFIX
from batchloom.errors import DataError

_MASK = np.dtype("u1")
_OFFSET = np.dtype("<i8")


@dataclass(frozen=True)
class ExampleKeys:
    """Either `prompt` and `response`, or `messages`."""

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
) -> Written:
    """The splits are fractions of the examples, which follow each other. All wait in nameless files."""
    check_fractions(val, test)
    check_encoding(encoding)
    encoder, example_of = _example_maker(tokenizer, keys, eos_token)
    skipped = _Skipped(keys.response or keys.messages)
    with (
        tempfile.TemporaryFile(dir=output.parent) as tokens,
        tempfile.TemporaryFile(dir=output.parent) as masks,
        tempfile.TemporaryFile(dir=output.parent) as offsets,
    ):
        count = 0
        total = 0
        longest = 0
        offsets.write(np.array(total, _OFFSET).tobytes())
        with progress_bar(files, quiet) as bar:
            for file, record in _records(files, encoding, keys, bar.update):
                example = example_of(record)
                if example is None:
                    skipped.add(file, record)
                    continue
                count += 1
                total += len(example.ids)
                longest = max(longest, len(example.ids))
                tokens.write(example.ids.astype(SPOOLED).tobytes())
                masks.write(example.mask.astype(_MASK).tobytes())
                offsets.write(np.array(total, _OFFSET).tobytes())
        if not count:
            raise DataError(" ".join([f"{files[0]}: there is no example to write.", *skipped.notes()]))
        examples = split_counts(count, val, test)
        vocab_size = encoder.vocabulary().size
        with h5py.File(output, "w") as target:
            describe_ids(target, encoder)
            sizes = _write_splits(target, examples, np.min_scalar_type(vocab_size - 1), tokens, masks, offsets)
    return Written(sizes, vocab_size, encoder.eos, examples, longest, skipped.notes())


def _example_maker(
    tokenizer: str, keys: ExampleKeys, eos_token: str | None
) -> tuple[Encoder, Callable[[Record], Example | None]]:
    if keys.messages is not None:
        chats = ChatEncoder(tokenizer, eos_token)
        messages_key = keys.messages
        return chats.encoder, lambda record: chats.example(record, messages_key)
    encoder = encoder_named(tokenizer, True, eos_token)
    prompt_key, response_key = keys.names

    def pair(record: Record) -> Example | None:
        prompt = record.text(prompt_key, "--prompt-key")
        response = record.text(response_key, "--response-key")
        if not response:
            return None
        ids, prompt_length = encoder.pair(prompt, response)
        ids = np.concatenate([ids.astype(SPOOLED), np.array([encoder.eos], SPOOLED)])
        return Example(ids, np.arange(len(ids)) >= prompt_length)

    return encoder, pair


def _records(
    files: Sequence[str], encoding: str, keys: ExampleKeys, progress: Progress
) -> Iterator[tuple[str, Record]]:
    optional = () if keys.messages is None else (TOOLS_KEY,)
    for file in files:
        for record in read_records(file, encoding, progress, keys.names, optional):
            yield file, record


class _Skipped:
    """The records that have nothing to learn, by file."""

    def __init__(self, key: str | None) -> None:
        self._key = key
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def add(self, file: str, record: Record) -> None:
        self._counts[file] += 1
        self._firsts.setdefault(file, record.place)

    def notes(self) -> list[str]:
        return [
            f"Skipped {count:,} with an empty response in {self._key!r}. The first is {self._firsts[file]}."
            for file, count in self._counts.items()
        ]


def _write_splits(
    target: h5py.File,
    examples: dict[str, int],
    dtype: np.dtype,
    tokens: IO[bytes],
    masks: IO[bytes],
    offsets: IO[bytes],
) -> dict[str, int]:
    """Returns the tokens in each."""
    for spool in (tokens, masks, offsets):
        spool.seek(0)
    sizes: dict[str, int] = {}
    for split, count in examples.items():
        edges = target.create_dataset(split + OFFSETS_SUFFIX, (count + 1,), _OFFSET)
        copy_spooled(offsets, edges, _OFFSET, less=sum(sizes.values()))
        offsets.seek(-_OFFSET.itemsize, os.SEEK_CUR)  # where this split ends, the next starts
        sizes[split] = int(edges[count])
        copy_spooled(tokens, target.create_dataset(split, (sizes[split],), dtype))
        copy_spooled(masks, target.create_dataset(f"{split}_mask", (sizes[split],), _MASK), _MASK)
    return sizes
