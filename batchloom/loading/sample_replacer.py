"""The option `max_damaged`: replacing a few damaged training samples with others that the seed determines."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchloom.datasets.base import Dataset, Values, checked_assemble, checked_request
from batchloom.errors import DamagedRows, DataError
from batchloom.loading.jobs import Job
from batchloom.ranges import Ints
from batchloom.reading.cache import Cache
from batchloom.sampling.orders import Order
from batchloom.transforms.decoding import UndecodableImage

log = logging.getLogger("batchloom")

_MOST_SUBSTITUTES = 64  # that are tried for each sound one. If all those are damaged, so is most of the data

MakeBatches = Callable[[Job, Any], Iterable[Any]]  # from a job and the values of its requests to its batches


@dataclass(frozen=True)
class Replacement:
    """A damaged sample and the one that stands in for it, both numbered as `return_index` numbers them."""

    damaged: int
    substitute: int
    error: DataError


class SampleReplacer:
    """Makes a batch that has failed again, with substitutes for its damaged samples. One serves one pass."""

    def __init__(self, dataset: Dataset, cache: Cache, order: Order, epoch_length: int, max_damaged: int) -> None:
        self._dataset = dataset
        self._cache = cache
        self._order = order
        self._epoch_length = epoch_length
        self._max_damaged = max_damaged
        self._damaged_count = 0

    def repair(self, job: Job, make_batches: MakeBatches) -> Iterator[Any]:
        """Try to make a job of one batch, and replace what turns out to be damaged, until that succeeds.

        Safe from any thread. The replacements are reported only as the result yields the batch. So they are counted in
        the order of the epoch and on the caller's thread, whichever thread made them.
        """
        rows = job.rows.copy()
        substitutes_tried = np.zeros(len(rows), np.int64)
        first_errors: dict[int, DataError] = {}  # by the offset in the batch
        while True:
            attempt = replace(job, rows=rows, draws=job.draws[:], replaced=substitutes_tried > 0)
            try:
                (batch,) = make_batches(attempt, self._read(attempt, job.rows))
                break
            except DataError as error:
                errors = self._find_damage(attempt, job.rows, error)
                if not errors or _is_hopeless(substitutes_tried, list(errors)):
                    raise

            for offset, sample_error in errors.items():
                first_errors.setdefault(offset, sample_error)
                substitutes_tried[offset] += 1
                rows[offset] = self._draw_substitute(job, offset, int(substitutes_tried[offset]))

        damaged = self._dataset.index_of(job.rows).tolist()
        substitutes = self._dataset.index_of(rows).tolist()
        replacements = [
            Replacement(damaged[offset], substitutes[offset], first_errors[offset]) for offset in sorted(first_errors)
        ]
        return self._reported(batch, replacements)

    def _reported(self, batch: Any, replacements: list[Replacement]) -> Iterator[Any]:
        for replacement in replacements:
            self._report(replacement)
        yield batch

    def _draw_substitute(self, job: Job, offset: int, attempt_number: int) -> int:
        """It is drawn through the epoch's order, so that a source's weight holds for substitutes too."""
        draws = job.draws[offset : offset + 1].child("replacement").child(attempt_number)
        position = draws.integers(self._epoch_length)
        return self._order(position)[0]

    def _read(self, job: Job, reserved_rows: Ints) -> Any:
        """The values that a job requests. The cache has made room for `reserved_rows`, but not for substitutes."""
        requests = checked_request(self._dataset, job.rows, job.draws)
        return self._cache.read_beside(requests, reserved_rows)

    def _find_damage(self, job: Job, reserved_rows: Ints, error: DataError) -> dict[int, DataError]:
        """The error of each damaged sample, by its offset in the batch. Empty if `error` is not about damage."""
        if isinstance(error.__context__, UndecodableImage):  # an image, as `DecodeImage` reports it
            return {error.__context__.sample: error}
        if isinstance(error, DamagedRows):
            return self._bisect_damaged_rows(job, reserved_rows)
        return {}

    def _bisect_damaged_rows(self, job: Job, reserved_rows: Ints) -> dict[int, DataError]:
        errors: dict[int, DataError] = {}
        suspect_ranges = [(0, len(job.rows))]
        while suspect_ranges:
            start, stop = suspect_ranges.pop()
            part = Job(job.step, job.rows[start:stop], job.draws[start:stop], edges=[0, stop - start])
            try:
                values = self._read(part, reserved_rows[start:stop])
                checked_assemble(self._dataset, Values(values, self._cache), part.rows, part.draws)
            except DamagedRows as error:
                if stop - start == 1:
                    errors[start] = error.with_traceback(None)
                else:
                    middle = (start + stop) // 2
                    suspect_ranges += [(start, middle), (middle, stop)]
        return errors

    def _report(self, replacement: Replacement) -> None:
        """Count and log a replacement, or raise if it is one too many."""
        error = replacement.error
        self._damaged_count += 1
        if self._damaged_count > self._max_damaged:
            raise DataError(
                f"{error} That makes more than max_damaged={self._max_damaged} damaged samples in this epoch.",
                file=error.file,
                field=error.field,
                rows=error.rows,
            ) from error
        self._cache.store.count(replaced=1)
        log.warning("Sample %d is replaced by sample %d. %s", replacement.damaged, replacement.substitute, error)


def _is_hopeless(substitutes_tried: Ints, still_damaged: list[int]) -> bool:
    """Counted over the whole batch, since one bad byte in a long stream spoils every sample and every substitute."""
    tried_in_vain = substitutes_tried[still_damaged]
    sound = np.count_nonzero(substitutes_tried) - np.count_nonzero(tried_in_vain)
    return bool(tried_in_vain.sum() >= _MOST_SUBSTITUTES * (sound + 1))
