"""The record batches of an Arrow file or stream.

pyarrow says nowhere where they lie, and reads all of a stream to count its rows. So their headers are parsed here, as
Arrow's Message.fbs and File.fbs define them, and pyarrow gets a short stream with the buffers of one column.
"""

import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchloom.formats.arrow.columns import is_list
from batchloom.formats.arrow.groups import Leaf, LeafSizes, RowGroups, Undecodable, decoding
from batchloom.ranges import Ints, edges_of, ints
from batchloom.storage.files import File
from batchloom.storage.store import Store, peek

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"  # it starts each message

_PREFIX = struct.Struct("<4si")  # that magic, and the size of the message's header
_TRAILER = struct.Struct("<i6s")  # the size of a file's footer, and its magic
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3  # kinds of message
_PEEKED_BYTES = 256  # a header's root table comes first


class _Table(NamedTuple):
    """A table of FlatBuffers, whose fields are numbered as declared. Damage raises `struct.error` or `ValueError`."""

    data: bytes
    start: int

    @classmethod
    def root(cls, data: bytes, start: int = 0) -> "_Table":
        return cls(data, start + struct.unpack_from("<I", data, start)[0])

    def number(self, field: int, code: str = "<q") -> int:
        position = self._position(field)
        return self._at(code, position) if position else 0

    def table(self, field: int) -> "_Table":
        return _Table.root(self.data, self._position(field))

    def rows(self, field: int, width: int) -> Ints:
        """A vector of structs that are each so many int64."""
        position = self._position(field)
        if not position:
            return np.zeros((0, width), np.int64)
        position += self._at("<I", position)
        return np.frombuffer(self.data, "<i8", width * self._at("<I", position), position + 4).reshape(-1, width)

    def _position(self, field: int) -> int:
        fields = self.start - self._at("<i", self.start)
        entry = 4 + 2 * field
        offset = self._at("<H", fields + entry) if entry < self._at("<H", fields) else 0
        return offset and self.start + offset

    def _at(self, code: str, position: int) -> int:
        return struct.unpack_from(code, self.data, position)[0]


class _Message(NamedTuple):
    offset: int
    header: bytes  # with its prefix

    @property
    def _root(self) -> _Table:
        return _Table.root(self.header, _PREFIX.size)

    @property
    def kind(self) -> int:
        return self._root.number(1, "<B")

    @property
    def content(self) -> _Table:
        return self._root.table(2)

    @property
    def size(self) -> int:
        """With its body."""
        return len(self.header) + self._root.number(3)


def is_ipc(path: str) -> bool:
    """A stream's magic alone could as well be the first of some raw numbers."""
    head = peek(path, 0, _PEEKED_BYTES)
    try:
        return head.startswith(FILE_MAGIC) or _Message(0, head).kind == _SCHEMA
    except (struct.error, ValueError):
        return False


@dataclass(frozen=True, eq=False)
class IPCGroups(RowGroups):
    schema: bytes  # as a message
    batches: list[_Message]
    dictionaries: list[list[_Message]]  # those that hold for each batch
    # For each column and then for the end, how many of a batch's buffers come before it, apart from those of views,
    buffers: Ints
    views: Ints  # and how many views.
    nodes: list[list[int]]  # For each leaf, the numbers among a batch's nodes of the lists around it, and its own.

    def decoded(self, group: int, leaf: Leaf, store: Store) -> Any:
        import pyarrow

        batch = self.batches[group]
        dictionaries = [store.read(self.file, each.offset, each.size) for each in self.dictionaries[group]]
        head = np.frombuffer(b"".join([self.schema, *map(bytes, dictionaries), batch.header]), np.uint8)
        stream = np.zeros(len(head) + batch.size - len(batch.header), np.uint8)  # what stays unread takes no memory
        stream[: len(head)] = head
        start, stop = self._bytes_of(batch, leaf)
        store.read_into(self.file, batch.offset + len(batch.header) + start, stream[len(head) :][start:stop])

        with decoding():
            options = pyarrow.ipc.IpcReadOptions(included_fields=[leaf.column], use_threads=False)
            column = pyarrow.ipc.open_stream(pyarrow.py_buffer(stream), options=options).read_next_batch().column(0)
            column.validate(full=True)  # pyarrow trusts a file's offsets
        return column

    def sizes(self, leaf: Leaf, store: Store) -> LeafSizes:
        values = self._lengths_of(self.nodes[leaf.number][-1])
        spans = (self._bytes_of(batch, leaf) for batch in self.batches)
        return LeafSizes(values, np.ones(len(values), bool), sum(stop - start for start, stop in spans))

    def list_counts(self, leaf: Leaf) -> list[Ints]:
        return list(map(self._lengths_of, self.nodes[leaf.number][1:-1]))

    def _lengths_of(self, node: int) -> Ints:
        with decoding():
            return ints([batch.content.rows(1, width=2)[node, 0] for batch in self.batches])

    def _bytes_of(self, batch: _Message, leaf: Leaf) -> tuple[int, int]:
        """Where the buffers of a leaf's column lie in the body."""
        ends = [leaf.column, leaf.column + 1]
        with decoding():
            first, stop = self.buffers[ends] + edges_of(batch.content.rows(4, width=1)[:, 0])[self.views[ends]]
            buffers = batch.content.rows(2, width=2)[first:stop]
        buffers = buffers[buffers[:, 1] != 0].tolist()
        start = min((offset for offset, _ in buffers), default=0)
        stop = max((offset + size for offset, size in buffers), default=0)
        if not 0 <= start <= stop <= batch.size - len(batch.header):
            raise Undecodable("a buffer lies outside its record batch")
        return start, stop


