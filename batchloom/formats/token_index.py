"""The `.idx` that Megatron, fairseq and their descendants write beside a `.bin` of tokens."""

import struct
from dataclasses import dataclass

import numpy as np

from batchloom.formats.array import field_error
from batchloom.ranges import Ints, edges_of, ints
from batchloom.storage.files import File, Unreadable
from batchloom.storage.store import Store

# The "mmap" index. Parts in brackets are Megatron's, and fairseq leaves them out:
#   header     magic, version, type code, count of sequences, [count of documents]
#   int32      the length of each sequence
#   int64      the offset of each sequence, in bytes
#   [int64]    the first sequence of each document
#   [int8]     in multimodal data only, the mode of each sequence
_MMAP_MAGIC = b"MMIDIDX\0\0"
_MMAP_HEADER = struct.Struct("<9sQBQ")

# The older "lazy" or "cached" index:
#   header     magic, version, type code, bytes in a token, count of sequences, count of sizes, [count of documents]
#   int64      for each sequence and the end, an offset into the sizes
#   int64      for each sequence and the end, an offset in tokens
#   int64      the sizes
#   [int64]    the first sequence of each document
_LAZY_MAGIC = b"TNTIDX\0\0"
_LAZY_HEADER = struct.Struct("<8sQQQQQ")

_DOCUMENT_COUNT = struct.Struct("<Q")
_MAX_HEADER_BYTES = _LAZY_HEADER.size + _DOCUMENT_COUNT.size

# The type of a token, by its code. lit-gpt has the same codes. 9 and 10 are fairseq's.
TYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_FLOAT_CODES = (6, 7)
_DEEPSPEED_TYPE_CODES = {6: "<u2", 7: "<u4", 8: "<u8"}


@dataclass(frozen=True)
class _IndexTable:
    """Where one table of integers lies in the index file."""

    offset: int
    count: int
    dtype: str = "<i8"

    @property
    def end(self) -> int:
        return self.offset + self.count * np.dtype(self.dtype).itemsize

    def read(self, index: File, store: Store) -> Ints:
        data = store.read(index, self.offset, self.end - self.offset)
        return ints(data.view(self.dtype))

    def read_last(self, index: File, store: Store) -> int:
        """The last integer, or 0 if the table is empty."""
        if not self.count:
            return 0
        size = np.dtype(self.dtype).itemsize
        data = store.read(index, self.end - size, size)
        return int(data.view(self.dtype)[0])


@dataclass(frozen=True)
class TokenIndex:
    """An `.idx` whose header has been checked. Its `.bin` holds sequences end to end, which make up documents."""

    file: File
    dtype: np.dtype  # of the tokens
    sequences: _IndexTable  # their lengths; in a lazy index, their edges
    documents: _IndexTable | None  # each one's first sequence, then the end. fairseq has none
    lazy: bool

    @property
    def adds_one(self) -> bool:
        """Whether each id is stored plus 1, as fairseq's older writer does for Lua."""
        return self.lazy and self.documents is None

    def document_edges(self, token_count: int, store: Store) -> Ints:
        """Where each document starts among the tokens of the `.bin`, then where the last one ends."""
        table = self.sequences.read(self.file, store)
        sequence_edges = table if self.lazy else edges_of(table)
        if sequence_edges[0] != 0 or sequence_edges[-1] != token_count or (np.diff(sequence_edges) < 0).any():
            raise field_error(self.file.path, "", f"its sequences do not add up to {token_count} tokens. Restore it")
        if self.documents is None or self.documents.count < 2:  # the writer never ended a document
            return sequence_edges

        sequence_count = len(sequence_edges) - 1
        first_sequences = np.concatenate([[0], self.documents.read(self.file, store), [sequence_count]])
        if (np.diff(first_sequences) < 0).any():
            raise field_error(self.file.path, "", "its table of documents is out of order. Restore it")
        return sequence_edges[np.unique(first_sequences)]


def read_index(index: File, data: File, user_dtype: np.dtype | None, store: Store) -> TokenIndex | None:
    """The index of the token file `data`, checked against that file's size. None if it is of no known kind."""
    head = store.read(index, 0, min(_MAX_HEADER_BYTES, index.size)).tobytes()
    try:
        if head.startswith(_MMAP_MAGIC):
            return _read_mmap_index(index, head, data, user_dtype, store)
        if head.startswith(_LAZY_MAGIC):
            return _read_lazy_index(index, head, data, user_dtype, store)
    except struct.error:
        raise Unreadable(f"its index {index.path} ends inside its header: it is truncated. Restore it") from None
    return None


