"""Finding the fields that `where`, `split_by` and `episodes` name, which need not be among the `fields`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchloom.datasets.arrays.catalog import Axes, Catalog
from batchloom.datasets.arrays.row_values import RowValues
from batchloom.datasets.arrays.scanning import catalog_of, catalog_of_fields
from batchloom.datasets.arrays.table_fields import TableFields
from batchloom.datasets.sources import Source
from batchloom.errors import MissingField
from batchloom.storage.files import File

_ROW_NAMES = ("name", "__key__")  # of an image folder and of tar shards


class FieldLookup:
    """Scans a source with its tables, and then finds further fields in it. The arguments are those of `catalog_of`."""

    def __init__(
        self,
        source: Source,
        axes: Axes,
        split: str,
        decode: bool | None = None,
        align: bool = True,
        labels: Mapping[str, Any] | None = None,
    ) -> None:
        self._tables = TableFields(source, split)
        with self._tables.naming_columns():
            self.catalog = catalog_of(source, axes, split, decode, align, labels)

        # Where arrays differ in length, it takes all of them to tell the rows.
        self._array_keys = self.catalog.array_keys()
        self._is_uneven = any(self.catalog.extra_rows(name).any() for name in self.catalog.fields)
        self._tables.add_to(self.catalog, self._row_names)

    @property
    def table_files(self) -> list[File]:
        return [table.file for table in self._tables.tables]

    def forget_fields(self) -> None:
        """Free the catalog's memory. Any field is scanned again from now on."""
        self.catalog = self.catalog.emptied()

    def values(self, source: Source, names: Sequence[str], axes: Axes | None = None) -> list[RowValues]:
        """For the whole source or a node in it. Each name is a batch key, or the path of an array or attribute.

        With `axes` that have steps, a field with that axis has a value for each step.
        """
        rows = self.catalog.rows_of(source)
        columns = {name: spec for name in names if (spec := self._tables.spec_of(name))}
        stored = [name for name in names if name not in columns]
        found = self._stored(source, stored) if stored else replace(self.catalog, specs={}, fields={}, rows=len(rows))
        for name, spec in columns.items():
            column = self._tables.column(spec, self.catalog, rows, self._row_names)
            found = replace(found, specs=found.specs | {name: spec}, fields=found.fields | {name: column})
        return [RowValues(found, name, axes or Axes(self.catalog.axes.row)) for name in names]

    def _stored(self, source: Source, names: list[str]) -> Catalog:
        with self._tables.naming_columns():
            found = catalog_of_fields(self.catalog, source, [*names, *(self._array_keys if self._is_uneven else ())])
        expected = len(self.catalog.rows_of(source))
        for name in names:
            extra = int(np.sum(found.extra_rows(name)))
            if found.rows != expected or (extra and not self._is_uneven):
                cause = f"it has {found.rows + extra} rows in all, but the `fields` have {expected}"
                raise found.fields[name].error(0, f"{cause}. Name an array with a value for each row")
        return found

    def _row_names(self, leaf: Source) -> list[str] | None:
        for name in _ROW_NAMES:
            try:
                values = RowValues(self._stored(leaf, [name]), name, Axes(self.catalog.axes.row))
            except MissingField:
                continue
            names = np.concatenate(list(values.pieces()))
            if names.ndim == 1 and isinstance(names[0], str):
                return names.tolist()
        return None
