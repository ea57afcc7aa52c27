"""The cache: it answers requests from slabs, maps or the files, as its arrangement says."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from batchloom.buffers import Buffers
from batchloom.errors import DataError
from batchloom.io.store import Store
from batchloom.kernel.choice import kernel
from batchloom.ranges import Ints, range_of
from batchloom.reading.access import AccessPattern, CacheGroup
from batchloom.reading.cache_policy import arrange
from batchloom.reading.direct import finished, heap_row_bytes, read_runs
from batchloom.reading.field import Field, Request
from batchloom.reading.heap import Heap
from batchloom.reading.slabs import LRUSlab, MappedRows, ResidentSlab, Slab, SlabLoad
from batchloom.reading.tile_slab import TileSlab
from batchloom.reading.volumes import VolumeField
from batchloom.sizes import KIB, MIB

_LEAST_SCRATCH = 32 * MIB
_LEAST_REUSED_BYTES = 128 * KIB  # the allocator itself reuses smaller blocks
_HEAP_COPIES = 2  # a value as it is read, and in its batch

Values = dict[str, np.ndarray]


@dataclass(eq=False)
class JobRequests:
    """The requests of one job, and the spans that they need."""

    requests: Mapping[str, Request]
    homes: Ints | None  # each sample's block in the order
    spans: dict[Slab, Ints]
    reserved: bool = False


class _Answer:
    """A request on its way to being answered."""

    def __init__(self, request: Request, homes: Ints | None, buffers: Buffers) -> None:
        field = request.field
        self.request = request
        self.starts = request.starts.reshape(-1)
        self.valid = None if request.valid is None else request.valid.reshape(-1)
        self.homes = _homes_of(request, homes)
        self.out = buffers.empty((len(self.starts), request.length or 1, *field.held_shape), field.held_dtype)
        self.done = np.zeros(len(self.starts), bool)
        self.missing = len(self.starts) if self.out.size else 0


def _homes_of(request: Request, homes: Ints | None) -> Ints | None:
    """The home of each run of a request, if its first axis is that of the samples."""
    if homes is None or request.starts.shape[:1] != homes.shape:
        return None
    return homes if request.starts.ndim == 1 else homes.repeat(request.starts[0].size)


class Cache:
    """Keyed by stored array and span of chunks, so fields that share an array share its decoding.

    One thread, the planner, calls `demand`, `reserve` and `release`, job after job. Any thread may run the loads and
    then `answer`. What it returns is never shared.
    """

    def __init__(self, access: AccessPattern) -> None:
        self.access = access
        self.pid = os.getpid()
        self.store = Store(scratch=max(_LEAST_SCRATCH, access.limit // 8))
        self.groups = arrange(access)
        self.distant = any(group.distant for group in self.groups)
        self.in_use = False
        self._abandoned = False
        self._keepers: dict[Field, Slab | MappedRows] = {}
        self._slabs: dict[CacheGroup, Slab] = {}
        self._filling: list[Slab] = []
        self._jobs = 0  # reserved so far
        self._finished = 0
        self._buffers = Buffers(_LEAST_REUSED_BYTES, most_spare=0)
        self.nbytes = sum(group.nbytes for group in self.groups)  # the most that it will hold
        in_heap = any(field.in_heap for group in self.groups for field in group.fields)
        heap_room = max(access.limit // 16, (access.limit - self.nbytes) // 2) if in_heap else 0
        self._heap = Heap(self.store, heap_room)
        self.nbytes += heap_room
        self._choose_keepers(look_at_page_cache=False)

    def _choose_keepers(self, look_at_page_cache: bool) -> None:
        for group in self.groups:
            if group.keeping == "mapped" or (look_at_page_cache and group.may_map and self._in_page_cache(group)):
                self._slabs.pop(group, None)
                self._keepers |= {field: MappedRows(field) for field in group.fields}
            elif group.keeping == "direct":
                for field in group.fields:
                    self._keepers.pop(field, None)
            else:
                self._slabs[group] = self._slabs.get(group) or _slab_for(group)
                self._keepers |= dict.fromkeys(group.fields, self._slabs[group])
        self._filling = [slab for slab in self._slabs.values() if not _is_complete(slab)]

    def _in_page_cache(self, group: CacheGroup) -> bool:
        for array in {part.array.file: part.array for part in group.main.parts}.values():
            with array.blamed():
                if not self.store.in_page_cache(array.file):
                    return False
        return True

    @property
    def span_bytes(self) -> int:
        """Of one span of each slab that is still being filled, together."""
        return sum(slab.span_bytes for slab in self._filling)

    @cached_property
    def heap_sample_bytes(self) -> int:
        """What a sample's variable-length values take. The order's estimate is from too few rows to rely on."""
        fields = [(field, group.sample_rows) for group in self.groups for field in group.fields if field.in_heap]
        if not fields:
            return 0
        with Store() as store, contextlib.suppress(DataError):  # damage is reported at its batch
            return _HEAP_COPIES * sum(heap_row_bytes(field, store) * rows for field, rows in fields)
        return 0

    @contextlib.contextmanager
    def opened(self, spare_buffers: int = 0, buffers: Buffers | None = None) -> Iterator[None]:
        """One pass over the data: files are checked at its start and closed at its end.

        Answers are gathered into `buffers`, if given, such as memory that is pinned for a GPU.
        """
        self.in_use = True
        try:
            self.store.recheck()
            if any(group.may_map and group.keeping != "mapped" for group in self.groups):
                self._choose_keepers(look_at_page_cache=True)
            for slab in self._filling:
                slab.settle()
            self._finished = self._jobs
            self._buffers = buffers or Buffers(_LEAST_REUSED_BYTES, spare_buffers)
            yield
        finally:
            if os.getpid() == self.pid and not self._abandoned:
                self._buffers = Buffers(_LEAST_REUSED_BYTES, most_spare=0)
                self.store.close()
                self.in_use = False

    def abandon(self) -> None:
        """A stuck thread may hold a library's lock, or yet write to a slab. So the cache stays in use for good."""
        self._abandoned = True

    def expect_last(self, samples: Ints, job_samples: int) -> None:
        """Name the samples that end the pass. Their blocks also start other lanes, and are kept if there is room."""
        for slab in self._filling:
            if isinstance(slab, LRUSlab) and slab.by_home:
                slab.keep_if_possible(self._homes(samples), 2 * math.ceil(len(samples) / job_samples))

    def _homes(self, samples: Ints) -> Ints:
        assert self.access.block_edges is not None
        return range_of(self.access.block_edges, samples)

    def demand(self, requests: Mapping[str, Request], samples: Ints) -> JobRequests:
        self._filling = [slab for slab in self._filling if not _is_complete(slab)]
        homes = self._homes(samples) if any(slab.by_home for slab in self._filling) else None
        spans: dict[Slab, Ints] = {}
        for slab in self._filling:
            own = [request for request in requests.values() if self._keepers.get(request.field) is slab]
            if own and slab.by_home and homes is not None:
                spans[slab] = homes
            elif own:
                spans[slab] = np.concatenate([slab.spans_of(alike[0]) for alike in _for_the_same_rows(own)])
        return JobRequests(requests, homes, spans)

    def reserve(self, demand: JobRequests, urgent: bool, job_bytes: int) -> list[SlabLoad] | None:
        """Make room for a job, and return the loads to run before it. None if there is no room before a `release`."""
        wanted = demand.spans.items()
        rooms = [slab.has_room(spans, self._jobs, self._finished, urgent) for slab, spans in wanted]
        if not all(rooms):
            return None
        loads = []
        for slab, spans in wanted:
            loads += slab.loads(slab.place(spans, self._jobs, self._finished), job_bytes, self.store)
        self._jobs += 1
        demand.reserved = True
        return loads

    def release(self) -> None:
        """The oldest reserved job has been answered."""
        self._finished += 1

    def answer(self, demand: JobRequests) -> Values:
        """The values of a job's requests. Unless it was reserved, no other job may be under way."""
        if demand.reserved:
            answers = self._gathered(demand)
        else:
            self._finished = self._jobs
            for load in self.reserve(demand, urgent=True, job_bytes=self.access.limit) or ():
                load()
            answers = self._gathered(demand)
            for slab in () if demand.reserved else demand.spans:
                self._load_in_rounds(slab, [a for a in answers.values() if self._keepers.get(a.request.field) is slab])
            self._jobs += 1
            self._finished = self._jobs
        return self._complete(answers)

    def _gathered(self, demand: JobRequests) -> dict[str, _Answer]:
        answers = {key: _Answer(request, demand.homes, self._buffers) for key, request in demand.requests.items()}
        self._gather(list(answers.values()))
        return answers

    def read(self, requests: Mapping[str, Request], samples: Ints) -> Values:
        """All of a job in one thread, with no other under way."""
        return self.answer(self.demand(requests, samples))

    def read_directly(self, requests: Mapping[str, Request]) -> Values:
        """Past the slabs, so safe at any time."""
        return self._complete({key: _Answer(request, None, self._buffers) for key, request in requests.items()})

    def read_beside(self, requests: Mapping[str, Request], reserved: Ints) -> Values:
        """For a job under way whose samples were `reserved`, when some have since been exchanged for others."""
        by_home = any(slab.by_home for slab in self._slabs.values())
        homes = self._homes(reserved) if by_home else None
        answers = {key: _Answer(request, homes, self._buffers) for key, request in requests.items()}
        # A slot that is not this job's may be filled anew at any moment. With homes, no such slot is looked at.
        unsafe = [slab for slab in self._slabs.values() if isinstance(slab, LRUSlab) and not slab.by_home]
        self._gather([answer for answer in answers.values() if self._keepers.get(answer.request.field) not in unsafe])
        return self._complete(answers)

    def _gather(self, answers: list[_Answer]) -> None:
        started = time.perf_counter()
        mapped_bytes = 0
        for answer in answers:
            field = answer.request.field
            keeper = self._keepers.get(field)
            if keeper is None or not answer.missing or (keeper.by_home and answer.homes is None):
                continue
            if isinstance(keeper, TileSlab):
                answer.missing = keeper.copy_boxes(answer.request, answer.out, answer.done)
                continue
            sources = keeper.sources(field, self.store)
            homes = answer.homes if keeper.by_home else None
            answer.missing = kernel().gather(
                keeper.spans, sources, answer.starts, answer.valid, homes, answer.out, answer.done
            )
            if isinstance(keeper, MappedRows):
                mapped_bytes += answer.out.nbytes
        self.store.count(bytes_read=mapped_bytes, gather_seconds=time.perf_counter() - started)

    def _load_in_rounds(self, slab: Slab, answers: list[_Answer]) -> None:
        """Load what is missing, as much at a time as there are slots. Each span is loaded once at most."""
        tried = np.zeros(len(slab.promised), bool)
        while True:
            wanted = np.concatenate([_missing_spans(slab, answer) for answer in answers])
            self._jobs += 1
            spans = slab.place(wanted, self._jobs, self._jobs)
            if tried[spans].any():  # a run needs more spans than there are slots, or one is damaged
                spans = spans[~tried[spans]]
            if not len(spans):
                return
            tried[spans] = True
            for load in slab.loads(spans, self.access.limit, self.store):
                load()
            self._gather(answers)

    def _complete(self, answers: dict[str, _Answer]) -> Values:
        """Read what is still missing from the files."""
        lacking = {answer.request: answer for answer in answers.values() if answer.missing}
        for alike in _for_the_same_rows(list(lacking)):
            done = np.logical_and.reduce([lacking[request].done for request in alike])
            read_runs(alike, np.flatnonzero(~done), [lacking[request].out for request in alike], self.store)
        return {key: finished(answer.request, answer.out, self._heap) for key, answer in answers.items()}


