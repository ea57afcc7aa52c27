"""Finding text files, and writing their documents as one run of tokens."""

import glob
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from batchloom.errors import DataError
from batchloom.formats.paths import find_files
from batchloom.formats.tokens import JSON_SUFFIXES, TEXT_SUFFIXES, suffix_of
from batchloom.tokenizing.encoders import Encoder, make_encoder
from batchloom.tokenizing.records import PARQUET_SUFFIXES, is_parquet, read_records
from batchloom.tokenizing.text import ProgressCallback, check_encoding, read_text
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

_INPUT_SUFFIXES = TEXT_SUFFIXES | JSON_SUFFIXES | PARQUET_SUFFIXES
_CHARACTERS_PER_BATCH = 2**18  # short documents go to the tokenizer together, until they have this many


def text_files(sources: Sequence[str]) -> list[str]:
    """The files to tokenize. A source is a file of any name, a glob, or a folder of text, JSON Lines and Parquet."""
    files = []
    for source in map(os.path.expanduser, sources):
        if os.path.isdir(source):
            files += find_files(source, lambda path: _suffix_without_gz(path) in _INPUT_SUFFIXES)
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

    A text file is one document, and so is each record of JSON Lines or Parquet. Each ends in an id of its own, unless
    the whole input is one text file and `eos_token` is not set.
    """
    check_fractions(val, test)
    check_encoding(encoding)
    record_keys = [_record_key(file, key) for file in files]
    separate = len(files) > 1 or any(record_keys) or bool(eos_token)
    encoder = make_encoder(tokenizer, separate=separate, eos_token=eos_token)

    with tempfile.TemporaryFile(dir=output.parent) as spool:
        with progress_bar(files, quiet) as bar:
            for file, record_key in zip(files, record_keys, strict=True):
                if record_key is None:
                    pieces = _ids_of_text(read_text(file, encoding, bar.update), encoder)
                else:
                    pieces = _ids_of_documents(_read_documents(file, encoding, record_key, bar.update), encoder)
                for ids in pieces:
                    spool.write(ids.astype(SPOOL_DTYPE).data)

        total = spool.tell() // SPOOL_DTYPE.itemsize
        if not total:
            others = " or the other files" if len(files) > 1 else ""
            raise DataError(f"{files[0]}: there is no text in it{others}.")

        token_counts = split_counts(total, val, test)
        vocab_size = encoder.vocabulary().size
        spool.seek(0)
        with h5py.File(output, "w") as token_file:
            write_vocabulary(token_file, encoder)
            for split, count in token_counts.items():
                copy_from_spool(spool, token_file.create_dataset(split, (count,), id_dtype(vocab_size)))
    return TokenFileSummary(token_counts, vocab_size, encoder.eos)


def _suffix_without_gz(path: str) -> str:
    return suffix_of(path.lower().removesuffix(".gz"))


def _record_key(file: str, key: str | None) -> str | None:
    """The key of the text in each record of a file, or None if the file is plain text."""
    if key:
        return key
    has_records = _suffix_without_gz(file) in JSON_SUFFIXES or is_parquet(file)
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
    return np.array([] if encoder.eos is None else [encoder.eos], SPOOL_DTYPE)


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
