"""Token files that are one run of numbers: raw binary, other trainers' formats, and text read as bytes."""

import codecs
import struct
import warnings

import numpy as np

from batchloom.formats.array import ContiguousArray, field_error
from batchloom.formats.detection import DATA_SUFFIXES, format_of
from batchloom.formats.lookalikes import GIT_LFS_MAGIC, lookalike
from batchloom.formats.token_index import TYPE_CODES, TokenIndex, read_index
from batchloom.storage.files import File, Unreadable, note_unknown_files, optional_file
from batchloom.storage.locations import suffix_of, with_suffix
from batchloom.storage.store import Store

RAW_SUFFIXES = frozenset({".bin", ".dat", ".raw"})
TEXT_SUFFIXES = frozenset({".txt", ".text", ".md"})
JSON_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})

_HEAD_BYTES = 4096  # how much of a file is examined to tell what it is
_GZIP_MAGIC = b"\x1f\x8b\x08"
_ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"
_NPY_HEADER_KEYS = (b"'descr'", b"'fortran_order'")
_UINT32_BYTES = 4

# llm.c: 256 int32, of which the first three are the magic number, the version and the count of tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_HEADER_START = struct.Struct("<iiI")
_LLMC_VERSION_AND_DTYPE_BY_MAGIC = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_LLMC_EVALUATION_MAGIC = 20240522

# lit-gpt, lit-llama and TinyLlama: the magic, the version, a type code and the count of tokens.
_LITGPT_HEADER = struct.Struct("<7sQBQ")
_LITGPT_MAGIC = b"LITPKDS"


class TextArray(ContiguousArray):
    """A text file, whose bytes are the tokens."""


class IndexedTokens(ContiguousArray):
    """A `.bin` of tokens that has an `.idx` beside it."""

    def __init__(self, file: File, index: TokenIndex) -> None:
        token_count = file.size // index.dtype.itemsize
        super().__init__(file, "", (token_count,), index.dtype, offset=0)
        self.index = index


def is_container(path: str) -> bool:
    """Whether a file of tokens has a format of named arrays, or claims to. `open_tokens` is for all others."""
    if format_of(path) is not None:
        return True
    suffix = suffix_of(path)
    return suffix in DATA_SUFFIXES and suffix != ".npy"  # Dolma gives that suffix to bare tokens


def open_tokens(path: str, dtype: np.dtype | None) -> ContiguousArray:
    """The tokens of a file that is no container. `dtype` serves only where nothing else gives the type."""
    file = File.at(path)
    try:
        with Store() as store:
            store.cache_metadata(file)
            return _describe(file, dtype, store)
    except (Unreadable, OSError) as error:
        raise field_error(path, "", error) from error


def _describe(file: File, dtype: np.dtype | None, store: Store) -> ContiguousArray:
    """Try the formats in turn: first those that a header or an index proves, then those that a name suggests."""
    head = store.read(file, 0, min(_HEAD_BYTES, file.size)).tobytes()
    suffix = suffix_of(file.path)
    if head.startswith(GIT_LFS_MAGIC):
        raise Unreadable(f"it is {lookalike(file.path)}")
    if head.startswith(_LITGPT_MAGIC):
        return _describe_litgpt(file, head)

    if suffix == ".bin":
        index = _index_beside(file, dtype, store)
        if index is not None:
            return IndexedTokens(file, index)

    magic = _uint32_at(head, 0)
    if magic in _LLMC_VERSION_AND_DTYPE_BY_MAGIC:
        return _describe_llmc(file, head)
    if magic == _LLMC_EVALUATION_MAGIC:
        raise Unreadable("it holds llm.c's multiple-choice questions, not a run of tokens. Leave it out")
    _refuse_other_formats(file, head, store)

    if suffix == ".npy":
        return _describe_headerless_npy(file, head, dtype)
    if suffix in RAW_SUFFIXES:
        return _describe_raw(file, dtype)
    if head.startswith((_GZIP_MAGIC, _ZSTANDARD_MAGIC)):
        raise Unreadable("it is compressed as a whole. Unpack it")
    if suffix in TEXT_SUFFIXES or (dtype is None and b"\0" not in head):
        return _describe_text(file, head)
    return _describe_raw(file, dtype)


def _index_beside(file: File, dtype: np.dtype | None, store: Store) -> TokenIndex | None:
    """The `.idx` of a `.bin`, if it has one. One of an unknown kind is ignored only if `dtype` makes up for it."""
    index_path = with_suffix(file.path, ".idx")
    index_file = optional_file(index_path)
    if index_file is None:
        return None

    index = read_index(index_file, file, dtype, store)
    if index is None:
        problem = f"its index {index_path} is of no known kind: not Megatron's, fairseq's or DeepSpeed's"
        if dtype is None:
            raise Unreadable(f"{problem}. Set `dtype` to read the tokens without it")
        note_unknown_files()  # so that a restart warns too
        warnings.warn(f"{file.path}: {problem}. The whole file is read as {dtype.name} without it.", stacklevel=2)
    return index