def _slab_for(group: CacheGroup) -> Slab:
    if isinstance(group.main, VolumeField):
        return TileSlab(group.main, group.slots)
    if group.units is not None:
        return ResidentSlab(group.fields, group.firsts, group.stops, group.units)
    return LRUSlab(group.fields, group.firsts, group.stops, group.slots, group.by_home)


def _is_complete(slab: Slab) -> bool:
    return isinstance(slab, ResidentSlab) and slab.check_complete()


def _missing_spans(slab: Slab, answer: _Answer) -> Ints:
    if not answer.missing or (slab.by_home and answer.homes is None):
        return np.zeros(0, np.int64)
    missing = ~answer.done
    if slab.by_home and answer.homes is not None:
        return answer.homes[missing]
    return slab.spans_of(answer.request.only(missing))


def _for_the_same_rows(requests: list[Request]) -> list[list[Request]]:
    """The requests in groups that need the same chunks, as those for the columns of a table do."""
    groups: list[list[Request]] = []
    for request in requests:
        group = next((group for group in groups if _same_rows(group[0], request)), None)
        if group is None:
            groups.append([request])
        else:
            group.append(request)
    return groups


def _same_rows(one: Request, other: Request) -> bool:
    if one.length != other.length or one.valid is not other.valid or one.corners is not other.corners:
        return False
    if one.field.base_key != other.field.base_key:
        return False
    return one.starts is other.starts or np.array_equal(one.starts, other.starts)
