"""Writing a token file: documents as one run of tokens, or whole examples with a mask.

A token file is HDF5, with the arrays `train`, `val` and `test` and the vocabulary in its attributes. The sizes and the
dtype of those arrays are known only after all text was seen. So the ids first go to a spool, a nameless temporary file,
and memory does not grow with the text.
"""

import functools
import glob
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
from tqdm import tqdm

from batchloom.datasets.language_model.vocabulary import EOS_KEY, MASK_SUFFIX, OFFSETS_SUFFIX, attributes_of
from batchloom.errors import DataError
from batchloom.formats.detection import find_files
from batchloom.formats.tokens import JSON_SUFFIXES, TEXT_SUFFIXES
from batchloom.storage.locations import suffix_of
from batchloom.tokenizing.chats import ChatEncoder, has_chat_template
from batchloom.tokenizing.encoders import Encoder, TokenizedExample, make_encoder
from batchloom.tokenizing.inputs import ProgressCallback, check_encoding, read_text, without_compression_suffix
from batchloom.tokenizing.layouts import CHAT_KEYS, PAIR_KEYS, ExampleKeys, is_unwanted, keys_in, read_pair
from batchloom.tokenizing.records import TABLE_SUFFIXES, Record, first_record, read_records, table_format

_SPOOL_DTYPE = np.dtype("<u4")  # of the ids in a spool
_VALUES_PER_COPY = 2**20  # bounds the memory of copying a spool

_INPUT_SUFFIXES = TEXT_SUFFIXES | JSON_SUFFIXES | set(TABLE_SUFFIXES)
_CHARACTERS_PER_BATCH = 2**18  # short documents go to the tokenizer together, until they have this many

_MASK_DTYPE = np.dtype("u1")
_OFFSET_DTYPE = np.dtype("<i8")

RecordEncoder = Callable[[Record], TokenizedExample | None]  # None for a record with nothing to learn


class TokenFileSummary(NamedTuple):
    """What was written to a token file."""

    tokens: dict[str, int]  # the count in each split
    vocab_size: int
    eos_token_id: int | None
    examples: dict[str, int] | None = None  # the count in each split, if the file marks them
    longest: int = 0  # the tokens in the longest example
    notes: Sequence[str] = ()  # sentences about what was left out or changed


def text_files(sources: Sequence[str]) -> list[str]:
    """The files to tokenize. A source is a file of any name, a glob, or a folder of text, JSON and tables."""
    files = []
    for source in map(os.path.expanduser, sources):
        if os.path.isdir(source):
            files += find_files(source, lambda path: _inner_suffix(path) in _INPUT_SUFFIXES)
        elif os.path.exists(source) or not glob.has_magic(source):
            files.append(source)  # it may be a pipe
        else:
            files += find_files(source, lambda path: True)

    for file in files:
        if not os.path.exists(file):
            raise DataError(f"{file}: there is no such file or folder. Check the path.")
    return files


def write_tokens(
    files: Sequence[str],
    output: Path,
    tokenizer: str = "chars",
    *,
    val: float = 0.1,
    test: float = 0.1,
    encoding: str = "utf-8",
    key: str | None = None,
    eos_token: str | None = None,
    quiet: bool = False,
) -> TokenFileSummary:
    """Write a token file whose splits follow each other in the text. The arguments are the command's flags.

    A text file is one document, and so is each record of JSON or of a table. Each ends in an id of its own, unless
    the whole input is one text file and `eos_token` is not set.
    """
    _check_fractions(val, test)
    check_encoding(encoding)
    record_keys = [_record_key(file, key) for file in files]
    separate = len(files) > 1 or any(record_keys) or bool(eos_token)
    encoder = make_encoder(tokenizer, separate=separate, eos_token=eos_token)

    with tempfile.TemporaryFile(dir=output.parent) as spool:
        with _progress_bar(files, quiet) as bar:
            for file, record_key in zip(files, record_keys, strict=True):
                if record_key is None:
                    pieces = _ids_of_text(read_text(file, encoding, bar.update), encoder)
                else:
                    pieces = _ids_of_documents(_read_documents(file, encoding, record_key, bar.update), encoder)
                for ids in pieces:
                    spool.write(ids.astype(_SPOOL_DTYPE).data)

        total = spool.tell() // _SPOOL_DTYPE.itemsize
        if not total:
            others = " or the other files" if len(files) > 1 else ""
            raise DataError(f"{files[0]}: there is no text in it{others}.")

        token_counts = _split_counts(total, val, test)
        vocab_size = encoder.vocabulary().size
        spool.seek(0)
        with h5py.File(output, "w") as token_file:
            _write_vocabulary(token_file, encoder)
            for split, count in token_counts.items():
                _copy_from_spool(spool, token_file.create_dataset(split, (count,), _id_dtype(vocab_size)))
    return TokenFileSummary(token_counts, vocab_size, encoder.eos)


