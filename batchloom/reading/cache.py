"""The cache of decoded rows. It answers requests from slabs, from memory maps or from the files."""

import contextlib
import math
import os
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.buffers import Buffers
from batchloom.kernel.gather import gather, locate
from batchloom.ranges import Ints, range_of
from batchloom.reading.access import CacheGroup
from batchloom.reading.direct import final_values, read_runs
from batchloom.reading.field import Field, Request
from batchloom.reading.heap import Heap
from batchloom.reading.mapped import MappedRows
from batchloom.reading.memory_plan import MemoryPlan
from batchloom.reading.slabs import LRUSlab, ResidentSlab, Slab, SlabLoad, TileSlab
from batchloom.reading.stored_rows import StoredRows, unpacking_of
from batchloom.reading.volumes import VolumeField
from batchloom.sizes import KIB
from batchloom.storage.parallel import parallel_map_if_slow
from batchloom.storage.store import Store

_LEAST_REUSED_BYTES = 128 * KIB  # the allocator itself reuses smaller blocks

Values = dict[str, np.ndarray]


class RequestOutput:
    """One request on its way to being answered. Its runs are counted through all axes of its `starts`.

    `block_ids` has the block of each of the job's samples, where some slab is arranged by block.
    """

    def __init__(self, request: Request, block_ids: Ints | None, buffers: Buffers) -> None:
        field = request.field
        self.request = request
        self.starts = request.starts.reshape(-1)
        self.valid = None if request.valid is None else request.valid.reshape(-1)
        self.block_ids = _block_of_each_run(request, block_ids)
        self.values = buffers.empty((len(self.starts), request.run_length, *field.held_shape), field.held_dtype)
        self.done = np.zeros(len(self.starts), bool)
        self.missing = len(self.starts) if self.values.size else 0


Outputs = dict[str, RequestOutput]


@dataclass(eq=False)
class JobRequests:
    """The requests of one job, and the spans that they need."""

    requests: Mapping[str, Request]
    block_ids: Ints | None  # each sample's block in the shuffle
    spans: dict[Slab, Ints]
    reserved: bool = False