def _read_mmap_index(index: File, head: bytes, data: File, user_dtype: np.dtype | None, store: Store) -> TokenIndex:
    _, version, type_code, sequence_count = _MMAP_HEADER.unpack_from(head)
    _check_version(index, version)

    # Only the size of the file tells fairseq's layout from Megatron's.
    lengths = _IndexTable(_MMAP_HEADER.size, sequence_count, "<i4")
    offsets = _IndexTable(lengths.end, sequence_count)
    documents = None
    if offsets.end != index.size:
        [document_count] = _DOCUMENT_COUNT.unpack_from(head, _MMAP_HEADER.size)
        lengths = _IndexTable(_MMAP_HEADER.size + _DOCUMENT_COUNT.size, sequence_count, "<i4")
        offsets = _IndexTable(lengths.end, sequence_count)
        documents = _IndexTable(offsets.end, document_count)
        mode_bytes = index.size - documents.end
        if mode_bytes not in (0, sequence_count):
            raise _wrong_size(index, sequence_count)

    last_offset = offsets.read_last(index, store)
    last_length = lengths.read_last(index, store)
    token_bytes = (data.size - last_offset) / last_length if last_length else None
    dtype = _token_dtype(index, type_code, token_bytes, user_dtype)
    _check_pair(index, data, last_offset + last_length * dtype.itemsize, dtype)
    return TokenIndex(index, dtype, lengths, documents, lazy=False)


def _read_lazy_index(index: File, head: bytes, data: File, user_dtype: np.dtype | None, store: Store) -> TokenIndex:
    _, version, type_code, token_bytes, sequence_count, size_count = _LAZY_HEADER.unpack_from(head)
    _check_version(index, version)

    def edges_and_sizes(header_bytes: int) -> tuple[_IndexTable, _IndexTable]:
        offsets_into_sizes = _IndexTable(header_bytes, sequence_count + 1)
        edges = _IndexTable(offsets_into_sizes.end, sequence_count + 1)
        return edges, _IndexTable(edges.end, size_count)

    # Only the size of the file tells fairseq's layout from Megatron's.
    edges, sizes = edges_and_sizes(_LAZY_HEADER.size)
    documents = None
    if sizes.end != index.size:
        [document_count] = _DOCUMENT_COUNT.unpack_from(head, _LAZY_HEADER.size)
        edges, sizes = edges_and_sizes(_LAZY_HEADER.size + _DOCUMENT_COUNT.size)
        documents = _IndexTable(sizes.end, document_count)
        if documents.end != index.size:
            raise _wrong_size(index, sequence_count)

    dtype = _token_dtype(index, type_code, token_bytes, user_dtype)
    token_count = edges.read_last(index, store)
    _check_pair(index, data, token_count * dtype.itemsize, dtype)
    return TokenIndex(index, dtype, edges, documents, lazy=True)


def _token_dtype(index: File, code: int, token_bytes: float | None, user_dtype: np.dtype | None) -> np.dtype:
    """The type that a code stands for.

    DeepSpeed gave three codes other meanings. The size of a token settles two of them, and the user the third.
    """
    if code in _DEEPSPEED_TYPE_CODES:
        deepspeed_dtype = np.dtype(_DEEPSPEED_TYPE_CODES[code])
        if token_bytes == deepspeed_dtype.itemsize:
            could_be_floats = token_bytes == np.dtype(np.float32).itemsize
            user_confirms = user_dtype is not None and user_dtype == deepspeed_dtype
            if could_be_floats and not user_confirms:
                raise Unreadable(
                    f"its index {index.path} has a type code that means floats to Megatron and uint32 to DeepSpeed. "
                    "If DeepSpeed wrote it, set dtype='uint32'"
                )
            return deepspeed_dtype

    if code in _FLOAT_CODES:
        raise Unreadable(f"its index {index.path} says that it holds floats, and tokens are integers. Write it again")
    if code not in TYPE_CODES:
        raise Unreadable(f"its index {index.path} has the unknown type code {code}. Write it again")
    return np.dtype(TYPE_CODES[code])


def _check_version(index: File, version: int) -> None:
    if version != 1:
        raise Unreadable(f"its index {index.path} has the unknown version {version}. Write it again")


def _wrong_size(index: File, count: int) -> Unreadable:
    return Unreadable(
        f"its index {index.path} claims {count} sequences in {index.size} bytes, which fits neither Megatron's "
        "layout nor fairseq's: it is truncated, or from another writer. Restore it, or move it away and set `dtype`"
    )


def _check_pair(index: File, data: File, data_bytes: int, dtype: np.dtype) -> None:
    if data_bytes != data.size or data_bytes % dtype.itemsize:
        raise Unreadable(
            f"its index {index.path} describes {data_bytes} bytes of {dtype.name}, but it has {data.size}: one of them "
            "is truncated, or they are no pair. Restore both"
        )