def _inner_suffix(path: str) -> str:
    return suffix_of(without_compression_suffix(path))


def _record_key(file: str, key: str | None) -> str | None:
    """The key of the text in each record of a file, or None if the file is plain text."""
    if key:
        return key
    has_records = _inner_suffix(file) in JSON_SUFFIXES or table_format(file)
    return "text" if has_records else None


def _ids_of_text(pieces: Iterable[str], encoder: Encoder) -> Iterator[np.ndarray]:
    """The ids of one long document and its end. An empty one gets no end either."""
    count = 0
    for ids in encoder.encode_stream(pieces):
        count += len(ids)
        yield ids
    if count:
        yield _document_end(encoder)


def _ids_of_documents(documents: Iterable[str], encoder: Encoder) -> Iterator[np.ndarray]:
    end = _document_end(encoder)
    for batch in _in_batches(documents):
        for ids in encoder.encode_batch(batch):
            yield ids
            yield end


def _document_end(encoder: Encoder) -> np.ndarray:
    return np.array([] if encoder.eos is None else [encoder.eos], _SPOOL_DTYPE)


def _read_documents(file: str, encoding: str, key: str, progress: ProgressCallback) -> Iterator[str]:
    """The text of each record that has any, with `\\n` for every line end."""
    for record in read_records(file, encoding, progress, [key]):
        text = record.text(key, "--key")
        if text:
            yield text.replace("\r\n", "\n").replace("\r", "\n")


def _in_batches(documents: Iterable[str]) -> Iterator[list[str]]:
    batch = []
    characters = 0
    for document in documents:
        batch.append(document)
        characters += len(document)
        if characters >= _CHARACTERS_PER_BATCH:
            yield batch
            batch = []
            characters = 0
    yield batch


