"""Fields that are columns of a source's `table`. They stay out of the scan, and join its catalog as attributes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.arrays.catalog import Catalog, Column
from batchloom.datasets.arrays.field_specs import FieldSpec, parse_specs
from batchloom.datasets.side_table import Cells, SideTable, cells_of
from batchloom.datasets.sources import Source
from batchloom.errors import MissingField, listed
from batchloom.formats.texts import Texts
from batchloom.ranges import Ints, edges_of, ints

RowNames = Callable[[Source], list[str] | None]  # gives the name of each row of a leaf, as an image folder has them

_MOST_LISTED = 5


class _Named(NamedTuple):
    """A file, a group or an image, which one row of a table describes."""

    file: str
    inside: str
    first_row: int
    sample: int = 0  # tells samples of one name apart

    def __str__(self) -> str:
        return f"{self.file}/{self.inside}" if self.inside else str(self.file)


class _Match(NamedTuple):
    """Runs of a catalog's rows, and the row of the table for each."""

    first_rows: Ints
    table_rows: Ints


class TableFields:
    """The tables of a source. It takes the entries that name their columns out of the source's `fields`."""

    def __init__(self, source: Source, split: str) -> None:
        self._split = split
        leaves = list(source.leaves())
        self._leaves: dict[int, list[Source]] = {}  # that have one `table`
        for leaf in leaves:
            self._leaves.setdefault(id(leaf.table), []).append(leaf)
        self._leaves_without = self._leaves.pop(id(None), [])

        # Many sources may each name the same table.
        options = {repr(leaf.table): leaf.table for leaf, *_ in self._leaves.values()}
        self._numbers = {text: number for number, text in enumerate(options)}
        self.tables = [SideTable(table, split) for table in options.values()]
        self._cells: dict[str, Cells] = {}  # by column
        self._matches: dict[str, _Match] = {}  # by what stands before the `@`
        self._keys: list[str] = []  # all batch keys, in order
        self._specs: dict[str, FieldSpec] = {}

        remaining: dict[int, Any] = {}  # leaves that shared their `fields` must go on sharing them
        for leaf, fields in [(leaf, leaf.fields) for leaf in leaves if self.tables]:
            if id(fields) not in remaining:
                remaining[id(fields)] = self._take_own(fields)
            leaf.fields = remaining[id(fields)]

    def spec_of(self, name: str) -> FieldSpec | None:
        """For a batch key or a path that stands for a column."""
        return self._specs.get(name) or (FieldSpec((name,)) if self._is_column(name) else None)

    @contextlib.contextmanager
    def naming_columns(self) -> Iterator[None]:
        """What is not found inside this block may have been meant as a column."""
        try:
            yield
        except MissingField as error:
            if self.tables and "@" in (error.field or ""):
                table = self.tables[0]
                error.args = (f"{error} Nor is it a column of {table.path}, which has {listed(table.columns)}.",)
            elif self._is_column(f"@{error.field}"):
                error.args = (f"{error} For the column of the `table`, write '@{error.field}'.",)
            raise

    def add_to(self, catalog: Catalog, row_names: RowNames) -> None:
        """Give the catalog of the whole source its columns. Raises if a table lacks a row, even if none is used."""
        for key, spec in self._specs.items():
            catalog.specs[key] = spec
            catalog.fields[key] = self.column(spec, catalog, range(catalog.rows), row_names)
        if self._specs:
            catalog.specs = {key: catalog.specs[key] for key in self._keys}
        elif self.tables:
            self._match("", catalog, row_names, may_be_ambiguous=True)

    def column(self, spec: FieldSpec, catalog: Catalog, rows: range, row_names: RowNames) -> Column:
        """A column for these rows of the catalog of the whole source, which it numbers from 0."""
        path = spec.paths[0]
        owner, _, name = path.partition("@")
        if owner not in self._matches:
            self._matches[owner] = self._match(owner, catalog, row_names)
        first_rows, table_rows = self._matches[owner]
        for leaf in self._leaves_without:
            if _meets(catalog.rows_of(leaf), rows):
                raise ValueError(f"{leaf}: {path!r} is a column of another source's `table`. Give this source one too.")
        if name not in self._cells:
            self._cells[name] = cells_of(self.tables, name)

        wanted = slice(*first_rows.searchsorted([rows.start, rows.stop]))
        cells = self._cells[name]
        values = cells.at(table_rows[wanted])
        edges = np.append(first_rows[wanted], rows.stop) - rows.start
        names = Texts.of([path] * len(values))
        return Column(
            [self.tables[0].path], np.zeros(len(values), np.int8), names, names, edges, values, cells.categories
        )

    def _is_column(self, path: str) -> bool:
        owner, _, name = path.partition("@")
        may_be_row = owner in ("", "/") or "*" in owner.rpartition("/")[2]
        return bool(name) and may_be_row and any(table.has(name) for table in self.tables)

    def _take_own(self, fields: Any) -> Any:
        """`fields` without the entries that are columns."""
        specs = parse_specs(fields, self._split) or {}
        own = {key: spec for key, spec in specs.items() if any(map(self._is_column, spec.paths))}
        for key, spec in own.items():
            if spec.options:
                raise ValueError(f"fields[{key!r}] is a column of the `table`, which takes no options. Give its path.")
            if self._specs.setdefault(key, spec) != spec:
                raise ValueError(f"The field {key!r} names another column in one source than in another. Name one.")
        self._keys += [key for key in specs if key not in self._keys]
        if not own:
            return fields
        if len(own) == len(specs):
            raise ValueError(f"`fields` needs at least one array, but {listed(own)} are all columns of the `table`.")
        if isinstance(fields, Mapping):
            return {key: entry for key, entry in fields.items() if str(key) not in own}
        return [path for path in fields if path not in own]

    # Which row is whose.

    def _match(self, owner: str, catalog: Catalog, row_names: RowNames, may_be_ambiguous: bool = False) -> _Match:
        first_rows: list[int] = []
        table_rows: list[int] = []
        offsets = edges_of([len(table.names) for table in self.tables]).tolist()
        for leaves in self._leaves.values():
            number = self._numbers[repr(leaves[0].table)]
            table = self.tables[number]
            named, rows = _best_level(table, _levels_of(catalog, leaves, owner), may_be_ambiguous)
            if owner == "" and rows.count(None) == len(rows):
                named, rows = _by_row_names(table, catalog, leaves, row_names) or (named, rows)
            table_rows += [offsets[number] + row for row in _checked(table, named, rows)]
            first_rows += [one.first_row for one in named]
        order = np.argsort(first_rows)
        return _Match(ints(first_rows)[order], ints(table_rows)[order])


