"""The `.idx` that Megatron, fairseq and their descendants write beside a `.bin` of tokens."""

import struct
from dataclasses import dataclass

import numpy as np

from batchloom.formats.array import field_error
from batchloom.io.files import File, Unreadable
from batchloom.io.store import Store
from batchloom.ranges import Ints, edges_of, ints

# The "mmap" index: magic, version, type code and sequences. Then Megatron, unlike fairseq, counts its documents.
# An int32 length and an int64 byte offset for each sequence follow; then Megatron has an int64 for each document,
# and in multimodal data an int8 for each sequence.
_MAPPED_MAGIC = b"MMIDIDX\0\0"
_MAPPED_HEADER = struct.Struct("<9sQBQ")

# The older "lazy" and "cached" index: magic, version, type code, bytes in a token, sequences and sizes, and again
# Megatron's count of documents. Tables of int64 follow: offsets into the sizes, offsets in tokens, sizes, documents.
_LAZY_MAGIC = b"TNTIDX\0\0"
_LAZY_HEADER = struct.Struct("<8sQQQQQ")

_COUNT_BYTES = 8
_MAX_HEADER_BYTES = _LAZY_HEADER.size + _COUNT_BYTES

# lit-gpt has these codes too. 9 and 10 are fairseq's.
TYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
FLOAT_CODES = (6, 7)
_DEEPSPEED_CODES = {6: "<u2", 7: "<u4", 8: "<u8"}


@dataclass(frozen=True)
class _Table:
    """Integers in the index."""

    offset: int
    count: int
    dtype: str = "<i8"

    @property
    def end(self) -> int:
        return self.offset + self.count * np.dtype(self.dtype).itemsize

    def read(self, index: File, store: Store) -> Ints:
        return ints(store.read(index, self.offset, self.end - self.offset).view(self.dtype))

    def last(self, index: File, store: Store) -> int:
        if not self.count:
            return 0
        size = np.dtype(self.dtype).itemsize
        return int(store.read(index, self.end - size, size).view(self.dtype)[0])


@dataclass(frozen=True)
class TokenIndex:
    """The sequences lie end to end. `sequences` holds their lengths, or with `lazy` their edges."""

    file: File
    dtype: np.dtype
    sequences: _Table
    documents: _Table | None  # each one's first sequence, then the end. fairseq has none
    lazy: bool

    @property
    def adds_one(self) -> bool:
        """fairseq's older writer stores each id plus 1, for Lua."""
        return self.lazy and self.documents is None

    def document_edges(self, tokens: int, store: Store) -> Ints:
        """Where each document starts among the `tokens` of the `.bin`, then their end."""
        stored = self.sequences.read(self.file, store)
        edges = stored if self.lazy else edges_of(stored)
        if edges[0] != 0 or edges[-1] != tokens or (np.diff(edges) < 0).any():
            raise field_error(self.file.path, "", f"its sequences do not add up to {tokens} tokens. Restore it")
        if self.documents is None or self.documents.count < 2:  # the writer never ended a document
            return edges
        firsts = np.concatenate([[0], self.documents.read(self.file, store), [len(edges) - 1]])
        if (np.diff(firsts) < 0).any():
            raise field_error(self.file.path, "", "its table of documents is out of order. Restore it")
        return edges[np.unique(firsts)]


def read_index(index: File, data: File, given: np.dtype | None, store: Store) -> TokenIndex | None:
    """The index of `data`, checked against its size. None if it is of no known kind."""
    head = store.read(index, 0, min(_MAX_HEADER_BYTES, index.size)).tobytes()
    try:
        if head.startswith(_MAPPED_MAGIC):
            return _mapped(index, head, data, given, store)
        if head.startswith(_LAZY_MAGIC):
            return _lazy(index, head, data, given, store)
    except struct.error:
        raise Unreadable(f"its index {index.path} ends inside its header: it is truncated. Restore it") from None
    return None


def _mapped(index: File, head: bytes, data: File, given: np.dtype | None, store: Store) -> TokenIndex:
    _, version, code, count = _MAPPED_HEADER.unpack_from(head)
    _check_version(index, version)
    lengths = _Table(_MAPPED_HEADER.size, count, "<i4")
    offsets = _Table(lengths.end, count)
    documents = None
    if offsets.end != index.size:
        lengths = _Table(_MAPPED_HEADER.size + _COUNT_BYTES, count, "<i4")
        offsets = _Table(lengths.end, count)
        documents = _Table(offsets.end, *struct.unpack_from("<Q", head, _MAPPED_HEADER.size))
        if index.size - documents.end not in (0, count):
            raise _wrong_size(index, count)
    last_offset = offsets.last(index, store)
    last_length = lengths.last(index, store)
    token_bytes = (data.size - last_offset) / last_length if last_length else None
    dtype = _dtype_of(index, code, token_bytes, given)
    _check_pair(index, data, last_offset + last_length * dtype.itemsize, dtype)
    return TokenIndex(index, dtype, lengths, documents, lazy=False)


def _lazy(index: File, head: bytes, data: File, given: np.dtype | None, store: Store) -> TokenIndex:
    _, version, code, token_bytes, count, sizes = _LAZY_HEADER.unpack_from(head)
    _check_version(index, version)
    table_bytes = _COUNT_BYTES * (count + 1)
    edges = _Table(_LAZY_HEADER.size + table_bytes, count + 1)
    documents = None
    if _Table(edges.end, sizes).end != index.size:
        edges = _Table(edges.offset + _COUNT_BYTES, count + 1)
        documents = _Table(_Table(edges.end, sizes).end, *struct.unpack_from("<Q", head, _LAZY_HEADER.size))
        if documents.end != index.size:
            raise _wrong_size(index, count)
    dtype = _dtype_of(index, code, token_bytes, given)
    _check_pair(index, data, edges.last(index, store) * dtype.itemsize, dtype)
    return TokenIndex(index, dtype, edges, documents, lazy=True)


def _dtype_of(index: File, code: int, token_bytes: float | None, given: np.dtype | None) -> np.dtype:
    """DeepSpeed gave three codes other meanings. The size of a token tells two of them apart."""
    if code in _DEEPSPEED_CODES:
        deepspeeds = np.dtype(_DEEPSPEED_CODES[code])
        could_be_floats = deepspeeds.itemsize == np.dtype("f4").itemsize
        if token_bytes == deepspeeds.itemsize:
            if not could_be_floats or (given is not None and given == deepspeeds):
                return deepspeeds
            raise Unreadable(
                f"its index {index.path} has a type code that means floats to Megatron and uint32 to DeepSpeed. "
                "If DeepSpeed wrote it, set dtype='uint32'"
            )
    if code in FLOAT_CODES:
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


def _check_pair(index: File, data: File, needed: int, dtype: np.dtype) -> None:
    if needed != data.size or needed % dtype.itemsize:
        raise Unreadable(
            f"its index {index.path} describes {needed} bytes of {dtype.name}, but it has {data.size}: one of them "
            "is truncated, or they are no pair. Restore both"
        )