class Cache:
    """Keyed by stored array and span of chunks, so fields that share an array share its decoding.

    A job goes through `prepare`, `reserve`, the loads that this returns, `gather` and `release`. One thread calls the
    first two and the last, job after job. Any thread may run the loads and `gather`, whose values are never shared.
    """

    def __init__(self, plan: MemoryPlan) -> None:
        self.plan = plan
        self.access = plan.access
        self.nbytes = plan.cache_bytes
        self.pid = os.getpid()
        self.store = Store(plan.scratch_bytes)
        if plan.seeks is not None:
            self.store.seek_points.plan = plan.seeks
        self.in_use = False
        self._abandoned = False
        self._jobs_reserved = 0
        self._jobs_finished = 0
        self._heap = Heap(self.store, plan.heap_bytes)
        self.drop_buffers()

        self._holders: dict[Field, Slab | MappedRows] = {}  # a field that has none is read from its files
        self._slabs: dict[CacheGroup, Slab] = {}
        self._filling: list[Slab] = []  # the slabs that jobs may still have to load spans into
        self._assign_holders(look_at_page_cache=False)
        self._is_verified = False

    def verify(self) -> None:
        """Check the checksums that ordinary reads skip, of as many fields as fit the limit, the smallest first.

        Behind a URL, that would fetch the data twice.
        """
        if self._is_verified:
            return
        room = self.access.limit
        arrays = []
        for field in sorted((group.main for group in self.plan.groups), key=lambda field: field.nbytes):
            room -= field.nbytes
            if room >= 0:
                arrays += [array for array in field.arrays.forms if not array.file.remote]
        with Store() as store:
            parallel_map_if_slow(lambda array: array.verify(store), arrays)
        self._is_verified = True

    def _assign_holders(self, look_at_page_cache: bool) -> None:
        for group in self.plan.groups:
            mapped = group.policy == "mapped"
            if not mapped and look_at_page_cache and group.may_map:
                mapped = self._in_page_cache(group)
            if mapped:
                self._slabs.pop(group, None)
                self._holders |= {field: MappedRows(field) for field in group.fields}
            elif group.policy == "direct":
                for field in group.fields:
                    self._holders.pop(field, None)
            else:
                if group not in self._slabs:
                    self._slabs[group] = _new_slab(group)
                self._holders |= dict.fromkeys(group.fields, self._slabs[group])
        self._filling = [slab for slab in self._slabs.values() if not slab.check_complete()]

    def _in_page_cache(self, group: CacheGroup) -> bool:
        for array, _ in group.main.parts:  # which are few, if it may be mapped
            with array.naming_errors():
                if not self.store.in_page_cache(array.file):
                    return False
        return True

    def _holder_of(self, request: Request) -> Slab | MappedRows | None:
        return self._holders.get(request.field)

    @property
    def span_bytes(self) -> int:
        """Of one span of each slab that is still being filled, together."""
        return sum(slab.span_bytes for slab in self._filling)

    def drop_buffers(self) -> None:
        """Free the memory that was kept for the batches of the next pass."""
        self._pool = Buffers(_LEAST_REUSED_BYTES, most_spare=0)
        self.buffers = self._pool

    @contextlib.contextmanager
    def opened(self, spare_buffers: int = 0, buffers: Buffers | None = None) -> Iterator[None]:
        """One pass over the data: files are checked at its start and closed at its end.

        Values are gathered into `buffers`, if given, such as memory that is pinned for a GPU. Otherwise the memory of
        `spare_buffers` arrays of a size is kept, also for the next pass.
        """
        self.in_use = True
        interrupted = False
        try:
            self.store.recheck()
            self.verify()
            if any(group.may_map and group.policy != "mapped" for group in self.plan.groups):
                self._assign_holders(look_at_page_cache=True)
            for slab in self._filling:
                slab.forget_scheduled_loads()
            self._jobs_finished = self._jobs_reserved
            self._pool.most_spare = spare_buffers
            self.buffers = buffers or self._pool
            yield
        except (KeyboardInterrupt, SystemExit):  # a signal may leave a table half changed, so the cache stays in use
            interrupted = True
            raise
        finally:
            if os.getpid() == self.pid and not self._abandoned:
                self._pool.drop_unused()
                self.store.close()
                self.in_use = interrupted

    def abandon(self) -> None:
        """A stuck thread may hold a library's lock, or yet write to a slab. So the cache stays in use for good."""
        self._abandoned = True

    def expect_last(self, samples: Ints, job_samples: int) -> None:
        """Name the samples that end the pass. Their blocks also start other lanes, and are kept if there is room."""
        jobs_over_all_lanes = math.ceil(len(samples) / job_samples)
        for slab in self._filling:
            if isinstance(slab, LRUSlab) and slab.by_block:
                # A block that two such rounds have not touched is done with.
                slab.keep_if_possible(self._block_ids(samples), idle_jobs=2 * jobs_over_all_lanes)

    def _block_ids(self, samples: Ints) -> Ints:
        assert self.access.block_edges is not None
        return range_of(self.access.block_edges, samples)

    def prepare(self, requests: Mapping[str, Request], samples: Ints) -> JobRequests:
        """Find the spans that the requests of these samples need."""
        self._filling = [slab for slab in self._filling if not slab.check_complete()]
        block_ids = self._block_ids(samples) if any(slab.by_block for slab in self._filling) else None
        spans: dict[Slab, Ints] = {}
        for slab in self._filling:
            slab_requests = [request for request in requests.values() if self._holder_of(request) is slab]
            if not slab_requests:
                continue
            if slab.by_block and block_ids is not None:
                spans[slab] = block_ids
            else:
                spans[slab] = np.concatenate([slab.spans_of(group[0]) for group in _group_by_rows(slab_requests)])
        return JobRequests(requests, block_ids, spans)

    def reserve(self, job: JobRequests, urgent: bool, job_bytes: int, threads: int) -> list[SlabLoad] | None:
        """Make room for a job, and return the loads to run before it. None if there is no room before a `release`."""
        number = self._jobs_reserved
        # Every slab is asked, even after one has said no, since asking marks the spans as in use.
        has_room = [slab.has_room(spans, number, self._jobs_finished, urgent) for slab, spans in job.spans.items()]
        if not all(has_room):
            return None
        loads = []
        for slab, spans in job.spans.items():
            absent = slab.assign(spans, number, self._jobs_finished)
            loads += slab.schedule(absent, job_bytes, threads, self.store)
        self._jobs_reserved += 1
        job.reserved = True
        return loads

    def release(self) -> None:
        """The oldest reserved job has been gathered."""
        self._jobs_finished += 1

    def gather(self, job: JobRequests, in_place: Collection[str] = ()) -> dict[str, Any]:
        """The values of a job's requests. Unless it was reserved, no other job may be under way.

        Those that `in_place` names may come as `StoredRows`, which hold until the job is released or the next is read.
        """
        values: dict[str, Any] = dict.fromkeys(job.requests)
        is_loaded = job.reserved or self._load_alone(job)
        if is_loaded:
            for key, request in job.requests.items():
                values[key] = self._located(request, job.block_ids, stays=key in in_place)
        others = {key: request for key, request in job.requests.items() if values[key] is None}
        outputs = self._new_outputs(others, job.block_ids)
        self._copy_from_memory(list(outputs.values()))
        if not is_loaded:
            for slab in job.spans:
                self._load_in_rounds(slab, [each for each in outputs.values() if self._holder_of(each.request) is slab])
        return values | self._complete(outputs, in_place)

    def _located(self, request: Request, block_ids: Ints | None, stays: bool) -> StoredRows | np.ndarray | None:
        """Values that need not be gathered first: they stay where they are, or are unpacked on their way out."""
        holder = self._holder_of(request)
        if holder is None or isinstance(holder, TileSlab) or not request.has_one_run_each:
            return None
        unpacking = unpacking_of(request) if stays or request.field.needs_unpacking else None
        block_ids = _block_of_each_run(request, block_ids) if holder.by_block else None
        if unpacking is None or (holder.by_block and block_ids is None):
            return None

        started = time.perf_counter()
        field = request.field
        length = request.run_length
        sources = holder.sources(request, self.store)
        starts = request.starts.reshape(-1)
        valid = None if request.valid is None else request.valid.reshape(-1)
        addresses = locate(holder.spans, sources, starts, valid, block_ids, length, field.held_row_bytes)
        if not addresses.all():
            return None
        rows = StoredRows.of(request, addresses, unpacking, sources)
        values = rows if stays else rows.read(self.buffers)
        mapped_bytes = len(rows) * length * field.held_row_bytes if isinstance(holder, MappedRows) else 0
        self.store.count(bytes_read=mapped_bytes, gather_seconds=time.perf_counter() - started)
        return values

    def _load_alone(self, job: JobRequests) -> bool:
        """Load a job's spans on this thread, with the whole cache to itself. False if they do not all fit."""
        self._jobs_finished = self._jobs_reserved
        loads = self.reserve(job, urgent=True, job_bytes=self.access.limit, threads=1)
        for load in loads or ():
            load()
        self._finish_all_jobs()
        return loads is not None

    def _finish_all_jobs(self) -> None:
        """Free every slot, also those that a job has only asked for."""
        self._jobs_reserved += 1
        self._jobs_finished = self._jobs_reserved

    def read(self, requests: Mapping[str, Request], samples: Ints) -> Values:
        """All of a job in one thread, with no other under way."""
        return self.gather(self.prepare(requests, samples))

    def single_rows(self, requests: Mapping[str, Request]) -> Values | None:
        """As `read` at a tenth of the cost, if each request is for one row of numbers that is in memory."""
        values = {}
        for key, request in requests.items():
            field = request.field
            holder = self._holders.get(field)
            if holder is None or not request.is_one_row or not field.is_held_as_given:
                return None
            row = request.starts.item()
            found = holder.find_row(field, row, self.store) if 0 <= row < field.edges.item(-1) else None
            if found is None:
                return None
            values[key] = found.astype(field.read_dtype)
        return values

    def read_directly(self, requests: Mapping[str, Request]) -> Values:
        """Past the slabs, so safe at any time."""
        return self._complete(self._new_outputs(requests, block_ids=None))

    def read_beside(self, requests: Mapping[str, Request], reserved: Ints) -> Values:
        """For a job under way whose samples were `reserved`, when some have since been exchanged for others."""
        by_block = any(slab.by_block for slab in self._slabs.values())
        outputs = self._new_outputs(requests, self._block_ids(reserved) if by_block else None)
        # A slot that is not this job's may be filled anew at any moment. By block, no such slot is looked at.
        unsafe = [slab for slab in self._slabs.values() if isinstance(slab, LRUSlab) and not slab.by_block]
        self._copy_from_memory([output for output in outputs.values() if self._holder_of(output.request) not in unsafe])
        return self._complete(outputs)

    def _new_outputs(self, requests: Mapping[str, Request], block_ids: Ints | None) -> Outputs:
        return {key: RequestOutput(request, block_ids, self.buffers) for key, request in requests.items()}

    def _copy_from_memory(self, outputs: list[RequestOutput]) -> None:
        """Fill in the runs that slabs and maps have, with one call of the kernel for each request."""
        started = time.perf_counter()
        mapped_bytes = 0
        for output in outputs:
            holder = self._holder_of(output.request)
            if holder is None or not _can_serve(holder, output):
                continue
            if isinstance(holder, TileSlab):
                output.missing = holder.copy_boxes(output.request, output.values, output.done)
                continue
            sources = holder.sources(output.request, self.store)
            block_ids = output.block_ids if holder.by_block else None
            output.missing = gather(
                holder.spans, sources, output.starts, output.valid, block_ids, output.values, output.done
            )
            if isinstance(holder, MappedRows):
                mapped_bytes += output.values.nbytes
        self.store.count(bytes_read=mapped_bytes, gather_seconds=time.perf_counter() - started)

    def _load_in_rounds(self, slab: Slab, outputs: list[RequestOutput]) -> None:
        """For a job that needs more spans than there are slots. Each is loaded once at most."""
        tried = np.zeros(len(slab.scheduled), bool)
        while True:
            wanted = np.concatenate([_missing_spans(slab, output) for output in outputs])
            spans = slab.assign(wanted, self._jobs_reserved, self._jobs_finished)
            self._finish_all_jobs()
            spans = spans[~tried[spans]]  # a run may need more spans than there are slots, or one is damaged
            if not len(spans):
                return
            tried[spans] = True
            for load in slab.schedule(spans, job_bytes=self.access.limit, threads=1, store=self.store):
                load()
            self._copy_from_memory(outputs)

    def _complete(self, outputs: Outputs, in_place: Collection[str] = ()) -> dict[str, Any]:
        """Read what is still missing from the files, and give the values their final type and shape."""
        incomplete = {output.request: output for output in outputs.values() if output.missing}
        for requests in _group_by_rows(list(incomplete)):
            done = np.logical_and.reduce([incomplete[request].done for request in requests])
            targets = [incomplete[request].values for request in requests]
            read_runs(requests, np.flatnonzero(~done), targets, self.store)
        return {
            key: final_values(output.request, output.values, self._heap, self.buffers, stays=key in in_place)
            for key, output in outputs.items()
        }