def open_ipc(file: File, store: Store) -> tuple[RowGroups, Any]:
    """The groups, and the `pyarrow.Schema`."""
    import pyarrow

    try:
        is_file = store.read(file, 0, len(FILE_MAGIC)).tobytes() == FILE_MAGIC
        first, *messages = _messages_of_file(file, store) if is_file else _messages_of_stream(file, store)
        batches, dictionaries = _with_dictionaries(messages)
        counts = [batch.content.number(0) for batch in batches]
    except (struct.error, ValueError) as error:
        raise Undecodable(error) from error
    with decoding():
        schema = pyarrow.ipc.read_schema(pyarrow.py_buffer(first.header))
        if min(counts, default=0) < 0:
            raise ValueError("a record batch has a negative length")

    types = [list(_types_in(field.type)) for field in schema]
    buffers = edges_of([sum(map(_buffer_count, column)) for column in types])
    views = edges_of([sum(str(kind).endswith("_view") for kind in column) for column in types])
    numbers = itertools.count()
    nodes = [leaf for field in schema for leaf in _leaf_nodes(field.type, numbers, [])]
    return IPCGroups(file, edges_of(counts), first.header, batches, dictionaries, buffers, views, nodes), schema


def _message_at(file: File, offset: int, store: Store) -> _Message | None:
    """None at the mark that ends a stream."""
    magic, size = _PREFIX.unpack(store.read(file, offset, _PREFIX.size).data)
    if magic != STREAM_MAGIC or size < 0:
        raise ValueError(f"there is no message at byte {offset}")
    if not size:
        return None
    message = _Message(offset, store.read(file, offset, _PREFIX.size + size).tobytes())
    if not len(message.header) <= message.size <= file.size - offset:
        raise ValueError(f"the message at byte {offset} is cut short")
    return message


def _messages_of_stream(file: File, store: Store) -> Iterator[_Message]:
    offset = 0
    while message := _message_at(file, offset, store):
        yield message
        offset += message.size


def _messages_of_file(file: File, store: Store) -> Iterator[_Message]:
    """By its footer, since some writers put no valid stream before that."""
    import pyarrow

    size, magic = _TRAILER.unpack(store.read(file, file.size - _TRAILER.size, _TRAILER.size).data)
    if magic != FILE_MAGIC:
        raise ValueError("its footer is missing")
    tail = store.read(file, file.size - _TRAILER.size - size, size + _TRAILER.size).tobytes()
    with decoding():
        schema = pyarrow.ipc.open_file(FILE_MAGIC + bytes(2) + tail).schema
    yield _Message(0, schema.serialize().to_pybytes())

    footer = _Table.root(tail)
    for offset in np.concatenate([footer.rows(2, width=3), footer.rows(3, width=3)])[:, 0].tolist():
        message = _message_at(file, offset, store)
        if message is None:
            raise ValueError(f"there is no message at byte {offset}")
        yield message


def _with_dictionaries(messages: list[_Message]) -> tuple[list[_Message], list[list[_Message]]]:
    """The record batches, and the dictionaries that hold for each. A later one replaces or extends an earlier one."""
    batches = []
    dictionaries = []
    current: list[_Message] = []
    for message in messages:
        if message.kind == _BATCH:
            batches.append(message)
            dictionaries.append(current)
        elif message.kind == _DICTIONARY:
            is_delta = message.content.number(2, "<B")
            kept = [each for each in current if is_delta or each.content.number(0) != message.content.number(0)]
            current = [*kept, message]
        else:
            raise ValueError(f"the message at byte {message.offset} is no record batch")
    # A reader takes one dictionary for each column before any that extends one.
    return batches, [sorted(each, key=lambda message: message.content.number(2, "<B")) for each in dictionaries]


def _types_in(kind: Any) -> Iterator[Any]:
    """The type of each node of a column, depth first."""
    kind = getattr(kind, "storage_type", kind)
    yield getattr(kind, "index_type", kind)  # a batch has only the codes of a dictionary
    for number in range(kind.num_fields):
        yield from _types_in(kind.field(number).type)


def _leaf_nodes(kind: Any, numbers: Iterator[int], lists: list[int]) -> Iterator[list[int]]:
    kind = getattr(kind, "storage_type", kind)
    with_own = [*lists, next(numbers)]
    if not kind.num_fields:
        yield with_own
    for number in range(kind.num_fields):
        yield from _leaf_nodes(kind.field(number).type, numbers, with_own if is_list(kind) else lists)


def _buffer_count(kind: Any) -> int:
    """In memory, some types have a slot for a bitmap that files leave out."""
    import pyarrow

    checks = pyarrow.types.is_null, pyarrow.types.is_union, pyarrow.types.is_run_end_encoded
    return kind.num_buffers - any(check(kind) for check in checks)