def usual_keys(files: Sequence[str], tokenizer: str, encoding: str, may_be_documents: bool) -> ExampleKeys | None:
    """The keys of the pairs or chats in some files, if their first record has a usual layout."""
    check_encoding(encoding)

    def has_records(file: str) -> bool:
        return os.path.isfile(file) and bool(_record_key(file, None) or not may_be_documents)

    record = first_record(takewhile(has_records, files), encoding)
    if record is None or (may_be_documents and "text" in record.values):
        return None
    keys = keys_in(record)
    if keys is None and "input_ids" in record.values:
        raise record.error("it holds ids already. LanguageModelDataModule reads those from Parquet or Arrow")
    if keys == ExampleKeys(messages="instruction") and not has_chat_template(tokenizer):
        return ExampleKeys("instruction", "output")
    return keys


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
    _check_fractions(val, test)
    check_encoding(encoding)
    encoder, encode_record = _make_record_encoder(tokenizer, keys, eos_token)
    optional_keys = PAIR_KEYS if keys.messages is None else CHAT_KEYS
    nothing = f"an empty response in {keys.response!r}" if keys.messages is None else "no answer to learn"
    skipped = _Tally()
    noted = _Tally()

    with (
        tempfile.TemporaryFile(dir=output.parent) as tokens,
        tempfile.TemporaryFile(dir=output.parent) as masks,
        tempfile.TemporaryFile(dir=output.parent) as offsets,
    ):
        spool = _ExampleSpool(tokens, masks, offsets)
        with _progress_bar(files, quiet) as bar:
            for file in files:
                for record in read_records(file, encoding, bar.update, keys.names, optional_keys):
                    if is_unwanted(record):
                        skipped.add([(file, "a 'weight' of 0 or a false 'label'")], record)
                    elif (example := encode_record(record)) is None:
                        skipped.add([(file, nothing)], record)
                    else:
                        spool.add(example)
                        noted.add(sorted(example.notes), record)
        notes = [f"Skipped {count:,} with {cause}. The first is {first}." for (_, cause), count, first in skipped]
        notes += [f"{note}, in {count:,} of the examples. The first is {first}." for note, count, first in noted]
        if not spool.example_count:
            raise DataError(" ".join([f"{files[0]}: there is no example to write.", *notes]))

        example_counts = _split_counts(spool.example_count, val, test)
        vocab_size = encoder.vocabulary().size
        with h5py.File(output, "w") as token_file:
            _write_vocabulary(token_file, encoder)
            token_counts = spool.write_splits(token_file, example_counts, _id_dtype(vocab_size))

    return TokenFileSummary(
        tokens=token_counts,
        vocab_size=vocab_size,
        eos_token_id=encoder.eos,
        examples=example_counts,
        longest=spool.longest,
        notes=notes,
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
    prompt, response, left_out = read_pair(record, prompt_key, response_key)
    if not response:
        return None
    ids, prompt_length = encoder.encode_pair(prompt, response)
    ids = np.concatenate([ids.astype(_SPOOL_DTYPE), np.array([encoder.eos], _SPOOL_DTYPE)])
    notes = [f"A pair has no place for {key!r}, which is left out" for key in left_out]
    return TokenizedExample(ids, np.arange(len(ids)) >= prompt_length, notes)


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
        self._tokens.write(example.ids.astype(_SPOOL_DTYPE).tobytes())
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
            _copy_from_spool(self._offsets, offsets, _OFFSET_DTYPE, subtract=earlier_tokens)
            self._offsets.seek(-_OFFSET_DTYPE.itemsize, os.SEEK_CUR)  # where this split ends, the next starts

            token_count = int(offsets[example_count])
            tokens = token_file.create_dataset(split, (token_count,), dtype)
            _copy_from_spool(self._tokens, tokens)
            mask = token_file.create_dataset(split + MASK_SUFFIX, (token_count,), _MASK_DTYPE)
            _copy_from_spool(self._masks, mask, _MASK_DTYPE)
            token_counts[split] = token_count
        return token_counts


class _Tally:
    """Counts the records under each heading. Iterating gives each heading, its count and its first record's place."""

    def __init__(self) -> None:
        self._counts: Counter[Any] = Counter()
        self._first_locations: dict[Any, str] = {}

    def add(self, headings: Iterable[Hashable], record: Record) -> None:
        for heading in headings:
            self._counts[heading] += 1
            self._first_locations.setdefault(heading, record.location)

    def __iter__(self) -> Iterator[tuple[Any, int, str]]:
        return ((heading, count, self._first_locations[heading]) for heading, count in self._counts.items())


def _check_fractions(val: float, test: float) -> None:
    if not (val >= 0 and test >= 0 and val + test < 1):
        raise ValueError(f"--val {val} and --test {test} must be fractions that leave something to train on.")


def _split_counts(total: int, val: float, test: float) -> dict[str, int]:
    """How many of `total` tokens or examples each split gets, in the order in which the splits follow each other."""
    val_count = int(val * total)
    test_count = int(test * total)
    return {"train": total - val_count - test_count, "val": val_count, "test": test_count}


def _progress_bar(files: Sequence[str], quiet: bool) -> tqdm:
    """A bar over the stored bytes of the input. It has no total for a pipe, whose size is 0."""
    size = sum(os.path.getsize(file) for file in files)
    return tqdm(total=size if size else None, desc="Tokenizing", unit="B", unit_scale=True, disable=quiet)


def _id_dtype(vocab_size: int) -> np.dtype:
    """The smallest unsigned dtype that holds every id."""
    return np.min_scalar_type(vocab_size - 1)


def _write_vocabulary(token_file: h5py.File, encoder: Encoder) -> None:
    token_file.attrs.update(attributes_of(encoder.vocabulary()))
    if encoder.eos is not None:
        token_file.attrs[EOS_KEY] = encoder.eos


def _copy_from_spool(spool: IO[bytes], target: h5py.Dataset, dtype: np.dtype = _SPOOL_DTYPE, subtract: int = 0) -> None:
    """Fill `target` with the spool's next values, which are stored there as `dtype`."""
    for start in range(0, len(target), _VALUES_PER_COPY):
        count = min(_VALUES_PER_COPY, len(target) - start)
        values = np.frombuffer(spool.read(count * dtype.itemsize), dtype)
        target[start : start + count] = (values - subtract).astype(target.dtype, copy=False)
