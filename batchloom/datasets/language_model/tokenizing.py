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
from batchloom.datasets.language_model.text import Progress, check_encoding, read_documents, read_text
from batchloom.datasets.language_model.vocabulary import attributes_of
from batchloom.errors import DataError
from batchloom.formats.paths import find_files
from batchloom.formats.tokens import JSON_SUFFIXES, TEXT_SUFFIXES, suffix_of

_TOKENS_AT_A_TIME = 2**20
_CHARACTERS_AT_A_TIME = 2**18
_SPOOLED = np.dtype("<u4")


class Written(NamedTuple):
    tokens: dict[str, int]  # by split
    vocab_size: int
    eos_token_id: int | None


def text_files(sources: Sequence[str]) -> list[str]:
    """Each source is a file of any name, a glob, or a folder of text and JSON Lines files."""
    files = []
    for source in map(os.path.expanduser, sources):
        if os.path.isdir(source):
            files += find_files(source, lambda path: _suffix(path) in TEXT_SUFFIXES | JSON_SUFFIXES)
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
    if not (val >= 0 and test >= 0 and val + test < 1):
        raise ValueError(f"--val {val} and --test {test} must be fractions that leave something to train on.")
    check_encoding(encoding)
    keys = [key or ("text" if _suffix(file) in JSON_SUFFIXES else None) for file in files]
    encoder = _encoder(tokenizer, len(files) > 1 or any(keys) or bool(eos_token), eos_token)
    size = sum(map(os.path.getsize, files)) or None
    with tempfile.TemporaryFile(dir=output.parent) as spool:
        with tqdm(total=size, desc="Tokenizing", unit="B", unit_scale=True, disable=quiet) as bar:
            for file, text_key in zip(files, keys, strict=True):
                for ids in _ids_of(file, encoding, text_key, encoder, bar.update):
                    spool.write(ids.astype(_SPOOLED).data)
        if not (total := spool.tell() // _SPOOLED.itemsize):
            raise DataError(f"{files[0]}: there is no text in it{' or the other files' * (len(files) > 1)}.")
        held = {"val": int(val * total), "test": int(test * total)}
        written = Written({"train": total - sum(held.values())} | held, encoder.vocabulary().size, encoder.eos)
        spool.seek(0)
        with h5py.File(output, "w") as target:
            target.attrs.update(attributes_of(encoder.vocabulary()))
            if encoder.eos is not None:
                target.attrs["eos_token_id"] = encoder.eos
            for split, count in written.tokens.items():
                _copy(spool, target.create_dataset(split, (count,), np.min_scalar_type(written.vocab_size - 1)))
    return written


def _encoder(name: str, separate: bool, eos_token: str | None) -> Encoder:
    if name not in ("chars", "bytes"):
        return HuggingFaceEncoder(name, separate, eos_token)
    if eos_token:
        raise ValueError(
            f"--eos-token is for Hugging Face tokenizers. With {name!r}, documents end in an id of their own."
        )
    return CharacterEncoder(separate) if name == "chars" else ByteEncoder(separate)


def _ids_of(file: str, encoding: str, key: str | None, encoder: Encoder, progress: Progress) -> Iterator[np.ndarray]:
    end = np.array([] if encoder.eos is None else [encoder.eos], _SPOOLED)
    if key is None:
        count = 0
        for ids in encoder.stream(read_text(file, encoding, progress)):
            count += len(ids)
            yield ids
        if count:
            yield end
        return
    for texts in _in_groups(read_documents(file, encoding, key, progress)):
        for ids in encoder.documents(texts):
            yield from (ids, end)


def _in_groups(texts: Iterable[str]) -> Iterator[list[str]]:
    group, size = [], 0
    for text in filter(None, texts):
        group.append(text)
        if (size := size + len(text)) >= _CHARACTERS_AT_A_TIME:
            yield group
            group, size = [], 0
    yield group


def _copy(spool: IO[bytes], target: h5py.Dataset) -> None:
    for start in range(0, len(target), _TOKENS_AT_A_TIME):
        count = min(_TOKENS_AT_A_TIME, len(target) - start)
        ids = np.frombuffer(spool.read(count * _SPOOLED.itemsize), _SPOOLED)
        target[start : start + count] = ids.astype(target.dtype)
