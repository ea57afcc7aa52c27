"""Reading one field for every row at set-up, as `where` and `split_by` need."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchloom.datasets.arrays.attributes import stack_attributes
from batchloom.datasets.arrays.catalog import Catalog
from batchloom.datasets.arrays.sample_field import SampleField, SamplePositions
from batchloom.datasets.arrays.timeline import Timeline
from batchloom.datasets.collation import as_text, is_ragged
from batchloom.datasets.conditions import Condition, UnfitCondition
from batchloom.errors import DataError
from batchloom.formats.array import Array, field_error
from batchloom.io.store import Store
from batchloom.ranges import Ints, cut, ints, range_of
from batchloom.sampling.runs import Runs
from batchloom.sizes import MIB

_PIECE_BYTES = 16 * MIB
_PIECE_ROWS = 2**20


class RowValues:
    """A field of a catalog from `Catalog.probe`."""

    def __init__(self, catalog: Catalog, key: str) -> None:
        self._catalog = catalog
        self._key = key
        self._found = catalog.fields[key]
        self._field: SampleField | None = None
        self.categories: Sequence[Any] | None = None
        if isinstance(self._found[0].value, Array):
            self._field = catalog.sample_field(key, catalog.axes)
            self._field.open((), ragged=True, always_ragged=False, opened={})
            self.categories = self._field.main.categories

    def error(self, cause: object) -> DataError:
        return field_error(self._found[0].file, self._found[0].name, cause)

    def pieces(self) -> Iterator[np.ndarray]:
        """The values of all rows in turn: numbers, or `str`."""
        for values in self._stored_pieces():
            if values.dtype.names:
                raise self.error("it is a table. Name one of its columns, as 'table.column'")
            if values.dtype.kind in "SUO" and not is_ragged(values):
                values = np.array(list(map(as_text, values.ravel().tolist())), object).reshape(values.shape)
            yield values

    def _stored_pieces(self) -> Iterator[np.ndarray]:
        field = self._field
        if field is None or field.spec.static:
            edges = cut(ints([0, self._catalog.rows]), ints([1]), _PIECE_ROWS)
        else:
            rows = min(_PIECE_ROWS, _PIECE_BYTES // max(1, field.sample_bytes))
            edges = cut(field.main.segments, field.main.grain, rows)
        attribute = stack_attributes(self._found, ragged=True) if field is None else None
        with Store() as store:
            for start, stop in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
                moment = SamplePositions(Timeline(None), np.arange(start, stop))
                if attribute is not None:
                    yield attribute[range_of(self._catalog.edges(self._key), moment.rows)]
                elif field is not None:
                    yield field.first_step(moment, store)

    def meeting(self, condition: Condition) -> np.ndarray:
        """A mask of the rows."""
        if self.categories is not None:
            condition.warn_of_unknown_names(self.categories, self._found[0].file)
        try:
            return np.concatenate([self._meeting(condition, values) for values in self.pieces()])
        except UnfitCondition as problem:
            raise self.error(f"where={condition.text!r} does not suit it: {problem}") from None

    def _meeting(self, condition: Condition, values: np.ndarray) -> np.ndarray:
        if is_ragged(values):
            if condition.test != "is finite":
                raise UnfitCondition("its rows differ in length. Name a field with one value for each row")
            rows = values.reshape(len(values), -1)
            return np.array([all(np.isfinite(each).all() for each in row) for row in rows], bool)
        if self.categories is not None:
            return condition.holds_for_codes(values, self.categories)
        return condition.holds(values)

    def classes(self, chosen: Runs) -> Ints:
        """For each chosen row, the place of its value among the sorted distinct values of those rows."""
        found = []
        first = 0
        for values in self.pieces():
            if is_ragged(values) or values.size != len(values):
                raise self.error("`split_by` needs one value for each row. Name another field")
            places = np.arange(*chosen.below([first, first + len(values)]))
            found.append(values.reshape(-1)[chosen.at(places) - first])
            first += len(values)
        return np.unique(np.concatenate(found), return_inverse=True)[1]
