"""Token files that are one run of numbers: raw binary, other trainers' formats, and text read as bytes."""

import codecs
import struct
import warnings

import numpy as np

from batchloom.formats.array import field_error
from batchloom.formats.contiguous import ContiguousArray
from batchloom.formats.detection import format_of, lookalike
from batchloom.formats.paths import DATA_SUFFIXES
from batchloom.formats.token_index import TYPE_CODES, TokenIndex, read_index
from batchloom.io.files import File, Unreadable
from batchloom.io.locations import is_file, suffix_of, with_suffix
from batchloom.io.store import Store

RAW_SUFFIXES = frozenset({".bin", ".dat", ".raw"})
TEXT_SUFFIXES = frozenset({".txt", ".text", ".md"})
JSON_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
_HEAD_BYTES = 4096

# llm.c: 256 int32, of which the first three are the magic number, the version and the count of tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_KINDS: dict[int, tuple[int, np.dtype]] = {20240520: (1, np.dtype("<u2")), 20240801: (7, np.dtype("<u4"))}
_LLMC_EVALUATION = 20240522

# lit-gpt, lit-llama and TinyLlama: the magic, the version, a type code and the count of tokens.
_LITGPT_HEADER = struct.Struct("<7sQBQ")
_LITGPT_MAGIC = b"LITPKDS"

PARQUET_MAGIC = b"PAR1\x15"  # with the first byte of a page's header
_NPY_HEADER_KEYS = (b"'descr'", b"'fortran_order'")


class TextArray(ContiguousArray):
    """The bytes of a text file."""


class IndexedTokens(ContiguousArray):
    """A `.bin` with its `.idx`."""

    def __init__(self, file: File, index: TokenIndex) -> None:
        super().__init__(file, "", (file.size // index.dtype.itemsize,), index.dtype, 0)
        self.index = index


def is_container(path: str) -> bool:
    """Whether a file of tokens is HDF5, NPZ or NPY, or claims to be. `open_tokens` is for all others."""
    return bool(format_of(path)) or suffix_of(path) in DATA_SUFFIXES - {".npy"}


def open_tokens(path: str, dtype: np.dtype | None) -> ContiguousArray:
    """The tokens of a file that is no HDF5, NPZ or NPY. `dtype` serves only where nothing else gives the type."""
    file = File.at(path)
    try:
        with Store() as store:
            store.keep_metadata(file)
            return _describe(file, dtype, store)
    except (Unreadable, OSError) as error:
        raise field_error(path, "", error) from error


def _head(file: File, store: Store) -> bytes:
    return store.read(file, 0, min(_HEAD_BYTES, file.size)).tobytes()


def _describe(file: File, dtype: np.dtype | None, store: Store) -> ContiguousArray:
    head, suffix = _head(file, store), suffix_of(file.path)
    if head.startswith(b"version https://git-lfs"):
        raise Unreadable(f"it is {lookalike(file.path)}")
    if head.startswith(_LITGPT_MAGIC):
        return _litgpt(file, head)
    if suffix == ".bin" and is_file(index_path := with_suffix(file.path, ".idx")):
        index = read_index(File.at(index_path), file, dtype, store)
        if index is not None:
            return IndexedTokens(file, index)
        unknown = f"its index {index_path} is of no known kind: not Megatron's, fairseq's or DeepSpeed's"
        if dtype is None:
            raise Unreadable(f"{unknown}. Set `dtype` to read the tokens without it")
        warnings.warn(f"{file.path}: {unknown}. The whole file is read as {dtype.name} without it.", stacklevel=2)
    magic = int.from_bytes(head[:4], "little")
    if magic in _LLMC_KINDS:
        return _llmc(file, head)
    if magic == _LLMC_EVALUATION:
        raise Unreadable("it holds llm.c's multiple-choice questions, not a run of tokens. Leave it out")
    if suffix in JSON_SUFFIXES:
        raise Unreadable("it is JSON, not tokens. Make a token file of JSON Lines with `batchloom tokenize`")
    _refuse_other_formats(file, head, store)
    if suffix == ".npy":
        return _headerless_npy(file, head, dtype)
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


def _litgpt(file: File, head: bytes) -> ContiguousArray:
    if file.size < _LITGPT_HEADER.size:
        raise Unreadable("it ends inside its lit-gpt header: it is truncated. Copy or write it again")
    _, version, code, count = _LITGPT_HEADER.unpack_from(head)
    if version != 1 or code not in TYPE_CODES:
        raise Unreadable(
            f"its lit-gpt header has version {version} and type code {code}, and only version 1 with integers is "
            "known. Write it again"
        )
    dtype = np.dtype(TYPE_CODES[code])
    needed = _LITGPT_HEADER.size + count * dtype.itemsize
    if needed != file.size:
        raise Unreadable(
            f"its lit-gpt header claims {count} tokens of {dtype.name}, which take {needed} bytes, but the file has "
            f"{file.size}: it is truncated or damaged. Copy or write it again"
        )
    return ContiguousArray(file, "", (count,), dtype, _LITGPT_HEADER.size)


def _headerless_npy(file: File, head: bytes, dtype: np.dtype | None) -> ContiguousArray:
    """Dolma writes bare tokens under this name. A damaged NPY file must not pass for one."""
    if any(key in head for key in _NPY_HEADER_KEYS):
        raise Unreadable("its NPY header is damaged. Copy or write it again")
    if dtype is None:
        what = lookalike(file.path) or (
            "not an NPY file, as it has no header. If it holds bare tokens, as Dolma writes them for OLMo, "
            "set `dtype` to 'uint16' or 'uint32'"
        )
        raise Unreadable(f"it is {what}")
    return _raw(file, dtype)


def _refuse_other_formats(file: File, head: bytes, store: Store) -> None:
    """Those whose headers and tables would pass for tokens."""
    if head.startswith(PARQUET_MAGIC):
        raise Unreadable("it is Parquet, not a run of tokens. Make a token file of its text with `batchloom tokenize`")
    remedy = "Save its tokens as NPY or HDF5"
    if head.startswith(b"ARROW1") or suffix_of(file.path) == ".arrow":
        raise Unreadable(f"it is an Arrow file, as Hugging Face `datasets` writes, which is not supported. {remedy}")
    if head[8:10] == b'{"' and b'"data_offsets"' in head:
        raise Unreadable(f"it is a safetensors file, which is not supported. {remedy}")
    if suffix_of(file.path) == ".pbin":
        raise Unreadable(f"it is a packed file of Modalities, whose index is a pickle and is never loaded. {remedy}")
    if suffix_of(file.path) == ".mds":
        raise Unreadable(f"it is a shard of MosaicML Streaming, which is not supported. {remedy}")
    if _is_litdata_chunk(file, head, store):
        raise Unreadable(
            f"it is a chunk of LitData, as LitGPT's newer versions write, which is not supported. {remedy}"
        )


def _is_litdata_chunk(file: File, head: bytes, store: Store) -> bool:
    """It has no magic. In uint32, it starts with its number of items, the offset of each, and its own size."""
    items = int.from_bytes(head[:4], "little")
    header_bytes = 4 * (items + 2)
    if header_bytes > file.size or int.from_bytes(head[4:8], "little") != header_bytes:
        return False
    return bool(store.read(file, header_bytes - 4, 4).view("<u4")[0] == file.size)
