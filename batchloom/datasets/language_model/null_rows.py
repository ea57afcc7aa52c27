"""Rows of a table of tokens that hold a null.

Each reads as two `NULL_ID`s in every column, and so as an example with something to learn. It keeps its place in the
order, like any damaged sample, and the batch that holds it finds the invalid id.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.formats.arrow.columns import FlatValues
from batchloom.formats.arrow.groups import Leaf, LeafSizes, RowGroups
from batchloom.ranges import Ints
from batchloom.storage.store import Store

NULL_ID = -1


@dataclass(frozen=True, eq=False)
class FilledGroups(RowGroups):
    """The stored groups, with `null_rows` filled."""

    stored: RowGroups
    null_rows: Ints

    def flat(self, leaf: Leaf, store: Store) -> FlatValues:
        dtype = np.dtype(self.decoded(0, leaf, store).type.value_type.to_pandas_dtype())
        return FlatValues(self, leaf, dtype, self.sizes(leaf, store), store)

    def decoded(self, group: int, leaf: Leaf, store: Store) -> Any:
        import pyarrow

        lists = _lists_in(self.stored, group, leaf, store)
        rows = np.arange(len(lists))
        rows[np.isin(rows + self.edges[group], self.null_rows)] = len(lists)
        return pyarrow.concat_arrays([lists, pyarrow.array([[NULL_ID] * 2], lists.type)]).take(rows)

    def sizes(self, leaf: Leaf, store: Store) -> LeafSizes:
        sizes = self.stored.sizes(leaf, store)
        return sizes._replace(are_exact=np.zeros_like(sizes.are_exact))


def with_nulls_filled(groups: RowGroups, leaves: list[Leaf], store: Store) -> FilledGroups:
    """A null in any of these columns fills its row."""
    is_null = np.zeros(groups.edges[-1], bool)
    for leaf in leaves:
        for group, first in enumerate(groups.edges[:-1].tolist()):
            lists = _lists_in(groups, group, leaf, store)
            in_lists = lists.value_parent_indices().filter(lists.flatten().is_null())
            is_null[first + in_lists.to_numpy()] = True
            is_null[first : first + len(lists)] |= lists.is_null().to_numpy(zero_copy_only=False)
    return FilledGroups(groups.file, groups.edges, groups, np.flatnonzero(is_null))


def _lists_in(groups: RowGroups, group: int, leaf: Leaf, store: Store) -> Any:
    """A group's lists, of a type that has room for `NULL_ID`."""
    import pyarrow.compute

    lists = groups.decoded(group, leaf, store)
    if leaf.names[1:]:
        lists = pyarrow.compute.struct_field(lists, leaf.names[1:])
    element = pyarrow.float64() if pyarrow.types.is_floating(lists.type.value_type) else pyarrow.int64()
    lists = lists.cast(pyarrow.large_list(element), safe=False)
    return lists.take(np.arange(len(lists)))  # without the values that lie hidden under a null
