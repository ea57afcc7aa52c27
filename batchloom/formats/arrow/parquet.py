"""The row groups of a Parquet file."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from batchloom.formats.arrow.groups import Leaf, LeafSizes, RowGroups, StoreReader, decoding
from batchloom.ranges import edges_of, ints
from batchloom.sizes import KIB
from batchloom.storage.files import File, Unreadable
from batchloom.storage.store import Store

MAGIC = b"PAR1"

_PROBE_BUFFER_BYTES = 256 * KIB  # so that the first rows of a large group do not fetch all of it
_PROBED_AT_A_TIME = 1024  # rows


class _Footer(NamedTuple):
    metadata: Any

    def close(self) -> None:
        """For `Store.library_object`."""


def _metadata_of(file: File, store: Store) -> Any:
    import pyarrow.parquet

    def read() -> _Footer:
        reader = StoreReader(file, store)
        with decoding(reader):
            return _Footer(pyarrow.parquet.read_metadata(reader))

    return store.library_object(file, "Parquet footer", read).metadata


class _LeafReader:
    """For one thread. Unlike `ParquetFile`, it takes leaves by number, and its cost does not grow with their count."""

    def __init__(self, file: File, store: Store, buffer_size: int = 0) -> None:
        import pyarrow.parquet

        metadata = _metadata_of(file, store)
        self.source = StoreReader(file, store)
        self.parquet = pyarrow.parquet.ParquetReader()
        with decoding(self.source):
            self.parquet.open(self.source, metadata=metadata, buffer_size=buffer_size, page_checksum_verification=True)

    def close(self) -> None:
        """For `Store.library_object`."""


@dataclass(frozen=True, eq=False)
class ParquetGroups(RowGroups):
    def decoded(self, group: int, leaf: Leaf, store: Store) -> Any:
        reader = store.library_object(self.file, threading.get_ident(), partial(_LeafReader, self.file, store))
        reader.source.failure = None
        with decoding(reader.source):
            column = reader.parquet.read_row_group(group, [leaf.number], use_threads=False).column(0)
            return column.chunk(0) if column.num_chunks == 1 else _joined(column)

    def first_rows(self, count: int, leaf: Leaf, store: Store) -> Iterator[Any]:
        reader = _LeafReader(self.file, store, _PROBE_BUFFER_BYTES)
        groups = range(int(self.edges[:-1].searchsorted(count)))
        with decoding(reader.source):
            for batch in reader.parquet.iter_batches(min(count, _PROBED_AT_A_TIME), groups, [leaf.number], False):
                yield batch.column(0)
                count -= len(batch)
                if count <= 0:
                    return

    def sizes(self, leaf: Leaf, store: Store) -> LeafSizes:
        metadata = _metadata_of(self.file, store)
        with decoding():
            chunks = [metadata.row_group(group).column(leaf.number) for group in range(metadata.num_row_groups)]
            return LeafSizes(
                values=ints([chunk.num_values for chunk in chunks]),
                are_exact=np.array(list(map(_has_no_nulls, chunks)), bool),
                encoded_bytes=sum(chunk.total_uncompressed_size for chunk in chunks),
            )

    def least(self, leaf: Leaf, store: Store) -> Any:
        metadata = _metadata_of(self.file, store)
        with decoding():
            each = [metadata.row_group(group).column(leaf.number).statistics for group in range(len(self.edges) - 1)]
            are_known = all(statistics is not None and statistics.has_min_max for statistics in each)
            return min((statistics.min for statistics in each), default=None) if are_known else None


def _has_no_nulls(chunk: Any) -> bool:
    """An empty list counts as a value, and as a null."""
    statistics = chunk.statistics
    return statistics is not None and statistics.has_null_count and not statistics.null_count


def _joined(column: Any) -> Any:
    """pyarrow cuts a column whose texts or bytes pass 2 GiB, as far as its usual offsets reach."""
    import pyarrow

    wider = {pyarrow.binary(): pyarrow.large_binary(), pyarrow.string(): pyarrow.large_string()}
    return column.cast(wider.get(column.type, column.type)).combine_chunks()


def open_parquet(file: File, store: Store) -> tuple[RowGroups, Any]:
    """The groups, and the `pyarrow.Schema`."""
    import pyarrow.parquet

    metadata = _metadata_of(file, store)
    with decoding():
        groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
        counts = [group.num_rows for group in groups]
        if min(counts, default=0) < 0 or sum(counts) != metadata.num_rows:
            raise ValueError("its row groups do not add up to its rows")
        if groups and metadata.num_columns and groups[0].column(0).file_path:
            raise Unreadable("it is only an index of other Parquet files. Name those")
        schema = pyarrow.parquet.ParquetFile(StoreReader(file, store), metadata=metadata).schema_arrow
    return ParquetGroups(file, edges_of(counts)), schema
