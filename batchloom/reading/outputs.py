"""The memory that a request's values are gathered into, with a note of what is still missing from it."""

import numpy as np

from batchloom.buffers import Buffers
from batchloom.ranges import Ints
from batchloom.reading.field import Request


class RequestOutput:
    """One request on its way to being answered. Its runs are counted through all axes of its `starts`.

    `block_ids` has the block of each of the job's samples, where some slab is arranged by block.
    """

    def __init__(self, request: Request, block_ids: Ints | None, buffers: Buffers) -> None:
        field = request.field
        self.request = request
        self.starts = request.starts.reshape(-1)
        self.valid = None if request.valid is None else request.valid.reshape(-1)
        self.block_ids = block_of_each_run(request, block_ids)
        self.values = buffers.empty((len(self.starts), request.run_length, *field.held_shape), field.held_dtype)
        self.done = np.zeros(len(self.starts), bool)
        self.missing = len(self.starts) if self.values.size else 0


def block_of_each_run(request: Request, block_ids: Ints | None) -> Ints | None:
    """It is known only if the request's first axis is that of the samples."""
    if block_ids is None or request.starts.shape[:1] != block_ids.shape:
        return None
    if request.starts.ndim == 1:
        return block_ids
    return block_ids.repeat(request.starts[0].size)


def group_by_rows(requests: list[Request]) -> list[list[Request]]:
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