def _meets(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def _levels_of(catalog: Catalog, leaves: Sequence[Source], owner: str) -> Iterator[list[_Named]]:
    """What the rows of a table may stand for: the files, and then the groups at each depth."""
    column = catalog.finest()
    parts = [
        (column.file(part), column.groups[part].strip("/").split("/"), int(column.edges[part]))
        for leaf in leaves
        for part in catalog.parts_of(leaf)
    ]

    depth_count = max((len(group) for _, group, _ in parts if group != [""]), default=0)
    depths = range(depth_count + 1) if not owner else [len(list(filter(None, owner.split("/"))))]
    for depth in depths:
        yield [_Named(file, "/".join(group[:depth]), first_row) for file, group, first_row in parts]


def _best_level(
    table: SideTable, levels: Iterator[list[_Named]], may_be_ambiguous: bool
) -> tuple[list[_Named], list[int | None]]:
    """The level at which the table lacks the fewest rows."""
    found = [(named, [table.row_of(one.file, one.inside) for one in named]) for named in levels]
    complete = {tuple(rows): named[0] for named, rows in found if named and None not in rows}
    if len(complete) > 1 and not may_be_ambiguous:
        one, other = map(str, list(complete.values())[:2])
        raise table.error(
            f"it has a row for {one!r}, and another for {other!r}. Say which is meant: "
            "'/@column' for the file's, or the pattern of the groups, as in 'data/*@column'"
        )
    return min(reversed(found), key=lambda level: level[1].count(None))


def _by_row_names(
    table: SideTable, catalog: Catalog, leaves: Sequence[Source], row_names: RowNames
) -> tuple[list[_Named], list[int | None]] | None:
    named = []
    for leaf in leaves:
        names = row_names(leaf)
        if names is None:
            return None
        named += [_Named(name, "", row, sample=row) for name, row in zip(names, catalog.rows_of(leaf), strict=True)]
    return named, [table.row_of(one.file) for one in named]


def _checked(table: SideTable, named: list[_Named], rows: list[Any]) -> list[int]:
    missing = list(dict.fromkeys(str(one) for one, row in zip(named, rows, strict=True) if row is None))
    if missing:
        raise table.error(
            f"its column {table.key!r} lacks {len(missing)} of the source's names: {listed(missing, _MOST_LISTED)}. "
            f"It has names like {listed(table.names, 2)}. Add those rows, or leave the data out of the source",
            table.key,
        )
    owners: dict[int, _Named] = {}
    for one, row in zip(named, rows, strict=True):
        other = owners.setdefault(row, one)
        if (other.file, other.inside, other.sample) != (one.file, one.inside, one.sample):
            raise table.error(
                f"its row {table.names[row]!r} would stand for both {str(other)!r} and {str(one)!r}. "
                "Write more of their paths there, or give each a source and `table` of its own",
                table.key,
            )
    return rows
