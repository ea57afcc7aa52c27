"""`max_damaged`: going on past a few damaged training samples, each replaced by a seeded other one."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchloom.datasets.base import Dataset
from batchloom.errors import DamagedRows, DataError
from batchloom.loading.jobs import Job
from batchloom.ranges import Ints
from batchloom.reading.cache import Cache
from batchloom.sampling.orders import Order
from batchloom.transforms.decoding import UndecodableImage

log = logging.getLogger("batchloom")

_MOST_DRAWS = 64  # for one sample. If all those are damaged, so is most of the data

Finish = Callable[[Job, Any], Iterable[Any]]  # from a job and the values of its requests to its batches


@dataclass(frozen=True)
class Replacement:
    damaged: int  # both as `return_index` numbers them
    substitute: int
    error: DataError


class RepairedBatches(Sequence[Any]):
    """The batches of a job. Iterating over them, as the loader's caller does, counts the replacements in each."""

    def __init__(self, note: Callable[[Replacement], None]) -> None:
        self._note = note
        self._batches: list[tuple[Any, list[Replacement]]] = []

    def add(self, batch: Any, replacements: list[Replacement]) -> None:
        self._batches.append((batch, replacements))

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, at: Any) -> Any:
        return self._batches[at][0]

    def __iter__(self) -> Iterator[Any]:
        for batch, replacements in self._batches:
            for replacement in replacements:
                self._note(replacement)
            yield batch


class SampleReplacer:
    """Serves one pass. Any thread may `mend`."""

    def __init__(self, dataset: Dataset, cache: Cache, order: Order, length: int, most: int) -> None:
        self._dataset = dataset
        self._cache = cache
        self._order = order
        self._length = length
        self._most = most
        self._met = 0

    def repair(self, job: Job, finish: Finish) -> tuple[RepairedBatches, Exception | None]:
        """A job's batches up to the first that cannot be mended, and why it cannot."""
        mended = RepairedBatches(self._note)
        for batch in job.batches():
            try:
                mended.add(*self._mend_batch(batch, finish))
            except Exception as error:
                return mended, error
        return mended, None

    def _mend_batch(self, job: Job, finish: Finish) -> tuple[Any, list[Replacement]]:
        rows = job.rows.copy()
        draws_made = np.zeros(len(rows), np.int64)
        first_errors: dict[int, DataError] = {}
        while True:
            attempt = replace(job, rows=rows, draws=job.draws[:], replaced=draws_made > 0)
            try:
                (made,) = finish(attempt, self._values(attempt, job.rows))
                break
            except DataError as error:
                found = self._damaged_in(attempt, job.rows, error)
                if not found or draws_made[list(found)].max() >= _MOST_DRAWS:
                    raise
            first_errors = found | first_errors
            for at in found:
                draws_made[at] += 1
                # Through the order, so that a source's weight holds for substitutes too.
                draws = job.draws[at : at + 1].child("replacement").child(int(draws_made[at]))
                rows[at] = self._order(draws.integers(self._length))[0]
        damaged = self._dataset.index_of(job.rows).tolist()
        substitutes = self._dataset.index_of(rows).tolist()
        return made, [Replacement(damaged[at], substitutes[at], first_errors[at]) for at in sorted(first_errors)]

    def _values(self, job: Job, reserved: Ints) -> Any:
        return self._cache.read_beside(self._dataset._requests(job.rows, job.draws), reserved)

    def _damaged_in(self, job: Job, reserved: Ints, error: DataError) -> dict[int, DataError]:
        """By their place in the batch. Nothing, if the error is of another kind."""
        if isinstance(error.__context__, UndecodableImage):  # an image, as `DecodeImage` reports it
            return {error.__context__.sample: error}
        if not isinstance(error, DamagedRows):
            return {}
        found: dict[int, DataError] = {}
        suspects = [(0, len(job.rows))]
        while suspects:
            start, stop = suspects.pop()
            some = Job(job.step, job.rows[start:stop], job.draws[start:stop], [0, stop - start])
            try:
                values = self._values(some, reserved[start:stop])
                self._dataset._assembled(values, some.rows, some.draws, self._cache.store)
            except DamagedRows as damage:
                middle = (start + stop) // 2
                if stop - start == 1:
                    found[start] = damage.with_traceback(None)
                else:
                    suspects += (start, middle), (middle, stop)
        return found

    def _note(self, replacement: Replacement) -> None:
        error = replacement.error
        self._met += 1
        if self._met > self._most:
            raise DataError(
                f"{error} That makes more than max_damaged={self._most} damaged samples in this epoch.",
                file=error.file,
                field=error.field,
                rows=error.rows,
            ) from error
        self._cache.store.count(replaced=1)
        log.warning("Sample %d is replaced by sample %d. %s", replacement.damaged, replacement.substitute, error)
