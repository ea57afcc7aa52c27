"""Token files that are one run of numbers: raw binary, llm.c's, Megatron's, and text read as bytes."""

import codecs
import os
import struct

import numpy as np

from batchloom.formats.array import field_error
from batchloom.formats.contiguous import ContiguousArray
from batchloom.formats.detection import lookalike
from batchloom.io.files import File, Unreadable
from batchloom.io.store import Store

RAW_SUFFIXES = frozenset({".bin", ".dat", ".raw"})
TEXT_SUFFIXES = frozenset({".txt", ".text", ".md"})
JSON_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
_HEAD_BYTES = 4096

# llm.c: 256 int32, of which the first three are the magic number, the version and the count of tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_KINDS: dict[int, tuple[int, np.dtype]] = {20240520: (1, np.dtype("<u2")), 20240801: (7, np.dtype("<u4"))}
_LLMC_EVALUATION = 20240522

# Megatron's index: this header, then an int32 length and an int64 byte offset for each sequence,
# an int64 for each document, and in multimodal data an int8 for each sequence.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INDEX_FLOATS = (6, 7)


class TextArray(ContiguousArray):
    """The bytes of a text file."""


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def open_tokens(path: str, dtype: np.dtype | None) -> ContiguousArray:
    """The tokens of a file that is no HDF5, NPZ or NPY. `dtype` serves only where nothing else gives the type."""
    file = File.at(path)
    try:
        with Store() as store:
            return _describe(file, dtype, store)
    except (Unreadable, OSError) as error:
        raise field_error(path, "", error) from error


def _head(file: File, store: Store) -> bytes:
    return store.read(file, 0, min(_HEAD_BYTES, file.size)).tobytes()


def _describe(file: File, dtype: np.dtype | None, store: Store) -> ContiguousArray:
    head, suffix = _head(file, store), suffix_of(file.path)
    if head.startswith(b"version https://git-lfs"):
        raise Unreadable(f"it is {lookalike(file.path)}")
    if suffix == ".bin" and os.path.isfile(index_path := file.path[:-4] + ".idx"):
        index = File.at(index_path)
        if dtype is None or _head(index, store).startswith(_INDEX_MAGIC):
            return _megatron(file, index, store)
    magic = int.from_bytes(head[:4], "little")
    if magic in _LLMC_KINDS:
        return _llmc(file, head)
    if magic == _LLMC_EVALUATION:
        raise Unreadable("it holds llm.c's multiple-choice questions, not a run of tokens. Leave it out")
    if suffix in JSON_SUFFIXES:
        raise Unreadable("it is JSON, not tokens. Make a token file of JSON Lines with `batchloom tokenize`")
    if suffix in RAW_SUFFIXES:
        return _raw(file, dtype)
    if head.startswith((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd")):
        raise Unreadable("it is compressed as a whole. Unpack it")
    if suffix in TEXT_SUFFIXES or (dtype is None and b"\0" not in head):
        return _text(file, head)
    return _raw(file, dtype)


def _raw(file: File, dtype: np.dtype | None) -> ContiguousArray:
    if dtype is None:
        raise Unreadable(
            "it has no header and no .idx file that gives the type of its tokens. Set `dtype`: nanoGPT writes 'uint16'"
        )
    if file.size % dtype.itemsize:
        raise Unreadable(
            f"its size, {file.size} bytes, is no multiple of the {dtype.itemsize} bytes of {dtype.name}. "
            "Check `dtype`, and that the file is not truncated"
        )
    return ContiguousArray(file, "", (file.size // dtype.itemsize,), dtype, 0)


def _text(file: File, head: bytes) -> TextArray:
    if b"\0" in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Unreadable("it is UTF-16 or no text at all. Save it as UTF-8, or convert it with `batchloom tokenize`")
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    return TextArray(file, "", (file.size - start,), np.dtype("u1"), start)


def _llmc(file: File, head: bytes) -> ContiguousArray:
    if file.size < _LLMC_HEADER_BYTES:
        raise Unreadable("it ends inside its llm.c header: it is truncated. Copy or write it again")
    magic, version, count = struct.unpack_from("<iiI", head)
    known, dtype = _LLMC_KINDS[magic]
    if version != known:
        raise Unreadable(f"its llm.c header has version {version}, and only {known} is known. Write it again")
    if (needed := _LLMC_HEADER_BYTES + count * dtype.itemsize) != file.size:
        raise Unreadable(
            f"its llm.c header claims {count} tokens of {dtype.name}, which take {needed} bytes, but the file has "
            f"{file.size}: it is truncated or damaged. Copy or write it again"
        )
    return ContiguousArray(file, "", (count,), dtype, _LLMC_HEADER_BYTES)


def _megatron(file: File, index: File, store: Store) -> ContiguousArray:
    """The sequences lie end to end, so the index is needed only for their type and to check their total."""
    head, its_index = _head(index, store), f"its index {index.path}"
    if not head.startswith(_INDEX_MAGIC) or len(head) < _INDEX_HEADER.size:
        raise Unreadable(f"{its_index} is damaged or not Megatron's. Restore it, or set `dtype` to read without it")
    _, version, code, sequences, documents = _INDEX_HEADER.unpack_from(head)
    if code in _INDEX_FLOATS:
        raise Unreadable(f"{its_index} says that it holds floats, and tokens are integers. Write it again")
    if version != 1 or code not in _INDEX_DTYPES:
        raise Unreadable(f"{its_index} has the unknown version {version} or type code {code}. Write it again")
    if index.size - _INDEX_HEADER.size - 12 * sequences - 8 * documents not in (0, sequences):
        raise Unreadable(
            f"{its_index} claims {sequences} sequences in {index.size} bytes: it is truncated or damaged. Restore it"
        )
    dtype, needed = np.dtype(_INDEX_DTYPES[code]), 0
    if sequences:
        length = store.read(index, _INDEX_HEADER.size + 4 * sequences - 4, 4).view("<i4")[0]
        start = store.read(index, _INDEX_HEADER.size + 12 * sequences - 8, 8).view("<i8")[0]
        needed = int(start) + int(length) * dtype.itemsize
    if needed != file.size or needed % dtype.itemsize:
        raise Unreadable(
            f"{its_index} describes {needed} bytes of {dtype.name}, but it has {file.size}: one of them is "
            "truncated, or they are no pair. Restore both"
        )
    return _raw(file, dtype)
