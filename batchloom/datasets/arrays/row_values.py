"""Reading one field for every row at set-up, as `where`, `split_by` and `balance` need."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchloom.datasets.arrays.attributes import AttributeField
from batchloom.datasets.arrays.catalog import Axes, Catalog
from batchloom.datasets.arrays.field_draft import FieldDraft
from batchloom.datasets.arrays.overhangs import Overhang
from batchloom.datasets.arrays.sample_field import SampleField
from batchloom.datasets.arrays.steps import SamplePositions, Timeline
from batchloom.datasets.collation import is_ragged
from batchloom.datasets.conditions import Condition, UnfitCondition
from batchloom.errors import DataError
from batchloom.formats.dtypes import as_text
from batchloom.ranges import Ints, distinct, range_of, run_starts
from batchloom.reading.conversion import MISSING_CODE
from batchloom.reading.direct import piece_edges
from batchloom.released import old_defaults
from batchloom.sampling.runs import Runs
from batchloom.storage.store import Store

_PIECE_ROWS = 2**20  # of a field that has no rows of its own

MAX_BALANCED = 2**30  # each sample's class is kept in memory


class RowValues:
    """The values of one field of a catalog, for each row, or for each step where `axes` have steps."""

    def __init__(self, catalog: Catalog, key: str, axes: Axes) -> None:
        self._row_count = catalog.rows
        self._column = catalog.fields[key]
        self._categories: Sequence[Any] | None = self._column.categories
        self._time_unit = ""
        self._field: SampleField | AttributeField
        if self._column.is_attribute:
            self._field = AttributeField(catalog, key, may_be_ragged=True)
            return

        extra = catalog.extra_rows(key)
        if (extra != extra[0]).any():
            raise self.error("its arrays are longer than the `fields` by differing numbers of rows. Name another")
        overhang = Overhang(self._column.edges, int(extra[0])) if extra[0] else None
        draft = FieldDraft(catalog, key, axes)
        self._field = SampleField(draft, may_be_ragged=True, always_ragged=False, opened={}, overhang=overhang)
        self._categories = self._field.stack.main.categories
        meaning = draft.first_array.meaning
        is_decoded_time = meaning.packing is not None and meaning.packing.time is not None
        self._time_unit = "datetime64[ns]" if is_decoded_time else meaning.time_unit

    def error(self, cause: object) -> DataError:
        """An error that names the field and its first file."""
        return self._column.error(0, cause)

    def mask(self, condition: Condition) -> np.ndarray:
        """Whether the condition holds, for each row."""
        try:
            if self._categories is not None and not old_defaults():
                condition.check_names(self._categories)
            if self._time_unit.startswith("datetime64") and not self._field.dtype.names:
                condition = self._for_times(condition)
            return np.concatenate([self._mask_of_piece(condition, values) for values in self.pieces()])
        except UnfitCondition as problem:
            raise self.error(f"where={condition.text!r} does not suit it: {problem}") from None

    def classes(self, chosen_rows: Runs) -> tuple[list[Any], Ints]:
        """The distinct values of the chosen rows, and for each row the index of its own. Codes become their names."""
        chosen_values = []
        first_row = 0
        for values in self.pieces():
            if is_ragged(values) or values.size != len(values):
                raise self.error("`split_by` needs one value for each row. Name another field")
            start, stop = chosen_rows.below([first_row, first_row + len(values)])
            rows = chosen_rows.at(np.arange(start, stop))
            chosen_values.append(values.reshape(-1)[rows - first_row])
            first_row += len(values)

        distinct, classes = np.unique(np.concatenate(chosen_values), return_inverse=True)
        if self._categories is None:
            return distinct.tolist(), classes
        names = dict(enumerate(self._categories))
        return [names.get(code) for code in distinct.tolist()], classes

    def _for_times(self, condition: Condition) -> Condition:
        assert isinstance(self._field, SampleField)
        meanings = [array.meaning for array in self._field.stack.main.arrays.forms]
        if len({meaning.time_unit for meaning in meanings}) > 1:
            raise UnfitCondition("its files count time in different units. Store them alike")
        return condition.for_times(np.dtype(self._time_unit), is_decoded=not meanings[0].time_unit)

    def _mask_of_piece(self, condition: Condition, values: np.ndarray) -> np.ndarray:
        if is_ragged(values):
            if condition.test != "is finite":
                raise UnfitCondition("its rows differ in length. Name a field with one value for each row")
            rows = values.reshape(len(values), -1)
            return np.array([_are_all_finite(row) for row in rows], bool)
        if self._categories is not None:
            return condition.holds_for_codes(values, self._categories)
        return condition.holds(values)

    def pieces(self) -> Iterator[np.ndarray]:
        """The values of all rows in turn, as numbers or `str`."""
        with Store() as store:
            for start, stop in itertools.pairwise(self._piece_edges().tolist()):
                values = self._read(np.arange(start, stop), store)
                if values.dtype.names:
                    raise self.error("it is a table. Name one of its columns, as 'table.column'")
                if values.dtype.kind in "SUO" and not is_ragged(values):
                    texts = [as_text(value) for value in values.ravel().tolist()]
                    values = np.array(texts, object).reshape(values.shape)
                yield values

    def _piece_edges(self) -> Ints:
        field = self._field
        if isinstance(field, AttributeField) or field.spec.static:
            return np.append(np.arange(0, self._row_count, _PIECE_ROWS), self._row_count)
        edges = piece_edges(field.stack.main, field.sample_bytes)
        return edges if field.overhang is None else distinct(np.minimum(edges, self._row_count))

    def _read(self, rows: Ints, store: Store) -> np.ndarray:
        if isinstance(self._field, AttributeField):
            return self._field.at(rows)
        return self._field.read_first_steps(SamplePositions(Timeline(), rows), store)


def _are_all_finite(arrays: np.ndarray) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def read_labels(field: SampleField, positions: SamplePositions) -> np.ndarray:
    """Read the label of each of these samples, which must be in order."""
    if field.is_cut:
        raise ValueError(f"balance={field.key!r} needs one class for each volume, but `patch` cuts that field.")

    edges = piece_edges(field.stack.main, field.stack.main.row_bytes)  # one-hot rows are far larger than their classes
    rows = positions.steps if field.per_step else positions.rows
    piece_starts = run_starts(range_of(edges, rows))[1:]

    labels = []
    with Store() as store:
        for steps in np.split(positions.steps, piece_starts):
            values = field.read_first_steps(SamplePositions(positions.timeline, steps), store)
            labels.append(as_labels(field.key, values))
    return np.concatenate(labels)


def as_labels(key: str, values: np.ndarray) -> np.ndarray:
    """One whole number or string for each row of `values`. A one-hot row gives the index of its 1."""
    rows = values.reshape(len(values), -1)
    if _is_one_hot(rows):
        return rows.argmax(axis=1)

    if rows.shape[1] == 1:
        column = rows[:, 0]
        if column.dtype.kind in "biuSU" or _are_whole_floats(column):
            return column
        if isinstance(column[0], str | bytes):
            return np.array([as_text(value) for value in column])
    raise ValueError(f"balance={key!r} needs one class for each sample: a whole number, a string or a one-hot row.")


def classes_of(key: str, labels: np.ndarray, are_codes: bool) -> Ints:
    """Number the distinct labels from 0. If they are codes of categories, a missing one has no class and gets -1."""
    is_present = labels != MISSING_CODE if are_codes else np.ones(len(labels), bool)
    if not is_present.any():
        raise ValueError(f"balance={key!r} has no classes: its category is missing in every sample.")

    _, numbers = np.unique(labels[is_present], return_inverse=True)
    classes = np.full(len(labels), MISSING_CODE, np.int64)
    classes[is_present] = numbers
    return classes


def _is_one_hot(rows: np.ndarray) -> bool:
    if rows.shape[1] <= 1 or rows.dtype.kind not in "biuf":
        return False
    each_has_a_one = (rows == 1).any(axis=1).all()
    return bool(each_has_a_one and np.count_nonzero(rows) == len(rows))


def _are_whole_floats(values: np.ndarray) -> bool:
    return bool(values.dtype.kind == "f" and np.isfinite(values).all() and not (values % 1).any())