def _describe_raw(file: File, dtype: np.dtype | None) -> ContiguousArray:
    if dtype is None:
        raise Unreadable(
            "it has no header and no .idx file that gives the type of its tokens. Set `dtype`: nanoGPT writes 'uint16'"
        )
    if file.size % dtype.itemsize:
        raise Unreadable(
            f"its size, {file.size} bytes, is no multiple of the {dtype.itemsize} bytes of {dtype.name}. "
            "Check `dtype`, and that the file is not truncated"
        )
    return ContiguousArray(file, "", (file.size // dtype.itemsize,), dtype, offset=0)


def _describe_text(file: File, head: bytes) -> TextArray:
    if b"\0" in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Unreadable("it is UTF-16 or no text at all. Save it as UTF-8, or convert it with `batchloom tokenize`")
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    return TextArray(file, "", (file.size - start,), np.dtype("u1"), offset=start)


def _describe_llmc(file: File, head: bytes) -> ContiguousArray:
    if file.size < _LLMC_HEADER_BYTES:
        raise Unreadable("it ends inside its llm.c header: it is truncated. Copy or write it again")
    magic, version, count = _LLMC_HEADER_START.unpack_from(head)
    known_version, dtype = _LLMC_VERSION_AND_DTYPE_BY_MAGIC[magic]
    if version != known_version:
        raise Unreadable(f"its llm.c header has version {version}, and only {known_version} is known. Write it again")
    return _tokens_after_header(file, "llm.c", _LLMC_HEADER_BYTES, count, np.dtype(dtype))


def _describe_litgpt(file: File, head: bytes) -> ContiguousArray:
    if file.size < _LITGPT_HEADER.size:
        raise Unreadable("it ends inside its lit-gpt header: it is truncated. Copy or write it again")
    _, version, code, count = _LITGPT_HEADER.unpack_from(head)
    if version != 1 or code not in TYPE_CODES:
        raise Unreadable(
            f"its lit-gpt header has version {version} and type code {code}, and only version 1 with integers is "
            "known. Write it again"
        )
    return _tokens_after_header(file, "lit-gpt", _LITGPT_HEADER.size, count, np.dtype(TYPE_CODES[code]))


def _tokens_after_header(file: File, writer: str, header_bytes: int, count: int, dtype: np.dtype) -> ContiguousArray:
    """The `count` tokens that a header announces, which must be all the rest of the file."""
    expected_size = header_bytes + count * dtype.itemsize
    if expected_size != file.size:
        raise Unreadable(
            f"its {writer} header claims {count} tokens of {dtype.name}, which take {expected_size} bytes, but the "
            f"file has {file.size}: it is truncated or damaged. Copy or write it again"
        )
    return ContiguousArray(file, "", (count,), dtype, offset=header_bytes)


def _describe_headerless_npy(file: File, head: bytes, dtype: np.dtype | None) -> ContiguousArray:
    """Dolma writes bare tokens under this name. A damaged NPY file must not pass for one."""
    if any(key in head for key in _NPY_HEADER_KEYS):
        raise Unreadable("its NPY header is damaged. Copy or write it again")
    if dtype is not None:
        return _describe_raw(file, dtype)

    description = lookalike(file.path)
    if description is not None:
        raise Unreadable(f"it is {description}")
    raise Unreadable(
        "it is not an NPY file, as it has no header. If it holds bare tokens, as Dolma writes them for OLMo, "
        "set `dtype` to 'uint16' or 'uint32'"
    )


def _refuse_other_formats(file: File, head: bytes, store: Store) -> None:
    """Raise for the known formats whose headers and tables would otherwise pass for tokens."""
    suffix = suffix_of(file.path)
    if suffix in JSON_SUFFIXES:
        raise Unreadable("it is JSON, not tokens. Make a token file of JSON Lines with `batchloom tokenize`")

    remedy = "Save its tokens as NPY or HDF5"
    if head[8:10] == b'{"' and b'"data_offsets"' in head:  # JSON, after eight bytes that give its length
        raise Unreadable(f"it is a safetensors file, which is not supported. {remedy}")
    if suffix == ".pbin":
        raise Unreadable(f"it is a packed file of Modalities, whose index is a pickle and is never loaded. {remedy}")
    if suffix == ".mds":
        raise Unreadable(f"it is a shard of MosaicML Streaming, which is not supported. {remedy}")
    if _is_litdata_chunk(file, head, store):
        raise Unreadable(
            f"it is a chunk of LitData, as LitGPT's newer versions write, which is not supported. {remedy}"
        )


def _is_litdata_chunk(file: File, head: bytes, store: Store) -> bool:
    """A chunk has no magic. In uint32, it starts with its number of items, the offset of each, and its own size."""
    item_count = _uint32_at(head, 0)
    first_item_offset = _uint32_at(head, _UINT32_BYTES)
    header_bytes = _UINT32_BYTES * (1 + item_count + 1)
    if header_bytes > file.size or first_item_offset != header_bytes:
        return False
    size_field = store.read(file, header_bytes - _UINT32_BYTES, _UINT32_BYTES).tobytes()
    return _uint32_at(size_field, 0) == file.size


def _uint32_at(data: bytes, offset: int) -> int:
    """Little-endian. Bytes past the end count as zero."""
    return int.from_bytes(data[offset : offset + _UINT32_BYTES], "little")
