"""Writing a token file: HDF5 with `train`, `val` and `test`, and the vocabulary in its attributes."""

import glob
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import h5py
import numpy as np
from tqdm import tqdm

from batchloom.datasets.language_model.encoders import ByteEncoder, CharacterEncoder, Encoder, HuggingFaceEncoder
from batchloom.datasets.language_model.records import PARQUET_SUFFIXES, is_parquet, read_records
from batchloom.datasets.language_model.text import Progress, check_encoding, read_text
from batchloom.datasets.language_model.vocabulary import EOS_KEY, attributes_of
from batchloom.errors import DataError
from batchloom.formats.paths import find_files
from batchloom.formats.tokens import JSON_SUFFIXES, TEXT_SUFFIXES, suffix_of

_TOKENS_AT_A_TIME = 2**20
_CHARACTERS_AT_A_TIME = 2**18
SPOOLED = np.dtype("<u4")


class Written(NamedTuple):
    tokens: dict[str, int]  # by split
    vocab_size: int
    eos_token_id: int | None
    examples: dict[str, int] | None = None  # by split, if the file marks them
    longest: int = 0  # example, in tokens
    notes: Sequence[str] = ()  # of what was left out


def text_files(sources: Sequence[str]) -> list[str]:
    """Each source is a file of any name, a glob, or a folder of text, JSON Lines and Parquet files."""
    files = []
    for source in map(os.path.expanduser, sources):
        if os.path.isdir(source):
            files += find_files(source, lambda path: _suffix(path) in TEXT_SUFFIXES | JSON_SUFFIXES | PARQUET_SUFFIXES)
        elif os.path.exists(source) or not glob.has_magic(source):
            files.append(source)  # a pipe will do
        else:
            files += find_files(source, lambda path: True)
    if missing := [file for file in files if not os.path.exists(file)]:
        raise DataError(f"{missing[0]}: there is no such file or folder. Check the path.")
    return files


def _suffix(path: str) -> str:
    return suffix_of(path.lower().removesuffix(".gz"))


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
) -> Written:
    """The splits follow each other in the text. Memory does not grow with it: the ids wait in a nameless file."""
    check_fractions(val, test)
    check_encoding(encoding)
    keys = [key or ("text" if _suffix(file) in JSON_SUFFIXES or is_parquet(file) else None) for file in files]
    encoder = encoder_named(tokenizer, len(files) > 1 or any(keys) or bool(eos_token), eos_token)
    with tempfile.TemporaryFile(dir=output.parent) as spool:
        with progress_bar(files, quiet) as bar:
            for file, text_key in zip(files, keys, strict=True):
                for ids in _ids_of(file, encoding, text_key, encoder, bar.update):
                    spool.write(ids.astype(SPOOLED).data)
        if not (total := spool.tell() // SPOOLED.itemsize):
            raise DataError(f"{files[0]}: there is no text in it{' or the other files' * (len(files) > 1)}.")
        written = Written(split_counts(total, val, test), encoder.vocabulary().size, encoder.eos)
        spool.seek(0)
        with h5py.File(output, "w") as target:
            describe_ids(target, encoder)
            for split, count in written.tokens.items():
                copy_spooled(spool, target.create_dataset(split, (count,), np.min_scalar_type(written.vocab_size - 1)))
    return written


def check_fractions(val: float, test: float) -> None:
    if not (val >= 0 and test >= 0 and val + test < 1):
        raise ValueError(f"--val {val} and --test {test} must be fractions that leave something to train on.")


def split_counts(total: int, val: float, test: float) -> dict[str, int]:
    held = {"val": int(val * total), "test": int(test * total)}
    return {"train": total - sum(held.values())} | held


def progress_bar(files: Sequence[str], quiet: bool) -> tqdm:
    size = sum(map(os.path.getsize, files)) or None
    return tqdm(total=size, desc="Tokenizing", unit="B", unit_scale=True, disable=quiet)


def describe_ids(target: h5py.File, encoder: Encoder) -> None:
    target.attrs.update(attributes_of(encoder.vocabulary()))
    if encoder.eos is not None:
        target.attrs[EOS_KEY] = encoder.eos


def encoder_named(name: str, separate: bool, eos_token: str | None) -> Encoder:
    if name not in ("chars", "bytes"):
        return HuggingFaceEncoder(name, separate, eos_token)
    if eos_token:
        raise ValueError(
            f"--eos-token is for Hugging Face tokenizers. With {name!r}, documents end in an id of their own."
        )
    return CharacterEncoder(separate) if name == "chars" else ByteEncoder(separate)


def _ids_of(file: str, encoding: str, key: str | None, encoder: Encoder, progress: Progress) -> Iterator[np.ndarray]:
    end = np.array([] if encoder.eos is None else [encoder.eos], SPOOLED)
    if key is None:
        count = 0
        for ids in encoder.stream(read_text(file, encoding, progress)):
            count += len(ids)
            yield ids
        if count:
            yield end
        return
    for texts in _in_groups(_documents(file, encoding, key, progress)):
        for ids in encoder.documents(texts):
            yield from (ids, end)


def _documents(file: str, encoding: str, key: str, progress: Progress) -> Iterator[str]:
    for record in read_records(file, encoding, progress, [key]):
        yield record.text(key, "--key").replace("\r\n", "\n").replace("\r", "\n")


def _in_groups(texts: Iterable[str]) -> Iterator[list[str]]:
    group, size = [], 0
    for text in filter(None, texts):
        group.append(text)
        if (size := size + len(text)) >= _CHARACTERS_AT_A_TIME:
            yield group
            group, size = [], 0
    yield group


def copy_spooled(spool: IO[bytes], target: h5py.Dataset, dtype: np.dtype = SPOOLED, less: int = 0) -> None:
    for start in range(0, len(target), _TOKENS_AT_A_TIME):
        count = min(_TOKENS_AT_A_TIME, len(target) - start)
        values = np.frombuffer(spool.read(count * dtype.itemsize), dtype)
        target[start : start + count] = (values - less).astype(target.dtype, copy=False)
