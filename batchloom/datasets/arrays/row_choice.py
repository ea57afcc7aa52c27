"""Which rows of a catalog its sources choose, by `rows` and by `where`."""

import numpy as np

from batchloom.datasets.arrays.catalog import Catalog
from batchloom.datasets.arrays.row_values import RowValues
from batchloom.datasets.conditions import parse_where
from batchloom.datasets.sources import Source, choose_rows
from batchloom.errors import DataError
from batchloom.sampling.runs import Runs


def chosen_rows(catalog: Catalog) -> Runs:
    chosen = _chosen_in(catalog.source, catalog).merged()
    if not len(chosen):
        raise DataError(f"{catalog.source}: there are no rows to read. Check the files, `rows` and `groups`.")
    return chosen


def _chosen_in(node: Source, catalog: Catalog) -> Runs:
    rows = catalog.rows_of(node)
    if node.children:
        runs = Runs.joined([_chosen_in(child, catalog) for child in node.children])
    else:
        runs = Runs([rows.start], [len(rows)])
    if node.rows is not None:
        runs = runs.select(choose_rows(node.rows, len(runs), node))
    conditions = parse_where(node.where)
    if not (conditions and len(runs)):
        return runs
    probes = catalog.probe(node, [condition.name for condition in conditions])
    kept = runs.values()
    for condition in conditions:
        values = RowValues(probes, condition.name)
        kept = kept[values.meeting(condition)[kept - rows.start]]
        if not len(kept):
            raise values.error(f"where={condition.text!r} leaves no row of its source. Loosen the conditions")
    return Runs.of(kept)


def concatenated_rows(node: Source, catalog: Catalog) -> Runs:
    """A run for each source whose files are one episode."""
    if node.concatenate:
        rows = catalog.rows_of(node)
        return Runs([rows.start], [len(rows)])
    inner = [concatenated_rows(child, catalog) for child in node.children if child.concatenate or child.children]
    return Runs.joined(inner) if inner else Runs(np.zeros(0), np.zeros(0))