def _new_slab(group: CacheGroup) -> Slab:
    if isinstance(group.main, VolumeField):
        return TileSlab(group.main, group.slots)
    if group.bundles is not None:
        return ResidentSlab(group.fields, group.firsts, group.stops, group.bundles, group.originals)
    return LRUSlab(group.fields, group.firsts, group.stops, group.slots, group.by_block)


def _can_serve(holder: Slab | MappedRows, output: RequestOutput) -> bool:
    """Whether anything is missing that the holder could find."""
    if holder.by_block and output.block_ids is None:
        return False
    return output.missing > 0


def _missing_spans(slab: Slab, output: RequestOutput) -> Ints:
    if not _can_serve(slab, output):
        return np.zeros(0, np.int64)
    missing = ~output.done
    if slab.by_block and output.block_ids is not None:
        return output.block_ids[missing]
    return slab.spans_of(output.request.only(missing))


def _block_of_each_run(request: Request, block_ids: Ints | None) -> Ints | None:
    """It is known only if the request's first axis is that of the samples."""
    if block_ids is None or request.starts.shape[:1] != block_ids.shape:
        return None
    if request.starts.ndim == 1:
        return block_ids
    return block_ids.repeat(request.starts[0].size)


def _group_by_rows(requests: list[Request]) -> list[list[Request]]:
    """The requests in groups that need the same chunks, as those for the columns of a table do."""
    groups: list[list[Request]] = []
    for request in requests:
        for group in groups:
            if _same_rows(group[0], request):
                group.append(request)
                break
        else:
            groups.append([request])
    return groups


def _same_rows(one: Request, other: Request) -> bool:
    if one.length != other.length or one.valid is not other.valid or one.corners is not other.corners:
        return False
    if one.field.base_key != other.field.base_key:
        return False
    return one.starts is other.starts or np.array_equal(one.starts, other.starts)
